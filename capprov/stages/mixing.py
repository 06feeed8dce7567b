"""Mixtures to train on: from the maps for more training of this model, and from word counts for a new one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capprov.analysis.support import RegionScores, region_scores
from capprov.graph import STUDY, Facts, Input, Inputs, Setting, Stage, Uses
from capprov.messages import CapprovError, first_few, tracked
from capprov.mixing.forecast import least_loss
from capprov.mixing.weights import DRAWABLE, Regions, averaged_where_alike, highest_ratio, mixture_weights, pull_of
from capprov.schemas import Row, grouped
from capprov.schemas.requests import MIXTURES
from capprov.stages.analysis.matrices import Captions, MapEvidence
from capprov.stages.attribution.left_out import LeftOut
from capprov.stages.corpus.statistics import BinEstimates, CorpusStatistics
from capprov.stages.corpus.words import StoredCounts, WordCounts
from capprov.study import Study
from capprov.study.mixing import Level, MixtureSettings


@dataclass(frozen=True)
class Choice:
    """The weights that a mixer chose. A region has two parts: its texts that are too short to draw, and the rest."""

    weights: NDArray  # [regions, parts]
    covered: NDArray  # [regions, parts]
    """Whether the evidence speaks for a part. The others keep their natural share."""
    effects: list[Row]
    notes: list[str]
    is_held_back: bool
    """Whether protecting a benchmark changed the weights."""
    general_loss: float | None = None


@dataclass(frozen=True)
class Mixed:
    """A finished mixture, as rows of its tables and as the arrays that writing its documents needs."""

    settings: MixtureSettings
    weights: list[Row]
    effects: list[Row]
    notes: list[str]
    regions: Regions
    tokens: NDArray  # [regions, parts], of the budget
    choice: Choice


class Mixer(Inputs, ABC):
    """Shares a token budget among the corpus's regions. A subclass says what evidence decides the shares."""

    corpus = Input(CorpusStatistics)
    taxonomy = Setting(STUDY.taxonomy)
    file_share = Setting(STUDY.corpus.file_share)
    estimates = Input(BinEstimates, optional=True)

    @abstractmethod
    def clean_share(self, supply: Row) -> float:
        """The share of a bin's text that is expected to hold no test item, given its row of `corpus_supply`."""

    @abstractmethod
    def choose(self, settings: MixtureSettings, regions: Regions, available: NDArray) -> Choice:
        """Chooses the weights, given the tokens that are `available` in each part of each region."""

    def regions(self, level: Level) -> Regions:
        supply = self.corpus.rows("corpus_supply")
        for row in supply:
            kept = self.clean_share(row)
            row |= {name: math.ceil(kept * row[name] - 1e-6) for name in ("doc_count", "token_count")}
        return Regions.of(self.taxonomy, level, supply)

    def mixture(self, settings: MixtureSettings, measured: Mapping[int, int] | None = None) -> Mixed:
        """Makes the mixture. `measured` corrects the tokens of some parts, by position in `Regions.tokens.flat`."""
        regions = self.regions(settings.by)
        if len(regions.labels) - ((None, None) in regions.labels) < 2:
            raise CapprovError(f"the corpus has only one {settings.by}, so there is nothing to mix")
        available = regions.tokens.copy()
        available.put(list(measured or {}), list((measured or {}).values()))
        choice = self.choose(settings, regions, available)
        tokens = choice.weights * settings.tokens
        repeats = tokens / available.clip(1)
        columns = {
            "natural_weight": available.sum(1) / available.sum(),
            "weight": choice.weights.sum(1),
            "tokens": np.rint(tokens.sum(1)).astype(int),
            "repeats": np.minimum(tokens.sum(1) / available.sum(1).clip(1), settings.max_repeats),
            "documents": np.rint((repeats * regions.documents).sum(1)).astype(int),
            "corpus_tokens": available.sum(1),
            "unscored_tokens": np.rint((tokens * ~choice.covered).sum(1)).astype(int),
        }
        rows = [
            {"topic": topic, "format": format, **{name: values[at].item() for name, values in columns.items()}}
            | {"status": "scored" if choice.covered[at].any() else "unsampled" if topic or format else "unlabelled"}
            for at, (topic, format) in enumerate(regions.labels)
        ]
        effects = [row | {"role": settings.role(row["benchmark"])} for row in choice.effects]
        notes = [*choice.notes, *self._notes(settings, rows, choice)]
        if capped := (repeats > settings.max_repeats * (1 - 1e-9)).any(1).sum():
            notes.append(f"Regions at the cap of {settings.max_repeats:g} repeats: {capped:,}.")
        return Mixed(settings, rows, effects, notes, regions, tokens, choice)

    def _notes(self, settings: MixtureSettings, rows: list[Row], choice: Choice) -> Iterator[str]:
        if self.file_share < 1:
            yield (
                f"Sizes are estimates for the whole corpus, from the files that corpus.file_share: {self.file_share:g} "
                "read. A region that has none of them is left out."
            )
        if any(row["labelled"] < row["documents"] for row in self.estimates.rows("label_summary")):
            yield "With labels.scope: sample the regions' sizes are estimates, and one that never came up is left out."
        if choice.is_held_back:
            yield f"Protecting {first_few(settings.protect)} changes the weights, at a cost to the targets."
        moved = sum(abs(row["weight"] - row["natural_weight"]) for row in rows) / 2
        yield f"{moved:.1%} of the tokens move." if moved > 5e-4 else "This is the natural mixture."
        for status, what in (
            ("scored", "Texts below sample.min_tokens"),
            ("unsampled", f"Regions with no {'counted' if settings.training == 'new' else 'scored'} document"),
            ("unlabelled", "Documents with no bin"),
        ):
            if share := sum(row["unscored_tokens"] for row in rows if row["status"] == status) / settings.tokens:
                yield f"{what} keep their natural share, which is {share:.1%}."


