"""The section with each query set's map, its marginals and its strongest bins."""

from collections import Counter

import altair as alt
import numpy as np

from capprov.report.heatmaps import bin_heatmap
from capprov.report.plots import interval_plot, interval_row
from capprov.report.sections import Block, Figure, Folded, Heading, ReportInputs, Row, Section, Table
from capprov.report.style import SEQUENTIAL
from capprov.report.trust import (
    LEVELS,
    VERDICTS,
    advice,
    noise_notes,
    short_verdict,
    trust_sentence,
    verdict_notes,
    verdict_of,
)
from capprov.report.wording import count, listing, number, probability, signed, with_interval

_NAMED, _TABLED, _OPPOSING = 3, 10, 5


def _stands_out(row: Row, column: str = "z_q_value") -> bool:
    return row[column] is not None and row[column] < 0.05


def _z(row: Row) -> str:
    return with_interval(row["zscore"], row["z_low"], row["z_high"], "+.1f")


def _ranked(inputs: ReportInputs, name: str) -> list[Row]:
    return sorted(inputs.rows("bin_intervals", benchmark=name), key=lambda row: row["rank"])


def _above_average(inputs: ReportInputs, name: str) -> list[Row]:
    return [row for row in _ranked(inputs, name) if _stands_out(row) and row["zscore"] > 0]


def _opening(inputs: ReportInputs, name: str, verdict: str) -> str:
    """Leads with the bins that stand out if there are any, and else with the verdict."""
    ranked, above = _ranked(inputs, name), _above_average(inputs, name)
    if above:
        named = listing(f"{inputs.bin_name(row)} (z = {_z(row)})" for row in above[:_NAMED])
        verb, led = "stands" if len(above) == 1 else "stand", ", led by" if len(above) > _NAMED else ":"
        found = f"For {name}, {len(above)} of {count(len(ranked), 'bin')} {verb} above the average{led} {named}."
        return f"{found} As a whole the map is {verdict}."
    text = f"The map of {name} is {verdict}."
    if ranked[0]["zscore"] is None:
        return text
    highest = f"{text} Its highest bin is {inputs.bin_name(ranked[0])} (z = {_z(ranked[0])})"
    if ranked[0]["z_q_value"] is None:
        return f"{highest}, which cannot be tested."
    return f"{highest}, but no bin stands above the average once its own spread and the number of bins count."


def _marginal_sentence(inputs: ReportInputs, name: str) -> str:
    """Names a leading topic or format only from a marginal that is not itself noise."""
    found = []
    for axis in inputs.axes if len(inputs.axes) > 1 else ():
        best = max(inputs.rows("marginals", benchmark=name, axis=axis), key=lambda row: row["mean_z"], default=None)
        if best and _stands_out(best, "q_value") and verdict_of(inputs, name, axis) != "mostly_noise":
            estimate = with_interval(best["mean_z"], best["low"], best["high"])
            found.append(f"the leading {axis} is {inputs.label(axis, best['label'])} (mean z = {estimate})")
    return f"Across bins, {listing(found)}." if found else ""


def map_finding(inputs: ReportInputs, name: str, with_advice: bool = True) -> str:
    (trust,) = inputs.rows("map_reliability", benchmark=name, level="grid")
    sentences = [
        _opening(inputs, name, short_verdict(trust)),
        f"The gate flags it. {inputs.warnings[name]}" if name in inputs.warnings else "",
        _marginal_sentence(inputs, name),
        advice(trust) if with_advice else "",
    ]
    return " ".join(filter(None, sentences))


def _map_figure(inputs: ReportInputs, name: str) -> Figure:
    sizes = {row["bin_id"]: row["doc_count"] for row in inputs.rows("bin_matrices", benchmark=name)}
    rows = [
        row | {"marked": _stands_out(row), "detail": f"z = {_z(row)}, {count(sizes[row['bin_id']], 'document')}"}
        for row in _ranked(inputs, name)
    ]
    (trust,) = inputs.rows("map_reliability", benchmark=name, level="grid")
    caption = (
        "Each bin's mean score as z across the filled bins: red is more supportive than the average bin, and blue "
        "less. A dot marks a difference from the average bin at a false discovery rate of 5%. Extreme values are "
        "written out, and grey bins are empty."
    )
    chart, notes = (
        bin_heatmap(inputs.taxonomy, rows, faded=trust["verdict"] == "mostly_noise"),
        verdict_notes("map", trust),
    )
    return Figure(f"map-{inputs.stem(name)}", f"Influence on {name}", caption, chart, [name], name, notes)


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
    ranked = _ranked(inputs, name)
    shown = ranked if len(ranked) <= _TABLED + _OPPOSING else ranked[:_TABLED] + ranked[-_OPPOSING:]
    rows = [
        [
            f"{row['rank']}",
            inputs.bin_name(row),
            _z(row),
            probability(row["z_q_value"]),
            with_interval(row["mean_score"], row["low"], row["high"], "+.2g"),
            probability(row["q_value"]),
            number(row["top_share"], ".0%"),
        ]
        for row in shown
    ]
    columns = ["Rank", "Bin", "z", "q against the average", "Mean score", "q against zero", "Draws in the top"]
    return Table("Highest and lowest bins", columns, rows, folded=True)


