"""A toy graph with the shape of the real one, and ways to drive the command line and its servers."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pytest
import yaml
from support import write_study

from capprov import CapprovError, Pipeline
from capprov.graph.stage import Check, CheckResult, Partitions, Stage
from capprov.schemas import column, write_table
from capprov.stages.example import STUDY_FILE
from capprov.store import Store
from capprov.study import load_study
from capprov_assets.remote import find_job, graphql

REPOSITORY = Path(__file__).parent.parent
WORDS = pa.schema([column("shard", pa.string(), "The shard."), column("text", pa.string(), "Its text.")])
SCORES = pa.schema([column("shard", pa.string(), "The shard."), column("score", pa.int64(), "Length times seed.")])
TOTAL = pa.schema([column("total", pa.int64(), "The sum of the scores.")])
SHARDS = Partitions("shards", lambda pipeline: pipeline.table("words")["shard"].to_pylist(), found_by="words")


def _folder(pipeline):
    return Path(pipeline.study.corpus.paths[0]).parent


class Words(Stage):
    """One row for each shard."""

    name = "words"
    tables = {"words": WORDS}
    observes = True

    def recipe(self, pipeline, key):
        return {"folder": str(_folder(pipeline))}

    def build(self, pipeline, key, out):
        path = _folder(pipeline) / "words.json"
        if not path.exists():
            raise CapprovError(f"{path}: no such file")
        rows = [{"shard": shard, "text": text} for shard, text in json.loads(path.read_text()).items()]
        write_table(out / "words.parquet", rows, WORDS)
        return {}


class ShardScores(Stage):
    """One row for each shard. A file `fail-<shard>` beside the study makes that shard fail."""

    name = "shard_scores"
    deps = ("words",)
    partitions = SHARDS
    tables = {"scores": SCORES}

    def uses_gpu(self, study):
        return True

    def recipe(self, pipeline, key):
        texts = {row["shard"]: row["text"] for row in pipeline.table("words").to_pylist()}
        return {"shard": key, "text": texts[key], "seed": pipeline.study.sample.seed}

    def build(self, pipeline, key, out):
        with (_folder(pipeline) / "builds.log").open("a") as log:
            log.write(f"{key}\n")
        if (_folder(pipeline) / f"fail-{key}").exists():
            raise CapprovError(f"shard {key} is cursed")
        score = len(self.recipe(pipeline, key)["text"]) * pipeline.study.sample.seed
        write_table(out / "scores.parquet", [{"shard": key, "score": score}], SCORES)
        return {"tokens_per_second": 1234.0}


class Total(Stage):
    """One row: the sum."""

    name = "total"
    deps = ("shard_scores",)
    tables = {"total": TOTAL}
    checks = (
        Check("positive", "The sum is above 0.", lambda run: CheckResult(total(run) > 0, f"It is {total(run)}.")),
    )

    def recipe(self, pipeline, key):
        return {"scores": self._scores(pipeline)}

    def _scores(self, pipeline):
        return [
            out
            for out in pipeline.outputs("shard_scores")
            if out.exists or not pipeline.may_be_incomplete("shard_scores")
        ]

    def build(self, pipeline, key, out):
        scores = [output.table("scores")["score"][0].as_py() for output in self._scores(pipeline)]
        write_table(out / "total.parquet", [{"total": sum(scores)}], TOTAL)
        return {}


class Report(Stage):
    """A page."""

    name = "report"
    deps = ("total",)

    def recipe(self, pipeline, key):
        return {"total": pipeline.output("total")}

    def build(self, pipeline, key, out):
        (out / "report.html").write_text(f"<p>{total(pipeline)}</p>")
        return {}


def total(pipeline):
    return pipeline.table("total")["total"][0].as_py()


def toy(folder, root=None, words=None, seed=1, **sections):
    """Writes the toy study and opens it. Its total is the seed times the length of all texts: 6 by default."""
    folder.mkdir(parents=True, exist_ok=True)
    if words is not None or not (folder / "study.yaml").exists():
        (folder / "words.json").write_text(json.dumps({"a": "x", "b": "xx", "c": "xxx"} if words is None else words))
    path = write_study(folder, "no/model", sample={"seed": seed}, **sections)
    stages = [Words(), ShardScores(), Total(), Report()]
    return Pipeline(load_study(path), Store(root or folder / "root"), stages, path)


def builds(folder):
    """The shards that were tried since the last call."""
    log = folder / "builds.log"
    keys = log.read_text().split() if log.exists() else []
    log.unlink(missing_ok=True)
    return keys


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


CAPPROV = [sys.executable, "-c", "from capprov_assets.cli import main; main()"]


def capprov(*arguments, ok=True, program=CAPPROV, **options):
    """Runs the command line in a process of its own."""
    options.setdefault("env", {k: v for k, v in os.environ.items() if k not in ("CAPPROV_ROOT", "CAPPROV_STUDY")})
    done = subprocess.run([*program, *map(str, arguments)], capture_output=True, text=True, **options)
    assert ok is None or (done.returncode == 0) == ok, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def quick_example(folder, **sections):
    """The example on four topics with a barely trained model. A keyword replaces that top-level section."""
    study = yaml.safe_load(STUDY_FILE.read_text()) | {"example": {"topics": 4, "epochs": 1}, "unlearning": None}
    path = folder / "example.yaml"
    path.write_text(yaml.safe_dump(study | sections, sort_keys=False))
    return path


def require(program):
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, what, seconds=120):
    deadline, problem = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except (CapprovError, OSError) as error:
            problem = error
        time.sleep(2)
    pytest.fail(f"waited {seconds} s for {what} ({problem})")


@contextmanager
def running(command, log, **options):
    """Runs a server for the block, then ends it and all that it started."""
    with log.open("a") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        family = []
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.wait()
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def launch_asset(url, name, key):
    selector = {**find_job(url, "__ASSET_JOB"), "assetSelection": [{"path": [name]}]}
    return launch_run(url, selector=selector, executionMetadata={"tags": [{"key": "dagster/partition", "value": key}]})


def launch_run(url, **params):
    launch = """mutation($p: ExecutionParams!) {
        launchRun(executionParams: $p) { ... on LaunchRunSuccess { run { id } } }
    }"""
    return graphql(url, launch, p=params)["launchRun"]["run"]["id"]


def run_state(url, run_id):
    return graphql(url, "query($id: ID!) { runOrError(runId: $id) { ... on Run { status } } }", id=run_id)[
        "runOrError"
    ]["status"]


def run_log(url, run_id):
    """All that the run's page says, as one text."""
    query = """query($id: ID!) { logsForRun(runId: $id) { ... on EventConnection { events {
        __typename ... on MessageEvent { message } ... on ErrorEvent { error { message causes { message } } }
    } } } }"""
    return json.dumps(graphql(url, query, id=run_id))


def all_tables(pipeline, until=None):
    return {table: pipeline.table(table) for name in pipeline.order(until) for table in pipeline.stage(name).tables}
