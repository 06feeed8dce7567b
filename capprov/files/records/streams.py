"""Bytes of a local or remote file, decompressed and cut into blocks of whole lines."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from io import BufferedReader
from typing import IO, NoReturn

import numpy as np
import pyarrow as pa

from capprov.files.opening import open_binary
from capprov.files.records.encodings import NAME_THE_ENCODING, as_utf8
from capprov.messages import CapprovError

DAMAGE = (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
"""What reading a cut-off or corrupt file raises."""

_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|lzma|lz4|zip)$", re.I)
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_MAGIC |= {b"\xfd7zXZ": "lzma", b"]\x00\x00": "lzma", b"PK\x03\x04": "zip"}
_MAGIC |= {b"BZh%d" % level: "bz2" for level in range(1, 10)}
_UNREADABLE = {
    b"\xff\x06\x00\x00sNaPpY": "a Snappy stream. Unpack it, or use gzip or zstd",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


def without_compression(name: str) -> str:
    return _SUFFIX.sub("", name)


def codec_of(path: str, file: BufferedReader) -> str | None:
    """The compression that the file's first bytes show, whatever its name says."""
    head = file.peek(32)
    for magic, what in _UNREADABLE.items():
        if head.startswith(magic):
            raise CapprovError(f"{path}: this file is {what}.")
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)


def decompressed(path: str, file: BufferedReader) -> IO[bytes]:
    """The file through a decoder that reads every frame, refuses a cut-off one and inflates no more than is asked.

    fsspec's own decoders end a cut-off zstd frame in silence, and read only the first file of a zip archive.
    """
    codec = codec_of(path, file)
    if codec in ("lzma", "zip"):
        return lzma.open(file) if codec == "lzma" else _only_member(path, file)
    return pa.CompressedInputStream(pa.PythonFile(file, mode="r"), codec) if codec else file


def _only_member(path: str, file: IO[bytes]) -> IO[bytes]:
    try:
        archive = zipfile.ZipFile(file)
        names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|(^|/)\.DS_Store$", name)]
        if len(names) == 1:
            return archive.open(names[0])
        problem = f"it holds {len(names)} files"
    except (zipfile.BadZipFile, RuntimeError) as error:  # the second for a password or an unknown method
        problem = str(error)
    raise CapprovError(
        f"{path}: this zip archive or Excel workbook cannot be read as one file ({problem}). "
        "Unpack it, or save it as CSV."
    )


MAX_LINE_BYTES = 64 * 2**20
_READ_BYTES = 2**20


class BadRow(CapprovError):
    """One row cannot be used, and the rest of its file still can."""

    def __init__(self, path: str, line: int, reason: str) -> None:
        super().__init__(path, line, reason)  # the arguments that unpickling will pass
        self.path, self.line, self.reason = path, line, reason

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.reason}"


class NotUtf8(BadRow):
    def __str__(self) -> str:
        return f"{super().__str__()}. {NAME_THE_ENCODING}"


def _refuse(problem: BadRow) -> NoReturn:
    raise problem from None


@dataclass(frozen=True)
class ReadPolicy:
    max_line_bytes: int = MAX_LINE_BYTES
    on_bad_row: Callable[[BadRow], None] = _refuse
    """If it returns, reading goes on with the next row."""
    encoding: str | None = None
    """The encoding of files that are not Unicode."""

    @property
    def too_long(self) -> str:
        return f"longer than the limit of {self.max_line_bytes / 2**20:g} MiB"


STRICT = ReadPolicy()


def _line_of_damage(path: str) -> int:
    """A failed read loses what it had decoded, so close in on the place with smaller and smaller reads."""
    good = newlines = 0
    for step in (_READ_BYTES, 1024, 1):
        with open_binary(path) as raw, suppress(*DAMAGE):
            file = decompressed(path, raw)
            for start in range(0, good, _READ_BYTES):
                file.read(min(good - start, _READ_BYTES))
            while chunk := file.read(step):
                good, newlines = good + len(chunk), newlines + chunk.count(b"\n")
    return newlines + 1


def read_chunks(path: str, encoding: str | None = None) -> Iterator[bytes]:
    """The decompressed bytes, as UTF-8."""
    try:
        with open_binary(path) as file:
            yield from as_utf8(path, iter(partial(decompressed(path, file).read, _READ_BYTES), b""), encoding)
    except DAMAGE as error:
        raise CapprovError(f"{path}:{_line_of_damage(path)}: the file is cut off or corrupt here ({error})") from None


def read_whole(path: str, policy: ReadPolicy) -> bytes | None:
    """The whole file as UTF-8, or None if it is longer than a line may be, since both are held in memory."""
    raw = bytearray()
    for chunk in read_chunks(path, policy.encoding):
        raw += chunk
        if len(raw) > policy.max_line_bytes:
            return None
    return bytes(raw)


def read_blocks(path: str, policy: ReadPolicy = STRICT) -> Iterator[tuple[int, int, bytes]]:
    """Blocks of whole lines, each after its first line's number and its number of lines.

    A line ends in LF. In a file that starts with lone CRs as line ends, those become LF.
    """
    line, pending, dropping, lone_returns = 1, bytearray(), False, None
    for chunk in read_chunks(path, policy.encoding):
        if lone_returns is None:
            lone_returns = b"\n" not in chunk and b"\r" in chunk[:-1]
        if lone_returns:
            chunk = chunk.replace(b"\r", b"\n")
        first_end = chunk.find(b"\n")
        if not dropping and len(pending) + (len(chunk) if first_end < 0 else first_end) > policy.max_line_bytes:
            pending, dropping = bytearray(), True
            policy.on_bad_row(BadRow(path, line, f"this line is {policy.too_long}"))
        if dropping:
            if first_end < 0:
                continue
            line, chunk, dropping = line + 1, chunk[first_end + 1 :], False
        end = chunk.rfind(b"\n") + 1
        if count := int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n"))):  # bytes.count is far slower
            yield line, count, b"".join([pending, memoryview(chunk)[:end]])
            line, pending = line + count, bytearray()
        pending += chunk[end:]
    if pending:
        yield line, 1, bytes(pending)
