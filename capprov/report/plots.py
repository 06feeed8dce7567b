"""Charts of dots, intervals and lines. Rows come with their display names already in them."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt

from capprov.report.style import CATEGORIES, NEUTRAL, OPPOSE, SUPPORT, data
from capprov.schemas import Row, distinct, known

ZERO_LINE = alt.Chart().transform_aggregate(rows="count()").mark_rule(color="#555555")
_PANEL = alt.Chart(width=180, height=110)
_LINES = "split(datum.value, '\\n')"
_DASHES = [[1, 0], [6, 2], [2, 2], [8, 2, 2, 2], [10, 4]]


def interval_plot(rows: Sequence[Row], title: str, width: int = 220, domain: Sequence[float] | None = None) -> Any:
    """A line for each row's `label`, in their order, with `value`, `low`, `high` and a `side` of zero.

    Where rows also have `noise_low` and `noise_high`, that interval is the line and the other is a pale bar.
    Rows with no `side` make no claim about zero, and are drawn alike.
    """
    labels = distinct(rows, "label")
    sides = ["above", "below", "unclear"]
    colour = alt.Color("side:N", scale=alt.Scale(domain=sides, range=[SUPPORT, OPPOSE, NEUTRAL]), legend=None)
    fill = alt.Fill("side:N", scale=alt.Scale(domain=sides, range=[SUPPORT, OPPOSE, "white"]), legend=None)
    ink, ticks = colour, max(3, width // 50)
    if "side" not in rows[0]:
        colour = fill = alt.value(CATEGORIES[0])
        ink = alt.value("black")
    scale = alt.Scale(domain=list(domain), nice=True) if domain else alt.Scale(zero=True, padding=8)
    x = {"title": title, "scale": scale, "axis": alt.Axis(tickCount=ticks)}
    y = alt.Y("label:N").scale(domain=labels).axis(title=None, grid=True, ticks=False, labelPadding=6)
    rule = alt.Chart().encode(y=y, color=ink)
    styles: dict[str, Row] = {"": {"strokeWidth": 1.6}}
    if "noise_low" in rows[0]:
        styles = {"": {"strokeWidth": 7, "opacity": 0.3}, "noise_": {"strokeWidth": 1.3}}
    lines = [
        rule.mark_rule(**style).encode(x=alt.X(f"{prefix}low:Q", **x), x2=f"{prefix}high:Q")
        for prefix, style in styles.items()
        if any(row.get(f"{prefix}low") is not None for row in rows)
    ]
    dots = rule.mark_point(size=42, opacity=1, strokeWidth=1.4).encode(
        x=alt.X("value:Q", **x), color=colour, fill=fill, tooltip=["label:N", "value:Q", "low:Q", "high:Q"]
    )
    return alt.layer(ZERO_LINE.encode(x=alt.datum(0)), *lines, dots, data=data(rows), width=width, height=alt.Step(15))


def interval_panels(rows: Sequence[Row], title: str, width: int = 150) -> Any:
    """An `interval_plot` for each row's `panel`, on shared axes."""
    return panels(interval_plot(rows, title, width), rows, columns=300 // width)


def panels(chart: Any, rows: Sequence[Row], columns: int = 2) -> Any:
    """Repeats a chart for each value of the rows' `panel`, in their order. Those titles may hold newlines."""
    order = distinct(rows, "panel")
    titles = [
        "\n".join(part for line in title.split("\n") for part in textwrap.wrap(line, chart.width // 6))
        for title in order
    ]
    ordered = data(row | {"order": (at := order.index(row["panel"])), "panel": titles[at]} for row in rows)
    header = alt.Header(title=None, labelExpr=_LINES)
    facet = alt.Facet("panel:N", sort=alt.EncodingSortField("order", op="min"), header=header)
    # A shared axis would also stand under the gap that an odd panel leaves.
    return chart.properties(data=ordered).facet(facet=facet, columns=columns, spacing=16).resolve_axis(x="independent")


def interval_row(label: str, row: Mapping[str, Any], value: str, panel: str = "") -> Row:
    """A table's row as `interval_plot` takes it. It is coloured only if its intervals and its q value all agree."""
    ends = {key: row[key] for key in ("low", "high", "noise_low", "noise_high") if key in row}
    significant = row.get("q_value") is None or row["q_value"] < 0.05
    signs = {None if end is None else end > 0 for end in ends.values()}
    side = "unclear" if not significant else "above" if signs == {True} else "below" if signs == {False} else "unclear"
    return {"label": label, "value": row[value], **ends, "side": side, "panel": panel}


def line_panels(rows: Sequence[Row], x_title: str, y_title: str, logarithmic: bool = False) -> Any:
    """Rows have panel, series, x and y, and `line` to part the lines of one series."""
    names = distinct(rows, "series")
    legend = alt.Legend(title=None, columns=2, symbolType="stroke", symbolSize=500)
    base = _PANEL.encode(
        x=alt.X(
            "x:Q", title=x_title, axis=alt.Axis(tickCount=min(4, max(known(rows, "x"), default=1) or 1), format="d")
        ),
        y=alt.Y("y:Q", title=y_title, scale=alt.Scale(type="log") if logarithmic else alt.Scale()),
        color=alt.Color("series:N", scale=alt.Scale(domain=names), legend=legend),
        strokeDash=alt.StrokeDash("series:N", scale=alt.Scale(domain=names, range=_DASHES), legend=legend),
        detail="line:N",
    )
    lone = len(distinct(rows, "x")) == 1
    return panels(base.mark_point(filled=True) if lone else base.mark_line(strokeWidth=1.8), rows)


def loss_dots(rows: Sequence[Row], kinds: Sequence[str]) -> Any:
    """Rows have name, which may hold newlines, points and one of up to three kinds."""
    axis = alt.Axis(grid=True, ticks=False, labelPadding=6, labelExpr=_LINES, labelOffset=-6)
    dots = (
        alt.Chart()
        .mark_point(filled=True, size=80, opacity=0.8)
        .encode(
            x=alt.X("points:Q", title="accuracy points lost", scale=alt.Scale(padding=8), axis=alt.Axis(tickCount=6)),
            y=alt.Y("name:N", scale=alt.Scale(domain=distinct(rows, "name")), title=None, axis=axis),
            color=alt.Color("kind:N", scale=alt.Scale(domain=kinds, range=[SUPPORT, NEUTRAL, OPPOSE]), title=None),
            shape=alt.Shape("kind:N", scale=alt.Scale(domain=kinds, range=["diamond", "circle", "square"]), title=None),
        )
    )
    return alt.layer(ZERO_LINE.encode(x=alt.datum(0)), dots, data=data(rows), width=280, height=alt.Step(36))


def passage_bars(rows: Sequence[Row]) -> Any:
    """Rows have label and part."""
    frame = alt.Chart(data(rows), width=260, height=alt.Step(17))
    return frame.mark_bar().encode(
        x=alt.X("part:Q", title="part of the score"),
        y=alt.Y("label:N", sort=None, title=None, axis=alt.Axis(labelLimit=400)),
        color=alt.condition("datum.part > 0", alt.value(SUPPORT), alt.value(OPPOSE)),
    )
