"""All that we take from Bergson: its projections, its mixing, and its own engine as the reference."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor

from capprov.attribution.modules import fused_experts, linear_modules
from capprov.models.rotary import own_rotations
from capprov.models.tokens import Example

# Importing Bergson takes over the root logger, so that is put back.
_root = logging.getLogger()
_handlers, _level = _root.handlers[:], _root.level
_root.handlers.clear()  # or Bergson's basicConfig(force=True) closes them
try:
    from bergson import GradientCollector, GradientProcessor, IndexConfig, expand_moe
    from bergson.collector.collector import create_module_projection_matrix, fwd_bwd_factory
    from bergson.data import pad_and_tensor
    from bergson.hessians.inversion import invert_psd_matrix
    from bergson.utils.math import compute_lambda
finally:
    _root.handlers[:] = _handlers
    _root.setLevel(_level)


def projection_seed(index: int) -> int | None:
    """Projection 0 is Bergson's default, which has no seed."""
    return index or None


class _Collector(GradientCollector):
    """Also takes a layer that sees a batch's tokens as one list, as a shared expert does."""

    def _by_example(self, values: Tensor) -> Tensor:
        return values.unflatten(0, self._current_collection_mask.shape) if values.ndim == 2 else values

    def _process_input(self, module: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        super()._process_input(module, (self._by_example(inputs[0]),), output)

    def _process_grad(self, module: Any, d_inputs: Any, d_outputs: tuple[Tensor, ...]) -> None:
        super()._process_grad(module, d_inputs, (self._by_example(d_outputs[0]),))


@contextmanager
def _tracking_embeddings(model: Any) -> Iterator[None]:
    """Bergson starts its autograd graph at the embedding's weights."""
    embeddings = model.get_input_embeddings().requires_grad_(True)
    try:
        yield
    finally:
        embeddings.requires_grad_(False)


class BergsonLoop:
    """Bergson's collector and its own forward and backward step, once for each projection."""

    pads = True
    holds = 2.5

    def __init__(self, model: Any, projections: int, dim: int) -> None:
        self.model, self.names = model, [module.name for module in linear_modules(model)]
        if experts := fused_experts(model):  # each gets linear layers of its own, and computes what it did before
            expand_moe(model.base_model, ",".join(experts))
        config = IndexConfig(run_path="", projection_dim=dim, loss_reduction="mean")
        self.step = fwd_bwd_factory(config)
        with _tracking_embeddings(model):
            self.collectors = [
                _Collector(
                    model=model.base_model,
                    processor=GradientProcessor(projection_dim=dim, projection_seed=projection_seed(index)),
                    target_modules=set(self.names),
                    cfg=config,
                    data=Dataset.from_dict({}),
                    skip_index=True,
                )
                for index in range(projections)
            ]

    @torch.enable_grad()
    def __call__(self, batch: Sequence[Example]) -> Tensor:
        labels = [example.labels for example in batch]
        ids, targets, _, mask = pad_and_tensor(
            [example.ids for example in batch], labels=labels, device=self.model.device, sync_max_len=False
        )
        gradients = []
        with _tracking_embeddings(self.model), own_rotations(self.model, [len(example.ids) for example in batch]):
            for collector in self.collectors:
                with collector.with_batch(mask):
                    self.step(self.model, ids, targets, {})
                gradients.append(torch.stack([collector.mod_grads.pop(name) for name in self.names], dim=1))
        return torch.stack(gradients, dim=1).float()
