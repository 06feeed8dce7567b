"""Rows from files and from Hub data sets, each with the place to name when it is malformed."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

from capprov.files.hub import use_patient_client
from capprov.files.opening import explaining, filesystem_of
from capprov.files.records import ReadPolicy, field, file_kind, read_records
from capprov.files.records.json_lines import read_json
from capprov.files.records.streams import without_compression
from capprov.files.storage import Unreachable
from capprov.messages import CapprovError

MOST_ROWS = 500_000
MOST_CHARACTERS = 2**30
"""A benchmark is held in memory."""
_TOO_MANY = (
    f"a benchmark may have {MOST_ROWS:,} rows and 1 GiB of text, before any `limit`. Save a part of it as a file."
)
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def filled(value: Any) -> bool:
    """Only a real null or NaN is absent: `None`, `NaN` and `N/A` as text are answers like any other."""
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None and not (isinstance(value, float) and math.isnan(value))


@dataclass(frozen=True)
class Row:
    """A record and its place. A `source` is a column's name, a dotted path, or a template such as `{a} {b}`."""

    place: str
    record: dict[str, Any]
    part: str = ""
    """The file or configuration that it comes from."""

    def refuse(self, reason: str) -> NoReturn:
        raise CapprovError(f"{self.place}: {reason}")

    def with_columns(self, **values: Any) -> Self:
        return replace(self, record=self.record | values)

    def get(self, column: str) -> Any:
        return field(self.record, column)

    def has(self, column: str) -> bool:
        return field(self.record, column, self) is not self

    def require(self, column: str) -> Any:
        if (value := field(self.record, column, self)) is self:
            self.refuse(f"there is no column {column!r}. The columns are {', '.join(map(repr, self.record))}.")
        return value

    def value(self, source: str) -> Any:
        if source in self.record or not PLACEHOLDER.search(source):
            return self.require(source)
        if not any(filled(self.require(name)) for name in PLACEHOLDER.findall(source)):
            return ""
        return PLACEHOLDER.sub(lambda match: self.as_text(self.require(match[1]), repr(match[1]), lines=True), source)

    def text(self, source: str) -> str:
        text = self.as_text(self.value(source), repr(source))
        return text if text.strip() else self.refuse(f"{source!r} is empty")

    def optional_text(self, source: str | None, default: str) -> str:
        """The text of `source`, or else of the column `default`, which the row need not have."""
        return self.as_text(self.value(source) if source else self.get(default), repr(source or default))

    def as_text(self, value: Any, what: str, lines: bool = False) -> str:
        """A value of this row as text. With `lines`, a list gives a line for each entry."""
        if isinstance(value, list) and lines:
            return "\n".join(self.as_text(line, what) for line in value)
        if isinstance(value, list | dict | bytes):
            self.refuse(f"{what} should be text, not a {type(value).__name__}")
        text = value if isinstance(value, str) else str(value) if filled(value) else ""
        if re.search("[\ud800-\udfff]", text):
            self.refuse(f"{what} holds half of a character (a lone surrogate)")
        return text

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


def within_limits(rows: Iterable[Row]) -> list[Row]:
    held, characters = list[Row](), 0
    for row in rows:
        held.append(row)
        characters += len(str(row.record))
        if len(held) > MOST_ROWS or characters > MOST_CHARACTERS:
            row.refuse(_TOO_MANY)
    return held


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


def read_document(path: str, encoding: str | None = None) -> Row:
    """A file that is one JSON object."""
    document = read_json(path, ReadPolicy(encoding=encoding), "object")[1]
    if not isinstance(document, dict):
        raise CapprovError(f"{path}:1: expected one JSON object")
    return Row(path, document)


def hub_rows(dataset: str, configs: Sequence[str], splits: Sequence[str], label_names: bool = False) -> Iterator[Row]:
    """`dataset` is `id`, `id@revision` or a folder. With `label_names`, class labels come as names, not numbers."""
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
