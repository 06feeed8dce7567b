"""Pinning a model, so that every step loads the same one. Importing this imports no torch."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from capprov.files.hub import HubPath, is_commit, use_patient_client
from capprov.files.storage import Unreachable, explaining_full_disk
from capprov.messages import CapprovError, progress, quiet_libraries
from capprov.models.rotary import short_length

if TYPE_CHECKING:
    from capprov.files.opening import Digests
    from capprov.store import Store
    from capprov.store.revisions import Revisions

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
_MODEL_FILES = (
    "*config.json", "*Pooling/config.json", "modules.json", "*.py",
    *WEIGHT_FILES, "adapter_model.bin", "*.index.json",
    "tokenizer*", "*tokens*.json", "vocab*", "merges.txt", "*.model", "*.tiktoken", "chat_template*",
)  # fmt: skip
"""All that loading may read. Stores are addressed by these files, so the list must go on matching the same ones."""
_NOTES = re.compile(r".*(\.(md|rst|pdf|log|html|png|bak|old|orig)|~)|(?!vocab\.txt|merges\.txt).*\.txt", re.IGNORECASE)
_ONLY_FOR_OWN_CODE = re.compile(r".*\.py|(?!(generation|tokenizer|adapter|sentence_bert)_config)[^/]+config\.json")


def decides_the_model(name: str) -> bool:
    """Whether loading may read the file at this path within the model's folder."""
    patterns = (pattern for pattern in _MODEL_FILES if pattern.count("/") == name.count("/"))
    return any(fnmatchcase(name, pattern) for pattern in patterns) and not _NOTES.fullmatch(name)


@cache
def _digests() -> Digests:
    from capprov.files.opening import Digests

    return Digests()


@contextmanager
def remembering_digests(store: Store) -> Iterator[None]:
    """Spares later commands from reading unchanged weights again."""
    stored, known = store.read_ref("digests/models") or {}, _digests().known
    known |= stored | known
    yield
    if known != stored:
        store.write_ref("digests/models", known)


def folder_digests(folder: Path, runs_own_code: bool) -> tuple[str, str]:
    """The digest of all files that look like a model's, and that without notes, scripts and trainers' settings."""
    from capprov.store import fingerprint

    sizes = {path: path.stat().st_size for pattern in _MODEL_FILES for path in folder.glob(pattern) if path.is_file()}
    digests = {}
    with progress(f"Checking {folder.name}", sum(sizes.values()) / 1e6, "MB") as advance:
        for path, size in sizes.items():
            digests[path.relative_to(folder).as_posix()] = _digests().local(path)
            advance(size / 1e6)
    unread = [_NOTES] if runs_own_code else [_NOTES, _ONLY_FOR_OWN_CODE]
    read = {name: digest for name, digest in digests.items() if not any(kind.fullmatch(name) for kind in unread)}
    return fingerprint(digests), fingerprint(read)


class PinnedCommitGone(CapprovError):
    """The Hub does not give a model at the commit that the store remembers."""


