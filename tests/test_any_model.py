"""Models as users bring them: adapters, positions that depend on length, spare tokens, and code of their own."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from attribution_support import GROUPED, engine_gradients, make_model, naive_gradients, random_examples, relative_error
from families_support import tiny_family
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import corpus_rows, paper_settings, save_tiny_model, write_jsonl, write_study
from test_families import check_evaluation, check_kronecker_factors, check_unlearning

import capprov
from capprov import CapprovError
from capprov.attribution.engine import Engine
from capprov.attribution.preflight import batching_fault
from capprov.evaluation.generation import Sampling, generate
from capprov.models.loading import load_fresh_model, load_tokenizer, release_model
from capprov.models.pins import pin_model

PLAIN = {"max_tokens": 64, "projections": 1, "preconditioner": None}
LONGROPE = {"rope_type": "longrope", "factor": 8.0, "short_factor": [1.0] * 4, "long_factor": [7.0] * 4}


def opened(folder, model, attribution=None, **sections):
    study = write_study(folder, model, attribution=PLAIN | (attribution or {}), **sections)
    return capprov.open_study(study, root=folder / "store")


def scores(pipeline):
    pipeline.run("document_scores")
    return pipeline.table("document_scores").to_pandas().sort_values(["benchmark", "doc_id"]).score.to_numpy().copy()


def adapter(base, folder, added_tokens=0, **options):
    """Saves an adapter, and gives the model that peft itself runs."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(model.config.vocab_size + added_tokens, mean_resizing=False)
    config = LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["q_proj", "down_proj"]} | options)
    adapted = get_peft_model(model, config).eval()
    adapted.save_pretrained(folder, save_embedding_layers=bool(added_tokens))
    return adapted


def name_base(folder, name):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": name}))


def test_an_adapter_alone_or_beside_its_base_gives_the_merged_models_scores(tmp_path, tiny_model):
    adapter(tiny_model, tmp_path / "alone").merge_and_unload().save_pretrained(tmp_path / "merged")
    load_tokenizer(pin_model(str(tiny_model))).save_pretrained(tmp_path / "merged")
    shutil.copytree(tiny_model, shutil.copytree(tmp_path / "alone", tmp_path / "beside"), dirs_exist_ok=True)
    name_base(tmp_path / "beside", "somewhere/else")
    merged = scores(opened(tmp_path, tmp_path / "merged"))
    assert relative_error(scores(opened(tmp_path, tiny_model)), merged) > 0.1
    for name in ("alone", "beside"):
        assert relative_error(scores(opened(tmp_path, tmp_path / name)), merged) < 1e-4


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"added_tokens": 3}])
def test_other_kinds_of_adapter_give_the_logits_that_peft_gives(tmp_path, tiny_model, options):
    adapted, ids = adapter(tiny_model, tmp_path, **options), torch.arange(20)[None]
    assert relative_error(load_fresh_model(pin_model(str(tmp_path)))(ids).logits, adapted(ids).logits.detach()) < 1e-5


def test_an_adapters_pin_follows_its_base_from_a_relative_path(tmp_path, tiny_model):
    base, folder = shutil.copytree(tiny_model, tmp_path / "base"), tmp_path / "runs/tuned"
    adapter(base, folder)
    name_base(folder, "./base")
    before = pin_model(str(folder)).fingerprint
    (base / "generation_config.json").write_text("{}")
    assert pin_model(str(folder)).fingerprint != before
    for name, cause in (("/no/such/folder", "base model that .* names: /no/such/folder"), (str(folder), "not lead to")):
        name_base(folder, name)
        with pytest.raises(CapprovError, match=cause):
            pin_model(str(folder))


def test_a_trainers_output_folder_is_not_taken_for_the_base_that_it_is_named_after(tmp_path, tiny_model):
    base, folder = shutil.copytree(tiny_model, tmp_path / "base"), tmp_path / "out/base/step-1"
    adapter(base, folder)
    name_base(folder, "base")
    shutil.copytree(tiny_model, folder.parent, dirs_exist_ok=True)
    assert pin_model(str(folder)).root.name == str(base)
    shutil.copytree(tiny_model, folder.parent / "base")
    with pytest.raises(CapprovError, match=f"may be {base} or {folder.parent}/base"):
        pin_model(str(folder))


def test_an_adapter_on_a_tied_embedding_leaves_the_head_alone(tmp_path):
    base = save_tiny_model(tmp_path / "base", tie_word_embeddings=True)
    adapted, ids = adapter(base, tmp_path, target_modules=["embed_tokens", "q_proj"]), torch.arange(1, 20)[None]
    assert relative_error(load_fresh_model(pin_model(str(tmp_path)))(ids).logits, adapted(ids).logits.detach()) < 1e-5


