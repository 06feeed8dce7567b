"""Running a study on this machine."""

from capprov import Pipeline
from capprov.files.storage import explaining_full_disk
from capprov.messages.progress import console
from capprov.operations.summary import Outcome
from capprov_assets.launchers import InProcess
from capprov_assets.walk import Walk
from capprov_resources.instance import fail_dead_runs, open_instance


def run_locally(pipeline: Pipeline, until: str | None = None) -> Outcome:
    """Builds what is missing in this process, and records each run on the instance beside the store."""
    names = pipeline.order(until)
    with explaining_full_disk(pipeline.store.root), open_instance(pipeline.store) as instance:
        fail_dead_runs(instance)
        return Walk(pipeline, instance, InProcess(pipeline, instance), console.print).go(names)
