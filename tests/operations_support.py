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

import dagster as dg
import psutil
import pytest
import yaml
from support import write_study

from capprov import CapprovError, Pipeline
from capprov.graph import STUDY, CheckResult, Input, Partitions, Setting, Stage, check, stands_for
from capprov.schemas import count, table, text
from capprov.stages.example import STUDY_FILE
from capprov.store import Store
from capprov.study import load_study
from capprov_assets.graph import build_definitions
from capprov_assets.layout import lay_out
from capprov_assets.remote import graphql
from capprov_resources import StudyResource
from capprov_resources.instance import open_instance

REPOSITORY = Path(__file__).parent.parent
WORDS = table(text("shard", "The shard."), text("text", "Its text."))
SCORES = table(text("shard", "The shard."), count("score", "Length times seed."))
TOTAL = table(count("total", "The sum of the scores."))


class Words(Stage):
    """One row for each shard."""

    name = "words"
    asset = "corpus"
    tables = {"words": WORDS}
    observes = True

    paths = Setting(STUDY.corpus.paths)

    def build(self, out):
        path = Path(self.paths[0]).parent / "words.json"
        if not path.exists():
            raise CapprovError(f"{path}: no such file")
        self.write_tables(out, words=[{"shard": k, "text": v} for k, v in json.loads(path.read_text()).items()])
        return {}


SHARDS = Partitions("shards", lambda words: words.table("words")["shard"].to_pylist(), Words, lambda _: list("abcd"))


class ShardScores(Stage):
    """One row for each shard. A file `fail-<shard>` beside the study makes that shard fail."""

    name = asset = "shard_scores"
    partitions = SHARDS
    tables = {"scores": SCORES}
    partial = True

    words = Input(Words)
    seed = Setting(STUDY.sample.seed)
    paths = Setting(STUDY.corpus.paths, changes_result=False)
    allow_partial = Setting(STUDY.attribution.allow_partial, changes_result=False)

    @stands_for(words)
    def own_text(self):
        return {"shard": self.key, "text": {row["shard"]: row["text"] for row in self.words.rows("words")}[self.key]}

    @classmethod
    def uses_gpu(cls, study):
        return True

    def usable(self, missing):
        keys = [key for key in SHARDS.keys(self.words) if key not in missing or not self.allow_partial]
        return keys or super().usable(missing)

    def build(self, out):
        folder = Path(self.paths[0]).parent
        with (folder / "builds.log").open("a") as log:
            log.write(f"{self.key}\n")
        if (folder / f"fail-{self.key}").exists():
            raise CapprovError(f"shard {self.key} is cursed")
        self.write_tables(out, scores=[{"shard": self.key, "score": len(self.own_text["text"]) * self.seed}])
        return {"tokens_per_second": 1234.0}


class Total(Stage):
    """One row: the sum."""

    name = asset = "total"
    tables = {"total": TOTAL}

    scores = Input(ShardScores)

    def build(self, out):
        self.write_tables(out, total=[{"total": sum(row["score"] for row in self.scores.rows("scores"))}])
        return {}

    @check("The sum is above 0.")
    def positive(self):
        value = self.own.table("total")["total"][0].as_py()
        return CheckResult(value > 0, f"It is {value}.")


class Report(Stage):
    """A page."""

    name = asset = "report"
    pages = ("report.html",)

    total = Input(Total)

    def build(self, out):
        (out / "report.html").write_text(f"<p>{self.total.rows('total')[0]['total']}</p>")
        return {}


def total(pipeline):
    return pipeline.table("total")["total"][0].as_py()


def toy(folder, root=None, words=None, seed=1, more=(), **sections):
    """Writes the toy study and opens it. Its total is the seed times the length of all texts: 6 by default."""
    folder.mkdir(parents=True, exist_ok=True)
    if words is not None or not (folder / "study.yaml").exists():
        (folder / "words.json").write_text(json.dumps({"a": "x", "b": "xx", "c": "xxx"} if words is None else words))
    path = write_study(folder, "no/model", sample={"seed": seed, "docs_per_bin": 4}, **sections)
    stages = [Words, ShardScores, Total, Report, *more]
    return Pipeline(load_study(path), Store(root or folder / "root"), stages, path)


def builds(folder):
    """The shards that were tried since the last call."""
    log = folder / "builds.log"
    keys = log.read_text().split() if log.exists() else []
    log.unlink(missing_ok=True)
    return keys


def shown(pipeline):
    """What the UI shows of each shard."""
    split = lay_out(pipeline)["shard_scores"].partitions_def
    with open_instance(pipeline.store) as instance:
        states = instance.get_status_by_partition(dg.AssetKey("shard_scores"), pipeline.keys("shard_scores"), split)
    return {key: state and state.name for key, state in (states or {}).items()}


def definitions(pipeline, **options):
    """With a resource that gives this very study, since no file can name the toy's stages."""

    class Opened(StudyResource):
        @property
        def pipeline(self):
            return pipeline

    return build_definitions(pipeline, study=Opened(path="", root=pipeline.store.files.url), **options)


def execute(pipeline, job, **options):
    with open_instance(pipeline.store) as instance:
        quiet = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
        job = definitions(pipeline).resolve_job_def(job)
        return job.execute_in_process(quiet, instance, raise_on_error=False, **options)


def materialize(pipeline, *names, first=None, last=None):
    """As the UI does, for the partitions from `first` to `last`."""
    ends = {"dagster/asset_partition_range_start": first, "dagster/asset_partition_range_end": last or first}
    return execute(pipeline, "__ASSET_JOB", asset_selection=list(map(dg.AssetKey, names)), tags=ends if first else {})


def failure_of(result):
    [event] = result.get_step_failure_events()
    return event.step_failure_data.user_failure_data.description


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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


def find_job(url, job):
    """The selector of a job in the webserver's workspace."""
    query = """{ workspaceOrError { ... on Workspace { locationEntries { name locationOrLoadError {
        ... on RepositoryLocation { repositories { name jobs { name } } } ... on PythonError { message }
    } } } } }"""
    entries = graphql(url, query)["workspaceOrError"]["locationEntries"]
    for entry in entries:
        for repository in (entry["locationOrLoadError"] or {}).get("repositories", []):
            if {"name": job} in repository["jobs"]:
                return {"repositoryLocationName": entry["name"], "repositoryName": repository["name"], "jobName": job}
    raise CapprovError(f"{url} has no job {job}: {entries}")


def launch_asset(url, name):
    return launch_run(url, selector={**find_job(url, "__ASSET_JOB"), "assetSelection": [{"path": [name]}]})


def materialize_all(url):
    """Launches the backfill that the UI's button does."""
    nodes = graphql(url, "{ assetNodes { assetKey { path } isMaterializable } }")["assetNodes"]
    launch = """mutation($p: LaunchBackfillParams!) {
        launchPartitionBackfill(backfillParams: $p) { ... on LaunchBackfillSuccess { backfillId } }
    }"""
    request = {
        "assetSelection": [node["assetKey"] for node in nodes if node["isMaterializable"]],
        "allPartitions": True,
    }
    return graphql(url, launch, p=request)["launchPartitionBackfill"]["backfillId"]


def backfill_state(url, backfill):
    query = "query($id: String!) { partitionBackfillOrError(backfillId: $id) { ... on PartitionBackfill { status } } }"
    return graphql(url, query, id=backfill)["partitionBackfillOrError"]["status"]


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
    return {own: pipeline.table(own) for name in pipeline.order(until) for own in pipeline.stage(name).tables}
