"""What a run looks at again: checks, stored files, inputs, and what dead jobs and a bucket's copies leave behind."""

import os
import subprocess
import sys
import time

import dagster as dg
import pytest
from operations_support import Total, definitions, flip_a_bit, toy
from support import write_jsonl, write_study

from capprov import CapprovError, open_study
from capprov.graph import STUDY, CheckResult, Input, Setting, Stage, check
from capprov.operations.inputs import inputs_stamp
from capprov.store import Store
from capprov.store.cache import Cache


def checked_stage(log, crash=None):
    class Checked(Stage):
        """Nothing."""

        name = "checked"

        total = Input(Total)
        draws = Setting(STUDY.analysis.draws, changes_result=False)
        top_k = Setting(STUDY.attribution.top_k, changes_result=False)

        def build(self, out):
            return {}

        @check("There are few draws.")
        def few_draws(self):
            log.append(("few_draws", self._graph))
            if crash:
                raise crash
            return CheckResult(self.draws < 500, f"There are {self.draws}.")

        @check("It is there.")
        def is_there(self):
            log.append(("is_there", self._graph))
            return CheckResult(self.own.exists, "It is.")

    return Checked


def test_an_edit_reruns_only_the_checks_that_read_the_key(tmp_path):
    log = []
    more = [checked_stage(log)]
    for draws, top_k, expected in [
        (100, 5, ["few_draws", "is_there"]),
        (100, 6, []),
        (200, 6, ["few_draws"]),
        (100, 7, []),
    ]:
        log.clear()
        toy(tmp_path, more=more, analysis={"draws": draws}, attribution={"top_k": top_k}).run()
        assert [name for name, _ in log] == expected


def test_on_a_cluster_only_a_stages_own_step_runs_its_checks(tmp_path):
    def opened(draws):
        return toy(tmp_path, more=[checked_stage(log)], analysis={"draws": draws}, compute=on_cpu)

    def checks_run_by(job, pipeline):
        log.clear()
        loaded = definitions(pipeline, pods=dg.in_process_executor)
        loaded.resolve_job_def(job).execute_in_process(raise_on_error=False)
        return [name for name, _ in log]

    log, on_cpu = [], {"gpu": {"allow_cpu": True}}
    assert checks_run_by("run_study", opened(100)) == ["few_draws", "is_there"]
    assert checks_run_by("refresh_assets", opened(200)) == []
    assert checks_run_by("run_study", opened(200)) == ["few_draws"]


OPENED = """
import sys
from pathlib import Path
from operations_support import toy

sys.addaudithook(lambda event, arguments: event == "open" and "/outputs/" in str(arguments[0]) and print(arguments[0]))
toy(Path(sys.argv[1])).run()
"""


def test_a_run_with_nothing_to_do_reads_only_files_that_were_touched(tmp_path):
    def read():
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        paths = subprocess.check_output([sys.executable, "-c", OPENED, tmp_path], text=True, env=environment).split()
        return {path for path in paths if path.endswith(("scores.parquet", "total.parquet", "report.html"))}

    (pipeline := toy(tmp_path)).run()
    assert read() == set()
    path = pipeline.output("shard_scores", "b").file("scores.parquet")
    whole, before = path.read_bytes(), path.stat()
    flip_a_bit(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read() == {str(path)} and path.read_bytes() == whole


def test_the_stamp_of_the_inputs_follows_their_files(tmp_path, tiny_model):
    write_jsonl(tmp_path / "data/a.jsonl", [{"id": 1}])
    pipeline = open_study(write_study(tmp_path, tiny_model, corpus={"paths": ["data"]}), tmp_path / "store")
    stamps = [inputs_stamp(pipeline)]
    (tmp_path / "data/.a.jsonl.swp").touch()
    assert inputs_stamp(pipeline) == stamps[0]
    for name in ("data/a.jsonl", "data/deep/b.jsonl", "alpha.jsonl"):
        write_jsonl(tmp_path / name, [{"id": 22}])
        stamps.append(inputs_stamp(pipeline))
    (tmp_path / "data/a.jsonl").unlink()
    assert len({*stamps, inputs_stamp(pipeline)}) == 5


def test_a_dead_pods_scratch_is_swept_and_a_live_ones_is_not(tmp_path):
    store, hour_ago = Store(tmp_path), time.time() - 3600
    names = {
        state: f"{digit * 32}@pod-{state}" for digit, state in zip("123", ("dead", "locked", "beating"), strict=True)
    }
    for state, name in (names | {"users": "notes@home"}).items():
        write_jsonl(tmp_path / "tmp" / name / "half.jsonl", [])
        if state != "beating":
            os.utime(tmp_path / "tmp" / name, (hour_ago, hour_ago))
    with store.lock(names["locked"]), store.scratch():
        pass
    assert set(os.listdir(tmp_path / "tmp")) == {names["locked"], names["beating"], "notes@home"}


def test_the_cache_drops_the_longest_unused_and_nothing_that_is_held(tmp_path, monkeypatch):
    def fetch(cache, name):
        cache.hold(f"outputs/stage/{name}")
        if not (folder := tmp_path / "outputs/stage" / name).exists():
            cache.make_room(300)
            folder.mkdir(parents=True)
            (folder / "file").write_bytes(bytes(300))
        time.sleep(0.02)  # file times are coarse

    def cached():
        return "".join(sorted(os.listdir(tmp_path / "outputs/stage")))

    monkeypatch.setenv("CAPPROV_CACHE_BYTES", "1000")
    one, other = Cache(tmp_path), Cache(tmp_path)
    for name in "abcad":
        fetch(one, name)
        one.release()
    assert cached() == "acd"
    fetch(other, "c")
    for name in "efgh":
        fetch(one, name)
    assert cached() == "cefgh"
    one.release()
    assert cached() == "cgh"
    del other
    fetch(one, "i")
    assert cached() == "ghi"
    monkeypatch.setenv("CAPPROV_CACHE_BYTES", "5Gi")
    with pytest.raises(CapprovError, match="CAPPROV_CACHE_BYTES must be a whole number"):
        Cache(tmp_path)
