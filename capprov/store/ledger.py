"""What each study last built. `status` explains changes from it, and `clean` keeps what it names."""

import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from capprov.messages import console
from capprov.store.recipes import fingerprint
from capprov.store.store import Output, Store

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
        """The addresses that the entry names. A failed look at the inputs notes a path instead, which is left out."""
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
        note = note if isinstance(note, dict) else {}
        return Entry(note.get("built"), note.get("wanted"), note.get("failure"), note.get("renewed", False))

    def last_output(self, stage: str, key: str = "") -> Output | None:
        """What the study last built for this partition, if the store still has it."""
        address = self.entry(stage, key).built or ""
        receipt = self.store.read_receipt(stage, address) if address else None
        return Output(self.store, stage, key or None, receipt["recipe"], address) if receipt else None

    def released_output(self, stage: str, key: str) -> Output | None:
        """What an earlier release last built for this partition, if no run has renewed it."""
        return None if self.entry(stage, key).renewed else self.last_output(stage, key)

    def update(self, stage: str, key: str, **changes: Any) -> None:
        before = self.entry(stage, key)
        if (after := replace(before, **changes)) != before:
            self.register()
            self._remember(stage, before.fingerprints - after.fingerprints)
            self.store.write_ref(self._ref(stage, key), asdict(after))

    def register(self) -> None:
        """Tells `clean` about the study's file. Reading results does so too, since a copied file may never run."""
        if not self._registered and self.store.read_ref(self.folder) is None:
            self.store.write_ref(self.folder, {"name": self.name, "file": self.file})
        self._registered = True

    def _remember(self, stage: str, fingerprints: set[str]) -> None:
        for one in fingerprints:
            self.store.write_ref(f"earlier/{self.folder}/{stage}/{one}", {})

    def noted(self) -> set[Address]:
        """What the study last built, and what it is building now."""
        entries = [(stage, self.entry(stage, key)) for stage in self.stages() for key in self.keys(stage)]
        return {(stage, one) for stage, entry in entries for one in entry.fingerprints}

    def earlier(self) -> set[Address]:
        """What the study built before that, and may go back to."""
        names = self.store.list_refs(f"earlier/{self.folder}")
        return {(stage, one) for stage, _, one in (name.partition("/") for name in names)}

    def keys(self, stage: str) -> list[str]:
        return [name.removeprefix(_UNPARTITIONED) for name in self.store.list_refs(f"{self.folder}/{stage}")]

    def stages(self) -> set[str]:
        return {name.split("/")[0] for name in self.store.list_refs(self.folder)}

    def or_namesake(self) -> "Ledger":
        """This ledger, or if it is empty that of another file with the study's name, since the file may have moved."""
        namesakes = () if self.stages() else (one for one in all_ledgers(self.store) if one.name == self.name)
        return next((one for one in namesakes if one.stages()), self)

    def keep_only(self, stage: str, keys: list[str]) -> None:
        """Drops the entries of partitions that the study no longer has."""
        for key in set(self.keys(stage)) - set(keys):
            self._remember(stage, self.entry(stage, key).fingerprints)
            self.store.files.remove(f"refs/{self._ref(stage, key)}.json")

    def forget(self) -> None:
        for name in (f"earlier/{self.folder}", self.folder, f"{self.folder}.json"):
            self.store.files.remove(f"refs/{name}")


def all_ledgers(store: Store) -> Iterator[Ledger]:
    for folder in sorted({name.split("/")[0] for name in store.list_refs("studies")}):
        note = note if isinstance(note := store.read_ref(f"studies/{folder}"), dict) else {}
        ledger = Ledger(store, note.get("name", folder), note.get("file"))
        ledger.folder = f"studies/{folder}"  # holds even if the note is damaged
        yield ledger


def report_folder(ledger: Ledger, output: Output, page: str) -> str:
    """The folder for a study's report: `reports/<name>`, unless another file of that name has it and still exists."""
    store, usual = ledger.store, slug(ledger.name)
    # The path from the store stays the same when the folder that holds both is moved.
    own = [ledger.file, ledger.file and os.path.relpath(ledger.file, store.root)]

    def present_path(file: str | None, from_root: str | None) -> str | None:
        paths = (os.path.normpath(store.root / (from_root or "")), file or "")
        return next((os.path.realpath(path) for path in paths if os.path.isfile(path)), None) if file else "built in"

    def folder_of(file: str | None) -> str:
        return f"{usual}.{slug(Path(file or 'example').stem)[:60]}-{fingerprint(file)[:8]}"

    with store.lock(f"reports-{usual}"):
        owners, here = store.read_ref(f"reports/{usual}") or {}, present_path(*own)
        held = (folder for folder, one in owners.items() if one == own or (here and present_path(*one) == here))
        if not (folder := next(held, "")):
            first, folder = owners.get(usual), usual
            if first and present_path(*first):
                folder = folder_of(ledger.file)
                console.print(
                    f"note: {first[0] or 'the built-in example'} is also named {ledger.name!r}, and keeps "
                    f"reports/{usual}/. The report of this file goes to reports/{folder}/."
                )
            elif first and not (store.files.read(f"reports/{usual}/{page}") or b"").startswith(
                output.file(page).read_bytes()
            ):
                owners[aside := folder_of(first[0])] = first
                store.files.remove(f"reports/{aside}")
                store.files.move(f"reports/{usual}", f"reports/{aside}")
                console.print(f"note: {first[0]} is no longer there. Its report has moved to reports/{aside}/.")
        store.write_ref(f"reports/{usual}", owners | {folder: own})
    return f"reports/{folder}"
