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
from capprov.study.attribution import Precision, Role
from capprov.study.benchmarks import SAMPLING_KEYS, BenchmarkSettings, EvaluationSettings, QueryStyle

_Asking = TypeVar("_Asking", QueryStyle, EvaluationSettings)
_NOT_SAMPLED = (
    "Not evaluated, since a CPU samples solutions slowly. To have that, give it `evaluation: {enabled: true}`."
)
_DISTRACTORS_FILE = "distractors.json"
_CHATS_FILE = "chats.json"
"""The ids of the queries whose prompts are `Templated`."""
_THEIR_PROMPTS_FILE = "distractor_prompts.json"


def _reasons(benchmark: Benchmark, settings: BenchmarkSettings) -> bool:
    """Whether the model must write chains of thought: for a query that has no gold one, or to be judged after it."""
    evaluated = runs_evaluator(benchmark)
    wanted = (item.needs_reasoning and (evaluated or not item.rationale) for item in benchmark.items)
    return settings.variant == "instruct_cot" and any(wanted)


def _only_asks_for_sampling(benchmark: Benchmark) -> bool:
    """Whether the study asks for it with values that would not tell its results from those that a CPU skipped."""
    own, usual = (one.model_dump(include=SAMPLING_KEYS) for one in (benchmark.evaluation, EvaluationSettings()))
    return benchmark.is_sampled and benchmark.evaluation.asks_for_sampling and own == usual


def following_documents(settings: _Asking, pins: Reader) -> _Asking:
    """Turns `auto` off if the document model has no chat template, even though the query model may have one."""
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
    reasoning_precision = Setting(STUDY.attribution.precision)  # not the evaluation's, which must not change a query

    @stands_for(benchmarks, pins, reasoning_precision)
    def _what_is_asked(self) -> Recipe:
        name = query_set_name(self.benchmarks.sets, self.key)
        settings, benchmark = self.benchmarks.sets[name], self.benchmarks[name]
        style, evaluated, reasons = settings.queries, runs_evaluator(benchmark), _reasons(benchmark, settings)
        resolve, evaluation = self.auto.resolve, benchmark.evaluation
        template = query_template(style)
        needs_model = evaluated or reasons or template
        follows_documents = template == "auto" or (evaluated and evaluation.chat_template == "auto")
        has_solutions = style.variant != "instruct_cot" and any(item.rationale for item in benchmark.items)
        return {
            "items": self.benchmarks.items.output,
            "queries": [style.variant == "instruct_cot", style.form, style.shots, template],
            "reasoning": [style.reasoning_tokens, resolve(self.reasoning_precision)] if reasons else None,
            "evaluation": [benchmark, resolve(evaluation.precision)] if evaluated else evaluation.enabled,
            "model": self._model(settings.model_role, evaluation.max_tokens) if needs_model else None,
            "objective": style.objective,
            "worked": has_solutions and style.shows_work,
            **({"metric": LOSS} if evaluated and benchmark.continues_passages else {}),
            **({"asked_for": True} if evaluated and _only_asks_for_sampling(benchmark) else {}),
            **({"template_of": pinned_model(self.pins, "documents")} if follows_documents else {}),
        }

    def _model(self, role: Role, max_tokens: int | None) -> str:
        return pinned_model(self.pins, role).reading(max_tokens or math.inf)

    @classmethod
    def uses_gpu(cls, study: Study) -> bool:
        return any(
            (settings.evaluation.over(study.evaluation).enabled and (settings.kind != "lm_eval" or settings.variant_of))
            or settings.variant == "instruct_cot"
            for settings in study.query_sets.values()
        )

    @classmethod
    def waits_for(cls, study: Study) -> tuple[type[Stage], ...]:
        """Only where it runs the model. Queries and imported results need no weights."""
        return (Preflight,) if cls.uses_gpu(study) else ()

    def make_queries(
        self, benchmark: Benchmark, precision: Precision | None = None
    ) -> tuple[Benchmark, list[dict[str, Any]]]:
        """The benchmark, with the model's own reasoning if it needs that, and its rows of `benchmark_queries`."""
        settings = self.benchmarks.sets[benchmark.name]
        pin, style = pinned_model(self.pins, settings.model_role), following_documents(settings.queries, self.pins)
        if runs_evaluator(benchmark):
            benchmark = replace(benchmark, evaluation=following_documents(benchmark.evaluation, self.pins))
        if _reasons(benchmark, settings):
            from capprov.evaluation.reasoning import with_reasoning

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
        asked = [[query["query_id"], query["prompt"], query["completion"]] for query in queries]
        if distractors := [query["distractors"] for query in queries if "distractors" in query]:
            (out / _DISTRACTORS_FILE).write_text(json.dumps(distractors))
        if prompts := {one["query_id"]: one["distractor_prompts"] for one in queries if "distractor_prompts" in one}:
            (out / _THEIR_PROMPTS_FILE).write_text(json.dumps(prompts))
            distractors.append(prompts)
        facts: Facts = {"queries": len(queries)}
        if judged:
            facts["correct"] = sum(correct.values())
        if outcomes:
            facts["truncated"] = sum(outcome.truncated for outcome in outcomes)
        if benchmark.items[0].is_text:  # they are cut otherwise than a query with the same words
            facts["texts"], asked = len(queries), [*asked, ["texts"]]
        if "is_contrast" in queries[0]:
            facts["contrasts"], asked = sum(map(bool, distractors)), [*asked, ["contrasts"]]
        if chats := [query["query_id"] for query in queries if isinstance(query["prompt"], Templated)]:
            (out / _CHATS_FILE).write_text(json.dumps(chats))
            asked.append(chats)
        return facts | {"queries_digest": fingerprint(asked + distractors)}


def stored_queries(results: Output) -> list[dict[str, Any]]:
    """As `query_rows` gave them."""
    kinds = {f"is_{kind}": True for kind in ("text", "contrast") if f"{kind}s" in results.facts}
    queries = [query | kinds for query in results.table("benchmark_queries").to_pylist()]
    if _CHATS_FILE in results.names:
        chats = set(json.loads(results.file(_CHATS_FILE).read_text()))
        for query in queries:
            query |= {"prompt": Templated(query["prompt"])} if query["query_id"] in chats else {}
    if _DISTRACTORS_FILE in results.names:
        for query, distractors in zip(queries, json.loads(results.file(_DISTRACTORS_FILE).read_text()), strict=True):
            query["distractors"] = distractors
    if _THEIR_PROMPTS_FILE in results.names:
        prompts = json.loads(results.file(_THEIR_PROMPTS_FILE).read_text())
        for query in queries:
            query |= {"distractor_prompts": prompts[query["query_id"]]} if query["query_id"] in prompts else {}
    return queries


class BenchmarkGate(Stage):
    """Whether the model can do each benchmark.

    One row for each benchmark and probe: its accuracy against chance, and how much weight its map can bear.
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
