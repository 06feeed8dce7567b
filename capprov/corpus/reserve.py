"""The texts that a scan keeps, so that later stages need not read its files again.

It is a cache: a reader that misses a row in it goes to the file, and gets the same document.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from capprov.corpus.documents import Documents
from capprov.corpus.sources import SourceFile
from capprov.corpus.writing import TableWriter
from capprov.files.records import field
from capprov.study.draws import priorities

RESERVE_FILE = "reserve.parquet"
RESERVE_BYTES = 64 * 2**30
UNIFORM_BYTES = 4 * 2**30
"""The preconditioner sample has an order of its own and no rare bins, so less of that order is kept."""
_PIECE_ROWS = 512
_REMEMBERED_IDS = 2**20
_SCHEMA = pa.schema(
    [
        ("source_file", pa.string()),
        ("source_row", pa.int64()),
        ("doc_id", pa.string()),
        ("text", pa.large_string()),
        ("structured", pa.bool_()),
        ("values", pa.large_string()),
    ]
)


def reserve_share(stated: float | None, corpus_bytes: int) -> float:
    return stated or min(1.0, RESERVE_BYTES / max(corpus_bytes, 1))


def within(found: np.ndarray, share: float) -> np.ndarray:
    """Which priorities lie in the first `share` of their range."""
    return found <= np.uint64(min(int(share * 2**64), 2**64 - 1))


@dataclass(frozen=True)
class Reserve:
    """Which documents a scan keeps, and which of their fields beside the text."""

    share: float
    uniform_share: float
    seed: int
    paths: Sequence[str]

    def holds(self, ids: pa.Array) -> np.ndarray:
        if self.share == 1:
            return np.ones(len(ids), bool)
        uniform = within(priorities(ids, f"{self.seed}/preconditioner"), self.uniform_share)
        return within(priorities(ids, str(self.seed)), self.share) | uniform


class ReserveWriter(TableWriter):
    def __init__(self, path: Path, reserve: Reserve) -> None:
        super().__init__(path, _SCHEMA)
        self._reserve, self._seen = reserve, set[str]()

    def offer(self, documents: Documents) -> None:
        """Leaves out an id's later rows, which are never drawn, packed rows, and any whose fields JSON would change."""
        packed = np.isin(documents.rows, documents.rows[1:][np.diff(documents.rows) == 0])
        chosen = np.flatnonzero(self._reserve.holds(documents.ids) & ~packed)
        if len(self._seen) > _REMEMBERED_IDS:  # a copy that is kept costs only room
            self._seen.clear()
        new = {}
        for position, doc_id in zip(chosen.tolist(), documents.ids.take(chosen).to_pylist(), strict=True):
            if doc_id not in self._seen:
                self._seen.add(doc_id)
                new[int(documents.rows[position])] = position
        assert documents.records is not None
        values = {}
        for row, record in documents.records(list(new)) if new else ():
            with suppress(TypeError):
                values[new[row]] = json.dumps([field(record, path) for path in self._reserve.paths])
        if values:
            kept = documents.take(np.array(list(values)))
            place = {"source_file": [file.name for file in kept.files], "source_row": kept.rows, "doc_id": kept.ids}
            self.write(place | {"text": kept.texts, "structured": kept.structured, "values": list(values.values())})


class ReserveReader:
    def __init__(self, path: Path, paths: Sequence[str]) -> None:
        self._path, self._paths = path, paths
        self._last: tuple[int, pa.Table] | None = None

    @cached_property
    def _group_starts(self) -> np.ndarray:
        layout = pq.read_metadata(self._path)
        return np.cumsum([0, *(layout.row_group(group).num_rows for group in range(layout.num_row_groups))])

    @cached_property
    def _places(self) -> dict[str, tuple[int, np.ndarray]]:
        """Where each file's documents start here, and their rows in that file."""
        with pq.ParquetFile(self._path, read_dictionary=["source_file"]) as file:
            places = file.read(["source_file", "source_row"]).unify_dictionaries()
        names, rows = places["source_file"].combine_chunks(), places["source_row"].to_numpy()
        starts = np.flatnonzero(np.diff(names.indices.to_numpy(), prepend=-1)).tolist()
        ends = [*starts[1:], len(rows)]
        return {names[start].as_py(): (start, rows[start:end]) for start, end in zip(starts, ends, strict=False)}

    def has(self, file: SourceFile, rows: np.ndarray) -> bool:
        return file.name in self._places and bool(np.isin(rows, self._places[file.name][1]).all())

    def read(self, file: SourceFile, rows: np.ndarray) -> Iterator[Documents]:
        start, kept = self._places[file.name]
        positions = start + np.searchsorted(kept, rows)
        groups = np.searchsorted(self._group_starts, positions, "right") - 1
        for group in np.unique(groups).tolist():
            own = positions[groups == group] - self._group_starts[group]
            for first in range(0, len(own), _PIECE_ROWS):
                yield self._documents(file, self._group(group).take(own[first : first + _PIECE_ROWS]))

    def _group(self, number: int) -> pa.Table:
        """Files come in the order in which they were scanned, so each row group is read once."""
        if self._last is None or self._last[0] != number:
            with pq.ParquetFile(self._path) as file:
                self._last = number, file.read_row_group(number).combine_chunks()
        return self._last[1]

    def _documents(self, file: SourceFile, rows: pa.Table) -> Documents:
        by_row = json.loads(f"[{','.join(rows['values'].to_pylist())}]")
        values = {path: [row[at] for row in by_row] for at, path in enumerate(self._paths)}
        ids, texts = rows["doc_id"].combine_chunks(), rows["text"].combine_chunks()
        places, structured = rows["source_row"].to_numpy(), rows["structured"].to_numpy()
        return Documents([file] * len(rows), places, ids, texts, structured, values)
