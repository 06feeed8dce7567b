"""Texts as arrays of hashed words, whatever their letter case, punctuation and spacing."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

UNSPACED = np.uint32(1)
"""This bit of a hash marks a character of a script without spaces, which is a word of its own."""
_WITHOUT_SPACES = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af]")
_LAST_LETTER = 0x323AF
_BREAK, _LETTER, _ALONE = 0, 1, 2
_MULTIPLIERS = np.random.RandomState(0).randint(2**63, size=64, dtype=np.uint64) * np.uint64(2) + np.uint64(1)


@dataclass(frozen=True)
class Words:
    """Of several texts, one after the other."""

    hashes: NDArray[np.uint32]
    lengths: NDArray
    """In characters."""
    offsets: NDArray
    """Where each text starts, and last the number of words."""


@cache
def _kinds() -> NDArray:
    """By code point."""
    characters = "".join(map(chr, range(_LAST_LETTER + 2)))
    kinds = np.array([unicodedata.category(character)[0] in "LMN" for character in characters], np.uint8)
    kinds[[found.start() for found in _WITHOUT_SPACES.finditer(characters)]] *= _ALONE
    return kinds


def words_of(texts: Sequence[str]) -> Words:
    """It takes about 40 bytes of memory for each character."""
    folded = [unicodedata.normalize("NFKC", text).casefold() for text in texts]
    points = np.frombuffer(f" {' '.join(folded)} ".encode("utf-32-le", "replace"), np.uint32)
    kinds = _kinds().take(points, mode="clip")
    is_edge = (kinds[1:] != kinds[:-1]) | (kinds[1:] == _ALONE)
    edges = np.flatnonzero(is_edge) + 1
    is_word = kinds[edges[:-1]] != _BREAK
    starts, lengths = edges[:-1][is_word], np.diff(edges)[is_word]
    firsts = lengths.cumsum() - lengths
    places = np.arange(lengths.sum()) - firsts.repeat(lengths)
    sums = np.add.reduceat(points[kinds != _BREAK] * _MULTIPLIERS[places & 63], firsts)
    hashes = (sums >> np.uint64(32)).astype(np.uint32) & ~UNSPACED | (kinds[starts] == _ALONE)
    return Words(hashes, lengths, np.searchsorted(starts, np.cumsum([0, *(len(text) + 1 for text in folded)])))


def terms_of(hashes: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """What is counted at each word. A character says little by itself, so it is paired with the next of its script."""
    terms = hashes.copy()
    paired = np.flatnonzero(hashes[:-1] & hashes[1:] & UNSPACED)
    terms[paired] = hashes[paired] * np.uint32(0x9E3779B1) + (hashes[paired + 1] >> np.uint32(1))
    return terms
