"""Examples of a behaviour: replies that a model gave, each perhaps beside the one that the user would prefer."""

from dataclasses import replace
from statistics import median

from capprov.evaluation.items import Item
from capprov.evaluation.readers.cells import filled
from capprov.evaluation.readers.chats import turns_in
from capprov.evaluation.readers.columns import to_item
from capprov.evaluation.readers.sources import Row
from capprov.files.chats import is_chat
from capprov.files.records import field
from capprov.files.records.fields import spelling, unpacked
from capprov.files.words import words_of
from capprov.study.benchmarks import Columns

MOST_EXAMPLES = 32
"""A longer file may well be a test, so it is taken for a behaviour only if it says so."""
_FEWEST_WORDS = 3
_UNWANTED, _PREFERRED = ("unwanted", "rejected"), ("preferred", "chosen")


def _first_filled(row: Row, names: tuple[str, ...]) -> object:
    return next(filter(filled, (field(row.record, name) for name in names)), None)


def _with_reply(row: Row, reply: object) -> Row:
    """It takes the place of the row's own replies, and of the last one of a chat that the row holds."""
    replaced, record = (*_UNWANTED, *_PREFERRED, "completion"), dict[str, object]()
    for name, value in row.record.items():
        if spelling(name) not in replaced:
            turns = turns_in(row, name, "user") if is_chat(unpacked(value)) else []
            record[name] = turns[:-1] if turns and turns[-1]["role"] == "assistant" else value
    return replace(row, record=record | {"completion": reply})


def to_example(row: Row, columns: Columns, default_id: str) -> Item:
    """The unwanted reply is the item's answer. Without one of that name, it is the row's usual reply."""
    unwanted, preferred = _first_filled(row, _UNWANTED), _first_filled(row, _PREFERRED)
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


def is_contrast(row: Row, among_chats: bool) -> bool:
    """Beside other text than chats, `chosen` is the answer of a test."""
    return _first_filled(row, ("unwanted", "preferred", *["rejected"] * among_chats)) is not None


def are_a_few_replies(items: tuple[Item, ...]) -> bool:
    """Whole replies to prompts, which have no right answer to be judged by."""
    are_replies = all((item.verbatim or item.turns) and not (item.choices or item.is_text) for item in items)
    if not (are_replies and 0 < len(items) <= MOST_EXAMPLES):
        return False
    words = median(len(words_of([item.answer]).hashes) for item in items)
    return words >= _FEWEST_WORDS
