"""What each stage of a study will cost, before any of it is spent."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from capprov.graph import Reader
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError
from capprov.models.folders import WEIGHT_FILES
from capprov.planning.corpus_costs import CorpusCosts
from capprov.planning.models import Model, Queries, inspect_model, measure_queries
from capprov.planning.pods import Pod, passed_limits, plan_pods, volume_bytes
from capprov.planning.rates import SCORING, Rates
from capprov.planning.sizes import Sizes
from capprov.planning.stage_cost import StageCost, short_bytes, short_time
from capprov.planning.workload import Corpus, Sample, drawn_sample, expected_sample, peek_corpus
from capprov.schemas.attribution import LONGEST_EXCERPT
from capprov.stages.analysis.comparison import Comparison
from capprov.stages.attribution.controls import CONTROL_QUERIES, Controls
from capprov.stages.attribution.exact import CANDIDATES, ExactScores, exact_precision
from capprov.stages.attribution.method import Method
from capprov.stages.models import ModelPins, pinned_model
from capprov.study.attribution import Precision
from capprov.study.unlearning import UnlearningSettings
from capprov.unlearning.plan import expected_controls

_SCORE_BYTES = 60
_SEARCHED_BYTES_PER_SECOND = 10e6
_HUB_REQUESTS_PER_SECOND = 0.9 * 5000 / 300
_UNLEARNING = ("unlearning_runs", "followup_runs")


@dataclass(frozen=True)
class Plan:
    stages: list[StageCost]
    flops_per_second: float
    """Of scoring."""
    notes: list[str]
    pods: list[Pod]
    """The most loaded pod of each stage, on a cluster."""
    volume_bytes: float
    """The most that the shared volume holds at once."""
    eligible: list[float]
    """How many documents each bin is taken to offer, until they are counted."""

    @property
    def total(self) -> StageCost:
        summed = ("flops", "seconds", "disk_bytes", "download_bytes", "requests")
        flops, seconds, disk, fetched, requests = (sum(getattr(one, n) or 0 for one in self.stages) for n in summed)
        return StageCost("total", None, None, None, flops, seconds, disk, download_bytes=fetched, requests=requests)

    def gpu_seconds(self, unlearning: bool = False) -> float:
        """Of the maps, labelling included, or of unlearning."""
        return sum(one.seconds or 0 for one in self.stages if one.gpu and (one.stage in _UNLEARNING) == unlearning)


def plan_study(
    pipeline: Pipeline,
    tflops: float | None = None,
    tokens_per_second: float | None = None,
    h100: bool = False,
    sizes: Sizes | None = None,
) -> Plan:
    """Checks the models, the benchmarks and a few corpus files, unless `sizes` stands for them. It loads no weights."""
    given = [rate for rate in (tflops, tokens_per_second) if rate is not None]
    if len(given) + h100 > 1 or not all(0 < rate < float("inf") for rate in given):
        raise CapprovError("give only one of --tflops, --tokens-per-second and --h100, and a rate as a positive number")
    study = pipeline.study
    if not study.model:
        return _plan_without_model(pipeline, tflops, h100, sizes)
    if sizes:
        corpus, model, queries = sizes.corpus_of(study), sizes.model_of(study), sizes.queries_of(study)
    else:
        if study.report.compare_with:
            Comparison(pipeline).other_study()
        for stage in ("model_shapes", "label_models", "benchmark_items", "held_out_items"):
            if stage in pipeline.stages:
                pipeline.run(stage)
        corpus, model, queries = peek_corpus(pipeline), inspect_model(pipeline), measure_queries(pipeline)
    sample = (None if sizes else drawn_sample(pipeline)) or expected_sample(study, corpus)
    rates = Rates(pipeline, h100, stated=bool(tflops or tokens_per_second))
    estimate = _Estimate(pipeline, corpus, sample, model, queries, rates)
    costs = [*estimate.model_files(), *CorpusCosts(study, corpus, sample, rates.labelling).stages()]
    costs += [*estimate.query_stages(), *estimate.document_stages(), *estimate.exact_scores()]
    costs += [*[estimate.controls()] * (Controls.name in pipeline.stages), *estimate.unlearning()]
    scoring = next(cost for cost in costs if cost.stage == SCORING)
    stated = (tflops or 0) * 1e12 or _flops_per_second(scoring, tokens_per_second)
    measured = _flops_per_second(scoring, rates.measured(SCORING))

    def timed(cost: StageCost) -> StageCost:
        cost = replace(cost, gpu=cost.stage in pipeline.stages and pipeline.stages[cost.stage].uses_gpu(study))
        if not (cost.flops and cost.precision):
            return replace(cost, precision=None)
        rate = stated or _flops_per_second(cost, rates.measured(cost.stage))
        rate = rate or rates.estimated(cost.stage, cost.precision, measured)
        return replace(cost, seconds=(cost.seconds or 0) + cost.flops / rate, flops_per_second=rate)

    costs, rate = list(map(timed, costs)), timed(scoring).flops_per_second or 0
    notes = list(rates.notes(rate, {cost.precision for cost in costs if cost.precision and cost.tokens}))
    notes += _corpus_notes(corpus, sizes)
    if fit := max(estimate.fits, key=lambda fit: fit.memory_bytes, default=None):
        notes.append(f"{fit.stage} holds {fit.memory_bytes / 1e9:.2g} GB on the device, beside any model.")
        if estimate.exact_weights:
            held = fit.memory_bytes + 4 * estimate.exact_weights
            notes.append(f"{ExactScores.name} holds {held / 1e9:.2g} GB there: the same, and one whole query.")
    size = short_bytes(estimate.index_bytes)
    notes.append(
        f"The index for `capprov ask` takes {size} of the disk of {SCORING}."
        if estimate.keeps_index
        else f"No index is kept for `capprov ask`. With attribution.keep_index: true it would take {size}."
    )
    if not sample.drawn:
        bins = "the bins' sizes were log-normal" if corpus.bin_spread else "all bins were of one size"
        notes.append(f"The sample is counted as if {bins}; `capprov run --until working_set_manifest` makes it exact.")
    if study.labels.only_sample:
        notes.append("Labelling is counted as if it went to its cap on both axes. It stops once the bins are full.")
    if unlearning := pipeline.study.unlearning:
        notes.append("Unlearning is counted as if every run went to `max_steps`. Most stop earlier.")
        if unlearning.trainer.gradient_checkpointing is None:
            notes[-1] += " If memory is short it recomputes activations, and a step takes half as long again."
    in_bucket = pipeline.store.bucket is not None
    pods, volume = plan_pods(costs, study.compute, in_bucket), volume_bytes(costs, study.compute, in_bucket)
    warnings = [*passed_limits(pods, volume, study.compute), *corpus.warnings]
    notes += [f"Warning: {warning}" for warning in [*warnings, *(() if sizes else _lacking_weights(pipeline))]]
    return Plan(costs, rate, notes, pods, volume, np.minimum(corpus.eligible(study), 1e15).tolist())


def _plan_without_model(pipeline: Pipeline, tflops: float | None, h100: bool, sizes: Sizes | None) -> Plan:
    """Only the corpus's stages, of which labelling may still run a model."""
    study, rates = pipeline.study, Rates(pipeline, h100, stated=bool(tflops))
    corpus = sizes.corpus_of(study) if sizes else peek_corpus(pipeline)
    costs = []
    for cost in CorpusCosts(study, corpus, expected_sample(study, corpus), rates.labelling).stages():
        rate = cost.flops and ((tflops or 0) * 1e12 or rates.estimated(cost.stage, rates.labelling, None))
        seconds = (cost.seconds or 0) + ((cost.flops or 0) / rate if rate else 0)
        costs.append(replace(cost, seconds=seconds, gpu=bool(rate), precision=cost.precision if rate else None))
    in_bucket = pipeline.store.bucket is not None
    pods, volume = plan_pods(costs, study.compute, in_bucket), volume_bytes(costs, study.compute, in_bucket)
    notes = [
        "The study has no `model`, so it takes no gradient, and only forecasts and mixes.",
        *_corpus_notes(corpus, sizes),
    ]
    notes += [f"Warning: {warning}" for warning in [*passed_limits(pods, volume, study.compute), *corpus.warnings]]
    return Plan(costs, 0, notes, pods, volume, [])


