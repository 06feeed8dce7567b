"""Which stretch of a document a model reads, and where that lies in its text."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from capprov.files.tokenized import Tokenized
from capprov.messages.secrets import masked
from capprov.models.tokens import LONG_TEXT_CHARS, Example, encode_documents, whole_documents

_CONTEXT_SHARE = 4
"""A window gives a long reply's question at most one part in this many."""


@dataclass(frozen=True)
class WindowReader:
    tokenizer: Any
    max_tokens: int
    seed: int | None = None
    """With a document's id, it draws the window. None for the start."""

    def examples(self, doc_ids: Sequence[str], texts: Sequence[str]) -> list[Example]:
        if self.seed is None and not any(isinstance(text, Tokenized) for text in texts):
            return encode_documents(self.tokenizer, texts, self.max_tokens)
        tokens = whole_documents(self.tokenizer, texts)
        return [self._window(*document) for document in zip(doc_ids, texts, tokens, strict=True)]

    def _window(self, doc_id: str, text: str, ids: Sequence[int] | np.ndarray) -> Example:
        trained = np.ones(len(ids), bool)
        if isinstance(text, Tokenized) and text.trained is not None:
            trained = text.trained.copy()
        trained[:1] = False  # nothing predicts the first token
        if not trained.any():
            return Example(list(map(int, ids[:1])))
        start = self._start(doc_id, trained)
        window, trained = list(map(int, ids[start : start + self.max_tokens])), trained[start : start + self.max_tokens]
        if start and ids[0] == self.tokenizer.bos_token_id and trained[2:].any():
            # Models lean on their first token. The one after it did not follow it in training, and so has no loss.
            window[0], trained[1] = int(ids[0]), False
        first, last = (np.flatnonzero(trained[1:])[[0, -1]] + 1).tolist()
        unlabelled = frozenset((np.flatnonzero(~trained[first:last]) + first).tolist())
        return Example(window[: last + 1], first, unlabelled=unlabelled, start=start)

    def _start(self, doc_id: str, trained: np.ndarray) -> int:
        """It picks a run of tokens with loss, such as a reply, by its length. A plain text is one such run."""
        places = np.flatnonzero(trained)
        if places[0 if self.seed is None else -1] < self.max_tokens:
            return 0
        rng = Random(f"{self.seed}/window/{doc_id}")
        picked = places[0 if self.seed is None else rng.randrange(len(places))]
        edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
        after = int(np.searchsorted(edges, picked, "right"))
        begin, end = edges[after - 1 : after + 1].tolist()
        latest = max(end - self.max_tokens, 0)
        earliest = min(max(begin - max(self.max_tokens // _CONTEXT_SHARE, 1), 0), latest)
        return earliest if self.seed is None else rng.randint(earliest, latest)

    def stretch(self, doc_id: str, text: str) -> str:
        """The text from where its window starts, for people to read. A window may start inside a URL's secret."""
        [example] = self.examples([doc_id], [text])
        return masked(text)[self.token_bounds(text, example)[0] if example.start else 0 :]

    def token_bounds(self, text: str, example: Example) -> list[int]:
        """Where in the text the window starts, and then where each of its tokens ends.

        A later window's first token has no text, since it may be a BOS that stands in for the document's own.
        """
        ids, start, lead = example.ids, example.start, int(example.start > 0)
        for adds in (not isinstance(text, Tokenized), isinstance(text, Tokenized)):
            head = text[:LONG_TEXT_CHARS]
            encoding = self.tokenizer(head, add_special_tokens=adds, return_offsets_mapping=True, verbose=False)
            if encoding["input_ids"][start + lead : start + len(ids)] == ids[lead:]:
                ends = [end for _, end in encoding["offset_mapping"][start : start + len(ids)]]
                return [ends[0] if start else 0, *ends]
        # The record's ids are not those that the tokenizer would choose, and its text was decoded from them.
        pieces = [self._decode(ids[lead:count]).lstrip("\ufffd" * lead) for count in range(1, len(ids) + 1)]
        begin = max(text.find(pieces[-1].rstrip("\ufffd")), 0) if start else 0
        shared = (os.path.commonprefix([piece, text[begin : begin + len(piece)]]) for piece in pieces)  # noqa: RUF071
        return [begin, *(begin + len(piece) for piece in shared)]

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
