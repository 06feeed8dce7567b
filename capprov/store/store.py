"""The recipe-addressed store, in a folder or an S3 bucket.

store.json                        the format version
outputs/<stage>/<fingerprint>/    an output's files and its receipt.json; never changed once there
refs/                             small notes that may change, such as what each study last built
work/<stage>-<fingerprint>/       checkpoints of an unfinished output
damaged/                          outputs that no longer match their receipts
reports/<study>/                  a copy of each study file's latest report
tmp/, locks/, dagster/            outputs being written, who writes them, and the local Dagster instance

A bucket has no atomic rename. There each writer uploads to a subfolder of its own, and the receipt, written last,
names that subfolder. Stages see local copies under `Store.root`, which also holds the last line's folders.
"""

import json
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from threading import Event, Thread
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout

from capprov.files.opening import Digests, file_digest
from capprov.files.storage import Bucket, Folder, sync
from capprov.messages import CapprovError, NotBuilt, WiringError, console, suggest
from capprov.schemas import read_columns
from capprov.store.cache import Cache
from capprov.store.checkpoints import Checkpoints
from capprov.store.recipes import fingerprint

FORMAT_VERSION = 1
RECEIPT = "receipt.json"
_SMALL_FILE_BYTES = 16 * 2**20
_HEARTBEAT_SECONDS = 60
_DEAD_SECONDS = 15 * 60


class DamagedOutput(CapprovError):
    """A stored file differs from its receipt."""


def table_files(names: list[str], table: str) -> list[str]:
    """A table is `<table>.parquet`, or several `<table>/*.parquet`."""
    return [n for n in names if n == f"{table}.parquet" or (n.startswith(f"{table}/") and n.endswith(".parquet"))]


def _parse(data: bytes | None) -> Any:
    try:
        return json.loads(data or b"null")
    except ValueError:
        return None


def _keep_touching(folder: Path, over: Event) -> None:
    while not over.wait(_HEARTBEAT_SECONDS):
        with suppress(OSError):
            os.utime(folder)


