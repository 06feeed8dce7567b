"""`capprov mix` on a real study, and the files that it writes for trainers."""

import csv
import json
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml
from decisions_support import command, documents, planted_study
from support import write_study
from transformers import AutoTokenizer

from capprov import CapprovError, open_study
from capprov.mixing.trainers import weborganizer
from capprov.study.mixing import MixtureSettings
from capprov.study.taxonomy import CLASSIFIER_ORDER, WEB_ORGANIZER

MIXTURES = {"<first>": {"targets": {"alpha": 3, "beta": 1}, "tokens": "1K", "max_repeats": 2}}
ALPHA = ("--target", "alpha", "--tokens", 1000)


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_model):
    pipeline = planted_study(tmp_path_factory.mktemp("mix"), tiny_model, mixtures=MIXTURES)
    pipeline.run()
    return pipeline


@pytest.fixture(scope="module")
def token_ids(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    return {row["id"]: tokenizer(row["text"])["input_ids"] for row in documents()}


def gains(mixture):
    rows = mixture.weights.to_pandas().fillna("").groupby("topic")[["weight", "natural_weight"]].sum()
    return rows.weight / rows.natural_weight


def test_the_csv_is_in_tokens_and_keeps_what_was_not_scored(study, token_ids):
    done = command("mix", study, *ALPHA, "--max-repeats", 1.5)
    rows, tokens = {(r["topic"], r["format"]): r for r in csv.DictReader(done.stdout.splitlines())}, Counter()
    for row in {row["text"]: row for row in documents()[::-1]}.values():  # some stubs are copies
        tokens[row.get("topic", ""), row.get("format", "")] += len(token_ids[row["id"]])
    assert rows.keys() == tokens.keys() and sum(float(row["weight"]) for row in rows.values()) == pytest.approx(1)
    for (topic, format), row in rows.items():
        assert float(row["natural_weight"]) == pytest.approx(tokens[topic, format] / tokens.total())
        assert float(row["repeats"]) == pytest.approx(1000 * float(row["weight"]) / tokens[topic, format])
        assert float(row["repeats"]) <= 1.5 and abs(int(row["tokens"]) - 1000 * float(row["weight"])) <= 0.5
        assert row["status"] == {"": "unlabelled", "stubs": "unsampled"}.get(topic, "scored")
        assert (row["weight"] == row["natural_weight"]) == (row["status"] != "scored")


def test_a_mixture_of_part_of_the_corpus_says_so_and_needs_every_label_for_documents(study, tiny_model, tmp_path):
    def part(**more):
        labels = yaml.safe_load(study.file.read_text())["labels"] | {"scope": "sample"} | more
        corpus = {"paths": ["corpus.jsonl"], "file_share": 0.5}
        pipeline = planted_study(tmp_path, tiny_model, study.store.root, labels=labels, corpus=corpus)
        pipeline.run("bin_matrices")
        return pipeline.mix("alpha", 300)

    notes = " ".join((whole := part()).notes)  # its bins of stubs never fill, so every document is labelled
    assert "corpus.file_share: 0.5" in notes and "labels.scope" not in notes
    assert not any("corpus.file_share" in note or "labels.scope" in note for note in study.mix("alpha", 300).notes)
    whole.export(documents=tmp_path / "part")
    study.mix("alpha", 300).export(documents=tmp_path / "all")
    written = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("part", "all")]
    assert written[0] == written[1] != {}
    capped = part(max_docs=len(documents()) * 3 // 4)
    assert any("labels.scope" in note for note in capped.notes)
    with pytest.raises(CapprovError, match=r"Set labels\.scope: all"):
        capped.export(documents=tmp_path / "capped")


def test_a_comparison_that_cannot_be_made_names_its_key(study, tiny_model, tmp_path):
    with pytest.raises(CapprovError, match=r"report\.compare_with: .*nowhere\.yaml"):
        planted_study(tmp_path, tiny_model, report={"compare_with": "nowhere.yaml"}).plan()
    smaller = {"sample": {"docs_per_bin": 3, "wave_size": 3, "min_tokens": 8}, "name": "smaller"}
    other = planted_study(tmp_path, tiny_model, study.store.root, report={"compare_with": str(study.file)}, **smaller)
    with pytest.raises(CapprovError, match=r"report\.compare_with: alpha: .* samples differ.* remove it"):
        other.run("comparison")


@pytest.mark.parametrize("by", ["bin", "topic"])
def test_each_target_raises_its_own_topic_by_its_weight(study, by):
    assert gains(study.mix("alpha", 300, by=by)).idxmax() == "rivers"
    assert gains(study.mix("beta", 300, by=by)).idxmax() == "gardens"
    mostly_alpha, mostly_beta = (gains(study.mix({"alpha": w, "beta": 1}, 300, by=by)) for w in (4, 0.25))
    assert mostly_alpha["rivers"] > mostly_beta["rivers"] and mostly_alpha["gardens"] < mostly_beta["gardens"]


def test_protecting_a_benchmark_lifts_its_effect_to_zero_at_a_cost(study):
    free, held = (study.mix("alpha", 1000, protect=names) for names in ([], "beta"))
    before, after = (dict(zip(*one.effects.select(["benchmark", "effect"]).to_pydict().values(), strict=True))
                     for one in (free, held))  # fmt: skip
    assert before["beta"] < -0.05 and 0 <= after["beta"] < 1e-3 and 0 < after["alpha"] < before["alpha"]
    assert any("Protecting beta" in note for note in held.notes)


def test_a_map_of_noise_gives_the_natural_mixture_and_says_so(tmp_path, tiny_model):
    noise = open_study(write_study(tmp_path, tiny_model, analysis={"draws": 100}), tmp_path / "store")
    with pytest.raises(CapprovError, match=r"`capprov run .*study\.yaml --root .*store` builds it"):
        noise.mix("alpha", 100)
    for asset in ("bin_matrices", "corpus_statistics"):
        noise.run(asset)
    made = noise.mix("alpha", 100)
    assert made.weights["weight"] == made.weights["natural_weight"] and "too noisy to act on" in " ".join(made.notes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "alpha", "--tokens", "1M"], "max-repeats cannot be kept"),
        (["--target", "alfa", "--tokens", "10"], "no benchmark or probe is called 'alfa'.*alpha"),
        (["--target", "alpha=0", "--tokens", "10"], "targets alpha: a weight must be above 0"),
        (["--target", "alpha=nan", "--tokens", "10"], "targets alpha"),
        (["--target", "alpha", "--tokens", "1.000"], "no number of tokens"),
        ([*ALPHA, "--protect", "gamma"], "called 'gamma'"),
        ([*ALPHA, "--max-repeats", "0"], "max_repeats: .*greater than 0"),
        ([*ALPHA, "--format", "olmo"], "unknown format"),
        ([*ALPHA, "--format", "weborganizer"], "WebOrganizer has no topic 'rivers'"),
        ([*ALPHA, "--format", "megatron", "--sequence-length", "2048"], "below the budget of 1,000"),
        (["--target", "alpha"], "give --tokens"),
        (["--mixture", "second"], "no mixture 'second'"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_with_the_cause(study, arguments, message):
    with pytest.raises(CapprovError, match=message):
        command("mix", study, *arguments)


def test_the_study_file_is_not_overwritten(study):
    with pytest.raises(CapprovError, match="is the study file"):
        command("mix", study, *ALPHA, "--format", "levanter", "--out", study.file)


@pytest.mark.parametrize("typed", [2_500_000_000, 2.5e9, "2.5e9", "2.5B", "2500m", "2,500,000,000", "2_500_000_000"])
def test_a_budget_is_read_as_people_type_it(typed):
    assert MixtureSettings(targets="a", tokens=typed).tokens == 2_500_000_000


def test_a_named_mixture_is_an_asset_and_a_section(study):
    stored, made = study.table("mixture_weights"), study.mix({"alpha": 3, "beta": 1}, 1000, max_repeats=2)
    assert stored.drop_columns("mixture").to_pylist() == made.weights.to_pylist()
    assert command("mix", study, "--mixture", "<first>").stdout == made.export()
    assert {"bin_matrices", "corpus_statistics"} <= set(study.order("mixtures"))
    page = study.output("report").file("report.html").read_text()
    assert "What should I train on?" in page and "The mixture &lt;first&gt;" in page and "<first>" not in page
    assert made.chart().to_dict() and study.chart("alpha").to_dict() and "natural_weight" in made._repr_html_()


def test_the_documents_go_to_a_new_folder_which_may_also_hold_the_table(study, tmp_path):
    command("mix", study, *ALPHA, "--documents", tmp_path, "--out", tmp_path / "mixture.csv")
    for row in csv.DictReader((tmp_path / "mixture.csv").open()):
        chosen = [json.loads(line) for line in Path(row["file"]).read_text().splitlines()] if row["file"] else []
        assert len(chosen) == int(row["documents"]) and all(one.get("topic", "") == row["topic"] for one in chosen)
    with pytest.raises(CapprovError, match="no empty folder"):
        command("mix", study, *ALPHA, "--documents", tmp_path)


def test_each_trainers_files_hold_whole_sequences_at_the_weights(study, token_ids, tmp_path):
    made, length = study.mix("alpha", 3000), 8
    wanted = {f"{row['topic']}-{row['format']}": row["weight"] for row in made.weights.to_pylist()}
    own = {name: weight for name, weight in wanted.items() if 3000 * weight >= 32 * length}
    expected = pytest.approx(own | {"merged.regions": 1 - sum(own.values())}, abs=0.004)
    levanter = yaml.safe_load(made.export("levanter", tmp_path / "levanter", length))
    olmo = yaml.safe_load(made.export("OLMo-core", tmp_path / "olmo", length))["sources"]
    blend = made.export("Megatron-LM", tmp_path / "megatron", length).split()
    assert len(own) > 1 and {one["source_name"]: one["target_ratio"] for one in olmo} == expected
    assert {
        Path(prefix).name: float(weight) for weight, prefix in zip(blend[::2], blend[1::2], strict=True)
    } == expected
    assert levanter["train_weights"] == pytest.approx(expected.expected, abs=0.01)
    documents = [[*ids, 0] for ids in token_ids.values()]
    for source in olmo:
        array = np.memmap(source["paths"][0], np.uint16, "r")
        assert len(array) * source["max_repetition_ratio"] >= int(3000 * source["target_ratio"])
        if source["source_name"] in own:
            pieces = [piece.tolist() for piece in np.split(array, np.flatnonzero(array == 0)[:-1] + 1)]
            assert len(array) % length == 0 and sum(piece not in documents for piece in pieces) <= 1
    for prefix in blend[1::2]:
        index, data = Path(f"{prefix}.idx").read_bytes(), np.fromfile(f"{prefix}.bin", "<u2")
        ends = np.flatnonzero(data == 0) + 1
        count = len(ends)
        assert index[:9] == b"MMIDIDX\0\0" and struct.unpack_from("<QBQQ", index, 9) == (1, 8, count, count + 1)
        lengths, starts = np.frombuffer(index, "<i4", count, 34), np.frombuffer(index, "<i8", count, 34 + 4 * count)
        assert (lengths.cumsum() == ends).all() and (starts == 2 * (ends - lengths)).all()
        assert np.frombuffer(index, "<i8", offset=34 + 12 * count).tolist() == list(range(count + 1))
        assert len(data) % length == 1 or Path(prefix).name not in own


def test_the_command_says_what_the_trainer_needs(study):
    said = command("mix", study, *ALPHA, "--format", "megatron", "--sequence-length", 100).stderr
    assert "--seq-length 100 --train-samples 9 --train-data-path" in " ".join(said.split())


def test_weborganizer_gets_the_class_ids_of_its_classifiers():
    def domains(*labels):
        rows = [{"topic": topic, "format": format, "weight": 0.25} for topic, format in labels]
        return json.loads(weborganizer(rows))

    assert domains(("health", "faq"), (None, None)) == [{"domain": [12, 5], "weight": 1}]
    assert domains((None, "user_review"), ("games", "all")) == [{"domain": n, "weight": 0.5} for n in (23, 11)]
    for axis in (WEB_ORGANIZER.topics, WEB_ORGANIZER.formats):
        assert sorted(CLASSIFIER_ORDER[axis.name]) == sorted(axis.slugs)


def test_a_map_can_be_avoided_and_a_study_with_a_model_can_mix_for_a_new_one(study):
    assert gains(study.mix({"alpha": -1}, 1000))["rivers"] < 0.5 < 1 < gains(study.mix("alpha", 1000))["rivers"]
    new = study.mix("alpha", 1000, training="new")
    assert gains(new)["rivers"] > 2 and new.general_loss > 0 and study.mix("alpha", 1000).general_loss is None
