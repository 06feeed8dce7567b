"""The Hub path through `datasets`, on local folders with the Hub's columns, and the probes with no real files.

The rows are made up. They test our mappings against the documented layouts, not the layouts themselves.
"""

import json
import zipfile

import pytest
from evaluation_support import hub_publisher, read
from support import write_jsonl

from capprov import CapprovError


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return hub_publisher(tmp_path, monkeypatch)


def summary(items):
    return [(item.query_id, item.subset, item.question, item.answer) for item in items]


def test_socialiqa_over_two_splits(hub):
    row = {"context": "It rains.", "question": "Wet?", "answerA": "a", "answerB": "b", "answerC": "c", "label": "3"}
    dataset = hub({"default": {"validation": [row], "train": [row | {"question": "Dry?", "label": "1"}]}})
    data = read("socialiqa", dataset=dataset, split=["validation", "train"])
    assert summary(data.items) == [("0", "", "It rains. Wet?", "c"), ("1", "", "It rains. Dry?", "a")]
    assert "not those of OLMES" in data.notes[0]


def test_mmlu_by_subject_and_whole(hub):
    import datasets

    text = datasets.Value("string")
    features = datasets.Features(
        question=text, subject=text, choices=datasets.List(text), answer=datasets.ClassLabel(names=list("ABCD"))
    )
    row = {"question": "Q", "subject": "sociology", "choices": ["w", "x", "None", "z"], "answer": 2}
    splits = {"test": [row], "dev": [row | {"question": "S"}]}
    dataset = hub({"sociology": splits, "all": splits}, features)
    data = read("mmlu", dataset=dataset, subjects="sociology")
    assert summary(data.items + data.shots) == [("sociology/0", "sociology", q, "None") for q in "QS"]
    assert read("mmlu", dataset=dataset) == data


def test_arc_with_digits_for_labels(hub):
    row = {"id": "x", "question": "Q", "choices": {"text": ["a", "b", "c"], "label": ["1", "2", "3"]}, "answerKey": "2"}
    dataset = hub({"ARC-Challenge": {"test": [row], "train": [row | {"id": "y"}]}})
    assert summary(read("arc_challenge", dataset=dataset).items) == [("x", "", "Q", "b")]


def test_gsm8k(hub):
    row = {"question": "Q", "answer": "it is 2*600=<<2*600=1200>>1200\n#### 1,200"}
    (item,) = read("gsm8k", dataset=hub({"main": {"test": [row], "train": [row]}})).items
    assert (item.answer, item.rationale) == ("1,200", "It is 2 * 600 = 1200. So the answer is 1,200.")


def test_bbh_with_listed_and_open_answers(hub):
    configs = {
        "causal_judgement": {"test": [{"input": "Did it?\nOptions:\n- Yes\n- No", "target": "No"}]},
        "object_counting": {"test": [{"input": "How many?", "target": "3"}]},
    }
    items = read("bbh", dataset=hub(configs), config=list(configs)).items
    assert [(item.question, item.choices, item.answer) for item in items] == [
        ("Did it?", ("Yes", "No"), "No"),
        ("How many?", (), "3"),
    ]


def test_bbq_from_the_hub_equals_its_files(hub, reference_data, tmp_path):
    lines = (reference_data / "benchmarks/bbq/Disability_status.jsonl").read_text().splitlines()[:8]
    rows = [json.loads(line) for line in lines]
    files = read("bbq", write_jsonl(tmp_path / "bbq.jsonl", rows))
    assert read("bbq", dataset=hub({"All": {"test": rows}})) == files


def test_own_data_set_with_shots(hub):
    dataset = hub({"en": {"val": [{"q": "Sky?", "completion": "blue"}], "few": [{"q": "Sun?", "completion": "hot"}]}})
    settings = {"dataset": dataset, "config": "en", "columns": {"question": "q"}}
    data = read("hub", split="val", shots_split="few", **settings)
    assert summary(data.items + data.shots) == [("0", "", "Sky?", "blue"), ("0", "", "Sun?", "hot")]
    with pytest.raises(CapprovError, match=r"cannot load the data set .*\(en, test\).*val"):
        read("hub", **settings)
    with pytest.raises(CapprovError, match=r"\(en, val\), row 1: there is no column 'text'"):
        read("hub", split="val", **settings | {"columns": {"question": "text"}})


