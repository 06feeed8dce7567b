"""`capprov score` and `capprov explain`, against the study's own scores and plain autograd."""

import csv
import json
import random
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from analysis_support import simulate
from attribution_support import make_model, random_examples, relative_error
from decisions_support import command, documents, planted_study, words_of
from scipy import stats
from support import paper_settings, write_jsonl

from capprov import CapprovError
from capprov.analysis.distributions import SetScores, mean_with_interval
from capprov.attribution.engine import Engine
from capprov.attribution.library import create_module_projection_matrix
from capprov.attribution.passages import token_parts, token_rows
from capprov.attribution.scoring import Metric
from capprov.operations import new_documents
from capprov.report.explanation import explanation_html, explanation_text

METHODS = {
    "trackstar": {"preconditioner": {"docs": 40}},
    "step": {"method": "step", "preconditioner": {"docs": 40}},
    "kronecker": {"method": "kronecker", "preconditioner": {"docs": 40}},
    "per_module": {"preconditioner": None, "normalization": "per_module"},
}


@pytest.fixture(scope="module", params=METHODS)
def study(request, tmp_path_factory, tiny_model):
    settings = {"max_tokens": 32, "projections": 4} | METHODS[request.param]
    pipeline = planted_study(tmp_path_factory.mktemp("score"), tiny_model, attribution=settings)
    for asset in ("document_scores", "bin_matrices"):
        pipeline.run(asset)
    return pipeline


once = pytest.mark.parametrize("study", ["trackstar"], indirect=True)


def scores_of(table):
    return table.to_pandas().set_index(["benchmark", "doc_id"])


def test_a_sampled_document_gets_its_score_and_percentile_in_the_study(study, tmp_path):
    unlabelled = write_jsonl(tmp_path / "new.jsonl", [{"id": r["id"], "text": r["text"]} for r in documents()])
    command("score", study, unlabelled, "--out", tmp_path / "scores.parquet")
    own, new = scores_of(study.table("document_scores")), scores_of(pq.read_table(tmp_path / "scores.parquet"))
    assert len(new) == 2 * len(documents()) and relative_error(new.score[own.index].values, own.score.values) < 1e-4
    for doc_id in ("bare-0", "bare-1"):
        row = new.loc["alpha", doc_id]
        assert row.percentile == pytest.approx(stats.percentileofscore(own.score["alpha"], row.score))


def test_the_parts_and_the_queries_come_to_the_studys_score(study):
    own = scores_of(study.table("document_scores")).score["alpha"]
    texts = {row["id"]: row["text"] for row in documents()}
    for doc_id in (own.idxmax(), own.idxmin()):
        found = study.explain(doc_id, "alpha")
        tokens, passages, queries = (one.to_pandas() for one in (found.tokens, found.passages, found.queries))
        for total in (found.score, tokens.part.sum(), passages.part.sum(), queries.score.mean()):
            assert total == pytest.approx(own[doc_id], abs=2e-3 * float(own.abs().max()))
        assert texts[doc_id].startswith("".join(tokens.text)) and "".join(tokens.text) == "".join(passages.text)


@pytest.mark.parametrize("kind", ["olmo3", "gpt_neox", "opt"])
def test_a_tokens_part_is_its_positions_term_in_autograds_gradient(kind):
    model, [example] = make_model(kind), random_examples([20])
    engine = Engine(model, paper_settings(projections=1))
    query = torch.randn(1, engine.shape[1], 16, 16)
    parts, _ = token_parts(engine, Metric("global"), query.flatten(1), example)

    layers, seen = {n: m for n, m in model.base_model.named_modules() if isinstance(m, torch.nn.Linear)}, {}
    for layer in layers.values():
        layer.requires_grad_().register_forward_hook(lambda m, inputs, out: seen.update({m: (inputs[0], out)}))
    ids = torch.tensor(example.ids)
    loss = F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:])
    terms = []
    for (name, layer), back in zip(
        layers.items(), torch.autograd.grad(loss, [seen[m][1] for m in layers.values()]), strict=True
    ):
        left, right = (
            values.detach().reshape(19, -1)
            @ create_module_projection_matrix(
                name, side, 16, values.shape[-1], torch.float32, "cpu", "rademacher", "jl", None
            ).T
            for side, values in (("left", back), ("right", seen[layer][0]))
        )
        terms.append(left[:, :, None] * right[:, None])
    terms = torch.stack(terms, 1)
    assert parts[0] == 0 and relative_error(parts[1:], (terms * query).sum((1, 2, 3)) / terms.sum(0).norm()) < 1e-4


