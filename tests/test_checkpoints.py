"""The model that is scored is the one that the user saved, whatever else a trainer left in its folder."""

import json
import shutil

import pytest
import torch
import transformers
from attribution_support import engine_gradients, random_examples, relative_error
from families_support import tiny_family
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import save_tiny_model, write_study

from capprov import CapprovError, open_study
from capprov.corpus.encoders import Encoder
from capprov.models.loading import load_fresh_model, load_tokenizer, weightless_model
from capprov.models.pins import pin_model

IDS = torch.arange(1, 20)[None]


@pytest.fixture
def folder(tmp_path, tiny_model):
    return shutil.copytree(tiny_model, tmp_path / "model")


def logits(folder):
    return load_fresh_model(pin_model(str(folder)))(IDS).logits


def add_tensors(path, *names):
    save_file(load_file(path) | {name: torch.ones(32) for name in names}, path, {"format": "pt"})


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def save_adapter(base, folder, **options):
    config = LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "down_proj"])
    get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder, **options)
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.mlp.down_proj.bias",
        "model.layers.2.mlp.up_proj.weight",
        "model.embed_norm.weight",
        "lm_head.bias",
    ],
)
def test_a_tensor_of_the_text_that_finds_no_place_is_named(folder, name):
    add_tensors(folder / "model.safetensors", name)
    with pytest.raises(CapprovError, match=f"holds the tensor {name}, for which its config.json has no place"):
        logits(folder)


