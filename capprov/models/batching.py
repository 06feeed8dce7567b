"""Groups sequences of similar length into batches, prepares them ahead, and counts what they cost."""

import math
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


def batches_by_length(
    lengths: Mapping[_Key, int],
    budget: int,
    *,
    padded: bool = True,
    most_stretch: float = math.inf,
    longest_first: bool = True,
) -> Iterator[list[_Key]]:
    """Batches of keys. A sequence over the budget is a batch of its own, and equal lengths keep their order.

    In a `padded` batch each sequence costs as much as the longest, and none is padded to more than `most_stretch`
    times its length. In any other, shorter sequences fill the room that is left. To change the budget on the way,
    call this again with the sequences that remain.
    """
    waiting = {key: lengths[key] for key in sorted(lengths, key=lengths.__getitem__, reverse=longest_first)}
    while waiting:
        batch, tokens = list[_Key](), 0
        first = next(iter(waiting.values()))
        for key, length in waiting.items():
            width = max(first, length) if padded else length
            cost = (len(batch) + 1) * width if padded else tokens + length
            if not batch or (cost <= budget and width <= most_stretch * length):
                batch.append(key)
                tokens = cost
            elif padded:
                break
        for key in batch:
            del waiting[key]
        yield batch


def read_ahead(items: Iterable[_Item]) -> Generator[_Item, None, None]:
    """Prepares the next item, which is never None, in a thread while the caller works on this one.

    File reads and tokenizers release the GIL. An error comes when its item is due.
    """
    source = iter(items)
    with ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(next, source, None)
        while (item := upcoming.result()) is not None:
            upcoming = thread.submit(next, source, None)
            yield item


@dataclass(frozen=True)
class ModelSize:
    body_weights: int
    head_weights: int
    attention_width: int
    """Query width summed over the layers."""

    def gradient_flops(self, tokens: float, squared_tokens: float, labelled: float) -> float:
        """For examples whose lengths, squared lengths and labelled tokens have these sums.

        A weight costs 2 FLOPs a token forward and 2 backward; there is no weight gradient. Attention counts only
        the causal half: two products forward and four backward. Projections are overhead, and do not count.
        """
        return (
            4 * (self.body_weights * tokens + self.head_weights * labelled) + 6 * self.attention_width * squared_tokens
        )
