"""Finds documents that contain a query's text, whatever their letter case, punctuation and spacing."""

import re
import unicodedata
from dataclasses import dataclass

from capprov.evaluation.items import Item

DISTINCTIVE_WORDS = 8
"""A shorter question is too common to mean anything, so it counts only where its answer is in the document too."""
_ANCHOR_WORDS = 3
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")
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
    question: str
    answer: str
    needs_answer: bool


def _words(text: str) -> list[str]:
    """Chinese and Japanese have no spaces, so each of their characters is a word."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _spaced(words: list[str]) -> str:
    return f" {' '.join(words)} "


def _answer_text(item: Item) -> str:
    """An imported multiple-choice item has only a letter for an answer, and the text in its prompt."""
    listed = re.search(rf"\n ?{re.escape(item.answer.strip())}\. (.*)", item.question) if item.verbatim else None
    return listed[1] if listed else item.answer


class QueryFinder:
    """Looks each document's word triples up among the queries' longest triples, and then checks the few that hit."""

    def __init__(self) -> None:
        self._by_anchor: dict[tuple[str, ...], list[_Sought]] = {}
        self.too_short = 0
        """Queries of under three words, which are not looked for."""

    def add(self, benchmark: str, item: Item) -> None:
        words = _words(_TEMPLATE.sub("", item.question) if item.verbatim else item.question)
        if item.is_text:  # found by its start
            words = _words(item.answer)[: 4 * DISTINCTIVE_WORDS]
        elif len(words) < _ANCHOR_WORDS and len(whole := words + _words(_answer_text(item))) >= DISTINCTIVE_WORDS:
            self._seek(whole, _Sought(benchmark, item.query_id, _spaced(whole), "", needs_answer=False))
            return
        if len(words) < _ANCHOR_WORDS:
            self.too_short += 1
            return
        answer = _spaced(_words(_answer_text(item)))
        self._seek(words, _Sought(benchmark, item.query_id, _spaced(words), answer, len(words) < DISTINCTIVE_WORDS))
        if item.blank:  # the whole sentence holds its answer
            filled = _words(item.blank.filled(item.answer))
            self._seek(filled, _Sought(benchmark, item.query_id, _spaced(filled), "", needs_answer=False))

    def _seek(self, words: list[str], sought: _Sought) -> None:
        anchor = max(zip(words, words[1:], words[2:], strict=False), key=lambda triple: sum(map(len, triple)))
        self._by_anchor.setdefault(anchor, []).append(sought)

    def find(self, text: str) -> list[Match]:
        words = _words(text)
        anchors = self._by_anchor.keys() & zip(words, words[1:], words[2:], strict=False)
        spaced = _spaced(words) if anchors else ""
        found: dict[tuple[str, str], bool] = {}
        for anchor in sorted(anchors):
            for sought in self._by_anchor[anchor]:
                if sought.question in spaced:
                    with_answer = sought.answer in spaced.replace(sought.question, " | ")
                    if with_answer or not sought.needs_answer:
                        key = (sought.benchmark, sought.query_id)
                        found[key] = with_answer or found.get(key, False)
        return [Match(*key, with_answer) for key, with_answer in found.items()]
