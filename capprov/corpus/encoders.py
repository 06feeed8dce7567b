"""Loads text encoders, and runs them in batches of similar length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, PreTrainedConfig

from capprov.messages import CapprovError, progress
from capprov.models.batching import batches_by_length
from capprov.models.loading import ModelPin, device, load_tokenizer
from capprov.models.tokens import encode_documents

_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}
_XFORMERS_SWITCHES = ("use_memory_efficient_attention", "unpad_inputs")


def _load(pin: ModelPin, auto_class: Any) -> Any:
    if not pin.trust_remote_code:
        revision = None if pin.is_local else pin.revision
        if auto_class.__name__ in PreTrainedConfig.get_config_dict(pin.name, revision=revision)[0].get("auto_map", {}):
            raise CapprovError(
                f"{pin.name} runs Python code from its repository. Allow it with labels.trust_remote_code: true."
            )
    config = pin.load(AutoConfig)
    for switch in _XFORMERS_SWITCHES:
        if hasattr(config, switch):
            setattr(config, switch, False)
    model, report = pin.load(auto_class, config=config, dtype=torch.float32, output_loading_info=True)
    # Embedding models are often saved without the pooler, which they do not use.
    unused = ("pooler.",) if auto_class.__name__ == "AutoModel" else ()
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise CapprovError(f"{pin.name} is not trained for this use: it has no weights for {missing[0]}")
    if not type(model).__module__.startswith("transformers.models."):
        model = _repair_remote_model(model)
    on_gpu = device().type == "cuda"
    dtype = torch.bfloat16 if on_gpu and torch.cuda.is_bf16_supported() else torch.float32
    return model.to(device(), dtype).eval()


def _repair_remote_model(loaded: Any) -> Any:
    """Makes code that was written for transformers 4, as WebOrganizer's was, work under transformers 5.

    Version 5 builds a model without memory and fills in only what the checkpoint holds, so position and rotary
    buffers stay garbage. It has also dropped the method that makes an attention mask additive.
    """
    with torch.random.fork_rng(devices=[]):
        model = type(loaded)(loaded.config)
    model.load_state_dict(loaded.state_dict())
    for module in model.modules():
        if hasattr(module, "config") and not hasattr(module, "get_extended_attention_mask"):
            module.get_extended_attention_mask = partial(_additive_mask, model)
    return model


def _additive_mask(model: Any, mask: torch.Tensor, *ignored: Any, **also_ignored: Any) -> torch.Tensor:
    return (1 - mask[:, None, None, :].to(model.dtype)) * torch.finfo(model.dtype).min  # [batch, 1, 1, tokens]


class Encoder:
    def __init__(self, pin: ModelPin, auto_class: Any, max_tokens: int) -> None:
        self.name, self.model, self.tokenizer = pin.name, _load(pin, auto_class), load_tokenizer(pin)
        positions = getattr(self.model.config, "max_position_embeddings", max_tokens)
        self.max_tokens = min(max_tokens, self.tokenizer.model_max_length, positions)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        """As the tokenizer truncates, keeping its closing special tokens, but without reading all of a long text."""
        special = self.tokenizer("a", return_special_tokens_mask=True)
        closing = special["special_tokens_mask"][::-1].index(0)
        ending = special["input_ids"][len(special["input_ids"]) - closing :]
        encoded = [example.ids for example in encode_documents(self.tokenizer, texts, self.max_tokens + 1)]
        cut = [ids if len(ids) <= self.max_tokens else ids[: self.max_tokens - closing] + ending for ids in encoded]
        return [ids or special["input_ids"] for ids in cut]

    @torch.inference_mode()
    def vectors(self, texts: Sequence[str], read: Callable[[Any, torch.Tensor], torch.Tensor]) -> np.ndarray:
        """`read` takes the model's output and the attention mask, and gives one vector for each text."""
        encoded = [ids for start in range(0, len(texts), 256) for ids in self._encode(texts[start : start + 256])]
        padding = getattr(self.model.config, "pad_token_id", None)
        budget = 1 if padding is None else _BATCH_TOKENS[self.model.device.type]
        vectors: dict[int, np.ndarray] = {}
        with progress(f"Labelling with {self.name}", sum(map(len, encoded)), "tokens") as advance:
            for batch in batches_by_length(dict(enumerate(map(len, encoded))), budget):
                rows = [torch.tensor(encoded[i]) for i in batch]
                ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding or 0)
                mask = (torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]).long()
                ids, mask = ids.to(self.model.device), mask.to(self.model.device)
                found = read(self.model(input_ids=ids, attention_mask=mask), mask)
                vectors.update(zip(batch, found.float().cpu().numpy(), strict=True))
                advance(sum(map(len, rows)))
        return np.stack([vectors[i] for i in range(len(texts))])
