"""Mixtures for a new model, which have the least forecast loss."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from capprov.graph import Input
from capprov.messages import CapprovError
from capprov.mixing.weights import Regions
from capprov.schemas import Row
from capprov.stages.corpus.words import StoredCounts, WordCounts
from capprov.stages.mixing.mixer import Choice, Mixer
from capprov.study.mixing import MixtureSettings


class WordMixer(Mixer):
    word_counts = Input(WordCounts)

    @cached_property
    def _counts(self) -> StoredCounts:
        return StoredCounts(self.word_counts.output)

    def clean_share(self, supply: Row) -> float:
        return self._counts.clean_shares[supply["bin_id"] - 1] if supply["bin_id"] else 1

    def choose(self, settings: MixtureSettings, regions: Regions, available: NDArray) -> Choice:
        from capprov.mixing.forecast import least_loss
        from capprov.mixing.weights import highest_ratio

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
        return Choice(weights, covered, effects, list(self._cautions(settings, cost)), is_held_back, cost)

    def _cautions(self, settings: MixtureSettings, general_loss: float) -> Iterator[str]:
        yield f"These weights are for a new model. They cost {general_loss:.3f} nats a word on the corpus as a whole."
        yield from self._counts.cautions([*settings.targets, *settings.protect])
