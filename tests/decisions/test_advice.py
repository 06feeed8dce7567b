"""Every command that another command prints runs as printed, on the same study and store."""

import csv
import re
import shlex

import pytest
from decisions_support import documents, planted_study, without_model
from support import write_jsonl
from typer.testing import CliRunner

from capprov import CapprovError, open_study
from capprov_assets.cli import app


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CAPPROV_ROOT", raising=False)


def typed(line):
    done = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def advised(text):
    return re.findall(r"(?:`|^ +)(capprov [^`\n]+)", text, re.MULTILINE)


@pytest.mark.parametrize("as_chats", [False, True])
def test_init_without_a_model_names_a_target_and_a_budget_that_moves_weight(tmp_path, as_chats):
    rows = [row for row in documents() if "topic" in row] * 9  # copies add no tokens
    if as_chats:
        rows = [row | {"text": None, "messages": [{"role": "assistant", "content": row["text"]}]} for row in rows]
    write_jsonl(tmp_path / "pages.jsonl", rows)
    without_model(tmp_path).file.with_name("beta.jsonl").rename("my questions.jsonl")
    said = typed("capprov init 'a study.yaml' --corpus pages.jsonl --benchmark 'my questions.jsonl'").stderr
    plan, mix = map(typed, advised(said))
    assert "census" in plan.stdout
    gardens = [row for row in csv.DictReader(mix.stdout.splitlines()) if row["topic"] == "gardens"]
    assert sum(float(row["weight"]) - float(row["natural_weight"]) for row in gardens) > 0.3
    (study := tmp_path / "a study.yaml").write_text(study.read_text().replace("# mixtures:", "mixtures:"))
    assert typed("capprov mix 'a study.yaml' --mixture first").stdout == mix.stdout


def test_the_plan_names_the_run_that_makes_it_exact(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("capprov.planning.workload._PEEK_DOCUMENTS", 1)
    for number in range(2):
        write_jsonl(tmp_path / f"parts/{number}.jsonl", documents()[number::2])
    planted_study(tmp_path, tiny_model, corpus={"paths": "parts"})
    plan = "capprov plan study.yaml --root 'my store' --tflops 1"
    [run] = advised(typed(plan).stdout)
    typed(run)
    assert not advised(typed(plan).stdout) and not (tmp_path / ".capprov").exists()


@pytest.mark.parametrize(
    "line",
    [
        "capprov export study.yaml --root 'my store'",
        "capprov sql study.yaml --query 'FROM word_coverage' --root 'my store'",
    ],
)
def test_an_error_names_the_run_that_mends_it(tmp_path, line):
    without_model(tmp_path)
    with pytest.raises(CapprovError) as error:
        typed(line)
    assert advised(str(error.value)) == ["capprov run study.yaml --root 'my store'"]
    typed(*advised(str(error.value)))
    typed(line)


@pytest.mark.parametrize("rest", ["mix --target alpha --tokens 100", "select --target alpha --drop 1 --out new"])
def test_a_decision_before_the_run_names_the_study_and_its_store(tmp_path, tiny_model, rest):
    study = planted_study(tmp_path, tiny_model)
    with pytest.raises(CapprovError) as error:
        typed(f"capprov {rest} study.yaml --root store")
    [(_, name, file, _, root)] = map(shlex.split, advised(str(error.value)))
    assert name == "run" and open_study(file, root).store.root == study.store.root and file == str(study.file)


def test_the_largest_budget_that_a_refusal_names_is_taken(tmp_path):
    study = without_model(tmp_path)
    with pytest.raises(CapprovError, match="Ask for at most") as error:
        study.mix("alpha", "1B")
    assert study.mix("alpha", re.search(r"at most ([\d,]+)", str(error.value))[1]).notes
