"""Scores through the real stages, against the oracles and against each other."""

import json
import random
import shutil
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch
from attribution_support import bergson_scores, naive_gradients, naive_scores, relative_error
from support import (
    SMOL,
    corpus_rows,
    paper_settings,
    question_rows,
    save_tiny_model,
    sentence,
    write_jsonl,
    write_study,
)

from capprov import CapprovError, open_study
from capprov.attribution.engine import Engine
from capprov.exports import export
from capprov.models.loading import load_fresh_model, load_tokenizer
from capprov.models.pins import pin_model
from capprov.models.tokens import Example, encode_query

WHITENED = {"docs": 1000, "docs_per_partition": 20, "downweight_components": 50}
BENCHMARKS = {name: {"kind": "jsonl", "path": f"{name}.jsonl"} for name in ("alpha", "beta")}


def study(folder, model, attribution=(), **sections):
    folder.mkdir(exist_ok=True)
    settings = {"max_tokens": 32, "projections": 2, "preconditioner": WHITENED} | dict(attribution)
    return open_study(write_study(folder, model, attribution=settings, **sections), folder / "store")


def scores(pipeline, table="document_scores", column="score"):
    pipeline.run(until="document_scores")
    return {(row["benchmark"], row["doc_id"]): row[column] for row in pipeline.table(table).to_pylist()}


def assert_same(ours, expected, tolerance=1e-4):
    assert ours.keys() == expected.keys()
    assert relative_error([ours[key] for key in expected], list(expected.values())) < tolerance


def rebuilt(pipeline, until):
    return [built.output for built in pipeline.run(until) if not built.reused]


def encoded(pipeline, rows, name, limit=32):
    """The documents by id, and each benchmark's queries."""
    tokenizer = load_tokenizer(pin_model(str(name)))
    queries = {benchmark: [] for benchmark in pipeline.study.benchmarks}
    for row in pipeline.table("benchmark_queries").to_pylist():
        queries[row["benchmark"]].append(encode_query(tokenizer, row["prompt"], row["completion"], limit))
    return {row["id"]: Example(tokenizer(row["text"])["input_ids"][:limit]) for row in rows}, queries


@pytest.mark.parametrize("normalization", ["global", "per_module"])
@pytest.mark.parametrize("preconditioner", [None, WHITENED], ids=["plain", "preconditioned"])
def test_scores_equal_a_naive_autograd_loop(tmp_path, tiny_model, normalization, preconditioner):
    other = save_tiny_model(tmp_path / "other", seed=1)
    models = {"documents": str(tiny_model), "queries": str(other)}
    pipeline = study(tmp_path, models, {"normalization": normalization, "preconditioner": preconditioner})
    ours = scores(pipeline, column="projection_scores")
    documents, queries = encoded(pipeline, corpus_rows(), tiny_model)
    value = naive_gradients(load_fresh_model(pin_model(str(tiny_model))), documents.values(), (None, 1))
    asked = {
        name: naive_gradients(load_fresh_model(pin_model(str(other))), q, (None, 1)) for name, q in queries.items()
    }
    expected = {}
    for name, gradients in asked.items():
        by_projection = []
        for p in range(2):
            curvature = (value[:, p], torch.cat(list(asked.values()))[:, p], 50) if preconditioner else ()
            per_module = normalization == "per_module"
            by_projection.append(naive_scores(value[:, p], gradients[:, p], *curvature, per_module=per_module))
        expected |= dict(zip(((name, i) for i in documents), torch.stack(by_projection, 1).tolist(), strict=True))
    assert len(ours) == 2 * 36
    assert_same(ours, {key: expected[key] for key in ours})
    assert_same(scores(pipeline), {key: sum(expected[key]) / 2 for key in ours})


