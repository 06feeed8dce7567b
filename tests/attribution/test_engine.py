import pytest
import torch
from attribution_support import (
    ARCHITECTURES,
    GROUPED,
    engine_gradients,
    full_gradients,
    make_model,
    mixed_examples,
    naive_gradients,
    random_examples,
    relative_error,
)
from support import paper_settings

from capprov.attribution.engine import Engine
from capprov.attribution.hooked import SketchLoop
from capprov.attribution.modules import linear_modules
from capprov.attribution.projections import Projections
from capprov.attribution.scoring import Metric, add_second_moments, mix
from capprov.messages import CapprovError
from capprov.models.own_forward import PACKED_FAMILIES
from capprov.models.tokens import Example

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_gradients_equal_autograd(kind):
    model, examples = make_model(kind), mixed_examples()
    assert Engine(model, paper_settings()).loop.forward == ARCHITECTURES[kind][0]
    ours, expected = engine_gradients(model, examples, projections=2), naive_gradients(model, examples, (None, 1))
    assert max(relative_error(a, b) for a, b in zip(ours, expected, strict=True)) < 1e-4


@pytest.mark.parametrize("kind", sorted(PACKED_FAMILIES))
def test_the_general_loop_equals_autograd_and_leaves_the_model_as_it_was(kind):
    model, examples = make_model(kind), mixed_examples()
    projections = Projections.make(linear_modules(model), 1, 16, model.dtype, model.device)
    found = [SketchLoop(model, projections, forward)(examples) for forward in ("packed", "padded")]
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())
    expected = naive_gradients(model, examples)
    assert max(relative_error(a, b) for ours in found for a, b in zip(ours, expected, strict=True)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "forward"),
    [("olmo3", "fast"), ("olmo3", "packed"), ("gpt_neox", "packed"), ("gpt2", "packed"), ("opt", "padded")],
)
def test_recomputing_gives_the_same_gradients(monkeypatch, kind, forward):
    model, examples, calls = make_model(kind), mixed_examples(), []
    modules = linear_modules(model)
    loop = SketchLoop(model, Projections.make(modules, 1, 16, model.dtype, model.device), forward)
    expected = loop(examples)
    modules[0].layer(model).register_forward_pre_hook(lambda *_: calls.append(1))
    monkeypatch.setattr("capprov.attribution.hooked.tokens_that_fit", lambda *_: 1)
    assert relative_error(loop(examples), expected) < 1e-6 and len(calls) == 2


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("kind", ["llama", "olmo3"])
def test_without_our_kernels_either_of_torchs_equals_autograd(monkeypatch, kind, onednn):
    monkeypatch.setattr("capprov.models.products.outruns_torch", lambda: onednn)
    monkeypatch.setattr("capprov.models.native.library", lambda: None)
    model, examples = make_model(kind), mixed_examples()
    assert Engine(model, paper_settings()).loop.forward == "fast"
    ours, expected = engine_gradients(model, examples, projections=2), naive_gradients(model, examples, (None, 1))
    assert relative_error(ours, expected) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_the_fast_loop_misreads_gets_the_general_one(dtype):
    model = make_model("llama").to(dtype)
    for layer in model.model.layers:
        layer.mlp.act_fn = torch.nn.Tanh()
    assert Engine(model, paper_settings()).loop.forward == "packed"


def test_the_bergson_engine_agrees_and_leaves_the_model_frozen():
    model, examples = make_model(), mixed_examples()
    stock = engine_gradients(model, examples, engine="bergson", projections=2)
    assert relative_error(engine_gradients(model, examples, projections=2), stock) < 1e-4
    assert not any(weight.requires_grad for weight in model.parameters())


def test_the_bergson_engine_covers_fused_experts():
    model = make_model("olmoe", **GROUPED, num_experts=2, num_experts_per_tok=2)
    gradients = engine_gradients(model, random_examples([12, 11]), engine="bergson")
    assert gradients.shape[2] == 2 * (4 + 2 * 2)
    assert (gradients.norm(dim=-1) > 0).all()


def test_a_changed_architecture_falls_back_to_the_general_loop():
    model, examples = make_model("llama"), random_examples([12])
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    assert relative_error(engine_gradients(model, examples), naive_gradients(model, examples)) < 1e-4


