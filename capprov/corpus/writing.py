"""Reads, splits and writes tables piece by piece, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from capprov.files.database import connect, parquet_paths

_GROUP_ROWS = 2**17
_GROUP_BYTES = 2**26
_HELD_BYTES = 2**27
_MAX_PIECES = 4096
_FEW_VALUES = ("topic", "format", "bin_id", "token_count", "copies", "source_file", "sample", "partition")


def pieces_of(path: Path, columns: list[str] | None = None, rows: int = 2**17) -> Iterator[pa.RecordBatch]:
    """Reads a Parquet file. With `pre_buffer`, Arrow would keep all that it has read."""
    with pq.ParquetFile(path, pre_buffer=False) as file:
        yield from file.iter_batches(rows, columns=columns, use_threads=False)


def split_by(table: pa.Table, keys: Any) -> Iterator[tuple[Any, pa.Table]]:
    """Given a key for each row, yields each key in ascending order, with its rows in their order."""
    table, numbered = table.combine_chunks(), pa.table({"key": keys, "row": np.arange(len(table))})
    groups = numbered.group_by("key", use_threads=False).aggregate([("row", "list")]).sort_by("key")
    for key, rows in zip(groups["key"].to_pylist(), groups["row_list"], strict=True):
        yield key, table.take(rows.values)


def split_into_files(tables: Iterator[pa.Table], keys_of: Callable[[pa.Table], Any]) -> Iterator[tuple[str, pa.Table]]:
    """Yields the rows of each key under names `<key>.<n>.parquet`, so that a reader of one key opens only its own."""
    for number, held in enumerate(tables):
        while held.nbytes < _HELD_BYTES and (more := next(tables, None)) is not None:
            held = pa.concat_tables([held, more])
        for key, rows in split_by(held, keys_of(held)):
            yield f"{key}.{number}.parquet", rows


def key_of_file(name: str) -> str:
    """The key whose rows a file of `split_into_files` holds."""
    return name.rpartition("/")[2].rsplit(".", 2)[0]


class TableWriter:
    """Gathers small pieces into row groups of a useful size. An empty table is written too."""

    def __init__(self, path: Path, schema: pa.Schema, compression: str = "zstd") -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        few = [name for name in schema.names if name in _FEW_VALUES]
        self.schema, self.rows = schema, 0
        self._file = pq.ParquetWriter(path, schema, compression=compression, use_dictionary=few, write_statistics=False)
        self._pieces: list[pa.RecordBatch] = []
        self._held_rows = self._held_bytes = 0

    def write(self, columns: pa.RecordBatch | dict[str, object]) -> None:
        piece = pa.record_batch([columns[name] for name in self.schema.names], schema=self.schema)
        self._pieces.append(piece)
        self.rows += len(piece)
        self._held_rows += len(piece)
        self._held_bytes += piece.get_total_buffer_size()
        if self._held_rows >= _GROUP_ROWS or self._held_bytes >= _GROUP_BYTES or len(self._pieces) >= _MAX_PIECES:
            self._flush()

    def _flush(self) -> None:
        if self._held_rows:
            self._file.write_table(pa.Table.from_batches(self._pieces).combine_chunks())
        self._pieces, self._held_rows, self._held_bytes = [], 0, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        with self._file:
            if failure is None:
                self._flush()


def write_query(query: str, files: Sequence[Path], out: Path, schema: pa.Schema) -> int:
    """Writes the result of a DuckDB query over the Parquet `$files`, and returns its number of rows."""
    with connect(spill=out.parent) as db, TableWriter(out, schema) as writer:
        for piece in db.sql(query, params={"files": parquet_paths(files)}).to_arrow_reader(_GROUP_ROWS):
            writer.write(piece)
    return writer.rows
