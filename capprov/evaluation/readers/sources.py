"""Rows from files and from Hub data sets, each with the place to name when it is malformed."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from capprov.files.opening import explaining, filesystem_of
from capprov.files.records import ReadPolicy, field, file_kind, read_records
from capprov.files.records.encodings import decode
from capprov.files.records.fields import whole_characters
from capprov.files.records.streams import read_whole, without_compression
from capprov.files.storage import Unreachable
from capprov.messages import CapprovError

MOST_ROWS = 500_000
MOST_CHARACTERS = 2**30
"""A benchmark is held in memory."""


@dataclass(frozen=True)
class Row:
    place: str
    record: dict[str, Any]
    part: str = ""
    """The file or configuration that it comes from."""

    def refuse(self, reason: str) -> NoReturn:
        raise CapprovError(f"{self.place}: {reason}")

    def require(self, column: str) -> Any:
        value = field(self.record, column, _MISSING)
        if value is _MISSING:
            self.refuse(f"there is no column {column!r}. The columns are {', '.join(map(repr, self.record))}.")
        return value

    def number(self, column: str) -> float:
        value = self.require(column)
        with suppress(TypeError, ValueError):
            if math.isfinite(number := float(value)):
                return number
        return self.refuse(f"{column} should be a number, not {value!r}")

    def whole_number(self, column: str) -> int:
        if not (number := self.number(column)).is_integer():
            self.refuse(f"{column} should be a whole number, not {number}")
        return int(number)

    def nested(self, key: str, part: str) -> Iterator["Row"]:
        """The objects in a list inside a JSON document."""
        records = self.require(key)
        if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
            self.refuse(f"{key!r} is not a list of objects")
        for position, record in enumerate(records):
            yield Row(f"{self.place}: {key}[{position}]", record, part)


_MISSING = object()
_TOO_MANY = (
    f"a benchmark may have {MOST_ROWS:,} rows and 1 GiB of text, before any `limit`. Save a part of it as a file."
)


def within_limits(rows: Iterable[Row]) -> list[Row]:
    held, characters = list[Row](), 0
    for row in rows:
        held.append(row)
        characters += _characters(row.record)
        if len(held) > MOST_ROWS or characters > MOST_CHARACTERS:
            row.refuse(_TOO_MANY)
    return held


def _characters(value: Any) -> int:
    """Any other value counts as the 8 bytes of its place in a list."""
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) + 8 if isinstance(value, str) else 8


def find_files(path: str, also: str | tuple[str, ...] = ()) -> list[str]:
    """The file itself, the data files in a folder and below it, or the matches of a glob.

    `also` is a suffix that counts as data too.
    """
    with explaining(f"{path}: cannot list it"):
        filesystem, inner = filesystem_of(path)
        if filesystem.isfile(inner):
            return [path]
        if filesystem.isdir(inner):
            below = [name for name in filesystem.find(inner) if "/." not in name.removeprefix(inner)]
            names = [name for name in below if file_kind(name) in ("json", "csv", "parquet") or name.endswith(also)]
            problem = "this folder has no JSONL, JSON, CSV or Parquet file"
        else:
            names = [name for name in filesystem.glob(inner) if filesystem.isfile(name)]
            problem = "no file matches" if re.search(r"[*?\[]", path) else "no such file or folder"
    if not names:
        raise CapprovError(f"{path}: {problem}")
    if "://" not in path:
        return sorted(names)
    outer = path[path.index("::") :] if "::" in path else ""
    return [filesystem.unstrip_protocol(name) + outer for name in sorted(names)]


def file_name(path: str) -> str:
    return os.path.basename(path.partition("::")[0])


def stem(path: str) -> str:
    """The file's name without its suffixes, as a subset's name."""
    name = re.sub(r"\.\w+$", "", without_compression(file_name(path)))
    return re.sub(r"[\s-]+", "_", name.lower())


def file_rows(path: str, part: str = "", encoding: str | None = None) -> Iterator[Row]:
    for line, record in read_records(path, ReadPolicy(encoding=encoding)):
        yield Row(f"{path}:{line}", record, part)


def read_text(path: str, encoding: str | None = None) -> str:
    policy = ReadPolicy(encoding=encoding)
    if (raw := read_whole(path, policy)) is None:
        raise CapprovError(f"{path}: this file is {policy.too_long}")
    return decode(path, raw)


def read_document(path: str, encoding: str | None = None) -> Row:
    """A file that is one JSON object."""
    try:
        document = json.loads(whole_characters(read_text(path, encoding)))
    except json.JSONDecodeError as error:
        raise CapprovError(f"{path}:{error.lineno}: not valid JSON ({error.msg})") from None
    if not isinstance(document, dict):
        raise CapprovError(f"{path}:1: expected one JSON object")
    return Row(path, document)


def hub_rows(dataset: str, configs: Sequence[str], splits: Sequence[str], label_names: bool = False) -> Iterator[Row]:
    """`dataset` is `id`, `id@revision` or a folder. With `label_names`, class labels come as names, not numbers."""
    from capprov.files.hub import use_patient_client

    use_patient_client()
    import datasets

    name, _, revision = (dataset, "", "") if os.path.isabs(dataset) else dataset.partition("@")
    if os.path.isabs(name) and not os.path.isdir(name):
        raise CapprovError(f"{name}: no such folder")
    for config in configs or [""]:
        for split in splits:
            place = f"{dataset} ({', '.join(filter(None, [config, split]))})"
            try:
                table = datasets.load_dataset(name, config or None, split=split, revision=revision or None)
            except Unreachable:
                raise
            except Exception as error:  # the library has no common class for network, file and name errors
                cause = " ".join(str(error.__cause__ or error).split())[:300]
                raise CapprovError(
                    f"cannot load the data set {place}: {cause}. "
                    "Check `dataset`, `config` and `split`, or download its files and name them in `path`."
                ) from None
            if len(table) > MOST_ROWS:
                raise CapprovError(f"{place}: {_TOO_MANY}")
            records = (record for batch in table.data.to_batches(1024) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                named = _name_labels(record, table.features) if label_names else record
                yield Row(f"{place}, row {number}", named, config)


def _name_labels(value: Any, feature: Any) -> Any:
    if isinstance(value, dict):
        return {key: _name_labels(child, feature[key]) for key, child in value.items()}
    if isinstance(value, list):
        return [_name_labels(child, feature.feature) for child in value]
    return feature.int2str(value) if hasattr(feature, "int2str") else value
