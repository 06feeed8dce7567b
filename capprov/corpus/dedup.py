"""Reduces the id scans to the first copy of each id, out of core."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from capprov.corpus.bloom import BloomFilter
from capprov.corpus.writing import TableWriter
from capprov.files.database import connect, parquet_paths
from capprov.messages import Advance
from capprov.schemas.corpus import DEDUP_MANIFEST

_ROW_BITS = 40
"""A row's position is its scan's number shifted by this, plus its row in that scan."""
_PIECE_ROWS = 2**17

_FIRST_COPIES = f"""
SELECT min((file_index::BIGINT << {_ROW_BITS}) + file_row_number) AS position,
       count(*) AS copies,
       min(text_hash) <> max(text_hash) AS text_conflict
FROM read_parquet($scans, hive_partitioning = false)
GROUP BY doc_id
ORDER BY position
"""


class _Cursor:
    """Hands out the rows of a stream that is sorted by `position`."""

    def __init__(self, reader: pa.RecordBatchReader) -> None:
        self._pieces: Iterator[pa.RecordBatch] = iter(reader)
        self._held = reader.schema.empty_table()

    def before(self, end: int) -> pa.Table:
        while not len(self._held) or self._held["position"][-1].as_py() < end:
            if (piece := next(self._pieces, None)) is None:
                break
            self._held = pa.concat_tables([self._held, pa.table(piece)])
        count = np.searchsorted(self._held["position"].to_numpy(), end)
        taken, self._held = self._held[:count], self._held[count:]
        return taken


def deduplicate(
    scans: Mapping[str, Path], rows: int, out: Path, *, bloom: bool, advance: Advance
) -> tuple[dict[str, str], dict[str, int]]:
    """Writes `<batch>.parquet` under `out` for each batch's scan, in the order of the corpus.

    Returns a digest of which rows each batch keeps, and counts. With `bloom` the filter decides what is kept, and the
    exact reduce still runs, to count the copies and what the filter loses.
    """
    seen = BloomFilter(rows) if bloom else None
    kept, counts = {}, Counter(documents=0, repeated_ids=0, text_conflicts=0)
    out.mkdir(parents=True, exist_ok=True)
    with connect(spill=out.parent) as db:
        query = db.sql(_FIRST_COPIES, params={"scans": parquet_paths(list(scans.values()))})
        firsts = _Cursor(query.to_arrow_reader(_PIECE_ROWS))
        for number, (batch, path) in enumerate(scans.items()):
            start, digest = number << _ROW_BITS, hashlib.sha256()
            with pq.ParquetFile(path) as scan, TableWriter(out / f"{batch}.parquet", DEDUP_MANIFEST, "lz4") as writer:
                for piece in scan.iter_batches(_PIECE_ROWS, use_threads=False):
                    found = firsts.before(start + len(piece))
                    keep = np.zeros(len(piece), bool)
                    keep[found["position"].to_numpy() - start] = True
                    if seen is not None:
                        new = seen.add(piece["doc_id"].to_pylist())
                        counts["lost_to_bloom"] += int((keep & ~new).sum())
                        found, keep = found.filter(new[keep]), keep & new
                    copies, conflicts = found["copies"].to_numpy(), found["text_conflict"].to_numpy()
                    columns = dict(zip(piece.schema.names, piece.filter(keep).columns, strict=True))
                    writer.write({**columns, "copies": copies, "text_conflict": conflicts})
                    digest.update(keep.tobytes())
                    counts["documents"] += len(copies)
                    counts["repeated_ids"] += int((copies > 1).sum())
                    counts["text_conflicts"] += int(conflicts.sum())
                    start += len(piece)
                    advance(len(piece))
            kept[batch] = digest.hexdigest()
    return kept, dict(counts)
