"""`capprov score`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from capprov import open_study
from capprov.report.wording import number, text_table, with_interval
from capprov_assets.commands.options import RootOption, study_and_rest


def score(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="[STUDY] FILES...", help="Each file, folder or quoted glob is summed up as a data set."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Ending in .csv or .parquet.")],
    text_field: Annotated[str | None, typer.Option(metavar="PATH", help="Default: that of the corpus.")] = None,
    id_field: Annotated[
        str | None, typer.Option(metavar="PATH", help="Default: that of the corpus, or else the hash of the text.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    root: RootOption = None,
) -> None:
    """Score documents that are not in the corpus against the study's benchmarks, and compare data sets."""
    from capprov.operations.new_documents import Pattern

    study, files = study_and_rest(arguments, "FILES")
    rows = open_study(study, root).score(list(map(Pattern, files)), out, text_field, id_field).summary.to_pylist()
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    header = ["", "documents", "too short", "mean score", "mean percentile", "lead over the first"]
    for name in dict.fromkeys(row["benchmark"] for row in rows):
        cells = [
            [
                row["data_set"],
                f"{row['documents']:,}",
                f"{row['too_short']:,}",
                with_interval(row["mean_score"], row["low"], row["high"], "+.3g"),
                number(row["mean_percentile"], ".1f"),
                with_interval(row["lead"], row["lead_low"], row["lead_high"], "+.3g"),
            ]
            for row in rows
            if row["benchmark"] == name
        ]
        width = len(header) - (len(cells) == 1)
        print(text_table(name, header[:width], [row[:width] for row in cells]), end="\n\n")
    print("Intervals are at 95%, over documents, queries and projections.")
