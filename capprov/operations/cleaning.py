"""Finds and removes what no study on a store needs any more."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from capprov.files.storage import Folder
from capprov.graph.graph import Graph
from capprov.messages import CapprovError, console, suggest
from capprov.operations.inputs import look, observed, quiet_unless_slow, read_only
from capprov.stages import all_stages, study_on
from capprov.store import Store
from capprov.store.ledger import Address, Ledger, all_ledgers

_MOST_FOLDERS = 2_000
_DEEPEST = 3
_OURS = re.compile(r"outputs/\w+/{0}|work/\w+-{0}|damaged/\w+-{0}-\w+|tmp/{0}@.+|refs/exact".format("[0-9a-f]{32}"))
"""The names that a store gives. The root may be a folder with an `outputs`, `work` or `tmp` of the user's own."""


def ledgers_named(store: Store, names: list[str]) -> list[Ledger]:
    """The ledgers of the studies with these names, or whose files once had these paths."""
    ledgers, chosen = list(all_ledgers(store)), list[Ledger]()
    for name in names:
        there = [ledger for ledger in ledgers if ledger.file == os.path.abspath(name)]
        own = [ledger for ledger in ledgers if ledger.name == name]
        own = own or [ledger for ledger in there if isinstance(_study_of(store, ledger), str)]
        if there and not own:
            raise CapprovError(f"{name} is still there. To forget its study, remove the file or give the study's name.")
        if not own:
            known = sorted({ledger.name for ledger in ledgers})
            raise CapprovError(f"no study named {name!r} has used this store. {suggest(name, known)}")
        chosen += own
    return chosen


def find_leftovers(store: Store, forgetting: list[Ledger], files: Collection[Path] = ()) -> dict[str, int]:
    """Bytes by folder, of unreferenced outputs and checkpoints, damaged outputs, and what killed jobs half wrote."""
    # Listed before the ledgers are read: a run notes an output before it writes it, so none can slip between.
    stored = {**_sizes(store, "outputs", depth=2), **_sizes(store, "work", depth=1)}
    view, ledgers = Store(store.files.url, read_only=True), list(all_ledgers(store))
    staying = {one: _study_of(view, one) for one in ledgers if all(one.folder != gone.folder for gone in forgetting)}
    lost = {ledger: cause for ledger, cause in staying.items() if isinstance(cause, str) and ledger.stages()}
    present = [graph for graph in staying.values() if isinstance(graph, Graph)]
    present += _other_studies(view, ledgers, forgetting, {graph.file for graph in present}, files)
    _announce(present, lost)
    keep = _folders(*map(Ledger.noted, staying), *map(_wanted_now, present), *map(Ledger.earlier, lost))
    if lost:  # what no ledger remembers may be theirs
        keep |= stored.keys() - _folders(*map(Ledger.noted, ledgers), *map(Ledger.earlier, ledgers))
    if staying or present:  # no ledger says who uses a cache, such as the classifiers' answers
        stages = {stage.name for stage in all_stages()}.union(*map(Ledger.stages, ledgers))
        keep |= {name for name in stored if name.startswith("outputs/") and name.split("/")[1] not in stages}
    if not any(name.startswith("outputs/exact_scores/") for name in keep):  # that stage remembers its scores there
        stored |= _sizes(store, "refs/exact", depth=0)
    stored |= {f"tmp/{folder.name}": sum(Folder(folder).sizes("").values()) for folder in store.abandoned_scratch()}
    stored |= _sizes(store, "damaged", depth=1)
    return {name: size for name, size in sorted(stored.items()) if name not in keep and _OURS.fullmatch(name)}


def remove_leftovers(store: Store, leftovers: dict[str, int], forgetting: list[Ledger]) -> None:
    for ledger in forgetting:
        ledger.forget()
    for leftover in leftovers:
        store.files.remove(f"{leftover}/receipt.json")  # first, so that a kill leaves no output with holes
        store.files.remove(leftover)
        store.files.remove(f"refs/verified/{leftover}.json")
        Folder(store.root).remove(leftover)  # a bucket's local copy


def _study_of(store: Store, ledger: Ledger) -> Graph | str:
    """The ledger's study as its file has it now, or why it cannot be had."""
    try:
        graph = study_on(store, ledger.file)
    except CapprovError as error:
        return str(error).splitlines()[0].rstrip(".")
    return graph if graph.study.name == ledger.name else f"{ledger.file} is now named {graph.study.name!r}"


def _other_studies(
    view: Store, ledgers: list[Ledger], forgetting: list[Ledger], seen: set[Path | None], files: Collection[Path]
) -> Iterator[Graph]:
    """The studies of `files`, and those near a ledger's file, the store or the working folder that share an input."""
    named = {Path(os.path.abspath(file)) for file in files}
    yield from (study_on(view, file) for file in sorted(named - seen))
    folders = {view.root.parent, Path.cwd(), *(Path(one.file).parent for one in ledgers if one.file)}
    given_up = {ledger.name for ledger in forgetting if isinstance(_study_of(view, ledger), Graph)}
    for file in sorted({file for folder in folders for file in _yaml_files(folder, view.root)} - seen - named):
        with suppress(CapprovError):  # some other YAML
            if (graph := study_on(view, file)).study.name not in given_up and any(observed(graph, graph.order())):
                yield graph


def _yaml_files(top: Path, root: Path) -> Iterator[Path]:
    """Nearest first, since a corpus or a home folder may hold more folders than are worth searching."""
    folders = [top]
    for folder in islice(folders, _MOST_FOLDERS):
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                path = Path(entry.path)
                if entry.name.lower().endswith((".yaml", ".yml")) and entry.is_file():
                    yield path
                elif entry.is_dir() and not entry.name.startswith(".") and path != root:
                    folders += [path] if len(path.parts) - len(top.parts) <= _DEEPEST else []


def _wanted_now(graph: Graph) -> set[Address]:
    """What a study file asks for, both with its inputs as they were last seen and with them as they are now."""
    addresses = set(_addresses(view := read_only(graph)))
    with quiet_unless_slow():
        for output in observed(view, view.order()):
            with suppress(CapprovError):
                view.adopt_observation(look(view, output.stage, output.key or "").seen)
    return addresses | set(_addresses(view))


def _addresses(graph: Graph) -> Iterator[Address]:
    for name in graph.stages:
        with suppress(CapprovError):
            for key in graph.possible_keys(name):
                with suppress(CapprovError):
                    yield name, graph.output(name, key).fingerprint


def _announce(present: list[Graph], lost: dict[Ledger, str]) -> None:
    kept = {f"{graph.study.name} ({graph.file or 'built in'})" for graph in present}
    kept |= {f"{ledger.name} (once {ledger.file})" for ledger in lost}
    console.print(f"Keeping what these studies use: {', '.join(sorted(kept)) or 'none'}.")
    for ledger, cause in lost.items():
        console.print(
            f"note: {cause}. So all that it ever built is kept. If it is gone for good, or has run from its new place, "
            f"add --forget {shlex.quote(ledger.file or ledger.name)}"
        )


def _sizes(store: Store, top: str, depth: int) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for name, size in store.files.sizes(top).items():
        sizes["/".join([top, *name.split("/")[:depth]])] += size
    return sizes


def _folders(*groups: set[Address]) -> set[str]:
    addresses = set[Address]().union(*groups)
    return {name for stage, one in addresses for name in (f"outputs/{stage}/{one}", f"work/{stage}-{one}")}