def _mass_figures(inputs: ReportInputs, name: str) -> list[Block]:
    rows, figures = inputs.rows("bin_matrices", benchmark=name), list[Block]()
    notes, stem = noise_notes(inputs, [name]), inputs.stem(name)
    if total := sum(abs(row["natural_mass"] or 0) for row in rows):
        shares = [row | {"share": 100 * row["natural_mass"] / total} for row in rows if row["doc_count"]]
        sizes = [abs(row["share"]) for row in shares if row["share"]]
        chart = bin_heatmap(
            inputs.taxonomy, shares, "share", "% of mass", float(np.quantile(sizes, 0.99, method="higher"))
        )
        caption = (
            "Each bin's mean score times its share of the corpus's documents, as a share of the summed absolute "
            "values. The map above asks which kind of text helps; this asks where the corpus's help comes from."
        )
        title = f"Influence on {name}, weighted to the corpus"
        figures.append(Figure(f"natural-mass-{stem}", title, caption, chart, [name], notes=notes))
    if total := sum(row["absolute_mass"] or 0 for row in rows):
        shares = [row | {"share": 100 * row["absolute_mass"] / total} for row in rows if row["doc_count"]]
        chart = bin_heatmap(
            inputs.taxonomy, shares, "share", "% of mass", scale=alt.Scale(scheme=SEQUENTIAL, zero=True)
        )
        caption = "Each bin's share of the summed absolute scores. A bin with fewer scored documents holds less."
        figures.append(Figure(f"absolute-mass-{stem}", f"Absolute influence on {name}", caption, chart, [name]))
    return figures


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
        f"The maps of {sides} correlate at r = {signed(test['pearson'])}, "
        f"{'less than' if differ else 'no less than'} those of a random split (p = {probability(test['p_value'])})."
    )
    cells = [row | {"detail": with_interval(row["difference"], row["low"], row["high"])} for row in rows]
    chart = bin_heatmap(inputs.taxonomy, cells, "difference", "right − wrong, in z", faded=not differ)
    notes = [
        *noise_notes(inputs, [name]),
        *([] if differ else ["A random split of the queries differs as much, so the cells are faded."]),
    ]
    caption = f"z from the correctly answered queries minus z from the others, each standardised alone. {outcome}"
    title = f"Right against wrong answers on {name}"
    return [Figure(f"correctness-{inputs.stem(name)}", title, caption, chart, [name], notes=notes)]


def _blocks(inputs: ReportInputs, name: str) -> list[Block]:
    marginals = [row for row in inputs.rows("map_reliability", benchmark=name) if row["level"] != "grid"]
    return [
        map_finding(inputs, name),
        _map_figure(inputs, name),
        *_marginals_figure(inputs, name),
        *([" ".join(map(trust_sentence, marginals))] if len(inputs.axes) > 1 and marginals else []),
        _strongest_table(inputs, name),
        Folded("Corpus-weighted and absolute mass", _mass_figures(inputs, name)),
        Folded("Right against wrong answers", _correctness(inputs, name)),
    ]


def _overview(inputs: ReportInputs) -> str:
    """The verdict on the study as a whole, and the one setting that most of its weak maps ask for."""
    rows = [row for row in inputs.rows("map_reliability", level="grid") if row["benchmark"] in inputs.study.benchmarks]
    verdicts = Counter(row["verdict"] for row in rows)
    if len(verdicts) == 1:
        text = f"{'Both' if len(rows) == 2 else f'All {len(rows)}'} benchmark maps are {VERDICTS[rows[0]['verdict']]}."
    else:
        parts = (f"{amount} {'is' if amount == 1 else 'are'} {VERDICTS[kind]}" for kind, amount in verdicts.items())
        text = f"Of the {len(rows)} benchmark maps, {listing(parts)}."
    if "mostly_noise" in verdicts:
        text += " In a noisy map only a bin that stands out, and has a dot, is a finding."
    if weak := [row for row in rows if row["limited_by"]]:
        source = Counter(row["limited_by"] for row in weak).most_common(1)[0][0]
        worst = max((row for row in weak if row["limited_by"] == source), key=lambda row: row["growth"] or np.inf)
        text += f" {advice(worst)}"
    return text


def maps_section(inputs: ReportInputs) -> Section:
    blocks: list[Block] = []
    benchmarks = list(inputs.study.benchmarks)
    for name in benchmarks:
        blocks += [Heading(name), *_blocks(inputs, name)]
    if probes := [name for name in inputs.study.query_sets if name not in benchmarks]:
        blocks.append(Heading("Probes"))
        for name in probes:
            flag = ", flagged by the gate" if name in inputs.warnings else ""
            blocks.append(Folded(f"{name}: {VERDICTS[verdict_of(inputs, name)]}{flag}", _blocks(inputs, name)))
    alone = len(benchmarks) == 1
    findings = [map_finding(inputs, name, with_advice=alone) for name in benchmarks]
    if not alone:
        findings.insert(
            len(findings) if all(_above_average(inputs, name) for name in benchmarks) else 0, _overview(inputs)
        )
    return Section("maps", "Maps", findings, blocks)
