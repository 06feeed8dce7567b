"""The stage that grades the built-in example's maps."""

from pathlib import Path
from typing import Any

from capprov.graph import STUDY, CheckResult, Facts, Input, Recipe, Setting, Stage, check, stands_for
from capprov.schemas.example import PLANTED_RANKS
from capprov.stages.analysis.matrices import BinMatrices
from capprov.stages.example import ExampleInputs


class PlantedRanks(Stage):
    """Whether the planted bins were found.

    One row for each benchmark of the synthetic example: where attribution ranked the bin that taught it.
    """

    name = "planted_ranks"
    asset = "bin_matrices"
    tables = {"planted_ranks": PLANTED_RANKS}
    announces = True

    planted = Input(ExampleInputs)
    maps = Input(BinMatrices)
    sets = Setting(STUDY.query_sets, through=maps)

    @stands_for(maps)
    def _maps(self) -> Recipe:
        return {"maps": self.maps.outputs}

    def build(self, out: Path) -> Facts:
        bins = self.maps.rows("bin_matrices", ["benchmark", "topic", "format", "zscore"])
        rows = [
            _rank(planted, [row for row in bins if row["benchmark"] == planted["benchmark"]])
            for planted in self.planted.rows("planted_bins")
            if planted["benchmark"] in self.sets
        ]
        self.write_tables(out, planted_ranks=rows)
        (out / "summary.md").write_text(_summary(rows))
        return {"ranked_first": sum(row["rank"] == 1 for row in rows), "benchmarks": len(rows)}

    @check("Each planted bin ranks first.", blocking=False)
    def planted_bins_lead(self) -> CheckResult:
        rows = self.own.table("planted_ranks").to_pylist()
        places = ", ".join(f"{row['benchmark']} {row['rank'] or 'unscored'} of {row['bins']}" for row in rows)
        message = f"Ranks of the synthetic example's planted bins: {places}."
        return CheckResult(all(row["rank"] == 1 for row in rows), message)


def _rank(planted: dict[str, Any], bins: list[dict[str, Any]]) -> dict[str, Any]:
    others = {(row["topic"], row["format"]): row["zscore"] for row in bins if row["zscore"] is not None}
    scored = len(others)
    own = others.pop((planted["topic"], planted["format"]), None)
    rank = None if own is None else 1 + sum(z >= own for z in others.values())
    best_other = max(others.values(), default=None)
    return {**planted, "rank": rank, "bins": scored, "zscore": own, "best_other_zscore": best_other}


def _summary(rows: list[dict[str, Any]]) -> str:
    lines = [
        "The corpus, the model and the benchmarks are synthetic. Each benchmark is taught in one bin.\n",
        "| Benchmark | Planted bin | Rank | z | Best other z |",
        "| --- | --- | --- | --- | --- |",
    ]
    for row in rows:
        own, other = ("none" if z is None else f"{z:.1f}" for z in (row["zscore"], row["best_other_zscore"]))
        place = f"{row['rank']} of {row['bins']}" if row["rank"] else "unscored"
        lines.append(f"| {row['benchmark']} | {row['topic']} / {row['format']} | {place} | {own} | {other} |")
    return "\n".join(lines) + "\n"
