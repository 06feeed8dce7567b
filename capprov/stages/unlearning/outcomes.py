"""The stages that plan the second round of runs, and turn the finished runs into outcomes and tests."""

from pathlib import Path

import numpy as np

from capprov.graph import (
    STUDY,
    CheckResult,
    Facts,
    Input,
    Inputs,
    Partitions,
    Reader,
    Recipe,
    Stage,
    Uses,
    check,
    stands_for,
    when_on,
)
from capprov.schemas import Row, distinct, grouped
from capprov.schemas import unlearning as schemas
from capprov.schemas.unlearning import PLAN, RUNS, SETS
from capprov.stages.analysis.matrices import BinMatrices, Captions, topic_marginals
from capprov.stages.unlearning.baseline import UnlearningBaseline
from capprov.stages.unlearning.plans import UnlearningPlan
from capprov.stages.unlearning.runs import UnlearningRuns, planned_runs
from capprov.store import Output
from capprov.unlearning import inference, outcomes
from capprov.unlearning.plan import leading


class FirstRound(Inputs):
    """The runs that are planned from the maps alone, and the accuracies before any unlearning."""

    plan = Input(UnlearningPlan)
    runs = Input(UnlearningRuns)
    baseline = Input(UnlearningBaseline)

    def rounds(self) -> list[tuple[Reader, Reader]]:
        return [(self.plan, self.runs)]

    def finished(self) -> list[tuple[Row, Output]]:
        """For each run: one row that says how it was planned and how it ended, and its stored output."""
        return [
            (planned | runs[key].table(runs.stage.name).to_pylist()[0], runs[key])
            for plan, runs in self.rounds()
            for key, planned in planned_runs(plan).items()
        ]

    def accuracies(self) -> tuple[list[Row], dict[str, list[Row]], list[Row]]:
        """The rows of the runs, the accuracies that each run measured, and the accuracies before unlearning."""
        finished = self.finished()
        by_run = {row["run"]: output.table("accuracies").to_pylist() for row, output in finished}
        return [row for row, _ in finished], by_run, self.baseline.rows("unlearning_baseline")


class FollowupPlan(UnlearningPlan):
    """Further runs on the topics that mattered most.

    With `rank_topics_by: damage`, runs on a benchmark's leading topics must wait until each topic has been forgotten
    singly. One row for each such run.
    """

    name = "followup_plan"
    tables = {name: PLAN, "followup_sets": SETS}
    only_if = when_on(STUDY.unlearning).followup_experiments  # type: ignore[assignment]

    first = Uses(FirstRound)

    @stands_for(first)
    def _ranking(self) -> Recipe:
        """The first runs stay out of the recipe, which already holds their null controls and the topics' ranking."""
        return {}

    def _experiments(self) -> list[str]:
        return self.settings.followup_experiments

    @property
    def _earlier_controls(self) -> list[list[str]]:
        runs = planned_runs(self.first.plan).values()
        return list({row["target"]: row["topics"] for row in runs if row["experiment"] == "null_control"}.values())

    def _ranked_topics(self, guide: str) -> list[str]:
        """The topics by the damage that forgetting them did. The map breaks ties, and orders the untested last."""
        rows = self.first.runs.cached("rows", lambda: outcomes.final_outcomes(*self.first.accuracies()))
        damage = outcomes.topic_damage(rows, guide)
        return leading({topic: damage.get(topic, -np.inf) for topic in super()._ranked_topics(guide)})


class FollowupRuns(UnlearningRuns):
    """The models that forgot the leading topics.

    One row for each run of `followup_plan`. It is trained and stored like those of `unlearning_runs`.
    """

    name = "followup_runs"
    tables = {name: RUNS}
    partitions = Partitions(name, lambda plan: list(planned_runs(plan)), FollowupPlan)

    plan = Input(FollowupPlan)


class AllRounds(FirstRound):
    """All of a study's unlearning runs: the first round, and the follow-up runs if it has any."""

    followup_plan = Input(FollowupPlan, optional=True)
    followup_runs = Input(FollowupRuns, optional=True)

    def rounds(self) -> list[tuple[Reader, Reader]]:
        return super().rounds() + [(self.followup_plan, self.followup_runs)] * self.followup_plan.on


class UnlearningOutcomes(Stage):
    """What forgetting did to each benchmark.

    One row for each unlearning run and benchmark: its accuracy before and after, and the relative change, gamma.
    `gamma_net` subtracts the change under a null control, a run that forgets random documents of other topics.
    """

    name = asset = "unlearning_outcomes"
    version = 4
    tables = schemas.OUTCOMES

    rounds = Uses(AllRounds)
    maps = Input(BinMatrices)
    captions = Uses(Captions)

    def build(self, out: Path) -> Facts:
        rows = outcomes.final_outcomes(*(accuracies := self.rounds.accuracies()))
        whole = [row for row in rows if row["subset"] is None]
        subtasks = [row for row in rows if row["subset"] is not None]
        means = outcomes.means_over_seeds(row for row in whole if row["experiment"] != "null_control")
        checks = [row | one for row, output in self.rounds.finished() for one in output.table("checks").to_pylist()]
        agreement = [
            inference.agreement(topic_marginals(self.maps, name), outcomes.topic_damage(whole, name))
            | {"benchmark": name}
            for name in distinct(whole, "benchmark")
        ]
        self.write_tables(
            out,
            unlearning_outcomes=whole,
            unlearning_matrix=inference.with_outlier_z([row for row in means if row["experiment"] == "single_topic"]),
            unlearning_curves=outcomes.curves(*accuracies),
            unlearning_perplexities=checks,
            unlearning_selectivity=means,
            unlearning_scaling=[row for row in means if row["experiment"] in ("topic_group", "within_group")],
            unlearning_paired_tests=inference.paired_tests(whole),
            unlearning_subtasks=subtasks,
            unlearning_pooled=inference.pooled_subtasks(subtasks),
            unlearning_agreement=agreement,
        )
        runs = accuracies[0]
        return {"runs": len(runs), "without_result": sum(run["stop_reason"] in outcomes.FAILURES for run in runs)}

    @check("Every run ended by a stopping rule.", blocking=False)
    def runs_gave_results(self) -> CheckResult:
        runs = [row for row, _ in self.rounds.finished()]
        failed = [row for row in runs if row["stop_reason"] in outcomes.FAILURES]
        notes = [
            f"{len(own)} of {len(runs)} runs have no result, such as {own[0]['run']}: {outcomes.EXPLANATIONS[reason]}."
            for (reason,), own in grouped(failed, "stop_reason").items()
        ]
        if seeds := sorted({row["seed"] for row in failed if row["experiment"] == "null_control"}):
            named = " and ".join(f"seed {seed}" for seed in seeds)
            notes.append(f"The null control of {named} has no result, so the runs that it serves have no net gamma.")
        return CheckResult(not failed, " ".join(notes) or f"All {len(runs)} runs have a result.")
