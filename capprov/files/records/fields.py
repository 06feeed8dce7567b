"""Finding a value in a record by its dotted path, and reading a number from it."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import orjson

from capprov.messages import CapprovError

_ABSENT = object()
_SURROGATE = re.compile(r"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")
"""Its group is a lone one. The other branches step over an escaped backslash and over a pair."""


def whole_characters(json_text: str) -> str:
    """JSON can spell half of a character, which no table or tokenizer takes. Each becomes U+FFFD."""
    return _SURROGATE.sub(lambda match: r"\ufffd" if match[1] else match[0], json_text)


def unpacked(value: Any) -> Any:
    """Nested data that is kept as a JSON string, and anything else as it is."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(whole_characters(value))
    return value


@lru_cache(maxsize=4096)
def spelling(name: str) -> str:
    """What `Doc ID`, `doc_id` and `doc-id` share."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def _child(value: Any, name: str) -> Any:
    if isinstance(value, str):
        value = unpacked(value)
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a Parquet map
        value = {str(key): child for key, child in value}
    if isinstance(value, list):
        return value[int(name)] if name.isdecimal() and int(name) < len(value) else _ABSENT
    if not isinstance(value, Mapping):
        return _ABSENT
    if name in value:
        return value[name]
    wanted = spelling(name)
    return next((child for key, child in value.items() if spelling(key) == wanted), _ABSENT)


def field(record: Any, path: str, default: Any = None) -> Any:
    """The value at `a.b.0`, or `default` if there is none.

    An exact key wins, dots included. After that, letter case, spaces, `_` and `-` do not count.
    """
    value = _child(record, path)
    if value is _ABSENT and "." in path:
        first, rest = path.split(".", 1)
        return field(_child(record, first), rest, default)
    return default if value is _ABSENT else value


def texts_in(value: Any) -> list[str]:
    """Every string in a value, at any depth."""
    if isinstance(value, dict | list):
        return [text for child in (value.values() if isinstance(value, dict) else value) for text in texts_in(child)]
    return [value] if isinstance(value, str) else []


def folder_fields(file_name: str) -> dict[str, str | None]:
    """The fields that Hive, Spark and Arrow move out of the records and into folders such as `topic=health/`."""
    pairs = (folder.split("=", 1) for folder in file_name.split("/")[:-1] if "=" in folder)
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def with_folder_fields(
    file_name: str, records: Iterable[tuple[int, dict[str, Any]]]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Numbered records of a file, each with the `folder_fields` that it does not have itself."""
    fields = folder_fields(file_name)
    for row, record in records:
        for key, value in fields.items():
            if field(record, key, _ABSENT) is _ABSENT:
                record[key] = value
        yield row, record


EMPTY_CELLS = {"", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_PLAIN_SIGNS = str.maketrans("−－＋．，％", "--+.,%")


def column_numbers(path: str, column: str, cells: list[tuple[int, Any]]) -> list[float | None]:
    """A column's numbers, with a decimal point or a decimal comma but not both."""
    values: list[float | None] = []
    marks: Counter[str] = Counter()
    for line, cell in cells:
        text = str(cell).strip().removeprefix("'").translate(_PLAIN_SIGNS)
        if text.casefold() in EMPTY_CELLS:
            values.append(None)
            continue
        unit, text = 0.01 if text.endswith("%") else 1, text.removesuffix("%").strip()
        text = re.sub(r"^(?:\((.+)\)|(.+)-)$", r"-\1\2", text)  # the accounting styles
        value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
        if not math.isfinite(value):
            raise CapprovError(f"{path}:{line}: {column} is {cell!r}, which is not a finite number")
        marks.update(mark for mark in ".," if mark in text)
        if len(marks) > 1:
            raise CapprovError(f"{path}:{line}: {column} is {cell!r}, but earlier rows use the other decimal mark")
        values.append(unit * value)
    return values
