"""Mixtures for a new model, which minimise the forecast loss."""

import csv
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from decisions_support import TOPICS, command, documents, without_model, written_records
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize
from support import write_jsonl
from typer.testing import CliRunner

from capprov import CapprovError, open_study
from capprov.mixing.forecast import WordModel, least_loss
from capprov_assets.cli import app


def labelled():
    return [row for row in documents() if "topic" in row]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    named = {"wet": {"targets": "alpha", "tokens": 1000, "by": "topic"}}
    return without_model(tmp_path_factory.mktemp("new"), labelled(), mixtures=named)


def column(mixture, name):
    return mixture.weights.to_pandas().set_index("topic")[name]


def forecast(study, shares):
    table = pd.DataFrame(shares, columns=list(TOPICS)).assign(run=[f"{at:04}" for at in range(len(shares))])
    return study.forecast(table).losses.to_pandas().pivot(index="run", columns="benchmark", values="loss")


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 10**6), st.integers(2, 12), st.sampled_from([1, 1.2, 3, 1000]), st.integers(0, 2))
def test_the_solver_agrees_with_a_general_one(seed, regions, ratio, guards):
    rng = np.random.default_rng(seed)
    target, *protected = (
        WordModel(rng.lognormal(0, 2, (regions, 30)), rng.dirichlet(np.ones(30)) / 2) for _ in range(1 + guards)
    )
    natural, movable = rng.dirichlet(np.ones(regions)), np.r_[True, rng.random(regions - 1) < 0.8]
    shares = least_loss([(1, target)], protected, natural, ratio, movable)
    assert shares.sum() == pytest.approx(1, abs=1e-12) and shares[~movable] == pytest.approx(natural[~movable])
    assert (shares >= 0).all() and (shares <= ratio * natural + 1e-12).all()
    assert all(model.change(natural, shares) <= 1e-9 for model in protected)
    limits = [{"type": "ineq", "fun": lambda own, model=model: model.change(own, natural)} for model in protected]
    best = optimize.minimize(
        lambda own: target.change(natural, own),
        natural,
        method="SLSQP",
        bounds=optimize.Bounds(np.where(movable, 1e-12, natural), np.where(movable, ratio * natural, natural)),
        constraints=[{"type": "eq", "fun": lambda own: own.sum() - 1}, *limits],
    )
    assert target.change(natural, shares) <= best.fun + 2e-4


def test_no_mixture_under_the_cap_has_a_lower_forecast(study):
    made = study.mix({"alpha": 3, "beta": 1}, 2000, max_repeats=3, by="topic")
    caps, drawn = 3 * column(made, "corpus_tokens") / 2000, np.random.default_rng(0).dirichlet([0.5] * 4, 900)
    rivals = drawn[(drawn <= caps.to_numpy()).all(1)]
    losses = forecast(study, [column(made, "weight").to_numpy(), column(made, "natural_weight").to_numpy(), *rivals])
    assert len(rivals) > 50 and np.argmin(3 * losses.alpha + losses.beta) == 0
    assert (column(made, "weight") <= caps + 1e-12).all()
    effects = {row["benchmark"]: row["effect"] for row in made.effects.to_pylist()}
    assert effects == pytest.approx((losses.iloc[1] - losses.iloc[0]).to_dict())


def test_a_protected_benchmark_loses_nothing(study):
    free, held = (study.mix("alpha", 1000, by="topic", protect=names) for names in ([], "beta"))
    shares = [column(held, "natural_weight"), column(free, "weight"), column(held, "weight")]
    natural, unprotected, protected = forecast(study, [one.to_numpy() for one in shares]).itertuples()
    assert protected.beta <= natural.beta < unprotected.beta and unprotected.alpha < protected.alpha < natural.alpha
    assert any("Protecting beta changes" in note for note in held.notes)


