"""The local UI: `dagster dev`, with the pages that it links to and a watch on the study file."""

import os
import runpy
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path
from threading import Thread

import dagster as dg
import uvicorn
from dagster_graphql import DagsterGraphQLClient, DagsterGraphQLClientError

from capprov import CapprovError
from capprov.graph.pipeline import Pipeline
from capprov.messages import console
from capprov_assets.records import StudySurvey
from capprov_resources import deployed_study, internals, pages
from capprov_resources.instance import instance_home, open_instance

_WORKSPACE = Path(__file__).with_name("workspace.yaml")
_BEGUN = [dg.DagsterRunStatus[name] for name in ("NOT_STARTED", "STARTING", "STARTED", "CANCELING")]


def serve(pipeline: Pipeline, port: int) -> None:
    with open_instance(pipeline.store) as instance:
        for record in instance.get_run_records(dg.RunsFilter(statuses=_BEGUN)):  # they would hold up the queue
            internals.fail_run(instance, record.dagster_run, "The UI that launched this run has stopped.")
        StudySurvey(pipeline, instance).record()
    home, study, pages_port = instance_home(pipeline.store), str(pipeline.file or ""), pages.pages_port(pipeline.store)
    os.environ.update(DAGSTER_HOME=str(home), CAPPROV_ROOT=pipeline.store.files.url, CAPPROV_STUDY=study)
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    warnings.simplefilter("ignore")
    os.chdir(home)  # Dagster would load a .env and warn of a dagster.yaml in the working folder
    Thread(target=lambda: uvicorn.run(pages.app, port=pages_port, log_level="warning"), daemon=True).start()
    if pipeline.file:
        Thread(target=_reload_after_edits, args=(pipeline.file, port), daemon=True).start()
    console.print(f"Starting the UI at http://127.0.0.1:{port}, and its reports on port {pages_port}.")
    console.print("Lineage > Materialize all runs the study.")
    quiet = ["--log-level", "warning", "--code-server-log-level", "warning"]
    sys.argv = ["dagster", "dev", "--workspace", str(_WORKSPACE), "--host", "127.0.0.1", "--port", str(port), *quiet]
    runpy.run_module("dagster", run_name="__main__")


def _reload_after_edits(file: Path, port: int) -> None:
    """A file with a mistake is not loaded, so that the graph stays and its checks can name the mistake.

    The study also changes when its labels are found in the corpus, and that gains one.
    """
    loaded = file.stat().st_mtime_ns, deployed_study(offline=True).study
    while True:
        time.sleep(5)
        with suppress(OSError, CapprovError, DagsterGraphQLClientError):
            if (now := (file.stat().st_mtime_ns, deployed_study(offline=True).study)) != loaded:
                DagsterGraphQLClient("127.0.0.1", port).reload_repository_location("capprov")
                loaded = now
