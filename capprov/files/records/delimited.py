"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from capprov.files.records.encodings import decode, require_windows_1252, starts_as_utf8
from capprov.files.records.fields import spelling
from capprov.files.records.streams import STRICT, BadRow, ReadPolicy, read_blocks
from capprov.messages import CapprovError

_SNIFFED_LINES = 500
_NO_NAME = re.compile(r"^[\d\W]+$|[.?!]$")
_Row = tuple[int, list[str]]


def _raw_lines(path: str, policy: ReadPolicy) -> Iterator[bytes]:
    # A long line may be part of a quoted cell, so it cannot be skipped.
    for _, _, block in read_blocks(path, ReadPolicy(policy.max_line_bytes, encoding=policy.encoding)):
        yield from block.splitlines(keepends=True)


def _lines(path: str, policy: ReadPolicy) -> Iterator[str]:
    """With no encoding given, the first line that is not ASCII says if this may be the Windows-1252 of Excel."""
    encoding = "utf-8" if policy.encoding else "ascii"
    for line, raw in enumerate(_raw_lines(path, policy), 1):
        if encoding == "ascii" and not raw.isascii():
            encoding = "utf-8" if starts_as_utf8(raw) else "cp1252"
            if encoding == "cp1252":
                require_windows_1252(path, line, _raw_lines(path, policy))
        if raw != b"\x1a":
            yield decode(path, raw, line, encoding).replace("\r\n", "\n")


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    """`delimiter` is one character, and a space if the file puts one after each."""
    return csv.reader(lines, delimiter=delimiter[0], skipinitialspace=len(delimiter) > 1, strict=True)


def _with_padding(head: list[str], delimiter: str) -> str:
    """Spaces that begin a cell are part of its text, unless header and rows have one after its first delimiter."""
    rests = [line.partition(delimiter)[2] for line in head if delimiter in line.rstrip(f"{delimiter}\r\n")]
    header_is_padded = bool(rests) and rests[0].startswith(" ")
    starts = (" ", '"') if header_is_padded else " "  # some writers leave out the space before a quote
    if sum(rest.startswith(starts) for rest in rests) <= 0.9 * len(rests):  # not all: some lines lie inside cells
        return delimiter
    return f"{delimiter} " if header_is_padded or any(rest.startswith(' "') for rest in rests) else delimiter


def _reach(cells: list[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)


def _could_be_names(cells: list[str]) -> bool:
    """Two or more short cells, none of them a number or a piece of a sentence."""
    filled = [cell for cell in cells if cell.strip()]
    if len(filled) < 2 or len({cell.startswith(" ") for cell in filled[1:]}) > 1:
        return False
    return not any(len(cell.split()) > 5 or _NO_NAME.search(cell.strip()) for cell in filled)


def _header_position(rows: list[list[str]], wanted: str | None) -> int:
    """The row that fits best, unless it looks like data under a row of names, as when each row has a stray comma."""
    position = _best_fitting_row(rows, wanted)
    return next((above for above in range(position, -1, -1) if _could_be_names(rows[above])), position)


def _best_fitting_row(rows: list[list[str]], wanted: str | None) -> int:
    """The first row that names the wanted column, or else the first as wide as most, which a title is not."""
    for position, cells in enumerate(rows):
        if wanted and spelling(wanted) in map(spelling, cells):
            return position
    counts = Counter(map(_reach, rows))
    usual = max(counts, key=lambda reach: (counts[reach], reach))
    return next(position for position, cells in enumerate(rows) if _reach(cells) >= usual)


def _fit(head: list[str], delimiter: str, wanted: str | None) -> tuple[bool, int, int]:
    """How well a delimiter explains the first lines; greater is better.

    csv.Sniffer and DuckDB's sniffer often choose wrongly for cells of prose under a title.
    """
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows.extend(cells for cells in _reader(head, delimiter) if _reach(cells))
    if not rows:
        return False, 0, 0
    rows = rows[_header_position(rows, wanted) :]
    width = len(rows[0])
    named = bool(wanted) and spelling(wanted or "") in map(spelling, rows[0])
    return named, sum(len(cells) == width for cells in rows) if width > 1 else 0, width


def read_rows(path: str, policy: ReadPolicy = STRICT, wanted: str | None = None) -> Iterator[_Row]:
    """The first line and the cells of each row that is not blank, for files with or without a header."""
    csv.field_size_limit(max(csv.field_size_limit(), policy.max_line_bytes))
    lines = _lines(path, policy)
    head = list(islice(lines, _SNIFFED_LINES))
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):
        delimiter, head[0] = declared[1], "\n"
    else:
        candidates = "\t,;|" if ".tsv" in path.lower() else ",\t;|"
        delimiter = max((_with_padding(head, mark) for mark in candidates), key=lambda mark: _fit(head, mark, wanted))
    reader, line = _reader(chain(head, lines), delimiter), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise CapprovError(
            f"{path}:{line}: this row is cut off or badly quoted ({error}). "
            'Put a cell that holds " in quotes, and double each " inside it.'
        ) from None


def _has_split_cell(cells: list[str], header: list[str]) -> bool:
    """Blank cells past the header are a trailing separator, unless a comma and a space seem to have split a text."""
    extra = cells[len(header) :]
    return bool(extra) and (
        any(cell.strip() for cell in extra)
        or any(cell.startswith(" ") and not name.startswith(" ") for cell, name in zip(cells, header, strict=False))
    )


def read_delimited(path: str, policy: ReadPolicy, wanted: str | None) -> Iterator[tuple[int, dict[str, str]]]:
    rows = read_rows(path, policy, wanted)
    head = list(islice(rows, 50))
    if not head:
        return
    position = _header_position([cells for _, cells in head], wanted)
    header_line, header = head[position]
    names = [cell.strip() for cell in header]
    width = _reach(names)
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise CapprovError(f"{path}:{header_line}: the column {repeated[0]!r} appears twice")
    for line, cells in chain(head[position + 1 :], rows):
        if cells == header:  # joined exports repeat it
            continue
        if len(cells) < width or _has_split_cell(cells, header):
            reason = f"this row has {len(cells)} cells, and the header on line {header_line} has {len(names)}"
            if len(cells) > len(names):
                reason += ": put a cell that holds the separator in quotes"
            policy.on_bad_row(BadRow(path, line, reason))
        else:
            yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
