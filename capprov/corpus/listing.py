"""Finds the files that a study's paths name."""

import glob
import hashlib
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from fsspec.utils import glob_translate

from capprov.files.hub import HubPath, gone_commit_advice
from capprov.files.opening import explaining, filesystem_of
from capprov.files.records import BadRow, ReadPolicy, field, file_kind, read_records
from capprov.files.records.fields import unpacked
from capprov.files.records.streams import read_chunks, read_whole
from capprov.files.storage import Unreachable
from capprov.messages import CapprovError, console, first_few, suggest
from capprov.study.corpus import CorpusSettings

_GLOB = re.compile(r"[*?\[]")
_PARTIAL_UPLOAD = re.compile(
    r"\.(zst|gz|xz|bz2|jsonl|parquet|arrow)[._-]?(\d+|[0-9a-f]{6,}|part|partial|tmp|incomplete)$", re.I
)
_NOTES_NAME = re.compile(
    r"(^|[\W_])(read_?me|licen[cs]es?|copying|copyright|notice|change_?log|changes|citation|authors|contributing|"
    r"data_?sheet|(data(set)?)[_-]?card|about|description|notes|terms|manifest|requirements|\w*sums)([\W_]|$)",
    re.I,
)
_NO_DATA = re.compile(r"\.(png|jpe?g|gif|svg|pdf|py|sh|ipynb|ya?ml|toml|ini|log)$|^[^.]+$", re.I)
_UNKNOWN, _PARTIAL = "not a known kind of file", "a partial upload"
_EXPECTED = "Expected JSONL, Parquet, Arrow, CSV or text files."
_FEW_FILES = 9
_ANNOTATIONS = re.compile(r"(.*/)(attributes|quality_signals|duplicates|minhash)/")
"""The folders that Dolma and RedPajama keep beside `documents/`."""
_TOKEN_ARRAY = re.compile(r"\.(npy|bin|ds)$", re.I)
_CONVERT_TOKENS = (
    "A file of bare token ids does not say how wide they are or where a document ends. Name the texts that it was made "
    "from, or convert it: read it with numpy.fromfile(path, 'uint16' or 'uint32'), or numpy.load if it has a header, "
    'split it after each end-of-text id, and write each piece as a JSONL line {"id": ..., "input_ids": [...]}. '
    "Then set corpus.fields.text: input_ids."
)


@dataclass(frozen=True)
class FoundFile:
    name: str
    """From the folder that all of the study's paths share, so that moving the corpus changes no name."""
    path: str
    info: dict[str, Any]
    """What a remote filesystem says of it. Empty for a local file."""
    unpinned: str = ""
    """Its path with the revision that the study wrote."""

    @property
    def size(self) -> int:
        with explaining(f"{self.path}: cannot read it"):
            return (self.info.get("size") or 0) if self.info else os.path.getsize(self.path)


@dataclass(frozen=True)
class Listing:
    files: list[FoundFile]
    """Sorted by path, which is the order that decides first copies."""
    skipped: dict[str, str]
    """The reason, by name."""
    facts: dict[str, int] | None = None
    """What `corpus.exclude` and `corpus.file_share` left out."""
    folder_scales: dict[str, float] | None = None

    def print_skipped(self) -> None:
        for reason, count in Counter(self.skipped.values()).items():
            example = next(name for name, why in self.skipped.items() if why == reason)
            console.print(f"Not read ({reason}): {example}" + (f" and {count - 1} more" if count > 1 else ""))


_Matches = dict[str, dict[str, Any]]


def list_study_corpus(corpus: CorpusSettings, seed: int, pinned: Callable[[str], str] = str) -> Listing:
    listing = list_corpus(corpus.paths, corpus.fields.text, corpus.encoding, pinned)
    return choose_files(listing, corpus.exclude, corpus.file_share, seed)


