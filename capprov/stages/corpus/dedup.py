"""The stages that find the first copy of each id."""

import json
from pathlib import Path

from capprov.corpus.dedup import deduplicate
from capprov.corpus.scan import scan_files
from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Stage
from capprov.messages.errors import CapprovError
from capprov.messages.progress import console, progress
from capprov.schemas.corpus import DEDUP_MANIFEST, ID_SCAN, SKIPPED_ROWS
from capprov.stages.corpus.checks import IDS_ARE_UNIQUE
from capprov.stages.corpus.sources import BATCHES, batch_recipe, record_layout, source_batches, source_digests
from capprov.store.recipes import Recipe


class IdScan(Stage):
    """One row for each row of a batch of source files: its id, the hash of its text and its place."""

    name = "id_scan"
    deps = ("source_shards",)
    partitions = BATCHES
    tables = {"id_scan": ID_SCAN, "skipped_rows": SKIPPED_ROWS}

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return batch_recipe(pipeline, key)

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        files, corpus = source_batches(pipeline)[key], pipeline.study.corpus
        with progress(f"Scanning {key}", sum(file.size for file in files) / 1e6, "MB") as advance:
            return scan_files(
                files,
                record_layout(pipeline),
                source_digests(pipeline),
                out,
                max_line_bytes=corpus.max_line_mb * 2**20,
                skip_bad_rows=corpus.skip_bad_rows,
                advance=advance,
            )


class DedupManifest(Stage):
    """One row for each distinct id: where its first copy is, how many copies it has, and whether their texts differ."""

    name = "dedup_manifest"
    deps = ("id_scan",)
    tables = {"dedup_manifest": DEDUP_MANIFEST}
    checks = (IDS_ARE_UNIQUE,)

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {"scans": pipeline.outputs("id_scan"), "method": pipeline.study.corpus.dedup}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        scans = {batch: pipeline.output("id_scan", batch) for batch in pipeline.keys("id_scan")}
        totals = {name: sum(s.facts[name] for s in scans.values()) for name in ("rows", "bad_rows", "removed_texts")}
        if not totals["rows"]:
            skipped = pipeline.table("skipped_rows").slice(0, 1).to_pylist()
            why = "".join(" Every row was skipped: {source_file}:{source_row}: {reason}".format(**r) for r in skipped)
            raise CapprovError(f"corpus.paths: {', '.join(pipeline.study.corpus.paths)} holds no documents.{why}")
        files = {batch: scan.file("id_scan.parquet") for batch, scan in scans.items()}
        with progress("Deduplicating", totals["rows"], "rows") as advance:
            bloom = pipeline.study.corpus.dedup == "bloom"
            kept, counts = deduplicate(files, totals["rows"], out / "dedup_manifest", bloom=bloom, advance=advance)
        (out / "kept.json").write_text(json.dumps(kept))
        if skipped_count := totals["bad_rows"] + totals["removed_texts"]:
            console.print(f"Rows left out: {skipped_count:,}. The table skipped_rows lists them.")
        if conflicts := counts["text_conflicts"]:
            console.print(
                f"Ids with two or more texts: {conflicts:,}. Only the first is kept: see text_conflict in the table "
                "dedup_manifest. To tell documents apart by their text, set corpus.fields.id: null."
            )
        return totals | counts


def kept_digest(pipeline: Pipeline, batch: str) -> str:
    """Of which of the batch's rows are first copies. Other batches can change without changing it."""
    kept = pipeline.cached(
        "kept_rows", lambda: json.loads(pipeline.output("dedup_manifest").file("kept.json").read_text())
    )
    return str(kept[batch])
