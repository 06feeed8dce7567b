"""Labels from models. Those with real weights download them, and are slow."""

import json
import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from classifier_support import CLASSES, save_classifier
from corpus_support import build, open_corpus, page, table, write_rows
from safetensors.torch import save_file
from support import sentence, write_study
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    pipeline,
)

import capprov
from capprov import CapprovError
from capprov.corpus.encoders import Encoder
from capprov.models.pins import pin_model
from capprov.study.corpus import EMBEDDING_MODEL
from capprov.study.taxonomy import WEB_ORGANIZER

TEXTS = [sentence(random.Random(i), words) for i, words in enumerate([3, 200, 1, 30, 12, 90])] + [""]


@pytest.fixture
def pages(tmp_path):
    rows = [page(i, text=text, url=f"http://site{i}" if i % 2 else "") for i, text in enumerate(TEXTS)]
    write_rows(tmp_path / "data/a.jsonl", rows)
    return rows


def classified(**settings):
    return {"format": {"source": "classifier", "model": "./plain"} | settings}


def test_classifiers_equal_one_text_at_a_time_and_join_on_names(tmp_path, tiny_model, pages):
    plain, linked = (save_classifier(tmp_path / name, tiny_model, i) for i, name in enumerate(["plain", "linked"]))
    pipeline = open_corpus(tmp_path, labels=classified(url_model="./linked"))
    found = table(pipeline, "enriched_sidecars", "topic", "format", "format_confidence", "format_probabilities")
    positions = [WEB_ORGANIZER.formats.index(name) for name in CLASSES]
    for row, (topic, format, confidence, vector) in zip(pages, found, strict=True):
        expected = linked(f"{row['url']}\n\n{row['text']}") if row["url"] else plain(row["text"])
        np.testing.assert_allclose(np.array(vector)[positions], expected, atol=1e-5)
        assert (topic, format, len(vector)) == ("games", CLASSES[np.argmax(expected)].lower(), 24)
        assert confidence == pytest.approx(max(expected), abs=1e-5)


def test_windows_and_running_out_of_memory_change_no_vector(tmp_path, tiny_model):
    alone = save_classifier(tmp_path, tiny_model, 0)
    encoder = Encoder.load(pin_model(str(tmp_path)), AutoModelForSequenceClassification, 48)

    def read(output, mask):
        if mask.numel() > 100:
            raise torch.OutOfMemoryError
        return output.logits.softmax(-1)

    windows = [encoder._window(TEXTS, positions) for positions in ([2, 6], [5, 0, 4, 1], [3])]
    np.testing.assert_allclose(encoder.token_vectors(windows, read), list(map(alone, TEXTS)), atol=1e-5)
    assert encoder.batch_tokens == 128


def test_the_next_file_is_read_while_this_one_is_labelled(tmp_path, tiny_model, monkeypatch):
    save_classifier(tmp_path / "plain", tiny_model, 0)
    for name, number in zip("abc", [0, 0, 1], strict=True):  # b has no first copy
        write_rows(tmp_path / f"data/{name}.jsonl", [page(number, text=TEXTS[number], unused="x" * 70_000)])
    last_read, vectors = threading.Event(), Encoder.vectors

    def count(texts):
        if texts == [TEXTS[1]]:
            last_read.set()
        return [1]

    monkeypatch.setattr("capprov.stages.corpus.labelling.estimate_tokens", count)
    monkeypatch.setattr(Encoder, "vectors", lambda *given: last_read.wait(30) and vectors(*given))
    build(open_corpus(tmp_path, {"token_count": "estimate"}, labels=classified()), "enriched_sidecars")
    sidecars = sorted((tmp_path / "store/outputs/enriched_sidecars").rglob("0*.parquet"))
    assert [pq.read_metadata(path).num_rows for path in sidecars] == [1, 0, 1]


def test_model_labels_are_computed_once_for_unchanged_files(tmp_path, tiny_model):
    save_classifier(tmp_path / "plain", tiny_model, 0)

    def predictions(corpus=None, **labels):
        build(open_corpus(tmp_path, corpus, labels=classified() | labels), "enriched_sidecars")
        return len(list((tmp_path / "store/outputs/label_predictions").iterdir()))

    for i in range(2):
        write_rows(tmp_path / f"data/{i}.jsonl", [page(i, unused="x" * 70_000)])
    assert predictions() == 2
    write_rows(tmp_path / "more/0.jsonl", [page(2, unused="x" * 70_000)])
    assert predictions({"paths": ["data", "more"]}) == 3
    assert predictions({"files_per_batch": 1}, topic=None) == 3
    save_classifier(tmp_path / "plain", tiny_model, 1)
    assert predictions() == 5


def test_a_classifier_must_get_its_known_answer(tmp_path, tiny_model, pages):
    save_classifier(tmp_path / "FormatClassifier-NoURL", tiny_model, 0, bias=[50.0, 0.0, 0.0])
    with pytest.raises(CapprovError, match=r"failed its known answer.*sandwich.*gave tutorial.*should give truncated"):
        build(open_corpus(tmp_path, labels=classified(model="./FormatClassifier-NoURL")))
    assert not (tmp_path / "store/outputs/label_predictions").exists()
    labels = classified(model="./FormatClassifier-NoURL", known_answer={"text": "Step 1", "label": "tutorial"})
    assert table(open_corpus(tmp_path, labels=labels), "corpus_manifest", "format") == [("tutorial",)] * len(pages)


