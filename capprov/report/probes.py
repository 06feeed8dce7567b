"""The section on what benchmarks and probes share, and on the variants of a query."""

from collections.abc import Iterator
from dataclasses import replace

from capprov.report.contrasts import correlation_figure, pairs
from capprov.report.heatmaps import Z_LIMIT, matrix_heatmap
from capprov.report.regions import named_regions
from capprov.report.sections import Block, Columns, Figure, Heading, ReportInputs, Section, Table, tabulate
from capprov.report.trust import VERDICTS
from capprov.report.verdicts import verdict_of
from capprov.report.wording import count, listing, signed, span, with_interval
from capprov.schemas import known

_SHOWN = 15
_QUESTION = "What do the benchmarks and probes have in common?"


def _consensus_blocks(inputs: ReportInputs, order: list[str], voters: list[str]) -> list[Block]:
    top = inputs.rows("consensus_bins")[:_SHOWN]
    if not top:
        return [
            f"Consensus needs two voters, and this study has {len(voters)}. Benchmarks and probes of the main tier "
            "vote, unless analysis.consensus names others."
        ]
    if not inputs.has_order(voters):
        return []
    z = {(row["benchmark"], row["bin_id"]): row["zscore"] for row in inputs.rows("bin_matrices")}
    columns = {name: name if name in voters else f"({name})" for name in order}
    values = {(inputs.bin_name(row), label): z[name, row["bin_id"]] for row in top for name, label in columns.items()}
    caption = (
        "Bins in order of the voters with positive z, then those with z ≥ 1, then mean z. Columns in brackets do not "
        "vote. Support for a bin is no evidence that one of its documents causes all these capabilities."
    )
    chart, notes = matrix_heatmap(values, "z", Z_LIMIT, ".1f"), inputs.noise_notes(voters)
    return [Figure("consensus", "Bins with the broadest support", caption, chart, order, notes=notes)]


def _profile_figures(inputs: ReportInputs, order: list[str]) -> Iterator[Figure]:
    for axis in inputs.axes:
        if (rows := inputs.rows("marginals", axis=axis)) and inputs.has_order(order, axis):
            means = {(inputs.label(axis, row["label"]), row["benchmark"]): row["mean_z"] for row in rows}
            values = {(label, name): means.get((label, name)) for label, _ in means for name in order}
            chart = matrix_heatmap(values, "mean z", max(abs(value) for value in means.values()))
            noisy = [name for name in order if inputs.verdict(name, axis) == "mostly_noise"]
            notes = [f"The order of the {axis}s is mostly noise for {listing(noisy)}."] if noisy else []
            caption = f"Each map's mean z by {axis}. Maps that are alike stand together."
            yield Figure(f"profiles-{axis}", f"Profiles by {axis}", caption, chart, order, notes=notes)


def _recurrent_blocks(inputs: ReportInputs) -> list[Block]:
    if not inputs.study.attribution.keep_index:
        return []
    found = inputs.rows("recurrent_documents")
    if not found:
        return ["No document strongly supports two or more voters."]
    columns: Columns = [
        *([("Document", "{doc_id}")] if inputs.study.report.include_documents else []),
        ("Bin", inputs.bin_name),
        ("Supports", lambda row: listing(row["benchmarks"])),
        ("Recurrence", "{recurrence:.1f}"),
    ]
    note = f"{count(len(found), 'document')} in all. This is a lead for an audit, and weaker evidence than a bin."
    return [tabulate("Documents that strongly support several query sets", columns, found[:_SHOWN], note)]


def _variants(inputs: ReportInputs) -> tuple[list[str], list[Block]]:
    sets, found = inputs.study.query_sets, pairs(inputs)
    variants = {name: own.variant_of for name, own in sets.items() if own.variant_of and not own.is_template}
    if not variants:
        return [], []
    loadings = {row["benchmark"]: row["loading"] for row in inputs.rows("register_loadings")}
    best = {name: next((one.name for one in named_regions(inputs, name)), "none") for name in sets}

    def change(original: str, name: str) -> str:
        key = "objective" if sets[original].variant == sets[name].variant else "variant"
        return " → ".join(getattr(sets[one].queries, key) for one in (original, name))

    rows = [
        [
            original,
            change(original, name),
            with_interval(row["pearson"], row["low"], row["high"]),
            signed(row["spearman"]),
            f"{signed(loadings.get(original))} → {signed(loadings.get(name))}",
            f"{best[original]} → {'the same' if best[name] == best[original] else best[name]}",
            VERDICTS[inputs.verdict(name)] + (", flagged by the gate" if name in inputs.warnings else ""),
        ]
        for name, original in variants.items()
        for row in [found[original, name]]
    ]
    columns = ["", "Variant", "Pearson", "Spearman", "Register loading", "Leading region", "The variant's map"]
    note = "Each pair has the same items, documents and projections, so only the way of asking differs."
    table = Table("The same benchmark, asked another way", columns, rows, note)
    r = known((found[original, name] for name, original in variants.items()), "pearson")
    findings = (
        [f"Asked in another variant, a benchmark's map correlates with its own at r = {span(r, '+.2f')}."] if r else []
    )
    return findings, [Heading("Query variants"), table]


def probes_section(inputs: ReportInputs) -> Section:
    clusters = inputs.rows("profile_clusters")
    order, voters = [row["benchmark"] for row in clusters], [row["benchmark"] for row in clusters if row["votes"]]
    if len(order) == 1:
        return Section("probes", _QUESTION, [], [])
    tiers = {row["benchmark"]: row["tier"] for row in inputs.rows("benchmark_gate")}
    rows = [[row["benchmark"], tiers[row["benchmark"]], f"{row['cluster']}", signed(row["mean_r"])] for row in clusters]
    note = "Average linkage on 1 − r, cut at r = 0.5. Noise lowers r, so a noisy map ends up alone."
    table = Table("Clusters of maps", ["", "Tier", "Cluster", "Mean r to the others"], rows, note)
    blocks: list[Block] = [table] if inputs.has_order(order) else []
    if len(order) > len(inputs.study.benchmarks):
        figure = correlation_figure(inputs, order, inputs.noise_notes(order))
        title = "Benchmarks and probes, in the order of the clustering"
        blocks.insert(0, replace(figure, name="clusters", title=title))
    findings, variants = _variants(inputs)
    blocks += [*_profile_figures(inputs, order), *_consensus_blocks(inputs, order, voters), *_recurrent_blocks(inputs)]
    if probes := list(inputs.study.probes):
        trusted = [name for name in probes if verdict_of(inputs, name).trust == "firm"]
        which = f"{len(trusted)} of {len(probes)}" + (f" ({listing(trusted)})" if trusted else "")
        findings.append(f"Probes with a firm verdict: {which}.")
    return Section("probes", _QUESTION, findings, [*blocks, *variants])
