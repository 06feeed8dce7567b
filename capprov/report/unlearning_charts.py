"""Charts of the unlearning outcomes. Rows come with their display names already in them."""

from collections.abc import Sequence
from typing import Any

import altair as alt

from capprov.report.sections import Row
from capprov.report.style import CATEGORIES, NEUTRAL, OPPOSE, SUPPORT, data

_PANELS_ACROSS = 4
_ARMS = alt.Scale(domain=["top", "random", "bottom"], range=[SUPPORT, NEUTRAL, OPPOSE])


def _in_order(rows: Sequence[Row], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows))


def _panels(chart: Any, rows: Sequence[Row], width: int = 150, height: int = 120) -> Any:
    order = _in_order(rows, "panel")
    facet = alt.Facet("panel:N", sort=order, header=alt.Header(labelExpr="split(datum.value, '\\n')"))
    return chart.properties(width=width, height=height).facet(facet, data=data(rows), columns=_PANELS_ACROSS)


def _series(rows: Sequence[Row]) -> alt.Color:
    names = _in_order(rows, "series")
    colours = {"range": CATEGORIES} if len(names) <= len(CATEGORIES) else {"scheme": "tableau20"}
    return alt.Color("series:N", scale=alt.Scale(domain=names, **colours), title=None)


def line_panels(rows: Sequence[Row], x_title: str, y_title: str, logarithmic: bool = False) -> Any:
    """Rows have panel, series, x and y, and `line` to part the lines of one series."""
    chart = (
        alt.Chart()
        .mark_line(point=alt.OverlayMarkDef(size=12), strokeWidth=1.5)
        .encode(
            x=alt.X("x:Q", title=x_title, axis=alt.Axis(tickMinStep=1, tickCount=5, format="d")),
            y=alt.Y("y:Q", title=y_title, scale=alt.Scale(type="log") if logarithmic else alt.Scale()),
            color=_series(rows),
            detail="line:N",
        )
    )
    return _panels(chart, rows)


def arm_dots(rows: Sequence[Row]) -> Any:
    """Rows have name, condition and points."""
    return (
        alt.Chart(data(rows))
        .mark_point(filled=True, size=70, opacity=0.8)
        .encode(
            x=alt.X("points:Q", title="accuracy points lost on the guiding benchmark"),
            y=alt.Y("name:N", sort=_in_order(rows, "name"), title=None, axis=alt.Axis(grid=True, labelLimit=400)),
            color=alt.Color("condition:N", scale=_ARMS, title=None),
            shape=alt.Shape("condition:N", scale=alt.Scale(domain=["top", "random", "bottom"]), title=None),
        )
        .properties(width=380, height=alt.Step(22))
    )


def interval_panels(rows: Sequence[Row], title: str) -> Any:
    """Rows have panel, name, value, low and high."""
    names = _in_order(rows, "name")
    base = alt.Chart().encode(y=alt.Y("name:N", sort=names, title=None))
    chart = alt.layer(
        alt.Chart().mark_rule(color=NEUTRAL).encode(x=alt.datum(0)),
        base.mark_rule().encode(x=alt.X("low:Q", title=title), x2="high:Q"),
        base.mark_circle(size=45, opacity=1).encode(x=alt.X("value:Q", title=title)),
    )
    return _panels(chart, rows, height=18 * len(names))


def scatter_panels(rows: Sequence[Row], x_title: str, y_title: str) -> Any:
    """Rows have panel, name, x and y."""
    chart = (
        alt.Chart()
        .mark_circle(size=45, opacity=0.8)
        .encode(x=alt.X("x:Q", title=x_title), y=alt.Y("y:Q", title=y_title), tooltip="name:N")
    )
    return _panels(chart, rows)
