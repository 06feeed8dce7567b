"""Items that are chats: the last reply is the answer, and the turns before it are its context."""

import json
from dataclasses import replace

from capprov.evaluation.items import Item
from capprov.evaluation.readers.answers import accepted_answers
from capprov.evaluation.readers.cells import filled
from capprov.evaluation.readers.sources import Row
from capprov.files.chats import Turn, is_chat, plain_text, turns_of
from capprov.files.records import field
from capprov.files.records.fields import unpacked
from capprov.study.benchmarks import Columns


def chat_column(row: Row, columns: Columns) -> str | None:
    """The column of a row's chat, unless the row has a question and its answer as plain texts too."""
    mapped = columns.prompt or columns.question
    usual = ["prompt", "question", "messages", "conversations"]
    answers = (field(row.record, name) for name in (columns.completion or "completion", columns.answer or "answer"))
    is_answered = any(filled(answer) and not is_chat(unpacked(answer)) for answer in answers)
    for name in [mapped] if mapped else [*usual, *(name for name in row.record if "rejected" not in name.casefold())]:
        value = unpacked(field(row.record, name))
        if is_chat(value):
            return name
        if name in ("prompt", "question") and filled(value) and is_answered:
            break
    return None


def chat_item(row: Row, columns: Columns, source: str, item: Item) -> Item:
    """Fills `item` in. Without a chat template, its last question stands below the earlier turns as below a passage."""
    turns = turns_in(row, source, "user")
    if source != "prompt" and turns[0]["role"] == "assistant" and filled(field(row.record, "prompt")):
        turns = turns_in(row, "prompt", "user") + turns
    if turns[0]["role"] != "system" and filled(field(row.record, "system")):
        turns = turns_in(row, "system", "system") + turns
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
    tools = unpacked(field(row.record, "tools"))
    chat = {"turns": turns, "tools": tools if isinstance(tools, list) else []}
    chat = json.loads(json.dumps(chat, default=str))  # as a stored item gives it back
    item = replace(item, question=question, answer=answer, passage=plain_text(turns[:-2]).strip())
    return replace(item, turns=tuple(chat["turns"]), tools=tuple(chat["tools"]), also_accepted=tuple(others))


def _reply_beside(row: Row, columns: Columns) -> tuple[list[Turn], list[str]]:
    """The reply that another column holds, if one does, and the other answers that it accepts."""
    name = columns.completion or columns.answer or "completion"
    value = unpacked(field(row.record, name))
    if is_chat(value) or is_chat([value]):
        return turns_in(row, name, "assistant")[-1:], []
    if not filled(value):
        return [], []
    first, *others = map(str.strip, accepted_answers(row, columns.model_copy(update={"completion": name})))
    return [{"role": "assistant", "content": first}], others


def turns_in(row: Row, source: str, role: str) -> list[Turn]:
    written = row.require(source)
    value = unpacked(written)
    try:
        return turns_of([value] if is_chat([value]) else value if is_chat(value) else written, source, role)
    except ValueError as error:
        row.refuse(str(error))
