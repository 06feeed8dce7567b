"""`studies/pile.yaml`, unchanged, against a local Hub. Its files have the real ones' names and columns."""

import csv
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from decisions_support import written_records
from hub_support import local_hub
from operations_support import REPOSITORY, capprov
from support import WORDS, sentence

SOURCES = {"Pile-CC": 30, "Wikipedia (en)": 12, "PubMed Abstracts": 8, "Gutenberg (PG-19)": 1}


def publish(folder, configs):
    card = []
    for config, splits in configs.items():
        (folder / config).mkdir(parents=True)
        for split, rows in splits.items():
            pq.write_table(pa.Table.from_pylist(rows), folder / config / f"{split}-00000-of-00001.parquet")
        files = [{"split": split, "path": f"{config}/{split}-*"} for split in splits]
        card.append({"config_name": config, "data_files": files})
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': card})}---\n")


@pytest.mark.slow
def test_the_study_of_the_readme_runs_from_the_hub_to_a_mixture(tmp_path, tiny_model):
    rng, hub = random.Random(0), tmp_path / "hub"
    shutil.copytree(tiny_model, hub / "models/EleutherAI/pythia-70m")
    pile = [
        {"text": sentence(rng, 90), "meta": {"pile_set_name": name}} for name, n in SOURCES.items() for _ in range(n)
    ]
    publish(hub / "datasets/NeelNanda/pile-10k", {"data": {"train": pile}})

    def arc(split):
        choices = {"text": WORDS[:4], "label": list("ABCD")}
        return [
            {"id": f"{split}{i}", "question": sentence(rng, 8), "choices": choices, "answerKey": "B"} for i in range(6)
        ]

    def mmlu(subject):
        return [
            {"question": sentence(rng, 8), "subject": subject, "choices": WORDS[4:8], "answer": i % 4} for i in range(6)
        ]

    publish(hub / "datasets/allenai/ai2_arc", {"ARC-Challenge": {split: arc(split) for split in ("test", "train")}})
    subjects = ("college_medicine", "high_school_computer_science")
    publish(hub / "datasets/cais/mmlu", {name: {"test": mmlu(name), "dev": mmlu(name)} for name in subjects})

    study = REPOSITORY / "studies/pile.yaml"
    with local_hub(hub) as server:
        environment = server.environment
        assert "Report:" in capprov("run", study, cwd=tmp_path, env=environment).stdout
        options = ["--target", "medicine", "--tokens", "15K", "--documents", "chosen"]
        rows = list(csv.DictReader(capprov("mix", study, *options, cwd=tmp_path, env=environment).stdout.splitlines()))
    assert {row["topic"] for row in rows} == {"pile_cc", "wikipedia_en", "pubmed_abstracts", "gutenberg_pg_19"}
    records = written_records(tmp_path / "chosen")
    assert len(records) == sum(int(row["documents"]) for row in rows) and all(one in pile for one in records)
