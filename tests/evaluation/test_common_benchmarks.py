"""HellaSwag, PIQA, WinoGrande, BoolQ, ARC-Easy and OpenBookQA. The rows are made up, and the wording is OLMES's."""

import pytest
from evaluation_support import benchmark_of, hub_publisher, read
from support import write_jsonl

from capprov.evaluation.prompts import evaluation_request, query_request
from capprov.study.benchmarks import QueryStyle

NESTED = {"stem": "Ice is", "choices": [{"text": "hot", "label": "A"}, {"text": "cold", "label": "B"}]}
FLAT = {"text": ["hot", "cold"], "label": ["A", "B"]}
SWAG = {
    "ind": 7,
    "activity_label": "Home",
    "ctx_a": "[header] How to sweep [title] Find a broom. [title] Hold it.",
    "ctx_b": "",
    "endings": ["[step] Sing.", "Sweep. [substeps] Rest."],
}
SWEEP = "Home: How to sweep. Find a broom. Hold it."
PIQA = {"goal": "Dry a cup", "sol1": "Wet it.", "sol2": "Wipe it."}
WINO = {"sentence": "Ann beat Bo as _ was slow.", "option1": "Ann", "option2": "Bo", "answer": "2"}
ICE = {
    "cloze": [("Question: Ice is\nAnswer:", " hot"), ("Question: Ice is\nAnswer:", " cold")],
    "multiple_choice": "Question: Ice is\n A. hot\n B. cold\nAnswer:",
}
CASES = {
    "arc_easy": ICE | {
        "files": ("ARC-Easy-Test", "ARC-Easy-Train", {"id": "x", "question": NESTED, "answerKey": "B"}),
        "hub": ("ARC-Easy", "test", {"id": "x", "question": "Ice is", "choices": FLAT, "answerKey": "B"}),
    },
    "openbookqa": ICE | {
        "files": ("Main/test", "Main/train", {"id": "x", "question": NESTED, "answerKey": "B"}),
        "hub": ("main", "test", {"id": "x", "question_stem": "Ice is", "choices": FLAT, "answerKey": "B"}),
    },
    "boolq": {
        "files": ("dev", "train", {"question": "is it hot", "title": "Ice", "passage": "It is cold.", "answer": False}),
        "hub": ("boolq", "validation", {"question": "is it hot", "passage": "Ice -- It is cold.", "label": 0}),
        "cloze": [("Ice -- It is cold.\nQuestion: is it hot?\nAnswer:", end) for end in (" yes", " no")],
        "multiple_choice": "Ice -- It is cold.\nQuestion: is it hot?\n A. yes\n B. no\nAnswer:",
    },
    "hellaswag": {
        "files": ("hellaswag_val", "hellaswag_train", SWAG | {"label": 1}),
        "hub": ("default", "validation", SWAG | {"label": "1"}),
        "cloze": [(SWEEP, "  Sing."), (SWEEP, " Sweep. Rest.")],
        "multiple_choice": f"{SWEEP} \nChoose the best continuation:\n A. Sing.\n B. Sweep. Rest.\nAnswer:",
    },
    "piqa": {
        "files": ("valid", "train", PIQA),
        "hub": ("default", "validation", PIQA | {"label": 1}),
        "cloze": [("Goal: Dry a cup\nAnswer:", " Wet it."), ("Goal: Dry a cup\nAnswer:", " Wipe it.")],
        "multiple_choice": "Goal: Dry a cup\n A. Wet it.\n B. Wipe it.\nAnswer:",
    },
    "winogrande": {
        "files": ("dev", "train_xl", WINO | {"qID": "q"}),
        "hub": ("winogrande_xl", "validation", WINO),
        "cloze": [("Ann beat Bo as Ann", " was slow."), ("Ann beat Bo as Bo", " was slow.")],
        "multiple_choice": "Fill in the blank: Ann beat Bo as ___ was slow.\n A. Ann\n B. Bo\nAnswer:",
    },
}  # fmt: skip


def write_release(folder, kind):
    *names, row = CASES[kind]["files"]
    for name in names:
        write_jsonl(folder / f"{name}.jsonl", [row])
        (folder / f"{name}-labels.lst").write_text("1\n")
        (folder / f"{name}.tsv").write_text("the same items\tin another form\n")
    return folder


@pytest.mark.parametrize("kind", CASES)
def test_the_makers_files_give_the_prompts_of_olmes(tmp_path, kind):
    cloze, lettered = CASES[kind]["cloze"], CASES[kind]["multiple_choice"]
    shot = "".join(cloze[1]) + "\n\n"
    expected = {
        "cloze": [(shot + context, end) for context, end in cloze],
        "multiple_choice": [(f"{lettered} B\n\n{lettered}", end) for end in (" A", " B")],
    }
    for form, pairs in expected.items():
        benchmark = benchmark_of(kind, write_release(tmp_path, kind), {"form": form})
        request = evaluation_request(benchmark, benchmark.items[0])
        assert (request.pairs, request.gold) == (pairs, 1)
    query = query_request(benchmark, benchmark.items[0], QueryStyle(objective="answer"))
    assert (query.context, query.completion) == cloze[1]
    assert "not those of OLMES" in benchmark.data.notes[0]


@pytest.mark.parametrize("kind", CASES)
def test_the_hubs_layout_gives_the_items_of_the_makers_files(tmp_path, monkeypatch, kind):
    config, split, row = CASES[kind]["hub"]
    dataset = hub_publisher(tmp_path, monkeypatch)({config: {split: [row], "train": [row]}})
    assert read(kind, dataset=dataset) == read(kind, dataset) == read(kind, write_release(tmp_path / "files", kind))


def test_the_olmes_shots_are_found_past_a_malformed_training_row(tmp_path):
    row, ids = CASES["openbookqa"]["files"][2], ["7-584", "7-870", "9-732", "9-782", "8-72"]
    write_jsonl(tmp_path / "test.jsonl", [row])
    write_jsonl(tmp_path / "train.jsonl", [row | {"answerKey": ""}, row, *(row | {"id": id} for id in ids[::-1])])
    assert [shot.query_id for shot in read("openbookqa", tmp_path).shots] == ids


def test_a_hellaswag_caption_goes_on_with_a_capital_and_its_ind_may_repeat(tmp_path):
    row = SWAG | {"ctx_a": "A cook stirs.", "ctx_b": "the pot", "label": 0}
    items = read("hellaswag", write_jsonl(tmp_path / "mine.jsonl", [row, row])).items
    assert [(item.query_id, item.question) for item in items] == [(id, "Home: A cook stirs. The pot") for id in "01"]
