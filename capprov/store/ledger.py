"""What each study last built. `status` explains changes from it, and `clean` keeps what it names."""

import re
from dataclasses import asdict, dataclass, replace

from capprov.store.recipes import fingerprint
from capprov.store.store import Store

_UNPARTITIONED = "@"


@dataclass(frozen=True)
class Entry:
    """One partition of one stage."""

    built: str | None = None
    """The fingerprint of its last output."""
    wanted: str | None = None
    """The fingerprint that was last tried."""
    failure: str | None = None
    """Why that try failed."""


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
        return Entry(note.get("built"), note.get("wanted"), note.get("failure"))

    def update(self, stage: str, key: str, **changes: str | None) -> None:
        before = self.entry(stage, key)
        if (after := replace(before, **changes)) != before:
            if not self._registered:
                self.store.write_ref(self.folder, {"name": self.name, "file": self.file})
                self._registered = True
            self.store.write_ref(self._ref(stage, key), asdict(after))

    def keys(self, stage: str) -> list[str]:
        names = [name for name in self.store.files.sizes(f"refs/{self.folder}/{stage}") if name.endswith(".json")]
        return [name.removesuffix(".json").removeprefix(_UNPARTITIONED) for name in names]

    def stages(self) -> set[str]:
        return {name.split("/")[0] for name in self.store.files.sizes(f"refs/{self.folder}")}

    def keep_only(self, stage: str, keys: list[str]) -> None:
        """Drops the entries of partitions that the study no longer has."""
        for key in set(self.keys(stage)) - set(keys):
            self.store.files.remove(f"refs/{self._ref(stage, key)}.json")

    def forget(self) -> None:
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
