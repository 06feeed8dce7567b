import json
import unicodedata
from collections import Counter

import pyarrow.parquet as pq
import pytest
from corpus_support import build, open_corpus, page, table, write_rows
from support import corpus_rows, write_study

import capprov
from capprov import CapprovError
from capprov.corpus.survey import commonest_labels
from capprov.study.taxonomy import WEB_ORGANIZER, Axis, Label


def test_the_taxonomy_is_the_papers(reference_data):
    published = json.loads((reference_data / "taxonomy.json").read_text())
    for axis, labels in ((WEB_ORGANIZER.topics, published["topics"]), (WEB_ORGANIZER.formats, published["formats"])):
        for label in labels:
            spellings = [label["label"], label["long_name"], label["slug"].upper(), f"__label__{label['slug']}"]
            assert {axis.index(text) for text in spellings} == {label["paper_index"]}


def test_confidences_and_probabilities_from_fields(tmp_path):
    rows = [
        page(0, topic_confidence=0.75, scores={"__label__faq": 0.5, "Tutorial": 0.25}),
        page(1, format=None, scores=[["faq", 0.25], ["tutorial", 0.5]]),
        page(2, format="", topic_confidence="0,5"),
    ]
    write_rows(tmp_path / "data/a.jsonl", rows)
    taxonomy = {"topics": "weborganizer", "formats": ["Tutorial", "FAQ", "Poem"]}
    pipeline = open_corpus(tmp_path, labels={"format": {"probabilities": "scores"}, "taxonomy": taxonomy})
    columns = ("format", "bin_id", "topic_confidence", "format_confidence", "format_probabilities")
    assert table(pipeline, "enriched_sidecars", *columns) == [
        ("faq", 17, 0.75, 0.5, [0.25, 0.5, 0]),
        ("tutorial", 16, None, 0.5, [0.5, 0.25, 0]),
        (None, None, 0.5, None, None),
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("path", "key", "value"),
    [
        (None, "topic_confidence", 0.5),
        (None, "Topic Confidence", 0.5),
        ("meta.sure", "Meta", {"SURE": 0.5}),
        ("meta.sure", "Meta", '{"sure": 0.5}'),
        ("meta.sure", "meta.sure", 0.5),
        ("scores.0", "Scores", [0.5]),
        ("sûreté", "SÛRETÉ", 0.5),
    ],
)
def test_a_confidence_that_only_later_rows_have_is_read(tmp_path, name, path, key, value):
    absent = {key: None} if name == "a.parquet" else {}
    write_rows(tmp_path / "data" / name, [*(page(i, **absent) for i in range(30)), page(30, **{key: value})])
    pipeline = open_corpus(tmp_path, labels={"topic": {"confidence": path}})
    assert table(pipeline, "enriched_sidecars", "topic_confidence") == [(None,)] * 30 + [(0.5,)]


def test_each_large_file_has_its_own_sidecar(tmp_path):
    for i, length in enumerate([1, 1, 70_000, 70_000, 1]):
        write_rows(tmp_path / f"data/{i}.jsonl", [page(i, text="x" * length)])
    pipeline = open_corpus(tmp_path, {"files_per_batch": 10**6})
    build(pipeline, "enriched_sidecars")
    sidecars = [pq.read_table(path) for path in pipeline.table_files("enriched_sidecars")]
    assert [rows["doc_id"].to_pylist() for rows in sidecars] == [["d0", "d1"], ["d2"], ["d3"], ["d4"]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"topic": "gmes"}, "unknown topic 'gmes' in the field 'topic'. Did you mean 'games'"),
        ({"topic": 5}, "unknown topic '5'"),
        ({"format": ["faq", "tutorial"]}, "the field 'format' holds several values"),
        ({"topic_confidence": 80}, "'80' is not a probability"),
    ],
)
def test_a_wrong_label_is_named_with_its_place(tmp_path, fields, message):
    write_rows(tmp_path / "data/a.jsonl", [*map(page, range(30)), page(30, **fields)])
    with pytest.raises(CapprovError, match=rf"a\.jsonl:31: {message}"):
        build(open_corpus(tmp_path))


