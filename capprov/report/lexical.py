"""The section on the text of each map's top bins."""

import altair as alt

from capprov.report.plots import interval_panels
from capprov.report.sections import Block, Figure, ReportInputs, Section, Table
from capprov.report.style import CATEGORIES, data
from capprov.report.wording import number
from capprov.schemas import Row, distinct
from capprov.schemas.analysis import FORMAT_CLUSTERS, LEXICAL_FEATURES

_CUES_SHOWN = 4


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
        "shows how far those bins agree. It is no test: noise alone can put bins of one format at the top. The "
        "features come from lists of English words and from Empath. They are not LIWC, nor validated against it."
    )
    chart, notes = interval_panels(points, "z against the corpus"), inputs.noise_notes(names)
    return [Figure("lexical", "Language of the top bins", caption, chart, names, notes=notes)]


def _cluster_figure(inputs: ReportInputs) -> list[Block]:
    found = inputs.rows("provenance_cues", cue="format_cluster")
    if not found:
        return []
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
    return [Figure("format-clusters", "Formats of the top bins", caption, chart, names, notes=notes)]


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
    note = "The cue “source” is the file's folder, or with the dolma3 preset the collection that starts its name."
    return [Table("Where their documents come from", columns, rows, note)]


def lexical_section(inputs: ReportInputs) -> Section:
    settings = inputs.study.analysis
    opening = (
        f"This describes each map's top bins (up to {settings.top_bins}), from up to {settings.lexical_docs_per_bin} "
        "documents a bin. It plays no part in choosing them. The baseline weights each bin by its size in the corpus."
    )
    blocks: list[Block] = []
    if inputs.has_order(inputs.study.query_sets):  # otherwise the top bins are mostly luck
        blocks = [opening, *_profile_figure(inputs), *_cluster_figure(inputs), *_cue_table(inputs)]
    return Section("lexical", "What kind of text is in the top bins?", [], blocks, "Their language and origins")
