"""The evaluation stages."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import orjson
from pydantic import TypeAdapter

from capprov.evaluation.contamination import QueryFinder
from capprov.evaluation.gate import all_measures, constant_answer_score, measure, rule
from capprov.evaluation.items import Benchmark, ItemSet, Outcome
from capprov.evaluation.prompts import query_request, uses_chat
from capprov.evaluation.readers import read_items
from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Facts, Partitions, Stage
from capprov.messages.errors import CapprovError
from capprov.messages.progress import console, progress
from capprov.models.loading import load_model, load_tokenizer, matmul_precision
from capprov.schemas import write_table
from capprov.schemas.corpus import DOCUMENTS_FILE
from capprov.schemas.evaluation import (
    BENCHMARK_GATE,
    BENCHMARK_ITEMS,
    BENCHMARK_METRICS,
    BENCHMARK_PREDICTIONS,
    BENCHMARK_QUERIES,
    CONTAMINATION,
)
from capprov.stages.models import pinned_model
from capprov.store.recipes import Recipe, fingerprint
from capprov.study import Study
from capprov.study.benchmarks import BenchmarkSettings, EvaluationSettings

_ITEMS_FILE = "items.json"
_ITEM_SET = TypeAdapter(ItemSet)


def query_set_key(name: str) -> str:
    """The name's partition key, which is the name itself if that is plain."""
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name) and "..." not in name:  # Dagster writes ranges with "..."
        return name
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_')[:40] or 'set'}-{fingerprint(name)[:8]}"


def query_set_name(pipeline: Pipeline, key: str) -> str:
    names = pipeline.cached(
        "query set names", lambda: {query_set_key(name): name for name in pipeline.study.query_sets}
    )
    if key not in names:
        raise CapprovError(f"this study has no benchmark or probe with the partition key {key!r}")
    return names[key]


QUERY_SETS = Partitions("query_sets", lambda pipeline: [query_set_key(name) for name in pipeline.study.query_sets])


def evaluation_settings(study: Study, name: str) -> EvaluationSettings:
    return study.query_sets[name].evaluation.over(study.evaluation)


def read_benchmark(study: Study, name: str) -> Benchmark:
    """Straight from its files, with no store."""
    try:
        data = read_items(study.query_sets[name])
    except CapprovError as error:
        raise CapprovError(f"{name}: {error}") from None
    if study.query_sets[name].variant_of and data.recorded_metric:  # those results are of another model or prompt
        data = replace(data, items=tuple(replace(item, recorded=None) for item in data.items), recorded_metric=None)
    return Benchmark(name, data, evaluation_settings(study, name))


def load_benchmark(pipeline: Pipeline, name: str) -> Benchmark:
    """As `benchmark_items` last saw it, with the study's evaluation settings."""

    def load() -> Benchmark:
        stored = pipeline.output("benchmark_items", query_set_key(name)).file(_ITEMS_FILE)
        return Benchmark(name, _ITEM_SET.validate_json(stored.read_bytes()), evaluation_settings(pipeline.study, name))

    return pipeline.cached(("benchmark", name), load)


def _reasons(benchmark: Benchmark, settings: BenchmarkSettings, evaluated: bool) -> bool:
    """Whether the model must write chains of thought: for a query that has no gold one, or to be judged after it."""
    wanted = (not item.worked_problem and (evaluated or not item.rationale) for item in benchmark.items)
    return settings.variant == "instruct_cot" and any(wanted)


def _runs_evaluator(benchmark: Benchmark) -> bool:
    return benchmark.evaluation.enabled and benchmark.data.recorded_metric is None


def query_token_limit(study: Study) -> int:
    return study.attribution.max_query_tokens or study.attribution.max_tokens


def make_queries(pipeline: Pipeline, benchmark: Benchmark) -> tuple[Benchmark, list[dict[str, Any]]]:
    """The benchmark, with the model's own reasoning if it needs that, and its rows of `benchmark_queries`."""
    settings = pipeline.study.query_sets[benchmark.name]
    pin, style = pinned_model(pipeline, settings.model_role), settings.queries
    if _reasons(benchmark, settings, _runs_evaluator(benchmark)):
        from capprov.evaluation.reasoning import with_reasoning

        precision = pipeline.study.attribution.precision  # not the evaluation's, which must not change a query
        with matmul_precision(precision):
            benchmark = with_reasoning(benchmark, style, load_model(pin, precision), load_tokenizer(pin))
    tokenizer = load_tokenizer(pin) if uses_chat(style) else None
    queries = []
    for item in benchmark.items:
        request = query_request(benchmark, item, style, tokenizer)
        texts = {"prompt": request.context, "completion": request.completion}
        queries.append({"benchmark": benchmark.name, "query_id": item.query_id, "subset": item.subset, **texts})
    return benchmark, queries


