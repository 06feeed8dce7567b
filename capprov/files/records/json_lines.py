"""JSON Lines, and files that hold one JSON array of objects."""

import base64
import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, time
from typing import Any

import orjson

from capprov.files.records.encodings import decode
from capprov.files.records.fields import whole_characters
from capprov.files.records.streams import BadRow, NotUtf8, ReadPolicy, read_whole
from capprov.messages import CapprovError

_ARRAY_START = re.compile(rb"\s*\[\s*[{\]]")
_ELEMENT_START = re.compile(r"[^\s,]")
_UNREADABLE = "not readable JSON: it is nested too deeply or holds an endless number"


def starts_an_array(block: bytes) -> bool:
    return _ARRAY_START.match(block) is not None


def _may_be_rounded(record: dict[str, Any]) -> bool:
    return any(
        abs(value) >= 2**63 if type(value) is float else type(value) is dict and _may_be_rounded(value)
        for value in record.values()
    )


def _loads(raw: bytes) -> Any:
    # orjson refuses a bare NaN and half a character, and rounds an integer beyond 64 bits, which would merge two ids.
    try:
        value = orjson.loads(raw)
        if not isinstance(value, dict) or not _may_be_rounded(value):
            return value
    except orjson.JSONDecodeError:
        pass
    return json.loads(whole_characters(raw.decode()))


def parse_lines(
    path: str, lines: Iterable[tuple[int, bytes]], policy: ReadPolicy
) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, raw in lines:
        raw = raw.removeprefix(codecs.BOM_UTF8)  # joining files leaves one in the middle
        if not raw or raw.isspace() or raw == b"\x1a":
            continue
        try:
            record = _loads(raw)
        except UnicodeDecodeError:
            policy.on_bad_row(
                NotUtf8(path, line, "not UTF-8 text: the line is cut off, or the file has another encoding")
            )
            continue
        except json.JSONDecodeError as error:
            reason = f"not one whole JSON object ({error.msg.removesuffix(' at')} at column {error.colno})"
        except (RecursionError, ValueError):
            reason = _UNREADABLE
        else:
            if isinstance(record, dict):
                yield line, record
                continue
            reason = "not a JSON object"
        policy.on_bad_row(BadRow(path, line, reason))


def read_array(path: str, policy: ReadPolicy) -> Iterator[tuple[int, dict[str, Any]]]:
    if (raw := read_whole(path, policy)) is None:
        raise CapprovError(f"{path}:1: this JSON array is {policy.too_long}. Write one object per line.")
    text = decode(path, raw if b"\n" in raw else raw.replace(b"\r", b"\n"))
    try:
        records = json.loads(whole_characters(text))
    except json.JSONDecodeError as error:
        raise CapprovError(f"{path}:{error.lineno}: not a whole JSON array ({error.msg})") from None
    except (RecursionError, ValueError):
        raise CapprovError(f"{path}:1: {_UNREADABLE}") from None
    for line, record in zip(_places(text, len(records)), records, strict=True):
        if isinstance(record, dict):
            yield line, record
        else:
            policy.on_bad_row(BadRow(path, line, "not a JSON object"))


def _places(text: str, count: int) -> Sequence[int]:
    """The line of each element of an array, or its position if two share a line: a place must name one record."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, text.index("[") + 1
    lines: list[int] = []
    for _ in range(count):
        previous, start = start, next(_ELEMENT_START.finditer(text, end)).start()
        line += text.count("\n", previous, start)
        if lines and line == lines[-1]:
            return range(1, count + 1)
        lines.append(line)
        end = decoder.raw_decode(text, start)[1]
    return lines


def as_line(record: dict[str, Any]) -> bytes:
    """orjson would turn NaN into null, and refuse an integer beyond 64 bits."""
    return json.dumps(record, ensure_ascii=False, default=_as_text).encode() + b"\n"


def _as_text(value: Any) -> str:
    """For the types that Parquet has and JSON lacks."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)
