"""The stages that draw the working set and the preconditioner sample, and gather their texts."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from capprov.corpus.enrichment import rows_by_file
from capprov.corpus.extraction import extract_texts, join_texts, partition_of
from capprov.corpus.plan import (
    Partition,
    digest_columns,
    draw_samples,
    make_parts,
    make_shards,
    split_by,
    underfilled_bins,
)
from capprov.corpus.sampling import bin_quotas
from capprov.corpus.statistics import count_bins
from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Partitions, Stage
from capprov.messages.errors import CapprovError
from capprov.messages.progress import progress
from capprov.schemas import corpus as schemas
from capprov.schemas import write_table
from capprov.stages.corpus.checks import SAMPLE_IS_DEDUPLICATED
from capprov.stages.corpus.sources import BATCHES, batch_recipe, rereader, source_batches
from capprov.store import Output
from capprov.store.recipes import Recipe
from capprov.study import Study


class WorkingSetManifest(Stage):
    """One row for each shard of the working set: one topic in one wave. `sampling_plan` lists the drawn documents."""

    name = "working_set_manifest"
    deps = ("corpus_manifest",)
    tables = {
        "shards": schemas.SHARDS,
        "preconditioner_parts": schemas.PRECONDITIONER_PARTS,
        "underfilled_bins": schemas.UNDERFILLED_BINS,
        "sampling_plan": schemas.SAMPLING_PLAN,
    }
    checks = (SAMPLE_IS_DEDUPLICATED,)

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        preconditioner = pipeline.study.attribution.preconditioner
        return {
            "corpus": pipeline.output("corpus_manifest"),
            "sample": pipeline.study.sample,
            "preconditioner": preconditioner and [preconditioner.docs, preconditioner.docs_per_partition],
        }

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        settings, taxonomy, preconditioner = (
            pipeline.study.sample,
            pipeline.study.taxonomy,
            pipeline.study.attribution.preconditioner,
        )
        manifests = pipeline.table_files("corpus_manifest")
        counts = count_bins(manifests, taxonomy.size, settings.min_tokens)
        if not counts.eligible.any():
            raise CapprovError(
                f"sample.min_tokens: no labelled document has {settings.min_tokens} tokens or more; "
                f"their mean is {counts.tokens.sum() / counts.documents.sum():.0f}. Lower it."
            )
        quotas = bin_quotas(settings, counts.eligible.tolist())
        with progress("Sampling", pipeline.output("corpus_manifest").facts["documents"], "documents") as advance:
            uniform_docs = preconditioner.docs if preconditioner else 0
            drawn, uniform = draw_samples(manifests, settings, quotas, uniform_docs, advance)
        short = underfilled_bins(drawn, quotas, taxonomy)
        facts = {
            "documents": len(drawn),
            "tokens": pc.sum(drawn["token_count"]).as_py(),
            "filled_bins": len(drawn["bin_id"].unique()),
            "underfilled_bins": len(short),
            "below_token_floor": int(counts.documents.sum() - counts.eligible.sum()),
            "preconditioner_documents": len(uniform),
        }
        shards = make_shards(drawn, taxonomy, settings.wave_size)
        parts = make_parts(uniform, preconditioner.docs_per_partition) if preconditioner else []
        del drawn  # the shards hold a copy, and writing the plan makes another
        shard_rows = [_shard_row(shard, settings.wave_size) for shard in shards]
        part_rows = [{"part": part.key, "doc_count": len(part.documents), "digest": part.digest} for part in parts]
        write_table(out / "shards.parquet", shard_rows, schemas.SHARDS)
        write_table(out / "preconditioner_parts.parquet", part_rows, schemas.PRECONDITIONER_PARTS)
        write_table(out / "underfilled_bins.parquet", short, schemas.UNDERFILLED_BINS)
        _write_plan(pipeline, [*shards, *parts], out)
        return facts | {"shards": len(shards), "waves": shard_rows[-1]["wave"] + 1}


def _shard_row(shard: Partition, wave_size: int) -> dict[str, Any]:
    first = shard.documents.slice(0, 1).to_pylist()[0]
    row = {"shard": shard.key, "topic": first["topic"], "wave": first["rank"] // wave_size}
    return row | {"doc_count": len(shard.documents), "digest": shard.digest}


def _write_plan(pipeline: Pipeline, partitions: list[Partition], out: Path) -> None:
    """One file for each batch that holds a drawn document, and digests that let each reader skip unchanged work."""
    batches = source_batches(pipeline)
    keys, names = list(batches), pa.array([file.name for files in batches.values() for file in files])
    batch_numbers = pa.array([number for number, files in enumerate(batches.values()) for _ in files])
    plan = pa.concat_tables(partition.documents.cast(schemas.SAMPLING_PLAN) for partition in partitions)
    columns = schemas.SAMPLING_PLAN.names
    digests = {"partitions": {p.key: digest_columns(p.documents, columns) for p in partitions}, "batches": {}}
    (out / "sampling_plan").mkdir()
    for number, rows in split_by(plan, batch_numbers.take(pc.index_in(plan["source_file"], names)).to_numpy()):
        pq.write_table(rows, out / "sampling_plan" / f"{keys[number]}.parquet", compression="zstd")
        digests["batches"][keys[number]] = digest_columns(rows, columns)
    (out / "digests.json").write_text(json.dumps(digests))


def _plan_digests(pipeline: Pipeline) -> dict[str, dict[str, str]]:
    manifest = pipeline.output("working_set_manifest")
    return pipeline.cached("plan_digests", lambda: json.loads(manifest.file("digests.json").read_text()))


def _content_digests(pipeline: Pipeline, table: str, key: str) -> dict[str, str]:
    return pipeline.cached(
        ("digests", table), lambda: {row[key]: row["digest"] for row in pipeline.table(table).to_pylist()}
    )


SHARDS = Partitions("shards", lambda run: list(_content_digests(run, "shards", "shard")), "working_set_manifest")
PRECONDITIONER_PARTS = Partitions(
    "preconditioner_parts",
    lambda run: list(_content_digests(run, "preconditioner_parts", "part")),
    "working_set_manifest",
)


def _digest(pipeline: Pipeline, table: str, column: str, key: str) -> str:
    digests = _content_digests(pipeline, table, column)
    if key not in digests:
        raise CapprovError(f"the study's current sample has no {column} {key!r}")
    return digests[key]


def shard_digest(pipeline: Pipeline, key: str) -> str:
    """Of the shard's ids, texts, bins, ranks and token counts. Where they lie in the corpus does not count."""
    return _digest(pipeline, "shards", "shard", key)


