"""Reads records from files as users have them: JSONL, JSON arrays, Parquet, CSV and TSV, local or through fsspec."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from capprov.files.opening import open_binary
from capprov.files.records.delimited import read_delimited, read_rows
from capprov.files.records.fields import field
from capprov.files.records.json_lines import parse_lines, read_array, starts_an_array
from capprov.files.records.streams import STRICT, BadRow, ReadPolicy, read_blocks
from capprov.messages import CapprovError

Kind = Literal["json", "parquet", "csv", "text"]
_SUFFIXES: dict[Kind, str] = {
    "json": "jsonl ndjson json",
    "parquet": "parquet pq",
    "csv": "csv tsv",
    "text": "txt text md rst",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


def file_kind(path: str) -> Kind | None:
    """By the file's name, less any suffix of compression."""
    name = re.sub(r"\.(gz|gzip|zst|zstd|bz2)$", "", path.lower())
    return _KINDS.get(name.rpartition(".")[2])


@contextmanager
def open_parquet(path: str) -> Iterator[pq.ParquetFile]:
    with open_binary(path) as file:
        try:
            yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise CapprovError(f"{path}: the Parquet file is cut off or corrupt ({error})") from None


def read_records(
    path: str, policy: ReadPolicy = STRICT, wanted: str | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record after its line number, or its position from 1 if it has no line of its own. CSV cells stay text.

    `wanted` names a column that a CSV header must have, which helps to tell the header from titles above it.
    """
    path = str(path)
    kind = file_kind(path)
    if kind == "parquet":
        with open_parquet(path) as file:
            yield from enumerate((row for batch in file.iter_batches(1024) for row in batch.to_pylist()), 1)
        return
    if kind == "csv":
        yield from read_delimited(path, policy, wanted)
        return
    for line, _, block in read_blocks(path, policy):
        if line == 1 and starts_an_array(block):
            yield from read_array(path, policy)
            return
        if line == 1 and kind != "json" and not block.lstrip().startswith(b"{"):
            yield from read_delimited(path, policy, wanted)  # Excel saves tab-separated text as .txt
            return
        yield from parse_lines(path, enumerate(block.split(b"\n"), line), policy)
