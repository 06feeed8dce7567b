"""Parquet files, and the Arrow files that `datasets` saves."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.parquet as pq

from capprov.files.hub import HubPath
from capprov.files.opening import open_binary
from capprov.files.records.streams import DAMAGE, codec_of, decompressed
from capprov.files.storage import explaining_full_disk
from capprov.messages import CapprovError

_BATCH_ROWS = 1024
_COPY_BYTES = 2**20
_TRAILER_BYTES = 16
"""More than either format has after its footer."""
_END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"
Choose = Callable[[pa.Schema], list[str]]


def read_batches(path: str, kind: str, choose: Choose = lambda schema: schema.names) -> Iterator[pa.RecordBatch]:
    """`choose` picks the columns to read from the file's."""
    try:
        with _seekable(path) as file:
            yield from _parquet(file, choose) if kind == "parquet" else _arrow(file, choose)
    except (pa.ArrowException, UnicodeDecodeError, *DAMAGE) as error:
        raise CapprovError(f"{path}: the {kind.title()} file is cut off or corrupt ({error})") from None


def rows_of(path: str, batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """A column has one type, so each struct in it has all the others' keys as nulls. Those keys are dropped."""
    try:
        rows: list[dict[str, Any]] = batch.to_pylist()
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise CapprovError(f"{path}: the file is corrupt ({error})") from None
    for name in {column.name for column in batch.schema if _holds_structs(column.type)}:
        for row in rows:
            row[name] = _without_null_keys(row[name])
    return rows


def _holds_structs(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) or any(_holds_structs(kind.field(at).type) for at in range(kind.num_fields))


def _without_null_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_null_keys(child) for key, child in value.items() if child is not None}
    if type(value) in (list, tuple):  # a map is a list of pairs
        return type(value)(map(_without_null_keys, value))
    return value


@contextmanager
def _seekable(path: str) -> Iterator[IO[bytes]]:
    with open_binary(path) as file:
        if not codec_of(path, file):
            with _CopiedAsRead(file) if HubPath.parse(path) else nullcontext(file) as seekable:
                yield cast(IO[bytes], seekable)
            return
    with decompressed(path) as stream, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


class _CopiedAsRead(io.RawIOBase):
    """Readers jump between columns, and each jump in a stream is a request. Only the footer is fetched out of turn."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._copy = stream, tempfile.TemporaryFile()  # noqa: SIM115
        self._position, self._size = 0, stream.seek(0, 2)

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._position + len(buffer), self._size)
        copied = self._copy.seek(0, 2)
        is_footer = end > self._size - _TRAILER_BYTES and start > copied + _COPY_BYTES
        if not is_footer and copied < end:
            self._stream.seek(copied)
            with explaining_full_disk(Path(tempfile.gettempdir())):
                while copied < end:
                    copied += self._copy.write(self._stream.read(_COPY_BYTES))
        source = self._stream if is_footer else self._copy
        source.seek(start)
        data = source.read(max(end - start, 0))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._copy.close()
        super().close()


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
