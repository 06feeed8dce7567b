"""JSON Lines, and files that hold one JSON array of objects."""

import base64
import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, time
from typing import Any

from pydantic_core import from_json

from capprov.files.records.encodings import decode
from capprov.files.records.fields import whole_characters
from capprov.files.records.streams import BadRow, NotUtf8, ReadPolicy, read_whole
from capprov.messages import CapprovError

_ARRAY_START = re.compile(rb"\s*\[\s*[{\]]")
_ELEMENT_START = re.compile(r"[^\s,]")
_UNREADABLE = "not readable JSON: it is nested too deeply or holds an endless number"


def starts_an_array(block: bytes) -> bool:
    return _ARRAY_START.match(block) is not None


def _loads(raw: bytes) -> Any:
    """Pydantic's parser is fast and keeps NaN and long integers, but it refuses half a character."""
    try:
        return from_json(raw, cache_strings="keys")
    except ValueError:
        return json.loads(whole_characters(raw.decode()))


def parse_lines(
    path: str, lines: Iterable[tuple[int, bytes]], policy: ReadPolicy
) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, raw in lines:
        raw = raw.removeprefix(codecs.BOM_UTF8)  # joining files leaves one in the middle
        if not raw or raw.isspace() or raw == b"\x1a":
            continue
        record, problem, reason = None, BadRow, "not a JSON object"
        try:
            record = _loads(raw)
        except UnicodeDecodeError:
            problem, reason = NotUtf8, "not UTF-8 text: the line is cut off, or the file has another encoding"
        except json.JSONDecodeError as error:
            reason = f"not one whole JSON object ({error.msg.removesuffix(' at')} at column {error.colno})"
        except (RecursionError, ValueError):
            reason = _UNREADABLE
        if isinstance(record, dict):
            yield line, record
        else:
            policy.on_bad_row(problem(path, line, reason))


def read_json(path: str, policy: ReadPolicy, what: str) -> tuple[str, Any]:
    """The text and the value of a file that is one JSON `array` or `object`, which `what` says for messages."""
    if (raw := read_whole(path, policy)) is None:
        raise CapprovError(f"{path}:1: this JSON {what} is {policy.too_long}. Write one object per line.")
    text = decode(path, raw if b"\n" in raw else raw.replace(b"\r", b"\n"))
    try:
        return text, json.loads(whole_characters(text))
    except json.JSONDecodeError as error:
        raise CapprovError(f"{path}:{error.lineno}: not a whole JSON {what} ({error.msg})") from None
    except (RecursionError, ValueError):
        raise CapprovError(f"{path}:1: {_UNREADABLE}") from None


def read_array(path: str, policy: ReadPolicy) -> Iterator[tuple[int, dict[str, Any]]]:
    text, records = read_json(path, policy, "array")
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
    """The record as a line of JSON. orjson would turn NaN into null, and refuse an integer beyond 64 bits."""
    return json.dumps(record, ensure_ascii=False, default=_as_text).encode() + b"\n"


def _as_text(value: Any) -> str:
    """Writes a value of a type that Parquet has and JSON lacks."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)