def test_unknown_labels_can_be_counted_instead(tmp_path):
    write_rows(tmp_path / "data/a.jsonl", [page(0), page(1, topic="knitting"), page(2, topic=None)])
    pipeline = open_corpus(tmp_path, labels={"skip_unknown": True})
    assert table(pipeline, "corpus_manifest", "bin_id") == [(129,), (None,), (None,)]
    assert [pipeline.output("corpus_manifest").facts[name] for name in ("unlabelled", "unknown_labels")] == [2, 1]


def test_a_corpus_without_labels_is_told_its_options(tmp_path):
    write_rows(tmp_path / "data/a.jsonl", [page(0, format=None)])
    with pytest.raises(CapprovError, match=r"labels\.format: no document has a known format.*zero_shot"):
        build(open_corpus(tmp_path))


def test_a_single_axis_of_awkward_names(tmp_path):
    names = ["C", "C++", "C#", "../Rust, mostly", "日本語", "3"]
    write_rows(tmp_path / "data/a.jsonl", [page(i, lang=name) for i, name in enumerate([*names[:5], 3, "cpp"])])
    topics = [names[0], {"name": "C++", "aliases": ["cpp"]}, *names[2:]]
    pipeline = open_corpus(tmp_path, labels={"topic": "lang", "taxonomy": {"topics": topics}})
    found = sorted(table(pipeline, "working_set", "doc_id", "bin_id", "format"))
    assert found == [(f"d{i}", bin_id, "all") for i, bin_id in enumerate([1, 2, 3, 4, 5, 6, 2])]
    stems = ["topic.0", "topic.1", "topic.2", "rust_mostly", "topic.4", "3"]
    assert pipeline.keys("working_set") == [f"{stem}-w000" for stem in stems]


def test_loose_spellings_never_merge_two_labels():
    axis = Axis("topic", tuple(Label(name, name) for name in ("C", "C++", "C#", "Caf\u00e9")))
    spellings = ["c", "c++", "__label__c#", "C--", "cafe\u0301", "CAFE", "ＣＡＦÉ", ""]
    assert [axis.find(text) for text in spellings] == [0, 1, 2, None, 3, None, 3, None]


DISTINCT_LABELS = [
    ("<=50K", ">50K", "50K", "$50K"),
    ("Grade 1-2", "Grade 12", "Grade 1.2", "Grade 1/2"),
    ("1.1.10", "1.11.0"),
    ("[0, 5)", "(0, 5]", "0-5"),
    ("score -1", "score 1", "score 1%"),
    ("A", "A+", "A-", "A*", "A'", "A?"),
    ("NET", ".NET"),
    ("10²", "102"),
    ("rated ★", "rated ★★"),
    ("año", "ano"),
    ("bán", "bàn", "ban"),
    ("мой", "мои"),
    ("हिंदी", "हिंदू"),
    ("ข่าว", "ข้าว"),
    ("バス", "パス", "ハス"),
]


@pytest.mark.parametrize("names", DISTINCT_LABELS, ids=ascii)
def test_a_label_is_never_taken_for_one_that_differs_by_a_sign_or_a_mark(names):
    for name in names:
        axis = Axis("topic", (Label(name, name),))
        assert [other for other in names if axis.find(other) is not None] == [name]
        assert axis.find(f" {unicodedata.normalize('NFD', name).upper()} ") == 0


@pytest.mark.parametrize(
    "spellings",
    [
        ("Q&A Forum", "q & a forum", "Q and A_forum"),
        ("News (Org.)", "news-org", "NewsOrg", "['news_org']"),
        ("Children's books", "children’s\u00a0books", '"Childrens Books."'),
        ("Grade 1-2", "grade_1 – 2"),
        ("パス", "ﾊﾟｽ"),
    ],
    ids=ascii,
)
def test_what_stands_between_words_makes_no_new_label(spellings):
    assert commonest_labels(Counter(spellings)) == [spellings[0]]


def test_each_distinct_label_of_a_corpus_gets_a_bin(tmp_path):
    names = [name for alike in DISTINCT_LABELS for name in alike]
    write_rows(tmp_path / "data/a.jsonl", [page(i, topic=name) for i, name in enumerate(names)])
    pipeline = open_corpus(tmp_path, labels={"taxonomy": {"topics": commonest_labels(Counter(names))}})
    assert table(pipeline, "corpus_manifest", "bin_id") == [(number + 1,) for number in range(len(names))]


