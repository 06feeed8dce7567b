"""The stage that lists the corpus's files, and the batches in which they are read."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from capprov.corpus.listing import FoundFile, choose_files, list_corpus
from capprov.corpus.sources import SourceFile, make_batches
from capprov.files.hub import at_commit, cannot_change
from capprov.files.opening import Digests
from capprov.graph import STUDY, Facts, Partitions, Reader, Recipe, Setting, Stage, stands_for
from capprov.messages import CapprovError, progress
from capprov.schemas.corpus import SKIPPED_FILES, SOURCE_SHARDS
from capprov.stages.example import ExampleInputs
from capprov.store import Output, fingerprint
from capprov.store.migration import observed_content
from capprov.store.revisions import Revisions

_HASHED_TOGETHER = 64
_SCALES_FILE = "folder_scales.json"


def digests_ref(paths: list[str]) -> str:
    """Where the store remembers the digests of the files, so that an untouched file is hashed only once."""
    return f"digests/{fingerprint(paths)}"


def _commits_ref(content: str) -> str:
    """Names the ref with the Hub commits of a file list. No output holds them, so a commit alone rebuilds nothing."""
    return f"listed-at/{content}"


def _commits(listing: Output) -> dict[str, str]:
    return listing.store.read_ref(_commits_ref(listing.recipe["inputs"]["content"])) or {}


class SourceShards(Stage):
    """The files that make up the corpus.

    One row for each file of the corpus, with the digest of its content and the batch that reads it.
    """

    name = "source_shards"
    asset = "corpus"
    tables = {"source_shards": SOURCE_SHARDS, "skipped_files": SKIPPED_FILES}
    after = (ExampleInputs,)
    observes = True

    paths = Setting(STUDY.corpus.paths)
    text = Setting(STUDY.corpus.fields.text)
    encoding = Setting(STUDY.corpus.encoding)
    files_per_batch = Setting(STUDY.corpus.files_per_batch)
    exclude = Setting(STUDY.corpus.exclude)
    file_share = Setting(STUDY.corpus.file_share)
    seed = Setting(STUDY.sample.seed)

    @stands_for(seed)
    def _seed_if_it_chooses_files(self) -> Recipe:
        return {"seed": self.seed} if self.file_share < 1 else {}

    def build(self, out: Path) -> Facts:
        """Files at a Hub commit cannot change, so they are listed only once."""
        revisions = Revisions(self.store)
        pinned = {path: revisions.pinned_path(path) for path in self.paths}
        commits = {str(repository): commit for repository, commit in revisions.used.items()}
        with suppress(CapprovError):  # there is no earlier listing, or it is damaged
            is_whole = self.file_share == 1 or _SCALES_FILE in self.own.names
            if all(map(cannot_change, pinned.values())) and _commits(self.own) == commits and is_whole:
                for path in [self.own.file(name) for name in self.own.names]:
                    shutil.copyfile(path, out / path.name)
                return self.own.facts
        facts = self._list(out, pinned)
        if commits:
            self.store.write_ref(_commits_ref(observed_content(self.store, self.name, out)), commits)
        return facts | ({"commits": commits} if commits else {})

    def _list(self, out: Path, pinned: dict[str, str]) -> Facts:
        def measured(found: FoundFile) -> SourceFile:
            return SourceFile(found.name, found.path, *digests.measure(found.path, found.info))

        everything = list_corpus(self.paths, self.text, self.encoding, pinned.__getitem__)
        listing = choose_files(everything, self.exclude, self.file_share, self.seed)
        digests, files = Digests(self.store.read_ref(digests_ref(self.paths))), list[SourceFile]()
        with progress("Listing the corpus", len(listing.files), "files") as advance, ThreadPoolExecutor(4) as pool:
            for start in range(0, len(listing.files), _HASHED_TOGETHER):
                files += pool.map(measured, group := listing.files[start : start + _HASHED_TOGETHER])
                advance(len(group))
        known = {file.path: digests.known[file.path] for file in files if file.path in digests.known}
        self.store.write_ref(digests_ref(self.paths), known)
        batches = make_batches(files, self.files_per_batch)
        paths = {found.name: found.unpinned for found in listing.files}
        rows = [
            {"source_file": one.name, "path": paths[one.name], "bytes": one.size, "digest": one.digest, "batch": batch}
            for batch, members in batches.items()
            for one in members
        ]
        skipped = [{"source_file": name, "reason": reason} for name, reason in listing.skipped.items()]
        self.write_tables(out, source_shards=rows, skipped_files=skipped)
        if listing.folder_scales:
            (out / _SCALES_FILE).write_text(json.dumps(listing.folder_scales))
        listing.print_skipped()
        size = sum(file.size for file in files)
        facts = {"files": len(files), "bytes": size, "batches": len(batches), "skipped_files": len(skipped)}
        return facts | (listing.facts or {})


def folder_scales(listing: Reader) -> dict[str, float]:
    """How many times larger each folder is than the part of it that `corpus.file_share` reads."""
    return json.loads(listing.output.file(_SCALES_FILE).read_text()) if _SCALES_FILE in listing.output.names else {}


def source_batches(listing: Reader) -> dict[str, list[SourceFile]]:
    """The files of each batch, in the order of the corpus."""

    def load() -> dict[str, list[SourceFile]]:
        batches: dict[str, list[SourceFile]] = {}
        commits = _commits(listing.output)
        for name, path, size, digest, batch in zip(*listing.table("source_shards").to_pydict().values(), strict=True):
            batches.setdefault(batch, []).append(SourceFile(name, at_commit(path, commits), size, digest))
        return batches

    return listing.cached("batches", load)


BATCHES = Partitions("source_batches", lambda listing: list(source_batches(listing)), found_by=SourceShards)
