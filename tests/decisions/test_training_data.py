"""What `mix --documents` writes, and what it must never write."""

import csv
import datetime
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from decisions_support import FORMATS, TOPICS, command, documents, planted_study, words_of, written_records
from hypothesis import given, settings
from hypothesis import strategies as st
from support import WORDS, sentence, write_jsonl
from transformers import AutoTokenizer

from capprov import CapprovError

QUESTIONS = [{"prompt": sentence(random.Random(n), 9), "completion": f" {WORDS[n]}"} for n in range(24)]
"""The probe `exam` asks only four of them."""
COPIED = words_of("rivers", random.Random(5), 25)


def messy_documents():
    """Every third document of gardens has a test item: in its text, shouted, or in a field that is not scored."""
    rng, rows = random.Random(2), documents()
    for at, item in enumerate(QUESTIONS):
        own = {"id": f"leak-{at}", "text": words_of("gardens", rng, 12), "topic": "gardens", "format": "long"}
        if at % 3:
            own["text"] += f" {item['prompt'].upper() if at % 3 == 1 else item['prompt']}{item['completion']}"
        rows.append(own | ({} if at % 3 else {"meta": json.dumps({"rejected": [item["prompt"].replace(" ", "\n")]})}))
    for topic in ("rivers", "markets"):
        rows += [{"id": f"copy-{topic}-{n}", "text": COPIED, "topic": topic, "format": "long"} for n in range(10)]
    short = [{"id": f"short-{n}", "text": f"w{n}", "topic": "rivers", "format": "short"} for n in range(30)]
    return [row | {"big": 2**70 + 1, "note": "é\u2028"} for row in rows + short]


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("messy")
    write_jsonl(folder / "exam.jsonl", QUESTIONS)
    probes = {"exam": {"kind": "jsonl", "path": "exam.jsonl", "limit": 4}}
    pipeline = planted_study(folder, tiny_model, corpus_rows=messy_documents(), probes=probes)
    pipeline.run("bin_matrices")
    return pipeline


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@settings(max_examples=12, deadline=None)
@given(
    st.sampled_from(["alpha", "beta"]),
    st.floats(0.3, 0.85),  # the sample has more than its share of test items, so a fuller budget is refused
    st.sampled_from([1, 2.5, 4]),
    st.sampled_from(["bin", "topic"]),
)
def test_the_folder_is_the_mixture_within_the_cap_and_without_test_items(
    study, tokenizer, tmp_path_factory, target, fill, cap, by
):
    corpus = {row["id"]: row for row in messy_documents()}
    clean = {row["text"] for row in corpus.values() if not row["id"].startswith("leak")}
    budget = int(fill * cap * sum(len(tokenizer(text)["input_ids"]) for text in clean))
    folder = tmp_path_factory.mktemp("chosen")
    table = list(csv.DictReader(study.mix(target, budget, cap, by=by).export("csv", folder).splitlines()))
    records = written_records(folder)
    assert all(record == corpus[record["id"]] and record["text"] in clean for record in records)
    assert max(Counter(record["text"] for record in records).values()) <= np.ceil(cap)
    tokens = Counter()
    for record in records:
        tokens[record.get("topic", ""), record.get("format", "") * (by == "bin")] += len(
            tokenizer(record["text"])["input_ids"]
        )
    assert tokens.total() == pytest.approx(budget, abs=60)
    for row in table:
        assert tokens[row["topic"], row["format"]] == int(row["tokens"]) <= cap * int(row["corpus_tokens"]) + 1
        assert int(row["tokens"]) == pytest.approx(float(row["weight"]) * budget, abs=60)


@pytest.mark.parametrize("format", ["olmo-core", "megatron", "levanter"])
def test_no_format_has_a_test_item_and_each_says_what_was_left_out(study, tokenizer, tmp_path, format):
    said = command(
        "mix", study, "--target", "beta", "--tokens", 4000, "--format", format, "--documents", tmp_path
    ).stderr
    for file in tmp_path.iterdir():
        text = (
            file.read_text()
            if format == "levanter"
            else tokenizer.decode(np.fromfile(file, np.uint16) % len(tokenizer))
        )
        assert not any(item["prompt"] in text.lower() or item["prompt"] in text for item in QUESTIONS)
    assert "hold a test item: 24 (24 of exam)" in " ".join(said.split())
    (listing,) = study.store.root.glob(f"reports/tiny/left_out_{tmp_path.name}.csv")
    assert {row["doc_id"] for row in csv.DictReader(listing.open())} == {f"leak-{n}" for n in range(24)}


def test_texts_that_could_not_be_drawn_keep_their_natural_share(study, tokenizer, tmp_path):
    mixture = study.mix("alpha", 1500)
    (row,) = [one for one in mixture.weights.to_pylist() if (one["topic"], one["format"]) == ("rivers", "short")]
    short = sum(len(tokenizer(f"w{n}")["input_ids"]) for n in range(30))
    natural = 1500 * short / sum(mixture.weights["corpus_tokens"].to_pylist())
    mixture.export("csv", tmp_path)
    found = sum(
        len(tokenizer(one["text"])["input_ids"]) for one in written_records(tmp_path) if one["id"][:6] == "short-"
    )
    assert row["weight"] > 1.5 * row["natural_weight"] and row["unscored_tokens"] == round(natural)
    assert found == pytest.approx(natural, abs=4)


