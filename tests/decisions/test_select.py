"""`select`, against the corpus's own files."""

import csv
import gzip
import json
import math
import re
from collections import Counter

import pandas as pd
import pytest
from operations_support import capprov as command
from support import corpus_rows, question_rows, write_jsonl, write_study

from capprov import CapprovError, open_study

TARGET = [{"text": "Comets and quasars glow. The quasars drift past a nebula where comets freeze."}]
STARS = [
    {
        "id": f"star{at}",
        "text": f"the {words} walks over a stone",
        "topic": "science_math_and_technology",
        "format": "faq",
    }
    for at, words in enumerate(["quasars quasars comets nebula", "comets nebula", "nebula"])
]


def records(folder):
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*.jsonl"))}
    return {name: list(map(json.loads, path.read_text().splitlines())) for name, path in files.items()}


def left_out(selection):
    with selection.table.open() as file:
        return [(row["doc_id"], row["reason"]) for row in csv.DictReader(file)]


@pytest.fixture
def words(tmp_path):
    """A study with no model. The best text also occurs under its own id again, and under another."""
    rows = corpus_rows(2, 2, 5)
    write_jsonl(tmp_path / "data/a.jsonl", [*rows[:10], STARS[0] | {"extra": {"é": [1, None]}}, STARS[0]])
    (tmp_path / "data/more").mkdir()
    lines = [STARS[1], STARS[0] | {"id": "twin"}, rows[0] | {"id": "leak"} | TARGET[0], *rows[10:]]
    (tmp_path / "data/more/b.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, lines)).encode()))
    pd.DataFrame(STARS[2:]).to_parquet(tmp_path / "data/c.parquet")
    study = {
        "name": "words",
        "corpus": {"paths": tmp_path / "data", "files_per_batch": 1},
        "benchmarks": {"space": {"kind": "jsonl", "path": write_jsonl(tmp_path / "space.jsonl", TARGET)}},
    }
    return open_study(study, tmp_path / "store")


def test_dropping_takes_the_copies_too_and_writes_the_rest_as_it_was(words, tmp_path):
    made, rows = words.select("space", tmp_path / "out", drop=2), corpus_rows(2, 2, 5)
    assert records(tmp_path / "out") == {"a.jsonl": rows[:10], "c.jsonl": STARS[2:], "more/b.jsonl": rows[10:]}
    reasons = [("leak", "test_item"), ("star0", "copy"), ("star0", "top"), ("star1", "top"), ("twin", "copy")]
    assert sorted(left_out(made)) == reasons and (made.ranked_by, made.written) == ("words", 21)


def test_a_second_text_under_an_id_is_not_passed_as_clean(words, tmp_path):
    write_jsonl(tmp_path / "data/z.jsonl", [corpus_rows()[0] | {"text": "quasars and comets, all quasars"}])
    made = words.select("space", tmp_path / "out", drop=2)
    assert (corpus_rows()[0]["id"], "same_id") in left_out(made) and "z.jsonl" not in records(tmp_path / "out")


@pytest.mark.parametrize("amount", [3, "3", "13%", 0.13])
def test_keeping_writes_each_top_text_once(words, tmp_path, amount):
    made = words.select("space", tmp_path / "out", keep=amount)
    kept = {"a.jsonl": [STARS[0] | {"extra": {"é": [1, None]}}], "c.jsonl": STARS[2:], "more/b.jsonl": STARS[1:2]}
    assert records(tmp_path / "out") == kept and made.left_out == {"not_top": 20, "copy": 2, "test_item": 1}


def test_a_cluster_ranks_the_same_partitions_by_the_stated_formula(words, tmp_path):
    words.select("space", tmp_path / "out", keep=1)
    study = open_study(
        words.study.model_dump(exclude_unset=True) | {"analysis": {"rank_corpus": True}}, tmp_path / "store"
    )
    assert all(built.reused for built in study.run("word_scores")) and len(study.keys("word_scores")) > 1

    def terms(text):
        return re.findall(r"\w+|[^\w\s]", text.lower())

    texts = {row["id"]: terms(row["text"]) for row in corpus_rows(2, 2, 5) + STARS}
    corpus, target = Counter(word for own in texts.values() for word in own), Counter(terms(TARGET[0]["text"]))
    ratios = {word: times / target.total() * corpus.total() / (corpus[word] + 5) for word, times in target.items()}
    expected = {key: sum(math.log1p(ratios.get(word, 0) / 10) for word in own) / len(own) for key, own in texts.items()}
    found = dict(zip(*study.table("word_scores", ["doc_id", "score"]).to_pydict().values(), strict=True))
    assert found == pytest.approx(expected | {"twin": expected["star0"]})


@pytest.mark.parametrize(("per_bin", "ranked_by"), [(6, "gradients"), (2, "words")])
def test_gradients_rank_a_corpus_that_they_cover(tmp_path, tiny_model, per_bin, ranked_by):
    leak = corpus_rows()[0] | {"id": "leak", "text": "{question} {choices}".format(**question_rows(8, 1)[0])}
    write_jsonl(tmp_path / "corpus.jsonl", [*corpus_rows(per_bin=5), leak])
    path = write_study(tmp_path, tiny_model, sample={"docs_per_bin": per_bin})
    (study := open_study(path, tmp_path / "store")).run("document_scores")
    done = command(
        "select", path, "--root", tmp_path / "store", "--target", "alpha", "--keep", 5, "--out", tmp_path / "o"
    )
    assert f"Wrote 5 records to {tmp_path / 'o'}, ranked by {ranked_by}." in done.stdout
    if ranked_by == "gradients":
        scores = study.table("document_scores").to_pandas().query("benchmark == 'alpha' and doc_id != 'leak'")
        assert {row["id"] for row in records(tmp_path / "o")["corpus.jsonl"]} == set(scores.nlargest(5, "score").doc_id)


def test_a_probe_is_ranked_by_the_index_and_a_packed_record_goes_whole(tmp_path, tiny_model):
    ids = [[5 + at, 6, 7, 0, 8, 9 + at, 10, 0] for at in range(4)]
    rows = [corpus_rows()[at] | {"text": None, "input_ids": own, "seq_lengths": [4, 4]} for at, own in enumerate(ids)]
    write_jsonl(tmp_path / "corpus.jsonl", rows)
    sections = {"probes": {"again": {"kind": "jsonl", "path": "alpha.jsonl"}}, "sample": {"docs_per_bin": 9}}
    path = write_study(tmp_path, tiny_model, attribution={"keep_index": True, "preconditioner": None}, **sections)
    (study := open_study(path, tmp_path / "store")).run("index_scores"), study.run("document_scores")
    best = study.table("probe_scores").to_pandas().nlargest(1, "score").doc_id.item()
    made = study.select("again", tmp_path / "out", drop=1)
    assert (made.ranked_by, made.left_out) == ("gradients", {"top": 1, "packed": 1}) and (best, "top") in left_out(made)
    assert records(tmp_path / "out") == {"corpus.jsonl": [row for row in rows if not best.startswith(row["id"])]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": "spaec"}, "Did you mean 'space'"),
        ({"keep": 2}, "either how many to keep, or how many to drop"),
        ({"drop": 0}, "drop: give a count above 0, or a share such as 5%, and not 0"),
        ({"drop": "1.5"}, "give a count"),
        ({"drop": "101%"}, "give a count"),
        ({"drop": "100%"}, "cannot drop 23: there are only 23 distinct documents"),
        ({"out": "data/cleaned"}, "lies in the study's corpus"),
        ({"out": "store"}, "exists and is no empty folder"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(words, tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    words.run("source_shards")
    with pytest.raises(CapprovError, match=message):
        words.select(**{"target": "space", "out": "out", "drop": 1} | change)
    assert not (tmp_path / "out").exists() and not (tmp_path / "data/cleaned").exists()
