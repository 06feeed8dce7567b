"""The stages of the built-in example."""

import json
from pathlib import Path
from typing import Any

from capprov.graph.pipeline import Pipeline
from capprov.graph.stage import Check, CheckResult, Facts, Stage
from capprov.messages.progress import quiet_libraries
from capprov.schemas import write_table
from capprov.schemas.example import PLANTED_BINS, PLANTED_RANKS
from capprov.store import Store
from capprov.store.recipes import Recipe
from capprov.study import Study
from capprov.study.example import ExampleSettings

STUDY_FILE = Path(__file__).parent.parent / "example" / "study.yaml"


class ExampleInputs(Stage):
    """A synthetic corpus, four synthetic benchmarks and a small OLMo 3 model trained on that corpus.

    One row for each benchmark, naming the only bin that teaches it.
    """

    name = "example_inputs"
    version = 2
    tables = {"planted_bins": PLANTED_BINS}

    def enabled(self, study: Study) -> bool:
        return study.example is not None

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {"example": pipeline.study.example}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        from capprov.example.corpus import generate, write_corpus
        from capprov.example.lessons import LESSONS
        from capprov.example.training import build_tokenizer, new_model, train

        quiet_libraries()  # again, now that transformers is imported
        settings = pipeline.study.example
        assert settings is not None
        world = generate(settings.seed, settings.topics)
        records = write_corpus(world.documents, out / "corpus")
        (out / "benchmarks").mkdir()
        for name, items in world.benchmarks.items():
            (out / "benchmarks" / f"{name}.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
        write_table(out / "planted_bins.parquet", [vars(lesson) for lesson in LESSONS], PLANTED_BINS)

        tokenizer = build_tokenizer(document.text for document in world.documents)
        sequences = tokenizer([d.text for d in world.documents for _ in range(d.copies)])["input_ids"]
        model = new_model(len(tokenizer), settings.seed)
        loss = train(model, sequences, settings.epochs, settings.seed)
        model.save_pretrained(out / "model")
        tokenizer.save_pretrained(out / "model")
        return {
            "synthetic": True,
            "documents": len(world.documents),
            "records": records,
            "tokens_per_epoch": sum(map(len, sequences)),
            "parameters": model.num_parameters(),
            "training_loss": round(loss, 3),
        }


def _planted_bins_lead(pipeline: Pipeline) -> CheckResult:
    rows = pipeline.table("planted_ranks").to_pylist()
    places = ", ".join(f"{row['benchmark']} {row['rank'] or 'unscored'} of {row['bins']}" for row in rows)
    return CheckResult(
        all(row["rank"] == 1 for row in rows), f"Ranks of the synthetic example's planted bins: {places}."
    )


class PlantedRanks(Stage):
    """One row for each benchmark of the synthetic example: where attribution ranked the bin that taught it."""

    name = "planted_ranks"
    deps = ("example_inputs", "bin_matrices")
    tables = {"planted_ranks": PLANTED_RANKS}
    checks = (Check("planted_bins_lead", "Each planted bin ranks first.", _planted_bins_lead, blocking=False),)

    def enabled(self, study: Study) -> bool:
        return study.example is not None

    def recipe(self, pipeline: Pipeline, key: str) -> Recipe:
        return {"planted": pipeline.output("example_inputs"), "maps": pipeline.outputs("bin_matrices")}

    def build(self, pipeline: Pipeline, key: str, out: Path) -> Facts:
        bins = pipeline.table("bin_matrices", ["benchmark", "topic", "format", "zscore"]).to_pylist()
        rows = [
            _rank(planted, [row for row in bins if row["benchmark"] == planted["benchmark"]])
            for planted in pipeline.table("planted_bins").to_pylist()
            if planted["benchmark"] in pipeline.study.query_sets
        ]
        write_table(out / "planted_ranks.parquet", rows, PLANTED_RANKS)
        (out / "summary.md").write_text(_summary(rows))
        return {"ranked_first": sum(row["rank"] == 1 for row in rows), "benchmarks": len(rows)}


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


def folder(store: Store, settings: ExampleSettings) -> Path:
    """Where `example_inputs` is or will be: the value of `${EXAMPLE}`."""
    # The rest of the study cannot be read until this is known, and the recipe needs only this section.
    study = Study.model_construct(example=settings)
    return Pipeline(study, store, [ExampleInputs()]).output(ExampleInputs.name).location


STAGES: list[Stage] = [ExampleInputs(), PlantedRanks()]
