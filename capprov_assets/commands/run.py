"""The commands that run a study and follow it."""

import os
import socket
from pathlib import Path
from typing import Annotated

import typer

from capprov import CapprovError, open_study
from capprov.files.storage import explaining_full_disk
from capprov.graph.pipeline import Pipeline, Walk, WalkResult
from capprov.messages import console, progress
from capprov.operations.status import study_status
from capprov.operations.summary import bracketed, closing_words, print_stage, problems, tally
from capprov.store.migration import ChangedDefaults
from capprov_assets.commands.options import RootOption, StudyArgument

_NO_MODEL = "The study has no `model`, so it has no maps. The commands forecast and mix need none."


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


def status(study: StudyArgument = None, root: RootOption = None) -> None:
    """Show each stage's done, failed and missing partitions, and what is out of date and why."""
    stages = study_status(pipeline := open_study(study, root))
    width = max(len(stage.name) for stage in stages)
    print(f"{'asset':{width}}  {'done':>6}  {'failed':>6}  {'missing':>7}")
    for stage in stages:
        missing = len(stage.missing) if stage.keys_known else "?"
        print(f"{stage.name:{width}}  {len(stage.done):6}  {len(stage.failed):6}  {missing:>7}")
    if notes := [f"{stage.name}{bracketed(keys)}: {note}" for stage in stages for note, keys in stage.notes.items()]:
        print("", *notes, sep="\n")
    if isinstance(pipeline.refusal, ChangedDefaults):
        print(f"\nA run stops at once: {pipeline.refusal}")


def ui(
    study: Annotated[
        Path | None,
        typer.Argument(metavar="[STUDY]", envvar="CAPPROV_STUDY", help="Default: the built-in synthetic example."),
    ] = None,
    root: RootOption = None,
    port: Annotated[int, typer.Option(min=1, max=65535)] = 3000,
) -> None:
    """Serve the Dagster UI and its daemon. It has no login, so it listens on this machine only."""
    pipeline = open_study(study, root)
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise CapprovError(f"cannot listen on port {port}: {cause}. Try another --port.") from None
    from capprov_assets.serving import serve

    serve(pipeline, port)
