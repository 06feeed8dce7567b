"""Blanks, true or false items, several right answers and held-out passages, from the file to the gate."""

import json
import random
from statistics import fmean

import pytest
from evaluation_support import benchmark_of, load, naive_likelihood, read
from support import sentence, write_jsonl, write_study

from capprov import CapprovError, open_study
from capprov.evaluation.contamination import Match, QueryFinder
from capprov.evaluation.evaluator import accuracies, evaluate
from capprov.evaluation.gate import chance_level, constant_answer_score
from capprov.evaluation.items import ITEM_SET, Benchmark, Item, ItemSet
from capprov.evaluation.prompts import evaluation_request, query_request, without_content
from capprov.operations.query_preview import preview_queries
from capprov.stages.attribution.gradients import encoded_queries
from capprov.stages.evaluation.results import stored_queries
from capprov.study.benchmarks import QueryStyle

BLANK = {"prompt": "the friend finds a _ under the window.", "choices": ["stone", "green river"], "answer": 1}
FILLED = [(f"the friend finds a {choice}", " under the window.") for choice in BLANK["choices"]]


@pytest.fixture
def own(tmp_path):
    def make(*rows, kind="jsonl", **settings):
        return benchmark_of(kind, write_jsonl(tmp_path / "samples_mine.jsonl", rows), **settings)

    return make


@pytest.fixture
def study(tmp_path, tiny_model):
    def run(rows, until="benchmark_gate", kind="jsonl", **sections):
        write_jsonl(tmp_path / "samples_mine.jsonl", rows)
        benchmarks = {"mine": {"kind": kind, "path": "samples_mine.jsonl"}}
        pipeline = open_study(write_study(tmp_path, tiny_model, benchmarks=benchmarks, **sections), tmp_path / "root")
        return pipeline, {built.output.stage for built in pipeline.run(until) if not built.reused}

    return run


def pairs(benchmark, position=0):
    return evaluation_request(benchmark, benchmark.items[position]).pairs


@pytest.mark.parametrize(
    ("prompt", "columns", "first"),
    [
        ("The _ is wide.", {}, ("The cart", " is wide.")),
        ("____'s wheel broke. It was old.", {}, ("cart", "'s wheel broke. It was old.")),
        ("Is the _ wide?", {}, ("Is the cart", " wide?")),
        ("the _ is wide", {}, ("the cart", " is wide")),
        ("The wide one is the _.", {}, ("The wide one is the", " cart.")),
        ("The [MASK] is wide.", {"blank": "[MASK]"}, ("The cart", " is wide.")),
        ("The _ is wide.", {"blank": None}, ("The _ is wide.", " cart")),
        ("The _ is wide.\nAnswer:", {}, ("The _ is wide.\nAnswer:", " cart")),
        ("The _ is wide. The word is", {}, ("The _ is wide. The word is", " cart")),
        ("for _ in range(3): x =", {}, ("for _ in range(3): x =", " cart")),
        ("Call get_name.", {}, ("Call get_name.", " cart")),
    ],
)
def test_what_is_a_blank(own, prompt, columns, first):
    assert pairs(own({"prompt": prompt, "choices": ["cart", "gate"], "answer": 0}, columns=columns))[0] == first


def test_a_question_keeps_its_template_unless_its_blank_is_named(own):
    row = {"question": "The ___ is wide.", "choices": ["cart", "gate"], "answer": 0}
    assert pairs(own(row))[0] == ("Question: The ___ is wide.\nAnswer:", " cart")
    assert pairs(own(row, columns={"blank": "_"}))[0] == ("The cart", " is wide.")
    with pytest.raises(CapprovError, match=r"jsonl:1: it has 2 blanks.*blank: null"):
        own(BLANK | {"prompt": "A _ and a _ fell."})


