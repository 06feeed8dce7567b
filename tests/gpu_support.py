"""A GPU that computes nothing, to run the GPU path at full size on any machine.

Its tensors are on the `meta` device, and those of the host stay real. `FakeTensorMode` would fake the host's too, its
`cuda` tensors have no backward pass without a driver, and transformers skips its own host syncs for them.
"""

import re
import traceback
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from transformers import AutoModelForCausalLM, Olmo3Config

from benchmarks.random_models import OLMO3_7B

aten = torch.ops.aten
DEVICE = torch.device("meta")
CARD_BYTES = 80 * 10**9
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READS_VALUES = {
    aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten.bincount,
    aten._unique2, aten.unique_consecutive, aten.unique_dim,
}  # fmt: skip
_MOST_KNOWN = 2**20
"""Integers and booleans that come from the host keep their true values, in tensors of up to this size."""


class MixedDevices(AssertionError):
    pass


@dataclass(frozen=True)
class Sync:
    """A call in which the host waits for the device."""

    what: str
    where: str
    layer: int | None
    """The layer whose weights were used last."""
    passes: int
    """How many forward passes had begun."""


def _on_device(value):
    return isinstance(value, torch.Tensor) and value.is_meta


def _names_device(device):
    return device is not None and torch.device(device).type == DEVICE.type


def _key(tensor):
    return tensor.untyped_storage()._cdata


