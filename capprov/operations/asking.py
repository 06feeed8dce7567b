"""The documents that most support some examples. The index finds candidates, which are then scored again."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import itemgetter

import numpy as np
from torch import Tensor

from capprov.attribution.index import index_vectors
from capprov.attribution.passages import passage_rows, token_parts, token_rows
from capprov.attribution.passes import Queries, mean_vector, read_parts
from capprov.attribution.scoring import Extremes, dots
from capprov.evaluation.readers import sources
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, console, tracked
from capprov.messages.secrets import masked
from capprov.models.loading import device, load_tokenizer
from capprov.models.tokens import Example
from capprov.operations.given_queries import given_queries
from capprov.schemas import Row
from capprov.schemas.corpus import DOCUMENTS_FILE, stored_documents
from capprov.stages.attribution.documents import INDEX_FOLDER, ScoredShards
from capprov.stages.attribution.exact import CANDIDATES, exact_parts
from capprov.stages.attribution.kronecker import WhitenedSketch
from capprov.stages.attribution.texts import TextScoring
from capprov.stages.evaluation.results import following_documents
from capprov.stages.models import pinned_model
from capprov.store import Output
from capprov.study.benchmarks import QueryStyle

_NAME = "the examples"
_SPARE = 500
"""Further documents that are read, since copies score alike and would fill the list."""


def search(shards: Sequence[Output], query: Tensor, count: int) -> list[tuple[int, int, float]]:
    """The documents of the highest estimated scores, the best first: each one's shard, its row there, and its score."""
    sizes = [shard.receipt["rows"]["shard_documents"] for shard in shards]
    best, starts = Extremes(1, count, 1, query.device), [0, *accumulate(sizes)]
    for at in tracked("Searching the index", range(len(shards)), "shards"):
        parts = read_parts(shards[at].folder(INDEX_FOLDER)) if shards[at].facts["documents"] else ()
        for rows, vectors in index_vectors(parts, query):
            best.add(dots(query[None], vectors).mean(-1), rows.to(query.device) + starts[at])
    found = best.documents[0].tolist()
    owners = (np.searchsorted(starts, found, "right") - 1).tolist()
    return [
        (at, one - starts[at], score) for at, one, score in zip(owners, found, best.scores[0].tolist(), strict=True)
    ]


class Question:
    """One search of the index for some examples. `estimated` and `exact` both give rows of `ASKED`."""

    def __init__(self, pipeline: Pipeline, examples: Sequence[sources.Row], top: int) -> None:
        self._scored, self._scoring, self._top = ScoredShards(pipeline), TextScoring(pipeline), top
        shards, asking = self._scored.shards.outputs, pipeline.study.queries
        if any(shard.facts["documents"] and not _has_index(shard) for shard in shards):
            raise CapprovError(
                "this study was scored without an index. Set attribution.keep_index: true and run it, which scores the "
                "documents again. `capprov plan` gives the index's size."
            )
        self._pin = pinned_model(self._scoring.pins, "documents" if asking.variant == "base" else "queries")
        style = following_documents(QueryStyle(chat_template=asking.chat_template), self._scoring.pins)
        style = style.model_copy(update={"objective": "text"}) if asking.objective == "text" else style
        limit = pipeline.study.attribution.query_token_limit
        self._queries: Queries = given_queries(_NAME, examples, True, style, load_tokenizer(self._pin), limit)
        sketch, metric = self._scoring.sketch, self._scoring.method.query_metric()
        self._vector = mean_vector(sketch.load_engine(self._pin), _NAME, self._queries, metric).to(device())
        found = sorted(self._read(search(shards, self._vector, CANDIDATES * top + _SPARE)), key=_by_score)
        distinct = {row["text"]: row for row in reversed(found)}.values()
        self._candidates = sorted(distinct, key=_by_score)[: CANDIDATES * top]
        scored, whole = sum(shard.facts["documents"] for shard in shards), pipeline.output("dedup_manifest")
        if scored < (documents := whole.receipt["rows"]["dedup_manifest"]):
            console.print(f"The search covers the {scored:,} documents that were scored, of {documents:,}.")

    def _read(self, found: list[tuple[int, int, float]]) -> Iterator[Row]:
        shards = self._scored.texts
        for at in sorted({at for at, *_ in found}):
            shard, scores = shards[at], {row: score for own, row, score in found if own == at}
            listed = shard.table("working_set").take(sorted(scores)).to_pylist()
            documents = stored_documents(shard.file(DOCUMENTS_FILE), scores)
            for row, labels, document in zip(sorted(scores), listed, documents, strict=True):
                yield labels | {"score": scores[row], "text": document["text"]}

    def _leading(self, rows: list[Row]) -> list[Row]:
        ranked = sorted(rows, key=_by_score)[: self._top]
        return [row | {"place": place, "doc_id": masked(row["doc_id"])} for place, row in enumerate(ranked, 1)]

    def estimated(self) -> list[Row]:
        """By the index alone, and so without passages."""
        return self._leading(self._candidates)

    def exact(self) -> list[Row]:
        reader, ids = self._scoring.reader(), [row["doc_id"] for row in self._candidates]
        examples = dict(zip(ids, reader.examples(ids, [row["text"] for row in self._candidates]), strict=True))
        rows = []
        for row, example, parts in zip(self._candidates, examples.values(), self._parts(examples), strict=True):
            tokens = list(token_rows(row["text"], reader.token_bounds(row["text"], example), parts[: len(example.ids)]))
            strongest = max(passage_rows(tokens), key=itemgetter("part"))
            rows.append(row | {"score": sum(parts), "passage": strongest["text"].strip(), "part": strongest["part"]})
        return self._leading(rows)

    def _parts(self, examples: dict[str, Example]) -> list[list[float]]:
        """Each token's part of its document's score. The paper's method has no score without its sketch."""
        sketch, method = self._scoring.sketch, self._scoring.method
        if isinstance(sketch, WhitenedSketch):
            pins = self._pin, self._scoring.pin
            return exact_parts(sketch, method, pins, _NAME, self._queries, examples)[0].tolist()
        engine, metric = self._scoring.engine(), method.metric(device().type)
        return [token_parts(engine, metric, self._vector, example)[0].tolist() for example in examples.values()]


def _by_score(row: Row) -> tuple[float, str]:
    return -row["score"], row["doc_id"]


def _has_index(shard: Output) -> bool:
    return any(name.startswith(f"{INDEX_FOLDER}/") for name in shard.names)
