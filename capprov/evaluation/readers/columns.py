"""Turns a row into an item, by a declared mapping of its columns."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from capprov.evaluation.items import Item
from capprov.evaluation.readers.answers import YES_NO, accepted_answers, choice_name, right_choices, truth
from capprov.evaluation.readers.cells import (
    PLACEHOLDER,
    as_text,
    filled,
    has_column,
    optional_text,
    required_text,
    value_of,
)
from capprov.evaluation.readers.chats import chat_column, chat_item
from capprov.evaluation.readers.choices import (
    choice_cells,
    filling,
    find_blank,
    numbered_columns,
    require_choice_count,
    without_letters,
)
from capprov.evaluation.readers.sources import Row
from capprov.files.records import field
from capprov.study.benchmarks import Columns

PASSAGES = ("context", "passage", "story", "scenario", "article", "paragraph")
QUESTIONS = ("instruction", "problem", "query", "input")
"""What is asked, in a row that has no `question` or `prompt`."""


def to_item(row: Row, columns: Columns, default_id: str, own: bool = True) -> Item:
    """In a user's `own` data, questions and choices are trimmed, and an answer that reads two ways is refused.

    A prompt and a completion are always kept as written.
    """
    query_id, subset = _identifier(row, columns) or default_id, optional_text(row, columns.subset, "subset").strip()
    if columns.text or (own and is_text(row, columns)):
        return Item(query_id, "", required_text(row, columns.text or "text"), subset=subset, verbatim=True)
    cells, labels = choice_cells(row, columns)
    if own and not cells and (chat := chat_column(row, columns)):
        return chat_item(row, columns, chat, Item(query_id, "", "", subset=subset))
    source, verbatim = _asking_column(row, columns, bool(cells))
    completes = not cells and (bool(columns.completion) or filled(field(row.record, "completion")))
    if completes and verbatim and not filled(value_of(row, source)):
        return Item(query_id, "", required_text(row, columns.completion or "completion"), subset=subset, verbatim=True)
    question, tidy = required_text(row, source), str.strip if own and not verbatim else str
    rationale = optional_text(row, columns.rationale, "rationale").strip()
    item = Item(query_id, tidy(question), "", subset=subset, verbatim=verbatim, rationale=rationale)
    if not cells and not completes and (is_true := truth(field(row.record, columns.answer or "answer"))) is not None:
        return yes_or_no(item, is_true, "" if verbatim else "\n".join(_passages(row, columns, source)))
    if own and not verbatim and not columns.question:
        passages = _passages(row, columns, source)
        item = replace(item, passage="\n".join(text for text in passages if text not in question))
    if not cells:
        if not columns.completion and not has_column(row, "completion"):
            row.refuse(
                "an item needs `choices` and `answer`, or in a file without choices an `answer` or a `completion`. Its "
                f"columns are {', '.join(map(repr, row.record))}. Fill them in, or map other names in `columns`."
            )
        answers = tuple(map(tidy, accepted_answers(row, columns)))
        if columns.answer and columns.answer == columns.completion:  # unlike a completion, it brings no space
            answers = _continuing(item, answers)
        return replace(item, answer=answers[0], also_accepted=answers[1:])

    texts = [tidy(as_text(row, cell, "a choice")) for cell in cells]
    present = [i for i, text in enumerate(texts) if text.strip()]
    require_choice_count(row, len(present))
    is_listed = verbatim and all(text.strip() in question for text in texts)  # the prompt shows the letters too
    bare = without_letters(texts) if (own or columns.shuffle) and not is_listed else texts
    answer = str(field(row.record, columns.answer or "answer")).casefold()
    is_quoted = any(texts[i].strip().casefold() in answer for i in present)
    right = right_choices(row, columns, texts if is_quoted else bare, labels, own)
    if empty := set(right) - set(present):
        row.refuse(f"the answer is choice {choice_name(min(empty))}, which is empty")
    if columns.shuffle:
        random.Random("\n".join([question, *texts])).shuffle(present)
    choices, (gold, *also_right) = _continuing(item, [bare[i] for i in present]), map(present.index, right)
    item = replace(item, answer=choices[gold], choices=choices, gold=gold, also_right=tuple(also_right))
    return filling(replace(item, passage=""), blank) if (blank := find_blank(row, item, columns.blank)) else item


def yes_or_no(item: Item, is_true: bool, passage: str) -> Item:
    """As OLMES asks BoolQ, whose questions lack their question mark."""
    question = item.question + "?" * (not item.verbatim and item.question[-1].isalnum())
    choices, gold = _continuing(item, list(YES_NO)), int(not is_true)
    return replace(item, question=question, answer=choices[gold], choices=choices, gold=gold, passage=passage)


def _continuing(item: Item, texts: Sequence[str]) -> tuple[str, ...]:
    """A prompt's choices follow it after a space, if neither has one."""
    spaced = item.verbatim and not item.question[-1].isspace()
    return tuple(f" {text}" if spaced and not text[:1].isspace() else text for text in texts)


