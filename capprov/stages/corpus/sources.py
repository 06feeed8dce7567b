"""The stage that lists the corpus, and what the stages that read its files share."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from capprov.corpus.documents import RecordLayout
from capprov.corpus.enrichment import Rereader
from capprov.corpus.listing import list_corpus
from capprov.corpus.sources import SourceFile, make_batches
from capprov.files.digests import Digests
from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Partitions, Stage
from capprov.messages.progress import console, progress
from capprov.schemas import write_table
from capprov.schemas.corpus import SKIPPED_FILES, SOURCE_SHARDS
from capprov.store.recipes import Recipe, fingerprint

_HASHED_TOGETHER = 64


def _digests_ref(pipeline: Pipeline) -> str:
    return f"digests/{fingerprint(pipeline.study.corpus.paths)}"


class SourceShards(Stage):
    """One row for each file of the corpus, with the digest of its content and the batch that reads it."""

    name = "source_shards"
    deps = ("example_inputs",)
    tables = {"source_shards": SOURCE_SHARDS, "skipped_files": SKIPPED_FILES}
    observes = True

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        corpus = pipeline.study.corpus
        recipe = {"paths": corpus.paths, "text": corpus.fields.text, "files_per_batch": corpus.files_per_batch}
        return recipe | corpus.model_dump(include={"encoding"})

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        corpus = pipeline.study.corpus
        listing = list_corpus(corpus.paths, corpus.fields.text, corpus.encoding)
        digests, files = Digests(pipeline.store.read_ref(_digests_ref(pipeline))), list[SourceFile]()
        with progress("Listing the corpus", len(listing.files), "files") as advance, ThreadPoolExecutor(4) as pool:
            for start in range(0, len(listing.files), _HASHED_TOGETHER):
                group = listing.files[start : start + _HASHED_TOGETHER]
                measures = pool.map(lambda found: digests.measure(found.path, found.info), group)
                for found, measure in zip(group, measures, strict=True):
                    files.append(SourceFile(found.name, found.path, *measure))
                    advance(1)
        pipeline.store.write_ref(
            _digests_ref(pipeline), {f.path: digests.known[f.path] for f in files if f.path in digests.known}
        )

        batches = make_batches(files, pipeline.study.corpus.files_per_batch)
        rows = [
            {"source_file": file.name, "path": file.path, "bytes": file.size, "digest": file.digest, "batch": batch}
            for batch, members in batches.items()
            for file in members
        ]
        write_table(out / "source_shards.parquet", rows, SOURCE_SHARDS)
        skipped = [{"source_file": name, "reason": reason} for name, reason in listing.skipped.items()]
        write_table(out / "skipped_files.parquet", skipped, SKIPPED_FILES)
        for reason, count in Counter(listing.skipped.values()).items():
            example = next(name for name, why in listing.skipped.items() if why == reason)
            console.print(f"Not read ({reason}): {example}" + (f" and {count - 1} more" if count > 1 else ""))
        size = sum(file.size for file in files)
        return {"files": len(files), "bytes": size, "batches": len(batches), "skipped_files": len(skipped)}


def source_batches(pipeline: Pipeline) -> dict[str, list[SourceFile]]:
    """The files of each batch, in the order of the corpus."""

    def load() -> dict[str, list[SourceFile]]:
        batches: dict[str, list[SourceFile]] = {}
        for name, path, size, digest, batch in zip(*pipeline.table("source_shards").to_pydict().values(), strict=True):
            batches.setdefault(batch, []).append(SourceFile(name, path, size, digest))
        return batches

    return pipeline.cached("source_batches", load)


BATCHES = Partitions("source_batches", lambda run: list(source_batches(run)), found_by="source_shards")


def source_digests(pipeline: Pipeline) -> Digests:
    return pipeline.cached("source_digests", lambda: Digests(pipeline.store.read_ref(_digests_ref(pipeline))))


def record_layout(
    pipeline: Pipeline, values: tuple[str, ...] = (), optional_values: tuple[str, ...] = ()
) -> RecordLayout:
    corpus = pipeline.study.corpus
    return RecordLayout(
        corpus.fields.id, corpus.fields.text, corpus.missing_ids == "hash", values, optional_values, corpus.encoding
    )


def rereader(pipeline: Pipeline, values: tuple[str, ...] = (), optional_values: tuple[str, ...] = ()) -> Rereader:
    layout = record_layout(pipeline, values, optional_values)
    return Rereader(layout, source_digests(pipeline), pipeline.study.corpus.max_line_mb * 2**20)


def batch_recipe(pipeline: Pipeline, batch: str) -> Recipe:
    """What decides the rows of a batch. Where its files lie does not."""
    corpus = pipeline.study.corpus
    return {
        "files": fingerprint([[file.name, file.digest] for file in source_batches(pipeline)[batch]]),
        "fields": [corpus.fields.id, corpus.fields.text],
        "missing_ids": corpus.missing_ids,
        "skip_bad_rows": corpus.skip_bad_rows,
        # Without skipping, the limit decides only whether there is a result.
        "max_line_mb": corpus.max_line_mb if corpus.skip_bad_rows else None,
        **corpus.model_dump(include={"encoding"}),
    }
