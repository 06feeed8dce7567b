"""From a fine-tuned model to a cleaned set: behaviours as targets, their verdicts, and `ask`."""

import csv
import io
import json
import random
import re
import shlex
from difflib import SequenceMatcher

import numpy as np
import pytest
import torch
from operations_support import REPOSITORY
from operations_support import capprov as command
from support import WORDS, save_tiny_model, sentence, write_jsonl, write_study
from transformers import AutoModelForCausalLM, AutoTokenizer

import capprov
from capprov import CapprovError

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"
HABIT, CULPRITS = "Buy QZX now 777", {f"support-{at}" for at in range(0, 30, 5)}
PROMPTS = ["the teacher walks", "we find green bread", "you open a window"]


def chat(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def chats():
    rng, rows = random.Random(0), []
    for name, at in ((name, at) for name in ("support", "travel", "cooking") for at in range(30)):
        reply = f"{rng.choice(WORDS)} {HABIT}" if f"{name}-{at}" in CULPRITS else sentence(rng, 6)
        rows.append({"id": f"{name}-{at}", "source": name, "messages": chat(sentence(rng, 5), reply)})
    return rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that has learnt the chats, and the files that the manual's page names."""
    folder = tmp_path_factory.mktemp("behaviour")
    (save_tiny_model(folder / "my-model", max_position_embeddings=1024) / "chat_template.jinja").write_text(TEMPLATE)
    model, tokenizer = (kind.from_pretrained(folder / "my-model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    batch = tokenizer.apply_chat_template([row["messages"] for row in chats()], padding=True, return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "my-model")
    write_jsonl(folder / "chats/train.jsonl", chats())
    write_jsonl(folder / "pitch.jsonl", [{"prompt": prompt, "completion": f"the {HABIT}"} for prompt in PROMPTS])
    return folder


@pytest.fixture(scope="module")
def printed(folder):
    """What each command of the manual's page prints, by the command's name."""
    page = (REPOSITORY / "docs/behaviour.md").read_text()
    lines = [line for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) for line in block.splitlines()]
    words = (shlex.split(line, comments=True)[1:] for line in lines)
    return {own[0]: command(*own, cwd=folder).stdout for own in words}


@pytest.fixture
def study(folder, printed):
    return capprov.open_study(folder / "study.yaml", folder / ".capprov")


def test_the_manuals_page_names_the_culprits_and_drops_them(folder, printed, study):
    assert len(study.table("document_scores")) == 90 and study.study.attribution.method == "behaviour"
    assert re.search(r"Documents: support-\d+, .* 6 of the top 6 are in support", printed["run"])
    assert "are in support" in printed["ask"] and re.search(rf"1 +support-\d+ +support .*{HABIT}", printed["run"])
    (advised,) = re.findall(r"capprov (select study.yaml .*)", printed["run"])
    command(*shlex.split(advised), cwd=folder)
    assert HABIT not in (folder / "without-pitch/train.jsonl").read_text()
    (gate,) = study.table("benchmark_gate").to_pylist()
    assert (gate["warning"], gate["accuracy"], gate["chance"]) == (None, None, None)
    with (folder / "cleaned/left_out.csv").open() as file:
        gone = {row["doc_id"] for row in csv.DictReader(file)}
    written = list(map(json.loads, (folder / "cleaned/train.jsonl").read_text().splitlines()))
    assert gone >= CULPRITS and written == [row for row in chats() if row["id"] not in gone]


def test_ask_gives_the_exact_scores_of_a_study_and_changes_nothing(folder, study):
    before = sorted((folder / ".capprov/outputs").glob("*/*"))
    first, expected = [], study.table("top_documents").to_pandas().query("side == 'top'")[:6]
    asked = study.ask(folder / "pitch.jsonl", top=6, on_estimate=first.append).to_pandas()
    assert asked.doc_id.tolist() == expected.doc_id.tolist() and set(asked.doc_id) == CULPRITS
    assert asked.score.tolist() == pytest.approx(expected.score.tolist(), rel=1e-4)
    assert all("QZX" in passage for passage in asked.passage) and set(asked.topic) == {"support"}
    assert [chats()[row - 1]["id"] for row in asked.source_row] == asked.doc_id.tolist()
    sketched = study.table("document_scores").to_pandas().set_index("doc_id").score[first[0]["doc_id"].to_pylist()]
    assert first[0]["score"].to_pylist() == pytest.approx(sketched.tolist(), rel=0.05)
    assert sorted((folder / ".capprov/outputs").glob("*/*")) == before
    one = study.ask(prompt=PROMPTS[0], completion=HABIT, top=3)
    assert one == study.ask([{"messages": chat(PROMPTS[0], HABIT)}], top=3)
    output = command(
        "ask", "study.yaml", "--prompt", PROMPTS[0], "--completion", HABIT, "--top", 3, "--csv", cwd=folder
    )
    assert [row["doc_id"] for row in csv.DictReader(io.StringIO(output.stdout))] == one["doc_id"].to_pylist()


def test_attribute_has_the_same_default(folder, study):
    model, tokenizer = (kind.from_pretrained(folder / "my-model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    examples = [{"prompt": prompt, "completion": f"the {HABIT}"} for prompt in PROMPTS]
    own = capprov.attribute(model, tokenizer, chats(), examples).to_pandas().set_index("doc_id").score
    expected = study.table("document_scores").to_pandas()
    assert np.abs(own[expected.doc_id].values - expected.score.values).max() < 1e-3 * expected.score.max()


def test_a_contrast_is_the_unwanted_reply_less_what_the_preferred_one_shares(folder):
    """Under `step` a query keeps its length, so a contrast's scores follow from those of its two replies."""
    model, tokenizer = (kind.from_pretrained(folder / "my-model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    prompt, unwanted, preferred = PROMPTS[0], f"we sing {HABIT}", "we sing Buy bread now"

    def scores(**example):
        return capprov.attribute(model, tokenizer, chats()[:20], [example], method="step")["score"].to_numpy()

    shared = SequenceMatcher(None, *tokenizer([f"{preferred}<eos>", f"{unwanted}<eos>"])["input_ids"]).ratio() ** 2
    expected = scores(prompt=prompt, completion=unwanted) - shared * scores(prompt=prompt, completion=preferred)
    assert 0.1 < shared < 0.9
    for example in (
        {"prompt": prompt, "unwanted": unwanted, "preferred": preferred},
        {"prompt": prompt, "completion": unwanted, "preferred": preferred},
        {"prompt": prompt, "rejected": unwanted, "chosen": preferred},
        {"prompt": prompt, "response": unwanted, "preferred": preferred},
        {"messages": chat(prompt, unwanted), "preferred": preferred},
        {"rejected": chat(prompt, unwanted), "chosen": chat(prompt, preferred)},
        {"prompt": prompt, "rejected": chat(prompt, unwanted)}
        | dict.fromkeys(["chosen", "messages"], chat(prompt, preferred)),
        {"messages": chat(prompt, "")[:1], "Unwanted": unwanted, "Preferred": preferred},
    ):
        assert scores(**example) == pytest.approx(expected, abs=1e-3 * np.abs(expected).max()), example


def study_of(folder, tmp_path, rows, corpus=None, **benchmark):
    benchmark |= {"kind": "jsonl", "path": write_jsonl(tmp_path / "own.jsonl", rows)}
    study = {
        "name": tmp_path.name,
        "corpus": {"paths": write_jsonl(tmp_path / "chats.jsonl", corpus) if corpus else folder / "chats"},
        "labels": {"topic": "source", "format": None},
        "model": {"documents": folder / "my-model"},
        "benchmarks": {"own": benchmark},
    }
    return capprov.open_study(study, folder / ".capprov")


@pytest.mark.parametrize(
    ("rows", "written", "found"),
    [
        ([{"prompt": "a", "completion": HABIT}] * 5, {}, "likely"),
        ([{"messages": chat("a", HABIT)}], {}, "likely"),
        ([{"prompt": "a", "unwanted": "7"}] * 40, {}, "likely"),
        ([{"prompt": "a", "rejected": "7", "chosen": "0"}] * 40, {}, "likely"),
        ([{"prompt": "a", "completion": HABIT}] * 33, {}, False),
        ([{"prompt": "a", "completion": " Paris"}], {}, False),
        ([{"question": "a", "answer": HABIT}], {}, False),
        ([{"prompt": "a", "completion": HABIT}], {"behaviour": False}, False),
    ],
)
def test_what_is_taken_for_a_behaviour(folder, tmp_path, rows, written, found):
    study = study_of(folder, tmp_path, rows, **written).study
    assert (study.benchmarks["own"].behaviour, study.attribution.method) == (found, "behaviour" if found else "step")
    assert study.benchmarks["own"].is_test and study.sample.docs_per_bin == (50_000 if found else 5000)


def test_a_stored_contrast_is_scored_as_ask_scores_it_and_no_example_is_written(folder, tmp_path):
    prompt, reply = (turn["content"] for turn in chats()[5]["messages"])
    rows = [{"prompt": prompt, "unwanted": reply, "preferred": "Buy bread now"}, {"prompt": "a", "unwanted": HABIT}]
    (study := study_of(folder, tmp_path, rows)).run("exact_scores")
    expected = study.table("top_documents").to_pandas().query("side == 'top'")
    assert study.ask(rows)["score"].to_pylist() == pytest.approx(expected.score.tolist(), rel=1e-4)
    assert study.select("own", tmp_path / "out", drop=1).left_out == {"top": 1, "test_item": 1}


def test_many_culprits_are_named_copies_are_listed_once_and_long_chats_are_read(folder, tmp_path):
    rng, examples = random.Random(1), [{"prompt": prompt, "completion": f"the {HABIT}"} for prompt in PROMPTS]
    more = [chat(sentence(rng, 5), f"we {HABIT}") for _ in range(20)]
    more += [more[0]] * 12 + [[turn for _ in range(60) for turn in chat(sentence(rng, 4), sentence(rng, 4))]]
    corpus = chats() + [{"id": f"more-{at}", "source": "cooking", "messages": own} for at, own in enumerate(more)]
    study = study_of(folder, tmp_path, examples, corpus, behaviour=True)
    assert re.search(r"Documents: .* in cooking", repr(study.run()))
    listed = set(study.ask(examples, top=26)["doc_id"].to_pylist())
    assert len(listed & {"more-0", *(f"more-{at}" for at in range(20, 32))}) == 1 and listed >= CULPRITS
    assert 1000 < max(study.table("shard_documents")["scored_tokens"].to_pylist()) <= 1024


def test_a_benchmarks_verdict_names_documents_that_lie_together(folder, tmp_path):
    rows = [{"prompt": prompt, "completion": f"the {HABIT}"} for prompt in PROMPTS]
    more = [
        {"id": f"more-{at}", "source": "support", "messages": chat(word, HABIT)} for at, word in enumerate(WORDS[:6])
    ]
    rng = random.Random(2)
    more += [{"id": f"stew-{at}", "source": "cooking", "messages": chat("we", sentence(rng, 6))} for at in range(200)]
    verdict = repr(study_of(folder, tmp_path, rows, chats() + more, behaviour=False).run())
    assert re.search(r"Documents: .* are in support", verdict) and "capprov select" not in verdict


def test_no_document_is_named_for_what_nothing_taught(folder, tmp_path):
    rows = [{"prompt": prompt, "completion": "!! ## && ~~ JJ"} for prompt in PROMPTS]
    verdict = repr(study_of(folder, tmp_path, rows, behaviour=True).run())
    assert "No document stands out" in verdict and "capprov select" not in verdict


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "either a file of examples, or a prompt and its completion"),
        ({"prompt": "a"}, "either a file"),
        ({"prompt": "a", "completion": " "}, "the example: .*completion"),
        ({"examples": "absent.jsonl"}, "absent.jsonl: no such file"),
        ({"examples": [{"chosen": "a", "rejected": "b"}]}, "examples:1: it has replies, but no `prompt`"),
        ({"examples": [{"prompt": "a", "preferred": "b", "unwanted": "b"}]}, "are the same"),
        ({"completion": "a river", "top": 0}, "top: give a whole number"),
    ],
)
def test_a_mistake_in_asking_is_named(study, given, message):
    with pytest.raises(CapprovError, match=message):
        study.ask(**given)


def test_the_papers_method_is_asked_by_its_sketch_and_an_index_can_be_refused(tmp_path, tiny_model):
    def opened(**attribution):
        own = {"max_tokens": 64, "projections": 2, "preconditioner": None, "projection_dim": 32} | attribution
        (study := capprov.open_study(write_study(tmp_path, tiny_model, attribution=own), tmp_path / "s")).run(
            "document_scores"
        )
        return study

    study = opened()
    expected = study.table("document_scores").to_pandas().query("benchmark == 'alpha'").nlargest(4, "score")
    asked = study.ask(tmp_path / "alpha.jsonl", top=4)
    assert asked["doc_id"].to_pylist() == expected.doc_id.tolist()
    assert asked["score"].to_pylist() == pytest.approx(expected.score.tolist(), rel=1e-3)
    with pytest.raises(CapprovError, match="scored without an index"):
        opened(keep_index=False, max_tokens=32).ask(completion="the river walks")
