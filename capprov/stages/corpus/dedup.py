"""The stages that find the first copy of each id."""

import json
import math
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import pyarrow.parquet as pq

from capprov.corpus.dedup import BloomFilter, FirstCopyCursor, find_first_copies, new_in_any, split_ids, write_manifest
from capprov.graph import (
    STUDY,
    CheckResult,
    Facts,
    Input,
    Partitions,
    Reader,
    Recipe,
    Setting,
    Stage,
    check,
    stands_for,
)
from capprov.messages import Advance, CapprovError, console, progress
from capprov.schemas.corpus import DEDUP_MANIFEST
from capprov.stages.corpus.checks import repeated_id
from capprov.stages.corpus.scan import IdScan
from capprov.stages.corpus.sources import BATCHES, SourceShards, source_batches
from capprov.study import Study


def part_count(batches: int) -> int:
    """About the square root, since each batch writes a file for each part. A power of two, so that it seldom moves."""
    return int(2 ** math.ceil(math.log2(max(batches, 1)) / 2))


def slice_count(batches: int) -> int:
    """Fewer, since each slice of a Bloom filter reads every id."""
    return math.ceil(part_count(batches) / 4)


def number_and_count(key: str) -> tuple[int, int]:
    """The number counts from 0."""
    place, count = map(int, key.split("-of-"))
    return place - 1, count


def _numbered(name: str, count_for: Callable[[int], int]) -> Partitions:
    def keys(count: int) -> list[str]:
        return [f"{number + 1:02d}-of-{count:02d}" for number in range(count)]

    return Partitions(name, lambda listing: keys(count_for(len(source_batches(listing)))), SourceShards)


CORPUS_PARTS = _numbered("corpus_parts", part_count)
FILTER_SLICES = _numbered("filter_slices", slice_count)


_SCAN_FILE, _FIRSTS_FILE = "id_scan.parquet", "first_copies.parquet"


class IdBuckets(Stage):
    """The corpus's ids, split up to find copies.

    The ids of a batch of source files, split by their hash into one file for each partition of `first_copies`.
    """

    name = "id_buckets"
    interim = True
    partitions = BATCHES

    scan = Input(IdScan)
    listing = Input(SourceShards)

    @stands_for(listing)
    def _split(self) -> Recipe:
        return {"buckets": len(CORPUS_PARTS.keys(self.listing))}

    def build(self, out: Path) -> Facts:
        scan, buckets = self.scan.output, [out / f"{key}.parquet" for key in CORPUS_PARTS.keys(self.listing)]
        with progress(f"Splitting the ids of {self.key}", scan.facts["rows"], "rows") as advance:
            split_ids(scan.file(_SCAN_FILE), buckets, advance)
        return {"rows": scan.facts["rows"], "buckets": len(buckets)}


class FirstCopies(Stage):
    """Which copy of each document is kept.

    For each id in one bucket: which row is its first copy, how many copies it has, and whether they differ.
    """

    name = "first_copies"
    interim = True
    partitions = CORPUS_PARTS

    buckets = Input(IdBuckets)

    def build(self, out: Path) -> Facts:
        files = [output.file(f"{self.key}.parquet") for output in self.buckets.outputs]
        return {"ids": find_first_copies(files, out / _FIRSTS_FILE)}


class BloomSlices(Stage):
    """What a Bloom filter would take for copies.

    For each row of the corpus: whether one slice of the Bloom filter takes its id to be new.
    """

    name = "bloom_slices"
    interim = True
    partitions = FILTER_SLICES

    scans = Input(IdScan)

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return study.corpus.dedup == "bloom"

    def build(self, out: Path) -> Facts:
        rows = sum(scan.facts["rows"] for scan in self.scans.outputs)
        seen = BloomFilter(rows, *number_and_count(self.key))
        with progress(f"Filling slice {self.key} of the Bloom filter", rows, "rows") as advance:
            for batch in self.scans.keys:
                seen.add_scan(self.scans[batch].file(_SCAN_FILE), out / f"{batch}.bits", advance)
        return {"rows": rows}


