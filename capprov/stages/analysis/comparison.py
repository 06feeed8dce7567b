"""Comparing the maps of studies: for `capprov compare`, and as a stage for the report."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa

from capprov.analysis.compare import compare_maps, movement
from capprov.analysis.contrasts import delta_noise
from capprov.analysis.noise import noisy_map
from capprov.files.database import connect
from capprov.graph import STUDY, Facts, Recipe, Setting, Stage, Uses, stands_for
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, NotBuilt, first_few, tracked
from capprov.schemas import table, text
from capprov.schemas.requests import MOVEMENT
from capprov.stages import study_on
from capprov.stages.analysis.matrices import BinMatrices, MapEvidence
from capprov.stages.evaluation.items import query_set_key
from capprov.study.base import Settings

_SHARED = """
    SELECT count(*), count(b.doc_id) FROM a LEFT JOIN b USING (doc_id, "sample") WHERE "sample" = 'working_set'
"""
_BESIDE_THE_MAPS = {
    "name", "model", "evaluation", "analysis", "report", "unlearning", "mixtures", "compute", "schedule", "example",
    "benchmarks", "probes", "queries", "corpus.paths", "corpus.files_per_batch", "labels.taxonomy", "sample.wave_size",
    "attribution.engine", "attribution.keep_index", "attribution.top_k", "attribution.query_top_k",
    "attribution.batch_tokens", "attribution.checkpoint_seconds", "attribution.preconditioner.docs_per_partition",
}  # fmt: skip
"""Two studies may differ in these keys without a note: they change no map, or their results are compared instead."""


def contrast_benchmarks(pipeline: Pipeline, draws: int, seed: int) -> dict[str, Any]:
    """How one study's benchmarks differ, as `capprov compare` prints it, with tests against the study's noise."""
    evidence, analysis = MapEvidence(pipeline), pipeline.study.analysis
    maps = {name: z for name, z in evidence.column("zscore").items() if name in pipeline.study.benchmarks}
    if not (maps := {name: z for name, z in maps.items() if np.isfinite(z).any()}):
        raise CapprovError(f"the study {pipeline.study.name!r} has no map with two bins of different scores")
    whole = {name: evidence.splits.of(name, keep_all=True) for name in maps}
    noisy = {name: noisy_map(one, analysis.draws, analysis.seed, name).standardized() for name, one in whole.items()}
    tests = delta_noise(noisy, evidence.bins[next(iter(whole.values())).filled])
    return compare_maps(maps, evidence.bins, tests, draws, seed)


def compare_studies(first: Pipeline, second: Pipeline, draws: int, seed: int) -> tuple[pa.Table, list[str]]:
    """How far each region moved between two studies' maps of one name, and notes on what differs besides the model."""
    if first.study.taxonomy.bins != second.study.taxonomy.bins:
        raise CapprovError("the two studies have different topics or formats, so their maps have no common bins")
    own, other = first.study.query_sets, second.study.query_sets
    if not (names := [name for name in own if name in other]):
        raise CapprovError("the two studies have no benchmark or probe of the same name")
    sides, rows = [MapEvidence(first), MapEvidence(second)], []
    for name in tracked("Comparing", names, "maps"):
        before, after = (side.splits.of(name) for side in sides)
        try:
            found = movement(before, after, sides[0].bins, draws, seed)
            rows += [{"benchmark": name, **row} for row in found]
        except CapprovError as error:
            raise CapprovError(f"{name}: {error}") from None
    return pa.Table.from_pylist(rows, MOVEMENT), list(_other_differences(first, second, names))


def _other_differences(first: Pipeline, second: Pipeline, names: list[str]) -> Iterator[str]:
    def digests(name: str) -> set[object]:
        return {one.output("benchmark_results", query_set_key(name)).facts["queries_digest"] for one in (first, second)}

    with connect({"a": first.table_files("sampling_plan"), "b": second.table_files("sampling_plan")}) as db:
        [(documents, shared)] = db.execute(_SHARED).fetchall()
    differing = dict(_differing_keys(first.study, second.study))
    for name in names:
        styles = (one.study.query_sets[name].queries for one in (first, second))
        differing |= dict(_differing_keys(*styles, prefix="queries."))
    sampling = [differing.pop(key) for key in list(differing) if key.startswith("sample.") and shared < documents]
    if differing:
        clauses = "; ".join(differing.values())
        yield f"The studies' settings differ, so a move may come from them and not from the model: {clauses}."
    if alone := sorted(first.study.query_sets.keys() ^ second.study.query_sets.keys()):
        yield f"In one study only, so not compared: {first_few(alone)}."
    if changed := [name for name in names if len(digests(name)) > 1]:
        yield f"The queries differ between the studies, so a move may come from them: {first_few(changed)}."
    if shared < documents:
        yield (
            f"The samples share only {shared:,} of {documents:,} documents, so less of their noise cancels, and a move "
            f"may come from the corpus.{''.join(f' {text}.' for text in sampling)}"
        )


def _differing_keys(first: Settings, second: Settings, *, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each key whose value differs between two sections of settings, with a clause that gives both values."""
    for name in type(first).model_fields:
        key, values = prefix + name, [getattr(side, name) for side in (first, second)]
        if key in _BESIDE_THE_MAPS or values[0] == values[1]:
            continue
        if all(isinstance(value, Settings) for value in values):
            yield from _differing_keys(*values, prefix=f"{key}.")
        else:
            before, after = (
                "set" if isinstance(one, Settings) else json.dumps(one, default=str, ensure_ascii=False)
                for one in values
            )
            yield key, f"{key} is {before} in the first and {after} in the second"


class Comparison(Stage):
    """How the maps differ from another study's.

    One row for each benchmark and each bin, topic and format: how far its score has moved from that in another study
    of the same documents, and whether noise could explain the move.
    """

    name = "comparison"
    version = 2
    tables = {
        name: table(text("other", "The name of the study that is the first here. This one is the second."), *MOVEMENT),
        "comparison_notes": table(text("note", "What differs between the studies besides the model.")),
    }
    only_if = STUDY.report.compare_with

    evidence = Uses(MapEvidence)
    file = Setting(STUDY.report.compare_with)
    draws = Setting(STUDY.analysis.draws)
    seed = Setting(STUDY.analysis.seed)

    def other_study(self) -> Pipeline:
        try:
            return study_on(self.store, self.file)
        except CapprovError as error:
            raise CapprovError(f"report.compare_with: {error}") from None

    @stands_for(file)
    def _its_maps(self) -> Recipe:
        other = self.other_study()
        with suppress(NotBuilt):
            if (maps := other.output(BinMatrices.name)).exists:
                return {"other": other.study.name, "other_maps": maps}
        raise CapprovError(f"report.compare_with: this store has no maps of {self.file}. Run that study first.")

    def build(self, out: Path) -> Facts:
        other = self.other_study()
        try:
            moves, notes = compare_studies(other, cast(Pipeline, self._graph), self.draws, self.seed)
        except CapprovError as error:
            cause = str(error).removesuffix(".")
            raise CapprovError(f"report.compare_with: {cause}. For a report of this study alone, remove it.") from None
        rows = [row | {"other": other.study.name} for row in moves.to_pylist()]
        self.write_tables(out, comparison=rows, comparison_notes=[{"note": note} for note in notes])
        return {"moved": sum(row["moved"] for row in rows)}
