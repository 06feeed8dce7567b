"""The census, and the forecast that is made from it."""

import csv
import math
import random
import re
import statistics
import unicodedata
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import yaml
from decisions_support import FORMATS, MIXTURES, TOPICS, command, documents, planted_study, without_model, words_of
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write_jsonl

from capprov import CapprovError
from capprov.corpus.census import census_shares
from capprov.files.words import SIGN
from capprov.files.words import words_of as hashed_words
from capprov.mixing.forecast import fitted_to_runs


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return without_model(tmp_path_factory.mktemp("forecast"))


def losses_of(forecast):
    return {(row["run"], row["benchmark"]): row["loss"] for row in forecast.losses.to_pylist()}


@settings(max_examples=200)
@given(st.lists(st.text("ab É1é_-. \n水壶ก้ß", max_size=12), min_size=1, max_size=4), st.booleans())
def test_words_are_those_of_a_plain_split(texts, with_signs):
    folded = (unicodedata.normalize("NFKC", text).casefold() for text in texts)
    expected = [re.findall(r"[水壶ก้]|[abé1s]+" + r"|[-_.\n]" * with_signs, text) for text in folded]
    found, every = hashed_words(texts, with_signs), [word for own in expected for word in own]
    assert found.hashes[found.hashes & SIGN == 0].tolist() == hashed_words(texts).hashes.tolist()
    assert np.diff(found.offsets).tolist() == list(map(len, expected)) and found.lengths.tolist() == list(
        map(len, every)
    )
    assert len(set(zip(every, found.hashes, strict=True))) == len(set(every)) == len(set(found.hashes))


def test_the_losses_are_those_of_counting_by_hand(study):
    def words(text):
        return re.findall(r"\w+|[^\w ]", text.lower())

    counts = {topic: Counter() for topic in TOPICS}
    for row in {row["text"]: row for row in documents()[::-1]}.values():  # some stubs are copies
        counts.get(row.get("topic"), Counter()).update(words(row["text"]))
    usual = statistics.median(own.total() for own in counts.values())
    sizes = [min(own.total(), usual) for own in counts.values()]
    items = study.file.with_name("beta.jsonl").read_text()
    target, total = [word for line in items.splitlines() for word in words(yaml.safe_load(line)["text"])], [0, 0]
    for word in target:
        frequencies = [own[word] / own.total() for own in counts.values()]
        mean = np.average(frequencies, weights=sizes)
        owns = [min(own.total() / (own.total() + usual), 0.5) for own in counts.values()]
        squares = [(own * one + (1 - own) * mean + 1e-6) ** 2 for own, one in zip(owns, frequencies, strict=True)]
        weight = -math.log(mean + 1e-6)
        total = [total[0] - weight * math.log(np.dot([0.1, 0.8, 0.1, 0], squares)) / 2, total[1] + weight]
    losses = losses_of(study.forecast(study.file.with_name("mixtures.csv")))
    assert losses["green", "beta"] == pytest.approx(total[0] / total[1], rel=3e-3)
    assert losses["green", "beta"] < losses["even", "beta"] < losses["wet", "beta"]
    assert losses["wet", "alpha"] < losses["even", "alpha"] < losses["green", "alpha"]


def test_a_study_without_a_model_plans_runs_and_says_what_it_lacks(study):
    assert "census" in command("plan", study).stdout and not any(
        one.uses_gpu(study.study) for one in study.stages.values()
    )
    assert "has no `model`" in command("run", study).stdout and "word_counts" in command("status", study).stdout
    for arguments in (
        ["mix", "--target", "alpha", "--tokens", 100, "--training", "continued"],
        ["query"],
        ["export", "--what", "bins", "--out", study.store.root / "x"],
        ["plan", "--hours", 1],
    ):
        with pytest.raises(CapprovError, match="no `model`"):
            command(arguments[0], study, *arguments[1:])