class BenchmarkItems(Stage):
    """One row for each item of a benchmark or probe, as read from its files, after the subset masks and the limit."""

    name = "benchmark_items"
    deps = ("example_inputs",)
    partitions = QUERY_SETS
    tables = {"benchmark_items": BENCHMARK_ITEMS}
    observes = True

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        name = query_set_name(pipeline, key)
        later = {"tier", "domain", "capability", "evaluation", "queries", "original"}
        return {"name": name, "source": pipeline.study.query_sets[name].model_dump(mode="json", exclude=later)}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        name = query_set_name(pipeline, key)
        benchmark = read_benchmark(pipeline.study, name)
        data, subsets = benchmark.data, {item.subset for item in benchmark.items}
        wanted = [
            pipeline.study.query_sets[name].queries.shots,
            benchmark.evaluation.shots if _runs_evaluator(benchmark) else 0,
        ]
        for subset in {item.subset for item in data.items if not item.preamble}:
            benchmark.shots(subset, max(count or 0 for count in wanted))  # too few are refused before any long work
        for note in data.notes:
            console.print(f"{name}: {note}")
        (out / _ITEMS_FILE).write_bytes(_ITEM_SET.dump_json(data))
        rows = [{"benchmark": name, **vars(item)} for item in data.items]
        write_table(out / "benchmark_items.parquet", rows, BENCHMARK_ITEMS)
        notes = {"notes": " ".join(data.notes)} if data.notes else {}
        return {"items": len(rows), "subsets": len(subsets), **notes}


class BenchmarkResults(Stage):
    """One row for each query: the prompt and completion whose gradient is taken, and whether the model is right."""

    name = "benchmark_results"
    deps = ("benchmark_items", "model_pins", "preflight")
    partitions = QUERY_SETS
    tables = {"benchmark_queries": BENCHMARK_QUERIES, "benchmark_predictions": BENCHMARK_PREDICTIONS}

    def uses_gpu(self, study: Study) -> bool:
        return any(
            (evaluation_settings(study, name).enabled and (settings.kind != "lm_eval" or settings.variant_of))
            or settings.variant == "instruct_cot"
            for name, settings in study.query_sets.items()
        )

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        name = query_set_name(pipeline, key)
        settings, benchmark = pipeline.study.query_sets[name], load_benchmark(pipeline, name)
        style, evaluated = settings.queries, _runs_evaluator(benchmark)
        reasons = _reasons(benchmark, settings, evaluated)
        return {
            "items": pipeline.output("benchmark_items", key),
            "queries": [style.variant == "instruct_cot", style.form, style.shots, uses_chat(style)],
            "reasoning": [style.reasoning_tokens, pipeline.study.attribution.precision] if reasons else None,
            "evaluation": [benchmark, benchmark.evaluation.precision] if evaluated else benchmark.evaluation.enabled,
            "model": pinned_model(pipeline, settings.model_role) if evaluated or reasons or uses_chat(style) else None,
        }

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        name = query_set_name(pipeline, key)
        benchmark, queries = make_queries(pipeline, load_benchmark(pipeline, name))
        outcomes = [item.recorded for item in benchmark.items if item.recorded and benchmark.evaluation.enabled]
        if _runs_evaluator(benchmark):
            from capprov.evaluation.evaluator import evaluate

            pin = pinned_model(pipeline, pipeline.study.query_sets[name].model_role)
            with matmul_precision(benchmark.evaluation.precision):
                model = load_model(pin, benchmark.evaluation.precision)
                outcomes = evaluate(benchmark, model, load_tokenizer(pin), all_metrics=True).outcomes

        judged = outcomes if benchmark.data.protocol.direct_answer else []  # a likelier stereotype is not "correct"
        correct = {outcome.query_id: outcome.correct for outcome in judged}
        queries = [query | {"correct": correct.get(query["query_id"])} for query in queries]
        predictions = [
            {"benchmark": name, "answer": item.answer, "correct": correct.get(item.query_id), **vars(outcome)}
            for item, outcome in zip(benchmark.items, outcomes, strict=bool(outcomes))
        ]
        write_table(out / "benchmark_queries.parquet", queries, BENCHMARK_QUERIES)
        write_table(out / "benchmark_predictions.parquet", predictions, BENCHMARK_PREDICTIONS)
        facts: Facts = {"queries": len(queries)}
        if judged:
            facts["correct"] = sum(correct.values())
        if outcomes:
            facts["truncated"] = sum(outcome.truncated for outcome in outcomes)
        return facts | {"queries_digest": fingerprint([[q["query_id"], q["prompt"], q["completion"]] for q in queries])}


