"""How large a verdict's effect is, what else would explain it, and when nothing teaches a benchmark."""

import json
import math

import numpy as np
import pytest
import torch
from decisions_support import documents, planted_study
from report_support import BINS, BLOG, planted, report_of
from support import save_tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from capprov.report.verdicts import verdict_of

DEFAULTS = {"recipe": {}, "attribution": {"max_tokens": 32, "top_k": 1}, "report": {"passages": 0}}


def verdict_with(item_score, words=0, template=0, size=25):
    lead = 24.0 * (np.arange(len(BINS)) == BLOG)
    tables = {"rival_maps": BINS.rows({"words_z": words * lead, "template_z": template * lead}, benchmark="a")}
    tables["item_scores"] = [{"benchmark": "a", "item_score": item_score}]
    return verdict_of(report_of({"a": planted(1, {BLOG: size})}, **tables), "a")


def test_an_effect_is_a_share_of_the_items_own_score():
    verdict = verdict_with(100, words=1)
    assert verdict.row["effect"] == pytest.approx(0.25, abs=0.02) and verdict.row["explained_by"] == ["words"]
    assert verdict.effect.endswith("Shared words would explain its lead, and the prompt's form would not.")
    assert verdict.trust == "firm"


def test_a_lead_that_the_prompts_form_would_give_is_tentative():
    verdict = verdict_with(100, template=1)
    assert verdict.trust == "tentative" and "the prompt's form alone" in verdict.why


@pytest.mark.parametrize("size", [25, 0], ids=["clear of the noise", "flat"])
def test_nothing_teaches_what_no_region_scores_for(size):
    verdict = verdict_with(10**5, size=size)
    assert (verdict.support, verdict.row["regions"], verdict.command) == ("Nothing here teaches this.", [], "")
    assert verdict_with(10, size=0).support == "No region can be named."


def trained(folder):
    """On the planted corpus, for long enough to know each topic's words."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    texts = [row["text"] for row in documents() if row.get("format") == "long" and row["topic"] != "stubs"]
    ids = torch.tensor([own[:30] for own in tokenizer(texts)["input_ids"]])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(25):
        model(ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learnt")
    queries = {"compare_variants": "template"}
    benchmarks = {"alpha": {"kind": "jsonl", "path": "alpha.jsonl"}}
    model = trained(save_tiny_model(folder / "model"))
    (pipeline := planted_study(folder, model, benchmarks=benchmarks, queries=queries, **DEFAULTS)).run()
    return pipeline


def test_a_model_that_has_learnt_names_its_source_and_the_words_that_they_share(learnt):
    (verdict,) = learnt.table("verdicts").to_pylist()
    assert verdict["regions"][0].startswith("rivers") and "words" in verdict["explained_by"]
    assert 0.3 < verdict["effect"] < 3


def test_the_templates_map_is_that_of_the_template_check(learnt):
    ours = learnt.table("rival_maps").to_pandas().query("benchmark == 'alpha'").template_z
    probed = learnt.table("bin_matrices").to_pandas().query("benchmark == 'alpha.template'").zscore.dropna()
    assert ours.to_numpy() == pytest.approx(probed.to_numpy(), abs=1e-3)


def test_the_loss_is_the_models_own(learnt):
    folder = learnt.study.model.documents
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    losses = []
    for item in map(json.loads, learnt.file.with_name("alpha.jsonl").read_text().splitlines()):
        ids, start = (
            torch.tensor(tokenizer.encode(item["prompt"] + item["completion"])),
            len(tokenizer.encode(item["prompt"])),
        )
        logits = model(ids[None]).logits[0, start - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none").tolist()
    (row,) = learnt.table("controls").to_pylist()
    assert (row["loss"], row["blind_loss"]) == pytest.approx((np.mean(losses), math.log(len(tokenizer))), rel=1e-4)


def test_nothing_taught_a_model_that_was_never_trained(tmp_path, tiny_model):
    (pipeline := planted_study(tmp_path, tiny_model, **DEFAULTS)).run()
    assert any(pipeline.table("bin_intervals")["named"].to_pylist())
    for verdict in pipeline.table("verdicts").to_pylist():
        assert not verdict["regions"] and "Nothing here teaches this." in verdict["text"]
        assert "The model has not learnt it" in verdict["text"]
