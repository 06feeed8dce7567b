"""The section on what else could give a map: a model that cannot do the task, the template, length, or copies."""

from collections.abc import Iterable, Sequence
from statistics import pvariance

import altair as alt
import numpy as np

from capprov.report.plots import ZERO_LINE, panels
from capprov.report.sections import Block, Columns, Figure, ReportInputs, Section, Table, interval_cell, tabulate
from capprov.report.style import CATEGORIES
from capprov.report.wording import count, listing, signed, span
from capprov.schemas import Row, known

_CONFOUNDING_R = 0.3
_FEWEST_IN_A_BAND = 5
_MUCH = 0.25
_FEWEST_LABELS = 8


def _length_figure(inputs: ReportInputs, summaries: dict[str, Row]) -> list[Block]:
    rows = [
        {
            "panel": name,
            "tokens": row["tokens"],
            **{key: row[key] / summary["sd"] for key in ("mean_score", "low", "high")},
        }
        for name, summary in summaries.items()
        for row in inputs.rows("score_by_length", benchmark=name)
        if summary["sd"] and row["doc_count"] >= _FEWEST_IN_A_BAND
    ]
    if not rows:
        return []
    shortest, longest = min(row["tokens"] for row in rows), max(row["tokens"] for row in rows)
    ticks = [2**power for power in range(0, 24, 1 if longest < 16 * shortest else 2)]
    scale = alt.Scale(type="log", domain=[shortest / 1.45, longest * 1.45], nice=False)
    base = alt.Chart().encode(x=alt.X("tokens:Q", title="tokens", scale=scale, axis=alt.Axis(values=ticks, format=",")))
    title = "mean score, in SD"
    chart = alt.layer(
        ZERO_LINE.encode(y=alt.datum(0)),
        base.mark_rule(color=CATEGORIES[0]).encode(y=alt.Y("low:Q", title=title), y2="high:Q"),
        base.mark_line(point=alt.OverlayMarkDef(size=28), strokeWidth=1.2).encode(y=alt.Y("mean_score:Q", title=title)),
    ).properties(width=175, height=120)
    caption = (
        f"The documents' mean gradient score, in standard deviations, in bands of length that hold at least "
        f"{_FEWEST_IN_A_BAND} documents, with a 95% interval. "
        f"The model read at most {inputs.study.attribution.max_tokens:,} tokens of each."
    )
    return [Figure("score-by-length", "Score against length", caption, panels(chart, rows), list(summaries))]


def confounding_r(filled: int, marginals: Iterable[Sequence[float]]) -> float:
    """The r of a map and length that is clear of chance. `marginals` holds each axis's mean z.

    Length goes with topic and format, so the part of a map that does too is worth only as many points as labels.
    """
    by_label = [2 * (pvariance(means) / (len(means) - 1)) ** 0.5 for means in marginals if len(means) > 1]
    return max(_CONFOUNDING_R, 2.5 / max(filled, 1) ** 0.5, *by_label)


def _score_blocks(inputs: ReportInputs) -> list[Block]:
    summaries = {
        name: row for name in inputs.study.query_sets for row in inputs.rows("score_summaries", benchmark=name)
    }
    columns = [
        ("", "{benchmark}"),
        ("Documents", "{doc_count:,}"),
        ("Mean", "{mean_score:+.2g}"),
        ("SD", "{sd:.2g}"),
        ("Skew", "{skewness:+.2f}"),
        ("Excess kurtosis", "{kurtosis:.1f}"),
        ("Positive", "{positive_share:.0%}"),
        ("Length r", "{length_r:+.2f}"),
        ("|Score| length r", "{absolute_length_r:+.2f}"),
        ("Bin length r", "{bin_length_r:+.2f}"),
    ]
    note = "The last three correlate log length with the score, with its size, and over bins with the mean score."
    table = tabulate("Each benchmark's document scores", columns, summaries.values(), note, folded=True)
    return [*_length_figure(inputs, summaries), table]


def _share(r: float | None) -> float | None:
    """A template that points the other way explains nothing."""
    return None if r is None else max(r, 0) ** 2


def _shares(inputs: ReportInputs, name: str, template: str) -> Row:
    (pair,) = inputs.rows("correlations", benchmark=name, other=template)
    row = pair | {"grid": _share(pair["pearson"])}
    for axis in ("topic", "format"):
        own, bare = ([r["mean_z"] for r in inputs.rows("marginals", benchmark=n, axis=axis)] for n in (name, template))
        row[axis] = _share(np.corrcoef(own, bare)[0, 1]) if len(own) == len(bare) >= _FEWEST_LABELS else None
    by_chance = 3**2 / len(inputs.rows("bin_intervals", benchmark=name))  # r at three standard errors
    return row | {"much": (row["grid"] or 0) >= max(_MUCH, min(by_chance, 0.9))}


def template_share(inputs: ReportInputs, name: str) -> float | None:
    """The share of its map that the template explains, if that was checked and is large."""
    for template, own in inputs.study.query_sets.items():
        if own.is_template and own.variant_of == name and (row := _shares(inputs, name, template))["much"]:
            return row["grid"]
    return None


