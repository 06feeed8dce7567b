"""The stages that score the working set and gather the scores."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import load_file

from capprov.attribution.tables import score_table, write_extremes
from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Stage
from capprov.messages.errors import NotBuilt
from capprov.messages.progress import console, progress
from capprov.models.loading import load_tokenizer
from capprov.schemas import write_table
from capprov.schemas.attribution import DOCUMENT_SCORES, EXCLUDED_DOCUMENTS, SHARD_DOCUMENTS, TOP_DOCUMENTS
from capprov.schemas.corpus import DOCUMENTS_FILE
from capprov.stages.attribution.gradients import (
    GradientStage,
    QueryVectors,
    benchmark_order,
    gradient_recipe,
    load_engine,
    load_metric,
    metric_recipe,
)
from capprov.stages.corpus import SHARDS, shard_digest
from capprov.stages.evaluation import query_set_key
from capprov.stages.models import pinned_model
from capprov.store.recipes import Recipe


class MissingShards(NotBuilt):
    def __init__(self, keys: list[str], advice: str) -> None:
        super().__init__("shard_scores", keys[0])
        listed = ", ".join(keys[:30]) + (f" and {len(keys) - 30} more" if len(keys) > 30 else "")
        self.args = (f"shard_scores is missing for {listed}. {advice}",)


def scored_shards(pipeline: Pipeline) -> list[str]:
    """The shards that are aggregated: all of them, or with `allow_partial` those of the complete waves."""
    shards = pipeline.table("shards").to_pylist()
    missing = [shard for shard in shards if not pipeline.output("shard_scores", shard["shard"]).exists]
    broken_waves = {shard["wave"] for shard in missing}
    complete = [shard["shard"] for shard in shards if shard["wave"] not in broken_waves]
    if missing and not (complete and pipeline.study.attribution.allow_partial):
        advice = "Backfill them, or set attribution.allow_partial to use the complete waves."
        raise MissingShards([shard["shard"] for shard in missing], advice if complete else "No wave is complete.")
    return complete


def scored_recipe(pipeline: Pipeline) -> Recipe:
    return {key: pipeline.output("shard_scores", key) for key in scored_shards(pipeline)}


def shard_documents(pipeline: Pipeline, key: str) -> pa.Table:
    """A shard's rows of the working set and their `scored_tokens`, in the order of its stored arrays."""
    scored = pipeline.output("shard_scores", key).table("shard_documents")
    documents = pipeline.output("working_set", key).table("working_set")
    if not scored["doc_id"].equals(documents["doc_id"]):
        raise RuntimeError(f"shard_scores[{key}] does not list the documents of working_set[{key}] in their order")
    return documents.append_column("scored_tokens", scored["scored_tokens"])


