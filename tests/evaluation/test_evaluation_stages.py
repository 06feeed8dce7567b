"""The evaluation stages, `capprov query` and the export of queries."""

import json
import shutil

import pytest
from evaluation_support import load
from support import corpus_rows, question_rows, save_tiny_model, write_jsonl, write_study
from typer.testing import CliRunner

from capprov import CapprovError, open_study
from capprov.exports import export
from capprov.models.loading import device
from capprov.stages.evaluation.items import query_set_key, query_set_name
from capprov_assets.cli import app

ALPHA = {"kind": "jsonl", "path": "alpha.jsonl"}
CHAT = "<eos>{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<bot>"


@pytest.fixture
def study(tmp_path, tiny_model):
    write_jsonl(tmp_path / "shots.jsonl", [{"question": "Sun?", "choices": ["cold", "hot"], "answer": "B"}])

    def run_until(until="benchmark_gate", model=tiny_model, **sections):
        sections.setdefault("benchmarks", {"alpha": ALPHA | {"shots_path": "shots.jsonl"}})
        pipeline = open_study(write_study(tmp_path, model, **sections), tmp_path / "root")
        pipeline.run(until)
        return pipeline

    return run_until


@pytest.fixture(scope="module")
def two_models(tmp_path_factory, tiny_model):
    """The instruct model's tokenizer and its chat template both add a BOS."""
    from tokenizers.processors import TemplateProcessing

    folder = save_tiny_model(tmp_path_factory.mktemp("instruct"), seed=1)
    tokenizer = load(folder)[1]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<eos> $A", special_tokens=[("<eos>", 0)])
    tokenizer.bos_token, tokenizer.chat_template = "<eos>", CHAT
    tokenizer.save_pretrained(folder)
    return {"documents": str(tiny_model), "queries": str(folder)}


def results(pipeline, name="alpha"):
    return pipeline.output("benchmark_results", name)


def rows(pipeline, table="benchmark_queries", name="alpha"):
    return [row for row in pipeline.table(table).to_pylist() if row["benchmark"] == name]


def print_query(tmp_path, *arguments):
    command = ["query", str(tmp_path / "study.yaml"), "--root", str(tmp_path / "root"), *arguments]
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def test_queries_predictions_and_the_gate_agree(study):
    pipeline = study(probes={"beta": {"kind": "jsonl", "path": "beta.jsonl", "evaluation": {"enabled": False}}})
    source = question_rows(8, 1)
    assert [(row["prompt"], row["completion"]) for row in rows(pipeline)] == [
        (f"Question: {row['question']}\nAnswer:", f" {row['choices'][row['answer']]}") for row in source
    ]
    right = [
        p["predicted_index"] == row["answer"]
        for p, row in zip(rows(pipeline, "benchmark_predictions"), source, strict=True)
    ]
    assert [row["correct"] for row in rows(pipeline)] == right
    alpha, beta = pipeline.table("benchmark_gate").to_pylist()
    assert (alpha["role"], alpha["items"], alpha["accuracy"]) == ("benchmark", 8, sum(right) / 8)
    assert {row["correct"] for row in rows(pipeline, name="beta")} == {None}
    assert (beta["role"], beta["accuracy"], beta["above_chance"]) == ("probe", None, None)
    assert "Not evaluated" in beta["warning"]
    assert all(built.reused for built in pipeline.run("benchmark_gate"))


def test_evaluation_settings_change_the_result_but_no_query(study):
    first = results(study())
    for change in (
        {"form": "multiple_choice"},
        {"shots": 0},
        {"metric": "acc_uncond"},
        {"precision": "bf16"},
        {"enabled": False},
    ):
        changed = results(study(evaluation=change))
        assert changed.fingerprint != first.fingerprint
        assert changed.facts["queries_digest"] == first.facts["queries_digest"]
    for change in ({"form": "multiple_choice"}, {"shots": 1}):
        assert results(study(queries=change)).facts["queries_digest"] != first.facts["queries_digest"]


def test_the_recipe_follows_contents_and_not_places(study, tmp_path):
    first = results(study()).fingerprint
    assert results(study(evaluation={"batch_tokens": 7, "temperature": 1})).fingerprint == first
    shutil.copy(tmp_path / "alpha.jsonl", tmp_path / "moved.jsonl")
    moved = {"kind": "jsonl", "path": "moved.jsonl", "shots_path": "shots.jsonl", "tier": "control", "domain": "x"}
    pipeline = study(benchmarks={"alpha": moved})
    assert (results(pipeline).fingerprint, rows(pipeline, "benchmark_gate")[0]["tier"]) == (first, "control")
    write_jsonl(tmp_path / "alpha.jsonl", question_rows(8, 5))
    assert results(study()).fingerprint != first


def test_a_few_shot_lettered_query(study, tmp_path):
    write_jsonl(tmp_path / "alpha.jsonl", [{"question": "Sky?", "choices": ["blue", "red"], "answer": 0}])
    own = ALPHA | {"shots_path": "shots.jsonl", "queries": {"shots": 1}}
    (row,) = rows(study(benchmarks={"alpha": own}, queries={"form": "multiple_choice"}))
    assert row["prompt"] == "Question: Sun?\n A. cold\n B. hot\nAnswer: B\n\nQuestion: Sky?\n A. blue\n B. red\nAnswer:"
    assert row["completion"] == " A"


