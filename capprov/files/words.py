"""Texts as arrays of hashed words, whatever their letter case and spacing."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

UNSPACED = np.uint32(1)
"""This bit of a hash marks a character of a script without spaces, which is a word of its own."""
SIGN = np.uint32(2)
"""This bit marks a punctuation mark, a symbol or the end of a line."""
_WITHOUT_SPACES = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af]")
_LAST_LETTER = 0x323AF
_BREAK, _LETTER, _ALONE, _SIGN = range(4)
_MARKS = np.array([0, 0, UNSPACED, SIGN], np.uint32)  # by kind
_MULTIPLIERS = np.random.RandomState(0).randint(2**63, size=256, dtype=np.uint64) * np.uint64(2) + np.uint64(1)


@dataclass(frozen=True)
class Words:
    """The words of several texts, one text after the other."""

    hashes: NDArray[np.uint32]
    lengths: NDArray
    """Each word's length in characters."""
    offsets: NDArray
    """Where each text starts, and last the number of words."""


@cache
def _kinds(with_signs: bool) -> NDArray:
    """The kind of each character, indexed by its code point."""
    characters = "".join(map(chr, range(_LAST_LETTER + 2)))
    by_category = dict.fromkeys("LMN", _LETTER) | dict.fromkeys("PS", _SIGN * with_signs)
    kinds = np.array([by_category.get(unicodedata.category(one)[0], _BREAK) for one in characters], np.uint8)
    kinds[ord("\n")] = _SIGN * with_signs
    unspaced = [found.start() for found in _WITHOUT_SPACES.finditer(characters)]
    kinds[unspaced] = np.where(kinds[unspaced] == _LETTER, _ALONE, kinds[unspaced])
    return kinds


def words_of(texts: Sequence[str], with_signs: bool = False) -> Words:
    """`with_signs` makes each sign a word too. It takes about 40 bytes of memory for each character."""
    folded = [unicodedata.normalize("NFKC", text).casefold() for text in texts]
    points = np.frombuffer(f" {' '.join(folded)} ".encode("utf-32-le", "replace"), np.uint32)
    kinds = _kinds(with_signs).take(points, mode="clip")
    edges = np.flatnonzero((kinds[1:] != kinds[:-1]) | (kinds[1:] >= _ALONE)) + 1
    words = np.flatnonzero(kinds.take(edges[:-1]) != _BREAK)
    starts, lengths = edges.take(words), np.diff(edges).take(words)
    firsts = lengths.cumsum() - lengths
    places = np.arange(lengths.sum()).astype(np.uint8) - firsts.astype(np.uint8).repeat(lengths)
    sums = np.add.reduceat(points.compress(kinds != _BREAK) * _MULTIPLIERS.take(places), firsts)
    hashes = (sums >> np.uint64(32)).astype(np.uint32) & ~(UNSPACED | SIGN) | _MARKS.take(kinds.take(starts))
    return Words(hashes, lengths, np.searchsorted(starts, np.cumsum([0, *(len(text) + 1 for text in folded)])))


def terms_of(hashes: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """What is counted at each word. A character says little by itself, so it is paired with the next of its script."""
    terms = hashes.copy()
    paired = np.flatnonzero(hashes[:-1] & hashes[1:] & UNSPACED)
    terms[paired] = hashes[paired] * np.uint32(0x9E3779B1) + (hashes[paired + 1] >> np.uint32(1))
    return terms
