"""A study whose bins differ by more than noise, for the commands that act on maps."""

import json
import random

from support import WORDS, write_jsonl, write_study
from typer.testing import CliRunner

from capprov import open_study
from capprov_assets.cli import app

TOPICS = {"rivers": WORDS[0:8], "gardens": WORDS[8:16], "markets": WORDS[16:24], "stubs": WORDS[24:]}
FORMATS = {"short": 10, "long": 30}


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


def command(name, pipeline, *arguments):
    """In this process."""
    words = [name, pipeline.file, *arguments, "--root", pipeline.store.root]
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def written_records(folder):
    return [json.loads(line) for file in sorted(folder.rglob("*.jsonl")) for line in file.read_bytes().splitlines()]