def _corpus_notes(corpus: Corpus, sizes: Sizes | None) -> Iterator[str]:
    files = f"Corpus files: {len(corpus.files):,}, of {short_bytes(corpus.size)}."
    if sizes:
        yield f"{files} The sizes are as stated: no corpus file, model or benchmark was checked."
    elif corpus.rows is None:
        yield "The corpus's files are too long to count here, so the total leaves out deduplication and labelling."
    else:
        yield f"{files} What is not yet built is extrapolated from a few of them, copies included."
    if (least := sum(file.path.startswith("hf://") for file in corpus.files) / _HUB_REQUESTS_PER_SECOND) >= 60:
        yield f"Within the Hub's quota one read takes at least {short_time(least)}, however many pods share it."


def _lacking_weights(pipeline: Pipeline) -> Iterator[str]:
    """Not an error, since a model's configuration and tokenizer are enough to plan with."""
    pins = Reader(pipeline, ModelPins)
    for pin in dict.fromkeys([pinned_model(pins, "documents"), pinned_model(pins, "queries")]):
        if pin.is_local and not any(any(Path(pin.name).glob(name)) for name in WEIGHT_FILES):
            yield f"the model {pin.name} has no weights ({' or '.join(WEIGHT_FILES)}), so a run will fail."


def _flops_per_second(cost: StageCost, tokens_per_second: float | None) -> float | None:
    return tokens_per_second and tokens_per_second * (cost.flops or 0) / (cost.tokens or 1)