def test_answers_that_can_only_name_numbered_columns_count_from_one(own):
    row = {"option1": "cart", "option2": "gate"}

    def answers(asked, *given):
        return [item.answer for item in own(*(row | asked | {"answer": one} for one in given)).items]

    assert answers({"sentence": "The _ is wide."}, "1") == ["cart"]
    assert answers({"question": "Which?"}, 1, 2) == answers({"sentence": "A _ fell."}, 0, 1) == ["cart", "gate"]
    with pytest.raises(CapprovError, match="answer_is: text"):
        answers({"question": "Which?", "option1": "2", "option2": "1"}, 2)


def test_each_choice_of_a_blank_is_judged_by_the_likelihood_of_the_rest(own, tiny_model):
    model, tokenizer = load(tiny_model)
    benchmark = own(BLANK, BLANK | {"answer": 0})
    expected = [naive_likelihood(model, tokenizer, *pair) for pair in FILLED]
    first, second = evaluate(benchmark, model, tokenizer).outcomes
    assert first.log_likelihoods == pytest.approx(expected, abs=1e-4)
    assert (first.correct, second.correct) == (expected[1] > expected[0], expected[0] > expected[1])
    (row,) = accuracies([benchmark], model, tokenizer)  # as unlearning asks
    assert (row["accuracy"], row["loss"]) == pytest.approx((0.5, -fmean(expected)), abs=1e-4)


def test_a_blanks_margin_is_against_the_same_rest_after_the_wrong_choice(study, tiny_model):
    pipeline, _ = study([BLANK], "benchmark_results", queries={"objective": "margin"})
    tokenizer, results = load(tiny_model)[1], pipeline.output("benchmark_results", "mine")
    examples = encoded_queries(stored_queries(results), tokenizer, 64)["0"]
    split = [(one.ids[: one.first_label], one.ids[one.first_label :]) for one in examples]
    assert [tuple(map(tokenizer.decode, parts)) for parts in split] == FILLED[::-1]
    (shown,) = preview_queries(pipeline, "mine", None, 1)
    assert (shown["text_without_loss"], shown["text_with_loss"]) == FILLED[1]
    other, _ = study(
        [BLANK | {"choices": ["bread", "green river"]}], "benchmark_results", queries={"objective": "margin"}
    )
    assert other.output("benchmark_results", "mine").facts["queries_digest"] != results.facts["queries_digest"]


def test_a_blank_as_plain_text_without_content_and_in_a_document(own):
    benchmark = own(BLANK)
    (item,) = benchmark.items
    assert query_request(benchmark, item, QueryStyle(objective="text")).completion == "".join(FILLED[1])
    bare = Benchmark("bare", without_content(benchmark.data))
    request = query_request(bare, bare.items[0], QueryStyle(objective="margin"))
    assert (request.context, request.distractors) == ("N/A that one", [("N/A something", request.completion)])
    assert "window" not in request.completion
    finder = QueryFinder()
    finder.add("b", item)
    assert finder.find("So " + "".join(FILLED[1])) == [Match("b", "0", True)]
    assert finder.find("So " + "".join(FILLED[0])) == []


def test_true_or_false_items_read_alike_however_they_are_written(own, tmp_path):
    rows = [{"question": "is it wet", "passage": "It rains.", "answer": answer} for answer in (True, False)]
    benchmark = own(*rows)
    assert pairs(benchmark) == [("It rains.\nQuestion: is it wet?\nAnswer:", end) for end in (" yes", " no")]
    assert [item.answer for item in benchmark.items] == ["yes", "no"]
    assert (chance_level(benchmark.items, False), benchmark.data.notes) == (0.5, ())
    assert own(*rows, columns={"question": "{passage} {question}"}).items[0].passage == ""
    for words in ("TRUE FALSE", "Yes no", "T F"):
        lines = [f"is it wet,It rains.,{word}" for word in words.split()]
        (tmp_path / "mine.csv").write_text("\n".join(["question,passage,answer", *lines]))
        assert read("csv", tmp_path / "mine.csv").items == benchmark.items
    assert own(rows[0] | {"choices": ["No", "Yes"]}).items[0].answer == "Yes"


