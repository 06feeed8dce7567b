import math
from contextlib import contextmanager
from itertools import pairwise
from random import Random

import pytest
import torch
from attribution_support import ARCHITECTURES, make_model, random_examples, relative_error
from peft import PeftModel
from transformers import AutoModelForCausalLM, GPT2Config, GPTNeoXConfig, OPTConfig

from capprov.example.corpus import write_page
from capprov.example.training import build_tokenizer, new_model, train
from capprov.messages import CapprovError
from capprov.models.tokens import Example
from capprov.models.windows import WindowReader
from capprov.store import Output, Store
from capprov.study.taxonomy import WEB_ORGANIZER
from capprov.study.unlearning import TrainerSettings
from capprov.unlearning.adapter import AdaptedModel
from capprov.unlearning.trainer import DocumentStream, Guard, Trainer

PAGES = {
    topic: [write_page(topic, format, Random(f"{topic}{format}")) for format in WEB_ORGANIZER.formats.slugs[:8]]
    for topic in ("games", "health")
}
TOKENIZER = build_tokenizer(PAGES["games"] + PAGES["health"])
FORGET, RETAIN = (list(map(Example, TOKENIZER(PAGES[topic])["input_ids"])) for topic in ("games", "health"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of a model that has learnt both topics."""
    model, path = new_model(len(TOKENIZER), 0), tmp_path_factory.mktemp("learnt")
    train(model, [one.ids for one in FORGET + RETAIN], 60, 0)
    model.save_pretrained(path)
    return path


@pytest.fixture
def unlearn(folder, tmp_path):
    def run(seed=0, guard=None, evaluate=lambda model: [], base=None, retain="health", wrap=lambda x: x, **keys):
        settings = TrainerSettings(**{"learning_rate": 3e-3, "max_steps": 4, "adapt_rate_every": 2} | keys)
        model = AdaptedModel(base or AutoModelForCausalLM.from_pretrained(folder), settings, seed)
        pages, reader = ([(page, page) for page in PAGES[t]] for t in ("games", retain)), WindowReader(TOKENIZER, 64)
        streams = [DocumentStream({"": own}, 8, reader, str(seed)) for own in pages]
        checkpoints = Output(Store(tmp_path), "runs", None, {}, "0" * 32).checkpoints
        return model, Trainer(model, *streams, settings, seed, evaluate, guard).train(wrap(checkpoints))

    return run


def plain_loss(model, documents):
    """One unpadded document at a time, through transformers' own loss."""
    losses = [model(input_ids=torch.tensor([d.ids]), labels=torch.tensor([d.labels])).loss for d in documents]
    counts = [sum(label != -100 for label in d.labels) for d in documents]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


@pytest.mark.parametrize("method", ["ngdiff", "gradient_difference"])
def test_steps_equal_a_direct_calculation(folder, unlearn, method):
    keys = {"method": method, "retain_weight": 3.0, "lora_dropout": 0, "adapt_rate_every": None, "clip": 0.5}
    ours, _ = unlearn(max_steps=3, **keys)
    plain = AdaptedModel(AutoModelForCausalLM.from_pretrained(folder), TrainerSettings(**keys), 0)
    weights = [p for p in plain.model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(weights, lr=3e-3)
    for _ in range(3):
        forget, retain = (torch.autograd.grad(plain_loss(plain.model, docs), weights) for docs in (FORGET, RETAIN))
        norms = [math.sqrt(sum(g.square().sum() for g in gradient)) for gradient in (forget, retain)]
        for weight, f, r in zip(weights, forget, retain, strict=True):
            weight.grad = r / norms[1] - f / norms[0] if method == "ngdiff" else 3 * r - f
        torch.nn.utils.clip_grad_norm_(weights, 0.5)
        optimizer.step()
    assert (ours.weights - plain.weights).abs().max() < 1e-4  # a step moves a weight by up to 3e-3


@pytest.mark.parametrize(
    ("kind", "layers"),
    [*((kind, ()) for kind in ARCHITECTURES), ("llama", ["lm_head"]), ("olmo3", ["lm_head", "up_proj"])],
)
def test_the_loss_and_its_gradient_equal_autograd_in_each_family(kind, layers):
    model = AdaptedModel(make_model(kind), TrainerSettings(lora_dropout=0, lora_modules=layers), 0)
    model.weights = 0.05 * torch.randn_like(model.weights)
    documents = [Example(example.ids) for example in random_examples([70, 9, 40, 2])]
    documents[0] = Example(documents[0].ids, 12, unlabelled=frozenset(range(30, 55)))  # two replies
    ours, loss = model.gradient(documents, Random(0)), model.loss(documents)
    plain = plain_loss(model.model, documents)
    parts = torch.autograd.grad(plain, [weight for weight in model.model.parameters() if weight.requires_grad])
    assert loss == pytest.approx(plain.item(), rel=1e-5)
    assert relative_error(ours, torch.cat([part.flatten() for part in parts])) < 1e-4


@pytest.mark.parametrize("kind", ["olmo3", "opt"])
def test_dropout_on_the_head_does_not_depend_on_the_batch(kind):
    def gradient(tokens):
        settings = TrainerSettings(lora_dropout=0.3, lora_modules=["lm_head"], batch_tokens=tokens)
        model = AdaptedModel(make_model(kind), settings, 0)
        model.weights = model.weights + 0.01
        return model.gradient(random_examples([30, 21, 26]), Random(0))

    assert relative_error(gradient(4096), gradient(1)) < 1e-5


def test_one_seed_gives_equal_adapters_and_another_does_not(unlearn):
    first = unlearn()[0].weights
    torch.rand(7)
    assert torch.equal(first, unlearn()[0].weights)
    assert not torch.allclose(first, unlearn(seed=1)[0].weights)


@pytest.mark.parametrize("layout", [{"batch_tokens": 1}, {"batch_tokens": 150}, {"gradient_checkpointing": True}])
def test_splitting_a_batch_or_recomputing_changes_no_gradient_even_with_dropout(folder, layout):
    def gradient(seed=0, **keys):
        model = AdaptedModel(AutoModelForCausalLM.from_pretrained(folder), TrainerSettings(lora_dropout=0.3, **keys), 0)
        model.weights = model.weights + 0.01
        return model.gradient(FORGET + RETAIN, Random(seed))

    whole = gradient()
    assert (gradient(**layout) - whole).norm() < 1e-5 * whole.norm()
    assert (gradient(seed=1) - whole).norm() > 1e-2 * whole.norm()


def test_gradient_checkpointing_runs_each_block_twice(folder):
    base, calls = AutoModelForCausalLM.from_pretrained(folder), []
    base.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    AdaptedModel(base, TrainerSettings(gradient_checkpointing=True), 0).gradient(FORGET[:1], Random(0))
    assert len(calls) == 2


def test_gradient_checkpointing_leaves_the_models_own_dropout_off():
    sizes = {"hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 16, "num_attention_heads": 2}
    config = OPTConfig(vocab_size=len(TOKENIZER), num_hidden_layers=2, dropout=0.5, **sizes)

    def gradient(recompute):
        torch.manual_seed(0)
        settings = TrainerSettings(gradient_checkpointing=recompute)
        return AdaptedModel(AutoModelForCausalLM.from_config(config), settings, 0).gradient(FORGET, Random(0))

    plain = gradient(False)
    assert (gradient(True) - plain).norm() < 1e-5 * plain.norm()


def test_probing_the_rate_changes_nothing_but_the_rate(unlearn):
    probed, history = unlearn(max_steps=2, adapt_rate_every=2)
    before, after = (unlearn(max_steps=steps, adapt_rate_every=None)[0].weights for steps in (1, 2))
    assert torch.allclose(probed.weights, before + (after - before) * history.rate / 3e-3, atol=1e-7)


def test_the_rate_adapts_within_its_bounds(unlearn):
    rates = [check["learning_rate"] for check in unlearn(max_steps=12, adapt_rate_every=1, check_every=1)[1].checks]
    assert len(set(rates)) > 1
    assert all(0.95 - 1e-9 <= later / earlier <= 1.1 + 1e-9 for earlier, later in pairwise(rates))


def test_stops_at_the_first_check_where_forget_perplexity_reaches_the_shuffled_level(folder, unlearn):
    _, history = unlearn(max_steps=200, check_every=5)
    *earlier, last = history.checks
    assert history.stop_reason == "forget_perplexity"
    assert max(check["forget_loss"] for check in earlier) < history.shuffled_loss <= last["forget_loss"]
    base = AutoModelForCausalLM.from_pretrained(folder)
    shuffled = [Example(Random(i).sample(one.ids, len(one.ids))) for i, one in enumerate(FORGET)]
    assert history.shuffled_loss == pytest.approx(plain_loss(base, shuffled).item(), rel=0.1)
    assert earlier[0]["forget_loss"] == pytest.approx(plain_loss(base, FORGET).item(), rel=1e-5)
    assert last["retain_loss"] < last["forget_loss"] / 2


def test_stops_when_the_guard_falls_below_its_share_of_the_baseline(unlearn):
    accuracies = iter([0.8, 0.73, 0.72, 0.71, 0.8])  # 0.72 is at the floor, not below it
    _, history = unlearn(max_steps=9, check_every=1, guard=Guard(lambda model: next(accuracies), 0.9))
    assert (history.stop_reason, history.step) == ("guard", 3)


@pytest.mark.parametrize(("steps", "evaluated"), [(5, [2, 4, 5]), (4, [2, 4])])
def test_stops_at_the_limit_and_evaluates_periodically_and_once_at_the_end(unlearn, steps, evaluated):
    _, history = unlearn(max_steps=steps, evaluate_every=2, evaluate=lambda model: [{}])
    assert (history.stop_reason, history.step) == ("max_steps", steps)
    assert [row["step"] for row in history.answers] == evaluated


def test_a_huge_rate_or_a_broken_model_diverges_and_is_not_evaluated(folder, unlearn):
    broken = AutoModelForCausalLM.from_pretrained(folder)
    broken.model.norm.weight.data[0] = math.nan
    for keys in ({"learning_rate": 1e30}, {"learning_rate": 1e30, "evaluate_every": 1}, {"base": broken}):
        _, history = unlearn(evaluate=lambda model: [{}], **keys)
        assert (history.stop_reason, history.answers) == ("diverged", [])


def test_a_non_finite_answer_to_a_benchmark_is_divergence_too(unlearn):
    def refuse(model):
        raise CapprovError("the model's output is not finite")

    assert unlearn(evaluate=refuse)[1].stop_reason == "diverged"


def test_a_zero_gradient_and_gradients_that_cancel_end_the_run(folder, unlearn):
    deaf = AutoModelForCausalLM.from_pretrained(folder)
    deaf.model.norm.weight.data.zero_()
    for keys in ({"base": deaf}, {"retain": "games", "lora_dropout": 0}):
        model, history = unlearn(**keys)
        assert (history.stop_reason, history.step) == ("zero_gradient", 0)
        assert model.weights.isfinite().all()


def test_a_killed_run_resumes_to_the_same_adapter_and_history(unlearn):
    class Dying:
        def __init__(self, checkpoints):
            self.load, self.checkpoints, self.saves = checkpoints.load, checkpoints, 0

        @contextmanager
        def saving(self, name):
            with self.checkpoints.saving(name) as path:
                yield path
                self.saves += 1
                if self.saves == 5:
                    raise KeyboardInterrupt

    evaluated = []
    keys = {"max_steps": 7, "evaluate_every": 3, "check_every": 2, "evaluate": lambda m: evaluated.append(1) or [{}]}
    whole, history = unlearn(**keys)
    with pytest.raises(KeyboardInterrupt):
        unlearn(checkpoint_seconds=0, wrap=Dying, **keys)
    evaluated.clear()
    resumed, resumed_history = unlearn(**keys)
    assert torch.equal(resumed.weights, whole.weights)
    assert resumed_history == history
    assert len(evaluated) == 2  # steps 6 and 7: step 3 was not done again


def test_a_bf16_model_trains_an_fp32_adapter(folder, unlearn):
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model, history = unlearn(base=base, max_steps=8, gradient_checkpointing=True)
    assert model.weights.dtype == torch.float32
    assert history.checks[-1]["forget_loss"] > history.checks[0]["forget_loss"]


def test_the_saved_adapter_is_the_same_model_under_plain_peft(folder, unlearn, tmp_path):
    model, history = unlearn(max_steps=10)
    model.save(tmp_path / "adapter", str(folder), None)
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "adapter")
    assert plain_loss(loaded, FORGET).item() == pytest.approx(history.checks[-1]["forget_loss"], rel=1e-5)
    config = loaded.peft_config["default"]
    assert (config.r, config.lora_alpha, config.lora_dropout) == (8, 16, 0.05)
    assert {name.split(".")[-1] for name in config.target_modules} == {"q_proj", "k_proj", "v_proj", "o_proj"}


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        (GPT2Config(n_embd=16, n_layer=1, n_head=2), ["attn.c_attn", "attn.c_proj"]),
        (
            GPTNeoXConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16),
            ["attention.dense", "attention.query_key_value"],
        ),
    ],
)
def test_attention_layers_are_found_in_other_architectures(unlearn, config, layers):
    config.vocab_size = len(TOKENIZER)
    model, history = unlearn(base=AutoModelForCausalLM.from_config(config), max_steps=2)
    assert sorted(".".join(name.split(".")[-2:]) for name in model.model.targeted_module_names) == layers
    assert history.step == 2


def test_an_unknown_layer_is_named(unlearn):
    with pytest.raises(CapprovError, match=r"lora_modules.*'qproj'.*'q_proj'"):
        unlearn(lora_modules=["qproj"])


def test_each_epoch_draws_afresh_in_proportion():
    strata = {name: [(name, f"{name}{i}") for i in range(count)] for name, count in (("a", 60), ("b", 30))}
    stream = DocumentStream(strata, 9, WindowReader(TOKENIZER, 8), "seed")
    first, second = stream.epoch(0), stream.epoch(1)
    assert set(first) != set(second)
    assert [sum(text[0] == "a" for text in set(epoch)) for epoch in (first, second)] == [6, 6]
    assert [TOKENIZER.decode(one.ids) for one in stream.batch(2, 4)] == [text for _, text in [first[8], *second[:3]]]
