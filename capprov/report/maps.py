"""The section with each query set's map: its bins, topics and formats."""

import altair as alt
import numpy as np

from capprov.report.heatmaps import bin_heatmap, difference_heatmap
from capprov.report.plots import interval_plot, interval_row
from capprov.report.regions import LISTED, named_regions, ranked_bins, regions_text
from capprov.report.sections import (
    Block,
    Columns,
    Figure,
    Folded,
    Heading,
    ReportInputs,
    Section,
    Table,
    interval_cell,
    probability_cell,
    tabulate,
)
from capprov.report.trust import VERDICTS, blind_spots, short_verdict
from capprov.report.verdicts import verdict_of
from capprov.report.wording import count, listing, number, probability, signed, with_interval
from capprov.schemas import Row

_TABLED, _OPPOSING, _IN_WORDS = 10, 5, 24


def _map_figure(inputs: ReportInputs, name: str) -> Figure:
    sizes = {row["bin_id"]: row["doc_count"] - row["left_out"] for row in inputs.rows("bin_matrices", benchmark=name)}

    def detail(row: Row) -> str:
        clear = "clear of the noise" if row["named"] else "not clear of the noise"
        return f"z = {number(row['zscore'], '+.1f')}, {clear}, {count(sizes[row['bin_id']], 'document')}"

    rows = [
        row | {"marked": row["named"], "detail": detail(row), "interval": (row["z_low"], row["z_high"])}
        for row in ranked_bins(inputs, name)
    ]
    (trust,) = inputs.rows("map_reliability", benchmark=name, level="grid")
    bins = [region for region in named_regions(inputs, name) if region.level == "bin"]
    key = "Grey is empty" if len(inputs.axes) > 1 else "A line is a 95% interval over all measured noise"
    caption = (
        f"Each bin's mean score, as z: red is more supportive than the average bin, and blue less. {key}. A dot "
        f"marks a bin that is clear of the noise. {regions_text(inputs, bins)}"
    )
    marked = any(row["named"] for row in rows)
    faded = trust["rest"] == "mostly_noise"
    rest = f"{'Bins without a dot' if marked else 'Single bins'} are {VERDICTS[trust['rest']]}{', and faded' * faded}."
    notes = [rest] * (faded or trust["verdict"] != "reliable") + blind_spots(inputs, trust) * marked
    chart = bin_heatmap(inputs.taxonomy, rows, faded=faded)
    return Figure(f"map-{inputs.stem(name)}", f"Influence on {name}", caption.strip(), chart, [name], name, notes)


def _pooled_figure(inputs: ReportInputs, name: str) -> list[Figure]:
    rows = [
        row | {"detail": f"score {with_interval(row['pooled_score'], row['pooled_low'], row['pooled_high'], '+.2g')}"}
        for row in inputs.rows("bin_matrices", benchmark=name)
        if row["pooled_zscore"] is not None
    ]
    if not rows or all(row["verdict"] == "mostly_noise" for row in inputs.rows("map_reliability", benchmark=name)):
        return []
    centre = "what its topic and format predict" if len(inputs.axes) > 1 else "the average"
    caption = (
        f"Each bin is shrunk towards {centre}, as far as its noise warrants. This is the best guess at the map that a "
        "far larger study would give, on the same scale. It is no test."
    )
    chart = bin_heatmap(inputs.taxonomy, rows, "pooled_zscore", "pooled z")
    return [Figure(f"pooled-{inputs.stem(name)}", f"Pooled influence on {name}", caption, chart, [name])]


def _marginals_figure(inputs: ReportInputs, name: str) -> list[Figure]:
    rows = inputs.rows("marginals", benchmark=name)
    readable = any(row["named"] for row in rows) or any(inputs.has_order([name], axis) for axis in inputs.axes)
    if not (rows and readable and len(inputs.axes) > 1):
        return []
    ends = [row[key] for row in rows for key in ("mean_z", "low", "high") if row[key] is not None]
    margin = 0.04 * (max(ends) - min(ends))
    domain, charts, notes = [min(ends) - margin, max(ends) + margin], [], []
    for trust in inputs.rows("map_reliability", benchmark=name):
        axis = trust["level"]
        if own := sorted((row for row in rows if row["axis"] == axis), key=lambda row: -row["mean_z"]):
            points = [interval_row(inputs.label(axis, row["label"]), row, "mean_z") | _side(row) for row in own]
            charts.append(interval_plot(points, inputs.say(f"mean z of the {axis}"), 105, domain))
            if trust["verdict"] != "reliable":
                notes.append(f"The order of the {axis}s is {short_verdict(trust)}.")
    caption = (
        "The unweighted mean z of each label's bins, with a 95% interval over all measured sources of noise. Filled "
        "dots are clear of the noise. An interval alone does not show that, since among many some miss zero by luck."
    )
    title, chart = f"Influence on {name}, by {listing(inputs.axes)}", alt.hconcat(*charts, spacing=10)
    return [Figure(f"marginals-{inputs.stem(name)}", title, caption, chart, [name], notes=notes)]


