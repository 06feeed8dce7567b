"""A document's score, split among its tokens and passages.

A layer's gradient is a sum over positions, and once the norms are known the score is linear in it. A position's term
goes to the token that it predicts, so the first token has none. The term also holds what later tokens' losses ask of
that position, through attention.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

import torch
from torch import Tensor

from capprov.attribution.engine import Engine
from capprov.attribution.hooked import SketchLoop
from capprov.attribution.scoring import Metric
from capprov.messages import CapprovError
from capprov.messages.secrets import masked
from capprov.models.loading import matmul_precision
from capprov.models.tokens import Example
from capprov.schemas import Row

_BREAK = re.compile(r"\n\s*|[.!?][\"')”’]*\s+|[。！？]")
_LONGEST_PASSAGE = 64  # in tokens


def token_parts(engine: Engine, metric: Metric, query: Tensor, example: Example) -> tuple[Tensor, Tensor]:
    """Each token's part of the score against `query` [projections, D], and the document's own vector."""
    if not isinstance(engine.loop, SketchLoop):
        raise CapprovError("Bergson's engine gives no gradients by token. Use attribution.engine: capprov.")
    with matmul_precision(engine.precision):
        factors = engine.loop.factors([example])
        gradient = factors.sketches()
    parts = factors.by_token(metric.pulled_back(query, gradient[0])) / len(query)
    if not parts.isfinite().all():
        raise CapprovError("the document's gradient is not finite. Use attribution.precision: fp32.")
    return torch.cat([parts.new_zeros(1), parts]), metric.vectors(gradient)


def token_rows(text: str, bounds: Sequence[int], parts: Sequence[float]) -> Iterator[Row]:
    """Their texts join to the window's. A special token, or the rest of a character that is split, has none."""
    text, (start, *ends), passage, length = masked(text), bounds, 0, 0
    breaks = [match.end() for match in _BREAK.finditer(text, start, max(ends))][::-1]
    for end, part in zip(ends, parts, strict=True):
        piece = text[start : max(end, start)]
        if piece.strip():
            letter, crossed = end - len(piece.lstrip()), False
            while breaks and breaks[-1] <= letter:
                crossed = bool(breaks.pop())
            if length and (crossed or length >= _LONGEST_PASSAGE):
                passage, length = passage + 1, 0
        yield {"text": piece, "start": start, "end": start + len(piece), "part": part, "passage": passage}
        start, length = start + len(piece), length + bool(length or piece.strip())


def passage_rows(tokens: list[Row]) -> Iterator[Row]:
    for _, members in groupby(tokens, itemgetter("passage")):
        own = list(members)
        text, part = "".join(token["text"] for token in own), sum(token["part"] for token in own)
        yield {"text": text, "start": own[0]["start"], "end": own[-1]["end"], "part": part, "tokens": len(own)}
