"""Reaching a user's file, on this machine or through fsspec, and knowing it by its content."""

import hashlib
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec

from capprov.files.hub import HubPath, gone_commit_advice, use_patient_client
from capprov.files.hub_stream import HubStream
from capprov.files.storage import Unreachable
from capprov.messages import CapprovError, raise_if_interrupted


@contextmanager
def explaining(failure: str, absent: str | None = None) -> Iterator[None]:
    """Says `failure` with its cause, or `absent` if that is given and there is no such file."""
    try:
        yield
    except Exception as error:  # each remote filesystem has errors of its own
        if absent and isinstance(error, FileNotFoundError):
            raise CapprovError(absent) from None
        kind = Unreachable if isinstance(error, Unreachable) else CapprovError
        raise kind(f"{failure}: {getattr(error, 'strerror', None) or error}") from None


def filesystem_of(path: str) -> tuple[Any, str]:
    """The filesystem and the path inside it. `fsspec.open` would take a name with brackets for a glob."""
    if "hf://" in path:
        use_patient_client()
    return fsspec.url_to_fs(path)


def open_binary(path: str) -> io.BufferedReader:
    with explaining(f"{path}: cannot open it", absent=f"{path}: no such file{gone_commit_advice(path)}"):
        if "://" not in path:
            return open(path, "rb")
        return io.BufferedReader(HubStream(place) if (place := HubPath.parse(path)) else _RemoteFile(path), 2**16)


class _RemoteFile:
    """An fsspec file whose reads tell a server's failure from damage to the file, since both may be an OSError."""

    def __init__(self, path: str) -> None:
        self._filesystem, inner = filesystem_of(path)  # that of an archive closes the file when dropped
        self._path, self._file = path, self._filesystem.open(inner, "rb")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def readinto(self, buffer: Any) -> int:
        try:
            return self._file.readinto(buffer)
        except (EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error):  # of a file inside an archive
            raise
        except Exception as error:
            raise_if_interrupted(error)
            raise Unreachable(f"{self._path}: the transfer failed ({error}). Run again.") from None


def file_digest(path: str | Path) -> str:
    """The SHA-256 of a user's path or URL. A `Path` raises the system's own errors, which the store tells apart."""
    with open_binary(path) if isinstance(path, str) else path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Digests:
    """Reads a local file once for as long as it stays untouched, and a remote one only if its server has no tag."""

    def __init__(self, known: dict[str, list[Any]] | None = None) -> None:
        self.known = known or {}
        """Each local path's size, times and digest, which a later process may start from."""
        self._inodes: dict[str, int] = {}  # not in `known`: two mounts of one volume may number them differently

    def local(self, path: Path) -> str:
        name, status = str(path), path.stat()
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if self.known.get(name, [])[:3] != stamp or self._inodes.get(name, status.st_ino) != status.st_ino:
            self.known[name] = [*stamp, file_digest(path)]
        self._inodes[name] = status.st_ino
        return self.known[name][3]

    def measure(self, path: str, info: dict[str, Any] | None = None) -> tuple[int, str]:
        """The file's size and digest now. `info` is what a listing of a remote folder said of it."""
        with explaining(f"{path}: cannot read it"):
            if "://" not in path:
                return os.path.getsize(path), self.local(Path(path))
            if not info:
                filesystem, inner = filesystem_of(path)
                filesystem.invalidate_cache(inner)
                info = dict(filesystem.info(inner))
            return info.get("size") or 0, _server_tag(info) or file_digest(path)


def _server_tag(info: dict[str, Any]) -> str | None:
    """The Hub gives the SHA-256 of large files, so a local copy of them shares their outputs."""
    if large := info.get("lfs"):
        return str(large["sha256"])
    tag = next((info[key] for key in ("blob_id", "ETag", "etag") if info.get(key)), None)
    return None if tag is None else "tag:" + str(tag).strip('"')
