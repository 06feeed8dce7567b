"""What `precision: auto` chooses: bf16 where it is faster, if a short trial against fp32 shows that the model bears it.

Names and sizes decide, never a timing, so that a machine always chooses the same. Importing this imports no torch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from capprov.messages import CapprovError
from capprov.models.loading import has_bf16
from capprov.models.tokens import Example, encode_documents

if TYPE_CHECKING:
    import torch

    from capprov.models.batching import ModelSize
    from capprov.study.attribution import Precision

LEAST_AGREEMENT = 0.999
"""Maps must correlate at 0.99, and whitening makes them fall up to ten times as far short of 1 as this does."""
_FEWEST_WEIGHTS = 1_000_000
"""A smaller model spends most of its time between the matrix products, and its whole study is short."""
_TOKENS = 32
_TEXTS = (
    "The ferry leaves at seven, weather permitting, and the crossing takes about an hour. Bring a coat, because the "
    "upper deck is cold even in July.",
    "Question: Why does a metal spoon feel colder than a wooden one in the same drawer?\nAnswer: Metal carries heat "
    "away from the hand much faster than wood does.",
    "Maya had promised to help her brother move, but she overslept. When she called at noon, he said that it was fine, "
    "in a voice that said it was not.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    return ordered[middle]\n",
    "Home | Shop | Contact\nOak dining table, 180 x 90 cm. Was $649, now $499! Free delivery on orders over $50. Only "
    "3 left in stock.",
    "The council voted on Tuesday to delay the new tax by a year, after shop owners argued that rents had already "
    "risen faster than their sales.",
)


@dataclass(frozen=True)
class Choice:
    precision: Precision
    reason: str
    agreement: float | None = None
    """None if there was no trial."""


def device_name(device: torch.device) -> str:
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.cpu.get_capabilities().get("cpu_name") or "CPU"


def too_small_for_bf16(size: ModelSize) -> bool:
    return size.body_weights < _FEWEST_WEIGHTS


def trial_examples(tokenizer: Any) -> list[Example]:
    return encode_documents(tokenizer, _TEXTS, _TOKENS)


def bf16_agreement(
    load: Callable[[Precision], Any], examples: Sequence[Example], taken_by: Literal["capprov", "bergson"] = "capprov"
) -> float:
    """The cosine of a module's projected gradient in bf16 and in fp32, averaged over modules and examples.

    Each module counts the same, as it does once it is whitened. `load` is asked for the model in fp32 and then in bf16,
    and the first is dropped in between.
    """
    import torch

    from capprov.attribution.engine import Engine
    from capprov.study.attribution import AttributionSettings

    def gradients(precision: Precision) -> torch.Tensor:
        settings = AttributionSettings(preconditioner=None, projections=1, precision=precision, engine=taken_by)
        engine = Engine(load(precision), settings)
        cut = [Example(example.ids[: engine.context], example.first_label) for example in examples]
        found = torch.zeros(len(cut), *engine.shape)
        for rows, batch in engine.gradients(cut, [f"text {at + 1} of the precision trial" for at in range(len(cut))]):
            found[rows] = batch.cpu()
        return found.double()

    exact = gradients("fp32")
    try:
        rough = gradients("bf16")
    except CapprovError:  # such as a gradient that is not finite
        return 0.0
    used = exact.any(-1)  # an expert that no token reaches has no gradient
    return float(torch.cosine_similarity(exact, rough, dim=-1, eps=1e-300)[used].mean().nan_to_num())


def choose_precision(device: torch.device, size: ModelSize, agreement: Callable[[], float]) -> Choice:
    """`agreement` gives the lowest `bf16_agreement` of the models. It is called only if bf16 would be faster."""
    if too_small_for_bf16(size):
        return Choice("fp32", "the model is too small to gain from bf16")
    if not has_bf16(device):
        return Choice("fp32", "the device has no bf16 instructions")
    found = agreement()
    evidence = f"its gradients agree with fp32's at {found:.4f}, and {LEAST_AGREEMENT} is needed"
    if found >= LEAST_AGREEMENT:
        return Choice("bf16", f"bf16 keeps the result: {evidence}", found)
    return Choice("fp32", f"bf16 would change the result: {evidence}", found)
