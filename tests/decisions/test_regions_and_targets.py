"""Texts as targets, a user's own regions, two studies side by side, and a budget in hours."""

import json
import random
import re

import numpy as np
import pytest
import torch
from analysis_support import evidence_of, grid, simulate
from decisions_support import command, planted_study, words_of
from support import corpus_rows, question_rows, save_tiny_model, write_jsonl, write_study
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from capprov import CapprovError, open_study
from capprov.analysis.compare import movement
from capprov.analysis.noise import noisy_map
from capprov.analysis.reliability import assess, reliability_after
from capprov_assets.cli import app


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_model):
    pipeline = planted_study(tmp_path_factory.mktemp("regions"), tiny_model)
    pipeline.run()
    return pipeline


def test_texts_get_their_loss_and_no_verdict(study, tiny_model):
    model, tokenizer = (kind.from_pretrained(tiny_model) for kind in (AutoModelForCausalLM, AutoTokenizer))
    texts = [json.loads(line)["text"] for line in study.file.with_name("beta.jsonl").read_text().splitlines()]
    ids = [torch.tensor([tokenizer(text)["input_ids"]]) for text in texts]
    [row] = [row for row in study.table("benchmark_metrics").to_pylist() if row["benchmark"] == "beta"]
    assert row["metric"] == "loss" and row["low"] < row["value"] < row["high"]
    assert row["value"] == pytest.approx(np.mean([model(one, labels=one).loss.item() for one in ids]), rel=1e-4)
    gate = study.table("benchmark_gate").to_pylist()[1]
    assert [gate[key] for key in ("benchmark", "accuracy", "above_chance", "warning")] == ["beta", None, None, None]
    assert "nats a token" in study.output("report").file("report.html").read_text()


def test_unlearning_gives_texts_a_loss_and_no_gamma_and_refuses_them_as_a_guard(study, tmp_path, tiny_model):
    keys = {"topics": "gardens", "trainer": {"learning_rate": 0.05, "max_steps": 2, "batch_size": 2, "check_docs": 2}}
    pipeline = planted_study(tmp_path, tiny_model, study.store.root, unlearning=keys)
    pipeline.run("unlearning_outcomes")
    rows = [row for row in pipeline.table("unlearning_outcomes").to_pylist() if row["benchmark"] == "beta"]
    assert rows and all(row["gamma"] is None and row["unlearned_loss"] != row["baseline_loss"] for row in rows)
    guarded = planted_study(tmp_path, tiny_model, study.store.root, unlearning=keys | {"guard": {"benchmark": "beta"}})
    with pytest.raises(CapprovError, match="no accuracy to guard"):
        guarded.run("unlearning_outcomes")


@pytest.mark.parametrize("ending", ["", " the winter market" * 400], ids=["whole", "cut at its end"])
def test_a_text_as_a_query_has_the_gradient_of_the_same_text_as_a_document(tmp_path, tiny_model, ending):
    [row, *_] = corpus_rows()
    write_jsonl(tmp_path / "alpha.jsonl", [{"text": row["text"] + ending}])
    sections = {"sample": {"docs_per_bin": 9}} | ({"attribution": {"max_tokens": 8}} if ending else {})
    pipeline = open_study(write_study(tmp_path, tiny_model, **sections), tmp_path / "store")
    pipeline.run("document_scores")
    scores = pipeline.table("document_scores").to_pandas().set_index(["benchmark", "doc_id"]).score
    assert scores["alpha", row["id"]] == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "the river"}, *question_rows(1)], r"alpha.jsonl:2: plain texts and questions"),
        ([{"text": "the river", "label": 1}], "`text: NAME` for plain texts"),
        ([{"text": "the river", "target": "yes"}], "`text: NAME` for plain texts"),
        ([{"text": "the river"}, {"text": " "}], r"alpha.jsonl:2"),
    ],
)
def test_a_file_that_may_not_be_texts_is_refused(tmp_path, tiny_model, rows, message):
    write_jsonl(tmp_path / "alpha.jsonl", rows)
    with pytest.raises(CapprovError, match=message):
        open_study(write_study(tmp_path, tiny_model), tmp_path / "store").run("benchmark_gate")


def bins_after_init(folder, model, *options):
    words = ["init", folder / "study.yaml", "--corpus", folder / "data", "--model", model, *options]
    CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    pipeline = open_study(folder / "study.yaml", folder / "store")
    pipeline.run("corpus_manifest")
    return pipeline.table("corpus_manifest").to_pandas().groupby(["topic", "format"]).doc_id.apply(set).to_dict()


