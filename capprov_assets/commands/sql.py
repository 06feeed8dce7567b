"""`capprov sql`."""

import csv
import shutil
import sys
from typing import Annotated

import typer

from capprov import open_study
from capprov_assets.commands.options import RootOption, StudyArgument

_MOST_ROWS_SHOWN = 1000


def sql(
    query: Annotated[str, typer.Option(metavar="SQL", help="A DuckDB query. `SHOW TABLES` lists the tables.")],
    study: StudyArgument = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print all rows as CSV.")] = False,
    root: RootOption = None,
) -> None:
    """Query a study's finished tables."""
    from capprov import sql

    with sql.query(open_study(study, root), query) as result:
        if result is None:
            return
        if not as_csv:
            result.show(max_rows=_MOST_ROWS_SHOWN, max_width=shutil.get_terminal_size((10_000, 0)).columns)
            return
        rows = result.fetchmany(10_000)  # before the header, so that a query that fails prints nothing
        # With "\n" alone as the terminator, the csv module would leave a carriage return in a value unquoted.
        writer = csv.writer(_UnixLines(), lineterminator="\r\n")
        writer.writerow(result.columns)
        while rows:
            writer.writerows(rows)
            rows = result.fetchmany(10_000)


class _UnixLines:
    def write(self, row: str) -> None:
        sys.stdout.write(row.removesuffix("\r\n") + "\n")
