"""Charts with a value for each bin, or for each pair of two lists of names."""

from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt

from capprov.report.style import EMPTY, FONT, OPPOSE, SUPPORT, data, diverging_scale
from capprov.report.wording import number, with_interval
from capprov.schemas import Row
from capprov.study.taxonomy import Taxonomy

Z_LIMIT = 3.0
"""Every map of z shares one scale, so that colours compare across figures and one extreme bin cannot pale the rest."""
_INK = "#222222"
_GRID = 336  # what the labels leave of a column's width


def bin_heatmap(
    taxonomy: Taxonomy,
    rows: Sequence[Row],
    value: str = "zscore",
    legend: str = "z",
    limit: float = Z_LIMIT,
    scale: alt.Scale | None = None,
    ticks: Sequence[float] = (),
    faded: bool = False,
) -> Any:
    """Topics down and formats across. A row may have `marked`, for a dot, and `detail`, for its tooltip.

    Empty bins are grey. A `faded` map shows only its marked cells in full colour. A taxonomy of one axis gives ranked
    bars, with a line wherever a row has an `interval`.
    """
    topics, formats = taxonomy.topics.labels, taxonomy.formats.labels
    by_bin = {row["bin_id"]: row for row in rows}
    cells = []
    for position in range(taxonomy.size):
        row = by_bin.get(position + 1, {})
        amount = row.get(value)
        low, high = row.get("interval", (None, None))
        cells.append(
            {
                "row": topics[position // len(formats)].name,
                "column": formats[position % len(formats)].name,
                "bin": position + 1,
                "value": amount,
                "marked": bool(row.get("marked")),
                "detail": row.get("detail") or ("empty" if amount is None else number(amount, ".3g")),
            }
            | ({} if low is None else {"low": low, "high": high})
        )
    if min(len(topics), len(formats)) == 1:
        return _ranked_bars(cells, "row" if len(formats) == 1 else "column", legend, faded)
    across, down = (min(max(_GRID // len(labels), FONT + 2), 36) for labels in (formats, topics))
    base = _grid(cells, [label.name for label in topics], [label.name for label in formats])
    layers = _cells(base, legend, scale or diverging_scale(limit), ticks, None if scale else limit)
    if faded:
        veil = base.transform_filter("isValid(datum.value) && !datum.marked")
        layers.append(veil.mark_rect(fill="white", fillOpacity=0.62))
    dots = base.transform_filter("datum.marked").mark_circle(size=24, opacity=1).encode(color=_ink(limit))
    return alt.layer(*layers, dots).properties(width=alt.Step(across), height=alt.Step(down))


def _ranked_bars(cells: Sequence[Row], axis: str, title: str, faded: bool) -> Any:
    rows: list[Row] = [cell | {"row": cell[axis], "column": ""} for cell in cells if cell["value"] is not None]
    order = [row["row"] for row in sorted(rows, key=lambda row: -row["value"])]
    y = alt.Y("row:N").scale(domain=order).axis(title=None, domain=False, ticks=False, labelPadding=6)
    x, base = {"title": title, "axis": alt.Axis(tickCount=5)}, alt.Chart(data(rows)).encode(y=y)
    bars = base.mark_bar(height=alt.RelativeBandSize(0.7)).encode(
        x=alt.X("value:Q", **x),
        color=alt.condition("datum.value > 0", alt.value(SUPPORT), alt.value(OPPOSE)),
        opacity=alt.condition("datum.marked", alt.value(1), alt.value(0.35 if faded else 0.8)),
    )
    lines = [base.mark_rule(color=_INK).encode(x=alt.X("low:Q", **x), x2="high:Q")] * any("low" in row for row in rows)
    dots = base.mark_circle(size=45, color=_INK).encode(
        x=alt.X("value:Q", **x), opacity=alt.condition("datum.marked", alt.value(1), alt.value(0))
    )
    # A clear band over each row takes its clicks, however short the bar is.
    bands = base.mark_rect(fill="transparent").encode(tooltip=[alt.Tooltip("detail:N", title="value")])
    return alt.layer(bars, *lines, dots, bands).properties(width=290, height=alt.Step(18))


def difference_heatmap(taxonomy: Taxonomy, rows: Sequence[Row], legend: str, faded: bool) -> Any:
    cells = [
        row
        | {"detail": with_interval(row["difference"], row["low"], row["high"]), "interval": (row["low"], row["high"])}
        for row in rows
    ]
    limit = max(Z_LIMIT, *(abs(row["difference"] or 0) // 1 for row in rows))
    return bin_heatmap(taxonomy, cells, "difference", legend, limit, faded=faded)


def matrix_heatmap(values: Mapping[tuple[str, str], float | None], legend: str, limit: float, form: str = ".2f") -> Any:
    """A value for each (row, column), in the order given, and written in its cell."""
    cells = [
        {"row": row, "column": column, "value": value, "detail": number(value, form)}
        for (row, column), value in values.items()
    ]
    rows, columns = (list(dict.fromkeys(key[side] for key in values)) for side in (0, 1))
    base = _grid(cells, rows, columns)
    numbers = base.mark_text().encode(text="detail:N", color=_ink(limit))
    chart = alt.layer(*_cells(base, legend, diverging_scale(limit), [-limit, 0, limit]), numbers)
    return chart.properties(width=alt.Step(min(max(240 // len(columns), 36), 56)), height=alt.Step(20))


def _ink(limit: float) -> Any:
    return alt.condition(f"abs(datum.value) > {0.6 * limit}", alt.value("white"), alt.value(_INK))


def _grid(cells: Sequence[Row], rows: list[str], columns: list[str]) -> Any:
    plain = {"domain": False, "ticks": False, "labelPadding": 4, "title": None}
    across = alt.Axis(labelAngle=-90 if len(columns) > 16 else -45, **plain)
    return alt.Chart(data(cells)).encode(
        x=alt.X("column:N", scale=alt.Scale(domain=columns), axis=across),
        y=alt.Y("row:N", scale=alt.Scale(domain=rows), axis=alt.Axis(**plain)),
        tooltip=[alt.Tooltip("row:N"), alt.Tooltip("column:N"), alt.Tooltip("detail:N", title="value")],
    )


def _cells(
    base: Any, title: str, scale: alt.Scale, ticks: Sequence[float] = (), clamp: float | None = None
) -> list[Any]:
    """Two layers, because Vega-Lite paints a null value in the colour of zero."""
    marks: Row = {"values": list(ticks), "format": ",.4~r"} if ticks else {"tickCount": 5}
    if clamp:
        sign = "(datum.value > 0 ? '≥ ' : datum.value < 0 ? '≤ ' : '')"
        marks = {"values": [-clamp, 0, clamp], "labelExpr": f"{sign} + format(datum.value, '.2~r')"}
    legend = alt.Legend(title=title, gradientLength=170, **marks)
    rects = base.mark_rect(stroke="white", strokeWidth=0.6)
    return [
        rects.transform_filter("!isValid(datum.value)").encode(fill=alt.value(EMPTY)),
        rects.transform_filter("isValid(datum.value)").encode(fill=alt.Fill("value:Q", scale=scale, legend=legend)),
    ]