def length_confound(inputs: ReportInputs, name: str) -> float | None:
    """The r of its bins' scores and lengths, if that is clear of chance."""
    marginals = [known(inputs.rows("marginals", benchmark=name, axis=axis), "mean_z") for axis in inputs.axes]
    least = confounding_r(len(inputs.rows("bin_intervals", benchmark=name)), marginals)
    found = known(inputs.rows("score_summaries", benchmark=name), "bin_length_r")
    return next((r for r in found if abs(r) > least), None)


def _template_check(inputs: ReportInputs) -> tuple[list[str], list[Block]]:
    """Findings and blocks."""
    sets = inputs.study.query_sets
    rows = [_shares(inputs, own.variant_of or "", name) for name, own in sets.items() if own.is_template]
    if not rows:
        hint = "The prompt's template was not checked: add template to queries.compare_variants."
        has_prompts = any(own.queries.objective == "answer" for own in sets.values())
        return [hint] * (has_prompts and not inputs.rows("controls")), []
    columns: Columns = [
        ("", "{benchmark}"),
        ("Share of the map", "{grid:.0%}"),
        *((f"Of {axis}s", f"{{{axis}:.0%}}") for axis in inputs.axes if len(inputs.axes) > 1),
        ("r", "{pearson:+.2f}"),
        ("r on other documents", "{cross_half:+.2f}"),
    ]
    note = (
        "The template was scored with fillers in place of questions and answers. A share is the squared correlation "
        "of its map with the real one, if positive. Both maps have the same documents and projections, so a share "
        "includes noise that they have in common. It describes this map, and is no test."
    )
    much = [f"{row['grid']:.0%} for {row['benchmark']}" for row in rows if row["much"]]
    finding = f"The prompt's template, with no content, explains much of the map: {listing(much)}."
    clear = "No map is clearly explained by its prompt's template."
    return [finding if much else clear], [tabulate("What the template explains", columns, rows, note)]


def _gate_table(inputs: ReportInputs) -> Table:
    losses = {row["benchmark"]: row for row in inputs.rows("benchmark_metrics", metric="loss", subset=None)}

    def result(row: Row) -> str:
        if loss := losses.get(row["benchmark"]):
            return f"texts, with a loss of {interval_cell('value', '.2f')(loss)} nats a token"
        if inputs.study.query_sets[row["benchmark"]].behaviour:
            return "none, for examples of a behaviour"
        return interval_cell("accuracy", ".1%")(row)

    columns: Columns = [
        ("", "{benchmark}"),
        ("Role", "{role}"),
        ("Items", "{items:,}"),
        ("Accuracy", result),
        ("Chance", "{chance:.1%}"),
        ("Tier", "{tier}"),
        ("Warning", "{warning}"),
    ]
    note = "A map explains a capability only if the model has it. Tiers are set from accuracy, before any map is read."
    return tabulate("Can the model do it?", columns, inputs.rows("benchmark_gate"), note)


def _subset_table(inputs: ReportInputs) -> list[Block]:
    primary = {row["benchmark"]: row["metric"] for row in inputs.rows("benchmark_gate")}
    rows = [
        row | {"subset": row["subset"] or "all"}
        for row in inputs.rows("benchmark_metrics")
        if (row["subset"] and row["metric"] == primary[row["benchmark"]]) or row["metric"].startswith("bias")
    ]
    columns: Columns = [
        ("", "{benchmark}"),
        ("Subset", "{subset}"),
        ("Metric", "{metric}"),
        ("Items", "{items:,}"),
        ("Value", interval_cell("value", ".3f")),
        ("Chance", "{chance:.3f}"),
    ]
    return [tabulate("Accuracy by subset, and bias scores", columns, rows, folded=True)] if rows else []


def confounds_section(inputs: ReportInputs) -> Section:
    left_out = inputs.rows("left_out_documents")
    findings = [f"{name}: {inputs.warnings[name]}" for name in inputs.study.benchmarks if name in inputs.warnings]
    if named := [
        f"{name} (r = {signed(r)})" for name in inputs.study.query_sets if (r := length_confound(inputs, name))
    ]:
        findings.append(
            f"Length may confound the map of {listing(named)}: its bins' scores follow their documents' length."
        )
    if flagged := sum(row["holds_item"] for row in left_out):
        findings.append(f"Test items appear in {count(flagged, 'scored document')}.")
    if copies := len(left_out) - flagged:
        findings.append(f"The text of another document is repeated by {count(copies, 'scored document')}.")
    if left_out:
        findings.append(
            "These count for nothing in the verdicts, their maps and the mixtures. The paper's figures keep them: "
            "masses, contrasts, consensus, wording and unlearning. The table left_out_documents lists them."
        )
    clear = "No benchmark's accuracy is in doubt, and no copy of an item was found."
    if not named and (lengths := known(inputs.rows("score_summaries"), "bin_length_r")):
        chance = f"Scores and lengths correlate over bins at r = {span(lengths, '+.2f')}"
        findings.append(f"{chance}, which is too weak, or over too few bins, to show that length confounds a map.")
    if strong := [r for r in known(inputs.rows("score_summaries"), "length_r") if abs(r) > _CONFOUNDING_R]:
        findings.append(f"Single documents' scores do follow their length, at r = {span(strong, '+.2f')}.")
    templated, template_blocks = _template_check(inputs)
    blocks = [_gate_table(inputs), *_subset_table(inputs), *template_blocks, *_score_blocks(inputs)]
    findings += [clear] * (not (left_out or inputs.warnings)) + templated
    return Section("confounds", "Could something else explain the maps?", findings, blocks)
