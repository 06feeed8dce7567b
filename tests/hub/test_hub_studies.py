"""Whole studies whose corpus and models are on a local Hub, with Dolma3's layout."""

import json
import random
import re
import shutil
from itertools import count
from threading import Event

import pytest
from corpus_support import write_rows
from hub_support import local_hub
from operations_support import capprov
from support import WORDS, save_tiny_model, sentence, write_study

from capprov import open_study

pytestmark = pytest.mark.slow
CORPUS, MODEL = "datasets/allenai/dolma3_mix", "models/allenai/tiny"
FOLDERS = [f"common_crawl-{topic}-00{tier}" for topic in ("games", "health") for tier in (18, 19)]
FOLDERS += ["olmocr_science_pdfs-software"]
RUN = """
import json, sys
from capprov import open_study

study = open_study(sys.argv[1], sys.argv[2])
print(json.dumps([built.output.stage for built in study.run(*sys.argv[3:]) if not built.reused]))
"""


def shard(rng, folder, number, rows=60):
    """As upsampling does, it repeats some documents, in the file and across files."""
    topic = folder.split("-")[1]
    pages = []
    for row in range(rows):
        own = random.Random(f"{folder}/{row if row % 10 == 0 else (number, row)}")
        labels = {"weborganizer_max": topic, "weborganizer_format_max": own.choice(["faq", "tutorial"])}
        metadata = {key: f"__label__{label}" for key, label in labels.items()} | {"warc_url": f"http://{topic}/{row}"}
        pages += [{"id": own.randbytes(16).hex(), "text": sentence(own, 40), "metadata": metadata}] * rng.choice([1, 2])
    return pages


def publish(root, model):
    """Gives the bytes of the corpus."""
    rng, data = random.Random(0), root / CORPUS / "data"
    files = [
        write_rows(data / folder / f"shard_{number:08}.jsonl.zst", shard(rng, folder, number))
        for folder in FOLDERS
        for number in range(8)
    ]
    write_rows(data / "stack_edu-Python/shard_00000000.jsonl.zst", [{"id": "code", "text": "pass"}])
    (data / FOLDERS[-1] / "shard_00000001.jsonl.zst.4821").write_bytes(b"a partial upload")
    shutil.copytree(model, root / MODEL)
    return sum(file.stat().st_size for file in files)


def study_in(folder, **sections):
    folder.mkdir(exist_ok=True)
    paths = [f"hf://{CORPUS}/data/{family}-*" for family in ("common_crawl", "olmocr_science_pdfs")]
    corpus = {"paths": paths, "preset": "dolma3", "files_per_batch": 2, "reserve": 0.25}
    labels = {"source": "fields", "scope": "sample", "max_docs": 400}
    return write_study(folder, {"documents": "allenai/tiny"}, **{"corpus": corpus, "labels": labels} | sections)


def corpus_bytes(hub):
    return sum(size for name, size in hub.sent.items() if name.startswith("data/"))


def tables(study, root):
    pipeline = open_study(study, root)
    return {
        table: repr([output.table(table).to_pylist() for output in pipeline.outputs(name)])  # as NaN equals no NaN
        for name, stage in pipeline.stages.items()
        for table in stage.tables
    }


class Storm:
    """Runs of 429s, longer than the library's five retries, at the listing, a corpus file and the weights. Every third
    transfer breaks off, some requests get no answer, and the run is killed in the middle of its scan."""

    def __init__(self):
        self.runs = {"api": 7, "data/": 7, "model.safetensors": 7}
        self.transfers, self.files, self.may_kill = count(1), set(), Event()

    def __call__(self, kind, method, name):
        if kind != "cdn":
            own = "api" if kind == "api" else "data/" if name.startswith("data/") else name
            if self.runs.get(own) and (name or kind != "api"):
                self.runs[own] -= 1
                return 429
            return None
        self.files.add(name)
        if len(self.files) == 21:
            self.may_kill.set()
        number = next(self.transfers)
        return "hang up" if number % 20 == 0 else 0.5 if number % 3 == 0 or self.runs.pop(name, 1) == 0 else None


def test_a_study_reads_the_corpus_once_and_ends_the_same_through_throttling_drops_and_a_kill(tmp_path, tiny_model):
    size, study = publish(tmp_path / "hub", tiny_model), study_in(tmp_path)
    with local_hub(tmp_path / "hub") as hub:
        assert "report" in json.loads(hub.python(RUN, study, tmp_path / "calm"))
        print(f"calm: {corpus_bytes(hub) / size:.3f} times the corpus, in {len(hub.requests)} requests")
        assert size <= corpus_bytes(hub) <= 1.1 * size
        counted = [name for kind, _, name in hub.requests if kind == "resolvers" and name.startswith("data/")]
        assert len(counted) == len(set(counted)) == 40
        assert sum(kind == "api" for kind, _, _ in hub.requests) < 25

        hub.requests.clear()
        assert json.loads(hub.python(RUN, study, tmp_path / "calm")) == [] and hub.requests == []

        hub.sent.clear()
        shutil.rmtree(hub.environment["HF_HOME"])
        hub.fault = storm = Storm()
        process = hub.start(RUN, study, tmp_path / "stormy")
        while not storm.may_kill.wait(0.05):
            assert process.poll() is None, process.stderr.read()
        process.kill()
        assert "corrupt" not in process.communicate()[1]
        assert (
            0
            < json.loads(hub.python(RUN, study, tmp_path / "stormy")).count("id_scan")
            < len(open_study(study, tmp_path / "calm").keys("id_scan"))
        )
        print(f"stormy: {corpus_bytes(hub) / size:.3f} times the corpus")
        assert not any(storm.runs.values()) and size <= corpus_bytes(hub) <= 1.1 * size
    calm, stormy = (tables(study, tmp_path / root) for root in ("calm", "stormy"))
    assert len(calm) > 40 and [name for name in calm if calm[name] != stormy[name]] == []


