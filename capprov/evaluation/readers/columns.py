"""Turns a row into an item, whether it holds a question, a plain text, a chat or an example of a behaviour."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from capprov.evaluation.items import Item
from capprov.evaluation.readers.answers import YES_NO, accepted_answers, choice_name, right_choices, truth
from capprov.evaluation.readers.choices import (
    choice_cells,
    filling,
    find_blank,
    numbered_columns,
    require_choice_count,
    without_letters,
)
from capprov.evaluation.readers.sources import PLACEHOLDER, Row, filled
from capprov.files.chats import Turn, is_chat, plain_text, turns_of
from capprov.files.records.fields import spelling, unpacked
from capprov.study.benchmarks import Columns

PASSAGES = ("context", "passage", "story", "scenario", "article", "paragraph")
QUESTIONS = ("instruction", "problem", "query", "input")
"""What is asked, in a row that has no `question` or `prompt`."""
_UNWANTED, _PREFERRED = ("unwanted", "rejected"), ("preferred", "chosen")


def to_item(row: Row, columns: Columns, default_id: str, own: bool = True) -> Item:
    """In a user's `own` data, questions and choices are trimmed, and an answer that reads two ways is refused.

    A prompt and a completion are always kept as written.
    """
    query_id, subset = _identifier(row, columns) or default_id, row.optional_text(columns.subset, "subset").strip()
    if columns.text or (own and is_text(row, columns)):
        return Item(query_id, "", row.text(columns.text or "text"), subset=subset, verbatim=True)
    cells, labels = choice_cells(row, columns)
    if own and not cells and (chat := _chat_column(row, columns)):
        return _chat_item(row, columns, chat, Item(query_id, "", "", subset=subset))
    source, verbatim = _asking_column(row, columns, bool(cells))
    completes = not cells and (bool(columns.completion) or filled(row.get("completion")))
    if completes and verbatim and not filled(row.value(source)):
        return Item(query_id, "", row.text(columns.completion or "completion"), subset=subset, verbatim=True)
    question, tidy = row.text(source), str.strip if own and not verbatim else str
    rationale = row.optional_text(columns.rationale, "rationale").strip()
    item = Item(query_id, tidy(question), "", subset=subset, verbatim=verbatim, rationale=rationale)
    if not cells and not completes and (is_true := truth(row.get(columns.answer or "answer"))) is not None:
        return yes_or_no(item, is_true, "" if verbatim else "\n".join(_passages(row, columns, source)))
    if own and not verbatim and not columns.question:
        passages = _passages(row, columns, source)
        item = replace(item, passage="\n".join(text for text in passages if text not in question))
    if not cells:
        if not columns.completion and not row.has("completion"):
            row.refuse(
                "an item needs `choices` and `answer`, or in a file without choices an `answer` or a `completion`. Its "
                f"columns are {', '.join(map(repr, row.record))}. Fill them in, or map other names in `columns`."
            )
        answers = tuple(map(tidy, accepted_answers(row, columns)))
        if columns.answer and columns.answer == columns.completion:  # unlike a completion, it brings no space
            answers = _continuing(item, answers)
        return replace(item, answer=answers[0], also_accepted=answers[1:])

    texts = [tidy(row.as_text(cell, "a choice")) for cell in cells]
    present = [i for i, text in enumerate(texts) if text.strip()]
    require_choice_count(row, len(present))
    is_listed = verbatim and all(text.strip() in question for text in texts)  # the prompt shows the letters too
    bare = without_letters(texts) if (own or columns.shuffle) and not is_listed else texts
    answer = str(row.get(columns.answer or "answer")).casefold()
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
    """Gives the item the choices yes and no, as OLMES asks BoolQ, whose questions lack their question mark."""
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
            if isinstance(value := row.get(name), dict):
                row.refuse(
                    f"{name!r} may hold the item's passage, but is not a text. Say what is asked, as in "
                    f'`columns: {{question: "{{{name}.{next(iter(value), "text")}}} {{question}}"}}`.'
                )
            text = row.as_text(value, repr(name), lines=True).strip()
            if not re.fullmatch(r"[!-~]*", text):  # a single word is an id or a label
                yield text


def _identifier(row: Row, columns: Columns) -> str:
    value = row.value(columns.id) if columns.id else row.get("id")
    if isinstance(value, float) and value.is_integer():  # pandas writes whole numbers so
        return str(int(value))
    return (row.text(columns.id) if columns.id else row.as_text(value, "'id'")).strip()


def is_text(row: Row, columns: Columns) -> bool:
    """Whether the row is a plain text. Beside any sign of a question or an answer, `text` may be the question."""
    if not row.has("text") or columns.model_dump(exclude_defaults=True).keys() - {"id", "subset"}:
        return False
    signs = ("question", "prompt", "choices", "options", "answer", "completion", "label", "target", "output", "gold")
    return not any(row.has(name) for name in signs) and not numbered_columns(row)


def _asking_column(row: Row, columns: Columns, has_choices: bool) -> tuple[str, bool]:
    """Where the question or the prompt is, and whether it is a prompt."""
    if mapped := columns.prompt or columns.question:
        return mapped, bool(columns.prompt)
    has_prompt, has_question = row.has("prompt"), row.has("question")
    if has_prompt and has_question:
        prompt, question = row.get("prompt"), row.get("question")
        has_prompt = filled(prompt) and not (has_choices and filled(question))
    if has_prompt or has_question:
        return ("prompt" if has_prompt else "question"), has_prompt
    if has_choices and row.has("sentence"):
        if (mark := "_" if columns.blank == "auto" else columns.blank) and mark in row.text("sentence"):
            return "sentence", True
        row.refuse("'sentence' has no blank, such as `_`. If it needs none, set `columns: {question: sentence}`.")
    for name in QUESTIONS:
        if row.has(name):
            has_input = name == "instruction" and filled(row.get("input"))  # as in Alpaca
            return "{instruction}\n{input}" if has_input else name, False
    return row.refuse(
        f"there is no column 'question' or 'prompt'. The columns are {', '.join(map(repr, row.record))}. "
        "Map another name in `columns`, such as `question: NAME`, or `text: NAME` for plain texts."
    )


def _chat_column(row: Row, columns: Columns) -> str | None:
    """The column of a row's chat, unless the row has a question and its answer as plain texts too."""
    mapped = columns.prompt or columns.question
    usual = ["prompt", "question", "messages", "conversations"]
    answers = (row.get(name) for name in (columns.completion or "completion", columns.answer or "answer"))
    is_answered = any(filled(answer) and not is_chat(unpacked(answer)) for answer in answers)
    for name in [mapped] if mapped else [*usual, *(name for name in row.record if "rejected" not in name.casefold())]:
        value = unpacked(row.get(name))
        if is_chat(value):
            return name
        if name in ("prompt", "question") and filled(value) and is_answered:
            break
    return None


