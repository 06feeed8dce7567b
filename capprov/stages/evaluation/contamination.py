"""The stages that look for the benchmarks' questions in the sampled documents."""

from pathlib import Path

from pydantic import TypeAdapter

from capprov.evaluation.contamination import QueryFinder
from capprov.evaluation.items import Item
from capprov.evaluation.readers import read_items
from capprov.graph import Facts, Input, Inputs, Recipe, Stage, Uses, stands_for
from capprov.messages import progress
from capprov.schemas.corpus import DOCUMENTS_FILE, stored_documents
from capprov.schemas.evaluation import CONTAMINATION, UNDRAWN_ITEMS
from capprov.stages.corpus.texts import WorkingSet
from capprov.stages.evaluation.items import Benchmarks, query_set_key
from capprov.study import Study

_ITEMS_FILE = "items.json"
_ITEMS = TypeAdapter(dict[str, list[Item]])


class UndrawnItems(Stage):
    """The test items that a `limit` leaves out.

    One row for each such item. No gradient is taken of them, but they too must stay out of training data.
    """

    name = "undrawn_items"
    asset = "benchmarks"
    tables = {name: UNDRAWN_ITEMS}
    observes = True

    benchmarks = Uses(Benchmarks)

    @classmethod
    def enabled(cls, study: Study) -> bool:
        return any(own.is_test and own.limit for own in study.query_sets.values())

    @property
    def _limited(self) -> list[str]:
        return sorted(name for name, own in self.benchmarks.sets.items() if own.is_test and own.limit)

    @stands_for(benchmarks)
    def _sources(self) -> Recipe:
        return {"sources": [self.benchmarks.items.recipe(query_set_key(name)) for name in self._limited]}

    def build(self, out: Path) -> Facts:
        undrawn = {}
        for name in self._limited:
            drawn = {item.query_id for item in self.benchmarks[name].items}
            whole = read_items(self.benchmarks.sets[name].model_copy(update={"limit": None}))
            undrawn[name] = [item for item in whole.items if item.query_id not in drawn]
        (out / _ITEMS_FILE).write_bytes(_ITEMS.dump_json(undrawn))
        rows = [{"benchmark": name, **vars(item)} for name, items in undrawn.items() for item in items]
        self.write_tables(out, undrawn_items=rows)
        return {"items": len(rows)}


class SoughtItems(Inputs):
    """Lets a stage search texts for the items of all benchmarks and probes, except the examples of a behaviour."""

    benchmarks = Uses(Benchmarks)
    undrawn = Input(UndrawnItems, optional=True)

    @property
    def _tests(self) -> list[str]:
        return [name for name, own in self.benchmarks.sets.items() if own.is_test]

    @stands_for(benchmarks)
    def _items(self) -> Recipe:
        return {"items": [self.benchmarks.output(name) for name in self._tests]}

    def finder(self) -> QueryFinder:
        finder = QueryFinder()
        undrawn = _ITEMS.validate_json(self.undrawn.output.file(_ITEMS_FILE).read_bytes()) if self.undrawn.on else {}
        for name in self._tests:
            finder.add(name, *self.benchmarks[name].items, *undrawn.get(name, ()))
        return finder


class Contamination(Stage):
    """Sampled documents that quote a benchmark.

    One row for each pair of a sampled document and a benchmark's or probe's item whose text it holds.
    """

    name = "contamination"
    version = 2
    tables = {"contamination": CONTAMINATION}

    documents = Input(WorkingSet)
    items = Uses(SoughtItems)

    def build(self, out: Path) -> Facts:
        finder, shards, rows = self.items.finder(), self.documents.outputs, []
        total = sum(shard.receipt["rows"]["working_set"] for shard in shards)
        with progress("Looking for test items in the working set", total, "documents") as advance:
            for shard in shards:
                for document in stored_documents(shard.file(DOCUMENTS_FILE)):
                    rows += [{"doc_id": document["id"], **vars(match)} for match in finder.find(document["text"])]
                    advance(1)
        self.write_tables(out, contamination=rows)
        return {
            "flagged_documents": len({row["doc_id"] for row in rows}),
            "flagged_queries": len({(row["benchmark"], row["query_id"]) for row in rows}),
            "queries_too_short": finder.too_short,
        }
