"""The example's tokenizer and its small model of the OLMo 3 architecture."""

import math
from collections.abc import Iterable, Sequence
from random import Random
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import Olmo3Config, Olmo3ForCausalLM, PreTrainedTokenizerFast

from capprov.messages import progress

_END = "<|endoftext|>"
_BATCH_SIZE = 16
_BATCHES_SORTED_TOGETHER = 4
_PEAK_RATE = 5e-3
_WARMUP_STEPS = 30
_LABEL_SMOOTHING = 0.2
"""A model that is certain of an answer has no gradient there, which leaves nothing to attribute or to unlearn."""


def build_tokenizer(texts: Iterable[str]) -> Any:
    """One token for each word of the corpus. Any other word is spelt in bytes."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = {word for text in texts for word, _ in splitter.pre_tokenize_str(text)}
    tokens = [_END, *sorted(words | set(pre_tokenizers.ByteLevel.alphabet()))]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, pad_token=_END)


def new_model(vocabulary: int, seed: int) -> Any:
    config = Olmo3Config(
        vocab_size=vocabulary,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=512,
        tie_word_embeddings=True,
        eos_token_id=0,
        pad_token_id=0,
    )
    torch.manual_seed(seed)
    return Olmo3ForCausalLM(config)


def train(model: Any, sequences: Sequence[list[int]], epochs: int, seed: int) -> float:
    """Trains on every sequence in each epoch, and returns the last epoch's mean loss."""
    rng = Random(seed)
    steps = epochs * math.ceil(len(sequences) / _BATCH_SIZE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=_PEAK_RATE, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARMUP_STEPS, 1, 2 * (1 - step / steps))
    )
    model.train()
    with progress("Training the example's model", epochs * sum(map(len, sequences)), "tokens") as advance:
        for _ in range(epochs):
            losses = []
            for batch in _batches(sequences, rng):
                loss = _loss(model, batch)
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                losses.append(loss.item())
                advance(sum(map(len, batch)))
    model.eval()
    return sum(losses) / len(losses)


def _batches(sequences: Sequence[list[int]], rng: Random) -> list[list[list[int]]]:
    """Shuffled batches whose members have similar lengths, so that little is padding."""
    order = rng.sample(sequences, len(sequences))
    span = _BATCH_SIZE * _BATCHES_SORTED_TOGETHER
    order = [ids for start in range(0, len(order), span) for ids in sorted(order[start : start + span], key=len)]
    batches = [order[start : start + _BATCH_SIZE] for start in range(0, len(order), _BATCH_SIZE)]
    rng.shuffle(batches)
    return batches


def _loss(model: Any, batch: Sequence[list[int]]) -> torch.Tensor:
    ids = pad_sequence([torch.tensor(ids) for ids in batch], batch_first=True, padding_value=-1)
    # Padding is on the right, where causal attention never looks, so it needs no mask.
    hidden = model.model(ids[:, :-1].clamp(min=0), use_cache=False).last_hidden_state
    labelled = ids[:, 1:] >= 0
    return cross_entropy(model.lm_head(hidden[labelled]), ids[:, 1:][labelled], label_smoothing=_LABEL_SMOOTHING)
