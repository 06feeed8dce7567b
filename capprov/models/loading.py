"""Loading each pinned model once per process. Importing this imports no torch."""

from __future__ import annotations

import gc
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, reduce
from textwrap import shorten
from typing import TYPE_CHECKING, Any, TypeVar

from capprov.messages import CapprovError
from capprov.models.adapters import fit_vocabulary, merged, merged_in_place
from capprov.models.checkpoints import require_all_placed, require_one_set_of_weights
from capprov.models.memory import refuse_old_driver
from capprov.models.pins import ModelPin

if TYPE_CHECKING:
    import torch

    from capprov.study.attribution import Precision

_Value = TypeVar("_Value")
_VOCABULARY_FILES = (
    "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "sentencepiece.bpe.model",
    "tekken.json", "tiktoken.model",
)  # fmt: skip
_PLAIN_RUNNING = {
    "gradient_checkpointing": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "return_dict": True,
    "_experts_implementation": None,
}
"""Keys that a trainer may leave in config.json. They say how the model was run, and not what it computes."""


def device() -> torch.device:
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda")
    if torch.version.cuda and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        refuse_old_driver()
    return torch.device("cpu")


def has_bf16(where: torch.device) -> bool:
    """Whether the device multiplies bf16 in hardware. torch's own answer counts emulation too."""
    import torch

    if where.type == "cuda":
        return torch.cuda.get_device_capability(where) >= (8, 0)
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(cpu.get(name) for name in ("avx512_bf16", "amx_bf16"))


@cache
def load_tokenizer(pin: ModelPin) -> Any:
    from transformers import AutoTokenizer

    source = pin.tokenizer_source
    lacking = CapprovError(f"{source.name} has no tokenizer files. Save the model's tokenizer there too.")
    if not any(map(source.file, ("tokenizer_config.json", *_VOCABULARY_FILES))):
        raise lacking
    tokenizer = pin.load(AutoTokenizer)
    # Without its vocabulary, transformers makes a tokenizer of the special tokens and at most a mark for spaces.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1 and not any(map(source.file, _VOCABULARY_FILES)):
        raise lacking
    of_processor = not tokenizer.chat_template and "processor_class" in tokenizer.init_kwargs
    if of_processor and (path := pin.file("chat_template.json")):  # where models of text and images keep theirs
        tokenizer.chat_template = json.loads(path.read_bytes()).get("chat_template")
    return tokenizer


def load_config(pin: ModelPin) -> Any:
    """The model's configuration, without what only says how its trainer ran it."""
    from transformers import AutoConfig

    config = pin.load(AutoConfig, output_attentions=False)
    reset_running_keys(config)
    return config


def context_of(config: Any) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def reset_running_keys(config: Any) -> None:
    for key, value in _PLAIN_RUNNING.items():
        if hasattr(config, key):
            setattr(config, key, value)
    if config._attn_implementation not in (None, "eager", "sdpa"):  # `eager` stays, since only it caps Gemma 2's scores
        config._attn_implementation = None
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            reset_running_keys(part)


