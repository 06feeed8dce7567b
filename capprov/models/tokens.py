"""Turns documents and queries into token sequences with a loss mask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from capprov.files.tokenized import NO_LOSS, Tokenized

LONG_TEXT_CHARS = 2**20
"""A tokenizer takes over 100 bytes for each character that it is given at once."""
_CHARS_PER_TOKEN = 6
_MARGIN_TOKENS = 32
"""A cut in the text can change the tokens just before it, so read this far past the last one used."""
# A cut changes the tokens near it. So windows overlap, and are joined only where both give the same tokens.
_WINDOW_CHARS = 2**18
_SEAM_CHARS = 2**10
"""Two windows must agree this far on each side of their seam, and each reads as far again."""
_STARTS_TRIED = 128
"""In a long run of one sign or of digits, the tokens fall as they should only from some starting places."""


@dataclass(frozen=True)
class Example:
    """Token ids, of which `ids[first_label:]` carry loss, but for the places in `unlabelled`."""

    ids: list[int]
    first_label: int = 1
    unlabelled: frozenset[int] = field(default=frozenset(), kw_only=True)
    start: int = field(default=0, kw_only=True)
    """How many of its document's tokens come before it."""
    weight: float = field(default=1, kw_only=True)
    """Its mean loss is multiplied by this."""

    @property
    def labelled(self) -> int:
        return max(len(self.ids) - self.first_label - len(self.unlabelled), 0)

    @property
    def label_places(self) -> list[int]:
        return [place for place in range(self.first_label, len(self.ids)) if place not in self.unlabelled]

    @property
    def labels(self) -> list[int]:
        """The ids, with `NO_LOSS` in the places that carry none, as trainers take them."""
        return [
            NO_LOSS if place < self.first_label or place in self.unlabelled else token
            for place, token in enumerate(self.ids)
        ]


class Templated(str):
    """A prompt that a chat template wrote. As in training, the tokenizer adds no special token to it."""

    __slots__ = ()


def encode_documents(tokenizer: Any, texts: Sequence[str], max_tokens: int) -> list[Example]:
    """The first `max_tokens` tokens of each plain text, default special tokens included, without reading the rest."""
    encoded, wanted = dict[int, list[int]](), max_tokens + _MARGIN_TOKENS
    pending, chars = list(range(len(texts))), wanted * _CHARS_PER_TOKEN
    while pending:
        heads = [texts[i][:chars] for i in pending]
        for i, ids in zip(pending, tokenizer(heads, verbose=False)["input_ids"], strict=True):
            if len(ids) >= wanted or len(texts[i]) <= chars:
                encoded[i] = ids[:max_tokens]
        pending, chars = [i for i in pending if i not in encoded], chars * 2
    return [Example(encoded[i]) for i in range(len(texts))]


@dataclass(frozen=True)
class _Window:
    start: int
    end: int
    tokens: np.ndarray
    """A row for each: its id and where in the whole text it starts."""

    def between(self, start: int, end: int) -> np.ndarray:
        return self.tokens[(start <= self.tokens[:, 1]) & (self.tokens[:, 1] < end)]


def _tokens_by_window(tokenizer: Any, text: str) -> Iterator[np.ndarray]:
    """Without special tokens. A window grows while it has no place for a seam, as inside one endless word."""

    def read(start: int, end: int) -> _Window:
        encoding = tokenizer(text[start:end], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts = [start + offset for offset, _ in encoding["offset_mapping"]]
        return _Window(start, end, np.array([encoding["input_ids"], starts], np.int64).T)

    def following(window: _Window, seam: int) -> _Window | None:
        near = seam - _SEAM_CHARS, seam + _SEAM_CHARS
        if not len(expected := window.between(*near)):
            return None
        for start in range(seam - 2 * _SEAM_CHARS, 0, -1)[:_STARTS_TRIED]:
            # A short read first, which rules out a start at little cost.
            tries = (read(start, end) for end in (window.end, window.end + _WINDOW_CHARS))
            if all(np.array_equal((found := one).between(*near), expected) for one in tries):
                return found
        return None

    window, done = read(0, _WINDOW_CHARS), 0
    while window.end < len(text):
        if after := following(window, seam := window.end - 2 * _SEAM_CHARS):
            yield window.between(done, seam)[:, 0].astype(np.uint32)
            window, done = after, seam
        else:
            window = read(window.start, 2 * window.end - window.start)
    yield window.between(done, len(text) + 1)[:, 0].astype(np.uint32)


def all_token_ids(tokenizer: Any, text: str, add_special_tokens: bool = True) -> np.ndarray:
    """What the tokenizer gives for the whole text, in little more memory than the text takes."""
    if len(text) <= LONG_TEXT_CHARS:
        return np.array(tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"], np.uint32)
    probe = tokenizer("a", add_special_tokens=add_special_tokens, return_special_tokens_mask=True)
    ids, written = np.array(probe["input_ids"], np.uint32), np.flatnonzero(np.logical_not(probe["special_tokens_mask"]))
    start, end = (written[0], written[-1] + 1) if len(written) else (0, 0)
    return np.concatenate([ids[:start], *_tokens_by_window(tokenizer, text), ids[end:]])


def whole_documents(tokenizer: Any, texts: Sequence[str]) -> Iterator[Sequence[int] | np.ndarray]:
    """All the tokens of each, as scoring would read them. Encodings are large, so few are held at once."""
    held: list[str] = []
    chars = 0

    def encode_held() -> list[list[int]]:
        return tokenizer(held, return_attention_mask=False, verbose=False)["input_ids"] if held else []

    for text in texts:
        is_apart = isinstance(text, Tokenized) or len(text) > LONG_TEXT_CHARS
        if is_apart or chars >= 2 * LONG_TEXT_CHARS:
            yield from encode_held()
            held, chars = [], 0
        if is_apart:
            yield text.ids if isinstance(text, Tokenized) else all_token_ids(tokenizer, text)
        else:
            held.append(text)
            chars += len(text)
    yield from encode_held()


def encode_query(tokenizer: Any, prompt: str, completion: str, max_tokens: int, is_text: bool = False) -> Example:
    """Tokenises the joined text, and labels every token that holds any of the completion.

    A long query loses the start of its prompt, or with no prompt of its text. It exceeds `max_tokens` only if the
    answer to a prompt alone does. A plain text, which has no answer to keep, loses its end as a document does.
    So does a chat's reply, once its prompt is down to half of `max_tokens`.
    """
    if is_text:
        return encode_documents(tokenizer, [completion], max_tokens)[0]
    has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)  # as a chat template may write
    encoding = tokenizer(
        prompt + completion,
        add_special_tokens=not (has_bos or isinstance(prompt, Templated)),
        return_offsets_mapping=True,
        return_special_tokens_mask=True,
        verbose=False,
    )
    written = [i for i, added in enumerate(encoding["special_tokens_mask"]) if not added]
    if not written:
        return Example([])
    ids = encoding["input_ids"][: written[-1] + 1]  # an appended EOS is no part of the answer
    first = next((i for i in written if encoding["offset_mapping"][i][1] > len(prompt)), written[-1])
    lead = 1 if has_bos else written[0]
    if isinstance(prompt, Templated):
        ids = ids[: first + max_tokens - min(first, max_tokens // 2)]
    drop = max(min(len(ids) - max_tokens, first - lead - 1 if prompt else len(ids)), 0)
    return Example(ids[:lead] + ids[lead + drop :], max(first - drop, 1))
