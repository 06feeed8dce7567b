"""What each stage of a study will cost, before any of it is spent."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError
from capprov.planning.corpus_costs import CorpusCosts
from capprov.planning.model_costs import ModelCosts
from capprov.planning.pods import Pod, passed_limits, plan_pods, volume_bytes
from capprov.planning.rates import SCORING, Rates
from capprov.planning.sizes import Sizes
from capprov.planning.stage_cost import StageCost, short_bytes, short_time
from capprov.planning.workload import Corpus, Sample, drawn_sample, expected_sample, peek_corpus
from capprov.stages.analysis.comparison import Comparison
from capprov.study import Study

_HUB_REQUESTS_PER_SECOND = 5000 / 300
_START_SECONDS, _STAGE_SECONDS, _MAP_SECONDS, _BIN_SECONDS = 10, 0.2, 1, 0.005
"""Of one core: for importing the libraries, for any stage, and for analysing and drawing a map and each of its bins."""
_UNLEARNING = ("unlearning_baseline", "unlearning_runs", "followup_runs")
_NO_MODEL = "The study has no `model`, so it takes no gradient, and only forecasts and mixes."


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
    if not sizes:
        if study.report.compare_with and study.model:
            Comparison(pipeline).other_study()
        for stage in ("model_shapes", "label_models", "benchmark_items", "held_out_items"):
            if stage in pipeline.stages:
                pipeline.run(stage)
    corpus = sizes.corpus_of(study) if sizes else peek_corpus(pipeline)
    rates = Rates(pipeline, h100, stated=bool(given))
    sample = (drawn_sample(pipeline) if study.model and not sizes else None) or expected_sample(study, corpus)
    costs = list(CorpusCosts(study, corpus, sample, rates.labelling).stages())
    stated, measured, models = (tflops or 0) * 1e12, None, None
    if study.model:
        models = ModelCosts(pipeline, corpus, sample, rates, sizes)
        costs = [*models.files(), *costs, *models.stages()]
        stated = stated or _flops_per_second(models.scoring, tokens_per_second) or 0
        measured = _flops_per_second(models.scoring, rates.measured(SCORING))
    costs += [_other_stages(pipeline, costs), *(models.unlearning() if models else ())]

    def timed(cost: StageCost) -> StageCost:
        cost = replace(cost, gpu=cost.stage in pipeline.stages and pipeline.stages[cost.stage].uses_gpu(study))
        if not (cost.flops and cost.precision):
            return replace(cost, precision=None)
        rate = stated or _flops_per_second(cost, rates.measured(cost.stage))
        rate = rate or rates.estimated(cost.stage, cost.precision, measured)
        return replace(cost, seconds=(cost.seconds or 0) + cost.flops / rate, flops_per_second=rate)

    costs, rate = list(map(timed, costs)), (models and timed(models.scoring).flops_per_second) or 0
    if models:
        notes = [*rates.notes(rate, {cost.precision for cost in costs if cost.precision and cost.tokens})]
        notes += [*_corpus_notes(corpus, sizes), *_sample_notes(study, corpus, sample, sizes), *models.notes()]
    else:
        notes = [_NO_MODEL, *_corpus_notes(corpus, sizes)]
    in_bucket = pipeline.store.bucket is not None
    pods, volume = plan_pods(costs, study.compute, in_bucket), volume_bytes(costs, study.compute, in_bucket)
    warnings = [*passed_limits(pods, volume, study.compute), *corpus.warnings, *(models.warnings() if models else ())]
    notes += [f"Warning: {warning}" for warning in warnings]
    return Plan(costs, rate, notes, pods, volume, np.minimum(corpus.eligible(study), 1e15).tolist())


def _other_stages(pipeline: Pipeline, costs: list[StageCost]) -> StageCost:
    """One row for the short ones, such as the analysis and the report. They grow with the maps and their bins."""
    study, counted = pipeline.study, {*(cost.stage for cost in costs), *_UNLEARNING}
    maps = len(study.query_sets) * bool(study.model) * (_MAP_SECONDS + study.taxonomy.size * _BIN_SECONDS)
    return StageCost(
        "other stages", seconds=_START_SECONDS + len(pipeline.stages.keys() - counted) * _STAGE_SECONDS + maps
    )


def _sample_notes(study: Study, corpus: Corpus, sample: Sample, sizes: Sizes | None) -> Iterator[str]:
    if not sample.drawn and corpus.known_share < 1:
        bins = "all bins were of one size"
        if corpus.known_share:
            bins = f"the bins' sizes followed from the files that were read, {corpus.known_share:.0%} of the corpus"
        elif sizes and sizes.corpus.bin_spread:
            bins = "the bins' sizes were log-normal"
        yield f"The sample is counted as if {bins}; `capprov run --until working_set_manifest` makes it exact."
    if study.labels.only_sample:
        yield "Labelling is counted as if it went to its cap on both axes. It stops once the bins are full."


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


def _flops_per_second(cost: StageCost, tokens_per_second: float | None) -> float | None:
    return tokens_per_second and tokens_per_second * (cost.flops or 0) / (cost.tokens or 1)
