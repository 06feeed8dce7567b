"""What each release stored, and each program written against it, works with today's code."""

import csv
import io
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tarfile

import dagster as dg
import pandas as pd
import pyarrow.parquet as pq
import pytest
import yaml
from operations_support import CAPPROV, REPOSITORY, capprov, quick_example
from support import corpus_rows, question_rows, write_jsonl, write_study

import capprov as package
from capprov_assets.records import StudySurvey
from capprov_resources.instance import open_instance

RELEASES = ["5f8daaf", "2b315bc"]
"""Add each release's commit here, and to `STUDIES` a study that uses the keys which it brought."""
RENEWED = {
    "bin_matrices", "stability", "contrasts", "correctness", "consensus", "lexical_profiles", "planted_ranks",
    "model_shapes", "preflight", "benchmark_gate", "unlearning_outcomes", "report",
    "id_buckets", "first_copies", "bloom_slices", "draw_candidates", "model_files", "label_model_files",
    "held_out_items", "undrawn_items", "contamination", "left_out_documents", "corpus_statistics", "bin_documents",
    "mixtures", "unlearning_plan", "census_shares", "census", "word_counts", "controls", "rival_maps",
    "score_distributions",
}  # fmt: skip
"""Checks and statistics that have grown or were corrected since, and what reads them. None scores a document."""
SCANNED_AGAIN = {
    "source_shards", "id_scan", "dedup_manifest", "enriched_sidecars", "corpus_manifest", "working_set_manifest",
    "sampled_texts",
}  # fmt: skip
"""For a corpus of chats or CSV files."""

# Runs under the released code, and uses only its public interface.
SAVE_TABLES = """
import sys, capprov, pyarrow.parquet as pq
study, root, folder, *tables = sys.argv[1:]
assert capprov.__file__.startswith(folder), capprov.__file__
pipeline = capprov.open_study(study, root=root)
for table in tables:
    pq.write_table(pipeline.table(table), f"{root}-tables/{table}.parquet")
"""


def everything(folder, model):
    write_jsonl(folder / "held.jsonl", question_rows(12, 3))
    return write_study(
        folder,
        model,
        recipe={},
        sample={"docs_per_bin": 4, "wave_size": 2, "min_tokens": 2},
        attribution={"max_tokens": 64, "projections": 2, "preconditioner": {"docs": 20}, "keep_index": True},
        benchmarks={name: {"kind": "jsonl", "path": f"{name}.jsonl", "limit": 3} for name in ("alpha", "beta")},
        probes={"a probe": {"kind": "jsonl", "path": "held.jsonl"}},
        queries={"compare_variants": ["base"]},
        analysis={"draws": 100},
        unlearning={
            "experiments": ["single_topic", "within_topic"],
            "guides": "alpha",
            "rank_topics_by": "damage",
            "guided_topics": 1,
            "top_k": 2,
            "held_out": True,
            "probes": "a probe",
            "guard": {"benchmark": "beta"},
            "trainer": {"learning_rate": 0.05, "max_steps": 2, "batch_size": 4, "check_docs": 4},
        },
    )


def the_other_choices(folder, model):
    return write_study(
        folder,
        {"documents": str(model), "queries": str(model)},
        recipe={},
        corpus={"paths": ["corpus.jsonl"], "dedup": "bloom", "token_count": "estimate", "skip_bad_rows": True},
        labels={"topic": {"source": "zero_shot"}, "format": None},
        sample={"proportional_docs": 30, "min_tokens": 2},
        attribution={"max_tokens": 64, "preconditioner": None, "normalization": "per_module", "allow_partial": True},
        evaluation={"enabled": False},
        analysis={"draws": 100},
        report={"include_documents": False},
    )


def example(folder, model):
    trainer = {"max_steps": 2, "check_docs": 4, "max_tokens": 32}
    return quick_example(
        folder,
        attribution={"max_tokens": 128, "projections": 8, "preconditioner": {"docs": 1000}},  # as it was released
        sample={"docs_per_bin": 4, "min_tokens": 8},
        analysis={"draws": 100},
        report={},
        unlearning={"topics": ["social_life"], "trainer": trainer},
    )


