"""The report's section on unlearning."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean

import altair as alt

from capprov.report.forgetting import target_name
from capprov.report.heatmaps import matrix_heatmap
from capprov.report.plots import interval_panels, interval_plot, line_panels, loss_dots
from capprov.report.sections import (
    Block,
    Columns,
    Figure,
    Folded,
    ReportInputs,
    Section,
    Table,
    probability_cell,
    tabulate,
)
from capprov.report.wording import count, listing, number, probability, signed, with_interval
from capprov.schemas import Row, distinct, grouped, known

_MOST_PANELS = 12
_EXPERIMENTS = {
    "single_topic": "single topic",
    "topic_group": "topic group",
    "null_control": "null control",
    "within_topic": "within a topic",
    "within_group": "within a group",
    "global_top": "over the working set",
}


def unlearning_section(inputs: ReportInputs, answer: Sequence[str] = (), verdicts: Sequence[Block] = ()) -> Section:
    """Without the `answer` and `verdicts`, it needs no map's statistics."""
    parts = {
        "What did forgetting each topic cost?": _matrix,
        "Do the scores pick the documents that matter?": _guided,
        "Does the damage grow with the group?": _scaling,
        "Does it hold over subtasks?": _pooled,
        "Do attribution and damage agree across topics?": _agreement,
        "Was only one benchmark harmed?": _selectivity,
        "Did the runs forget as meant?": _curves,
        "How was it measured?": _overview,
    }
    blocks = [*verdicts, *(Folded(title, list(part(inputs))) for title, part in parts.items())]
    return Section(
        "unlearning", "Does forgetting a region remove the capability?", [*answer, *_findings(inputs)], blocks
    )


def _benchmarks(inputs: ReportInputs) -> list[str]:
    return distinct(inputs.rows("unlearning_outcomes"), "benchmark")


def _runs(inputs: ReportInputs) -> list[Row]:
    """One row for each run."""
    return [rows[0] for rows in grouped(inputs.rows("unlearning_outcomes"), "run").values()]


def _run_name(inputs: ReportInputs, row: Row) -> str:
    """The display name of a run's target, with its guide."""
    if row["experiment"] == "null_control":
        return "Null control" + row["target"].removeprefix("all").replace(":", " ")
    if row["experiment"] == "single_topic":
        return target_name(inputs, row["target"])
    scope = row["target"].removeprefix(f"{row['guide']}:")
    if row["experiment"] == "within_topic":
        return f"{row['guide']}: {inputs.label('topic', scope)}"
    return f"{row['guide']}: {'all topics' if scope == 'all' else f'leading {scope[3:]} topics'}"


def _experiment(row: Row) -> str:
    return _EXPERIMENTS[row["experiment"]]


def _findings(inputs: ReportInputs) -> Iterator[str]:
    if failed := [run for run in _runs(inputs) if run["unlearned"] is None]:
        reasons = listing(reason.replace("_", " ") for reason in distinct(failed, "stop_reason"))
        yield f"{count(len(failed), 'unlearning run')} gave no result: {reasons}."
    if seeds := distinct([run for run in failed if run["experiment"] == "null_control"], "seed"):
        yield (
            f"The null control of {listing(f'seed {seed}' for seed in seeds)} is among them, so the runs that it "
            "serves have no net γ. "
            "The table unlearning_outcomes has their plain γ."
        )