def test_a_map_over_a_nested_field_and_folders(tmp_path, tiny_model):
    for name in ("web/en/a", "web/de/b", "books/c"):
        rows = [
            {"id": f"{name}{i}", "text": f"{name} {i}", "meta": {"lang": lang}}
            for i, lang in enumerate(["C++", "C", "no"])
        ]
        write_jsonl(tmp_path / f"data/{name}.jsonl", rows)
    bins = bins_after_init(tmp_path, tiny_model, "--group-by", "folder", "--group-by", "meta.lang")
    assert len(bins) == 6 and bins["web", "no"] == {"web/en/a2", "web/de/b2"} and bins["books", "C"] == {"books/c1"}


@pytest.mark.parametrize(
    ("field", "message"), [("lang", "no record has a value.*meta.lang"), ("meta.lang", "only one"), ("id", "coarser")]
)
def test_a_field_that_makes_no_map_is_refused(tmp_path, tiny_model, field, message):
    write_jsonl(tmp_path / "data/a.jsonl", [{"id": f"d{i}", "text": "a", "meta": {"lang": "en"}} for i in range(300)])
    with pytest.raises(CapprovError, match=message):
        bins_after_init(tmp_path, tiny_model, "--group-by", field)
    assert not (tmp_path / "study.yaml").exists()


@pytest.mark.slow
def test_clusters_part_the_subjects_and_are_named_by_their_words(tmp_path, tiny_model):
    subjects = {
        "kitchen": "flour butter oven sugar dough bake cake recipe",
        "court": "judge verdict appeal lawyer statute jury trial evidence",
        "sky": "planet orbit telescope galaxy comet nebula star moon",
    }
    rng = random.Random(0)
    rows = [
        {"id": f"{name}-{i}", "text": "This page is about " + " and ".join(rng.sample(words.split(), 5))}
        for name, words in subjects.items()
        for i in range(12)
    ]
    write_jsonl(tmp_path / "data/a.jsonl", rows)
    bins = bins_after_init(tmp_path, tiny_model, "--clusters", 3)
    assert len(bins) == 3
    for (topic, _), ids in bins.items():
        [subject] = {doc_id.partition("-")[0] for doc_id in ids}
        assert set(topic.split("_")) <= set(subjects[subject].split())


def moved(seed, change, scale=1.0):
    rng = np.random.default_rng(seed)
    truth = 2 * rng.normal(size=36)
    shared = simulate(rng, truth)
    first, second = (shared + 0.3 * simulate(rng, np.zeros(36)) for _ in range(2))
    rows = movement(evidence_of(first), evidence_of(scale * (second + change)), grid(6, 6), 300, 0)
    return [(row.get("topic"), row.get("format")) for row in rows if row["moved"]]


def test_noise_and_a_change_of_scale_are_rarely_called_a_move():
    assert sum(bool(moved(seed, 0, scale=7)) for seed in range(40)) <= 6


def test_a_bin_that_changed_is_found():
    found = [moved(seed, 2.0 * (np.arange(36) == 8)) for seed in range(10)]
    assert sum(("topic1", "format2") in one for one in found) >= 8


def test_two_models_on_one_sample_are_compared(study, tmp_path):
    other = planted_study(tmp_path, save_tiny_model(tmp_path / "model", seed=1), study.store.root)
    with pytest.raises(CapprovError, match=f"`capprov run {other.file} --root .*` builds it"):
        study.compare(other)
    other.run("bin_matrices")
    forth, back = study.compare(other), other.compare(study)
    assert forth.regions["difference"].to_numpy() == pytest.approx(-back.regions["difference"].to_numpy())
    assert set(forth.regions["level"].to_pylist()) == {"bin", "topic", "format"} and forth.chart("alpha").to_dict()
    assert study.compare(study.file).moved.num_rows == 0 and forth.notes == []
    assert "moved by more than noise" in command("compare", study, other.file).stdout
    assert len(json.loads(command("compare", study, other.file, "--json").stdout)) == forth.regions.num_rows