def chats_as_init_wrote_them(folder, model):
    """With the keys that 2b315bc brought."""
    shutil.copytree(model, folder / "model")
    (folder / "model/chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }} {{ m.content }}<eos>{% endfor %}"
    )
    chats = [
        row
        | {
            "uuid": row["id"],
            "id": None,
            "text": [{"role": "user", "content": row["text"]}, {"role": "assistant", "content": row["id"]}],
        }
        for row in corpus_rows()
    ]
    write_jsonl(folder / "corpus.jsonl", chats)
    write_jsonl(folder / "solved.jsonl", [row | {"rationale": "the river sings"} for row in question_rows(4, 3)])
    return write_study(
        folder,
        folder / "model",
        recipe={},
        corpus={"paths": ["corpus.jsonl"], "missing_ids": "hash"},
        sample={"docs_per_bin": 4, "wave_size": 2, "min_tokens": 2, "until_reliability": 0.99},
        attribution={"method": "kronecker", "precision": "auto", "max_tokens": 32, "preconditioner": {"docs": 20}},
        queries={"objective": "text"},
        probes={"solved": {"kind": "jsonl", "path": "solved.jsonl", "queries": {"objective": "answer"}}},
        analysis={"draws": 100},
        report={"passages": 1},
        mixtures={"first": {"targets": ["alpha"], "tokens": 1000}},
        unlearning={"top_topics": 1, "trainer": {"max_steps": 2, "batch_size": 4, "check_docs": 4, "max_tokens": 32}},
    )


STUDIES = [
    everything,
    *(pytest.param(study, marks=pytest.mark.slow) for study in (the_other_choices, example, chats_as_init_wrote_them)),
]