class Store:
    def __init__(self, root: str | Path, read_only: bool = False) -> None:
        """A read-only store keeps new refs in memory, and leaves damaged outputs where they are."""
        self.read_only = read_only
        self.bucket: Bucket | None = None
        if str(root).startswith("s3://"):
            self.bucket = Bucket(str(root))
            cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "capprov"
            root = cache / fingerprint([os.environ.get("AWS_ENDPOINT_URL"), self.bucket.url])[:16]
        elif "://" in str(root):
            raise CapprovError(f"{root}: the root must be a folder or an s3:// URL")
        self.root = Path(os.path.abspath(os.path.expanduser(root)))
        if self.root.exists() and not self.root.is_dir():
            raise CapprovError(f"{self.root}: the root must be a folder, and this is a file")
        self.files: Folder | Bucket = self.bucket or Folder(self.root)
        self.cache = Cache(self.root) if self.bucket else None
        self._unsaved_refs: dict[str, Any] = {}
        self.digests = Digests()
        self._is_marked = self.is_used

    @property
    def is_used(self) -> bool:
        """Whether anything has been written here. Raises if that was in a format that this version cannot read."""
        data = self.files.read(name := "store.json")
        if data is not None and not self._has_format(_parse(data), name):
            raise CapprovError(f"{self.files.url}/{name} does not give the store's format. If damaged, delete it.")
        return data is not None

    def _has_format(self, note: Any, name: str) -> bool:
        version = note.get("format") if isinstance(note, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise CapprovError(
                f"{self.files.url}/{name}: the store has format {version}, and this capprov reads up to "
                f"{FORMAT_VERSION}. Upgrade capprov, or use another --root."
            )
        return isinstance(version, int)

    def _mark(self) -> None:
        if not self._is_marked:
            self.files.write("store.json", json.dumps({"format": FORMAT_VERSION}).encode())
            self._is_marked = True

    def read_ref(self, name: str) -> Any:
        """None if there is no such note. One that is damaged counts as absent, since all can be made again."""
        if name in self._unsaved_refs:
            return self._unsaved_refs[name]
        return _parse(self.files.read(f"refs/{name}.json"))

    def write_ref(self, name: str, value: Any) -> None:
        if self.read_only:
            self._unsaved_refs[name] = value
        else:
            self._mark()
            self.files.write(f"refs/{name}.json", json.dumps(value).encode())

    def list_refs(self, folder: str) -> list[str]:
        """The names of the notes below a folder of `refs/`, from there."""
        return [name.removesuffix(".json") for name in self.files.sizes(f"refs/{folder}") if name.endswith(".json")]

    def read_receipt(self, stage: str, address: str) -> dict[str, Any] | None:
        """The receipt of the output at an address, or None if it is absent or damaged."""
        receipt = _parse(self.files.read(name := f"outputs/{stage}/{address}/{RECEIPT}"))
        is_whole = self._has_format(receipt, name) and receipt.pop("checksum", None) == fingerprint(receipt)
        return receipt if is_whole else None

    def lock(self, name: str) -> FileLock:
        """A lock that the system frees when its holder dies."""
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.root / "locks" / name)

    def is_locked(self, name: str) -> bool:
        try:
            with self.lock(name).acquire(timeout=0):
                return False
        except Timeout:
            return True

    @contextmanager
    def building(self, output: "Output") -> Iterator[None]:
        """Lets one run at a time work on an output, so that two neither pay twice nor share checkpoints."""
        name = f"{output.stage}-{output.fingerprint}"
        if self.is_locked(name):
            console.print(f"Waiting for another run that is building {output}.")
        with self.lock(name):
            yield

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty local folder that is gone after the block."""
        self._mark()
        for abandoned in self.abandoned_scratch():
            self._remove_scratch(abandoned)
        name = f"{uuid.uuid4().hex}@{socket.gethostname()}"
        folder, over = self.root / "tmp" / name, Event()
        try:
            with self.lock(name):
                folder.mkdir(parents=True)
                Thread(target=_keep_touching, args=(folder, over), daemon=True).start()
                yield folder
        finally:
            over.set()
            self._remove_scratch(folder)

    def abandoned_scratch(self) -> Iterator[Path]:
        """What killed jobs left. Not every volume shares locks, so another host's folder must also be untouched."""
        for folder in (self.root / "tmp").glob("*@*"):
            with suppress(FileNotFoundError):
                name, _, host = folder.name.partition("@")
                is_silent = re.fullmatch(r"[0-9a-f]{32}", name) and time.time() - folder.stat().st_mtime > _DEAD_SECONDS
                if (host == socket.gethostname() or is_silent) and not self.is_locked(folder.name):
                    yield folder

    def release_copies(self) -> None:
        """Lets a bucket's cache drop the files that this store has handed out so far."""
        if self.cache:
            self.cache.release()

    def _remove_scratch(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        (self.root / "locks" / folder.name).unlink(missing_ok=True)

    def publish(self, output: "Output", folder: Path, notes: dict[str, Any]) -> None:
        """Moves a finished scratch folder to its address. Of two racing writers the first wins."""
        files = dict(sorted(Folder(folder).sizes("").items(), key=lambda file: Path(file[0])))
        receipt = {
            "format": FORMAT_VERSION,
            "stage": output.stage,
            "recipe": output.recipe,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "files": {name: {"bytes": files[name], "sha256": file_digest(folder / name)} for name in files},
            **({"folder": uuid.uuid4().hex} if self.bucket else {}),
            **notes,
        }
        data = json.dumps({**receipt, "checksum": fingerprint(receipt)}, indent=1).encode()
        if self.bucket:
            self._upload(self.bucket, output, folder, receipt, data)
        else:
            (folder / RECEIPT).write_bytes(data)
            for name in [*files, RECEIPT]:
                sync(folder / name)
            if output.location.exists() and not output.exists:
                self.set_aside(output)
            output.location.parent.mkdir(parents=True, exist_ok=True)
            try:
                folder.rename(output.location)
            except OSError:
                if not output.exists:
                    raise
        output.checkpoints.clear()

    def _upload(self, bucket: Bucket, output: "Output", folder: Path, receipt: dict[str, Any], data: bytes) -> None:
        if bucket.read(f"{output.prefix}/{RECEIPT}") is not None and not output.exists:
            self.set_aside(output)
        for name in receipt["files"]:
            bucket.upload(folder / name, f"{output.prefix}/{receipt['folder']}/{name}")
        bucket.create(f"{output.prefix}/{RECEIPT}", data)
        if output.exists and output.receipt.get("folder") != receipt["folder"]:
            bucket.remove(f"{output.prefix}/{receipt['folder']}")
            return
        assert self.cache
        self.cache.hold(output.prefix)
        self.cache.make_room(sum(file["bytes"] for file in receipt["files"].values()))
        output.location.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # only spares a download
            folder.rename(output.location)

    def set_aside(self, output: "Output") -> None:
        self.files.move(output.prefix, f"damaged/{output.stage}-{output.fingerprint}-{uuid.uuid4().hex[:8]}")


class Output:
    """The address of one stage's result for one partition. It need not exist yet."""

    def __init__(self, store: Store, stage: str, key: str | None, recipe: Any, fingerprint: str) -> None:
        self.store, self.stage, self.key, self.recipe, self.fingerprint = store, stage, key, recipe, fingerprint
        self.prefix = f"outputs/{stage}/{fingerprint}"
        self.location = store.root / self.prefix
        work = f"work/{stage}-{fingerprint}"
        self.checkpoints = Checkpoints(store.root / work, store.bucket, work if store.bucket else ".")
        self._receipt: dict[str, Any] | None = None

    def __str__(self) -> str:
        return self.stage if self.key is None else f"{self.stage}[{self.key}]"

    @property
    def exists(self) -> bool:
        self._receipt = self.store.read_receipt(self.stage, self.fingerprint)
        return self._receipt is not None

    @property
    def receipt(self) -> dict[str, Any]:
        if self._receipt is None and not self._is_published():
            raise NotBuilt(self.stage, self.key)
        return self._receipt or {}

    def _is_published(self) -> bool:
        """Like `exists`, but raises if the receipt is there and damaged."""
        if not self.exists and self.store.files.read(f"{self.prefix}/{RECEIPT}") is not None and not self.exists:
            raise self._damaged(RECEIPT)  # `exists` is asked twice, since another run may publish at any moment
        return self._receipt is not None

    @property
    def facts(self) -> dict[str, Any]:
        """What the stage's `build` returned."""
        return self.receipt["facts"]

    @property
    def names(self) -> list[str]:
        return list(self.receipt["files"])

    def _stored_name(self, name: str) -> str:
        return f"{self.receipt['folder']}/{name}" if self.store.bucket and "folder" in self.receipt else name

    def file(self, name: str) -> Path:
        """A local path to one file, checked against its digest."""
        path, receipt = self.location / name, self.receipt
        if self.store.bucket and self.store.cache:
            self.store.cache.hold(self.prefix)
            if not self._is_whole(name):
                self.store.cache.make_room(receipt["files"][name]["bytes"])
                self.store.bucket.download(f"{self.prefix}/{self._stored_name(name)}", path)
        if self._is_whole(name):
            return path
        if not self.exists or self._receipt != receipt:  # another run has set it aside, and may have rebuilt it
            return self.file(name)
        raise self._damaged(self._stored_name(name))

    def _is_whole(self, name: str) -> bool:
        with suppress(FileNotFoundError, IsADirectoryError):
            return self.store.digests.local(self.location / name) == self.receipt["files"][name]["sha256"]
        return False

    def folder(self, name: str = "") -> Path:
        """A local path to a folder of the output, with all its files checked."""
        for file in self.names:
            if not name or file.startswith(f"{name}/"):
                self.file(file)
        return self.location / name

    def table_files(self, table: str) -> list[Path]:
        if not (names := table_files(self.names, table)):
            raise WiringError(f"{self} has no table {table!r}. {suggest(table, self.receipt['rows'])}")
        return [self.file(name) for name in names]

    def table(self, table: str, columns: list[str] | None = None) -> pa.Table:
        return pa.concat_tables(read_columns(path, columns) for path in self.table_files(table))

    def inspect(self) -> bool:
        """Whether the output is there. Raises DamagedOutput if a file is missing or of the wrong size, or if a
        small local one was touched and has the wrong digest. Other damage shows when the file is read."""
        if not self._is_published():
            return False
        sizes = self.store.files.sizes(self.prefix)
        for name, file in self.receipt["files"].items():
            if sizes.get(self._stored_name(name)) != file["bytes"]:
                raise self._damaged(self._stored_name(name))
        if not self.store.bucket:
            self._verify([name for name, file in self.receipt["files"].items() if file["bytes"] <= _SMALL_FILE_BYTES])
        return True

    def _verify(self, names: list[str]) -> None:
        """Checks the digests of these files, unless their times are the same as at the last such check."""
        ref, stamp = f"verified/{self.prefix}", None
        with suppress(FileNotFoundError):
            stats = [(self.location / name).stat() for name in names]
            stamp = fingerprint([self.receipt["files"], [(one.st_mtime_ns, one.st_ctime_ns) for one in stats]])
        if names and (stamp is None or self.store.read_ref(ref) != stamp):
            for name in names:
                self.file(name)
            with suppress(OSError):  # the reader may have no right to write
                self.store.write_ref(ref, stamp)

    def _damaged(self, name: str) -> DamagedOutput:
        self._receipt = None
        if not self.store.read_only:
            self.store.set_aside(self)
        return DamagedOutput(
            f"{self.store.files.url}/{self.prefix}/{name} is damaged: it differs from the file that was published. "
            f"{'' if self.store.read_only else 'The output is set aside. '}`capprov run` builds {self} again."
        )