class MapMixer(Mixer):
    """Mixes for more training of the study's model, and leans towards the regions that its maps favour."""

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
        region, _ = present = np.nonzero(available)
        leads = {name: maps[name].lead[region] for name in [*settings.targets, *settings.protect]}
        pull = np.sum([share * pull_of(leads[name]) for name, share in settings.shares.items()], axis=0)
        alike = available[present], [covered[present], *leads.values()]
        protected = [averaged_where_alike(maps[name].z[region], *alike) for name in settings.protect]
        request = available[present], settings.tokens, settings.max_repeats, pull, covered[present]
        weights = np.zeros(available.shape)
        weights[present] = mixture_weights(*request, protected)
        is_held_back = bool((mixture_weights(*request) - weights[present]) @ pull > 1e-3)
        moved = (weights - available / available.sum())[:, DRAWABLE]
        effects = [
            {"benchmark": name, "too_noisy": own.too_noisy, "effect": float(moved @ own.z)}
            for name, own in maps.items()
        ]
        return Choice(weights, covered, effects, list(self._cautions(settings, maps)), is_held_back)

    def _maps(self, level: Level) -> dict[str, RegionScores]:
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
                    f"{outcome}. Its verdict says what to do next."
                )
            elif settings.role(name) == "target" and not maps[name].lead.max() > 0:
                yield f"No region clearly leads for {name}, so it only cuts those that clearly trail."
            if warning := self.captions.warnings.get(name):
                yield f"{name}: {warning}"


class WordMixer(Mixer):
    """Mixes for a new model, and finds the shares that have the least forecast loss."""

    word_counts = Input(WordCounts)

    @cached_property
    def _counts(self) -> StoredCounts:
        return StoredCounts(self.word_counts.output)

    def clean_share(self, supply: Row) -> float:
        return self._counts.clean_shares[supply["bin_id"] - 1] if supply["bin_id"] else 1

    def choose(self, settings: MixtureSettings, regions: Regions, available: NDArray) -> Choice:
        counts, tokens, sizes = self._counts, regions.tokens_by_bin, available.sum(1)
        natural, counted = sizes / sizes.sum(), (counts.words @ tokens > 0) & (sizes > 0)
        if unknown := next((name for name in (*settings.targets, *settings.protect) if name not in counts.names), None):
            raise CapprovError(f"{unknown} is another way to ask a benchmark's items, which counting cannot tell apart")
        if not counted.any():
            raise CapprovError("no region has any words outside the documents that hold a test item")
        general = counts.general_model(tokens, natural)
        targets = [(share, counts.model(name, tokens)) for name, share in settings.shares.items()]
        if max(settings.shares.values()) < 0:  # with nothing else to serve, all weight would go to one region
            targets.append((1, general))
        most = highest_ratio(sizes.sum(), settings.tokens, settings.max_repeats)
        shares = free = least_loss(targets, [], natural, most, counted)
        protected = [counts.model(name, tokens) for name in settings.protect]
        if is_held_back := any(model.change(natural, free) > 1e-12 for model in protected):
            shares = least_loss(targets, protected, natural, most, counted)
        effects = [
            {"benchmark": name, "too_noisy": False, "effect": counts.model(name, tokens).change(shares, natural)}
            for name in counts.names
            if counts.occurrences[name].any()
        ]
        cost = general.change(natural, shares)
        weights = shares[:, None] * available / sizes.clip(1)[:, None]
        covered = np.broadcast_to(counted[:, None], available.shape)
        note = f"These weights are for a new model. They cost {cost:.3f} nats a word on the corpus as a whole."
        notes = [note, *counts.cautions([*settings.targets, *settings.protect])]
        return Choice(weights, covered, effects, notes, is_held_back, cost)


class _Mixers(Inputs):
    """The mixers that a study needs, by the value of `training`. Those for a new model wait for no gradient."""

    new = Uses(WordMixer)

    @classmethod
    def chosen_by(cls, study: Study) -> Any:
        return _BothMixers if any(one.training == "continued" for one in study.mixtures.values()) else _Mixers


class _BothMixers(_Mixers):
    continued = Uses(MapMixer)


class Mixtures(Stage):
    """Data mixtures to train on.

    One row for each of the study's mixtures and each region: its share of a token budget.
    """

    name = "mixtures"
    version = 2
    tables = MIXTURES
    only_if = STUDY.mixtures

    mixers = Uses(_Mixers)
    mixtures = Setting(STUDY.mixtures)

    def build(self, out: Path) -> Facts:
        tables: dict[str, list[Row]] = {table: [] for table in self.tables}
        for name in tracked("Mixing", self.mixtures, "mixtures"):
            settings = self.mixtures[name]
            try:
                made = getattr(self.mixers, str(settings.training)).mixture(settings)
            except CapprovError as error:
                raise CapprovError(f"mixtures.{name}: {error}") from None
            parts = made.weights, made.effects, [{"note": note} for note in made.notes]
            for rows, own in zip(tables.values(), parts, strict=True):
                rows += [{"mixture": name, **row} for row in own]
        self.write_tables(out, **tables)
        return {"mixtures": len(self.mixtures)}
