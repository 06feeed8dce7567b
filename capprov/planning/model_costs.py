"""What the stages that run the study's models will cost."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from capprov.attribution.index import document_bytes, is_kept
from capprov.graph import Reader
from capprov.graph.pipeline import Pipeline
from capprov.models.fetching import is_fetched
from capprov.models.fusion import FEWEST_FUSED_WEIGHTS
from capprov.models.pins import WEIGHT_FILES
from capprov.planning.rates import SCORING, Rates
from capprov.planning.sizes import Sizes, measure_queries
from capprov.planning.stage_cost import StageCost, short_bytes
from capprov.planning.workload import Corpus, Sample
from capprov.schemas.attribution import LONGEST_EXCERPT
from capprov.stages.attribution.controls import CONTROL_QUERIES, Controls
from capprov.stages.attribution.exact import CANDIDATES, ExactScores, exact_precision
from capprov.stages.attribution.method import Method
from capprov.stages.models import ModelPins, ModelShapes, model_size, pinned_model, scored_modules
from capprov.study.attribution import Precision
from capprov.study.unlearning import UnlearningSettings
from capprov.unlearning.plan import expected_controls

_SCORE_BYTES = 60
_SEARCHED_BYTES_PER_SECOND, _LOADED_WEIGHTS_PER_SECOND = 10e6, 2e8
_TRIAL_TOKENS = {"preflight": 500, "precision_trial": 400}
_COMPILING_SECONDS = 10
"""For each trial, of a model that is large enough for fused kernels."""


def _total(stage: str, costs: list[StageCost], bytes_each: int) -> StageCost:
    """One row for a stage whose partitions have these costs."""
    count, tokens, flops = (sum(getattr(cost, name) for cost in costs) for name in ("documents", "tokens", "flops"))
    whole = StageCost(stage, len(costs), count, tokens, flops, None, count * bytes_each, costs[0].precision)
    return replace(whole, largest_share=max(cost.tokens or 0 for cost in costs) / (tokens or 1))


class ModelCosts:
    def __init__(self, pipeline: Pipeline, corpus: Corpus, sample: Sample, rates: Rates, sizes: Sizes | None) -> None:
        self.study = study = pipeline.study
        self.corpus, self.sample, self.rates, self.enabled = corpus, sample, rates, pipeline.stages
        shapes, pins = Reader(pipeline, ModelShapes), Reader(pipeline, ModelPins)
        self.size, modules = sizes.model_of(study) if sizes else (model_size(shapes), scored_modules(shapes))
        self.queries = {
            name: sizes.queries_of(study, name) if sizes else measure_queries(pipeline, name, rates.on_gpu)
            for name in study.query_sets
        }
        self.pins = [] if sizes else list(dict.fromkeys(pinned_model(pins, role) for role in ("documents", "queries")))
        self.precision, method = rates.precision(study.attribution.precision), Method.chosen_by(study)(pipeline)
        sketch = method.sketch(pipeline)
        self.vector_bytes = sketch.vector_bytes(modules)
        self.index_bytes = sample.documents * document_bytes(self.vector_bytes // 4)
        self.keeps_index = is_kept(study.attribution.keep_index, sample.documents, self.vector_bytes // 4)
        self.fits = list(method.fits(corpus.documents or np.inf, sketch, modules))
        self.exact_weights = sum(one.inputs * one.outputs for one in modules) * (ExactScores.name in pipeline.stages)
        self.windows = np.minimum(sample.lengths, study.attribution.max_tokens)

    def stages(self) -> list[StageCost]:
        """All but the download and unlearning."""
        return [*self._trials(), *self._query_stages(), *self._document_stages(), *self._later_stages()]

    def notes(self) -> Iterator[str]:
        if fit := max(self.fits, key=lambda fit: fit.memory_bytes, default=None):
            yield f"{fit.stage} holds {fit.memory_bytes / 1e9:.2g} GB on the device, beside any model."
            if self.exact_weights:
                held = fit.memory_bytes + 4 * self.exact_weights
                yield f"{ExactScores.name} holds {held / 1e9:.2g} GB there: the same, and one whole query."
        size = short_bytes(self.index_bytes)
        if self.keeps_index:
            yield f"The index that the command ask searches takes {size} of the disk of {SCORING}."
        else:
            yield f"No index is kept for the command ask. With attribution.keep_index: true it would take {size}."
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
        """The gradients of `count` texts of these lengths, with loss on all their tokens or on the `labelled`."""
        lengths = lengths.astype(float)
        means = (lengths.mean(), np.square(lengths).mean(), (lengths if labelled is None else labelled).mean())
        flops = count * self.size.gradient_flops(*means)
        return StageCost(stage, None, count, count * means[0], flops, precision=self.precision)

    def files(self) -> Iterator[StageCost]:
        """The models' download, at two bytes a weight, as most are published."""
        on_hub = {name for name in self.study.model_names.values() if not Path(name).is_absolute()}
        count = sum(not is_fetched(pin) for pin in self.pins) if self.pins else len(on_hub)
        if on_hub or count:
            size = 2 * (self.size.body_weights + 2 * self.size.head_weights)
            disk = size * max(len(on_hub), count)
            yield StageCost("model_files", 1, disk_bytes=disk, download_bytes=size * count, requests=10 * count)

    def _trials(self) -> Iterator[StageCost]:
        weights = self.size.body_weights + self.size.head_weights
        seconds = weights / _LOADED_WEIGHTS_PER_SECOND + _COMPILING_SECONDS * (weights >= FEWEST_FUSED_WEIGHTS)
        for stage, tokens in _TRIAL_TOKENS.items():
            if stage in self.enabled:
                flops = self.size.gradient_flops(tokens, 0, tokens)
                yield StageCost(stage, 1, flops=flops, seconds=seconds, precision="fp32")

    def _gradients(self, name: str) -> StageCost:
        own = self.queries[name]
        return replace(self._pass(name, own.passes, own.lengths, own.labelled), documents=own.items)

    def _evaluation_flops(self, name: str) -> float:
        return 2 * self.size.body_weights * self.queries[name].evaluated_tokens

    def _query_stages(self) -> Iterator[StageCost]:
        evaluations = defaultdict[Precision, list[StageCost]](list)
        for name, own in self.queries.items():
            tokens, flops = (0, 0) if own.skips_evaluation else (own.evaluated_tokens, self._evaluation_flops(name))
            written = self.study.query_sets[name].evaluation.over(self.study.evaluation).precision
            precision = self.rates.precision(written)
            evaluations[precision].append(StageCost(name, None, own.items, tokens, flops, precision=precision))
        for costs in evaluations.values():  # a row for each precision, since a benchmark may have its own
            yield _total("benchmark_results", costs, 500)
        gradients = _total("query_gradients", list(map(self._gradients, self.queries)), self.vector_bytes)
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
        scoring = self._pass(SCORING, sample.documents, self.windows)
        yield replace(scoring, partitions=sample.shards, disk_bytes=disk, largest_share=sample.largest_shard)
        rows = sample.documents * len(self.study.benchmarks)
        yield StageCost("document_scores", 1, sample.documents, disk_bytes=rows * _SCORE_BYTES)
        queries = sum(own.items for own in self.queries.values())
        product, sets = queries * self.vector_bytes / 2, len(self.study.query_sets)  # 2 FLOPs for each 4 bytes
        yield StageCost("query_bin_scores", sets, queries, None, product * bins, None, 10 * queries * bins, "fp32")
        if settings.keep_index:
            rows = sample.documents * (sets - len(self.study.benchmarks)) + 2 * queries * settings.query_top_k
            flops, disk = product * sample.documents, rows * _SCORE_BYTES
            yield StageCost("index_scores", sets, sample.documents, None, flops, None, disk, "fp32")

    def _later_stages(self) -> Iterator[StageCost]:
        settings, names = self.study.attribution, list(self.study.benchmarks)
        if self.exact_weights:
            count = len(names) * min(2 * CANDIDATES * settings.top_k, self.sample.documents)
            costs = [self._pass(ExactScores.name, count, self.windows), *map(self._gradients, names)]
            tokens, flops = (sum(getattr(cost, name) for cost in costs) for name in ("tokens", "flops"))
            flops += tokens * (2 * self.exact_weights + self.fits[0].memory_bytes / 2)  # whole gradients, and whitening
            precision, disk = exact_precision(settings.precision), count * LONGEST_EXCERPT
            yield StageCost(ExactScores.name, len(names), count, tokens, flops, None, disk, precision)
        if Controls.name in self.enabled:
            # The short fillers' gradients and the forward passes together cost about as much as that many queries.
            sets = (self.queries[name] for name in names)
            costs = [self._pass(Controls.name, CONTROL_QUERIES, own.lengths, own.labelled) for own in sets]
            total = _total(Controls.name, costs, self.vector_bytes // CONTROL_QUERIES)
            yield replace(total, partitions=1, largest_share=1)
        if "passages" in self.enabled:
            yield self._pass("passages", len(names) * self.study.report.passages, self.windows)

    def unlearning(self) -> Iterator[StageCost]:
        if not (settings := self.study.unlearning):
            return
        one_evaluation = sum(map(self._evaluation_flops, [*self.study.benchmarks, *settings.probes]))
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
        for stage, count in ("unlearning_runs", first + controls[0]), ("followup_runs", later + controls[1]):
            if runs := count * len(settings.seeds):
                yield replace(self._runs(stage, runs, settings, one_evaluation), precision=precision)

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
            asked += checks * share * self._evaluation_flops(guard.benchmark)
        passes = 1.5 if trainer.gradient_checkpointing else 1  # recomputing runs the forward pass twice
        flops = passes * ((training.flops or 0) + (watching.flops or 0)) + asked
        adapter = 4 * trainer.lora_rank * 8 * self.size.attention_width
        return replace(training, partitions=runs, flops=flops, disk_bytes=runs * adapter)