@pytest.mark.parametrize(
    "typed",
    [
        "Run;Rivers;GARDENS;markets\nwet;0,8;0,1;0,1\n",
        "run,markets,rivers,gardens,stubs\nwet,10%,80%,10%,\n",
        ",run,rivers,gardens,markets\n0,wet,800,100,100\n",
    ],
)
def test_a_table_is_read_as_people_save_it(study, tmp_path, typed):
    (tmp_path / "typed.csv").write_text(typed)
    rows = list(csv.DictReader(command("forecast", study, tmp_path / "typed.csv").stdout.splitlines()))
    clean = losses_of(study.forecast(pd.DataFrame({"run": ["wet"], "rivers": 0.8, "gardens": 0.1, "markets": 0.1})))
    assert {(row["run"], row["benchmark"]): float(row["loss"]) for row in rows} == pytest.approx(clean)


@pytest.mark.parametrize(
    ("mixtures", "runs", "message"),
    [
        ("run,rivers,gardnes\na,1,0\n", None, "'gardnes' is no topic of the study. Did you mean 'gardens'"),
        ("name,rivers,gardens\na,1,0\n", None, "no column `run`"),
        ("run,rivers,gardens\na,1,0\na,0,1\n", None, r"mixtures\.csv:3: the run 'a' is already on line 2"),
        ("run,rivers,gardens\na,1,-1\n", None, r"mixtures\.csv:2: shares must not be negative"),
        ("run,rivers,gardens\na,1,half\n", None, r"mixtures\.csv:2: gardens is 'half'"),
        (MIXTURES, "run,alpha\nwett,1\n", r"runs\.csv:2: the mixtures have no run 'wett'. Did you mean 'wet'"),
        (MIXTURES, "run,gamma\nwet,1\n", "no column is a benchmark of the study"),
        (MIXTURES, "run,alpha\nwet,1\neven,2\n", "alpha has a loss for 2 runs"),
    ],
)
def test_a_mistake_in_a_table_is_named(study, tmp_path, mixtures, runs, message):
    (tmp_path / "mixtures.csv").write_text(mixtures)
    (tmp_path / "runs.csv").write_text(runs or "")
    with pytest.raises(CapprovError, match=message):
        study.forecast(tmp_path / "mixtures.csv", runs and tmp_path / "runs.csv")


def test_columns_may_be_bins_or_formats(study):
    bins = pd.DataFrame({"run": ["a", "b"], "rivers-long": [1, 0], "Gardens × short": [0, 1]})
    losses = losses_of(study.forecast(bins))
    assert losses["a", "alpha"] < losses["b", "alpha"] and losses["b", "beta"] < losses["a", "beta"]
    assert len(study.forecast(pd.DataFrame({"run": ["a"], **dict.fromkeys(FORMATS, 0.5)})).losses) == 2


def test_a_later_probe_needs_no_new_census_and_its_items_do_not_count(tmp_path):
    rng = random.Random(0)
    items = [{"text": f"kettle lantern anvil {words_of('gardens', rng, 9)}"} for _ in range(10)]
    rows = documents() + [
        {"id": f"leak{n}", **item, "topic": "markets", "format": "long"} for n, item in enumerate(items)
    ]
    without_model(tmp_path, rows).forecast(tmp_path / "mixtures.csv")
    write_jsonl(tmp_path / "exam.jsonl", items)
    later = without_model(tmp_path, rows, probes={"exam": {"kind": "jsonl", "path": "exam.jsonl", "limit": 5}})
    assert "census" not in {one.output.stage for one in later.run() if not one.reused}
    notes = " ".join(later.forecast(tmp_path / "mixtures.csv").notes)
    assert "were not counted: 10" in notes and re.search(r"\d\d% of the text of exam is in words that no region", notes)