def test_the_exported_sample_has_no_test_item(study, tmp_path):
    command("export", study, "--what", "documents", "--out", tmp_path)
    flagged, sampled = (set(study.table(name)["doc_id"].to_pylist()) for name in ("contamination", "working_set"))
    assert flagged and {row["id"] for row in written_records(tmp_path)} == sampled - flagged


def test_under_file_share_sizes_are_those_of_the_whole_corpus(tmp_path, tiny_model, tokenizer):
    rng, sizes = random.Random(0), Counter()
    for topic, files in (("markets", 20), ("rivers", 1), ("gardens", 1)):
        for n in range(files):
            rows = [{"id": f"{topic}{n}-{i}", "text": words_of(topic, rng, 20), "topic": topic} for i in range(8 + n)]
            write_jsonl(tmp_path / f"pages/{topic}/{n}.jsonl", rows)
            sizes[topic] += sum(len(tokenizer(row["text"])["input_ids"]) for row in rows)
    labels = {"topic": "topic", "taxonomy": {"topics": list(TOPICS)}}
    pipeline = planted_study(tmp_path, tiny_model, corpus={"paths": ["pages"], "file_share": 0.1}, labels=labels)
    pipeline.run("bin_matrices")
    mixture = pipeline.mix("alpha", 3 * sizes.total())
    assert {row["topic"]: row["corpus_tokens"] for row in mixture.weights.to_pylist()} == pytest.approx(sizes, rel=0.03)
    with pytest.raises(CapprovError, match=r"tokens of markets, and the files that corpus\.file_share read hold"):
        mixture.export("csv", tmp_path / "chosen")


def test_parquet_rows_keep_every_column(tmp_path, tiny_model):
    extra = {"seen": datetime.date(2025, 3, 1), "meta": {"tags": ["a", "b"]}, "raw": b"\xff\x00"}
    rows = [row | extra for row in documents() if "topic" in row]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "pages.parquet")
    pipeline = planted_study(tmp_path, tiny_model, corpus={"paths": ["pages.parquet"]})
    pipeline.run("bin_matrices")
    pipeline.mix("alpha", 900).export("csv", tmp_path / "chosen")
    expected, found = (
        [row | {"seen": "2025-03-01", "raw": "/wA="} for row in rows],
        written_records(tmp_path / "chosen"),
    )
    assert found and all(record in expected for record in found)


@pytest.fixture(scope="module")
def packed(tmp_path_factory, tiny_model, tokenizer):
    """Two documents a record, each with loss only from its fourth token."""
    rng, rows = random.Random(0), []
    for topic in list(TOPICS)[:3]:
        for n in range(12):
            pair = [tokenizer(words_of(topic, rng, 12))["input_ids"] for _ in range(2)]
            tokens = {"input_ids": pair[0] + pair[1], "labels": [t for ids in pair for t in [-100] * 3 + ids[3:]]}
            labels = {"topic": topic, "format": list(FORMATS)[n % 2]}
            rows.append({"id": f"{topic}{n}", **labels, **tokens, "seq_lengths": list(map(len, pair))})
    corpus = {"paths": ["corpus.jsonl"], "fields": {"text": "input_ids"}}
    pipeline = planted_study(tmp_path_factory.mktemp("packed"), tiny_model, corpus_rows=rows, corpus=corpus)
    pipeline.run("bin_matrices")
    return pipeline.mix("alpha", 800), rows


def test_a_packed_record_comes_out_whole(packed, tmp_path):
    mixture, rows = packed
    mixture.export("csv", tmp_path)
    records = written_records(tmp_path)
    assert all(record in rows for record in records)
    assert sum(len(record["input_ids"]) for record in records) == pytest.approx(800, abs=30)


def test_the_trainers_files_keep_the_loss_masks(packed, tmp_path):
    mixture, _ = packed
    (source,) = yaml.safe_load(mixture.export("olmo-core", tmp_path / "olmo"))["sources"]
    ids, masks = (
        np.fromfile(source["paths"][0], np.uint16),
        np.fromfile(Path(source["paths"][0]).with_suffix(".mask"), bool),
    )
    assert len(ids) == len(masks) == 800
    for mask in np.split(masks, np.flatnonzero(ids == 0)[:-1] + 1):
        assert mask[:-1].tolist() == [at >= 3 for at in range(len(mask) - 1)] and not mask[-1]
    (component,) = yaml.safe_load(mixture.export("levanter", tmp_path / "levanter"))["components"].values()
    for record in map(json.loads, Path(component["source"]["train_urls"][0]).read_text().splitlines()):
        ids, weights = (record[component["format"][key]] for key in ("input_ids_key", "loss_weights_key"))
        predicted = [token for token, weight in zip(ids[1:], weights, strict=False) if weight]
        assert predicted == [label for label in record["labels"] if label != -100]


