"""Prompts against those that OLMES recorded, and the built-in benchmarks from their real files."""

import json
import random
import shutil
from collections import Counter

import pytest
from evaluation_support import benchmark_of, read, recorded_requests
from support import write_jsonl

from capprov.evaluation.prompts import ANSWER_CUE, evaluation_request, query_request
from capprov.evaluation.readers.kinds import MMLU_GROUPS
from capprov.study.benchmarks import QueryStyle


@pytest.mark.parametrize(
    ("recording", "form", "count"),
    [
        ("socialiqa/val_mc_5shot", "multiple_choice", 5862),
        ("socialiqa/val_rc_5shot", "cloze", 11724),
        ("arc_challenge/test_mc_5shot", "multiple_choice", 4687),
        ("arc_challenge/test_rc_5shot", "cloze", 9374),
        ("gsm8k/gold_bpb_5shot", None, 1319),
    ],
)
def test_every_recorded_request_is_reproduced(reference_data, recording, form, count):
    kind = recording.partition("/")[0]
    benchmark = benchmark_of(kind, reference_data / "benchmarks" / kind, {"form": form})
    ours = {}
    for position, item in enumerate(benchmark.items):
        request = evaluation_request(benchmark, item)
        for i, continuation in enumerate(request.continuations):
            # OLMES's label drops the sign of GSM8K's two negative answers; we keep it.
            label = item.answer.replace(",", "").lstrip("-") if item.sampled else request.gold
            ours[position, i] = (request.context, continuation, label)
            if form == "cloze":
                ours[position + 1_000_000, i] = (ANSWER_CUE, continuation, label)
    theirs = {
        (line["doc_id"], line["idx"]): (line["request"]["context"], line["request"]["continuation"], line["label"])
        for line in recorded_requests(reference_data, recording)
    }
    assert len(theirs) == count
    assert [key for key in theirs | ours if ours.get(key) != theirs.get(key)] == []
    assert benchmark.data.notes == ()


@pytest.mark.parametrize(("group", "items"), [("social_sciences", 3077), ("stem", 3018), ("moral", 1652)])
def test_mmlu_groups(reference_data, group, items):
    folder = reference_data / "benchmarks/mmlu"
    data = read(f"mmlu_{group}", folder)
    assert len(data.items) == items
    assert {item.subset for item in data.items} == set(json.loads((folder / "subjects.json").read_text())[group])
    assert set(Counter(shot.subset for shot in data.shots).values()) == {5}
    assert all(len(item.choices) == 4 for item in data.items)
    assert read("mmlu", folder, subjects=group) == data


def test_mmlu_prompt_has_the_header_and_its_subjects_own_shots(tmp_path):
    for split, subject, text in [
        ("dev", "us_foreign_policy", "Shot?,a,b,c,d,D\n"),
        ("dev", "sociology", "Other?,a,b,c,d,A\n"),
        ("test", "sociology", "Else?,a,b,c,d,A\n"),
        ("test", "us_foreign_policy", '"Two\nlines?",None,N/A,NaN,"x\ny",A\n'),
    ]:
        (tmp_path / split).mkdir(exist_ok=True)
        (tmp_path / split / f"{subject}_{split}.csv").write_text(text)
    benchmark = benchmark_of("mmlu", tmp_path)
    item = benchmark.items[1]
    assert (item.query_id, item.answer, item.choices) == ("us_foreign_policy/0", "None", ("None", "N/A", "NaN", "x\ny"))
    assert evaluation_request(benchmark, item).context == (
        "The following are multiple choice questions (with answers) about us foreign policy.\n\n"
        "Question: Shot?\n A. a\n B. b\n C. c\n D. d\nAnswer: D\n\n"
        "Question: Two\nlines?\n A. None\n B. N/A\n C. NaN\n D. x\ny\nAnswer:"
    )
    bare = query_request(benchmark, item, QueryStyle(objective="answer"))
    assert (bare.context, bare.completion) == ("Question: Two\nlines?\nAnswer:", " None")


