"""Source files, known by their content, and the batches that jobs read."""

import hashlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from capprov.files.records.streams import open_binary
from capprov.messages.errors import CapprovError

_BATCH_BYTES = 4 * 2**30
_MAX_BATCHES = 2048


@dataclass(frozen=True)
class SourceFile:
    name: str
    path: str
    size: int
    digest: str


class Digests:
    """Content digests. `known` maps a local path to its size, times and digest, which spares reading it again."""

    def __init__(self, known: dict[str, list[Any]] | None = None) -> None:
        self.known = known or {}

    def measure(self, path: str, info: dict[str, Any] | None = None) -> tuple[int, str]:
        """The file's size and digest now."""
        if "://" in path:
            info = info or _remote_info(path)
            return info.get("size") or 0, _server_tag(info) or _read_digest(path)
        try:
            status = os.stat(path)
        except OSError as error:
            raise CapprovError(f"{path}: cannot read it: {error.strerror}") from None
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if self.known.get(path, [])[:3] != stamp:
            self.known[path] = [*stamp, _read_digest(path)]
        return status.st_size, self.known[path][3]

    @contextmanager
    def unchanged(self, file: SourceFile) -> Iterator[None]:
        """Refuses what the block read, or explains its failure, if the file is no longer the one that was listed."""
        try:
            yield
        except CapprovError:
            self._require_same(file)
            raise
        self._require_same(file)

    def _require_same(self, file: SourceFile) -> None:
        if self.measure(file.path)[1] != file.digest:
            raise CapprovError(
                f"{file.path} changed after it was listed. Run the study again, or materialize source_shards."
            ) from None


def _read_digest(path: str) -> str:
    digest = hashlib.sha256()
    with open_binary(path) as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def _remote_info(path: str) -> dict[str, Any]:
    import fsspec

    try:
        filesystem, inner = fsspec.url_to_fs(path)
        filesystem.invalidate_cache(inner)
        return dict(filesystem.info(inner))
    except Exception as error:  # each remote filesystem has errors of its own
        raise CapprovError(f"{path}: cannot read it: {error}") from None


def _server_tag(info: dict[str, Any]) -> str | None:
    """The Hub gives the SHA-256 of large files, so a local copy of them shares their outputs."""
    if large := info.get("lfs"):
        return str(large["sha256"])
    tag = next((info[key] for key in ("blob_id", "ETag", "etag") if info.get(key)), None)
    return None if tag is None else "tag:" + str(tag).strip('"')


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
