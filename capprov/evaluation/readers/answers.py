"""A row's right answer: one of its choices, or a text that is written out."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from capprov.evaluation.readers.choices import choice_cells, list_in_cell, numbered_columns
from capprov.evaluation.readers.sources import Row, filled
from capprov.files.chats import is_chat
from capprov.files.records import file_kind
from capprov.study.benchmarks import Columns

YES_NO = ("yes", "no")
_TRUTHS = dict.fromkeys(("true", "yes", "t", "y"), True) | dict.fromkeys(("false", "no", "f", "n"), False)
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_WHOLE_NUMBER = re.compile(r"(-?\d{1,9})(?:[.,]0+)?(?:[eE]\+0+)?")


def truth(value: Any) -> bool | None:
    """Reads a boolean or a word for one. Anything else gives None, a number too, since that may be any answer."""
    return _TRUTHS.get(unicodedata.normalize("NFKC", str(value)).strip().removesuffix(".").casefold())


def choice_name(position: int) -> str:
    return ascii_uppercase[position] if position < len(ascii_uppercase) else f"number {position + 1}"


def right_choices(row: Row, columns: Columns, texts: list[str], labels: list[str], own: bool) -> list[int]:
    """The positions of the right choices. In a user's `own` data, an answer that reads two ways is refused."""
    source, stripped = columns.answer or "answer", [text.strip() for text in texts]
    value = row.value(source)
    if isinstance(value, str) and value.strip() not in stripped:
        value = listed if isinstance(listed := list_in_cell(value.strip()), list) else value
    if not isinstance(value, list):
        row.text(source)
        value = [value]
    elif columns.answer_is != "text" and len(value) == len(texts) and all(mark in (0, 1) for mark in value):
        # As indices, these would repeat or leave no choice wrong.
        return [i for i, mark in enumerate(value) if mark] or row.refuse(f"{source!r} marks no choice as right")
    positions = []
    for one in value or row.refuse(f"{source!r} is empty"):
        answer = row.as_text(one, repr(source)).strip()
        positions.append(_position(row, answer, columns.answer_is, stripped, labels if isinstance(one, str) else []))
        if own and columns.answer_is == "auto":
            _refuse_two_readings(row, answer, stripped, labels, positions[-1])
    return list(dict.fromkeys(positions))


def positive_answers(rows: Sequence[Row], columns: Columns) -> list[int]:
    """The answers, if all are numbers and none is 0, so that they may count from 1."""
    if columns.answer_is != "auto" or columns.completion:
        return []
    answers = (str(row.get(columns.answer or "answer")).strip() for row in rows)
    numbers = [int(match[1]) if (match := _WHOLE_NUMBER.fullmatch(answer)) else 0 for answer in answers]
    return numbers if all(numbers) else []


def counts_from_one(rows: Sequence[Row], columns: Columns) -> bool:
    """Whether the answers are the numbers of columns such as `option1`, and can be no 0-based index or text."""
    if columns.choices or columns.fixed_choices or not (answers := positive_answers(rows, columns)):
        return False
    numbered = numbered_columns(rows[0])
    if next(iter(numbered), "") != "1" or choice_cells(rows[0], columns)[0] != list(numbered.values()):
        return False
    texts = ({str(cell).strip() for cell in numbered_columns(row).values()} for row in rows)
    if all(str(answer) in own for answer, own in zip(answers, texts, strict=True)):
        return False
    like_winogrande = rows[0].has("sentence") and not rows[0].has("question")
    return max(answers) == len(numbered) or like_winogrande


def _refuse_two_readings(row: Row, answer: str, texts: list[str], labels: list[str], position: int) -> None:
    """Among the choices 1, 2 and 3, the answer 2 is the third by its index and the second by its text."""
    for names, what in ((labels, "label"), (texts, "text")):
        if answer in names and names[position : position + 1] != [answer]:
            row.refuse(
                f"the answer {answer!r} may be choice {choice_name(position)} by its position, or choice "
                f"{choice_name(names.index(answer))} by its {what}. "
                "Say which in `columns: {answer_is: ...}`: index, one_based, letter or text."
            )