@pytest.mark.parametrize("kind", ["gpt2", "llava", "gemma3", "qwen3_5"])
def test_so_it_is_where_the_loader_renames_tensors(tmp_path, kind):
    tiny_family(kind, tmp_path)
    weights = {
        name.removeprefix("transformer."): one for name, one in load_file(tmp_path / "model.safetensors").items()
    }
    name = next(name for name in weights if "mlp" in name and "vis" not in name and name.endswith("weight"))
    save_file(weights | {name.replace("weight", "scale"): torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(CapprovError, match=r"holds the tensor .*mlp\.\w+\.scale,"):
        logits(tmp_path)


def test_extras_that_change_no_logit_still_run(folder, tiny_model):
    heads = ["v_head.summary.weight", "score.weight", "model.layers.2.eh_proj.weight"]
    towers = ["model.vision_tower.layers.0.weight", "model.mm_projector.0.bias", "visual.proj"]
    add_tensors(folder / "model.safetensors", *heads, *towers, "model.layers.0.self_attn.masked_bias")
    edit(folder / "config.json", num_nextn_predict_layers=1)
    assert logits(folder).equal(logits(tiny_model))


def test_a_head_that_was_trained_apart_is_not_tied_away(folder, tiny_model):
    edit(folder / "config.json", tie_word_embeddings=True)
    assert logits(folder).equal(logits(tiny_model))


def test_an_adapters_tensors_must_find_a_place_too(tmp_path, tiny_model):
    expected = logits(save_adapter(tiny_model, tmp_path))
    add_tensors(tmp_path / "adapter_model.safetensors", "v_head.summary.weight", "base_model.model.score.weight")
    assert logits(tmp_path).equal(expected)
    edit(tmp_path / "adapter_config.json", target_modules=["q_proj"])
    with pytest.raises(CapprovError, match=r"the tensor model\.layers\.0\.mlp\.down_proj\.lora_A.* and 3 more"):
        logits(tmp_path)


def test_a_labelling_model_may_have_another_head_but_no_other_layer(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    transformers.BertForPreTraining(transformers.BertConfig(vocab_size=400, **sizes)).save_pretrained(folder)
    assert len(Encoder.load(pin_model(str(folder)), transformers.AutoModel, 16).model.encoder.layer) == 2
    edit(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(CapprovError, match=r"holds the tensor .*encoder\.layer\.1\."):
        Encoder.load(pin_model(str(folder)), transformers.AutoModel, 16)


def save_again(source, folder, form):
    """Adds the weights in another form, and gives the name of its file."""
    if form == "shards":
        transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(folder, max_shard_size="20KB")
        return "model.safetensors.index.json"
    torch.save(
        {name: one.to(form) for name, one in load_file(source / "model.safetensors").items()},
        folder / "pytorch_model.bin",
    )
    return "pytorch_model.bin"


@pytest.mark.parametrize("form", ["shards", torch.float32, torch.bfloat16], ids=str)
def test_two_sets_of_weights_are_refused_before_any_work_unless_one_is_a_copy(tmp_path, folder, tiny_model, form):
    save_again(tiny_model, folder, form)
    assert logits(folder).equal(logits(tiny_model))
    name = save_again(save_tiny_model(tmp_path / "later", seed=1), folder, form)
    with pytest.raises(CapprovError, match=f"two different sets of weights: model.safetensors and {name}"):
        open_study(write_study(tmp_path, folder), tmp_path / "store").run("model_shapes")


def test_what_holds_no_weights_is_no_second_set(folder, tiny_model):
    (folder / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    for shard in ("model.safetensors", "model-00001-of-00002.safetensors"):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": shard}}))
        assert logits(folder).equal(logits(tiny_model))


def test_two_adapters_in_a_folder_or_two_sets_in_its_base_are_refused(tmp_path, folder):
    save_adapter(folder, save_adapter(folder, tmp_path / "twice"), safe_serialization=False)
    with pytest.raises(CapprovError, match=r"adapter_model\.safetensors and adapter_model\.bin"):
        logits(tmp_path / "twice")
    save_adapter(folder, tmp_path / "once")
    save_again(save_tiny_model(tmp_path / "later", seed=1), folder, "shards")
    with pytest.raises(CapprovError, match=f"{folder} holds two different sets"):
        logits(tmp_path / "once")


@pytest.mark.parametrize("kind", ["llama", "qwen2_moe", "gemma3"])
def test_a_trainers_keys_in_the_configuration_change_no_gradient(tmp_path, kind):
    def gradients():
        pin = pin_model(str(tmp_path))
        assert not weightless_model(pin).is_activation_checkpointing
        return engine_gradients(load_fresh_model(pin), random_examples([12, 7]))

    tiny_family(kind, tmp_path)
    expected, path = gradients(), tmp_path / "config.json"
    keys = dict.fromkeys(["gradient_checkpointing", "output_hidden_states", "output_router_logits"], True)
    keys |= {"attn_implementation": "flash_attention_2", "experts_implementation": "deepgemm"}
    keys |= {"return_dict": False, "use_cache": False}
    if inner := json.loads(path.read_text()).get("text_config"):
        edit(path, text_config=inner | keys)
    edit(path, output_attentions=True, **keys)
    assert relative_error(gradients(), expected) < 1e-6


@pytest.mark.parametrize("kind", ["gemma", "llama", "qwen2", "bert", "xglm"])
def test_weights_without_a_tokenizer_are_refused(tmp_path, kind):
    tiny_family(kind, tmp_path)
    with pytest.raises(CapprovError, match=f"{tmp_path} has no tokenizer files"):
        load_tokenizer(pin_model(str(tmp_path)))


@pytest.mark.parametrize("name", ["Gemma", "Llama", "Qwen2", "GPT2", "Bert", "T5"])
def test_a_tokenizers_settings_without_its_vocabulary_are_refused(tmp_path, tiny_model, name):
    (save_adapter(tiny_model, tmp_path) / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": f"{name}Tokenizer"})
    )
    with pytest.raises(CapprovError, match=f"{tmp_path} has no tokenizer files"):
        load_tokenizer(pin_model(str(tmp_path)))


def test_a_tokenizer_of_bytes_needs_no_vocabulary(tmp_path):
    tiny_family("llama", tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    assert load_tokenizer(pin_model(str(tmp_path))).tokenize("ab") == ["a", "b"]
