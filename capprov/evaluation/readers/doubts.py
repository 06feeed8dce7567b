"""Notes on a user's well-formed rows that may mean something other than what is read from them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from capprov.evaluation.items import Item, ItemSet
from capprov.evaluation.readers.answers import positive_answers
from capprov.evaluation.readers.choices import UNDERSCORES
from capprov.evaluation.readers.sources import Row, filled
from capprov.files.chats import is_chat
from capprov.files.records.fields import spelling, texts_in, unpacked
from capprov.study.benchmarks import Columns

_UNSEEN: dict[str, Callable[[Item], object]] = {
    "a no-break space": lambda item: "\xa0" in _words(item),
    "accents as separate characters": lambda item: not unicodedata.is_normalized("NFC", _words(item)),
    "full-width letters": lambda item: re.search("[\uff21-\uff3a\uff41-\uff5a]", _words(item)),
    "control characters": lambda item: re.search("[\x00-\x08\x0e-\x1f]", _words(item)),
    "a space before the prompt, or two after it": lambda item: (
        item.question.startswith(" ") or (item.question.endswith(" ") and item.answer.startswith(" "))
    ),
    "an id that ends in .0": lambda item: re.fullmatch(r"\d+\.0", item.query_id),
}
"""What is hard to see in a file, and still makes another query."""
_NOTED_PASSAGES = ("context", "passage", "story", "scenario")
"""A note on one of these is stored with the items, so another name here would move their address."""
_LONG_TEXT_BYTES = 50
_ROWS_LOOKED_AT = 200


def _words(item: Item) -> str:
    return "\n".join([item.passage, item.question, item.answer, *item.choices, *item.also_accepted])


def _unused(name: str, key: str = "question") -> str:
    mapping = f'{key}: "{{{name}}} {{{key}}}"'
    return f"Its column {name!r} is not used. To show it to the model, set `columns: {{{mapping}}}`."


def doubts(rows: Sequence[Row], items: Sequence[Item], columns: Columns) -> Iterator[str]:
    """The notes that are stored with the items."""
    if positive_answers(rows, columns):
        yield (
            "Its answers are numbers and none is 0. Check that 1 means the second choice, and say so with "
            "`columns: {answer_is: index}`, or else `one_based`."
        )
    if rows and not (columns.question or columns.prompt or columns.text or items[0].passage):
        for name in _NOTED_PASSAGES:
            if name != columns.subset and filled(rows[0].get(name)):
                yield _unused(name)
    if columns.blank == "auto" and (blanks := sum(bool(item.blank) for item in items)):
        yield f"Prompts whose blank each choice fills: {blanks:,}. `columns: {{blank: null}}` takes them as written."


def unread_columns(rows: Sequence[Row], items: Sequence[Item], columns: Columns) -> tuple[str, ...]:
    """The columns that in many rows hold a long text which is no part of the item."""
    known = ["id", "prompt", "question", "sentence", "choices", "options", columns.choices, columns.prompt]
    skipped = {spelling(name) for name in [*known, columns.answer or "answer"] if isinstance(name, str)}
    looked_at = range(0, len(rows), len(rows) // _ROWS_LOOKED_AT + 1)
    counts: Counter[str] = Counter()
    for position in looked_at:
        read = f"{_words(items[position])}\n{items[position].rationale}\n{items[position].preferred}"
        for name, value in rows[position].record.items():
            if spelling(name) not in skipped and not is_chat(unpacked(value)):
                # Only its end is looked for, since a choice may have lost its letter.
                left = [text for text in texts_in(value) if text.strip()[-_LONG_TEXT_BYTES // 2 :] not in read]
                counts[name] += len(" ".join(left).encode()) >= _LONG_TEXT_BYTES
    return tuple(name for name, count in counts.items() if 4 * count >= len(looked_at))


def doubts_about_text(data: ItemSet, columns: Columns, as_chats: bool = False) -> Iterator[str]:
    """The notes that are only printed, since a stored note would move the address of results that are right."""
    items = data.items
    for name in data.unread_columns:
        if not any(_unused(spelling(name)) == note for note in data.notes):
            yield _unused(name, "text" if items[0].is_text else "prompt" if items[0].verbatim else "question")
    for doubt, applies in _UNSEEN.items():
        if found := [item.query_id for item in items if not item.is_text and applies(item)]:
            yield f"Items with {doubt}, kept as written: {len(found):,}, the first being {found[0]!r}."
    prompts = [item for item in items if item.verbatim and not item.is_text]
    joined = sum(bool(re.fullmatch("[A-Za-z]{2}", one.question[-1] + one.answer[0])) for one in prompts)
    if 2 * joined > len(items) and not as_chats:
        yield 'Its completions join their prompts with no space. In a CSV file, quotes keep a leading one: " text".'
    if columns.blank == "auto" and any(item.choices and UNDERSCORES.search(item.question) for item in prompts):
        yield "Some prompts hold `_` and are taken as written. If choices should fill it, set `columns: {blank: _}`."
