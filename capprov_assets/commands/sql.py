"""`capprov sql`."""

import shutil
import sys
from typing import Annotated

import typer

from capprov import CapprovError, open_study
from capprov_assets.commands.options import RootOption, StudyArgument

_MOST_ROWS_SHOWN = 1000


def sql(
    query: Annotated[str, typer.Option(metavar="SQL", help="A DuckDB query. `SHOW TABLES` lists the tables.")],
    study: StudyArgument = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print all rows as CSV.")] = False,
    root: RootOption = None,
) -> None:
    """Query a study's finished tables."""
    from capprov.files.writing import CsvWriter
    from capprov.operations.sql import connection_for

    with connection_for(open_study(study, root), query) as db:
        if not db.extract_statements(query):
            raise CapprovError("--query is empty. `SHOW TABLES` lists the tables.")
        if not as_csv:
            if (table := db.sql(query)) is not None:
                table.show(max_rows=_MOST_ROWS_SHOWN, max_width=shutil.get_terminal_size((10_000, 0)).columns)
            return
        result = db.execute(query)
        columns = [column[0] for column in result.description or ()]
        rows = result.fetchmany(10_000)  # before the header, so that a query that fails prints nothing
        writer = CsvWriter(sys.stdout, columns)
        while rows:
            writer.add(rows)
            rows = result.fetchmany(10_000)
