"""Which tokens of a written-out chat are its replies."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from capprov.files.chats import Turn

Write = Callable[[Sequence[Turn]], str]
"""Writes turns out as the chat was written. It raises ValueError if it does not take them."""
_MARK = "\U000f0000"
_NO_REPLIES = ("system", "developer", "user", "tool")


def replies(turns: Sequence[Turn]) -> list[int]:
    """The assistant's turns. A dialogue without one is all replies, but for the roles that never are."""
    own = [at for at, turn in enumerate(turns) if turn["role"] == "assistant"]
    return own or [at for at, turn in enumerate(turns) if turn["role"] not in _NO_REPLIES]


def tokens_of_turns(
    tokenizer: Any, encoding: Any, text: str, turns: Sequence[Turn], chosen: Sequence[int], write: Write
) -> np.ndarray:
    """Whether each token of the text's `encoding` is part of a chosen turn, or of the mark that ends it."""
    ids, (starts, ends) = encoding["input_ids"], np.array(encoding["offset_mapping"]).reshape(-1, 2).T
    marks = {index for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
    found, reached = np.zeros(len(ids), bool), np.maximum.accumulate(ends)  # an added EOS has no place in the text
    for begin, end in _spans(text, turns, chosen, write):
        first, after = np.searchsorted(reached, [begin, end], "right").tolist()
        after += bool(after < len(ids) and starts[after] < end)  # a token that lies across the end
        while after < len(ids) and ids[after] not in marks and not text[starts[after] : ends[after]].strip():
            after += 1
        found[first : after + (after < len(ids) and ids[after] in marks)] = True
    return found


def _spans(text: str, turns: Sequence[Turn], chosen: Sequence[int], write: Write) -> Iterator[tuple[int, int]]:
    """A turn is the part of the text that changes when something else is said in its place."""
    for at in chosen:
        blank = {"role": turns[at]["role"], "content": _MARK}
        try:
            before, mark, after = write([*turns[:at], blank, *turns[at + 1 :]]).partition(_MARK)
        except ValueError:  # the template wants the call that a later turn answers
            begin = _shared(text, write([*turns[:at], blank]).partition(_MARK)[0])
            yield begin, _shared(text, write(turns[: at + 1]))
        else:
            if mark:
                yield (begin := _shared(text, before)), max(len(text) - _shared(text[::-1], after[::-1]), begin)


def _shared(text: str, start: str) -> int:
    return len(start if text.startswith(start) else os.path.commonprefix([text, start]))  # noqa: RUF071