def test_the_general_loss_is_the_divergence_of_the_words(study):
    counts = {topic: Counter() for topic in TOPICS}
    for row in {row["text"]: row for row in labelled()[::-1]}.values():
        counts[row["topic"]].update(row["text"].replace(".", " .").split())
    table = pd.DataFrame(counts).fillna(0).T
    sizes, frequencies = table.sum(axis=1).to_numpy(), table.div(table.sum(axis=1), axis=0).to_numpy()
    own = np.minimum(sizes / (sizes + np.median(sizes)), 0.5)[:, None]
    smoothed = own * frequencies + (1 - own) * np.average(frequencies, 0, np.minimum(sizes, np.median(sizes)))
    made = study.mix("alpha", 1000, by="topic")
    before, after = (column(made, name).to_numpy() @ smoothed for name in ("natural_weight", "weight"))
    assert made.general_loss == pytest.approx(before @ np.log(before / after), rel=1e-2) and made.general_loss > 0.1
    assert f"{made.general_loss:.3f} nats" in made.notes[0]


def test_a_target_can_be_avoided(study):
    printed = command("mix", study, "--target", "alpha=-1", "--tokens", 1000, "--by", "topic").stdout
    weights = {row["topic"]: float(row["weight"]) for row in csv.DictReader(printed.splitlines())}
    assert weights["rivers"] < 0.01 and min(weights["gardens"], weights["markets"]) > 0.3
    assert study.mix({"alpha": -1}, 1000).effects["role"].to_pylist() == ["avoided", None]
    with pytest.raises(CapprovError, match="targets alpha: a weight must be above 0, or below"):
        study.mix({"alpha": 0}, 1000)


def test_the_studys_own_mixture_is_an_asset(study):
    study.run()
    assert study.table("mixture_weights")["weight"].equals(study.mixture("wet").weights["weight"])


def test_a_region_of_test_items_gets_no_weight_for_them_and_none_is_written(tmp_path):
    items = [json.loads(line) for line in without_model(tmp_path).file.with_name("beta.jsonl").read_text().splitlines()]
    leaks = [item | {"id": f"leak{at}", "topic": "markets", "format": "long"} for at, item in enumerate(items)]
    clean = without_model(tmp_path).mix("beta", 1500, max_repeats=2, by="topic")
    made = without_model(tmp_path, documents() + leaks).mix("beta", 1500, max_repeats=2, by="topic")
    # Rivers and markets are equally useless for it, so the least difference may split the rest between them.
    assert column(made, "weight")["gardens"] == pytest.approx(column(clean, "weight")["gardens"], abs=0.01)
    effects = [own.effects.to_pandas().set_index("benchmark").effect["beta"] for own in (made, clean)]
    assert effects[0] == pytest.approx(effects[1], rel=0.01) and "were not counted: 16." in " ".join(made.notes)
    assert made.weights["status"].to_pylist() == ["scored"] * 4 + ["unlabelled"]
    made.export(documents=tmp_path / "out")
    ids = Counter(record["id"] for record in written_records(tmp_path / "out"))
    assert max(ids.values()) == 2 and not any(name.startswith("leak") for name in ids)


def test_a_corpus_that_proves_to_be_all_test_items_is_refused(tmp_path):
    item = without_model(tmp_path).file.with_name("beta.jsonl").read_text().splitlines()[0]
    rows = [row | {"note": item} if "topic" in row else row for row in documents()]
    with pytest.raises(CapprovError, match="outside the documents that hold a test item"):
        without_model(tmp_path, rows).mix("beta", 200, by="topic").export(documents=tmp_path / "out")


def test_init_without_a_model_leads_to_a_mixture(study, tmp_path):
    chats = [row | {"messages": [{"role": "assistant", "content": row.pop("text")}]} for row in labelled()]
    given = ["--corpus", str(write_jsonl(tmp_path / "chats.jsonl", chats))]
    given += ["--benchmark", str(study.file.with_name("beta.jsonl"))]
    assert "capprov mix" in CliRunner().invoke(app, ["init", str(tmp_path), *given]).stderr
    made = open_study(tmp_path / "study.yaml", tmp_path / "store").mix("beta", 1000, by="topic")
    assert column(made, "weight").idxmax() == "gardens"
