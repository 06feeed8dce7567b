"""The stages that write each item as a query, ask the model, and judge how well it does."""

import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from capprov.evaluation.gate import Measure, Ruling, all_measures, constant_answer_score, measure, rule
from capprov.evaluation.items import LOSS, Benchmark, Outcome
from capprov.evaluation.prompts import query_rows, query_template
from capprov.graph import STUDY, Facts, Input, Reader, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import console
from capprov.models.loading import device, load_model, load_tokenizer, matmul_precision
from capprov.models.tokens import Templated
from capprov.schemas.evaluation import BENCHMARK_GATE, BENCHMARK_METRICS, BENCHMARK_PREDICTIONS, BENCHMARK_QUERIES
from capprov.stages.evaluation.items import QUERY_SETS, Benchmarks, query_set_key, query_set_name, runs_evaluator
from capprov.stages.models import ModelPins, Preflight, pinned_model
from capprov.stages.precision import AutoPrecision
from capprov.store import Output, fingerprint
from capprov.study import Study
from capprov.study.attribution import Precision
from capprov.study.benchmarks import SAMPLING_KEYS, BenchmarkSettings, EvaluationSettings, QueryStyle

_Asking = TypeVar("_Asking", QueryStyle, EvaluationSettings)
_NOT_SAMPLED = (
    "Not evaluated, since a CPU samples solutions slowly. To have that, give it `evaluation: {enabled: true}`."
)


def _reasons(benchmark: Benchmark, settings: BenchmarkSettings) -> bool:
    """Whether `instruct_cot` makes the model write reasoning: to be evaluated, or for an item without a rationale."""
    evaluated = runs_evaluator(benchmark)
    wanted = (item.needs_reasoning and (evaluated or not item.rationale) for item in benchmark.items)
    return settings.variant == "instruct_cot" and any(wanted)


def following_documents(settings: _Asking, pins: Reader) -> _Asking:
    """Turns `chat_template: auto` off if the document model has no template, even if the query model has one."""
    if settings.chat_template == "auto" and not load_tokenizer(pinned_model(pins, "documents")).chat_template:
        return settings.model_copy(update={"chat_template": False})
    return settings


