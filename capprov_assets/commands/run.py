"""`capprov run`."""

from typing import Annotated

import typer

from capprov import CapprovError, open_study
from capprov.messages import console
from capprov.operations.summary import closing_words, problems
from capprov_assets.commands.options import RootOption, StudyArgument


def run(
    study: StudyArgument = None,
    root: RootOption = None,
    until: Annotated[str | None, typer.Option(metavar="ASSET", help="Build only this asset and what it needs.")] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="URL", help="Run the study of the deployment whose UI is at this address.")
    ] = None,
) -> None:
    """Run a study. Only what failed, is missing or is out of date is built."""
    if cluster:
        from capprov_assets.remote import run_remotely

        if study:
            raise CapprovError("--cluster runs the study that is deployed there, so it takes no STUDY")
        print(run_remotely(cluster, until))
        return
    pipeline = open_study(study, root)
    pipeline.order(until)
    if pipeline.study.example:
        console.print("This study is synthetic: its corpus, model and benchmarks are generated.")
    from capprov_assets.launchers import run_locally

    result = run_locally(pipeline, until)
    print(closing_words(pipeline, result), flush=True)
    if result.failures:
        raise CapprovError(problems(result))
