"""Each benchmark's loss under any mixtures, from the census and from the user's own training runs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse, stats

from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, first_few
from capprov.mixing.forecast import fitted_to_runs
from capprov.mixing.runs import FEWEST_RUNS, MOST_MIXTURES, MOST_RUNS, Mixtures, RunTable, read_losses, read_mixtures
from capprov.mixing.weights import Regions
from capprov.schemas import Row
from capprov.schemas.requests import FORECAST_FITS, FORECAST_LOSSES
from capprov.stages.corpus.statistics import CorpusStatistics
from capprov.stages.corpus.words import StoredCounts, WordCounts

_FEW_WORDS = 20_000


@dataclass(frozen=True)
class Forecast:
    losses: pa.Table
    fits: pa.Table
    """For each benchmark that the runs have: how well a run that is left out is predicted."""
    notes: list[str]


def count_words(pipeline: Pipeline) -> None:
    """Builds what a forecast or a mixture for a new model is made from."""
    for stage in (CorpusStatistics, WordCounts):
        pipeline.run(stage.name)


def forecast_losses(pipeline: Pipeline, mixtures: Any, runs: Any, encoding: str | None) -> Forecast:
    """The user's tables are read first, so that a mistake in them shows before any long work."""
    study = pipeline.study
    names = [name for name, own in study.query_sets.items() if not own.variant_of]
    asked = read_mixtures(RunTable.read(mixtures, "mixtures", MOST_MIXTURES, encoding), study.taxonomy)
    measured = {} if runs is None else read_losses(RunTable.read(runs, "runs", MOST_RUNS, encoding), asked.runs, names)
    for name, own in measured.items():
        if (count := np.isfinite(own).sum()) < FEWEST_RUNS:
            raise CapprovError(f"{name} has a loss for {count} runs, and learning from them takes {FEWEST_RUNS}")
    count_words(pipeline)
    counts = StoredCounts(pipeline.output(WordCounts.name))
    supply = pipeline.output(CorpusStatistics.name).table("corpus_supply").to_pylist()
    regions = Regions.of(study.taxonomy, asked.level, supply)
    positions = {label: at for at, label in enumerate(regions.labels)}
    columns = [positions.get(label, -1) for label in asked.regions]  # the last column is an empty region
    tokens = sparse.hstack([regions.tokens_by_bin, sparse.csr_array((study.taxonomy.size, 1), dtype=np.int64)], "csr")
    if not (words := (counts.words @ (tokens > 0))[columns]).any():
        raise CapprovError("the corpus has no words in any region of these mixtures")
    losses, fits = [], []
    for name in names:
        model = counts.model(name, tokens)
        forecast = replace(model, parts=model.parts[columns]).losses(asked.shares)
        own = measured.get(name, np.full(len(forecast), np.nan))
        if name in measured:
            unfitted, (forecast, left_out) = forecast, fitted_to_runs(asked.shares, forecast, own)
            fits.append({"benchmark": name, **_fit(own[np.isfinite(own)], unfitted[np.isfinite(own)], left_out)})
        losses += [
            {"run": run, "benchmark": name, "loss": loss, "measured": None if np.isnan(known) else known}
            for run, loss, known in zip(asked.runs, forecast.tolist(), own.tolist(), strict=True)
        ]
    tables = pa.Table.from_pylist(losses, FORECAST_LOSSES), pa.Table.from_pylist(fits, FORECAST_FITS)
    return Forecast(*tables, [*_notes(names, asked, words, measured), *counts.cautions(names)])


def _fit(measured: NDArray, unfitted: NDArray, left_out: NDArray) -> Row:
    def spearman(predicted: NDArray) -> float | None:
        return float(stats.spearmanr(predicted, measured).statistic) if np.ptp(predicted) and np.ptp(measured) else None

    error = float(np.sqrt(np.mean((left_out - measured) ** 2)))
    return {"runs": len(measured), "spearman": spearman(left_out), "error": error, "without_runs": spearman(unfitted)}


def _notes(benchmarks: list[str], asked: Mixtures, words: NDArray, measured: Mapping[str, NDArray]) -> Iterator[str]:
    if unfitted := [name for name in benchmarks if name not in measured]:
        which = f" of {first_few(unfitted)}, which the runs lack," if measured else ""
        yield f"The losses{which} come from word counts alone. They rank the mixtures, and are not a model's."
    if asked.rescaled:
        yield f"These runs' shares did not sum to 1 or 100, and were scaled to: {first_few(asked.rescaled)}."
    names, used = np.array(["-".join(filter(None, label)) for label in asked.regions]), asked.shares.any(0)
    if (empty := used & (words == 0)).any():
        runs, most = asked.shares[:, empty].any(1).sum(), asked.shares[:, empty].sum(1).max()
        yield (
            f"The corpus has no text of {first_few(names[empty].tolist())}, so that counts as the mean region. "
            f"Runs that have some: {runs:,}, with up to {most:.0%}."
        )
    if (small := used & (words > 0) & (words < _FEW_WORDS)).any():
        yield f"Under {_FEW_WORDS:,} words were counted of {first_few(names[small].tolist())}, so much is chance there."