def _summed(costs: list[StageCost], bytes_each: int) -> StageCost:
    count, tokens, flops = (sum(getattr(cost, name) for cost in costs) for name in ("documents", "tokens", "flops"))
    largest = max(cost.tokens or 0 for cost in costs) / (tokens or 1)
    whole = StageCost(costs[0].stage, len(costs), count, tokens, flops, None, count * bytes_each, costs[0].precision)
    return replace(whole, largest_share=largest)


class _Estimate:
    """The stages that run the study's models."""

    def __init__(
        self,
        pipeline: Pipeline,
        corpus: Corpus,
        sample: Sample,
        model: Model,
        queries: dict[str, Queries],
        rates: Rates,
    ) -> None:
        from capprov.attribution.index import document_bytes, is_kept

        self.study, self.corpus, self.sample, self.queries = pipeline.study, corpus, sample, queries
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

    def _pass(self, stage: str, count: float, lengths: np.ndarray, labelled: np.ndarray | None = None) -> StageCost:
        lengths = lengths.astype(float)
        means = (lengths.mean(), np.square(lengths).mean(), (lengths if labelled is None else labelled).mean())
        flops = count * self.size.gradient_flops(*means)
        return StageCost(stage, None, count, count * means[0], flops, precision=self.precision)

    def model_files(self) -> Iterator[StageCost]:
        """At two bytes a weight, as most are published."""
        if names := {name for name in self.study.model_names.values() if _is_on_hub(name)}:
            size = 2 * len(names) * (self.size.body_weights + 2 * self.size.head_weights)
            yield StageCost("model_files", 1, disk_bytes=size, download_bytes=size, requests=10 * len(names))

    def query_stages(self) -> Iterator[StageCost]:
        evaluations = dict[Precision, list[StageCost]]()
        for name, own in self.queries.items():
            cost = self._pass("query_gradients", own.passes, own.lengths, own.labelled)
            self.query_costs[name] = replace(cost, documents=own.items)
            flops = self.evaluation_flops[name] = 2 * self.size.body_weights * own.evaluated_tokens
            precision = self.rates.precision(
                self.study.query_sets[name].evaluation.over(self.study.evaluation).precision
            )
            cost = StageCost("benchmark_results", None, own.items, own.evaluated_tokens, flops, precision=precision)
            evaluations.setdefault(precision, []).append(cost)
        for costs in evaluations.values():  # a row for each precision, since a benchmark may have its own
            yield _summed(costs, 500)
        gradients = _summed(list(self.query_costs.values()), self.vector_bytes)
        yield replace(gradients, memory_bytes=2 * self.vector_bytes * max(own.items for own in self.queries.values()))
        text = self.sample.documents * self.sample.lengths.mean() * self.corpus.bytes_per_token
        yield StageCost("contamination", 1, self.sample.documents, seconds=text / _SEARCHED_BYTES_PER_SECOND)

    def document_stages(self) -> Iterator[StageCost]:
        settings, sample, bins = self.study.attribution, self.sample, self.study.taxonomy.size
        for fit in self.fits:
            reading = self._pass(fit.stage, fit.documents, np.minimum(self.corpus.lengths, settings.max_tokens))
            cost = reading if fit.documents else StageCost(fit.stage)
            yield replace(cost, partitions=fit.partitions, disk_bytes=fit.disk_bytes, memory_bytes=fit.memory_bytes)
        scoring = self._pass(SCORING, sample.documents, np.minimum(sample.lengths, settings.max_tokens))
        disk = 2 * sample.shard_bins * self.vector_bytes + self.index_bytes * self.keeps_index
        yield replace(scoring, partitions=sample.shards, disk_bytes=disk, largest_share=sample.largest_shard)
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

    def exact_scores(self) -> Iterator[StageCost]:
        if not self.exact_weights:
            return
        settings, benchmarks = self.study.attribution, self.study.benchmarks
        count = len(benchmarks) * min(2 * CANDIDATES * settings.top_k, self.sample.documents)
        reading = self._pass(ExactScores.name, count, np.minimum(self.sample.lengths, settings.max_tokens))
        costs = [reading, *(self.query_costs[name] for name in benchmarks)]
        tokens, flops = (sum(getattr(cost, name) for cost in costs) for name in ("tokens", "flops"))
        flops += tokens * (2 * self.exact_weights + self.fits[0].memory_bytes / 2)  # whole gradients, and whitening
        precision, disk = exact_precision(settings.precision), count * LONGEST_EXCERPT
        yield StageCost(ExactScores.name, len(benchmarks), count, tokens, flops, None, disk, precision)

    def controls(self) -> StageCost:
        """The short fillers' gradients and the forward passes together cost about as much as that many queries."""
        sets = [self.queries[name] for name in self.study.benchmarks]
        costs = [self._pass(Controls.name, CONTROL_QUERIES, own.lengths, own.labelled) for own in sets]
        return replace(_summed(costs, self.vector_bytes // CONTROL_QUERIES), partitions=1, largest_share=1)

    def unlearning(self) -> Iterator[StageCost]:
        if not (settings := self.study.unlearning):
            return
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
        for stage, count in zip(_UNLEARNING, (first + controls[0], later + controls[1]), strict=True):
            if count:
                yield self._runs(stage, count * len(settings.seeds), settings)

    def _runs(self, stage: str, runs: int, settings: UnlearningSettings) -> StageCost:
        trainer, guard = settings.trainer, settings.guard
        steps, checks = runs * trainer.max_steps, runs * (trainer.max_steps // trainer.check_every)
        lengths = np.minimum(self.sample.lengths, trainer.max_tokens)
        training = self._pass(stage, steps * 2 * trainer.batch_size, lengths)
        probed = 3 * trainer.batch_size * steps // trainer.adapt_rate_every if trainer.adapt_rate_every else 0
        watching = self._pass(stage, (2 * trainer.check_docs * checks + probed) / 2, lengths)  # forward passes alone
        one_evaluation = sum(self.evaluation_flops[name] for name in [*self.study.benchmarks, *settings.probes])
        asked = runs * -(-trainer.max_steps // trainer.evaluate_every) * one_evaluation
        if guard:
            share = min(guard.items / self.queries[guard.benchmark].items, 1)
            asked += checks * share * self.evaluation_flops[guard.benchmark]
        passes = 1.5 if trainer.gradient_checkpointing else 1  # recomputing runs the forward pass twice
        flops = passes * ((training.flops or 0) + (watching.flops or 0)) + asked
        adapter = 4 * trainer.lora_rank * 8 * self.size.attention_width
        precision = self.rates.precision(self.study.unlearning_precision)
        return replace(training, partitions=runs, flops=flops, disk_bytes=runs * adapter, precision=precision)


def _is_on_hub(model: str | None) -> bool:
    """The study gives a folder as an absolute path."""
    return model is not None and not Path(model).is_absolute()
