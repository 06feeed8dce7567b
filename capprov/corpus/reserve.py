"""The texts that a scan keeps, so that later stages need not read its files again.

It is a cache: a reader that misses a row in it goes to the file, and gets the same document.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from capprov.corpus.documents import Documents
from capprov.corpus.sampling import uniform_sample_key
from capprov.corpus.sources import SourceFile
from capprov.corpus.writing import TableWriter
from capprov.study.draws import priorities

RESERVE_FILE = "reserve.parquet"
RESERVE_BYTES = 64 * 2**30
UNIFORM_BYTES = 4 * 2**30
"""The preconditioner sample has an order of its own and no rare bins, so less of that order is kept."""
_REMEMBERED_IDS = 2**20
_PLACE = {"source_file": pa.string(), "source_row": pa.int64(), "doc_id": pa.string()}
_SCHEMA = pa.schema(_PLACE | {"text": pa.large_string(), "structured": pa.bool_(), "values": pa.large_string()})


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
        uniform = within(priorities(ids, uniform_sample_key(self.seed)), self.uniform_share)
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
        values = {}
        for at, doc_id in zip(chosen.tolist(), documents.ids.take(chosen).to_pylist(), strict=True):
            if doc_id not in self._seen:
                self._seen.add(doc_id)
                with suppress(TypeError):
                    values[at] = json.dumps([documents.values[path][at] for path in self._reserve.paths])
        kept = documents.take(np.array(list(values), int))
        self.write(kept.places() | {"text": kept.texts, "structured": kept.structured, "values": [*values.values()]})


class ReserveReader:
    def __init__(self, path: Path, paths: Sequence[str]) -> None:
        self._paths, file = paths, pq.ParquetFile(path, read_dictionary=["source_file"])
        # Files are asked for in the order in which they were scanned, so each row group is read once.
        self._group = lru_cache(maxsize=1)(lambda number: file.read_row_group(number).combine_chunks())
        self._starts = np.cumsum([0, *(file.metadata.row_group(n).num_rows for n in range(file.num_row_groups))])
        places = file.read(["source_file", "source_row"]).unify_dictionaries()
        names, self._rows = places["source_file"].combine_chunks(), places["source_row"].to_numpy()
        edges = np.flatnonzero(np.diff(names.indices.to_numpy(), prepend=-1, append=-1)).tolist()
        self._spans = {names[start].as_py(): slice(start, end) for start, end in pairwise(edges)}

    def has(self, file: SourceFile, rows: np.ndarray) -> bool:
        return file.name in self._spans and bool(np.isin(rows, self._rows[self._spans[file.name]]).all())

    def read(self, file: SourceFile, rows: np.ndarray) -> Iterator[Documents]:
        span = self._spans[file.name]
        positions = span.start + np.searchsorted(self._rows[span], rows)
        groups = np.searchsorted(self._starts, positions, "right") - 1
        for group in np.unique(groups).tolist():
            for piece in self._group(group).take(positions[groups == group] - self._starts[group]).to_batches(512):
                by_row = json.loads(f"[{','.join(piece['values'].to_pylist())}]")
                values = {path: [row[at] for row in by_row] for at, path in enumerate(self._paths)}
                places, structured = piece["source_row"].to_numpy(), np.asarray(piece["structured"])
                yield Documents([file] * len(piece), places, piece["doc_id"], piece["text"], structured, values)
