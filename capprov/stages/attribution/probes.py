"""The stages that score any query set with no pass over the corpus."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from capprov.attribution.tables import score_table
from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Stage
from capprov.messages.progress import progress
from capprov.schemas import write_table
from capprov.schemas.attribution import (
    BIN_SUM_SCORES,
    DOCUMENT_SCORES,
    QUERY_BIN_ARRAYS,
    QUERY_BIN_ROWS,
    QUERY_BIN_SCORES,
    QUERY_TOP_DOCUMENTS,
)
from capprov.stages.attribution.documents import scored_recipe, scored_shards, shard_documents
from capprov.stages.attribution.gradients import GradientStage, load_metric, query_gradients
from capprov.stages.evaluation import QUERY_SETS, query_set_name
from capprov.store.recipes import Recipe
from capprov.study import Study

if TYPE_CHECKING:
    from capprov.attribution.scoring import Extremes


def _query_ids(pipeline: Pipeline, key: str) -> pa.Array:
    return pipeline.output("query_gradients", key).table("gradient_queries")["query_id"].combine_chunks()


class QueryBinScores(Stage):
    """One row for each bin: a query set's mean score, from the stored gradient sums. The table `query_bin_scores`
    has it for each query."""

    name = "query_bin_scores"
    deps = ("shard_scores", "query_vectors", "query_gradients")
    partitions = QUERY_SETS
    tables = {"bin_sum_scores": BIN_SUM_SCORES, "query_bin_scores": QUERY_BIN_SCORES, "query_bin_rows": QUERY_BIN_ROWS}

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        bins = pipeline.study.taxonomy.bins
        return {"shards": scored_recipe(pipeline), "vectors": pipeline.output("query_vectors", key), "bins": bins}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from safetensors.torch import load_file, save_file

        from capprov.attribution.scoring import bin_scores

        name, metric, shards = query_set_name(pipeline, key), load_metric(pipeline), scored_shards(pipeline)
        vectors = load_file(pipeline.output("query_vectors", key).file("vectors.safetensors"))
        with progress(f"Bin sums for {name}", len(shards), "shards") as advance:

            def read(shard: str) -> dict:
                advance(1)
                return load_file(pipeline.output("shard_scores", shard).file("bin_sums.safetensors"))

            queries = ((rows, metric.vectors(gradients)) for rows, gradients in query_gradients(pipeline, key))
            arrays = bin_scores(
                map(read, shards), pipeline.study.taxonomy.size, vectors["mean"], vectors["groups"], queries
            )
        save_file(arrays, out / QUERY_BIN_ARRAYS)

        topics, formats = (pa.array(axis) for axis in zip(*pipeline.study.taxonomy.bins, strict=True))
        counts, ids = arrays["counts"].sum(0).numpy(), _query_ids(pipeline, key)

        def of_bins(bins: np.ndarray) -> dict:
            labels = {"topic": topics.take(bins), "format": formats.take(bins), "bin_id": (bins + 1).astype(np.int32)}
            return {"benchmark": pa.repeat(name, len(bins)), **labels}

        means = pa.array(arrays["projections"].double().mean(0).numpy(), mask=counts == 0)
        by_bin = of_bins(np.arange(len(counts))) | {"doc_count": counts, "mean_score": means}
        write_table(out / "bin_sum_scores.parquet", by_bin, BIN_SUM_SCORES)
        filled = np.flatnonzero(counts)
        by_query = of_bins(np.tile(filled, len(ids))) | {
            "query_id": ids.take(np.arange(len(ids)).repeat(len(filled))),
            "score": arrays["queries"].numpy()[:, filled].ravel(),
        }
        write_table(out / "query_bin_scores.parquet", by_query, QUERY_BIN_SCORES)
        write_table(out / "query_bin_rows.parquet", {"benchmark": [name] * len(ids), "query_id": ids}, QUERY_BIN_ROWS)
        return {"queries": len(ids), "bins": len(filled)}


class IndexScores(GradientStage):
    """From the stored index (Mode A): one row for each query and each of its most supporting and most opposing
    documents. For a probe, the table `probe_scores` also has every document's score."""

    name = "index_scores"
    deps = ("shard_scores", "working_set", "query_vectors", "query_gradients")
    partitions = QUERY_SETS
    tables = {"query_top_documents": QUERY_TOP_DOCUMENTS, "probe_scores": DOCUMENT_SCORES}

    def enabled(self, study: Study) -> bool:
        return study.attribution.keep_index

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {
            "shards": scored_recipe(pipeline),
            "vectors": pipeline.output("query_vectors", key),
            "is_probe": query_set_name(pipeline, key) not in pipeline.study.benchmarks,
            "top_k": pipeline.study.attribution.query_top_k,
        }

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        import torch
        from safetensors.torch import load_file

        from capprov.attribution.passes import read_parts
        from capprov.attribution.scoring import Extremes, dots
        from capprov.models.loading import device, release_model

        release_model()
        name, ids, shards, where = (
            query_set_name(pipeline, key),
            _query_ids(pipeline, key),
            scored_shards(pipeline),
            device(),
        )
        metric = load_metric(pipeline, where.type)
        mean = load_file(pipeline.output("query_vectors", key).file("vectors.safetensors"))["mean"].to(where)
        queries = mean.new_zeros(len(ids), *mean.shape)
        for rows, gradients in query_gradients(pipeline, key):
            queries[rows] = metric.vectors(gradients.to(where))
        k = pipeline.study.attribution.query_top_k
        sides = {"top": Extremes.start(len(ids), k, 1, where), "bottom": Extremes.start(len(ids), k, -1, where)}
        labels, offset = [], 0
        with (
            pq.ParquetWriter(out / "probe_scores.parquet", DOCUMENT_SCORES, compression="zstd") as writer,
            progress(f"Index against {name}", len(shards), "shards") as advance,
        ):
            for shard in shards:
                documents = shard_documents(pipeline, shard)
                scores = torch.zeros(len(documents), len(mean))
                for rows, stored in read_parts(pipeline.output("shard_scores", shard).folder("index")):
                    vectors = stored.to(where)
                    scores[rows] = dots(vectors, mean[None])[:, 0].cpu()
                    by_query = dots(queries, vectors).mean(-1)
                    for side in sides.values():
                        side.add(by_query, rows.to(where) + offset)
                if name not in pipeline.study.benchmarks:
                    writer.write_table(score_table(documents, name, scores.numpy()))
                labels.append(documents.select(["doc_id", "topic", "format", "bin_id"]))
                offset += len(documents)
                advance(1)
        tables = [_extremes_table(name, ids, side, best, pa.concat_tables(labels)) for side, best in sides.items()]
        pq.write_table(pa.concat_tables(tables), out / "query_top_documents.parquet", compression="zstd")
        return {"queries": len(ids), "documents": offset}


def _extremes_table(name: str, query_ids: pa.Array, side: str, best: Extremes, documents: pa.Table) -> pa.Table:
    queries, k = best.scores.shape
    chosen = documents.take(best.documents.flatten().cpu().numpy())
    columns = {
        "benchmark": pa.repeat(name, len(chosen)),
        "query_id": query_ids.take(np.arange(queries).repeat(k)),
        "side": pa.repeat(side, len(chosen)),
        "place": np.tile(np.arange(1, k + 1, dtype=np.int32), queries),
        "score": best.scores.flatten().cpu().numpy(),
    }
    return pa.table(columns | {column: chosen[column] for column in chosen.column_names}, schema=QUERY_TOP_DOCUMENTS)
