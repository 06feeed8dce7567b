"""The stage that generates the built-in example's inputs."""

import json
from pathlib import Path

from capprov.graph import STUDY, Facts, Setting, Stage, when_on
from capprov.graph.graph import Graph
from capprov.messages import quiet_libraries
from capprov.schemas.corpus import PLANTED_BINS
from capprov.store import Store
from capprov.study import Study
from capprov.study.study import ExampleSettings

STUDY_FILE = Path(__file__).parent.parent / "example" / "study.yaml"


class ExampleInputs(Stage):
    """A synthetic corpus, four synthetic benchmarks and a small OLMo 3 model trained on that corpus.

    One row for each benchmark, naming the only bin that teaches it.
    """

    name = "example_inputs"
    version = 2
    tables = {"planted_bins": PLANTED_BINS}
    named_by_path = True
    only_if = STUDY.example

    example = Setting(when_on(STUDY.example))

    def build(self, out: Path) -> Facts:
        from capprov.example.corpus import LESSONS, generate, write_corpus
        from capprov.example.training import build_tokenizer, new_model, train

        quiet_libraries()  # again, now that transformers is imported
        settings = self.example
        documents, benchmarks = generate(settings.seed, settings.topics)
        records = write_corpus(documents, out / "corpus")
        (out / "benchmarks").mkdir()
        for name, items in benchmarks.items():
            (out / "benchmarks" / f"{name}.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
        self.write_tables(out, planted_bins=[vars(lesson) for lesson in LESSONS])

        tokenizer = build_tokenizer(document.text for document in documents)
        sequences = tokenizer([d.text for d in documents for _ in range(d.copies)])["input_ids"]
        model = new_model(len(tokenizer), settings.seed)
        loss = train(model, sequences, settings.epochs, settings.seed)
        model.save_pretrained(out / "model")
        tokenizer.save_pretrained(out / "model")
        return {
            "synthetic": True,
            "documents": len(documents),
            "records": records,
            "tokens_per_epoch": sum(map(len, sequences)),
            "parameters": model.num_parameters(),
            "training_loss": round(loss, 3),
        }


def folder(store: Store, settings: ExampleSettings) -> Path:
    """The folder of the example's generated files, even before they exist. A study file calls it `${EXAMPLE}`."""
    # The rest of the study cannot be read until this is known, and the recipe needs only this section.
    return ExampleInputs(Graph(Study.model_construct(example=settings), store, [ExampleInputs])).own.location
