"""The paper's Bloom filter."""

import math
from collections.abc import Sequence

import numpy as np
import xxhash

FALSE_POSITIVE_RATE = 0.001
HASHES = 10


class BloomFilter:
    def __init__(self, capacity: int) -> None:
        bits = -max(capacity, 1000) * math.log(FALSE_POSITIVE_RATE) / math.log(2) ** 2
        self._bytes = np.zeros(math.ceil(bits / 8), np.uint8)

    def add(self, ids: Sequence[str]) -> np.ndarray:
        """Whether each id seemed new, exactly as if they were added one by one."""
        digests = b"".join([xxhash.xxh3_128_digest(text.encode()) for text in ids])
        start, step = np.frombuffer(digests, ">u8").reshape(-1, 2, 1).transpose(1, 0, 2)
        bits = ((start + step * np.arange(HASHES, dtype=np.uint64)) % np.uint64(8 * len(self._bytes))).ravel()
        masks = np.uint8(1) << (bits & np.uint64(7)).astype(np.uint8)
        slots = (bits >> np.uint64(3)).astype(np.int64)
        unset = np.flatnonzero(self._bytes[slots] & masks == 0)
        # An id is new if it is the first to ask for some bit that was unset.
        first_askers = unset[np.unique(bits[unset], return_index=True)[1]]
        np.bitwise_or.at(self._bytes, slots[first_askers], masks[first_askers])
        new = np.zeros(len(ids), bool)
        new[first_askers // HASHES] = True
        return new
