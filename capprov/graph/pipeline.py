"""Runs a study in this process, and reads its tables."""

from functools import cached_property, partial
from pathlib import Path

import pyarrow as pa

from capprov.files.storage import DiskFull
from capprov.graph.graph import Built, Graph
from capprov.graph.planner import Planner
from capprov.graph.stage import Reader, Stage
from capprov.graph.walk import Walk
from capprov.messages import CapprovError, console, suggest
from capprov.store import Output
from capprov.store.ledger import Ledger
from capprov.store.migration import earlier_output


class Pipeline(Graph):
    def run(self, until: str | None = None) -> list[Built]:
        """Builds everything that is missing, in this process and without Dagster.

        After a failure it builds all that does not depend on it, and then raises an error with each cause.
        """
        result = Walk(self).build(until)
        for error in result.errors.values():
            if isinstance(error, DiskFull):
                raise error
        planner = Planner(self)
        fatal = [one for one in result.failures if not self.stage(one.stage).partial or planner.unusable(one.stage)]
        if len({one.cause for one in fatal}) == 1 and fatal[0].stage in result.errors:
            raise result.errors[fatal[0].stage]
        if fatal:
            raise CapprovError("\n".join(map(str, fatal)))
        for failure in result.failures:
            console.print(f"warning: going on without {failure}")
        return [built for stage in result.outputs.values() for built in stage]

    def table_files(self, table: str) -> list[Path]:
        """The Parquet files of a table, over all partitions. Refuses if any partition is missing."""
        return self._reader_of(table).table_files(table)

    def table(self, table: str, columns: list[str] | None = None) -> pa.Table:
        """A whole table in memory. Give DuckDB the `table_files` of one that grows with the corpus."""
        return self._reader_of(table).table(table, columns)

    def owner(self, table: str) -> str:
        """The stage whose table it is."""
        owners = {own: name for name, stage in self.stages.items() for own in stage.tables}
        if table not in owners:
            raise CapprovError(f"this study has no table {table!r}. {suggest(table, owners)}")
        return owners[table]

    def _reader_of(self, table: str) -> Reader:
        graph = self.holding(name := self.owner(table))
        if graph is not self and any(table not in output.receipt["rows"] for output in graph.outputs(name)):
            graph = self  # that release had no such table
        return Reader(graph, self.stage(name), whole=True)

    def holding(self, name: str) -> Graph:
        """Itself, unless only an earlier release has built this stage: then the study as that release left it."""
        if _has_all(self, name):
            return self
        earlier = self.cached("earlier", partial(_Earlier, self.study, self.store, self.known_stages, self.file))
        if not _has_all(earlier, name):
            return self
        notice = "note: these are an earlier capprov's results, of the study as it was. `capprov run` renews them."
        self.cached("release notice", partial(console.print, notice))
        return earlier


class _Earlier(Graph):
    @cached_property
    def ledger(self) -> Ledger:
        return super().ledger.or_namesake()

    def _address(self, stage: Stage) -> Output:
        return earlier_output(self.ledger, stage.name, stage.key) or super()._address(stage)


def _has_all(graph: Graph, name: str) -> bool:
    try:
        return all(output.exists for output in graph.outputs(name))
    except CapprovError:
        return False