def part_digest(pipeline: Pipeline, key: str) -> str:
    """Of the preconditioner part's ids and texts."""
    return _digest(pipeline, "preconditioner_parts", "part", key)


class SampledTexts(Stage):
    """One row for each document drawn from a batch of source files, with its text. Each file is read once."""

    name = "sampled_texts"
    deps = ("working_set_manifest",)
    partitions = BATCHES
    tables = {"sampled_texts": schemas.SAMPLED_TEXTS}

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        plan = _plan_digests(pipeline)["batches"].get(key)
        return {**batch_recipe(pipeline, key), "plan": plan, "urls": pipeline.study.corpus.url_fields}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        plan = schemas.SAMPLING_PLAN.empty_table()
        if key in _plan_digests(pipeline)["batches"]:
            plan = pq.ParquetFile(pipeline.output("working_set_manifest").file(f"sampling_plan/{key}.parquet")).read()
        urls = pipeline.study.corpus.url_fields
        with progress(f"Collecting the texts of {key}", len(plan), "documents") as advance:
            extract_texts(
                source_batches(pipeline)[key], plan, rereader(pipeline, tuple(urls)), urls, out / self.name, advance
            )
        return {"texts": len(plan)}


def _text_files(pipeline: Pipeline) -> dict[str, list[tuple[Output, str]]]:
    """The files of `sampled_texts`, by the partition that they belong to."""
    files: dict[str, list[tuple[Output, str]]] = {}
    for batch in _plan_digests(pipeline)["batches"]:
        output = pipeline.output("sampled_texts", batch)
        for name in output.names:
            files.setdefault(partition_of(name), []).append((output, name))
    return files


class _Documents(Stage):
    """A partition of documents, as JSONL and a table."""

    deps = ("working_set_manifest", "sampled_texts")

    def documents_recipe(self, pipeline: Pipeline, key: str, content: str) -> Recipe:
        return {
            "content": content,
            "rows": _plan_digests(pipeline)["partitions"][key],
            "urls": pipeline.study.corpus.url_fields,
        }

    def write(self, pipeline: Pipeline, key: str, out: Path, order: tuple[str, ...], **added: Any) -> Facts:
        pieces = [
            output.file(name) for output, name in pipeline.cached("text_files", lambda: _text_files(pipeline))[key]
        ]
        rows = join_texts(pieces, order, out / schemas.DOCUMENTS_FILE)
        if digest_columns(rows, schemas.SAMPLING_PLAN.names) != _plan_digests(pipeline)["partitions"][key]:
            raise RuntimeError(f"the sampled texts of {key} differ from the sampling plan")
        schema = self.tables[self.name]
        columns = {name: [added[name]] * len(rows) if name in added else rows[name] for name in schema.names}
        write_table(out / f"{self.name}.parquet", columns, schema)
        return {"documents": len(rows), "tokens": pc.sum(rows["token_count"]).as_py()}


class WorkingSet(_Documents):
    """One row for each sampled document of one topic in one wave. Its text is in `documents.jsonl`."""

    name = "working_set"
    partitions = SHARDS
    tables = {"working_set": schemas.WORKING_SET}

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return self.documents_recipe(pipeline, key, shard_digest(pipeline, key))

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        return self.write(pipeline, key, out, ("bin_id", "rank"), shard=key, wave=int(key.rpartition("-w")[2]))


class PreconditionerSample(_Documents):
    """One row for each document in one part of a uniform sample of the corpus. Its text is in `documents.jsonl`."""

    name = "preconditioner_sample"
    partitions = PRECONDITIONER_PARTS
    tables = {"preconditioner_sample": schemas.PRECONDITIONER_SAMPLE}

    def enabled(self, study: Study) -> bool:
        return study.attribution.preconditioner is not None

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return self.documents_recipe(pipeline, key, part_digest(pipeline, key))

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        return self.write(pipeline, key, out, ("rank",), part=key)


def fetch_texts(pipeline: Pipeline, doc_ids: Collection[str]) -> dict[str, str]:
    """The texts of any documents of the dedup manifest, in one pass over the files that hold them."""
    wanted = pa.array(list(doc_ids), pa.string())
    places = []
    for path in pipeline.table_files("dedup_manifest"):
        for piece in pq.ParquetFile(path).iter_batches(2**18, columns=["doc_id", "source_file", "source_row"]):
            places.append(piece.filter(pc.is_in(piece["doc_id"], wanted)))
    files = [file for batch in source_batches(pipeline).values() for file in batch]
    texts: dict[str, str] = {}
    with progress("Collecting texts", len(wanted), "documents") as advance:
        for documents in rereader(pipeline).read(files, rows_by_file(places)):
            texts.update(zip(documents.ids.to_pylist(), documents.texts.to_pylist(), strict=True))
            advance(len(documents))
    if missing := set(doc_ids) - set(texts):
        raise CapprovError(f"the document {min(missing)!r} is not in the dedup manifest")
    return texts