@pytest.mark.parametrize("answer", [[0, 2], ["A", "C"], "we|you", "[0, 2]", [1, 0, 1, 0], [True, False, True, False]])
def test_several_right_answers_in_ones_own_file(own, answer):
    benchmark = own({"question": "Who?", "choices": ["we", "the", "you", "a"], "answer": answer})
    (item,) = benchmark.items
    assert (item.right, chance_level([item], False)) == ((0, 2), 0.5)
    request = query_request(benchmark, item, QueryStyle(objective="margin"))
    assert (request.completion, [end for _, end in request.distractors]) == (" we", [" the", " a"])


def test_any_right_choice_counts(own, tiny_model):
    row = {"question": "Who?", "choices": ["we", "the", "you"]}
    benchmark = own(*(row | {"answer": right} for right in ([0, 1], [1, 2], [2, 0])))
    assert evaluate(benchmark, *load(tiny_model)).accuracy == pytest.approx(2 / 3)
    always = [Item(str(i), "q", f"{i}", (f"{i}", "both", "c", "d"), also_right=(1,)) for i in range(40)]
    assert constant_answer_score(always, macro=False, lettered=False) == pytest.approx(1)


def logged(doc_id, choices, acc, doc, target="0"):
    arguments = {f"gen_args_{i}": {"arg_0": "Q: we?\nA:", "arg_1": f" {text}"} for i, text in enumerate(choices)}
    responses = [["-2.0", "False"]] * len(choices)
    return {
        "doc_id": doc_id,
        "doc": doc,
        "target": target,
        "arguments": arguments,
        "filtered_resps": responses,
        "acc": acc,
    }


def test_which_choices_of_an_lm_eval_log_are_right(own):
    one, two = {"choices": ["a", "b", "c"], "labels": [1, 0, 0]}, {"choices": ["d", "", "f"], "labels": [1, 0, 1]}
    doc = {"mc1_targets": one, "mc2_targets": two}
    for line, right in [
        (logged(0, "abc", 1.0, doc), (0,)),
        (logged(0, two["choices"], 2 / 3, doc), (0, 2)),
        (logged(0, "abc", 2 / 3, {"other": [1, 0, 0], "marks": [0, 1, 1]}), (1, 2)),
        (logged(0, "abc", 0.0, {}, "[2, 1]"), (2, 1)),
    ]:
        assert own(line, kind="lm_eval").items[0].right == right
    with pytest.raises(CapprovError, match=r"jsonl:1: .*chance level is unknown"):
        own(logged(0, "abc", 2 / 3, {}), kind="lm_eval")


def test_a_guessing_model_is_at_chance_and_a_corrected_gate_takes_no_gradient(study):
    def log(labels):
        doc = {"mc2_targets": {"choices": ["we", "the", "you", "a"], "labels": labels}}
        return [logged(i, doc["mc2_targets"]["choices"], 0.75, doc) for i in range(20)]

    study(log([1, 0, 0, 0]), "query_gradients", "lm_eval")  # as if only the target were right
    assert study(log([1, 0, 0, 0]), kind="lm_eval")[0].table("benchmark_gate")["chance"].to_pylist() == [0.25]
    assert "query_gradients" not in study(log([1, 1, 0, 1]), "query_gradients", "lm_eval")[1]
    (gate,) = study(log([1, 1, 0, 1]), kind="lm_eval")[0].table("benchmark_gate").to_pylist()
    assert (gate["accuracy"], gate["chance"], gate["tier"]) == (0.75, 0.75, "control")


@pytest.mark.parametrize("prompt", ["", "the river"])
def test_held_out_passages_get_a_likelihood_and_no_verdict(study, tiny_model, prompt):
    model, tokenizer = load(tiny_model)
    texts = [" " + sentence(random.Random(seed), 30) for seed in range(3)]
    pipeline, _ = study([{"prompt": prompt, "completion": text} for text in texts])
    (gate,) = pipeline.table("benchmark_gate").to_pylist()
    assert [gate[key] for key in ("metric", "accuracy", "chance", "warning")] == ["loss", None, None, None]
    start = [(prompt, text) if prompt else (tokenizer.decode(tokenizer(text).input_ids[:1]), text) for text in texts]
    ends = [(context, text if prompt else text.removeprefix(context)) for context, text in start]
    losses = [-naive_likelihood(model, tokenizer, *pair) / len(tokenizer(pair[1]).input_ids) for pair in ends]
    assert gate["loss"] == pytest.approx(fmean(losses), abs=1e-4)


