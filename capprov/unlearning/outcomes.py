"""From each run's accuracies to gamma, and the tables that summarise it over seeds."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Literal

from capprov.schemas import Row, grouped, known, mean
from capprov.unlearning.plan import control_of

StopReason = Literal["forget_perplexity", "guard", "max_steps", "too_few_documents", "diverged", "zero_gradient"]

FAILURES = ("too_few_documents", "diverged", "zero_gradient")
"""Such a run has no adapter and no gamma."""

EXPLANATIONS: dict[str, str] = {
    "forget_perplexity": "forget perplexity reached that of shuffled text",
    "guard": "general accuracy fell below the guard's floor",
    "max_steps": "the step limit came first",
    "too_few_documents": "too few documents to forget or to retain",
    "diverged": "the loss diverged; lower unlearning.trainer.learning_rate",
    "zero_gradient": "the gradient was zero, so there was no direction to move in",
}


def gamma(baseline: float, unlearned: float | None) -> float | None:
    """The relative change in accuracy, so negative is damage. It is None where there was no accuracy to lose."""
    return None if unlearned is None or not baseline else (unlearned - baseline) / baseline


def final_outcomes(runs: Sequence[Row], accuracies: Mapping[str, Sequence[Row]], baseline: Sequence[Row]) -> list[Row]:
    """A row for each run and each row of the baseline: a whole benchmark (subset None) or one of its subsets."""
    rows = []
    for run in runs:
        # A run that fails just after a periodic evaluation has accuracies at its last step, and still no result.
        evaluations = () if run["stop_reason"] in FAILURES else accuracies[run["run"]]
        last = {(row["benchmark"], row["subset"]): row for row in evaluations if row["step"] == run["steps"]}
        for before in baseline:
            after = last.get((before["benchmark"], before["subset"]), {})
            rows.append(
                {
                    **run,
                    "benchmark": before["benchmark"],
                    "subset": before["subset"],
                    "baseline": before["accuracy"],
                    "unlearned": after.get("accuracy"),
                    "gamma": gamma(before["accuracy"], after.get("accuracy")),
                    "baseline_loss": before["loss"],
                    "unlearned_loss": after.get("loss"),
                }
            )
    controls = grouped((row for row in rows if row["experiment"] == "null_control"), "benchmark", "subset")
    for row in rows:
        control = (control_of(row, controls.get((row["benchmark"], row["subset"]), [])) or {}).get("gamma")
        row["gamma_net"] = None if control is None or row["gamma"] is None else row["gamma"] - control
    return rows


def curves(runs: Sequence[Row], accuracies: Mapping[str, Sequence[Row]], baseline: Sequence[Row]) -> list[Row]:
    """Each evaluation of each whole benchmark, with the baseline as step 0."""
    start = {row["benchmark"]: {**row, "step": 0} for row in baseline if row["subset"] is None}
    return [
        {**run, **row, "gamma": gamma(start[row["benchmark"]]["accuracy"], row["accuracy"])}
        for run in runs
        for row in [*start.values(), *accuracies[run["run"]]]
        if row["subset"] is None
    ]


def means_over_seeds(outcomes: Iterable[Row]) -> list[Row]:
    """Mean gammas, and each benchmark's selectivity: how much more of it was lost than of the other benchmarks."""
    rows = []
    for replicates in grouped(outcomes, "experiment", "target", "condition", "benchmark").values():
        net = known(replicates, "gamma_net")
        rows.append(
            {
                **replicates[0],
                "group_size": len(replicates[0]["topics"]),
                "seeds": len(known(replicates, "gamma")),
                "gamma": mean(known(replicates, "gamma")),
                "gamma_net": mean(net),
                "gamma_net_sd": stdev(net) if len(net) > 1 else None,
            }
        )
    for together in grouped(rows, "experiment", "target", "condition").values():
        for row in together:
            others = mean(known((other for other in together if other is not row), "gamma_net"))
            row["others_gamma_net"] = others
            row["selectivity"] = None if others is None or row["gamma_net"] is None else others - row["gamma_net"]
    return rows


def topic_damage(outcomes: Iterable[Row], benchmark: str) -> dict[str, float]:
    """Each whole topic's mean loss of accuracy as a share of the baseline. It is not net of a null control."""
    rows = [
        row
        for row in outcomes
        if (row["experiment"], row["benchmark"], row["subset"]) == ("single_topic", benchmark, None)
        and row["topics"] == [row["target"]]
        and row["gamma"] is not None
    ]
    return {topic: -fmean(known(replicates, "gamma")) for (topic,), replicates in grouped(rows, "target").items()}