def _position(row: Row, answer: str, kind: str, texts: list[str], labels: list[str]) -> int:
    narrow = unicodedata.normalize("NFKC", answer)  # full-width letters and digits
    number, letter = _WHOLE_NUMBER.fullmatch(narrow), _LETTER.fullmatch(narrow)
    by_text, position = kind in ("auto", "text"), -1
    if kind == "share":
        with suppress(ValueError):
            position = int(float(answer) > 0.5) if 0 <= float(answer) <= 1 else -1
    elif kind == "auto" and answer in labels:
        position = labels.index(answer)
    elif number and kind in ("auto", "index", "one_based"):
        position = int(number[1]) - (kind == "one_based")
    elif by_text and truth(answer) is not None and list(map(truth, texts)) in ([True, False], [False, True]):
        position = list(map(truth, texts)).index(truth(answer))
    elif letter and kind in ("auto", "letter"):
        position = ascii_uppercase.index(letter[1].upper())
    elif by_text and answer in texts:
        position = texts.index(answer)
    elif by_text and (folded := [text.casefold() for text in texts]).count(answer.casefold()) == 1:
        position = folded.index(answer.casefold())
    if not 0 <= position < len(texts):
        last = len(texts) - 1
        hint = f"It should be an index from 0 to {last} or a letter from A to {ascii_uppercase[min(last, 25)]}."
        if kind != "auto":
            hint = f"It is read as answer_is: {kind}."
        elif answer in texts:
            hint += " If answers are the choices' texts, set `columns: {answer_is: text}`."
        elif position == len(texts) and number:
            hint += " If answers count from 1, set `columns: {answer_is: one_based}`."
        row.refuse(f"the answer {answer!r} is outside the item's {len(texts)} choices. {hint}")
    return position


ANSWERS = ("answer", "answers", "response", "output", "target", "ideal", "solution", "chosen")
_NAMES_A_CHOICE = re.compile(r"\(?[A-Ja-j][.)]?|\d(\.0)?")


def with_free_answers(rows: Sequence[Row], columns: Columns) -> Columns:
    """Maps the answers as the completion too, if no row has choices and they are not all true or false.

    The whole file decides, so that a row that lost its choices is refused and a lone "no" stays a text.
    """
    names = [columns.answer] if columns.answer else ANSWERS
    name = next((name for name in names if rows[0].has(name)), None)
    if not name or columns.completion or columns.text:
        return columns
    if any(filled(row.get("completion")) or choice_cells(row, columns)[0] for row in rows):
        return columns
    answers = [row.get(name) for row in rows]
    if all(truth(answer) is not None for answer in answers if filled(answer)):
        return columns.model_copy(update={"answer": name})
    if all(_NAMES_A_CHOICE.fullmatch(str(answer).strip()) for answer in answers) and _may_hold_choices(rows[0], name):
        rows[0].refuse(
            f"every {name!r} is a letter or a digit, but no choices are found among {', '.join(rows[0].record)}. "
            f"Name them in `columns: {{choices: ...}}`, or if there are none set `columns: {{completion: {name}}}`."
        )
    return columns.model_copy(update={"answer": name, "completion": name})


def _may_hold_choices(row: Row, answer: str) -> bool:
    """Whether other columns hold a list or two texts besides the question, or are named for choices."""
    others = [value for name, value in row.record.items() if name.casefold() not in (answer, "id", "subset")]
    lists = (list_in_cell(value) if isinstance(value, str) else value for value in others)
    has_list = any(isinstance(value, list | dict) and not is_chat(value) for value in lists)
    return has_list or len(others) > 2 or row.has("choices") or row.has("options")


def accepted_answers(row: Row, columns: Columns) -> list[str]:
    """The gold completion, and then any others that its column lists."""
    source = columns.completion or "completion"
    value = row.value(source)
    is_csv = file_kind(row.place.rpartition(":")[0]) == "csv"
    if is_csv and source == columns.answer and str(value).startswith(('["', "['")):
        value = list_in_cell(value) or value
    texts = [row.as_text(answer, repr(source)) for answer in _listed(value)]
    return [text for text in dict.fromkeys(texts) if text.strip()] or row.refuse(f"{source!r} is empty")


def _listed(value: Any) -> list[Any]:
    """SQuAD keeps its answers under `text`, and TriviaQA under `value` and `aliases`."""
    if isinstance(value, dict) and (parts := [value[key] for key in ("text", "value", "aliases") if key in value]):
        return _listed(parts)
    return [answer for part in value for answer in _listed(part)] if isinstance(value, list) else [value]
