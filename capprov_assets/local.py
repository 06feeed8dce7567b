"""Running a study on this machine."""

from capprov import Pipeline
from capprov.progress import console
from capprov.storage import explaining_full_disk
from capprov.summary import Outcome
from capprov_assets.launchers import InProcess
from capprov_assets.walk import Walk
from capprov_resources.instance import fail_dead_runs, open_instance


def run_locally(run: Pipeline, until: str | None = None) -> Outcome:
    """Builds what is missing in this process, and records each run on the instance beside the store."""
    names = run.order(until)
    with explaining_full_disk(run.store.root), open_instance(run.store) as instance:
        fail_dead_runs(instance)
        return Walk(run, instance, InProcess(run, instance), console.print).go(names)
