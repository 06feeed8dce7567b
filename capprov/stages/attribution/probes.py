"""The stages that score any benchmark or probe from stored vectors, with no pass over the corpus."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import save_file

from capprov.attribution.tables import score_table
from capprov.graph import STUDY, Facts, Input, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import tracked
from capprov.models.loading import device, release_model
from capprov.schemas import attribution as schemas
from capprov.stages.attribution.documents import INDEX_FOLDER, ScoredShards
from capprov.stages.attribution.gradients import QueryGradients, QueryVectors, stored_gradients
from capprov.stages.attribution.left_out import LeftOutSums
from capprov.stages.attribution.method import Method
from capprov.stages.evaluation.items import QUERY_SETS, query_set_name
from capprov.store import Output

if TYPE_CHECKING:
    from torch import Tensor

    from capprov.attribution.scoring import Extremes


def _query_vectors(gradients: Output, method: Method, device: str = "cpu") -> Iterator[tuple[Tensor, Tensor]]:
    metric = method.query_metric(device)
    return ((rows, metric.vectors(part.to(device))) for rows, part in stored_gradients(gradients))


def bin_arrays(
    shards: Iterable[Output], vectors: Output, gradients: Output, method: Method, bins: int
) -> dict[str, np.ndarray]:
    """Scores one query set against these shards' bin sums. `QUERY_BIN_ARRAYS` describes the arrays."""
    from safetensors.torch import load_file

    from capprov.attribution.scoring import bin_scores

    stored = load_file(vectors.file("vectors.safetensors"))
    sums = (load_file(output.file("bin_sums.safetensors")) for output in shards)
    arrays = bin_scores(sums, bins, stored["mean"], stored["groups"], _query_vectors(gradients, method))
    return {name: array.numpy() for name, array in arrays.items()}


class _AgainstStoredVectors(Stage):
    partitions = QUERY_SETS

    scored = Uses(ScoredShards)
    vectors = Input(QueryVectors)
    gradients = Input(QueryGradients, through=vectors)
    method = Uses(Method, through=vectors)
    sets = Setting(STUDY.query_sets, through=vectors)

    def _query_ids(self) -> pa.Array:
        return self.gradients.table("gradient_queries")["query_id"].combine_chunks()


class QueryBinScores(_AgainstStoredVectors):
    """Each bin's influence on each question.

    One row of `bin_sum_scores` for each bin: a query set's mean score, from the stored bin sums. The table
    `query_bin_scores` has it for each query.
    """

    name = "query_bin_scores"
    tables = schemas.QUERY_BIN_SCORES

    taxonomy = Setting(STUDY.taxonomy)
    left_out = Input(LeftOutSums, optional=True)
    benchmarks = Setting(STUDY.benchmarks)

    @stands_for(taxonomy)
    def _bins(self) -> Recipe:
        return {"bins": self.taxonomy.bins}

    @stands_for(left_out, benchmarks)
    def _taken_out(self) -> Recipe:
        """Only a probe's recipe names the left-out documents' sums. A benchmark has a score for each document."""
        is_probe = query_set_name(self.sets, self.key) not in self.benchmarks
        return {"left_out": self.left_out.outputs} if is_probe and self.left_out.keys else {}

    def build(self, out: Path) -> Facts:
        name = query_set_name(self.sets, self.key)
        shards = tracked(f"Bin sums for {name}", self.scored.shards.outputs, "shards")
        against = self.vectors.output, self.gradients.output, self.method, self.taxonomy.size
        save_file(arrays := bin_arrays(shards, *against), out / schemas.QUERY_BIN_ARRAYS)
        if self._taken_out:
            kept = bin_arrays([*self.scored.shards.outputs, *self.left_out.outputs], *against)
            save_file(kept, out / schemas.KEPT_BIN_ARRAYS)

        topics, formats = (pa.array(axis) for axis in zip(*self.taxonomy.bins, strict=True))
        counts, ids = arrays["counts"].sum(0), self._query_ids()

        def of_bins(bins: np.ndarray) -> dict:
            labels = {"topic": topics.take(bins), "format": formats.take(bins), "bin_id": (bins + 1).astype(np.int32)}
            return {"benchmark": pa.repeat(name, len(bins)), **labels}

        means = pa.array(arrays["projections"].mean(0, dtype=float), mask=counts == 0)
        by_bin = of_bins(np.arange(len(counts))) | {"doc_count": counts, "mean_score": means}
        filled = np.flatnonzero(counts)
        by_query = of_bins(np.tile(filled, len(ids))) | {
            "query_id": ids.take(np.arange(len(ids)).repeat(len(filled))),
            "score": arrays["queries"][:, filled].ravel(),
        }
        rows = {"benchmark": [name] * len(ids), "query_id": ids}
        self.write_tables(out, bin_sum_scores=by_bin, query_bin_scores=by_query, query_bin_rows=rows)
        return {"queries": len(ids), "bins": len(filled)}


class IndexScores(_AgainstStoredVectors):
    """The strongest documents for each question.

    One row for each query and each of its most supporting and most opposing documents, found in the stored index.
    For a probe, the table `probe_scores` also has every document's score.
    """

    name = "index_scores"
    deferred = True
    tables = {"query_top_documents": schemas.QUERY_TOP_DOCUMENTS, "probe_scores": schemas.DOCUMENT_SCORES}
    only_if = STUDY.attribution.keep_index
    gpu = True

    benchmarks = Setting(STUDY.benchmarks)
    top_k = Setting(STUDY.attribution.query_top_k)

    @stands_for(benchmarks)
    def _role(self) -> Recipe:
        return {"is_probe": query_set_name(self.sets, self.key) not in self.benchmarks}

    def build(self, out: Path) -> Facts:
        import torch
        from safetensors.torch import load_file

        from capprov.attribution.index import index_vectors
        from capprov.attribution.passes import read_parts
        from capprov.attribution.scoring import Extremes, dots

        release_model()
        name, ids, shards, where = query_set_name(self.sets, self.key), self._query_ids(), self.scored.shards, device()
        mean = load_file(self.vectors.output.file("vectors.safetensors"))["mean"].to(where)
        queries = mean.new_zeros(len(ids), *mean.shape)
        for rows, vectors in _query_vectors(self.gradients.output, self.method, where.type):
            queries[rows] = vectors
        sides = {side: Extremes(len(ids), self.top_k, sign, where) for side, sign in (("top", 1), ("bottom", -1))}
        labels, offset = [], 0
        with pq.ParquetWriter(out / "probe_scores.parquet", schemas.DOCUMENT_SCORES, compression="zstd") as writer:
            for key in tracked(f"Index against {name}", shards.keys, "shards"):
                documents = self.scored.documents(key)
                scores = torch.zeros(len(documents), len(mean))
                for rows, vectors in index_vectors(read_parts(shards[key].folder(INDEX_FOLDER)), mean):
                    scores[rows] = dots(vectors, mean[None])[:, 0].cpu()
                    by_query = dots(queries, vectors).mean(-1)
                    for side in sides.values():
                        side.add(by_query, rows.to(where) + offset)
                if self._role["is_probe"]:
                    writer.write_table(score_table(documents, name, scores.numpy()))
                labels.append(documents.select(["doc_id", "topic", "format", "bin_id"]))
                offset += len(documents)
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
    return pa.table(columns | {name: chosen[name] for name in chosen.column_names}, schema=schemas.QUERY_TOP_DOCUMENTS)
