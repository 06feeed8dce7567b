"""Agreement with lm-eval, and imports of its logs and those of OLMES."""

import json

import pytest
from evaluation_support import benchmark_of, load, naive_likelihood, read, recorded_requests
from support import SMOL, question_rows, write_jsonl, write_study

from capprov import CapprovError, open_study
from capprov.evaluation.evaluator import evaluate
from capprov.evaluation.prompts import evaluation_request, query_request
from capprov.study.benchmarks import QueryStyle


def run_lm_eval(folder, model, tasks):
    """Has the real harness write its samples files, and returns its results."""
    from lm_eval import simple_evaluate
    from lm_eval.loggers import EvaluationTracker
    from lm_eval.tasks import TaskManager

    tracker = EvaluationTracker(output_path=str(folder / "logs"))
    results = simple_evaluate(
        "hf",
        {"pretrained": str(model), "dtype": "float32"},
        tasks,
        device="cpu",
        bootstrap_iters=0,
        evaluation_tracker=tracker,
        task_manager=TaskManager(include_defaults=False),
    )
    samples = results.pop("samples")
    tracker.save_results_aggregated(results, samples)
    for task, own in samples.items():
        tracker.save_results_samples(task, own)
    return results["results"]


def local_task(folder, name, splits, **config):
    files = {split: str(write_jsonl(folder / f"{name}_{split}.jsonl", rows)) for split, rows in splits.items()}
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")}}
    return {"task": name, "test_split": "test", "fewshot_split": "train", **source, **config}


CHOICES = {
    "output_type": "multiple_choice",
    "doc_to_text": "Q: {{question}}\nA:",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "num_fewshot": 2,
    "metric_list": [{"metric": name} for name in ("acc", "acc_norm", "acc_mutual_info")],
}


@pytest.fixture(scope="module")
def lm_eval_run(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("lm_eval")
    problems = [{"question": f"we {n}", "answer": f"it is {n}\n#### {n}"} for n in range(3)]
    first = [{"function": "take_first"}]
    generative = {
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        "filter_list": [{"name": "strict", "filter": first}, {"name": "loose", "filter": first}],
    }
    tasks = [
        local_task(folder, "quiz", {"test": question_rows(12), "train": question_rows(4, 1)}, **CHOICES),
        local_task(folder, "sums", {"test": problems, "train": problems}, **generative),
    ]
    return folder, run_lm_eval(folder, tiny_model, tasks)


def test_a_real_lm_eval_samples_file_imports(lm_eval_run, tiny_model, tmp_path):
    folder, results = lm_eval_run
    imported = {"kind": "lm_eval", "path": f"{folder}/logs/*/samples_quiz_*.jsonl"}
    pipeline = open_study(write_study(tmp_path, tiny_model, benchmarks={"quiz": imported}), tmp_path / "root")
    pipeline.run("benchmark_gate")
    assert pipeline.output("benchmark_results", "quiz").recipe["inputs"]["model"] is None
    (gate,) = pipeline.table("benchmark_gate").to_pylist()
    assert (gate["metric"], gate["accuracy"], gate["chance"]) == pytest.approx(
        ("acc", results["quiz"]["acc,none"], 1 / 3)
    )
    assert [(row["prompt"], row["completion"]) for row in pipeline.table("benchmark_queries").to_pylist()] == [
        (f"Q: {row['question']}\nA:", f" {row['choices'][row['answer']]}") for row in question_rows(12)
    ]
    benchmark = benchmark_of("lm_eval", imported["path"])
    for item, ours in zip(benchmark.items, evaluate(benchmark, *load(tiny_model)).outcomes, strict=True):
        assert ours.log_likelihoods == pytest.approx(item.recorded.log_likelihoods, abs=1e-4)
        assert ours.correct == item.recorded.correct


def test_an_lm_eval_task_with_two_filters_gives_each_item_once(lm_eval_run):
    data = read("lm_eval", f"{lm_eval_run[0]}/logs/*/samples_sums_*.jsonl")
    assert [(item.query_id, item.answer, item.sampled) for item in data.items] == [
        (f"{n}", f" {n}", True) for n in range(3)
    ]
    assert (data.recorded_metric, data.notes) == ("exact_match", ("Its results are those of the filter strict.",))
    with pytest.raises(CapprovError, match="differ in their metric"):
        read("lm_eval", lm_eval_run[0] / "logs")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "form"), [("socialiqa", "multiple_choice"), ("arc_challenge", "cloze")])
