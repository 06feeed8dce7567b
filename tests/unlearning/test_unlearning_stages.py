"""The unlearning stages on a small study, through the store."""

import weakref

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from support import corpus_rows, question_rows, write_jsonl, write_study

from capprov import open_study
from capprov.evaluation.evaluator import evaluate
from capprov.exports import export
from capprov.graph import Reader
from capprov.messages import CapprovError
from capprov.models.loading import load_tokenizer
from capprov.operations.previews import preview, study_report_inputs
from capprov.report.sections import Figure, flattened
from capprov.report.unlearning import unlearning_section
from capprov.stages.evaluation.items import Benchmarks
from capprov.stages.models import ModelPins, pinned_model

TRAINER = {"learning_rate": 0.05, "max_steps": 2, "batch_size": 4, "check_docs": 4}
QUERY = {"prompt": "a river sings under the green window because", "completion": " winter opens the market"}
BENCHMARKS = {name: {"kind": "jsonl", "path": f"{name}.jsonl"} for name in ("alpha", "echo")}
EVERYTHING = {
    "experiments": ["single_topic", "topic_group", "within_topic", "within_group", "global_top"],
    "topics": ["Software", "software_development", "Hardware", "games", "software/creative_writing"],
    "guides": "echo",
    "group_sizes": [2],
    "guided_topics": 1,
    "top_k": 2,
    "probes": "held",
    "null_control": "all_topics",
}


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("unlearning")
    copy = {"id": "copy", "text": QUERY["prompt"] + QUERY["completion"], "topic": "software", "format": "faq"}
    write_jsonl(folder / "corpus.jsonl", [*corpus_rows(), copy])
    write_jsonl(folder / "echo.jsonl", [QUERY])
    write_jsonl(folder / "held.jsonl", [row | {"subset": f"task{i % 3}"} for i, row in enumerate(question_rows(36, 3))])

    def open_(trainer=(), sections=(), **unlearning):
        sections = {
            "attribution": {"max_tokens": 64, "projections": 2, "preconditioner": None},
            "benchmarks": BENCHMARKS,
            "probes": {"held": {"kind": "jsonl", "path": "held.jsonl"}},
            "unlearning": unlearning | {"trainer": TRAINER | dict(trainer)},
        } | dict(sections)
        model = sections.pop("model", tiny_model)
        return open_study(write_study(folder, model, **sections), folder / "store")

    return open_


@pytest.fixture(scope="module")
def finished(study):
    pipeline = study(**EVERYTHING)
    pipeline.run(until="unlearning_outcomes")
    return pipeline


def rows(pipeline, table, /, **equal):
    return [row for row in pipeline.table(table).to_pylist() if all(row[key] == value for key, value in equal.items())]


def rebuilt(pipeline, stage="unlearning_runs"):
    return sorted(built.output.key for built in pipeline.run(stage) if built.output.stage == stage and not built.reused)


def test_all_six_experiments_give_outcomes_net_of_the_control(finished):
    outcomes = rows(finished, "unlearning_outcomes", benchmark="held")
    assert {row["experiment"] for row in outcomes} == {"null_control", *EVERYTHING["experiments"]}
    assert len(outcomes) == len(finished.keys("unlearning_runs")) == 1 + 5 + 1 + 3 + 2 + 2
    (control,) = (row for row in outcomes if row["experiment"] == "null_control")
    (row,) = (row for row in outcomes if row["target"] == "electronics_and_hardware")
    assert row["baseline"] == rows(finished, "benchmark_gate", benchmark="held")[0]["accuracy"]
    assert row["gamma_net"] == pytest.approx((row["unlearned"] - control["unlearned"]) / row["baseline"])
    assert [r["step"] for r in rows(finished, "unlearning_curves", run=row["run"], benchmark="held")] == [0, 2]


def test_by_default_no_run_is_net_of_a_control_that_forgot_its_topics(study, finished):
    keys = {"experiments": ["single_topic", "topic_group"], "group_sizes": 2, "rank_topics_by": "damage"}
    pipeline = study(probes="held", guides="echo", **keys)
    assert {key.split(".")[0] for key in rebuilt(pipeline)} == {"null_control"}
    pipeline.run(until="unlearning_outcomes")
    sets = rows(pipeline, "unlearning_sets", role="forget") + rows(pipeline, "followup_sets", role="forget")
    controls = rows(pipeline, "unlearning_outcomes", benchmark="held", experiment="null_control")
    forgot = {one["run"]: {row["topic"] for row in sets if row["run"] == one["run"]} for one in controls}
    assert sorted(map(len, forgot.values())) == [1, 2, 2, 2]
    for run in rows(pipeline, "unlearning_outcomes", benchmark="held"):
        if run not in controls:
            control = next(one for one in controls if forgot[one["run"]].isdisjoint(run["topics"]))
            assert run["gamma_net"] == pytest.approx((run["unlearned"] - control["unlearned"]) / run["baseline"])
    # The group's control has the sets of the third topic's own run, and is trained afresh.
    (twin,) = rows(pipeline, "unlearning_outcomes", benchmark="held", target=controls[-1]["topics"][0])
    assert twin["unlearned_loss"] != controls[-1]["unlearned_loss"]


