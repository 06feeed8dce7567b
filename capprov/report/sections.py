"""What a report is made of. Every string is plain text: the template and the charts escape it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from string import Formatter
from typing import Any

from capprov.report.wording import bin_name, listing, number, own_words, probability, with_interval
from capprov.schemas import Row, grouped
from capprov.store import fingerprint
from capprov.study import Study
from capprov.study.taxonomy import Taxonomy


@dataclass(frozen=True)
class Figure:
    name: str
    """Unique in the report, and the stem of the exported files: letters, digits, `_`, `-` and `.`."""
    title: str
    caption: str
    chart: Any
    """An Altair chart with no title and no config. `capprov.report.style.figure_spec` adds both."""
    benchmarks: Sequence[str] = ()
    """The query sets that it shows. Their warnings are printed under the title, so they survive export."""
    cells_of: str | None = None
    """The query set whose documents a click on a cell shows."""
    notes: Sequence[str] = ()
    """Further cautions to print under the title."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    folded: bool = False
    """Shows only the title until the reader opens it."""


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Folded:
    """Blocks that show only when the reader opens them."""

    title: str
    blocks: Sequence["Block"]
    open: bool = False
    anchor: str | None = None
    """Its id on the page, if a verdict links to it."""


@dataclass(frozen=True)
class Marked:
    """A document whose passages are shaded by their parts of its score."""

    title: str
    passages: Sequence[tuple[str, float]]
    """Each one's text, and its share of the summed sizes of the parts: negative if it opposes."""


Block = str | Heading | Code | Figure | Table | Folded | Marked
"""A string is a paragraph."""


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    """The question that it answers."""
    findings: Sequence[str]
    """Its answer in a few whole sentences, which show while its blocks are folded."""
    blocks: Sequence[Block]
    folded_as: str | None = "The evidence"
    """None leaves its blocks open."""


def flattened(parts: Iterable[Section | Block]) -> Iterator[Block]:
    for part in parts:
        yield from flattened(part.blocks) if isinstance(part, Section | Folded) else [part]


def is_shown(part: Section | Block) -> bool:
    return any(flattened([part]))


_PROSE = {"title", "caption", "note", "notes", "columns", "findings", "blocks", "folded_as"}
"""The fields of sections and blocks that hold our own sentences, and none of a document's."""


