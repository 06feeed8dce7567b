"""Unlearning's verdict on each benchmark, in words and as a figure."""

import math
from dataclasses import dataclass

import yaml

from capprov.report.plots import loss_dots
from capprov.report.regions import Region, ranked_bins, taught_regions
from capprov.report.sections import Block, Columns, Figure, ReportInputs, probability_cell, tabulate
from capprov.report.wording import count, grade, listing, number, with_interval
from capprov.schemas import Row, distinct, grouped
from capprov.study.unlearning import TrainerSettings

_SMALL_RUN = {"learning_rate": 1e-4, "max_steps": 100, "max_tokens": 128}
_REASONS = {
    "no_region": ("There is no topic to test.", ""),
    "not_forgotten": ("No named region was forgotten.", "Test it: add {topic} to unlearning.topics."),
    "no_accuracy": ("It has no accuracy to lose.", "Compare the runs' losses in the table unlearning_outcomes."),
    "no_result": ("The runs gave no result.", "See why the unlearning runs stopped, below."),
    "few_controls": ("A test needs two controls.", "Forget other topics too, or add unlearning.seeds."),
    "no_ability": ("The model had little to lose.", "Use a model that can do it."),
    "weak_run": ("The run forgot too little.", "Raise unlearning.trainer.max_steps or learning_rate."),
    "noisy": ("A real loss could hide in the noise.", "Forget other topics too, or add unlearning.seeds."),
}
"""What each reason for `cannot_tell` means, and what to do about it."""


@dataclass(frozen=True)
class Ruling:
    verdict: str
    """`confirmed`, `not_confirmed`, `cannot_tell` or `not_run`."""
    evidence: str
    next_step: str
    edit: str = ""
    """The line of YAML that `next_step` asks the user to add to the study."""


def target_name(inputs: ReportInputs, target: str) -> str:
    """The display name of a single-topic run's topic or bin."""
    if target in inputs.taxonomy.topics.slugs:
        return inputs.label("topic", target)
    topic, _, format = target.rpartition("/")
    return inputs.bin_name({"topic": topic, "format": format})


def _forgotten(inputs: ReportInputs, row: Row) -> str:
    return target_name(inputs, row["target"]) if row["target"] else "its top documents"


def ruling(inputs: ReportInputs, name: str) -> Ruling:
    regions = taught_regions(inputs, name)
    topic = next((region.topic for region in regions if region.topic), None)
    if not (rows := inputs.rows("unlearning_verdicts", benchmark=name)):
        if not regions:
            return Ruling("not_run", "There is no region to test.", "")
        gate = next(iter(inputs.rows("benchmark_gate", benchmark=name)), {})
        if gate.get("direct_answer") is False:
            return Ruling("not_run", "It has no accuracy for unlearning to take away.", "")
        untested = "The map alone shows association, not cause."
        if gate and gate["accuracy"] is None:
            return Ruling("not_run", untested, "See if the model can do it: give it `evaluation: {enabled: true}`.")
        can_test = gate.get("above_chance") is not False and not inputs.study.unlearning
        return Ruling("not_run", untested, *(_first_test(inputs, name, regions) if can_test else ("", "")))
    (row,) = rows
    reason, step = _REASONS[row["reason"]] if row["reason"] else ("", "")
    return Ruling(row["verdict"], f"{_effect(inputs, row)} {reason}".strip(), step.format(topic=topic))


