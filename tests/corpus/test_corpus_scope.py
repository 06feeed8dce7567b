"""Labelling only what the sample needs. The oracles are `scope: all`, and the labels that a simulation planted."""

import gzip
import json
import random
from collections import Counter

import numpy as np
import pytest
from classifier_support import save_classifier
from corpus_support import (
    build,
    by_priority,
    estimated_tokens,
    open_corpus,
    page,
    stored_documents,
    without_files,
    write_rows,
)
from support import sentence, write_study

import capprov
from capprov import CapprovError
from capprov.corpus.statistics import size_intervals

TOPICS, FORMATS = ["a", "b", "c", "d"], ["x", "y", "z"]
TAXONOMY = {"topics": TOPICS, "formats": FORMATS}
SAMPLE = {"scope": "sample"}
FEW = {"preconditioner": {"docs": 30}}


def skewed(count):
    """The largest bin is 100 times the smallest."""
    draw = random.Random(0)
    topics, formats = draw.choices(TOPICS, [20, 8, 3, 1], k=count), draw.choices(FORMATS, [5, 2, 1], k=count)
    return [page(i, topic=topics[i], format=formats[i]) for i in range(count)]


def write(folder, rows, files=3):
    for number in range(files):
        write_rows(folder / f"data/{number}.jsonl.zst", rows[number::files] + rows[:5])


def study(folder, sample, corpus=None, **labels):
    corpus = {"files_per_batch": 1} | (corpus or {})
    return open_corpus(folder, corpus, sample, labels={"taxonomy": TAXONOMY} | labels, attribution=FEW)


def drawn(pipeline):
    for last in ("working_set", "preconditioner_sample", "corpus_statistics"):
        build(pipeline, last)
    tables = [pipeline.table(name).to_pylist() for name in ("shards", "preconditioner_parts", "underfilled_bins")]
    return tables, pipeline.table("working_set").to_pylist(), stored_documents(pipeline)


def summary(pipeline):
    return pipeline.table("label_summary").to_pylist()[0]


def test_real_pages_give_the_same_sample(tmp_path, reference_data):
    """Some of their 576 bins are empty, so on both axes the hunt goes to the end. On formats alone it ends early."""
    corpus = {"paths": [str(reference_data / "corpus/web_pages/*.jsonl.gz")]}
    sample, own = {"docs_per_bin": 3, "min_tokens": 512}, {"attribution": FEW}
    for labels, most in [({}, 10_092), ({"topic": None}, 2500)]:
        part = open_corpus(tmp_path, corpus, sample, labels=labels | SAMPLE, **own)
        assert drawn(part) == drawn(open_corpus(tmp_path, corpus, sample, labels=labels, **own))
        assert len(part.table("working_set")) >= 72 and summary(part)["looked_at"] <= most


@pytest.mark.slow
def test_real_pages_under_a_real_model_give_the_same_sample(tmp_path, reference_data):
    with gzip.open(reference_data / "corpus/web_pages/pages_00.jsonl.gz") as lines:
        write_rows(tmp_path / "data/a.jsonl", [json.loads(line) for line in lines][:300])
    labels = {"topic": {"source": "zero_shot", "max_tokens": 48}, "format": None}
    labels |= {"taxonomy": {"topics": ["sport", "politics", "software", "cooking"]}}
    part = study(tmp_path, {"docs_per_bin": 4}, **labels, **SAMPLE)
    assert drawn(part) == drawn(study(tmp_path, {"docs_per_bin": 4}, **labels))
    assert summary(part)["looked_at"] < 150


