"""Kills, a full disk and a race, on the real stages. Each must end with the tables of an undisturbed run."""

import multiprocessing
import random
import shlex
import subprocess
import sys
import time

import dagster as dg
import pytest
from operations_support import CAPPROV, all_tables, require
from support import write_study

from capprov import open_study
from capprov_assets.commands.run import run as run_command
from capprov_assets.records import StudySurvey
from capprov_resources.instance import open_instance

pytestmark = pytest.mark.slow
UNTIL = "bin_matrices"


@pytest.fixture(scope="module")
def start(tiny_model, tmp_path_factory):
    """Starts `capprov run` with its libraries already imported, so that kills land in the work."""
    attribution = {"max_tokens": 64, "projections": 2, "preconditioner": {"docs": 20}, "checkpoint_seconds": 0}
    study = write_study(tmp_path_factory.mktemp("survival"), tiny_model, attribution=attribution)
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["transformers.models.olmo3.modeling_olmo3", "bergson", "capprov_assets.records"])

    def start(root, until=UNTIL):
        process = processes.Process(target=run_command, args=(study, str(root), until))
        process.start()
        return process

    start.study = study
    return start


def finish(process):
    process.join()
    assert process.exitcode == 0


@pytest.fixture(scope="module")
def clean(start, tmp_path_factory):
    """The tables of an undisturbed run, and its seconds."""
    root = tmp_path_factory.mktemp("clean")
    finish(start(root, "model_pins"))
    began = time.monotonic()
    finish(start(root))
    return all_tables(open_study(start.study, root), UNTIL), time.monotonic() - began


def assert_like_clean(study, root, clean):
    pipeline = open_study(study, root)
    tables = all_tables(pipeline, UNTIL)
    assert [name for name, table in clean[0].items() if not tables[name].equals(table)] == []
    return pipeline


def test_sigkill_at_twenty_random_moments(start, clean, tmp_path):
    """Each kill strikes the rerun of the one before. Nothing published is rebuilt, so any harm shows at the end."""
    moments, kills, stores = random.Random(0), 0, 0
    while True:
        root = tmp_path / str(stores)
        process = start(root)
        process.join(moments.uniform(0, clean[1] / 3) if kills < 20 else None)
        if process.is_alive():
            process.kill()
            process.join()
            kills += 1
            continue
        finish(process)
        pipeline = assert_like_clean(start.study, root, clean)
        assert not list((root / "tmp").iterdir())
        with open_instance(pipeline.store) as instance:
            StudySurvey(pipeline, instance).record()  # as the UI does when it starts, since a kill may have come first
            assert instance.get_latest_materialization_event(dg.AssetKey("dedup_manifest"))
        stores += 1
        if kills == 20:
            break


def test_two_runs_racing_on_an_empty_store(start, clean, tmp_path):
    for process in [start(tmp_path), start(tmp_path)]:
        finish(process)
    assert_like_clean(start.study, tmp_path, clean)


@pytest.mark.skipif(sys.platform != "linux", reason="mounts a small tmpfs")
def test_a_disk_that_fills(start, clean, tmp_path):
    private = [require("unshare"), "--map-root-user", "--mount", "sh", "-ec"]
    (tmp_path / "disk").mkdir()
    mount = "mount -t tmpfs -o size=100k tmpfs disk"
    if subprocess.run([*private, mount], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs in a namespace of its own")
    pipeline = shlex.join([*CAPPROV, "run", str(start.study), "--root", "disk/root", "--until", UNTIL])
    sizes = ["100k", "2m", "8m"]  # full while making the instance, while recording a run, and while scoring
    steps = [f"mount -o remount,size={size} disk; if {pipeline} 2> {size}.log; then exit 1; fi" for size in sizes]
    script = "\n".join([mount, *steps, "mount -o remount,size=1g disk", pipeline, "cp -r disk/root root"])
    subprocess.run([*private, script], cwd=tmp_path, check=True)
    for size in sizes:
        said = (tmp_path / f"{size}.log").read_text()
        assert "the disk is full" in said
        assert "Traceback" not in said
    assert_like_clean(start.study, tmp_path / "root", clean)
