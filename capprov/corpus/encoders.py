"""Loads text encoders, and runs them in batches of similar length."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from transformers import PreTrainedConfig

from capprov.messages import Advance, CapprovError, progress
from capprov.models.batching import batches_by_length, read_ahead
from capprov.models.loading import any_length_attention, has_bf16, load_config, load_tokenizer, load_weights
from capprov.models.memory import forward_bytes, shrinking, tokens_that_fit, upload
from capprov.models.pins import ModelPin
from capprov.models.tokens import encode_documents

Read = Callable[[Any, torch.Tensor], torch.Tensor]
"""Takes the model's output and the attention mask, and gives one vector for each text."""
_CPU_BATCH_TOKENS = 2048
_GPU_BATCH_TOKENS = 32768
_WINDOW_TEXTS = 512
"""A GPU works on this many while the next are tokenised."""
_XFORMERS_SWITCHES = ("use_memory_efficient_attention", "unpad_inputs")


def _load(pin: ModelPin, auto_class: Any) -> Any:
    if not pin.trust_remote_code:
        revision = None if pin.is_local else pin.revision
        if auto_class.__name__ in PreTrainedConfig.get_config_dict(pin.name, revision=revision)[0].get("auto_map", {}):
            raise CapprovError(
                f"{pin.name} runs Python code from its repository. Allow it with labels.trust_remote_code: true."
            )
    config = load_config(pin)
    for switch in _XFORMERS_SWITCHES:
        if hasattr(config, switch):
            setattr(config, switch, False)
    model, report = load_weights(pin, auto_class, ". Use a larger GPU.", config=config, dtype=torch.float32)
    # Embedding models are often saved without the pooler, which they do not use.
    unused = ("pooler.",) if auto_class.__name__ == "AutoModel" else ()
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise CapprovError(f"{pin.name} is not trained for this use: it has no weights for {missing[0]}")
    if not type(model).__module__.startswith("transformers.models."):
        model = _repair_remote_model(model)
    reduced = model.device.type == "cuda" and has_bf16(model.device)
    return model.to(torch.bfloat16 if reduced else torch.float32).eval()


def _repair_remote_model(loaded: Any) -> Any:
    """Makes code that was written for transformers 4, as WebOrganizer's was, work under transformers 5.

    Version 5 builds a model without memory and fills in only what the checkpoint holds, so position and rotary
    buffers stay garbage. It has also dropped the method that makes an attention mask additive.
    """
    with torch.random.fork_rng(devices=[loaded.device] if loaded.device.type == "cuda" else []), loaded.device:
        model = type(loaded)(loaded.config)
    model.load_state_dict(loaded.state_dict())
    for module in model.modules():
        if hasattr(module, "config") and not hasattr(module, "get_extended_attention_mask"):
            module.get_extended_attention_mask = partial(_additive_mask, model)
    return model


def _additive_mask(model: Any, mask: torch.Tensor, *ignored: Any, **also_ignored: Any) -> torch.Tensor:
    return (1 - mask[:, None, None, :].to(model.dtype)) * torch.finfo(model.dtype).min  # [batch, 1, 1, tokens]


class Encoder:
    def __init__(self, name: str, model: Any, tokenizer: Any, max_tokens: int) -> None:
        self.name, self.model, self.tokenizer, self.max_tokens = name, model, tokenizer, max_tokens
        self._on_cpu = model.device.type == "cpu"
        self._padding = getattr(model.config, "pad_token_id", None)
        # A model's own code may hold the attention weights, a few copies at a time.
        attention = 3 * getattr(model.config, "num_attention_heads", 1) * max_tokens * model.dtype.itemsize
        most = 1 if self._padding is None else _CPU_BATCH_TOKENS if self._on_cpu else _GPU_BATCH_TOKENS
        self.batch_tokens = tokens_that_fit(model.device, forward_bytes(model) + attention, most)

    @classmethod
    def load(cls, pin: ModelPin, auto_class: Any, max_tokens: int) -> Self:
        model, tokenizer = _load(pin, auto_class), load_tokenizer(pin)
        positions = getattr(model.config, "max_position_embeddings", max_tokens)
        return cls(pin.name, model, tokenizer, min(max_tokens, tokenizer.model_max_length, positions))

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        """As the tokenizer truncates, keeping its closing special tokens, but without reading all of a long text."""
        special = self.tokenizer("a", return_special_tokens_mask=True)
        closing = special["special_tokens_mask"][::-1].index(0)
        ending = special["input_ids"][len(special["input_ids"]) - closing :]
        encoded = [example.ids for example in encode_documents(self.tokenizer, texts, self.max_tokens + 1)]
        cut = [ids if len(ids) <= self.max_tokens else ids[: self.max_tokens - closing] + ending for ids in encoded]
        return [ids or special["input_ids"] for ids in cut]

    def _window(self, texts: Sequence[str], positions: list[int]) -> dict[int, list[int]]:
        pieces = (positions[start : start + 256] for start in range(0, len(positions), 256))
        encoded = (ids for piece in pieces for ids in self._encode([texts[i] for i in piece]))
        return dict(zip(positions, encoded, strict=True))

    def vectors(self, texts: Sequence[str], read: Read) -> np.ndarray:
        # A CPU has no idle time to fill, and one window pads the least. Windows of similar texts pad little more.
        size = len(texts) if self._on_cpu else _WINDOW_TEXTS
        order = sorted(range(len(texts)), key=lambda i: len(texts[i]))
        windows = (self._window(texts, sorted(order[start : start + size])) for start in range(0, len(texts), size))
        with progress(f"Labelling with {self.name}", len(texts), "texts") as advance:
            return self.token_vectors(windows if self._on_cpu else read_ahead(windows), read, advance)

    @torch.inference_mode()
    @any_length_attention()
    def token_vectors(
        self, windows: Iterable[Mapping[int, list[int]]], read: Read, advance: Advance = lambda _: None
    ) -> np.ndarray:
        """A window has token ids by their row in the result. The vectors come back from the device in one copy."""
        vectors: dict[int, torch.Tensor] = {}

        def run(window: Mapping[int, list[int]], tokens: int) -> None:
            for batch in batches_by_length({i: len(ids) for i, ids in window.items() if i not in vectors}, tokens):
                vectors.update(zip(batch, self._pass([window[i] for i in batch], read), strict=True))
                advance(len(batch))

        try:
            for window in windows:
                self.batch_tokens = shrinking(partial(run, window), self.batch_tokens)
        except torch.OutOfMemoryError:
            raise CapprovError(
                f"{self.name} ran out of GPU memory on one text. Lower the max_tokens of its axis in labels."
            ) from None
        return torch.stack([vectors[i] for i in range(len(vectors))]).cpu().numpy()

    def _pass(self, rows: list[list[int]], read: Read) -> torch.Tensor:
        ids = np.full((len(rows), max(map(len, rows))), self._padding or 0, np.int64)
        mask = np.zeros_like(ids)
        for i, row in enumerate(rows):
            ids[i, : len(row)], mask[i, : len(row)] = row, 1
        inputs = {"input_ids": upload(ids, self.model.device), "attention_mask": upload(mask, self.model.device)}
        # A view of the first token would keep the whole batch's states alive.
        return read(self.model(**inputs), inputs["attention_mask"]).to(torch.float32, copy=True)