@dataclass(frozen=True)
class ModelPin:
    """A model that cannot change: a Hub id and commit, or a folder and the digest of its files."""

    name: str
    revision: str
    trust_remote_code: bool = False
    without_notes: str = ""
    """The digest of the files that loading reads, where `revision` covers others too. The store remembers it."""
    has_adapter: bool = False
    base: ModelPin | None = None
    """An adapter's model, unless that lies beside it."""
    short_length: int = 0
    """Texts longer than this have other rotary positions. 0 for most models."""

    def as_json(self) -> dict[str, Any]:
        """Without the later fields at their defaults, so that a plain model's pin keeps its address."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values |= {"base": self.base and self.base.as_json(), "without_notes": ""}
        return {name: value for name, value in values.items() if value or name == "trust_remote_code"}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> ModelPin:
        return replace(cls(**values), base=cls.from_json(values["base"]) if "base" in values else None)

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.name)

    @property
    def commit(self) -> str | None:
        return None if self.is_local else self.revision

    @property
    def fingerprint(self) -> str:
        """What a recipe holds. A folder may move without changing it."""
        own = f"{'folder' if self.is_local else self.name}@{self.revision}"
        return f"{own} merged into {self.base.fingerprint if self.base else 'itself'}" if self.has_adapter else own

    def reading(self, tokens: float) -> str:
        """The fingerprint, for texts of up to this many tokens. Release 5f8daaf gave a short text the positions of a
        long one beside it, so where both can occur its results must not be found."""
        return f"{self.fingerprint} by own length" if 0 < self.short_length < tokens else self.fingerprint

    @property
    def adapters(self) -> list[ModelPin]:
        """In the order in which they are merged."""
        return [*(self.base.adapters if self.base else ()), self] if self.has_adapter else []

    @property
    def root(self) -> ModelPin:
        """The model under all adapters."""
        return self.base.root if self.base else self

    @property
    def tokenizer_source(self) -> ModelPin:
        """An adapter without a tokenizer of its own has that of its base."""
        return self.base.tokenizer_source if self.base and not self.file("tokenizer_config.json") else self

    def file(self, name: str) -> Path | None:
        if self.is_local:
            return path if (path := Path(self.name, name)).is_file() else None
        return _hub_file(self.name, self.revision, name)

    def load(self, auto_class: Any, **options: Any) -> Any:
        """Calls `from_pretrained` of a transformers class at this revision. An adapter gives its base's, unmerged."""
        quiet_libraries()
        if not self.is_local:
            use_patient_client()
            options["revision"] = self.revision
        elif {self.revision, self.without_notes}.isdisjoint(folder_digests(Path(self.name), self.trust_remote_code)):
            raise CapprovError(f"the files of the model {self.name} changed after it was pinned. Run the study again.")
        if self.base and not (auto_class.__name__ == "AutoTokenizer" and self.tokenizer_source is self):
            return self.base.load(auto_class, **{key: value for key, value in options.items() if key != "revision"})
        if self.has_adapter and auto_class.__name__.startswith("AutoModel"):
            options["adapter_kwargs"] = {"subfolder": "none"}  # or transformers finds the adapter, and attaches it
        try:
            return auto_class.from_pretrained(self.name, trust_remote_code=self.trust_remote_code, **options)
        except (MemoryError, Unreachable):
            raise
        except Exception as error:  # a malformed file can raise anything, and tokenizers raises a bare Exception
            cause = f"a file lacks the key {error}" if isinstance(error, KeyError) else shorten(str(error), 400)
            raise CapprovError(f"cannot load the model {self.name} ({auto_class.__name__}): {cause}") from None


def pin_model(
    name: str, trust_remote_code: bool = False, adapters: tuple[str, ...] = (), revisions: Revisions | None = None
) -> ModelPin:
    """Resolves a folder, a Hub id or `id@revision`. Without a network, the Hub's local cache answers.

    `adapters` are those that led here. With `revisions`, a Hub model keeps the commit that it first had.
    """
    if os.path.isabs(name):
        pin = _pin_folder(Path(name), trust_remote_code)
    else:
        pin = ModelPin(name.partition("@")[0], _pinned_commit(name, revisions), trust_remote_code)
    adapter, config = pin.file(_ADAPTER_CONFIG), pin.file(_CONFIG)
    beside = config and pin.is_local and any(_own_weights(Path(name), pattern) for pattern in WEIGHT_FILES)
    if beside or not adapter:
        return replace(pin, has_adapter=bool(adapter), short_length=short_length(_read_json(config)))
    settings = _read_json(adapter)
    written = settings.get("base_model_name_or_path")
    if not isinstance(written, str) or not written or pin.name in adapters:
        raise CapprovError(
            f"{name} is an adapter, and base_model_name_or_path in its {_ADAPTER_CONFIG} does not lead to a model"
        )
    found = _base_folder(Path(name), written) if pin.is_local else None
    if not found and settings.get("revision"):
        written += f"@{settings['revision']}"
    try:
        base = pin_model(found or written, trust_remote_code, (*adapters, pin.name), revisions)
    except CapprovError as error:
        raise type(error)(f"the base model that the {_ADAPTER_CONFIG} of {name} names: {error}") from None
    return replace(pin, has_adapter=True, base=base, short_length=base.short_length)