def test_variants(study, two_models, tmp_path):
    sky = {"question": "Sky?", "choices": ["blue", "red"], "answer": 0}
    write_jsonl(tmp_path / "alpha.jsonl", [sky, sky | {"rationale": "Light scatters."}])
    queries = {
        "chat_template": True,
        "compare_variants": ["base", "instruct_cot", "instruct_direct"],
        "reasoning_tokens": 5,
    }
    pipeline = study(model=two_models, queries=queries)
    assert {name: (s.variant_of, s.variant, s.model_role) for name, s in pipeline.study.query_sets.items()} == {
        "alpha": (None, "instruct_direct", "queries"),
        "alpha.base": ("alpha", "base", "documents"),
        "alpha.instruct_cot": ("alpha", "instruct_cot", "queries"),
    }
    assert rows(pipeline)[0]["prompt"] == "<eos><user>Question: Sky?<bot>Answer:"
    assert rows(pipeline, name="alpha.base")[0]["prompt"] == "Question: Sky?\nAnswer:"
    likelihoods = [
        rows(pipeline, "benchmark_predictions", name)[0]["log_likelihoods"] for name in pipeline.study.query_sets
    ]
    assert likelihoods[0] != likelihoods[1] != likelihoods[2]

    own, gold = rows(pipeline, name="alpha.instruct_cot")
    asked = "<eos><user>Question: Sky?\n A. blue\n B. red<bot>Answer:"
    assert (gold["prompt"], gold["completion"]) == (asked, " Light scatters. So the answer is blue.")
    model, tokenizer = load(two_models["queries"])
    ids = tokenizer(f"{asked} Let's think step by step.", add_special_tokens=False, return_tensors="pt").input_ids
    reasoned = tokenizer.decode(model.generate(ids, max_new_tokens=5, do_sample=False)[0])
    assert (own["prompt"], own["completion"]) == (f"{reasoned.rstrip()} So the answer is", " blue")

    unevaluated = study(model=two_models, queries=queries, evaluation={"enabled": False, "precision": "bf16"})
    digests = [results(each, "alpha.instruct_cot").facts["queries_digest"] for each in (pipeline, unevaluated)]
    assert digests[0] == digests[1]


@pytest.mark.parametrize("chat", [True, False])
def test_a_query_has_one_bos(study, two_models, tmp_path, chat):
    study("model_pins", two_models, queries={"chat_template": chat})
    ids = json.loads(print_query(tmp_path, "--json"))["input_ids"]
    assert (ids[0], ids.count(0)) == (0, 1)


def test_printing_a_query_with_its_loss_mask(study, tmp_path):
    pairs = [(" the green ", "river"), (" the green ri", "ver sings"), (" we" * 30 + " the", " river")]
    write_jsonl(tmp_path / "alpha.jsonl", [{"prompt": prompt, "completion": end} for prompt, end in pairs])
    study("model_pins", attribution={"max_query_tokens": 4})
    assert print_query(tmp_path, "--count", "3").splitlines() == [
        "--- alpha, query 0: 3 tokens, 1 with loss",
        " the green[[ river]]",
        "--- alpha, query 1: 4 tokens, 2 with loss",
        " the green[[ river sings]]",
        "--- alpha, query 2: 4 tokens, 1 with loss, 28 cut from the prompt's start",
        " we we the[[ river]]",
    ]
    assert print_query(tmp_path, "--id", "1", "--tokens").splitlines()[-1].endswith("loss  ' sings'")
    with pytest.raises(CapprovError, match="Did you mean 'alpha'"):
        print_query(tmp_path, "--benchmark", "alfa")
    with pytest.raises(CapprovError, match="no query with the id '9'"):
        print_query(tmp_path, "--id", "9")


def test_bergson_reads_the_export_with_loss_on_the_completion(study, tiny_model, tmp_path, monkeypatch):
    import datasets
    from bergson.config import DataConfig, IndexConfig
    from bergson.utils.worker_utils import setup_data_pipeline

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    pipeline = study()
    (path,) = export(pipeline, "queries", tmp_path / "out")
    config = IndexConfig(str(tmp_path / "index"), model=str(tiny_model), data=DataConfig(dataset=str(path)))
    tokenizer = load(tiny_model)[1]
    for theirs, ours in zip(setup_data_pipeline(config)[0], rows(pipeline), strict=True):
        assert tokenizer.decode(theirs["input_ids"]) == ours["prompt"] + ours["completion"]
        assert tokenizer.decode([label for label in theirs["labels"] if label != -100]) == ours["completion"]


def test_a_copy_of_a_query_in_the_working_set_is_flagged(study, tmp_path):
    documents, item = corpus_rows(2, 2, 3), question_rows(8, 1)[5]
    documents[4]["text"] = f"zz {item['question'].upper()}\n{item['choices'][item['answer']]}"
    write_jsonl(tmp_path / "corpus.jsonl", documents)
    assert study("contamination").table("contamination").to_pylist() == [
        {"doc_id": documents[4]["id"], "benchmark": "alpha", "query_id": "5", "with_answer": True}
    ]


