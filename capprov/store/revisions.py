"""The commit of each Hub repository that a store's studies read. It stays until the user moves it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from urllib.parse import unquote

from capprov.files.hub import HubPath, is_commit, use_patient_client
from capprov.files.opening import explaining
from capprov.store.recipes import fingerprint
from capprov.store.store import Store


class Revisions:
    def __init__(self, store: Store, earlier: Mapping[str, str] | None = None) -> None:
        """`earlier` has the commits of the models that a study last used, which a release did not note as pins."""
        self.store, self._earlier = store, earlier or {}
        self.used: dict[HubPath, str] = {}
        """The commit given for each repository, by its name as written."""

    def commit(self, repository: HubPath, ask: Callable[[], str]) -> str:
        """`ask` gives the Hub's present commit, and is called only if there is no pin."""
        if repository.revision and is_commit(repository.revision):
            return self.used.setdefault(repository, repository.revision)
        note = self.store.read_ref(_ref(repository))
        pinned, moved = note if isinstance(note, list) and len(note) == 2 else (None, False)
        earlier = None if moved or repository.revision else self._earlier.get(repository.repository)
        commit = earlier or pinned or ask()
        if not pinned:
            self.store.write_ref(_ref(repository), [commit, False])
        return self.used.setdefault(repository, commit)

    def move(self, repository: HubPath, commit: str) -> None:
        self.store.write_ref(_ref(repository), [commit, True])

    def pinned_path(self, path: str) -> str:
        """An `hf://` path at its commit, and any other as it is."""
        if not (place := HubPath.parse(path)):
            return path
        repository = replace(place, inner="")
        return str(replace(place, revision=self.commit(repository, lambda: newest_commit(repository))))


def _ref(repository: HubPath) -> str:
    return f"revisions/{fingerprint([repository.kind, repository.repository, repository.revision or 'main'])}"


def moved_pins(store: Store) -> list[str]:
    notes = (store.read_ref(f"revisions/{name}") for name in store.list_refs("revisions"))
    return sorted(note[0] for note in notes if isinstance(note, list) and note[1:] == [True])


def newest_commit(repository: HubPath) -> str:
    use_patient_client()
    from huggingface_hub import repo_info
    from huggingface_hub.errors import RepositoryNotFoundError

    absent = f"the Hub has no {repository.kind} {repository.repository}. Set HF_TOKEN if it is private or gated."
    with explaining(f"cannot find the commit of {repository}", absent):
        try:
            revision = repository.revision and unquote(repository.revision)
            found = repo_info(repository.repository, revision=revision, repo_type=repository.kind, expand="sha")
        except RepositoryNotFoundError:
            raise FileNotFoundError from None
        return str(found.sha)