def choose_files(listing: Listing, exclude: Sequence[str], share: float, seed: int) -> Listing:
    """A larger share keeps the files of a smaller one, and the next in line takes the place of one that is excluded."""
    excluded = _excluded(listing, exclude)
    usable = [file for file in listing.files if file.name not in excluded]
    if not usable:
        raise CapprovError(f"corpus.exclude leaves out all {len(excluded):,} files")
    skipped = listing.skipped | dict.fromkeys(sorted(excluded), "in corpus.exclude")
    facts = {"excluded_files": len(excluded)} if exclude else {}
    scales = {}
    if share < 1:
        counts = Counter(posixpath.dirname(file.name) for file in listing.files)
        folders: dict[str, list[FoundFile]] = defaultdict(list)
        for file in sorted(usable, key=lambda file: hashlib.sha256(f"{seed}/{file.name}".encode()).digest()):
            folders[posixpath.dirname(file.name)].append(file)
        for folder, files in sorted(folders.items()):
            read, sizes = max(round(share * counts[folder]), 1), [file.size for file in files]
            skipped |= dict.fromkeys((file.name for file in files[read:]), "outside corpus.file_share")
            scales[folder] = sum(sizes) / max(sum(sizes[:read]), 1)
        facts |= {"listed_files": len(usable), "listed_bytes": sum(file.size for file in usable)}
        facts |= {"folders": len(folders), "folders_rounded_up": sum(not round(share * counts[one]) for one in folders)}
    return Listing([file for file in usable if file.name not in skipped], dict(sorted(skipped.items())), facts, scales)


def _excluded(listing: Listing, patterns: Sequence[str]) -> set[str]:
    """A pattern is a file's name, a folder, a glob, or the whole path that an error gave."""
    excluded = set[str]()
    for pattern in patterns:
        inside = pattern.rstrip("/") + "/"
        names = {
            file.name
            for file in listing.files
            if pattern in (file.name, file.path, file.unpinned) or file.name.startswith(inside)
        }
        if not names and _GLOB.search(pattern):
            names = {file.name for file in listing.files if fnmatchcase(file.name, pattern)}
        if not names and not any(name == pattern or fnmatchcase(name, pattern) for name in listing.skipped):
            known = [file.name for file in listing.files]
            alike = [name for name in known if name.endswith(f"/{pattern}")] or known[:1000]
            raise CapprovError(f"corpus.exclude: {pattern} matches no file of the corpus. {suggest(pattern, alike)}")
        excluded |= names
    return excluded


def list_corpus(
    patterns: Sequence[str], text_field: str = "text", encoding: str | None = None, pinned: Callable[[str], str] = str
) -> Listing:
    """`pinned` gives a Hub path at its commit. Files are read there, and named and ordered as the study wrote them."""
    folders, chosen, skipped = [], dict[str, tuple[str, dict[str, Any]]](), dict[str, str]()
    for pattern in patterns:
        searched = pinned(pattern)
        folder, matches = match_files(searched)
        written = _as_written(pattern, searched)
        reasons = {} if folder is None else _reasons_to_skip(folder, matches, text_field, encoding)
        if folder is None and _TOKEN_ARRAY.search(pattern):
            raise CapprovError(f"corpus.paths: {pattern}: {_expected([pattern])}")
        if len(reasons) == len(matches):
            found = f"only {len(reasons)} other files, such as {min(reasons)}" if reasons else "no file"
            raise CapprovError(f"corpus.paths: {pattern} matches {found}. {_expected(reasons)}")
        if folder is not None:
            _refuse_notes_alone(pattern, [path for path in matches if path not in reasons], reasons)
            _require_saved_shards(matches)
        folders.append(written(posixpath.dirname(min(matches)) if folder is None else folder))
        chosen |= {written(path): (path, info) for path, info in matches.items() if path not in reasons}
        skipped |= {written(path): reason for path, reason in reasons.items()}
    levels = zip(*(folder.rstrip("/").split("/") for folder in folders), strict=False)
    shared = sum(len(names[0]) + 1 for names in takewhile(lambda names: len(set(names)) == 1, levels))
    return Listing(
        [FoundFile(path[shared:], *chosen[path], path) for path in sorted(chosen)],
        {path[shared:]: skipped[path] for path in sorted(skipped) if path not in chosen},
    )


def _expected(unread: Iterable[str]) -> str:
    return f"{_EXPECTED} {_CONVERT_TOKENS}" if any(map(_TOKEN_ARRAY.search, unread)) else _EXPECTED


