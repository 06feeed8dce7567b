"""Tables as lists of rows."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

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
