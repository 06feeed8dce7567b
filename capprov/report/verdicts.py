"""Each map's answer: what supports it, how far to trust that, whether unlearning agreed, and what to do next."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from capprov.messages.advice import fitting_budget
from capprov.report.confounds import length_confound, template_share
from capprov.report.documents import culprits_table, documents_effect, documents_text, named_documents, partly_read
from capprov.report.forgetting import Ruling, ruling
from capprov.report.regions import (
    Region,
    by_level,
    effect_of,
    effect_text,
    explained_by,
    ranking_table,
    support_text,
    taught_regions,
    why_nothing_teaches,
)
from capprov.report.sections import ReportInputs, markdown_text
from capprov.report.trust import LEVELS, blind_spots, level_rows, remedy, rest_text, unmeasured_text
from capprov.report.wording import grade, listing, printable, text_table
from capprov.schemas import Row
from capprov.study.benchmarks import IMPORT_KINDS

_LEAST_LEAD = 0.02


@dataclass(frozen=True)
class Verdict:
    benchmark: str
    regions: dict[str, list[Region]]
    """By heading, the finest level first."""
    documents: str
    """Names those that stand out, if any do."""
    support: str
    effect: str
    measures: Row
    """Those of the first region, as in the table `verdicts`."""
    trust: str
    """`firm`, `tentative` or `no_finding`."""
    why: str
    unlearning: Ruling
    next_study: str
    next_data: str
    command: str
    """It has the word `STUDY` where the study's file and root belong, since no stored output holds a path."""

    @property
    def answers(self) -> dict[str, str]:
        return {
            "Supported by": f"{self.documents} {self.support}".strip(),
            "Effect": self.effect,
            "Trust": f"{grade(self.trust)}. {self.why}",
            "Unlearning": f"{grade(self.unlearning.verdict)}. {self.unlearning.evidence}".strip(),
            "Next, the study": f"{self.next_study}\n{self.unlearning.edit}".strip(),
            "Next, the data": f"{self.next_data}\n{self.command}".strip(),
        }

    @property
    def paragraph(self) -> str:
        (_, support), *others = self.answers.items()
        parts = [f"For {self.benchmark}: {support}", *(f"{title}: {text}" for title, text in others)]
        return " ".join(parts).replace("\n", " ")

    @property
    def row(self) -> Row:
        regions = [region for own in self.regions.values() for region in own]
        return {
            "benchmark": self.benchmark,
            "level": regions[0].level if regions else None,
            "regions": [region.name for region in regions],
            **self.measures,
            "trust": self.trust,
            "unlearning": self.unlearning.verdict,
            "text": self.paragraph,
        }


def verdict_of(inputs: ReportInputs, name: str) -> Verdict:
    verdict = _with_documents(inputs, _of_regions(inputs, name))
    tested = replace(verdict.unlearning, evidence=inputs.say(verdict.unlearning.evidence))
    sentences = {part: inputs.say(getattr(verdict, part)) for part in ("support", "effect", "why", "next_study")}
    return replace(verdict, unlearning=tested, **sentences)  # type: ignore[arg-type]


