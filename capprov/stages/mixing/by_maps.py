"""Mixtures for more training of the study's model, which lean towards the regions that its maps favour."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from capprov.graph import Input, Uses
from capprov.messages import CapprovError
from capprov.mixing.weights import DRAWABLE, Regions
from capprov.schemas import Row, grouped
from capprov.stages.analysis.matrices import Captions, MapEvidence
from capprov.stages.attribution.left_out import LeftOut
from capprov.stages.mixing.mixer import Choice, Mixer
from capprov.study.mixing import Level, MixtureSettings

if TYPE_CHECKING:
    from capprov.analysis.support import RegionScores


class MapMixer(Mixer):
    evidence = Uses(MapEvidence)
    left_out = Input(LeftOut)
    captions = Uses(Captions)

    @cached_property
    def _flagged(self) -> Mapping[tuple, list[Row]]:
        return grouped(self.left_out.rows(LeftOut.name), "bin_id", "copy_of")

    def clean_share(self, supply: Row) -> float:
        """A bin is taken to have the share of test items that its sample has."""
        if not (supply["drawable"] and (items := self._flagged.get((supply["bin_id"], None)))):
            return 1
        tokens, sampled = sum(item["token_count"] for item in items), items[0]["sample_tokens"]
        # Half a clean document more keeps a bin whose few sampled documents all hold an item.
        unseen = max(supply["token_count"] - sampled, 0) * tokens / (sampled + tokens / len(items) / 2)
        return max(1 - (tokens + unseen) / supply["token_count"], 0)

    def choose(self, settings: MixtureSettings, regions: Regions, available: NDArray) -> Choice:
        maps = self._maps(settings.by)
        for name in [*settings.targets, *settings.protect]:
            if name not in maps:
                raise CapprovError(
                    f"{name} has no pooled scores, since no bin has the two documents that show its noise. "
                    "Raise sample.docs_per_bin."
                )
        filled = self.evidence.splits.of(next(iter(self.evidence.sets))).filled
        covered = np.zeros(available.shape, bool)
        covered[:, DRAWABLE] = filled @ regions.drawable_by_bin > 0
        weights, is_held_back = _weights(settings, available, covered, maps)
        moved = (weights - available / available.sum())[:, DRAWABLE]
        effects = [
            {"benchmark": name, "too_noisy": own.too_noisy, "effect": float(moved @ own.z)}
            for name, own in maps.items()
        ]
        return Choice(weights, covered, effects, list(self._cautions(settings, maps)), is_held_back)

    def _maps(self, level: Level) -> dict[str, RegionScores]:
        from capprov.analysis.support import region_scores

        def pooled() -> dict[str, RegionScores]:
            tokens, bins = self.regions(level).drawable_by_bin, self.evidence.bins
            found = {name: region_scores(one, bins, tokens, level) for name, one in self.evidence.each("Pooling")}
            return {name: scores for name, scores in found.items() if scores}

        return self.evidence.maps.cached(("regions", level, self.evidence.maps.output.fingerprint), pooled)

    def _cautions(self, settings: MixtureSettings, maps: Mapping[str, RegionScores]) -> Iterator[str]:
        yield from self.captions.notices
        yield "These weights are for more training of this model. For a new model, `--training new` does better."
        if flagged := self.left_out.output.facts["hold_test_items"]:
            yield f"Sampled documents that hold a test item, and so count for nothing: {flagged:,}."
        for name in filter(settings.role, maps):
            if maps[name].too_noisy:
                outcome = "it moves no weight" if name in settings.targets else "protecting it means little"
                if name in settings.targets and len(settings.targets) > 1:
                    outcome += ", and its share of the targets' weight holds the mixture nearer the natural one"
                yield (
                    f"The map of {name} is too noisy to act on: no {settings.by} is clear of its noise, so "
                    f"{outcome}. The report says which setting to raise."
                )
            elif settings.role(name) == "target" and not maps[name].lead.max() > 0:
                yield f"No region clearly leads for {name}, so it only cuts those that clearly trail."
            if warning := self.captions.warnings.get(name):
                yield f"{name}: {warning}"


def _weights(
    settings: MixtureSettings, available: NDArray, covered: NDArray, maps: Mapping[str, RegionScores]
) -> tuple[NDArray, bool]:
    """The weights [regions, parts], and whether protecting a benchmark changed them."""
    from capprov.mixing.weights import averaged_where_alike, mixture_weights, pull_of

    region, _ = present = np.nonzero(available)
    leads = {name: maps[name].lead[region] for name in [*settings.targets, *settings.protect]}
    pull = np.sum([share * pull_of(leads[name]) for name, share in settings.shares.items()], axis=0)
    alike = available[present], [covered[present], *leads.values()]
    protected = [averaged_where_alike(maps[name].z[region], *alike) for name in settings.protect]
    request = available[present], settings.tokens, settings.max_repeats, pull, covered[present]
    weights = np.zeros(available.shape)
    weights[present] = mixture_weights(*request, protected)
    return weights, bool((mixture_weights(*request) - weights[present]) @ pull > 1e-3)
