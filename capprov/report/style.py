"""The look that all figures share, and their rendering. One Vega-Lite spec gives the HTML, PNG and PDF forms."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

import altair as alt
import vl_convert

from capprov.report.sections import Figure, ReportInputs
from capprov.report.wording import listing

Spec = dict[str, Any]

# Okabe and Ito's palette, and ColorBrewer's RdBu: both hold under the common kinds of colour blindness.
CATEGORIES = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999"]
DIVERGING = ["#053061", "#2166ac", "#67a9cf", "#d1e5f0", "#f7f7f7", "#fddbc7", "#ef8a62", "#b2182b", "#67001f"]
SEQUENTIAL: Final = "yellowgreenblue"
FROM_ZERO = alt.Scale(scheme=SEQUENTIAL, zero=True)
SUPPORT, OPPOSE, NEUTRAL, EMPTY = "#b2182b", "#2166ac", "#8c8c8c", "#c4c4c4"
FONT, COLUMN = 12, 475
"""Layouts are at most COLUMN wide, so that in a paper's column of 84 mm their smallest text has 6 points."""
_TERMS = {
    r"\bbins?\b": "A bin is the documents of one topic in one format.",
    r"\b(z|maps?)\b": "A map gives each bin's z: its mean gradient score, in standard deviations from the average bin.",
    "γ": "γ is the change in accuracy after unlearning, as a share of the baseline. Net γ subtracts the control's.",
}
_TITLE_WIDTH, _SUBTITLE_WIDTH = 56, 76

# A label limit of 0 is none: no label is ever cut.
_TEXT = {"labelFontSize": FONT, "titleFontSize": FONT, "titleFontWeight": "normal", "labelLimit": 0, "titleLimit": 0}
_CONFIG = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "aria": False,  # a label on each of 576 cells helps no reader; the page labels the figure
    "background": "white",
    "padding": 4,
    "view": {"stroke": None},
    "range": {"category": CATEGORIES},
    "mark": {"color": CATEGORIES[0]},
    "text": {"fontSize": FONT},
    "title": {"anchor": "start", "fontSize": 14, "subtitleFontSize": FONT, "subtitleColor": "#7a3e00", "offset": 10},
    "axis": _TEXT | {"gridColor": "#ececec", "domainColor": "#999999", "tickColor": "#999999"},
    "axisY": {"maxExtent": 2000},
    "axisQuantitative": {"labelOverlap": "greedy", "labelSeparation": 5, "labelFlush": False},
    "legend": _TEXT
    | {"orient": "bottom", "titleOrient": "left", "offset": 10, "symbolLimit": 0, "gradientThickness": 10}
    | {"labelOverlap": "greedy", "labelSeparation": 6},
    "header": {"labelFontSize": FONT, "labelFontWeight": "bold", "labelLimit": 0, "title": None},
}


def data(rows: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Rows for `alt.Chart(...)`. Encodings must then name their types, as in `"score:Q"`."""
    return {"values": [{key: _short(value) for key, value in row.items()} for row in rows]}


def _short(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value


def diverging_scale(limit: float) -> alt.Scale:
    """Blue below zero and red above, the same depth at the same distance. Values past the limit take the end colour."""
    steps = len(DIVERGING) // 2
    domain = [(limit or 1) * step / steps for step in range(-steps, steps + 1)]
    return alt.Scale(domain=domain, range=DIVERGING, clamp=True, interpolate="lab")


def figure_spec(figure: Figure, notices: Sequence[str] = (), warnings: Mapping[str, str] | None = None) -> Spec:
    """The figure with its title, and under that the study's notices and the warnings about what it shows."""
    flagged = {name: warnings[name] for name in figure.benchmarks if warnings and name in warnings}
    flags = [f"{name}: {warning}" for name, warning in flagged.items()]
    if len(flags) > 2:
        flags = [f"Flagged by the accuracy gate, so the model may be unable to do them: {listing(flagged)}."]
    subtitle = [line for note in (*notices, *flags, *figure.notes) for line in textwrap.wrap(note, _SUBTITLE_WIDTH)]
    spec: Spec = figure.chart.to_dict(validate=False)
    title = {"text": textwrap.wrap(figure.title, _TITLE_WIDTH)} | ({"subtitle": subtitle} if subtitle else {})
    return spec | {"title": title, "config": _CONFIG}


def standalone_caption(inputs: ReportInputs, figure: Figure, spec: Spec) -> str:
    """The caption of an exported figure: its title, its cautions, and the meaning of the terms that it uses."""
    title = figure.title if figure.title.endswith("?") else f"{figure.title}."
    text = " ".join([title, figure.caption, *spec["title"].get("subtitle", [])])
    return " ".join([text, *(inputs.say(meaning) for term, meaning in _TERMS.items() if re.search(term, text))])


def _drawable(part: Any) -> Any:
    """A spec without the characters that XML forbids, one of which aborts the renderer's whole process."""
    if isinstance(part, dict):
        return {key: _drawable(value) for key, value in part.items()}
    if isinstance(part, list):
        return list(map(_drawable, part))
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "?", part) if isinstance(part, str) else part


def render_png(spec: Spec, scale: float) -> bytes:
    """With `scale` pixels for each point of the layout."""
    return vl_convert.vegalite_to_png(_drawable(spec), scale=scale, allowed_base_urls=[])


def render_figure(spec: Spec, scale: float) -> tuple[dict[str, bytes], int]:
    """The PNG and the vector PDF by their suffixes, and the width in mm at which the smallest text has 6 points."""
    svg = vl_convert.vegalite_to_svg(_drawable(spec), allowed_base_urls=[])
    width = float(re.findall(r' width="([\d.]+)"', svg)[0])
    files = {"png": vl_convert.svg_to_png(svg, scale=scale), "pdf": vl_convert.svg_to_pdf(svg)}
    return files, round(width * 6 / FONT * 25.4 / 72)
