"""A document with its tokens shaded by their parts of its score."""

from importlib.resources import files
from typing import Any

import jinja2

from capprov.report.plots import passage_bars
from capprov.report.style import OPPOSE, SUPPORT
from capprov.report.wording import printable
from capprov.schemas import Row

LISTED = 5


def headline(explanation: Row) -> str:
    ranked = (
        "" if explanation["percentile"] is None else f", at percentile {explanation['percentile']:.1f} of the study"
    )
    labels = ", ".join(str(explanation[axis]) for axis in ("topic", "format") if explanation[axis] != "all")
    return "{doc_id} ({}) scores {score:.4g} on {benchmark}{}.".format(labels, ranked, **explanation)


def strongest_passages(explanation: Row, sign: int) -> list[Row]:
    ranked = sorted(explanation["passages"], key=lambda passage: -sign * passage["part"])
    return [passage for passage in ranked[:LISTED] if sign * passage["part"] > 0]


def explanation_chart(explanation: Row) -> Any:
    passages = enumerate(explanation["passages"], 1)
    return passage_bars([{"label": f"{at}. {one['text'].strip()[:60]}", "part": one["part"]} for at, one in passages])


def explanation_html(explanation: Row) -> str:
    """A fragment that needs nothing else, so that a notebook can show it too."""
    largest = max(abs(token["part"]) for token in explanation["tokens"]) or 1

    def shade(part: float) -> str:
        return f"{SUPPORT if part > 0 else OPPOSE}{round(150 * abs(part) / largest):02x}"

    template = (files("capprov.report") / "assets" / "explanation.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    lists = {"Passages that support it": 1, "Passages that oppose it": -1}
    return environment.from_string(template).render(
        explanation,
        headline=headline(explanation),
        shade=shade,
        lists={title: strongest_passages(explanation, sign) for title, sign in lists.items()},
        listed=LISTED,
    )


def explanation_text(explanation: Row) -> str:
    lists = {
        "Passages that support it": [(one["part"], one["text"]) for one in strongest_passages(explanation, 1)],
        "Passages that oppose it": [(one["part"], one["text"]) for one in strongest_passages(explanation, -1)],
        "Queries with the highest scores": [
            (one["score"], "({query_id}) {prompt}{completion}".format(**one)) for one in explanation["queries"][:LISTED]
        ],
    }
    lines = [printable(line) for line in (headline(explanation), *explanation["notes"])]
    for title, rows in lists.items():
        if rows:
            lines += ["", title, *(f"{value:+11.3g}  {_ends(printable(text))}" for value, text in rows)]
    return "\n".join(lines)


def _ends(text: str) -> str:
    return text if len(text) <= 300 else f"{text[:150]} … {text[-147:]}"