def test_a_script_without_spaces_and_an_empty_region(tmp_path):
    """Both regions have the same characters, and differ only in their order."""
    rng, phrases = random.Random(0), {"rivers": ["山水", "天地", "日月"], "gardens": ["水山", "地天", "月日"]}

    def text(topic):
        return "".join(rng.choices(phrases[topic], k=40))

    write_jsonl(tmp_path / "own.jsonl", [{"text": text("rivers")} for _ in range(4)])
    rows = [
        {"id": f"{topic}{n}", "text": text(topic), "topic": topic, "format": "long"}
        for topic in phrases
        for n in range(9)
    ]
    study = without_model(tmp_path, rows, benchmarks={"own": {"kind": "jsonl", "path": "own.jsonl"}})
    losses = losses_of(made := study.forecast(tmp_path / "mixtures.csv"))
    assert losses["wet", "own"] < losses["green", "own"] - 0.2
    assert "has no text of markets" in " ".join(made.notes)


def test_signs_tell_regions_apart_and_do_not_hide_a_test_item(tmp_path):
    rng, signs = random.Random(0), {"rivers": " $ ", "gardens": " , "}

    def text(topic):
        return signs[topic].join(words_of("markets", rng, 20).split())

    items = [{"text": text("rivers")} for _ in range(4)]
    write_jsonl(tmp_path / "own.jsonl", items)
    texts = [(topic, text(topic)) for topic in signs for _ in range(9)] + [
        ("gardens", items[0]["text"].replace("$", ";"))
    ]
    rows = [{"id": str(at), "text": own, "topic": topic, "format": "long"} for at, (topic, own) in enumerate(texts)]
    study = without_model(tmp_path, rows, benchmarks={"own": {"kind": "jsonl", "path": "own.jsonl"}})
    losses = losses_of(made := study.forecast(tmp_path / "mixtures.csv"))
    assert losses["wet", "own"] < losses["green", "own"] - 0.1 and "were not counted: 1." in " ".join(made.notes)


def test_runs_teach_what_words_miss_and_each_is_judged_when_left_out(study):
    rng = np.random.default_rng(0)
    mixtures = pd.DataFrame(rng.dirichlet([0.7] * 4, 60), columns=list(TOPICS)).assign(run=list(map(str, range(60))))
    counted = study.forecast(mixtures).losses.to_pandas().query("benchmark == 'alpha'").loss.to_numpy()
    truth = 3 + 0.2 * counted - 0.5 * np.sqrt(mixtures.stubs.to_numpy()) + rng.normal(0, 0.01, 60)
    made = study.forecast(mixtures, pd.DataFrame({"run": mixtures.run[:20], "alpha": truth[:20]}))
    (fit,), rows = made.fits.to_pylist(), made.losses.to_pandas().query("benchmark == 'alpha'")
    assert rows.loss[20:].to_numpy() == pytest.approx(truth[20:], abs=0.05) and rows.measured.count() == 20
    assert fit["runs"] == 20 and fit["spearman"] > 0.95 > fit["without_runs"] and 0.005 < fit["error"] < 0.03
    assert "losses of beta, which the runs lack" in made.notes[0]


def test_a_run_that_is_left_out_does_not_predict_itself():
    rng = np.random.default_rng(0)
    mixtures, noise = rng.dirichlet(np.ones(24), 30), rng.normal(size=30)
    assert np.corrcoef(fitted_to_runs(mixtures, rng.normal(size=30), noise)[1], noise)[0, 1] < 0.3


@given(st.lists(st.integers(0, 10**12), min_size=1, max_size=50), st.sampled_from([1000, 2 * 10**8]))
def test_the_census_is_bounded_and_keeps_small_bins_whole(tokens, most):
    shares = census_shares(tokens := np.array(tokens), most)
    assert min(tokens.sum(), most) / 2 <= shares @ tokens <= most and (shares[tokens <= most / len(tokens)] == 1).all()


def test_a_run_prints_the_ranking_by_words_before_it_tries_the_model(tmp_path, tiny_model):
    pipeline = planted_study(tmp_path, tiny_model)
    assert pipeline.order().index("word_counts") < pipeline.order().index("preflight")
    said = command("run", pipeline, "--until", "forecast").stderr
    assert re.search(r"alpha +rivers\b.*\n +beta +gardens\b", said, re.IGNORECASE)
