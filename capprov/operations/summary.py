"""What a run says: a line for each stage it builds, and at the end its failures and where the report is."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from capprov.graph.pipeline import Pipeline
from capprov.messages.errors import first_few
from capprov.store import Output
from capprov.store.ledger import slug

_MOST_FACTS = 6
REPORT = "report"
_VERDICT = "planted_ranks"


@dataclass(frozen=True)
class Failure:
    stage: str
    key: str
    cause: str


@dataclass
class Outcome:
    built: int = 0
    reused: int = 0
    failures: list[Failure] = field(default_factory=list)
    complete: set[str] = field(default_factory=set)
    """Stages that are whole and passed their blocking checks."""
    blocked: list[str] = field(default_factory=list)
    """Stages that were not reached."""

    def tally(self) -> str:
        if self.built or self.failures:
            return f"Built {self.built:,} outputs and reused {self.reused:,}."
        return f"Recomputed nothing: all {self.reused:,} outputs were reused."

    def problems(self) -> str:
        """Each cause once, with the partitions that it struck."""
        struck = defaultdict(list)
        for failure in self.failures:
            struck[failure.stage, failure.cause].append(failure.key)
        lines = [
            f"{stage}{f'[{first_few(keys)}]' if any(keys) else ''}: {cause}" for (stage, cause), keys in struck.items()
        ]
        if self.blocked:
            lines.append(f"Not reached: {first_few(self.blocked)}.")
        return "\n".join([*lines, "Run again to build only what failed or is missing."])


def stage_line(name: str, built: list[Output], reused: int, seconds: float) -> str:
    count = f"{len(built):,} built" if built[0].key else "built"
    count += f" and {reused:,} reused" if reused else ""
    facts = built[0].facts if len(built) == 1 else _rates(built)
    return _line(f"{name}: {count} in {seconds:.1f} s", {**_rows(built), **facts})


def _rows(outputs: list[Output]) -> dict[str, int]:
    """Of the stage's first table."""
    counts = [next(iter(output.receipt["rows"].values())) for output in outputs if output.receipt["rows"]]
    return {"rows": sum(counts)} if counts else {}


def _rates(outputs: list[Output]) -> dict[str, float]:
    """Each `..._per_second` fact, averaged over the partitions by the time that they took."""
    timed = defaultdict(list)
    for output in outputs:
        for name, rate in output.facts.items():
            if name.endswith("_per_second") and rate:
                timed[name].append((rate, max(output.receipt["seconds"], 1e-3)))
    return {name: sum(r * s for r, s in pairs) / sum(s for _, s in pairs) for name, pairs in timed.items()}


def _line(head: str, facts: dict[str, Any]) -> str:
    numbers = [(name, value) for name, value in facts.items() if type(value) in (int, float) and value]
    shown = [pair for place, pair in enumerate(numbers) if place < _MOST_FACTS or pair[0].endswith("_per_second")]
    parts = [f"{name.replace('_', ' ')} {value:{',.0f' if abs(value) >= 100 else '.3g'}}" for name, value in shown]
    return f"{head} ({', '.join(parts)})" if parts else head


def closing_words(pipeline: Pipeline, outcome: Outcome) -> str:
    """The tally, the example's verdict, and the path of the report, which is copied to a place that stays the same."""
    lines = [outcome.tally()]
    if _VERDICT in outcome.complete:
        lines.append(pipeline.output(_VERDICT).file("summary.md").read_text(encoding="utf-8").strip())
    if REPORT in outcome.complete:
        lines += [f"Report: {url}" for url in copy_report(pipeline)]
    return "\n".join(lines)


def copy_report(pipeline: Pipeline) -> list[str]:
    """Renews the copy in `reports/`, and gives each page's path."""
    report, folder = pipeline.output(REPORT), f"reports/{slug(pipeline.study.name)}"
    pages = [name for name in report.names if name.endswith(".html")]
    for name in pages:
        pipeline.store.files.write(f"{folder}/{name}", report.file(name).read_bytes())
    return [f"{pipeline.store.files.url}/{folder}/{name}" for name in pages]
