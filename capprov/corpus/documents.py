"""Turns the records of a source file into documents."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from itertools import takewhile
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import xxhash

from capprov.corpus.contents import TextFields, absent, utf8
from capprov.corpus.sources import SourceFile
from capprov.files.records import BadRow, ReadPolicy, field, file_kind, read_records
from capprov.files.records.columnar import read_batches, rows_of
from capprov.files.records.fields import spelling, unpacked, with_folder_fields
from capprov.files.records.json_lines import parse_lines, read_array, starts_an_array
from capprov.files.records.streams import STRICT, NotUtf8, read_blocks, read_whole

WHOLE_RECORD = "."
"""Among a layout's `values`, this path gives the record itself."""
_CHUNK_ROWS = 4096
_CHUNK_BYTES = 2**24
_Records = Iterable[tuple[int, dict[str, Any]]]
"""Records, each after its row in the file."""


@dataclass(frozen=True)
class RecordLayout:
    """How to read a file, and the dotted paths of what to take from each record."""

    id: str | None = "id"
    """None for the hash of the text."""
    text: TextFields = TextFields()  # noqa: RUF009
    hash_missing_ids: bool = False
    values: tuple[str, ...] = ()
    encoding: str | None = None


@dataclass(frozen=True)
class Documents:
    """A chunk of documents, as columns of equal length."""

    files: list[SourceFile]
    rows: np.ndarray
    """The documents of a packed record share its row."""
    ids: pa.Array
    texts: pa.Array
    structured: np.ndarray
    """Which texts are the JSON of a chat or of token ids, which a `Renderer` turns into what a model reads."""
    values: dict[str, list[Any]]

    def __len__(self) -> int:
        return len(self.rows)

    def text_hashes(self) -> np.ndarray:
        raw = self.texts.cast(pa.large_binary()).to_pylist()
        return np.fromiter(map(xxhash.xxh3_64_intdigest, raw), np.uint64, len(raw))

    def places(self) -> dict[str, Any]:
        """The columns that say which documents these are, and where they lie."""
        return {"doc_id": self.ids, "source_file": [file.name for file in self.files], "source_row": self.rows}

    def urls(self, paths: Sequence[str]) -> list[str | None]:
        """Each document's first value under `paths` that is a text."""
        candidates = zip(*(self.values[path] for path in paths), [None] * len(self), strict=True)
        return [next((url.strip() for url in row if isinstance(url, str) and url.strip()), None) for row in candidates]

    def take(self, positions: np.ndarray) -> Documents:
        values = {path: [column[i] for i in positions] for path, column in self.values.items()}
        files = [self.files[i] for i in positions]
        ids, texts = self.ids.take(positions), self.texts.take(positions)
        return Documents(files, self.rows[positions], ids, texts, self.structured[positions], values)

    @staticmethod
    def join(parts: Sequence[Documents]) -> Documents:
        return Documents(
            [file for part in parts for file in part.files],
            np.concatenate([part.rows for part in parts]),
            pa.concat_arrays([part.ids for part in parts]),
            pa.concat_arrays([part.texts for part in parts]),
            np.concatenate([part.structured for part in parts]),
            {path: [value for part in parts for value in part.values[path]] for path in parts[0].values},
        )


def read_documents(
    file: SourceFile, layout: RecordLayout, policy: ReadPolicy, rows: np.ndarray | None = None
) -> Iterator[Documents]:
    """Reads a file in chunks of documents. Given sorted `rows`, it reads only those, and stops after the last."""
    kind, policy = file_kind(file.path), replace(policy, encoding=layout.encoding)
    blocks: Iterable[_Records]
    if kind == "json":
        blocks = _json_blocks(file.path, policy, rows)
    elif kind in ("parquet", "arrow"):
        blocks = _columnar_blocks(file.path, kind, layout, rows)
    elif kind == "text":
        blocks, layout = [_text_record(file, policy)], replace(layout, id=layout.id and "id", text=TextFields())
    else:
        blocks = [_only(rows, read_records(file.path, policy, wanted=layout.text.text))]
    for records in blocks:
        yield from _documents(file, with_folder_fields(file.name, records), layout, policy)


def documents_in(
    name: str, records: Iterable[dict[str, Any]], layout: RecordLayout, policy: ReadPolicy = STRICT
) -> Iterator[Documents]:
    """Reads records that are in memory. Errors give `name` in place of a file's."""
    return _documents(SourceFile(name, name, 0, ""), enumerate(records, 1), layout, policy)


def _only(rows: np.ndarray | None, records: _Records) -> _Records:
    if rows is None:
        return records
    wanted = set(rows.tolist())
    return (one for one in takewhile(lambda one: one[0] <= rows[-1], records) if one[0] in wanted)


def _in_block(rows: np.ndarray | None, first: int, count: int) -> np.ndarray:
    """The wanted rows among the `count` that start at `first`."""
    return np.arange(first, first + count) if rows is None else rows[slice(*rows.searchsorted([first, first + count]))]


