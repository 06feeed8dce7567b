"""What a report is made of. Every string is plain text: the template and the charts escape it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from capprov.report.wording import listing
from capprov.schemas.rows import Row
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


Block = str | Heading | Code | Figure | Table | Folded
"""A string is a paragraph."""


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    findings: Sequence[str]
    """Whole sentences for the opening of the report. Keep to the few that a reader must not miss."""
    blocks: Sequence[Block]


@dataclass(frozen=True)
class ReportInputs:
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

    def rows(self, table: str, **equal: Any) -> list[Row]:
        """The rows of a table that have the given values."""
        return [row for row in self.read(table) if all(row[key] == value for key, value in equal.items())]

    @property
    def axes(self) -> list[str]:
        """`topic` and `format`, less one that has a single label."""
        sizes = {"topic": len(self.taxonomy.topics), "format": len(self.taxonomy.formats)}
        return [axis for axis, size in sizes.items() if size > 1]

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
        """The display name of a row's bin, less an axis that has only one label."""
        return " × ".join(self.label(axis, row[axis]) for axis in self.axes or ["topic"])

    def verdict(self, name: str, level: str = "grid") -> str:
        return next((row["verdict"] for row in self.rows("map_reliability", benchmark=name, level=level)), "unknown")

    def noise_notes(self, names: Sequence[str]) -> list[str]:
        """The caution for a figure that is made from these maps."""
        noisy = [name for name in names if self.verdict(name) == "mostly_noise"]
        if len(noisy) == len(names):
            return [f"{'The map' if len(names) == 1 else 'Every map'} behind this figure is mostly noise."]
        return [f"Mostly noise: {listing(noisy)}."] if noisy else []


def markdown_list(sentences: Sequence[str]) -> str:
    """For the UI. No name in it can become a link, an image or a tag."""
    lines = (re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", " ".join(sentence.split())) for sentence in sentences)
    return "".join(f"- {line}\n" for line in lines)
