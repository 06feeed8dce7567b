import json
import shutil

import pytest
import torch
from support import paper_settings, save_tiny_model
from transformers import AutoModelForCausalLM

from capprov import CapprovError
from capprov.attribution.preflight import inspect_model
from capprov.models.loading import load_fresh_model, load_tokenizer
from capprov.models.pins import pin_model


@pytest.fixture
def folder(tmp_path, tiny_model):
    return shutil.copytree(tiny_model, tmp_path / "model")


def test_a_pin_covers_the_weights_and_not_the_place_or_a_trainers_logs(folder, tiny_model):
    for name in ("trainer_state.json", "training_args.bin", "notes.txt"):
        (folder / name).write_text("{}")
    pin = pin_model(str(folder))
    assert pin.fingerprint == pin_model(str(tiny_model)).fingerprint
    save_tiny_model(folder, seed=1)
    assert pin_model(str(folder)).fingerprint != pin.fingerprint
    with pytest.raises(CapprovError, match="changed after it was pinned"):
        load_fresh_model(pin)


def test_cut_off_weights_and_a_missing_folder_are_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(CapprovError, match=r"model\.safetensors is damaged or cut off"):
        pin_model(str(folder))
    with pytest.raises(CapprovError, match="nowhere is not a model folder"):
        pin_model(str(folder / "nowhere"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{}", "lacks the key"), ('{"added_tokens": []}', "Model missing"), ("{", "line 1"), (None, "serialization file")],
)
def test_a_broken_tokenizer_is_named_with_the_cause(folder, text, cause):
    path = folder / "tokenizer.json"
    path.write_text(text) if text else path.unlink()
    with pytest.raises(CapprovError, match=rf"{folder} \(AutoTokenizer\): .*{cause}"):
        load_tokenizer(pin_model(str(folder)))


def test_weights_of_another_shape_than_the_configuration_are_named(folder):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"intermediate_size": 7}))
    with pytest.raises(CapprovError, match=r"layers\.0\.mlp\.down_proj\.weight has the shape .* needs \[\d+, 7\]"):
        load_fresh_model(pin_model(str(folder)))


def test_weights_load_straight_to_the_device_with_no_kernels_from_the_hub(tiny_model, monkeypatch):
    pin = pin_model(str(tiny_model))
    assert not load_fresh_model(pin).use_kernels
    monkeypatch.setattr("capprov.models.loading.device", lambda: torch.device("meta"))
    monkeypatch.delattr(torch.nn.Module, "_apply")  # which would move a model that had loaded elsewhere
    model = load_fresh_model(pin)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {"meta"}


def test_a_model_too_large_for_the_gpu_is_named(tiny_model, monkeypatch):
    def exhaust(*args, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", exhaust)
    with pytest.raises(CapprovError, match=r"does not fit this GPU in fp32\. Use a larger GPU") as raised:
        load_fresh_model(pin_model(str(tiny_model)))
    assert raised.value.__context__ is None


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, {}, "is quantised"),
        ({}, {"projection_dim": 512}, "the preconditioner would take 15,393 GB"),
    ],
)
def test_preflight_refuses_what_would_fail_after_the_long_work(folder, config, settings, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with pytest.raises(CapprovError, match=message):
        inspect_model(pin_model(str(folder)), paper_settings(**settings))