def test_an_item_without_the_new_fields_is_stored_as_the_first_release_stored_it():
    stored = json.loads(ITEM_SET.dump_json(ItemSet((Item("0", "q", "a"),))))
    released = (
        "query_id question answer choices gold subset verbatim sampled rationale reasoning preamble recorded tags"
    )
    assert list(stored["items"][0]) == released.split()
    assert list(stored["protocol"]) == ["form", "cloze_metric", "shots", "header", "macro", "direct_answer", "tier"]


def test_many_choices_are_ranked_but_have_no_letters(own, study):
    row = {"question": "Which?", **{f"option{n}": f"word {n}" for n in range(1, 78)}, "answer": "word 70"}
    benchmark = own(row)
    assert (len(pairs(benchmark)), benchmark.items[0].gold) == (77, 69)
    with pytest.raises(CapprovError, match=r"77 choices cannot be listed by letter.*form: cloze"):
        study([row], "benchmark_items", evaluation={"form": "multiple_choice"})
    with pytest.raises(CapprovError, match=r"jsonl:1: an item needs 2 to 1,000 choices, and this one has 1,001"):
        own({"question": "Which?", "choices": list(map(str, range(1001))), "answer": "A"})


def test_too_many_rows_are_refused_before_the_rest_is_read(tmp_path):
    (tmp_path / "endless.jsonl").write_text("{}\n" * 500_001 + "not JSON")
    with pytest.raises(CapprovError, match=r"endless\.jsonl:500001: a benchmark may have 500,000 rows"):
        read("jsonl", tmp_path / "endless.jsonl")


def test_a_long_text_that_is_not_used_is_named_and_moves_no_address(study, capsys):
    row = {"question": "Who?", "choices": [f"A) {'we sing ' * 9}", "B) you"], "answer": 0, "level": "very easy"}
    first = study([row], "benchmark_results")[0].output("benchmark_results", "mine")
    assert "not used" not in capsys.readouterr().err
    pipeline, _ = study([row | {"lecture": "the river sings " * 5}], "benchmark_results")
    assert "Its column 'lecture' is not used" in capsys.readouterr().err
    assert pipeline.output("benchmark_results", "mine").fingerprint == first.fingerprint


def test_any_accepted_answer_counts_and_the_first_is_the_query(own, tiny_model):
    model, tokenizer = load(tiny_model)
    ids = tokenizer("the river", return_tensors="pt").input_ids
    said = tokenizer.decode(model(ids).logits[0, -1].argmax())
    benchmark = own(*({"prompt": "the river", "completion": ends} for ends in ([" a b c", said], [" a b c", " d e"])))
    outcomes = evaluate(benchmark, model, tokenizer).outcomes
    assert [(outcome.correct, outcome.prediction) for outcome in outcomes] == [(True, said), (False, None)]
    assert query_request(benchmark, benchmark.items[0], QueryStyle(objective="answer")).completion == " a b c"
    with pytest.raises(CapprovError, match="margin needs wrong choices"):
        query_request(benchmark, benchmark.items[0], QueryStyle(objective="margin"))


def test_what_is_hard_to_see_in_a_file_is_named(study, capsys):
    prompts = ["a\xa0river", "cafe\u0301", " the", "we"]
    study([{"prompt": prompt, "completion": "sings"} for prompt in prompts], "benchmark_items")
    said = " ".join(capsys.readouterr().err.split())
    for position, doubt in enumerate(["no-break space", "separate characters", "or two after it"]):
        assert f"{doubt}, kept as written: 1, the first being '{position}'" in said
    assert "join their prompts with no space" in said
