"""The commands as users call them, on stages that need no model."""

import csv
import io
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from operations_support import free_port
from support import corpus_rows, write_jsonl, write_study

from capprov import open_study
from capprov_assets.cli import main

ODD_ID = 'a,"b"\rc\nd'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    rows = corpus_rows()
    write_jsonl(folder / "corpus.jsonl", [*rows, rows[0], {**rows[1], "id": ODD_ID}])
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text("{}")
    open_study(write_study(folder, folder / "model"), folder / ".capprov").run("dedup_manifest")
    return folder


@pytest.fixture
def cli(folder, monkeypatch, capfd):
    monkeypatch.chdir(folder)
    monkeypatch.delenv("CAPPROV_ROOT", raising=False)

    def call(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["capprov", *arguments])
        with pytest.raises(SystemExit) as end:
            main()
        out, err = capfd.readouterr()
        assert (end.value.code or 0) == code, err
        return err if code else out

    return call


def test_sql_prints_tables_and_csv_that_reads_back(cli):
    query = "SELECT doc_id, copies FROM Dedup_Manifest ORDER BY copies DESC"
    rows = list(csv.reader(io.StringIO(cli("sql", "study.yaml", "--csv", "--query", query), newline="")))
    assert rows[:2] == [["doc_id", "copies"], [corpus_rows()[0]["id"], "2"]]
    assert [ODD_ID, "1"] in rows
    assert " 55 " in cli("sql", "study.yaml", "--query", "SELECT count(*) FROM dedup_manifest")
    listed = cli("sql", "study.yaml", "--query", "SHOW TABLES")
    assert "dedup_manifest" in listed
    assert "bin_matrices" not in listed


def test_export_writes_the_finished_tables(cli, folder):
    assert "out/dedup_manifest.parquet" in cli("export", "study.yaml", "--out", "out").split()
    assert pq.read_table(folder / "out/dedup_manifest.parquet").num_rows == 55


def test_status_and_clean(cli):
    lines = [line.split() for line in cli("status", "study.yaml").splitlines()]
    assert ["dedup_manifest", "1", "0", "0"] in lines
    assert ["shard_scores", "0", "0", "?"] in lines
    assert cli("clean") == "Nothing to remove.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.yaml"], "absent.yaml: cannot read the study file"),
        (["run", "study.yaml", "--until", "bin_matrix"], "Did you mean 'bin_matrices'?"),
        (["run", "study.yaml", "--root", "study.yaml"], "the root must be a folder"),
        (["run", "study.yaml", "--root", "gs://bucket"], "a folder or an s3:// URL"),
        (["run", "study.yaml", "--cluster", "http://127.0.0.1"], "takes no STUDY"),
        (["sql", "study.yaml", "--query", "FROM bin_matrices"], "the table bin_matrices is not built"),
        (["sql", "study.yaml", "--query", "FROM dedup_manifests"], "Did you mean 'dedup_manifest'?"),
        (["sql", "study.yaml", "--query", "SELEC 1"], "syntax error"),
        (["sql", "study.yaml", "--csv", "--query", "SELECT doc_id::INT FROM dedup_manifest"], "Conversion Error"),
        (["export", "study.yaml", "--what", "table"], "Did you mean 'tables'?"),
        (["export", "study.yaml", "--out", "study.yaml"], "study.yaml is the study file"),
    ],
)
def test_a_mistake_gets_a_message(cli, arguments, message):
    assert message in cli(*arguments, code=1)


def test_a_cluster_that_does_not_answer_gets_a_message(cli):
    assert "no Dagster webserver answers" in cli("run", "--cluster", f"http://127.0.0.1:{free_port()}", code=1)


@pytest.mark.parametrize(
    ("module", "absent"), [("cli", "torch dagster transformers"), ("definitions", "torch transformers")]
)
def test_loading_imports_nothing_slow_and_writes_nothing(tmp_path, module, absent):
    code = f"import sys, capprov_assets.{module}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path).split()
    assert not set(absent.split()) & set(modules)
    assert not list(tmp_path.iterdir())
