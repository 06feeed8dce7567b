"""A study as a notebook and the command line use it. Slow libraries load in the method that needs them."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from numbers import Integral
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import ValidationError

from capprov import stages
from capprov.exports.destinations import require_apart_from_inputs
from capprov.exports.selection import Selection, select_records
from capprov.files.writing import table_file
from capprov.graph import pipeline
from capprov.messages import CapprovError, NotBuilt, suggest
from capprov.messages.advice import on_this_study
from capprov.operations.forecasting import Forecast, count_words, forecast_losses
from capprov.operations.freshness import reading
from capprov.operations.status import why_missing
from capprov.public.results import Comparison, Explanation, Mixture, Run, Scores, rows_of
from capprov.schemas.requests import ASKED, NEW_SCORES
from capprov.stages.analysis.comparison import compare_studies, contrast_benchmarks
from capprov.stages.mixing import MapMixer, WordMixer
from capprov.study.base import KeyMistake
from capprov.study.loading import StudySource
from capprov.study.mixing import MixtureSettings

_MOST_ASKED = 1000


def open_study(study: StudySource | None = None, root: str | Path | None = None) -> "Pipeline":
    """Opens a study file, a dict of the same keys, or the built-in example.

    `root` is the store. Its default is CAPPROV_ROOT, or else ./.capprov.
    """
    opened = stages.open_study(study, root)
    return Pipeline(opened.study, opened.store, opened.known_stages, opened.file, opened.refusal)


class Pipeline(pipeline.Pipeline):
    """Make one with `capprov.open_study`. A method that gives results warns if their inputs have changed since."""

    def run(self, until: str | None = None) -> Run:
        """Builds everything that is missing, or only what `until` needs. The result shows the verdicts."""
        return Run(super().run(until))

    def table_files(self, table: str) -> list[Path]:
        with reading(self, [self.owner(table)]):
            return super().table_files(table)

    def table(self, table: str, columns: list[str] | None = None) -> pa.Table:
        with reading(self, [self.owner(table)]):
            return super().table(table, columns)

    def chart(self, benchmark: str) -> Any:
        """The benchmark's map, pooled where it can be."""
        from capprov.report.heatmaps import bin_heatmap

        with self._needing_results():
            rows = rows_of(self.table("bin_matrices"), benchmark)
        pooled = any(row.get("pooled_zscore") is not None for row in rows)
        return bin_heatmap(self.study.taxonomy, rows, *(("pooled_zscore", "pooled z") if pooled else ("zscore", "z")))

    def mix(
        self,
        targets: str | Sequence[str] | Mapping[str, float],
        tokens: int | float | str,
        max_repeats: float = 4,
        protect: str | Sequence[str] = (),
        by: str = "bin",
        training: str | None = None,
    ) -> Mixture:
        """Token shares of bins, topics or formats that serve the targets, or avoid those of negative weight.

        `training` is `continued`, by the maps of the study's model, or `new`, for which it builds the word counts.
        """
        limits = {"tokens": tokens, "max_repeats": max_repeats, "protect": protect}
        try:
            settings = MixtureSettings.model_validate({"targets": targets, **limits, "by": by, "training": training})
            settings = settings.with_training(self.study.model is not None)
            settings.check_names(self.study.query_sets)
        except ValidationError as error:
            problem = error.errors()[0]
            place, cause = " ".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
            raise CapprovError(f"{place}: {cause}") from None
        except KeyMistake as error:
            raise CapprovError(str(error)) from None
        if is_new := settings.training == "new":
            count_words(self)
        with self._needing_results([] if is_new else None):
            return Mixture(self, WordMixer(self) if is_new else MapMixer(self), settings)

    def mixture(self, name: str) -> Mixture:
        """The mixture that the study's `mixtures` section has under this name."""
        if name not in (named := self.study.mixtures):
            hint = suggest(name, named) if named else "It has no `mixtures` section."
            raise CapprovError(f"this study has no mixture {name!r}. {hint}")
        return self.mix(**vars(named[name]))

    def forecast(self, mixtures: Any, runs: Any = None, encoding: str | None = None) -> Forecast:
        """Each benchmark's loss for a new model under each mixture. It builds what it needs, and takes no gradient.

        Each table is a file, a DataFrame or an Arrow table with a column `run`. The other columns of `mixtures` are
        regions, and those of `runs` are benchmarks.
        """
        return forecast_losses(self, mixtures, runs, encoding)

    def score(
        self, files: Any, out: str | Path | None = None, text_field: str | None = None, id_field: str | None = None
    ) -> Scores:
        """Scores other documents. With `out`, rows go to that file.

        Each file, folder or glob is a data set. So is a list of texts, chats or dicts, a DataFrame or a Dataset.
        """
        from capprov.operations.new_documents import data_sets_of, score_data_sets

        data_sets = data_sets_of(self, files, text_field)
        with self._needing_results():
            if out is None:
                parts = [NEW_SCORES.empty_table()]
                summary = score_data_sets(self, data_sets, parts.append, text_field, id_field)
                return Scores(pa.concat_tables(parts), summary)
            path = Path(out).expanduser()
            if os.path.realpath(path) in {os.path.realpath(file.path) for own in data_sets.values() for file in own}:
                raise CapprovError(f"{out} is among the files to score. Write the scores elsewhere.")
            require_apart_from_inputs(self, [path])
            with table_file(path, NEW_SCORES) as write:
                return Scores(None, score_data_sets(self, data_sets, write, text_field, id_field))

    def ask(
        self,
        examples: Any = None,
        prompt: str | None = None,
        completion: str | None = None,
        top: int = 10,
        encoding: str | None = None,
        on_estimate: Callable[[pa.Table], None] = lambda table: None,
    ) -> pa.Table:
        """The sampled documents that most support the examples, each with its region and its strongest passage.

        Examples are a file or data in memory, or one prompt and completion. `on_estimate` gets the index's own list,
        which comes sooner.
        """
        from capprov.operations.given_queries import example_rows

        if not (isinstance(top, Integral) and 1 <= top <= _MOST_ASKED):
            raise CapprovError(f"top: give a whole number from 1 to {_MOST_ASKED:,}. `select` ranks all documents.")
        rows = example_rows(examples, prompt, completion, encoding)
        with self._needing_results(["shard_scores"]):
            from capprov.operations.asking import Question

            question = Question(self, rows, int(top))
            on_estimate(pa.Table.from_pylist(question.estimated(), ASKED))
            return pa.Table.from_pylist(question.exact(), ASKED)

    def select(
        self, target: str, out: str | Path, keep: float | str | None = None, drop: float | str | None = None
    ) -> Selection:
        """Writes the corpus's records to the new folder `out`: only the target's top documents, or all but those.

        `keep` or `drop` is a count, or a share such as "5%".
        """
        with self._needing_results():
            return select_records(self, target, keep, drop, Path(out).expanduser())

    def explain(self, doc_id: str, benchmark: str | None = None) -> Explanation:
        """Splits a sampled document's score among its tokens, passages and the benchmark's queries."""
        from capprov.operations.explaining import explain_document

        with self._needing_results():
            return Explanation(explain_document(self, str(doc_id), benchmark), self)

    def compare(self, other: "Pipeline | StudySource") -> Comparison:
        """What moved from this study to another of the same sample. A study file is opened on this one's store."""
        other = open_study(other, self.store.files.url) if isinstance(other, str | Path | Mapping) else other
        with reading(self), reading(other):
            for side in (self, other):
                with side._needing_results():
                    side.table_files("bin_matrices")
            settings = self.study.analysis
            return Comparison(*compare_studies(self, other, settings.draws, settings.seed), self.study.taxonomy)

    def contrasts(self, draws: int = 10_000, seed: int = 0) -> dict[str, Any]:
        """How its benchmarks' maps differ from each other, as `capprov compare STUDY --json` prints it."""
        with self._needing_results():
            self.table_files("bin_matrices")
            return contrast_benchmarks(self, draws, seed)

    def plan(self, hours: float | None = None, tflops: float | None = None, h100: bool = False) -> dict[str, Any]:
        """A table of `stages`, and `notes`. With `hours`, also the `docs_per_bin` that fits and its `reliability`."""
        from capprov.planning.costs import fit_budget, plan_study

        with reading(self, []):  # a plan gives no result
            plan = plan_study(self, tflops, None, h100)
            budget = {} if hours is None else asdict(fit_budget(self, plan, hours))
        stages = pa.Table.from_pylist([asdict(cost) for cost in (*plan.stages, plan.total)])
        reliability = {"reliability": pa.Table.from_pylist(budget["reliability"])} if budget else {}
        return {"stages": stages, "notes": plan.notes} | budget | reliability

    @contextmanager
    def _needing_results(self, stages: list[str] | None = None) -> Iterator[None]:
        with reading(self, stages):
            try:
                yield
            except NotBuilt as error:
                lack = f"the study {self.study.name!r} has no {error.stage} for its current settings"
                advice = on_this_study("`capprov run` builds it.", self.file, self.store.files.url)
                raise CapprovError(f"{lack} in {self.store.root}.{why_missing(self, error.stage)} {advice}") from None
