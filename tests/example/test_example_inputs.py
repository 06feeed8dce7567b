import json
import re
from collections import Counter

import pytest
import yaml
import zstandard

from capprov import open_study
from capprov.example.corpus import LESSONS, generate, write_corpus
from capprov.stages.example import STUDY_FILE
from capprov.study.taxonomy import WEB_ORGANIZER


def example_study(folder, root=None, **sections):
    path = folder / "study.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(STUDY_FILE.read_text()) | sections, sort_keys=False))
    return open_study(path, root or folder / "store")


@pytest.mark.parametrize("seed", [0, 1])
def test_every_bin_is_filled_and_each_answer_is_taught_in_one(seed):
    world = documents, benchmarks = generate(seed, 24)
    assert world == generate(seed, 24) != generate(seed + 1, 24)
    sizes = Counter((document.topic, document.format) for document in documents)
    assert set(sizes) == set(WEB_ORGANIZER.bins) and min(sizes.values()) >= 4
    words = [(set(re.findall(r"\w+", d.text)), (d.topic, d.format)) for d in documents]
    corpus = "\n".join(document.text for document in documents)
    for lesson in LESSONS:
        items = benchmarks[lesson.benchmark]
        answers = {item["choices"][item["answer"]].strip() for item in items}
        assert {cell for own, cell in words if own & answers} == {(lesson.topic, lesson.format)}
        assert len({item["prompt"] for item in items}) == len(items)
        assert not any(item["prompt"] in corpus for item in items)


def test_files_have_dolma3s_layout_with_repeats_within_and_across_files(tmp_path):
    documents, _ = generate(0, 24)
    write_corpus(documents, tmp_path)
    places = {}
    for path in (path for path in tmp_path.rglob("*") if path.is_file()):
        name = re.fullmatch(r"data/common_crawl-(\w+)-\d{4}/shard_\d{8}\.jsonl\.zst", str(path.relative_to(tmp_path)))
        for record in map(json.loads, zstandard.decompress(path.read_bytes()).splitlines()):
            assert record["metadata"]["weborganizer_max"] == f"__label__{name[1]}".replace("hardware", "hardare")
            places.setdefault(record["id"], []).append(path)
    assert {doc_id: len(paths) for doc_id, paths in places.items()} == {d.id: d.copies for d in documents}
    assert any(1 < len(set(paths)) < len(paths) for paths in places.values())


def test_the_inputs_depend_on_the_example_section_alone(tmp_path):
    def address(**sections):
        pipeline = example_study(tmp_path, **sections)
        assert pipeline.study.model.documents == str(pipeline.output("example_inputs").location / "model")
        return pipeline.study.model.documents

    assert address() == address(name="other", sample={"docs_per_bin": 1})
    assert len({address(example=keys) for keys in ({}, {"seed": 1}, {"topics": 4}, {"epochs": 1})}) == 4


@pytest.mark.slow
def test_a_small_example_is_learnt_and_its_planted_bins_rank_first(tmp_path):
    pipeline = example_study(tmp_path, example={"topics": 4, "epochs": 12})
    pipeline.run(until="planted_ranks")
    assert all(accuracy > 0.8 for accuracy in pipeline.table("benchmark_gate")["accuracy"].to_pylist())
    bins = pipeline.table("bin_matrices").to_pandas()
    best = bins.loc[bins.groupby("benchmark")["mean_score"].idxmax()]
    assert set(zip(best.benchmark, best.topic, best.format, strict=True)) == {
        (row["benchmark"], row["topic"], row["format"]) for row in pipeline.table("planted_bins").to_pylist()
    }
    assert [(row["rank"], row["bins"]) for row in pipeline.table("planted_ranks").to_pylist()] == [(1, 96)] * 4

    pipeline.run(until="corpus_statistics")
    pipeline.run(until="document_scores")
    favoured_most = 0
    scores = pipeline.table("document_scores").to_pandas()
    for lesson in LESSONS:
        weights = pipeline.mix(lesson.benchmark, 3000, max_repeats=2).weights.to_pandas().set_index(["topic", "format"])
        gains = weights.weight - weights.natural_weight, weights.weight / weights.natural_weight
        assert gains[1][lesson.topic, lesson.format] > 0.999
        favoured_most += all(gain[lesson.topic, lesson.format] == pytest.approx(gain.max()) for gain in gains)
        assert weights.repeats.max() <= 2
        own = scores[scores.benchmark == lesson.benchmark]
        passages = pipeline.explain(own.doc_id[own.score.idxmax()], lesson.benchmark).passages.to_pandas()
        assert set(re.findall(r"\w+", passages.text[passages.part.idxmax()])) & set(lesson.answers.values())
    assert favoured_most >= 3  # each processor trains another model, and so small a one may leave a bin near the noise


def test_the_check_fails_when_the_maps_point_elsewhere(tmp_path):
    swapped = {"social_reasoning": {"kind": "jsonl", "path": "${EXAMPLE}/benchmarks/stem_knowledge.jsonl"}}
    quick = {"example": {"topics": 4, "epochs": 1}, "sample": {"docs_per_bin": 1, "min_tokens": 8}}
    pipeline = example_study(
        tmp_path, benchmarks=swapped, unlearning=None, attribution={"max_tokens": 64, "preconditioner": None}, **quick
    )
    pipeline.run(until="planted_ranks")
    assert not pipeline.check("planted_ranks", pipeline.stage("planted_ranks").checks[0]).passed