def _base_folder(adapter: Path, written: str) -> str | None:
    """A trainer writes the path as it was given, so it may start from the adapter's folder or any above."""
    above = [adapter, *adapter.parents]
    if os.path.isabs(written) or written.startswith(".."):
        starts, above = [adapter] if _is_model_folder(adapter / written) else above, []
    else:
        starts = above  # a folder that holds the adapter is a trainer's output, which is often named after the base
    near = {Path(os.path.normpath(start / written)) for start in starts}.difference(above)
    if len(found := sorted(map(str, filter(_is_model_folder, near)))) > 1:
        raise CapprovError(
            f"the base model of {adapter} may be {' or '.join(found)}. Write its whole path as "
            f"base_model_name_or_path in {_ADAPTER_CONFIG}."
        )
    return found[0] if found else None


def _own_weights(folder: Path, pattern: str) -> bool:
    return any(not path.name.startswith("adapter_") for path in folder.glob(pattern))


def _is_model_folder(folder: Path) -> bool:
    return (folder / _CONFIG).is_file() or (folder / _ADAPTER_CONFIG).is_file()


def _read_json(path: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (TypeError, ValueError) as error:
        raise CapprovError(f"{path} is not a JSON object: {error}") from None


def _pin_folder(folder: Path, trust_remote_code: bool) -> ModelPin:
    if not _is_model_folder(folder):
        raise CapprovError(f"{folder} is not a model folder: it has no {_CONFIG}")
    for weights in folder.glob("*.safetensors"):
        try:
            safe_open(weights, "numpy")
        except SafetensorError as error:
            raise CapprovError(f"{weights} is damaged or cut off: {error}") from None
    whole, without_notes = folder_digests(folder, trust_remote_code)
    return ModelPin(str(folder), whole, trust_remote_code, without_notes if without_notes != whole else "")


def _pinned_commit(name: str, revisions: Revisions | None) -> str:
    repository, _, revision = name.partition("@")
    if revisions is None:
        return _hub_commit(name)
    commit = revisions.commit(HubPath("model", repository, revision or None), lambda: _hub_commit(name))
    try:
        return _hub_commit(f"{repository}@{commit}")
    except CapprovError as error:
        if is_commit(revision) or isinstance(error, Unreachable):
            raise
        raise PinnedCommitGone(f"{error} If that commit is gone, `capprov pins --update` moves the pin.") from None


def _hub_commit(name: str) -> str:
    use_patient_client()
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")
    causes = []
    for file in (_CONFIG, _ADAPTER_CONFIG):
        try:
            path = Path(hf_hub_download(repository, file, revision=revision or None))
            return path.parent.name  # .../snapshots/<commit>/config.json
        except (OSError, ValueError) as error:
            causes.append(str(error.__cause__ or error).strip().splitlines()[0])
    raise CapprovError(
        f"unknown model {name!r}: it is not a folder, and the Hugging Face Hub did not give it ({causes[0]}). "
        "Check the name, and set HF_TOKEN if it is private or gated."
    )


def _hub_file(repository: str, commit: str, name: str) -> Path | None:
    use_patient_client()
    import httpx2
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError

    if known := try_to_load_from_cache(repository, name, revision=commit):  # it also knows of files that are absent
        return Path(known) if isinstance(known, str) else None
    try:
        with explaining_full_disk(Path(constants.HF_HUB_CACHE)):
            return Path(hf_hub_download(repository, name, revision=commit))
    except (OSError, httpx2.TransportError) as error:
        answer = next((one.response for one in (error, error.__cause__) if isinstance(one, HfHubHTTPError)), None)
        if isinstance(error, httpx2.TransportError) or (answer is not None and answer.status_code >= 500):
            raise Unreachable(f"the download of {name} of {repository} failed: {error}. Run again.") from None
        if answer is not None and answer.status_code in (401, 403):
            raise CapprovError(f"the Hub refuses {name} of {repository}. Set HF_TOKEN if it is gated.") from None
        return None
