"""Finding a value in a record by its dotted path."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import orjson

_ABSENT = object()


@lru_cache(maxsize=4096)
def spelling(name: str) -> str:
    """What `Doc ID`, `doc_id` and `doc-id` share."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def _child(value: Any, name: str) -> Any:
    if isinstance(value, str) and value.startswith(("{", "[")):  # nested data, kept as a JSON string
        try:
            value = orjson.loads(value)
        except orjson.JSONDecodeError:
            return _ABSENT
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
