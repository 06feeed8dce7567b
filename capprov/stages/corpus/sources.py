"""The stage that lists the corpus, and what the stages that read its files share."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from capprov.corpus.documents import RecordLayout
from capprov.corpus.enrichment import Batch
from capprov.corpus.listing import list_corpus
from capprov.corpus.sources import SourceFile, make_batches
from capprov.files.digests import Digests
from capprov.graph import STUDY, Facts, Input, Inputs, Partitions, Reader, Recipe, Setting, Stage, stands_for
from capprov.messages import console, progress
from capprov.schemas.corpus import SKIPPED_FILES, SOURCE_SHARDS
from capprov.stages.example import ExampleInputs
from capprov.store import fingerprint

_HASHED_TOGETHER = 64


def _digests_ref(paths: list[str]) -> str:
    return f"digests/{fingerprint(paths)}"


class SourceShards(Stage):
    """One row for each file of the corpus, with the digest of its content and the batch that reads it."""

    name = "source_shards"
    tables = {"source_shards": SOURCE_SHARDS, "skipped_files": SKIPPED_FILES}
    after = (ExampleInputs,)
    observes = True

    paths = Setting(STUDY.corpus.paths)
    text = Setting(STUDY.corpus.fields.text)
    encoding = Setting(STUDY.corpus.encoding)
    files_per_batch = Setting(STUDY.corpus.files_per_batch)

    def build(self, out: Path) -> Facts:
        listing = list_corpus(self.paths, self.text, self.encoding)
        digests, files = Digests(self.store.read_ref(_digests_ref(self.paths))), list[SourceFile]()
        with progress("Listing the corpus", len(listing.files), "files") as advance, ThreadPoolExecutor(4) as pool:
            for start in range(0, len(listing.files), _HASHED_TOGETHER):
                group = listing.files[start : start + _HASHED_TOGETHER]
                measures = pool.map(lambda found: digests.measure(found.path, found.info), group)
                for found, measure in zip(group, measures, strict=True):
                    files.append(SourceFile(found.name, found.path, *measure))
                    advance(1)
        known = {file.path: digests.known[file.path] for file in files if file.path in digests.known}
        self.store.write_ref(_digests_ref(self.paths), known)
        batches = make_batches(files, self.files_per_batch)
        rows = [
            {"source_file": file.name, "path": file.path, "bytes": file.size, "digest": file.digest, "batch": batch}
            for batch, members in batches.items()
            for file in members
        ]
        skipped = [{"source_file": name, "reason": reason} for name, reason in listing.skipped.items()]
        self.write_tables(out, source_shards=rows, skipped_files=skipped)
        for reason, count in Counter(listing.skipped.values()).items():
            example = next(name for name, why in listing.skipped.items() if why == reason)
            console.print(f"Not read ({reason}): {example}" + (f" and {count - 1} more" if count > 1 else ""))
        size = sum(file.size for file in files)
        return {"files": len(files), "bytes": size, "batches": len(batches), "skipped_files": len(skipped)}


def source_batches(listing: Reader) -> dict[str, list[SourceFile]]:
    """The files of each batch, in the order of the corpus."""

    def load() -> dict[str, list[SourceFile]]:
        batches: dict[str, list[SourceFile]] = {}
        for name, path, size, digest, batch in zip(*listing.table("source_shards").to_pydict().values(), strict=True):
            batches.setdefault(batch, []).append(SourceFile(name, path, size, digest))
        return batches

    return listing.cached("batches", load)


BATCHES = Partitions("source_batches", lambda listing: list(source_batches(listing)), found_by=SourceShards)


class SourceBatch(Inputs):
    """What decides the rows of a batch. Where its files lie does not."""

    listing = Input(SourceShards)
    paths = Setting(STUDY.corpus.paths, changes_result=False)
    id_field = Setting(STUDY.corpus.fields.id)
    text_field = Setting(STUDY.corpus.fields.text)
    encoding = Setting(STUDY.corpus.encoding)
    missing_ids = Setting(STUDY.corpus.missing_ids)
    skip_bad_rows = Setting(STUDY.corpus.skip_bad_rows)
    max_line_mb = Setting(STUDY.corpus.max_line_mb)

    @stands_for(listing, id_field, text_field, max_line_mb)
    def _rows(self) -> Recipe:
        return {
            "files": fingerprint([[file.name, file.digest] for file in self.files]),
            "fields": [self.id_field, self.text_field],
            # Without skipping, the limit decides only whether there is a result.
            "max_line_mb": self.max_line_mb if self.skip_bad_rows else None,
        }

    @property
    def files(self) -> list[SourceFile]:
        return source_batches(self.listing)[self.key]

    def layout(self, values: tuple[str, ...] = (), optional_values: tuple[str, ...] = ()) -> RecordLayout:
        hash_ids = self.missing_ids == "hash"
        return RecordLayout(self.id_field, self.text_field, hash_ids, values, optional_values, self.encoding)

    def open(self, values: tuple[str, ...] = (), optional_values: tuple[str, ...] = ()) -> Batch:
        digests = self.listing.cached("digests", lambda: Digests(self.store.read_ref(_digests_ref(self.paths))))
        return Batch(self.files, self.layout(values, optional_values), digests, self.max_line_mb * 2**20)
