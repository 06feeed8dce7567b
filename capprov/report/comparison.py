"""The section on what moved between this study and another of the same sample."""

from collections.abc import Sequence
from typing import Any

from capprov.report.heatmaps import difference_heatmap
from capprov.report.sections import (
    Block,
    Columns,
    Figure,
    Folded,
    ReportInputs,
    Section,
    interval_cell,
    probability_cell,
    tabulate,
)
from capprov.report.wording import count, listing
from capprov.schemas import Row, grouped
from capprov.study.taxonomy import Taxonomy

_TABLED = 15


def movement_chart(taxonomy: Taxonomy, rows: Sequence[Row]) -> Any:
    """Of one benchmark's rows. Bins that moved by more than noise are in full colour."""
    ids = {labels: at for at, labels in enumerate(taxonomy.bins, 1)}
    bins = [row for row in rows if row["level"] == "bin"]
    cells = [row | {"bin_id": ids[row["topic"], row["format"]], "marked": row["moved"]} for row in bins]
    return difference_heatmap(taxonomy, cells, "change", faded=True)


def comparison_section(inputs: ReportInputs) -> Section:
    rows = inputs.rows("comparison")
    other = rows[0]["other"]
    columns: Columns = [
        ("Region", inputs.region_name),
        ("There", "{first:+.2f}"),
        ("Here", "{second:+.2f}"),
        ("Change", interval_cell("difference")),
        ("q", probability_cell("q_value")),
    ]
    caption = (
        f"This study's map less that of {other}, each in standard deviations of itself without noise. A dot marks a "
        "bin that moved, at a false discovery rate of 5%."
    )
    findings, blocks = [row["note"] for row in inputs.rows("comparison_notes")], list[Block]()
    for (name,), own in grouped(rows, "benchmark").items():
        moved = sorted((row for row in own if row["moved"]), key=lambda row: -abs(row["difference"]))
        amounts = [count(len(some), level) for (level,), some in grouped(moved, "level").items()]
        if name in inputs.study.benchmarks:
            most = ""
            if moved:
                most = f", most of all {inputs.region_name(moved[0])}, {'up' if moved[0]['difference'] > 0 else 'down'}"
            findings.append(f"For {name}, {listing(amounts) if moved else 'nothing'} moved by more than noise{most}.")
        own_blocks: list[Block] = [tabulate("The largest moves", columns, moved[:_TABLED])]
        if any(row["level"] == "bin" for row in moved):
            title, chart = f"Change in the influence on {name}", movement_chart(inputs.taxonomy, own)
            own_blocks.insert(0, Figure(f"comparison-{inputs.stem(name)}", title, caption, chart, [name]))
        blocks.append(Folded(name, own_blocks))
    return Section("comparison", f"What differs from the study {other}?", findings, blocks)
