"""Finds the fields that hold the document, in records that nobody has described."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from capprov.corpus.contents import CHOSEN, TextFields, names_a_list
from capprov.corpus.token_records import LOSS_MASKS
from capprov.files.chats import is_chat
from capprov.files.records import field
from capprov.files.records.fields import unpacked
from capprov.study.corpus import TEXT_FIELDS

Record = dict[str, Any]

_CHATS = ("messages", "conversations", "conversation")
_TOKENS = ("input_ids", "token_ids", "tokens")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input.messages", "input", "inputs")
_ANSWERS = (*CHOSEN, "output", "completion", "response", "solution", "answer", "targets", "target", "outputs")
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uid|uuid|guid|key|hash|digest|url|uri|path|file_?name))$|[a-z]I[dD]$")
_REJECTED = re.compile(r"(?i)reject|(non|dis)_?preferred")
_RIVAL = re.compile(r"(?i)_[0-9ab]$")
_LONGEST_ID = 200
_LONGEST_NAME = 12
"""Words in a title or a label."""


def leaves(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A rejected answer is never a document."""
    for key, value in (item for item in record.items() if not _REJECTED.search(item[0])):
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _is_string(value: Any) -> bool:
    return isinstance(value, str | bytes)


def _is_prose(value: Any) -> bool:
    """An id, a hash, a date or a class's name is one short word in ASCII."""
    return _is_string(value) and (len(value) > _LONGEST_ID or not value.isascii() or len(value.split()) > 1)


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(str(item).removesuffix(".0").isdecimal() for item in value[:10])


def known_layout(records: Sequence[Record]) -> TextFields | None:
    """A text, a chat, token ids or an instruction with its answer, in that order, under their usual names.

    A field that says where the loss lies comes before a text, which is then only its written form.
    """

    def most_have(paths: Sequence[str], test: Callable[[Any], bool]) -> str | None:
        def has(record: Record, path: str) -> bool:
            value = field(record, path)
            return test(value) or (path not in TEXT_FIELDS and names_a_list(path) and _is_string(value))

        return next((path for path in paths if 2 * sum(has(one, path) for one in records) >= len(records)), None)

    def any_has(paths: Sequence[str], test: Callable[[Any], bool] = _is_string) -> list[str]:
        return [path for path in paths if any(test(value := field(one, path)) and value for one in records)]

    def is_turn(value: Any) -> bool:
        return _is_string(value) or is_chat(value) or is_chat([value])

    system = next(iter(any_has(_SYSTEMS)), None)
    has_labels = any_has(["labels", *LOSS_MASKS], lambda value: isinstance(unpacked(value), list))
    if has_labels and (path := most_have(_TOKENS[:2], _is_token_ids)):
        return TextFields(path)
    has_chats = any_has(_CHATS, lambda value: is_chat(unpacked(value)))
    path = most_have(TEXT_FIELDS[:1], _is_string) or most_have(TEXT_FIELDS, _is_prose)
    if path and not most_have(has_chats, is_chat):
        return TextFields(path)
    if path := most_have(_CHATS, is_chat):
        return TextFields(path, system=system)
    if path := most_have(_TOKENS, _is_token_ids):
        return TextFields(path)
    if (prompt := most_have(_PROMPTS, is_turn)) and (answer := most_have(_ANSWERS, is_turn)):
        history = any_has(["history"], lambda value: isinstance(value, list))
        asked = any_has(["question"]) if prompt == "instruction" else []
        return TextFields(answer, tuple(dict.fromkeys([*history, prompt, *any_has(_CONTEXTS), *asked])), system)
    path = most_have(list(dict.fromkeys(path for one in records for path, _ in leaves(one))), is_chat)
    return TextFields(path, system=system) if path else None


def fullest_field(records: Sequence[Record], labels: Sequence[str]) -> str | None:
    """The one that holds the most prose, of those that are neither named like an id nor among `labels`.

    None if that is the same in every record, or if a list has more entries than it has words: it is then a name.
    """
    sizes, short, entries, words = (Counter[str]() for _ in range(4))
    for record in records:
        for path, value in leaves(record):
            if _ID_NAME.search(path) or path in labels:
                continue
            is_list = isinstance(items := unpacked(value), list)
            if _is_prose(value) if not is_list else any(_is_prose(item) or isinstance(item, dict) for item in items):
                sizes[path] += len(str(value))
                words[path] += len(str(value).split())
            elif value:
                short[path] += 1
                entries[path] += len(items) if is_list and not any(type(item) is float for item in items) else 0
    fullest = next((path for path, _ in sizes.most_common() if 2 * short[path] <= len(records)), None)
    if fullest and sum(_RIVAL.sub("", path) == _RIVAL.sub("", fullest) for path in sizes) > 1:
        return None  # such as `response_0` and `response_1`, of which either may be the rejected one
    if fullest and words[fullest] < _LONGEST_NAME * len(records):
        is_constant = len(records) > 2 and len({str(field(record, fullest)) for record in records}) == 1
        return None if is_constant or max(entries.values(), default=0) > words[fullest] else fullest
    return fullest
