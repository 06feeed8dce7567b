"""The tables through which stages meet. Each module declares those that one group of stages writes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from capprov.messages import CapprovError, suggest


def column(name: str, type: pa.DataType, description: str) -> pa.Field:
    return pa.field(name, type, metadata={"description": description})


def text(name: str, description: str) -> pa.Field:
    return column(name, pa.string(), description)


def count(name: str, description: str) -> pa.Field:
    return column(name, pa.int64(), description)


def real(name: str, description: str) -> pa.Field:
    return column(name, pa.float64(), description)


def interval(description: str = "The lower end of the interval.", prefix: str = "") -> list[pa.Field]:
    return [real(f"{prefix}low", description), real(f"{prefix}high", "Its upper end.")]


def table(*columns: pa.Field) -> pa.Schema:
    return pa.schema(columns)


DOC_ID = text("doc_id", "The document's id.")
BENCHMARK = text("benchmark", "The benchmark's or probe's name in the study.")
QUERY_ID = text("query_id", "The item's id within its benchmark.")
TOPIC = text("topic", "The topic's slug.")
FORMAT = text("format", "The format's slug.")
BIN_ID = column("bin_id", pa.int32(), "Topic index times the number of formats, plus format index, plus 1.")
BIN = [TOPIC, FORMAT, BIN_ID]
AXIS = text("axis", "`topic` or `format`.")
TOKEN_COUNT = count("token_count", "Tokens in the whole document.")


def read_columns(path: Path, columns: list[str] | None) -> pa.Table:
    with pq.ParquetFile(path) as file:
        for name in columns or ():
            if name.partition(".")[0] not in (known := file.schema_arrow.names):  # Arrow would leave it out
                raise CapprovError(f"the table has no column {name!r}. {suggest(name, known)}")
        return file.read(columns)


def write_table(path: Path, data: Mapping[str, Any] | Sequence[Mapping[str, Any]], schema: pa.Schema) -> None:
    """Writes columns (a mapping) or rows (a sequence of mappings) as Parquet."""
    rows = pa.Table.from_pydict(data, schema) if isinstance(data, Mapping) else pa.Table.from_pylist(data, schema)
    pq.write_table(rows, path, compression="zstd")


Row = dict[str, Any]


def grouped(rows: Iterable[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def distinct(rows: Iterable[Row], key: str) -> list[Any]:
    """A column's values, in the order in which they first occur."""
    return list(dict.fromkeys(row[key] for row in rows))


def known(rows: Iterable[Row], key: str) -> list[float]:
    """A column's values without the nulls."""
    return [row[key] for row in rows if row[key] is not None]


def mean(values: list[float]) -> float | None:
    return fmean(values) if values else None
