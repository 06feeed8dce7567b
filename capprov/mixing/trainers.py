"""The formats of training data: how each stores a record, and what its trainer must be told to read the files."""

import json
import math
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import yaml
from numpy.typing import NDArray

from capprov.files.records.json_lines import as_line
from capprov.files.tokenized import Tokenized
from capprov.messages import CapprovError, console, suggest
from capprov.models.tokens import whole_documents
from capprov.schemas import Row
from capprov.schemas.corpus import Record
from capprov.study.taxonomy import CLASSIFIER_ORDER

SEQUENCE_LENGTH = 4096
MERGED = "merged.regions"
"""The file of the regions that are too small for their own. No slug has a dot."""
_FEWEST_SEQUENCES = 32
"""In a file, so that rounding it to whole sequences moves its share by less than 2% of itself."""
_LEVANTER_BLOCK = 2**16 - 1
"""The most that it takes. It draws the same number of sequences from a file for each block."""
_MEGATRON_TYPES = {"uint16": 8, "int32": 4}
Encoded = tuple[bytes, int]
"""A record's bytes, and its tokens."""


def file_name(row: Row, position: int) -> str:
    """A region's file name. It is safe in a path, a shell and YAML, and no loader takes it for a hidden file."""
    slugs = [row[axis] for axis in ("topic", "format") if row[axis] is not None]
    plain = all(re.fullmatch(r"[a-z0-9][a-z0-9_]{0,80}", slug) for slug in slugs)
    return ("-".join(slugs) or "no.bin") if plain else f"region.{position + 1}"


def to_merge(tokens: NDArray, sequence_length: int) -> NDArray:
    """Marks the smallest regions, until each other one and their common file are large enough to stand alone."""
    least = _FEWEST_SEQUENCES * max(sequence_length, tokens.sum() / _LEVANTER_BLOCK)
    order, merged = np.argsort(tokens, kind="stable"), np.zeros(len(tokens), bool)
    before = tokens[order].cumsum() - tokens[order]
    merged[order] = (tokens[order] < least) | ((before > 0) & (before < least))
    return merged


@dataclass
class Lines:
    """JSONL, with each record as it was read."""

    load_tokenizer: Callable[[], Any]
    text_field: str
    structured: bool
    """Whether the corpus has chats or token ids."""
    length: int
    """The tokens in one of the trainer's sequences."""
    budget: int
    cuts: ClassVar[bool] = False
    """Whether a record may lose its end, so that a region gets its tokens exactly."""
    extra_tokens: ClassVar[int] = 0
    """What a file needs beyond whole sequences."""

    def encode(self, records: Sequence[Record], token_counts: Iterable[int]) -> Iterable[Encoded]:
        """`token_counts` are the corpus manifest's."""
        return zip((as_line(record.fields) for record in records), token_counts, strict=True)

    def write(self, stem: Path, pieces: Iterable[Encoded]) -> None:
        """Each piece comes with the number of tokens to keep of it."""
        with open(f"{stem}.jsonl", "wb") as file:
            file.writelines(line for line, _ in pieces)


