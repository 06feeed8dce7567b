"""Turns the records of a source file into documents.

Arrow reads a block whose rows all have the plain shape of its first. Any other block goes to the strict reader,
which allows every spelling and names the line of a mistake.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from capprov.corpus.contents import Content, TextFields, absent, utf8
from capprov.corpus.regular_blocks import Columns, read_json_block, table_columns
from capprov.corpus.sources import SourceFile
from capprov.files.records import BadRow, ReadPolicy, field, file_kind, read_records
from capprov.files.records.columnar import read_batches, rows_of
from capprov.files.records.fields import folder_fields, spelling, with_folder_fields
from capprov.files.records.json_lines import parse_lines, read_array, starts_an_array
from capprov.files.records.streams import STRICT, NotUtf8, read_blocks, read_whole

WHOLE_RECORD = "."
"""Among a layout's `values`, this path gives the record itself."""
_CHUNK_ROWS = 4096
_CHUNK_BYTES = 2**24
_Record = tuple[int, dict[str, Any]]
_Found = tuple[int, str, Content, list[Any], dict[str, Any]]
"""A row, its id, its content, its values, and its record if that may be asked for."""
Records = Callable[[list[int]], Iterable[_Record]]


@dataclass(frozen=True)
class RecordLayout:
    """How to read a file, and the dotted paths of what to take from each record."""

    id: str | None = "id"
    """None for the hash of the text."""
    text: TextFields = TextFields()  # noqa: RUF009
    hash_missing_ids: bool = False
    values: tuple[str, ...] = ()
    optional_values: tuple[str, ...] = ()
    """Values that most corpora lack, so that their absence alone does not send a block to the strict reader."""
    encoding: str | None = None
    spare_values: tuple[str, ...] = ()
    """Values that only some rows will be asked for, through `Documents.records`, so that the rest stay unparsed."""


@dataclass(frozen=True)
class Documents:
    """Columns of equal length."""

    files: list[SourceFile]
    rows: np.ndarray
    """The documents of a packed record share its row."""
    ids: pa.Array
    texts: pa.Array
    structured: np.ndarray
    """Which texts are the JSON of a chat or of token ids, which a `Renderer` turns into what a model reads."""
    values: dict[str, list[Any]]
    records: Records | None = None
    """Gives the records of some of `rows`, each after its row."""

    def __len__(self) -> int:
        return len(self.rows)

    def text_hashes(self) -> np.ndarray:
        raw = self.texts.cast(pa.large_binary()).to_pylist()
        return np.fromiter(map(xxhash.xxh3_64_intdigest, raw), np.uint64, len(raw))

    def urls(self, paths: Sequence[str]) -> list[str | None]:
        """Each document's first value under `paths` that is a text."""
        candidates = zip(*(self.values[path] for path in paths), [None] * len(self), strict=True)
        return [next(filter(None, map(_url, row)), None) for row in candidates]

    def take(self, positions: np.ndarray) -> Documents:
        values = {path: [column[i] for i in positions] for path, column in self.values.items()}
        files = [self.files[i] for i in positions]
        ids, texts = self.ids.take(positions), self.texts.take(positions)
        return Documents(files, self.rows[positions], ids, texts, self.structured[positions], values, self.records)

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


def read_documents(file: SourceFile, layout: RecordLayout, policy: ReadPolicy) -> Iterator[Documents]:
    return _Reader(file, layout, replace(policy, encoding=layout.encoding), None).read()


def documents_in(
    name: str, records: Iterable[dict[str, Any]], layout: RecordLayout, policy: ReadPolicy = STRICT
) -> Iterator[Documents]:
    """Of records in memory, whose `name` stands for a file's."""
    return _Reader(SourceFile(name, name, 0, ""), layout, policy, None).strict(enumerate(records, 1))


