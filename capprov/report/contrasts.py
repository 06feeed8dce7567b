"""The section on how the benchmarks' maps differ."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from capprov.report.heatmaps import difference_heatmap, matrix_heatmap
from capprov.report.plots import interval_panels, interval_plot, interval_row
from capprov.report.sections import (
    Block,
    Columns,
    Figure,
    Folded,
    ReportInputs,
    Section,
    Table,
    interval_cell,
    probability_cell,
    significant,
    tabulate,
)
from capprov.report.trust import LEVELS, level_rows, short_verdict
from capprov.report.wording import listing, number, probability, signed, span, with_interval
from capprov.schemas import Row, distinct, grouped

_PATTERNS = {
    "general_support": "High for every benchmark",
    "general_opposition": "Low for every benchmark",
    "domain_specific": "High only in the domain",
    "benchmark_specific": "High only for",
}
_BINS_NAMED = 4
_FLATTER = "The test allows that a noisier map has a flatter z."
_TWO_INTERVALS = (
    "The line is a 95% interval over all measured sources of noise. The pale bar resamples bins, as the paper "
    "does. A filled dot excludes zero in both"
)


def pairs(inputs: ReportInputs) -> dict[tuple[str, str], Row]:
    return {(row["benchmark"], row["other"]): row for row in inputs.rows("correlations")}


def correlation_figure(inputs: ReportInputs, names: Sequence[str], notes: Sequence[str] = ()) -> Figure:
    found = pairs(inputs)
    chart = matrix_heatmap({(a, b): found[a, b]["pearson"] for a in names for b in names}, "Pearson r", 1.0)
    caption = "Pearson r between the maps, over the filled bins."
    return Figure("correlations", "How alike the maps are", caption, chart, names, notes=notes)


def _correlation_table(inputs: ReportInputs, names: Sequence[str]) -> Table:
    found = pairs(inputs)
    columns: Columns = [
        ("", "{benchmark}"),
        ("", "{other}"),
        ("Pearson", interval_cell("pearson")),
        ("Spearman", "{spearman:+.2f}"),
        ("Across halves", "{cross_half:+.2f}"),
    ]
    note = (
        "Intervals resample bins. All maps use the same documents, so the luck of that draw can make two maps agree. "
        "The last column takes them from different halves of the documents, which removes that and adds noise."
    )
    return tabulate("Correlations", columns, [found[pair] for pair in combinations(names, 2)], note, folded=True)


def stands_apart(inputs: ReportInputs, delta: Row) -> bool:
    """The test covers noise, and the interval whether Delta rests on a few bins."""
    noisy = inputs.verdict(delta["benchmark"], delta["level"]) == "mostly_noise"
    return (delta["low"] or 0) > 0 and significant(delta) and not noisy


def _finding(inputs: ReportInputs, names: Sequence[str]) -> list[str]:
    found = pairs(inputs)
    r = [value for pair in combinations(names, 2) if (value := found[pair]["pearson"]) is not None]
    if not r:
        return []
    text = f"The benchmarks' maps correlate at r = {span(r, '+.2f')}, where 1 is the same map."
    if noisy := [name for name in names if inputs.verdict(name) == "mostly_noise"]:
        which = "in each" if len(noisy) == len(names) else f"for {listing(noisy)}"
        return [f"{text} The order of the bins is mostly noise {which}, so r says little about the capabilities."]
    for row in inputs.rows("deltas", level="grid"):
        if stands_apart(inputs, row):
            (heaviest,) = inputs.rows("leverage", benchmark=row["benchmark"])
            text += (
                f" {row['benchmark']} stands apart from the others (Δ = "
                f"{with_interval(row['delta'], row['low'], row['high'])}, "
                f"{signed(row['true_delta'])} when corrected for noise, q = {probability(row['q_value'])}; "
                f"{signed(heaviest['delta_without'])} without its heaviest bin)."
            )
    return [text]


def _delta_blocks(inputs: ReportInputs, names: Sequence[str]) -> list[Block]:
    rows = level_rows(inputs, "deltas")
    if not rows:
        return ["Δ, which says whether one benchmark stands apart, needs three benchmarks and three filled bins."]
    points = [
        interval_row(row["benchmark"], row, "delta", inputs.say(LEVELS[row["level"]].capitalize()))
        | {"side": "above" if stands_apart(inputs, row) else "unclear"}
        for row in rows
    ]
    caption = (
        "Δ is the mean r among the other benchmarks minus this benchmark's mean r to them. The 95% interval resamples "
        "bins. A noisier map also has a higher Δ, so a filled dot needs an interval above zero, a Δ that is still "
        "above zero when corrected for noise (q < 0.05), and a map that is not mostly noise."
    )
    note = (
        "The one-sided test is of the corrected Δ against the noise of documents, queries and projections, with "
        "Benjamini-Hochberg over the benchmarks. It needs all three measured, and every map clear of pure noise. The "
        "paper's permutation test is permutation_p in the table deltas. Nothing here rests on it: it also fires when "
        "noise moves whole topics or formats, or when one map is merely noisier."
    )
    columns: Columns = [
        ("", "{benchmark}"),
        ("Level", lambda row: inputs.say(LEVELS[row["level"]])),
        ("Δ", interval_cell("delta")),
        ("Corrected for noise", "{true_delta:+.2f}"),
        ("p", probability_cell("p_value")),
        ("q", probability_cell("q_value")),
    ]
    table = tabulate("Δ and its test", columns, rows, note, folded=True)
    if not any(inputs.has_order(names, row["level"]) for row in rows):
        return [table]
    chart, notes = interval_panels(points, "Δ", 95), inputs.noise_notes(names)
    return [Figure("delta", "Does one benchmark stand apart?", caption, chart, names, notes=notes), table]


def _any_clear(points: Sequence[Row]) -> bool:
    return any(point["side"] != "unclear" for point in points)


def _gap_figures(inputs: ReportInputs, names: Sequence[str]) -> Iterator[Figure]:
    for axis in inputs.axes:
        rows = inputs.rows("gaps", axis=axis)
        points = [interval_row(inputs.label(axis, row["label"]), row, "gap", row["benchmark"]) for row in rows]
        if _any_clear(points):
            caption = (
                f"For each {axis}, the benchmark's mean z minus that of the other benchmarks. "
                f"{_TWO_INTERVALS}, and passes a test at a false discovery rate of 5%. {_FLATTER}"
            )
            title, chart = f"Gap to the other benchmarks, by {axis}", interval_panels(points, "gap, in z")
            yield Figure(f"gaps-{axis}", title, caption, chart, names)


def _register_blocks(inputs: ReportInputs) -> list[Block]:
    rows = inputs.rows("register_loadings")
    points = [interval_row(row["benchmark"], row, "loading") for row in rows]
    if not _any_clear(points):
        return []
    chart = interval_plot(points, "prescriptive minus interpersonal formats, in z", 280)
    caption = (
        "Mean z of documentation, knowledge articles, academic writing, legal notices, organisational news and "
        f"structured data, minus that of eight personal and conversational formats. {_TWO_INTERVALS}."
    )
    return [Figure("register", "Register loading", caption, chart, distinct(rows, "benchmark"))]


def _leverage_table(inputs: ReportInputs) -> Table:
    deltas = {row["benchmark"]: row["delta"] for row in inputs.rows("deltas", level="grid")}
    loadings = {row["benchmark"]: row["loading"] for row in inputs.rows("register_loadings")}
    rows = [
        row | {"delta": deltas.get(row["benchmark"]), "loading": loadings.get(row["benchmark"])}
        for row in inputs.rows("leverage")
    ]
    columns: Columns = [
        ("", "{benchmark}"),
        ("Heaviest bin", inputs.bin_name),
        ("Share of variance", "{variance_share:.0%}"),
        ("Δ, with and without", "{delta:+.2f} → {delta_without:+.2f}"),
        ("Register loading, with and without", "{loading:+.2f} → {register_loading_without:+.2f}"),
    ]
    return tabulate("How much rests on one bin", columns, rows)


def _design_blocks(inputs: ReportInputs) -> list[Block]:
    """Dots follow the verdicts. The test of a difference is weakest in the strong bins, whose scores vary most."""
    main, others = list[Block](), list[Block]()
    caption = (
        "In each bin, the difference between the mean z of the two sides. A dot marks a bin that is clear of the noise "
        "in one of their maps. The table design_differences tests each difference."
    )
    for position, contrast in enumerate(inputs.rows("design_contrasts"), 1):
        kind, title, names = contrast["kind"], contrast["contrast"], contrast["benchmarks"]
        named = {row["bin_id"] for one in names for row in inputs.rows("bin_intervals", benchmark=one, named=True)}
        cells = [row | {"marked": row["bin_id"] in named} for row in inputs.rows("design_differences", contrast=title)]
        if named or contrast["verdict"] != "mostly_noise":
            chart = difference_heatmap(inputs.taxonomy, cells, "difference in z", contrast["verdict"] == "mostly_noise")
            notes = [f"As a whole, this difference is {short_verdict(contrast)}."] * (contrast["verdict"] != "reliable")
            title = title if kind == "pair" else title[0].upper() + title[1:]
            figure = Figure(f"design-{position}-{kind}", title, caption, chart, names, notes=notes)
            (main if kind in ("domain", "capability") else others).append(figure)
    return [*main, Folded("The interaction and single pairs", others)]


def _pattern_table(inputs: ReportInputs) -> Table:
    def named(row: Row) -> str:
        return f"{inputs.bin_name(row)} ({number(row['margin'], '.1f')})"

    groups = {
        f"{words} {owner or ''}".strip(): own
        for pattern, words in _PATTERNS.items()
        for (owner,), own in grouped(inputs.rows("bin_patterns", pattern=pattern), "specific_to").items()
    }
    rows = [[title, f"{len(own)}", "; ".join(map(named, own[:_BINS_NAMED]))] for title, own in groups.items()]
    note = (
        "High is z ≥ 1 and low is z ≤ −1. In brackets is the weakest |z| of a general bin, or a specific bin's lead "
        "over the other benchmarks. Noise alone makes about one bin in six high, so the counts are not findings."
    )
    return Table("Specific and general bins", ["Pattern", "Bins", "The clearest"], rows, note)


def contrasts_section(inputs: ReportInputs) -> Section:
    names = list(inputs.study.benchmarks)
    register = Folded("Does a benchmark favour formal or personal formats?", _register_blocks(inputs))
    if len(names) == 1:
        return Section("contrasts", "What sets this benchmark apart?", [], [register])
    patterns = [_pattern_table(inputs)] if inputs.has_order(names) else []
    blocks: list[Block] = [
        correlation_figure(inputs, names, notes=inputs.noise_notes(names)),
        _correlation_table(inputs, names),
        Folded("Does one benchmark stand apart?", _delta_blocks(inputs, names)),
        Folded(
            f"In which {listing(f'{axis}s' for axis in inputs.axes)} do they differ?", list(_gap_figures(inputs, names))
        ),
        register,
        Folded("Do they differ by domain, or by capability?", _design_blocks(inputs)),
        Folded("Which bins serve all benchmarks, and which only one?", patterns),
        Folded("How much rests on one bin?", [_leverage_table(inputs)]),
    ]
    return Section("contrasts", "Do the benchmarks draw on the same regions?", _finding(inputs, names), blocks)
