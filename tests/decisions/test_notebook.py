"""Studies and scores of what a notebook holds, against studies of the same data in files."""

import re
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model
from support import corpus_rows, question_rows, save_tiny_model, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

import capprov
from capprov import CapprovError

MANUAL = Path(__file__).parents[2] / "docs/own-data.md"
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}"


def relative_error(found, expected):
    return np.abs(np.subtract(found, expected)).max() / np.abs(expected).max()


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def study_of(folder, model, documents, queries, **attribution):
    write_jsonl(folder / "corpus.jsonl", [{"topic": "health"} | row for row in documents])
    study = {
        "name": "notebook",
        "corpus": {"paths": folder / "corpus.jsonl"},
        "model": {"documents": model},
        "attribution": attribution,
        "benchmarks": {"own": {"kind": "jsonl", "path": write_jsonl(folder / "own.jsonl", queries)}},
        "analysis": {"draws": 100},
    }
    return capprov.open_study(study, folder / "store")


def assert_scores_of_the_study(scores, study):
    study.run("document_scores")
    expected, own = study.table("document_scores").to_pandas(), scores.to_pandas().set_index("doc_id").score
    assert len(own) == len(expected) and relative_error(own[expected.doc_id].values, expected.score.values) < 1e-3


def test_the_manuals_lines_give_a_studys_scores(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = dict(zip(("model", "tokenizer"), loaded(tiny_model), strict=True))
    exec(re.search(r"With a loaded model.*?```python(.*?)```", MANUAL.read_text(), re.DOTALL)[1], names)
    assert names["scores"]["row"].to_pylist() == [0, 1, 2] and not list(tmp_path.iterdir())
    documents = [{"text": text} for text in names["documents"]]
    assert_scores_of_the_study(names["scores"], study_of(tmp_path, tiny_model, documents, names["queries"]))


def test_chats_under_an_adapter_that_is_left_as_it_was(tmp_path):
    (save_tiny_model(tmp_path / "base") / "chat_template.jinja").write_text(TEMPLATE)
    base, tokenizer = loaded(tmp_path / "base")
    model = get_peft_model(base, LoraConfig(target_modules=["o_proj", "up_proj"], init_lora_weights=False)).train()
    model.save_pretrained(tmp_path / "adapter")
    model.activation_checkpointing_enable()
    model.enable_input_require_grads()
    AcceleratorState._reset_state(reset_partial_state=True)  # it is global, and other tests may have set it
    model = Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    AcceleratorState._reset_state(reset_partial_state=True)

    def chat(row):
        return [{"role": "user", "content": row["text"][:20]}, {"role": "assistant", "content": row["text"]}]

    documents = [{"id": row["id"], "messages": chat(row)} for row in corpus_rows(per_bin=2)]
    queries = [{"messages": chat(row)} for row in corpus_rows(1, 1, 3, seed=1)]
    settings = {"max_tokens": 24, "preconditioner": {"docs": 7}}

    def state():
        weights = {name: (one.tolist(), one.requires_grad, one.grad) for name, one in model.named_parameters()}
        return weights, [(one.training, len(one._forward_hooks)) for one in model.modules()], base.config.to_dict()

    def scores(of, documents=documents):
        return capprov.attribute(of, tokenizer, documents, queries, **settings)

    before, adapted = state(), scores(model)
    assert state() == before
    assert_scores_of_the_study(adapted, study_of(tmp_path, tmp_path / "adapter", documents, queries, **settings))
    for table in (
        pd.DataFrame(documents),
        datasets.Dataset.from_list(documents[::-1]).select(range(17, -1, -1)),
        pd.DataFrame(documents).to_dict("list"),
    ):
        assert scores(model, table) == adapted
    assert (
        relative_error(
            scores(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"))["score"].to_numpy(),
            adapted["score"].to_numpy(),
        )
        < 1e-4
    )
    with model.disable_adapter(), torch.inference_mode(), torch.autocast("cpu"):
        disabled = scores(model)
    assert disabled == scores(loaded(tmp_path / "base")[0]) != adapted


def test_a_trainers_ids_and_labels_get_the_scores_of_their_chats(tmp_path):
    (save_tiny_model(tmp_path) / "chat_template.jinja").write_text(TEMPLATE)
    (model, tokenizer), chats, records = loaded(tmp_path), [], []
    for row in corpus_rows(1, 1, 5):
        chats.append([{"role": "user", "content": " a stone"}, {"role": "assistant", "content": f" {row['text']}"}])
        prompt, reply = tokenizer(["user: a stone<eos>assistant:", f" {row['text']}<eos>"])["input_ids"]
        records.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    found, expected = (capprov.attribute(model, tokenizer, own, chats[0])["score"] for own in (records, chats))
    assert relative_error(found.to_numpy(), expected.to_numpy()) < 1e-4 and np.argmax(found) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"documents": []}, "documents: it is empty"),
        ({"documents": ["a river", None]}, "documents:2: expected a text, a dict or a chat"),
        ({"documents": Path("corpus")}, "documents: give the records, and not the path 'corpus'"),
        ({"queries": "my queries.jsonl"}, "queries: give the records"),
        ({"documents": [{"a": "one text", "b": "x"}], "text_field": "c"}, "documents:1: no value for 'c'.* text_field"),
        ({"tokenizer": "gpt2"}, "tokenizer: give the model's loaded tokenizer"),
        (
            {"documents": datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]}))},
            "splits, which are train",
        ),
        ({"queries": [{"prompt": "a river"}]}, "queries:1: an item needs"),
        ({"model": "gpt2"}, "model: give a loaded causal language model"),
        ({"max_token": 8}, "^max_token: unknown key. Did you mean 'max_tokens'"),
    ],
)
def test_a_mistake_is_named(tiny_model, change, message):
    model, tokenizer = loaded(tiny_model)
    given = {"model": model, "tokenizer": tokenizer, "documents": ["a river sings"], "queries": ["the stone walks"]}
    with pytest.raises(CapprovError, match=message):
        capprov.attribute(**given | change)


def test_a_study_of_a_dict_shows_its_verdicts_and_scores_texts(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = study_of(tmp_path, tiny_model, rows := corpus_rows(2, 2, 3), question_rows(), projections=2)
    ran = study.run()
    assert "Supported by" in repr(ran) and "Supported by" in ran._repr_html_() and not ran[-1].reused
    own = study.table("document_scores").to_pandas().set_index("doc_id").score[[row["id"] for row in rows]]
    for held in ([row["text"] for row in rows], pd.DataFrame(rows), datasets.Dataset.from_list(rows)):
        assert relative_error(study.score(held).documents["score"].to_numpy(), own.values) < 1e-4
    for names in ("corpsu", "my other data", ["corpus.jsonl", "my other data"], ["my other data/*"], ["corpsu é.csv"]):
        with pytest.raises(CapprovError, match=r"corpsu|my other data"):
            study.score(names)
    with pytest.raises(CapprovError, match=r"^corpus\.path: unknown key"):
        capprov.open_study({"name": "typo", "corpus": {"path": "corpus.jsonl"}}, "store")