def test_topics_with_too_few_documents_end_clearly_and_block_nothing(finished):
    (row,) = rows(finished, "unlearning_outcomes", target="games", benchmark="alpha")
    assert (row["stop_reason"], row["steps"], row["unlearned"], row["gamma"]) == ("too_few_documents", 0, None, None)
    verdict = finished.check("unlearning_outcomes", finished.stage("unlearning_outcomes").checks[0])
    assert not verdict.passed
    assert "1 of 14 runs" in verdict.message and "single_topic.games" in verdict.message
    assert "null control" not in verdict.message


def test_a_diverged_run_has_an_outcome_and_no_adapter(study, tmp_path):
    pipeline = study({"learning_rate": 1e30}, topics="software")
    pipeline.run(until="unlearning_outcomes")
    assert {(row["stop_reason"], row["gamma"]) for row in rows(pipeline, "unlearning_outcomes")} == {("diverged", None)}
    assert (
        "null control of seed 0"
        in pipeline.check("unlearning_outcomes", *pipeline.stage("unlearning_outcomes").checks).message
    )
    assert "null control of seed 0" in unlearning_section(study_report_inputs(pipeline)).findings[-1]
    with pytest.raises(CapprovError, match="no unlearning run has an adapter"):
        export(pipeline, "adapters", tmp_path)


def test_running_out_of_memory_says_what_to_lower_and_frees_the_model_for_the_next_run(study):
    pipeline, layers = study({"max_steps": 1}, topics="software"), []
    pipeline.run(until="unlearning_plan")
    pipeline.run(until="unlearning_baseline")

    def exhaust(module, inputs):
        if torch.is_grad_enabled() and isinstance(module, torch.nn.Linear):
            layers.append(weakref.ref(module))
            raise torch.OutOfMemoryError

    with (
        torch.nn.modules.module.register_module_forward_pre_hook(exhaust),
        pytest.raises(CapprovError, match=r"trainer\.batch_tokens") as kept,
    ):
        pipeline.build("unlearning_runs", "null_control.all.random.seed0")
    assert kept.value.__traceback__ and {layer() for layer in layers} == {None}
    assert pipeline.build("unlearning_runs", "null_control.all.random.seed0").output.facts["steps"] == 1


def test_the_query_models_chat_template_is_not_asked_of_the_document_model(study, tiny_model):
    def baseline(**sections):
        pipeline = study(sections=sections)
        pipeline.run(until="unlearning_baseline")
        return rows(pipeline, "unlearning_baseline")

    chat = {"evaluation": {"chat_template": True}, "queries": {"variant": "instruct_direct"}}
    assert baseline(model={"documents": str(tiny_model), "queries": str(tiny_model)}, **chat) == baseline()


def test_a_copy_of_the_query_is_in_the_top_forget_set(finished):
    forgotten = rows(finished, "unlearning_sets", run="global_top.echo.all.top.seed0", role="forget")
    best = sorted(rows(finished, "document_scores", benchmark="echo"), key=lambda row: -row["score"])[:2]
    assert best[0]["doc_id"] == "copy"
    assert {row["doc_id"] for row in forgotten} == {row["doc_id"] for row in best}


@pytest.mark.parametrize(("change", "message"), [({"role": "retain"}, "twice"), ({"doc_id": "?"}, "dedup manifest")])
def test_the_check_refuses_overlapping_sets_and_unknown_documents(finished, tmp_path, monkeypatch, change, message):
    (check,) = finished.stage("unlearning_plan").checks
    assert check.test(finished.stage("unlearning_plan")(finished)).passed
    sets = rows(finished, "unlearning_sets")
    pq.write_table(pa.Table.from_pylist([*sets, sets[0] | change]), tmp_path / "sets.parquet")
    monkeypatch.setattr(finished.output("unlearning_plan"), "table_files", lambda _: [tmp_path / "sets.parquet"])
    verdict = check.test(finished.stage("unlearning_plan")(finished))
    assert not verdict.passed and message in verdict.message


def test_an_exported_adapter_gives_the_recorded_result_under_plain_peft(finished, tmp_path):
    assert len(export(finished, "adapters", tmp_path)) == 2 * 13
    (row,) = rows(finished, "unlearning_outcomes", target="software", benchmark="alpha")
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / row["run"])
    result = evaluate(
        Benchmarks(finished)["alpha"], model, load_tokenizer(pinned_model(Reader(finished, ModelPins), "documents"))
    )
    assert result.accuracy == row["unlearned"]
    loss = -sum(outcome.gold_log_likelihood for outcome in result.outcomes) / len(result.outcomes)
    assert loss == pytest.approx(row["unlearned_loss"], rel=1e-5)
    assert loss != pytest.approx(row["baseline_loss"], rel=1e-4)


