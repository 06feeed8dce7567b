"""The documents of each step, which depend only on the seed and the step, so a resumed run sees the same ones."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from random import Random

from capprov.models.tokens import Example
from capprov.models.windows import WindowReader
from capprov.study.draws import proportional_quotas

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
