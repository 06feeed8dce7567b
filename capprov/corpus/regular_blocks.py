"""The fast path: columns of a block of records, or None if the strict reader has to look at it."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from capprov.files.records import field
from capprov.files.records.fields import spelling

Columns = dict[str, pa.Array]
"""By dotted path."""

_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), type(None): pa.null()}
_SMALL_BLOCK_LINES = 16


def read_json_block(block: bytes, lines: int, paths: Sequence[str], optional: Sequence[str]) -> Columns | None:
    """Takes the type of each path from the first line. Arrow then refuses any line that differs."""
    if lines < _SMALL_BLOCK_LINES or not _each_line_opens_an_object(block):
        return None
    try:
        if not block.isascii():  # Arrow does not look at the fields that it leaves out
            pa.array([block], pa.large_binary()).cast(pa.large_string())
        first = orjson.loads(block[: block.find(b"\n")])
        shape: dict[str, Any] = {}
        for path in (*paths, *optional):
            value = field(first, path)
            if value is None and (path in paths or _may_have_key(block, path)):
                return None
            *parents, leaf = path.split(".")
            branch = shape
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[leaf] = _TYPES[type(value)]
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=pa.schema(_fields(shape)), unexpected_field_behavior="ignore"),
        )
    except (ValueError, KeyError, TypeError, AttributeError, pa.ArrowException):
        return None
    if len(table) != lines:  # two records on one line
        return None
    return table_columns(table.combine_chunks().to_batches()[0], paths, optional)


def _may_have_key(block: bytes, path: str) -> bool:
    """Arrow passes over a key in another spelling, and inside JSON that is stored as a string."""
    last = re.sub(r"(\.\d+)+$", "", path).rpartition(".")[2]
    ending = re.split(r"[^a-z0-9]", spelling(last))[-1]  # any other character may be written as an escape
    pattern = "".join(rf"{letter}[\s_-]*" for letter in ending) + r'\\*"\s*:'
    return pc.match_substring_regex(pa.array([block], pa.large_binary()), pattern, ignore_case=True)[0].as_py()


def _each_line_opens_an_object(block: bytes) -> bool:
    """Otherwise a blank line could make up for a line of two records, and shift the rows between them."""
    codes = np.frombuffer(block, np.uint8)
    return bool((codes[np.flatnonzero(codes[:-1] == ord("\n")) + 1] == ord("{")).all())


def _fields(shape: dict[str, Any]) -> list[tuple[str, pa.DataType]]:
    return [(name, pa.struct(_fields(kind)) if isinstance(kind, dict) else kind) for name, kind in shape.items()]


def table_columns(batch: pa.RecordBatch, paths: Sequence[str], optional: Sequence[str]) -> Columns | None:
    """A null may be a value under another spelling of its key, so a column must be full, or optional and absent."""
    try:
        batch.validate(full=True)  # of UTF-8, above all
    except pa.ArrowInvalid:
        return None
    whole, columns = batch.to_struct_array(), {}
    for path in (*paths, *optional):
        column = _column(whole, path)
        if column is None or (column.null_count and (path in paths or column.type != pa.null())):
            return None
        columns[path] = column
    return columns


def _column(parent: pa.Array, path: str) -> pa.Array | None:
    """All null if no row can have this path, and None if one may have it in a form that only `field` follows."""
    if not pa.types.is_struct(parent.type):
        return parent if parent.type == pa.null() else None
    name, dot, rest = path.partition(".")
    alike = [child.name for child in parent.type if spelling(child.name) in (spelling(name), spelling(path))]
    if alike != [name]:
        return None if alike else pa.nulls(len(parent))
    child = parent.flatten()[parent.type.get_field_index(name)]
    return _column(child, rest) if dot else child