@dataclass(frozen=True)
class ReportInputs:
    """A study's tables, and the look-ups that several sections share."""

    study: Study
    taxonomy: Taxonomy
    read: Callable[[str], list[Row]]
    """All rows of a table of `capprov sql`; none if its stage is off."""
    warnings: Mapping[str, str] = field(default_factory=dict)
    """By query set: why the gate flags it."""
    notices: Sequence[str] = ()
    """What holds for the whole study, such as that it is synthetic or partial. Printed on every figure."""
    partial: bool = False
    """Whether some waves of documents are not scored."""
    listing: Mapping[str, Any] = field(default_factory=dict)
    """The facts of `source_shards`."""

    @cached_property
    def _of_benchmark(self) -> Callable[[str], Mapping[tuple[Any, ...], list[Row]]]:
        """With many probes, going through a whole table for each sentence would take minutes."""
        return cache(lambda table: grouped(self.read(table), "benchmark"))

    def rows(self, table: str, **equal: Any) -> list[Row]:
        """The rows of a table that have the given values."""
        rows = self._of_benchmark(table).get((equal["benchmark"],), []) if "benchmark" in equal else self.read(table)
        return [row for row in rows if all(row[key] == value for key, value in equal.items())]

    @property
    def axes(self) -> list[str]:
        """`topic` and `format`, less one that has a single label."""
        sizes = {"topic": len(self.taxonomy.topics), "format": len(self.taxonomy.formats)}
        return [axis for axis, size in sizes.items() if size > 1]

    @cached_property
    def say(self) -> Callable[[str], str]:
        """Puts the user's own word, such as `source`, wherever a sentence of ours has `topic`, `format` or `bin`."""
        words = {}
        for axis, settings in self.study.labels.axes().items():
            if self.study.labels.custom_labels(axis) and settings.source in ("fields", "folder"):
                words[str(axis)] = (settings.field or "folder").rpartition(".")[2]
        if len(self.axes) == 1:
            words["bin"] = words.get(self.axes[0], self.axes[0])
        labels = (label.name for axis in (self.taxonomy.topics, self.taxonomy.formats) for label in axis.labels)
        return own_words(words, [*labels, *self.study.query_sets, *self.study.mixtures])

    def reworded(self, part: Any) -> Any:
        """Applies `say` to every sentence of a section, a block or a list of them."""
        if isinstance(part, list | tuple):
            return list(map(self.reworded, part))
        if isinstance(part, Section | Folded | Figure | Table):
            return replace(part, **{name: self.reworded(own) for name, own in vars(part).items() if name in _PROSE})
        return self.say(part) if isinstance(part, str) else part

    def stem(self, name: str) -> str:
        """A query set's name as part of a figure's."""
        if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name):
            return name
        return f"{re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_')[:40]}-{fingerprint(name)[:8]}".lstrip("-")

    def label(self, axis: str, slug: str) -> str:
        """The display name of a topic or format."""
        labels = self.taxonomy.topics if axis == "topic" else self.taxonomy.formats
        return labels.labels[labels.index(slug)].name

    def bin_name(self, row: Mapping[str, Any]) -> str:
        return bin_name(self.taxonomy, row)

    def region_name(self, row: Mapping[str, Any]) -> str:
        """The display name of a row that has a topic, a format or both."""
        return " × ".join(self.label(axis, row[axis]) for axis in self.axes if row[axis]) or "Unlabelled"

    def verdict(self, name: str, level: str = "grid") -> str:
        """How reliable the order of the regions is. A peak or two in a flat map give it no order."""
        for row in self.rows("map_reliability", benchmark=name, level=level):
            flat = (
                row.get("rest") == "mostly_noise" and len(self.rows("bin_intervals", benchmark=name, named=True)) <= 2
            )
            return "mostly_noise" if flat else row["verdict"]
        return "unknown"

    def has_order(self, names: Iterable[str], level: str = "grid") -> bool:
        """Whether any of these maps can be read beyond the regions that it names."""
        return any(self.verdict(name, level) != "mostly_noise" for name in names)

    def noise_notes(self, names: Sequence[str]) -> list[str]:
        """The caution for a figure that is made from these maps."""
        noisy = [name for name in names if self.verdict(name) == "mostly_noise"]
        if len(noisy) == len(names):
            return ["This figure rests on the order of the bins, which is mostly noise."]
        return [f"The order of the bins is mostly noise for {listing(noisy)}."] if noisy else []


def markdown_text(text: str) -> str:
    """For the UI. No name in it can become a link, an image or a tag."""
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", " ".join(text.split()))


def markdown_list(sentences: Sequence[str]) -> str:
    return "".join(f"- {markdown_text(sentence)}\n" for sentence in sentences)


Cell = Callable[[Row], str]
Columns = Sequence[tuple[str, str | Cell]]
"""A string is a template over the row, such as `"{delta:+.2f}"`. It must hold none of a user's text."""


class _Cells(Formatter):
    def format_field(self, value: Any, form: str) -> str:
        """A form with a precision marks an estimate, which is `n/a` where it is missing. Other nulls are blank."""
        return number(value, form) if "." in form else format("" if value is None else value, form)


def tabulate(title: str, columns: Columns, rows: Iterable[Row], note: str = "", folded: bool = False) -> Table:
    fill = _Cells().vformat
    cells = [[cell(row) if callable(cell) else fill(cell, (), row) for _, cell in columns] for row in rows]
    return Table(title, [heading for heading, _ in columns], cells, note, folded)


def significant(row: Row) -> bool:
    """For comparisons between maps. Regions are named by the stricter rule of `named_regions`."""
    return row["q_value"] is not None and row["q_value"] < 0.05


def interval_cell(key: str, form: str = "+.2f") -> Cell:
    return lambda row: with_interval(row[key], row["low"], row["high"], form)


def probability_cell(key: str) -> Cell:
    return lambda row: probability(row[key])
