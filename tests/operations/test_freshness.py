"""No request gives results of older inputs without naming what changed."""

import shutil
import sys

import pytest
from operations_support import contents, total, toy
from support import corpus_rows, question_rows, save_tiny_model, write_jsonl, write_study

from capprov import CapprovError, exports, open_study
from capprov.files import opening
from capprov.models import pins
from capprov_assets.cli import main

OLDER = "these results are of older inputs"


def test_a_study_that_is_held_open_names_each_change_until_it_is_run(tmp_path, capfd):
    pipeline = toy(tmp_path)
    pipeline.run()
    assert (total(pipeline), capfd.readouterr().err) == (6, "")
    stored = contents(tmp_path / "root")
    toy(tmp_path, words={"a": "x", "b": "other"})
    for _ in range(2):
        assert total(pipeline) == 6
        assert "shard c removed; shard b changed" in capfd.readouterr().err
    assert contents(tmp_path / "root") == stored
    toy(tmp_path, words={"a": "x", "b": "longer"}).run()  # as another process would
    assert (total(pipeline), capfd.readouterr().err) == (7, "")


def test_an_edit_of_the_study_file_is_named_before_and_after_it_is_opened_again(tmp_path, capfd):
    pipeline = toy(tmp_path)
    pipeline.run()
    edited = toy(tmp_path, seed=2)
    assert total(pipeline) == 6
    assert "study.yaml has changed under sample since it was opened" in capfd.readouterr().err
    with pytest.raises(CapprovError, match=r"not built.*seed was 1 and is now 2"):
        total(edited)


def test_results_stay_readable_when_their_inputs_are_gone(tmp_path, capfd, monkeypatch):
    pipeline = toy(tmp_path)
    pipeline.run()
    (tmp_path / "words.json").unlink()
    assert total(pipeline) == 6
    said = capfd.readouterr().err
    assert "may be of older inputs" in said and "words.json: no such file" in said
    monkeypatch.setenv("CAPPROV_CHECK_INPUTS", "0")
    assert (total(pipeline), capfd.readouterr().err) == (6, "")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("fresh")
    shutil.copytree(tiny_model, folder / "model")
    attribution = {"max_tokens": 16, "projections": 2, "preconditioner": None}
    study = write_study(folder, folder / "model", attribution=attribution, analysis={"draws": 100})
    open_study(study, folder / ".capprov").run("stability")
    return folder


@pytest.fixture
def study(folder):
    """Its inputs are put back afterwards."""
    inputs = {path: path.read_bytes() for path in [*folder.glob("*.*l"), *folder.glob("model/*")]}
    yield open_study(folder / "study.yaml", folder / ".capprov")
    for path, data in inputs.items():
        path.write_bytes(data)


EDITS = {
    "corpus.jsonl": lambda folder: write_jsonl(folder / "corpus.jsonl", corpus_rows()[1:]),
    "beta.jsonl": lambda folder: write_jsonl(folder / "beta.jsonl", question_rows(6, 9)),
    "model": lambda folder: save_tiny_model(folder / "model", seed=1),
}


@pytest.mark.parametrize("changed", EDITS)
def test_sql_names_the_changed_input_and_no_other(study, folder, changed, capfd, monkeypatch):
    def sql(table):
        arguments = ["sql", study.file, "--root", study.store.root, "--csv", "--query", f"SELECT count(*) FROM {table}"]
        monkeypatch.setattr(sys, "argv", ["capprov", *map(str, arguments)])
        with pytest.raises(SystemExit, match="0"):
            main()
        return capfd.readouterr()

    before = sql("document_scores")
    assert "warning" not in before.err
    EDITS[changed](folder)
    after = sql("document_scores")
    assert after.out == before.out and after.err.count(OLDER) == 1
    assert [name for name in EDITS if str(folder / name) in after.err] == [changed]
    assert (OLDER in sql("dedup_manifest").err) == (changed == "corpus.jsonl")


def test_a_new_corpus_file_does_not_make_its_neighbours_changed(tmp_path, tiny_model, capfd):
    path = write_study(tmp_path, tiny_model, corpus={"paths": ["corpus*.jsonl"]})
    open_study(path, tmp_path / "store").run("source_shards")
    write_jsonl(tmp_path / "corpus-2.jsonl", corpus_rows(1, 1, 2))
    capfd.readouterr()
    open_study(path, tmp_path / "store").table("source_shards")
    assert capfd.readouterr().err.strip().endswith("source_file corpus-2.jsonl added")


def test_every_request_warns_once(study, folder, tmp_path, capfd):
    doc_id = study.table("document_scores")["doc_id"][0].as_py()
    new = write_jsonl(tmp_path / "new.jsonl", corpus_rows(1, 1, 2))
    EDITS["corpus.jsonl"](folder)
    requests = {
        "table": lambda: study.table("bin_matrices"),
        "table_files": lambda: study.table_files("bin_matrices"),
        "chart": lambda: study.chart("alpha"),
        "mix": lambda: study.mix("alpha", 100),
        "score": lambda: study.score(new),
        "explain": lambda: study.explain(doc_id, "alpha"),
        "compare": lambda: study.compare(study),
        **{kind: lambda kind=kind: exports.export(study, kind, tmp_path) for kind in ("tables", "scores", "documents")},
    }
    for name, request in requests.items():
        capfd.readouterr()
        try:
            request()
        except CapprovError as error:
            assert name in ("mix", "compare") and "nois" in str(error)  # a random model's map may say nothing
        said = capfd.readouterr().err
        assert said.count(OLDER) == 1 and "source_file corpus.jsonl changed" in said, name


def test_an_export_leaves_nothing_of_the_earlier_one(tmp_path, capfd):
    toy(tmp_path).run()
    exports.export(toy(tmp_path), "tables", tmp_path / "out")
    assert exports.export(toy(tmp_path, seed=2), "tables", tmp_path / "out") == [tmp_path / "out/words.parquet"]
    assert "seed was 1 and is now 2" in capfd.readouterr().err and len(list((tmp_path / "out").iterdir())) == 1


def test_a_new_process_reads_no_unchanged_weights(folder, monkeypatch):
    open_study(folder / "study.yaml", folder / ".capprov").run("model_pins")
    pins._digests.cache_clear()
    read = []
    monkeypatch.setattr(opening, "file_digest", lambda path, own=opening.file_digest: read.append(path) or own(path))
    open_study(folder / "study.yaml", folder / ".capprov").table("model_pins")
    assert read and not [path for path in read if path.parent == folder / "model"]
