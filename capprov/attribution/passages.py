"""A document's tokens and passages, each with its part of the score."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

from capprov.messages.secrets import masked
from capprov.schemas import Row

_BREAK = re.compile(r"\n\s*|[.!?][\"')”’]*\s+|[。！？]")
_LONGEST_PASSAGE = 64  # in tokens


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
