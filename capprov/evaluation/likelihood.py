"""Log-likelihoods of many token sequences, computing every shared beginning once.

The few-shot prefix is run once and kept as a key-value cache. What follows it is laid out as a tree in one unpadded
row, where each token attends to its ancestors only. An item's choices thus share its question, all its letters come
from one position, and the output head runs only where a token is scored.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from capprov.messages import Advance
from capprov.models.batching import batches_by_length
from capprov.models.tokens import Example

TREE_ARCHITECTURES = frozenset(
    {"olmo", "olmo2", "olmo3", "llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma", "gemma2", "gemma3_text",
     "gpt_neox", "gpt2"}
)  # fmt: skip
"""Tested to follow a given mask and positions. ALiBi or a recurrent layer would ignore them without an error."""
_Readers = dict[tuple[int, ...], list[int]]
"""Each input, and the examples that are read off it. Choices of one token share theirs."""


@dataclass(frozen=True)
class Likelihood:
    total: float
    greedy: bool
    """Every scored token is the model's first choice."""


def follows_masks(model: Any, length: int) -> bool:
    """Whether a mask and positions of our own say all there is to say about sequences of this length."""
    config = model.config
    window = getattr(config, "sliding_window", None)
    return (
        config.model_type in TREE_ARCHITECTURES
        and config._attn_implementation in ("sdpa", "eager")
        and (not window or length <= window)
    )


def default_batch_tokens(model: Any) -> int:
    """Attention over a row is quadratic in its length, so on a CPU short rows are the faster."""
    return 4096 if model.device.type == "cuda" else 384


def prefix_cache(model: Any, ids: Sequence[int]) -> Any:
    cache = DynamicCache()
    if ids:
        model(torch.tensor([ids], device=model.device), cache=cache, use_cache=True, logits_to_keep=1)
    return cache


@dataclass
class _Tree:
    """Sequences merged along their common beginnings. Nodes are in depth-first order if sequences come sorted."""

    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    last_descendants: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """The nodes of each sequence, by its index."""
    _path: list[int] = field(default_factory=list)

    def shared(self, ids: list[int]) -> int:
        pairs = enumerate(zip(self._path, ids, strict=False))
        return next((i for i, (node, token) in pairs if self.tokens[node] != token), min(len(self._path), len(ids)))

    def add(self, index: int, ids: list[int]) -> None:
        shared, start = self.shared(ids), len(self.tokens)
        self.tokens += ids[shared:]
        self.depths += range(shared, len(ids))
        self.last_descendants += range(start, len(self.tokens))
        self._path = self.paths[index] = self._path[:shared] + list(range(start, len(self.tokens)))
        for node in self._path:
            self.last_descendants[node] = max(self.last_descendants[node], self._path[-1])


def _grow_trees(inputs: dict[int, list[int]], batch_tokens: int) -> Iterator[_Tree]:
    tree = _Tree()
    for index in sorted(inputs, key=inputs.__getitem__):
        ids = inputs[index]
        shared = tree.shared(ids)
        added = len(ids) - shared
        # Closing a tree inside an item would repeat its question, so a branch may overrun the budget a little.
        budget = batch_tokens if shared <= added else max(batch_tokens, len(ids)) * 3 // 2
        if tree.tokens and added and len(tree.tokens) + added > budget:
            yield tree
            tree = _Tree()
        tree.add(index, ids)
    if tree.tokens:
        yield tree


class Scorer:
    """Scores sequences under one model. Those that begin with `prefix` reuse a single pass over it."""

    def __init__(self, model: Any, prefix: Sequence[int] = ()) -> None:
        self.model, self.prefix = model, list(prefix)

    @torch.no_grad()
    def score(
        self, examples: Sequence[Example], batch_tokens: int, advance: Advance = lambda _: None
    ) -> list[Likelihood]:
        by_start: dict[int, dict[int, list[int]]] = {}
        plain: _Readers = {}
        size = len(self.prefix)
        for i, example in enumerate(examples):
            if follows_masks(self.model, len(example.ids)):
                start = size if example.first_label > size and example.ids[:size] == self.prefix else 0
                by_start.setdefault(start, {})[i] = example.ids[start:-1]
            else:
                plain.setdefault(tuple(example.ids[:-1]), []).append(i)
        results: dict[int, Likelihood] = {}
        for start, inputs in by_start.items():
            for tree in _grow_trees(inputs, batch_tokens):
                results |= self._score_tree(tree, start, examples)
                advance(len(tree.paths))
        for rows in batches_by_length({ids: len(ids) for ids in sorted(plain)}, batch_tokens, longest_first=False):
            results |= self._score_padded({ids: plain[ids] for ids in rows}, examples)
            advance(sum(len(plain[ids]) for ids in rows))
        return [results[i] for i in range(len(examples))]

    @cached_property
    def _cache(self) -> Any:
        return prefix_cache(self.model, self.prefix)

    def _score_tree(self, tree: _Tree, start: int, examples: Sequence[Example]) -> dict[int, Likelihood]:
        device, size = self.model.device, len(tree.tokens)
        nodes = torch.arange(size, device=device)
        last = torch.tensor(tree.last_descendants, device=device)
        hidden = (nodes[:, None] < nodes) | (nodes[:, None] > last)  # [node, ancestor]
        dtype = self.model.get_input_embeddings().weight.dtype
        mask = torch.zeros(1, 1, size, start + size, dtype=dtype, device=device)
        mask[0, 0, :, start:].masked_fill_(hidden, torch.finfo(dtype).min)

        scored = {i: path[-examples[i].labelled :] for i, path in tree.paths.items()}
        kept = {node: row for row, node in enumerate(sorted({node for path in scored.values() for node in path}))}
        logits = self.model(
            torch.tensor([tree.tokens], device=device),
            attention_mask=mask,
            position_ids=torch.tensor([tree.depths], device=device) + start,
            cache=self._cache if start else None,
            use_cache=bool(start),
            logits_to_keep=torch.tensor(list(kept), device=device),
        ).logits[0]
        if start:
            self._cache.crop(-size)
        return _read_off(logits, {i: [kept[node] for node in path] for i, path in scored.items()}, examples)

    def _score_padded(self, rows: _Readers, examples: Sequence[Example]) -> dict[int, Likelihood]:
        """Works for any causal model: padding on the right cannot reach the tokens before it."""
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(self.model.device)
        results: dict[int, Likelihood] = {}
        for (row, readers), logits in zip(rows.items(), self.model(ids, use_cache=False).logits, strict=True):
            for i in readers:
                labelled = examples[i].labelled
                results |= _read_off(logits[len(row) - labelled : len(row)], {i: list(range(labelled))}, examples)
        return results


def _read_off(logits: torch.Tensor, rows: dict[int, list[int]], examples: Sequence[Example]) -> dict[int, Likelihood]:
    """`logits` is [rows, vocabulary], and `rows[i]` says which of them predict example i's labelled tokens."""
    logits = logits.float()
    at = torch.tensor([row for own in rows.values() for row in own], device=logits.device)
    targets = torch.tensor([t for i in rows for t in examples[i].ids[examples[i].first_label :]], device=logits.device)
    values = (logits[at, targets] - logits.logsumexp(-1)[at]).tolist()
    hits = (logits.argmax(-1)[at] == targets).tolist()
    results, start = {}, 0
    for i, own in rows.items():
        end = start + len(own)
        results[i] = Likelihood(sum(values[start:end]), all(hits[start:end]))
        start = end
    return results
