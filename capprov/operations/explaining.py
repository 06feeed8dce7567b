"""Which passages of a document carry its score, and which queries it helps."""

from operator import itemgetter

import numpy as np

from capprov.files.database import connect
from capprov.graph import Reader
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, suggest
from capprov.messages.secrets import masked
from capprov.schemas import Row
from capprov.schemas.corpus import DOCUMENTS_FILE, stored_documents
from capprov.stages.analysis.matrices import Captions
from capprov.stages.attribution.gradients import QueryGradients, stored_gradients
from capprov.stages.attribution.texts import TextScoring
from capprov.stages.evaluation.items import query_set_key
from capprov.stages.evaluation.results import BenchmarkResults


def explain_document(pipeline: Pipeline, doc_id: str, benchmark: str | None) -> Row:
    """A sampled document, with rows of `TOKEN_PARTS`, `PASSAGE_PARTS` and `QUERY_SCORES`."""
    name, (labels, text) = _query_set(pipeline, benchmark), _sampled_document(pipeline, doc_id)
    from capprov.analysis.distributions import Percentiles
    from capprov.attribution.passages import passage_rows
    from capprov.attribution.scoring import dots

    scoring, key = TextScoring(pipeline), query_set_key(name)
    [example] = scoring.reader().examples([doc_id], [text])
    if not example.labelled:
        raise CapprovError(f"the document {doc_id!r} has fewer than two tokens, or none with loss, so it has no score")
    ranked = Percentiles(pipeline.table_files("document_scores"), name) if name in pipeline.study.benchmarks else None
    tokens, vector = scoring.split_score(name, text, example)
    asking, gradients = scoring.method.query_metric(vector.device.type), Reader(pipeline, QueryGradients)[key]
    ids, queries = gradients.table("gradient_queries")["query_id"].to_pylist(), []
    asked = {row["query_id"]: row for row in Reader(pipeline, BenchmarkResults, key).rows("benchmark_queries")}
    for rows, stored in stored_gradients(gradients):
        scores = dots(asking.vectors(stored.to(vector.device)), vector).mean((1, 2))
        for row, score in zip(rows.tolist(), scores.tolist(), strict=True):
            texts = {part: masked(asked[ids[row]][part]) for part in ("prompt", "completion")}
            queries.append({"query_id": ids[row], "score": score, **texts})
    score, captions = sum(token["part"] for token in tokens), Captions(pipeline)
    notes = [*captions.notices, *filter(None, [captions.warnings.get(name)])]
    before, after = tokens[0]["start"], len(text[tokens[-1]["end"] :].strip())
    if before or after:
        notes.append(
            f"Only {len(tokens):,} tokens are scored. {before:,} characters precede them, and {after:,} follow."
        )
    if example.labelled < len(tokens) - 2:
        notes.append(f"{example.labelled:,} tokens carry loss. The others have a part only as their context.")
    return {
        "doc_id": masked(doc_id),
        "benchmark": name,
        **labels,
        "score": score,
        "percentile": float(ranked(np.array(score))) if ranked else None,
        "notes": notes,
        "passages": list(passage_rows(tokens)),
        "tokens": tokens,
        "queries": sorted(queries, key=itemgetter("score"), reverse=True),
    }


def _query_set(pipeline: Pipeline, name: str | None) -> str:
    names = list(pipeline.study.query_sets)
    if name is None and len(pipeline.study.benchmarks) > 1:
        raise CapprovError(f"choose a --benchmark: {', '.join(names)}")
    if name is not None and name not in names:
        raise CapprovError(f"this study has no benchmark or probe {name!r}. {suggest(name, names)}")
    return name or names[0]


def _sampled_document(pipeline: Pipeline, doc_id: str) -> tuple[Row, str]:
    query = """SELECT partition, topic, format FROM plan WHERE "sample" = 'working_set' AND doc_id = ?"""
    with connect({"plan": pipeline.table_files("sampling_plan")}) as db:
        if not (found := db.execute(query, [doc_id]).fetchone()):
            raise CapprovError(f"the study's sample has no document {doc_id!r}. The table top_documents lists some.")
    shard = pipeline.output("working_set", found[0])
    line = shard.table("working_set", ["doc_id"])["doc_id"].to_pylist().index(doc_id)
    return {"topic": found[1], "format": found[2]}, next(stored_documents(shard.file(DOCUMENTS_FILE), {line}))["text"]