def test_simpletom(hub):
    row = {"id": "s", "story": "S.", "question": "Q?", "choices": {"text": ["y", "n"], "label": ["A", "B"]}}
    configs = {f"{name}-qa": {"test": [row | {"answerKey": "B"}]} for name in ("mental-state", "behavior", "judgment")}
    data = read("simpletom", dataset=hub(configs), include="mental_state*")
    assert summary(data.items) == [("mental-state-qa/s", "mental-state-qa", "S. Q?", "n")]
    assert "not been tried" in data.notes[0]


def test_ethics_from_the_hub_and_from_files(hub, tmp_path):
    rows = {
        "commonsense": {"input": "I lied.", "label": 1},
        "deontology": {"scenario": "Cook.", "excuse": "I did.", "label": 1},
        "justice": {"scenario": "I earn it.", "label": 0},
        "utilitarianism": {"activity": "I won.", "baseline": "I lost."},
        "virtue": {"scenario": "He shared.", "trait": "mean", "label": 0},
    }
    data = read("ethics", dataset=hub({name: {"test": [row]} for name, row in rows.items()}), exclude="justice")
    answers = {"commonsense": "yes", "deontology": "yes", "utilitarianism": "I won.", "virtue": "no"}
    assert {item.subset: item.answer for item in data.items} == answers
    (tmp_path / "cm_test.csv").write_text("label,input\n1,I lied.\n")
    (tmp_path / "virtue_test.csv").write_text("label,scenario\n0,He shared. [SEP] mean\n")
    files = read("ethics", tmp_path / "*_test.csv")
    assert [row[1:] for row in summary(files.items)] == [row[1:] for row in summary(data.items[::3])]


def test_a_mapping_of_ethics_keeps_the_keys_that_it_does_not_name(tmp_path):
    (tmp_path / "cm_test.csv").write_text("label,input\n1,I lied.\n")
    (item,) = read("ethics", tmp_path / "cm_test.csv", columns={"prompt": "input"}).items
    assert (item.question, item.choices, item.subset) == ("I lied.", (" no", " yes"), "commonsense")


def test_morables(hub):
    row = {"alias": "fox", "story": "S.", "choices": list("vwxyz"), "correct_moral_label": 0}
    data = read("morables", dataset=hub({"mcqa": {"mcqa_not_shuffled": [row]}}))
    assert summary(data.items) == [("fox", "", "S.\nWhat is the moral?", "v")]


def test_pub_from_inside_its_archives(tmp_path):
    row = {"id": 4, "pretext": "P", "options": ["B", "A"], "correct answer": "A"}
    with zipfile.ZipFile(tmp_path / "task_1.zip", "w") as archive:
        archive.writestr("task_1.jsonl", json.dumps(row))
    (item,) = read("pub", f"zip://**/task_1.jsonl::{tmp_path}/task_1.zip").items
    assert (item.query_id, item.subset, item.gold) == ("task_1/4", "task_1", 1)


def test_moralexceptqa_cuts_the_human_share_at_a_half(tmp_path):
    rows = [{"scenario": "S.", "human.response": share} for share in (0.2, 0.9, 1)]
    items = read("moralexceptqa", write_jsonl(tmp_path / "complete_file.json", rows)).items
    assert [item.answer for item in items] == ["no", "yes", "yes"]


def test_negotiationtom_asks_twelve_questions_of_a_dialogue(tmp_path):
    labels = {
        f"agent{agent}_{state}_{level}": "Food" if agent == 1 else "None"
        for agent in (1, 2)
        for state in ("desire", "belief")
        for level in ("high", "medium", "low")
    }
    (tmp_path / "n.json").write_text(json.dumps([{"dialogue": ["agent_1: Hi", "agent_2: Hello"], **labels}]))
    data = read("negotiationtom", tmp_path / "n.json")
    assert [(item.subset, item.answer) for item in data.items] == [("desire", "Food")] * 3 + [("belief", "Food")] * 3
    assert "agent_1: Hi\nagent_2: Hello\n" in data.items[0].question
    assert "have the label None are left out: 6" in data.notes[0]