def _first_test(inputs: ReportInputs, name: str, regions: list[Region]) -> tuple[str, str]:
    """The advice, and a small `unlearning` section that can confirm the first region."""
    named = [region.topic for region in regions if region.topic]
    others = [topic for topic in distinct(ranked_bins(inputs, name), "topic") if topic not in named]
    middle = others[max(len(others) // 2 - 2, 0) :][:3]
    section: Row = {"topics": [named[0], *middle]} if named and len(middle) > 1 else {}
    runs = len(section["topics"]) + 1 if section else 12  # a null control, and for each of three seeds three arms
    section = (section or {"experiments": "global_top", "guides": name, "seeds": [0, 1, 2]}) | {"trainer": _SMALL_RUN}
    tokens = runs * 2 * TrainerSettings().batch_size * _SMALL_RUN["max_steps"] * _SMALL_RUN["max_tokens"]
    cost = f"That trains on about {tokens / 1e6:.0f} million tokens, and `capprov plan STUDY` gives the time."
    edit = yaml.safe_dump(section, default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf)
    return f"Test it by adding this line. {cost}", f"unlearning: {edit.strip()}"


def _effect(inputs: ReportInputs, row: Row) -> str:
    if row["lost"] is None:
        return ""
    text = f"Forgetting {_forgotten(inputs, row)} cost {number(row['lost'], '.1f')} points of accuracy"
    if not row["controls"]:
        return f"{text}."
    controls = count(row["controls"], "control" if row["target"] else "random set")
    mean = "a mean of " * (row["controls"] > 1)
    return f"{text}, against {mean}{number(row['controls_lost'], '.1f')} for {controls}."


def verdict_summary(inputs: ReportInputs) -> tuple[list[str], list[Block]]:
    """The findings and blocks that open the section on unlearning."""
    groups = grouped(inputs.rows("unlearning_verdicts"), "verdict").items()
    parts = [f"{grade(verdict)} for {listing(distinct(rows, 'benchmark'))}." for (verdict,), rows in groups]
    return [" ".join(parts)], _verdict_blocks(inputs)


def _verdict_blocks(inputs: ReportInputs) -> list[Block]:
    rows = inputs.rows("unlearning_verdicts")
    z = {(row["benchmark"], row["target"]): row["outlier_z"] for row in inputs.rows("unlearning_matrix")}
    columns: Columns = [
        ("Benchmark", "{benchmark}"),
        ("Verdict", lambda row: grade(row["verdict"])),
        ("Forgotten", lambda row: "" if row["lost"] is None else _forgotten(inputs, row)),
        ("Accuracy before", "{baseline:.1%}"),
        ("Points lost", "{lost:.1f}"),
        ("By the controls", "{controls_lost:.1f}"),
        ("Difference", _difference),
        ("p", probability_cell("p_value")),
        ("Outlier z", lambda row: number(z.get((row["benchmark"], row["target"])), "+.1f")),
    ]
    note = (
        "Confirmed: the loss exceeds the controls' at p < 0.05, one-sided. Not confirmed: the run did forget, and an "
        "extra loss of a tenth of the accuracy is ruled out. Otherwise it cannot tell. The outlier z is the paper's: a "
        "topic's change in accuracy in standard deviations of all the topics that were forgotten, so negative is "
        "damage. It is no test, and cannot pass ±1.5 among 4 topics or ±4.7 among 24."
    )
    table = tabulate("The verdicts", columns, rows, note)
    if not (tested := [row for row in rows if row["lost"] is not None]):
        return [table]
    dots = [
        {"name": f"{row['benchmark']}\n{_forgotten(inputs, row)}", "kind": kind, "points": points}
        for row in tested
        for kind, own in (("each control", row["control_losses"]), ("what the map points to", [row["lost"]]))
        for points in own
    ]
    caption = (
        "Under each benchmark is what unlearning forgot. A topic's controls are the other topics that the map does "
        "not name, and its null control of each seed. Those of top documents are random ones of the same lengths."
    )
    chart, names = loss_dots(dots, ["what the map points to", "each control"]), [row["benchmark"] for row in tested]
    return [Figure("unlearning_verdicts", "Accuracy lost, beside the controls", caption, chart, names), table]


def _difference(row: Row) -> str:
    extra = None if row["controls_lost"] is None else row["lost"] - row["controls_lost"]
    return with_interval(extra, row["low"], row["high"], "+.1f")
