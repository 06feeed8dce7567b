"""The stage that gives each benchmark its verdict, and writes the page that backs it."""

import json
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import pyarrow as pa

from capprov.graph import STUDY, Facts, Input, Inputs, Reader, Recipe, Setting, Stage, Uses, stands_for
from capprov.messages import WiringError, suggest
from capprov.report.recipe import settings_text
from capprov.report.regions import taught_regions, weak_topics
from capprov.report.sections import ReportInputs
from capprov.schemas import BENCHMARK, Row, column, distinct, real, table, text
from capprov.schemas.unlearning import VERDICTS as UNLEARNING_VERDICTS
from capprov.stages.analysis.comparison import Comparison
from capprov.stages.analysis.matrices import BinMatrices, Captions
from capprov.stages.analysis.profiles import BinDocuments, Consensus, LexicalProfiles, RivalMaps, ScoreDistributions
from capprov.stages.analysis.trust import Contrasts, Correctness, Stability
from capprov.stages.analysis.waves import WaveReliability
from capprov.stages.attribution.controls import Controls
from capprov.stages.attribution.exact import ExactScores
from capprov.stages.attribution.left_out import LeftOut
from capprov.stages.attribution.texts import Passages
from capprov.stages.corpus.sampling import WorkingSetManifest
from capprov.stages.corpus.sources import SourceShards
from capprov.stages.corpus.statistics import BinEstimates, CorpusStatistics
from capprov.stages.evaluation.contamination import Contamination
from capprov.stages.evaluation.results import BenchmarkGate
from capprov.stages.mixing import Mixtures
from capprov.stages.models import ModelPins, ModelShapes
from capprov.stages.precision import PrecisionTrial
from capprov.stages.unlearning.baseline import UnlearningBaseline
from capprov.stages.unlearning.outcomes import UnlearningOutcomes
from capprov.store import fingerprint
from capprov.study import Study

REPORT_FILE, FIGURES_FILE = "report.html", "figures.json"
FINDINGS = table(
    text("section", "The part of the report that backs it."), text("finding", "A verdict, or a section's short answer.")
)
VERDICTS = table(
    BENCHMARK,
    text("level", "The finest level at which a supportive region is named: `bin`, `topic` or `format`; null for none."),
    column("regions", pa.list_(pa.string()), "Their names: bins, then topics, then formats, each the strongest first."),
    real("effect", "The first region's mean score, as a share of what one of the benchmark's items scores."),
    column("explained_by", pa.list_(pa.string()), "`words` and `template`, if that alone would give its lead."),
    text("trust", "`firm`; `tentative` if there is a stated doubt; `no_finding` if nothing is named."),
    text("unlearning", "`confirmed`, `not_confirmed`, `cannot_tell` or `not_run`."),
    text("text", "The whole verdict, with its reasons and what to do next."),
)


def report_inputs(study: Study, captions: Captions, readers: Iterable[Reader]) -> ReportInputs:
    """Gathers the tables from which figures and sentences are made. Those of a stage that is off have no rows."""
    owners = {name: reader for reader in readers for name in reader.stage.tables}

    @cache
    def read(name: str) -> list[Row]:
        if name == "unlearning_verdicts":
            return list(_unlearning_verdicts(inputs))
        if name not in owners:
            raise WiringError(f"the report has no input with the table {name!r}. {suggest(name, owners)}")
        return owners[name].rows(name)

    listing = owners["source_shards"].output.facts
    inputs = ReportInputs(study, study.taxonomy, read, captions.warnings, captions.notices, captions.partial, listing)
    return inputs


def _unlearning_verdicts(inputs: ReportInputs) -> Iterator[Row]:
    from capprov.unlearning.verdicts import Trial, unlearning_verdict

    for name in distinct(inputs.rows("unlearning_outcomes"), "benchmark"):
        (baseline,) = inputs.rows("unlearning_baseline", benchmark=name, subset=None)
        outcomes, tests = (inputs.rows(f"unlearning_{part}", benchmark=name) for part in ("outcomes", "paired_tests"))
        able = not inputs.rows("benchmark_gate", benchmark=name, above_chance=False)
        trial = Trial(outcomes, tests, inputs.rows("unlearning_perplexities"), baseline["items"], able)
        taught = taught_regions(inputs, name)
        regions = [(region.topic, region.format) for region in taught]
        yield unlearning_verdict(trial, regions, weak_topics(taught)) | {"benchmark": name}


