"""The stages that take gradients, at OLMo-3-7B's shapes, on a GPU that computes nothing."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from gpu_support import CARD_BYTES, FakeGpu
from support import paper_settings

from benchmarks.gpu import stages
from benchmarks.random_models import OLMO3_7B, RandomTexts
from capprov.attribution.engine import Engine
from capprov.attribution.passes import GradientPass, example_windows
from capprov.messages import CapprovError

BF16, FP32 = torch.bfloat16, torch.float32
FEW_LAYERS = {"num_hidden_layers": 4}
STAGES = {
    "trackstar": stages.scoring,
    "kronecker": partial(stages.scoring, method="kronecker"),
    "general loop": stages.general_scoring,
    "padded loop": stages.plain_scoring,
    "curvature": stages.curvature,
    "kronecker moments": partial(stages.whitening_moments, method="kronecker"),
    "kronecker exact scores": partial(stages.exact_scores, method="kronecker"),
    "step moments": partial(stages.whitening_moments, method="step"),
    "step exact scores": partial(stages.exact_scores, method="step"),
    "unlearning": lambda model: lambda examples: stages.unlearning(model)(examples),  # it sizes batches when made
}


def texts(*lengths):
    source = RandomTexts(OLMO3_7B["vocab_size"])
    return [source.text(length) for length in lengths]


@pytest.mark.parametrize(
    ("stage", "dtype"),
    [
        pytest.param(stage, dtype, marks=[] if dtype == BF16 else [pytest.mark.slow], id=f"{stage}-{dtype}")
        for stage in STAGES
        for dtype in (BF16, FP32)
    ],
)
def test_a_document_of_4096_tokens_fits_and_no_layer_waits_for_the_host(stage, dtype):
    with FakeGpu() as gpu:
        work = STAGES[stage](gpu.olmo(dtype))
        gpu.syncs.clear()
        work(texts(4096))
    assert gpu.passes and gpu.syncs_in_layer_loop == []
    assert gpu.peak < 0.95 * CARD_BYTES  # the rest is for fragments and workspaces


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("stage", STAGES)
def test_batches_are_sized_so_that_they_fit_at_the_first_try(stage, dtype):
    with FakeGpu() as gpu:
        work = STAGES[stage](gpu.olmo(dtype, **FEW_LAYERS))
        before, gpu.peak = gpu.live, gpu.live
        gpu.capacity = before + 6e9
        work(texts(*[512] * 20))
    least = 0.7e9 if stage.startswith("step") else 1.2e9  # those leave room for the general loop, which holds more
    assert gpu.refusals == 0 and gpu.peak - before > least


def test_a_pass_waits_for_the_gpu_once_a_batch_whatever_the_lengths():
    examples = texts(*range(100, 1000, 100))
    with FakeGpu() as gpu:
        engine = Engine(gpu.olmo(**FEW_LAYERS), paper_settings(precision="bf16", batch_tokens=2500))
        total = torch.zeros(len(examples), *engine.shape, device=gpu.device)
        gpu.syncs.clear()
        gpu.passes = 0
        run = GradientPass(
            "scoring", "documents", len(examples), {}, lambda rows, found: total.__setitem__(rows, found)
        )
        run.run(engine, example_windows([""] * len(examples), examples))
    assert engine.loop.forward == "fast" and gpu.passes == len(gpu.syncs) == 2


def test_unlearning_recomputes_only_when_a_document_does_not_fit():
    with FakeGpu() as gpu:
        model, runs = gpu.olmo(num_hidden_layers=8), []
        work = stages.unlearning(model)
        model.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: runs.append(1))
        work(texts(4096))
        assert len(runs) == 1
        gpu.capacity = gpu.live + 3e9
        work(texts(4096))
        assert gpu.refusals == 1 and len(runs) == 4  # a try that failed, and then twice


def test_a_document_that_cannot_fit_is_named():
    with FakeGpu() as gpu:
        work = stages.scoring(gpu.olmo(**FEW_LAYERS))
        gpu.capacity = gpu.live + 2e8
        with pytest.raises(CapprovError, match=r"out of GPU memory on a text alone \(4096 tokens\)"):
            work(texts(4096, 100))


@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_a_cpu_without_the_platform_or_a_network():
    code = """
import runpy, sys
sys.modules.update(dict.fromkeys(["pydantic", "dagster", "duckdb", "bergson", "pyarrow"]))
runpy.run_module("benchmarks", run_name="__main__")
"""
    command = [sys.executable, "-c", code, "gpu", "--cpu", "--json"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, env=offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["stages"]
    assert len(rows) == 14 and all(row["agreement"] > 0.9 and row["tokens_per_second"] > 0 for row in rows.values())
