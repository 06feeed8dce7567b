"""Numbers and lists as they read in a sentence or a table."""

from collections.abc import Iterable

MISSING = "n/a"


def number(value: float | None, form: str = ".2f") -> str:
    if value is None:
        return MISSING
    text = format(value, f"+z{form[1:]}" if form.startswith("+") else f"z{form}")  # z: no negative zero
    return text.replace("-", "−")


def signed(value: float | None) -> str:
    return number(value, "+.2f")


def with_interval(value: float | None, low: float | None, high: float | None, form: str = "+.2f") -> str:
    if value is None or low is None or high is None:
        return number(value, form)
    return f"{number(value, form)} [{number(low, form)}, {number(high, form)}]"


def probability(value: float | None) -> str:
    return number(value, ".2g" if value is None or value >= 1e-3 else ".0e")


def listing(items: Iterable[str]) -> str:
    *first, last = list(items) or ["none"]
    return f"{', '.join(first)} and {last}" if first else last


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun if amount == 1 else noun + 's'}"
