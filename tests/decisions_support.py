"""A study whose bins differ by more than noise, for the commands that act on maps."""

import json
import random

import yaml
from support import WORDS, write_jsonl, write_study
from typer.testing import CliRunner

from capprov import open_study
from capprov_assets.cli import app

TOPICS = {"rivers": WORDS[0:8], "gardens": WORDS[8:16], "markets": WORDS[16:24], "stubs": WORDS[24:]}
FORMATS = {"short": 10, "long": 30}
MIXTURES = "run,rivers,gardens,markets\nwet,0.8,0.1,0.1\ngreen,0.1,0.8,0.1\neven,0.3333,0.3333,0.3334\n"


def words_of(topic, rng, count):
    return " ".join(rng.choices(TOPICS[topic], k=count)) + "."


def documents():
    """Each topic has its own words. Stubs are too short to be drawn, and three documents have no label."""
    rng = random.Random(0)
    rows = [
        {"id": f"{topic}-{format}-{i}", "text": words_of(topic, rng, 2 if topic == "stubs" else length + i)}
        | {"topic": topic, "format": format}
        for topic in TOPICS
        for format, length in FORMATS.items()
        for i in range(8)
    ]
    return rows + [{"id": f"bare-{i}", "text": words_of("stubs", rng, 20)} for i in range(3)]


def planted_study(folder, model, root=None, corpus_rows=None, **sections):
    """The benchmark `alpha` has the words of rivers, and `beta`, which is plain texts, those of gardens."""
    rng = random.Random(1)
    write_jsonl(folder / "corpus.jsonl", corpus_rows or documents())
    alpha = [{"prompt": words_of("rivers", rng, 5), "completion": " " + words_of("rivers", rng, 9)} for _ in range(16)]
    write_jsonl(folder / "alpha.jsonl", alpha)
    write_jsonl(folder / "beta.jsonl", [{"text": words_of("gardens", rng, 14)} for _ in range(16)])
    own = {
        "labels": {"taxonomy": {"topics": list(TOPICS), "formats": list(FORMATS)}},
        "sample": {"docs_per_bin": 6, "wave_size": 3, "min_tokens": 8},
        "attribution": {"max_tokens": 32, "projections": 4, "preconditioner": {"docs": 40}},
        "analysis": {"draws": 200},
    }
    return open_study(write_study(folder, model, **(own | sections)), root or folder / "store")


def without_model(folder, rows=None, **sections):
    file = planted_study(folder, "unused", corpus_rows=rows, **sections).file
    study = {key: value for key, value in yaml.safe_load(file.read_text()).items() if key != "model"}
    file.write_text(yaml.safe_dump(study))
    (folder / "mixtures.csv").write_text(MIXTURES)
    return open_study(file, folder / "store")


def command(name, pipeline, *arguments):
    """In this process."""
    words = [name, pipeline.file, *arguments, "--root", pipeline.store.root]
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def written_records(folder):
    return [json.loads(line) for file in sorted(folder.rglob("*.jsonl")) for line in file.read_bytes().splitlines()]
