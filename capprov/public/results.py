"""What a study's methods return: Arrow tables, and an Altair chart of them."""

import json
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

import pyarrow as pa

from capprov.exports.destinations import require_apart_from_inputs
from capprov.exports.mixtures import MixtureExport
from capprov.files.writing import write_text
from capprov.graph.graph import Built
from capprov.graph.pipeline import Pipeline
from capprov.messages import CapprovError, suggest
from capprov.operations.freshness import reading
from capprov.schemas import Row
from capprov.schemas.requests import EFFECTS, PASSAGE_PARTS, QUERY_SCORES, TOKEN_PARTS, WEIGHTS
from capprov.stages.mixing import Mixer
from capprov.stages.report import Report
from capprov.study.mixing import MixtureSettings
from capprov.study.taxonomy import Taxonomy


class Run(list[Built]):
    """The outputs that a run built or reused."""

    def __repr__(self) -> str:
        if report := next((built.output for built in self if built.output.stage == Report.name), None):
            return report.file("summary.txt").read_text(encoding="utf-8")
        reused = sum(built.reused for built in self)
        return f"Outputs built: {len(self) - reused:,}. Reused: {reused:,}."

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{escape(repr(self))}</pre>'


class Mixture:
    """`general_loss` is for a new model: how much the forecast loss on the whole corpus rises, in nats a word."""

    def __init__(self, pipeline: Pipeline, mixer: Mixer, settings: MixtureSettings) -> None:
        self._pipeline, self._mixer, self._made = pipeline, mixer, mixer.mixture(settings)
        self.settings, self.notes, self.general_loss = settings, self._made.notes, self._made.choice.general_loss
        self.weights = pa.Table.from_pylist(self._made.weights, WEIGHTS)
        self.effects = pa.Table.from_pylist(self._made.effects, EFFECTS)

    def export(
        self,
        format: str = "csv",
        documents: str | Path | None = None,
        sequence_length: int | None = None,
        out: str | Path | None = None,
    ) -> str:
        """The mixture as a trainer reads it, which also goes to the file `out`.

        With `documents`, a new folder, it writes the training data there. The default `sequence_length` is 4,096.
        """
        folder, file = (Path(path).expanduser() if path else None for path in (documents, out))
        with reading(self._pipeline, []):  # `mix` has already said whether the inputs have changed
            return MixtureExport(self._pipeline, self._mixer, self._made, format, sequence_length).text(folder, file)

    def _repr_html_(self) -> str:
        return "".join(f"<p>{escape(note)}</p>" for note in self.notes) + str(self.weights.to_pandas()._repr_html_())

    def chart(self) -> Any:
        from capprov.report.mixtures import mixture_chart

        return mixture_chart(self._pipeline.study.taxonomy, self.weights.to_pylist())


@dataclass(frozen=True)
class Scores:
    documents: pa.Table | None
    """None if they went to a file."""
    summary: pa.Table

    def chart(self) -> Any:
        from capprov.report.plots import interval_panels

        rows = [
            {"label": row["data_set"], "panel": row["benchmark"], "value": row["mean_score"]}
            | {"low": row["low"], "high": row["high"]}
            for row in self.summary.to_pylist()
        ]
        return interval_panels(rows, "mean score").resolve_scale(x="independent")


class Explanation:
    def __init__(self, found: Row, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._found, self.score, self.percentile = found, found["score"], found["percentile"]
        self.tokens = pa.Table.from_pylist(found["tokens"], TOKEN_PARTS)
        self.passages = pa.Table.from_pylist(found["passages"], PASSAGE_PARTS)
        self.queries = pa.Table.from_pylist(found["queries"], QUERY_SCORES)

    def chart(self) -> Any:
        from capprov.report.explanation import explanation_chart

        return explanation_chart(self._found)

    def __str__(self) -> str:
        from capprov.report.explanation import explanation_text

        return explanation_text(self._found)

    def _repr_html_(self) -> str:
        from capprov.report.explanation import explanation_html

        return explanation_html(self._found)

    def to_json(self) -> str:
        return json.dumps(self._found, indent=1) + "\n"

    def save(self, path: str | Path) -> None:
        """As HTML or JSON, by the file's ending."""
        path = explanation_path(self._pipeline, path)
        head = '<!doctype html>\n<meta charset="utf-8">\n<meta name="viewport" content="width=device-width">\n'
        page = f"{head}<title>capprov explain</title>\n{self._repr_html_()}\n"
        write_text(path, self.to_json() if path.suffix.lower() == ".json" else page)


def explanation_path(pipeline: Pipeline, path: str | Path) -> Path:
    if Path(path).suffix.lower() not in (".html", ".htm", ".json"):
        raise CapprovError(f"{path}: name a file that ends in .html or .json")
    require_apart_from_inputs(pipeline, [path := Path(path).expanduser()])
    return path


@dataclass(frozen=True)
class Comparison:
    regions: pa.Table
    notes: list[str]
    _taxonomy: Taxonomy = field(repr=False)

    @property
    def moved(self) -> pa.Table:
        return self.regions.filter(self.regions["moved"])

    def chart(self, benchmark: str) -> Any:
        """The second map less the first. Bins that moved by more than noise are in full colour."""
        from capprov.report.comparison import movement_chart

        return movement_chart(self._taxonomy, rows_of(self.regions, benchmark))


def rows_of(table: pa.Table, benchmark: str) -> list[Row]:
    if benchmark not in (names := table["benchmark"].unique().to_pylist()):
        raise CapprovError(f"there is no benchmark or probe {benchmark!r}. {suggest(benchmark, names)}")
    return [row for row in table.to_pylist() if row["benchmark"] == benchmark]
