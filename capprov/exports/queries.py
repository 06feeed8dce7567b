"""Each benchmark's and probe's queries as JSONL that Bergson reads."""

from pathlib import Path

import orjson

from capprov.files.storage import atomic_file
from capprov.graph import Reader
from capprov.graph.pipeline import Pipeline
from capprov.models.loading import load_tokenizer
from capprov.models.tokens import encode_query
from capprov.stages.evaluation.items import query_set_key
from capprov.stages.models import ModelPins, pinned_model

_NO_LOSS = -100


def export_queries(pipeline: Pipeline, out: Path) -> list[Path]:
    """Lines hold `input_ids` and `labels` too: given text alone, Bergson would put it through a chat template."""
    tables = {
        name: pipeline.output("benchmark_results", query_set_key(name)).table("benchmark_queries")
        for name in pipeline.study.query_sets
    }
    paths, pins, limit = [], Reader(pipeline, ModelPins), pipeline.study.attribution.query_token_limit
    for name, table in tables.items():
        tokenizer = load_tokenizer(pinned_model(pins, pipeline.study.query_sets[name].model_role))
        paths.append(out / f"queries_{query_set_key(name)}.jsonl")
        with atomic_file(paths[-1]) as temporary, temporary.open("wb") as file:
            for query in table.to_pylist():
                example = encode_query(tokenizer, query["prompt"], query["completion"], limit)
                labels = [_NO_LOSS] * example.first_label + example.ids[example.first_label :]
                tokens = {"input_ids": example.ids, "labels": labels, "length": len(example.ids)}
                file.write(orjson.dumps(query | tokens) + b"\n")
    return paths
