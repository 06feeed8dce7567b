"""What each stage of a study will cost before any of it is spent, and the sample that fits a number of hours."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from capprov.analysis.reliability import reliability_after
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, NotBuilt
from capprov.planning.corpus_costs import CorpusCosts
from capprov.planning.model_costs import ModelCosts
from capprov.planning.rates import SCORING, Rates
from capprov.planning.sizes import Sizes
from capprov.planning.stage_cost import Pod, StageCost, short_bytes, short_time
from capprov.planning.workload import Corpus, Sample, drawn_sample, expected_sample, peek_corpus
from capprov.schemas import Row, grouped
from capprov.stages.analysis.comparison import Comparison
from capprov.study import Study

_HUB_REQUESTS_PER_SECOND, _MOST_CPU_PODS = 5000 / 300, 31
_START_SECONDS, _STAGE_SECONDS, _MAP_SECONDS, _BIN_SECONDS = 10, 0.2, 1, 0.005
"""One core's time to import the libraries, to run any stage, and to analyse and draw a map and each of its bins."""
_CHECKED = ("model_shapes", "label_models", "benchmark_items", "held_out_items")
_UNLEARNING = ("unlearning_baseline", "unlearning_runs", "followup_runs")
_LEVELS = {"grid": "bins", "topic": "topics", "format": "formats"}
_NO_MODEL = "The study has no `model`, so it takes no gradient, and only forecasts and mixes."


@dataclass(frozen=True)
class Plan:
    stages: list[StageCost]
    flops_per_second: float
    """The rate of scoring documents."""
    notes: list[str]
    pods: list[Pod]
    """The most loaded pod of each stage, on a cluster."""
    volume_bytes: float
    """The most that the shared volume holds at once."""
    eligible: list[float]
    """How many documents each bin is taken to offer."""

    @property
    def total(self) -> StageCost:
        summed = ("flops", "seconds", "disk_bytes", "download_bytes", "requests")
        flops, seconds, disk, fetched, requests = (sum(getattr(one, n) or 0 for one in self.stages) for n in summed)
        return StageCost("total", None, None, None, flops, seconds, disk, download_bytes=fetched, requests=requests)

    def gpu_seconds(self, unlearning: bool = False) -> float:
        """The GPU time of the maps, labelling included, or else of unlearning."""
        return sum(one.seconds or 0 for one in self.stages if one.gpu and (one.stage in _UNLEARNING) == unlearning)


def plan_study(
    pipeline: Pipeline,
    tflops: float | None = None,
    tokens_per_second: float | None = None,
    h100: bool = False,
    sizes: Sizes | None = None,
) -> Plan:
    """Checks the models, the benchmarks and a few corpus files, unless `sizes` stands for them. It loads no weights."""
    study, rates = pipeline.study, Rates(pipeline, tflops, tokens_per_second, h100)
    if not sizes:
        if study.report.compare_with and study.model:
            Comparison(pipeline).other_study()
        for stage in _CHECKED if study.model else ["label_models"]:
            if stage in pipeline.stages:
                pipeline.run(stage)
    corpus = sizes.corpus_of(study) if sizes else peek_corpus(pipeline)
    sample = (drawn_sample(pipeline) if study.model and not sizes else None) or expected_sample(study, corpus)
    costs = list(CorpusCosts(study, corpus, sample, rates.labelling).stages())
    if models := study.model and ModelCosts(pipeline, corpus, sample, rates, sizes):
        costs = [*models.files(), *costs, *models.stages()]
    short_stages = pipeline.stages.keys() - {*(cost.stage for cost in costs), *_UNLEARNING}
    maps = len(study.query_sets) * bool(models) * (_MAP_SECONDS + study.taxonomy.size * _BIN_SECONDS)
    costs.append(StageCost("other stages", seconds=_START_SECONDS + len(short_stages) * _STAGE_SECONDS + maps))
    costs += models.unlearning() if models else ()
    scoring = next((cost for cost in costs if cost.stage == SCORING), StageCost(SCORING))
    costs, rate = [rates.timed(cost, scoring) for cost in costs], rates.timed(scoring, scoring).flops_per_second or 0
    notes = [_NO_MODEL, *_corpus_notes(corpus, sizes)]
    if models:
        notes = [*rates.notes(rate, costs), *notes[1:], *_sample_notes(study, corpus, sample, sizes), *models.notes()]
    in_bucket = pipeline.store.bucket is not None
    pods, stored, volume = [Pod.of(cost, study.compute, in_bucket) for cost in costs], 0.0, 0.0
    for cost, pod in zip(costs, pods, strict=True):
        if not in_bucket or cost.stage == "model_files":  # a stage's pods spill side by side, on top of what is stored
            stored += cost.disk_bytes or 0
            at_once = min(pod.count, study.compute.gpu.max_pods if pod.gpu else _MOST_CPU_PODS)
            volume = max(volume, stored + at_once * pod.spill_bytes)
    warnings = [warning for pod in pods for warning in pod.warnings]
    if volume > (limit := study.compute.volume_bytes):
        held = f"{short_bytes(volume)}, and has {short_bytes(limit)}"
        warnings.append(f"on a cluster, the volume would hold {held}. Raise compute.volume.")
    notes += [f"Warning: {one}" for one in (*warnings, *corpus.warnings, *(models.warnings() if models else ()))]
    return Plan(costs, rate, notes, pods, volume, np.minimum(corpus.eligible(study), 1e15).tolist())


