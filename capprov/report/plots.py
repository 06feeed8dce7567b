"""Dots with intervals, the form of most figures that are not heatmaps."""

from collections.abc import Mapping, Sequence
from typing import Any

import altair as alt

from capprov.report.sections import Row
from capprov.report.style import NEUTRAL, OPPOSE, SUPPORT, data


def interval_plot(rows: Sequence[Row], title: str, width: int = 220, domain: Sequence[float] | None = None) -> Any:
    """A line for each row's `label`, in their order, with `value`, `low`, `high` and a `side` of zero.

    Where rows also have `noise_low` and `noise_high`, that interval is the line and the other is a pale bar.
    """
    labels = list(dict.fromkeys(row["label"] for row in rows))
    sides = ["above", "below", "unclear"]
    colour = alt.Color("side:N", scale=alt.Scale(domain=sides, range=[SUPPORT, OPPOSE, NEUTRAL]), legend=None)
    fill = alt.Fill("side:N", scale=alt.Scale(domain=sides, range=[SUPPORT, OPPOSE, "white"]), legend=None)
    scale = alt.Scale(domain=list(domain), nice=True) if domain else alt.Scale(zero=True, padding=8)
    x = {"title": title, "scale": scale, "axis": alt.Axis(tickCount=max(3, width // 50))}
    y = alt.Y(
        "label:N", scale=alt.Scale(domain=labels), axis=alt.Axis(title=None, grid=True, ticks=False, labelPadding=6)
    )
    rule = alt.Chart().encode(y=y, color=colour)
    lines = [rule.mark_rule(strokeWidth=1.6).encode(x=alt.X("low:Q", **x), x2="high:Q")]
    if "noise_low" in rows[0]:
        noise = rule.mark_rule(strokeWidth=1.3).encode(x=alt.X("noise_low:Q", **x), x2="noise_high:Q")
        lines = [lines[0].mark_rule(strokeWidth=7, opacity=0.3), noise]
    return alt.layer(
        alt.Chart().transform_aggregate(rows="count()").mark_rule(color="#555555").encode(x=alt.datum(0)),
        *lines,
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
    """A table's row as `interval_plot` takes it. It is coloured only if its intervals and its q value all agree."""
    ends = {key: row[key] for key in ("low", "high", "noise_low", "noise_high") if key in row}
    significant = row.get("q_value") is None or row["q_value"] < 0.05
    signs = {None if end is None else end > 0 for end in ends.values()}
    side = "unclear" if not significant else "above" if signs == {True} else "below" if signs == {False} else "unclear"
    return {"label": label, "value": row[value], **ends, "side": side, "panel": panel}
