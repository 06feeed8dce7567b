"""Compiled steps give what plain ones do, and a machine with no compiler still gets the fast loop."""

import os
import subprocess
import sys

import pytest
import torch
from attribution_support import engine_gradients, make_model, mixed_examples, naive_gradients, relative_error

from capprov.models import fusion

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["llama", "olmo3", "gemma2"])
def test_fused_steps_equal_autograd_and_are_compiled_once(monkeypatch, kind):
    monkeypatch.setattr(fusion, "FEWEST_FUSED_WEIGHTS", 0)
    torch.compiler.reset()
    model, examples, compiled = make_model(kind), mixed_examples(), torch._dynamo.utils.counters["stats"]
    before = compiled["unique_graphs"]
    assert relative_error(engine_gradients(model, examples), naive_gradients(model, examples)) < 1e-4
    assert compiled["unique_graphs"] > before and not fusion._refused
    with torch.compiler.set_stance("fail_on_recompile"):
        engine_gradients(model, examples[1:4])
    assert not fusion._refused


def test_with_no_compiler_the_fast_loop_runs_and_says_so(tmp_path):
    code = """
from attribution_support import *
from capprov.attribution.engine import Engine
from capprov.models import fusion
from capprov.study.attribution import AttributionSettings

fusion.FEWEST_FUSED_WEIGHTS = 0
model, examples = make_model(), mixed_examples()
assert Engine(model, AttributionSettings(method="trackstar", precision="fp32")).loop.forward == "fast"
print(relative_error(engine_gradients(model, examples), naive_gradients(model, examples)))
"""
    bare = {"CXX": "no-such-compiler", "PATH": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    caches = {"TORCH_HOME": str(tmp_path / "torch"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | bare | caches, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 1e-4
    assert done.stderr.count("need g++") == done.stderr.count("without fused kernels") == 1