def load_weights(pin: ModelPin, auto_class: Any, advice: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The model, with any adapter merged, and transformers' report. Each tensor goes straight to the device.

    `advice` ends the message for a model that does not fit. Left to itself, transformers swaps layers for kernels
    that it fetches from the Hub, which no pin covers.
    """
    import torch

    require_one_set_of_weights(pin)
    try:
        model, report = pin.load(
            auto_class, device_map=device(), use_kernels=False, output_loading_info=True, **options
        )
        require_all_placed(model, report["unexpected_keys"], pin.root.name, "config.json")
        return reduce(merged, pin.adapters, model), report
    except CapprovError as error:
        if not isinstance(error.__context__, torch.OutOfMemoryError):
            raise
    raise CapprovError(f"{pin.name} does not fit this GPU{advice}")  # outside the handler, which holds weights


def language_model_class(config: Any) -> Any:
    """transformers lists some models of text and images, such as Qwen2.5-VL, only under that task."""
    import transformers
    from transformers.models.auto import modeling_auto as names

    kind = config.model_type
    reads_images = kind in names.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not config.is_encoder_decoder
    if reads_images and kind not in names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def weightless_model(pin: ModelPin) -> Any:
    import torch

    if pin.root.is_local:  # the weights of a model on the Hub are not here yet
        require_one_set_of_weights(pin)
    config = load_config(pin)
    if getattr(config, "quantization_config", None):
        raise CapprovError(f"{pin.name} is quantised. Gradients need the model's full weights.")
    if any(name.endswith(("MaskedLM", "Classification")) for name in config.architectures or ()):
        raise CapprovError(f"{pin.name} is not a causal language model (it is a {config.architectures[0]})")
    with torch.device("meta"):
        try:
            model = language_model_class(config).from_config(config, trust_remote_code=pin.trust_remote_code)
        except Exception as error:  # a family's own code may raise anything
            if str(error).startswith("Unrecognized configuration class"):
                cause = f"is not a causal language model (its type is {config.model_type})"
            else:
                cause = f"cannot be built from its config.json: {shorten(str(error), 400)}"
            raise CapprovError(f"{pin.name} {cause}") from None
        for adapter in pin.adapters:
            fit_vocabulary(model, adapter)
    return model


def load_fresh_model(pin: ModelPin, precision: Precision = "fp32") -> Any:
    """A frozen causal language model in evaluation mode, on CUDA if there is one, that the caller may change."""
    import torch

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    smaller = "" if precision == "bf16" else ", or set both attribution.precision and evaluation.precision to bf16"
    advice = f" in {precision}. Use a larger GPU{smaller}."
    kind = language_model_class(config := load_config(pin))
    model, report = load_weights(pin, kind, advice, config=config, dtype=dtype, ignore_mismatched_sizes=True)
    for name, stored, expected in sorted(report["mismatched_keys"]):  # transformers' own error does not say which
        raise CapprovError(f"{pin.name}: {name} has the shape {list(stored)}, but config.json needs {list(expected)}")
    if missing := sorted(report["missing_keys"]):
        raise CapprovError(f"{pin.name} is not a whole causal language model: it has no weights for {missing[0]}")
    return model.eval().requires_grad_(False)


def frozen_copy(model: Any, precision: Precision) -> Any:
    """A caller's model as a study would load it. Weights that need no change share the original's memory."""
    import torch

    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise CapprovError(f"model: give a loaded causal language model, and not a {type(model).__name__}")
    if getattr(model.config, "quantization_config", None):
        raise CapprovError("the model is quantised. Gradients need its full weights.")
    if len(devices := {str(weight.device) for weight in model.parameters()}) > 1 or devices == {"meta"}:
        raise CapprovError(f"the model's weights must be on one device, and are on {', '.join(sorted(devices))}")
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    has_adapter = bool(getattr(model, "peft_config", None))
    weights = {
        id(weight): torch.nn.Parameter(weight.detach().to(dtype, copy=has_adapter), requires_grad=False)
        for weight in model.parameters()
    }
    copy = deepcopy(getattr(model, "_orig_mod", model), weights).eval()  # `torch.compile` wraps the model
    for module in copy.get_input_embeddings().modules():  # a trainer leaves a hook there for gradient checkpointing
        module._forward_hooks.clear()
    for module in copy.modules():  # it also wraps `forward` for mixed precision
        if vars(module).pop("_original_forward", None):
            vars(module).pop("forward", None)
    copy = merged_in_place(copy) if has_adapter else copy
    reset_running_keys(copy.config)
    return copy


_resident: dict[tuple[str, bool], Any] = {}
_companions: dict[str, Any] = {}


def load_model(pin: ModelPin, precision: Precision = "fp32") -> Any:
    """The process's shared copy, which callers must leave as they found it. Only one is kept, to spare the GPU."""
    key = (pin.fingerprint, precision == "bf16")
    if key not in _resident:
        release_model()
        _resident[key] = load_fresh_model(pin, precision)
    return _resident[key]


def beside_model(key: str, make: Callable[[], _Value]) -> _Value:
    """Keeps something made from the shared model for as long as that model stays loaded."""
    if key not in _companions:
        _companions[key] = make()
    return _companions[key]


def release_model() -> None:
    if _resident:
        _resident.clear()
        _companions.clear()
        gc.collect()


@contextmanager
def matmul_precision(precision: Precision) -> Iterator[None]:
    """Inside the block CUDA uses TF32 only if `precision` is `tf32`, and accumulates bf16 products in fp32."""
    import torch

    cuda = torch.backends.cuda.matmul
    before = cuda.allow_tf32, cuda.allow_bf16_reduced_precision_reduction
    cuda.allow_tf32, cuda.allow_bf16_reduced_precision_reduction = precision == "tf32", False
    try:
        yield
    finally:
        cuda.allow_tf32, cuda.allow_bf16_reduced_precision_reduction = before


@contextmanager
def any_length_attention() -> Iterator[None]:
    """Inside the block attention avoids cuDNN, which makes a new plan for each length that it meets."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield
