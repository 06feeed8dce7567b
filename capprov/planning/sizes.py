"""Stated sizes of a corpus, a model and benchmarks, so that a study can be planned with none of them at hand."""

import math
from pathlib import Path
from statistics import NormalDist
from textwrap import shorten
from typing import Annotated, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from capprov.corpus.sources import SourceFile, make_batches
from capprov.messages import CapprovError, suggest
from capprov.planning.models import Model, Queries
from capprov.planning.workload import Corpus, IdBytes
from capprov.study import Study
from capprov.study.base import KeyMistake, Settings
from capprov.study.loading import load_section

_LENGTHS = 10_000
_SCANNED_BYTES_PER_SECOND, _TOKENISED_PER_SECOND = 100e6, 5e5
_BYTES_PER_TOKEN, _PACKING, _CHOICES = 4, 0.44, 4


def log_normal(spread: float, count: int) -> np.ndarray:
    """Even quantiles, with a median of 1."""
    return np.exp([spread * NormalDist().inv_cdf((place + 0.5) / count) for place in range(count)])


class CorpusSizes(Settings):
    files: int = Field(gt=0, le=10**6)
    bytes: PositiveFloat
    """Of the files as they are stored."""
    rows: PositiveFloat
    documents: PositiveFloat | None = None
    """Unique ones. Default: all rows."""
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
    """Of benchmarks and probes, by their name in the study or else by their kind."""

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

    def model_of(self, study: Study) -> Model:
        import torch
        from transformers import AutoConfig

        from capprov.attribution.modules import model_size, modules_for
        from capprov.models.loading import language_model_class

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
        return Model(model_size(model), modules_for(model, study.attribution.method))

    def queries_of(self, study: Study) -> dict[str, Queries]:
        """Each item is taken to have four choices, as long as its answer."""
        sets = {}
        for name, settings in study.query_sets.items():
            original, style = settings.variant_of or name, settings.queries
            if not (own := self.benchmarks.get(original) or self.benchmarks.get(settings.kind)):
                raise CapprovError(f"--sizes: `benchmarks` has neither {original!r} nor its kind {settings.kind!r}")
            items, evaluation = min(own.items, settings.limit or own.items), settings.evaluation.over(study.evaluation)
            length = min(
                (style.shots + 1) * (own.question_tokens + own.answer_tokens), study.attribution.query_token_limit
            )
            labelled = length if style.objective == "text" else min(own.answer_tokens, length)
            answers = evaluation.repeats * evaluation.max_new_tokens if own.sampled else _CHOICES * own.answer_tokens
            evaluated = evaluation.enabled * items * (own.question_tokens + answers)
            passes = items * (_CHOICES if style.objective == "margin" else 1)
            sets[name] = Queries(items, passes, np.array([length]), np.array([labelled]), evaluated).with_reasoning(
                style
            )
        return sets


def load_sizes(path: Path) -> Sizes:
    if not path.is_file():
        raise CapprovError(f"--sizes: {path} is not a file")
    return load_section(Sizes, path)
