"""`capprov export`."""

from pathlib import Path
from typing import Annotated

import typer

from capprov import exports, open_study
from capprov_assets.commands.options import RootOption, StudyArgument

_KINDS = "; ".join(f"{kind}: {one.description}" for kind, one in exports.EXPORTS.items())


def export(
    study: StudyArgument = None,
    what: Annotated[str, typer.Option(metavar="KIND", help=f"{_KINDS}.")] = "tables",
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write into.")] = Path("export"),
    root: RootOption = None,
) -> None:
    """Write a study's results as files for other tools, and print their paths."""
    for path in exports.export(open_study(study, root), what, out):
        print(path)
