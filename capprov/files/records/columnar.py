"""Parquet files, and the Arrow files that `datasets` saves."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from capprov.files.hub import HubPath
from capprov.files.hub_stream import CopiedAsRead
from capprov.files.opening import open_binary
from capprov.files.records.streams import DAMAGE, codec_of, decompressed
from capprov.messages import CapprovError

_BATCH_ROWS = 1024
_END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"
Choose = Callable[[pa.Schema], list[str]]


def read_batches(path: str, kind: str, choose: Choose = lambda schema: schema.names) -> Iterator[pa.RecordBatch]:
    """`choose` picks the columns to read from the file's."""
    try:
        with _seekable(path) as file:
            yield from _parquet(file, choose) if kind == "parquet" else _arrow(file, choose)
    except (pa.ArrowException, ValueError, *DAMAGE) as error:
        raise CapprovError(f"{path}: the {kind.title()} file is cut off or corrupt ({error})") from None


def rows_of(path: str, batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """The batch as dicts. Arrow gives each struct the keys of the others in its column as nulls, which are dropped."""
    try:
        rows: list[dict[str, Any]] = batch.to_pylist()
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise CapprovError(f"{path}: the file is corrupt ({error})") from None
    for name in {column.name for column in batch.schema if "struct<" in str(column.type)}:
        for row in rows:
            row[name] = _without_null_keys(row[name])
    return rows


def _without_null_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_null_keys(child) for key, child in value.items() if child is not None}
    if type(value) in (list, tuple):  # a map is a list of pairs
        return type(value)(map(_without_null_keys, value))
    return value


@contextmanager
def _seekable(path: str) -> Iterator[IO[bytes]]:
    with open_binary(path) as file:
        is_compressed = codec_of(path, file)
        if not (is_compressed or HubPath.parse(path)):
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            if is_compressed:
                shutil.copyfileobj(decompressed(path, file), copy)
                copy.seek(0)
            yield copy if is_compressed else CopiedAsRead(file, copy)


def _parquet(file: IO[bytes], choose: Choose) -> Iterator[pa.RecordBatch]:
    table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    chosen = choose(table.schema_arrow)
    return table.iter_batches(_BATCH_ROWS, columns=None if chosen == table.schema_arrow.names else chosen)


def _arrow(file: IO[bytes], choose: Choose) -> Iterator[pa.RecordBatch]:
    if file.read(6) == b"ARROW1":
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        file.seek(-len(_END_OF_STREAM), 2)
        if file.read() != _END_OF_STREAM:  # Arrow takes a stream that is cut between two batches for a whole one
            raise EOFError("it lacks the mark that ends a stream")
        file.seek(0)
        reader = batches = pa.ipc.open_stream(file)
    for batch in batches:
        batch = batch.select(choose(reader.schema))
        batch.validate(full=True)  # the format's own reader trusts the offsets in the file
        yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))
