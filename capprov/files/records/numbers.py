"""Numbers in a table's cells, as spreadsheets write them."""

import math
import re
from collections import Counter
from typing import Any

from capprov.messages import CapprovError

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
