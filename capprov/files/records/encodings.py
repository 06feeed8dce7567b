"""Bytes into text. UTF-8, UTF-16, UTF-32 and, in a CSV file, Windows-1252 are known on sight; the user names others."""

import codecs
import heapq
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from capprov.messages import CapprovError, console

NAME_THE_ENCODING = (
    "Save it as UTF-8, or name its encoding, as in `encoding: cp1251` under the study's `corpus` or benchmark "
    "(`--encoding` for init and compare)"
)
_ASCII = bytes(range(128))
_SIGN_INSIDE_A_WORD = re.compile(r"[A-Za-z][³¹¿±¶¼][a-zêóæñ]")  # a Polish name, among too much English for chardet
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
    """`raw` starts on `line` of the file."""
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line += raw.count(b"\n", 0, error.start)
        raise _refusal(path, line, encoding) from None


def _refusal(path: str, line: int, encoding: str) -> CapprovError:
    problem = f"not {encoding.upper()} text: the file is cut off, or has another encoding"
    return CapprovError(f"{path}:{line}: {problem}. {NAME_THE_ENCODING}.")


def is_utf8(raw: bytes) -> bool:
    """Whether it is UTF-8 beyond ASCII, which text in another encoding hardly ever is. Its end may be cut."""
    with suppress(UnicodeDecodeError):
        return not codecs.getincrementaldecoder("utf-8")().decode(raw).isascii()
    return False


def starts_as_utf8(raw: bytes) -> bool:
    """Whether its first character beyond ASCII is UTF-8, or would be if the file went on."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(raw)
    except UnicodeDecodeError as error:
        return not raw[: error.start].isascii()
    return True


def as_utf8(path: str, chunks: Iterator[bytes], encoding: str | None) -> Iterator[bytes]:
    """A file's chunks with no byte order mark. `encoding` gives way to Unicode, since a folder may hold both."""
    first = next(chunks, b"")
    found: str = json.detect_encoding(first)  # of any text: it goes by the mark, or by where the zero bytes are
    line = 1
    if found == "utf-8" and encoding:
        while first and first.isascii() and b"\x1b" not in first:  # nothing to tell the two apart by yet
            yield first
            line, first = line + first.count(b"\n"), next(chunks, b"")
        found = found if is_utf8(first) else encoding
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


def require_windows_1252(path: str, first: int, lines: Iterator[bytes]) -> None:
    """For a file whose line `first` is not UTF-8. Any other guess is only a hint: chardet mixes up close encodings."""
    import chardet

    def beyond_ascii(line: int, raw: bytes) -> int:
        if is_utf8(raw + b"\n"):
            raise CapprovError(f"{path}:{line}: this line is UTF-8, but line {first} is not. {NAME_THE_ENCODING}.")
        return len(set(raw.translate(None, _ASCII)))  # distinct ones, or rows of padding would come first

    header = next(lines)
    # The lines with the most to go by, which in a file of mostly English may lie anywhere.
    telling = heapq.nlargest(_JUDGED_LINES, ((beyond_ascii(line, raw), raw) for line, raw in enumerate(lines, 2)))
    sample = b"".join(raw for count, raw in telling if count) + header
    guess = chardet.detect(sample[:_JUDGED_BYTES], should_rename_legacy=False)["encoding"]
    western = sample.decode("cp1252", "replace")
    other = guess.lower() if guess and sample.decode(guess, "replace") != western else ""
    if other or not guess or _SIGN_INSIDE_A_WORD.search(western):
        hint, advice = other and f", but perhaps {other}", NAME_THE_ENCODING.replace("cp1251", other or "cp1250")
        raise CapprovError(f"{path}:{first}: this seems neither UTF-8 nor Windows-1252{hint}. {advice}.")
    console.print(f"{path}:{first}: not UTF-8, so the file is read as Windows-1252. If it is not, set `encoding`.")