@pytest.mark.parametrize("sample", [{"docs_per_bin": 8, "min_tokens": 5}, {"tokens_per_bin": 80}])
def test_a_tenth_of_a_skewed_corpus_is_labelled(tmp_path, monkeypatch, sample):
    monkeypatch.setattr("capprov.corpus.hunt.SLICE_DOCS", 1000)
    write(tmp_path, rows := skewed(50_000))
    part, whole = study(tmp_path, sample, **SAMPLE), study(tmp_path, sample)
    assert drawn(part) == drawn(whole)
    found = summary(part)
    assert found["looked_at"] <= 5000 and not found["capped"] and len(part.keys("label_slices")) > 2
    manifest = part.table("corpus_manifest")
    assert (len(manifest), manifest["topic"].null_count) == (50_000, 50_000 - found["looked_at"])
    assert manifest["doc_id"] == whole.table("corpus_manifest")["doc_id"]

    bins, true = part.table("bin_estimates").to_pylist(), Counter((row["topic"], row["format"]) for row in rows)
    assert sum(row["low"] <= true[row["topic"], row["format"]] <= row["high"] for row in bins) >= 10
    assert bins[0]["high"] < 1.15 * bins[0]["low"]
    assert part.table("corpus_bins")["doc_count"].to_pylist() == [row["doc_count"] for row in bins]
    estimate, exact = (one.table("corpus_lengths").to_pylist()[0] for one in (part, whole))
    assert (estimate["mean"], estimate["median"]) == pytest.approx((exact["mean"], exact["median"]), rel=0.03)
    assert sum(row["doc_count"] for row in bins) == estimate["doc_count"] == 50_000


def test_looking_at_everything_gives_the_exact_statistics(tmp_path):
    write(tmp_path, [row for row in skewed(300) if row["topic"] != "d"] + [page(999, topic=None, format="x")])
    part, whole = (study(tmp_path, {"docs_per_bin": 5, "min_tokens": 5}, **scope) for scope in (SAMPLE, {}))
    assert drawn(part) == drawn(whole)
    for name in ("corpus_manifest", "corpus_bins", "corpus_summary", "corpus_marginals", "corpus_lengths"):
        assert part.table(name).to_pylist() == whole.table(name).to_pylist()
    bins = part.table("bin_estimates").to_pylist()
    assert all(row["low"] == row["labelled"] == row["high"] and not row["left_short"] for row in bins)


def test_the_cap_ends_the_hunt_and_lists_the_bins_left_short(tmp_path, monkeypatch):
    monkeypatch.setattr("capprov.corpus.hunt.SLICE_DOCS", 200)
    write(tmp_path, rows := skewed(4000))
    by_id = {row["id"]: row for row in rows}
    for cap in (500, 700):
        drawn(part := study(tmp_path, {"docs_per_bin": 10}, **SAMPLE, max_docs=cap))
        looked_at = summary(part)["looked_at"]
        assert 0.85 * cap < looked_at <= cap
        first = [by_id[doc_id] for doc_id in by_priority(by_id, "42")[:looked_at]]
        members = {(t, f): [row["id"] for row in first if (row["topic"], row["format"]) == (t, f)]
                   for t in TOPICS for f in FORMATS}  # fmt: skip
        assert {row["id"] for row in stored_documents(part)} == {one for own in members.values() for one in own[:10]}
        short = [(row["topic"], row["format"]) for row in part.table("bin_estimates").to_pylist() if row["left_short"]]
        assert short == [name for name, own in members.items() if len(own) < 10] != []
        assert summary(part)["bins_left_short"] == len(short) == len(part.table("underfilled_bins"))


def test_the_hunt_stays_within_the_reserve_unless_told(tmp_path):
    write(tmp_path, skewed(3000))
    corpus, sample = {"reserve": 0.2}, {"docs_per_bin": 10}
    for docs in (2, 10):
        part = study(tmp_path, {"docs_per_bin": docs}, corpus, **SAMPLE)
        without_files(part, tmp_path, "working_set", "preconditioner_sample", "bin_estimates")
    assert summary(part)["capped"] and 500 < summary(part)["looked_at"] <= 600
    further = study(tmp_path, sample, corpus, **SAMPLE, max_docs=3000)
    assert drawn(further) == drawn(study(tmp_path, sample, corpus))
    assert sum(output.facts["files_read"] for output in further.outputs("label_candidates")) == 3


