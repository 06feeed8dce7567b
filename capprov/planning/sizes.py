"""The sizes of a study's corpus, model and benchmarks: measured, or stated in a file if they are not at hand."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import NormalDist
from textwrap import shorten
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from transformers import AutoConfig

from capprov.attribution.modules import Module, model_size, modules_to_score
from capprov.corpus.sources import SourceFile, make_batches
from capprov.evaluation.items import LONGEST_TEXT
from capprov.evaluation.prompts import evaluation_request, query_request
from capprov.graph import Reader
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, suggest
from capprov.models.batching import ModelSize
from capprov.models.loading import language_model_class, load_tokenizer
from capprov.models.tokens import encode_query
from capprov.planning.workload import Corpus, IdBytes
from capprov.stages.evaluation.items import Benchmarks, runs_evaluator
from capprov.stages.models import ModelPins, pinned_model
from capprov.study import Study
from capprov.study.base import KeyMistake, Settings
from capprov.study.benchmarks import QueryStyle
from capprov.study.loading import load_section

_ITEMS_MEASURED = 200
_LENGTHS = 10_000
_SCANNED_BYTES_PER_SECOND, _TOKENISED_PER_SECOND = 100e6, 5e5
_BYTES_PER_TOKEN, _PACKING, _CHOICES = 4, 0.44, 4
_SLOW_SAMPLING = 2.5
"""A CPU that writes one token at a time mostly waits for its memory, so such a token counts as this many."""


@dataclass(frozen=True)
class Queries:
    """The work that one benchmark or probe asks for."""

    items: int
    passes: float
    """Gradients taken. A margin needs one for each choice."""
    lengths: np.ndarray
    labelled: np.ndarray
    evaluated_tokens: float
    skips_evaluation: bool = False
    """Unlearning evaluates it all the same."""

    def with_reasoning(self, style: QueryStyle) -> Self:
        """Adds the tokens of a chain of thought, as if the model always wrote all that it may."""
        more = style.reasoning_tokens if style.variant == "instruct_cot" else 0
        evaluated = self.evaluated_tokens + self.items * more
        return replace(self, lengths=self.lengths + more, labelled=self.labelled + more, evaluated_tokens=evaluated)


def measure_queries(pipeline: Pipeline, name: str, on_gpu: bool) -> Queries:
    benchmark, settings = Benchmarks(pipeline)[name], pipeline.study.query_sets[name]
    tokenizer = load_tokenizer(pinned_model(Reader(pipeline, ModelPins), settings.model_role))
    style, limit = settings.queries, pipeline.study.attribution.query_token_limit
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
    passes, skips_evaluation = count * len(ends) / len(items), benchmark.waits_for_a_gpu and not on_gpu
    return Queries(count, passes, lengths, labelled, tokens, skips_evaluation).with_reasoning(style)


def log_normal(spread: float, count: int) -> np.ndarray:
    """Evenly spaced quantiles of a log-normal distribution whose median is 1."""
    return np.exp([spread * NormalDist().inv_cdf((place + 0.5) / count) for place in range(count)])


class CorpusSizes(Settings):
    files: int = Field(gt=0, le=10**6)
    bytes: PositiveFloat
    """The size of the files as they are stored."""
    rows: PositiveFloat
    documents: PositiveFloat | None = None
    """How many rows are unique. Default: all rows."""
    mean_tokens: PositiveFloat
    median_tokens: PositiveFloat
    id_bytes: PositiveInt = 32
    """The length of an id, which is taken to be random and hexadecimal."""
    bin_spread: float = Field(default=0, ge=0, le=10)
    """The standard deviation of the natural logarithm of the bins' sizes. At 0 they are equal."""

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if (self.documents or 0) > self.rows:
            raise KeyMistake("there cannot be more unique documents than rows", "documents")
        if self.median_tokens > self.mean_tokens:
            raise KeyMistake("lengths are taken to be log-normal, so this cannot pass mean_tokens", "median_tokens")
        return self


