"""A user's tables of training runs: each one's shares of the regions, and its losses."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capprov.files.records import ReadPolicy, read_records
from capprov.files.records.fields import column_numbers, spelling
from capprov.messages import CapprovError, first_few, suggest
from capprov.study.mixing import Level
from capprov.study.taxonomy import Axis, Taxonomy

MOST_MIXTURES, MOST_RUNS, FEWEST_RUNS = 100_000, 1_000, 4
_ROW_NUMBERS = re.compile(r"(Unnamed: 0|__index_level_0__)?")
"""The column that pandas and R save a table's index in."""
_BIN_NAME = re.compile(r"\s+x\s+|[-×/]")
Label = tuple[str | None, str | None]


@dataclass(frozen=True)
class RunTable:
    source: str
    runs: list[str]
    lines: list[int]
    cells: dict[str, list[Any]]

    @classmethod
    def read(cls, table: Any, role: str, most: int, encoding: str | None) -> "RunTable":
        """`table` is a file's path, or anything that Arrow makes a table of. `role` then names it in messages."""
        if isinstance(table, str | Path):
            source = str(table) if "://" in str(table) else str(Path(table).expanduser())
            records = list(islice(read_records(source, ReadPolicy(encoding=encoding), wanted="run"), most + 1))
        else:
            source, records = role, list(enumerate(pa.table(table).slice(0, most + 1).to_pylist(), 1))
        if not 0 < len(records) <= most:
            raise CapprovError(f"{source}: it must have from 1 to {most:,} rows, one for each run")
        columns = list(filterfalse(_ROW_NUMBERS.fullmatch, dict.fromkeys(key for _, row in records for key in row)))
        if not (run := next((name for name in columns if spelling(name) == "run"), None)):
            raise CapprovError(f"{source}: it has no column `run`. It has: {first_few(columns)}")
        lines: dict[str, int] = {}
        for line, row in records:
            if not (name := "" if row.get(run) is None else str(row[run]).strip()):
                raise CapprovError(f"{source}:{line}: the run has no name. Remove any totals or notes.")
            if lines.setdefault(name, line) != line:
                raise CapprovError(f"{source}:{line}: the run {name!r} is already on line {lines[name]}")
        cells = {name: [row.get(name) for _, row in records] for name in columns if name != run}
        return cls(source, list(lines), list(lines.values()), cells)

    def numbers(self, column: str) -> NDArray:
        """A column's numbers, with NaN for an empty cell."""
        cells = list(zip(self.lines, self.cells[column], strict=True))
        return np.array(column_numbers(self.source, column, cells), float)


@dataclass(frozen=True)
class Mixtures:
    runs: list[str]
    level: Level
    regions: list[Label]
    shares: NDArray  # [runs, regions], each row summing to 1
    rescaled: list[str]
    """The runs whose shares, as written, are clearly neither fractions nor percentages."""


def read_mixtures(table: RunTable, taxonomy: Taxonomy) -> Mixtures:
    """The shares of each run, in which an empty cell counts as 0."""
    if not table.cells:
        raise CapprovError(f"{table.source}: it needs a column of shares for each region, beside `run`")
    level, regions = _regions_named(table, taxonomy)
    shares = np.nan_to_num(np.column_stack([table.numbers(column) for column in table.cells]))
    for line, own in zip(table.lines, shares, strict=True):
        if own.min() < 0 or not own.any():
            raise CapprovError(f"{table.source}:{line}: shares must not be negative, and not all be 0")
    sums = shares.sum(1)
    is_odd = np.minimum(np.abs(sums - 1), np.abs(sums / 100 - 1)) > 0.02
    return Mixtures(table.runs, level, regions, shares / sums[:, None], np.array(table.runs)[is_odd].tolist())


def _regions_named(table: RunTable, taxonomy: Taxonomy) -> tuple[Level, list[Label]]:
    """The columns are all topics, all formats, or all bins such as `health-faq`."""

    def slug(axis: Axis, text: str) -> str | None:
        return None if (place := axis.find(text)) is None else axis.labels[place].slug

    def as_bin(column: str) -> Label:
        halves = ((column[: mark.start()], column[mark.end() :]) for mark in _BIN_NAME.finditer(column))
        labels = ((slug(taxonomy.topics, topic), slug(taxonomy.formats, format)) for topic, format in halves)
        return next(filter(all, labels), (None, None))

    readings: dict[Level, list[Label]] = {
        "topic": [(slug(taxonomy.topics, column), None) for column in table.cells],
        "format": [(None, slug(taxonomy.formats, column)) for column in table.cells],
        "bin": list(map(as_bin, table.cells)),
    }
    level = min(readings, key=lambda name: readings[name].count((None, None)))
    columns: dict[Label, str] = {}
    for column, region in zip(table.cells, readings[level], strict=True):
        if not any(region):
            known = {"topic": taxonomy.topics.slugs, "format": taxonomy.formats.slugs}
            hint = suggest(column, known.get(level) or map("-".join, taxonomy.bins))
            raise CapprovError(f"{table.source}: the column {column!r} is no {level} of the study. {hint}")
        if columns.setdefault(region, column) != column:
            raise CapprovError(f"{table.source}: the columns {columns[region]!r} and {column!r} are the same {level}")
    return level, list(columns)


def read_losses(table: RunTable, runs: Sequence[str], benchmarks: Sequence[str]) -> Mapping[str, NDArray]:
    """For each benchmark that has a column: the loss of each of `runs`, or NaN."""
    positions = {run: at for at, run in enumerate(runs)}
    for run, line in zip(table.runs, table.lines, strict=True):
        if run not in positions:
            raise CapprovError(f"{table.source}:{line}: the mixtures have no run {run!r}. {suggest(run, runs)}")
    columns, losses = {spelling(column): column for column in table.cells}, {}
    for name in benchmarks:
        if column := name if name in table.cells else columns.get(spelling(name)):
            losses[name] = np.full(len(runs), np.nan)
            losses[name][[positions[run] for run in table.runs]] = table.numbers(column)
    if not losses:
        raise CapprovError(f"{table.source}: no column is a benchmark of the study. Those are: {first_few(benchmarks)}")
    return losses