def _as_written(pattern: str, searched: str) -> Callable[[str], str]:
    place, written = HubPath.parse(searched), HubPath.parse(pattern)
    return (lambda path: path.replace(place.name, written.name, 1)) if place and written else str


def match_files(pattern: str) -> tuple[str | None, _Matches]:
    """The folder that was searched, or None for a file named outright, and the files."""
    return _match_remote(pattern) if "://" in pattern else _match_local(pattern)


def would_hold(pattern: str, path: Path) -> bool:
    """Whether `path` is, or would once it is written, among the files that a local file, folder or glob names."""
    escape = re.escape if os.path.exists(pattern) else glob_translate
    forms = re.compile("|".join(map(escape, {pattern, os.path.realpath(pattern)})))
    places = {Path(os.path.abspath(path)), Path(os.path.realpath(path))}
    return any(forms.fullmatch(str(one)) for place in places for one in (place, *place.parents))


def _match_local(pattern: str) -> tuple[str | None, _Matches]:
    if os.path.isfile(pattern):
        return None, {pattern: {}}
    folder = pattern
    while not os.path.isdir(folder):  # what exists is taken as written, even if it holds brackets
        folder = os.path.dirname(folder)
    rest = os.path.relpath(pattern, folder)
    if folder != pattern and not _GLOB.search(rest):
        raise CapprovError(f"corpus.paths: {pattern}: no such file or folder")
    matches = _Matches()
    for match in [""] if folder == pattern else glob.glob(rest, root_dir=folder, recursive=True):
        path = os.path.normpath(os.path.join(folder, match))
        if not os.path.isdir(path):
            matches[path] = {}
        for parent, children, names in os.walk(path, followlinks=True, onerror=_refuse_unlisted):
            children[:] = [child for child in children if not child.startswith(".")]
            matches |= {os.path.join(parent, name): {} for name in names}
    return folder, matches


def _refuse_unlisted(error: OSError) -> None:
    if not isinstance(error, NotADirectoryError | FileNotFoundError):
        raise CapprovError(f"corpus.paths: cannot list {error.filename}: {error.strerror}")


def _match_remote(pattern: str) -> tuple[str | None, _Matches]:
    absent = f"corpus.paths: {pattern}: no such file or folder{gone_commit_advice(pattern)}"
    with explaining(f"corpus.paths: cannot list {pattern}", absent):
        filesystem, inner = filesystem_of(pattern)
        filesystem.invalidate_cache()
        folder = None
        if magic := _GLOB.search(inner):
            folder, found = posixpath.dirname(inner[: magic.start()]), filesystem.glob(inner, detail=True)
            if "**" not in inner:
                for path in [path for path, info in found.items() if info["type"] == "directory"]:
                    found |= filesystem.find(path, detail=True)
        elif (info := filesystem.info(inner))["type"] == "directory":
            folder, found = inner, filesystem.find(inner, detail=True)
        else:
            found = {inner: info}
    files = {filesystem.unstrip_protocol(path): info for path, info in found.items() if info["type"] != "directory"}
    return folder if folder is None else filesystem.unstrip_protocol(folder), files


def _standing(path: str) -> int:
    """Of the files that one path matches, those of the lowest standing are the corpus."""
    if file_kind(path) == "text" or re.search(r"/(dataset_infos?|state|metadata|manifest)\.json$", path):
        return 2
    return 1 if path.lower().endswith(".json") else 0


def _holds_documents(path: str, text_field: str, encoding: str | None) -> bool:
    """Tells a file of documents from one of settings, counts or annotations, by its first record."""
    # Latin-1 takes any bytes, so documents in an unnamed encoding reach the scan, which asks for its name.
    records = read_records(path, ReadPolicy(encoding=encoding or "latin-1"), text_field)
    try:
        return any(field(record, text_field) is not None for _, record in islice(records, 1))
    except BadRow:
        return False
    except Unreachable:
        raise
    except CapprovError:
        return True  # damaged, which the scan will report