def _side(row: Row) -> Row:
    return {"side": "unclear" if not row["named"] else "above" if row["mean_z"] > 0 else "below"}


def _strongest_table(inputs: ReportInputs, name: str) -> Table:
    ranked = ranked_bins(inputs, name)
    shown = ranked if len(ranked) <= _TABLED + _OPPOSING else ranked[:_TABLED] + ranked[-_OPPOSING:]
    columns: Columns = [
        ("Rank", "{rank}"),
        ("Bin", inputs.bin_name),
        ("Clear of the noise", lambda row: "yes" if row["named"] else "no"),
        ("z", lambda row: with_interval(row["zscore"], row["z_low"], row["z_high"], "+.1f")),
        ("q against the average", probability_cell("z_q_value")),
        ("Mean score", interval_cell("mean_score", "+.2g")),
        ("q against zero", probability_cell("q_value")),
        ("Draws in the top", "{top_share:.0%}"),
    ]
    note = (
        "Brackets hold 95% intervals. q is the share of false alarms to expect among bins at least as clear. The last "
        "column is how often resampling keeps it among the leading bins, under the worst kind of noise."
    )
    return tabulate("Which bins are highest and lowest?", columns, shown, note, folded=True)


def _mass_figure(inputs: ReportInputs, name: str) -> list[Figure]:
    rows = inputs.rows("bin_matrices", benchmark=name)
    if not ((total := sum(abs(row["natural_mass"] or 0) for row in rows)) and inputs.has_order([name])):
        return []
    shares = [row | {"share": 100 * row["natural_mass"] / total} for row in rows if row["doc_count"]]
    limit = float(np.quantile([abs(row["share"]) for row in shares if row["share"]], 0.99, method="higher"))
    caption = (
        "Where the corpus's help comes from: each bin's mean score times its share of the corpus's documents, as a "
        "share of the summed absolute values."
    )
    title = f"Influence on {name}, weighted to the corpus"
    chart = bin_heatmap(inputs.taxonomy, shares, "share", "% of mass", limit)
    return [Figure(f"natural-mass-{inputs.stem(name)}", title, caption, chart, [name])]


def _correctness(inputs: ReportInputs, name: str) -> list[Block]:
    (test,) = inputs.rows("correctness_tests", benchmark=name)
    rows = inputs.rows("correctness_differentials", benchmark=name)
    sides = f"{test['correct']:,} right and {test['incorrect']:,} wrong answers"
    if not test["correct"] + test["incorrect"]:
        return ["No correctness differential: the queries were not evaluated."]
    if not rows or test["p_value"] is None:
        return [f"No correctness differential: it needs two queries on each side and three bins, and has {sides}."]
    differ = test["p_value"] < 0.05
    outcome = (
        f"The maps of {sides} correlate at r = {signed(test['pearson'])}, and differ by "
        f"{'more' if differ else 'no more'} than their noise (p = {probability(test['p_value'])})."
    )
    if not differ:
        return [outcome]
    chart = difference_heatmap(inputs.taxonomy, rows, "right − wrong, in z", faded=False)
    caption = f"z from the correctly answered queries minus z from the others, each standardised alone. {outcome}"
    title, notes = f"Right against wrong answers on {name}", inputs.noise_notes([name])
    return [Figure(f"correctness-{inputs.stem(name)}", title, caption, chart, [name], notes=notes)]


def _map_blocks(inputs: ReportInputs, name: str) -> list[Block]:
    """It opens with the figure of the level that the verdict names."""
    above, below = (named_regions(inputs, name, sign) for sign in (1, -1))
    figures = [_map_figure(inputs, name), *_marginals_figure(inputs, name)]
    return [
        *[f"These are clearly above the average. {regions_text(inputs, above, _IN_WORDS)}"] * (len(above) > LISTED),
        *[f"These are clearly below the average. {regions_text(inputs, below, _IN_WORDS)}"] * bool(below),
        *(figures[::-1] if above and above[0].level != "bin" else figures),
        _strongest_table(inputs, name),
        Folded("What would a far larger study show?", _pooled_figure(inputs, name)),
        Folded("Where does the corpus's support come from, given each bin's size?", _mass_figure(inputs, name)),
        Folded("Do right and wrong answers draw on different bins?", _correctness(inputs, name)),
    ]


def maps_section(inputs: ReportInputs) -> Section:
    benchmarks = list(inputs.study.benchmarks)
    blocks: list[Block] = [
        Folded(name, _map_blocks(inputs, name), name == benchmarks[0], f"map-{inputs.stem(name)}")
        for name in benchmarks
    ]
    if probes := [name for name in inputs.study.query_sets if name not in benchmarks]:
        blocks += [Heading("Probes"), "A probe is a further set of queries, scored against the bins only."]
        for name in probes:
            verdict = verdict_of(inputs, name)
            own = [verdict.effect, verdict.answers["Trust"], *_map_blocks(inputs, name)]
            blocks.append(Folded(f"{name}. {verdict.support}", own, anchor=f"map-{inputs.stem(name)}"))
    return Section("maps", "Where in the corpus is the support?", [], blocks, folded_as=None)
