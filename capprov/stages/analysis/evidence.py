"""Each query set's scores, split along the sources of noise."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from capprov.graph.pipeline import Pipeline
from capprov.schemas.attribution import QUERY_BIN_ARRAYS
from capprov.stages.analysis import inputs

if TYPE_CHECKING:
    from capprov.analysis.noise import Evidence


def read_evidence(pipeline: Pipeline, names: Iterable[str]) -> Iterator[tuple[str, Evidence]]:
    """One query set at a time. A probe without document scores has its documents in two blocks, the halves."""
    from safetensors.numpy import load_file

    from capprov.analysis.noise import Evidence
    from capprov.analysis.resampling import Blocks, read_blocks

    blocks = pipeline.cached(
        "score_blocks", lambda: read_blocks(inputs.score_files(pipeline), pipeline.study.taxonomy.size)
    )
    outputs = inputs.query_set_outputs(pipeline, "query_bin_scores")
    for name in names:
        arrays = load_file(outputs[name].file(QUERY_BIN_ARRAYS))
        own = blocks.get(name) or Blocks.of_halves(arrays["halves"].astype(float), arrays["counts"])
        yield name, Evidence(own, arrays["queries"], arrays["projections"], arrays.get("cells"))
