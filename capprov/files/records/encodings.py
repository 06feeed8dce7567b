"""Bytes into text. Unicode shows itself, chardet judges any other CSV file, and the `encoding` key overrules it."""

import codecs
import heapq
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain

from capprov.messages import CapprovError, console

NAME_THE_ENCODING = (
    "Save it as UTF-8, or name its encoding, as in `encoding: cp1251` under the study's `corpus` or benchmark "
    "(`--encoding` for init and compare)"
)
_ASCII = bytes(range(128))
_JUDGED_LINES = 200
_JUDGED_BYTES = 2**14  # chardet is slow, and gives no answer at all once it reaches its own `max_bytes`


def codec_name(encoding: str) -> str:
    """One spelling for each encoding, so that `Windows-1251` and `cp1251` give the same recipe."""
    try:
        "a".encode(encoding)
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}. Give a name such as cp1251, koi8-r, gbk or big5") from None
    return codecs.lookup(encoding).name


def decode(path: str, raw: bytes, line: int = 1, encoding: str = "utf-8") -> str:
    """The text, or a message that names the line of the first bad byte. `raw` starts on `line` of the file."""
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line += raw.count(b"\n", 0, error.start)
        raise _refusal(path, line, encoding) from None


def _refusal(path: str, line: int, encoding: str, hint: str = "") -> CapprovError:
    problem = f"not {encoding.upper()} text: the file is cut off, or has another encoding{hint}"
    return CapprovError(f"{path}:{line}: {problem}. {NAME_THE_ENCODING}.")


def _is_utf8(raw: bytes) -> bool:
    """Whether it is UTF-8 beyond ASCII, which text in another encoding hardly ever is. Its end may be cut."""
    with suppress(UnicodeDecodeError):
        return not codecs.getincrementaldecoder("utf-8")().decode(raw).isascii()
    return False


def as_utf8(path: str, chunks: Iterator[bytes], encoding: str | None) -> Iterator[bytes]:
    """A file's chunks with no byte order mark. `encoding` gives way to Unicode, since a folder may hold both."""
    first = next(chunks, b"")
    found: str = json.detect_encoding(first)  # of any text: it goes by the mark, or by where the zero bytes are
    line = 1
    if found == "utf-8" and encoding:
        while first and first.isascii() and b"\x1b" not in first:  # nothing to tell the two apart by yet
            yield first
            line, first = line + first.count(b"\n"), next(chunks, b"")
        found = found if _is_utf8(first) else encoding
    if not encoding and b"\x1b$" in first and first.isascii():  # ISO-2022 has seven bits, and so passes for UTF-8
        raise _refusal(path, first.count(b"\n", 0, first.index(b"\x1b$")) + 1, "utf-8")
    if found.startswith("utf-8"):  # checked later, so that a broken character costs only its own row
        yield from filter(None, chain([first.removeprefix(codecs.BOM_UTF8)], chunks))
        return
    try:
        for text in codecs.iterdecode(chain([first], chunks), found):
            line += text.count("\n")
            yield text.encode()
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(found, "replace").count("\n")
        raise _refusal(path, line, found) from None


def decode_lines(path: str, read_lines: Callable[[], Iterator[bytes]]) -> Iterator[str]:
    """The lines of a CSV file as text. Its first line beyond ASCII shows whether it is UTF-8 or needs chardet."""
    encoding = None
    for line, raw in enumerate(read_lines(), 1):
        if _is_utf8(raw):
            if encoding == "cp1252":
                raise CapprovError(f"{path}:{line}: this line is UTF-8, but earlier ones are not. Save it as UTF-8.")
            encoding = "utf-8"
        elif not (encoding or raw.isascii()):
            encoding = _detect(path, line, read_lines())
        yield decode(path, raw, line, encoding or "utf-8")


def _detect(path: str, line: int, lines: Iterator[bytes]) -> str:
    """chardet's choice is used if it is Windows-1252. It mixes up the others, so the user must confirm those."""
    import chardet

    # In a file of mostly English, the lines with the most to go by may lie anywhere.
    telling = heapq.nlargest(_JUDGED_LINES, lines, key=lambda raw: len(set(raw.translate(None, _ASCII))))
    sample = b"".join(raw for raw in telling if not raw.isascii())[:_JUDGED_BYTES]
    chosen = (chardet.detect(sample)["encoding"] or "utf-8").lower()
    if (text := sample.decode(chosen, "replace")) != sample.decode("cp1252", "replace"):
        raise _refusal(path, line, "utf-8", "" if chosen == "utf-8" else f", perhaps {chosen}")
    example = " ".join(word for word in text.split() if not word.isascii())[:60]
    console.print(f"{path}:{line}: read as Windows-1252, which gives {example!r}. If that is wrong, set `encoding`.")
    return "cp1252"