class Trainer(Lines, ABC):
    masked = False
    """Whether any record so far has tokens without loss."""

    def describe(self, files: Mapping[Path, int]) -> tuple[str, str]:
        """The configuration that serves each sequence once, given each file's tokens, and what else must be set."""
        # A trainer that tokenises for itself has a few more tokens than were counted, so the nearest number will do.
        slack = -self.extra_tokens if self.cuts else self.length // 2
        sequences = {stem: max((tokens + slack) // self.length, 1) for stem, tokens in files.items()}
        total = sum(sequences.values())
        return self._describe({stem: own / total for stem, own in sequences.items()}, files, total)

    @abstractmethod
    def _describe(self, weights: dict[Path, float], files: Mapping[Path, int], sequences: int) -> tuple[str, str]: ...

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


class Levanter(Trainer):
    """It reads one plain text field, or token ids and weights, so a record that lacks them gains them."""

    def encode(self, records: Sequence[Record], token_counts: Iterable[int]) -> Iterable[Encoded]:
        if not self.structured:
            lines = (as_line(record.fields | {self.text_field: record.texts[0]}) for record in records)
            yield from zip(lines, token_counts, strict=True)
            return
        for record, tokens in zip(records, self._tokens(records), strict=True):
            weights = np.roll(tokens >= 0, -1).astype(int)  # its weight at a position is that of the next token
            added = {"levanter_ids": _ids(tokens).tolist(), "levanter_weights": weights.tolist()}
            yield as_line(record.fields | added), len(tokens)

    def _describe(self, weights: dict[Path, float], files: Mapping[Path, int], sequences: int) -> tuple[str, str]:
        """Gives keys of an `LmDataConfig`."""
        tokens = {"type": "prebuilt", "input_ids_key": "levanter_ids", "loss_weights_key": "levanter_weights"}
        form = tokens if self.structured else {"type": "text", "text_key": self.text_field}
        sources = {stem.name: {"type": "url", "train_urls": [f"{stem}.jsonl"]} for stem in files}
        data = {
            "components": {name: {"source": source, "format": dict(form)} for name, source in sources.items()},
            "train_weights": {stem.name: weight for stem, weight in weights.items()},
            "mixture_block_size": min(sequences, _LEVANTER_BLOCK),
        }
        advice = (
            f"Put these keys under Levanter's `data`, set train_seq_len: {self.length}, and make "
            f"trainer.num_train_steps times trainer.train_batch_size {sequences}."
        )
        return yaml.safe_dump(data, sort_keys=False), advice


class OlmoCore(Trainer):
    """It reads bare token ids, with no header, in the narrowest type that holds the vocabulary."""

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

    def _describe(self, weights: dict[Path, float], files: Mapping[Path, int], sequences: int) -> tuple[str, str]:
        """Gives a `SourceMixtureList`, which refuses a source that is short of the request by rounding."""
        listed = [
            {"source_name": stem.name, "target_ratio": weight, "paths": [f"{stem}.npy"]}
            | {"max_repetition_ratio": max(math.ceil(100 * self.budget * weight / files[stem]) / 100, 1.0)}
            for stem, weight in weights.items()
        ]
        tokens, folder = sequences * self.length, next(iter(files)).parent
        advice = f"Give OLMo-core requested_tokens={tokens}, sequence_length={self.length} and dtype={self.type.name}."
        if self.masked:
            advice += (
                " Some tokens carry no loss, and its source mixtures take no masks. To keep them, read the folder as "
                f"it is: paths={[f'{folder}/*.npy']}, label_mask_paths={[f'{folder}/*.mask']} and expand_glob=True."
            )
        return yaml.safe_dump({"sources": listed}, sort_keys=False), advice


class Megatron(OlmoCore):
    """It reads the same ids from a `.bin`, and where each record starts from an `.idx`."""

    extra_tokens = 1  # its last sequence needs a next token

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

    def _describe(self, weights: dict[Path, float], files: Mapping[Path, int], sequences: int) -> tuple[str, str]:
        if re.search(r"\s", folder := str(next(iter(files)).parent)):
            raise CapprovError(f"Megatron-LM splits a blend at spaces, so it cannot read from {folder!r}")
        advice = (
            f"Give Megatron-LM --seq-length {self.length} --train-samples {sequences} --train-data-path and this "
            "blend. Do not use --data-path, whose --split takes documents out and hangs on a file that has few."
        )
        if self.masked:
            advice += " Its files hold no loss masks, so it will train on prompts too. The other formats keep them."
        return " ".join(f"{weight!r} {stem}" for stem, weight in weights.items()) + "\n", advice


def weborganizer(rows: Sequence[Row]) -> str:
    """A `--ref_distribution`. A domain is a class id of its classifiers, or the topic's and the format's."""
    entries = []
    for row in (row for row in rows if row["weight"] > 0):
        labels = [(axis, row[axis]) for axis in CLASSIFIER_ORDER if row[axis] not in (None, "all")]
        for axis, slug in labels:
            if slug not in CLASSIFIER_ORDER[axis]:
                raise CapprovError(f"WebOrganizer has no {axis} {slug!r}. Choose another --format.")
        ids = [CLASSIFIER_ORDER[axis].index(slug) for axis, slug in labels]
        if ids:
            entries.append((ids if len(ids) > 1 else ids[0], row["weight"]))
        else:
            console.print(f"note: WebOrganizer has no domain for unlabelled documents, so their {row['weight']:.1%} "
                          "is spread over the rest.")  # fmt: skip
    total = sum(weight for _, weight in entries)
    return json.dumps([{"domain": domain, "weight": weight / total} for domain, weight in entries], indent=1) + "\n"


FORMATS = {"csv": Lines, "olmo-core": OlmoCore, "megatron": Megatron, "levanter": Levanter, "weborganizer": Lines}


def format_named(name: str) -> str:
    """It also takes the trainers' own spellings, such as `Megatron-LM`."""
    if (format := name.lower().replace("_", "-").removesuffix("-lm")) not in FORMATS:
        raise CapprovError(f"unknown format {name!r}. {suggest(name, FORMATS)}")
    return format