def test_the_report_and_the_ui_show_every_outcome(finished):
    names = {b.name for b in flattened([unlearning_section(study_report_inputs(finished))]) if isinstance(b, Figure)}
    kinds = ("matrix", "curves", "perplexities", "scaling", "arms", "pooled", "agreement")
    assert names == {f"unlearning_{kind}" for kind in kinds}
    assert set(preview(finished, "unlearning_outcomes").pictures) == names


def test_more_seeds_fewer_experiments_or_another_layout_redo_no_run(study, finished):
    pipeline = study(
        {"batch_tokens": 99, "checkpoint_seconds": 0},
        topics="software",
        probes="held",
        seeds=[0, 1],
        null_control="all_topics",
    )
    assert rebuilt(pipeline) == ["null_control.all.random.seed1", "single_topic.software.random.seed1"]


@pytest.mark.parametrize(
    "change",
    [
        {"trainer": {"method": "gradient_difference"}},
        {"trainer": {"precision": "bf16"}},
        {"guard": {"benchmark": "held", "items": 5}},
        {"forget_docs": 5},
        {"retain_docs": 7},
    ],
    ids=str,
)
def test_a_setting_that_changes_the_result_redoes_the_run(study, finished, change):
    pipeline = study(topics="software", probes="held", **change)
    assert "single_topic.software.random.seed0" in rebuilt(pipeline)
    checks = pipeline.output("unlearning_runs", "single_topic.software.random.seed0").table("checks").to_pylist()
    assert (checks[0]["guard_accuracy"] is not None) == ("guard" in change)


def test_guided_runs_can_follow_the_single_topic_outcomes(study, finished):
    benchmarks = {"benchmarks": {"held": {"kind": "jsonl", "path": "held.jsonl"}}, "probes": {}}
    keys = {"experiments": ["single_topic", "topic_group"], "group_sizes": [1, 2], "rank_topics_by": "damage"}
    pipeline = study({"learning_rate": 0.3}, benchmarks, **keys)
    pipeline.run(until="unlearning_outcomes")
    left = {row["target"]: row["unlearned"] for row in rows(pipeline, "unlearning_outcomes", experiment="single_topic")}
    small, large = rows(pipeline, "unlearning_outcomes", experiment="topic_group")
    assert len(set(left.values())) > 1
    assert [left[topic] for topic in large["topics"]] == sorted(left.values())[:2]
    assert small["topics"] == large["topics"][:1]


def test_topics_can_be_ordered_by_name(study, finished):
    pipeline = study(experiments="within_topic", guides="alpha", guided_topics=1, topic_order={"alpha": "Hardware"})
    pipeline.run(until="unlearning_plan")
    assert {row["target"] for row in rows(pipeline, "unlearning_plan")} == {"all", "alpha:electronics_and_hardware"}


def test_held_out_items_are_none_of_the_queries(study):
    sections = {"benchmarks": {"held": {"kind": "jsonl", "path": "held.jsonl", "limit": 20}}, "probes": {}}
    pipeline = study(sections=sections, held_out=True)
    pipeline.run(until="unlearning_baseline")
    queries, held_out = ({row["question"] for row in rows(pipeline, t)} for t in ("benchmark_items", "held_out_items"))
    assert (len(queries), len(held_out), len(queries | held_out)) == (20, 16, 36)
    assert rows(pipeline, "unlearning_baseline", subset=None)[0]["items"] == 16
    sections["benchmarks"]["held"]["limit"] = 36
    with pytest.raises(CapprovError, match=r"benchmarks\.held\.limit"):
        study(sections=sections, held_out=True).run(until="held_out_items")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"topics": "sofware"}, "unlearning.topics.*'software'"),
        ({"topics": "software/fak"}, "unknown format 'fak'"),
        ({"guides": "held"}, "unlearning.guides.*no benchmark 'held'"),
        ({"probes": "hold"}, "unlearning.probes.*'held'"),
        ({"guard": {"benchmark": "mmlu"}}, "unlearning.guard.benchmark"),
        ({"held_out": True}, r"benchmarks\.alpha\.limit"),
        ({"seeds": [1, 1]}, "seeds lists 1 twice"),
        ({"experiments": "topic_group", "topic_order": {"alpha": ["games"]}}, "need 7 topics, not 1"),
        ({"experiments": "within_topic", "rank_topics_by": "damage"}, "needs single_topic"),
    ],
)
def test_mistakes_are_refused_when_the_study_is_read(study, keys, message):
    with pytest.raises(CapprovError, match=message):
        study(**keys)
