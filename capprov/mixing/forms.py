"""The kinds of file that hold training data. Each turns a record into bytes, and a run of those into a file."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from capprov.files.records.json_lines import as_line
from capprov.files.tokenized import Tokenized
from capprov.messages import CapprovError
from capprov.models.tokens import whole_documents
from capprov.schemas.corpus import Record

LEVANTER_IDS, LEVANTER_WEIGHTS = "levanter_ids", "levanter_weights"
_MEGATRON_TYPES = {"uint16": 8, "int32": 4}
Encoded = tuple[bytes, int]
"""A record's bytes, and its tokens."""


@dataclass
class Lines:
    """JSONL, with each record as it was read."""

    load_tokenizer: Callable[[], Any]
    text_field: str
    structured: bool
    """Whether the corpus has chats or token ids."""
    masked: bool = False
    """Whether any record so far has tokens without loss."""
    cuts: ClassVar[bool] = False
    """Whether a record may lose its end, so that a region gets its tokens exactly."""

    def encode(self, records: Sequence[Record], token_counts: Iterable[int]) -> Iterable[Encoded]:
        """`token_counts` are the corpus manifest's."""
        return zip((as_line(record.fields) for record in records), token_counts, strict=True)

    def write(self, stem: Path, pieces: Iterable[Encoded]) -> None:
        """Each piece comes with the number of tokens to keep of it."""
        with open(f"{stem}.jsonl", "wb") as file:
            file.writelines(line for line, _ in pieces)

    def _tokens(self, records: Sequence[Record]) -> Iterator[NDArray]:
        """Each document ends in the end-of-text token. A token without loss is stored with its bits flipped."""
        tokenizer = self.load_tokenizer()
        if (end := tokenizer.eos_token_id) is None:
            raise CapprovError("the model's tokenizer has no end-of-text token to put between documents")
        encoded = whole_documents(tokenizer, [text for record in records for text in record.texts])
        for record in records:
            pieces = []
            for text in record.texts:
                ids = np.asarray(next(encoded), np.int32)
                ending = np.array([] if end in ids[-1:] else [end], np.int32)
                if isinstance(text, Tokenized) and text.trained is not None:
                    self.masked, ids, ending = True, np.where(text.trained, ids, ~ids), ~ending
                pieces += [ids, ending]
            yield np.concatenate(pieces)


def _ids(tokens: NDArray) -> NDArray:
    return np.where(tokens < 0, ~tokens, tokens)


class LevanterLines(Lines):
    """Levanter reads one plain text field, or token ids and weights, so a record that lacks them gains them."""

    def encode(self, records: Sequence[Record], token_counts: Iterable[int]) -> Iterable[Encoded]:
        if not self.structured:
            lines = (as_line(record.fields | {self.text_field: record.texts[0]}) for record in records)
            yield from zip(lines, token_counts, strict=True)
            return
        for record, tokens in zip(records, self._tokens(records), strict=True):
            weights = np.roll(tokens >= 0, -1).astype(int)  # its weight at a position is that of the next token
            added = {LEVANTER_IDS: _ids(tokens).tolist(), LEVANTER_WEIGHTS: weights.tolist()}
            yield as_line(record.fields | added), len(tokens)


class TokenArrays(Lines):
    """OLMo-core's: bare token ids, with no header, in the narrowest type that holds the vocabulary."""

    cuts = True

    @property
    def type(self) -> np.dtype[Any]:
        return np.min_scalar_type(len(self.load_tokenizer()) - 1)

    def encode(self, records: Sequence[Record], token_counts: Iterable[int]) -> Iterable[Encoded]:
        return ((tokens.tobytes(), len(tokens)) for tokens in self._tokens(records))

    def _kept(self, piece: Encoded) -> NDArray:
        """A record that is cut still ends in the end-of-text token."""
        tokens = np.frombuffer(piece[0], np.int32)
        return np.append(tokens[: piece[1] - 1], tokens[-1])

    def write(self, stem: Path, pieces: Iterable[Encoded]) -> None:
        kind = self.type
        with ExitStack() as stack:
            file = stack.enter_context(open(f"{stem}.npy", "wb"))
            masks = stack.enter_context(open(f"{stem}.mask", "wb")) if self.masked else None
            for tokens in map(self._kept, pieces):
                file.write(_ids(tokens).astype(kind).tobytes())
                if masks:
                    masks.write((tokens >= 0).tobytes())


class IndexedTokens(TokenArrays):
    """Megatron-LM's `.bin` and `.idx`, with one sequence for each record."""

    @property
    def type(self) -> np.dtype[Any]:
        return np.dtype("uint16" if len(self.load_tokenizer()) <= 2**16 else "int32")

    def write(self, stem: Path, pieces: Iterable[Encoded]) -> None:
        kind = self.type
        with open(f"{stem}.bin", "wb") as file:
            sizes = np.array([file.write(_ids(self._kept(piece)).astype(kind).tobytes()) for piece in pieces], "<i8")
        count = len(sizes)
        arrays = (sizes // kind.itemsize).astype("<i4"), sizes.cumsum() - sizes, np.arange(count + 1, dtype="<i8")
        with open(f"{stem}.idx", "wb") as file:
            file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, _MEGATRON_TYPES[kind.name], count, count + 1))
            file.writelines(array.tobytes() for array in arrays)
