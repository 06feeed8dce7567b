"""`capprov run`."""

from typing import Annotated

import typer

from capprov import CapprovError, open_study
from capprov.files.storage import explaining_full_disk
from capprov.graph.pipeline import Pipeline, Walk, WalkResult
from capprov.messages import console, progress
from capprov.operations.summary import closing_words, print_stage, problems, tally
from capprov_assets.commands.options import RootOption, StudyArgument

_NO_MODEL = "The study has no `model`, so it has no maps. `capprov forecast` and `capprov mix` need none."


def run(
    study: StudyArgument = None,
    root: RootOption = None,
    until: Annotated[
        str | None, typer.Option(metavar="NAME", help="Build only this stage or asset and what it needs.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="URL", help="Run the study of the deployment whose UI is at this address.")
    ] = None,
) -> None:
    """Run a study. Only what failed, is missing or is out of date is built."""
    if cluster:
        from capprov_assets.remote import follow, launch

        if study:
            raise CapprovError("--cluster runs the study that is deployed there, so it takes no STUDY")
        print(follow(cluster, launch(cluster, "run_study", op_selection=[f"*{until}"] if until else None)))
        return
    pipeline = open_study(study, root)
    pipeline.order(until)
    if pipeline.study.example:
        console.print("This study is synthetic: its corpus, model and benchmarks are generated.")
    result = run_locally(pipeline, until)
    notes = [] if pipeline.study.model else [_NO_MODEL]
    print(tally(result), *notes, *closing_words(pipeline, result.complete), sep="\n", flush=True)
    if result.failures:
        raise CapprovError(problems(result))


def run_locally(pipeline: Pipeline, until: str | None = None) -> WalkResult:
    """Builds what is missing in this process, and tells the Dagster instance beside the store what is new."""
    with explaining_full_disk(pipeline.store.root):
        result = Walk(pipeline, listener=print_stage).build(until)
        if not result.failures and all(built.reused for own in result.outputs.values() for built in own):
            return result  # importing Dagster would take longer than all the rest, and the UI looks for itself
        with progress("Recording the run for the UI"):
            from capprov_assets.records import StudySurvey
            from capprov_resources.instance import open_instance

            with open_instance(pipeline.store) as instance:
                StudySurvey(pipeline, instance, look_at={failure.stage for failure in result.failures}).record()
    return result
