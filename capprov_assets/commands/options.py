"""Arguments that several commands share. Give each the default None and pass both to `capprov.open_study`."""

from pathlib import Path
from typing import Annotated

import typer

from capprov.files.records.encodings import codec_name

StudyArgument = Annotated[
    Path | None, typer.Argument(metavar="[STUDY]", help="The study file. Default: the built-in synthetic example.")
]
RootOption = Annotated[
    str | None,
    typer.Option(
        "--root",
        metavar="DIR",
        envvar="CAPPROV_ROOT",
        help="The store and the local Dagster instance: a folder or an s3:// URL. Default: ./.capprov",
    ),
]
EncodingOption = Annotated[
    str | None,
    typer.Option(parser=codec_name, metavar="NAME", help="Of the files that are not Unicode, such as cp1251 or gbk."),
]
