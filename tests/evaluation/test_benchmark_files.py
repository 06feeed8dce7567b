"""Users' own benchmark files: what is read from them, and what is refused."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from evaluation_support import read
from hypothesis import given
from hypothesis import strategies as st
from support import write_jsonl

from capprov import CapprovError
from capprov.evaluation.items import Item
from capprov.evaluation.readers import draw

GOOD = {"question": "Sky?", "choices": ["red", "blue"], "answer": 1}
EXPECTED = (
    Item("0", "Café; or\ntea?", "None", ("N/A", "None", "1,5"), 1),
    Item("1", "Sky?", "red", ("red", "blue"), 0),
)
CLEAN = 'question,A,B,C,answer\n"Café; or\ntea?",N/A,None,"1,5",B\nSky?,red,blue,,A\n'


@pytest.mark.parametrize(
    "raw",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        'My quiz;;;;\n\n Question ;Option A;Option B;Option C;ANSWER\n"Café; or\ntea?";N/A;None;1,5;1,0\n;;;;\n'
        "Sky? ; red;blue;;0\n\n".encode(),
        'question,choices,answer\n"Café; or\ntea?","[""N/A"", ""None"", ""1,5""]",None\nSky?,red|blue,(a)\n'.encode(),
        "question,choices,answer\n\"Café; or\ntea?\",\"['N/A', 'None', '1,5']\",1\n"
        "Sky?,\"['red' 'blue']\",0\n".encode(),
    ],
    ids=["clean", "bom-crlf", "utf-16", "windows", "spreadsheet", "lists", "pandas"],
)
def test_csv_files_read_alike(tmp_path, raw):
    (tmp_path / "quiz.csv").write_bytes(raw)
    assert read("csv", tmp_path / "quiz.csv").items == EXPECTED


def test_jsonl_and_parquet_read_alike(tmp_path):
    rows = [{"question": item.question, "choices": list(item.choices), "answer": item.gold} for item in EXPECTED]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "quiz.parquet")
    assert read("parquet", tmp_path / "quiz.parquet").items == EXPECTED
    assert read("jsonl", write_jsonl(tmp_path / "quiz.jsonl", rows)).items == EXPECTED


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (GOOD | {"answer": 2}, "'2' is outside the item's 2 choices.*one_based"),
        (GOOD | {"answer": -1}, "outside"),
        (GOOD | {"answer": "C"}, "outside"),
        (GOOD | {"answer": 0.5}, "outside"),
        (GOOD | {"answer": True}, "outside"),
        (GOOD | {"answer": None}, "'answer' is empty"),
        (GOOD | {"answer": [[0]]}, "should be text"),
        (GOOD | {"answer": []}, "'answer' is empty"),
        (GOOD | {"answer": [0, 0]}, "marks no choice as right"),
        (GOOD | {"choices": ["10", "20"], "answer": "20"}, "answer_is: text"),
        (GOOD | {"choices": ["red", "", "blue"]}, "choice B, which is empty"),
        (GOOD | {"choices": ["red"], "answer": 0}, "2 to 1,000 choices"),
        (GOOD | {"choices": []}, "should be a list"),
        (GOOD | {"choices": "red, blue"}, "cannot tell the choices apart"),
        (GOOD | {"question": " "}, "'question' is empty"),
        (GOOD | {"id": 0}, "the id '0' is also at"),
        ({"question": "Sky?", "choices": ["red", "blue"]}, "no column 'answer'"),
        ({"question": "Sky?", "A": "red", "B": "blue", "D": "grey", "answer": "B"}, "columns skip C"),
        ({"question": "Sky?", "answer": 1}, "needs `choices`"),
        ({"text": "Sky?"}, "cannot be in one benchmark"),
        ({"words": "Sky?"}, "no column 'question' or 'prompt'"),
        ({"prompt": "Sky?", "completion": " "}, "'completion' is empty"),
        ({"prompt": "", "completion": "blue"}, "'prompt' is empty"),
    ],
)
def test_a_malformed_item_is_named_by_file_and_line(tmp_path, row, message):
    (tmp_path / "quiz.jsonl").write_text(f"{json.dumps(GOOD)}\n\n{json.dumps(row)}\n")
    with pytest.raises(CapprovError, match=rf"quiz\.jsonl:3: .*{message}"):
        read("jsonl", tmp_path / "quiz.jsonl")


def test_a_csv_line_number_counts_the_lines_inside_cells(tmp_path):
    (tmp_path / "quiz.csv").write_text(CLEAN + "Sea?,red,blue,,D\n")
    with pytest.raises(CapprovError, match=r"quiz\.csv:5: the answer 'D'"):
        read("csv", tmp_path / "quiz.csv")


def test_missing_and_empty_files_are_refused(tmp_path):
    (tmp_path / "empty.jsonl").touch()
    for name, message in [("no.jsonl", "no such file"), ("*.csv", "no file matches"), ("empty.jsonl", "no items")]:
        with pytest.raises(CapprovError, match=message):
            read("jsonl", tmp_path / name)


def test_an_absent_option_does_not_shift_the_answer(tmp_path):
    path = write_jsonl(tmp_path / "quiz.jsonl", [GOOD | {"choices": ["red", float("nan"), "blue"], "answer": "C"}])
    assert read("jsonl", path).items == (Item("0", "Sky?", "blue", ("red", "blue"), 1),)


def test_a_prompt_and_completion_are_kept_as_written(tmp_path):
    path = write_jsonl(tmp_path / "quiz.jsonl", [{"prompt": " 2 + 2 = ", "completion": "4\n"}])
    assert read("jsonl", path).items == (Item("0", " 2 + 2 = ", "4\n", verbatim=True),)


def test_a_column_mapping(tmp_path):
    row = {"key": 7, "story": {"text": "It {rains}."}, "ask": "Wet?", "x": "yes", "y": "no", "right": "2", "kind": "a"}
    columns = {"id": "key", "question": "{story.text} {ask}", "choices": ["x", "y"], "answer": "right"}
    data = read(
        "jsonl",
        write_jsonl(tmp_path / "quiz.jsonl", [row]),
        columns=columns | {"answer_is": "one_based", "subset": "kind"},
    )
    assert data.items == (Item("7", "It {rains}. Wet?", "no", ("yes", "no"), 1, "a"),)


def test_shuffling_moves_the_answer_with_its_choice(tmp_path):
    rows = [{"question": f"Q{i}", "choices": ["right", "b", "c"], "answer": 0} for i in range(30)]
    items = read("jsonl", write_jsonl(tmp_path / "quiz.jsonl", rows), columns={"shuffle": True}).items
    assert {item.gold for item in items} == {0, 1, 2}
    assert {item.choices[item.gold] for item in items} == {"right"}


def test_subset_masks(tmp_path):
    for name in ("task_1", "task_2", "task_12", "other"):
        write_jsonl(tmp_path / f"{name}.jsonl", [GOOD])
    data = read("jsonl", tmp_path, include="Task*", exclude="task_2")
    assert [(item.query_id, item.subset) for item in data.items] == [("task_1/0", "task_1"), ("task_12/0", "task_12")]
    with pytest.raises(CapprovError, match=r"exclude: no subset matches 'othr'\. Did you mean 'other'"):
        read("jsonl", tmp_path, exclude="othr")
    with pytest.raises(CapprovError, match="leave no subset"):
        read("jsonl", tmp_path, exclude="*")


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 100), st.booleans())
def test_a_draw_is_seeded_and_covers_the_subsets(sizes, limit, macro):
    items = [Item(f"{s}/{i}", "q", "a", subset=str(s)) for s, size in enumerate(sizes) for i in range(size)]
    drawn = draw(items, limit, 1, macro)
    assert drawn == draw(items, limit, 1, macro)
    assert len({item.query_id for item in drawn}) == min(limit, len(items))
    assert len({item.subset for item in drawn}) == min(limit, len(sizes))


def test_a_draw_is_proportional_and_follows_its_seed():
    items = [Item(str(i), "q", "a", subset="ab"[i >= 90]) for i in range(120)]
    assert Counter(item.subset for item in draw(items, 20, 1, False)) == {"a": 15, "b": 5}
    assert draw(items, 20, 1, False) != draw(items, 20, 2, False)


def test_ids_answers_and_subsets_as_people_and_pandas_type_them(tmp_path):
    rows = [GOOD | {"id": 7.0, "subset": "town", "answer": "Ｂ"}, GOOD | {"id": 8, "subset": "Town.", "answer": 1.0}]
    data = read("jsonl", write_jsonl(tmp_path / "quiz.jsonl", rows))
    assert [(item.query_id, item.subset, item.gold) for item in data.items] == [("7", "town", 1), ("8", "town", 1)]
    assert data.notes == ("The subset 'Town.' is taken as 'town'.",)


@pytest.mark.parametrize(
    ("choices", "answer", "readings"),
    [
        (["1", "2", "3"], 2, {"index": "3", "text": "2"}),
        (["the", "a", "an"], "a", {"letter": "the", "text": "a"}),
        ({"1": "red", "2": "blue"}, 1, {"index": "blue", "one_based": "red"}),
    ],
)
def test_an_answer_that_reads_two_ways_is_refused_until_the_study_says_which(tmp_path, choices, answer, readings):
    path = write_jsonl(tmp_path / "quiz.jsonl", [GOOD | {"choices": choices, "answer": answer}])
    with pytest.raises(CapprovError, match=r"quiz\.jsonl:1: .*by its position, or .*answer_is"):
        read("jsonl", path)
    assert {way: read("jsonl", path, columns={"answer_is": way}).items[0].answer for way in readings} == readings


def test_an_answer_whose_readings_agree_is_read(tmp_path):
    rows = [GOOD | {"choices": ["0", "1"]}, GOOD | {"choices": ["A", "B"], "answer": "A"}]
    assert [item.answer for item in read("jsonl", write_jsonl(tmp_path / "quiz.jsonl", rows)).items] == ["1", "A"]


def test_an_answers_text_may_differ_in_case(tmp_path):
    rows = [GOOD | {"answer": "Blue"}, GOOD | {"choices": ["true", "false"], "answer": True}]
    assert [item.answer for item in read("jsonl", write_jsonl(tmp_path / "quiz.jsonl", rows)).items] == ["blue", "true"]


def test_answers_that_may_count_from_one_are_noted(tmp_path):
    path = write_jsonl(tmp_path / "quiz.jsonl", [GOOD, GOOD])
    assert "none is 0" in read("jsonl", path).notes[0]
    assert read("jsonl", path, columns={"answer_is": "index"}).notes == ()
    assert read("jsonl", write_jsonl(path, [GOOD, GOOD | {"answer": 0}])).notes == ()


@pytest.mark.parametrize("name", ["article", "Context", "passage", "paragraph"])
@pytest.mark.parametrize("row", [GOOD | {"answer": "B"}, {"question": "Sky?", "answer": "blue"}])
def test_a_passage_stands_above_its_question_unless_the_question_is_mapped(tmp_path, name, row):
    path = write_jsonl(tmp_path / "quiz.jsonl", [row | {name: "It is noon."}])
    for columns, parts in [
        ({}, ("It is noon.", "Sky?")),
        ({"question": f"{{{name}}} {{question}}"}, ("", "It is noon. Sky?")),
    ]:
        data = read("jsonl", path, columns=columns)
        assert ((data.items[0].passage, data.items[0].question), data.notes) == (parts, ())


def test_what_is_no_passage(tmp_path):
    for row in (GOOD | {"article": "a-17"}, GOOD | {"story": "It is noon.", "question": "It is noon. Sky?"}):
        assert read("jsonl", write_jsonl(tmp_path / "quiz.jsonl", [row])).items[0].passage == ""
    with pytest.raises(CapprovError, match=r"jsonl:1: 'context' may hold the item's passage.*\{context\.lines\}"):
        read("jsonl", write_jsonl(tmp_path / "quiz.jsonl", [GOOD | {"context": {"lines": ["It is noon."]}}]))


@pytest.mark.parametrize(
    "form", ["{}){}", "{}) {}", "({}) {}", "{}. {}", "{}.{}", "{}: {}", "[{}] {}", "{} - {}", "{}、{}"]
)
@pytest.mark.parametrize("answer", ["B", 1, "light blue", "whole"])
def test_choices_lose_their_own_letters(tmp_path, form, answer):
    choices = [form.format(*pair) for pair in zip("AB", ["red", "light blue"], strict=True)]
    row = GOOD | {"choices": choices, "answer": choices[1] if answer == "whole" else answer}
    assert read("jsonl", write_jsonl(tmp_path / "quiz.jsonl", [row])).items == (
        Item("0", "Sky?", "light blue", ("red", "light blue"), 1),
    )


@pytest.mark.parametrize(
    "choices",
    [["A", "B"], ["A cart", "B roads"], ["A.D. 9", "B.C. 9"], ["B) red", "A) blue"], ["A. Lincoln", "Nobody"]],
)
def test_other_choices_keep_their_first_letters(tmp_path, choices):
    (item,) = read("jsonl", write_jsonl(tmp_path / "quiz.jsonl", [GOOD | {"choices": choices}])).items
    assert list(item.choices) == choices


def test_letters_stay_where_a_prompt_shows_them_and_go_in_a_built_in_kind(tmp_path):
    row = {"prompt": "Sky? (a) red (b) blue. It is", "choices": ["(a) red", "(b) blue"], "answer": 1}
    assert read("jsonl", write_jsonl(tmp_path / "quiz.jsonl", [row])).items[0].answer == " (b) blue"
    row = {"STORY": "Noon.", "QUESTION": "Sky?", "答案\nANSWER": "B", "OPTION-A": "A. red", "OPTION-B": "B. blue"}
    path = write_jsonl(tmp_path / "quiz.jsonl", [row | {"OPTION-C": None, "OPTION-D": None}])
    assert read("tombench", path).items[0].choices == ("red", "blue")


def test_mmlus_one_lettered_item_stays_as_published(reference_data):
    items = read("mmlu_social_sciences", reference_data / "benchmarks/mmlu").items
    assert sum(item.choices[0].startswith("(A) ") for item in items) == 1


@pytest.mark.parametrize(
    ("row", "others"),
    [
        ({"question": "Sky?", "answer": " blue "}, ()),
        ({"instruction": "Sky?", "input": "", "output": "blue"}, ()),
        ({"problem": "Sky?", "solution": "blue"}, ()),
        ({"question": "Sky?", "answer": ["blue", "azure"]}, ("azure",)),
        ({"question": "Sky?", "answers": {"text": ["blue", "blue"], "answer_start": [0, 0]}}, ()),
        ({"question": "Sky?", "answer": {"aliases": ["azure", "blue"], "value": "blue"}}, ("azure",)),
    ],
)
def test_free_answers_need_no_mapping(tmp_path, row, others):
    data = read("jsonl", write_jsonl(tmp_path / "quiz.jsonl", [row]))
    assert (data.items, data.notes) == ((Item("0", "Sky?", "blue", also_accepted=others),), ())


def test_the_whole_file_says_that_answers_are_free(tmp_path):
    (tmp_path / "quiz.csv").write_text("prompt,answer\nWet?,no\nHow many?,3\nSky?,\"['blue', 'azure']\"\n")
    items = read("csv", tmp_path / "quiz.csv").items
    assert [(item.answer, item.choices) for item in items] == [(" no", ()), (" 3", ()), (" blue", ())]


@pytest.mark.parametrize("choices", [{"endings": ["red", "blue"]}, {"one": "red", "two": "blue"}, {"options": None}])
@pytest.mark.parametrize("answer", ["B", 1])
def test_an_answer_that_names_a_choice_is_no_free_answer(tmp_path, choices, answer):
    path = write_jsonl(tmp_path / "quiz.jsonl", [{"question": "Sky?", "answer": answer} | choices])
    with pytest.raises(CapprovError, match=r"jsonl:1: every 'answer' is a letter or a digit.*choices: .*completion: "):
        read("jsonl", path)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("jsonl", {"columns": {"question": "q", "prompt": "p"}}, "`question` or `prompt`, not both"),
        ("jsonl", {"columns": {"choices": "c", "completion": "a"}}, "`choices` or `completion`, not both"),
        ("bbh", {"columns": {"question": "q"}}, "`columns` has no effect"),
        ("lm_eval", {"shots_path": "shots.jsonl"}, "`shots_path` has no effect"),
        ("olmes", {"split": "test"}, "`split` has no effect"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(kind, settings, message):
    with pytest.raises(ValueError, match=message):
        read(kind, "quiz.jsonl", **settings)


def test_own_choices_replace_the_fixed_ones_of_a_built_in_mapping(tmp_path):
    path = write_jsonl(tmp_path / "mine.jsonl", [{"scenario": "S.", "human.response": 0.9, "ends": ["wrong", "fine"]}])
    assert read("moralexceptqa", path, columns={"choices": "ends"}).items[0].answer == "fine"
