"""Finds documents that contain a query's text, whatever their letter case, punctuation and spacing."""

import re
from dataclasses import dataclass
from itertools import groupby
from os.path import commonprefix

import numpy as np
from numpy.typing import NDArray

from capprov.evaluation.items import Item
from capprov.files.words import Words, words_of

DISTINCTIVE_WORDS = 8
"""A shorter question is too common to mean anything, so it counts only where its answer is in the document too.
A stem that points to "the following" choices must be twice as long."""
_ANCHOR_WORDS = 3
_PIECE_CHARS, _OVERLAP_CHARS = 2**21, 2**17
_FILTER_BITS, _WHOLE = 22, slice(None)
_TEMPLATE = re.compile(r"\A(?:Question|Q): |(?:\n ?[A-Z]\. .*)*\n(?:Answer|A):\s*\Z")


@dataclass(frozen=True)
class Match:
    benchmark: str
    query_id: str
    with_answer: bool


@dataclass(frozen=True)
class _Sought:
    benchmark: str
    query_id: str
    question: bytes
    answer: bytes | None
    """The question and the answer are their words' hashes. An answer of None is never found."""
    needs_answer: bool


def _anchors(words: NDArray) -> NDArray:
    """A hash of each three words in a row."""
    return words[:-2] * np.uint32(0x9E3779B1) + words[1:-1] * np.uint32(0x85EBCA6B) + (words[2:] >> np.uint32(1))


def _question_text(item: Item) -> str:
    return item.answer if item.is_text else _TEMPLATE.sub("", item.question) if item.verbatim else item.question


def _answer_text(item: Item) -> str:
    """An imported multiple-choice item has only a letter for an answer, and the text in its prompt."""
    listed = re.search(rf"\n ?{re.escape(item.answer.strip())}\. (.*)", item.question) if item.verbatim else None
    return listed[1] if listed else item.answer


class QueryFinder:
    """Looks each document's word triples up among the queries' longest triples, and then checks the few that hit."""

    def __init__(self) -> None:
        self._by_anchor: dict[int, list[_Sought]] = {}
        self._may_be_anchor = np.zeros(2**_FILTER_BITS, bool)
        self.too_short = 0
        """Queries of too few words, which are not looked for."""

    def add(self, benchmark: str, *items: Item) -> None:
        """Words that open or close all the questions of a subset are a template, which a document need not have."""
        for _, members in groupby(sorted(items, key=lambda item: item.subset), lambda item: item.subset):
            questions = [(item, words_of([_question_text(item)])) for item in members]
            own = [words.hashes.tolist() for _, words in questions]
            ends = [len(commonprefix([one[::way] for one in own])) * (len(own) > 2) for way in (1, -1)]  # noqa: RUF071
            for item, words in questions:
                self._add(benchmark, item, words, slice(ends[0], len(words.hashes) - ends[1]))

    def _add(self, benchmark: str, item: Item, asked: Words, own_part: slice) -> None:
        def seek(words: Words, answer: bytes | None, needs_answer: bool = False, part: slice = _WHOLE) -> None:
            hashes, lengths = words.hashes[part], words.lengths[part]
            anchor = int(_anchors(hashes)[(lengths[:-2] + lengths[1:-1] + lengths[2:]).argmax()])
            self._may_be_anchor[anchor >> 32 - _FILTER_BITS] = True
            sought = _Sought(benchmark, item.query_id, hashes.tobytes(), answer, needs_answer)
            self._by_anchor.setdefault(anchor, []).append(sought)

        question, answer = _question_text(item), _answer_text(item)
        answered, count = words_of([answer]).hashes.tobytes() or None, len(asked.hashes)
        if item.is_text and count >= _ANCHOR_WORDS:
            seek(asked, answered, part=slice(4 * DISTINCTIVE_WORDS))  # a text is found by its start
        elif count >= _ANCHOR_WORDS:
            least = DISTINCTIVE_WORDS * (2 if item.choices and "the following" in question else 1)
            seek(asked, answered, count < least)
            if DISTINCTIVE_WORDS <= len(asked.hashes[own_part]) < count:
                seek(asked, answered, len(asked.hashes[own_part]) < least, own_part)
            if item.blank:  # the whole sentence holds its answer
                seek(words_of([item.blank.filled(item.answer)]), b"")
        elif len((whole := words_of([question, answer])).hashes) >= DISTINCTIVE_WORDS:
            seek(whole, b"")
        else:
            self.too_short += 1

    def find(self, text: str) -> list[Match]:
        """A very long text is searched in pieces that overlap."""
        starts = range(0, max(len(text) - _OVERLAP_CHARS, 1), _PIECE_CHARS - _OVERLAP_CHARS)
        pieces = (words_of([text[start : start + _PIECE_CHARS]]).hashes for start in starts)
        return list({(one.benchmark, one.query_id): one for words in pieces for one in self.find_among(words)}.values())

    def find_among(self, words: NDArray) -> list[Match]:
        """Searches one text whose words are already hashed."""
        anchors, text = _anchors(words), words.tobytes()
        found: dict[tuple[str, str], bool] = {}
        for anchor in dict.fromkeys(anchors[self._may_be_anchor[anchors >> np.uint32(32 - _FILTER_BITS)]].tolist()):
            for sought in (one for one in self._by_anchor.get(anchor, ()) if one.question in text):
                with_answer = sought.answer is not None and sought.answer in text.replace(sought.question, bytes(4))
                if with_answer or not sought.needs_answer:
                    key = (sought.benchmark, sought.query_id)
                    found[key] = with_answer or found.get(key, False)
        return [Match(*key, with_answer) for key, with_answer in found.items()]
