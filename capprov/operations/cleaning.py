"""Finding what no study on a store needs any more."""

import re
import time
from collections import Counter
from contextlib import suppress

from capprov.files.storage import Folder
from capprov.messages import CapprovError, suggest
from capprov.stages import all_stages, open_study
from capprov.store import Store
from capprov.store.ledger import Ledger, all_ledgers

_IDLE_SECONDS = 24 * 3600
_OURS = re.compile(r"outputs/\w+/{0}|work/\w+-{0}|damaged/\w+-{0}-\w+|tmp/{0}@.+".format("[0-9a-f]{32}"))
"""The names that a store gives. The root may be a folder with an `outputs`, `work` or `tmp` of the user's own."""


def ledgers_named(store: Store, names: list[str]) -> list[Ledger]:
    ledgers = all_ledgers(store)
    known = {ledger.name for ledger in ledgers}
    for name in set(names) - known:
        raise CapprovError(f"no study named {name!r} has used this store. {suggest(name, sorted(known))}")
    return [ledger for ledger in ledgers if ledger.name in names]


def find_leftovers(store: Store, forgetting: list[Ledger]) -> dict[str, int]:
    """Bytes by folder, of unreferenced outputs and checkpoints, damaged outputs, and what killed jobs half wrote."""
    # Listed before the ledgers are read: a run notes an output before it writes it, so none can slip between.
    outputs, work = _sizes(store, "outputs", depth=2), _sizes(store, "work", depth=1)
    wanted: set[tuple[str, str]] = set()
    ledgers = all_ledgers(store)
    staying = [ledger for ledger in ledgers if all(ledger.folder != gone.folder for gone in forgetting)]
    for ledger in staying:
        wanted |= _noted(ledger) | _current(ledger)
    if staying:  # no ledger says who uses a cache, such as the classifiers' answers, and it is costly to fill
        stages = {stage.name for stage in all_stages()}.union(*(ledger.stages() for ledger in ledgers))
        outputs = Counter({name: size for name, size in outputs.items() if name.split("/")[1] in stages})
    keep = {f"outputs/{stage}/{address}" for stage, address in wanted}
    keep |= {f"work/{stage}-{address}" for stage, address in wanted}
    found = {**outputs, **work, **_sizes(store, "damaged", depth=1), **_abandoned_scratch(store)}
    return {name: size for name, size in sorted(found.items()) if name not in keep and _OURS.fullmatch(name)}


def remove_leftovers(store: Store, leftovers: dict[str, int], forgetting: list[Ledger]) -> None:
    for ledger in forgetting:
        ledger.forget()
    for leftover in leftovers:
        store.files.remove(f"{leftover}/receipt.json")  # first, so that a kill leaves no output with holes
        store.files.remove(leftover)
        Folder(store.root).remove(leftover)  # a bucket's local copy


def _sizes(store: Store, top: str, depth: int) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for name, size in store.files.sizes(top).items():
        sizes["/".join([top, *name.split("/")[:depth]])] += size
    return sizes


def _noted(ledger: Ledger) -> set[tuple[str, str]]:
    """What the study last built, and what it is building now."""
    entries = [(stage, ledger.entry(stage, key)) for stage in ledger.stages() for key in ledger.keys(stage)]
    return {(stage, address) for stage, entry in entries for address in (entry.built, entry.wanted) if address}


def _current(ledger: Ledger) -> set[tuple[str, str]]:
    """What the study file asks for today, if it can be read from here. It may have gone back to older settings."""
    try:
        pipeline = open_study(ledger.file, ledger.store.files.url)
    except CapprovError:
        return set()
    addresses = set()
    for name in pipeline.stages:
        with suppress(CapprovError):
            for key in pipeline.keys(name):
                with suppress(CapprovError):
                    addresses.add((name, pipeline.output(name, key).fingerprint))
    return addresses


def _abandoned_scratch(store: Store) -> dict[str, int]:
    """Another machine's lock may not show here, so a folder must also have lain untouched for a day."""
    found = {}
    for folder in (store.root / "tmp").glob("*@*"):
        with suppress(FileNotFoundError):
            stats = [path.stat() for path in [folder, *folder.rglob("*")]]
            if time.time() - max(stat.st_mtime for stat in stats) > _IDLE_SECONDS and not store.is_locked(folder.name):
                found[f"tmp/{folder.name}"] = sum(Folder(folder).sizes("").values())
    return found
