"""The section on the corpus's skew, and on how the sample fills the bins."""

from collections.abc import Iterator

import altair as alt

from capprov.report.heatmaps import bin_heatmap
from capprov.report.sections import (
    Block,
    Columns,
    Figure,
    ReportInputs,
    Section,
    Table,
    interval_cell,
    tabulate,
)
from capprov.report.style import FROM_ZERO, SEQUENTIAL, data
from capprov.report.wording import count, listing, number
from capprov.schemas import Row, known

_SHORT_BINS_SHOWN, _SHORT_BINS_NAMED, _MOST_ESTIMATES = 50, 5, 600


def _size_figures(inputs: ReportInputs, bins: list[Row]) -> Iterator[Figure]:
    if len(inputs.axes) > 1:  # with one axis, the marginals show the same
        rows = [row | {"detail": f"{row['doc_count']:,.0f}"} for row in bins if row["doc_count"]]
        least, most = min(sizes := known(rows, "doc_count")), max(*sizes, 2 * min(sizes))
        scale = alt.Scale(type="log", scheme=SEQUENTIAL, domain=[least, most])
        chart = bin_heatmap(inputs.taxonomy, rows, "doc_count", "documents", scale=scale, ticks=[least, most])
        caption = (
            f"Unique documents in each bin{', estimated' * bool(_estimated(inputs))}, on a log scale. Grey is empty."
        )
        yield Figure("corpus-bins", "Documents in the corpus", caption, chart)
    if len({row["sampled"] for row in bins}) > 1 and any(row["sampled"] < row["doc_count"] for row in bins):
        rows = [row for row in bins if row["sampled"]]
        chart = bin_heatmap(inputs.taxonomy, rows, "sampled", "documents", scale=FROM_ZERO)
        yield Figure(
            "sample-fill", "Documents in the working set", "How many were drawn from each bin to be scored.", chart
        )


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
                x=alt.X("share:Q", title=inputs.say(f"share, by {axis}"), axis=alt.Axis(format="~%", tickCount=2)),
                y=alt.Y("label:N", title=None, scale=alt.Scale(domain=labels), axis=alt.Axis(ticks=False)),
                yOffset="measure:N",
                color=alt.Color("measure:N", title=None, legend=alt.Legend(orient="bottom")),
            ).properties(width=260 // len(inputs.axes) - 25, height=16 * len(labels))
        )
    caption = "Each label's share of the labelled corpus's documents and tokens."
    title = f"The corpus by {listing(inputs.axes)}"
    return [Figure("corpus-marginals", title, caption, alt.hconcat(*charts, spacing=10))] if charts else []


def _short_bins_table(inputs: ReportInputs) -> list[Block]:
    short = sorted(inputs.rows("underfilled_bins"), key=lambda row: row["doc_count"])
    rows = [
        [inputs.bin_name(row), f"{row['doc_count']:,}", f"{row['token_count']:,}", f"{row['wanted']:,} {row['unit']}"]
        for row in short[:_SHORT_BINS_SHOWN]
    ]
    is_uneven = 0 < len(short) < inputs.taxonomy.size  # a quota that no bin fills only means "take everything"
    note = "They stay in every analysis, with wider intervals. The table underfilled_bins lists them all."
    title = f"{count(len(short), 'bin')} with fewer documents than were asked for"
    return [Table(title, ["Bin", "Documents", "Tokens", "Wanted"], rows, note, folded=True)] if is_uneven else []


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
        names = listing(map(inputs.bin_name, sorted(short, key=lambda row: -row["labelled"])), _SHORT_BINS_NAMED)
        yield f"The search stopped at labels.max_docs, which left these bins short: {names}."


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
    about = "an estimated " * bool(_estimated(inputs))
    size = f"What was read has {about}{count(documents, 'unique document')} with a bin."
    opening = (
        f"Over the corpus's {count(len(bins), 'bin')}, the Gini "
        f"coefficient (0 for equal bins, near 1 if one holds all) "
        f"is {number(summary['gini_documents'])} for documents and {number(summary['gini_tokens'])} for "
        f"tokens, and it is as diverse as {summary['effective_bins_documents']:,.0f} equal bins. The working set has "
        f"{count(sampled, 'document')} in {count(len(filled), 'bin')}. A proportional draw would leave "
        f"{count(starved, 'bin')} with fewer documents than an equal draw of the same size."
    )
    figures = [*_marginals_figure(inputs), *_size_figures(inputs, bins)]
    blocks = [opening, *figures, *_short_bins_table(inputs), *_estimates_table(inputs)]
    return Section(
        "corpus", "What does the corpus hold?", [size, *_scope_findings(inputs)], blocks, "Its bins and sizes"
    )