def _with_documents(inputs: ReportInputs, verdict: Verdict) -> Verdict:
    """Adds the documents that stand out. For a behaviour, they also decide the trust and the advice."""
    top = named_documents(inputs, name := verdict.benchmark)
    verdict = replace(verdict, documents=documents_text(inputs, top)) if top else verdict
    if not (name in inputs.study.benchmarks and inputs.study.benchmarks[name].behaviour):  # a probe has only regions
        return verdict
    unread = partly_read(inputs, name)
    if not (top or verdict.regions):
        advice = "Give more examples, in other words. The model may also have had it before it read this corpus."
        return replace(verdict, support=f"No document stands out. {verdict.support}", next_study=unread or advice)
    if top:
        why = "They stand far above the rest, but a document that only shares their wording can be among them."
        support, effect = verdict.support * bool(verdict.regions), documents_effect(inputs, name, top)
        verdict = replace(verdict, support=support, effect=effect, trust="tentative", why=why)
    (scores,) = inputs.rows("score_summaries", benchmark=name)
    drop = min(2 * (len(top) or inputs.study.attribution.top_k), scores["doc_count"] // 2)
    command = _command("select", name, "--drop", f"{drop}", "--out", f"without-{inputs.stem(name)}")
    study, data = (
        unread or "Read the top documents in the report.",
        "Train again without the top. Some culprits rank lower, so this drops twice as many:",
    )
    return replace(
        verdict, next_study=study, next_data=data, command=command, unlearning=replace(verdict.unlearning, edit="")
    )


def _command(name: str, target: str, *options: str) -> str:
    return shlex.join(["capprov", name, "STUDY", "--target", target, *options])


def _of_regions(inputs: ReportInputs, name: str) -> Verdict:
    regions, tested = taught_regions(inputs, name), ruling(inputs, name)
    (grid,) = inputs.rows("map_reliability", benchmark=name, level="grid")
    first, nothing = next(iter(regions), None), why_nothing_teaches(inputs, name)
    measures: Row = {"effect": None, "explained_by": []}
    if first:
        measures = {"effect": effect_of(inputs, name, first), "explained_by": explained_by(inputs, name, first)}
        doubts = " ".join(_doubts(inputs, name, grid, measures["explained_by"]))
        clear = "Too strong to be noise" if first.level == "bin" else "Too steady across bins to be noise"
        clear += f", but {doubts[0].lower()}{doubts[1:]}" if doubts else "."
        trust, why = "tentative" if doubts else "firm", [clear, rest_text(inputs, grid)]
    else:
        trust, why = "no_finding", [nothing or _why_none(inputs, grid), *_inability(inputs, name)]
    study = "Try another corpus or model." if nothing else _next_study(inputs, grid, regions, tested)
    found = by_level(inputs, regions), "", support_text(inputs, name), effect_text(inputs, name, first), measures
    return Verdict(name, *found, trust, " ".join(why), tested, study, *_next_data(inputs, name, regions, trust, tested))


def _inability(inputs: ReportInputs, name: str) -> Iterator[str]:
    for row in inputs.rows("benchmark_gate", benchmark=name):
        if row["above_chance"] is False:
            yield f"The model is not clearly above chance on it ({row['accuracy']:.0%} against {row['chance']:.0%})."
        elif row["warning"]:
            yield row["warning"]


def _doubts(inputs: ReportInputs, name: str, grid: Row, rivals: Sequence[str]) -> Iterator[str]:
    """Why a region that is clear of the measured noise may still not be the source of a capability."""
    yield from _inability(inputs, name)
    yield from blind_spots(inputs, grid)
    if share := template_share(inputs, name):
        yield f"The prompt's template alone gives {share:.0%} of the map."
    elif "template" in rivals:
        yield "The prompt's form alone would put that region ahead."
    if length_confound(inputs, name):
        yield "The scores follow the documents' length."


def _why_none(inputs: ReportInputs, grid: Row) -> str:
    if grid["documents"] is None:
        return (
            unmeasured_text(grid) if grid["limited_by"] else "The map has too few filled bins, or they all score alike."
        )
    usable = [
        row["level"] for row in level_rows(inputs, "map_reliability", benchmark=grid["benchmark"]) if row["usable"]
    ]
    if usable:  # the bins count as usable wherever topics or formats are
        levels = listing(LEVELS[level] for level in usable[1:] or usable)
        return f"The {levels} seem to differ, but none is clearly above the average."
    return "Noise alone could give this map, so even its highest bins may be luck."


def _how_to_show_ability(inputs: ReportInputs, gate: Row) -> str:
    """A lead over chance needs enough items to be clear. Without a lead, more items would not help."""
    lead, chance = gate["accuracy"] - gate["chance"], gate["chance"]
    if lead > _LEAST_LEAD:
        items = max(4 * chance * (1 - chance) / lead**2, 1.5 * gate["items"])
        return f"First show that the model can do it: at this accuracy, that takes about {round(items, -1):,.0f} items."
    own = inputs.study.query_sets[gate["benchmark"]]
    is_cloze = own.evaluation.over(inputs.study.evaluation).form == "cloze" or own.kind in IMPORT_KINDS
    if gate["metric"] == "acc_raw" and not is_cloze:  # the metric of letters
        return "First see if the model only fails at letters: give the benchmark `evaluation: {form: cloze}`."
    return "This model does no better than chance, so choose another model or benchmark."


def _next_study(inputs: ReportInputs, grid: Row, regions: Sequence[Region], tested: Ruling) -> str:
    name, more = grid["benchmark"], remedy(inputs, grid)
    unable = inputs.rows("benchmark_gate", benchmark=name, above_chance=False)
    if not regions and unable:
        return _how_to_show_ability(inputs, unable[0])
    if not regions:
        within_reach = [row for row in level_rows(inputs, "map_reliability", benchmark=name) if row["growth"]]
        if nearest := min(within_reach, key=lambda row: row["growth"], default=None):
            return f"To rank {LEVELS[nearest['level']]}, use {remedy(inputs, nearest)}."
        return f"Use {more}." if more else "Give the study more regions that have documents."
    steps = [_how_to_show_ability(inputs, unable[0])] if unable else [tested.next_step] * bool(tested.next_step)
    if more and (regions[0].level != "bin" or not steps):
        steps.insert(0, f"To {'name bins' if regions[0].level != 'bin' else 'see weaker regions'}, use {more}.")
    return " ".join(steps) or "A larger study would add little."


def _next_data(
    inputs: ReportInputs, name: str, regions: Sequence[Region], trust: str, tested: Ruling
) -> tuple[str, str]:
    if not regions:
        return "Favour no region yet.", ""
    if tested.verdict == "not_confirmed":
        return "Do not reweight on this map alone.", ""
    by = ["--by", regions[0].level] * (regions[0].level != "bin")
    budget = fitting_budget(sum(row["token_count"] for row in inputs.rows("corpus_supply")))
    command = _command("mix", name, *by, "--tokens", budget, "--out", f"mixture-{inputs.stem(name)}.csv")
    if trust == "firm" and tested.verdict == "confirmed":
        return "Keep this source, and give it more weight:", command
    return "Try more of it in a small run:", command


def verdicts_text(inputs: ReportInputs, verdicts: Sequence[Verdict]) -> str:
    """For a terminal. Each verdict follows its ranked table, and a command has a line of its own."""
    lines = [*map(printable, inputs.notices)]
    for verdict in verdicts:
        table = culprits_table(inputs, verdict.benchmark) or ranking_table(inputs, verdict.benchmark)
        lines += ["", text_table(printable(table.title), table.columns, table.rows), ""]
        for title, text in verdict.answers.items():
            first, *more = (printable(line).replace("−", "-") for line in text.split("\n"))
            lines += [f"  {title:17}{first}", *(f"  {'':17}{line}" for line in more)]
    return "\n".join(lines).strip() + "\n"


def verdicts_markdown(verdicts: Sequence[Verdict], notices: Sequence[str]) -> str:
    parts = [*map(markdown_text, notices)]
    for verdict in verdicts:
        answers = (f"- **{title}:** {markdown_text(text)}" for title, text in verdict.answers.items())
        parts += [f"### {markdown_text(verdict.benchmark)}", "\n".join(answers)]
    return "\n\n".join(parts) + "\n"
