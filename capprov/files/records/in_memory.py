"""Records from the lists and tables that a notebook holds."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from capprov.files.records.columnar import rows_of
from capprov.messages import CapprovError


def records_in(data: Any, name: str) -> list[dict[str, Any]]:
    """Of a DataFrame, an Arrow table, a `datasets.Dataset`, or a list of texts, chats or dicts.

    A text or a dict alone is one record. Messages call the data `name`, and count its rows from 1.
    """
    if isinstance(data, Mapping) and hasattr(data, "column_names"):
        raise CapprovError(f"{name}: choose one of its splits, which are {', '.join(data)}")
    if isinstance(data, os.PathLike | bytes) or not (isinstance(data, Iterable) or hasattr(data, "column_names")):
        raise CapprovError(f"{name}: give a list, a DataFrame or a Dataset, and not a {type(data).__name__}")
    if hasattr(data, "with_format") and hasattr(data, "__len__"):
        data = data.with_format("arrow")[:]
    if hasattr(data, "columns"):
        try:
            records = [row for batch in pa.table(data).to_batches() for row in rows_of(name, batch)]
        except (pa.ArrowException, ValueError) as error:
            raise CapprovError(f"{name}: {' '.join(map(str, error.args))}") from None
    else:
        entries = [data] if isinstance(data, str | Mapping) else data
        records = [_record(entry, f"{name}:{row}") for row, entry in enumerate(entries, 1)]
    if not records:
        raise CapprovError(f"{name}: it is empty")
    return records


def _record(entry: Any, place: str) -> dict[str, Any]:
    if isinstance(entry, Mapping):
        return dict(entry)
    if isinstance(entry, str):
        return {"text": entry}
    if isinstance(entry, Iterable) and (turns := list(entry)) and all(isinstance(turn, Mapping) for turn in turns):
        return {"messages": turns}
    raise CapprovError(f"{place}: expected a text, a dict or a chat's list of turns, and not {entry!r:.60}")
