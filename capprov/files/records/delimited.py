"""CSV and TSV as spreadsheets save them. Every cell stays text, less a `'` that keeps it from being a formula."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from capprov.files.records.encodings import decode_lines
from capprov.files.records.fields import spelling
from capprov.files.records.streams import STRICT, BadRow, ReadPolicy, read_blocks
from capprov.files.writing import from_text_cell
from capprov.messages import CapprovError, console

_SPACES = re.compile(" *")


@dataclass(frozen=True, slots=True)
class Cell:
    text: str
    """The text without the spaces before it, which `spaces` counts."""
    spaces: int
    quoted: bool
    column: int
    """Where its text or its quote starts in the row."""

    def less(self, padding: int) -> str:
        """The text with its leading spaces, less `padding` of them. Spaces before a quote are never text."""
        return self.text if self.quoted else " " * (self.spaces - padding) + self.text


def split_rows(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[Cell]]]:
    """Each row's number of lines, and its cells. `csv` keeps all leading spaces or none, so they are counted here."""
    consumed: list[str] = []

    def noting() -> Iterator[str]:
        for line in lines:
            consumed.append(line)
            yield line

    for texts in csv.reader(noting(), delimiter=delimiter, skipinitialspace=True, strict=True):
        raw, at, cells = "".join(consumed), 0, []
        for text in texts:
            start = next(_SPACES.finditer(raw, at)).end()
            quoted = raw.startswith('"', start)
            cells.append(Cell(text, start - at, quoted, start))
            at = start + len(text) + (text.count('"') + 2) * quoted + 1
        yield len(consumed), cells
        consumed.clear()


def as_written(cells: Sequence[Cell]) -> list[str]:
    return [cell.less(0) for cell in cells]


@dataclass(frozen=True)
class Padding:
    """One space after each separator is padding, so a second is text. In aligned columns all are padding."""

    everywhere: bool = False
    """Whether all rows are padded. Otherwise only those are that have two or more separators, each before a space."""
    aligned: bool = False
    spaced: frozenset[int] = frozenset()
    """Columns whose text starts with a space in the rows without padding, and so in the others too."""

    def remove(self, cells: Sequence[Cell]) -> list[str]:
        if self.aligned:
            return [cell.text for cell in cells]
        if self.everywhere or _is_padded(cells, 2):
            return [cell.less(i > 0 and cell.spaces > (i in self.spaced)) for i, cell in enumerate(cells)]
        return as_written(cells)


def find_padding(rows: Sequence[Sequence[Cell]], keep_lone_spaces: bool) -> Padding:
    """`rows` start with the header. If that has no padding, one spaced cell in each row may mean its space."""
    header, *body = rows
    names = _after_separators(header)
    if not any(name.spaces for name in names):
        plain = [cells for cells in body if not _is_padded(cells, 2 if keep_lone_spaces else 1)]
        if len(plain) < 0.1 * len(body):
            return Padding(everywhere=True)
        spaced = Counter(i for cells in plain for i, cell in enumerate(cells) if cell.less(0).startswith(" "))
        return Padding(spaced=frozenset(i for i, count in spaced.items() if 2 * count > len(plain)))
    padded = sum(_is_padded(cells, 0) for cells in body)
    gaps = [cell for cells in body for cell in _after_separators(cells) if cell.spaces > 1]
    wide = any(name.spaces > 1 for name in names) or any(cell.spaces > 2 for cell in gaps)
    in_line = {cell.column for cell in gaps} <= {name.column for name in names}
    return Padding(len(names) == 1 or 2 * padded >= len(body), aligned=wide and in_line and padded == len(body))


def _is_padded(cells: Sequence[Cell], spaces_needed: int) -> bool:
    """Whether a space follows each separator. Some writers leave it out before a quote."""
    later = _after_separators(cells)
    return all(cell.spaces or cell.quoted for cell in later) and sum(cell.spaces > 0 for cell in later) >= spaces_needed


def _after_separators(cells: Sequence[Cell]) -> list[Cell]:
    return [cell for cell in cells[1:] if cell.text]


