"""capprov installed outside the checkout. Its dependencies come from the running environment, to spare 5 GB."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from operations_support import REPOSITORY, capprov, find_job, free_port, quick_example, require, running, wait_for

from capprov_assets.remote import graphql

pytestmark = pytest.mark.slow


def from_wheel(folder):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, REPOSITORY], check=True)
    return next(folder.glob("capprov-*.whl"))


def from_git(folder):
    require("git")
    return f"git+{REPOSITORY.as_uri()}"


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """Both installs use this folder's store, so the second also shows that outputs do not depend on the install."""
    return tmp_path_factory.mktemp("elsewhere")


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_run_and_ui_work(tmp_path, elsewhere, source):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("CAPPROV_", "PYTHON"))}
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-deps", source(tmp_path)], check=True, env=environment)
    # A path in a .pth file is not searched for further .pth files, so an editable checkout stays out of sight.
    packages = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = [venv / "bin/python", "-c", "import capprov_assets; print(capprov_assets.__file__)"]
    assert subprocess.check_output(where, text=True, cwd=elsewhere, env=environment).startswith(str(venv))

    installed = {"program": [venv / "bin/capprov"], "cwd": elsewhere, "env": environment}
    assert "example_inputs" in capprov("status", **installed).stdout  # the packaged study
    study = quick_example(elsewhere)
    report = capprov("run", study, **installed).stdout.splitlines()[-1].removeprefix("Report: ")
    assert Path(report).is_relative_to(elsewhere)
    assert "synthetic" in Path(report).read_text()

    port = free_port()
    ui = [venv / "bin/capprov", "ui", study, "--port", port]
    with running(ui, tmp_path / "ui.log", cwd=elsewhere, env=environment):
        url = f"http://127.0.0.1:{port}"
        wait_for(lambda: find_job(url, "run_study"), "the UI", 300)
        assets = graphql(url, "{ assetNodes { assetKey { path } assetMaterializations(limit: 1) { timestamp } } }")[
            "assetNodes"
        ]
    assert {"bin_matrices", "report"} <= {
        asset["assetKey"]["path"][0] for asset in assets if asset["assetMaterializations"]
    }
