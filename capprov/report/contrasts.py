"""The section on how the benchmarks' maps differ."""

from collections.abc import Sequence
from itertools import combinations

from capprov.report.heatmaps import bin_heatmap, matrix_heatmap
from capprov.report.plots import interval_panels, interval_plot, interval_row
from capprov.report.sections import Block, Figure, Folded, Heading, ReportInputs, Row, Section, Table
from capprov.report.trust import LEVELS, VERDICTS, is_noise, noise_notes, verdict_notes, verdict_of
from capprov.report.wording import listing, number, probability, signed, with_interval

_PATTERNS = {
    "general_support": "High for every benchmark",
    "general_opposition": "Low for every benchmark",
    "domain_specific": "High only in the domain",
    "benchmark_specific": "High only for",
}
_BINS_NAMED = 4
_TWO_INTERVALS = (
    "The line is a 95% interval over all measured sources of noise. The pale bar resamples bins, as the paper "
    "does. A filled dot excludes zero in both"
)


def pairs(inputs: ReportInputs) -> dict[tuple[str, str], Row]:
    return {(row["benchmark"], row["other"]): row for row in inputs.rows("correlations")}


def correlation_figure(
    inputs: ReportInputs, names: Sequence[str], name: str = "correlations", notes: Sequence[str] = ()
) -> Figure:
    found = pairs(inputs)
    chart = matrix_heatmap({(a, b): found[a, b]["pearson"] for a in names for b in names}, "Pearson r", 1.0)
    caption = "Pearson r between the maps, over the filled bins."
    return Figure(name, "How alike the maps are", caption, chart, names, notes=notes)


def _correlation_table(inputs: ReportInputs, names: Sequence[str]) -> Table:
    rows = [
        [
            a,
            b,
            with_interval(row["pearson"], row["low"], row["high"]),
            signed(row["spearman"]),
            signed(row["cross_half"]),
        ]
        for a, b in combinations(names, 2)
        for row in [pairs(inputs)[a, b]]
    ]
    note = (
        "Intervals resample bins. All maps use the same documents, so the luck of that draw can make two maps agree. "
        "The last column takes them from different halves of the documents, which removes that and adds noise."
    )
    return Table("Correlations", ["", "", "Pearson", "Spearman", "Across halves"], rows, note)


def stands_apart(inputs: ReportInputs, delta: Row) -> bool:
    """A map of pure noise resembles no other, and would pass both tests."""
    noisy = verdict_of(inputs, delta["benchmark"], delta["level"]) == "mostly_noise"
    return (delta["low"] or 0) > 0 and delta["p_value"] < 0.05 and not noisy


def _finding(inputs: ReportInputs, names: Sequence[str]) -> list[str]:
    r = [value for pair in combinations(names, 2) if (value := pairs(inputs)[pair]["pearson"]) is not None]
    if not r:
        return []
    span = signed(r[0]) if len(r) == 1 else f"{signed(min(r))} to {signed(max(r))}"
    text = f"The benchmarks' maps correlate at r = {span}."
    if noisy := [name for name in names if is_noise(inputs, name)]:
        which = "They are all" if len(noisy) == len(names) else f"{listing(noisy)} {'is' if len(noisy) == 1 else 'are'}"
        return [f"{text} {which} mostly noise, so r says little about the capabilities."]
    for row in inputs.rows("deltas", level="grid"):
        if stands_apart(inputs, row):
            (heaviest,) = inputs.rows("leverage", benchmark=row["benchmark"])
            text += (
                f" {row['benchmark']} stands apart from the others (Δ = "
                f"{with_interval(row['delta'], row['low'], row['high'])}, p = {probability(row['p_value'])}; "
                f"{signed(heaviest['delta_without'])} without its heaviest bin)."
            )
            if (verdict := verdict_of(inputs, row["benchmark"])) != "reliable":
                text += f" But its map is {VERDICTS[verdict]}, and noise alone raises Δ."
    return [text]


def _delta_blocks(inputs: ReportInputs, names: Sequence[str]) -> list[Block]:
    rows = [row for row in inputs.rows("deltas") if row["level"] == "grid" or len(inputs.axes) > 1]
    if not rows:
        return ["Δ, which says whether one benchmark stands apart, needs three benchmarks and three filled bins."]
    points = [
        interval_row(row["benchmark"], row, "delta", LEVELS[row["level"]].capitalize())
        | {"side": "above" if stands_apart(inputs, row) else "unclear"}
        for row in rows
    ]
    caption = (
        "Δ is the mean r among the other benchmarks minus this benchmark's mean r to them. The 95% interval resamples "
        "bins. A noisier map also has a higher Δ, so a filled dot needs an interval above zero, a permutation test at "
        "p < 0.05, and a map that is not mostly noise."
    )
    table = [
        [
            row["benchmark"],
            LEVELS[row["level"]],
            with_interval(row["delta"], row["low"], row["high"]),
            probability(row["p_value"]),
        ]
        for row in rows
    ]
    chart, notes = interval_panels(points, "Δ", 200), noise_notes(inputs, names)
    return [
        Figure("delta", "Does one benchmark stand apart?", caption, chart, names, notes=notes),
        Table("Δ and its permutation test", ["", "Level", "Δ", "p"], table, folded=True),
    ]


