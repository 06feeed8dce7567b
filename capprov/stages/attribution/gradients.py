"""The stages before scoring: query gradients, the preconditioner and the benchmarks' vectors."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Stage
from capprov.messages.errors import CapprovError
from capprov.messages.progress import progress
from capprov.models.loading import beside_model, load_model, load_tokenizer
from capprov.schemas import write_table
from capprov.schemas.attribution import CURVATURE_MODULES, GRADIENT_QUERIES, PRECONDITIONER, QUERY_VECTORS
from capprov.schemas.corpus import DOCUMENTS_FILE
from capprov.stages.corpus import PRECONDITIONER_PARTS, part_digest
from capprov.stages.evaluation import QUERY_SETS, query_set_key, query_set_name
from capprov.stages.models import pinned_model
from capprov.store.recipes import Recipe, fingerprint
from capprov.study import Study
from capprov.study.attribution import Role

if TYPE_CHECKING:
    from torch import Tensor

    from capprov.attribution.engine import Engine
    from capprov.attribution.metric import Metric


def gradient_recipe(pipeline: Pipeline, role: Role) -> Recipe:
    """What decides a raw projected gradient, besides its text and where that is cut."""
    settings = pipeline.study.attribution.model_dump(include={"projections", "projection_dim", "precision", "engine"})
    return {"model": pinned_model(pipeline, role), **settings}


def load_engine(pipeline: Pipeline, role: Role) -> Engine:
    from capprov.attribution.engine import Engine

    settings = pipeline.study.attribution
    model = load_model(pinned_model(pipeline, role), settings.precision)
    return beside_model(fingerprint(settings), lambda: Engine(model, settings))


def metric_recipe(pipeline: Pipeline) -> Recipe:
    settings = pipeline.study.attribution
    preconditioner = pipeline.output("preconditioner") if settings.preconditioner else None
    return {"normalization": settings.normalization, "preconditioner": preconditioner}


def load_metric(pipeline: Pipeline, device: str = "cpu") -> Metric:
    from safetensors.torch import load_file

    from capprov.attribution.metric import Metric

    def load() -> Metric:
        settings = pipeline.study.attribution
        if not settings.preconditioner:
            return Metric(settings.normalization)
        whitening = load_file(pipeline.output("preconditioner").file("whitening.safetensors"), device)["whitening"]
        return Metric(settings.normalization, whitening)

    return pipeline.cached(("metric", device), load)


def query_gradients(pipeline: Pipeline, key: str) -> Iterator[tuple[Tensor, Tensor]]:
    from capprov.attribution.passes import read_parts

    return read_parts(pipeline.output("query_gradients", key).folder("gradients"))


def _unnamed_queries(pipeline: Pipeline, key: str) -> Recipe:
    """A query set's gradients less its name, so that renaming a benchmark does not rescore the corpus."""
    settings = pipeline.study.attribution
    return {
        "queries": pipeline.output("benchmark_results", key).facts["queries_digest"],
        "max_tokens": settings.max_query_tokens or settings.max_tokens,
        "code": QueryGradients.version,
        **gradient_recipe(pipeline, pipeline.study.query_sets[query_set_name(pipeline, key)].model_role),
    }


def benchmark_order(pipeline: Pipeline) -> dict[str, str]:
    """Each benchmark's name and the fingerprint of its gradients, in an order that ignores the names."""
    marks = {name: fingerprint(_unnamed_queries(pipeline, query_set_key(name))) for name in pipeline.study.benchmarks}
    return dict(sorted(marks.items(), key=lambda entry: entry[1]))


class GradientStage(Stage):
    def uses_gpu(self, study: Study) -> bool:
        return True


class QueryGradients(GradientStage):
    """One row for each query whose projected gradient is stored. The loss covers its completion only."""

    name = "query_gradients"
    deps = ("preflight", "benchmark_results")
    partitions = QUERY_SETS
    tables = {"gradient_queries": GRADIENT_QUERIES}

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {"name": query_set_name(pipeline, key), **_unnamed_queries(pipeline, key)}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from capprov.attribution.passes import GradientPass, example_windows
        from capprov.models.tokens import encode_query

        name, settings = query_set_name(pipeline, key), pipeline.study.attribution
        role = pipeline.study.query_sets[name].model_role
        tokenizer, limit = (
            load_tokenizer(pinned_model(pipeline, role)),
            settings.max_query_tokens or settings.max_tokens,
        )
        queries = pipeline.output("benchmark_results", key).table("benchmark_queries").to_pylist()
        encoded = {q["query_id"]: encode_query(tokenizer, q["prompt"], q["completion"], limit) for q in queries}
        examples = {query_id: example for query_id, example in encoded.items() if example.labelled}
        if not examples:
            raise CapprovError(f"{name}: every query has fewer than two tokens, so none has a gradient")
        work = GradientPass(f"Gradients of {name}", "queries", len(examples), {}, lambda rows, gradients: gradients)
        facts = work.run(
            load_engine(pipeline, role),
            example_windows([f"query {query_id!r} of {name}" for query_id in examples], list(examples.values())),
            parts=out / "gradients",
            checkpoints=pipeline.output(self.name, key).checkpoints,
        )
        columns = {"query_id": list(examples), "tokens": work.tokens, "labelled_tokens": work.labelled}
        write_table(out / "gradient_queries.parquet", {"benchmark": [name] * work.count, **columns}, GRADIENT_QUERIES)
        return facts | {"excluded": len(encoded) - len(examples)}


