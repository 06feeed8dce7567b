"""Parts a prompt that another harness logged into its solved examples and its own question."""

import re
from collections.abc import Iterator
from typing import Any

_CLOSING_CUE = re.compile(r"\n[^\n]{1,20}:$")
_OPENING = re.compile(r"\s*([^\n:]{1,20}:|\S+ ?\S*|)")
"""A label such as `Question:`, or else the first two words."""
_GAP = "\n\n"


def split_shots(context: str, document: Any) -> tuple[str, str]:
    """The few-shot text and the bare question. If no earlier block has the same closing cue, there are no shots.

    Both a solution and a question may have several paragraphs. The question starts at the first one after the last
    solution's cue that opens as a question does, or that holds a text of `document`, the item's logged row.
    """
    cue = _CLOSING_CUE.search(context)
    *solved, last = context[: cue.start()].split(cue[0]) if cue else [context]
    paragraphs = last.split(_GAP)[1:]
    if not (cue and solved and paragraphs):
        return "", context
    texts = list(_first_words(document))
    is_own = [any(text in _words(paragraph) for text in texts) for paragraph in paragraphs]
    openings = [_opening(paragraph) for paragraph in solved[0].split(_GAP)]
    if not any(is_own):  # a paragraph above a label may then be the item's passage, unless some example has none
        after_solutions = {_opening(part.partition(_GAP)[2]) for part in solved[1:]}
        openings = [openings[0], *after_solutions.intersection(openings)]
    start = next((i for i, paragraph in enumerate(paragraphs) if is_own[i] or _opening(paragraph) in openings), 0)
    question = _GAP.join(paragraphs[start:]) + context[cue.start() :]
    return context.removesuffix(question), question


def _opening(paragraph: str) -> str:
    return _OPENING.findall(paragraph)[0]


def _words(text: str, count: int | None = None) -> str:
    return " ".join(re.findall(r"\w+", text.casefold())[:count])


def _first_words(value: Any) -> Iterator[str]:
    """The start of each text in a row. A number or a short label could stand in any solution, and is left out."""
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _first_words(child)
    elif isinstance(value, str) and len(start := _words(value, 6)) > 5:
        yield start
