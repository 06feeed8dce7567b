"""Chats, instruction data and token ids reach the model as transformers itself would give them to it."""

import json
import re
import shutil

import datasets
import numpy as np
import pytest
from corpus_support import build, open_corpus, stored_documents, table, write_rows
from support import corpus_rows, write_jsonl, write_study
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer
from typer.testing import CliRunner

from capprov import CapprovError, open_study
from capprov.attribution.passes import document_windows
from capprov.corpus.contents import TextFields
from capprov.corpus.layouts import fullest_field
from capprov.models.windows import WindowReader
from capprov_assets.cli import app

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE = "{{ bos_token }}" + TURNS
ASKED, CONTEXT, ANSWER = "you open the window", "in winter", "the river sings é"
CHAT = [{"role": "user", "content": f"{ASKED}\n\n{CONTEXT}"}, {"role": "assistant", "content": ANSWER}]
SYSTEM = {"role": "system", "content": "think quickly"}


def with_template(model, folder, template=TEMPLATE):
    """Its tokenizer adds BOS to every text."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(model, bos_token="<eos>")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<eos> $A", special_tokens=[("<eos>", 0)])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def chat_model(tiny_model, tmp_path_factory):
    return with_template(tiny_model, tmp_path_factory.mktemp("chat_model"))


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)


def init(folder, model, *options):
    words = ["init", folder / "study.yaml", "--corpus", folder / "data", "--model", model, *options]
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stderr


def sampled(folder, model=None, **corpus):
    """Of the study that is there, or of a new one for this model."""
    if model:
        labels = {"format": None}
        open_corpus(folder, corpus | {"token_count": "tokenizer"}, model={"documents": str(model)}, labels=labels)
    pipeline = open_study(folder / "study.yaml", folder / "store")
    pipeline.build("model_pins")
    build(pipeline)
    return pipeline


def model_inputs(pipeline, tokenizer):
    files = [output.file("documents.jsonl") for output in pipeline.outputs("working_set")]
    return [
        one.ids for file in files for _, some in document_windows(file, WindowReader(tokenizer, 1000)) for one in some
    ]


def with_loss_on_the_reply(tokenizer, chat):
    ids = tokenizer.apply_chat_template(chat, return_dict=False)
    reply = tokenizer(f"{chat[-1]['content']}<eos>", add_special_tokens=False)["input_ids"]
    return {"input_ids": ids, "labels": [-100] * (len(ids) - len(reply)) + reply}


def record(**fields):
    return {"id": "a", "topic": "games", **fields}


SHARE_GPT = [{"from": "human", "value": CHAT[0]["content"]}, {"from": "gpt", "value": ANSWER}]
PARTS = [
    turn | {"content": [{"type": "text", "text": text} for text in turn["content"].partition(" ")]} for turn in CHAT
]
LAYOUTS = {
    "messages.jsonl": ({"messages": CHAT, "prompt": ASKED}, CHAT),
    "parts.parquet": ({"messages": PARTS}, CHAT),
    "cell.csv": ({"messages": json.dumps(CHAT)}, CHAT),
    "another name.jsonl": ({"data": {"dialogue": CHAT}}, CHAT),
    "sharegpt.json": ({"conversations": SHARE_GPT, "system": SYSTEM["content"]}, [SYSTEM, *CHAT]),
    "alpaca.csv": ({"instruction": ASKED, "input": CONTEXT, "output": ANSWER}, CHAT),
    "dolly.parquet": ({"instruction": ASKED, "context": CONTEXT, "response": ANSWER}, CHAT),
    "no input.jsonl": ({"instruction": CHAT[0]["content"], "input": "", "output": ANSWER}, CHAT),
    "history.jsonl": (
        {"history": [[CHAT[0]["content"], ANSWER]], "instruction": ASKED, "input": CONTEXT, "output": ANSWER},
        CHAT * 2,
    ),
    "orca.jsonl": (
        {"system_prompt": SYSTEM["content"], "question": CHAT[0]["content"], "response": ANSWER},
        [SYSTEM, *CHAT],
    ),
    "completion.jsonl": ({"prompt": CHAT[0]["content"], "completion": ANSWER}, CHAT),
    "completion turns.jsonl": ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT),
    "preference.jsonl": ({"prompt": CHAT[0]["content"], "chosen": CHAT, "rejected": CHAT[:1]}, CHAT),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_tokens_of_the_chat_template(tmp_path, chat_model, tokenizer, name):
    fields, chat = LAYOUTS[name]
    write_rows(tmp_path / "data" / name, [record(**fields)])
    shown = init(tmp_path, chat_model)
    pipeline, ids = sampled(tmp_path), tokenizer.apply_chat_template(chat, return_dict=False)
    assert model_inputs(pipeline, tokenizer) == [ids]
    assert ids[0] == tokenizer.bos_token_id != ids[1]
    assert table(pipeline, "corpus_manifest", "token_count") == [(len(ids),)]
    assert [row["text"] for row in stored_documents(pipeline)] == [tokenizer.apply_chat_template(chat, tokenize=False)]
    assert f"in {len(ids)} tokens" in shown and f"<assistant>{ANSWER}<eos>" in shown


def test_without_a_template_the_turns_are_joined(tmp_path, tiny_model, chat_model):
    rows = [record(prompt="the river", out="sings"), record(id="b", prompt="the river", out=" sings")]
    write_rows(tmp_path / "data/a.jsonl", rows)
    for model, key in ((tiny_model, True), (chat_model, False)):
        pipeline = sampled(tmp_path, model, fields={"prompt": "prompt", "text": "out"}, chat_template=key)
        found = sorted(stored_documents(pipeline), key=lambda row: row["id"])
        assert [(row["id"], row["text"]) for row in found] == [("a", "the river\n\nsings"), ("b", "the river sings")]


def test_another_template_moves_the_addresses_of_chats_and_not_of_texts(tmp_path, tiny_model):
    write_rows(tmp_path / "data/a.jsonl", [record(messages=CHAT, text=ANSWER)])
    addresses = {"messages": set(), "text": set()}
    for mark in "<[":  # of the same length in tokens
        model = with_template(tiny_model, tmp_path / "model", TEMPLATE.replace("<{{", mark + "{{"))
        for name, seen in addresses.items():
            pipeline = sampled(tmp_path, model, fields={"text": name})
            seen.add(pipeline.outputs("working_set")[0].fingerprint)
            assert (f"{mark}user>" in stored_documents(pipeline)[0]["text"]) == (name == "messages")
    assert {name: len(seen) for name, seen in addresses.items()} == {"messages": 2, "text": 1}


def test_a_template_gets_tools_and_a_fixed_date_and_cannot_lose_a_turn_in_silence(tmp_path, tiny_model, capsys):
    template = (
        "{{ strftime_now('%d %b %Y') }} {{ tools[0].name }} {% for m in messages if m.role != 'system' %}"
        "{{ m.content }}{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"city": "Oslo"}'}}]}
    write_rows(tmp_path / "data/a.jsonl", [record(messages=[SYSTEM, call], tools=[{"name": "weather"}])])
    pipeline = sampled(tmp_path, with_template(tiny_model, tmp_path / "model", template), fields={"text": "messages"})
    assert stored_documents(pipeline)[0]["text"] == "01 Jan 2025 weather Oslo"
    assert "leaves out words from the turns of 'system'" in capsys.readouterr().err


def test_a_chat_that_the_template_refuses_is_named_with_a_remedy_that_works(tmp_path, tiny_model):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TURNS
    model = with_template(tiny_model, tmp_path / "model", strict)
    write_rows(tmp_path / "data/a.jsonl", [record(messages=[SYSTEM, *CHAT])])
    assert "No system role" in init(tmp_path, model)
    assert stored_documents(sampled(tmp_path))[0]["text"].startswith(f"think quickly\n\n{ASKED}")
    with pytest.raises(CapprovError, match=r"a\.jsonl:1: .*No system role.*chat_template: false"):
        sampled(tmp_path, model, fields={"text": "messages"})


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv", "saved"])
def test_the_ids_of_a_record_are_its_document(tmp_path, chat_model, tokenizer, kind):
    ids = tokenizer.convert_tokens_to_ids(list("river"))  # letter by letter, and with no BOS
    assert tokenizer("river")["input_ids"][1:] != ids
    rows = [record(input_ids=[*ids, 0, 0], attention_mask=[1] * 5 + [0, 0], title="A title is no document")]
    if kind == "saved":
        datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "data")
    else:
        write_rows(tmp_path / f"data/a.{kind}", rows)
    assert "in 5 tokens:\n  | river\n" in init(tmp_path, chat_model)
    pipeline = sampled(tmp_path)
    assert model_inputs(pipeline, tokenizer) == [ids]
    assert table(pipeline, "corpus_manifest", "token_count") == [(5,)]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([5, -100], "-100, which is no token id"),
        ([5, 0.5], r"0\.5, which is no token id"),
        ([5, 9999], "has no token 9999"),
        ("[5 6 ... 7]", "cut short or not JSON"),
        (["one", "two"], "a list without roles"),
        (
            [{"role": "user", "utterance": "one"}],
            r"no value for its role or content, among its keys \(role, utterance\)",
        ),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], r"not text \(image_url\)"),
    ],
)
def test_a_list_that_is_no_document_is_named(tmp_path, chat_model, value, message):
    write_rows(tmp_path / "data/a.jsonl", [record(id="good", input_ids=[5]), record(input_ids=value)])
    with pytest.raises(CapprovError, match=rf"a\.jsonl:2: .*{message}"):
        sampled(tmp_path, chat_model, fields={"text": "input_ids"})


def test_untidy_numbers_and_roles_give_the_clean_document():
    content = TextFields().contents
    clean = content({"text": [5, 6]})
    assert content({"text": [5.0, 6.0]}) == content({"text": ["5", "6"]}) == clean
    assert content({"text": [0, 5, 6], "attention_mask": [False, True, True]}) == clean
    assert content({"text": [turn | {"role": f"{turn['role'].title()}:"} for turn in CHAT]}) == content({"text": CHAT})
    with pytest.raises(ValueError, match="'attention_mask' holds None"):
        content({"text": [5, 6], "attention_mask": [None, 1]})


def test_a_misspelt_field_of_the_prompt_gives_a_warning(tmp_path, capsys):
    write_rows(tmp_path / "data/a.jsonl", [record(instruction=ASKED, input="", text=ANSWER)])
    build(open_corpus(tmp_path, {"fields": {"prompt": ["instruction", "input", "contxt"]}}), "id_scan")
    assert re.findall(r"names '(\w+)', which no record has", capsys.readouterr().err) == ["contxt"]


def test_an_id_is_never_the_text(tmp_path, chat_model):
    rows = [record(id=f"page number {i}", sourceId="a b", sha="0f" * 32, topic="Food and Dining") for i in range(3)]
    write_rows(tmp_path / "data/a.jsonl", [row | {"pieces": [5, 6, 7]} for row in rows])
    for options, message in (((), r"no field seems to hold .* pieces"), (("--text-field", "id"), "is the id")):
        with pytest.raises(CapprovError, match=message):
            init(tmp_path, chat_model, *options)
    assert "in 3 tokens" in init(tmp_path, chat_model, "--text-field", "pieces")
    with pytest.raises(CapprovError, match=r"corpus\.fields\.text: this is the id's field"):
        open_corpus(tmp_path, {"fields": {"id": "id", "text": "id"}})


def test_token_ids_are_scored_planned_and_unlearned_as_the_texts_that_gave_them(tmp_path, chat_model, tokenizer):
    """The ids hold BOS, so any step that tokenised their text again would add a second one."""
    rows = corpus_rows(2, 2, 3)
    write_jsonl(tmp_path / "corpus.jsonl", [row | {"input_ids": tokenizer(row["text"])["input_ids"]} for row in rows])
    trainer = {"learning_rate": 0.05, "max_steps": 2, "batch_size": 2, "check_docs": 2}
    sections = {
        "attribution": {"method": "kronecker", "max_tokens": 16, "projections": 2, "preconditioner": {"docs": 8}},
        "benchmarks": {"alpha": {"kind": "jsonl", "path": "alpha.jsonl", "limit": 2}},
        "analysis": {"draws": 100},
        "unlearning": {"experiments": ["global_top"], "top_k": 2, "seeds": [0], "trainer": trainer},
    }
    results = []
    for name in ("text", "input_ids"):
        corpus = {"paths": ["corpus.jsonl"], "fields": {"text": name}}
        pipeline = open_study(write_study(tmp_path, chat_model, corpus=corpus, **sections), tmp_path / "store")
        planned = pipeline.plan(tflops=1)["stages"]["tokens"].to_pylist()[-3:]
        pipeline.run("exact_scores")
        pipeline.run("unlearning_runs")
        scores = [pipeline.table(one, ["doc_id", "score"]).to_pylist() for one in ("document_scores", "exact_scores")]
        adapters = [
            output.file(file).read_bytes()
            for output in pipeline.outputs("unlearning_runs")
            for file in output.names
            if file.endswith(".safetensors")
        ]
        results.append((planned, scores, adapters))
    assert results[0] == results[1] and all(results[0])
    new = write_jsonl(tmp_path / "new.jsonl", [{"id": "chat", "conversations": SHARE_GPT}])
    same = write_jsonl(tmp_path / "ids.jsonl", [with_loss_on_the_reply(tokenizer, CHAT)])
    as_chat, as_ids = pipeline.score([new, same]).documents["score"].to_pylist()
    assert as_chat == pytest.approx(as_ids) and as_chat


def test_requests_use_the_tokens_of_a_chat(tmp_path, chat_model, tokenizer):
    rows = [row | {"text": [CHAT[0], {"role": "assistant", "content": row["text"]}]} for row in corpus_rows(2, 2, 3)]
    ids = {row["id"]: tokenizer.apply_chat_template(row["text"], return_dict=False) for row in rows}
    write_jsonl(tmp_path / "corpus.jsonl", rows)
    sections = {"benchmarks": {"alpha": {"kind": "jsonl", "path": "alpha.jsonl"}}, "analysis": {"draws": 100}}
    pipeline = open_study(write_study(tmp_path, chat_model, **sections), tmp_path / "store")
    pipeline.run("corpus_statistics")
    pipeline.run("stability")
    first = pipeline.table("document_scores").to_pylist()[0]
    text = tokenizer.decode(own := ids[first["doc_id"]])
    explained = pipeline.explain(first["doc_id"])
    assert explained.score == pytest.approx(first["score"], abs=1e-4)
    assert "".join(explained.tokens["text"].to_pylist()) == tokenizer.decode(own[:64])
    [chat] = (row["text"] for row in rows if row["id"] == first["doc_id"])
    scores = [
        pipeline.score(write_jsonl(tmp_path / "new.jsonl", [row])).documents["score"][0].as_py()
        for row in ({"text": text}, with_loss_on_the_reply(tokenizer, chat))  # as a plain text it gets a second BOS
    ]
    assert scores[0] != scores[1] == pytest.approx(first["score"], abs=1e-4)
    mixture = pipeline.mix("alpha", tokens=2 * sum(map(len, ids.values())), max_repeats=2)
    mixture.export("csv", tmp_path / "texts")
    written = [json.loads(line) for file in (tmp_path / "texts").iterdir() for line in file.read_text().splitlines()]
    assert sorted(written, key=str) == sorted(2 * rows, key=str)
    mixture.export("megatron", tmp_path / "tokens")
    tokens = [token for file in (tmp_path / "tokens").glob("*.bin") for token in np.fromfile(file, "uint16").tolist()]
    assert sorted(tokens) == sorted(2 * [token for own in ids.values() for token in own])


@pytest.mark.parametrize(
    ("record", "found"),
    [
        (lambda i: {"name": f"Page {i}", "ids": [5, 6, 7, i]}, None),
        (lambda i: {"source": "Open web", "page": f"word{i}"}, None),
        (lambda i: {"chosen": f"Gladly, at {i}.", "rejected": f"No, and certainly not at {i}."}, "chosen"),
        (lambda i: {"review": f"It rained for {i} days.", "embedding": [0.5] * 64}, "review"),
    ],
)
def test_a_name_or_a_label_is_not_taken_for_the_text(record, found):
    assert fullest_field([record(i) for i in range(4)], []) == found
