"""What each study last built. `status` explains changes from it, and `clean` keeps what it names."""

import os
import re
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

from capprov.messages import console
from capprov.store.store import Output, Store, fingerprint

_UNPARTITIONED = "@"
Address = tuple[str, str]
"""A stage's name and a fingerprint."""


@dataclass(frozen=True)
class Entry:
    """One partition of one stage."""

    built: str | None = None
    """The fingerprint of its last output."""
    wanted: str | None = None
    """The fingerprint that was last tried."""
    failure: str | None = None
    """Why that try failed."""
    renewed: bool = False
    """False if an earlier release built it, and no run has looked at it since."""

    @property
    def fingerprints(self) -> set[str]:
        """A failed look at the inputs notes what it looked at, which is no address."""
        return {one for one in (self.built, self.wanted) if one and "/" not in one}


def slug(name: str) -> str:
    """A study's name as a file name. Names that differ stay different."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")
    return name if plain == name else f"{plain or 'study'}-{fingerprint(name)[:8]}"


class Ledger:
    """Each entry is a file of its own, so that jobs on many machines never write the same one."""

    def __init__(self, store: Store, name: str, file: str | None) -> None:
        """A study is its name and its file, so that a copy which keeps the name is still another study."""
        self.store, self.name, self.file = store, name, file
        self.folder = f"studies/{slug(name)}-{fingerprint(file)[:8]}"
        self._registered = False

    def _ref(self, stage: str, key: str) -> str:
        return f"{self.folder}/{stage}/{key or _UNPARTITIONED}"

    def entry(self, stage: str, key: str) -> Entry:
        note = self.store.read_ref(self._ref(stage, key))
        if not isinstance(note, dict):
            return Entry()
        return Entry(note.get("built"), note.get("wanted"), note.get("failure"), note.get("renewed", False))

    def update(self, stage: str, key: str, **changes: Any) -> None:
        before = self.entry(stage, key)
        if (after := replace(before, **changes)) != before:
            self._register()
            self._remember(stage, before.fingerprints - after.fingerprints)
            self.store.write_ref(self._ref(stage, key), asdict(after))

    def _register(self) -> None:
        if not self._registered:
            self.store.write_ref(self.folder, {"name": self.name, "file": self.file})
            self._registered = True

    def register_reader(self) -> None:
        """Tells `clean` of a file that reads results without having run, as a moved or copied one does."""
        if not self._registered and self.store.is_used and self.store.read_ref(self.folder) is None:
            self._register()

    def _remember(self, stage: str, fingerprints: set[str]) -> None:
        for one in fingerprints:
            self.store.write_ref(f"earlier/{self.folder}/{stage}/{one}", {})

    def noted(self) -> set[Address]:
        """What the study last built, and what it is building now."""
        entries = [(stage, self.entry(stage, key)) for stage in self.stages() for key in self.keys(stage)]
        return {(stage, one) for stage, entry in entries for one in entry.fingerprints}

    def earlier(self) -> set[Address]:
        """What it built before that, and may go back to."""
        names = (name.removesuffix(".json") for name in self.store.files.sizes(f"refs/earlier/{self.folder}"))
        return {(stage, one) for stage, _, one in (name.partition("/") for name in names)}

    def keys(self, stage: str) -> list[str]:
        names = [name for name in self.store.files.sizes(f"refs/{self.folder}/{stage}") if name.endswith(".json")]
        return [name.removesuffix(".json").removeprefix(_UNPARTITIONED) for name in names]

    def stages(self) -> set[str]:
        return {name.split("/")[0] for name in self.store.files.sizes(f"refs/{self.folder}")}

    def or_namesake(self) -> "Ledger":
        """If it is empty, that of another file with the study's name, since the file may have moved."""
        namesakes = () if self.stages() else (one for one in all_ledgers(self.store) if one.name == self.name)
        return next((one for one in namesakes if one.stages()), self)

    def keep_only(self, stage: str, keys: list[str]) -> None:
        """Drops the entries of partitions that the study no longer has."""
        for key in set(self.keys(stage)) - set(keys):
            self._remember(stage, self.entry(stage, key).fingerprints)
            self.store.files.remove(f"refs/{self._ref(stage, key)}.json")

    def forget(self) -> None:
        self.store.files.remove(f"refs/earlier/{self.folder}")
        self.store.files.remove(f"refs/{self.folder}")
        self.store.files.remove(f"refs/{self.folder}.json")


def all_ledgers(store: Store) -> list[Ledger]:
    names = [name for name in store.files.sizes("refs/studies") if name.endswith(".json")]
    ledgers = []
    for folder in sorted({name.split("/")[0] if "/" in name else name.removesuffix(".json") for name in names}):
        note = store.read_ref(f"studies/{folder}")
        note = note if isinstance(note, dict) else {}
        ledgers.append(Ledger(store, note.get("name", folder), note.get("file")))
        ledgers[-1].folder = f"studies/{folder}"  # holds even if the note is damaged
    return ledgers


@dataclass(frozen=True)
class _Owner:
    file: str | None
    """None for the built-in example."""
    from_root: str | None
    """The way to it from the store, which stays the same when the folder that holds both is moved."""

    @classmethod
    def of(cls, ledger: Ledger) -> "_Owner":
        return cls(ledger.file, os.path.relpath(ledger.file, ledger.store.root) if ledger.file else None)

    def place(self, store: Store) -> str | None:
        """Where the file is now, if it is in either place. The example is always there."""
        if not (self.file and self.from_root):
            return ""
        places = (os.path.normpath(store.root / self.from_root), self.file)
        return next((os.path.realpath(path) for path in places if os.path.isfile(path)), None)

    def own_folder(self, name: str) -> str:
        stem = os.path.splitext(os.path.basename(self.file or "example"))[0]
        return f"{slug(name)}.{slug(stem)[:60]}-{fingerprint(self.file)[:8]}"


def report_folder(ledger: Ledger, output: Output, page: str) -> str:
    """`reports/<name>` for the first file of a name, and for one that takes the place of a file that is gone."""
    store, usual, own = ledger.store, slug(ledger.name), _Owner.of(ledger)
    with store.lock(f"reports-{usual}"):
        owners = _read_owners(store, usual)
        here = own.place(store)
        held = (folder for folder, one in owners.items() if one == own or (here and one.place(store) == here))
        if not (folder := next(held, "")):
            first, folder = owners.get(usual), usual
            if first and first.place(store) is not None:
                folder = own.own_folder(ledger.name)
                console.print(
                    f"note: {first.file or 'the built-in example'} is also named {ledger.name!r}, and keeps "
                    f"reports/{usual}/. The report of this file goes to reports/{folder}/."
                )
            elif first and store.files.read(f"reports/{usual}/{page}") != output.file(page).read_bytes():
                owners[aside := first.own_folder(ledger.name)] = first
                store.files.remove(f"reports/{aside}")
                store.files.move(f"reports/{usual}", f"reports/{aside}")
                console.print(f"note: {first.file} is no longer there. Its report has moved to reports/{aside}/.")
        store.write_ref(f"reports/{usual}", {name: astuple(one) for name, one in (owners | {folder: own}).items()})
    return f"reports/{folder}"


def _read_owners(store: Store, usual: str) -> dict[str, _Owner]:
    with suppress(AttributeError, TypeError):  # absent or damaged
        return {folder: _Owner(*owner) for folder, owner in store.read_ref(f"reports/{usual}").items()}
    return {}
