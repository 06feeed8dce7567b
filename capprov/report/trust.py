"""The section on how far each map can be trusted, and the sentences that other sections borrow from it."""

from math import ceil

import altair as alt

from capprov.report.plots import panels
from capprov.report.regions import support_text
from capprov.report.sections import Block, Columns, Figure, ReportInputs, Section, tabulate
from capprov.report.style import CATEGORIES
from capprov.report.wording import listing, number, span
from capprov.schemas import Row, grouped, known
from capprov.schemas.analysis import wave_verdict

VERDICTS = {
    "reliable": "reliable",
    "partly_noise": "partly noise",
    "mostly_noise": "mostly noise",
    "unknown": "of unknown reliability",
}
LEVELS = {"grid": "bins", "topic": "topics", "format": "formats"}
_SOURCES = ("documents", "queries", "projections")
_SHAPES = ["circle", "square", "triangle", "diamond"]
_NEEDS = {"documents": "one document a bin", "queries": "one query", "projections": "one projection"}


def short_verdict(row: Row) -> str:
    """Such as `mostly noise (reliability 0.12)`."""
    if row["reliability"] is None:
        return VERDICTS[row["verdict"]]
    ceiling = "at most " if any(row.get(source, 0) is None for source in _SOURCES) else ""
    lucky = row["verdict"] == "mostly_noise" and row["reliability"] >= 0.5
    doubt = ", which noise alone can reach here" if lucky else ""
    return f"{VERDICTS[row['verdict']]} (reliability {ceiling}{number(row['reliability'])}{doubt})"


def blind_spots(inputs: ReportInputs, row: Row) -> list[str]:
    """What a region that this map names was not tested against."""
    notes = []
    if unmeasured := [name for name in _SOURCES if row[name] is None]:
        notes.append(f"The test leaves out noise from {listing(unmeasured)}.")
    if inputs.study.attribution.projections == 2:
        notes.append("With only two projections, noise passes the test more often.")
    return notes


def rest_text(inputs: ReportInputs, grid: Row) -> str:
    """Says how far the bins that are not named can be read."""
    if grid["verdict"] == "reliable" and grid["rest"] != "mostly_noise":
        return "The map as a whole is reliable."
    some = inputs.rows("bin_intervals", benchmark=grid["benchmark"], named=True)
    return f"{'The other' if some else 'Single'} bins are {VERDICTS[grid['rest']]}."


def unmeasured_text(row: Row) -> str:
    if not (unmeasured := [name for name in _SOURCES if row[name] is None]):
        return ""
    return f"Noise from {listing(unmeasured)} cannot be estimated with {listing(map(_NEEDS.__getitem__, unmeasured))}."


def _more_documents(inputs: ReportInputs, growth: float) -> str:
    if inputs.partial:
        return "documents a bin (score the remaining waves)"
    if any(row["decision"] == "reached" for row in inputs.rows("wave_reliability")):
        return "documents a bin (sample.until_reliability)"
    if sum(row["left_short"] for row in inputs.rows("bin_estimates")) > inputs.taxonomy.size / 2:
        return "documents a bin (labels.max_docs left most bins short)"
    filled = [row for row in inputs.rows("corpus_bins") if row["sampled"]]
    enlarge = "raise corpus.file_share" if inputs.study.corpus.file_share < 1 else "add to the corpus"
    if sum(row["doc_count"] > 0 for row in inputs.rows("underfilled_bins")) > len(filled) / 2:
        shorter = ", or lower sample.min_tokens" * (inputs.study.sample.min_tokens > 2)  # fewer have no loss
        return f"documents a bin (most have run out: {enlarge}{shorter})"
    sample = inputs.study.sample
    key = next(key for key in ("tokens_per_bin", "proportional_docs", "docs_per_bin") if getattr(sample, key))
    if sum(row["eligible"] < growth * row["sampled"] for row in filled) > len(filled) / 2:
        return f"documents a bin (sample.{key}, and {enlarge}, since most bins lack so many)"
    return f"documents a bin (sample.{key})"


def _more_queries(inputs: ReportInputs, name: str) -> str:
    limit = inputs.study.query_sets[name].limit
    is_cut = limit and any(row["items"] == limit for row in inputs.rows("benchmark_gate", benchmark=name))
    return f"queries (raise its limit from {limit:,})" if is_cut else "queries (all of its items are used: add more)"


def remedy(inputs: ReportInputs, row: Row) -> str:
    """The setting that would help this map most, if any would."""
    if not (source := row["limited_by"]):
        return ""
    more = "projections (attribution.projections)"
    if source == "documents":
        more = _more_documents(inputs, row["growth"] or 2)
    elif source == "queries":
        more = _more_queries(inputs, row["benchmark"])
    return f"about {ceil(row['growth'])} times the {more}" if row["growth"] else f"more {more}"


def trust_sentence(inputs: ReportInputs, row: Row) -> str:
    """Sums up a whole map, for the UI."""
    name, more = row["benchmark"], remedy(inputs, row)
    sentences = [f"For {name}: {support_text(inputs, name)}", rest_text(inputs, row)]
    return " ".join(filter(None, [*sentences, unmeasured_text(row), more and f"Use {more}."]))


