"""The documents that come first in priority, cut into slices that one job each can label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from capprov.corpus.enrichment import Batch, Enricher, rows_by_file
from capprov.corpus.plan import split_by
from capprov.corpus.reserve import within
from capprov.corpus.writing import streamed
from capprov.messages import Advance
from capprov.schemas.corpus import ENRICHED_SIDECARS
from capprov.study.draws import priorities

MAX_DOCS = 20_000_000
SLICE_DOCS = 2**20
_HELD_BYTES = 2**28
_TEXT_COLUMNS = [("url", pa.string()), ("text", pa.large_string())]
CANDIDATES = pa.schema([*ENRICHED_SIDECARS, ("priority", pa.uint64()), *_TEXT_COLUMNS])


@dataclass(frozen=True)
class Reach:
    """How far the hunt for rare bins may go."""

    documents: int
    share: float
    """Of the range of priorities, in which about that many documents lie."""


def reach(max_docs: int | None, reserve_share: float, documents: int) -> Reach:
    """Without a stated cap it ends within the reserve, so that no file is read again."""
    most = min(max_docs or MAX_DOCS, documents)
    if max_docs is None and reserve_share < most / documents:
        return Reach(math.ceil(reserve_share * documents), reserve_share)
    return Reach(most, most / documents)


def slice_count(documents: int) -> int:
    """Equal ranges of priority. A power of two, so that more files seldom move their edges."""
    return 1 << ((documents - 1) // SLICE_DOCS).bit_length()


def slice_of(file_name: str) -> int:
    return int(file_name.partition(".")[0])


def first_rows(first_copies: Path, seed: int, share: float) -> dict[str, np.ndarray]:
    with streamed(first_copies) as manifest:
        pieces = manifest.iter_batches(2**18, columns=["doc_id", "source_file", "source_row"])
        return rows_by_file(piece.filter(within(priorities(piece["doc_id"], str(seed)), share)) for piece in pieces)


@dataclass(frozen=True)
class CandidateWriter:
    enricher: Enricher
    seed: int
    slices: int
    url_paths: Sequence[str]
    with_texts: bool
    """Whether a model is to label them."""

    def write(self, batch: Batch, rows: dict[str, np.ndarray], share: float, out: Path, advance: Advance) -> None:
        """Writes `<slice>.<n>.parquet`, so that a slice reads only its own."""
        held: list[pa.RecordBatch] = []
        flushes = 0
        for read in batch.reread(batch.files, rows):  # a packed row also brings documents of a later priority
            order = priorities(read.ids, str(self.seed))
            documents = read.take(kept := np.flatnonzero(within(order, share)))
            columns = self.enricher.measure(documents) | self.enricher.label(documents)
            columns["priority"] = order[kept]
            if self.with_texts:
                texts = self.enricher.renderer.for_labels(documents).texts
                columns |= {"url": documents.urls(self.url_paths), "text": texts}
            else:
                columns |= {name: pa.nulls(len(documents), kind) for name, kind in _TEXT_COLUMNS}
            held.append(pa.record_batch([columns[name] for name in CANDIDATES.names], schema=CANDIDATES))
            advance(len(documents))
            if sum(piece.nbytes for piece in held) >= _HELD_BYTES:
                self._flush(held, out, flushes)
                held, flushes = [], flushes + 1
        if held:
            self._flush(held, out, flushes)

    def _flush(self, held: list[pa.RecordBatch], out: Path, number: int) -> None:
        table = pa.Table.from_batches(held)
        numbers = (table["priority"].to_numpy() >> np.uint64(32)) * np.uint64(self.slices) >> np.uint64(32)
        for own, rows in split_by(table, numbers):
            pq.write_table(rows, out / f"{own}.{number}.parquet", compression="zstd", write_statistics=False)
