"""The section with each query set's map, its marginals and its strongest bins."""

from collections.abc import Iterator

import altair as alt
import numpy as np

from capprov.report.documents import strongest_documents
from capprov.report.findings import map_finding, opening_findings, ranked_bins, stands_out, z_text
from capprov.report.heatmaps import bin_heatmap, difference_heatmap
from capprov.report.plots import interval_plot, interval_row
from capprov.report.sections import Block, Figure, Folded, Heading, ReportInputs, Section, Table
from capprov.report.style import FROM_ZERO
from capprov.report.tables import Columns, interval_cell, probability_cell, tabulate
from capprov.report.trust import LEVELS, VERDICTS, blind_spots, short_verdict, trust_sentence, verdict_notes
from capprov.report.wording import count, listing, probability, signed, with_interval

_TABLED, _OPPOSING = 10, 5


def _map_figure(inputs: ReportInputs, name: str) -> Figure:
    sizes = {row["bin_id"]: row["doc_count"] for row in inputs.rows("bin_matrices", benchmark=name)}
    rows = [
        row | {"marked": stands_out(row), "detail": f"z = {z_text(row)}, {count(sizes[row['bin_id']], 'document')}"}
        for row in ranked_bins(inputs, name)
    ]
    (trust,) = inputs.rows("map_reliability", benchmark=name, level="grid")
    caption = (
        "Each bin's mean score as z across the filled bins: red is more supportive than the average bin, and blue "
        "less. A dot marks a difference from the average bin at a false discovery rate of 5%. Extreme values are "
        "written out, and grey bins are empty."
    )
    chart = bin_heatmap(inputs.taxonomy, rows, faded=trust["verdict"] == "mostly_noise")
    notes = [*verdict_notes("map", trust), *(blind_spots(inputs, trust) if any(map(stands_out, rows)) else [])]
    return Figure(f"map-{inputs.stem(name)}", f"Influence on {name}", caption, chart, [name], name, notes)


def _pooled_figure(inputs: ReportInputs, name: str) -> list[Figure]:
    rows = [
        row | {"detail": f"score {with_interval(row['pooled_score'], row['pooled_low'], row['pooled_high'], '+.2g')}"}
        for row in inputs.rows("bin_matrices", benchmark=name)
        if row["pooled_zscore"] is not None
    ]
    caption = (
        "Each bin is shrunk towards what its topic and format predict, as far as its noise warrants. This is the best "
        "guess at the map that a far larger study would give, on the same scale. It is no test."
    )
    noise = all(row["verdict"] == "mostly_noise" for row in inputs.rows("map_reliability", benchmark=name))
    notes = ["The bins, topics and formats behind this figure are all mostly noise, so it is faded."] * noise
    chart = bin_heatmap(inputs.taxonomy, rows, "pooled_zscore", "pooled z", faded=noise)
    figure = Figure(f"pooled-{inputs.stem(name)}", f"Pooled influence on {name}", caption, chart, [name], notes=notes)
    return [figure] if rows else []


def _marginals_figure(inputs: ReportInputs, name: str) -> list[Figure]:
    rows = inputs.rows("marginals", benchmark=name)
    if not rows:
        return []
    ends = [row[key] for row in rows for key in ("mean_z", "low", "high") if row[key] is not None]
    margin = 0.04 * (max(ends) - min(ends))
    charts, notes = [], []
    for trust in inputs.rows("map_reliability", benchmark=name):
        axis = trust["level"]
        if own := sorted((row for row in rows if row["axis"] == axis), key=lambda row: -row["mean_z"]):
            points = [interval_row(inputs.label(axis, row["label"]), row, "mean_z") for row in own]
            charts.append(interval_plot(points, f"mean z of the {axis}", 230, [min(ends) - margin, max(ends) + margin]))
            if trust["verdict"] != "reliable":
                notes.append(f"The {LEVELS[axis]} is {short_verdict(trust)}.")
    caption = (
        "The unweighted mean z of each label's bins, with a 95% interval over all measured sources of noise. Filled "
        "dots differ from zero at a false discovery rate of 5%."
    )
    title, chart = f"Influence on {name}, by {listing(inputs.axes)}", alt.hconcat(*charts, spacing=30)
    return [Figure(f"marginals-{inputs.stem(name)}", title, caption, chart, [name], notes=notes)]