def asked(folder):
    """How many documents the models have been run on."""
    receipts = (folder / "store/outputs/label_predictions").glob("*/receipt.json")
    return sum(json.loads(path.read_text())["facts"]["documents"] for path in receipts)


@pytest.mark.parametrize("modelled", [["topic"], ["format"], ["topic", "format"]], ids="+".join)
def test_a_model_labels_only_what_is_not_ruled_out_and_nothing_twice(tmp_path, tiny_model, modelled):
    rows = [row | {"text": sentence(random.Random(i), 6), "url": f"http://{i}"} for i, row in enumerate(skewed(1500))]
    write(tmp_path, rows)
    labels = {name: {"source": "classifier", "model": f"./{name}", "url_model": f"./{name}"} for name in modelled}
    for seed, name in enumerate(modelled):
        alone = save_classifier(tmp_path / name, tiny_model, seed, classes := TAXONOMY[f"{name}s"])
        usual = np.log([alone(f"{row['url']}\n\n{row['text']}") for row in rows[:50]]).mean(axis=0)
        save_classifier(tmp_path / name, tiny_model, seed, classes, bias=(-usual).tolist())  # so every class occurs
    for docs in (6, 12):
        part = study(tmp_path, {"docs_per_bin": docs}, **SAMPLE, **labels)
        build(part, "label_candidates")
        (tmp_path / "data").rename(tmp_path / "gone")  # the stage that holds a GPU opens no file of the corpus
        part.build("label_slices", "slice-0000")
        (tmp_path / "gone").rename(tmp_path / "data")
        sample, found = drawn(part), summary(part)
        assert found["labelled"] < found["looked_at"]
        assert asked(tmp_path) == found["labelled"] + (len(modelled) - 1) * found["looked_at"]
    whole = study(tmp_path, {"docs_per_bin": 12}, **labels)
    assert sample == drawn(whole)
    bins, exact = part.table("bin_estimates").to_pylist(), whole.table("corpus_bins")["doc_count"].to_pylist()
    assert sum(row["low"] <= size <= row["high"] for row, size in zip(bins, exact, strict=True)) >= 11
    assert sum(row["doc_count"] for row in bins) == 1500
    tokens = sum(estimated_tokens(row["text"]) for row in rows)
    assert sum(row["token_count"] for row in bins) == pytest.approx(tokens, rel=0.02)


@pytest.mark.parametrize(("size", "looked_at"), [(20, 500), (3000, 500), (300, 9000), (9990, 100)])
def test_the_intervals_hold_the_size(size, looked_at):
    seen = np.random.default_rng(0).hypergeometric(size, 10_000 - size, looked_at, 4000)
    low, high = size_intervals(seen, np.full(4000, looked_at), 10_000)
    assert ((low <= size) & (size <= high)).mean() >= 0.945


def test_a_missing_field_is_named_before_a_model_is_run(tmp_path, tiny_model):
    write(tmp_path, skewed(50))
    save_classifier(tmp_path / "topic", tiny_model, 0, TOPICS)
    labels = {"topic": {"source": "classifier", "model": "./topic"}, "format": "frmat"}
    with pytest.raises(CapprovError, match="no document has a known format in the field 'frmat'"):
        build(study(tmp_path, {}, **SAMPLE, **labels))
    assert asked(tmp_path) == 0


def test_a_run_takes_rounds_of_labels_and_then_waves_of_scores(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("capprov.corpus.hunt.SLICE_DOCS", 8)
    sample = {"docs_per_bin": 4, "wave_size": 2, "min_tokens": 2, "until_reliability": 0.999}
    own = {"attribution": {"max_tokens": 32, "projections": 2, "preconditioner": {"docs": 10}}}
    path = write_study(tmp_path, tiny_model, labels=SAMPLE, sample=sample, analysis={"draws": 100}, **own)
    pipeline = capprov.open_study(path, tmp_path / "store")
    pipeline.run("bin_matrices")
    assert len(pipeline.keys("label_slices")) > 3
    assert len(pipeline.keys("wave_reliability")) == 2
    assert all(built.reused for built in pipeline.run("bin_matrices"))
