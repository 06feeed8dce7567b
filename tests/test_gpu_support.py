"""The stand-in for a GPU catches each fault that it is there to catch."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from gpu_support import CARD_BYTES, DEVICE, FakeGpu, MixedDevices

from capprov.models.memory import tokens_that_fit, upload

MODES = pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
SYNCS = {
    "item": lambda x: x.sum().item(),
    "float": lambda x: float(x.sum()),
    "bool": lambda x: bool(x.isfinite().all()),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu().numpy(),
    "copy out": lambda x: torch.empty(4).copy_(x),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "mask": lambda x: x[x > 0],
    "list": lambda x: x[[0, 1]],
    "host index": lambda x: x[torch.arange(2)],
    "repeat": lambda x: x.repeat_interleave(x.long()),
    "tensor": lambda x: torch.tensor([1, 2], device=x.device),
    "to": lambda x: torch.ones(2).to(x.device),
    "pageable": lambda x: torch.ones(2).to(x.device, non_blocking=True),
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@MODES
@pytest.mark.parametrize("name", SYNCS)
def test_a_sync_is_recorded_with_its_place(name, mode):
    with FakeGpu() as gpu, mode():
        SYNCS[name](torch.ones(4, device=DEVICE))
    assert [sync.where.partition(":")[0] for sync in gpu.syncs] == ["tests/test_gpu_support.py"]


@MODES
def test_queued_work_is_no_sync_and_values_from_the_host_stay_true(mode):
    with FakeGpu() as gpu, mode():
        ids = upload([3, 0, 5], DEVICE)
        states = torch.ones(6, 2, device=DEVICE)[ids] * torch.tensor(2.0)
        ids[1:] += torch.arange(2, device=DEVICE)
        assert gpu.syncs == []
        assert ids.tolist() == [3, 0, 6] and states[ids > 0].shape == (2, 2)
        assert states.isfinite().all() and not states.isnan().any()


@MODES
@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(4),
        lambda x: x @ torch.ones(4, 4),
        lambda x: torch.cat([x, torch.ones(4)]),
        lambda x: F.embedding(torch.arange(2), x[:, None]),
        lambda x: torch.ones(4)[x.long()],
        lambda x: x.normal_(generator=torch.Generator()),
    ],
)
def test_mixed_devices_fail(mix, mode):
    with FakeGpu(), mode(), pytest.raises(MixedDevices):
        mix(torch.ones(4, device=DEVICE))


@pytest.mark.parametrize("backward", [False, True])
def test_a_sync_in_the_layer_loop_is_told_from_one_around_it(backward):
    def read(module, inputs, output):
        output.register_hook(lambda gradient: gradient * gradient.max().item()) if backward else output.max().item()

    with FakeGpu() as gpu:
        model = gpu.olmo(num_hidden_layers=3)

        def step():
            states = torch.ones(1, 8, 4096, dtype=model.dtype, device=DEVICE, requires_grad=True)
            loss = model(inputs_embeds=states, use_cache=False).logits.sum()
            loss.item()
            loss.backward()
            states.grad.cpu()

        step()
        assert gpu.syncs and gpu.syncs_in_layer_loop == gpu.syncs_between_passes == []
        for layer in model.model.layers:
            layer.mlp.up_proj.register_forward_hook(read)
        step()
        assert [sync.layer for sync in gpu.syncs_in_layer_loop] == [1]
        assert gpu.passes == 2 and gpu.syncs_between_passes


def test_memory_counts_weights_and_what_autograd_keeps_but_no_views():
    with FakeGpu() as gpu:
        model = gpu.olmo()
        weights = gpu.live
        assert weights == pytest.approx(2 * model.num_parameters(), rel=1e-6) == pytest.approx(14.6e9, rel=0.01)
        start = torch.ones(10**9, device=DEVICE, requires_grad=True)
        loss = start.view(10, -1).exp().sum()
        assert torch.cuda.mem_get_info(DEVICE)[0] == CARD_BYTES - weights - 8 * 10**9 - 4
        del start, loss
        assert (gpu.live, gpu.peak) == (weights, weights + 8 * 10**9 + 4)
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(17 * 10**9, device=DEVICE)


def test_attention_keeps_no_matrix_of_weights():
    with FakeGpu() as gpu:
        heads = torch.ones(1, 32, 4096, 128, device=DEVICE, requires_grad=True)
        F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).sum().backward()
    assert gpu.peak < 32 * 4096**2


@pytest.mark.parametrize(("free", "tokens"), [(80e9, 4096), (9e9, 1024), (6e9, 1024), (5e9, 512), (0, 1)])
def test_batches_follow_the_free_memory_in_coarse_steps(free, tokens):
    with FakeGpu(capacity=free):
        assert tokens_that_fit(DEVICE, 4e6, 4096) == tokens
        assert tokens_that_fit(torch.device("cpu"), 4e6, 4096) == 4096
