"""An edit that cannot change a score takes no gradient again."""

import os
import random
import shutil

import pytest
import yaml
from support import question_rows, write_jsonl, write_study

from capprov import open_study
from capprov.study import load_study
from capprov.study.base import Settings
from capprov.study.benchmarks import QueryStyle

UNLEARNING = {"topics": "software", "trainer": {"max_steps": 1, "batch_size": 2, "check_docs": 2, "max_tokens": 8}}
STUDIES = {
    "trackstar": ("unlearning_runs", {"unlearning": UNLEARNING}),
    "kronecker": ("exact_scores", {}),
}


def with_defaults(written, section, rng):
    """The section as it was written, with some of the keys that it left out at the values that they then have."""
    keys = {}
    for key, value in section:
        own = written.get(key, {})
        if key not in written and rng.random() < 0.3:
            continue
        if isinstance(value, Settings) and isinstance(own, dict):
            keys[key] = with_defaults(own, value, rng)
        elif key in ("benchmarks", "probes") and isinstance(value, dict):
            style = QueryStyle(worked=section.queries.worked)
            effective = {
                name: one.model_copy(update={"queries": one.queries.over(style)}) for name, one in value.items()
            }
            keys[key] = {name: with_defaults(own[name], settings, rng) for name, settings in effective.items()}
        elif key in written:
            keys[key] = own
        else:
            keys[key] = [vars(one) for one in value] if key == "tolerations" else value
    return keys


def shuffled(value, rng):
    if not isinstance(value, dict):
        return value
    return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}


def edited(written, loaded, model, rng):
    study = with_defaults(written, loaded, rng)
    spelt_out = [
        ("model", "queries", study["model"]["documents"]),
        ("attribution", "max_query_tokens", loaded.attribution.query_token_limit),
        ("attribution", "batch_tokens", rng.randint(64, 4096)),
        ("corpus", "paths", "./corpus.jsonl"),
        ("corpus", "files_per_batch", rng.randint(1, 9)),
    ]
    for section, key, value in rng.sample(spelt_out, 2):
        study[section][key] = value
    study["name"] = rng.choice(["tiny", "renamed"])
    note = model / rng.choice(["README.md", "NOTES.txt", "LICENSE", "trainer_state.json", ".DS_Store", "train.log"])
    note.write_text(str(rng.random()))
    os.utime(rng.choice(sorted(model.iterdir())))
    return f"# {rng.random()}\n" + yaml.safe_dump(
        shuffled(study, rng), sort_keys=False, default_flow_style=rng.random() < 0.5
    )


@pytest.mark.parametrize("method", STUDIES)
def test_a_harmless_edit_takes_no_gradient(tmp_path, tiny_model, method):
    (until, sections), model = STUDIES[method], shutil.copytree(tiny_model, tmp_path / "model")
    write_jsonl(tmp_path / "held.jsonl", question_rows(3, 3))
    sets = {name: {"kind": "jsonl", "path": f"{name}.jsonl", "limit": 3} for name in ("alpha", "beta")}
    path = write_study(
        tmp_path,
        model,
        attribution={"method": method, "max_tokens": 16, "projections": 2, "top_k": 2, "preconditioner": {"docs": 9}},
        benchmarks=sets | {"twin": dict(sets["alpha"])},  # its queries do not say where it stands among the others
        probes={"held": {"kind": "jsonl", "path": "held.jsonl"}},
        analysis={"draws": 100},
        **sections,
    )

    def on_the_model():
        pipeline = open_study(path, tmp_path / "store")
        built = [one.output for one in pipeline.run(until) if not one.reused]
        scores = pipeline.table("document_scores").sort_by([("benchmark", "ascending"), ("doc_id", "ascending")])
        costly = {output.stage for output in built if pipeline.stage(output.stage).uses_gpu(pipeline.study)}
        return costly - {"preflight"}, scores  # its check of the model is no part of a score

    written, loaded = yaml.safe_load(path.read_text()), load_study(path)
    stages, scores = on_the_model()
    assert stages > {"query_gradients", "shard_scores", until}
    for seed in range(6):
        path.write_text(edited(written, loaded, model, random.Random(seed)))
        assert on_the_model() == (set(), scores), path.read_text()
    written["attribution"]["max_tokens"] = 15
    path.write_text(yaml.safe_dump(written))
    pipeline = open_study(path, tmp_path / "store")
    assert "shard_scores" in {one.output.stage for one in pipeline.run("shard_scores") if not one.reused}


def test_other_sizes_of_the_sketch_and_its_fit_do_not_repeat_preflight(tmp_path, tiny_model):
    def address(**attribution):
        study = write_study(tmp_path, tiny_model, recipe={}, attribution={"max_tokens": 64, **attribution})
        (pipeline := open_study(study, tmp_path / "root")).run("model_shapes")
        return pipeline.output("preflight").fingerprint

    assert address() == address(projections=3, projection_dim=4, preconditioner={"docs": 7}) == address(max_tokens=32)
    assert address() != address(method="kronecker")
