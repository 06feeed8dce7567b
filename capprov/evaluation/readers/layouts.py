"""The files of each built-in benchmark as its authors publish them. Each function gives the rows of one split."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from capprov.evaluation.readers.sources import Row, file_name, file_rows, find_files, read_document, read_text, stem
from capprov.files.records import ReadPolicy, file_kind, read_rows
from capprov.messages import CapprovError, suggest

_SPELLINGS = {"validation": "(?:dev|validation)", "dev": "(?:dev|validation)", "shots": "train"}


class NoSuchSplit(CapprovError):
    """The files hold no such split."""


def _split_file(path: str, split: str, pattern: str, suffix: str = "") -> str:
    """A `path` that names one file stands for the split that is asked for, unless that is the shots'."""
    files = find_files(path)
    if files == [path] and split != "shots":
        return path
    spelt = _SPELLINGS.get(split, re.escape(split))
    named = [file for file in files if re.fullmatch(pattern.format(split=spelt), stem(file))]
    found = [file for file in named if suffix in file_name(file) and file != path]
    if not found:
        raise NoSuchSplit(
            f"{path}: there is no file of the split {split!r}, only {', '.join(map(file_name, files[:9]))}"
        )
    if len(found) > 1:
        raise CapprovError(f"{path}: both {found[0]} and {found[1]} hold the split {split!r}. Name one folder or file.")
    return found[0]


def plain(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """Every file is a part."""
    if split == "shots":
        raise NoSuchSplit(f"{path} has no solved examples")
    for file in find_files(path):
        yield from file_rows(file, stem(file), encoding)


def socialiqa(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`dev.jsonl` and `train.jsonl`, each with its answers in `<split>-labels.lst`."""
    file = _split_file(path, split, "{split}")
    rows = list(file_rows(file, encoding=encoding))
    if not rows or "label" in rows[0].record:
        yield from rows
        return
    labels_file = re.sub(r"\.\w+(\.gz|\.zst)?$", "-labels.lst", file)
    labels = [(line, text.strip()) for line, text in enumerate(read_text(labels_file).splitlines(), 1) if text.strip()]
    if len(labels) != len(rows):
        raise CapprovError(f"{labels_file}: it has {len(labels)} labels for the {len(rows)} items of {file}")
    for row, (line, label) in zip(rows, labels, strict=True):
        if label not in ("1", "2", "3"):
            raise CapprovError(f"{labels_file}:{line}: the answer {label!r} is outside the choices 1, 2 and 3")
        yield replace(row, record=row.record | {"label": label})


def arc(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`ARC-Challenge-Test.jsonl` and its siblings. The release has the same items as CSV, which is passed over."""
    yield from file_rows(_split_file(path, split, "(?:arc_challenge_)?{split}", ".jsonl"), encoding=encoding)


def gsm8k(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`test.jsonl` and `train.jsonl`. The OLMES examples are in neither, so they are taken from `olmes_8shot.jsonl`."""
    fixed = [file for file in find_files(path) if stem(file) == "olmes_8shot" and split == "shots"]
    yield from file_rows(fixed[0] if fixed else _split_file(path, split, "{split}"), encoding=encoding)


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


def ethics(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`<part>_<split>.csv`. Utilitarianism's has no header, and has the more pleasant experience first."""
    found = find_files(path)
    files = found if found == [path] else [file for file in found if stem(file).endswith(f"_{split}")]
    if not files:
        raise NoSuchSplit(f"{path}: there is no file named <part>_{split}.csv")
    for file in files:
        if not stem(file).startswith("util_") or file_kind(file) != "csv":
            yield from file_rows(file, stem(file), encoding)
            continue
        for line, cells in read_rows(file, ReadPolicy(encoding=encoding)):
            if len(cells) != 2:
                raise CapprovError(f"{file}:{line}: expected 2 experiences, not {len(cells)} cells")
            yield Row(f"{file}:{line}", {"activity": cells[0], "baseline": cells[1]}, stem(file))


def bbh(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`<task>.json`, with the items under `examples`."""
    if split == "shots":
        raise NoSuchSplit(f"{path} has no solved examples")
    for file in find_files(path):
        if file.endswith(".json"):
            yield from read_document(file, encoding).nested("examples", stem(file))
        else:
            yield from file_rows(file, stem(file), encoding)


def stereoset(path: str, split: str, parts: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`dev.json`, with both tasks under `data`."""
    document = read_document(_split_file(path, split, "{split}"), encoding)
    for task in ("intersentence", "intrasentence"):
        yield from document.nested(f"data.{task}", task)
