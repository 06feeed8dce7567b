"""Finds a corpus's text, ids and labels, for the first study over it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any

import orjson

from capprov.corpus.chats import plain_text
from capprov.corpus.contents import Content, TextFields
from capprov.corpus.labels import is_blank, label_text
from capprov.corpus.layouts import Record, fullest_field, known_layout
from capprov.corpus.listing import list_corpus
from capprov.files.records import BadRow, ReadPolicy, field, file_kind, read_records
from capprov.files.records.fields import with_folder_fields
from capprov.files.records.streams import read_whole
from capprov.messages import CapprovError, console, tracked
from capprov.study.corpus import DOLMA3_LABELS, ID_FIELDS
from capprov.study.taxonomy import WEB_ORGANIZER, Axis, Label

_FILES = 200
_CHARACTERS = 100_000_000
_RECORDS = 100_000
_SHAPE_RECORDS = 1000
MOST_OWN_LABELS = 100
_TEXT_FILE_BYTES = 4000


def read_some(patterns: Sequence[str], text_field: str, encoding: str | None) -> tuple[list[Record], dict[str, int]]:
    """All of a small corpus, and the starts of files from all over a large one, since it may be sorted by label.

    Also gives the size of every file, by its name.
    """
    files = list_corpus(patterns, text_field, encoding).files
    everywhere = {file.name: file.size for file in files}
    files = files[:: -(-len(files) // _FILES)]
    records: list[Record] = []
    characters, bad_rows = 0, list[BadRow]()
    for done, file in enumerate(tracked("Reading the corpus", files, "files"), 1):
        if file_kind(file.path) == "text":
            start = read_whole(file.path, ReadPolicy(encoding=encoding)) or b""
            records.append({"id": file.name, "text": start[:_TEXT_FILE_BYTES].decode(errors="replace")})
            continue
        rows = read_records(file.path, ReadPolicy(on_bad_row=bad_rows.append, encoding=encoding))
        for _, record in with_folder_fields(file.name, rows):
            records.append(record)
            characters += len(str(record))
            if max(len(records) / _RECORDS, characters / _CHARACTERS) >= done / len(files):
                break
    if not records:
        raise bad_rows[0] if bad_rows else CapprovError(f"{files[0].path} holds no record")
    if bad_rows:  # not an error, since the remedy is a key of the study that is yet to be written
        console.print(f"warning: {bad_rows[0]}. A run stops there unless you set corpus.skip_bad_rows: true.")
    return records, everywhere


def survey(records: list[Record], contents: list[Content | None], finds_labels: bool = True) -> dict[str, Any]:
    """What `template.yaml` asks about the records. It prints why it passes over a field."""
    few = records[:: -(-len(records) // _SHAPE_RECORDS)]
    id_field = _most_filled(few, ID_FIELDS)
    ids = [field(record, id_field) for record in records] if id_field else []
    texts = defaultdict(set)
    for doc_id, content in zip(ids, contents, strict=False):
        if doc_id not in (None, ""):
            texts[str(doc_id)].add(hash(content))
    if sum(map(len, texts.values())) > 1.01 * len(texts):  # such as row numbers, which restart in each file
        console.print(f"Different texts share a value of {id_field!r}, so a document's id is the hash of its text.")
        id_field = None

    label_fields, own_labels = dict[str, str | None](), dict[str, list[str]]()
    for axis, dolma3 in zip((WEB_ORGANIZER.topics, WEB_ORGANIZER.formats), DOLMA3_LABELS.values(), strict=True):
        path = _most_filled(few, (axis.name, f"metadata.{axis.name}", dolma3)) if finds_labels else None
        try:
            if path and path != dolma3 and 2 * _filled(few, path) < len(few):
                raise ValueError(f"most have no {path!r}")
            own = _own_labels(axis, (field(record, path) for record in records), path) if path else []
        except ValueError as error:
            console.print(f"The {axis.name}s are not taken from the records: {error}.")
            path, own = None, []
        label_fields[axis.name], own_labels[axis.name] = path, own
    return {
        "id_field": id_field,  # None if no field tells the documents apart
        "some_lack_ids": id_field is not None and any(doc_id in (None, "") for doc_id in ids),
        "is_dolma3": _most_filled(few, [DOLMA3_LABELS["topic"]]) is not None,
        "label_fields": label_fields,
        "own_labels": own_labels,  # by axis, and empty where the labels are WebOrganizer's
        "median_words": median(map(_words, list(filter(None, contents))[:: -(-len(records) // _SHAPE_RECORDS)])),
    }


def _filled(records: list[Record], path: str) -> int:
    return sum(field(record, path) not in (None, "") for record in records)


def _most_filled(records: list[Record], paths: Sequence[str]) -> str | None:
    filled = {path: _filled(records, path) for path in paths}
    return max(filled, key=filled.__getitem__) if any(filled.values()) else None


def find_text(records: list[Record], named: str | None, labels: Sequence[str]) -> TextFields:
    """A known layout, or else the field that holds the most prose. `labels` are fields that the map is over."""
    few = records[:: -(-len(records) // _SHAPE_RECORDS)]
    if named in ID_FIELDS:
        raise CapprovError(f"--text-field {named} is the id. Name the field with the text, the chat or the token ids.")
    found = TextFields(named) if named else known_layout(few)
    if not found and (path := fullest_field(few, [*labels, "topic", "format"])):
        found = TextFields(path)
    if not found:
        raise CapprovError(
            f"--corpus: no field seems to hold a text, a chat or token ids. The fields are {', '.join(records[0])}. "
            "Name one with --text-field."
        )
    return found


def contents_of(records: list[Record], text: TextFields) -> list[Content | None]:
    """None for a record that a run would refuse, of which it warns."""
    contents, problems = list[Content | None](), list[str]()
    for record in records:
        try:
            contents.append(text.content(record))
        except ValueError as error:
            contents.append(None)
            problems.append(str(error))
    if len(problems) == len(records):
        raise CapprovError(f"--corpus: {problems[0].replace('in corpus.fields.text', 'with --text-field')}.")
    if problems:
        console.print(
            f"warning: {len(problems):,} of the records read hold no document, such as: {problems[0]}. "
            "A run stops there unless you set corpus.skip_bad_rows: true."
        )
    return contents


def _words(content: Content) -> int:
    """A token counts as one."""
    if not content.is_structured:
        return len(content.utf8[:_TEXT_FILE_BYTES].split())
    parsed = orjson.loads(content.utf8)
    return len(parsed["input_ids"] if "input_ids" in parsed else plain_text(parsed["messages"]).split(maxsplit=1000))


def _own_labels(standard: Axis, values: Iterable[Any], path: str) -> list[str]:
    """Each label in its commonest spelling, or none if all are the standard axis's."""
    counts = label_counts(values, path)
    if all(standard.find(text) is not None for text in counts):
        return []
    if len(names := commonest_labels(counts)) > MOST_OWN_LABELS:
        raise ValueError(f"the field {path!r} has more than {MOST_OWN_LABELS} different values")
    return sorted(names)


def label_counts(values: Iterable[Any], path: str) -> Counter[str]:
    return Counter(text for value in values if not is_blank(text := label_text(value, path) or ""))


def commonest_labels(counts: Counter[str]) -> list[str]:
    """It stops at one more than a study of `init` may have."""
    names: list[str] = []
    axis = Axis("label", ())
    for text, _ in counts.most_common():
        if len(names) <= MOST_OWN_LABELS and axis.find(text) is None:
            names.append(text.strip().removeprefix("__label__"))
            axis = Axis("label", tuple(Label(name, name) for name in names))
    return names