def _overview(inputs: ReportInputs) -> Iterator[Block]:
    assert inputs.study.unlearning is not None
    drawn = {
        "other_topics": "from topics other than the run's.",
        "all_topics": "from all topics. With few topics, it thus forgets much of the one under test.",
    }
    yield (
        "Each run trains a LoRA adapter to forget a set of documents while it retains others. γ is the change in "
        "accuracy as a share of the baseline, so negative is damage. Net γ subtracts the null control of the same "
        f"seed, which forgets documents {drawn[inputs.study.unlearning.null_control]}"
    )
    if inputs.study.unlearning.held_out:
        yield "The guiding benchmarks are evaluated on items that were not among their queries."
    elif any(row["guide"] for row in inputs.rows("unlearning_outcomes")):
        yield (
            "The items that chose the guided forget sets also measure their damage, which favours the top documents. "
            "Set unlearning.held_out to keep the two apart."
        )
    controls = grouped(inputs.rows("unlearning_outcomes", experiment="null_control"), "benchmark", "target")
    columns: Columns = [
        ("Benchmark", "{benchmark}"),
        ("Baseline accuracy", "{baseline:.1%}"),
        ("Control", partial(_run_name, inputs)),
        ("Drawn from", lambda row: listing(inputs.label("topic", topic) for topic in row["topics"]) or "All topics"),
        ("Its γ, by seed", "{gammas}"),
    ]
    rows = [seeds[0] | {"gammas": ", ".join(signed(row["gamma"]) for row in seeds)} for seeds in controls.values()]
    yield tabulate("Baseline and null control", columns, rows)
    yield from _stop_reasons(inputs)


def _matrix(inputs: ReportInputs) -> Iterator[Block]:
    if rows := inputs.rows("unlearning_matrix"):
        values = {(target_name(inputs, row["target"]), row["benchmark"]): row["gamma_net"] for row in rows}
        limit = max(abs(value or 0) for value in values.values())
        caption = (
            "Net γ, as a mean over seeds: the change in accuracy as a share of the baseline, less that from forgetting "
            "random documents. Blue is damage. A grey cell has no result."
        )
        chart = matrix_heatmap(values, "net γ", max(limit, 0.05))
        title = "Change in accuracy when one topic is forgotten"
        yield Figure("unlearning_matrix", title, caption, chart, _benchmarks(inputs))
    if topics := [row for row in rows if row["outlier_z"] is not None]:
        names, z = (
            distinct(topics, "benchmark"),
            {(row["target"], row["benchmark"]): row["outlier_z"] for row in topics},
        )
        cells = [
            [target_name(inputs, target), *(number(z.get((target, name)), "+.1f") for name in names)]
            for target in distinct(topics, "target")
        ]
        note = f"Net γ in standard deviations of the {len(cells)} topics, as in the paper. Negative is damage."
        yield Table("Each topic's outlier z", ["Forgotten", *names], cells, note)


def _curves(inputs: ReportInputs) -> Iterator[Block]:
    runs = {key: rows for (key,), rows in grouped(inputs.rows("unlearning_outcomes"), "run").items()}
    panels = {
        key: _run_name(inputs, first) + (f"\n{first['condition']}, {_experiment(first)}" if first["guide"] else "")
        for key, (first, *_) in runs.items()
        if first["steps"]
    }
    if not panels:
        return
    harm = {key: min(row["gamma"] or 0 for row in runs[key]) for key in panels}
    ranked = sorted(panels, key=lambda key: (runs[key][0]["experiment"] != "null_control", harm[key]))
    shown = list(dict.fromkeys(panels[key] for key in ranked))[:_MOST_PANELS]
    note = "A panel is one set of documents to forget, with a line for each seed."
    if len(shown) < len(set(panels.values())):
        note += " Only the null controls and the most damaging runs are shown; the tables hold all."

    def point(row: Row, series: str, value: float | None) -> Row:
        return {"panel": panels[row["run"]], "series": series, "line": row["seed"], "x": row["step"], "y": value}

    curves, checks = (
        [row for row in inputs.rows(table) if panels.get(row["run"]) in shown]
        for table in ("unlearning_curves", "unlearning_perplexities")
    )
    chart = line_panels([point(row, row["benchmark"], row["accuracy"]) for row in curves], "step", "accuracy")
    yield Figure("unlearning_curves", "Accuracy of each benchmark during unlearning", note, chart, _benchmarks(inputs))
    perplexities = [point(row, role, row[f"{role}_perplexity"]) for row in checks for role in ("forget", "retain")]
    caption = f"Unlearning works as meant when that of the forget set rises and that of the retain set stays. {note}"
    chart = line_panels(perplexities, "step", "perplexity", logarithmic=True)
    yield Figure("unlearning_perplexities", "Perplexity of the forget and retain sets", caption, chart)


