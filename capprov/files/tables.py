"""Writes tables for people and their tools."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from capprov.files.publishing import published
from capprov.messages import CapprovError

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
