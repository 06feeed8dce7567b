"""Dots with intervals, the form of most figures that are not heatmaps."""

from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt

from capprov.report.sections import Row
from capprov.report.style import NEUTRAL, OPPOSE, SUPPORT, data


def side_of_zero(low: float | None, high: float | None, significant: bool = True) -> str:
    if low is None or high is None or not significant:
        return "unclear"
    return "above" if low > 0 else "below" if high < 0 else "unclear"


def interval_plot(rows: Sequence[Row], title: str, width: int = 220, domain: Sequence[float] | None = None) -> Any:
    """A line for each row's `label`, in their order, with `value`, `low`, `high` and a `side` of zero."""
    labels = list(dict.fromkeys(row["label"] for row in rows))
    sides = ["above", "below", "unclear"]
    colour = alt.Color("side:N", scale=alt.Scale(domain=sides, range=[SUPPORT, OPPOSE, NEUTRAL]), legend=None)
    fill = alt.Fill("side:N", scale=alt.Scale(domain=sides, range=[SUPPORT, OPPOSE, "white"]), legend=None)
    scale = alt.Scale(domain=list(domain), nice=True) if domain else alt.Scale(zero=True, padding=8)
    x = {"title": title, "scale": scale, "axis": alt.Axis(tickCount=max(3, width // 50))}
    y = alt.Y(
        "label:N", scale=alt.Scale(domain=labels), axis=alt.Axis(title=None, grid=True, ticks=False, labelPadding=6)
    )
    return alt.layer(
        alt.Chart().transform_aggregate(rows="count()").mark_rule(color="#555555").encode(x=alt.datum(0)),
        alt.Chart().mark_rule(strokeWidth=1.6).encode(x=alt.X("low:Q", **x), x2="high:Q", y=y, color=colour),
        alt.Chart()
        .mark_point(size=42, opacity=1, strokeWidth=1.4)
        .encode(
            x=alt.X("value:Q", **x), y=y, color=colour, fill=fill, tooltip=["label:N", "value:Q", "low:Q", "high:Q"]
        ),
        data=data(rows),
    ).properties(width=width, height=alt.Step(17))


def interval_panels(rows: Sequence[Row], title: str, width: int = 150, columns: int = 4) -> Any:
    """An `interval_plot` for each row's `panel`, on shared axes."""
    return panels(interval_plot(rows, title, width), [row["panel"] for row in rows], columns)


def panels(chart: Any, names: Sequence[str], columns: int = 4) -> Any:
    """Repeats a chart for each value of its rows' `panel`, in the order of `names`."""
    order = list(dict.fromkeys(names))
    rows = [row | {"order": order.index(row["panel"])} for row in chart.data["values"]]
    header = alt.Header(title=None, labelLimit=chart.width + 10)
    facet = alt.Facet("panel:N", sort=alt.EncodingSortField("order", op="min"), header=header)
    return chart.properties(data={"values": rows}).facet(facet=facet, columns=columns, spacing=18)


def interval_row(label: str, row: Mapping[str, Any], value: str, panel: str = "") -> Row:
    """A table's row as `interval_plot` takes it. Where it has a q value, that decides whether it is coloured."""
    significant = row.get("q_value") is None or row["q_value"] < 0.05
    side = side_of_zero(row["low"], row["high"], significant)
    return {"label": label, "value": row[value], "low": row["low"], "high": row["high"], "side": side, "panel": panel}