def test_unfit_classifiers_are_refused(tmp_path, tiny_model, pages):
    save_classifier(tmp_path / "plain", tiny_model, 0, classes=["faq", "LABEL_1"])
    with pytest.raises(CapprovError, match="has the class 'LABEL_1', which is no format"):
        build(open_corpus(tmp_path, labels=classified()))
    with pytest.raises(CapprovError, match="is not trained for this use"):
        build(open_corpus(tmp_path, labels=classified(model=str(tiny_model))))
    with pytest.raises(CapprovError, match=r"labels\.format\.model: .*no config\.json"):
        build(open_corpus(tmp_path, labels=classified(model="./data")))


def test_remote_code_for_transformers_4_needs_consent_and_is_repaired(tmp_path, tiny_model, pages, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, tokenizer = tmp_path / "plain", AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.save_pretrained(folder)
    shutil.copy(Path(__file__).with_name("positional_classifier.py"), folder / "modeling.py")
    code = {"AutoConfig": "PositionalConfig", "AutoModelForSequenceClassification": "PositionalClassifier"}
    config = {"model_type": "positional", "id2label": dict(enumerate(CLASSES)), "pad_token_id": 0}
    config |= {"auto_map": {key: f"modeling.{name}" for key, name in code.items()}}
    (folder / "config.json").write_text(json.dumps(config | {"use_memory_efficient_attention": True}))
    torch.manual_seed(0)
    words, head, bias = torch.randn(400, 8), torch.randn(3, 8), torch.randn(3)
    save_file({"words.weight": words, "head.weight": head, "head.bias": bias}, folder / "model.safetensors")

    with pytest.raises(CapprovError, match=r"labels\.trust_remote_code: true"):
        build(open_corpus(tmp_path, labels=classified()))
    labels = classified() | {"trust_remote_code": True, "taxonomy": {"topics": ["games"], "formats": CLASSES}}
    found = table(open_corpus(tmp_path, labels=labels), "enriched_sidecars", "format_probabilities")
    for text, (vector,) in zip(TEXTS[:-1], found, strict=False):
        ids = torch.tensor(tokenizer.encode(text))
        states = words[ids] * torch.outer(torch.arange(len(ids)).float(), torch.arange(8.0)).cos()
        np.testing.assert_allclose(vector, (head @ states.mean(0) + bias).softmax(0), atol=1e-5)


def test_zero_shot_gives_a_label_its_own_description(tmp_path, tiny_model, pages):
    save_classifier(tmp_path / "encoder", tiny_model, 0)
    topics = [{"name": f"t{i}", "description": text} for i, text in enumerate(TEXTS[:2])]
    labels = {"source": "zero_shot", "topic": {"model": "./encoder"}, "taxonomy": {"topics": topics}}
    found = table(open_corpus(tmp_path, labels=labels), "enriched_sidecars", "topic", "topic_probabilities")
    assert [topic for topic, _ in found[:2]] == ["t0", "t1"]
    np.testing.assert_allclose([sum(vector) for _, vector in found], 1, atol=1e-5)


@pytest.mark.slow
def test_a_real_classifier_equals_the_transformers_pipeline(tmp_path):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["What a wonderful film.", "Dull, slow and far too long. " * 150, "I loved every minute"]
    write_rows(tmp_path / "data/a.jsonl", [page(i, text=text) for i, text in enumerate(texts)])
    axis = {"model": model, "known_answer": {"text": "Terrible.", "label": "negative"}}
    labels = {"source": "classifier", "topic": axis, "taxonomy": {"topics": ["positive", "negative"]}}
    found = table(open_corpus(tmp_path, labels=labels), "enriched_sidecars", "topic", "topic_confidence")
    expected = pipeline("text-classification", model)(texts, truncation=True)
    assert [topic for topic, _ in found] == ["positive", "negative", "positive"]
    assert [score for _, score in found] == pytest.approx([row["score"] for row in expected], abs=1e-5)


@pytest.mark.slow
def test_the_unlabelled_open_mix_reaches_bin_matrices(tmp_path, tiny_model, reference_data):
    axis = {"model": EMBEDDING_MODEL, "max_tokens": 32}
    study = write_study(
        tmp_path,
        tiny_model,
        corpus={"paths": [str(reference_data / "corpus/open_mix")]},
        labels={"source": "zero_shot", "topic": axis, "format": axis},
        sample={"docs_per_bin": 1, "min_tokens": 32},
    )
    pipeline = capprov.open_study(study, tmp_path / "store")
    pipeline.run(until="bin_matrices")
    documents = pipeline.table("corpus_manifest").to_pylist()
    assert len(documents) == 1500 and all(row["bin_id"] for row in documents)
    medical = [row["topic"] for row in documents if row["doc_id"].startswith("medquad")]
    assert medical.count("health") > len(medical) / 2
    scored = {row["bin_id"] for row in pipeline.table("bin_matrices").to_pylist() if row["zscore"] is not None}
    assert scored == {row["bin_id"] for row in documents if row["token_count"] >= 32}
