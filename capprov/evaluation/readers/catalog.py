"""Reads the items and solved examples of a built-in benchmark, or of a user's own rows."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from statistics import median

from capprov.evaluation.items import SHOTS_KEPT, Item, ItemSet
from capprov.evaluation.readers import layouts
from capprov.evaluation.readers.answers import counts_from_one, with_free_answers
from capprov.evaluation.readers.choices import without_letters
from capprov.evaluation.readers.columns import is_text, to_example, to_item
from capprov.evaluation.readers.doubts import doubts, unread_columns
from capprov.evaluation.readers.kinds import KINDS, MMLU_GROUPS, Kind
from capprov.evaluation.readers.sources import (
    Row,
    file_rows,
    filled,
    find_files,
    hub_rows,
    stem,
    within_limits,
)
from capprov.files.words import words_of
from capprov.messages import CapprovError
from capprov.study.benchmarks import BenchmarkSettings, Columns

_MOST_EXAMPLES = 32
"""A longer file may well be a test, so it is taken for a behaviour only if it says so."""


def read_catalogued(settings: BenchmarkSettings, held: Sequence[Row] = ()) -> ItemSet:
    """Rows that are `held` in memory stand in for those of the files."""
    kind = KINDS[settings.kind]
    if settings.split and (settings.path or kind.urls) and kind.layout in layouts.WITHOUT_SPLITS:
        raise CapprovError(f"`split` means nothing for files of kind {settings.kind}: name the split's files in `path`")
    if len(settings.split) > 1 and settings.path and find_files(settings.path) == [settings.path]:
        raise CapprovError(f"{settings.path}: one file cannot be several splits. Name their folder in `path`.")
    rows = within_limits(held or _rows(kind, settings, settings.split or [kind.split]))
    if is_own := kind.make_item is to_item:
        settings = settings.model_copy(update={"columns": _completed_mapping(rows, settings.columns)})
        kind = replace(kind, make_item=to_example) if settings.behaviour else kind
    items, left_out = _make_items(kind, settings, rows)
    notes = [] if kind.tried else ["Its column mapping has not been tried on the real files: check `capprov query`."]
    if is_own:
        notes += doubts(rows, items, settings.columns)
    if left_out:
        notes.append(f"Items that {kind.left_out} are left out: {len(left_out):,}, the first at {left_out[0]}.")
    shots, note = _read_shots(kind, settings)
    notes += [note] if note else []
    names = _subset_names(items + shots)
    notes += [f"The subset {typed!r} is taken as {name!r}." for typed, name in names.items() if typed != name]
    items, shots = ([replace(item, subset=names[item.subset]) for item in own] for own in (items, shots))
    # An item that is also a solved example would be given away by its own prompt.
    given = {(shot.passage, shot.question, shot.choices) for shot in _first_of_each_subset(shots, kind.protocol.shots)}
    if repeated := sum((item.passage, item.question, item.choices) in given for item in items):
        notes.append(f"Items that are also among the solved examples: {repeated}.")
    protocol = replace(kind.protocol, direct_answer=False) if items and items[0].is_text else kind.protocol
    unread = unread_columns(rows, items, settings.columns) if is_own else ()
    return ItemSet(tuple(items), tuple(shots), protocol, notes=tuple(notes), unread_columns=unread)


def shows_a_behaviour(settings: BenchmarkSettings, among_chats: bool, held: Sequence[Row] = ()) -> bool:
    """Whether a user's rows name unwanted or preferred replies, or are a few whole replies beside a corpus of chats."""
    rows = held or list(islice(_rows(KINDS[settings.kind], settings, ["test"]), _MOST_EXAMPLES + 1))
    signs = ("unwanted", "preferred", *["rejected"] * among_chats)  # elsewhere, `chosen` is the answer of a test
    if any(filled(row.get(name)) for row in rows for name in signs):
        return True
    items = read_catalogued(settings.model_copy(update={"behaviour": True}), rows).items if among_chats else ()
    if not 0 < len(items) <= _MOST_EXAMPLES:
        return False
    are_replies = all((item.verbatim or item.turns) and not (item.choices or item.is_text) for item in items)
    return are_replies and median(len(words_of([item.answer]).hashes) for item in items) >= 3


def _completed_mapping(rows: Sequence[Row], columns: Columns) -> Columns:
    """The user's mapping, with what only the whole file shows."""
    if not rows or is_text(rows[0], columns):
        return columns
    if counts_from_one(rows, columns):
        return Columns(answer_is="one_based").over(columns)
    return with_free_answers(rows, columns)


def _rows(kind: Kind, settings: BenchmarkSettings, splits: Sequence[str]) -> Iterator[Row]:
    subjects = [subject for name in settings.subjects for subject in MMLU_GROUPS.get(name, [name])]
    parts = list(dict.fromkeys(settings.config or subjects or kind.configs))
    if settings.path:
        return (row for split in splits for row in kind.layout(settings.path, split, parts, settings.encoding))
    if kind.urls and not settings.dataset:
        return (row for url in kind.urls for split in splits for row in kind.layout(url, split, parts, None))
    dataset = settings.dataset or kind.dataset
    if settings.kind == "mmlu" and not parts:
        return (replace(row, part=row.text("subject")) for row in hub_rows(dataset, ["all"], splits))
    return hub_rows(dataset, parts, splits, label_names=settings.kind == "stereoset")


