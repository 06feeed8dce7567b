"""Past a limit comes a quick refusal that names it, and real sizes are far inside."""

import json
import subprocess
import sys

import pytest
import yaml
from operations_support import REPOSITORY, toy

from capprov import CapprovError
from capprov.analysis.compare import compare_files
from capprov.study import load_study

STUDY = {
    "name": "big",
    "corpus": {"paths": "corpus.jsonl"},
    "model": {"documents": "some/model"},
    "benchmarks": {"mine": {"kind": "gsm8k"}},
}
LIMITS = (REPOSITORY / "docs/limits.md").read_text()
UNDER_A_CAP = """
import json, resource, sys, time
from capprov import CapprovError
from capprov.study import load_study
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**29,) * 2)
for path in sys.argv[1:]:
    start = time.process_time()
    try:
        load_study(path)
    except CapprovError as error:
        print(json.dumps([str(error), time.process_time() - start]))
"""


def load(folder, **sections):
    (folder / "study.yaml").write_text(json.dumps(STUDY | sections))
    return load_study(folder / "study.yaml")


def labels(topics, formats):
    return {"taxonomy": {"topics": [f"t{i}" for i in range(topics)], "formats": [f"f{i}" for i in range(formats)]}}


@pytest.mark.parametrize(
    ("key", "limit"),
    [
        ("attribution.projections", 256),
        ("attribution.max_tokens", 2**24),
        ("attribution.batch_tokens", 2**24),
        ("attribution.top_k", 10**7),
        ("attribution.query_top_k", 100_000),
        ("attribution.preconditioner.docs", 10**15),
        ("sample.docs_per_bin", 10**15),
        ("evaluation.max_new_tokens", 2**24),
        ("unlearning.trainer.lora_rank", 4096),
        ("compute.gpu.cpus", 4096),
        ("compute.cpu.retries", 1000),
    ],
)
def test_a_number_may_reach_its_stated_limit_and_not_pass_it(tmp_path, key, limit):
    def sections(value):
        for name in reversed(key.split(".")):
            value = {name: value}
        return value

    assert load(tmp_path, **sections(limit)).name == "big"
    with pytest.raises(CapprovError, match=f"study.yaml:1: {key}: the limit is {limit:,}"):
        load(tmp_path, **sections(limit + 1))
    assert f"{limit:,}" in LIMITS


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"attribution": {"projections": 1, "projection_dim": 1025}}, "projection_dim: the limit is 1,024"),
        ({"attribution": {"projections": 32, "projection_dim": 256}}, "is 2,097,152, and the limit is 1,048,576"),
        ({"analysis": {"draws": 200_000}}, "analysis.draws: with 576 bins the limit is 104,166"),
        ({"analysis": {"draws": 10**6 + 1}, "labels": labels(2, 2)}, "analysis.draws: the limit is 1,000,000"),
        ({"labels": labels(2001, 1)}, "labels.taxonomy.topics: it has 2,001 entries, and the limit is 2,000"),
        ({"labels": labels(200, 101)}, "20,200 bins, and the limit is 20,000"),
        ({"probes": {f"p{i}": {"kind": "bbq"} for i in range(500)}}, "there are 501, and the limit is 500"),
        ({"unlearning": {"seeds": list(range(101))}}, "unlearning.seeds: it has 101 entries"),
        ({"analysis": {"consensus": ["mine"] * 10_001}}, "the limit is 10,000"),
    ],
)
def test_sizes_that_multiply_have_limits(tmp_path, sections, message):
    with pytest.raises(CapprovError, match=message):
        load(tmp_path, **sections)


def test_a_large_real_study_is_inside_every_limit(tmp_path):
    study = load(
        tmp_path,
        labels=labels(100, 50),
        sample={"tokens_per_bin": 10**11, "seed": 2**64 - 1},
        attribution={"projections": 16, "projection_dim": 256, "max_tokens": 2**20},
        analysis={"draws": 10_000},
        probes={f"p{i}": {"kind": "bbq"} for i in range(300)},
        mixtures={"all": {"targets": "mine", "tokens": "30T"}},
    )
    assert (study.taxonomy.size, len(study.query_sets)) == (5000, 301)


def test_aliases_work_and_expand_a_variable_once(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLIT", "${NOT_A_VARIABLE}")
    text = "probes:\n  a: &a {kind: bbq, split: '${SPLIT}'}\n  b: *a\n  c: {<<: *a, limit: 3}\n"
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(STUDY) + text)
    probes = load_study(tmp_path / "study.yaml").probes
    assert [(own.split, own.limit) for own in probes.values()] == [(["${NOT_A_VARIABLE}"], n) for n in (100, 100, 3)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_that_stands_for_too_much_is_refused_quickly_in_little_memory(tmp_path):
    def doubling(line):
        return "a0: &a0 {x: y}\n" + "".join(line.format(i + 1, i) for i in range(60))

    files = {
        "limit of 100,000 values": doubling("a{0}: &a{0} [*a{1}, *a{1}]\n"),
        "passes the limit of 100,000": doubling("a{0}: &a{0} {{<<: [*a{1}, *a{1}]}}\n"),
        "limit of 4 MiB": f"a: &a {'x' * 10**4}\nb: [{'*a, ' * 10**4}]",
        "nested more than 30 deep": "a: " + "[" * 10**4,
        "contains itself": "a: &a [*a]",
        "a key cannot be a list": "? [a]\n: b",
        "limit for a study file is 4 MiB": "#" * (2**22 + 1),
    }
    for at, text in enumerate(files.values()):
        (tmp_path / f"{at}.yaml").write_text(text)
    command = [sys.executable, "-c", UNDER_A_CAP, *(tmp_path / f"{at}.yaml" for at in range(len(files)))]
    for expected, line in zip(files, subprocess.check_output(command, text=True).splitlines(), strict=True):
        message, seconds = json.loads(line)
        assert expected in message and seconds < 5


def test_too_many_shards_are_refused_before_one_is_built(tmp_path):
    with pytest.raises(CapprovError, match=r"50,001 shards, and the limit is 50,000\. Raise sample\.wave_size"):
        toy(tmp_path, words={f"s{i}": "x" for i in range(50_001)}).run()
    assert not (tmp_path / "builds.log").exists()


@pytest.mark.parametrize(
    ("shape", "draws", "message"),
    [
        ((501, 2, 2), 100, "501 maps, and the limit is 500"),
        ((1, 2001, 1), 100, "2,001 labels on one axis"),
        ((1, 200, 101), 100, "20,200 bins"),
        ((1, 1001, 300), 100, "the limit is 300,000 rows"),
        ((2, 2, 2), 10**6 + 1, "--draws: with 4 bins the limit is 1,000,000"),
    ],
)
def test_bin_score_files_have_limits(tmp_path, shape, draws, message):
    maps, topics, formats = map(range, shape)
    rows = (f"m{m},t{t},f{f},{t * 7 + f}\n" for m in maps for t in topics for f in formats)
    (tmp_path / "a.csv").write_text("benchmark,topic,format,mean_score\n" + "".join(rows))
    with pytest.raises(CapprovError, match=message):
        compare_files([tmp_path / "a.csv"], draws)
