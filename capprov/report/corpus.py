"""The section on the corpus's skew, and on how the sample fills the bins."""

from itertools import accumulate
from math import ceil, floor, log10
from typing import Any

import altair as alt

from capprov.report.heatmaps import bin_heatmap
from capprov.report.sections import Block, Figure, Folded, ReportInputs, Section, Table
from capprov.report.style import CATEGORIES, FROM_ZERO, NEUTRAL, SEQUENTIAL, data
from capprov.report.wording import count, listing, number
from capprov.schemas.rows import Row

_MEASURES = {"documents": "doc_count", "tokens": "token_count"}
_SHORT_BINS_SHOWN = 50
_GREY = "Grey bins are empty."


def _log_heatmap(inputs: ReportInputs, values: dict[int, float], legend: str) -> Any:
    rows: list[Row] = [
        {"bin_id": bin_id, "value": value, "detail": f"{value:,.0f}"} for bin_id, value in values.items() if value
    ]
    least, most = min(row["value"] for row in rows), max(row["value"] for row in rows)
    scale = alt.Scale(type="log", scheme=SEQUENTIAL, domain=[least, max(most, 2 * least)])
    steps = (1,) if most > 100 * least else (1, 2, 5) if most > 5 * least else (1, 1.5, 2, 3, 4, 5, 6, 8)
    ticks = [step * 10**power for power in range(floor(log10(least)), ceil(log10(most)) + 1) for step in steps]
    shown = [tick for tick in ticks if least <= tick <= max(most, 2 * least)]
    return bin_heatmap(inputs.taxonomy, rows, "value", legend, scale=scale, ticks=shown)


def _marginals_figure(inputs: ReportInputs) -> list[Block]:
    charts = []
    for axis in inputs.axes:
        found = sorted(inputs.rows("corpus_marginals", axis=axis), key=lambda row: -row["doc_share"])
        rows = [
            {"label": inputs.label(axis, row["label"]), "measure": measure, "share": row[column]}
            for row in found
            for measure, column in (("documents", "doc_share"), ("tokens", "token_share"))
        ]
        labels = [row["label"] for row in rows[::2]]
        chart = alt.Chart(data(rows)).mark_bar()
        charts.append(
            chart.encode(
                x=alt.X("share:Q", title=f"share of the corpus, by {axis}", axis=alt.Axis(format="~%", tickCount=4)),
                y=alt.Y("label:N", title=None, scale=alt.Scale(domain=labels), axis=alt.Axis(ticks=False)),
                yOffset="measure:N",
                color=alt.Color("measure:N", title=None, legend=alt.Legend(orient="bottom")),
            ).properties(width=230, height=18 * len(labels))
        )
    caption = "Each label's share of the labelled corpus's documents and tokens."
    title = f"The corpus by {listing(inputs.axes)}"
    return [Figure("corpus-marginals", title, caption, alt.hconcat(*charts, spacing=30))] if charts else []


def _concentration_figure(bins: list[Row]) -> Figure:
    rows = []
    for measure, column in _MEASURES.items():
        sizes = sorted((row[column] for row in bins), reverse=True)
        whole = max(sum(sizes), 1)
        rows += [
            {"measure": measure, "bins": at, "share": part / whole} for at, part in enumerate(accumulate([0, *sizes]))
        ]
    even = alt.Chart(data([{"bins": 0, "share": 0}, {"bins": len(bins), "share": 1}]))
    x = alt.X("bins:Q", title="largest bins", scale=alt.Scale(nice=False), axis=alt.Axis(tickMinStep=1, tickCount=6))
    y = alt.Y("share:Q", title="share of the corpus", axis=alt.Axis(format="%", tickCount=5))
    chart = alt.layer(
        even.mark_line(color=NEUTRAL, strokeDash=[4, 3], strokeWidth=1).encode(x=x, y=y),
        alt.Chart(data(rows))
        .mark_line()
        .encode(x=x, y=y, color=alt.Color("measure:N", title=None, scale=alt.Scale(range=CATEGORIES))),
    ).properties(width=420, height=240)
    caption = "The share that the largest bins hold. The dashed line is a corpus with equal bins."
    return Figure("corpus-concentration", "Concentration of the corpus", caption, chart)


