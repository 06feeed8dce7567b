"""The stages that find the first copy of each id."""

import json
import math
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import pyarrow.parquet as pq

from capprov.corpus.dedup import BloomFilter, FirstCopyCursor, find_first_copies, split_ids, write_manifest
from capprov.files.database import connect
from capprov.graph import STUDY, CheckResult, Facts, Input, Partitions, Reader, Setting, Stage, check, stands_for
from capprov.messages import CapprovError, console, progress, tracked
from capprov.schemas.corpus import DEDUP_MANIFEST
from capprov.stages.corpus.scan import IdScan
from capprov.stages.corpus.sources import BATCHES, SourceShards, source_batches
from capprov.store import Recipe, Store
from capprov.study import Study

_SCAN_FILE, _FIRSTS_FILE = "id_scan.parquet", "first_copies.parquet"
_IDENTITY = ("doc_id", "text_hash", "source_file", "source_row")


def part_count(batches: int) -> int:
    """Into how many parts dedup and the draw cut the corpus: about the square root of its batches.

    Each batch writes a file for each part, so there are few. The count is a power of two, so that it seldom changes.
    """
    return int(2 ** math.ceil(math.log2(max(batches, 1)) / 2))


def slice_count(batches: int) -> int:
    """How many jobs share the Bloom filter. It is a quarter of `part_count`, since each job must read every id."""
    return math.ceil(part_count(batches) / 4)


def number_and_count(key: str) -> tuple[int, int]:
    """Reads a partition key such as `01-of-08` as (0, 8)."""
    place, count = map(int, key.split("-of-"))
    return place - 1, count


def _numbered(name: str, count_for: Callable[[int], int]) -> Partitions:
    def keys(listing: Reader) -> list[str]:
        count = count_for(len(source_batches(listing)))
        return [f"{number + 1:02d}-of-{count:02d}" for number in range(count)]

    return Partitions(name, keys, SourceShards)


CORPUS_PARTS = _numbered("corpus_parts", part_count)
FILTER_SLICES = _numbered("filter_slices", slice_count)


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
    def _bucket_count(self) -> Recipe:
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
        for batch in tracked(f"Filling slice {self.key} of the Bloom filter", self.scans.keys, "batches"):
            seen.add_scan(self.scans[batch].file(_SCAN_FILE), out / f"{batch}.bits")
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
    def _parts_change_no_result(self) -> Recipe:
        """The first copies and the Bloom filter follow from the scans alone, however the work is cut."""
        return {}

    def build(self, out: Path) -> Facts:
        scans = self.scans.outputs
        totals = {name: sum(scan.facts[name] for scan in scans) for name in ("rows", "bad_rows", "removed_texts")}
        if not totals["rows"]:
            skipped = self.scans.table("skipped_rows").slice(0, 1).to_pylist()
            why = "".join(" Every row was skipped: {source_file}:{source_row}: {reason}".format(**r) for r in skipped)
            raise CapprovError(f"corpus.paths: {', '.join(self.paths)} holds no documents.{why}")
        counts = self._write_batches(out)
        if skipped_count := totals["bad_rows"] + totals["removed_texts"]:
            console.print(f"Rows left out: {skipped_count:,}. The table skipped_rows lists them.")
        if conflicts := counts["text_conflicts"]:
            console.print(
                f"Ids with two or more texts: {conflicts:,}. Only the first is kept: see text_conflict in the table "
                "dedup_manifest. To tell documents apart by their text, set corpus.fields.id: null."
            )
        structured = sum(scan.facts.get("chats_and_token_records", 0) for scan in scans)
        return totals | counts | {"chats_and_token_records": structured}

    def _write_batches(self, out: Path) -> dict[str, int]:
        """Writes one file for each batch. Each is a checkpoint until all are written, so a killed job goes on."""
        checkpoints, kept, counts = self.own.checkpoints, {}, Counter[str]()
        with ExitStack() as stack:
            files = [stack.enter_context(pq.ParquetFile(output.file(_FIRSTS_FILE))) for output in self.firsts.outputs]
            firsts = list(map(FirstCopyCursor, files))
            for number, batch in enumerate(tracked("Deduplicating", self.scans.keys, "batches")):
                table, notes = f"{batch}.parquet", f"{batch}.json"
                if not (checkpoints.load(table) and checkpoints.load(notes)):
                    scan = self.scans[batch].file(_SCAN_FILE)
                    bloom = [output.file(f"{batch}.bits") for output in self.slices.outputs]
                    with checkpoints.saving(notes) as summary, checkpoints.saving(table) as path:
                        summary.write_text(json.dumps(write_manifest(scan, number, firsts, bloom, path)))
                kept[batch], own = json.loads((checkpoints.folder / notes).read_text())
                counts.update(own)
        (out / self.name).mkdir()
        for batch in kept:
            shutil.move(checkpoints.folder / f"{batch}.parquet", out / self.name)
        (out / "kept.json").write_text(json.dumps(kept))
        return dict(counts)

    @check("No id has two rows.")
    def ids_are_unique(self) -> CheckResult:
        """Checks that no id has two rows. To save work, it compares only the ids that share their hash with another."""
        met = "SELECT hash(doc_id) FROM ids GROUP BY ALL HAVING count(*) > 1"
        query = f"SELECT doc_id FROM ids WHERE hash(doc_id) IN ({met}) GROUP BY ALL HAVING count(*) > 1"
        if repeated := _first_value(self.store, query, ids=self.own.table_files("dedup_manifest")):
            return CheckResult(False, f"{repeated!r} has two rows")
        return CheckResult(True, "every id has one row")


def first_copies_file(manifest: Reader, batch: str) -> Path:
    """The file of `dedup_manifest` that lists one batch's first copies."""
    return manifest.output.file(f"dedup_manifest/{batch}.parquet")


def kept_digest(manifest: Reader, batch: str) -> str:
    """A hash of which of the batch's rows are first copies. Most changes to other batches leave it as it is."""
    return str(manifest.cached("kept", lambda: json.loads(manifest.output.file("kept.json").read_text()))[batch])


def stray_id(store: Store, rows: list[Path], manifest: Reader) -> str | None:
    """The id of one of these rows that is not a first copy in the dedup manifest, or None."""
    query = f"SELECT doc_id FROM own ANTI JOIN firsts USING ({', '.join(_IDENTITY)})"
    return _first_value(store, query, own=rows, firsts=manifest.table_files("dedup_manifest"))


def differing_column(store: Store, rows: list[Path], firsts: Path) -> str | None:
    """An identifying column in which these rows differ from a file of first copies, row by row, or None."""
    cases = " ".join(f"WHEN own.{name} IS DISTINCT FROM firsts.{name} THEN '{name}'" for name in _IDENTITY)
    query = f"SELECT CASE {cases} END AS name FROM own POSITIONAL JOIN firsts WHERE name IS NOT NULL"
    return _first_value(store, query, own=rows, firsts=[firsts])


def _first_value(store: Store, query: str, **views: list[Path]) -> str | None:
    with store.scratch() as folder, connect(views, spill=folder) as db:
        return str(row[0]) if (row := db.execute(f"{query} LIMIT 1").fetchone()) else None
