"""The section on the corpus's skew, and on how the sample fills the bins."""

from collections.abc import Iterator
from itertools import accumulate
from math import ceil, floor, log10
from typing import Any

import altair as alt

from capprov.report.heatmaps import bin_heatmap
from capprov.report.sections import (
    Block,
    Columns,
    Figure,
    Folded,
    ReportInputs,
    Section,
    Table,
    interval_cell,
    tabulate,
)
from capprov.report.style import FROM_ZERO, NEUTRAL, SEQUENTIAL, data
from capprov.report.wording import count, listing, number
from capprov.schemas import Row

_MEASURES = {"documents": "doc_count", "tokens": "token_count"}
_SHORT_BINS_SHOWN, _SHORT_BINS_NAMED, _MOST_ESTIMATES = 50, 5, 600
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
                x=alt.X("share:Q", title=f"share, by {axis}", axis=alt.Axis(format="~%", tickCount=2)),
                y=alt.Y("label:N", title=None, scale=alt.Scale(domain=labels), axis=alt.Axis(ticks=False)),
                yOffset="measure:N",
                color=alt.Color("measure:N", title=None, legend=alt.Legend(orient="bottom")),
            ).properties(width=105, height=16 * len(labels))
        )
    caption = "Each label's share of the labelled corpus's documents and tokens."
    title = f"The corpus by {listing(inputs.axes)}"
    return [Figure("corpus-marginals", title, caption, alt.hconcat(*charts, spacing=10))] if charts else []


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
        .encode(x=x, y=y, color=alt.Color("measure:N", title=None), strokeDash=alt.StrokeDash("measure:N", title=None)),
    ).properties(width=380, height=220)
    caption = "The share that the largest bins hold. The dashed line is a corpus with equal bins."
    return Figure("corpus-concentration", "Concentration of the corpus", caption, chart, on_page=False)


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


def _read_share(inputs: ReportInputs) -> str:
    facts = inputs.listing
    return f"Only {facts['files']:,} of the corpus's {count(facts['listed_files'], 'file')} were read."


def _estimated(inputs: ReportInputs) -> list[Row]:
    """The row of `label_summary`, if some documents were left unlabelled."""
    return [row for row in inputs.rows("label_summary") if row["labelled"] < row["documents"]]


def scope_text(inputs: ReportInputs) -> str:
    """For the first screen: how much of the corpus the study saw."""
    notes = [_read_share(inputs)] if "listed_files" in inputs.listing else []
    for row in _estimated(inputs):
        short = f", and {count(row['bins_left_short'], 'bin')} came out short" * bool(row["bins_left_short"])
        notes.append(f"Only what the sample needs was labelled, so bin sizes are estimates{short}.")
    return " ".join(notes)


def _scope_findings(inputs: ReportInputs) -> Iterator[str]:
    if "listed_files" in (facts := inputs.listing):
        scale, small = facts["listed_bytes"] / max(facts["bytes"], 1), facts["folders_rounded_up"]
        yield (
            f"{_read_share(inputs)} That is corpus.file_share. Bin sizes and tokens count just those files: the whole "
            f"corpus has {scale:,.1f} times their bytes. Copies in the other files were not seen, so counts of copies "
            "are too low, and a document with many copies is likelier to be drawn here than from the whole corpus. "
            "Only mixtures scale the sizes up to the whole corpus."
        )
        if small:
            yield f"Each folder gives at least one file, which over-represents {count(small, 'small folder')}."
    for row in _estimated(inputs):
        yield (
            f"With labels.scope: sample, {row['labelled']:,} of {count(row['documents'], 'unique document')} were "
            "labelled. So the sizes of bins, topics and formats are estimates, as are a mixture's natural weights."
        )
    if short := [row for row in inputs.rows("bin_estimates") if row["left_short"]]:
        names = [inputs.bin_name(row) for row in sorted(short, key=lambda row: -row["labelled"])[:_SHORT_BINS_NAMED]]
        more = [f"{len(short) - len(names):,} more"] * (len(short) > len(names))
        yield f"The search stopped at labels.max_docs, which left these bins short: {listing([*names, *more])}."


def _estimates_table(inputs: ReportInputs) -> list[Block]:
    columns: Columns = [
        ("Bin", inputs.bin_name),
        ("Labelled", "{labelled:,}"),
        ("Estimated documents", interval_cell("doc_count", ",.0f")),
        ("Left short by the cap", lambda row: "yes" * row["left_short"]),
    ]
    rows = sorted(inputs.rows("bin_estimates"), key=lambda row: (not row["left_short"], row["doc_count"]))
    note = "Brackets hold 95% intervals. The table bin_estimates has every bin."
    table = tabulate(
        "How large are the short and the smallest bins?", columns, rows[:_MOST_ESTIMATES], note, folded=True
    )
    return [table] if _estimated(inputs) else []


def corpus_section(inputs: ReportInputs) -> Section:
    bins = inputs.rows("corpus_bins")
    if waves := inputs.rows("wave_reliability"):  # the later waves were drawn, but never read
        most = (waves[-1]["wave"] + 1) * inputs.study.sample.wave_size
        bins = [row | {"sampled": min(row["sampled"], most)} for row in bins]
    summary = {row["statistic"]: row["value"] for row in inputs.rows("corpus_summary")}
    documents, sampled = (sum(row[column] for row in bins) for column in ("doc_count", "sampled"))
    filled = [row for row in bins if row["sampled"]]
    starved = sum(row["proportional"] < row["stratified"] for row in bins)
    about, sized = ("an estimated ", ", estimated") if _estimated(inputs) else ("", "")
    size = f"What was read has {about}{count(documents, 'unique document')} with a bin."
    opening = (
        f"Over the corpus's {count(len(bins), 'bin')}, the Gini "
        f"coefficient (0 for equal bins, near 1 if one holds all) "
        f"is {number(summary['gini_documents'])} for documents and {number(summary['gini_tokens'])} for "
        f"tokens, and it is as diverse as {summary['effective_bins_documents']:,.0f} equal bins. The working set has "
        f"{count(sampled, 'document')} in {count(len(filled), 'bin')}. A proportional draw would leave "
        f"{count(starved, 'bin')} with fewer documents than an equal draw of the same size."
    )
    sizes = _log_heatmap(inputs, {row["bin_id"]: row["doc_count"] for row in bins}, "documents")
    mean_tokens = {row["bin_id"]: row["token_count"] / max(row["doc_count"], 1) for row in bins}
    lengths = _log_heatmap(inputs, mean_tokens, "tokens")
    sample = bin_heatmap(inputs.taxonomy, filled, "sampled", "documents", scale=FROM_ZERO)
    average = "Tokens in a bin's average document, on a log scale."
    uneven = len({row["sampled"] for row in bins}) > 1
    more = [
        Figure("corpus-lengths", "Mean document length", average, lengths, on_page=False),
        Figure(
            "sample-fill",
            "Documents in the working set",
            f"What was drawn from each bin. {_GREY}",
            sample,
            on_page=uneven,
        ),
    ]
    blocks: list[Block] = [
        opening,
        Figure("corpus-bins", "Documents in the corpus", f"Unique documents{sized}, on a log scale. {_GREY}", sizes),
        *_marginals_figure(inputs),
        _concentration_figure(bins),
        Folded("How well does the sample fill the bins?", more),
        _extremes_table(inputs),
        *_short_bins_table(inputs),
        *_estimates_table(inputs),
    ]
    return Section(
        "corpus", "What does the corpus hold?", [size, *_scope_findings(inputs)], blocks, "Its bins, topics and formats"
    )