class FakeGpu(TorchDispatchMode):
    """Inside `with FakeGpu() as gpu`, mixed devices and a full card raise, and `syncs`, `peak` and `refusals` are kept.

    What the host reads of a computed value is 1 or True, but False for `any`: all is finite and nothing is wrong.
    Memory counts tensors, and neither a kernel's workspace nor the allocator's fragments.
    """

    device = DEVICE

    def __init__(self, capacity=CARD_BYTES):
        super().__init__()
        self.capacity, self.live, self.peak, self.passes = capacity, 0, 0, 0
        self.syncs, self.refusals, self._generators = [], 0, {}
        self._sizes, self._known, self._layers, self._pinned = {}, {}, {}, set()
        self._layer, self._last_layer, self._patches = None, 0, []

    def olmo(self, dtype=torch.bfloat16, **shape):
        """A frozen model with OLMo-3-7B's shapes, except for `shape`."""
        return self.model(AutoModelForCausalLM, Olmo3Config(**OLMO3_7B | shape), dtype)

    def model(self, auto_class, config, dtype=torch.bfloat16):
        with torch.utils._python_dispatch._disable_current_modes(), DEVICE:
            model = auto_class.from_config(config, dtype=dtype).eval().requires_grad_(False)
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            self._allocate(tensor)
            if number := re.search(r"\.(\d+)\.", name):
                self._layers[_key(tensor)] = int(number[1])
        self._last_layer = max(self._layers.values(), default=0)
        self.syncs.clear()
        return model

    @property
    def syncs_in_layer_loop(self):
        """Every layer runs the same code, so a sync in the loop follows the use of a middle layer's weights."""
        assert self._last_layer >= 2, "the model needs three layers"
        return [sync for sync in self.syncs if sync.layer not in (None, 0, self._last_layer)]

    @property
    def syncs_between_passes(self):
        """Those after the first forward pass began and before the last one did."""
        return [sync for sync in self.syncs if 0 < sync.passes < self.passes]

    def __enter__(self):
        self._patches.append(ExitStack())
        if len(self._patches) == 1:
            _device_constructors()  # `with device` remembers them, and must not remember the stand-ins
            for owner, name, stand_in in self._stand_ins():
                self._patches[0].enter_context(patch.object(owner, name, stand_in))
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.pop().close()
        return super().__exit__(*error)

    def _stand_ins(self):
        """For calls that need a driver, or that on `meta` never reach the dispatcher."""

        def from_host(make):
            def made(data, *args, device=None, **options):
                if _names_device(device) and not _on_device(data):
                    return make(data, *args, **options, device="cpu").to(DEVICE)
                return make(data, *args, device=device, **options)

            return made

        def indexing(index):
            def indexed(tensor, at, *value):
                if tensor.is_meta and any(isinstance(part, list) for part in (at if isinstance(at, tuple) else [at])):
                    self._sync("indexing with a list")
                return index(tensor, at, *value)

            return indexed

        def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
            """A fused kernel, which keeps no matrix of weights. CUDA has none for grouped heads in fp32."""
            groups = query.shape[-3] // key.shape[-3] if enable_gqa else 1
            if not query.is_meta or query.ndim != 4 or (groups > 1 and query.dtype.itemsize > 2):
                return plain(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
            if groups > 1:
                key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
            if attn_mask is not None:
                attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
            fused = aten._scaled_dot_product_efficient_attention
            return fused(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]

        def generator(device="cpu"):
            made = host_generator()
            if _names_device(device):
                self._generators[made._cdata] = made
            return made

        plain, tolist, host_generator = F.scaled_dot_product_attention, torch.Tensor.tolist, torch.Generator
        return [
            (torch, "Generator", generator),
            (torch, "tensor", from_host(torch.tensor)),
            (torch, "as_tensor", from_host(torch.as_tensor)),
            (torch.Tensor, "__getitem__", indexing(torch.Tensor.__getitem__)),
            (torch.Tensor, "__setitem__", indexing(torch.Tensor.__setitem__)),
            (torch.Tensor, "tolist", lambda tensor: tolist(tensor.cpu())),
            (torch.Tensor, "pin_memory", lambda tensor: self._pin(tensor.clone())),
            (F, "scaled_dot_product_attention", attention),
            (torch.cuda, "synchronize", lambda device=None: self._sync("synchronize")),
            (torch.cuda, "mem_get_info", lambda device=None: (self.capacity - self.live, self.capacity)),
            (torch.cuda, "memory_reserved", lambda device=None: self.live),
            (torch.cuda, "memory_allocated", lambda device=None: self.live),
        ]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        ours = [tensor for tensor in tensors if tensor.is_meta]
        if not ours and not _names_device(kwargs.get("device")):
            if kwargs.get("pin_memory"):
                return self._pin(func(*args, **kwargs | {"pin_memory": False}))
            if func.overloadpacket is not aten.to:
                return func(*args, **kwargs)
        if func._can_decompose():  # inference mode hands over `to`, `item` and `linear` whole
            with self:
                return func.decompose(*args, **kwargs)
        for layer in (self._layers[key] for key in map(_key, ours) if key in self._layers):
            self.passes += (self._layer, layer) == (0, 1)
            self._layer = layer
        result = self._run(func, args, kwargs, tensors, ours)
        for tensor in filter(_on_device, tree_leaves(result)):
            self._allocate(tensor)
        return result

    def _run(self, func, args, kwargs, tensors, ours):
        name = func.overloadpacket
        if name is aten._to_copy and _names_device(kwargs.get("device") or args[0].device) != args[0].is_meta:
            target = torch.empty_like(args[0], dtype=kwargs.get("dtype"), device=kwargs["device"])
            if kwargs.get("non_blocking") and not target.is_meta:
                self._pin(target)
            return self._copy(target, args[0], kwargs.get("non_blocking"))
        if name is aten.copy_ and args[0].is_meta != args[1].is_meta:
            return self._copy(*args, **kwargs)
        strangers = [tensor for tensor in tensors if not tensor.is_meta and tensor.ndim]
        if name in _INDEXING and args[0].is_meta:
            indices = [index for index in args[1] if index is not None]
            strangers = [tensor for tensor in strangers if not any(tensor is index for index in indices)]
            if any(not index.is_meta or index.dtype == torch.bool for index in indices):
                self._sync("indexing with a mask or from the host")
                args = (args[0], [part for index in args[1] for part in self._positions(index)], *args[2:])
        generator = kwargs.pop("generator", None)
        if (ours and strangers) or (generator is not None and generator._cdata not in self._generators):
            raise MixedDevices(f"{func} got a tensor or a generator of the host, at {_caller()}")
        if name in _READS_VALUES or (func is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
            self._sync(name.__name__)
            found = func(*tree_map(self._on_host, args), **kwargs)
            return tree_map(lambda value: value.to(DEVICE) if isinstance(value, torch.Tensor) else value, found)
        if name is aten._efficient_attention_backward:  # torch's rule for its shapes lacks the schema's `out`
            return *map(torch.empty_like, args[1:4]), args[1].new_empty(())
        result = func(*args, **kwargs)
        if _on_device(result) and not (func.is_view or torch.Tag.inplace_view in func.tags):
            self._follow_values(func, args, kwargs, ours, result)
        return result

    def _follow_values(self, func, args, kwargs, ours, result):
        small = not result.is_floating_point() and result.untyped_storage().nbytes() <= 8 * _MOST_KNOWN
        if small and "empty" not in func.__name__ and all(_key(tensor) in self._known for tensor in ours):
            self._remember(result, func(*tree_map(self._on_host, args), **tree_map(self._on_host, kwargs)))
        elif func.overloadpacket is aten.any:
            self._remember(result, torch.zeros((), dtype=torch.bool))
        else:
            self._known.pop(_key(result), None)

    def _remember(self, tensor, values):
        size = tensor.untyped_storage().nbytes()
        self._known.setdefault(_key(tensor), torch.zeros(size, dtype=torch.uint8).untyped_storage())
        self._on_host(tensor).copy_(values)

    def _on_host(self, value):
        if not _on_device(value):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        if (storage := self._known.get(_key(value))) is None:
            return torch.ones((), dtype=value.dtype).expand(value.shape)
        return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())

    def _positions(self, index):
        if index is None or index.dtype != torch.bool:
            return [index]
        return self._on_host(index).nonzero().unbind(1)

    def _copy(self, target, source, non_blocking=False):
        # A copy from pageable memory may wait for the device, whatever it was asked.
        if target.numel() and not (non_blocking and _key(source if target.is_meta else target) in self._pinned):
            self._sync("copy to the device" if target.is_meta else "copy to the host")
        if not target.is_meta:
            return target.copy_(self._on_host(source))
        if not target.is_floating_point() and target.untyped_storage().nbytes() <= 8 * _MOST_KNOWN:
            self._remember(target, source)
        return target

    def _pin(self, tensor):
        self._pinned.add(_key(tensor))
        weakref.finalize(tensor.untyped_storage(), self._pinned.discard, _key(tensor))
        return tensor

    def _sync(self, what):
        self.syncs.append(Sync(what, _caller(), self._layer, self.passes))

    def _allocate(self, tensor):
        storage, key = tensor.untyped_storage(), _key(tensor)
        if key in self._sizes:
            return
        if self.live + storage.nbytes() > self.capacity:
            self._known.pop(key, None)
            self.refusals += 1
            raise torch.OutOfMemoryError(f"{storage.nbytes():,} bytes beside {self.live:,}, at {_caller()}")
        self._sizes[key] = storage.nbytes()
        self.live += storage.nbytes()
        self.peak = max(self.peak, self.live)
        weakref.finalize(storage, self._free, key)

    def _free(self, key):
        self.live -= self._sizes.pop(key)
        self._known.pop(key, None)
        self._layers.pop(key, None)


def _caller():
    """The innermost line outside torch and this file."""
    for frame, line in traceback.walk_stack(None):
        path = frame.f_code.co_filename
        if path != __file__ and not path.startswith(torch.__path__[0]):
            return f"{Path(path).parent.name}/{Path(path).name}:{line}"
    return "?"
