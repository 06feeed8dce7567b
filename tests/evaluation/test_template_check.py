"""The prompt's template, scored without its content."""

import pytest
from support import question_rows, write_jsonl, write_study

from capprov import open_study
from capprov.evaluation.items import Benchmark, Item, ItemSet
from capprov.evaluation.prompts import query_request, without_content
from capprov.study.benchmarks import QueryStyle


def test_prompts_taken_as_written_keep_the_words_that_all_share():
    items = [Item(word, f"Riddle: What {word}s?\nReply:", f" a {word}", verbatim=True) for word in ("fly", "flee")]
    bare = without_content(ItemSet(items=tuple(items))).items
    assert (bare[0].question, bare[0].answer) == ("Riddle: What N/A?\nReply:", " something")
    assert len({(item.question, item.answer) for item in bare}) == 16
    lone = without_content(ItemSet(items=tuple(items[:1]))).items
    assert not any("fly" in item.question for item in lone)


def test_a_worked_problem_keeps_its_loss_on_a_rationale():
    item = Item("0", "What is 2 + 3?", "5", sampled=True, rationale="Add them. So the answer is 5.")
    bare = without_content(ItemSet(items=(item,)))
    request = query_request(Benchmark("sums", bare), bare.items[0], QueryStyle(variant="instruct_cot"))
    assert (request.context, request.completion) == ("Question: N/A\nAnswer:", " It is so. So the answer is something.")


def test_the_report_gives_its_share_and_no_document_is_scored_again(tmp_path, tiny_model):
    # The model cannot tell this probe from its template, since its items are the fillers themselves.
    items = without_content(ItemSet(items=(Item("", "", "", ("a", "b")),))).items
    write_jsonl(tmp_path / "empty.jsonl", [{"question": i.question, "choices": i.choices, "answer": 0} for i in items])
    write_jsonl(tmp_path / "alpha.jsonl", question_rows(20))
    sections = {"probes": {"empty": {"kind": "jsonl", "path": "empty.jsonl"}}, "analysis": {"draws": 100}}
    open_study(write_study(tmp_path, tiny_model, **sections), tmp_path / "store").run("shard_scores")
    path = write_study(tmp_path, tiny_model, queries={"compare_variants": "template"}, **sections)
    pipeline = open_study(path, tmp_path / "store")
    assert not [built for built in pipeline.run() if built.output.stage == "shard_scores" and not built.reused]

    queries = pipeline.table("benchmark_queries").to_pandas().query("benchmark == 'alpha.template'")
    assert queries.prompt.iloc[0] == "Question: N/A\nAnswer:" and queries.correct.isna().all()
    r = pipeline.table("correlations").to_pandas().set_index(["benchmark", "other"]).pearson
    assert r["empty", "empty.template"] == pytest.approx(1) and r["alpha", "alpha.template"] < 0.9
    assert any(one.endswith("map: 100% for empty.") for one in pipeline.table("findings")["finding"].to_pylist())
    assert "What the template explains" in pipeline.output("report").file("report.html").read_text()
