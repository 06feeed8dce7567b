"""What every way of choosing a mixture shares: the corpus's supply, and the rows and notes of the result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from capprov.graph import STUDY, Input, Inputs, Setting
from capprov.messages import CapprovError, first_few
from capprov.mixing.weights import Regions
from capprov.schemas import Row
from capprov.stages.corpus.statistics import BinEstimates, CorpusStatistics
from capprov.study.mixing import Level, MixtureSettings


@dataclass(frozen=True)
class Choice:
    weights: NDArray  # [regions, parts]
    covered: NDArray  # [regions, parts]
    """Whether the evidence speaks for a part. The others keep their natural share."""
    effects: list[Row]
    notes: list[str]
    is_held_back: bool
    """Whether protecting a benchmark changed the weights."""
    general_loss: float | None = None


@dataclass(frozen=True)
class MixtureRows:
    weights: list[Row]
    effects: list[Row]
    notes: list[str]
    regions: Regions
    tokens: NDArray  # [regions, parts], of the budget
    choice: Choice


class Mixer(Inputs, ABC):
    corpus = Input(CorpusStatistics)
    taxonomy = Setting(STUDY.taxonomy)
    file_share = Setting(STUDY.corpus.file_share)
    estimates = Input(BinEstimates, optional=True)

    @abstractmethod
    def clean_share(self, supply: Row) -> float:
        """How much of a row of `corpus_supply` is expected to hold no test item. Writing the documents shows more."""

    @abstractmethod
    def choose(self, settings: MixtureSettings, regions: Regions, available: NDArray) -> Choice:
        """`available` holds tokens [regions, parts]."""

    def regions(self, level: Level) -> Regions:
        supply = self.corpus.rows("corpus_supply")
        for row in supply:
            kept = self.clean_share(row)
            row |= {name: math.ceil(kept * row[name] - 1e-6) for name in ("doc_count", "token_count")}
        return Regions.of(self.taxonomy, level, supply)

    def mixture(self, settings: MixtureSettings, measured: Mapping[int, int] | None = None) -> MixtureRows:
        """`measured` holds the tokens of parts that proved other when read, by position in `Regions.tokens.flat`."""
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
        return MixtureRows(rows, effects, notes, regions, tokens, choice)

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
