"""Arguments that several commands share. Give each the default None and pass both to `capprov.open_study`."""

from pathlib import Path
from typing import Annotated

import typer

from capprov.files.records.encodings import codec_name
from capprov.messages import CapprovError

StudyArgument = Annotated[
    Path | None, typer.Argument(metavar="[STUDY]", help="The study file. Default: the built-in synthetic example.")
]
RootOption = Annotated[
    str | None,
    typer.Option(metavar="DIR", envvar="CAPPROV_ROOT", help="The store: a folder or an s3:// URL. Default: ./.capprov"),
]
EncodingOption = Annotated[
    str | None,
    typer.Option(parser=codec_name, metavar="NAME", help="For files that are not Unicode, such as cp1251 or gbk."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def is_study_file(path: str) -> bool:
    return path.lower().endswith((".yaml", ".yml"))


def study_and_rest(arguments: list[str], rest: str | None) -> tuple[str | None, list[str]]:
    """For `[STUDY] REST...`. Without a study file it is the built-in example. Without a `rest`, none is needed."""
    if misplaced := next(filter(is_study_file, arguments[1:]), None):
        raise CapprovError(f"give the study first, and only one: {misplaced} comes after {arguments[0]}")
    if not is_study_file(arguments[0]):
        return None, arguments
    if len(arguments) == 1 and rest:
        raise CapprovError(f"give {rest} after the study")
    return arguments[0], arguments[1:]