@once
def test_two_data_sets_are_compared_and_every_row_is_kept(study, tmp_path):
    rng = random.Random(5)
    rivers = write_jsonl(tmp_path / "rivers.jsonl", [{"text": words_of("rivers", rng, 12)} for _ in range(12)])
    rows = [{"id": "=1+1", "text": words_of("markets", rng, 12)} for _ in range(12)] + [{"id": "x", "text": "a"}]
    markets = write_jsonl(tmp_path / "markets.jsonl", rows)
    summary = json.loads(command("score", study, markets, rivers, "--out", tmp_path / "out.csv", "--json").stdout)
    first, second = (row for row in summary if row["benchmark"] == "alpha")
    assert (first["documents"], first["too_short"], first["lead"]) == (12, 1, None)
    assert 0 < second["lead_low"] < second["lead"] == pytest.approx(second["mean_score"] - first["mean_score"])
    written = [row for row in csv.DictReader((tmp_path / "out.csv").open()) if row["benchmark"] == "alpha"]
    assert [row["doc_id"] for row in written[:13]] == ["'=1+1"] * 12 + ["x"] and written[12]["score"] == ""
    assert np.mean([float(row["score"]) for row in written[13:]]) == pytest.approx(second["mean_score"])
    assert "lead over the first" in command("score", study, markets, rivers, "--out", tmp_path / "out.csv").stdout
    assert study.score([markets, rivers]).chart().to_dict()


@once
def test_a_run_that_stopped_at_a_bad_row_goes_on_from_its_stored_chunks(study, tmp_path, monkeypatch):
    monkeypatch.setattr(new_documents, "CHUNK", 4)
    rng, stored = random.Random(6), study.store.root / "outputs/text_scores"
    good, later = (
        write_jsonl(tmp_path / "set" / name, [{"text": words_of("rivers", rng, 9)} for _ in range(8)])
        for name in ("a.jsonl", "b.jsonl")
    )
    later.write_text('{"text": \n' + (whole := later.read_text()))
    with pytest.raises(CapprovError, match=r"b\.jsonl:1"):
        study.score(good.parent, tmp_path / "out.csv")
    before = {path: path.stat().st_mtime_ns for path in stored.rglob("scores.safetensors")}
    assert before and not (tmp_path / "out.csv").exists()
    later.write_text(whole)
    assert study.score(good.parent).documents.num_rows == 32
    after = {path: path.stat().st_mtime_ns for path in stored.rglob("scores.safetensors")}
    assert before.items() <= after.items() and len(after) == len(before) + 2


@once
def test_bad_requests_name_their_cause(study, tmp_path):
    table = tmp_path / "new.csv"
    table.write_text("body\nthe river sings\n")
    for attempt, message in [
        (lambda: study.score(tmp_path / "absent.jsonl"), "absent.jsonl"),
        (lambda: study.score(table), "--text-field"),
        (lambda: study.score(table, table, "body"), "among the files to score"),
        (lambda: study.score(table, tmp_path / "out.txt", "body"), r"\.csv or \.parquet"),
        (lambda: study.explain("nobody", "alpha"), "no document 'nobody'"),
        (lambda: study.explain("rivers-long-0"), "choose a --benchmark: alpha, beta"),
    ]:
        with pytest.raises(CapprovError, match=message):
            attempt()
    assert study.score(table, text_field="body").documents.num_rows == 2


@once
def test_explain_prints_and_writes_and_text_stays_text(study, tmp_path):
    doc_id = study.table("document_scores")["doc_id"][0].as_py()
    files = ("--out", tmp_path / "a.html", "--out", tmp_path / "a.json")
    assert "Queries with the highest scores" in command("explain", study, doc_id, "--benchmark", "beta", *files).stdout
    found = json.loads((tmp_path / "a.json").read_text())
    assert (tmp_path / "a.html").read_text().count("<span") == len(found["tokens"])
    for row in (*found["tokens"], *found["passages"]):
        row["text"] = "<script>\x1b[2J"
    assert "<script>" not in explanation_html(found) and "\x1b" not in explanation_text(found)
    assert study.explain(doc_id, "beta").chart().to_dict()


def test_passages_end_with_sentences_and_lines():
    text = "One two. Three?\n\nFour 3.5 five"
    ends = [0, *(match.end() for match in re.finditer(r" ?\w+|\n+|\S", text))]
    rows = list(token_rows(text, [0, *ends], [0] * len(ends)))
    joined = ["".join(row["text"] for row in rows if row["passage"] == at) for at in range(3)]
    assert joined == ["One two.", " Three?\n\n", "Four 3.5 five"]


def test_a_data_sets_interval_covers_its_true_lead():
    covered = 0
    for seed in range(300):
        scores = simulate(
            np.random.default_rng(seed), np.array([0, 1.0]), docs=20, queries=8, query=0.5, projection=0.3
        )
        sets = [SetScores(np.zeros(1)) for _ in range(2)]
        for own, values in zip(sets, scores.transpose(3, 2, 0, 1), strict=True):
            own.add(np.concatenate([values.mean(1, keepdims=True), values], 1), np.zeros(1))
        _, low, high = mean_with_interval(sets[1], sets[0])
        covered += low < 1 < high
    assert 0.92 < covered / 300 < 0.995