def _extremes_table(inputs: ReportInputs) -> Table:
    heavy, light = (
        inputs.rows("corpus_extreme_bins", measure="tokens", side=side) for side in ("heaviest", "lightest")
    )
    rows = [
        [f"{a['place']}", inputs.bin_name(a), number(a["share"], ".2%"), inputs.bin_name(b), f"{b['count']:,}"]
        for a, b in zip(heavy, light, strict=True)
    ]
    columns = ["", "Heaviest", "Share of tokens", "Lightest", "Tokens"]
    return Table("The heaviest and lightest bins", columns, rows, folded=True)


def _short_bins_table(inputs: ReportInputs) -> list[Block]:
    short = sorted(inputs.rows("underfilled_bins"), key=lambda row: row["doc_count"])
    rows = [
        [inputs.bin_name(row), f"{row['doc_count']:,}", f"{row['token_count']:,}", f"{row['wanted']:,} {row['unit']}"]
        for row in short[:_SHORT_BINS_SHOWN]
    ]
    note = "They stay in every analysis, with wider intervals. The table underfilled_bins lists them all."
    title = f"{count(len(short), 'bin')} with fewer documents than were asked for"
    return [Table(title, ["Bin", "Documents", "Tokens", "Wanted"], rows, note, folded=True)] if short else []


def corpus_section(inputs: ReportInputs) -> Section:
    bins = inputs.rows("corpus_bins")
    if waves := inputs.rows("wave_reliability"):  # the later waves were drawn, but never read
        most = (waves[-1]["wave"] + 1) * inputs.study.sample.wave_size
        bins = [row | {"sampled": min(row["sampled"], most)} for row in bins]
    summary = {row["statistic"]: row["value"] for row in inputs.rows("corpus_summary")}
    documents, sampled = (sum(row[column] for row in bins) for column in ("doc_count", "sampled"))
    filled = [row for row in bins if row["sampled"]]
    starved = sum(row["proportional"] < row["stratified"] for row in bins)
    opening = (
        f"The labelled corpus has {count(documents, 'unique document')}. Over its {count(len(bins), 'bin')}, the Gini "
        f"coefficient is {number(summary['gini_documents'])} for documents and {number(summary['gini_tokens'])} for "
        f"tokens, and it is as diverse as {summary['effective_bins_documents']:,.0f} equal bins. The working set has "
        f"{count(sampled, 'document')} in {count(len(filled), 'bin')}. A proportional draw would leave "
        f"{count(starved, 'bin')} with fewer documents than an equal draw of the same size."
    )
    sizes = _log_heatmap(inputs, {row["bin_id"]: row["doc_count"] for row in bins}, "documents")
    mean_tokens = {row["bin_id"]: row["token_count"] / max(row["doc_count"], 1) for row in bins}
    lengths = _log_heatmap(inputs, mean_tokens, "tokens")
    sample = bin_heatmap(inputs.taxonomy, filled, "sampled", "documents", scale=FROM_ZERO)
    average = "Tokens in a bin's average document, on a log scale."
    more = [
        Figure("corpus-lengths", "Mean document length", average, lengths),
        Figure("sample-fill", "Documents in the working set", f"What was drawn from each bin. {_GREY}", sample),
    ]
    blocks: list[Block] = [
        opening,
        Figure("corpus-bins", "Documents in the corpus", f"Unique documents, on a log scale. {_GREY}", sizes),
        *_marginals_figure(inputs),
        _concentration_figure(bins),
        Folded("Document length and the sample's fill", more),
        _extremes_table(inputs),
        *_short_bins_table(inputs),
    ]
    return Section("corpus", "The corpus", [], blocks)
