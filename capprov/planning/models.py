"""How large a study's model is, and how long its queries are."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from capprov.evaluation.items import LONGEST_TEXT, Benchmark
from capprov.evaluation.prompts import evaluation_request, query_request
from capprov.graph import Reader
from capprov.graph.pipeline import Pipeline
from capprov.models.flops import ModelSize
from capprov.models.loading import load_tokenizer
from capprov.models.tokens import encode_query
from capprov.stages.evaluation.items import Benchmarks, runs_evaluator
from capprov.stages.models import ModelPins, ModelShapes, model_size, pinned_model, scored_modules
from capprov.study.benchmarks import QueryStyle

if TYPE_CHECKING:
    from capprov.attribution.modules import Module

_ITEMS_MEASURED = 200
_SLOW_SAMPLING = 2.5
"""A CPU that writes one token at a time mostly waits for its memory, so such a token counts as this many."""


@dataclass(frozen=True)
class Model:
    size: ModelSize
    modules: list[Module]
    """Those that are scored."""


@dataclass(frozen=True)
class Queries:
    """One benchmark or probe."""

    items: int
    passes: float
    """Gradients taken. A margin needs one for each choice."""
    lengths: np.ndarray
    labelled: np.ndarray
    evaluated_tokens: float
    skips_evaluation: bool = False
    """Unlearning evaluates it all the same."""

    def with_reasoning(self, style: QueryStyle) -> Queries:
        """As if the model always wrote all that it may."""
        more = style.reasoning_tokens if style.variant == "instruct_cot" else 0
        evaluated = self.evaluated_tokens + self.items * more
        return replace(self, lengths=self.lengths + more, labelled=self.labelled + more, evaluated_tokens=evaluated)


def inspect_model(pipeline: Pipeline) -> Model:
    shapes = Reader(pipeline, ModelShapes)
    return Model(model_size(shapes), scored_modules(shapes))


def measure_queries(pipeline: Pipeline, on_gpu: bool) -> dict[str, Queries]:
    benchmarks, pins, measured = Benchmarks(pipeline), Reader(pipeline, ModelPins), {}
    for name, settings in pipeline.study.query_sets.items():
        tokenizer, limit = load_tokenizer(pinned_model(pins, settings.model_role)), pipeline.study.attribution
        own = _measure(benchmarks[name], settings.queries, tokenizer, limit.query_token_limit, on_gpu)
        measured[name] = own.with_reasoning(settings.queries)
    return measured


def _measure(benchmark: Benchmark, style: QueryStyle, tokenizer: Any, limit: int, on_gpu: bool) -> Queries:
    count, evaluation = len(benchmark.items), benchmark.evaluation
    items = benchmark.items[:: max(count // _ITEMS_MEASURED, 1)]
    requests = [query_request(benchmark, item, style, tokenizer) for item in items]
    ends = [
        pair for r in requests for pair in (r.pairs if style.objective == "margin" else [(r.context, r.completion)])
    ]
    queries = [encode_query(tokenizer, *texts, limit, items[0].is_text) for texts in ends]
    lengths, labelled = np.array([(len(query.ids), query.labelled) for query in queries]).T

    read, prefixes = 0.0, set()
    for item in items if runs_evaluator(benchmark) else ():
        request = evaluation_request(benchmark, item, tokenizer)
        prefixes.add(request.context[: request.shared])
        own = request.context[request.shared :] + "".join(request.continuations)
        longest = (evaluation.max_tokens or LONGEST_TEXT) if item.is_text else None
        read += len(tokenizer(own, verbose=False)["input_ids"][:longest])
        read += item.sampled * evaluation.repeats * evaluation.max_new_tokens * (1 if on_gpu else _SLOW_SAMPLING)
    tokens = read * count / len(items) + sum(len(tokenizer(text)["input_ids"]) for text in prefixes)
    return Queries(
        count, count * len(ends) / len(items), lengths, labelled, tokens, benchmark.waits_for_a_gpu and not on_gpu
    )
