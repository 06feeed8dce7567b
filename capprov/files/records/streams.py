"""Bytes of a local or remote file, decompressed and cut into blocks of whole lines."""

import codecs
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, NoReturn

import pyarrow as pa

from capprov.files.opening import explaining, open_file
from capprov.messages.errors import CapprovError

MAX_LINE_BYTES = 64 * 2**20
_READ_BYTES = 2**20
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_MAGIC |= {b"BZh%d" % level: "bz2" for level in range(1, 10)}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xfd7zXZ": "compressed with xz. Use gzip or zstd",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


class BadRow(CapprovError):
    """One row cannot be used, and the rest of its file still can."""

    def __init__(self, path: str, line: int, reason: str) -> None:
        self.path, self.line, self.reason = path, line, reason
        super().__init__(f"{path}:{line}: {reason}")

    def __reduce__(self) -> tuple[type, tuple[str, int, str]]:
        return type(self), (self.path, self.line, self.reason)


def _refuse(problem: BadRow) -> NoReturn:
    raise problem from None


@dataclass(frozen=True)
class ReadPolicy:
    max_line_bytes: int = MAX_LINE_BYTES
    on_bad_row: Callable[[BadRow], None] = _refuse
    """If it returns, reading goes on with the next row."""

    @property
    def too_long(self) -> str:
        return f"longer than the limit of {self.max_line_bytes / 2**20:g} MiB"


STRICT = ReadPolicy()


def open_binary(path: str) -> IO[bytes]:
    with explaining(f"{path}: cannot open it", absent=f"{path}: no such file"):
        return open_file(path)


@contextmanager
def _decompressed(path: str) -> Iterator[Callable[[int], bytes]]:
    """Gives `read`. Arrow's decoders read every frame, refuse a cut-off one and never inflate more than is asked."""
    with open_binary(path) as file:
        head = file.read(32)
        file.seek(0)
        for magic, what in _UNREADABLE.items():
            if head.startswith(magic):
                raise CapprovError(f"{path}: this file is {what}.")
        codec = next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)
        yield pa.CompressedInputStream(pa.PythonFile(file, mode="r"), codec).read if codec else file.read


def _line_of_damage(path: str) -> int:
    """A failed read loses what it had decoded, so close in on the place with smaller and smaller reads."""
    good = newlines = 0
    for step in (_READ_BYTES, 1024, 1):
        with _decompressed(path) as read, suppress(OSError):
            for start in range(0, good, _READ_BYTES):
                read(min(good - start, _READ_BYTES))
            while chunk := read(step):
                good, newlines = good + len(chunk), newlines + chunk.count(b"\n")
    return newlines + 1


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else None


def read_chunks(path: str) -> Iterator[bytes]:
    """The decompressed bytes with no byte order mark. UTF-16 and UTF-32 become UTF-8."""
    try:
        with _decompressed(path) as read:
            chunk = read(_READ_BYTES)
            if encoding := _wide_encoding(chunk):
                yield from _transcode(path, chunk, read, encoding)
                return
            chunk = chunk.removeprefix(codecs.BOM_UTF8)
            while chunk:
                yield chunk
                chunk = read(_READ_BYTES)
    except OSError as error:
        raise CapprovError(f"{path}:{_line_of_damage(path)}: the file is cut off or corrupt here ({error})") from None


def _transcode(path: str, chunk: bytes, read: Callable[[int], bytes], encoding: str) -> Iterator[bytes]:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        while chunk:
            text = decoder.decode(chunk)
            line += text.count("\n")
            yield text.encode()
            chunk = read(_READ_BYTES)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise CapprovError(f"{path}:{line}: the file is cut off or corrupt here (not {encoding.upper()})") from None


def read_blocks(path: str, policy: ReadPolicy = STRICT) -> Iterator[tuple[int, int, bytes]]:
    """Blocks of whole lines, each after its first line's number and its number of lines.

    A line ends in LF. In a file that starts with lone CRs as line ends, those become LF.
    """
    line, pending, pending_bytes = 1, list[bytes | memoryview](), 0
    dropping, lone_returns = False, None
    for chunk in read_chunks(path):
        if lone_returns is None:
            lone_returns = b"\n" not in chunk and b"\r" in chunk[:-1]
        if lone_returns:
            chunk = chunk.replace(b"\r", b"\n")
        first_end = chunk.find(b"\n")
        if not dropping and pending_bytes + (len(chunk) if first_end < 0 else first_end) > policy.max_line_bytes:
            pending, pending_bytes, dropping = [], 0, True
            policy.on_bad_row(BadRow(path, line, f"this line is {policy.too_long}"))
        if first_end < 0:
            if not dropping:
                pending.append(chunk)
                pending_bytes += len(chunk)
            continue
        if dropping:
            line, chunk, dropping = line + 1, chunk[first_end + 1 :], False
        end = chunk.rfind(b"\n") + 1
        if count := _count_newlines(chunk):
            yield line, count, b"".join([*pending, memoryview(chunk)[:end]])
        line, pending, pending_bytes = line + count, [chunk[end:]], len(chunk) - end
    if pending_bytes:
        yield line, 1, b"".join(pending)


def _count_newlines(chunk: bytes) -> int:
    import numpy as np

    return int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))  # five times as fast as bytes.count
