"""The documents of each step, which depend only on the seed and the step, so a resumed run sees the same ones."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from random import Random
from typing import Any

from capprov.models.tokens import encode_documents
from capprov.study.draws import proportional_quotas


class DocumentStream:
    """Endless batches. Each epoch draws `per_epoch` texts afresh, in proportion to the strata, and shuffles them."""

    def __init__(
        self, strata: Mapping[str, Sequence[str]], per_epoch: int, tokenizer: Any, max_tokens: int, seed: str
    ) -> None:
        self._strata, self._tokenizer, self._max_tokens, self._seed = strata, tokenizer, max_tokens, seed
        names = sorted(strata)
        sizes = [len(strata[name]) for name in names]
        self.size = min(per_epoch, sum(sizes))
        self._shares = dict(zip(names, proportional_quotas(sizes, self.size), strict=True))
        self.epoch = lru_cache(maxsize=1)(self._draw_epoch)

    def _draw_epoch(self, number: int) -> list[str]:
        rng = Random(f"{self._seed}/{number}")
        texts = [text for name, share in self._shares.items() for text in rng.sample(self._strata[name], share)]
        rng.shuffle(texts)
        return texts

    def batch(self, step: int, size: int) -> list[list[int]]:
        """Token ids. A set that is smaller than a batch is given once."""
        size = min(size, self.size)
        places = [divmod(position, self.size) for position in range(step * size, (step + 1) * size)]
        texts = [self.epoch(epoch)[index] for epoch, index in places]
        return [example.ids for example in encode_documents(self._tokenizer, texts, self._max_tokens)]