def test_slugs_are_those_that_stored_tables_hold(tmp_path):
    slugs = {">50K": "50k", "Grade 1-2": "grade_1_2", "Café": "café", "C++": "C++", "A-": "A-", "1.5": "1.5"}
    study = open_corpus(tmp_path, labels={"taxonomy": {"topics": list(slugs)}}).study
    assert study.taxonomy.topics.slugs == list(slugs.values())


def test_a_large_taxonomy(tmp_path):
    write_rows(tmp_path / "data/a.jsonl", [page(0, topic="T299", format="f 40")])
    taxonomy = {"topics": [f"t{i}" for i in range(300)], "formats": [f"f{i}" for i in range(50)]}
    assert table(open_corpus(tmp_path, labels={"taxonomy": taxonomy}), "working_set", "bin_id") == [(299 * 50 + 41,)]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"source": "classifier"}, "trust_remote_code: true"),
        ({"source": "classifier", "taxonomy": {"topics": ["a", "b"]}}, "topic.model is required"),
        ({"topic": None, "format": None}, "needs topics or formats"),
        ({"taxonomy": {"topics": ["a", "a"]}}, "two topics are called 'a'"),
        ({"taxonomy": {"topics": []}}, "at least one label"),
        ({"taxonomy": {"topics": ["a"]}, "format": "genre"}, "taxonomy has no formats"),
        ({"topic": {"model": "some/model"}}, "topic.model does not apply to the source fields"),
        ({"source": "zero_shot", "topic": "t", "format": "f"}, "no axis uses the source zero_shot"),
    ],
)
def test_contradictory_settings(tmp_path, labels, message):
    with pytest.raises(CapprovError, match=rf"study\.yaml:\d+: labels.*{message}"):
        open_corpus(tmp_path, labels=labels)


def test_the_web_organizer_preset(tmp_path):
    labels = {"format": {"source": "classifier"}, "trust_remote_code": True}
    axes = open_corpus(tmp_path, labels=labels).study.labels.axes("dolma3")
    assert axes["topic"].field == "metadata.weborganizer_max"
    assert axes["format"].url_model == "WebOrganizer/FormatClassifier"
    assert axes["format"].model == "WebOrganizer/FormatClassifier-NoURL"


def test_token_counts_come_from_the_document_models_tokenizer(tmp_path, tiny_model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    pipeline = capprov.open_study(write_study(tmp_path, tiny_model), tmp_path / "store")
    pipeline.run(until="corpus_manifest")
    expected = [len(tokenizer.encode(row["text"])) for row in corpus_rows()]
    assert pipeline.table("corpus_manifest")["token_count"].to_pylist() == expected


@pytest.mark.parametrize(
    ("known", "others"), [("C", ["C++", "C#"]), ("C++", ["C"]), ("1", [-1]), ("-1", [1]), ("15", [1.5]), ("1.5", [15])]
)
def test_a_label_outside_the_taxonomy_is_not_taken_for_a_similar_one(tmp_path, known, others):
    write_rows(tmp_path / "data/a.jsonl", [page(i, topic=topic) for i, topic in enumerate([known, *others])])
    pipeline = open_corpus(tmp_path, labels={"taxonomy": {"topics": [known]}, "skip_unknown": True})
    assert table(pipeline, "corpus_manifest", "bin_id") == [(1,)] + [(None,)] * len(others)


def test_an_empty_list_is_no_label(tmp_path):
    write_rows(tmp_path / "data/a.jsonl", [page(0, topic=["games"]), page(1, topic=[]), page(2, topic=[None])])
    pipeline = open_corpus(tmp_path, labels={"taxonomy": {"topics": ["games", "None"]}})
    assert table(pipeline, "corpus_manifest", "topic") == [("games",), (None,), (None,)]


def test_dolma3_folders_do_not_fill_in_a_field_of_your_own(tmp_path):
    write_rows(tmp_path / "data/common_crawl-health-0016/a.jsonl", [page(0), page(1, topic=None)])
    pipeline = open_corpus(tmp_path, {"preset": "dolma3"}, labels={"topic": "topic", "format": None})
    assert table(pipeline, "corpus_manifest", "topic") == [("games",), (None,)]