def _reasons_to_skip(folder: str, matches: _Matches, text_field: str, encoding: str | None) -> dict[str, str]:
    reasons = {}
    for path in matches:
        if any(part.startswith((".", "~$", "__MACOSX")) for part in path[len(folder) :].split("/")):
            reasons[path] = "hidden"
        elif file_kind(path) is None:
            reasons[path] = _PARTIAL if _PARTIAL_UPLOAD.search(path) else _UNKNOWN
        elif re.search(r"/cache-\w+\.arrow$", path):
            reasons[path] = "a cache of `datasets`"
        elif _is_token_index(path, matches):
            reasons[path] = "an index of token ids"
    reasons |= _annotations([path for path in matches if path not in reasons], text_field, encoding)
    standings = {path: _standing(path) for path in matches if path not in reasons}
    lowest = min(standings.values(), default=0)
    others = [path for path, standing in standings.items() if standing > lowest]
    return reasons | {
        path: "notes beside the data files"
        for path in others
        if file_kind(path) != "json" or not _holds_documents(path, text_field, encoding)
    }


def _is_token_index(path: str, matches: _Matches) -> bool:
    """Beside `part.npy`, Dolma writes `part.csv.gz`, whose rows give each document's start and end."""
    if not path.endswith(".csv.gz") or path.removesuffix("csv.gz") + "npy" not in matches:
        return False
    return re.match(rb"\d+,\d+,", next(read_chunks(path), b"")) is not None


def _annotations(paths: list[str], text_field: str, encoding: str | None) -> dict[str, str]:
    """The reason to skip each file that only annotates those in `documents/`. A folder's first file speaks for it."""
    parents = {path[: found.start() + 1] for path in paths for found in re.finditer("/documents(?=/)", path)}
    folders = defaultdict(list)
    for path in paths:
        if (found := _ANNOTATIONS.match(path)) and found[1] in parents and file_kind(path) != "text":
            folders[found[0]].append(path)
    textless = (files for files in folders.values() if not _holds_documents(min(files), text_field, encoding))
    return {path: "annotations of the documents" for files in textless for path in files}


def _holds_several(path: str) -> bool:
    """Whether it is a file of records, and not a single text or a JSON object of settings."""
    if file_kind(path) != "json" or ".jsonl" in posixpath.basename(path).lower():
        return file_kind(path) != "text"
    try:
        return len(list(islice(read_records(path, ReadPolicy(encoding="latin-1")), 2))) > 1
    except CapprovError as error:
        return not isinstance(error, BadRow)


def _refuse_notes_alone(pattern: str, chosen: list[str], reasons: dict[str, str]) -> None:
    """Beside files that cannot be read, a handful of texts are taken to describe those, whatever their names."""
    unread = sorted(posixpath.basename(path) for path, why in reasons.items() if why in (_UNKNOWN, _PARTIAL))
    others = [path for path in chosen if file_kind(path) != "text" or not _NOTES_NAME.search(posixpath.basename(path))]
    is_one_folder = len(set(map(posixpath.dirname, chosen))) == 1 and len(chosen) <= _FEW_FILES
    most_notes = len(unread) if all(map(_NO_DATA.search, unread)) else _FEW_FILES
    if (unread or is_one_folder) and len(others) <= min(most_notes, _FEW_FILES):
        if any(map(_holds_several, others)):
            return
        notes = first_few(sorted(map(posixpath.basename, chosen)))
        data = f" beside files of no known kind ({first_few(unread)})" if unread else ""
        raise CapprovError(
            f"corpus.paths: {pattern} matches only what seem to be notes ({notes}){data}. {_expected(unread)} "
            "If those notes are the documents, give each its own path."
        )


def _require_saved_shards(matches: _Matches) -> None:
    """`datasets` lists the files of a split in its state.json, so a copy that lacks one can be told."""
    folders = {posixpath.dirname(path) for path in matches if path.endswith("/dataset_info.json")}
    for folder in sorted(folder for folder in folders if f"{folder}/state.json" in matches):
        state = unpacked((read_whole(f"{folder}/state.json", ReadPolicy()) or b"").decode(errors="replace"))
        for shard in field(state, "_data_files") or ():
            if (path := f"{folder}/{field(shard, 'filename')}") not in matches:
                raise CapprovError(f"corpus.paths: {path} is missing, though state.json lists it. Copy it again.")