@pytest.mark.parametrize("kind", ["olmo3", "gpt_neox", "opt"])
def test_a_gradient_does_not_depend_on_its_batch_or_place(kind):
    model, examples = make_model(kind), random_examples([20, 19, 200, 3, 20, 17])
    alone = torch.cat([engine_gradients(model, [example]) for example in examples])
    for budget in (1, 64, 4096):
        assert relative_error(engine_gradients(model, examples, batch_tokens=budget), alone) < 1e-5
    assert relative_error(engine_gradients(model, examples[::-1]).flip(0), alone) < 1e-5


@pytest.mark.parametrize("kind", ["olmo3", "gpt_neox", "opt"])
def test_batches_keep_to_the_token_budget_and_leave_out_what_has_no_loss(kind):
    lengths = [6, 0, 1, 5, 90, *[4] * 60]
    engine = Engine(make_model(kind), paper_settings(batch_tokens=100))
    batches = [rows for rows, _ in engine.gradients(random_examples(lengths), [""] * len(lengths))]
    assert sorted(row for rows in batches for row in rows) == [0, *range(3, len(lengths))]
    for rows in batches:
        sizes = [lengths[row] for row in rows]
        assert (max(sizes) * len(sizes) if engine.loop.pads else sum(sizes)) <= 100
    assert len(batches) <= 6


def test_projected_products_are_unbiased_for_modules_of_every_shape():
    model, examples = make_model("llama", num_hidden_layers=1, intermediate_size=160), random_examples([30])
    exact = torch.stack([gradient.square().sum() for gradient in full_gradients(model, examples[0]).values()])
    estimates = engine_gradients(model, examples, projections=200)[0].square().sum(-1) / exact
    assert ((estimates.mean(0) - 1).abs() < 4 * estimates.std(0) / 200**0.5).all()


def test_a_gradient_that_is_not_finite_names_its_example():
    model = make_model()
    model.model.embed_tokens.weight[199] = torch.inf
    with pytest.raises(CapprovError, match="example 1 is not finite"):
        engine_gradients(model, [Example([1, 2, 3, 4]), Example([5, 199, 7]), Example([8, 9])])


def test_few_samples_and_a_zero_module_give_finite_vectors_and_a_stable_mix():
    gradients = torch.randn(6, 1, 3, 256, generator=torch.Generator().manual_seed(0))
    gradients[:, :, 1] = 0
    gradients[5] = 0

    def mixture(order):
        value, query = torch.zeros(2, 1, 3, 256, 256)
        for row in order:
            add_second_moments(value if row < 3 else query, gradients[row : row + 1])
        return mix(value[0], query[0], 1000, 0.1, lambda _: None)

    forward, backward = mixture(range(6)), mixture(range(5, -1, -1))
    assert forward.components == 4
    assert forward.query_share == pytest.approx(backward.query_share, rel=1e-5)
    for normalization in ("global", "per_module"):
        vectors = Metric(normalization, forward.whitening[None]).vectors(gradients)
        assert vectors.isfinite().all()
        assert vectors[0].any()
        assert not vectors[5].any()


def test_running_out_of_memory_shrinks_the_batches():
    model, examples = make_model("gpt_neox"), random_examples([20] * 8)
    expected = engine_gradients(model, examples)

    def small_device(layer, inputs):
        if inputs[0].numel() > 45:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(small_device)
    assert relative_error(engine_gradients(model, examples), expected) < 1e-5
    with pytest.raises(CapprovError, match=r"example 0 alone \(60 tokens\)"):
        engine_gradients(model, random_examples([60]))


@pytest.mark.parametrize(("kind", "engine"), [("olmo3", "capprov"), ("gpt_neox", "capprov"), ("olmo3", "bergson")])
def test_bf16_gives_fp32_gradients_close_to_the_reference(kind, engine):
    examples = random_examples([70, 12])
    exact = engine_gradients(make_model(kind), examples)
    rough = engine_gradients(make_model(kind).bfloat16(), examples, precision="bf16", engine=engine)
    assert torch.cosine_similarity(exact.flatten(1), rough.flatten(1)).min() > 0.99


@needs_cuda
@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("tf32", 2e-2), ("bf16", 0.2)])
def test_cuda_agrees_with_the_cpu(kind, precision, tolerance):
    examples = mixed_examples()
    on_gpu = make_model(kind).to("cuda", torch.bfloat16 if precision == "bf16" else torch.float32)
    ours = engine_gradients(on_gpu, examples, precision=precision)
    assert relative_error(ours, naive_gradients(make_model(kind), examples)) < tolerance