def test_likelihoods_equal_those_of_lm_eval_on_smollm2(reference_data, kind, form):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model, tokenizer = load(SMOL, dtype="float32")
    benchmark = benchmark_of(kind, reference_data / "benchmarks" / kind, {"form": form}, limit=4)
    ours = [total for outcome in evaluate(benchmark, model, tokenizer).outcomes for total in outcome.log_likelihoods]
    requests = [evaluation_request(benchmark, item) for item in benchmark.items]
    instances = [Instance("loglikelihood", {}, (r.context, text), 0) for r in requests for text in r.continuations]
    theirs = [total for total, _ in HFLM(model, tokenizer=tokenizer).loglikelihood(instances)]
    print(f"largest difference: {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.1e}")
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize("recording", ["socialiqa/val_mc_5shot", "arc_challenge/test_rc_5shot", "gsm8k/gold_bpb_5shot"])
def test_recorded_olmes_requests_import_as_the_built_in_benchmark(reference_data, recording):
    kind, form = recording.partition("/")[0], "cloze" if "_rc_" in recording else "multiple_choice"
    imported = benchmark_of("olmes", reference_data / "benchmarks/olmes_requests" / recording)
    built_in = benchmark_of(kind, reference_data / "benchmarks" / kind, {"form": form})
    metric = {"socialiqa": "acc_raw", "arc_challenge": "acc_per_char", "gsm8k": "pass@1"}[
        kind
    ]  # as each run was set up
    assert (imported.metric, imported.data.recorded_metric) == (metric, None)
    bare = QueryStyle(objective="answer", form=form, variant="instruct_cot" if kind == "gsm8k" else "base")
    for theirs, ours in zip(imported.items, built_in.items, strict=True):
        assert evaluation_request(imported, theirs) == evaluation_request(built_in, ours)
        assert query_request(imported, theirs, bare) == query_request(built_in, ours, bare)


def test_olmes_predictions_are_joined_to_their_requests(reference_data, tmp_path):
    """The predictions are made up, in the layout that OLMES documents."""
    requests = [r for r in recorded_requests(reference_data, "socialiqa/val_rc_5shot") if r["doc_id"] % 1_000_000 < 2]
    write_jsonl(tmp_path / "task-000-socialiqa-requests.jsonl", requests)
    picks = {0: {"raw": 0, "per_char": 2}, 1: {"raw": 0, "per_char": 1}}
    predictions = [
        {
            "doc_id": doc_id,
            "label": label,
            "metrics": {f"predicted_index_{name}": pick for name, pick in picks[doc_id].items()}
            | {f"acc_{name}": int(pick == label) for name, pick in picks[doc_id].items()},
            "model_output": [{"sum_logits": total} for total in (-1, -2, -3)],
        }
        for doc_id, label in [(1, 0), (0, 2)]
    ]
    path = write_jsonl(tmp_path / "task-000-socialiqa-predictions.jsonl", predictions)

    def summary():
        outcomes = [item.recorded for item in read("olmes", tmp_path).items]
        return [(o.correct, o.predicted_index, o.gold_log_likelihood) for o in outcomes]

    assert summary() == [(True, 2, -3), (False, 1, -1)]
    (tmp_path / "task-000-socialiqa-metrics.json").write_text(
        json.dumps({"task_config": {"primary_metric": "acc_raw"}})
    )
    assert summary() == [(False, 0, -3), (True, 0, -1)]
    for broken, message in [
        (predictions[:1], "1 items have no prediction"),
        ([predictions[0] | {"label": 1}], r"predictions\.jsonl:1: its label differs"),
        ([predictions[0] | {"doc_id": 5}], r"predictions\.jsonl:1: doc_id 5"),
    ]:
        write_jsonl(path, broken)
        with pytest.raises(CapprovError, match=message):
            summary()