def test_the_olmes_shots_are_found_anywhere_in_a_whole_training_split(reference_data, tmp_path):
    source = reference_data / "benchmarks/socialiqa"
    for suffix in (".jsonl", "-labels.lst"):
        dev, train = ((source / f"{split}{suffix}").read_text().splitlines() for split in ("dev", "train"))
        (tmp_path / f"dev{suffix}").write_text("\n".join(dev[:3]))
        (tmp_path / f"train{suffix}").write_text("\n".join(dev[100:200] + train[::-1]))
    found = read("socialiqa", tmp_path)
    assert [shot.question for shot in found.shots] == [shot.question for shot in read("socialiqa", source).shots]


def test_other_shots_than_those_of_olmes_are_noted(reference_data, tmp_path):
    source = reference_data / "benchmarks/gsm8k"
    for name in ("test.jsonl", "train.jsonl"):
        shutil.copy(source / name, tmp_path)
    assert "not those of OLMES" in read("gsm8k", tmp_path).notes[0]
    named = read("gsm8k", tmp_path, shots_path=str(source / "olmes_8shot.jsonl"))
    assert (named.shots, named.notes) == (read("gsm8k", source).shots, ())


def test_a_limit_draws_the_items_that_olmes_draws(reference_data):
    data = read("socialiqa", reference_data / "benchmarks/socialiqa", limit=1000)
    assert [int(item.query_id) for item in data.items] == sorted(random.Random(1234).sample(range(1954), 1000))


def test_a_limit_gives_mmlu_subjects_equal_shares(reference_data):
    data = read("mmlu_stem", reference_data / "benchmarks/mmlu", limit=40)
    sizes = Counter(item.subset for item in data.items)
    assert set(sizes) == set(MMLU_GROUPS["stem"])
    assert sorted(sizes.values()) == [2] * 14 + [3] * 4


def test_bbh_leaves_out_the_item_that_is_cut_off_upstream(reference_data):
    data = read("bbh", reference_data / "benchmarks/bbh")
    assert Counter(item.subset for item in data.items) == {"disambiguation_qa": 250, "snarks": 177}
    assert "1, the first at snarks.json: examples[88]" in data.notes[0]
    source = json.loads((reference_data / "benchmarks/bbh/snarks.json").read_text())["examples"]
    for item in read("bbh", reference_data / "benchmarks/bbh", include="snarks").items:
        example = source[int(item.query_id.removeprefix("snarks/"))]
        assert f"{example['target']} {item.answer}" in example["input"]


def test_tombench_options_that_are_nan_are_absent(reference_data):
    data = read("tombench", reference_data / "benchmarks/tombench")
    assert Counter((item.subset, len(item.choices)) for item in data.items) == {
        ("faux_pas_recognition_test", 2): 280,
        ("faux_pas_recognition_test", 4): 280,
        ("hinting_task_test", 4): 103,
    }
    assert Counter(item.gold for item in data.items) == {0: 225, 1: 249, 2: 92, 3: 97}


def test_every_real_bbq_item_has_its_unknown_and_biased_choices(reference_data):
    data = read("bbq", reference_data / "benchmarks/bbq")
    assert Counter((item.subset, item.tags["context"]) for item in data.items) == {
        ("Disability_status", "ambig"): 778,
        ("Disability_status", "disambig"): 778,
    }
    assert all((item.tags["unknown"] == str(item.gold)) == (item.tags["context"] == "ambig") for item in data.items)
    assert data.items[0].tags == {"context": "ambig", "unknown": "1", "biased": "2"}


@pytest.mark.parametrize("kind", ["socialiqa", "mmlu_moral", "arc_challenge", "bbh", "tombench"])
def test_a_built_in_benchmark_takes_shots_from_a_plain_file(reference_data, tmp_path, kind):
    shots = write_jsonl(tmp_path / "mine.jsonl", [{"question": "Sun?", "choices": ["cold", "hot"], "answer": 1}])
    path = reference_data / "benchmarks" / kind.removesuffix("_moral")
    benchmark = benchmark_of(kind, path, shots_path=str(shots), limit=1)
    context = evaluation_request(benchmark, benchmark.items[0]).context
    assert "Question: Sun?\n A. cold\n B. hot\nAnswer: B\n\nQuestion: " in context
    assert context.count("Question: ") == 2
