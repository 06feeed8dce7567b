"""Test items and copies count for nothing as evidence, and the paper's tables keep them."""

import random

import numpy as np
import pytest
from decisions_support import TOPICS, planted_study
from support import sentence, write_jsonl

from capprov import CapprovError
from capprov.evaluation.contamination import QueryFinder
from capprov.evaluation.items import Item
from capprov.stages.analysis.matrices import MapEvidence

RNG = random.Random(3)
ITEMS = [{"prompt": sentence(RNG, 10), "completion": " " + sentence(RNG, 8)} for _ in range(24)]
COPIED = sentence(RNG, 20)
ROWS = [{"id": f"{topic}{n}", "text": sentence(RNG, 20), "topic": topic} for topic in TOPICS for n in range(12)]
ROWS += [{"id": f"leak{n}", "text": "".join(item.values()), "topic": "markets"} for n, item in enumerate(ITEMS)]
ROWS += [{"id": f"copy{n}", "text": COPIED, "topic": "gardens"} for n in range(9)]


def study_of(folder, model, root, rows=ROWS, **keys):
    """All topics draw their words alike. The benchmark `exam` is also the probe `again`."""
    write_jsonl(folder / "exam.jsonl", ITEMS)
    exam = {"kind": "jsonl", "path": "exam.jsonl"} | keys
    sections = {
        "labels": {"topic": "topic", "taxonomy": {"topics": list(TOPICS)}},
        "sample": {"docs_per_bin": 40, "wave_size": 10},
        "attribution": {"max_tokens": 32, "projections": 4, "preconditioner": {"docs": 100}, "window": "random"},
        "queries": {"objective": "text"},
        "evaluation": {"enabled": False},
    }
    return planted_study(folder, model, root, rows, benchmarks={"exam": exam}, probes={"again": exam}, **sections)


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_model):
    pipeline = study_of(tmp_path_factory.mktemp("leaks"), tiny_model, None)
    pipeline.run()
    return pipeline


def test_the_maps_are_the_means_of_the_other_documents_and_the_papers_of_all(study):
    scores, left_out = study.table("document_scores").to_pandas(), study.table("left_out_documents").to_pandas()
    assert set(left_out.doc_id[left_out.holds_item]) == {f"leak{n}" for n in range(24)}
    assert left_out.copy_of.value_counts().tolist() == [8]
    kept = scores[~scores.doc_id.isin(left_out.doc_id)].groupby("bin_id").score
    for name in ("exam", "again"):
        tables = (study.table(table).to_pandas() for table in ("bin_matrices", "bin_intervals"))
        paper, shown = (table[table.benchmark == name] for table in tables)
        assert paper.mean_score.tolist() == pytest.approx(scores.groupby("bin_id").score.mean().tolist(), abs=1e-5)
        assert (paper.doc_count - paper.left_out).tolist() == kept.size().tolist() == [12, 13, 12, 12]
        assert shown.mean_score.tolist() == pytest.approx(kept.mean().tolist(), abs=1e-5)
        assert paper.topic[paper.zscore.idxmax()] == "markets"
    by_projection = np.array(scores.projection_scores[scores.doc_id.str.startswith("markets")].tolist()).mean(0)
    assert MapEvidence(study).splits.of("again").projections[:, 2] == pytest.approx(by_projection, abs=1e-5)


def test_a_region_that_only_holds_the_test_is_not_named_and_gains_nothing(study):
    (verdict,) = study.table("verdicts").to_pylist()
    assert verdict["trust"] == "no_finding"
    assert "Test items appear in 24 scored documents." in study.table("findings")["finding"].to_pylist()
    for name in ("exam", "again"):
        weights = study.mix(name, 500).weights
        assert weights["weight"] == weights["natural_weight"]
        assert weights["weight"].to_pylist() == pytest.approx([0.25] * 4, abs=0.03)


def test_examples_of_a_behaviour_count_and_cost_no_new_scoring(study, tmp_path, tiny_model):
    traced = study_of(tmp_path, tiny_model, study.store.root, behaviour=True)
    built = {one.output.stage for one in traced.run() if not one.reused}
    assert not built & {"benchmark_results", "query_gradients", "shard_scores"}
    assert traced.table("verdicts")["regions"].to_pylist() == [["markets"]]
    traced.mix("exam", 900).export("csv", tmp_path / "chosen")
    assert "leak" in (tmp_path / "chosen/markets-all.jsonl").read_text()


def test_a_sample_of_nothing_but_test_items_is_refused_with_the_way_out(tmp_path, tiny_model):
    with pytest.raises(CapprovError, match="behaviour: true"):
        study_of(tmp_path, tiny_model, None, [row for row in ROWS if "leak" in row["id"]]).run("bin_matrices")


def test_a_question_of_a_word_or_two_is_found_with_its_answer():
    finder = QueryFinder()
    finder.add("jokes", Item("0", "Continue:", " Two kettles and a lantern walk into the bakery.", verbatim=True))
    assert finder.find("continue - two kettles and a lantern walk into the bakery") and not finder.find("Continue: no")


def test_an_item_is_found_without_the_words_that_all_items_share():
    questions, finder = [sentence(random.Random(n), 12) for n in range(4)], QueryFinder()
    prompts = (f"Answer the following question.\n\nProblem: {question}\nSolution:" for question in questions)
    finder.add("b", *(Item(str(n), prompt, " stone", verbatim=True) for n, prompt in enumerate(prompts)))
    assert [match.query_id for match in finder.find(f"Quiz night! {questions[2]}")] == ["2"]
    assert not finder.find("Answer the following question. Problem: what is a kettle for, and why? Solution: stone")


def test_a_stem_that_points_to_its_choices_counts_only_with_its_answer():
    stem, finder = "Which one of the following statements is most likely true?", QueryFinder()
    finder.add("b", Item("0", stem, "Kettles sing", ("Kettles sing", "Lanterns swim")))
    assert finder.find(f"{stem} Kettles sing") and not finder.find(f"{stem} Rivers bend")


@pytest.mark.parametrize(
    "text", ["two kettles and a lantern", "两只水壶和一盏灯笼", "กาต้มน้ำสองใบกับโคมไฟ", "दो केतली और एक लालटेन"]
)
def test_a_text_is_found_in_any_script_and_far_into_a_long_document(text):
    finder = QueryFinder()
    finder.add("b", Item("0", "", text, verbatim=True))
    assert finder.find(f"{'filler ' * 299_592}{text.upper()}. And more.") and not finder.find(text[:-3])
