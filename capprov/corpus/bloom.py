"""The paper's Bloom filter, a slice of its bits at a time."""

import math
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import numpy as np
import xxhash

from capprov.corpus.writing import streamed
from capprov.messages import Advance

FALSE_POSITIVE_RATE = 0.001
HASHES = 10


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

    def add_scan(self, scan: Path, out: Path, advance: Advance) -> None:
        """Writes one bit for each row: whether it seemed new."""
        answers = [np.zeros(0, bool)]
        with streamed(scan) as file:
            for piece in file.iter_batches(2**17, columns=["doc_id"], use_threads=False):
                answers.append(self.add(piece["doc_id"].to_pylist()))
                advance(len(piece))
        out.write_bytes(np.packbits(np.concatenate(answers)).tobytes())


def new_in_any(answers: Sequence[Path]) -> np.ndarray:
    """Of each row of a scan, from what `add_scan` wrote for each slice."""
    return np.unpackbits(reduce(np.bitwise_or, (np.fromfile(path, np.uint8) for path in answers))).view(bool)