def _stored_outcomes(pipeline: Pipeline, name: str) -> list[Outcome]:
    table = pipeline.output("benchmark_results", query_set_key(name)).table("benchmark_predictions")
    rows = table.select(["query_id", "subset", "score", "predicted_index", "metrics", "truncated"]).to_pylist()
    return [Outcome(**row | {"metrics": dict(row["metrics"])}) for row in rows]


class BenchmarkGate(Stage):
    """One row for each benchmark and probe: its accuracy against chance, and how much weight its map can bear."""

    name = "benchmark_gate"
    deps = ("benchmark_results", "benchmark_items")
    tables = {"benchmark_gate": BENCHMARK_GATE, "benchmark_metrics": BENCHMARK_METRICS}

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {
            "metrics": [load_benchmark(pipeline, name).metric for name in pipeline.study.query_sets],
            "sets": [
                [
                    pipeline.output("benchmark_results", query_set_key(name)),
                    name in pipeline.study.benchmarks,
                    settings.tier,
                ]
                for name, settings in pipeline.study.query_sets.items()
            ],
        }

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        gate, metrics = list[dict[str, Any]](), []
        for name, settings in pipeline.study.query_sets.items():
            benchmark, outcomes = load_benchmark(pipeline, name), _stored_outcomes(pipeline, name)
            protocol, metric = benchmark.data.protocol, benchmark.data.recorded_metric or benchmark.metric
            accuracy = measure(metric, benchmark.items, [outcome.score for outcome in outcomes], protocol.macro)
            constant = constant_answer_score(benchmark.items, protocol.macro, benchmark.form == "multiple_choice")
            ruling = rule(accuracy, protocol, settings.tier, constant)
            role = "benchmark" if name in pipeline.study.benchmarks else "probe"
            row = {"benchmark": name, "role": role, "accuracy": accuracy.value, "direct_answer": protocol.direct_answer}
            gate.append(row | asdict(accuracy) | asdict(ruling))
            if outcomes:
                metrics += [
                    {"benchmark": name, **asdict(m)} for m in all_measures(benchmark.items, outcomes, protocol.macro)
                ]
            if ruling.warning:
                console.print(f"{name}: {ruling.warning}")
        write_table(out / "benchmark_gate.parquet", gate, BENCHMARK_GATE)
        write_table(out / "benchmark_metrics.parquet", metrics, BENCHMARK_METRICS)
        return {"above_chance": sum(bool(row["above_chance"]) for row in gate), "query_sets": len(gate)}


class Contamination(Stage):
    """One row for each working-set document and query whose text it contains. It is flagged, not removed."""

    name = "contamination"
    deps = ("working_set", "benchmark_items")
    tables = {"contamination": CONTAMINATION}

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        items = [pipeline.output("benchmark_items", query_set_key(name)) for name in self._names(pipeline)]
        return {"documents": pipeline.outputs("working_set"), "items": items}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        finder = QueryFinder()
        for name in self._names(pipeline):
            for item in load_benchmark(pipeline, name).items:
                finder.add(name, item)
        shards, rows = pipeline.outputs("working_set"), []
        total = sum(shard.receipt["rows"]["working_set"] for shard in shards)
        with progress("Looking for queries in the working set", total, "documents") as advance:
            for shard in shards:
                with shard.file(DOCUMENTS_FILE).open("rb") as lines:
                    for document in map(orjson.loads, lines):
                        rows += [{"doc_id": document["id"], **vars(match)} for match in finder.find(document["text"])]
                        advance(1)
        write_table(out / "contamination.parquet", rows, CONTAMINATION)
        return {
            "flagged_documents": len({row["doc_id"] for row in rows}),
            "flagged_queries": len({(row["benchmark"], row["query_id"]) for row in rows}),
            "queries_too_short": finder.too_short,
        }

    @staticmethod
    def _names(pipeline: Pipeline) -> list[str]:
        return [*pipeline.study.benchmarks, *pipeline.study.probes]


STAGES: list[Stage] = [BenchmarkItems(), BenchmarkResults(), BenchmarkGate(), Contamination()]