def test_other_documents_and_other_queries_are_noted(study, tmp_path, tiny_model):
    other = planted_study(tmp_path, tiny_model, sample={"docs_per_bin": 6, "wave_size": 3, "min_tokens": 8, "seed": 7})
    write_jsonl(tmp_path / "beta.jsonl", [{"text": row["text"]} for row in corpus_rows()[:16]])
    other.run("bin_matrices")
    queries, sample = study.compare(other).notes
    assert queries.endswith("come from them: beta.") and " of 36 documents" in sample
    assert "sample.seed is 42 in the first and 7 in the second" in sample


def test_the_settings_that_differ_are_named_unless_they_change_no_map(study, tmp_path, tiny_model):
    attribution = {"max_tokens": 16, "projections": 4, "preconditioner": {"docs": 30}, "top_k": 3, "batch_tokens": 99}
    sections = {
        "attribution": attribution,
        "queries": {"objective": "text"},
        "report": {"compare_with": str(study.file)},
    }
    other = planted_study(tmp_path, tiny_model, study.store.root, name="other", **sections)
    other.run()
    note = study.compare(other).notes[0]
    assert re.findall(r"([\w.]+) is (\S+) in the first and (\S+) in", note) == [
        ("attribution.max_tokens", "32", "16"),
        ("attribution.preconditioner.docs", "40", "30"),
        ("queries.objective", '"answer"', '"text"'),
    ]
    assert note in other.table("findings")["finding"].to_pylist()


def test_one_study_gives_each_delta_the_test_against_its_noise(study, tmp_path, tiny_model):
    rng, names = random.Random(2), ["rivers", "gardens", "markets"]
    for name in names:
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": words_of(name, rng, 14)} for _ in range(16)])
    benchmarks = {name: {"kind": "jsonl", "path": f"{name}.jsonl"} for name in names}
    pipeline = planted_study(tmp_path, tiny_model, study.store.root, name="three", benchmarks=benchmarks)
    pipeline.run("contrasts")
    printed, rows = (
        json.loads(command("compare", pipeline, "--json").stdout)["delta"],
        pipeline.table("deltas").to_pylist(),
    )
    assert any(row["p_value"] for row in rows)
    for row in rows:
        found = printed[row["level"]][row["benchmark"]]
        assert (found["value"], found["p_value"]) == pytest.approx((row["delta"], row["p_value"]))


def test_samples_of_different_sizes_are_refused(study, tmp_path, tiny_model):
    other = planted_study(tmp_path, tiny_model, sample={"docs_per_bin": 3, "wave_size": 3, "min_tokens": 8})
    other.run("bin_matrices")
    with pytest.raises(CapprovError, match="samples differ"):
        study.compare(other)


def test_the_sample_of_a_budget_fits_it_and_one_more_wave_does_not(study, tmp_path, tiny_model):
    def hours(per_bin):
        other = planted_study(
            tmp_path, tiny_model, study.store.root, sample={"docs_per_bin": per_bin, "wave_size": 3, "min_tokens": 8}
        )
        other.run("working_set_manifest")
        return other.plan(tflops=1e-6)["stages"]["seconds"][-1].as_py() / 3600

    fitted = study.plan(hours=(hours(3) + hours(6)) / 2, tflops=1e-6)
    assert (fitted["docs_per_bin"], fitted["documents"]) == (3, 18)
    assert all(row["expected"] <= row["now"] for row in fitted["reliability"].to_pylist() if row["expected"])
    printed = command("plan", study, "--hours", 1000, "--tflops", 1).stdout
    assert "docs_per_bin: 8" in printed and "all that the corpus has" in printed and "Reliability of alpha" in printed
    with pytest.raises(CapprovError, match="a rate as a positive number"):
        study.plan(tflops=-1)
    with pytest.raises(CapprovError, match="no sample fits"):
        study.plan(hours=1e-9, tflops=1e-6)
    too_few = CliRunner().invoke(app, ["plan", str(study.file), "--root", str(study.store.root), "--hours", "1e-9"])
    assert "shard_scores" in too_few.stdout and "no sample fits" in str(too_few.exception)


def test_the_expected_reliability_is_what_a_larger_sample_gives():
    expected, found = [], []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        scores = simulate(rng, 0.5 * rng.normal(size=200), docs=16, query=0.7, projection=0.3)
        first, grown = (assess(noisy_map(evidence_of(scores[:, :, :docs]), 200)) for docs in (4, 16))
        expected.append(reliability_after(first.reliability, first.documents, 4))
        found.append(grown.reliability)
    assert np.mean(expected) == pytest.approx(np.mean(found), abs=0.05)