def _gap_figures(inputs: ReportInputs, names: Sequence[str]) -> list[Block]:
    figures: list[Block] = []
    for axis in inputs.axes:
        if rows := inputs.rows("gaps", axis=axis):
            points = [interval_row(inputs.label(axis, row["label"]), row, "gap", row["benchmark"]) for row in rows]
            caption = (
                f"Over each {axis}'s bins, the mean of the benchmark's z minus the others' mean z. "
                f"{_TWO_INTERVALS}, at a false discovery rate of 5%."
            )
            title, chart = f"Gap to the other benchmarks, by {axis}", interval_panels(points, "gap, in z")
            figures.append(Figure(f"gaps-{axis}", title, caption, chart, names, notes=noise_notes(inputs, names)))
    return figures


def _register_blocks(inputs: ReportInputs) -> list[Block]:
    rows = inputs.rows("register_loadings")
    if not rows:
        return ["Register loading needs filled bins in WebOrganizer's prescriptive and interpersonal formats."]
    names = [row["benchmark"] for row in rows]
    points = [interval_row(row["benchmark"], row, "loading") for row in rows]
    chart = interval_plot(points, "prescriptive minus interpersonal formats, in z", 380)
    caption = (
        "Mean z of documentation, knowledge articles, academic writing, legal notices, organisational news and "
        f"structured data, minus that of eight personal and conversational formats. {_TWO_INTERVALS}."
    )
    return [Figure("register", "Register loading", caption, chart, names, notes=noise_notes(inputs, names))]


def _leverage_table(inputs: ReportInputs) -> Table:
    deltas = {row["benchmark"]: row["delta"] for row in inputs.rows("deltas", level="grid")}
    loadings = {row["benchmark"]: row["loading"] for row in inputs.rows("register_loadings")}
    rows = [
        [
            row["benchmark"],
            inputs.bin_name(row),
            number(row["variance_share"], ".0%"),
            f"{signed(deltas.get(row['benchmark']))} → {signed(row['delta_without'])}",
            f"{signed(loadings.get(row['benchmark']))} → {signed(row['register_loading_without'])}",
        ]
        for row in inputs.rows("leverage")
    ]
    columns = ["", "Heaviest bin", "Share of variance", "Δ, with and without", "Register loading, with and without"]
    return Table("How much rests on one bin", columns, rows)


def _design_blocks(inputs: ReportInputs) -> list[Block]:
    main, others = list[Block](), list[Block]()
    for position, contrast in enumerate(inputs.rows("design_contrasts"), 1):
        cells = [
            row
            | {
                "marked": row["q_value"] is not None and row["q_value"] < 0.05,
                "detail": with_interval(row["difference"], row["low"], row["high"]),
            }
            for row in inputs.rows("design_differences", contrast=contrast["contrast"])
        ]
        kind, title = contrast["kind"], contrast["contrast"]
        figure = Figure(
            f"design-{position}-{kind}",
            title if kind == "pair" else title[0].upper() + title[1:],
            "The difference of the two sides' mean z. A dot marks one that is not 0 at a false discovery rate of 5%.",
            bin_heatmap(
                inputs.taxonomy, cells, "difference", "difference in z", faded=contrast["verdict"] == "mostly_noise"
            ),
            contrast["benchmarks"],
            notes=verdict_notes("difference", contrast),
        )
        (main if kind in ("domain", "capability") else others).append(figure)
    if not main:
        return ["Give the benchmarks a domain and a capability to see the differences of the 2 × 2 design."]
    return [*main, *([Folded("The interaction and single pairs", others)] if others else [])]


def _pattern_table(inputs: ReportInputs) -> Table:
    groups: dict[str, list[Row]] = {}
    for pattern, words in _PATTERNS.items():
        for row in inputs.rows("bin_patterns", pattern=pattern):
            groups.setdefault(f"{words} {row['specific_to'] or ''}".strip(), []).append(row)
    rows = [
        [
            title,
            f"{len(own)}",
            "; ".join(f"{inputs.bin_name(row)} ({number(row['margin'], '.1f')})" for row in own[:_BINS_NAMED]),
        ]
        for title, own in groups.items()
    ]
    note = (
        "High is z ≥ 1 and low is z ≤ −1. In brackets is the weakest |z| of a general bin, or a specific bin's lead "
        "over the other benchmarks. Noise alone makes about one bin in six high, so the counts are not findings."
    )
    return Table("Specific and general bins", ["Pattern", "Bins", "The clearest"], rows, note)


def contrasts_section(inputs: ReportInputs) -> Section:
    names = list(inputs.study.benchmarks)
    if len(names) == 1:
        alone = "Correlations, Δ, gaps and design differences need more than one benchmark."
        return Section("contrasts", "Contrasts", [], [alone, *_register_blocks(inputs), _leverage_table(inputs)])
    blocks: list[Block] = [
        correlation_figure(inputs, names, notes=noise_notes(inputs, names)),
        _correlation_table(inputs, names),
        *_delta_blocks(inputs, names),
        _leverage_table(inputs),
        *_gap_figures(inputs, names),
        *_register_blocks(inputs),
        Heading("Domain and capability"),
        *_design_blocks(inputs),
        _pattern_table(inputs),
    ]
    return Section("contrasts", "Contrasts", _finding(inputs, names), blocks)
