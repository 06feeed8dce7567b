"""Bin-score CSVs in the paper's published layout: topic_label, format_label, mean_score, zscore, doc_count."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from capprov.analysis.maps import Array, Bins, Row, standardize
from capprov.files.records import ReadPolicy, field, read_records
from capprov.files.records.fields import EMPTY_CELLS, column_numbers, spelling
from capprov.files.writing import FORMULA, CsvWriter
from capprov.messages import CapprovError
from capprov.study.base import MOST_BINS, MOST_LABELS, MOST_MAPS
from capprov.study.taxonomy import WEB_ORGANIZER, Axis

PUBLISHED_COLUMNS = ("topic_label", "format_label", "mean_score", "zscore", "doc_count")
_ONLY_LABEL = "all"
_MOST_ROWS = 300_000
_SUFFIXES = re.compile(r"(\.(csv|tsv|txt|jsonl?|parquet))?(\.(gz|zst|bz2))?$", re.IGNORECASE)

Scores = dict[tuple[str, str], float]


@dataclass(frozen=True)
class BinFiles:
    bins: Bins
    maps: dict[str, Array]
    """z by name, NaN where a file has no score for a bin."""
    notes: list[str]


def write_bin_file(path: Path, rows: Iterable[Row]) -> None:
    """From rows of `bin_matrices`, in the published order. An empty bin has blank scores."""
    with path.open("w", newline="", encoding="utf-8") as file:
        ordered = sorted(rows, key=itemgetter("topic", "format"))
        CsvWriter(file, PUBLISHED_COLUMNS).add(
            map(itemgetter("topic", "format", "mean_score", "zscore", "doc_count"), ordered)
        )


def read_bin_files(paths: Sequence[str], encoding: str | None = None) -> BinFiles:
    """Joins the files on their labels. One with a `benchmark` column, as `capprov sql` writes, gives several maps."""
    notes: list[str] = []
    found, labels = list[tuple[str, str | None, Scores]](), set[tuple[str, str]]()
    for path in paths:
        for name, scores in _read_file(path, encoding, notes).items():
            found.append((path, name, scores))
            labels.update(scores)
        _require_few(path, len(found), labels)
    ordered = sorted(
        labels, key=lambda pair: (_order(WEB_ORGANIZER.topics, pair[0]), _order(WEB_ORGANIZER.formats, pair[1]))
    )
    topics, formats = np.array(ordered, dtype=object).T
    maps = {}
    for name, (path, _, scores) in zip(_distinct_names([entry[:2] for entry in found]), found, strict=True):
        maps[name] = standardize(np.array([scores.get(label, np.nan) for label in ordered]))
        if not np.isfinite(maps[name]).any():
            raise CapprovError(f"{path}: {name} needs at least two bins with different scores")
        if absent := [" x ".join(label) for label in ordered if label not in scores]:
            notes.append(f"{name} has no score for {len(absent)} of the {len(ordered)} bins, such as {absent[0]}.")
    return BinFiles(Bins(topics, formats, np.arange(1, len(ordered) + 1)), maps, notes)


def _require_few(path: str, maps: int, bins: set[tuple[str, str]]) -> None:
    labels = max(len(set(axis)) for axis in zip(*bins, strict=True))
    sizes = {"maps": (maps, MOST_MAPS), "bins": (len(bins), MOST_BINS), "labels on one axis": (labels, MOST_LABELS)}
    for what, (count, limit) in sizes.items():
        if count > limit:
            raise CapprovError(f"{path}: with this file there are {count:,} {what}, and the limit is {limit:,}")


def _order(axis: Axis, label: str) -> tuple[int, str]:
    position = axis.find(label)
    return len(axis) if position is None else position, label


def _distinct_names(sources: list[tuple[str, str | None]]) -> list[str]:
    """A file's stem without `zscored_`, after as many of its folders as it takes to tell equal names apart."""
    routes = []
    for path, benchmark in sources:
        place = PurePosixPath(path if "://" in path else Path(path).absolute().as_posix())
        stem = _SUFFIXES.sub("", place.name, count=1).removeprefix("zscored_") or place.name
        routes.append([*place.parts[:-1], stem, *([benchmark] if benchmark else [])])
    depths = [1] * len(routes)
    while True:
        names = ["/".join(route[-depth:]) for route, depth in zip(routes, depths, strict=True)]
        clashing = [at for at, name in enumerate(names) if names.count(name) > 1]
        if not clashing:
            return names
        if all(depths[at] >= len(routes[at]) for at in clashing):
            raise CapprovError(f"{sources[clashing[-1]][0]}: its name is already taken. Is the file given twice?")
        depths = [depth + (at in clashing) for at, depth in enumerate(depths)]


