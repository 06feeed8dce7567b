"""`capprov reference` describes every key, table and command from the code."""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

from capprov import CapprovError
from capprov_assets.cli import app


def reference(*name):
    return " ".join(CliRunner().invoke(app, ["reference", *name], catch_exceptions=False).stdout.split())


def test_every_name_of_the_index_has_an_entry():
    index = reference().removeprefix("Study keys").replace("Tables", "").replace("Commands", "")
    names = index.replace(",", "").split()
    assert {"sample", "bin_matrices", "mix"} <= set(names)
    for name in names:
        assert name in reference(name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sample", "sample.seed: integer (default: 42)"),
        ("attribution.window", 'attribution.window: random | start (default: "random")'),
        ("benchmarks.kind", "benchmarks.NAME.kind: jsonl | csv"),
        ("mixtures.NAME.tokens", "mixtures.NAME.tokens: integer (required) The training budget"),
        ("lora_rank", "unlearning.trainer.lora_rank: integer"),
        ("mixture_weights", "weight: double Its share of the budget."),
        ("mix", "--max-repeats"),
        ("select", "reason: string"),
    ],
)
def test_an_entry_has_the_type_the_default_and_the_description(name, expected):
    assert expected in reference(name)


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(CapprovError, match=r"Did you mean 'sample\.seed'"):
        reference("sample.sead")


def test_it_needs_no_study_and_no_torch(tmp_path):
    code = "import sys, capprov_assets.cli as cli; cli.app(standalone_mode=False); assert 'torch' not in sys.modules"
    printed = subprocess.check_output([sys.executable, "-c", code, "reference", "corpus"], text=True, cwd=tmp_path)
    assert "corpus.paths" in printed and not list(tmp_path.iterdir())
