"""`capprov explain`."""

from pathlib import Path
from typing import Annotated

import typer

from capprov import CapprovError, open_study
from capprov.public.results import explanation_path
from capprov_assets.commands.options import RootOption, study_and_rest


def explain(
    arguments: Annotated[list[str], typer.Argument(metavar="[STUDY] DOC_ID", help="A document of the study's sample.")],
    benchmark: Annotated[str | None, typer.Option(metavar="NAME", help="A benchmark or probe.")] = None,
    out: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Also write it, as .html or .json. Repeat for both.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    root: RootOption = None,
) -> None:
    """Show which passages of a document carry its score, and which queries it helps most."""
    study, ids = (arguments[0], arguments[1:]) if len(arguments) > 1 else study_and_rest(arguments, "DOC_ID")
    if len(ids) > 1:
        raise CapprovError("give one study and one document id. Quote an id that holds spaces.")
    pipeline = open_study(study, root)
    paths = [explanation_path(pipeline, path) for path in out or ()]
    explanation = pipeline.explain(ids[0], benchmark)
    for path in paths:
        explanation.save(path)
    print(explanation.to_json().rstrip() if as_json else explanation)