class _Sources(Inputs):
    """Every stage whose tables the report reads."""

    captions = Uses(Captions)
    pins = Input(ModelPins)
    files = Input(SourceShards)
    manifest = Input(WorkingSetManifest)
    corpus = Input(CorpusStatistics)
    estimates = Input(BinEstimates, optional=True)
    gate = Input(BenchmarkGate)
    contamination = Input(Contamination)
    left_out = Input(LeftOut)
    maps = Input(BinMatrices)
    stability = Input(Stability)
    rivals = Input(RivalMaps)
    controls = Input(Controls, optional=True)
    contrasts = Input(Contrasts)
    correctness = Input(Correctness)
    consensus = Input(Consensus)
    lexical = Input(LexicalProfiles)
    distributions = Input(ScoreDistributions)
    documents = Input(BinDocuments, optional=True)
    unlearning = Input(UnlearningOutcomes, optional=True)
    baseline = Input(UnlearningBaseline, optional=True)
    passages = Input(Passages, optional=True)
    comparison = Input(Comparison, optional=True)
    exact = Input(ExactScores, optional=True)
    trial = Input(PrecisionTrial, optional=True)
    waves = Input(WaveReliability, optional=True)
    mixtures = Input(Mixtures, optional=True)

    def readers(self) -> list[Reader]:
        return [declared.read(self) for declared in self.declarations() if isinstance(declared, Input)]


class Report(Stage):
    """The verdicts, and the page that backs them.

    One row for each benchmark's verdict: what supports it, how far to trust that, and whether unlearning agreed. Also
    one offline HTML page that opens with them.
    """

    name = asset = "report"
    version = 10
    tables = {"verdicts": VERDICTS, "unlearning_verdicts": UNLEARNING_VERDICTS, "findings": FINDINGS}
    pages = (REPORT_FILE,)
    announces = True

    study = Setting(STUDY)
    sources = Uses(_Sources)

    @stands_for(study, sources)
    def _everything(self) -> Recipe:
        """The recipe lists all settings and earlier outputs, except those of observing stages, which hold paths."""
        assets = [
            [stage.name, str(stage.version), str(len(own)), fingerprint(own) if stage.partitions else own[0]]
            for stage, own in self.upstream_addresses()
            if not stage.observes and stage is not ModelShapes  # `preflight` has the same recipe, and stands for it
        ]
        return {"assets": assets, "settings": settings_text(self.study)}

    def build(self, out: Path) -> Facts:
        from capprov.report.page import build_sections, figure_specs, figures_of, render_page
        from capprov.report.style import standalone_caption
        from capprov.report.verdicts import verdict_of, verdicts_markdown, verdicts_text

        report = report_inputs(self.study, self.sources.captions, self.sources.readers())
        sections = build_sections(report, self._everything["assets"])
        verdicts = [verdict_of(report, name) for name in self.study.benchmarks]
        specs = figure_specs(report, sections)
        (out / REPORT_FILE).write_text(render_page(report, verdicts, sections, specs), encoding="utf-8")
        figures = [
            {"name": one.name, "caption": standalone_caption(report, one, specs[one.name]), "spec": specs[one.name]}
            for one in figures_of(sections)
        ]
        (out / FIGURES_FILE).write_text(json.dumps(figures))
        findings = [{"section": "maps", "finding": verdict.paragraph} for verdict in verdicts]
        findings += [{"section": section.name, "finding": one} for section in sections for one in section.findings]
        tested = report.rows("unlearning_verdicts")
        self.write_tables(out, verdicts=[one.row for one in verdicts], unlearning_verdicts=tested, findings=findings)
        (out / "summary.md").write_text(verdicts_markdown(verdicts, report.notices), encoding="utf-8")
        (out / "summary.txt").write_text(verdicts_text(report, verdicts), encoding="utf-8")
        return {"figures": len(specs), "megabytes": round((out / REPORT_FILE).stat().st_size / 1e6, 1)}