def reread_documents(
    file: SourceFile, layout: RecordLayout, max_line_bytes: int, rows: np.ndarray
) -> Iterator[Documents]:
    """The given sorted rows of a file that was scanned before, which is when its bad rows were dealt with."""
    if len(rows) == 0:
        return

    def refuse_if_wanted(problem: BadRow) -> None:
        if rows[min(int(np.searchsorted(rows, problem.line)), len(rows) - 1)] == problem.line:
            raise problem from None

    for documents in _Reader(file, layout, ReadPolicy(max_line_bytes, refuse_if_wanted, layout.encoding), rows).read():
        wanted = rows[np.searchsorted(rows, documents.rows[0]) : np.searchsorted(rows, documents.rows[-1], "right")]
        if np.array_equal(wanted, documents.rows):
            yield documents
        elif len(wanted):
            yield documents.take(np.flatnonzero(np.isin(documents.rows, wanted)))
        if documents.rows[-1] >= rows[-1]:
            return


@dataclass(frozen=True)
class _Reader:
    file: SourceFile
    layout: RecordLayout
    policy: ReadPolicy
    wanted_rows: np.ndarray | None
    """A hint: other rows may be left out."""

    def read(self) -> Iterator[Documents]:
        kind = file_kind(self.file.path)
        if kind == "json":
            return self._json()
        if kind in ("parquet", "arrow"):
            return self._columnar(kind)
        if kind == "text":
            return replace(self, layout=replace(self.layout, id=self.layout.id and "id", text=TextFields()))._text()
        return self.strict(read_records(self.file.path, self.policy, wanted=self.layout.text.text))

    def _json(self) -> Iterator[Documents]:
        for line, count, block in read_blocks(self.file.path, self.policy):
            if line == 1 and starts_an_array(block):
                yield from self.strict(read_array(self.file.path, self.policy))
                return
            rows, lines = np.arange(line, line + count), block
            if self.wanted_rows is not None:
                start, end = np.searchsorted(self.wanted_rows, [line, line + count])
                if start == end:
                    continue
                if end - start < count:
                    rows, every_line = self.wanted_rows[start:end], block.split(b"\n")
                    lines = b"\n".join([every_line[i] for i in (rows - line).tolist()])
            columns = self._columns_of(read_json_block, lines, len(rows))
            if regular := self._regular(rows, columns):
                yield replace(regular, records=partial(self._parse_some, rows, lines))
            else:
                numbered = zip(rows.tolist(), lines.split(b"\n"), strict=False)  # a last line end leaves a blank
                yield from self.strict(parse_lines(self.file.path, numbered, self.policy))

    def _parse_some(self, rows: np.ndarray, lines: bytes, wanted: list[int]) -> Iterator[_Record]:
        """Passes over a line that only Arrow reads. The stage that needs it then goes to the file, and names it."""
        every_line = lines.split(b"\n")
        numbered = zip(wanted, (every_line[at] for at in np.searchsorted(rows, wanted).tolist()), strict=True)
        lenient = replace(self.policy, on_bad_row=lambda problem: None)
        return with_folder_fields(self.file.name, parse_lines(self.file.path, numbered, lenient))

    def _convert_some(self, first: int, batch: pa.RecordBatch, wanted: list[int]) -> Iterator[_Record]:
        records = rows_of(self.file.path, batch.take(np.array(wanted) - first))
        return with_folder_fields(self.file.name, zip(wanted, records, strict=True))

    def _columnar(self, kind: str) -> Iterator[Documents]:
        row = 1
        for batch in read_batches(self.file.path, kind, self._needed_columns):
            columns = self._columns_of(table_columns, batch)
            if regular := self._regular(np.arange(row, row + len(batch)), columns):
                yield replace(regular, records=partial(self._convert_some, row, batch))
            else:
                yield from self.strict(enumerate(rows_of(self.file.path, batch), row))
            row += len(batch)

    def _needed_columns(self, schema: pa.Schema) -> list[str]:
        """All of a file that lacks the text, so that the error can list them."""
        text = self.layout.text
        holders = [column for column in schema if spelling(column.name) == spelling(text.text.partition(".")[0])]
        if not holders or WHOLE_RECORD in self.layout.values:
            return schema.names
        is_plain = text.may_be_plain and all(map(_holds_text, holders))
        paths = [*self._paths(), *self.layout.optional_values, *self.layout.spare_values]
        paths += [] if is_plain else text.paths
        roots = {spelling(name) for path in paths for name in (path, path.partition(".")[0])}
        return [name for name in schema.names if spelling(name) in roots]

    def _text(self) -> Iterator[Documents]:
        """A text file is one document, whose id is its name."""
        if (raw := read_whole(self.file.path, self.policy)) is None:
            self.policy.on_bad_row(BadRow(self.file.path, 1, f"this text file is {self.policy.too_long}"))
            return
        try:
            text = raw.decode().replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start) + 1
            self.policy.on_bad_row(NotUtf8(self.file.path, line, "not UTF-8 text: cut off, or in another encoding"))
            return
        yield from self.strict([(1, {"id": self.file.name, "text": text, "folders": self.file.name.split("/")[:-1]})])

    def _paths(self) -> tuple[str, ...]:
        """Those that every row of a regular block has. Only the strict reader takes a value from a folder's name."""
        in_folders = (path for path in self.layout.optional_values if field(folder_fields(self.file.name), path))
        paths = (self.layout.id, self.layout.text.text, *self.layout.values, *in_folders)
        return tuple(path for path in paths if path is not None)

    def _columns_of(self, read: Callable[..., Columns | None], *block: Any) -> Columns | None:
        if WHOLE_RECORD in self.layout.values:
            return None
        return read(*block, self._paths(), self.layout.optional_values)

    def _regular(self, rows: np.ndarray, columns: Columns | None) -> Documents | None:
        if columns is None or not self.layout.text.may_be_plain:
            return None
        texts = columns[self.layout.text.text]
        if not _holds_text(texts):
            return None
        if self.layout.id is None:
            ids = pa.array(map(_hashed_id, texts.cast(pa.large_binary()).to_pylist()), pa.string())
        else:
            ids = columns[self.layout.id]
        if not (_holds_text(ids) or pa.types.is_integer(ids.type)):
            return None
        ids = ids.cast(pa.string())
        if not pc.min(pc.binary_length(ids)).as_py():
            return None
        values = {path: columns[path].to_pylist() for path in chain(self.layout.values, self.layout.optional_values)}
        texts = texts.cast(pa.large_string())
        return Documents([self.file] * len(rows), rows, ids, texts, np.zeros(len(rows), bool), values)

    def strict(self, records: Iterable[_Record]) -> Iterator[Documents]:
        found: list[_Found] = []
        size, paths = 0, self.layout.values + self.layout.optional_values
        for row, record in with_folder_fields(self.file.name, records):
            try:
                contents = self.layout.text.contents(record)
                whole = b"".join(content.utf8 for content in contents)
                doc_id = _id_of(record, self.layout, whole)
                values = [record if path == WHOLE_RECORD else field(record, path) for path in paths]
                for number, content in enumerate(contents, 1):
                    own_id = f"{doc_id}/{number}-of-{len(contents)}" if len(contents) > 1 else doc_id
                    found.append((row, own_id, content, values, record if self.layout.spare_values else {}))
                size += len(whole)
            except ValueError as error:
                self.policy.on_bad_row(BadRow(self.file.path, row, str(error)))
            if len(found) >= _CHUNK_ROWS or size >= _CHUNK_BYTES:
                yield self._columns(found)
                found, size = [], 0
        if found:
            yield self._columns(found)

    def _columns(self, found: list[_Found]) -> Documents:
        rows, ids, contents, by_row, spare = zip(*found, strict=True)
        paths = self.layout.values + self.layout.optional_values
        values = {path: [row[at] for row in by_row] for at, path in enumerate(paths)}
        texts = pa.array([content.utf8 for content in contents], pa.large_string())
        structured = np.array([content.is_structured for content in contents])
        columns = [self.file] * len(rows), np.array(rows), pa.array(ids, pa.string()), texts, structured, values
        records = dict(zip(rows, spare, strict=True))
        return Documents(*columns, lambda wanted: ((row, records[row]) for row in wanted))


def _url(value: Any) -> str:
    return value.strip() if isinstance(value, str) else ""


def _holds_text(array: pa.Array | pa.Field) -> bool:
    return array.type in (pa.string(), pa.large_string())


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