def test_a_processors_chat_template_is_the_tokenizers(tmp_path, tiny_model):
    path = shutil.copytree(tiny_model, tmp_path / "model") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"processor_class": "LlavaProcessor"}))
    path.with_name("chat_template.json").write_text(json.dumps({"chat_template": "<{{ messages[0].content }}>"}))
    chat = [{"role": "user", "content": "a stone"}]
    assert load_tokenizer(pin_model(str(path.parent))).apply_chat_template(chat, tokenize=False) == "<a stone>"


def test_an_adapter_that_cannot_be_merged_whole_is_refused(tmp_path, tiny_model):
    adapter(tiny_model, tmp_path / "cut")
    path = tmp_path / "cut/adapter_model.safetensors"
    save_file({name: one for name, one in load_file(path).items() if "layers.1" not in name}, path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)).save_pretrained(tmp_path)
    for folder, cause in ((tmp_path / "cut", "missing adapter keys"), (tmp_path, "a learnt prompt")):
        with pytest.raises(CapprovError, match=f"cannot merge the adapter .*{cause}"):
            load_fresh_model(pin_model(str(folder)))


def longrope(kind="phi3"):
    rope = LONGROPE | {"original_max_position_embeddings": 34}
    own = {"original_max_position_embeddings": 34, "sliding_window": None}
    if kind == "phimoe":
        rope, own = rope | {"short_mscale": 1.0, "long_mscale": 1.5}, GROUPED | {"num_local_experts": 4}
    return make_model(kind, rope_parameters=rope, max_position_embeddings=256, vocab_size=400, eos_token_id=0, **own)


@pytest.mark.parametrize(("kind", "engine"), [("phi3", "capprov"), ("phi3", "bergson"), ("phimoe", "capprov")])
def test_a_text_has_the_rotary_positions_of_its_own_length(kind, engine):
    model, examples = longrope(kind), random_examples([33, 34, 35, 36, 40])
    names = [module.name for module in Engine(model, paper_settings()).modules]
    expected = naive_gradients(model, examples, names=names)
    for batch_tokens in (1, 4096):
        found = engine_gradients(model, examples, batch_tokens=batch_tokens, engine=engine)
        assert max(map(relative_error, found, expected)) < 1e-4


def test_it_has_them_in_evaluation_generation_and_unlearning_too(tiny_model):
    model, tokenizer = longrope(), load_tokenizer(pin_model(str(tiny_model)))
    check_kronecker_factors(model)
    check_evaluation(model, tokenizer)
    prompt, new = random_examples([31])[0].ids, []
    while len(new) < 12:
        new.append(int(model(torch.tensor([prompt + new])).logits[0, -1].argmax()))
    assert generate(model, tokenizer, {"": prompt}, Sampling(12, stops=()))[""] == [tokenizer.decode(new)]
    check_unlearning(model)


def test_only_a_cut_past_the_short_length_gives_results_a_new_address(tmp_path):
    longrope().save_pretrained(tmp_path)
    pin = pin_model(str(tmp_path))
    assert pin.reading(34) == pin.fingerprint == f"folder@{pin.revision}" != pin.reading(35)


def test_a_token_without_an_embedding_is_a_fault_only_in_a_text_that_uses_it(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<sound>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    assert relative_error(scores(opened(tmp_path, folder)), scores(opened(tmp_path, tiny_model))) < 1e-6
    write_jsonl(tmp_path / "corpus.jsonl", [corpus_rows()[0] | {"id": "noisy", "text": "a <sound> stone"}])
    with pytest.raises(CapprovError, match=f"document 'noisy' holds token {len(tokenizer) - 1}"):
        scores(opened(tmp_path, folder))
    write_jsonl(tmp_path / "alpha.jsonl", [{"id": "q7", "prompt": "a <sound>", "completion": " stone"}])
    with pytest.raises(CapprovError, match="alpha, item q7 holds token"):
        opened(tmp_path, folder).run("benchmark_results")


def test_notes_and_scripts_in_the_models_folder_take_no_gradient_again(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "train.py").write_text("pass")
    scores(opened(tmp_path, folder))
    (folder / "train.py").unlink()
    for name in ("tokenizer_notes.md", "vocabulary.txt", "convert.py", "train_config.json", "tokenizer.json.bak"):
        (folder / name).write_text("{}")
    assert all(one.reused for one in opened(tmp_path, folder).run("document_scores"))
    release_model()
    assert len(scores(opened(tmp_path, folder, {"projections": 2}))) == 72  # it still loads


OWN_CODE = """
import torch
from transformers import Olmo3Config, Olmo3ForCausalLM
from transformers.models.olmo3.modeling_olmo3 import Olmo3MLP

class OddConfig(Olmo3Config):
    model_type = "odd"

class OddMLP(Olmo3MLP):
    def forward(self, x):
        plain = super().forward
        return {}

class Odd(Olmo3ForCausalLM):
    config_class = OddConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp = OddMLP(config)
        self.post_init()
"""


def with_own_code(folder, tiny_model, expression):
    shutil.copytree(tiny_model, folder)
    (folder / "odd.py").write_text(OWN_CODE.format(expression))
    classes = {"AutoConfig": "odd.OddConfig", "AutoModelForCausalLM": "odd.Odd"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "odd", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    return {"documents": str(folder), "trust_remote_code": True}


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("plain(x + x.mean(1, keepdim=True))", "it is not causal"),
        ("plain(x + x.mean(0, keepdim=True))", "depend on the other documents of its batch"),
        ("plain(x if x.shape[1] < 50 else x.flip(-1))", "or on their length"),
        ("plain(x) + (x @ self.up_proj.weight.T)[..., :32]", r"layers\.0\.mlp\.up_proj is \d+% off"),
        ("plain(x.view(1, x.shape[1], 32))", r"fails on a batch of documents \(RuntimeError"),
    ],
)
def test_preflight_refuses_a_family_that_nobody_foresaw(tmp_path, tiny_model, expression, cause):
    model = with_own_code(tmp_path / f"odd{len(expression)}", tiny_model, expression)
    with pytest.raises(CapprovError, match=f"cannot be scored: .*{cause}") as raised:
        opened(tmp_path, model).run("benchmark_gate")
    assert "engine" not in str(raised.value)