def logged_choices(choices, target, totals, acc):
    arguments = {f"gen_args_{i}": {"arg_0": "Q: we?\nA:", "arg_1": f" {text}"} for i, text in enumerate(choices)}
    responses = [[str(total), "False"] for total in totals]
    return {"doc_id": 0, "target": target, "arguments": arguments, "filtered_resps": responses, "acc": acc}


@pytest.mark.parametrize(("totals", "answer"), [((-1, -2, -3), " 1"), ((-2, -1, -3), " 2")])
def test_an_lm_eval_target_in_digits_follows_the_logged_accuracy(tmp_path, totals, answer):
    path = write_jsonl(tmp_path / "samples_sums.jsonl", [logged_choices("123", "1", totals, 1.0)])
    assert read("lm_eval", path).items[0].answer == answer


def test_of_several_lm_eval_targets_the_first_is_the_query(tmp_path):
    arguments = {"gen_args_0": {"arg_0": "Q: Who?\nA:", "arg_1": {"until": ["\n"]}}}
    line = {"doc_id": 0, "target": "['Ada', 'Lovelace']", "arguments": arguments, "exact_match": 1}
    path = write_jsonl(tmp_path / "samples_who.jsonl", [line | {"resps": [["Ada"]], "filtered_resps": ["Ada"]}])
    assert read("lm_eval", path).items[0].answer == " Ada"


WORKED = "A: First add.\n\nStep 2: carry.\n\nThe sum is 9."


@pytest.mark.parametrize(
    ("shots", "asked", "doc"),
    [
        (f"Q: One?\n{WORKED}", "Q: How many carts?", {}),
        (f"Q: One?\n{WORKED}\n\nQ: Two?\n{WORKED}", "Q: Take ten.\n\nHow many carts?", {}),
        (f"Do these.\n\nQ: One?\nA: 1\n\nQ: Two?\n{WORKED}", "Q: How many carts?", {}),
        (f"Do these.\n\nQ: One?\n{WORKED}", "Q: How many carts?", {"question": "How many carts?"}),
        (f"One?\n{WORKED}", "How many carts?", {"question": "How many carts?", "answer": "9"}),
        ("It rains.\n\nQ: Wet?\nA: yes", "Two carts stand by.\n\nQ: How many carts?", {}),
        (
            f"It rains.\n\nQ: Wet?\n{WORKED}",
            "Two carts stand by.\n\nQ: How many carts?",
            {"text": ["Two carts  stand by"], "question": "How many carts?"},
        ),
    ],
)
def test_paragraphs_stay_with_their_solution_or_their_question(tmp_path, shots, asked, doc):
    arguments = {"gen_args_0": {"arg_0": f"{shots}\n\n{asked}\nA:", "arg_1": {"until": ["Q:"]}}}
    line = {"doc_id": 0, "doc": doc, "target": "2", "arguments": arguments, "exact_match": 1}
    path = write_jsonl(tmp_path / "samples_sums.jsonl", [line | {"resps": [["2"]], "filtered_resps": ["2"]}])
    (item,) = read("lm_eval", path).items
    assert (item.preamble, item.question) == (f"{shots}\n\n", f"{asked}\nA:")


def test_a_compared_variant_of_an_import_is_evaluated_afresh(tiny_model, tmp_path):
    write_jsonl(tmp_path / "samples_quiz.jsonl", [logged_choices(["we", "the"], "0", (-100, -200), 1.0)])
    sections = {
        "benchmarks": {"quiz": {"kind": "lm_eval", "path": "samples_quiz.jsonl"}},
        "queries": {"compare_variants": "base"},
    }
    pipeline = open_study(write_study(tmp_path, tiny_model, **sections), tmp_path / "root")
    pipeline.run("benchmark_gate")
    imported, own = pipeline.table("benchmark_predictions")["gold_log_likelihood"].to_pylist()
    assert (imported, own) == (-100, pytest.approx(naive_likelihood(*load(tiny_model), "Q: we?\nA:", " we"), abs=1e-4))