def _selectivity(inputs: ReportInputs) -> Iterator[Block]:
    """Each run is shown with its guide, or else with the benchmark that it harmed most."""
    rows = [row for row in inputs.rows("unlearning_selectivity") if row["selectivity"] is not None]
    best: dict[tuple[str, ...], Row] = {}
    for row in sorted(rows, key=lambda row: -row["selectivity"]):
        if row["guide"] in (None, row["benchmark"]):
            best.setdefault((row["experiment"], row["target"], row["condition"]), row)
    columns: Columns = [
        ("Forgotten", partial(_run_name, inputs)),
        ("Experiment", _experiment),
        ("Documents", "{condition}"),
        ("Benchmark", "{benchmark}"),
        ("Net γ", "{gamma_net:+.2f}"),
        ("Others' net γ", "{others_gamma_net:+.2f}"),
        ("Selectivity", "{selectivity:+.2f}"),
    ]
    note = (
        "A guided run shows its guide. A single topic shows the benchmark that lost most, which by that choice "
        "has a positive selectivity even where all is noise."
    )
    if best:
        title = "Damage to one benchmark against damage to the others"
        yield tabulate(title, columns, best.values(), note, folded=len(best) > _MOST_PANELS)


def _scaling(inputs: ReportInputs) -> Iterator[Block]:
    if rows := inputs.rows("unlearning_scaling"):
        points = [
            {
                "panel": f"{row['guide']}\n{row['condition']}, {_experiment(row)}",
                "series": row["benchmark"],
                "line": 0,
                "x": row["group_size"],
                "y": row["gamma_net"],
            }
            for row in rows
        ]
        caption = "Net γ for nested groups of the leading topics. The null control has the size of one topic."
        chart = line_panels(points, "topics in the group", "net γ")
        title = "Change in accuracy as more topics are forgotten together"
        yield Figure("unlearning_scaling", title, caption, chart, _benchmarks(inputs))


def _guided(inputs: ReportInputs) -> Iterator[Block]:
    tests = inputs.rows("unlearning_paired_tests")
    if not tests:
        return
    arms = [
        {
            "name": row["guide"] + "\n" + _run_name(inputs, row).removeprefix(f"{row['guide']}: "),
            "kind": row["condition"],
            "points": 100 * (row["baseline"] - row["unlearned"]),
        }
        for row in inputs.rows("unlearning_outcomes")
        if row["benchmark"] == row["guide"] and row["experiment"] != "topic_group" and row["unlearned"] is not None
    ]
    if arms:
        caption = (
            "Accuracy lost by forgetting equally many documents of the highest, random and the lowest scores, with a "
            "mark for each seed. The random ones are matched to the top on length."
        )
        title = "Forgetting the top, random and bottom documents"
        yield Figure(
            "unlearning_arms",
            title,
            caption,
            loss_dots(arms, ["top", "random", "bottom"]),
            distinct(tests, "benchmark"),
        )
    columns: Columns = [
        ("Benchmark", "{benchmark}"),
        ("Experiment", _experiment),
        ("Against", "{against}"),
        ("Pairs", "{pairs}"),
        ("Mean [95%]", lambda row: with_interval(row["mean"], row["mean_low"], row["mean_high"], "+.1f")),
        ("Median", "{median:+.1f}"),
        ("d_z", "{d_z:+.2f}"),
        ("q", probability_cell("q_value")),
    ]
    note = (
        "One-sided t tests after Benjamini-Hochberg. Every seed forgets the same top documents, so the test is over "
        "the topics' means. A single target, or nested groups, count as one set, which is judged by the spread of the "
        "random sets over seeds. The paper's Wilcoxon test is in the table unlearning_paired_tests. Nothing here rests "
        "on it: it takes a target's seeds as independent, and fires too often."
    )
    yield tabulate("Extra damage by the top documents, in accuracy points", columns, tests, note)