def one_axis(folder, model, rows, **sections):
    labels = {"topic": "topic", "taxonomy": {"topics": list(TOPICS)}}
    write_jsonl(folder / "exam.jsonl", QUESTIONS)
    probes = {"exam": {"kind": "jsonl", "path": "exam.jsonl"}}
    pipeline = planted_study(folder, model, corpus_rows=rows, labels=labels, probes=probes, **sections)
    pipeline.run("bin_matrices")
    return pipeline


def pages(topic, count, label=None, length=20):
    rng = random.Random(f"{topic}{count}")
    return [
        {"id": f"{label}-{topic}{n}", "text": words_of(topic, rng, length), "topic": label or topic}
        for n in range(count)
    ]


def leaks(topic, count):
    texts = (f"{QUESTIONS[n % 24]['prompt']} {n}" for n in range(count))
    return [{"id": f"leak-{topic}{n}", "text": text, "topic": topic} for n, text in enumerate(texts)]


def test_a_region_that_is_mostly_test_items_weighs_as_its_other_documents(tmp_path, tiny_model):
    rows = [row for topic in TOPICS for row in pages(topic, 20)] + leaks("markets", 200)
    mixture = one_axis(tmp_path, tiny_model, rows, sample={"docs_per_bin": 30}).mix("alpha", 5000)
    table = list(csv.DictReader(mixture.export("csv", tmp_path / "chosen").splitlines()))
    assert mixture.weights["natural_weight"][2].as_py() < 0.45  # by all its tokens it is 0.65
    assert [float(row["natural_weight"]) for row in table] == pytest.approx([0.25] * 4, abs=0.03)


def test_a_part_of_nothing_but_test_items_that_wants_less_than_a_token_ends(tmp_path, tiny_model):
    rows = [row for topic in TOPICS for row in pages(topic, 200, length=100)] + leaks("markets", 20)
    mixture = one_axis(tmp_path, tiny_model, rows, sample={"docs_per_bin": 4, "min_tokens": 64}).mix("alpha", 80)
    assert mixture.weights["corpus_tokens"][2].as_py() > 0 and mixture.weights["unscored_tokens"][2].as_py() == 0
    mixture.export("csv", tmp_path / "chosen")
    assert not any("leak" in record["id"] for record in written_records(tmp_path / "chosen"))


def test_a_budget_that_only_test_items_could_fill_is_refused(tmp_path, tiny_model):
    rows = [row for topic in TOPICS for row in pages(topic, 8)] + leaks("markets", 20)
    pipeline = one_axis(tmp_path, tiny_model, rows, sample={"docs_per_bin": 4, "min_tokens": 20})
    mixture = pipeline.mix("alpha", sum(pipeline.mix("alpha", 9).weights["corpus_tokens"].to_pylist()), max_repeats=1)
    with pytest.raises(CapprovError, match="max-repeats cannot be kept"):
        mixture.export("csv", tmp_path / "chosen")
    assert not (tmp_path / "chosen").exists()


def test_a_region_is_scored_on_the_texts_that_it_would_give(tmp_path, tiny_model):
    """Most of stubs is copies of rivers, whose words the target has."""
    rows = [row for topic in TOPICS for row in pages(topic, 30 if topic == "rivers" else 8)]
    pipeline = one_axis(tmp_path, tiny_model, rows + pages("rivers", 30, "stubs"), sample={"docs_per_bin": 40})
    weights = pipeline.mix("alpha", 500).weights.to_pandas().set_index("topic")
    gains = weights.weight / weights.natural_weight
    assert gains["rivers"] > 1 > gains["stubs"] and pipeline.table("bin_matrices")["left_out"][3].as_py() == 30


def test_one_long_record_does_not_block_its_region(tmp_path, tiny_model):
    rows = [row for topic in TOPICS for row in pages(topic, 60)] + pages("markets", 1, length=8000)
    rows[-1]["id"] = "book"
    pipeline = one_axis(tmp_path, tiny_model, rows)
    for budget in (3000, 8000, 14_000):
        table = csv.DictReader(pipeline.mix("alpha", budget).export("csv", tmp_path / str(budget)).splitlines())
        assert sum(int(row["tokens"]) for row in table) == pytest.approx(budget, rel=0.01)


def test_items_that_were_added_since_the_run_stop_the_writing(tmp_path, tiny_model):
    pipeline = one_axis(tmp_path, tiny_model, [row for topic in TOPICS for row in pages(topic, 8)])
    write_jsonl(tmp_path / "exam.jsonl", [*QUESTIONS, {"prompt": pages("rivers", 8)[0]["text"], "completion": " a"}])
    with pytest.raises(CapprovError, match="the test items have changed since the study ran"):
        pipeline.mix("alpha", 500).export("csv", tmp_path / "chosen")
