"""`capprov forecast`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from capprov import open_study
from capprov.files.writing import CsvWriter
from capprov.messages import console
from capprov.report.wording import number, signed, text_table
from capprov_assets.commands.options import EncodingOption, RootOption


def forecast(
    study: Annotated[Path, typer.Argument(metavar="STUDY", help="The study file. It needs no model.")],
    mixtures: Annotated[str, typer.Argument(metavar="MIXTURES.csv", help="A column `run`, and each region's shares.")],
    runs: Annotated[
        str | None, typer.Option(metavar="LOSSES.csv", help="Your own results: `run`, and each benchmark's loss.")
    ] = None,
    encoding: EncodingOption = None,
    root: RootOption = None,
) -> None:
    """Print each benchmark's loss for a new model under each mixture. It counts words, and takes no gradient."""
    made = open_study(study, root).forecast(mixtures, runs, encoding)
    CsvWriter(sys.stdout, made.losses.column_names).add_table(made.losses)
    cells = [
        [
            row["benchmark"],
            f"{row['runs']:,}",
            number(row["error"], ".3g"),
            *map(signed, (row["spearman"], row["without_runs"])),
        ]
        for row in made.fits.to_pylist()
    ]
    if cells:
        header = ["", "runs", "typical error", "Spearman", "from words alone"]
        console.print(text_table("How well each run is predicted when it is left out", header, cells))
    console.print(*made.notes, sep="\n")
