"""`precision: auto`: what the trial chooses, who follows it, and what `plan` makes of it."""

import json
import shutil

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import SMOL, save_tiny_model, write_study
from typer.testing import CliRunner

from capprov import CapprovError, open_study
from capprov.attribution.trial import LEAST_AGREEMENT
from capprov.operations.query_preview import preview_queries
from capprov.planning.costs import plan_study
from capprov_assets.cli import app

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="they choose the processor's instructions")
UNLEARNING = {"top_topics": 1, "trainer": {"max_steps": 1, "batch_size": 2, "check_docs": 2}}


@pytest.fixture
def machine(monkeypatch):
    """Says whether the processor has bf16 instructions. It starts with them."""
    real = dict(torch.cpu.get_capabilities())

    def become(bf16):
        flags = real | {"avx512_bf16": bf16, "amx_bf16": False}
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)

    become(True)
    return become


@pytest.fixture(scope="module")
def sturdy(tmp_path_factory):
    """Just large enough to gain from bf16."""
    return save_tiny_model(tmp_path_factory.mktemp("sturdy"), hidden_size=256, intermediate_size=384)


@pytest.fixture(scope="module")
def fragile(tmp_path_factory, sturdy):
    """Its attention is so sharp that rounding changes which token is attended to."""
    folder = shutil.copytree(sturdy, tmp_path_factory.mktemp("fragile") / "model")
    weights = load_file(folder / "model.safetensors")
    sharp = {name: 8 * weight for name, weight in weights.items() if name.endswith(("q_norm.weight", "k_norm.weight"))}
    save_file(weights | sharp, folder / "model.safetensors", {"format": "pt"})
    return folder


def study(folder, model, precision="auto", attribution=None, **sections):
    settings = {"precision": precision, "max_tokens": 16, "projections": 1, "preconditioner": None}
    sections = {"sample": {"docs_per_bin": 1, "wave_size": 1, "min_tokens": 2}, "analysis": {"draws": 100}} | sections
    path = write_study(folder, model, attribution=settings | (attribution or {}), **sections)
    return open_study(path, folder / "store")


def choice(pipeline):
    pipeline.run("precision_trial")
    return pipeline.table("precision_trial").to_pylist()[0]


def built(outputs):
    return {one.output.stage for one in outputs if not one.reused}


def precisions(pipeline, stage):
    recipes = [output.recipe["inputs"] for output in pipeline.outputs(stage)]
    return {recipe["evaluation"][1] if "evaluation" in recipe else recipe["precision"] for recipe in recipes}


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


def test_a_study_without_auto_has_no_trial(tmp_path, tiny_model):
    pipeline = study(tmp_path, tiny_model, "bf16")
    assert "precision_trial" not in pipeline.stages
    assert pipeline.study.evaluation.precision == "fp32"
    own = {"alpha": {"kind": "jsonl", "path": "alpha.jsonl", "evaluation": {"precision": "auto"}}}
    for sections in ({"benchmarks": own}, {"unlearning": {"trainer": {"precision": "auto"}}}):
        assert "precision_trial" in study(tmp_path, tiny_model, "fp32", **sections).stages


def test_every_stage_follows_the_choice_and_shares_the_outputs_of_that_precision(tmp_path, sturdy, machine, capsys):
    pipeline = study(tmp_path, sturdy, unlearning=UNLEARNING)
    pipeline.run()
    row = choice(pipeline)
    assert row["precision"] == "bf16" and row["device"] and LEAST_AGREEMENT < row["agreement"] < 1
    assert "`precision: auto` is bf16" in said(capsys)
    assert "“auto” is bf16" in pipeline.output("report").file("report.html").read_text(encoding="utf-8")
    for stage in ("benchmark_results", "query_gradients", "shard_scores", "unlearning_baseline", "unlearning_runs"):
        assert precisions(pipeline, stage) == {"bf16"}, stage
    written = study(tmp_path, sturdy, "bf16", evaluation={"precision": "bf16"}, unlearning=UNLEARNING)
    assert built(written.run("unlearning_outcomes")) == set()