def _passages(row: Row, columns: Columns, question_source: str) -> Iterator[str]:
    used = (columns.id, columns.subset, columns.rationale, columns.answer, columns.completion, columns.choices)
    for name in PASSAGES:
        if name not in (*used, question_source, *PLACEHOLDER.findall(question_source)):
            if isinstance(value := field(row.record, name), dict):
                row.refuse(
                    f"{name!r} may hold the item's passage, but is not a text. Say what is asked, as in "
                    f'`columns: {{question: "{{{name}.{next(iter(value), "text")}}} {{question}}"}}`.'
                )
            text = as_text(row, value, repr(name), lines=True).strip()
            if not re.fullmatch(r"[!-~]*", text):  # a single word is an id or a label
                yield text


def _identifier(row: Row, columns: Columns) -> str:
    value = value_of(row, columns.id) if columns.id else field(row.record, "id")
    if isinstance(value, float) and value.is_integer():  # pandas writes whole numbers so
        return str(int(value))
    return (required_text(row, columns.id) if columns.id else as_text(row, value, "'id'")).strip()


def is_text(row: Row, columns: Columns) -> bool:
    """With any sign of a question or an answer, `text` may be the question under another name."""
    if not has_column(row, "text") or columns.model_dump(exclude_defaults=True).keys() - {"id", "subset"}:
        return False
    signs = ("question", "prompt", "choices", "options", "answer", "completion", "label", "target", "output", "gold")
    return not any(has_column(row, name) for name in signs) and not numbered_columns(row)


def _asking_column(row: Row, columns: Columns, has_choices: bool) -> tuple[str, bool]:
    """Where the question or the prompt is, and whether it is a prompt."""
    if mapped := columns.prompt or columns.question:
        return mapped, bool(columns.prompt)
    has_prompt, has_question = has_column(row, "prompt"), has_column(row, "question")
    if has_prompt and has_question:
        prompt, question = field(row.record, "prompt"), field(row.record, "question")
        has_prompt = filled(prompt) and not (has_choices and filled(question))
    if has_prompt or has_question:
        return ("prompt" if has_prompt else "question"), has_prompt
    if has_choices and has_column(row, "sentence"):
        if (mark := "_" if columns.blank == "auto" else columns.blank) and mark in required_text(row, "sentence"):
            return "sentence", True
        row.refuse("'sentence' has no blank, such as `_`. If it needs none, set `columns: {question: sentence}`.")
    for name in QUESTIONS:
        if has_column(row, name):
            has_input = name == "instruction" and filled(field(row.record, "input"))  # as in Alpaca
            return "{instruction}\n{input}" if has_input else name, False
    return row.refuse(
        f"there is no column 'question' or 'prompt'. The columns are {', '.join(map(repr, row.record))}. "
        "Map another name in `columns`, such as `question: NAME`, or `text: NAME` for plain texts."
    )
