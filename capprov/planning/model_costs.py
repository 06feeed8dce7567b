"""What the stages that run the study's models will cost."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from capprov.graph import Reader
from capprov.graph.pipeline import Pipeline
from capprov.models.fetching import is_fetched
from capprov.models.pins import WEIGHT_FILES
from capprov.planning.rates import SCORING, Rates
from capprov.planning.sizes import Sizes, inspect_model, measure_queries
from capprov.planning.stage_cost import StageCost, short_bytes
from capprov.planning.workload import Corpus, Sample
from capprov.schemas.attribution import LONGEST_EXCERPT
from capprov.stages.attribution.controls import CONTROL_QUERIES, Controls
from capprov.stages.attribution.exact import CANDIDATES, ExactScores, exact_precision
from capprov.stages.attribution.method import Method
from capprov.stages.models import ModelPins, pinned_model
from capprov.study.attribution import Precision
from capprov.study.unlearning import UnlearningSettings
from capprov.unlearning.plan import expected_controls

_SCORE_BYTES = 60
_SEARCHED_BYTES_PER_SECOND, _LOADED_WEIGHTS_PER_SECOND = 10e6, 2e8
_TRIAL_TOKENS = {"preflight": 500, "precision_trial": 400}
_COMPILING_SECONDS = 10
"""For each trial, of a model that is large enough for fused kernels."""


def _summed(costs: list[StageCost], bytes_each: int) -> StageCost:
    count, tokens, flops = (sum(getattr(cost, name) for cost in costs) for name in ("documents", "tokens", "flops"))
    largest = max(cost.tokens or 0 for cost in costs) / (tokens or 1)
    whole = StageCost(costs[0].stage, len(costs), count, tokens, flops, None, count * bytes_each, costs[0].precision)
    return replace(whole, largest_share=largest)


class ModelCosts:
    def __init__(self, pipeline: Pipeline, corpus: Corpus, sample: Sample, rates: Rates, sizes: Sizes | None) -> None:
        from capprov.attribution.index import document_bytes, is_kept

        self.study, self.corpus, self.sample, self.enabled = pipeline.study, corpus, sample, pipeline.stages
        model = sizes.model_of(self.study) if sizes else inspect_model(pipeline)
        self.queries = sizes.queries_of(self.study) if sizes else measure_queries(pipeline, rates.on_gpu)
        pins = Reader(pipeline, ModelPins)
        self.pins = [] if sizes else list(dict.fromkeys(pinned_model(pins, role) for role in ("documents", "queries")))
        self.rates, self.precision = rates, rates.precision(self.study.attribution.precision)
        self.method, self.size, modules = Method.chosen_by(self.study)(pipeline), model.size, model.modules
        sketch = self.method.sketch(pipeline)
        self.vector_bytes = sketch.vector_bytes(modules)
        self.index_bytes = sample.documents * document_bytes(self.vector_bytes // 4)
        self.keeps_index = is_kept(self.study.attribution.keep_index, sample.documents, self.vector_bytes // 4)
        self.fits = list(self.method.fits(corpus.documents or np.inf, sketch, modules))
        self.exact_weights = sum(one.inputs * one.outputs for one in modules) * (ExactScores.name in pipeline.stages)
        self.query_costs: dict[str, StageCost] = {}
        self.evaluation_flops: dict[str, float] = {}
        self.windows = np.minimum(sample.lengths, self.study.attribution.max_tokens)
        self.scoring = self._pass(SCORING, sample.documents, self.windows)

    def stages(self) -> list[StageCost]:
        """All but the download and unlearning."""
        return [
            *self._trials(),
            *self._query_stages(),
            *self._document_stages(),
            *self._exact_scores(),
            *self._details(),
        ]

    def notes(self) -> Iterator[str]:
        if fit := max(self.fits, key=lambda fit: fit.memory_bytes, default=None):
            yield f"{fit.stage} holds {fit.memory_bytes / 1e9:.2g} GB on the device, beside any model."
            if self.exact_weights:
                held = fit.memory_bytes + 4 * self.exact_weights
                yield f"{ExactScores.name} holds {held / 1e9:.2g} GB there: the same, and one whole query."
        size = short_bytes(self.index_bytes)
        if self.keeps_index:
            yield f"The index for `capprov ask` takes {size} of the disk of {SCORING}."
        else:
            yield f"No index is kept for `capprov ask`. With attribution.keep_index: true it would take {size}."
        if unlearning := self.study.unlearning:
            note = "Unlearning is counted as if every run went to `max_steps`. Most stop earlier."
            if unlearning.trainer.gradient_checkpointing is None:
                note += " If memory is short it recomputes activations, and a step takes half as long again."
            yield note

    def warnings(self) -> Iterator[str]:
        """Not errors, since a model's configuration and tokenizer are enough to plan with."""
        for pin in self.pins:
            if pin.is_local and not any(any(Path(pin.name).glob(name)) for name in WEIGHT_FILES):
                yield f"the model {pin.name} has no weights ({' or '.join(WEIGHT_FILES)}), so a run will fail."

    def _pass(self, stage: str, count: float, lengths: np.ndarray, labelled: np.ndarray | None = None) -> StageCost:
        lengths = lengths.astype(float)
        means = (lengths.mean(), np.square(lengths).mean(), (lengths if labelled is None else labelled).mean())
        flops = count * self.size.gradient_flops(*means)
        return StageCost(stage, None, count, count * means[0], flops, precision=self.precision)

    def files(self) -> Iterator[StageCost]:
        """At two bytes a weight, as most are published."""
        on_hub = {name for name in self.study.model_names.values() if not Path(name).is_absolute()}
        count = sum(not is_fetched(pin) for pin in self.pins) if self.pins else len(on_hub)
        if on_hub or count:
            size = 2 * (self.size.body_weights + 2 * self.size.head_weights)
            disk = size * max(len(on_hub), count)
            yield StageCost("model_files", 1, disk_bytes=disk, download_bytes=size * count, requests=10 * count)

    def _trials(self) -> Iterator[StageCost]:
        from capprov.models.fusion import FEWEST_FUSED_WEIGHTS

        weights = self.size.body_weights + self.size.head_weights
        seconds = weights / _LOADED_WEIGHTS_PER_SECOND + _COMPILING_SECONDS * (weights >= FEWEST_FUSED_WEIGHTS)
        for stage, tokens in _TRIAL_TOKENS.items():
            if stage in self.enabled:
                flops = self.size.gradient_flops(tokens, 0, tokens)
                yield StageCost(stage, 1, flops=flops, seconds=seconds, precision="fp32")

    def _query_stages(self) -> Iterator[StageCost]:
        evaluations = dict[Precision, list[StageCost]]()
        for name, own in self.queries.items():
            cost = self._pass("query_gradients", own.passes, own.lengths, own.labelled)
            self.query_costs[name] = replace(cost, documents=own.items)
            self.evaluation_flops[name] = 2 * self.size.body_weights * own.evaluated_tokens
            tokens, flops = (0, 0) if own.skips_evaluation else (own.evaluated_tokens, self.evaluation_flops[name])
            precision = self.rates.precision(
                self.study.query_sets[name].evaluation.over(self.study.evaluation).precision
            )
            cost = StageCost("benchmark_results", None, own.items, tokens, flops, precision=precision)
            evaluations.setdefault(precision, []).append(cost)
        for costs in evaluations.values():  # a row for each precision, since a benchmark may have its own
            yield _summed(costs, 500)
        gradients = _summed(list(self.query_costs.values()), self.vector_bytes)
        yield replace(gradients, memory_bytes=2 * self.vector_bytes * max(own.items for own in self.queries.values()))
        text = self.sample.documents * self.sample.lengths.mean() * self.corpus.bytes_per_token
        yield StageCost("contamination", 1, self.sample.documents, seconds=text / _SEARCHED_BYTES_PER_SECOND)

    def _document_stages(self) -> Iterator[StageCost]:
        settings, sample, bins = self.study.attribution, self.sample, self.study.taxonomy.size
        for fit in self.fits:
            reading = self._pass(fit.stage, fit.documents, np.minimum(self.corpus.lengths, settings.max_tokens))
            cost = reading if fit.documents else StageCost(fit.stage)
            yield replace(cost, partitions=fit.partitions, disk_bytes=fit.disk_bytes, memory_bytes=fit.memory_bytes)
        disk = 2 * sample.shard_bins * self.vector_bytes + self.index_bytes * self.keeps_index
        yield replace(self.scoring, partitions=sample.shards, disk_bytes=disk, largest_share=sample.largest_shard)
        rows = sample.documents * len(self.study.benchmarks)
        yield StageCost("document_scores", 1, sample.documents, disk_bytes=rows * _SCORE_BYTES)
        queries = sum(own.items for own in self.queries.values())
        product, sets = queries * self.vector_bytes / 2, len(self.study.query_sets)  # 2 FLOPs for each 4 bytes
        yield StageCost("query_bin_scores", sets, queries, None, product * bins, None, 10 * queries * bins, "fp32")
        if settings.keep_index:
            rows = sample.documents * (sets - len(self.study.benchmarks)) + 2 * queries * settings.query_top_k
            disk = rows * _SCORE_BYTES
            yield StageCost(
                "index_scores", sets, sample.documents, None, product * sample.documents, None, disk, "fp32"
            )

    def _exact_scores(self) -> Iterator[StageCost]:
        if not self.exact_weights:
            return
        settings, benchmarks = self.study.attribution, self.study.benchmarks
        count = len(benchmarks) * min(2 * CANDIDATES * settings.top_k, self.sample.documents)
        reading = self._pass(ExactScores.name, count, self.windows)
        costs = [reading, *(self.query_costs[name] for name in benchmarks)]
        tokens, flops = (sum(getattr(cost, name) for cost in costs) for name in ("tokens", "flops"))
        flops += tokens * (2 * self.exact_weights + self.fits[0].memory_bytes / 2)  # whole gradients, and whitening
        precision, disk = exact_precision(settings.precision), count * LONGEST_EXCERPT
        yield StageCost(ExactScores.name, len(benchmarks), count, tokens, flops, None, disk, precision)

    def _details(self) -> Iterator[StageCost]:
        benchmarks = [self.queries[name] for name in self.study.benchmarks]
        if Controls.name in self.enabled:
            # The short fillers' gradients and the forward passes together cost about as much as that many queries.
            costs = [self._pass(Controls.name, CONTROL_QUERIES, own.lengths, own.labelled) for own in benchmarks]
            yield replace(_summed(costs, self.vector_bytes // CONTROL_QUERIES), partitions=1, largest_share=1)
        if "passages" in self.enabled:
            yield self._pass("passages", len(benchmarks) * self.study.report.passages, self.windows)

    def unlearning(self) -> Iterator[StageCost]:
        if not (settings := self.study.unlearning):
            return
        one_evaluation = sum(self.evaluation_flops[name] for name in [*self.study.benchmarks, *settings.probes])
        precision = self.rates.precision(self.study.unlearning_precision)
        yield StageCost("unlearning_baseline", 1, flops=one_evaluation, precision=precision)
        guides = len(settings.guides or self.study.benchmarks)
        topics, groups = len(self.study.taxonomy.topics), guides * len(settings.group_sizes)
        chosen = len(settings.topics) + min(len(self.study.benchmarks) * (settings.top_topics or 0), topics)
        runs_of = {
            "single_topic": chosen or topics,
            "topic_group": groups,
            "within_topic": 3 * guides * settings.guided_topics,
            "within_group": 2 * groups,
            "global_top": 2 * guides,
        }
        later = sum(runs_of[experiment] for experiment in settings.followup_experiments)
        first = sum(runs_of.get(experiment, 0) for experiment in settings.experiments) - later
        controls = expected_controls(settings, topics, runs_of["single_topic"], guides)
        for stage, count in zip(
            ("unlearning_runs", "followup_runs"), (first + controls[0], later + controls[1]), strict=True
        ):
            if count:
                yield replace(
                    self._runs(stage, count * len(settings.seeds), settings, one_evaluation), precision=precision
                )

    def _runs(self, stage: str, runs: int, settings: UnlearningSettings, one_evaluation: float) -> StageCost:
        trainer, guard = settings.trainer, settings.guard
        steps, checks = runs * trainer.max_steps, runs * (trainer.max_steps // trainer.check_every)
        lengths = np.minimum(self.sample.lengths, trainer.max_tokens)
        training = self._pass(stage, steps * 2 * trainer.batch_size, lengths)
        probed = 3 * trainer.batch_size * steps // trainer.adapt_rate_every if trainer.adapt_rate_every else 0
        watching = self._pass(stage, (2 * trainer.check_docs * checks + probed) / 2, lengths)  # forward passes alone
        asked = runs * -(-trainer.max_steps // trainer.evaluate_every) * one_evaluation
        if guard:
            share = min(guard.items / self.queries[guard.benchmark].items, 1)
            asked += checks * share * self.evaluation_flops[guard.benchmark]
        passes = 1.5 if trainer.gradient_checkpointing else 1  # recomputing runs the forward pass twice
        flops = passes * ((training.flops or 0) + (watching.flops or 0)) + asked
        adapter = 4 * trainer.lora_rank * 8 * self.size.attention_width
        return replace(training, partitions=runs, flops=flops, disk_bytes=runs * adapter)