def _chat_item(row: Row, columns: Columns, source: str, item: Item) -> Item:
    """Fills `item` in. The last reply is its answer, the turn before that its question, and the rest its passage."""
    turns = _turns_in(row, source, "user")
    if source != "prompt" and turns[0]["role"] == "assistant" and filled(row.get("prompt")):
        turns = _turns_in(row, "prompt", "user") + turns
    if turns[0]["role"] != "system" and filled(row.get("system")):
        turns = _turns_in(row, "system", "system") + turns
    others: list[str] = []
    if turns[-1]["role"] != "assistant":
        replies, others = _reply_beside(row, columns)
        turns += replies
    while turns and turns[-1]["role"] != "assistant":
        turns.pop()
    answer, question = plain_text(turns[-1:]).strip(), plain_text(turns[-2:-1]).strip()
    if not answer:
        row.refuse(f"the chat in {source!r} has no reply of the assistant, or its last one has no text")
    if not question:
        row.refuse(f"nothing is asked before the last reply of the chat in {source!r}")
    tools = unpacked(row.get("tools"))
    chat = {"turns": turns, "tools": tools if isinstance(tools, list) else []}
    chat = json.loads(json.dumps(chat, default=str))  # as a stored item gives it back
    item = replace(item, question=question, answer=answer, passage=plain_text(turns[:-2]).strip())
    return replace(item, turns=tuple(chat["turns"]), tools=tuple(chat["tools"]), also_accepted=tuple(others))


def _reply_beside(row: Row, columns: Columns) -> tuple[list[Turn], list[str]]:
    """The reply that another column holds, if one does, and the other answers that it accepts."""
    name = columns.completion or columns.answer or "completion"
    value = unpacked(row.get(name))
    if is_chat(value) or is_chat([value]):
        return _turns_in(row, name, "assistant")[-1:], []
    if not filled(value):
        return [], []
    first, *others = map(str.strip, accepted_answers(row, columns.model_copy(update={"completion": name})))
    return [{"role": "assistant", "content": first}], others


def _turns_in(row: Row, source: str, role: str) -> list[Turn]:
    written = row.require(source)
    value = unpacked(written)
    try:
        return turns_of([value] if is_chat([value]) else value if is_chat(value) else written, source, role)
    except ValueError as error:
        row.refuse(str(error))


def _with_reply(row: Row, reply: object) -> Row:
    """The row with `reply` in place of its own replies, and of the last reply of a chat that it holds."""
    replaced, record = (*_UNWANTED, *_PREFERRED, "completion"), dict[str, object]()
    for name, value in row.record.items():
        if spelling(name) not in replaced:
            turns = _turns_in(row, name, "user") if is_chat(unpacked(value)) else []
            record[name] = turns[:-1] if turns and turns[-1]["role"] == "assistant" else value
    return replace(row, record=record | {"completion": reply})


def to_example(row: Row, columns: Columns, default_id: str) -> Item:
    """The unwanted reply is the item's answer. Without one of that name, it is the row's usual reply."""
    unwanted, preferred = (next(filter(filled, map(row.get, names)), None) for names in (_UNWANTED, _PREFERRED))
    unmapped = columns.model_copy(update={"answer": None, "completion": None})
    if unwanted is None:
        item = to_item(row, columns, default_id)
    elif is_chat(unpacked(unwanted)) or len(_with_reply(row, unwanted).record) > 1:
        item = to_item(_with_reply(row, unwanted), unmapped, default_id)
    else:
        row.refuse("it has replies, but no `prompt`")
    if preferred is None:
        return item
    other = to_item(_with_reply(row, preferred), unmapped, default_id).answer
    if other.strip() != item.answer.strip():
        return replace(item, preferred=other)
    if unwanted is not None:
        row.refuse("its unwanted and its preferred reply are the same")
    return item  # its only reply is called `chosen`