def test_revisions_stay_until_they_are_moved_and_a_new_readme_redoes_nothing(tmp_path, tiny_model):
    from transformers import AutoConfig, AutoModelForSequenceClassification

    root, store = tmp_path / "hub", tmp_path / "store"
    publish(root, tiny_model)
    classifier = shutil.copytree(tiny_model, root / "models/o/formats")
    config = AutoConfig.from_pretrained(tiny_model, id2label={0: "long", 1: "short"})
    AutoModelForSequenceClassification.from_config(config).save_pretrained(classifier)
    labels = {
        "format": {"source": "classifier", "model": "o/formats"},
        "taxonomy": {"topics": "weborganizer", "formats": ["long", "short"]},
    }
    corpus = {"paths": f"hf://{CORPUS}/data/common_crawl-games-0018", "preset": "dolma3"}
    study = study_in(tmp_path, labels=labels, corpus=corpus)
    with local_hub(root) as hub:

        def run(until="document_scores"):
            return set(json.loads(hub.python(RUN, study, store, until)))

        def pins(*options):
            return capprov("pins", study, "--root", store, *options, cwd=tmp_path, env=hub.environment).stdout

        assert {"shard_scores", "enriched_sidecars", "model_files", "label_model_files"} <= run()
        first = hub.head(MODEL)
        for repository in (CORPUS, MODEL, "models/o/formats"):
            (root / repository / "README.md").write_text("Now with a card.")
        said = pins("--update")
        assert said.count("stays, since the model's own files are the same") == 2 and said.count("moved to") == 1
        assert run() == set()
        for notes in ("revisions", "listed-at"):  # which a store of the first release lacks
            shutil.rmtree(store / "refs" / notes)
        assert run() == set()

        save_tiny_model(root / MODEL, seed=1)
        write_rows(root / CORPUS / "data/common_crawl-games-0018/new.jsonl.zst", [{"id": "new", "text": WORDS[0]}])
        assert run() == set()
        assert f"model allenai/tiny: {first}, the Hub has moved on to {hub.head(MODEL)}" in pins()
        assert re.findall(r"(\S+): \w+, moved to", pins("--update", "--only", "allenai/tiny")) == ["allenai/tiny"]
        assert run("model_pins") == {"model_pins"} and run("source_shards") == set()
        assert [out.facts["documents"] for out in open_study(study, store).outputs("model_pins")] == [
            f"allenai/tiny@{hub.head(MODEL)}"
        ]
        pins("--update")
        assert run("source_shards") == {"source_shards"}


FETCH = """
import sys
from capprov import open_study

study = open_study(sys.argv[1], sys.argv[2])
for name, stage in study.stages.items():
    assert not stage.uses_gpu(study.study) or "model_files" in study.order(name), name
study.run(sys.argv[3])
"""
PLANNED_DOWNLOAD = """
import sys, capprov
print(capprov.open_study(*sys.argv[1:]).plan(tflops=1)["stages"]["download_bytes"][-1].as_py() > 0)
"""


def test_weights_are_fetched_once_and_before_any_gpu_stage(tmp_path, tiny_model):
    from transformers import AutoModelForCausalLM

    folder = shutil.copytree(tiny_model, tmp_path / "hub" / MODEL, ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(tiny_model).save_pretrained(folder, max_shard_size="60KB")
    (folder / "pytorch_model.bin").write_bytes(b"the same weights in an older format")
    shards = {path.name: path.stat().st_size for path in folder.glob("*.safetensors")}
    study = write_study(tmp_path, {"documents": "allenai/tiny"})
    with local_hub(tmp_path / "hub") as hub:
        assert hub.python(PLANNED_DOWNLOAD, study, tmp_path / "store").split() == ["True"]
        for until in ("model_files", "preflight"):
            hub.python(FETCH, study, tmp_path / "store", until)
            weights = {
                name: size for name, size in hub.sent.items() if size and name.endswith((".safetensors", ".bin"))
            }
            assert len(shards) > 1 and weights == shards
        assert hub.python(PLANNED_DOWNLOAD, study, tmp_path / "store").split() == ["False"]
