"""Records from the lists and tables that a notebook holds."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from capprov.files.chats import is_chat
from capprov.files.records import file_kind
from capprov.files.records.columnar import rows_of
from capprov.messages import CapprovError


def records_in(data: Any, name: str) -> list[dict[str, Any]]:
    """The records of a DataFrame, an Arrow table, a `datasets.Dataset`, or a list of texts, chats or dicts.

    A text, a chat or a dict alone is one record, unless the dict holds columns. Messages call the data
    `name`, and count its rows from 1.
    """
    if isinstance(data, Mapping) and hasattr(data, "column_names"):
        raise CapprovError(f"{name}: choose one of its splits, which are {', '.join(data)}")
    if isinstance(data, os.PathLike) or (isinstance(data, str) and names_a_file(data)):
        raise CapprovError(f"{name}: give the records, and not the path {str(data)!r}")
    if isinstance(data, bytes) or not (isinstance(data, Iterable) or hasattr(data, "column_names")):
        raise CapprovError(f"{name}: give a list, a DataFrame or a Dataset, and not a {type(data).__name__}")
    if hasattr(data, "with_format") and hasattr(data, "__len__"):
        data = data.with_format("arrow")[:]
    if hasattr(data, "columns") or _holds_columns(data):
        try:
            records = [row for batch in pa.table(data).to_batches() for row in rows_of(name, batch)]
        except (pa.ArrowException, ValueError) as error:
            raise CapprovError(f"{name}: {' '.join(map(str, error.args))}") from None
    else:
        entries = [data] if isinstance(data, str | Mapping) or _is_one_chat(data) else data
        records = [_record(entry, f"{name}:{row}") for row, entry in enumerate(entries, 1)]
    if not records:
        raise CapprovError(f"{name}: it is empty")
    return records


def names_a_file(text: str) -> bool:
    return "\n" not in text and bool(file_kind(text) or os.path.exists(os.path.expanduser(text)))


def _holds_columns(data: Any) -> bool:
    """Whether a dict holds columns, as a slice of a Dataset does. In one record, a list is a chat or token ids."""
    if not isinstance(data, Mapping) or not all(isinstance(value, list) for value in data.values()):
        return False
    return any(value and isinstance(value[0], str | list) for value in data.values())


def _is_one_chat(data: Any) -> bool:
    return is_chat(data) and len(data[0]) == 2 and all(isinstance(turn, Mapping) for turn in data)


def _record(entry: Any, place: str) -> dict[str, Any]:
    if isinstance(entry, Mapping):
        return dict(entry)
    if isinstance(entry, str):
        return {"text": entry}
    if isinstance(entry, Iterable) and (turns := list(entry)) and all(isinstance(turn, Mapping) for turn in turns):
        return {"messages": turns}
    raise CapprovError(f"{place}: expected a text, a dict or a chat's list of turns, and not {entry!r:.60}")
