"""The section on the text of each map's top bins."""

import altair as alt

from capprov.report.plots import interval_panels
from capprov.report.sections import Block, Figure, ReportInputs, Section, Table
from capprov.report.style import CATEGORIES, data
from capprov.report.wording import number
from capprov.schemas import Row, distinct
from capprov.schemas.analysis import FORMAT_CLUSTERS, LEXICAL_FEATURES

_CUES_SHOWN = 4
PROXIES = Table(
    "What the open features do and do not reproduce",
    ["Feature", "Counts", "Does not reproduce"],
    [
        [
            "Words, pronouns",
            "Runs of letters; closed lists of English pronouns",
            "LIWC's tokeniser and informal spellings",
        ],
        [
            "Mental-state words",
            "Our list of verbs of thinking, knowing, wanting and feeling",
            "LIWC's cognition dictionaries; word senses",
        ],
        [
            "Dialogue, social, affect",
            "Words in groups of Empath categories",
            "LIWC's categories; the paper's unpublished groups",
        ],
        [
            "Analytic",
            "Articles and prepositions, less pronouns, auxiliaries, conjunctions, adverbs and negations",
            "LIWC's word lists and percentile scale",
        ],
        ["Clout", "We, you and social words, less I, negations and hedges", "LIWC's proprietary formula and scale"],
        [
            "Authentic",
            "I, third person, mental-state and contrast words, less negative and motion words",
            "LIWC's proprietary formula and scale; it is no measure of honesty",
        ],
        ["Tone", "Positive less negative Empath words", "LIWC's tone dictionaries and scale; negation and irony"],
    ],
    "None of these is LIWC, none was validated against it, and all assume English.",
    folded=True,
)


def _profile_figure(inputs: ReportInputs) -> list[Block]:
    rows = [row for row in inputs.rows("lexical_profiles") if row["zscore"] is not None]
    if not rows:
        return ["No lexical profile: the documents that were read do not vary."]
    names = distinct(rows, "benchmark")
    points = [
        row | {"label": LEXICAL_FEATURES[row["feature"]], "value": row["zscore"], "panel": row["benchmark"]}
        for row in rows
    ]
    caption = (
        "The top bins' mean against the corpus's, in standard deviations of the corpus's documents. The 95% interval "
        "shows how far those bins agree. It is no test: noise alone can put bins of one format at the top. The proxies "
        "are not LIWC."
    )
    chart, notes = interval_panels(points, "z against the corpus"), inputs.noise_notes(names)
    return [
        Figure(
            "lexical", "Language of the top bins", caption, chart, names, notes=notes, on_page=inputs.has_order(names)
        )
    ]


def _cluster_figure(inputs: ReportInputs) -> list[Block]:
    found = inputs.rows("provenance_cues", cue="format_cluster")
    if not found:
        return ["Format clusters need WebOrganizer's formats."]
    names, clusters = distinct(found, "benchmark"), list(FORMAT_CLUSTERS)
    baseline = "(whole corpus)"
    shares = {(row["benchmark"], row["value"]): row["top_share"] for row in found}
    shares |= {(baseline, row["value"]): row["corpus_share"] for row in found}
    rows = [
        {"name": name, "cluster": cluster, "order": clusters.index(cluster), "share": share}
        for (name, cluster), share in shares.items()
    ]
    frame = alt.Chart(data(rows), width=300, height=alt.Step(24))
    chart = frame.mark_bar(stroke="white", strokeWidth=0.8).encode(
        x=alt.X("share:Q", title="share", axis=alt.Axis(format="%", tickCount=5), scale=alt.Scale(domain=[0, 1])),
        y=alt.Y("name:N", title=None, scale=alt.Scale(domain=[*names, baseline]), axis=alt.Axis(ticks=False)),
        color=alt.Color("cluster:N").scale(domain=clusters, range=CATEGORIES[:6]).legend(title=None, columns=3),
        order="order:Q",
        tooltip=["name:N", "cluster:N", alt.Tooltip("share:Q", format=".0%")],
    )
    caption = "The share of each map's top bins in six clusters of formats, and the share of the corpus's documents."
    notes = inputs.noise_notes(names)
    return [
        Figure(
            "format-clusters",
            "Formats of the top bins",
            caption,
            chart,
            names,
            notes=notes,
            on_page=inputs.has_order(names),
        )
    ]


def _cue_table(inputs: ReportInputs) -> list[Block]:
    def shares(row: Row) -> str:
        return f"{row['value']} {number(row['top_share'], '.1%')} ({number(row['corpus_share'], '.1%')})"

    if not inputs.study.report.include_documents:
        return []
    rows = [
        [name, cue, "; ".join(map(shares, found[:_CUES_SHOWN]))]
        for name in inputs.study.query_sets
        for cue in ("source", "host")
        if (found := inputs.rows("provenance_cues", benchmark=name, cue=cue))
    ]
    columns = ["", "Cue", "Share of the top bins' documents (and of the corpus)"]
    note = "A source is the corpus file's folder, or with the dolma3 preset the collection that starts its name."
    return [Table("Where their documents come from", columns, rows, note)]


def lexical_section(inputs: ReportInputs) -> Section:
    settings = inputs.study.analysis
    opening = (
        f"This describes each map's top bins (up to {settings.top_bins}), from up to {settings.lexical_docs_per_bin} "
        "documents a bin. It plays no part in choosing them. The baseline weights each bin by its size in the corpus."
    )
    blocks = [opening, *_profile_figure(inputs), *_cluster_figure(inputs), *_cue_table(inputs), PROXIES]
    if not inputs.has_order(inputs.study.query_sets):  # the top bins are then mostly luck
        blocks = [block for block in blocks if isinstance(block, Figure)]
    return Section(
        "lexical", "What kind of text is in the top bins?", [], blocks, "Their language, formats and sources"
    )
