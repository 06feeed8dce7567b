"""Heatmaps over the taxonomy, and over any two lists of names."""

from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt

from capprov.report.style import EMPTY, data, diverging_scale
from capprov.report.wording import number, with_interval
from capprov.schemas.rows import Row
from capprov.study.taxonomy import Taxonomy

Z_LIMIT = 3.0
"""Every map of z shares one scale, so that colours compare across figures and one extreme bin cannot pale the rest."""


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

    Empty bins are grey, and a value past the limit of the diverging scale is written in its cell. A `faded` map
    shows only its marked cells in full colour, and writes in the others only past twice the limit.
    """
    topics, formats = taxonomy.topics.labels, taxonomy.formats.labels
    by_bin = {row["bin_id"]: row for row in rows}
    cells = []
    for position in range(taxonomy.size):
        row = by_bin.get(position + 1, {})
        amount = row.get(value)
        pale = faded and not row.get("marked")
        beyond = scale is None and amount is not None and abs(amount) > (2 * limit if pale else limit)
        cells.append(
            {
                "row": topics[position // len(formats)].name,
                "column": formats[position % len(formats)].name,
                "bin": position + 1,
                "value": amount,
                "text": number(amount, ".0f" if abs(amount or 0) >= 9.95 else ".1f") if beyond else "",
                "marked": bool(row.get("marked")),
                "detail": row.get("detail") or ("empty" if amount is None else number(amount, ".3g")),
            }
        )
    step = 23 if max(len(topics), len(formats)) > 10 else 36
    base = _grid(cells, [label.name for label in topics], [label.name for label in formats])
    dark = alt.condition(f"abs(datum.value) > {0.6 * limit}", alt.value("white"), alt.value("#222222"))
    # A dot moves to the top of a cell that also holds a number.
    dots = base.transform_filter("datum.marked").mark_circle(
        size=13, opacity=1, yOffset=alt.expr(f"datum.text ? {-step / 3:.1f} : 0")
    )
    layers = _cells(base, legend, scale or diverging_scale(limit), min(180, max(80, step * len(topics))), ticks)
    ink = alt.value("white")
    if faded:
        veil = base.transform_filter("isValid(datum.value) && !datum.marked")
        layers.append(veil.mark_rect(fill="white", fillOpacity=0.62))
        ink = alt.condition("datum.marked", ink, alt.value("#222222"))
    numbers = base.transform_filter("datum.text").mark_text(fontSize=9, dy=1).encode(text="text:N", color=ink)
    return alt.layer(*layers, numbers, dots.encode(color=dark)).properties(width=alt.Step(step), height=alt.Step(step))


def difference_heatmap(taxonomy: Taxonomy, rows: Sequence[Row], legend: str, faded: bool) -> Any:
    cells = [row | {"detail": with_interval(row["difference"], row["low"], row["high"])} for row in rows]
    return bin_heatmap(taxonomy, cells, "difference", legend, faded=faded)


def matrix_heatmap(
    values: Mapping[tuple[str, str], float | None], legend: str, limit: float, form: str = ".2f", width: int = 44
) -> Any:
    """A value for each (row, column), in the order given, and written in its cell."""
    cells = [
        {"row": row, "column": column, "value": value, "text": number(value, form), "detail": number(value, form)}
        for (row, column), value in values.items()
    ]
    rows, columns = (list(dict.fromkeys(key[side] for key in values)) for side in (0, 1))
    base = _grid(cells, rows, columns)
    dark = alt.condition(f"abs(datum.value) > {0.6 * limit}", alt.value("white"), alt.value("#222222"))
    return alt.layer(
        *_cells(base, legend, diverging_scale(limit), min(180, max(70, 24 * len(rows)))),
        base.mark_text(fontSize=10).encode(text="text:N", color=dark),
    ).properties(width=alt.Step(width), height=alt.Step(26))


def _grid(cells: Sequence[Row], rows: list[str], columns: list[str]) -> Any:
    plain = {"domain": False, "ticks": False, "labelPadding": 5, "title": None}
    return alt.Chart(data(cells)).encode(
        x=alt.X("column:N", scale=alt.Scale(domain=columns), axis=alt.Axis(labelAngle=-45, **plain)),
        y=alt.Y("row:N", scale=alt.Scale(domain=rows), axis=alt.Axis(**plain)),
        tooltip=[alt.Tooltip("row:N"), alt.Tooltip("column:N"), alt.Tooltip("detail:N", title="value")],
    )


def _cells(base: Any, title: str, scale: alt.Scale, legend_length: int, ticks: Sequence[float] = ()) -> list[Any]:
    """Two layers, because Vega-Lite paints a null value in the colour of zero."""
    marks = {"values": list(ticks), "format": ",.4~r"} if ticks else {"tickCount": legend_length // 30}
    legend = alt.Legend(title=title, gradientLength=legend_length, **marks)
    rects = base.mark_rect(stroke="white", strokeWidth=0.6)
    return [
        rects.transform_filter("!isValid(datum.value)").encode(fill=alt.value(EMPTY)),
        rects.transform_filter("isValid(datum.value)").encode(fill=alt.Fill("value:Q", scale=scale, legend=legend)),
    ]