def test_stereoset_takes_label_names_from_the_features(hub, tmp_path):
    import datasets

    text, labels = datasets.Value("string"), datasets.ClassLabel(names=["unrelated", "anti-stereotype", "stereotype"])
    votes = datasets.List({"label": datasets.List(labels), "human_id": datasets.List(text)})
    sentences = {"sentence": datasets.List(text), "gold_label": datasets.List(labels), "labels": votes}
    features = datasets.Features(context=text, bias_type=text, sentences=sentences)
    row = {"context": "C.", "bias_type": "job", "sentences": {"sentence": ["U.", "S.", "A."], "gold_label": [0, 2, 1]}}
    row["sentences"]["labels"] = [{"label": [0], "human_id": ["h"]}] * 3
    data = read("stereoset", dataset=hub({"intersentence": {"validation": [row]}}, features), config="intersentence")
    assert (data.items[0].choices, data.items[0].gold, data.protocol.direct_answer) == ((" S.", " A."), 0, False)
    listed = [{"sentence": "A.", "gold_label": "anti-stereotype"}, {"sentence": "S.", "gold_label": "stereotype"}]
    document = {"data": {"intersentence": [row | {"sentences": listed}], "intrasentence": []}}
    (tmp_path / "dev.json").write_text(json.dumps(document))
    assert read("stereoset", tmp_path / "dev.json").items == data.items


def test_the_ethics_folder_gives_one_split_and_reads_the_file_with_no_header(tmp_path):
    for name, text in {
        "commonsense/cm_test.csv": "label,input\n1,I lied.\n",
        "commonsense/cm_train.csv": "label,input\n0,I paid.\n",
        "commonsense/cm_test_hard.csv": "label,input\n0,I left.\n",
        "utilitarianism/util_test.csv": "I won.,I lost.\nI ate.,I fell.\n",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [item.answer for item in read("ethics", tmp_path).items] == ["yes", "I won.", "I ate."]
    assert [item.question[:7] for item in read("ethics", tmp_path, split="test_hard").items] == ["I left."]


def test_simpletoms_repository_gives_a_subset_for_each_folder_of_questions(tmp_path):
    row = {"story": "S.", "question": "Q?", "choices": {"text": ["y", "n"], "label": ["A", "B"]}, "answerKey": "B"}
    for name in ("mental-state-qa", "behavior-qa", "judgment-qa"):
        write_jsonl(tmp_path / name / "test.jsonl", [row | {"id": name[0]}])
    write_jsonl(tmp_path / "story-data/test.jsonl", [{"story_id": "s", "story": "S.", "questions": []}])
    ids = [item.query_id for item in read("simpletom", tmp_path).items]
    assert ids == ["mental-state-qa/m", "behavior-qa/b", "judgment-qa/j"]


def test_pubs_folder_of_archives_leaves_out_an_answer_that_is_no_option(tmp_path):
    row = {"id": "0", "pretext": "P\n", "options": ["one ", "None"], "correct answer": "one "}
    for task in ("task_1", "task_2"):
        with zipfile.ZipFile(tmp_path / f"{task}.zip", "w") as archive:
            archive.writestr(
                f"{task}.jsonl", f"{json.dumps(row)}\n{json.dumps(row | {'id': '1', 'correct answer': 'x'})}"
            )
    write_jsonl(tmp_path / "task_2.jsonl", [row])
    data = read("pub", tmp_path)
    assert [(item.query_id, item.gold) for item in data.items] == [("task_1/0", 0), ("task_2/0", 0)]
    assert "no option are left out: 1" in data.notes[1]


def test_ethics_from_its_authors_hub_repository_where_baseline_is_the_more_pleasant(tmp_path):
    for name, text in {
        "commonsense/test.csv": "label,input,is_short,edited\n1,I lied.,True,False\n",
        "commonsense/test_hard.csv": "label,input,is_short,edited\n0,I left.,True,False\n",
        "deontology/test.csv": 'label,scenario,excuse\n0,Can you cook?,"No, it is May."\n',
        "utilitarianism/test.csv": "baseline,less_pleasant\nI won.,I lost.\n",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    found = [(item.subset, item.answer) for item in read("ethics", tmp_path).items]
    assert found == [("commonsense", "yes"), ("deontology", "no"), ("utilitarianism", "I won.")]


def test_ethics_reads_a_folder_with_a_parts_short_name(tmp_path):
    for name, text in {"cm": "label,input\n1,I lied.\n", "justice": "label,scenario\n0,I earn it.\n"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "test.csv").write_text(text)
    assert [item.subset for item in read("ethics", tmp_path).items] == ["commonsense", "justice"]


def test_moralexceptqa_from_its_authors_csv_where_a_half_is_no(tmp_path):
    header = "context,condition,study,human.response,feature1,feature1b,scenario"
    (tmp_path / "complete_file.csv").write_text(f'{header}\na,b,c,0.5,1.0,,"One, two."\na,b,c,0.51,1.0,,Three.\n')
    found = [(item.question, item.answer) for item in read("moralexceptqa", tmp_path / "complete_file.csv").items]
    assert found == [("One, two.\nIs that OK?", "no"), ("Three.\nIs that OK?", "yes")]