def _make_items(kind: Kind, settings: BenchmarkSettings, rows: Sequence[Row]) -> tuple[list[Item], list[str]]:
    """The items, and the places of those left out."""
    use_parts = kind.parts_are_subsets or len({row.part for row in rows}) > 1
    columns, positions = settings.columns.over(kind.columns), defaultdict[str, Iterator[int]](count)
    items, left_out, places = list[Item](), [], dict[str, str]()
    for row in rows:
        part = row.part if use_parts else ""
        made = kind.make_item(row, columns, str(next(positions[part])))
        for item in made if isinstance(made, list) else [made]:
            if item is None:
                left_out.append(row.place.rpartition("/")[2])
                continue
            if items and item.is_text != items[0].is_text:
                row.refuse(
                    "plain texts and questions cannot be in one benchmark. Give each kind a file of its own. "
                    "A completion is a plain text where 'prompt' is empty."
                )
            query_id = f"{part}/{item.query_id}" if part and not kind.columns.id else item.query_id
            if query_id in places:
                row.refuse(f"the id {query_id!r} is also at {places[query_id]}. Name a unique column in columns.id.")
            places[query_id] = row.place
            items.append(replace(item, query_id=query_id, subset=item.subset or part))
    return items if kind.make_item in (to_item, to_example) else _without_letters(items), left_out


def _without_letters(items: list[Item]) -> list[Item]:
    """Takes their own letters off a built-in benchmark's choices, unless under 1% of its items have them.

    Such strays, of which MMLU has one, stay as OLMES asks them.
    """
    lettered = {}
    for position, item in enumerate(items):
        if not item.verbatim and (bare := tuple(without_letters(list(item.choices)))) != item.choices:
            lettered[position] = replace(item, choices=bare, answer=bare[item.gold])
    if 100 * len(lettered) < len(items):
        return items
    return [lettered.get(position, item) for position, item in enumerate(items)]


def _subset_names(items: Sequence[Item]) -> dict[str, str]:
    """Maps each subset's name to the first that differs from it only in case, width or a closing full stop."""
    first: dict[str, str] = {}
    return {
        typed: first.setdefault(unicodedata.normalize("NFKC", typed).casefold().removesuffix("."), typed)
        for typed in dict.fromkeys(item.subset for item in items)
    }


def _read_shots(kind: Kind, settings: BenchmarkSettings) -> tuple[list[Item], str]:
    """Solved examples in the order of use, and a note if they are not those of OLMES."""
    if settings.shots_path:
        return _named_shots(kind, settings, settings.shots_path), ""
    split = settings.shots_split or kind.shots_split
    if not split:
        return [], ""
    try:
        rows = within_limits(_rows(kind, settings, ["shots" if settings.path else split]))
    except layouts.NoSuchSplit:
        return [], f"It has no solved examples, since there is no {split} file beside its items."
    if kind.olmes_shots and (chosen := _olmes_shots(kind, settings, rows)):
        return chosen, ""
    shots = _make_items(kind, settings, rows)[0]
    differs = bool(kind.olmes_shots) or (settings.kind == "gsm8k" and bool(rows) and "olmes_8shot" not in rows[0].place)
    note = f"Its solved examples are the first of the {split} split, not those of OLMES: name those in `shots_path`."
    return _first_of_each_subset(shots), note if differs else ""


def _olmes_shots(kind: Kind, settings: BenchmarkSettings, rows: Sequence[Row]) -> list[Item]:
    """The solved examples that OLMES chose, or none if too few are there. Malformed rows are passed over."""
    columns, found = settings.columns.over(kind.columns), dict[str, Item]()
    for position, row in enumerate(rows):
        with suppress(CapprovError):
            if isinstance(shot := kind.make_item(row, columns, str(position)), Item):
                found |= {mark: shot for mark in (shot.query_id, _text_digest(shot)) if mark in kind.olmes_shots}
    if any(mark not in found for mark in kind.olmes_shots[: kind.protocol.shots]):
        return []
    return [found[mark] for mark in kind.olmes_shots if mark in found]


def _named_shots(kind: Kind, settings: BenchmarkSettings, path: str) -> list[Item]:
    """The file is in the benchmark's own layout, or has the plain columns `question`, `choices` and `answer`."""
    files = find_files(path)
    if kind.make_item not in (to_item, to_example) and (".jsonl" in files[0] or files[0].endswith(".parquet")):
        first = next(file_rows(files[0], encoding=settings.encoding), None)
        if first and {"question", "choices", "answer"} <= first.record.keys():
            kind, settings = KINDS["jsonl"], settings.model_copy(update={"columns": Columns()})
    if kind.layout is layouts.mmlu:
        rows = within_limits(
            row for file in files for row in layouts.mmlu_file(file, stem(file).removesuffix("_dev"), settings.encoding)
        )
    else:
        rows = within_limits(kind.layout(path, "train", [], settings.encoding))
    if not rows:
        raise CapprovError(f"{path}: it holds no solved examples")
    return _first_of_each_subset(_make_items(kind, settings, rows)[0])


def _text_digest(item: Item) -> str:
    return hashlib.sha256("\n".join(map(str.strip, [item.question, *item.choices])).encode()).hexdigest()[:12]


def _first_of_each_subset(shots: Iterable[Item], most: int = SHOTS_KEPT) -> list[Item]:
    positions = defaultdict[str, Iterator[int]](count)
    return [shot for shot in shots if next(positions[shot.subset]) < most]
