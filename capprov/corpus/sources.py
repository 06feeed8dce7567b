"""Source files, known by their content, and the batches that jobs read."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

_BATCH_BYTES = 4 * 2**30
_MAX_BATCHES = 2048


@dataclass(frozen=True)
class SourceFile:
    name: str
    path: str
    size: int
    digest: str


def make_batches(files: Sequence[SourceFile], files_per_batch: int) -> dict[str, list[SourceFile]]:
    """Runs of consecutive files, by partition key.

    A hash of each file's name decides whether a batch ends with it, so a new file changes only the batches near it.
    """
    weights = [max(1 / files_per_batch, file.size / _BATCH_BYTES) for file in files]
    scale = 2 ** math.ceil(math.log2(max(sum(weights) / _MAX_BATCHES, 1)))
    batches: dict[str, list[SourceFile]] = {}
    key, load = "", 0.0
    for file, weight in zip(files, weights, strict=True):
        name_hash = hashlib.sha256(file.name.encode()).hexdigest()
        if not key:
            stem = re.sub(r"[^A-Za-z0-9_-]+", "-", file.name.rpartition("/")[0] or file.name.partition(".")[0])
            key = f"{stem[-40:].strip('-') or 'files'}-{name_hash[:10]}"
        batches.setdefault(key, []).append(file)
        load += weight / scale
        if int(name_hash[-8:], 16) / 2**32 < weight / scale or load >= 2:
            key, load = "", 0.0
    return batches