class DedupManifest(Stage):
    """The corpus's documents, without copies.

    One row for each distinct id: where its first copy is, how many copies it has, and whether their texts differ.
    """

    name = asset = "dedup_manifest"
    tables = {"dedup_manifest": DEDUP_MANIFEST}

    scans = Input(IdScan)
    firsts = Input(FirstCopies)
    slices = Input(BloomSlices, optional=True)
    method = Setting(STUDY.corpus.dedup)
    paths = Setting(STUDY.corpus.paths, changes_result=False)

    @stands_for(firsts, slices)
    def _spread(self) -> Recipe:
        """They follow from the scans, and how the work is cut changes no result."""
        return {}

    def build(self, out: Path) -> Facts:
        scans = self.scans.outputs
        totals = {name: sum(scan.facts[name] for scan in scans) for name in ("rows", "bad_rows", "removed_texts")}
        if not totals["rows"]:
            skipped = self.scans.table("skipped_rows").slice(0, 1).to_pylist()
            why = "".join(" Every row was skipped: {source_file}:{source_row}: {reason}".format(**r) for r in skipped)
            raise CapprovError(f"corpus.paths: {', '.join(self.paths)} holds no documents.{why}")
        with progress("Deduplicating", totals["rows"], "rows") as advance:
            counts = self._write_batches(out, advance)
        if skipped_count := totals["bad_rows"] + totals["removed_texts"]:
            console.print(f"Rows left out: {skipped_count:,}. The table skipped_rows lists them.")
        if conflicts := counts["text_conflicts"]:
            console.print(
                f"Ids with two or more texts: {conflicts:,}. Only the first is kept: see text_conflict in the table "
                "dedup_manifest. To tell documents apart by their text, set corpus.fields.id: null."
            )
        structured = sum(scan.facts.get("chats_and_token_records", 0) for scan in scans)
        return totals | counts | {"chats_and_token_records": structured}

    def _write_batches(self, out: Path, advance: Advance) -> dict[str, int]:
        """Each batch's file is a checkpoint until all are written."""
        checkpoints, kept, counts = self.own.checkpoints, {}, Counter[str]()
        with ExitStack() as stack:
            files = [stack.enter_context(pq.ParquetFile(output.file(_FIRSTS_FILE))) for output in self.firsts.outputs]
            firsts = list(map(FirstCopyCursor, files))
            for number, batch in enumerate(self.scans.keys):
                table, notes = f"{batch}.parquet", f"{batch}.json"
                if checkpoints.load(table) and checkpoints.load(notes):
                    advance(self.scans[batch].facts["rows"])
                else:
                    answers = [output.file(f"{batch}.bits") for output in self.slices.outputs]
                    scan, new = self.scans[batch].file(_SCAN_FILE), new_in_any(answers) if answers else None
                    with checkpoints.saving(notes) as summary, checkpoints.saving(table) as path:
                        summary.write_text(json.dumps(write_manifest(scan, number, firsts, new, path, advance)))
                kept[batch], own = json.loads((checkpoints.folder / notes).read_text())
                counts.update(own)
        (out / self.name).mkdir()
        for batch in kept:
            shutil.move(checkpoints.folder / f"{batch}.parquet", out / self.name)
        (out / "kept.json").write_text(json.dumps(kept))
        return dict(counts)

    @check("No id has two rows.")
    def ids_are_unique(self) -> CheckResult:
        if (repeated := repeated_id(self.store, self.own.table_files("dedup_manifest"))) is not None:
            return CheckResult(False, f"{repeated!r} has two rows")
        return CheckResult(True, "every id has one row")


def kept_digest(manifest: Reader, batch: str) -> str:
    """Of which of the batch's rows are first copies. Other batches can change without changing it."""
    return str(manifest.cached("kept", lambda: json.loads(manifest.output.file("kept.json").read_text()))[batch])
