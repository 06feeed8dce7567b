"""Seeded sampling whose random draws do not depend on what else is in the batch."""

import random
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from inspect import signature
from itertools import takewhile
from typing import Any

import torch
from transformers import TopPLogitsWarper

from capprov.evaluation.likelihood import follows_masks, prefix_cache
from capprov.messages import Advance
from capprov.models.batching import batches_by_length

STOPS = ("Question:", "</s>", "<|im_end|>", "\n\n")
"""Those of OLMES."""
_CACHE_PER_BATCH_TOKEN = 8
"""Decoding keeps keys and values but no activations, so a batch may hold this many times `batch_tokens`."""


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    repeats: int = 1
    seed: int = 0
    stops: tuple[str, ...] = STOPS


@dataclass
class _Sample:
    draws: random.Random
    tokens: list[int]
    text: str | None = None
    """Set when it is finished."""


@torch.no_grad()
def generate(
    model: Any,
    tokenizer: Any,
    prompts: dict[str, list[int]],
    sampling: Sampling,
    batch_tokens: int,
    advance: Advance = lambda _: None,
) -> dict[str, list[str]]:
    """`sampling.repeats` texts for each prompt. A prompt's key seeds its draws."""
    repeats = sampling.repeats if sampling.temperature else 1
    lengths = {key: len(ids) + sampling.max_new_tokens for key, ids in prompts.items()}
    batched = follows_masks(model, max(lengths.values()))
    prefix = _common_start([ids[:-1] for ids in prompts.values()]) if batched else []
    cache = prefix_cache(model, prefix) if batched else None
    texts = {}
    budget = batch_tokens * _CACHE_PER_BATCH_TOKEN // repeats if batched else 0
    for keys in batches_by_length(lengths, budget, longest_first=False):
        samples = [_Sample(random.Random(f"{sampling.seed}/{key}/{n}"), []) for key in keys for n in range(repeats)]
        decoder = _Decoder(model, deepcopy(cache), len(prefix), [prompts[key] for key in keys])
        _decode(decoder, tokenizer, samples, repeats, sampling)
        for i, key in enumerate(keys):
            own = [sample.text or "" for sample in samples[i * repeats : (i + 1) * repeats]]
            texts[key] = own * (sampling.repeats // repeats)
        advance(len(keys))
    return texts


def _common_start(sequences: list[list[int]]) -> list[int]:
    pairs = zip(min(sequences), max(sequences), strict=False)
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


class _Decoder:
    """Next-token logits for a batch. Padding sits between the cached prefix and each prompt's own tokens.

    Without `cache` there is one prompt, and the model is left to make its own cache, if it has that kind.
    """

    def __init__(self, model: Any, cache: Any, cached: int, prompts: list[list[int]]) -> None:
        self.model, self.cache, self.padded = model, cache, cache is not None
        width = max(map(len, prompts))
        rows = [ids[:cached] + [0] * (width - len(ids)) + ids[cached:] for ids in prompts]
        masks = [[1] * cached + [0] * (width - len(ids)) + [1] * (len(ids) - cached) for ids in prompts]
        self.ids, self.mask = torch.tensor(rows, device=model.device), torch.tensor(masks, device=model.device)
        self.seen = cached
        core = model.get_base_model() if hasattr(model, "get_base_model") else model
        older = "past_key_values" in signature(core.forward).parameters  # as a model's own code may still have it
        self.cache_name = "past_key_values" if older else "cache"
        if cached:
            cache.batch_repeat_interleave(len(prompts))

    def logits(self) -> torch.Tensor:
        inputs = {"input_ids": self.ids[:, self.seen :], "use_cache": True}
        if self.cache is not None:
            inputs[self.cache_name] = self.cache
        if self.padded:
            positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, self.seen :]
            inputs |= {"attention_mask": self.mask, "position_ids": positions, "logits_to_keep": 1}
        output = self.model(**inputs)
        self.cache = getattr(output, "cache", None)
        self.seen = self.ids.shape[1] if self.cache is not None else 0
        return output.logits[:, -1].float()

    def extend(self, rows: list[int], tokens: list[int]) -> None:
        """Continues these rows, which may repeat, each with its token."""
        index = torch.tensor(rows, device=self.ids.device)
        if self.cache is not None and rows != list(range(len(self.ids))):
            self.cache.reorder_cache(index)
        new = torch.tensor(tokens, device=self.ids.device)[:, None]
        self.ids = torch.cat([self.ids[index], new], dim=1)
        self.mask = torch.cat([self.mask[index], torch.ones_like(new)], dim=1)


def _decode(decoder: _Decoder, tokenizer: Any, samples: list[_Sample], repeats: int, sampling: Sampling) -> None:
    declared = getattr(decoder.model.generation_config, "eos_token_id", None)
    ends = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
    running = [(i // repeats, sample) for i, sample in enumerate(samples)]  # an item's samples share its prompt's row
    while running:
        logits = decoder.logits()[[row for row, _ in running]]
        tokens = _pick(logits, [sample.draws.random() for _, sample in running], sampling)
        for (_, sample), token in zip(running, tokens, strict=True):
            if token not in ends:
                sample.tokens.append(token)
            text = tokenizer.decode(sample.tokens)
            stops = [text.index(stop) for stop in sampling.stops if stop in text]
            if stops or token in ends or len(sample.tokens) >= sampling.max_new_tokens:
                sample.text = text[: min(stops, default=len(text))]
        left = [(row, sample) for row, sample in running if sample.text is None]
        if left:
            decoder.extend([row for row, _ in left], [sample.tokens[-1] for _, sample in left])
        running = [(row, sample) for row, (_, sample) in enumerate(left)]


def _pick(logits: torch.Tensor, uniforms: Sequence[float], sampling: Sampling) -> list[int]:
    if not sampling.temperature:
        return logits.argmax(-1).tolist()
    kept = TopPLogitsWarper(sampling.top_p)(None, logits / sampling.temperature)
    cumulative = kept.softmax(-1).double().cumsum(-1)
    levels = torch.tensor(uniforms, dtype=torch.float64, device=logits.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, levels, right=True)[:, 0].clamp(max=logits.shape[1] - 1).tolist()