class ShardScores(GradientStage):
    """One row for each document of one topic in one wave. A single gradient pass scores it against every benchmark
    and adds it to its bin's gradient sum."""

    name = "shard_scores"
    deps = ("preflight", "working_set", "query_vectors", "preconditioner")
    partitions = SHARDS
    tables = {"shard_documents": SHARD_DOCUMENTS}

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {
            "documents": shard_digest(pipeline, key),
            "benchmarks": pipeline.cached("benchmark_order", lambda: list(benchmark_order(pipeline).values())),
            "vectors_code": QueryVectors.version,
            **pipeline.study.attribution.model_dump(include={"max_tokens", "keep_index"}),
            **gradient_recipe(pipeline, "documents"),
            **metric_recipe(pipeline),
        }

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        import torch
        from safetensors.torch import save_file

        from capprov.attribution.passes import GradientPass, document_windows
        from capprov.attribution.scoring import ShardScorer

        settings, shard = pipeline.study.attribution, pipeline.output("working_set", key)
        documents = shard.table("working_set")
        vectors = [pipeline.output("query_vectors", query_set_key(name)) for name in benchmark_order(pipeline)]
        means = torch.from_numpy(np.stack([load_file(v.file("vectors.safetensors"))["mean"] for v in vectors]))
        engine, tokenizer = load_engine(pipeline, "documents"), load_tokenizer(pinned_model(pipeline, "documents"))
        scorer = ShardScorer(
            load_metric(pipeline, engine.device.type),
            means.to(engine.device),
            documents["bin_id"].to_pylist(),
            documents["rank"].to_pylist(),
            keep=settings.keep_index,
        )
        work = GradientPass(f"Scoring {key}", "documents", len(documents), scorer.totals, scorer.update)
        facts = work.run(
            engine,
            document_windows(shard.file(DOCUMENTS_FILE), tokenizer, settings.max_tokens),
            parts=out / "index" if settings.keep_index else None,
            checkpoints=pipeline.output(self.name, key).checkpoints,
        )
        save_file({"scores": scorer.totals["scores"]}, out / "scores.safetensors")  # [documents, benchmarks, P]
        save_file(scorer.bin_sums(), out / "bin_sums.safetensors")
        columns = {name: documents[name] for name in SHARD_DOCUMENTS.names[:-1]} | {"scored_tokens": work.tokens}
        write_table(out / "shard_documents.parquet", columns, SHARD_DOCUMENTS)
        return facts


class DocumentScores(Stage):
    """One row for each document and benchmark. A positive score supports the benchmark."""

    name = "document_scores"
    deps = ("shard_scores", "working_set")
    tables = {
        "document_scores": DOCUMENT_SCORES,
        "top_documents": TOP_DOCUMENTS,
        "excluded_documents": EXCLUDED_DOCUMENTS,
    }

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {
            "shards": scored_recipe(pipeline),
            "planned": pipeline.keys("shard_scores"),
            "benchmarks": list(benchmark_order(pipeline)),
            "top_k": pipeline.study.attribution.top_k,
        }

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        shards, names, excluded = scored_shards(pipeline), list(benchmark_order(pipeline)), []
        with (
            pq.ParquetWriter(out / "document_scores.parquet", DOCUMENT_SCORES, compression="zstd") as writer,
            progress("Gathering scores", len(shards), "shards") as advance,
        ):
            for shard in shards:
                documents = shard_documents(pipeline, shard)
                scores = load_file(pipeline.output("shard_scores", shard).file("scores.safetensors"))["scores"]
                tables = [score_table(documents, name, scores[:, i]) for i, name in enumerate(names)]
                writer.write_table(pa.concat_tables(tables))
                excluded += documents["doc_id"].filter(documents["scored_tokens"].to_numpy() == 0).to_pylist()
                advance(1)
        write_extremes(out / "document_scores.parquet", out / "top_documents.parquet", pipeline.study.attribution.top_k)
        reasons = [{"doc_id": doc_id, "reason": "fewer than two tokens"} for doc_id in excluded]
        write_table(out / "excluded_documents.parquet", reasons, EXCLUDED_DOCUMENTS)
        return {"excluded": len(excluded), **self._coverage(pipeline, shards)}

    def _coverage(self, pipeline: Pipeline, shards: list[str]) -> Facts:
        waves = {row["shard"]: row["wave"] for row in pipeline.table("shards").to_pylist()}
        done, planned = len({waves[shard] for shard in shards}), len(set(waves.values()))
        if done < planned:
            console.print(f"warning: these scores are partial: {done} of {planned} waves are complete.")
        facts = [pipeline.output("shard_scores", shard).facts for shard in shards]
        tokens = sum(shard["tokens"] for shard in facts)
        seconds = sum(shard["tokens"] / shard["tokens_per_second"] for shard in facts if shard["tokens_per_second"])
        return {
            "documents": sum(shard["documents"] for shard in facts),
            "tokens": tokens,
            "tokens_per_second": round(tokens / seconds, 1) if seconds else 0,
            "partial": done < planned,
            "waves": done,
            "waves_planned": planned,
        }