def _sample_notes(study: Study, corpus: Corpus, sample: Sample, sizes: Sizes | None) -> Iterator[str]:
    if not sample.drawn and corpus.counted is None and corpus.known_share < 1:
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


@dataclass(frozen=True)
class Budget:
    hours: float
    docs_per_bin: int
    documents: int
    hours_used: float
    whole_corpus: bool
    reliability: list[Row]
    """By benchmark and level: `now`, and `expected`, which is None where it is too low to extrapolate."""

    def sentences(self) -> Iterator[str]:
        fits = "all that the corpus has" if self.whole_corpus else "the most that fit"
        yield (
            f"For {self.hours:g} h, draw by sample.docs_per_bin: {self.docs_per_bin}. That is about {self.documents:,} "
            f"documents, {fits}, and the whole study then takes {self.hours_used:.3g} h, with what is already done."
        )
        if not self.reliability:
            yield "Run a first wave, and plan again to see the reliability to expect."
        for (name,), rows in grouped(self.reliability, "benchmark").items():
            parts = [
                f"{_LEVELS[row['level']]} {row['now']:.2f} to "
                + ("unknown (too low to tell)" if row["expected"] is None else f"{row['expected']:.2f}")
                for row in rows
            ]
            yield f"Reliability of {name}, now and expected: {'; '.join(parts)}."


def fit_budget(pipeline: Pipeline, plan: Plan, hours: float) -> Budget:
    """Only scoring grows with the sample, so every other stage counts as it stands."""
    if not 0 < hours < 1e9:
        raise CapprovError("the budget must be a positive number of hours")
    pipeline.stage(SCORING)  # a study without a model has no sample to fit
    scoring = next(cost for cost in plan.stages if cost.stage == SCORING)
    fixed, each = (plan.total.seconds or 0) - (scoring.seconds or 0), (scoring.seconds or 0) / (scoring.documents or 1)
    eligible = np.array(plan.eligible)

    def documents(quota: int) -> float:
        return float(np.minimum(eligible, quota).sum())

    if (least := (fixed + each * documents(2)) / 3600) > hours:
        raise CapprovError(
            f"no sample fits in {hours:g} h. Two documents a bin, the fewest that show the noise, take {least:.3g} h, "
            f"of which {fixed / 3600:.3g} h is not scoring. Lower attribution.max_tokens or the benchmarks' limits."
        )
    quotas = range(2, max(int(np.ceil(min(eligible.max(), 1e12))), 2) + 1)
    quota = quotas[bisect_right(quotas, 3600 * hours, key=lambda one: fixed + each * documents(one)) - 1]
    whole, wave = quota == quotas[-1], pipeline.study.sample.wave_size
    if quota > wave and not whole:
        quota -= quota % wave  # so that growing again rescores nothing
    count = round(documents(quota))
    return Budget(hours, quota, count, (fixed + each * count) / 3600, whole, _reliability(pipeline, eligible, quota))


def _reliability(pipeline: Pipeline, eligible: np.ndarray, quota: int) -> list[Row]:
    try:
        rows, bins = pipeline.table("map_reliability").to_pylist(), pipeline.table("bin_matrices").to_pandas()
    except NotBuilt:
        return []
    now = bins[bins.benchmark == bins.benchmark[0]].sort_values("bin_id").doc_count.to_numpy()
    filled = now > 0
    growth = (1 / now[filled]).sum() / (1 / np.minimum(eligible[filled], quota).clip(1)).sum()
    return [
        {"benchmark": row["benchmark"], "level": row["level"], "now": row["reliability"]}
        | {"expected": reliability_after(row["reliability"], row["documents"], growth)}
        for row in rows
        if row["documents"] is not None
    ]
