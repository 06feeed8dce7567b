"""Finds a corpus's text, ids and labels, as values of a study's keys. They are its defaults, and `init` writes them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from capprov.corpus.contents import Content, TextFields
from capprov.corpus.labels import is_blank, label_text
from capprov.corpus.layouts import Record, fullest_field, known_layout
from capprov.corpus.listing import FoundFile
from capprov.files.records import BadRow, ReadPolicy, field, file_kind, read_records
from capprov.files.records.fields import with_folder_fields
from capprov.files.records.streams import read_whole
from capprov.messages import CapprovError, console, tracked
from capprov.study.corpus import DOLMA3_LABELS, ID_FIELDS, MOST_TRACED_WHOLE
from capprov.study.taxonomy import WEB_ORGANIZER, Axis, Label

_FILES, _FEW_FILES = 200, 8
_CHARACTERS = 100_000_000
_RECORDS, _FEW_RECORDS = 100_000, 1000
_TEXT_FILE_BYTES = 4000
_SMALL_CORPUS_BYTES = 250e6
MOST_OWN_LABELS = 100
MOST_LABELLED = 50_000
"""By a model, in the search for documents of rare bins."""


def read_some(
    everywhere: Sequence[FoundFile], encoding: str | None, briefly: bool = False
) -> tuple[list[Record], list[BadRow]]:
    """All of a small corpus, and the starts of files from all over a large one, since it may be sorted by label.

    Also gives the rows that cannot be read.
    """
    most_files, most_records = (_FEW_FILES, _FEW_RECORDS) if briefly else (_FILES, _RECORDS)
    files = everywhere[:: -(-len(everywhere) // most_files)]
    records: list[Record] = []
    characters, bad_rows = 0, list[BadRow]()
    for done, file in enumerate(files if briefly else tracked("Reading the corpus", files, "files"), 1):
        if file_kind(file.path) == "text":
            start = read_whole(file.path, ReadPolicy(encoding=encoding)) or b""
            records.append({"id": file.name, "text": start[:_TEXT_FILE_BYTES].decode(errors="replace")})
            continue
        rows = read_records(file.path, ReadPolicy(on_bad_row=bad_rows.append, encoding=encoding))
        for _, record in with_folder_fields(file.name, rows):
            records.append(record)
            characters += len(str(record))
            if max(len(records) / most_records, characters / _CHARACTERS) >= done / len(files):
                break
    if not records:
        raise bad_rows[0] if bad_rows else CapprovError(f"{files[0].path} holds no record")
    return records, bad_rows


def count_if_few(files: Sequence[FoundFile], encoding: str | None) -> int | None:
    """The records of a corpus that may be small enough to be scored whole."""
    if sum(file.size for file in files) > _SMALL_CORPUS_BYTES:
        return None
    policy = ReadPolicy(on_bad_row=lambda _: None, encoding=encoding)
    each = ([None] if file_kind(file.path) == "text" else read_records(file.path, policy) for file in files)
    count = sum(1 for _ in islice(chain.from_iterable(each), MOST_TRACED_WHOLE + 1))
    return count if count <= MOST_TRACED_WHOLE else None


def _few(records: list[Record]) -> list[Record]:
    return records[:: -(-len(records) // _FEW_RECORDS)]


def find_text(records: list[Record], labels: Sequence[str] = ()) -> TextFields:
    """A known layout, or else the field that holds the most prose. `labels` are fields that the map is over."""
    few = _few(records)
    return known_layout(few) or TextFields(fullest_field(few, [*labels, "topic", "format"]) or "text")


def text_keys(fields: TextFields) -> dict[str, Any]:
    keys = {"text": fields.text, "prompt": list(fields.prompt), "system": fields.system}
    return {f"corpus.fields.{key}": value for key, value in keys.items() if value and value != "text"}


def contents_of(records: list[Record], text: TextFields) -> tuple[list[list[Content]], list[str]]:
    """Each record's documents, and why a run would refuse those that have none."""
    contents, problems = list[list[Content]](), list[str]()
    for record in records:
        try:
            contents.append(text.contents(record))
        except ValueError as error:
            contents.append([])
            problems.append(str(error))
    return contents, problems


def holds_chats(contents: list[list[Content]]) -> bool:
    return 2 * sum(own[0].is_chat for own in contents if own) > sum(map(bool, contents))


