"""Rotary positions that depend on a text's length, such as Phi-3's. Importing this imports no torch.

transformers takes that length from the longest text of a batch, so a short one would get its neighbour's positions.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any


def short_length(config: Mapping[str, Any]) -> int:
    """The longest text that has the short positions, by a config.json. 0 if all texts have the same kind."""
    config = config.get("text_config") or config
    rope = str(config.get("rope_parameters") or config.get("rope_scaling") or "")
    if not re.search(r"'(long_factor|long_mscale)'", rope):
        return 0
    inner = re.search(r"'original_max_position_embeddings': (\d+)", rope)
    return config.get("original_max_position_embeddings") or (int(inner[1]) if inner else 1)


def depends_on_length(model: Any) -> bool:
    rope = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
    return any(kind in rope for kind in ("dynamic", "longrope", "long_mscale"))


@contextmanager
def own_rotations(model: Any, lengths: Sequence[int]) -> Iterator[None]:
    """Inside the block each row of a padded batch gets the positions of a text of its own length."""
    import torch

    def rotate(module: Any, args: tuple[Any, ...], options: dict[str, Any], output: Any) -> Any:
        named = dict(zip(("x", "position_ids", "layer_type"), args, strict=False)) | options
        places = torch.arange(named["position_ids"].shape[-1] + 1, device=named["x"].device)[None]
        by_length = {}
        for length in set(lengths):
            module.forward(**named | {"position_ids": places[:, :1]})  # a dynamic one remembers the longest it saw
            own = places.clamp_max(length - 1)
            own[:, -1] = length - 1  # the last token takes no place in the batch, but counts
            by_length[length] = module.forward(**named | {"position_ids": own})
        rows = [by_length[length] for length in lengths]
        if isinstance(output, torch.Tensor):
            return torch.cat(rows)[:, :-1]
        return tuple(torch.cat(side)[:, :-1] for side in zip(*rows, strict=True))

    with ExitStack() as hooks:
        for module in model.modules() if depends_on_length(model) else ():
            if hasattr(module, "rope_type") and "Rotary" in type(module).__name__:
                hooks.enter_context(module.register_forward_hook(rotate, with_kwargs=True))
        yield