class QuerySizes(Settings):
    items: PositiveInt
    question_tokens: PositiveInt
    answer_tokens: PositiveInt
    sampled: bool = False
    """Whether it is evaluated by sampling solutions, as GSM8K is."""


class Sizes(Settings):
    corpus: CorpusSizes
    model: dict[str, Annotated[int | float | bool | str, Field(union_mode="left_to_right")]]
    """From the document model's `config.json`: its `model_type`, and the sizes that differ from that type's."""
    benchmarks: dict[str, QuerySizes]
    """The benchmarks and probes, by their name in the study or else by their kind."""

    def corpus_of(self, study: Study) -> Corpus:
        own, share = self.corpus, study.corpus.file_share
        count, rows = math.ceil(own.files * share), own.rows * share
        size, place = math.ceil(own.bytes * share / count), study.corpus.paths[0]
        files = [SourceFile(f"{number}", place, size, "") for number in range(count)]
        spread = math.sqrt(2 * math.log(own.mean_tokens / own.median_tokens))
        text_bytes, bins = own.mean_tokens * _BYTES_PER_TOKEN, log_normal(own.bin_spread, study.taxonomy.size)
        return Corpus(
            batches=list(make_batches(files, study.corpus.files_per_batch).values()),
            rows=rows,
            documents=min(own.documents or rows, rows),  # a share of the files may hold no two copies
            rows_per_second=_SCANNED_BYTES_PER_SECOND / text_bytes,
            lengths=np.ceil(own.median_tokens * log_normal(spread, _LENGTHS)),
            tokens_per_second=_TOKENISED_PER_SECOND,
            mean_text_bytes=text_bytes,
            packing=_PACKING,
            id_bytes=IdBytes(own.id_bytes + 4, own.id_bytes + 4, own.id_bytes / 2 + 2),
            warnings=[],
            bin_shares=bins / bins.sum(),
        )

    def model_of(self, study: Study) -> tuple[ModelSize, list[Module]]:
        """The stated model's size, and the modules of it that are scored."""
        shape = dict(self.model)
        if not (kind := shape.pop("model_type", None)):
            raise CapprovError("--sizes: model.model_type is required, such as llama or olmo3")
        try:
            usual, config = (AutoConfig.for_model(str(kind), **keys) for keys in ({}, shape))
            with torch.device("meta"):
                model = language_model_class(config).from_config(config)
        except Exception as error:  # a family's own code may raise anything
            raise CapprovError(f"--sizes: no language model fits `model`: {shorten(str(error), 200)}") from None
        if unknown := next((key for key in shape if not hasattr(usual, key)), None):
            raise CapprovError(f"--sizes: model.{unknown} is no size of {kind}. {suggest(unknown, usual.to_dict())}")
        return model_size(model), modules_to_score(model, study.attribution.choices)

    def queries_of(self, study: Study, name: str) -> Queries:
        """Each item is taken to have four choices, as long as its answer."""
        settings = study.query_sets[name]
        original, style = settings.variant_of or name, settings.queries
        if not (own := self.benchmarks.get(original) or self.benchmarks.get(settings.kind)):
            raise CapprovError(f"--sizes: `benchmarks` has neither {original!r} nor its kind {settings.kind!r}")
        items, evaluation = min(own.items, settings.limit or own.items), settings.evaluation.over(study.evaluation)
        length = min((style.shots + 1) * (own.question_tokens + own.answer_tokens), study.attribution.query_token_limit)
        labelled = length if style.objective == "text" else min(own.answer_tokens, length)
        answers = evaluation.repeats * evaluation.max_new_tokens if own.sampled else _CHOICES * own.answer_tokens
        evaluated = evaluation.enabled * items * (own.question_tokens + answers)
        passes = items * (_CHOICES if style.objective == "margin" else 1)
        return Queries(items, passes, np.array([length]), np.array([labelled]), evaluated).with_reasoning(style)


def load_sizes(path: Path) -> Sizes:
    if not path.is_file():
        raise CapprovError(f"--sizes: {path} is not a file")
    return load_section(Sizes, path)