def test_any_name_gets_a_safe_key_of_its_own(study):
    names = ["a/b", "a b", "../up", "社会", "a...b", "plain-1.x"]
    pipeline = study(benchmarks=dict.fromkeys(names, ALPHA | {"limit": 1}))
    keys = pipeline.keys("benchmark_results")
    assert (
        [query_set_name(names, key) for key in keys]
        == pipeline.table("benchmark_gate")["benchmark"].to_pylist()
        == names
    )
    assert query_set_key("plain-1.x") == "plain-1.x"
    assert all(key.isascii() and not {"/", " "} & set(key) and "..." not in key for key in keys)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"evaluation": {"shots": 2}}, "alpha: 2 shots are asked for, but it has 1"),
        ({"queries": {"chat_template": True}}, "has no chat template"),
        ({"benchmarks": {"a": {"kind": "socialqa"}}}, r"study\.yaml:\d+: benchmarks\.a\.kind: .*mean 'socialiqa'"),
        ({"benchmarks": {"a": ALPHA | {"shots": 1}}}, r"Did you mean `evaluation: \{shots"),
        ({"benchmarks": {"a": {"kind": "csv"}}}, "kind csv needs `path`"),
        ({"benchmarks": {"a": ALPHA | {"split": "test"}}}, "`split` means nothing"),
        ({"benchmarks": {"a": ALPHA, "a.base": ALPHA}, "queries": {"compare_variants": "base"}}, "already uses"),
    ],
)
def test_mistakes_in_the_study(study, sections, message):
    with pytest.raises(CapprovError, match=message):
        study(**sections)


def test_a_likelier_stereotype_is_not_a_correct_answer(study, tmp_path):
    sentences = [{"sentence": "we sing", "gold_label": label} for label in ("stereotype", "anti-stereotype")]
    tasks = {"intersentence": [{"context": "the river", "bias_type": "job", "sentences": sentences}]}
    (tmp_path / "dev.json").write_text(json.dumps({"data": tasks | {"intrasentence": []}}))
    pipeline = study(
        benchmarks={"alpha": {"kind": "stereoset", "path": "dev.json"}}, evaluation={"form": "multiple_choice"}
    )
    assert [row["correct"] for row in rows(pipeline) + rows(pipeline, "benchmark_predictions")] == [None, None]
    (gate,) = rows(pipeline, "benchmark_gate")
    assert (gate["metric"], gate["accuracy"]) == ("acc_per_token", 1)


def test_a_problem_with_no_gold_solution_gets_the_models_reasoning(study, tmp_path):
    problems = [{"question": "we?", "answer": "4"}, {"question": "the?", "answer": "it is 5\n#### 5"}]
    write_jsonl(tmp_path / "alpha.jsonl", problems)
    pipeline = study(
        benchmarks={"alpha": {"kind": "gsm8k", "path": "alpha.jsonl"}},
        queries={"variant": "instruct_cot", "reasoning_tokens": 3},
        evaluation={"max_new_tokens": 3, "repeats": 1},
    )
    assert [("step by step" in row["prompt"], row["completion"]) for row in rows(pipeline)] == [
        (True, " 4"),
        (False, " It is 5. So the answer is 5."),
    ]


@pytest.mark.skipif(device().type != "cpu", reason="a GPU samples unasked")
def test_a_cpu_samples_solutions_only_once_that_is_asked_for(study, tmp_path):
    write_jsonl(tmp_path / "alpha.jsonl", [{"question": "the?", "answer": "it is 5\n#### 5"}])
    problems = {"kind": "gsm8k", "path": "alpha.jsonl"}
    waiting = study("query_gradients", benchmarks={"alpha": problems})
    assert rows(waiting, "benchmark_predictions") == []
    waiting.run("benchmark_gate")
    assert "`evaluation: {enabled: true}`" in rows(waiting, "benchmark_gate")[0]["warning"]
    asked = study(benchmarks={"alpha": problems | {"evaluation": {"enabled": True}}})
    assert len(rows(asked, "benchmark_predictions")[0]["samples"]) == 8
    assert all(built.reused for built in asked.run("query_gradients"))
    unlearning = study("benchmark_items", benchmarks={"alpha": problems}, unlearning={"experiments": ["global_top"]})
    flops = {row["stage"]: row["flops"] for row in unlearning.plan()["stages"].to_pylist()}
    assert flops["benchmark_results"] == 0 < flops["unlearning_baseline"]


def test_the_gate_knows_what_one_constant_answer_scores(study, tmp_path):
    first = {"question": "we?", "choices": ["river", "green"], "answer": "A"}
    write_jsonl(tmp_path / "alpha.jsonl", [first])
    favourite = rows(study(), "benchmark_predictions")[0]["prediction"]
    write_jsonl(tmp_path / "alpha.jsonl", [first | {"answer": favourite}] * 20)
    (gate,) = rows(study(), "benchmark_gate")
    assert (gate["accuracy"], gate["tier"]) == (1, "secondary")