_SNIFFED_LINES = 500
_NO_NAME = re.compile(r"^[\d\W]+$|[.?!]$")
_Row = tuple[int, list[str]]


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
    """Finds the header below any titles. It is the first row with the wanted column, or as wide as most rows.

    A row of names above that one wins, as when each row has a stray comma. So does a full row of names below a row
    of merged cells, of which half are empty.
    """
    counts = Counter(map(_reach, rows))
    usual = max(counts, key=lambda reach: (counts[reach], reach))
    naming = (at for at, cells in enumerate(rows) if _has_name(cells, wanted))
    best = next(chain(naming, (at for at, cells in enumerate(rows) if _reach(cells) >= usual)))
    at = next((above for above in range(best, -1, -1) if _could_be_names(rows[above])), best)
    filled, below = sum(bool(cell.strip()) for cell in rows[at]), rows[at + 1] if at + 1 < len(rows) else []
    return at + (4 <= 2 * filled <= len(below) and all(map(str.strip, below)) and _could_be_names(below))


def _has_name(cells: list[str], name: str | None) -> bool:
    return name is not None and spelling(name) in map(spelling, cells)


def _first_rows(head: list[str], delimiter: str, wanted: str | None) -> list[list[Cell]]:
    """The rows of the first lines that are not blank, from the header on."""
    rows: list[list[Cell]] = []
    with suppress(csv.Error):
        rows.extend(cells for _, cells in split_rows(head, delimiter) if any(cell.text.strip() for cell in cells))
    return rows and rows[_header_position(list(map(as_written, rows)), wanted) :]


def _fit(head: list[str], delimiter: str, wanted: str | None) -> tuple[bool, int, int]:
    """How well a delimiter explains the first lines; greater is better.

    csv.Sniffer and DuckDB's sniffer often choose wrongly for cells of prose under a title.
    """
    if not (rows := _first_rows(head, delimiter, wanted)):
        return False, 0, 0
    width, named = len(rows[0]), _has_name(as_written(rows[0]), wanted)
    return named, sum(len(cells) == width for cells in rows) if width > 1 else 0, width


def _padding(path: str, rows: list[list[Cell]], wanted: str | None) -> Padding:
    """Under `prompt,completion`, the row `say, yes` may well mean its space. Under `id,text` it does not."""
    if not rows:
        return Padding()
    names = [cell.text.strip() for cell in rows[0]]
    is_pair = _reach(names) == 2 and not wanted and spelling(names[1]) not in ("text", "prompt")
    padding = find_padding(rows, keep_lone_spaces=is_pair or _reach(names) > 2)
    if is_pair and 1 in padding.spaced and any(cells[1].spaces for cells in rows if len(cells) > 1):
        console.print(
            f"{path}: the space that starts the cells of {names[1]!r} is kept as text. "
            "If it is only padding, put one after the header's separator too."
        )
    return padding


def read_rows(path: str, policy: ReadPolicy = STRICT, wanted: str | None = None) -> Iterator[_Row]:
    """The first line and the cells of each row that is not blank, for files with or without a header."""

    def raw_lines() -> Iterator[bytes]:  # a long line may be part of a quoted cell, so it cannot be skipped
        for _, _, block in read_blocks(path, ReadPolicy(policy.max_line_bytes, encoding=policy.encoding)):
            yield from block.splitlines(keepends=True)

    csv.field_size_limit(max(csv.field_size_limit(), policy.max_line_bytes))
    lines = (text.replace("\r\n", "\n") for text in decode_lines(path, raw_lines) if text != "\x1a")
    head = list(islice(lines, _SNIFFED_LINES))
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):
        delimiter, head[0] = declared[1], "\n"
    else:
        candidates = "\t,;|" if ".tsv" in path.lower() else ",\t;|"
        delimiter = max(candidates, key=lambda mark: _fit(head, mark, wanted))
    padding, line = _padding(path, _first_rows(head, delimiter, wanted), wanted), 1
    try:
        for lines_taken, cells in split_rows(chain(head, lines), delimiter):
            if any(cell.text.strip() for cell in cells):
                yield line, padding.remove(cells)
            line += lines_taken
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
    names = [from_text_cell(cell.strip()) for cell in header]
    width = _reach(names)
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise CapprovError(f"{path}:{header_line}: the column {repeated[0]!r} appears twice")
    for line, cells in chain(head[position + 1 :], rows):
        if cells == header or cells == ["```"]:  # joined exports repeat the header, and a pasted table has a fence
            continue
        if len(cells) < width or _has_split_cell(cells, header):
            reason = f"this row has {len(cells)} cells, and the header on line {header_line} has {len(names)}"
            if len(cells) > len(names):
                reason += ": put a cell that holds the separator in quotes"
            policy.on_bad_row(BadRow(path, line, reason))
        else:
            yield line, {name: from_text_cell(cell) for name, cell in zip(names, cells, strict=False) if name}
