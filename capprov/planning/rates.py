"""How fast each stage will run: its precision, and its share of the device's matmul rate in that precision."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from statistics import median

from capprov.graph import Facts
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, NotBuilt
from capprov.models.loading import device, has_bf16
from capprov.models.products import matmul_rate
from capprov.planning.stage_cost import StageCost
from capprov.stages.precision import AutoPrecision, describe_choice
from capprov.study.attribution import Precision, PrecisionSetting

SCORING = "shard_scores"
_SHARE_OF_MATMUL = {SCORING: 0.7, "value_curvature": 0.7, "query_gradients": 0.6, "whitened_projections": 0.3}
"""Estimates for the gradient passes, until their outputs give a rate. The last one's FLOPs leave out its factors."""
_OTHER_SHARE = 0.5
"""An estimate for the stages that run the model's own code, or read as much as they multiply."""
_H100_MATMUL: dict[Precision, float] = {"fp32": 55e12, "tf32": 175e12, "bf16": 600e12}
"""Estimates of the FLOPs a second that it sustains."""


class Rates:
    """The speed of the device that scored the study's finished shards, or of this one, or the one that a user gives."""

    def __init__(self, pipeline: Pipeline, tflops: float | None, tokens_per_second: float | None, h100: bool) -> None:
        """Where the user states a rate, the device is taken to be a recent GPU."""
        self._stated = [rate for rate in (tflops, tokens_per_second) if rate is not None]
        if len(self._stated) + h100 > 1 or not all(0 < rate < float("inf") for rate in self._stated):
            options = "--tflops, --tokens-per-second and --h100"
            raise CapprovError(f"give only one of {options}, and a rate as a positive number")
        self._pipeline, self._auto, self._is_given = pipeline, AutoPrecision(pipeline), h100 or bool(self._stated)
        self._flops_per_second, self._tokens_per_second = tflops and tflops * 1e12, tokens_per_second
        scored_on_gpu = any(shard.get("device") == "cuda" for shard in self._finished(SCORING))
        self._other_gpu = self._is_given or (scored_on_gpu and device().type != "cuda")
        self._fastest: Precision = "bf16" if self._other_gpu or has_bf16(device()) else "fp32"
        self.on_gpu = self._other_gpu or device().type == "cuda"
        self.labelling: Precision = self._fastest if self.on_gpu else "fp32"
        self._matmul_rate = _H100_MATMUL.__getitem__ if self._other_gpu else cache(partial(matmul_rate, device()))

    def precision(self, written: PrecisionSetting) -> Precision:
        try:
            return self._auto.resolve(written)
        except NotBuilt:
            return self._fastest

    def timed(self, cost: StageCost, scoring: StageCost) -> StageCost:
        """Adds the time of a stage's FLOPs. Without a rate of its own, it goes by that of `scoring` if it can."""
        stage = self._pipeline.stages.get(cost.stage)
        cost = replace(cost, gpu=bool(stage and stage.uses_gpu(self._pipeline.study)))
        if not (cost.flops and cost.precision):
            return replace(cost, precision=None)
        rate = self._flops_per_second or _in_flops(scoring, self._tokens_per_second) or self._measured(cost)
        if not rate:
            share = _SHARE_OF_MATMUL.get(cost.stage, _OTHER_SHARE)
            if scoring.precision and (measured := self._measured(scoring)):
                rate = measured * share / _SHARE_OF_MATMUL[SCORING]
                if cost.precision != scoring.precision:
                    rate *= self._matmul_rate(cost.precision) / self._matmul_rate(scoring.precision)
            else:
                rate = share * self._matmul_rate(cost.precision)
        return replace(cost, seconds=(cost.seconds or 0) + cost.flops / rate, flops_per_second=rate)

    def _measured(self, cost: StageCost) -> float | None:
        """The FLOPs a second of the stage's finished outputs."""
        rates = [facts["tokens_per_second"] for facts in self._finished(cost.stage)]
        return _in_flops(cost, median(rates) if rates else None)

    def notes(self, scoring: float, costs: list[StageCost]) -> Iterator[str]:
        """Says what the times rest on, given the FLOPs a second of scoring."""
        matmul = "estimated for an H100" if self._other_gpu else f"measured on this {device().type.upper()}"
        if self._stated:
            origin = "as stated, for every stage"
            if len({cost.precision for cost in costs if cost.precision and cost.tokens}) > 1:
                origin += ", though they differ in precision. `--h100` gives each its own rate"
        else:
            origin = f"{_SHARE_OF_MATMUL[SCORING]:.0%} of the matmul rate {matmul}"
            origin = "measured on this study's finished shards" if self._finished(SCORING) else origin
            origin += ". Each other stage has its own rate, by its precision and its share of the matmul rate"
        yield (
            f"Times are estimates for one device that scores at {scoring / 1e12:.3g} TFLOP/s: {origin}. "
            "Partitions can run side by side."
        )
        if not self._auto.trial.on:
            return
        with suppress(NotBuilt):
            yield describe_choice(self._auto.trial.output.facts)
            return
        if self.precision("auto") == "bf16":
            yield "`precision: auto` is counted as bf16. The run's trial chooses fp32 if the model is too fragile."
        else:
            yield "`precision: auto` is counted as fp32, since bf16 would be no faster for this model on this device."

    def _finished(self, stage: str) -> list[Facts]:
        if stage in _SHARE_OF_MATMUL and stage in self._pipeline.stages and not self._is_given:
            with suppress(NotBuilt):
                facts = [output.facts for output in self._pipeline.outputs(stage) if output.exists]
                return [own for own in facts if own["tokens_per_second"]]
        return []


def _in_flops(cost: StageCost, tokens_per_second: float | None) -> float | None:
    return tokens_per_second and tokens_per_second * (cost.flops or 0) / (cost.tokens or 1)
