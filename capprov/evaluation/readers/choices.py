"""Finds a row's choices, in a list, in one cell or in a column each, and the blank that they may fill."""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import replace
from itertools import count, takewhile
from string import ascii_lowercase
from typing import Any

from capprov.evaluation.items import MOST_CHOICES, Blank, Item
from capprov.evaluation.readers.sources import Row, filled
from capprov.files.records.fields import spelling
from capprov.study.benchmarks import Columns

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_CHOICE_COLUMN = re.compile(r"(?:(choices?|options?|answer|ans)\.?(\d+|[a-z])|([a-z]))")
_AFTER_LETTER = r" ?[)\]）、．：]|\s?[.:]\s|\s[-–]\s|(?<=[A-Z])[.:](?![A-Za-z]\.)"
_OWN_LETTER = re.compile(rf"\s*[(\[（]?(\w)(?:{_AFTER_LETTER})\s*(\S.*)", re.DOTALL)
"""Such as `A)`, `(a)`, `A.` or `A -`, and then the choice's text. `A.D.` and `a.m.` are texts."""


def choice_cells(row: Row, columns: Columns) -> tuple[list[Any], list[str]]:
    """The choices, absent ones included, and their own labels if they have any."""
    if columns.fixed_choices:
        return list(columns.fixed_choices), []
    if isinstance(columns.choices, list):
        return [row.value(source) for source in columns.choices], []
    if columns.choices:
        return _unpack(row, row.require(columns.choices))
    unanswered = not filled(row.get(columns.answer or "answer"))
    if columns.completion or (unanswered and filled(row.get("completion"))):
        return [], []
    for name in ("choices", "options"):
        if filled(value := row.get(name)):
            return _unpack(row, value)
    cells = list(numbered_columns(row).values())
    return (cells if any(map(filled, cells)) else []), []


def require_choice_count(row: Row, choices: int) -> None:
    if not 2 <= choices <= MOST_CHOICES:
        row.refuse(f"an item needs 2 to {MOST_CHOICES:,} choices, and this one has {choices:,}")


def without_letters(texts: list[str]) -> list[str]:
    """The choices' own texts, where each of them starts with its letter, in order."""
    bare = []
    for position, text in enumerate(texts):
        match = _OWN_LETTER.fullmatch(text)
        letter = match and unicodedata.normalize("NFKC", match[1]).lower()
        if text.strip() and letter != ascii_lowercase[position : position + 1]:
            return texts
        bare.append(match[2] if match else text)
    return bare


def numbered_columns(row: Row) -> dict[str, Any]:
    """The cells of columns such as `A, B`, `option_a, option_b` or `choice1, choice2`, by their letters or numbers."""
    families: dict[str, dict[str, Any]] = {}
    for name, value in row.record.items():
        if match := _CHOICE_COLUMN.fullmatch(spelling(name)):
            families.setdefault(match[1] or "", {})[match[2] or match[3]] = value
    for family in families.values():
        for marks in (iter(ascii_lowercase), map(str, count(0)), map(str, count(1))):
            if len(used := list(takewhile(family.__contains__, marks))) >= 2:
                if filled(family.get(after_gap := next(marks, ""))):
                    skipped = str(int(after_gap) - 1) if after_gap.isdigit() else chr(ord(after_gap) - 1).upper()
                    row.refuse(f"the choices' columns skip {skipped}. List them in columns.choices.")
                return {mark: family[mark] for mark in used}
    return {}


def _unpack(row: Row, value: Any) -> tuple[list[Any], list[str]]:
    if isinstance(value, str) and (value := list_in_cell(text := value.strip())) is None:
        row.refuse(f'cannot tell the choices apart in {text[:80]!r}. Write ["a", "b"] or a|b, or give each a column.')
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        return value["text"], [str(label) for label in value.get("label") or []]
    if isinstance(value, dict):
        return list(value.values()), list(map(str, value))
    if not isinstance(value, list | tuple) or not value:
        row.refuse(f"the choices should be a list, not {value!r}")
    if all(isinstance(choice, dict) and "text" in choice for choice in value):
        return [choice["text"] for choice in value], [str(choice["label"]) for choice in value if "label" in choice]
    return list(value), []


def list_in_cell(text: str) -> Any:
    """Parses a list as JSON, Python or NumPy writes it, or with `|` between its parts. None if it is no list."""
    if not text.startswith(("[", "{")):
        return text.split("|") if "|" in text else None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if re.fullmatch(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)+\]", text):  # NumPy prints no commas
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(choice) for choice in re.findall(_QUOTED, text)]
    return None


UNDERSCORES = re.compile(r"(?<!\w)_(?!\w)|(?<![A-Za-z0-9_])__+(?![A-Za-z0-9_])")
_ENDS_ITS_SENTENCE = re.compile(r"(?s:.*[.!。…][\"'”’)]*)|[^.!?\n]*[?？]|[\w ,'’-]*")
"""What follows a blank, unless the prompt goes on to ask for the answer or is code."""


def find_blank(row: Row, item: Item, mark: str | None) -> Blank | None:
    """`auto` looks only in a prompt, since a question's template already asks for the missing word."""
    if mark is None or (mark == "auto" and not item.verbatim):
        return None
    pattern = UNDERSCORES if mark == "auto" else re.compile("_+" if set(mark) == {"_"} else re.escape(mark))
    *before, after = pattern.split(item.question.strip())
    if mark == "auto" and not (before and _ENDS_ITS_SENTENCE.fullmatch(after)):
        return None
    if len(before) != 1:
        row.refuse(
            f"it has {len(before)} blanks, and its choices can fill only one. "
            "To take the text as written, set `columns: {blank: null}`."
        )
    if not re.search(r"\w", before[0] + after):
        row.refuse("it has a blank and no other text")
    return Blank(before[0], after)


def filling(item: Item, blank: Blank) -> Item:
    """The item with its choices in the blank. Where no word follows that, the choices themselves are judged."""
    choices = tuple(choice.strip() for choice in item.choices)
    if re.search(r"\w", blank.after):
        item = replace(item, question=blank.filled("___"), verbatim=False, blank=blank)
    else:
        start = blank.before.rstrip()
        choices = tuple(blank.filled(choice).removeprefix(start) for choice in choices)
        item = replace(item, question=start, verbatim=True)
    return replace(item, choices=choices, answer=choices[item.gold])
