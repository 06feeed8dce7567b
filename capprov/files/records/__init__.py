"""Reads records from files as users have them: JSONL, JSON arrays, Parquet, Arrow, CSV and TSV, local or remote."""

from collections.abc import Iterator
from typing import Any, Literal

from capprov.files.records.columnar import read_batches, rows_of
from capprov.files.records.delimited import read_delimited, read_rows
from capprov.files.records.fields import field
from capprov.files.records.json_lines import parse_lines, read_array, starts_an_array
from capprov.files.records.streams import STRICT, BadRow, ReadPolicy, read_blocks, without_compression

Kind = Literal["json", "parquet", "arrow", "csv", "text"]
_SUFFIXES: dict[Kind, str] = {
    "json": "jsonl ndjson json",
    "parquet": "parquet pq",
    "arrow": "arrow feather",
    "csv": "csv tsv",
    "text": "txt text md rst",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


def file_kind(path: str) -> Kind | None:
    """By the file's name, less any suffix of compression."""
    return _KINDS.get(without_compression(path.lower()).rpartition(".")[2])


def read_records(
    path: str, policy: ReadPolicy = STRICT, wanted: str | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record after its line number, or its position from 1 if it has no line of its own. CSV cells stay text.

    `wanted` names a column that a CSV header must have, which helps to tell the header from titles above it.
    """
    path = str(path)
    kind = file_kind(path)
    if kind in ("parquet", "arrow"):
        yield from enumerate((row for batch in read_batches(path, kind) for row in rows_of(path, batch)), 1)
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