def level_rows(inputs: ReportInputs, table: str, **equal: str) -> list[Row]:
    """With a single axis, its marginal is the map itself."""
    return [row for row in inputs.rows(table, **equal) if row["level"] == "grid" or len(inputs.axes) > 1]


def reliability_figure(inputs: ReportInputs) -> Figure:
    names, kinds = list(inputs.study.query_sets), [*_SOURCES, "all together"]
    titles = {level: inputs.say(plural.capitalize()) for level, plural in LEVELS.items()}
    rows = [
        {"panel": titles[row["level"]], "name": row["benchmark"], "source": kind, "value": row[column]}
        for row in level_rows(inputs, "map_reliability")
        for kind, column in zip(kinds, [*_SOURCES, "reliability"], strict=True)
    ]
    x = alt.X("value:Q", scale=alt.Scale(domain=[0, 1], padding=7), title="reliability")
    y = alt.Y("name:N").scale(domain=names)
    legend = alt.Legend(title="Noise from", titleOrient="top")
    marks = alt.Chart(width=95, height=44 * len(names)).mark_point(filled=True, size=60, opacity=1)
    chart = marks.encode(
        x=x.axis(values=[0, 0.5, 1], format="~g"),
        y=y.axis(title=None, ticks=False, labelPadding=6, grid=True, tickBand="extent", gridColor="#cfcfcf"),
        yOffset=alt.YOffset("source:N").scale(domain=kinds),
        color=alt.Color("source:N", legend=legend).scale(domain=kinds, range=[*CATEGORIES[:3], "black"]),
        shape=alt.Shape("source:N", legend=legend).scale(domain=kinds, range=_SHAPES),
        tooltip=["name:N", "source:N", "value:Q"],
    )
    caption = (
        "Reliability is the share of the variance between bins that is not noise, and so the correlation to expect "
        "with a repeat of the study that draws that source afresh. A map needs 0.5 to be more than noise, and 0.8 to "
        "be reliable. A source with no mark could not be estimated."
    )
    return Figure(
        "reliability", "Reliability against each kind of noise", caption, panels(chart, rows, columns=3), names
    )


def _waves(inputs: ReportInputs) -> tuple[list[str], list[Block]]:
    if not (rows := inputs.rows("wave_reliability")):
        return [], []
    columns: Columns = [
        ("Wave", lambda row: f"{row['wave'] + 1}"),
        ("Documents", "{documents:,}"),
        ("", "{benchmark}"),
        ("Reliability", "{reliability:.2f}"),
        ("At most, with endless documents", "{ceiling:.2f}"),
    ]
    table = tabulate("Reliability after each wave", columns, rows, folded=True)
    return [wave_verdict(rows[-1], inputs.study.sample.until_reliability)], [table]


def _reliability_finding(inputs: ReportInputs) -> list[str]:
    rows = [row for row in level_rows(inputs, "map_reliability") if row["benchmark"] in inputs.study.benchmarks]
    spans = [
        f"{span(values)} for {LEVELS[level]}"
        for (level,), own in grouped(rows, "level").items()
        if (values := known(own, "reliability"))
    ]
    return [
        f"Reliability is the correlation to expect with a repeat of the study. Here it is {listing(spans)}. A map with "
        "0.5 or more is still called mostly noise if noise alone can reach that, or if its named bins make the figure."
    ] * bool(spans)


def trust_section(inputs: ReportInputs) -> Section:
    columns: Columns = [
        ("", "{benchmark}"),
        ("", lambda row: inputs.say(LEVELS[row["level"]])),
        ("Verdict", lambda row: VERDICTS[row["verdict"]].removeprefix("of ")),
        ("Without the named", lambda row: VERDICTS.get(row["rest"], "").removeprefix("of ")),
        ("Together", "{reliability:.2f}"),
        *((source.capitalize(), f"{{{source}:.2f}}") for source in _SOURCES),
        ("Needs more", "{limited_by}"),
    ]
    stopped, wave_blocks = _waves(inputs)
    blocks: list[Block] = [
        "Three things were drawn at random: the documents of each bin, the queries, and the projections that "
        "compress the gradients. Each adds noise, which can be measured wherever at least two were drawn. A region "
        "is named if it differs from the average bin at a false discovery rate of 1% against all three. A bin is also "
        "named if, without its strongest document, it leads by more than noise makes any bin lead."
        + " A topic or format must hold without its strongest named bin."
        * (len(inputs.axes) > 1),
        "That is a question about one region. Reliability is about a whole map, so one strong bin can be "
        "certain while the order of the rest is noise. A verdict is firm unless there is a stated doubt: the model is "
        "not shown to have the capability, a source of noise is not well measured, or the template, length or copies "
        "of the benchmark could explain the map.",
        reliability_figure(inputs),
        tabulate("Reliability of the order of the regions", columns, level_rows(inputs, "map_reliability")),
        *wave_blocks,
    ]
    return Section("trust", "How much of each map is noise?", [*_reliability_finding(inputs), *stopped], blocks)
