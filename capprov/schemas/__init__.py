"""The tables through which stages meet. Each module declares those that one group of stages writes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq


def column(name: str, type: pa.DataType, description: str) -> pa.Field:
    return pa.field(name, type, metadata={"description": description})


DOC_ID = column("doc_id", pa.string(), "The document's id.")
BENCHMARK = column("benchmark", pa.string(), "The benchmark's or probe's name in the study.")
QUERY_ID = column("query_id", pa.string(), "The item's id within its benchmark.")
TOPIC = column("topic", pa.string(), "The topic's slug.")
FORMAT = column("format", pa.string(), "The format's slug.")
BIN_ID = column("bin_id", pa.int32(), "Topic index times the number of formats, plus format index, plus 1.")
TOKEN_COUNT = column("token_count", pa.int64(), "Tokens in the whole document.")


def write_table(path: Path, data: Mapping[str, Any] | Sequence[Mapping[str, Any]], schema: pa.Schema) -> None:
    """Writes columns (a mapping) or rows (a sequence of mappings) as Parquet."""
    if isinstance(data, Mapping):
        table = pa.Table.from_pydict(dict(data), schema=schema)
    else:
        table = pa.Table.from_pylist(list(data), schema=schema)
    pq.write_table(table, path, compression="zstd")