def _column(record: dict[str, Any], *names: str) -> str | None:
    present = {spelling(key): key for key in record}
    return next((present[spelling(name)] for name in names if spelling(name) in present), None)


def _read_file(path: str, encoding: str | None, notes: list[str]) -> dict[str | None, Scores]:
    records = list(islice(read_records(path, ReadPolicy(encoding=encoding), wanted="zscore"), _MOST_ROWS + 1))
    if len(records) > _MOST_ROWS:
        raise CapprovError(f"{path}: the limit is {_MOST_ROWS:,} rows. Expected one row for each bin of a map.")
    if not records:
        raise CapprovError(f"{path}: no rows. Expected the columns {', '.join(PUBLISHED_COLUMNS)}")
    first = records[0][1]
    topic, format = _column(first, "topic_label", "topic"), _column(first, "format_label", "format")
    # z comes first: a spreadsheet saves a mean such as 2.01E-06 with the three digits that it shows.
    score = _column(first, "zscore", "z", "mean_score")
    if not score or not (topic or format):
        lacking = "topic_label or format_label" if score else "zscore or mean_score"
        raise CapprovError(f"{path}: the header has no column {lacking}. It has: {', '.join(first)}")
    found: dict[str | None, Scores] = {}
    lines: dict[tuple[str | None, str, str], int] = {}
    values = column_numbers(path, score, [(line, record.get(score)) for line, record in records])
    for (line, record), value in zip(records, values, strict=True):
        name = _text(field(record, "benchmark")) or None
        where = f"{path}:{line}"
        label = _label(where, record, topic, WEB_ORGANIZER.topics), _label(where, record, format, WEB_ORGANIZER.formats)
        if (earlier := lines.setdefault((name, *label), line)) != line:
            hint = "" if topic and format else f". Is the column {'format' if topic else 'topic'}_label missing?"
            raise CapprovError(f"{where}: the bin {' x '.join(label)} is already on line {earlier}{hint}")
        scores = found.setdefault(name, {})
        documents = str(field(record, "doc_count", "")).strip()
        if re.fullmatch(r"0+([.,]0*)?", documents):
            continue
        if value is not None:
            scores[label] = value
        elif documents.casefold() not in EMPTY_CELLS:
            raise CapprovError(f"{where}: this bin has {documents} documents but no {score}")
    if not any(found.values()):
        raise CapprovError(f"{path}: no bin has a {score}")
    for scores in found.values():
        z = np.array(list(scores.values()))
        if spelling(score) != "meanscore" and len(z) > 1 and max(abs(z.mean()), abs(z.std(ddof=1) - 1)) > 0.005:
            notes.append(f"{path}: z does not have mean 0 and SD 1, so it is standardised again. Are rows missing?")
    return found


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def _label(where: str, record: dict[str, Any], column: str | None, known: Axis) -> str:
    if column is None:
        return _ONLY_LABEL
    text = _text(record.get(column))
    if not text:
        raise CapprovError(f"{where}: {column} is empty. Each row needs its labels, so remove any totals or notes.")
    position = None if FORMULA.match(text) else known.find(text)  # `+games` and `-games` are not `games`
    return text if position is None else known.labels[position].slug
