"""The two rules behind every draw of documents: in which order they come, and how groups share a total."""

import hashlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa


def priorities(ids: pa.Array | pa.ChunkedArray, key: str) -> np.ndarray:
    """Keyed BLAKE2b of each id: 8 bytes, read big-endian. The lowest is drawn first."""
    fresh = hashlib.blake2b(digest_size=8, key=key.encode()).copy
    digests = []
    for raw in ids.cast(pa.binary()).to_pylist():
        state = fresh()
        state.update(raw)
        digests.append(state.digest())
    return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64)


def proportional_quotas(sizes: Sequence[int], total: int) -> list[int]:
    """Shares of `total` by largest remainder, ties to the earlier bin."""
    whole = sum(sizes) or 1
    quotas = [total * size // whole for size in sizes]
    by_remainder = sorted((i for i, size in enumerate(sizes) if size), key=lambda i: -(total * sizes[i] % whole))
    for i in by_remainder[: total - sum(quotas)]:
        quotas[i] += 1
    return quotas