def _strongest_table(inputs: ReportInputs, name: str) -> Table:
    ranked = ranked_bins(inputs, name)
    shown = ranked if len(ranked) <= _TABLED + _OPPOSING else ranked[:_TABLED] + ranked[-_OPPOSING:]
    columns: Columns = [
        ("Rank", "{rank}"),
        ("Bin", inputs.bin_name),
        ("z", z_text),
        ("q against the average", probability_cell("z_q_value")),
        ("Mean score", interval_cell("mean_score", "+.2g")),
        ("q against zero", probability_cell("q_value")),
        ("Draws in the top", "{top_share:.0%}"),
    ]
    return tabulate("Highest and lowest bins", columns, shown, folded=True)


def _mass_figures(inputs: ReportInputs, name: str) -> Iterator[Figure]:
    rows = inputs.rows("bin_matrices", benchmark=name)
    notes, stem = inputs.noise_notes([name]), inputs.stem(name)
    if total := sum(abs(row["natural_mass"] or 0) for row in rows):
        shares = [row | {"share": 100 * row["natural_mass"] / total} for row in rows if row["doc_count"]]
        sizes = [abs(row["share"]) for row in shares if row["share"]]
        limit = float(np.quantile(sizes, 0.99, method="higher"))
        chart = bin_heatmap(inputs.taxonomy, shares, "share", "% of mass", limit)
        caption = (
            "Each bin's mean score times its share of the corpus's documents, as a share of the summed absolute "
            "values. The map above asks which kind of text helps; this asks where the corpus's help comes from."
        )
        title = f"Influence on {name}, weighted to the corpus"
        yield Figure(f"natural-mass-{stem}", title, caption, chart, [name], notes=notes)
    if total := sum(row["absolute_mass"] or 0 for row in rows):
        shares = [row | {"share": 100 * row["absolute_mass"] / total} for row in rows if row["doc_count"]]
        chart = bin_heatmap(inputs.taxonomy, shares, "share", "% of mass", scale=FROM_ZERO)
        caption = "Each bin's share of the summed absolute scores. A bin with fewer scored documents holds less."
        yield Figure(f"absolute-mass-{stem}", f"Absolute influence on {name}", caption, chart, [name])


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
    chart = difference_heatmap(inputs.taxonomy, rows, "right − wrong, in z", faded=not differ)
    notes = inputs.noise_notes([name])
    if not differ:
        notes.append("Noise alone can give such a difference, so the cells are faded.")
    caption = f"z from the correctly answered queries minus z from the others, each standardised alone. {outcome}"
    title = f"Right against wrong answers on {name}"
    return [Figure(f"correctness-{inputs.stem(name)}", title, caption, chart, [name], notes=notes)]


def _map_blocks(inputs: ReportInputs, name: str) -> list[Block]:
    marginals = [row for row in inputs.rows("map_reliability", benchmark=name) if row["level"] != "grid"]
    return [
        map_finding(inputs, name),
        _map_figure(inputs, name),
        *_pooled_figure(inputs, name),
        *_marginals_figure(inputs, name),
        *([" ".join(trust_sentence(inputs, row) for row in marginals)] if len(inputs.axes) > 1 and marginals else []),
        *strongest_documents(inputs, name),
        _strongest_table(inputs, name),
        Folded("Corpus-weighted and absolute mass", list(_mass_figures(inputs, name))),
        Folded("Right against wrong answers", _correctness(inputs, name)),
    ]


def maps_section(inputs: ReportInputs) -> Section:
    blocks: list[Block] = []
    benchmarks = list(inputs.study.benchmarks)
    for name in benchmarks:
        blocks += [Heading(name), *_map_blocks(inputs, name)]
    if probes := [name for name in inputs.study.query_sets if name not in benchmarks]:
        blocks.append(Heading("Probes"))
        for name in probes:
            flag = ", flagged by the gate" if name in inputs.warnings else ""
            blocks.append(Folded(f"{name}: {VERDICTS[inputs.verdict(name)]}{flag}", _map_blocks(inputs, name)))
    return Section("maps", "Maps", opening_findings(inputs), blocks)
