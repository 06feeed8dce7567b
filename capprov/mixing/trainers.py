"""Which regions share a file, and what each trainer must be told to read the files."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray

from capprov.messages import CapprovError, console
from capprov.mixing.forms import LEVANTER_IDS, LEVANTER_WEIGHTS, IndexedTokens, LevanterLines, Lines, TokenArrays
from capprov.schemas import Row
from capprov.study.taxonomy import CLASSIFIER_ORDER

SEQUENCE_LENGTH = 4096
MERGED = "merged.regions"
"""The file of the regions that are too small for their own. No slug has a dot."""
_FEWEST_SEQUENCES = 32
"""In a file, so that rounding it to whole sequences moves its share by less than 2% of itself."""
_LEVANTER_BLOCK = 2**16 - 1
"""The most that it takes. It draws the same number of sequences from a file for each block."""


@dataclass(frozen=True)
class Source:
    """One file of a mixture."""

    stem: Path
    tokens: int
    sequences: int


@dataclass(frozen=True)
class Blend:
    sources: Sequence[Source]
    sequence_length: int
    budget: int
    form: Lines

    @property
    def sequences(self) -> int:
        return sum(source.sequences for source in self.sources)

    def weight(self, source: Source) -> float:
        """At these weights a trainer serves each sequence of each file once. The files hold the repeats."""
        return source.sequences / self.sequences


def file_name(row: Row, position: int) -> str:
    """Of a region. It is safe in a path, a shell and YAML, and no loader takes it for a hidden file."""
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


def olmo_core(blend: Blend) -> tuple[str, str]:
    """A `SourceMixtureList`. It refuses a source that is short of the request, as one rounded down may be."""
    listed = [
        {
            "source_name": source.stem.name,
            "target_ratio": blend.weight(source),
            "paths": [f"{source.stem}.npy"],
            "max_repetition_ratio": max(
                math.ceil(100 * blend.budget * blend.weight(source) / source.tokens) / 100, 1.0
            ),
        }
        for source in blend.sources
    ]
    assert isinstance(blend.form, TokenArrays)
    advice = (
        f"Give OLMo-core requested_tokens={blend.sequences * blend.sequence_length}, "
        f"sequence_length={blend.sequence_length} and dtype={blend.form.type.name}."
    )
    if blend.form.masked:
        folder = blend.sources[0].stem.parent
        advice += (
            " Some tokens carry no loss, and its source mixtures take no masks. To keep them, read the folder as it "
            f"is: paths={[f'{folder}/*.npy']}, label_mask_paths={[f'{folder}/*.mask']} and expand_glob=True."
        )
    return yaml.safe_dump({"sources": listed}, sort_keys=False), advice


def megatron(blend: Blend) -> tuple[str, str]:
    if re.search(r"\s", folder := str(blend.sources[0].stem.parent)):
        raise CapprovError(f"Megatron-LM splits a blend at spaces, so it cannot read from {folder!r}")
    advice = (
        f"Give Megatron-LM --seq-length {blend.sequence_length} --train-samples {blend.sequences} --train-data-path "
        "and this blend. Do not use --data-path, whose --split takes documents out and hangs on a file that has few."
    )
    if blend.form.masked:
        advice += " Its files hold no loss masks, so it will train on prompts too. The other formats keep the masks."
    return " ".join(f"{blend.weight(source)!r} {source.stem}" for source in blend.sources) + "\n", advice


def levanter(blend: Blend) -> tuple[str, str]:
    """Keys of an `LmDataConfig`."""

    def component(source: Source) -> Row:
        form = {"type": "text", "text_key": blend.form.text_field}
        if blend.form.structured:
            form = {"type": "prebuilt", "input_ids_key": LEVANTER_IDS, "loss_weights_key": LEVANTER_WEIGHTS}
        return {"source": {"type": "url", "train_urls": [f"{source.stem}.jsonl"]}, "format": form}

    data = {
        "components": {source.stem.name: component(source) for source in blend.sources},
        "train_weights": {source.stem.name: blend.weight(source) for source in blend.sources},
        "mixture_block_size": min(blend.sequences, _LEVANTER_BLOCK),
    }
    advice = (
        f"Put these keys under Levanter's `data`, set train_seq_len: {blend.sequence_length}, and make "
        f"trainer.num_train_steps times trainer.train_batch_size {blend.sequences}."
    )
    return yaml.safe_dump(data, sort_keys=False), advice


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


@dataclass(frozen=True)
class Trainer:
    describe: Callable[[Blend], tuple[str, str]]
    """Gives its configuration, and what else it must be told."""
    form: type[Lines]
    extra_tokens: int = 0
    """What a file needs beyond whole sequences."""


TRAINERS = {
    "olmo-core": Trainer(olmo_core, TokenArrays),
    "megatron": Trainer(megatron, IndexedTokens, extra_tokens=1),  # its last sequence needs a next token
    "levanter": Trainer(levanter, LevanterLines),
}
