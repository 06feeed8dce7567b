"""Examples of a behaviour: replies that a model gave, each perhaps beside the one that the user would prefer."""

from dataclasses import replace
from statistics import median

from capprov.evaluation.items import Item
from capprov.evaluation.readers.cells import filled
from capprov.evaluation.readers.columns import to_item
from capprov.evaluation.readers.sources import Row
from capprov.files.records import field
from capprov.files.records.fields import spelling
from capprov.files.words import words_of
from capprov.study.benchmarks import Columns

MOST_EXAMPLES = 32
"""A longer file may well be a test, so it is taken for a behaviour only if it says so."""
_FEWEST_WORDS = 3
_UNWANTED, _PREFERRED = ("unwanted", "rejected"), ("preferred", "chosen")


def _first_filled(row: Row, names: tuple[str, ...]) -> object:
    return next(filter(filled, (field(row.record, name) for name in names)), None)


def _with_reply(row: Row, reply: object) -> Row:
    replaced = (*_UNWANTED, *_PREFERRED, "completion")
    others = {name: value for name, value in row.record.items() if spelling(name) not in replaced}
    return replace(row, record=others | {"completion": reply})


def to_example(row: Row, columns: Columns, default_id: str) -> Item:
    """The unwanted reply is the item's answer."""
    unwanted, preferred = _first_filled(row, _UNWANTED), _first_filled(row, _PREFERRED)
    if unwanted is None and not filled(field(row.record, "preferred")):
        return to_item(row, columns, default_id)
    unwanted = _first_filled(row, (*_UNWANTED, "completion"))
    if unwanted is None:
        row.refuse("it has a `preferred` reply, and no `unwanted` one to set against it")
    columns = columns.model_copy(update={"answer": None, "completion": None})
    item = to_item(_with_reply(row, unwanted), columns, default_id)
    if preferred is None:
        return item
    other = to_item(_with_reply(row, preferred), columns, default_id).answer
    if other == item.answer:
        row.refuse("its unwanted and its preferred reply are the same")
    return replace(item, preferred=other)


def names_unwanted_replies(row: Row) -> bool:
    return filled(field(row.record, "unwanted"))


def are_a_few_replies(items: tuple[Item, ...]) -> bool:
    """Whole replies to prompts, which have no right answer to be judged by."""
    are_replies = all((item.verbatim or item.turns) and not (item.choices or item.is_text) for item in items)
    if not (are_replies and 0 < len(items) <= MOST_EXAMPLES):
        return False
    words = median(len(words_of([item.answer]).hashes) for item in items)
    return words >= _FEWEST_WORDS or any(item.preferred for item in items)
