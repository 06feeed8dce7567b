"""Mixtures from a study's maps: the stage for those that the study names, and what `capprov mix` shares with it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from capprov.analysis.maps import Array
from capprov.graph import STUDY, Facts, Input, Inputs, Setting, Stage, Uses
from capprov.messages import CapprovError, first_few, tracked
from capprov.mixing.regions import DRAWABLE, TOO_SHORT, Regions
from capprov.schemas.mixing import MIXTURES
from capprov.schemas.rows import Row, grouped
from capprov.stages.analysis.matrices import Captions, MapEvidence
from capprov.stages.attribution.left_out import LeftOut
from capprov.stages.corpus.estimates import BinEstimates
from capprov.stages.corpus.statistics import CorpusStatistics
from capprov.study.mixing import Level, MixtureSettings

if TYPE_CHECKING:
    from capprov.analysis.regions import RegionScores


@dataclass(frozen=True)
class MixtureRows:
    weights: list[Row]
    effects: list[Row]
    notes: list[str]
    regions: Regions
    tokens: Array  # [regions, parts], of the budget


class Mixer(Inputs):
    evidence = Uses(MapEvidence)
    corpus = Input(CorpusStatistics)
    left_out = Input(LeftOut)
    captions = Uses(Captions)
    file_share = Setting(STUDY.corpus.file_share)
    estimates = Input(BinEstimates, optional=True)

    def mixture(self, settings: MixtureSettings, measured: Mapping[int, int] | None = None) -> MixtureRows:
        """`measured` holds the tokens of parts that proved other when read, by position in `Regions.tokens.flat`."""
        regions, maps = self._regions(settings.by), self._maps(settings.by)
        if len(regions.labels) - ((None, None) in regions.labels) < 2:
            raise CapprovError(f"the corpus has only one {settings.by}, so there is nothing to mix")
        for name in [*settings.targets, *settings.protect]:
            if name not in maps:
                raise CapprovError(
                    f"{name} has no pooled scores, since no bin has the two documents that show its noise. "
                    "Raise sample.docs_per_bin."
                )
        available = regions.tokens.copy()
        available.put(list(measured or {}), list((measured or {}).values()))
        filled = self.evidence.splits.of(next(iter(self.evidence.sets))).filled
        scored = filled @ regions.drawable_by_bin > 0
        weights, held_back = _weights(settings, available, scored, maps)
        natural, tokens = available / available.sum(), weights * settings.tokens
        repeats = tokens / available.clip(1)
        columns = {
            "natural_weight": natural.sum(1),
            "weight": weights.sum(1),
            "tokens": np.rint(tokens.sum(1)).astype(int),
            "repeats": np.minimum(tokens.sum(1) / available.sum(1).clip(1), settings.max_repeats),
            "documents": np.rint((repeats * regions.documents).sum(1)).astype(int),
            "corpus_tokens": available.sum(1),
            "unscored_tokens": np.rint(tokens[:, TOO_SHORT] + ~scored * tokens[:, DRAWABLE]).astype(int),
        }
        rows = [
            {"topic": topic, "format": format, **{name: values[at].item() for name, values in columns.items()}}
            | {"status": "scored" if scored[at] else "unsampled" if topic or format else "unlabelled"}
            for at, (topic, format) in enumerate(regions.labels)
        ]
        roles = dict.fromkeys(settings.protect, "protected") | dict.fromkeys(settings.targets, "target")
        effects = [
            {"benchmark": name, "role": roles.get(name), "too_noisy": own.too_noisy}
            | {"effect": float((weights - natural)[:, DRAWABLE] @ own.z)}
            for name, own in maps.items()
        ]
        notes = list(self._notes(settings, rows, effects, held_back))
        if capped := (repeats > settings.max_repeats * (1 - 1e-9)).any(1).sum():
            notes.append(f"Regions at the cap of {settings.max_repeats:g} repeats: {capped:,}.")
        return MixtureRows(rows, effects, notes, regions, tokens)

    def _regions(self, level: Level) -> Regions:
        """Each bin is taken to have the share of test items that its sample has, until its documents are written."""
        supply, flagged = (
            self.corpus.rows("corpus_supply"),
            grouped(self.left_out.rows(LeftOut.name), "bin_id", "copy_of"),
        )
        for row in supply:
            if row["drawable"] and (items := flagged.get((row["bin_id"], None))):
                tokens, sampled = sum(item["token_count"] for item in items), items[0]["sample_tokens"]
                # Half a clean document more keeps a bin whose few sampled documents all hold an item.
                unseen = max(row["token_count"] - sampled, 0) * tokens / (sampled + tokens / len(items) / 2)
                kept = max(1 - (tokens + unseen) / row["token_count"], 0)
                row |= {name: math.ceil(kept * row[name] - 1e-6) for name in ("doc_count", "token_count")}
        return Regions.of(self.evidence.taxonomy, level, supply)

    def _maps(self, level: Level) -> dict[str, RegionScores]:
        from capprov.analysis.regions import region_scores

        def pooled() -> dict[str, RegionScores]:
            tokens, bins = self._regions(level).drawable_by_bin, self.evidence.bins
            found = {name: region_scores(one, bins, tokens, level) for name, one in self.evidence.each("Pooling")}
            return {name: scores for name, scores in found.items() if scores}

        return self.evidence.maps.cached(("regions", level, self.evidence.maps.output.fingerprint), pooled)

    def _notes(self, settings: MixtureSettings, rows: list[Row], effects: list[Row], held_back: bool) -> Iterator[str]:
        yield from self.captions.notices
        if self.file_share < 1:
            yield (
                f"Sizes are estimates for the whole corpus, from the files that corpus.file_share: {self.file_share:g} "
                "read. A region that has none of them is left out."
            )
        if any(row["labelled"] < row["documents"] for row in self.estimates.rows("label_summary")):
            yield "With labels.scope: sample the regions' sizes are estimates, and one that never came up is left out."
        if flagged := self.left_out.output.facts["hold_test_items"]:
            yield f"Sampled documents that hold a test item, and so count for nothing: {flagged:,}."
        for row in (row for row in effects if row["role"]):
            if row["too_noisy"]:
                outcome = "it moves no weight" if row["role"] == "target" else "protecting it means little"
                if row["role"] == "target" and len(settings.targets) > 1:
                    outcome += ", and its share of the targets' weight holds the mixture nearer the natural one"
                yield (
                    f"The map of {row['benchmark']} is too noisy to act on: no {settings.by} is clear of its noise, so "
                    f"{outcome}. The report says which setting to raise."
                )
            elif row["role"] == "target" and not self._maps(settings.by)[row["benchmark"]].lead.max() > 0:
                yield f"No region clearly leads for {row['benchmark']}, so it only cuts those that clearly trail."
            if warning := self.captions.warnings.get(row["benchmark"]):
                yield f"{row['benchmark']}: {warning}"
        if held_back:
            yield f"Protecting {first_few(settings.protect)} changes the weights, at a cost to the targets."
        moved = sum(abs(row["weight"] - row["natural_weight"]) for row in rows) / 2
        yield f"{moved:.1%} of the tokens move." if moved > 5e-4 else "This is the natural mixture."
        for status, what in (
            ("scored", "Texts below sample.min_tokens"),
            ("unsampled", "Regions with no scored document"),
            ("unlabelled", "Documents with no bin"),
        ):
            if share := sum(row["unscored_tokens"] for row in rows if row["status"] == status) / settings.tokens:
                yield f"{what} keep their natural share, which is {share:.1%}."


def _weights(
    settings: MixtureSettings, available: Array, scored: Array, maps: Mapping[str, RegionScores]
) -> tuple[Array, bool]:
    """The weights [regions, parts], and whether protecting a benchmark changed them."""
    from capprov.mixing.weights import averaged_where_alike, mixture_weights, pull_of

    region, part = present = np.nonzero(available)
    movable = scored[region] & (part == DRAWABLE)
    leads = {name: maps[name].lead[region] for name in [*settings.targets, *settings.protect]}
    shares = np.array(list(settings.targets.values())) / sum(settings.targets.values())
    pull = shares @ [pull_of(leads[name]) for name in settings.targets]
    alike = available[present], [movable, *leads.values()]
    protected = [averaged_where_alike(maps[name].z[region], *alike) for name in settings.protect]
    request = available[present], settings.tokens, settings.max_repeats, pull, movable
    weights = np.zeros(available.shape)
    weights[present] = mixture_weights(*request, protected)
    return weights, bool((mixture_weights(*request) - weights[present]) @ pull > 1e-3)


class Mixtures(Stage):
    """Data mixtures that follow from the maps.

    One row for each of the study's mixtures and each region: its share of a token budget.
    """

    name = "mixtures"
    version = 2
    tables = MIXTURES
    only_if = STUDY.mixtures

    mixer = Uses(Mixer)
    mixtures = Setting(STUDY.mixtures)

    def build(self, out: Path) -> Facts:
        tables: dict[str, list[Row]] = {table: [] for table in self.tables}
        for name in tracked("Mixing", self.mixtures, "mixtures"):
            try:
                made = self.mixer.mixture(self.mixtures[name])
            except CapprovError as error:
                raise CapprovError(f"mixtures.{name}: {error}") from None
            parts = made.weights, made.effects, [{"note": note} for note in made.notes]
            for rows, own in zip(tables.values(), parts, strict=True):
                rows += [{"mixture": name, **row} for row in own]
        self.write_tables(out, **tables)
        return {"mixtures": len(self.mixtures)}