def test_a_layer_whose_rows_are_not_tokens_is_scored_one_document_at_a_time(tmp_path, tiny_model):
    model = with_own_code(tmp_path / "turned", tiny_model, "plain(x.transpose(0, 1)).transpose(0, 1)")
    assert relative_error(scores(opened(tmp_path, model)), scores(opened(tmp_path, tiny_model))) < 1e-4
    kronecker = {"method": "kronecker", "preconditioner": {"docs": 20}}
    assert relative_error(*(scores(opened(tmp_path, one, kronecker)) for one in (model, tiny_model))) < 5e-3


def test_another_engine_is_recommended_only_once_it_has_passed(tmp_path, tiny_model):
    model = with_own_code(tmp_path / "twice", tiny_model, "plain(x + plain(x))")
    with pytest.raises(CapprovError, match=r"It passes with attribution\.engine: capprov"):
        opened(tmp_path, model, {"engine": "bergson"}).run("preflight")
    assert np.isfinite(scores(opened(tmp_path, model))).all()


@pytest.mark.parametrize("kind", ["qwen2_moe", "gemma3"])
def test_both_engines_score_shared_experts_and_only_the_text_part(tmp_path, tiny_model, kind):
    tiny_family(kind, tmp_path / "model")
    load_tokenizer(pin_model(str(tiny_model))).save_pretrained(tmp_path / "model")
    ours, stock = (opened(tmp_path, tmp_path / "model", {"engine": engine}) for engine in ("capprov", "bergson"))
    assert relative_error(scores(ours), scores(stock)) < 1e-3
    modules, weights = ours.table("model_modules").to_pandas(), ours.table("model_weights").to_pandas()
    assert len(modules) == {"qwen2_moe": 2 * (4 + 4 * 2 + 4), "gemma3": 2 * 7}[kind]
    assert weights.weights[weights.scored].sum() == (modules.inputs * modules.outputs).sum()
    everything = load_fresh_model(pin_model(str(tmp_path / "model"))).num_parameters()
    share = weights.weights[weights.scored].sum() / everything
    assert ours.output("preflight").facts["scored"].startswith(f"Scored: {share:.0%} of the model's weights")


def test_a_mixture_of_experts_runs_to_the_end_under_either_method(tmp_path, tiny_model):
    tiny_family("qwen2_moe", tmp_path / "model")
    load_tokenizer(pin_model(str(tiny_model))).save_pretrained(tmp_path / "model")
    for attribution in ({}, {"method": "kronecker", "preconditioner": {"docs": 20}, "top_k": 2}):
        pipeline = opened(tmp_path, tmp_path / "model", attribution)
        for asset in ("benchmark_gate", "exact_scores" if attribution else "document_scores"):
            pipeline.run(asset)
        row = pipeline.table("document_scores").to_pylist()[0]
        parts = pipeline.explain(row["doc_id"], row["benchmark"]).tokens
        assert sum(parts["part"].to_pylist()) == pytest.approx(row["score"], abs=1e-4)
        assert ("routed experts are left out" in pipeline.output("preflight").facts["scored"]) == bool(attribution)


def test_recomputing_a_mixture_of_experts_gives_the_same_gradients(monkeypatch):
    model, examples = make_model("olmoe"), random_examples([20, 9])
    expected = engine_gradients(model, examples)
    monkeypatch.setattr("capprov.attribution.hooked.tokens_that_fit", lambda *_: 1)
    assert relative_error(engine_gradients(model, examples), expected) < 1e-5


@pytest.mark.slow
def test_rounding_in_a_fragile_model_is_no_fault():
    pin = pin_model("EleutherAI/pythia-70m")
    assert batching_fault(load_fresh_model(pin), load_tokenizer(pin), paper_settings()) is None
