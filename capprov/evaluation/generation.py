"""Seeded sampling whose random draws do not depend on what else is in the batch."""

import random
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import torch
from transformers import TopPLogitsWarper

from capprov.evaluation.likelihood import cache_argument, default_batch_tokens, follows_masks, prefix_cache
from capprov.messages import Advance
from capprov.models.batching import batches_by_length
from capprov.models.loading import any_length_attention
from capprov.models.memory import forward_bytes, shrinking, tokens_that_fit, upload
from capprov.models.parts import require_known_tokens
from capprov.models.rotary import short_length

STOPS = ("Question:", "</s>", "<|im_end|>", "\n\n")
"""The texts at which OLMES ends a solution."""
_CACHE_PER_BATCH_TOKEN = 8
"""Decoding keeps keys and values but no activations, so a batch may hold this many times `batch_tokens`."""
_MOST_CACHED_TOKENS = 2**17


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
@any_length_attention()
def generate(
    model: Any,
    tokenizer: Any,
    prompts: dict[str, list[int]],
    sampling: Sampling,
    batch_tokens: int | None = None,
    advance: Advance = lambda _: None,
) -> dict[str, list[str]]:
    """`sampling.repeats` texts for each prompt. A prompt's key seeds its draws. Batches shrink if memory runs out."""
    for key, ids in prompts.items():
        require_known_tokens(model, ids, f"the item {key}")
    repeats = sampling.repeats if sampling.temperature else 1
    lengths = {key: len(ids) + sampling.max_new_tokens for key, ids in prompts.items()}
    batched = follows_masks(model, max(lengths.values()))
    prefix = commonprefix([ids[:-1] for ids in prompts.values()]) if batched else []  # noqa: RUF071  (no paths)
    cache = prefix_cache(model, prefix) if batched else None
    keeps_cache = batched or _own_cache_agrees(model, next(iter(prompts.values()))[-8:])
    texts: dict[str, list[str]] = {}

    def run(tokens: int) -> None:
        left = {key: length for key, length in lengths.items() if key not in texts}
        for keys in batches_by_length(left, tokens // repeats, longest_first=False):
            samples = [_Sample(random.Random(f"{sampling.seed}/{key}/{n}"), []) for key in keys for n in range(repeats)]
            decoder = _Decoder(model, deepcopy(cache), len(prefix), [prompts[key] for key in keys], keeps_cache)
            _decode(decoder, tokenizer, samples, repeats, sampling)
            del decoder  # or its cache would stay beside the next one
            for i, key in enumerate(keys):
                own = [sample.text or "" for sample in samples[i * repeats : (i + 1) * repeats]]
                texts[key] = own * (sampling.repeats // repeats)
            advance(len(keys))

    shrinking(run, _cached_tokens(model, batch_tokens) if batched else 0)
    return texts


def _cached_tokens(model: Any, batch_tokens: int | None) -> int:
    """A step costs a GPU about the same for one row as for many, so its batches take what memory there is."""
    if batch_tokens or model.device.type == "cpu":
        return (batch_tokens or default_batch_tokens(model)) * _CACHE_PER_BATCH_TOKEN
    config = model.config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = heads * (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
    cached = 2 * config.num_hidden_layers * width * model.dtype.itemsize
    return tokens_that_fit(model.device, cached + forward_bytes(model), _MOST_CACHED_TOKENS)


class _Decoder:
    """Next-token logits for a batch. Padding sits between the cached prefix and each prompt's own tokens.

    Without `cache` there is one prompt, and the model is left to make its own cache, if it has that kind.
    """

    def __init__(self, model: Any, cache: Any, cached: int, prompts: list[list[int]], keeps_cache: bool) -> None:
        self.model, self.cache, self.padded, self.keeps_cache = model, cache, cache is not None, keeps_cache
        width = max(map(len, prompts))
        rows = [ids[:cached] + [0] * (width - len(ids)) + ids[cached:] for ids in prompts]
        masks = [[1] * cached + [0] * (width - len(ids)) + [1] * (len(ids) - cached) for ids in prompts]
        self.ids, self.mask = upload(rows, model.device), upload(masks, model.device)
        self.seen, self.cache_name = cached, cache_argument(model)
        self.short_length = short_length(model.config.to_dict())
        if cached:
            cache.batch_repeat_interleave(len(prompts))

    def logits(self) -> torch.Tensor:
        if self.seen <= self.short_length < self.ids.shape[1] and not self.padded:  # all positions change here
            self.cache, self.seen = None, 0
        inputs = {"input_ids": self.ids[:, self.seen :], "use_cache": self.keeps_cache}
        if self.cache is not None:
            inputs[self.cache_name] = self.cache
        if self.padded:
            positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, self.seen :]
            inputs |= {"attention_mask": self.mask, "position_ids": positions, "logits_to_keep": 1}
        output = self.model(**inputs)
        if self.keeps_cache:
            self.cache = getattr(output, "cache" if hasattr(output, "cache") else self.cache_name, None)
        self.seen = self.ids.shape[1] if self.cache is not None else 0
        return output.logits[:, -1].float()

    def extend(self, rows: list[int], tokens: list[int]) -> None:
        """Continues these rows, which may repeat, each with its token."""
        index = upload(rows, self.ids.device)
        if self.cache is not None and rows != list(range(len(self.ids))):
            self.cache.reorder_cache(index)
        new = upload(tokens, self.ids.device)[:, None]
        self.ids = torch.cat([self.ids[index], new], dim=1)
        self.mask = torch.cat([self.mask[index], torch.ones_like(new)], dim=1)


def _own_cache_agrees(model: Any, ids: list[int]) -> bool:
    """Some families' caches fail, or give other logits once a prompt's row is repeated. They go without."""

    def logits(keeps_cache: bool) -> torch.Tensor:
        decoder = _Decoder(model, None, 0, [ids], keeps_cache)
        for rows in ([0, 0], [1, 0]):
            decoder.logits()
            decoder.extend(rows, [ids[0], ids[-1]])
        return decoder.logits()

    expected = logits(False)
    try:
        error = (logits(True) - expected).std() / expected.std()
    except Exception:  # a family's own code may raise anything
        return False
    return bool(error < (1e-2 if model.dtype == torch.float32 else 0.2))


def _decode(decoder: _Decoder, tokenizer: Any, samples: list[_Sample], repeats: int, sampling: Sampling) -> None:
    declared = getattr(decoder.model.generation_config, "eos_token_id", None)
    ends = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
    running = [(i // repeats, sample) for i, sample in enumerate(samples)]  # an item's samples share its prompt's row
    while running:
        logits = decoder.logits()[upload([row for row, _ in running], decoder.ids.device)]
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
    levels = upload(torch.tensor(uniforms, dtype=torch.float64), logits.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, levels, right=True)[:, 0].clamp(max=logits.shape[1] - 1).tolist()
