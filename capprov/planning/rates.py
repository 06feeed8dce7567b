"""How fast each stage will run: its precision, and its share of the device's matmul rate in that precision."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import numpy as np

from capprov.graph import Facts
from capprov.graph.pipeline import Pipeline
from capprov.messages import NotBuilt
from capprov.models.loading import device, has_bf16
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
    """Of the device that scored the study's finished shards, or else of this one, unless the user names another."""

    def __init__(self, pipeline: Pipeline, h100: bool, stated: bool) -> None:
        """With `stated`, the user gives the rate, and the device is taken to be a recent GPU."""
        self._pipeline, self._auto, self._h100, self._stated = pipeline, AutoPrecision(pipeline), h100, stated
        scored_on_gpu = any(shard.get("device") == "cuda" for shard in self._finished(SCORING))
        self._other_gpu = h100 or stated or (scored_on_gpu and device().type != "cuda")
        self._fastest: Precision = "bf16" if self._other_gpu or has_bf16(device()) else "fp32"
        self.on_gpu = self._other_gpu or device().type == "cuda"
        self.labelling: Precision = self._fastest if self.on_gpu else "fp32"
        self._matmul_rate = cache(self._find_matmul_rate)

    def precision(self, written: PrecisionSetting) -> Precision:
        try:
            return self._auto.resolve(written)
        except NotBuilt:
            return self._fastest

    def measured(self, stage: str) -> float | None:
        """The tokens a second of its finished outputs."""
        rates = [facts["tokens_per_second"] for facts in self._finished(stage)]
        return float(np.median(rates)) if rates else None

    def estimated(self, stage: str, precision: Precision, scoring: float | None) -> float:
        """FLOPs a second. `scoring` is the measured rate of that stage, which then sets the scale."""
        share, scored_in = _SHARE_OF_MATMUL.get(stage, _OTHER_SHARE), self._pipeline.study.attribution.precision
        if scoring is None:
            return share * self._matmul_rate(precision)
        rate, scored_in = scoring * share / _SHARE_OF_MATMUL[SCORING], self.precision(scored_in)
        return rate if precision == scored_in else rate * self._matmul_rate(precision) / self._matmul_rate(scored_in)

    def notes(self, scoring: float, precisions: set[Precision]) -> Iterator[str]:
        """What the times rest on, given scoring's FLOPs a second and the precisions of all stages."""
        here = f"measured on this {device().type.upper()}"
        matmul = "estimated for an H100" if self._other_gpu else here
        if self._stated:
            origin = "as stated, for every stage"
            if len(precisions) > 1:
                origin += ", though they differ in precision. `--h100` gives each its own rate"
        else:
            origin = f"{_SHARE_OF_MATMUL[SCORING]:.0%} of the matmul rate {matmul}"
            origin = "measured on this study's finished shards" if self.measured(SCORING) else origin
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
        if stage in _SHARE_OF_MATMUL and stage in self._pipeline.stages and not (self._h100 or self._stated):
            with suppress(NotBuilt):
                facts = [output.facts for output in self._pipeline.outputs(stage) if output.exists]
                return [own for own in facts if own["tokens_per_second"]]
        return []

    def _find_matmul_rate(self, precision: Precision) -> float:
        from capprov.attribution.cost import matmul_rate

        return _H100_MATMUL[precision] if self._other_gpu else matmul_rate(device(), precision)
