"""Products, attention and the head's loss, by every kernel, against plain fp64."""

import platform
import shutil
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from attribution_support import random_examples, relative_error

from capprov.models import native, products
from capprov.models.attention import attend
from capprov.models.fusion import unfused
from capprov.models.layout import Layout
from capprov.models.loss import head_loss

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
BUILDS = {"native": "-march=native", "avx2": "-mavx2 -mfma", "baseline": "-mtune=generic"}
_build = native.library.__wrapped__


@cache
def built(kernels):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "_TARGET", BUILDS[kernels])
        return _build()


@pytest.fixture(params=[*BUILDS, "torch", "cuda"])
def device(request, monkeypatch):
    """Each build of kernels.cpp, torch's kernels alone, and a GPU's."""
    kernels = request.param
    if kernels == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if kernels in BUILDS and not shutil.which("g++"):
        pytest.skip("no g++")
    if kernels == "avx2" and not (platform.machine() == "x86_64" and torch.cpu.get_capabilities()["avx2"]):
        pytest.skip("no AVX2")
    library = built(kernels) if kernels in BUILDS else None
    assert library or kernels not in BUILDS
    monkeypatch.setattr(native, "library", lambda: library)
    monkeypatch.setattr(products, "outruns_torch", lambda: kernels in BUILDS)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield torch.device("cuda" if kernels == "cuda" else "cpu")
    torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_products_of_any_shape_and_layout(device, dtype):
    for rows, depth, columns in [(1, 1, 1), (1, 2, 64), (7, 33, 17), (6, 64, 200), (1700, 18, 130), (5, 8200, 3)]:
        left, right, bias, total = (
            torch.randn(shape, device=device).to(dtype)
            for shape in [(rows, depth), (depth, columns), (columns,), (rows, columns)]
        )
        exact = left.double() @ right.double()
        layouts = [right, right.T.contiguous().T, right.repeat(1, 2)[:, :columns]]
        for one, other in zip([left, left.repeat(1, 2)[:, :depth], left.T.contiguous().T], layouts, strict=True):
            assert relative_error(products.product(one, other), exact) < TOLERANCES[dtype]
            assert relative_error(products.product(one, other, bias), exact + bias) < TOLERANCES[dtype]
            for sums in (total.clone(), total.float().clone()):
                assert products.add_product(sums, one, other) is sums
                assert relative_error(sums, exact + total) < TOLERANCES[dtype]


@pytest.mark.parametrize("tokens", [200, 201])
def test_second_moments_of_bf16_rows_are_summed_in_fp32(device, tokens):
    rows, total = torch.randn(tokens, 70, device=device).bfloat16()[:, :40], torch.ones(40, 40, device=device)
    assert relative_error(products.add_second_moment(total, rows), rows.double().T @ rows.double() + 1) < 1e-5


def plain_attention(q, k, v, scale, window, cap):
    k, v = (side.repeat_interleave(q.shape[1] // k.shape[1], 1) for side in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    scores = cap * torch.tanh(scores / cap) if cap else scores
    seen = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).tril().triu(1 - (window or len(q)))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v)


def with_backward(q, k, v, *settings):
    sides = [side.clone().requires_grad_() for side in (q, k, v)]
    out = attend(*sides, *settings)
    return out.detach(), partial(torch.autograd.grad, out, sides)


def test_short_documents_on_avx2_take_torchs_attention(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    layout = Layout(random_examples([64] * 3), torch.device("cpu"))
    sides = [torch.randn(3 * 63, count, 64) for count in (9, 3, 3)]
    with torch.profiler.profile() as profile:
        out, backward = with_backward(*sides, layout, 0.2)
    assert any("flash_attention_for_cpu" in event.name for event in profile.events())
    d_out, exact = torch.randn_like(out), [side.double().requires_grad_() for side in sides]
    documents = zip(*(side.split(63) for side in exact), strict=True)
    expected = torch.cat([plain_attention(*document, 0.2, None, None) for document in documents])
    pairs = zip([out, *backward(d_out)], [expected, *torch.autograd.grad(expected, exact, d_out.double())], strict=True)
    assert all(relative_error(found, wanted.detach()) < 1e-5 for found, wanted in pairs)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("heads", "key_heads", "dim", "window", "cap"),
    [(2, 2, 64, None, None), (6, 2, 8, 1, None), (4, 1, 80, 70, None), (3, 3, 7, 129, None), (4, 2, 16, 33, 2.0)],
)
def test_attention_keeps_documents_apart(device, dtype, heads, key_heads, dim, window, cap):
    lengths = [201, 64, 64, 1, 97, 2]
    layout = Layout(random_examples([length + 1 for length in lengths]), device)
    sides = [torch.randn(sum(lengths), count, dim, device=device).to(dtype) for count in (heads, key_heads, key_heads)]
    out, backward = with_backward(*sides, layout, 1.5 * dim**-0.5, window, cap)
    d_out, exact = torch.randn_like(out), [side.double().requires_grad_() for side in sides]
    documents = zip(*(side.split(lengths) for side in exact), strict=True)
    expected = torch.cat([plain_attention(*document, 1.5 * dim**-0.5, window, cap) for document in documents])
    gradients = torch.autograd.grad(expected, exact, d_out.double())
    for ours, theirs in zip([out, *backward(d_out)], [expected.detach(), *gradients], strict=True):
        assert ours.dtype == dtype
        # A window of one token leaves queries and keys no gradient, so the scale is that of the inputs.
        assert (ours - theirs).abs().max() < 2 * TOLERANCES[dtype] * theirs.abs().max().clamp_min(1)


def test_attention_bears_huge_scores_and_passes_on_what_is_not_finite(device):
    layout = Layout(random_examples([81, 41]), device)
    q, k, v = torch.randn(3, 120, 2, 16, device=device)
    expected = plain_attention(*(side[:80].double() for side in (q * 100, k, v)), 1.0, None, None)
    assert relative_error(attend(q * 100, k, v, layout, 1.0)[:80], expected) < 1e-3
    k[100] = torch.nan
    out = attend(q, k, v, layout, 1.0)
    assert out[:80].isfinite().all() and not out[100:].isfinite().any()


@pytest.mark.parametrize("cap", [None, 3.0])
def test_the_loss_in_blocks_equals_cross_entropy(device, cap):
    head = torch.nn.Linear(16, 2500, bias=False, device=device).requires_grad_(False)
    model = SimpleNamespace(get_output_embeddings=lambda: head, config=SimpleNamespace(final_logit_softcapping=cap))
    ids = torch.tensor([0, 1023, 1024, 2499, 7], device=device)
    hidden = 9 * torch.randn(5, 16, device=device)
    hidden[4] = 200 * head.weight[7]  # all but certain
    losses, (gradient,) = head_loss(model, hidden, ids, [head.weight], unfused)
    exact = hidden.double().requires_grad_()
    logits = exact @ head.weight.double().T
    expected = F.cross_entropy(cap * torch.tanh(logits / cap) if cap else logits, ids, reduction="none")
    assert relative_error(losses, expected.detach()) < 1e-5
    for ours, theirs in zip(gradient, torch.autograd.grad(expected.sum(), exact)[0], strict=True):
        assert relative_error(ours, theirs) < 1e-3