@pytest.mark.parametrize("components", [None, 50], ids=["plain", "preconditioned"])
def test_scores_equal_bergsons_own_pipeline(tmp_path, tiny_model, components):
    settings = {"projections": 1, "preconditioner": WHITENED if components else None}
    pipeline = study(tmp_path, tiny_model, settings, benchmarks={"alpha": BENCHMARKS["alpha"]})
    ours = scores(pipeline)
    documents, queries = encoded(pipeline, corpus_rows(), tiny_model)
    theirs = bergson_scores(tmp_path, tiny_model, list(documents.values()), queries["alpha"], components)
    expected = dict(zip(documents, theirs.tolist(), strict=True))
    assert_same(ours, {key: expected[key[1]] for key in ours})


def test_scores_on_smollm2_equal_both_oracles(tmp_path):
    texts = [
        "Maya thanked her neighbour for watering the plants while she was away.",
        "Water boils at a lower temperature on a mountain because the air pressure is lower.",
        "Free shipping on all orders!",
    ]
    rows = [{"id": str(i), "text": text, "topic": "health", "format": "faq"} for i, text in enumerate(texts)]
    write_jsonl(tmp_path / "corpus.jsonl", rows)
    pairs = [("Ice melts when it gets", " warm"), ("After the gift, Sam felt", " very grateful")]
    write_jsonl(tmp_path / "alpha.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in pairs])
    settings = {"projections": 1, "preconditioner": None}
    pipeline = study(tmp_path, SMOL, settings, benchmarks={"alpha": BENCHMARKS["alpha"]}, evaluation={"enabled": False})
    ours = [score for _, score in sorted(scores(pipeline).items())]
    documents, queries = encoded(pipeline, rows, SMOL)
    model, examples = load_fresh_model(pin_model(SMOL)), list(documents.values())
    naive = naive_scores(naive_gradients(model, examples)[:, 0], naive_gradients(model, queries["alpha"])[:, 0])
    assert relative_error(ours, naive) < 2e-3
    assert relative_error(ours, bergson_scores(tmp_path, SMOL, examples, queries["alpha"])) < 2e-3


def test_smollm2_keeps_the_fast_loop_in_bf16():
    model = load_fresh_model(pin_model(SMOL), "bf16")
    assert Engine(model, paper_settings(precision="bf16")).loop.forward == "fast"


def test_scores_do_not_depend_on_engine_batch_size_shard_size_or_order(tmp_path, tiny_model):
    expected = scores(study(tmp_path / "first", tiny_model))
    write_jsonl(tmp_path / "shuffled" / "corpus.jsonl", random.Random(0).sample(corpus_rows(), 54))
    waves = {"docs_per_bin": 4, "min_tokens": 2, "wave_size": 1}
    whole = WHITENED | {"docs_per_partition": 1000}
    other = study(tmp_path / "shuffled", tiny_model, {"batch_tokens": 1, "preconditioner": whole}, sample=waves)
    assert_same(scores(other), expected)
    assert len(other.keys("shard_scores")) == 12
    assert_same(scores(study(tmp_path / "stock", tiny_model, {"engine": "bergson"})), expected)


def test_a_probe_runs_no_document_and_its_bin_means_equal_those_scored_per_document(tmp_path, tiny_model):
    write_jsonl(tmp_path / "single.jsonl", question_rows(8, 1)[5:6])
    waves = {"docs_per_bin": 4, "min_tokens": 2, "wave_size": 3}
    study(tmp_path, tiny_model, sample=waves).run("query_bin_scores")
    probes = {"again": BENCHMARKS["alpha"], "single": {"kind": "jsonl", "path": "single.jsonl"}}
    pipeline = study(tmp_path, tiny_model, sample=waves, probes=probes)
    built = {output.key or output.stage for output in rebuilt(pipeline, "query_bin_scores")}
    assert built <= {"again", "single", "contamination", "left_out_documents", "corpus_statistics"}
    assert {"again", "single"} < built

    pipeline.run("document_scores")
    means = pipeline.table("document_scores").to_pandas().query("benchmark == 'alpha'").groupby("bin_id").score.mean()
    bins = pipeline.table("bin_sum_scores").to_pandas().set_index(["benchmark", "bin_id"])
    assert_same(bins.mean_score["again"].dropna().to_dict(), means.to_dict())
    assert bins.doc_count["again"].sum() == 36
    by_query = pipeline.table("query_bin_scores").to_pandas().query("benchmark == 'again'")
    sixth = by_query[by_query.query_id == by_query.query_id.unique()[5]].set_index("bin_id").score
    assert_same(sixth.to_dict(), bins.mean_score["single"].dropna().to_dict())


def test_only_what_changes_a_score_rescores(tmp_path, tiny_model):
    def rescored(attribution=(), docs=4, **sections):
        sample = {"docs_per_bin": docs, "min_tokens": 2, "wave_size": 2}
        outputs = rebuilt(study(tmp_path, tiny_model, attribution, sample=sample, **sections), "document_scores")
        return sum(output.facts["documents"] for output in outputs if output.stage == "shard_scores")

    assert rescored() == 36
    assert rescored(docs=6) == 18
    assert rescored({"batch_tokens": 7, "checkpoint_seconds": 1, "top_k": 3}) == 0
    assert rescored({"preconditioner": WHITENED | {"docs_per_partition": 30}}) == 0
    before = scores(study(tmp_path, tiny_model))
    renamed = {"zeta": BENCHMARKS["alpha"], "beta": BENCHMARKS["beta"]}
    assert rescored(benchmarks=renamed, evaluation={"enabled": False}) == 0
    after = scores(study(tmp_path, tiny_model, benchmarks=renamed))
    assert_same({(name.replace("zeta", "alpha"), doc): score for (name, doc), score in after.items()}, before)
    for change in ({"max_tokens": 9}, {"projections": 1}, {"preconditioner": WHITENED | {"damping": 0.5}}):
        assert rescored(change) == 36


def test_a_copy_of_the_query_is_first_in_every_ranking_and_export(tmp_path, tiny_model):
    text = sentence(random.Random(9), 12)
    write_jsonl(tmp_path / "corpus.jsonl", [*corpus_rows(per_bin=3), corpus_rows()[0] | {"id": "copy", "text": text}])
    first_word = text.split()[0]
    write_jsonl(tmp_path / "alpha.jsonl", [{"prompt": first_word, "completion": text.removeprefix(first_word)}])
    pipeline = study(
        tmp_path, tiny_model, {"keep_index": True, "query_top_k": 3}, probes={"again": BENCHMARKS["alpha"]}
    )
    ours = scores(pipeline)
    pipeline.run("index_scores")
    ranked = sorted((doc for name, doc in ours if name == "alpha"), key=lambda doc: -ours["alpha", doc])
    assert ranked[0] == "copy"
    for table, k in (("top_documents", 28), ("query_top_documents", 3)):
        rows = pipeline.table(table).to_pandas().query("benchmark == 'alpha'").sort_values("place")
        assert rows[rows.side == "top"].doc_id.tolist() == ranked[:k]
        assert rows[rows.side == "bottom"].doc_id.tolist() == ranked[::-1][:k]
    assert_same(scores(pipeline, "probe_scores"), {("again", doc): ours["alpha", doc] for doc in ranked})

    wide = pd.read_parquet(export(pipeline, "scores", tmp_path / "out")[0]).set_index("doc_id")
    assert wide.score_alpha.idxmax() == "copy"
    assert_same(wide.score_beta.to_dict(), {doc: ours["beta", doc] for doc in ranked})
    assert wide.score_again.idxmax() == "copy"
    write_jsonl(tmp_path / "out/documents/shard_000_of_001.jsonl", [{"id": "from an earlier export"}])
    files = export(pipeline, "documents", tmp_path / "out")
    assert sorted((tmp_path / "out/documents").iterdir()) == files
    lines = [[json.loads(line) for line in file.read_text().splitlines()] for file in files]
    assert max(map(len, lines)) - min(map(len, lines)) <= 1
    assert {row["id"] for rows in lines for row in rows} == set(ranked) - {"copy"}  # someone may train on these


def test_nothing_is_transposed_with_as_many_queries_as_documents_and_bins(tmp_path, tiny_model):
    rows = corpus_rows(2, 2, 1)
    write_jsonl(tmp_path / "corpus.jsonl", rows)
    write_jsonl(tmp_path / "alpha.jsonl", question_rows(4))
    pipeline = study(tmp_path, tiny_model, {"projections": 4, "preconditioner": None})
    pipeline.run("query_bin_scores")
    documents, queries = encoded(pipeline, rows, tiny_model)
    model = load_fresh_model(pin_model(str(tiny_model)))
    left, right = (
        torch.nn.functional.normalize(naive_gradients(model, examples, (None, 1, 2, 3)).flatten(2), dim=-1)
        for examples in (queries["alpha"], documents.values())
    )
    products = torch.einsum("qpk,dpk->qd", left, right) / 4
    ids = pipeline.output("benchmark_results", "alpha").table("benchmark_queries")["query_id"].to_pylist()
    expected = {
        (q, r["topic"], r["format"]): float(products[i, j]) for i, q in enumerate(ids) for j, r in enumerate(rows)
    }
    stored = pipeline.output("query_bin_scores", "alpha").table("query_bin_scores").to_pylist()
    assert_same({(row["query_id"], row["topic"], row["format"]): row["score"] for row in stored}, expected)


def test_every_stage_runs_in_bf16_and_stays_near_fp32(tmp_path, tiny_model):
    rough = study(tmp_path, tiny_model, {"precision": "bf16", "keep_index": True}, evaluation={"precision": "bf16"})
    rough.run("index_scores")
    rough.run("bin_matrices")
    ours, exact = scores(rough), scores(study(tmp_path, tiny_model))
    assert ours != exact
    assert_same(ours, exact, tolerance=0.1)


def test_short_documents_are_excluded_and_counted_and_ids_stay_aligned(tmp_path, tiny_model):
    texts = {"six": " the river walks over green stone", "one": " the", "five": " we feel bright winter music"}
    rows = [{"id": name, "text": text, "topic": "health", "format": "faq"} for name, text in texts.items()]
    rows.append({"id": "lonely", "text": " a", "topic": "games", "format": "faq"})
    write_jsonl(tmp_path / "all" / "corpus.jsonl", rows)
    write_jsonl(tmp_path / "long" / "corpus.jsonl", [rows[2], rows[0]])
    sample = {"min_tokens": 0, "docs_per_bin": 9}
    pipeline, long_only = (study(tmp_path / name, tiny_model, sample=sample) for name in ("all", "long"))
    assert_same(scores(pipeline), scores(long_only))
    assert sorted(pipeline.table("excluded_documents")["doc_id"].to_pylist()) == ["lonely", "one"]
    pipeline.run("query_bin_scores")
    filled = pipeline.table("bin_sum_scores").to_pandas().dropna()
    assert filled[["topic", "doc_count"]].values.tolist() == [["health", 2]] * 2


def test_missing_shards_are_named_and_a_partial_map_is_opt_in(tmp_path, tiny_model):
    waves = {"docs_per_bin": 4, "min_tokens": 2, "wave_size": 2}
    pipeline = study(tmp_path, tiny_model, sample=waves)
    pipeline.run("shard_scores")
    lost = next(row["shard"] for row in pipeline.table("shards").to_pylist() if row["wave"] == 1)
    shutil.rmtree(pipeline.output("shard_scores", lost).location)
    with pytest.raises(CapprovError, match=f"missing for {lost}"):
        study(tmp_path, tiny_model, sample=waves).build("document_scores")
    partial = study(tmp_path, tiny_model, {"allow_partial": True}, sample=waves).build("document_scores").output
    assert (partial.facts["partial"], partial.facts["waves"], partial.facts["documents"]) == (True, 1, 18)


def test_a_killed_shard_resumes_from_its_checkpoint(tmp_path, tiny_model):
    settings = {"batch_tokens": 1, "checkpoint_seconds": 0, "keep_index": True, "preconditioner": None}
    sections = {"sample": {"docs_per_bin": 150, "min_tokens": 2}, "probes": {"again": BENCHMARKS["alpha"]}}
    for name in ("clean", "killed"):
        write_jsonl(tmp_path / name / "corpus.jsonl", corpus_rows(1, 2, 150))
    pipeline = study(tmp_path / "killed", tiny_model, settings, **sections)
    pipeline.run("query_vectors")
    pipeline.run("working_set")
    (key,) = pipeline.keys("shard_scores")
    code = "import sys, capprov; capprov.open_study(sys.argv[1], sys.argv[2]).build('shard_scores', sys.argv[3])"
    job = subprocess.Popen([sys.executable, "-c", code, tmp_path / "killed/study.yaml", tmp_path / "killed/store", key])
    while job.poll() is None and not pipeline.output("shard_scores", key).checkpoints.load("state.safetensors"):
        time.sleep(0.02)
    job.kill()
    assert job.wait() == -signal.SIGKILL
    clean = study(tmp_path / "clean", tiny_model, settings | {"checkpoint_seconds": 300}, **sections)
    assert_same(scores(pipeline), scores(clean))
    assert 0 < pipeline.output("shard_scores", key).facts["resumed"] < 300
    for each in (pipeline, clean):
        each.run("index_scores")
        each.run("query_bin_scores")
    assert_same(scores(pipeline, "probe_scores"), scores(clean, "probe_scores"))
    assert_same(*(each.table("bin_sum_scores").to_pandas().mean_score.dropna().to_dict() for each in (pipeline, clean)))


def test_peak_memory_does_not_grow_with_shard_size(tmp_path, tiny_model):
    """The large shard has 100 MB of text and 230 MB of gradients more than the small one."""
    code = (
        "import capprov, re, sys\n"
        "for folder in sys.argv[1:]:\n"
        "    run = capprov.open_study(folder + '/study.yaml', folder + '/store')\n"
        "    run.build('shard_scores', run.keys('shard_scores')[0])\n"
        "    print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])\n"
    )
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    for name, count in (("small", 600), ("large", 4600)):
        rows = [row | {"text": row["text"] + " the" * 6000} for row in corpus_rows(1, 1, count)]
        write_jsonl(tmp_path / name / "corpus.jsonl", rows)
        settings = {"max_tokens": 4, "projections": 4, "preconditioner": None}
        sample = {"docs_per_bin": count, "wave_size": count, "min_tokens": 2}
        corpus = {"paths": ["corpus.jsonl"], "token_count": "estimate"}
        pipeline = study(tmp_path / name, tiny_model, settings, sample=sample, corpus=corpus)
        pipeline.run("query_vectors")
        pipeline.run("working_set")
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "small", tmp_path / "large"])
    small, large = map(int, printed.split())
    assert large - small < 50_000  # kB


def test_preflight_names_unequal_modules_and_too_long_a_cut(tmp_path, tiny_model):
    wider = save_tiny_model(tmp_path / "wider", intermediate_size=64)
    with pytest.raises(CapprovError, match=r"layers\.0\.mlp\.gate_proj is 48 x 32 in the first and 64 x 32"):
        study(tmp_path, {"documents": str(tiny_model), "queries": str(wider)}).run("preflight")
    with pytest.raises(CapprovError, match=r"attribution\.max_tokens is 99999, but .* reads at most"):
        study(tmp_path, tiny_model, {"max_tokens": 99999}).run("preflight")
