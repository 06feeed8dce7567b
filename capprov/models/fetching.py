"""Bringing a Hub model's weights into the cache in HF_HOME, and telling its commits apart."""

import json
import time
from contextlib import suppress
from pathlib import Path

from capprov.messages import CapprovError, progress
from capprov.models.pins import ModelPin, decides_the_model

MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
"""Each in the order in which the loader looks, so that weights in a second format are left on the Hub."""
_ABANDONED_SECONDS = 3600


def fetch_weights(pin: ModelPin) -> list[Path]:
    """Downloads the model and any base. The Hub's library locks each file, so two pods do not both fetch it."""
    files = fetch_weights(pin.base) if pin.base else []
    if pin.is_local:
        return files
    names = ADAPTER_FILES if pin.has_adapter else MODEL_FILES
    if not (first := next(filter(None, map(pin.file, names)), None)):
        raise CapprovError(f"cannot fetch the weights of {pin.name}: the Hub gives none of {', '.join(names)}")
    _remove_abandoned_downloads(first.parents[2] / "blobs")
    if first.suffix != ".json":
        return [*files, first]
    shards = shard_names(pin, first)
    with progress(f"Fetching {pin.name}", len(shards), "files") as advance:
        for name in shards:
            if not (path := pin.file(name)):
                raise CapprovError(f"cannot fetch {name} of {pin.name}, which its {first.name} lists")
            files.append(path)
            advance(1)
    return files


def is_fetched(pin: ModelPin) -> bool:
    """Whether the cache has all weights of the model and of any base. It asks nothing of the Hub."""
    from huggingface_hub import try_to_load_from_cache

    def cached(name: str) -> Path | None:
        found = try_to_load_from_cache(pin.name, name, revision=pin.revision)
        return Path(found) if isinstance(found, str) else None

    if pin.base and not is_fetched(pin.base):
        return False
    if pin.is_local:
        return True
    first = next(filter(None, map(cached, ADAPTER_FILES if pin.has_adapter else MODEL_FILES)), None)
    return first is not None and (first.suffix != ".json" or all(map(cached, shard_names(pin, first))))


def shard_names(pin: ModelPin, index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CapprovError(f"{index.name} of {pin.name} has no weight_map") from None


def _remove_abandoned_downloads(blobs: Path) -> None:
    """The library gives each attempt a file of its own, which a killed pod leaves behind."""
    for path in blobs.glob("*.incomplete"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


def is_same_model(repository: str, old: str, new: str) -> bool:
    """Whether two commits differ only in files that loading never reads. Not if the old one is gone."""
    from huggingface_hub import RepoFile, list_repo_tree
    from huggingface_hub.errors import RevisionNotFoundError

    def files(commit: str) -> dict[str, str]:
        tree = list_repo_tree(repository, recursive=True, revision=commit)
        return {one.path: one.blob_id for one in tree if isinstance(one, RepoFile) and decides_the_model(one.path)}

    try:
        return files(old) == files(new)
    except RevisionNotFoundError:
        return False