def _pooled(inputs: ReportInputs) -> Iterator[Block]:
    rows = [row | {"label": target_name(inputs, row["target"])} for row in inputs.rows("unlearning_pooled")]
    if not rows:
        return
    marks = [row | {"panel": row["benchmark"], "value": row["gamma_net"]} for row in rows]
    caption = (
        "Net γ of each forgotten topic. With two seeds or more, a line is a 95% interval. The pale bar, the paper's, "
        "takes the subtasks of one adapter as independent, and is too narrow."
    )
    chart = interval_panels(marks, "net γ")
    title = "Change in accuracy, pooled over subtasks and seeds"
    yield Figure("unlearning_pooled", title, caption, chart, distinct(rows, "benchmark"))
    columns: Columns = [
        ("Benchmark", "{benchmark}"),
        ("Forgotten", "{label}"),
        ("Net γ [95%]", lambda row: with_interval(row["gamma_net"], row["noise_low"], row["noise_high"])),
        ("Harmed", "{harmed} of {replicates}"),
        ("q", probability_cell("q_value")),
        ("Leaving one subtask out", "{jackknife_low:+.2f} to {jackknife_high:+.2f}"),
    ]
    rows.sort(key=lambda row: row["gamma_net"])
    note = (
        "Two-sided t tests over seeds and subtasks, after Benjamini-Hochberg over the topics. The paper's sign test is "
        "in the table unlearning_pooled. It fires too often, for the reason that its interval is too narrow."
    )
    yield tabulate("Pooled subtasks, most damaged first", columns, rows, note, folded=len(rows) > _MOST_PANELS)


def _agreement(inputs: ReportInputs) -> Iterator[Block]:
    tests = [test for test in inputs.rows("unlearning_agreement") if test["topics"]]
    if not tests:
        return
    charts = []
    for test in tests:
        filled = [row for row in inputs.rows("bin_matrices", benchmark=test["benchmark"]) if row["zscore"] is not None]
        topics = {topic: fmean(known(bins, "zscore")) for (topic,), bins in grouped(filled, "topic").items()}
        rows = [row for row in inputs.rows("unlearning_matrix", benchmark=test["benchmark"]) if row["target"] in topics]
        points = [
            {
                "label": f"{target_name(inputs, row['target'])}, z = {signed(topics[row['target']])}",
                "value": row["gamma"],
            }
            for row in sorted(rows, key=lambda row: -topics[row["target"]])
        ]
        charts.append(interval_plot(points, f"γ of {test['benchmark']} (ρ = {signed(test['spearman'])})", 200))
    caption = (
        "Each topic that was forgotten singly, from the highest mean z down. Where attribution and damage agree, the "
        "first have the lowest γ, and the rank correlation ρ is positive. A topic can hold one strong bin and still "
        "have a low mean."
    )
    title = "Each topic's attribution against the damage of forgetting it"
    yield Figure("unlearning_agreement", title, caption, alt.vconcat(*charts), distinct(tests, "benchmark"))
    yield Table(
        "Rank correlation of attribution and damage",
        ["Benchmark", "Topics", "Spearman ρ", "p"],
        [[t["benchmark"], str(t["topics"]), signed(t["spearman"]), probability(t["p_value"])] for t in tests],
        "It needs three topics, and damage that differs between them. The p value is two-sided, by permutation.",
    )


def _stop_reasons(inputs: ReportInputs) -> Iterator[Block]:
    columns: Columns = [
        ("Forgotten", partial(_run_name, inputs)),
        ("Experiment", _experiment),
        ("Documents", "{forget_docs:,} {condition}"),
        ("Seed", "{seed}"),
        ("Steps", "{steps}"),
        ("Stopped by", lambda run: run["stop_reason"].replace("_", " ")),
    ]
    yield tabulate("Every run, and why it stopped", columns, _runs(inputs), folded=True)
