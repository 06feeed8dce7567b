"""SQL over a study's tables."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from capprov.files.database import connect
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, NotBuilt, suggest
from capprov.operations.freshness import reading
from capprov.operations.status import why_missing
from capprov.store import DamagedOutput

_CATALOG_WORDS = {"show", "describe", "information_schema", "duckdb_views", "duckdb_columns", "sqlite_master"}


def table_names(pipeline: Pipeline) -> list[str]:
    return list(dict.fromkeys(table for stage in pipeline.stages.values() for table in stage.tables))


def complete_tables(pipeline: Pipeline, names: list[str]) -> tuple[dict[str, list[Path]], dict[str, CapprovError]]:
    """The checked files of each table that has all its partitions, and why each of the others has not."""
    files, problems = {}, {}
    for name in names:
        try:
            files[name] = pipeline.table_files(name)
        except DamagedOutput:
            raise
        except CapprovError as error:
            problems[name] = error
    return files, problems


@contextmanager
def connection_for(pipeline: Pipeline, sql: str) -> Iterator[duckdb.DuckDBPyConnection]:
    """A connection to run `sql` on. Only the tables that it may use are fetched and checked."""
    names, words = table_names(pipeline), set(re.findall(r"\w+", sql.lower()))
    named = [name for name in names if name in words]
    lists_tables = "tables" in words or (words & _CATALOG_WORDS and not named)
    with reading(pipeline, map(pipeline.owner, named)):
        files, problems = complete_tables(pipeline, names if lists_tables else named)
        empty = {name: pipeline.table(name) for name, paths in files.items() if not paths}
    with connect({name: paths for name, paths in files.items() if paths}) as db:
        for name, table in empty.items():
            db.register(name, table)
        try:
            yield db
        except duckdb.Error as error:
            unknown = re.search(r'Table with name "?(\w+)"? does not exist', str(error))
            raise CapprovError(_explain(pipeline, unknown[1].lower(), problems) if unknown else str(error)) from None


def _explain(pipeline: Pipeline, table: str, problems: dict[str, CapprovError]) -> str:
    problem, names = problems.get(table), table_names(pipeline)
    if table.startswith("unlearning_") and not pipeline.study.unlearning:
        return f"this study has no table {table!r}, since it has no `unlearning` section."
    if table not in names:
        return f"this study has no table {table!r}. {suggest(table, names)}"
    if problem is None:
        return f"write the name of the table {table} in full: only the tables that a query names are opened."
    if not isinstance(problem, NotBuilt):
        return f"the table {table} is not built: {problem}"
    lacking = problem.stage if problem.key is None else f"{problem.stage}[{problem.key}]"
    return (
        f"the table {table} is not built for the current settings of the study {pipeline.study.name!r}: {lacking} is "
        f"missing from {pipeline.store.root}.{why_missing(pipeline, problem.stage)} `capprov run` builds it."
    )
