"""A document's score, split among its tokens.

A layer's gradient is a sum over positions, and once the norms are known the score is linear in it. A position's term
goes to the token that it predicts, so the first token has none. The term also holds what later tokens' losses ask of
that position, through attention.
"""

import torch
from torch import Tensor

from capprov.attribution.decoder import DecoderLoop
from capprov.attribution.engine import Engine
from capprov.attribution.hooked import HookedLoop
from capprov.attribution.scoring import Metric
from capprov.messages import CapprovError
from capprov.models.loading import matmul_precision
from capprov.models.tokens import Example


def token_parts(engine: Engine, metric: Metric, query: Tensor, example: Example) -> tuple[Tensor, Tensor]:
    """Each token's part of the score against `query` [projections, D], and the document's own vector."""
    if not isinstance(engine.loop, DecoderLoop | HookedLoop):
        raise CapprovError("Bergson's engine gives no gradients by token. Use attribution.engine: capprov.")
    with matmul_precision(engine.precision):
        factors = engine.loop.factors([example])
        gradient = factors.sketches()
    parts = factors.by_token(metric.pulled_back(query, gradient[0])) / len(query)
    if not parts.isfinite().all():
        raise CapprovError("the document's gradient is not finite. Use attribution.precision: fp32.")
    return torch.cat([parts.new_zeros(1), parts]), metric.vectors(gradient)
