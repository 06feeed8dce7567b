"""The recipe-addressed store.

store.json                        the format version
outputs/<stage>/<fingerprint>/    an output's files and its receipt.json; never changed once there
refs/                             small notes that may change, such as the latest listing of a corpus
work/<stage>-<fingerprint>/       checkpoints of an unfinished output
tmp/                              outputs being written
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from capprov.errors import CapprovError, NotBuilt
from capprov.recipes import file_digest

FORMAT_VERSION = 1
RECEIPT = "receipt.json"


class DamagedOutput(CapprovError):
    """A stored file differs from its receipt."""


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Gives a temporary name that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield temporary
        _sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def describe_files(folder: Path) -> dict[str, dict[str, Any]]:
    return {
        path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "sha256": file_digest(path)}
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


def table_files(names: list[str], table: str) -> list[str]:
    """A table is `<table>.parquet`, or several `<table>/*.parquet`."""
    return [n for n in names if n == f"{table}.parquet" or (n.startswith(f"{table}/") and n.endswith(".parquet"))]


class Store:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser().absolute()
        marker = self.root / "store.json"
        if marker.exists():
            _require_known_format(marker, json.loads(marker.read_text())["format"])

    def read_ref(self, name: str) -> Any:
        path = self.root / "refs" / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def write_ref(self, name: str, value: Any) -> None:
        with atomic_file(self.root / "refs" / f"{name}.json") as temporary:
            temporary.write_text(json.dumps(value))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty local folder that is gone after the block."""
        if not (self.root / "store.json").exists():
            with atomic_file(self.root / "store.json") as temporary:
                temporary.write_text(json.dumps({"format": FORMAT_VERSION}))
        folder = self.root / "tmp" / uuid.uuid4().hex
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, output: "Output", folder: Path, notes: dict[str, Any]) -> None:
        """Moves a finished scratch folder to its address. Of two racing writers the first wins."""
        files = describe_files(folder)
        receipt = {
            "format": FORMAT_VERSION,
            "stage": output.stage,
            "recipe": output.recipe,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "files": files,
            **notes,
        }
        (folder / RECEIPT).write_text(json.dumps(receipt, indent=1))
        for name in [*files, RECEIPT]:
            _sync(folder / name)
        output.location.parent.mkdir(parents=True, exist_ok=True)
        try:
            folder.rename(output.location)
        except OSError:
            if not output.exists:
                raise
        output.checkpoints.clear()


def _require_known_format(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise CapprovError(
            f"{path}: the store has format {version}, and this capprov reads up to {FORMAT_VERSION}. "
            "Upgrade capprov, or use another --root."
        )


@dataclass(frozen=True)
class Checkpoints:
    """Named files that outlive a killed job and go when its output is published."""

    folder: Path

    @contextmanager
    def saving(self, name: str) -> Iterator[Path]:
        """Gives a local path to write; the checkpoint is replaced atomically when the block ends."""
        with atomic_file(self.folder / name) as temporary:
            yield temporary

    def load(self, name: str) -> Path | None:
        path = self.folder / name
        return path if path.exists() else None

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


class Output:
    """The address of one stage's result for one partition. It need not exist yet."""

    def __init__(self, store: Store, stage: str, key: str | None, recipe: Any, fingerprint: str) -> None:
        self.store, self.stage, self.key, self.recipe, self.fingerprint = store, stage, key, recipe, fingerprint
        self.location = store.root / "outputs" / stage / fingerprint
        self.checkpoints = Checkpoints(store.root / "work" / f"{stage}-{fingerprint}")
        self._verified: set[str] = set()

    @property
    def exists(self) -> bool:
        return (self.location / RECEIPT).exists()

    @cached_property
    def receipt(self) -> dict[str, Any]:
        if not self.exists:
            raise NotBuilt(self.stage, self.key)
        receipt: dict[str, Any] = json.loads((self.location / RECEIPT).read_text())
        _require_known_format(self.location, receipt["format"])
        return receipt

    @property
    def facts(self) -> dict[str, Any]:
        """What the stage's `build` returned."""
        return self.receipt["facts"]

    @property
    def names(self) -> list[str]:
        return list(self.receipt["files"])

    def file(self, name: str) -> Path:
        """A local path to one file, checked against its digest."""
        path = self.location / name
        if name not in self._verified:
            expected = self.receipt["files"][name]["sha256"]
            if not path.is_file() or file_digest(path) != expected:
                raise DamagedOutput(f"{path} is damaged: it differs from the file that was published.")
            self._verified.add(name)
        return path

    def folder(self, name: str = "") -> Path:
        """A local path to a folder of the output, with all its files checked."""
        for file in self.names:
            if not name or file.startswith(f"{name}/"):
                self.file(file)
        return self.location / name

    def table_files(self, table: str) -> list[Path]:
        return [self.file(name) for name in table_files(self.names, table)]

    def table(self, table: str, columns: list[str] | None = None) -> pa.Table:
        return pa.concat_tables(pq.ParquetFile(path).read(columns) for path in self.table_files(table))