def _json_blocks(path: str, policy: ReadPolicy, rows: np.ndarray | None) -> Iterator[_Records]:
    for first, count, block in read_blocks(path, policy):
        if first == 1 and starts_an_array(block):
            yield _only(rows, read_array(path, policy))
            return
        if wanted := _in_block(rows, first, count).tolist():
            lines = block.split(b"\n")
            yield parse_lines(path, ((row, lines[row - first]) for row in wanted), policy)
        if rows is not None and first + count > rows[-1]:
            return


def _columnar_blocks(path: str, kind: str, layout: RecordLayout, rows: np.ndarray | None) -> Iterator[_Records]:
    first = 1
    for batch in read_batches(path, kind, partial(_needed_columns, layout)):
        if wanted := _in_block(rows, first, len(batch)).tolist():
            records = rows_of(path, batch)
            yield [(row, records[row - first]) for row in wanted]
        first += len(batch)
        if rows is not None and first > rows[-1]:
            return


def _needed_columns(layout: RecordLayout, schema: pa.Schema) -> list[str]:
    """All columns are read from a file that lacks the text, so that the error can list them."""
    text = layout.text
    holders = [column for column in schema if spelling(column.name) == spelling(text.text.partition(".")[0])]
    if not holders or WHOLE_RECORD in layout.values:
        return schema.names
    is_plain = text.may_be_plain and all(column.type in (pa.string(), pa.large_string()) for column in holders)
    paths = [layout.id or text.text, *layout.values, *([text.text] if is_plain else text.paths)]
    roots = {spelling(name) for path in paths for name in (path, path.partition(".")[0])}
    return [name for name in schema.names if spelling(name) in roots]


def _text_record(file: SourceFile, policy: ReadPolicy) -> _Records:
    """A text file is one document, whose id is its name."""
    if (raw := read_whole(file.path, policy)) is None:
        policy.on_bad_row(BadRow(file.path, 1, f"this text file is {policy.too_long}"))
        return
    try:
        yield 1, {"id": file.name, "text": raw.decode().replace("\r\n", "\n"), "folders": file.name.split("/")[:-1]}
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        policy.on_bad_row(NotUtf8(file.path, line, "not UTF-8 text: cut off, or in another encoding"))


def _documents(file: SourceFile, records: _Records, layout: RecordLayout, policy: ReadPolicy) -> Iterator[Documents]:
    found, sources = list[tuple[int, str, bytes, bool]](), list[dict[str, Any]]()
    size, may_be_plain = 0, layout.text.may_be_plain

    def chunk() -> Documents:
        rows, ids, encoded, structured = zip(*found, strict=True)
        texts = pa.array(encoded, pa.large_binary()).view(pa.large_string())  # known to be UTF-8, so not checked again
        values = {path: sources if path == WHOLE_RECORD else _column(sources, path) for path in layout.values}
        return Documents([file] * len(rows), np.array(rows), pa.array(ids), texts, np.array(structured), values)

    for row, record in records:
        try:
            text, doc_id = record.get(layout.text.text), layout.id and record.get(layout.id)
            if may_be_plain and type(text) is str and type(doc_id) is str and doc_id.isascii() and doc_id:
                found.append((row, doc_id, whole := utf8(text, "text"), False))  # the usual record, read faster
                sources.append(record)
            else:
                contents = layout.text.contents(record)
                doc_id = _id_of(record, layout, whole := b"".join(content.utf8 for content in contents))
                for number, content in enumerate(contents, 1):
                    own_id = f"{doc_id}/{number}-of-{len(contents)}" if len(contents) > 1 else doc_id
                    found.append((row, own_id, content.utf8, content.is_structured))
                    sources.append(record)
            size += len(whole)
        except ValueError as error:
            policy.on_bad_row(BadRow(file.path, row, str(error)))
        if len(found) >= _CHUNK_ROWS or size >= _CHUNK_BYTES:
            yield chunk()
            found, sources, size = [], [], 0
    if found:
        yield chunk()


def _column(records: Sequence[Any], path: str) -> list[Any]:
    """Each record's `field` at `path`. It searches for other spellings, which is slow, only if there are any."""
    name, _, rest = path.partition(".")
    if set(map(type, records)) == {dict}:
        alike = {key for key in set().union(*records) if spelling(key) in (spelling(name), spelling(path))}
        if alike <= {name}:
            values = [record.get(name) for record in records]
            return _column([unpacked(value) or {} for value in values], rest) if rest and alike else values
    return [field(record, path) for record in records]


def _hashed_id(text: bytes) -> str:
    return hashlib.blake2b(text, digest_size=16).hexdigest()


def _id_of(record: dict[str, Any], layout: RecordLayout, text: bytes) -> str:
    if layout.id is None:
        return _hashed_id(text)
    value = field(record, layout.id)
    if value is None or value == "" or value != value:  # the last is NaN
        if layout.hash_missing_ids:
            return _hashed_id(text)
        raise ValueError(
            f"{absent(record, layout.id)}. Name the id's field in corpus.fields.id, or set corpus.missing_ids: hash"
        )
    if isinstance(value, str | bytes):
        return utf8(value, "id").decode()
    if isinstance(value, int | UUID | Decimal) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:  # as pandas saves integers
        return str(int(value))
    raise ValueError(f"the id {str(value)[:60]} is neither a string nor an exact integer")
