"""A study of only the required keys runs, and is the study that `init` writes."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from support import corpus_rows, question_rows, write_jsonl
from typer.testing import CliRunner

from capprov import open_study
from capprov.graph import stage
from capprov_assets.cli import app

TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }}<eos>{% endfor %}"


def without(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def as_chats(rows):
    asked = {"role": "user", "content": "the river"}
    return [row | {"messages": [asked, {"role": "assistant", "content": row.pop("text")}]} for row in rows]


CORPORA = {
    "labelled": corpus_rows,
    "own labels, no ids": lambda: [{"body": row["text"], "topic": row["topic"][::-1]} for row in corpus_rows()],
    "chats": lambda: as_chats(without(corpus_rows(), "format")),
    "no labels": lambda: without(corpus_rows(), "topic", "format"),
}


def minimal(folder, tiny_model, rows, **keys):
    shutil.copytree(tiny_model, folder / "model", dirs_exist_ok=True)
    (folder / "model/chat_template.jinja").write_text(TEMPLATE)
    write_jsonl(folder / "corpus.jsonl", rows)
    write_jsonl(folder / "mine.jsonl", question_rows())
    study = {"name": "minimal", "corpus": {"paths": "corpus.jsonl"} | keys, "model": {"documents": "./model"}}
    study["benchmarks"] = {"mine": {"kind": "jsonl", "path": "mine.jsonl"}}
    (folder / "minimal.yaml").write_text(yaml.safe_dump(study))
    return open_study(folder / "minimal.yaml", folder / "store")


@pytest.mark.parametrize("kind", CORPORA)
def test_the_required_keys_give_the_scores_of_inits_study(tmp_path, tiny_model, kind):
    least = minimal(tmp_path, tiny_model, CORPORA[kind]())
    least.run("document_scores")
    given = {"corpus": "corpus.jsonl", "model": "model", "benchmark": "mine.jsonl"}
    options = [f"--{name}={tmp_path / path}" for name, path in given.items()]
    assert CliRunner().invoke(app, ["init", str(tmp_path / "init.yaml"), *options]).exit_code == 0
    written = open_study(tmp_path / "init.yaml", tmp_path / "another store")
    written.run("document_scores")
    ours, theirs = (one.table("document_scores", ["doc_id", "score"]).sort_by("doc_id") for one in (least, written))
    assert len(ours) >= 18 and ours.equals(theirs)
    assert (least.study.attribution.method, least.study.attribution.window) == ("step", "random")


@pytest.mark.parametrize("templated", [True, False])
def test_one_switch_puts_chats_and_queries_through_the_template(tmp_path, tiny_model, templated):
    pipeline = minimal(tmp_path, tiny_model, CORPORA["chats"](), chat_template=templated)
    pipeline.run("benchmark_results"), pipeline.run("working_set")
    query, text = pipeline.table("benchmark_queries").to_pylist()[0], pipeline.table("sampled_texts")["text"][0].as_py()
    assert text.startswith("user ") == query["prompt"].startswith("user ") == templated
    assert query["completion"].removesuffix("<eos>").strip() in question_rows()[0]["choices"]


def test_what_was_found_follows_the_corpus_and_outlives_it(tmp_path, tiny_model):
    rows = CORPORA["own labels, no ids"]()
    assert len(minimal(tmp_path, tiny_model, rows).study.taxonomy.topics) == 3
    grown = minimal(tmp_path, tiny_model, [*rows, {"body": "a new page", "topic": "new"}])
    assert len(grown.study.taxonomy.topics) == 4
    grown.run("working_set")
    (tmp_path / "corpus.jsonl").unlink()
    assert open_study(tmp_path / "minimal.yaml", tmp_path / "store").table("working_set") == grown.table("working_set")


def test_another_parquet_writer_moves_no_address(tmp_path, tiny_model, monkeypatch):
    minimal(tmp_path, tiny_model, corpus_rows()).run("benchmark_results")

    def write_otherwise(path, data, schema):
        pq.write_table(pa.Table.from_pylist(data, schema), path, compression="gzip", use_dictionary=False)

    monkeypatch.setattr(stage, "write_table", write_otherwise)  # as a later pyarrow would
    built = open_study(tmp_path / "minimal.yaml", tmp_path / "store").run("benchmark_results")
    assert "benchmark_items" in {one.output.stage for one in built} and all(one.reused for one in built)


def test_a_field_that_is_named_brings_its_own_labels(tmp_path, tiny_model):
    rows = [{"text": row["text"], "source": row["topic"][::-1]} for row in corpus_rows()]
    path = minimal(tmp_path, tiny_model, rows).file
    path.write_text(path.read_text() + "labels: {topic: source}\n")
    (pipeline := open_study(path, tmp_path / "store")).run("working_set")
    assert len(pipeline.table("working_set")) == 54 and pipeline.study.taxonomy.size == 3


@pytest.mark.parametrize(
    ("keys", "completion"),
    [
        ("", " Two and three make five. So the answer is 5."),
        ("queries: {worked: false}", " 5"),
        ("attribution: {method: trackstar}", " 5"),
    ],
)
def test_a_worked_solution_is_the_answer_except_in_the_papers_method(tmp_path, tiny_model, keys, completion):
    path = minimal(tmp_path, tiny_model, corpus_rows()).file
    item = {"question": "What is 2 + 3?", "completion": "5", "rationale": "Two and three make five."}
    write_jsonl(tmp_path / "mine.jsonl", [item])
    path.write_text(f"{path.read_text()}evaluation: {{enabled: false}}\n{keys}")
    (pipeline := open_study(path, tmp_path / "store")).run("benchmark_results")
    (query,) = pipeline.table("benchmark_queries").to_pylist()
    assert (query["prompt"], query["completion"]) == ("Question: What is 2 + 3?\nAnswer:", completion)
