"""Numbers and lists as they read in a sentence or a table."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from capprov.study.taxonomy import Taxonomy

MISSING = "n/a"
EFFECT_UNITS: dict[str | None, str] = {
    "continued": "the rise in a token's score, in standard deviations of each map",
    "new": "the fall in the forecast loss, which only ranks mixtures",
}
"""By a mixture's `training`."""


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


def listing(items: Iterable[str], most: int | None = None) -> str:
    """Such as `a, b and c`. Those past the first `most` are only counted."""
    names = list(items) or ["none"]
    *first, last = [*names[:most], f"{len(names) - most:,} more"] if most and len(names) > most else names
    return f"{', '.join(first)} and {last}" if first else last


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun if amount == 1 else noun + 's'}"


def own_words(words: Mapping[str, str], names: Iterable[str]) -> Callable[[str], str]:
    """Makes a function that swaps our nouns for the user's. It leaves the `names`, study keys and ids as they are."""
    ours = r"(?<![\w./-])(?P<article>[Aa] )?(?P<noun>(?i:topic|format|bin))(?P<plural>s?)(?![\w/-]|\.\w)"
    kept = sorted((name for name in names if re.search(ours, name)), key=len, reverse=True)

    def swap(found: re.Match[str]) -> str:
        if not (word := printable(words.get((found["noun"] or "").lower(), "").replace("_", " "))):
            return found[0]
        if found["plural"]:
            word = re.sub(r"(?<=[^aeiou])y$", "ie", re.sub(r"(ss|x|ch|sh)$", r"\1e", word)).removesuffix("s") + "s"
        article = (found["article"] or "").replace(" ", "n " if word[0].lower() in "aeio" else " ")
        return article + (word[0].upper() + word[1:] if found["noun"].istitle() else word)

    return partial(re.compile("|".join([*map(re.escape, kept), ours])).sub, swap)


def bin_name(taxonomy: Taxonomy, row: Mapping[str, Any]) -> str:
    """The display name of a row's bin, less an axis that has only one label."""
    axes = {name: axis for name, axis in (("topic", taxonomy.topics), ("format", taxonomy.formats)) if len(axis) > 1}
    return " × ".join(
        axis.labels[axis.index(row[name])].name for name, axis in (axes or {"topic": taxonomy.topics}).items()
    )


def clustering(regions: Sequence[str]) -> str:
    """Where some leading documents lie, given the region of each."""
    (first, most), *others = Counter(regions).most_common()
    if most == 1 < len(regions):
        return f"The top {len(regions):,} are all in different regions."
    more = [f"{amount:,} in {name}" for name, amount in others[:2] if amount > 1]
    leading = f"{most:,} of the top {len(regions):,} {'are' if most > 1 else 'is'} in {first}"
    return printable(f"{listing([leading, *more])}.")


def unread_text(most_tokens: int, max_tokens: int) -> str:
    """Empty if every document was read whole."""
    if most_tokens <= max_tokens:
        return ""
    return (
        f"Documents have up to {most_tokens:,} tokens, and only {max_tokens:,} of each were read, so a source can be "
        "missed. Raise attribution.max_tokens."
    )


def grade(slug: str) -> str:
    """Such as `Cannot tell`."""
    return slug.replace("_", " ").capitalize()


def printable(text: str) -> str:
    """On one line, and with no character that a terminal would obey."""
    return "".join(char if char.isprintable() else "?" for char in " ".join(text.split()))


def span(values: Sequence[float], form: str = ".2f") -> str:
    """Such as `0.20 to 0.45`, or one number if they all read alike."""
    return " to ".join(dict.fromkeys(number(end, form) for end in (min(values), max(values))))


def text_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """For a terminal, with ASCII minus signs so that the numbers paste into other tools."""
    cells = [[printable(cell).replace("−", "-") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n  ".join([title, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)])
