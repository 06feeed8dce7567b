"""Draws the forget and retain sets, and the documents of each step. A set is an array of positions in the pool."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache, lru_cache
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capprov.models.tokens import Example
from capprov.models.windows import WindowReader
from capprov.study.draws import priorities, proportional_quotas

_LENGTH_TOLERANCE = 0.1


class Pool:
    """The documents that may be forgotten or retained: a table of doc_id, topic, format and token_count."""

    def __init__(self, documents: pa.Table, max_tokens: int) -> None:
        self.documents = documents
        self.lengths = np.minimum(documents["token_count"].to_numpy(), max_tokens)
        self.topics: list[str] = sorted(pc.unique(documents["topic"]).to_pylist())
        self._topic_codes = pc.index_in(documents["topic"], pa.array(self.topics, pa.string())).to_numpy()
        self.shuffled = cache(self._shuffled)

    def _shuffled(self, seed: int) -> np.ndarray:
        """All positions, ordered by a hash of the id, so that a draw changes little when the pool does."""
        return np.argsort(priorities(self.documents["doc_id"], f"unlearning/{seed}"[:64]), kind="stable")

    def within(self, topics: Collection[str], seed: int, format: str | None = None) -> np.ndarray:
        """The documents of these topics, in the seed's order."""
        chosen = np.isin(self._topic_codes, [code for code, topic in enumerate(self.topics) if topic in topics])
        if format is not None:
            chosen &= pc.equal(self.documents["format"], format).to_numpy()
        order = self.shuffled(seed)
        return order[chosen[order]]

    def topic_sizes(self) -> list[int]:
        return np.bincount(self._topic_codes).tolist()

    def retain(self, count: int, seed: int, without_topics: Collection[str], forget: np.ndarray) -> np.ndarray:
        """Up to `count` documents of the other topics, in proportion to their sizes, and none that is forgotten."""
        others = self.within(set(self.topics) - set(without_topics), seed)
        others = others[~np.isin(others, forget)]
        codes = self._topic_codes[others]
        shares = proportional_quotas(np.bincount(codes).tolist(), min(count, len(others)))
        return np.concatenate([others[:0], *(others[codes == code][:share] for code, share in enumerate(shares))])

    def matched(self, targets: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """For each of the `targets`, the first free candidate within 10% of its length, or else the nearest."""
        free = ~np.isin(candidates, targets)
        lengths = self.lengths[candidates]
        picks = []
        for length in np.sort(self.lengths[targets]):
            excess = np.maximum(np.abs(lengths - length) - _LENGTH_TOLERANCE * length, 0)
            picks.append(int(np.argmin(np.where(free, excess, np.inf))))
            free[picks[-1]] = False
        return candidates[picks]


def by_score(candidates: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Most supporting first. Ties go by position, so the seed does not decide them."""
    return candidates[np.lexsort((candidates, -scores[candidates]))]


Document = tuple[str, str]
"""An id and a text."""


class DocumentStream:
    """Endless batches. Each epoch draws `per_epoch` texts afresh, in proportion to the strata, and shuffles them."""

    def __init__(
        self, strata: Mapping[str, Sequence[Document]], per_epoch: int, reader: WindowReader, seed: str
    ) -> None:
        self._strata, self._reader, self._seed = strata, reader, seed
        names = sorted(strata)
        sizes = [len(strata[name]) for name in names]
        self.size = min(per_epoch, sum(sizes))
        self._shares = dict(zip(names, proportional_quotas(sizes, self.size), strict=True))
        self.epoch = lru_cache(maxsize=1)(self._draw_epoch)

    def _draw_epoch(self, number: int) -> list[Document]:
        rng = Random(f"{self._seed}/{number}")
        texts = [text for name, share in self._shares.items() for text in rng.sample(self._strata[name], share)]
        rng.shuffle(texts)
        return texts

    def batch(self, step: int, size: int) -> list[Example]:
        """A set that is smaller than a batch is given once."""
        size = min(size, self.size)
        places = [divmod(position, self.size) for position in range(step * size, (step + 1) * size)]
        doc_ids, texts = zip(*(self.epoch(epoch)[index] for epoch, index in places), strict=True)
        return self._reader.examples(doc_ids, texts)
