"""Finds the first copy of each id: exactly, a bucket of ids at a time, or with the paper's Bloom filter."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from capprov.corpus.writing import TableWriter, pieces_of, write_query
from capprov.messages import Advance
from capprov.schemas.corpus import DEDUP_MANIFEST

_ROW_BITS = 40
"""A row's position is its scan's number shifted by this, plus its row in that scan."""
FALSE_POSITIVE_RATE = 0.001
HASHES = 10
_BUCKET = pa.schema({"doc_id": pa.string(), "text_hash": pa.uint64(), "scan_row": pa.int64()})
_FIRSTS = pa.schema({"position": pa.int64(), "copies": pa.int64(), "text_conflict": pa.bool_()})
_FIRST_COPIES = f"""
SELECT min((file_index::BIGINT << {_ROW_BITS}) + scan_row) AS position,
       count(*) AS copies,
       min(text_hash) <> max(text_hash) AS text_conflict
FROM read_parquet($files, hive_partitioning = false)
GROUP BY doc_id
ORDER BY position
"""


def split_ids(scan: Path, buckets: Sequence[Path], advance: Advance) -> None:
    """Writes each row of a scan to one of the files, so that all copies of an id go to the same bucket."""
    with ExitStack() as stack:
        writers, start = [stack.enter_context(TableWriter(path, _BUCKET)) for path in buckets], 0
        for piece in pieces_of(scan, ["doc_id", "text_hash"]):
            # Not DuckDB's hash, which may change between the versions that split two batches.
            ids = piece["doc_id"].cast(pa.binary()).to_pylist()
            chosen = np.fromiter(map(xxhash.xxh3_64_intdigest, ids), np.uint64, len(ids)) % np.uint64(len(writers))
            piece = piece.append_column("scan_row", pa.array(np.arange(start, start + len(ids))))
            for number, writer in enumerate(writers):
                writer.write(piece.take(np.flatnonzero(chosen == number)))
            start += len(ids)
            advance(len(ids))


def find_first_copies(bucket: Sequence[Path], out: Path) -> int:
    """`bucket` has one file for each scan, in the order of the corpus. Returns how many ids it holds."""
    return write_query(_FIRST_COPIES, bucket, out, _FIRSTS)


class FirstCopyCursor:
    """Hands out the rows of a file that `find_first_copies` wrote, in order."""

    def __init__(self, file: pq.ParquetFile) -> None:
        # Group by group, since Arrow's own batches keep all that they have read of a file.
        self._groups: Iterator[pa.Table] = (file.read_row_group(n) for n in range(file.num_row_groups))
        self._held = _FIRSTS.empty_table()

    def between(self, start: int, end: int) -> Iterator[pa.Table]:
        """Earlier positions are passed over."""
        while True:
            first, last = np.searchsorted(self._held["position"].to_numpy(), [start, end])
            yield self._held[first:last]
            self._held = self._held[last:]
            if len(self._held) or (group := next(self._groups, None)) is None:
                return
            self._held = group


def write_manifest(
    scan: Path, number: int, firsts: Sequence[FirstCopyCursor], bloom: Sequence[Path], out: Path
) -> tuple[str, Counter[str]]:
    """Writes the first copies in the corpus's `number`th scan. Returns a digest of which rows they are, and counts.

    `bloom` has the answers of each slice of a Bloom filter, if there is one. A row passes if any slice took it for new.
    """
    origin, row, digest = number << _ROW_BITS, 0, hashlib.sha256()
    counts = Counter(documents=0, repeated_ids=0, text_conflicts=0)
    new = np.unpackbits(np.bitwise_or.reduce([np.fromfile(path, np.uint8) for path in bloom])) > 0 if bloom else None
    with TableWriter(out, DEDUP_MANIFEST, "lz4") as writer:
        for piece in pieces_of(scan):
            start, size = origin + row, len(piece)
            found = pa.concat_tables(rows for cursor in firsts for rows in cursor.between(start, start + size))
            places, copies, conflicts = found["position"].to_numpy() - start, np.zeros(size, int), np.zeros(size, bool)
            copies[places], conflicts[places] = found["copies"].to_numpy(), found["text_conflict"].to_numpy()
            keep = copies > 0
            if new is not None:
                counts["lost_to_bloom"] += int((keep & ~new[row : row + size]).sum())
                keep &= new[row : row + size]
            piece = piece.append_column("copies", pa.array(copies))
            writer.write(piece.append_column("text_conflict", pa.array(conflicts)).filter(keep))
            digest.update(keep.tobytes())
            counts["documents"] += int(keep.sum())
            counts["repeated_ids"] += int((copies[keep] > 1).sum())
            counts["text_conflicts"] += int(conflicts[keep].sum())
            row += size
    return digest.hexdigest(), counts


def filter_bytes(capacity: float) -> int:
    bits = -max(capacity, 1000) * math.log(FALSE_POSITIVE_RATE) / math.log(2) ** 2
    return math.ceil(bits / 8)


class BloomFilter:
    """An id is new if it is the first to ask for some bit. So the whole filter passes what any of its slices does."""

    def __init__(self, capacity: int, number: int = 0, slices: int = 1) -> None:
        size = filter_bytes(capacity)
        start, end = size * number // slices, size * (number + 1) // slices
        self._all_bits, self._first_bit = np.uint64(8 * size), np.uint64(8 * start)
        self._bytes = np.zeros(end - start, np.uint8)

    def add(self, ids: Sequence[str]) -> np.ndarray:
        """Whether each id seemed new, exactly as if they were added one by one."""
        digests = b"".join([xxhash.xxh3_128_digest(text.encode()) for text in ids])
        start, step = np.frombuffer(digests, ">u8").reshape(-1, 2, 1).transpose(1, 0, 2)
        bits = ((start + step * np.arange(HASHES, dtype=np.uint64)) % self._all_bits).ravel() - self._first_bit
        asked = np.flatnonzero(bits < 8 * len(self._bytes))  # those of earlier slices have wrapped around
        bits = bits[asked]
        masks = np.uint8(1) << (bits & np.uint64(7)).astype(np.uint8)
        slots = (bits >> np.uint64(3)).astype(np.int64)
        unset = np.flatnonzero(self._bytes[slots] & masks == 0)
        first_askers = unset[np.unique(bits[unset], return_index=True)[1]]
        np.bitwise_or.at(self._bytes, slots[first_askers], masks[first_askers])
        new = np.zeros(len(ids), bool)
        new[asked[first_askers] // HASHES] = True
        return new

    def add_scan(self, scan: Path, out: Path) -> None:
        """Writes one bit for each row: whether it seemed new."""
        answers = [self.add(piece["doc_id"].to_pylist()) for piece in pieces_of(scan, ["doc_id"])]
        out.write_bytes(np.packbits(np.concatenate([np.zeros(0, bool), *answers])).tobytes())