class BenchmarkResults(Stage):
    """The model's answers to the benchmarks.

    One row for each query: the prompt and completion whose gradient is taken, and whether the model is right.
    """

    name = "benchmark_results"
    tables = {"benchmark_queries": BENCHMARK_QUERIES, "benchmark_predictions": BENCHMARK_PREDICTIONS}
    partitions = QUERY_SETS

    benchmarks = Uses(Benchmarks)
    pins = Input(ModelPins)
    auto = Uses(AutoPrecision)
    reasoning_precision = Setting(STUDY.attribution.precision)  # evaluation.precision must not change a query

    @stands_for(benchmarks, pins, reasoning_precision)
    def _what_is_asked(self) -> Recipe:
        name = query_set_name(self.benchmarks.sets, self.key)
        settings, benchmark = self.benchmarks.sets[name], self.benchmarks[name]
        style, evaluated, reasons = settings.queries, runs_evaluator(benchmark), _reasons(benchmark, settings)
        resolve, evaluation, template = self.auto.resolve, benchmark.evaluation, query_template(style)
        model = pinned_model(self.pins, settings.model_role) if evaluated or reasons or template else None
        follows_documents = template == "auto" or (evaluated and evaluation.chat_template == "auto")
        # Asking for the usual sampling changes no setting's value, yet must replace a result that a CPU skipped.
        is_usual = all(getattr(evaluation, key) == getattr(EvaluationSettings(), key) for key in SAMPLING_KEYS)
        asked_for = evaluated and benchmark.is_sampled and not benchmark.waits_for_a_gpu and is_usual
        has_solutions = style.variant != "instruct_cot" and any(item.rationale for item in benchmark.items)
        return {
            "items": self.benchmarks.items.output,
            "queries": [style.variant == "instruct_cot", style.form, style.shots, template],
            "reasoning": [style.reasoning_tokens, resolve(self.reasoning_precision)] if reasons else None,
            "evaluation": [benchmark, resolve(evaluation.precision)] if evaluated else evaluation.enabled,
            "model": model.reading(evaluation.max_tokens or math.inf) if model else None,
            "objective": style.objective,
            "worked": has_solutions and style.shows_work,
            **({"metric": LOSS} if evaluated and benchmark.continues_passages else {}),
            **({"asked_for": True} if asked_for else {}),
            **({"template_of": pinned_model(self.pins, "documents")} if follows_documents else {}),
        }

    @classmethod
    def uses_gpu(cls, study: Study) -> bool:
        return any(
            (settings.evaluation.over(study.evaluation).enabled and (settings.kind != "lm_eval" or settings.variant_of))
            or settings.variant == "instruct_cot"
            for settings in study.query_sets.values()
        )

    @classmethod
    def waits_for(cls, study: Study) -> tuple[type[Stage], ...]:
        """Waits for the check of the model only if it runs the model. Queries and imported results need no weights."""
        return (Preflight,) if cls.uses_gpu(study) else ()

    def make_queries(
        self, benchmark: Benchmark, precision: Precision | None = None
    ) -> tuple[Benchmark, list[dict[str, Any]]]:
        """Gives the benchmark, with the model's own reasoning if it needs that, and its rows of `benchmark_queries`."""
        settings = self.benchmarks.sets[benchmark.name]
        pin, style = pinned_model(self.pins, settings.model_role), following_documents(settings.queries, self.pins)
        if runs_evaluator(benchmark):
            benchmark = replace(benchmark, evaluation=following_documents(benchmark.evaluation, self.pins))
        if _reasons(benchmark, settings):
            from capprov.evaluation.evaluator import with_reasoning

            with matmul_precision(precision := precision or self.auto.resolve(self.reasoning_precision)):
                benchmark = with_reasoning(benchmark, style, load_model(pin, precision), load_tokenizer(pin))
        return benchmark, query_rows(benchmark, style, load_tokenizer(pin) if query_template(style) else None)

    def build(self, out: Path) -> Facts:
        name = query_set_name(self.benchmarks.sets, self.key)
        benchmark, queries = self.make_queries(self.benchmarks[name])
        outcomes = [item.recorded for item in benchmark.items if item.recorded and benchmark.evaluation.enabled]
        if runs_evaluator(benchmark) and not (benchmark.waits_for_a_gpu and device().type == "cpu"):
            from capprov.evaluation.evaluator import evaluate

            pin = pinned_model(self.pins, self.benchmarks.sets[name].model_role)
            self.auto.warn_if_slow(precision := self.auto.resolve(benchmark.evaluation.precision))
            with matmul_precision(precision):
                model = load_model(pin, precision)
                outcomes = evaluate(benchmark, model, load_tokenizer(pin), all_metrics=True).outcomes

        has_right_answers = benchmark.data.protocol.direct_answer and not benchmark.continues_passages
        judged = outcomes if has_right_answers else []  # a likelier stereotype is not "correct"
        correct = {outcome.query_id: outcome.correct for outcome in judged}
        queries = [query | {"correct": correct.get(query["query_id"])} for query in queries]
        predictions = [
            {"benchmark": name, "answer": item.answer, "correct": correct.get(item.query_id), **vars(outcome)}
            for item, outcome in zip(benchmark.items, outcomes, strict=bool(outcomes))
        ]
        self.write_tables(out, benchmark_queries=queries, benchmark_predictions=predictions)
        facts: Facts = {"queries": len(queries)} | ({"correct": sum(correct.values())} if judged else {})
        facts |= {"truncated": sum(outcome.truncated for outcome in outcomes)} if outcomes else {}
        return facts | _store_query_details(out, queries)


def _store_query_details(out: Path, queries: list[dict[str, Any]]) -> Facts:
    """Writes the queries' wrong answers and which are chats as JSON. Gives facts with a digest of the whole queries."""
    distractors = [query["distractors"] for query in queries if "distractors" in query]
    prompts = {query["query_id"]: query["distractor_prompts"] for query in queries if "distractor_prompts" in query}
    chats = [query["query_id"] for query in queries if isinstance(query["prompt"], Templated)]
    for name, details in (("distractors", distractors), ("distractor_prompts", prompts), ("chats", chats)):
        if details:
            (out / f"{name}.json").write_text(json.dumps(details))
    kinds = {"texts": len(queries)} if "is_text" in queries[0] else {}
    kinds |= {"contrasts": sum(map(bool, distractors))} if "is_contrast" in queries[0] else {}
    asked = [[query["query_id"], query["prompt"], query["completion"]] for query in queries]
    digested = [*asked, *([kind] for kind in kinds), *filter(None, [chats]), *distractors, *filter(None, [prompts])]
    return {**kinds, "queries_digest": fingerprint(digested)}


