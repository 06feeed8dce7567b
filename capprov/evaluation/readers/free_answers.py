"""Answers that are written out, and not chosen."""

import re
from collections.abc import Sequence
from typing import Any

from capprov.evaluation.readers.answers import truth
from capprov.evaluation.readers.cells import as_text, filled, has_column, value_of
from capprov.evaluation.readers.choices import choice_cells, list_in_cell
from capprov.evaluation.readers.sources import Row
from capprov.files.chats import is_chat
from capprov.files.records import field, file_kind
from capprov.study.benchmarks import Columns

ANSWERS = ("answer", "answers", "response", "output", "target", "ideal", "solution", "chosen")
_NAMES_A_CHOICE = re.compile(r"\(?[A-Ja-j][.)]?|\d(\.0)?")


def with_free_answers(rows: Sequence[Row], columns: Columns) -> Columns:
    """Maps the answers as the completion too, if no row has choices and they are not all true or false.

    The whole file decides, so that a row that lost its choices is refused and a lone "no" stays a text.
    """
    names = [columns.answer] if columns.answer else ANSWERS
    name = next((name for name in names if has_column(rows[0], name)), None)
    if not name or columns.completion or columns.text:
        return columns
    if any(filled(field(row.record, "completion")) or choice_cells(row, columns)[0] for row in rows):
        return columns
    answers = [field(row.record, name) for row in rows]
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
    return has_list or len(others) > 2 or has_column(row, "choices") or has_column(row, "options")


def accepted_answers(row: Row, columns: Columns) -> list[str]:
    """The gold completion, and then any others that its column lists."""
    source = columns.completion or "completion"
    value = value_of(row, source)
    is_csv = file_kind(row.place.rpartition(":")[0]) == "csv"
    if is_csv and source == columns.answer and str(value).startswith(('["', "['")):
        value = list_in_cell(value) or value
    texts = [as_text(row, answer, repr(source)) for answer in _listed(value)]
    return [text for text in dict.fromkeys(texts) if text.strip()] or row.refuse(f"{source!r} is empty")


def _listed(value: Any) -> list[Any]:
    """SQuAD keeps its answers under `text`, and TriviaQA under `value` and `aliases`."""
    if isinstance(value, dict) and (parts := [value[key] for key in ("text", "value", "aliases") if key in value]):
        return _listed(parts)
    return [answer for part in value for answer in _listed(part)] if isinstance(value, list) else [value]
