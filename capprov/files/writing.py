"""Writes tables and other files for a user, so that each appears whole or not at all."""

import csv
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from capprov.files.storage import sync
from capprov.messages import CapprovError

_DRAFT = ".capprov-draft-"


@contextmanager
def draft_folder(place: Path) -> Iterator[Path]:
    """A hidden folder in `place`, or in its nearest parent that exists, from which a rename can publish files."""
    home = next(folder for folder in (place, *place.parents) if folder.exists())
    try:
        for abandoned in (draft for folder in (home, *home.absolute().parents) for draft in folder.glob(f"{_DRAFT}*")):
            with suppress(OSError), FileLock(abandoned / "lock", timeout=0):  # a killed process holds no lock
                shutil.rmtree(abandoned)
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=home) as work, FileLock(Path(work, "lock")):
            (files := Path(work, "files")).mkdir()
            yield files
    except OSError as error:
        cause = error.strerror or error
        raise CapprovError(f"cannot write in {place}: {cause}. What was there is unchanged.") from None


@contextmanager
def published(path: Path) -> Iterator[Path]:
    """Gives a name for a file or a folder, which takes the place of `path` if the block succeeds."""
    is_stream = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))  # it may lead to a user's log
    if is_stream or (path.exists() and not (path.is_file() or path.is_dir())):
        raise CapprovError(f"{path} is a device or a pipe. Name a file.")
    path = Path(os.path.realpath(path))
    with draft_folder(path.parent) as work:
        yield (draft := work / "draft")
        publish(draft, path)


def publish(draft: Path, path: Path) -> None:
    for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
        sync(file)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.replace(path)


def write_text(path: Path, text: str) -> None:
    with published(path) as draft:
        draft.write_text(text, encoding="utf-8")


FORMULA = re.compile(r"'*[=+\-@\t\r]")


def as_text_cell(text: str) -> str:
    """Keeps a spreadsheet from running the text as a formula."""
    return f"'{text}" if FORMULA.match(text) else text


def from_text_cell(cell: str) -> str:
    """Undoes `as_text_cell`."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


class CsvWriter:
    """Lines end in a line feed, and text stays text."""

    def __init__(self, file: TextIO, columns: Iterable[str]) -> None:
        # With "\n" alone as the terminator, the csv module would leave a carriage return in a value unquoted.
        self._file, self._writer = file, csv.writer(self, lineterminator="\r\n")
        self.add([columns])

    def write(self, line: str) -> None:
        self._file.write(line.removesuffix("\r\n") + "\n")

    def add(self, rows: Iterable[Iterable[Any]]) -> None:
        self._writer.writerows(  # a time span is written in words, which may start with a minus
            [as_text_cell(str(cell)) if isinstance(cell, str | timedelta) else cell for cell in row] for row in rows
        )

    def add_table(self, table: pa.Table) -> None:
        self.add(zip(*(column.to_pylist() for column in table.columns), strict=True))


@contextmanager
def table_file(path: Path, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    """Gives a function that appends rows. The file is CSV or Parquet by its ending, and appears when it is whole."""
    if path.suffix.lower() not in (".csv", ".parquet") or path.is_dir():
        raise CapprovError(f"{path}: name a file that ends in .csv or .parquet")
    with published(path) as temporary:
        if path.suffix.lower() == ".csv":
            with temporary.open("w", newline="", encoding="utf-8") as file:
                yield CsvWriter(file, schema.names).add_table
        else:
            with pq.ParquetWriter(temporary, schema, compression="zstd") as writer:
                yield writer.write_table
