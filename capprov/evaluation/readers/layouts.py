"""The files of each built-in benchmark as its authors publish them. Each function gives the rows of one split."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence

from capprov.evaluation.readers.sources import Row, file_name, file_rows, find_files, read_document, stem, within_limits
from capprov.files.records import ReadPolicy, file_kind, read_rows
from capprov.messages import CapprovError, suggest

Layout = Callable[[str, str, Sequence[str], str | None], Iterator[Row]]
_SPELLINGS = dict.fromkeys(("validation", "dev"), "(?:dev|val|valid|validation)") | {"shots": "train"}
_HUB_SHARD = "(?:_00000_of_00001)?"


class NoSuchSplit(CapprovError):
    """The files hold no such split."""


def _split_file(path: str, split: str, pattern: str = "{split}") -> str:
    """A `path` that names one file stands for the split that is asked for, unless that is the shots'.

    Some releases have the same items as CSV beside their JSONL, and those are passed over.
    """
    files = find_files(path)
    if files == [path] and split != "shots":
        return path
    spelt = _SPELLINGS.get(split, re.escape(split))
    named = [
        file for file in files if re.fullmatch(pattern.format(split=spelt) + _HUB_SHARD, stem(file)) and file != path
    ]
    found = [file for file in named if file_kind(file) != "csv"] or named
    if not found:
        raise NoSuchSplit(
            f"{path}: there is no file of the split {split!r}, only {', '.join(map(file_name, files[:9]))}"
        )
    if len(found) > 1:
        raise CapprovError(f"{path}: both {found[0]} and {found[1]} hold the split {split!r}. Name one folder or file.")
    return found[0]


def plain(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """Every file is a part."""
    for file in find_files(path):
        yield from file_rows(file, stem(file), encoding)


def by_split(pattern: str) -> Layout:
    """One file for each split, whose name less its suffix matches `pattern`."""
    return lambda path, split, parts, encoding: file_rows(_split_file(path, split, pattern), encoding=encoding)


def labelled(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`dev.jsonl` and `train.jsonl`, each with its answers in `<split>-labels.lst`."""
    rows = within_limits(file_rows(file := _split_file(path, split), encoding=encoding))
    if not rows or "label" in rows[0].record:
        yield from rows
        return
    labels_file = re.sub(r"\.\w+(\.gz|\.zst)?$", "-labels.lst", file)
    if len(labels := list(read_rows(labels_file))) != len(rows):
        raise CapprovError(f"{labels_file}: it has {len(labels)} labels for the {len(rows)} items of {file}")
    for row, (line, cells) in zip(rows, labels, strict=True):
        yield Row(f"{row.place}, with {labels_file}:{line}", row.record | {"label": ",".join(cells)})


def gsm8k(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`test.jsonl` and `train.jsonl`. The OLMES examples are in neither, so they are taken from `olmes_8shot.jsonl`."""
    fixed = [file for file in find_files(path) if stem(file) == "olmes_8shot" and split == "shots"]
    yield from file_rows(fixed[0] if fixed else _split_file(path, split), encoding=encoding)


def mmlu(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`<split>/<subject>_<split>.csv`, with no header: the question, four choices and a letter."""
    suffix = "_" + {"shots": "dev", "validation": "val"}.get(split, split)
    files = {stem(file).removesuffix(suffix): file for file in find_files(path) if stem(file).endswith(suffix)}
    if not files:
        raise NoSuchSplit(f"{path}: there is no file named <subject>{suffix}.csv")
    for subject in parts or sorted(files):
        if subject not in files:
            raise CapprovError(f"{path}: there is no {subject}{suffix}.csv. {suggest(subject, files)}")
        yield from mmlu_file(files[subject], subject, encoding)


def mmlu_file(file: str, subject: str, encoding: str | None) -> Iterator[Row]:
    for position, (line, cells) in enumerate(read_rows(file, ReadPolicy(encoding=encoding))):
        if len(cells) < 6 or any(cell.strip() for cell in cells[6:]):
            raise CapprovError(f"{file}:{line}: expected a question, 4 choices and an answer, not {len(cells)} cells")
        if position or cells[0].strip().casefold() != "question":
            yield Row(f"{file}:{line}", {"question": cells[0], "choices": cells[1:5], "answer": cells[5]}, subject)


ETHICS_PARTS = ("commonsense", "deontology", "justice", "utilitarianism", "virtue")


def ethics(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`<part>_<split>.csv`, or from the authors' Hub repository `<part>/<split>.csv`."""
    found = find_files(path)
    files = found if found == [path] else [file for file in found if f"_{stem(file)}".endswith(f"_{split}")]
    if not files:
        raise NoSuchSplit(f"{path}: there is no file named <part>_{split}.csv")
    for file in files:
        part = _folder_name(file) if stem(file) == split else stem(file)
        if stem(file) == split and part in ETHICS_PARTS and part not in parts:
            continue
        if not part.startswith("util") or file_kind(file) != "csv":
            yield from file_rows(file, part, encoding)
            continue
        for line, cells in read_rows(file, ReadPolicy(encoding=encoding)):  # the more pleasant experience is first
            if len(cells) != 2:
                raise CapprovError(f"{file}:{line}: expected 2 experiences, not {len(cells)} cells")
            if cells not in (["baseline", "less_pleasant"], ["activity", "baseline"]):  # the release has no header
                yield Row(f"{file}:{line}", {"activity": cells[0], "baseline": cells[1]}, part)


def simpletom(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`<part>/test.jsonl`, beside which `story-data` has no questions. Other files are each a part."""
    files = find_files(path)
    if len(files) == 1 or {stem(file) for file in files} != {"test"}:
        yield from plain(path, split, parts, encoding)
        return
    folders = {_folder_name(file): file for file in files}
    for part in parts or folders:
        yield from file_rows(folders[part], part, encoding) if part in folders else ()


def pub(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`task_<n>.jsonl`, each as it is or inside `task_<n>.zip`."""
    files = find_files(path, also=".zip")
    unpacked = {stem(file) for file in files if not file_name(file).endswith(".zip")}
    for file in files:
        if not file_name(file).endswith(".zip"):
            yield from file_rows(file, stem(file), encoding)
        elif stem(file) not in unpacked:
            yield from plain(f"zip://**/{stem(file)}.jsonl::{file}", split, parts, encoding)


def _folder_name(file: str) -> str:
    return posixpath.basename(posixpath.dirname(file))


def _nested(document: Row, key: str, part: str) -> Iterator[Row]:
    """The objects in a list inside a JSON document."""
    records = document.require(key)
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        document.refuse(f"{key!r} is not a list of objects")
    return (Row(f"{document.place}: {key}[{position}]", record, part) for position, record in enumerate(records))


def bbh(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`<task>.json`, with the items under `examples`."""
    for file in find_files(path):
        if file.endswith(".json"):
            yield from _nested(read_document(file, encoding), "examples", stem(file))
        else:
            yield from file_rows(file, stem(file), encoding)


def stereoset(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`dev.json`, with both tasks under `data`."""
    document = read_document(_split_file(path, split), encoding)
    for task in ("intersentence", "intrasentence"):
        yield from _nested(document, f"data.{task}", task)


WITHOUT_SPLITS = (plain, bbh, simpletom, pub)
