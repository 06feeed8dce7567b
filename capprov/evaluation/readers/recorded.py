"""What the importers of other harnesses' logs share."""

import math
import re

from capprov.evaluation.readers.sources import Row

_CUE = re.compile(r"\n[^\n]{1,20}:$")


def split_shots(context: str) -> tuple[str, str]:
    """The few-shot text and the bare question. If no earlier block has the same closing cue, there are no shots."""
    cue = _CUE.search(context)
    last_shot = context.rfind(cue[0], 0, cue.start()) if cue else -1
    gap = context.find("\n\n", last_shot) if last_shot >= 0 else -1
    return (context[: gap + 2], context[gap + 2 :]) if gap >= 0 else ("", context)


def finite_number(row: Row, column: str) -> float:
    value = row.require(column)
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        row.refuse(f"{column} should be a number, not {value!r}")
    return number


def whole_number(row: Row, column: str) -> int:
    number = finite_number(row, column)
    if not number.is_integer():
        row.refuse(f"{column} should be a whole number, not {number}")
    return int(number)