def stored_queries(results: Output) -> list[dict[str, Any]]:
    """Reads the queries of one output of `benchmark_results` back, in the form that `query_rows` gives."""
    distractors, prompts, chats = (
        json.loads(results.file(name).read_text()) if name in results.names else ()
        for name in ("distractors.json", "distractor_prompts.json", "chats.json")
    )
    kinds, templated = {f"is_{kind}": True for kind in ("text", "contrast") if f"{kind}s" in results.facts}, set(chats)
    queries = [query | kinds for query in results.table("benchmark_queries").to_pylist()]
    for position, query in enumerate(queries):
        query |= {"prompt": Templated(query["prompt"])} if query["query_id"] in templated else {}
        query |= {"distractors": distractors[position]} if distractors else {}
        query |= {"distractor_prompts": prompts[query["query_id"]]} if query["query_id"] in prompts else {}
    return queries


class BenchmarkGate(Stage):
    """Whether the model can do each benchmark.

    One row for each benchmark and probe: its accuracy against chance, and how far its scores can be trusted.
    """

    name = "benchmark_gate"
    version = 2
    tables = {"benchmark_gate": BENCHMARK_GATE, "benchmark_metrics": BENCHMARK_METRICS}

    results = Input(BenchmarkResults)
    benchmarks = Uses(Benchmarks)
    not_probes = Setting(STUDY.benchmarks)

    @stands_for(results, benchmarks, not_probes)
    def _what_is_judged(self) -> Recipe:
        sets = self.benchmarks.sets
        return {
            "metrics": [self.benchmarks[name].metric for name in sets],
            "sets": [[self.results[query_set_key(name)], name in self.not_probes, sets[name].tier] for name in sets],
            **({"behaviours": traced} if (traced := [name for name in sets if sets[name].behaviour]) else {}),
        }

    def build(self, out: Path) -> Facts:
        gate, metrics = list[dict[str, Any]](), []
        for name, settings in self.benchmarks.sets.items():
            benchmark, outcomes = self.benchmarks[name], self._outcomes(name)
            protocol, metric = benchmark.data.protocol, benchmark.data.recorded_metric or benchmark.metric
            metric = LOSS if settings.behaviour else metric
            if metric == LOSS:
                accuracy = Measure(metric, None, len(benchmark.items), None)
                ruling = Ruling(None, settings.tier or "main", None)
            else:
                accuracy = measure(metric, benchmark.items, [outcome.score for outcome in outcomes], protocol.macro)
                constant = constant_answer_score(benchmark.items, protocol.macro, benchmark.form == "multiple_choice")
                ruling = rule(accuracy, protocol, settings.tier, constant)
            if runs_evaluator(benchmark) and not outcomes:
                ruling = replace(ruling, warning=_NOT_SAMPLED)
            ruling = replace(ruling, warning=None) if settings.is_template else ruling  # it has no answers to get right
            role = "benchmark" if name in self.not_probes else "probe"
            direct_answer = protocol.direct_answer and metric != LOSS
            row = {"benchmark": name, "role": role, "accuracy": accuracy.value, "direct_answer": direct_answer}
            measures = all_measures(benchmark.items, outcomes, protocol.macro) if outcomes else []
            loss = next((one.value for one in measures if one.metric == LOSS), None)
            gate.append(row | asdict(accuracy) | asdict(ruling) | {"loss": loss})
            metrics += [{"benchmark": name, **asdict(one)} for one in measures]
            if ruling.warning:
                console.print(f"{name}: {ruling.warning}")
            elif loss is not None:
                console.print(f"{name}: a loss of {loss:.3f} nats a token. Texts have no accuracy to judge.")
        self.write_tables(out, benchmark_gate=gate, benchmark_metrics=metrics)
        return {"above_chance": sum(bool(row["above_chance"]) for row in gate), "query_sets": len(gate)}

    def _outcomes(self, name: str) -> list[Outcome]:
        columns = ["query_id", "subset", "score", "predicted_index", "metrics", "truncated"]
        rows = self.results[query_set_key(name)].table("benchmark_predictions", columns).to_pylist()
        return [Outcome(**row | {"metrics": dict(row["metrics"])}) for row in rows]