def test_a_precision_that_is_written_out_does_not_follow(tmp_path, sturdy, machine):
    unlearning = {"trainer": {"precision": "fp32"}}
    pipeline = study(tmp_path, sturdy, evaluation={"precision": "fp32"}, unlearning=unlearning)
    pipeline.run("query_gradients"), pipeline.run("unlearning_baseline")
    assert precisions(pipeline, "query_gradients") == {"bf16"}
    assert precisions(pipeline, "benchmark_results") == precisions(pipeline, "unlearning_baseline") == {"fp32"}


def test_a_fragile_model_stays_in_fp32_and_keeps_its_stored_results(tmp_path, fragile, machine):
    def unlearning(precision):
        return UNLEARNING | {"trainer": UNLEARNING["trainer"] | {"precision": precision}}

    study(tmp_path, fragile, "fp32", unlearning=unlearning("fp32")).run("unlearning_outcomes")
    pipeline = study(tmp_path, fragile, unlearning=unlearning("auto"))
    assert built(pipeline.run("unlearning_outcomes")) == {"precision_trial"}
    row = choice(pipeline)
    assert row["precision"] == "fp32" and row["agreement"] < LEAST_AGREEMENT and "would change" in row["reason"]


def test_a_fragile_query_model_is_enough(tmp_path, sturdy, fragile, machine):
    assert choice(study(tmp_path, {"documents": str(sturdy), "queries": str(fragile)}))["precision"] == "fp32"


def test_the_trial_takes_the_studys_engine(tmp_path, sturdy, machine):
    assert choice(study(tmp_path, sturdy, attribution={"engine": "bergson"}))["precision"] == "bf16"


def test_a_tiny_model_needs_no_trial(tmp_path, tiny_model, machine):
    study(tmp_path, tiny_model, "fp32").run("document_scores")
    pipeline = study(tmp_path, tiny_model)
    assert len(pipeline.table("document_scores")) == 18
    assert choice(pipeline) | {"device": ""} == {
        "precision": "fp32",
        "device": "",
        "agreement": None,
        "reason": "the model is too small to gain from bf16",
    }


def test_a_machine_without_bf16_obeys_the_first_ones_choice(tmp_path, sturdy, machine, capsys):
    study(tmp_path, sturdy).run("shard_scores")
    assert "warning" not in said(capsys)
    machine(bf16=False)
    grown = study(tmp_path, sturdy, sample={"docs_per_bin": 2, "wave_size": 1, "min_tokens": 2})
    stages = built(grown.run("shard_scores"))
    assert "shard_scores" in stages and stages.isdisjoint({"precision_trial", "query_gradients"})
    assert precisions(grown, "shard_scores") == {"bf16"}
    assert said(capsys).count("has no bf16 instructions, so this will be slow") == 1


def test_a_faster_machine_obeys_too_and_says_how_to_choose_again(tmp_path, sturdy, machine, capsys):
    machine(bf16=False)
    assert choice(study(tmp_path, sturdy))["reason"] == "the device has no bf16 instructions"
    machine(bf16=True)
    pipeline = study(tmp_path, sturdy)
    pipeline.run("query_gradients")
    assert precisions(pipeline, "query_gradients") == {"fp32"}
    record = pipeline.output("precision_trial").location
    assert str(record) in said(capsys).replace(" ", "")
    shutil.rmtree(record)
    pipeline = study(tmp_path, sturdy)
    pipeline.run("query_gradients")
    assert precisions(pipeline, "query_gradients") == {"bf16"}


def test_exact_scores_stay_in_fp32(tmp_path, sturdy, machine):
    kronecker = {"method": "kronecker", "preconditioner": {"docs": 20}, "top_k": 1}
    pipeline = study(tmp_path, sturdy, attribution=kronecker)
    pipeline.run("exact_scores")
    assert precisions(pipeline, "whitened_projections") == {"bf16"} and precisions(pipeline, "exact_scores") == {"fp32"}
    written = study(tmp_path, sturdy, "bf16", kronecker, evaluation={"precision": "bf16"})
    assert built(written.run("exact_scores")) == {"exact_scores"}
    assert written.table("exact_scores")["score"] != pipeline.table("exact_scores")["score"]


