"""What `plan` says of disk, downloads and pods, and that the shipped studies fit their limits."""

import json
import random
import re
import uuid
from pathlib import Path

import fsspec
import pytest
import yaml
from support import write_jsonl, write_study
from transformers import AutoConfig
from typer.testing import CliRunner

from capprov import CapprovError, open_study
from capprov.planning.costs import plan_study
from capprov.planning.sizes import load_sizes
from capprov.study import load_study
from capprov.study.taxonomy import WEB_ORGANIZER
from capprov_assets.cli import app

REPOSITORY = Path(__file__).parent.parent
STUDIES, DOLMA3 = REPOSITORY / "studies", REPOSITORY / "studies/sizes/dolma3.yaml"
LARGE = sorted(path.stem for path in STUDIES.glob("*.yaml") if path.stem.startswith(("paper-", "dolma3-")))


def pages(count, words=60):
    rng, topics, formats = random.Random(0), WEB_ORGANIZER.topics.slugs[:3], WEB_ORGANIZER.formats.slugs[:2]
    vocabulary = ["".join(rng.choices("etaoinshr", k=5)) for _ in range(2000)]
    return [
        {"id": f"<urn:uuid:{uuid.UUID(int=rng.getrandbits(128))}>", "text": " ".join(rng.choices(vocabulary, k=words))}
        | {"topic": rng.choice(topics), "format": rng.choice(formats)}
        for _ in range(count)
    ]


def stored(root, *stages):
    files = (path for stage in stages for path in (root / "outputs" / stage).rglob("*"))
    return sum(path.stat().st_size for path in files if path.is_file() and path.name != "receipt.json")


def costs(pipeline):
    return {cost.stage: cost for cost in plan_study(pipeline, tflops=1).stages}


def test_the_corpus_stages_store_what_was_planned(tmp_path, tiny_model):
    write_jsonl(tmp_path / "corpus.jsonl", pages(20_000))
    corpus = {"paths": "corpus.jsonl", "token_count": "estimate", "reserve": 1}
    pipeline = open_study(write_study(tmp_path, tiny_model, corpus=corpus), root := tmp_path / "store")
    planned = costs(pipeline)
    pipeline.run("corpus_manifest")
    for stage in ("id_scan", "id_buckets", "dedup_manifest", "enriched_sidecars", "corpus_manifest"):
        assert planned[stage].disk_bytes == pytest.approx(stored(root, stage), rel=0.2), stage


@pytest.mark.parametrize(("scope", "stage"), [("all", "enriched_sidecars"), ("sample", "label_slices")])
def test_a_models_probabilities_are_counted_in_its_table_and_predictions(tmp_path, tiny_model, scope, stage):
    write_jsonl(tmp_path / "corpus.jsonl", pages(500, words=2))
    labels = {"source": "zero_shot", "scope": scope}
    pipeline = open_study(write_study(tmp_path, tiny_model, labels=labels), root := tmp_path / "store")
    planned = costs(pipeline)[stage]
    pipeline.run(stage)
    assert planned.disk_bytes == pytest.approx(stored(root, stage, "label_predictions"), rel=0.2)


@pytest.mark.parametrize(
    ("reserve", "labels", "reads"),
    [(1, {}, 1), (0.1, {}, 3), (0.1, {"scope": "sample"}, 1), (0.1, {"scope": "sample", "max_docs": 300}, 3)],
)
def test_downloads_are_the_files_that_a_run_opens(tmp_path, tiny_model, reserve, labels, reads):
    rows, remote = pages(600), f"memory://{tmp_path.name}"
    files = {f"{remote}/{n}.jsonl": "".join(json.dumps(row) + "\n" for row in rows[n::3]).encode() for n in range(3)}
    fsspec.filesystem("memory").pipe(files)
    sections = {"corpus": {"paths": remote, "reserve": reserve}, "sample": {"docs_per_bin": 80, "min_tokens": 2}}
    pipeline = open_study(write_study(tmp_path, tiny_model, labels=labels, **sections), tmp_path / "store")
    total = plan_study(pipeline, tflops=1).total
    assert (total.download_bytes, total.requests) == (reads * sum(map(len, files.values())), reads * 3)
    again = sum(built.output.facts.get("files_read", 0) for built in pipeline.run("sampled_texts"))
    assert 3 + again == total.requests


def planned(study, tmp_path, *options):
    sizes = STUDIES / "sizes/comma.yaml" if "comma" in study.stem else DOLMA3
    arguments = ["plan", study, "--sizes", sizes, "--h100", "--root", tmp_path / "store", *options]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.mark.parametrize("name", LARGE)
def test_each_large_study_fits_its_limits_at_the_cost_that_the_docs_give(name, tmp_path):
    plan = json.loads(planned(STUDIES / f"{name}.yaml", tmp_path, "--json"))
    assert not [note for note in plan["notes"] if note.startswith("Warning")]
    assert all(pod["seconds"] < 0.8 * pod["deadline_seconds"] for pod in plan["pods"])  # it also waits for a node
    assert not (tmp_path / "store/outputs").exists()
    [row] = re.findall(rf"^\| `{name}` \| [\d.,]+ \|(.*)\|$", (REPOSITORY / "docs/scale.md").read_text(), re.MULTILINE)
    _, maps, unlearning, download, volume = (float(cell.strip(" *").replace(",", "") or 0) for cell in row.split("|"))
    found = [*(seconds / 3600 for seconds in plan["gpu_seconds"].values()), plan["total"]["download_bytes"] / 1e12]
    assert [maps, unlearning, download, volume] == pytest.approx([*found, plan["volume_bytes"] / 1e12], rel=0.05)


