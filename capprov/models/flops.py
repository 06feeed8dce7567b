"""Counting the arithmetic of a gradient pass."""

from dataclasses import dataclass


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