def test_looking_does_not_choose(tmp_path, sturdy, machine):
    pipeline = study(tmp_path, sturdy, queries={"variant": "instruct_cot", "reasoning_tokens": 2})
    assert len(list(preview_queries(pipeline, "alpha", None, 1))) == 1
    assert "counted as bf16" in plan_study(pipeline, h100=True).notes[1]
    machine(bf16=False)
    assert "counted as fp32" in plan_study(pipeline).notes[1]
    status = CliRunner().invoke(app, ["status", str(pipeline.file), "--root", str(tmp_path / "store")])
    assert "precision_trial" in status.stdout
    assert not pipeline.output("precision_trial").exists
    choice(pipeline)
    plan = plan_study(pipeline, h100=True)
    assert "is fp32, as chosen on" in plan.notes[1]
    assert {cost.precision for cost in plan.stages} == {"fp32", None}


def test_the_plan_gives_each_stage_its_own_precision_and_rate(tmp_path, sturdy, machine):
    benchmarks = {name: {"kind": "jsonl", "path": f"{name}.jsonl"} for name in ("alpha", "beta")}
    benchmarks["beta"]["evaluation"] = {"precision": "fp32"}
    kronecker = {"method": "kronecker", "preconditioner": {"docs": 20}}
    unlearning = {"trainer": {"precision": "tf32"}}
    pipeline = study(tmp_path, sturdy, attribution=kronecker, benchmarks=benchmarks, unlearning=unlearning)
    command = ["plan", str(pipeline.file), "--root", str(tmp_path / "store")]

    def plan(*options):
        return CliRunner().invoke(app, [*command, *options], catch_exceptions=False).stdout

    costs = pd.DataFrame(json.loads(plan("--h100", "--json"))["stages"]).dropna(subset="precision")
    passes = costs.dropna(subset="tokens")  # the trials also load and compile
    assert (passes.seconds * passes.flops_per_second).tolist() == pytest.approx(passes.flops.tolist())
    rate = costs.set_index(["stage", "precision"]).flops_per_second
    assert rate["shard_scores", "bf16"] > rate["query_gradients", "bf16"] > rate["benchmark_results", "bf16"]
    assert rate["benchmark_results", "bf16"] > rate["unlearning_runs", "tf32"] > rate["benchmark_results", "fp32"]
    assert rate["exact_scores", "fp32"] < rate["shard_scores", "bf16"] / 10
    assert "tf32" in (printed := plan("--h100")) and "estimated for an H100" in printed

    stated = plan_study(pipeline, tflops=2)
    assert {cost.flops_per_second for cost in stated.stages} == {2e12, None}
    assert "they differ in precision" in stated.notes[0]
    with pytest.raises(CapprovError, match="only one"):
        plan("--h100", "--tflops", "2")

    pipeline.run("shard_scores")
    for cost in plan_study(pipeline).stages:
        if cost.stage in ("query_gradients", "whitened_projections", "shard_scores"):
            rates = pd.Series([output.facts["tokens_per_second"] for output in pipeline.outputs(cost.stage)])
            assert cost.tokens / cost.seconds == pytest.approx(rates.median())


def test_the_plan_counts_recomputation_only_where_it_is_asked_for(tmp_path, tiny_model):
    def flops(**trainer):
        pipeline = study(tmp_path, tiny_model, evaluation={"enabled": False}, unlearning={"trainer": trainer})
        return plan_study(pipeline, tflops=1).stages[-1].flops

    assert flops(gradient_checkpointing=True) == pytest.approx(1.5 * flops())


@pytest.mark.slow
@pytest.mark.parametrize(("model", "precision"), [(SMOL, "bf16"), ("EleutherAI/pythia-70m", "fp32")])
def test_real_models(tmp_path, machine, model, precision):
    assert choice(study(tmp_path, model))["precision"] == precision