def edited(tmp_path, name, compute):
    (path := tmp_path / "study.yaml").write_text(
        yaml.safe_dump(yaml.safe_load((STUDIES / f"{name}.yaml").read_text()) | {"compute": compute})
    )
    return path


def test_the_papers_recipe_passes_the_default_limits_and_plan_names_each_key(tmp_path):
    compute = {"stages": {"working_set_manifest": {"memory": "1Gi"}}}
    printed = planned(edited(tmp_path, "paper-all-labels", compute), tmp_path)
    keys = set(re.findall(r"^Warning: .*Raise compute\.(?:stages\.)?([\w.]+\w)", printed, re.MULTILINE))
    assert {"volume", "unlearning_runs.deadline_seconds", "working_set_manifest.memory"} <= keys
    assert not any(key.startswith(("shard_scores", "first_copies")) for key in keys)


def test_less_memory_spills_more_and_fewer_partitions_shorten_a_pod(tmp_path):
    def pod(**own):
        study = edited(tmp_path, "paper-final", {"stages": {"first_copies": own}})
        return next(
            one for one in json.loads(planned(study, tmp_path, "--json"))["pods"] if one["stage"] == "first_copies"
        )

    usual, other = pod(), pod(memory="4Gi", partitions_per_pod=2)
    assert other["spill_bytes"] - usual["spill_bytes"] == pytest.approx(2 * 2**30)
    assert (other["count"], other["seconds"]) == pytest.approx((4 * usual["count"], usual["seconds"] / 4))


def test_stated_sizes_cost_what_the_same_model_costs_from_its_folder(tmp_path, tiny_model):
    config = AutoConfig.from_pretrained(tiny_model).to_dict()
    shape = {key: value for key, value in config.items() if re.search("model_type|_size|num_.*(heads|layers)", key)}
    pipeline = open_study(write_study(tmp_path, tiny_model), tmp_path / "store")
    measured = costs(pipeline)
    own = {"items": 5, "question_tokens": 9, "answer_tokens": 1}
    corpus = {"files": 1, "bytes": 9000, "rows": 54, "mean_tokens": 20, "median_tokens": 20}
    sizes = {"corpus": corpus, "model": {key: value for key, value in shape.items() if value}}
    (tmp_path / "sizes.yaml").write_text(yaml.safe_dump(sizes | {"benchmarks": {"jsonl": own}}))
    plan = plan_study(pipeline, tflops=1, sizes=load_sizes(tmp_path / "sizes.yaml"))
    stated = {cost.stage: cost for cost in plan.stages}
    assert list(stated) == list(measured)
    # A document stores one vector and a bin two. Stated sizes spread 54 documents over 54 bins; the folder has 36 in 9.
    assert stated["shard_scores"].disk_bytes / (54 + 2 * 54) == measured["shard_scores"].disk_bytes / (36 + 2 * 9)
    assert stated["value_curvature"].disk_bytes == measured["value_curvature"].disk_bytes
    ours, theirs = (side["shard_scores"].flops / side["shard_scores"].tokens for side in (stated, measured))
    assert ours == pytest.approx(theirs, rel=0.1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rows: 3.23e9", "rows: many", r"sizes\.yaml:7: corpus\.rows: .*'many'"),
        ("rows: 3.23e9", "rows: 1000", r"sizes\.yaml:8: corpus\.documents: .*more unique documents than rows"),
        ("model_type: olmo3", "model_type: olmo99", "no language model fits"),
        ("hidden_size", "hiden_size", r"model\.hiden_size .*'hidden_size'"),
        ("  bbq:", "  bbx:", "neither 'bbq' nor its kind"),
    ],
)
def test_a_mistake_in_the_sizes_is_named(tmp_path, old, new, message):
    (sizes := tmp_path / "sizes.yaml").write_text(DOLMA3.read_text().replace(old, new))
    with pytest.raises(CapprovError, match=message):
        plan_study(open_study(STUDIES / "paper-final.yaml", tmp_path / "store"), h100=True, sizes=load_sizes(sizes))


def test_the_later_studies_score_the_final_ones_documents_and_its_recipe_differs_only_in_scope():
    final = load_study(STUDIES / "paper-final.yaml")
    for name in ("probes", "query-models", "tombench-unlearning", "all-labels"):
        other = load_study(STUDIES / f"paper-{name}.yaml")
        for section in ("corpus", "model", "sample", "attribution"):
            assert getattr(other, section) == getattr(final, section)
        assert all(other.query_sets[one] == final.query_sets[one] for one in final.benchmarks | other.benchmarks)
        assert other.labels.axes() == final.labels.axes()
        assert (other.labels.max_docs == final.labels.max_docs) == other.labels.only_sample == (name != "all-labels")
