"""The folder under `reports/` that belongs to a study file. Files that share a name each get their own."""

import os
from contextlib import suppress
from dataclasses import astuple, dataclass

from capprov.messages import console
from capprov.store.ledger import Ledger, slug
from capprov.store.recipes import fingerprint
from capprov.store.store import Output, Store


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
