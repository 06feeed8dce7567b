"""The documents of each step, which depend only on the seed and the step, so a resumed run sees the same ones."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any, TypeVar

from capprov.models.tokens import encode_documents

_Key = TypeVar("_Key")


def proportional(total: int, sizes: Mapping[_Key, int]) -> dict[_Key, int]:
    """Splits `total` by largest remainders. No group gives more than it has."""
    available = sum(sizes.values())
    if total >= available:
        return dict(sizes)
    shares = {key: total * size // available for key, size in sizes.items()}
    by_remainder = sorted(sizes, key=lambda key: -(total * sizes[key] % available))
    for key in by_remainder[: total - sum(shares.values())]:
        shares[key] += 1
    return shares


class DocumentStream:
    """Endless batches. Each epoch draws `per_epoch` texts afresh, in proportion to the strata, and shuffles them."""

    def __init__(
        self, strata: Mapping[str, Sequence[str]], per_epoch: int, tokenizer: Any, max_tokens: int, seed: str
    ) -> None:
        self._strata, self._tokenizer, self._max_tokens, self._seed = strata, tokenizer, max_tokens, seed
        self._shares = proportional(per_epoch, {name: len(strata[name]) for name in sorted(strata)})
        self.size = sum(self._shares.values())
        self._drawn: tuple[int, list[str]] = (-1, [])

    def epoch(self, number: int) -> list[str]:
        if self._drawn[0] != number:
            rng = Random(f"{self._seed}/{number}")
            texts = [text for name, share in self._shares.items() for text in rng.sample(self._strata[name], share)]
            rng.shuffle(texts)
            self._drawn = (number, texts)
        return self._drawn[1]

    def batch(self, step: int, size: int) -> list[list[int]]:
        """Token ids. A set that is smaller than a batch is given once."""
        size = min(size, self.size)
        places = [divmod(position, self.size) for position in range(step * size, (step + 1) * size)]
        texts = [self.epoch(epoch)[index] for epoch, index in places]
        return [example.ids for example in encode_documents(self._tokenizer, texts, self._max_tokens)]