class ValueCurvature(GradientStage):
    """Second moments of the gradients of one part of the uniform corpus sample. One row for each module."""

    name = "value_curvature"
    deps = ("preflight", "preconditioner_sample")
    partitions = PRECONDITIONER_PARTS
    tables = {"curvature_modules": CURVATURE_MODULES}

    def enabled(self, study: Study) -> bool:
        return study.attribution.preconditioner is not None

    @staticmethod
    def shared_recipe(pipeline: Pipeline) -> dict[str, Any]:
        return {"max_tokens": pipeline.study.attribution.max_tokens, **gradient_recipe(pipeline, "documents")}

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {"part": key, "documents": part_digest(pipeline, key), **self.shared_recipe(pipeline)}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        import torch
        from safetensors.torch import save_file

        from capprov.attribution.metric import add_second_moments
        from capprov.attribution.passes import GradientPass, document_windows

        documents = pipeline.output("preconditioner_sample", key).file(DOCUMENTS_FILE)
        count = next(
            row["doc_count"] for row in pipeline.table("preconditioner_parts").to_pylist() if row["part"] == key
        )
        engine, tokenizer = load_engine(pipeline, "documents"), load_tokenizer(pinned_model(pipeline, "documents"))
        total = torch.zeros(*engine.shape, engine.shape[-1], device=engine.device)
        work = GradientPass(
            "Curvature", "documents", count, {"total": total}, lambda _, new: add_second_moments(total, new)
        )
        windows = document_windows(documents, tokenizer, pipeline.study.attribution.max_tokens)
        facts = work.run(engine, windows, checkpoints=pipeline.output(self.name, key).checkpoints)
        save_file({"total": total}, out / "moments.safetensors")
        norms = total.diagonal(dim1=-2, dim2=-1).sum(-1).mean(0) / max(facts["documents"], 1)
        names = [module.name for module in engine.modules]
        columns = {"part": [key] * len(names), "module": names, "mean_squared_norm": norms.tolist()}
        write_table(out / "curvature_modules.parquet", columns, CURVATURE_MODULES)
        return facts


def _sample_digest(pipeline: Pipeline) -> str:
    """Of the whole preconditioner sample, so that how it is split into jobs rescores nothing."""
    wanted = {"columns": ["doc_id", "text_hash"], "filters": [("sample", "=", "preconditioner")], "partitioning": None}
    rows = pa.concat_tables(pq.read_table(path, **wanted) for path in pipeline.table_files("sampling_plan"))
    return fingerprint(rows.sort_by("doc_id").to_pydict())


class Preconditioner(GradientStage):
    """TrackStar's mixed preconditioner, from the documents' and the benchmarks' second moments. One row for each
    projection."""

    name = "preconditioner"
    deps = ("value_curvature", "query_gradients", "working_set_manifest")
    tables = {"preconditioner": PRECONDITIONER}

    def enabled(self, study: Study) -> bool:
        return study.attribution.preconditioner is not None

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        settings = pipeline.study.attribution.preconditioner
        assert settings
        return {
            "documents": pipeline.cached("sample digest", lambda: _sample_digest(pipeline)),
            "value": ValueCurvature.shared_recipe(pipeline) | {"code": ValueCurvature.version},
            "benchmarks": list(benchmark_order(pipeline).values()),
            **settings.model_dump(include={"downweight_components", "damping"}),
        }

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        import torch
        from safetensors.torch import load_file, save_file

        from capprov.attribution.metric import add_second_moments, mix
        from capprov.models.loading import device

        settings = pipeline.study.attribution.preconditioner
        assert settings
        parts = pipeline.outputs("value_curvature")
        documents = sum(part.facts["documents"] for part in parts)
        if not documents:
            raise CapprovError("the preconditioner sample has no document of two tokens or more")
        value = load_file(parts[0].file("moments.safetensors"))["total"].to(device(), copy=True)
        for part in parts[1:]:
            value += load_file(part.file("moments.safetensors"))["total"].to(value.device)
        query, queries = torch.zeros_like(value), 0
        for name in benchmark_order(pipeline):
            for _, gradients in query_gradients(pipeline, query_set_key(name)):
                add_second_moments(query, gradients.to(query.device))
                queries += len(gradients)
        with progress("Preconditioner", value.shape[0] * value.shape[1], "modules") as advance:
            mixtures = [
                mix(ours / documents, theirs / queries, settings.downweight_components, settings.damping, advance)
                for ours, theirs in zip(value, query, strict=True)
            ]
        save_file({"whitening": torch.stack([m.whitening for m in mixtures])}, out / "whitening.safetensors")
        counts = {"documents": documents, "queries": queries}
        rows = [{"projection": index, **vars(mixture), **counts} for index, mixture in enumerate(mixtures)]
        write_table(out / "preconditioner.parquet", rows, PRECONDITIONER)
        return counts


class QueryVectors(Stage):
    """The mean of a query set's normalised gradients, which scoring loads. One row for each projection."""

    name = "query_vectors"
    deps = ("query_gradients", "preconditioner")
    partitions = QUERY_SETS
    tables = {"query_vectors": QUERY_VECTORS}

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {"gradients": pipeline.output("query_gradients", key), **metric_recipe(pipeline)}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from safetensors.torch import save_file

        from capprov.attribution.scoring import query_groups

        count = pipeline.output("query_gradients", key).facts["queries"]
        mean, groups = query_groups(query_gradients(pipeline, key), load_metric(pipeline), count)
        save_file({"mean": mean, "groups": groups}, out / "vectors.safetensors")
        rows = [
            {"benchmark": query_set_name(pipeline, key), "projection": index, "queries": count, "length": length}
            for index, length in enumerate(mean.norm(dim=-1).tolist())
        ]
        write_table(out / "query_vectors.parquet", rows, QUERY_VECTORS)
        return {"queries": count}