def with_changelog_keys(study):
    """Does to the study file what CHANGELOG.md tells a user to do."""

    def filled(written, keys):
        if not isinstance(written, dict) or not isinstance(keys, dict):
            return written
        return keys | {name: filled(value, keys.get(name)) for name, value in written.items()}

    keys = yaml.safe_load((REPOSITORY / "CHANGELOG.md").read_text().split("```yaml")[1].split("```")[0])
    written = yaml.safe_load(study.read_text())
    if "proportional_docs" in written["sample"]:
        del keys["sample"]["docs_per_bin"]
    if written["attribution"].get("method") == "kronecker":
        keys["attribution"]["max_query_tokens"] = written["attribution"]["max_tokens"]
    if not written.get("unlearning"):
        keys.pop("unlearning", None)
    study.write_text(yaml.safe_dump(filled(written, keys), sort_keys=False))


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """A folder with that release's code."""
    archive = subprocess.run(["git", "archive", request.param], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy lacks the history back to {request.param}")
    folder = tmp_path_factory.mktemp(request.param)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module", params=STUDIES)
def stored(request, release, tmp_path_factory, tiny_model):
    """A study, the store in which the release ran it, and its tables as the release read them."""
    if request.param is chats_as_init_wrote_them and release.name.startswith("5f8daaf"):
        pytest.skip("that release had none of its keys")
    folder = tmp_path_factory.mktemp("stored")
    study, root = request.param(folder, tiny_model), folder / "store"
    released = {"cwd": release, "env": os.environ | {"PYTHONPATH": str(release)}}
    capprov("run", study, "--root", root, program=CAPPROV, **released)
    listing = capprov("sql", study, "--root", root, "--csv", "--query", "SHOW TABLES", **released).stdout
    names = [row["name"] for row in csv.DictReader(io.StringIO(listing))]
    assert len(names) > 50
    (folder / "store-tables").mkdir()
    subprocess.run([sys.executable, "-c", SAVE_TABLES, study, root, release, *names], check=True, **released)
    return study, root, {name: folder / "store-tables" / f"{name}.parquet" for name in names}


def receipts(root):
    return {path.parent: json.loads(path.read_text()) for path in root.glob("outputs/*/*/receipt.json")}


def assert_tables_equal(pipeline, tables):
    for name, path in tables.items():
        before = pq.read_table(path)
        # As text, since NaN differs from itself.
        assert str(pipeline.table(name, before.column_names).to_pylist()) == str(before.to_pylist()), name
        assert sum(pq.read_metadata(file).num_rows for file in pipeline.table_files(name)) == len(before)


def test_every_table_is_there_and_equal_before_any_run(stored, monkeypatch):
    monkeypatch.setenv("CAPPROV_CHECK_INPUTS", "0")  # it would look a hundred times
    study, root, tables = stored
    assert_tables_equal(package.open_study(study, root=root), tables)


def test_changed_defaults_are_named_before_any_work(stored):
    study, root, _ = stored
    before = receipts(root)
    status, run = capprov("status", study, "--root", root), capprov("run", study, "--root", root, ok=False)
    for said in (status.stdout, run.stderr):
        assert 'attribution.window: "start"' in said and "attribution.top_k: 100" in said
        assert (
            ('corpus.fields.id: "id"' in said) == ('corpus.loss: "all"' in said) == ("missing_ids" in study.read_text())
        )
        assert ("queries.worked: false" in said) == ("solved" in study.read_text())
        assert "sample.min_tokens" not in said  # which the study writes out
    assert receipts(root) == before


def test_the_commands_work(stored, tmp_path):
    study, root, tables = stored
    on_store = (study, "--root", root)
    status = capprov("status", *on_store).stdout
    assert re.search(r"shard_scores +[1-9]\d* +0 +0", status) or "missing_ids" in study.read_text()
    assert "this version of capprov computes it differently" in status or "missing_ids" in study.read_text()
    counted = capprov("sql", *on_store, "--csv", "--query", "SELECT count(*) AS n FROM document_scores")
    assert "older inputs" not in counted.stderr
    assert counted.stdout.split() == ["n", str(pq.read_metadata(tables["document_scores"]).num_rows)]
    before = receipts(root)
    capprov("clean", "--root", root, "--remove")
    assert receipts(root) == before
    assert "shard_scores" in capprov("plan", *on_store, "--tflops", "1").stdout
    said = [capprov("export", *on_store, "--what", what, "--out", tmp_path) for what in ("bins", "tables", "report")]
    assert "an earlier capprov's results" in said[-1].stderr
    assert {path.stem for path in tmp_path.glob("*.parquet")} == {*tables, "model_weights"}  # which `plan` made
    assert "pearson" in json.loads(capprov("compare", *sorted(tmp_path.rglob("zscored_*.csv")), "--json").stdout)


def test_the_dagster_instance_opens_with_its_history(stored, tmp_path):
    study, root, _ = stored
    shutil.copytree(root, copy := tmp_path / "root")
    with sqlite3.connect(copy / "dagster/history/runs.db") as database:
        run_ids = {row[0] for row in database.execute("SELECT run_id FROM runs")}
    pipeline = package.open_study(study, root=copy)
    with open_instance(pipeline.store) as instance:
        events = instance.fetch_materializations(dg.AssetKey("shard_scores"), 1000).records
        StudySurvey(pipeline, instance).record()
        after = instance.fetch_materializations(dg.AssetKey("shard_scores"), 1000).records
        assert type(instance) is dg.DagsterInstance
        assert {run.run_id for run in instance.get_runs()} == run_ids != set()
        assert {one.storage_id for one in after} >= {one.storage_id for one in events} != set()
        assert instance.get_latest_materialization_event(dg.AssetKey("id_scan"))


def test_with_the_changelogs_keys_nothing_is_paid_for_again(stored, release, monkeypatch):
    """This comes last, since it renews the store."""
    monkeypatch.setenv("CAPPROV_CHECK_INPUTS", "0")
    study, root, tables = stored
    before = receipts(root)
    with_changelog_keys(study)
    pipeline = package.open_study(study=str(study), root=str(root))
    assert_tables_equal(pipeline, tables)
    built = pipeline.run(until="bin_matrices") + pipeline.run()
    renewed = RENEWED | (SCANNED_AGAIN if "missing_ids" in study.read_text() else set())
    assert {one.output.stage for one in built if not one.reused} <= renewed
    has_left_out = len(pipeline.table("left_out_documents")) > 0
    changed = {"mixtures", "report", *["bin_matrices", "stability"] * has_left_out}
    for name, path in tables.items() if release.name.startswith(RELEASES[-1]) else ():
        if pipeline.owner(name) not in changed:
            old = pq.read_table(path).to_pandas()
            pd.testing.assert_frame_equal(pipeline.table(name, list(old)).to_pandas(), old, rtol=1e-8, obj=name)
    assert "Recomputed nothing" in capprov("run", study, "--root", root).stdout
    assert {folder: receipt for folder, receipt in receipts(root).items() if folder in before} == before
    for name in ("bin_matrices", "document_scores", "top_documents", "correlations"):
        old = pq.read_table(tables[name]).to_pandas().filter(regex="^(?!pooled_)")
        pd.testing.assert_frame_equal(pipeline.table(name, list(old)).to_pandas(), old, atol=1e-12)
    assert pipeline.table("bin_matrices")["pooled_score"].is_valid().to_numpy().any()
    with pytest.raises(package.CapprovError, match="bin_matrices"):
        pipeline.table("bin_matrix")
