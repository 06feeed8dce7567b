"""`capprov select`."""

from pathlib import Path
from typing import Annotated

import typer

from capprov import open_study
from capprov.report.wording import count, listing
from capprov_assets.commands.options import RootOption, StudyArgument


def select(
    target: Annotated[str, typer.Option(metavar="NAME", help="A benchmark, behaviour or probe.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the records and left_out.csv.")],
    study: StudyArgument = None,
    keep: Annotated[str | None, typer.Option(metavar="N", help="Write only the top: a count, or 5%.")] = None,
    drop: Annotated[str | None, typer.Option(metavar="N", help="Write all but the top and their copies.")] = None,
    root: RootOption = None,
) -> None:
    """Keep or drop the documents that most support a target, and write the original records."""
    made = open_study(study, root).select(target, out, keep, drop)
    reasons = listing(f"{amount:,} as {reason}" for reason, amount in made.left_out.items())
    print(f"Wrote {count(made.written, 'record')} to {out}, ranked by {made.ranked_by}.")
    print(f"Left out: {reasons}. {out / made.table.name} lists them.")