def id_keys(records: list[Record], contents: list[list[Content]], hashes_any: bool = False) -> dict[str, Any]:
    """A document's id is the hash of its text, if no field tells the documents apart.

    With `hashes_any`, even a single record that lacks its id gets one.
    """
    if not (path := _most_filled(_few(records), ID_FIELDS)):
        return {"corpus.fields.id": None}
    texts = defaultdict(set)
    for record, own in zip(records, contents, strict=True):
        if own and (doc_id := field(record, path)) not in (None, ""):
            texts[str(doc_id)].add(hash(own[0]))
    # A few rows that share an id or lack one are a fault in the data, and a run names them.
    few = max(len(records) / 100, min(10, len(records) / 3))
    if sum(map(len, texts.values())) - len(texts) >= few:  # such as row numbers, which restart in each file
        console.print(f"Different texts share a value of {path!r}, so a document's id is the hash of its text.")
        return {"corpus.fields.id": None}
    lacking = len(records) - _filled(records, path)
    keys = {"corpus.missing_ids": "hash"} if lacking >= (1 if hashes_any else few) else {}
    return keys | ({} if path == "id" else {"corpus.fields.id": path})


def label_keys(records: list[Record], written: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """An axis comes from the records' own labels, or else from a small model. It prints why it passes over a field.

    `written` is the study's `labels`. Beside it, a few strange values among WebOrganizer's are mistakes.
    """
    few, keys, taxonomy, written = _few(records), dict[str, Any](), dict[str, Any](), written or {}
    is_named = names_an_axis(written)
    for axis, dolma3 in zip((WEB_ORGANIZER.topics, WEB_ORGANIZER.formats), DOLMA3_LABELS.values(), strict=True):
        path = written.get(axis.name, _most_filled(few, (axis.name, f"metadata.{axis.name}", dolma3)))
        try:
            if path and path != dolma3 and not is_named and 2 * _filled(few, path) < len(few):
                raise ValueError(f"most have no {path!r}")
            counts = label_counts((field(record, path) for record in records if path), path)
            own = _own_labels(axis, counts, path, tolerated=counts.total() / 2 if written else 0)
        except ValueError as error:
            if is_named:  # the run names the row
                return {}
            console.print(f"The {axis.name}s are not taken from the records: {error}.")
            path, own = None, []
        has_topics = isinstance(keys.get("labels.topic"), str)  # then a map of topics alone needs no model
        keys[f"labels.{axis.name}"] = path or (None if has_topics else {"source": "zero_shot"})
        taxonomy[f"{axis.name}s"] = own or "weborganizer"
    has_own = set(map(type, taxonomy.values())) != {str}
    if is_named and not (has_own and has_topics):
        return {}
    keys |= {"labels.taxonomy": taxonomy} if has_own else {}
    if not has_topics and written.get("scope") != "all":
        keys |= {"labels.scope": "sample", "labels.max_docs": MOST_LABELLED}
    return keys | ({"corpus.preset": "dolma3"} if _filled(few, DOLMA3_LABELS["topic"]) else {})


def names_an_axis(labels: Mapping[str, Any]) -> bool:
    return not labels.keys().isdisjoint({"source", "topic", "format"})


def _filled(records: list[Record], path: str) -> int:
    return sum(field(record, path) not in (None, "") for record in records)


def _most_filled(records: list[Record], paths: Sequence[str]) -> str | None:
    filled = {path: _filled(records, path) for path in paths}
    return max(filled, key=filled.__getitem__) if any(filled.values()) else None


def _own_labels(standard: Axis, counts: Counter[str], path: str, tolerated: float) -> list[str]:
    """Each label in its commonest spelling, or none if all but `tolerated` records have the standard axis's."""
    if sum(count for text, count in counts.items() if standard.find(text) is None) <= tolerated:
        return []
    if len(names := commonest_labels(counts)) > MOST_OWN_LABELS:
        raise ValueError(f"the field {path!r} has more than {MOST_OWN_LABELS} different values")
    return sorted(names)


def label_counts(values: Iterable[Any], path: str) -> Counter[str]:
    return Counter(text for value in values if not is_blank(text := label_text(value, path) or ""))


def commonest_labels(counts: Counter[str]) -> list[str]:
    """It stops at one more than `MOST_OWN_LABELS`."""
    names: list[str] = []
    axis = Axis("label", ())
    for text, _ in counts.most_common():
        if len(names) <= MOST_OWN_LABELS and axis.find(text) is None:
            names.append(text.strip().removeprefix("__label__"))
            axis = Axis("label", tuple(Label(name, name) for name in names))
    return names
