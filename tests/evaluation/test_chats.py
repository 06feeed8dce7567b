"""Chats as benchmarks, and queries that go through the chat template as training did."""

import json

import pytest
from evaluation_support import benchmark_of, load, naive_sum, read
from support import save_tiny_model, write_jsonl, write_study
from tokenizers.processors import TemplateProcessing

from capprov import CapprovError, open_study
from capprov.evaluation.evaluator import evaluate
from capprov.evaluation.prompts import query_request, without_content
from capprov.models.tokens import encode_query
from capprov.operations.query_preview import preview_queries
from capprov.stages.attribution.gradients import encoded_queries
from capprov.stages.evaluation.results import stored_queries
from capprov.study.benchmarks import QueryStyle

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>\n{% if m.role == 'assistant' and loop.last %}"
    "{% generation %}{{ m.content | trim }}<eos>{% endgeneration %}{% else %}{{ m.content }}<eos>{% endif %}{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>\n{% endif %}"
)
"""It marks the last reply and its end of turn, so that transformers' own mask is the oracle."""
AUTO = {"chat_template": "auto", "objective": "answer"}


def chat(*said, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(said)]
    return [{"role": "system", "content": system}] * bool(system) + turns


LONG_CHAT = chat("the river?", "we sing", "and you?", "a green stone", system="be kind")
LOG = {"doc_id": 0, "target": "we", "exact_match": 1, "resps": [["we"]], "filtered_resps": ["we"]}
KINDS_OF_ITEM = {
    "pair": ({"prompt": "the green", "completion": " river"}, chat("the green", "river"), "the green river"),
    "choices": ({"question": "who?", "choices": ["you", "we"], "answer": 1}, chat("who?", "we"), "who? we"),
    "free": (
        {"story": "we sing.", "question": "who?", "answer": ["we", "us"]},
        chat("we sing.\nwho?", "we"),
        "we sing.\nwho? we",
    ),
    "true": ({"question": "wet?", "answer": True}, chat("wet?", "yes"), "wet? yes"),
    "blank": (
        {"prompt": "a _ fell.", "choices": ["cart", "gate"], "answer": 0},
        chat("Fill in the blank: a ___ fell.", "cart"),
        "a cart fell.",
    ),
    "chat": ({"messages": LONG_CHAT}, LONG_CHAT, "be kind\n\nthe river?\n\nwe sing\nand you? a green stone"),
    "log": (
        LOG | {"arguments": {"gen_args_0": {"arg_0": "Q: who?\nA:", "arg_1": {}}}},
        chat("Q: who?\nA:", "we"),
        "Q: who?\nA: we",
    ),
}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """Its tokenizer adds a BOS that its template does not write."""
    folder = save_tiny_model(tmp_path_factory.mktemp("chat"), seed=1)
    tokenizer = load(folder)[1]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<eos> $A", special_tokens=[("<eos>", 0)])
    tokenizer.bos_token, tokenizer.chat_template = "<eos>", TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def tokenizer(chat_model):
    return load(chat_model)[1]


@pytest.fixture
def own(tmp_path):
    def make(*rows, **settings):
        kind = "lm_eval" if "doc_id" in rows[0] else "jsonl"
        return benchmark_of(kind, write_jsonl(tmp_path / "samples_mine.jsonl", rows), **settings)

    return make


def as_trained(tokenizer, turns):
    """The ids through the last one that carries loss, and the position of the first."""
    encoded = tokenizer.apply_chat_template(turns, return_dict=True, return_assistant_tokens_mask=True)
    first = encoded["assistant_masks"].index(1)
    return encoded["input_ids"][: first + sum(encoded["assistant_masks"])], first


def encoded_query(benchmark, tokenizer, max_tokens=500, **style):
    request = query_request(benchmark, benchmark.items[0], QueryStyle(**AUTO | style), tokenizer)
    example = encode_query(tokenizer, request.context, request.completion, max_tokens)
    return example.ids, example.first_label


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*LONG_CHAT, {"role": "user", "content": "thanks"}], "prompt": "the river?"},
        {"talk": json.dumps(LONG_CHAT)},
        {
            "system": "be kind",
            "conversations": [
                {"from": {"user": "human"}.get(turn["role"], "gpt"), "value": turn["content"]} for turn in LONG_CHAT[1:]
            ],
        },
        {"prompt": LONG_CHAT[:-1], "completion": LONG_CHAT[-1:]},
        {"input": LONG_CHAT[:-1], "ideal": "a green stone"},
        {"rejected": chat("the river?", "no"), "chosen": LONG_CHAT},
    ],
)
def test_chats_read_alike_in_any_layout(own, row):
    data = own(row).data
    (item,) = data.items
    assert (list(item.turns), item.question, item.answer) == (LONG_CHAT, "and you?", "a green stone")
    assert data.notes == data.unread_columns == ()


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        (chat("who?"), "has no reply"),
        (chat("", "we"), "nothing is asked"),
        ([{"role": "user"}], "a turn with no value"),
    ],
)
def test_a_malformed_chat_is_named(tmp_path, turns, message):
    with pytest.raises(CapprovError, match=rf"jsonl:2: .*{message}"):
        read("jsonl", write_jsonl(tmp_path / "mine.jsonl", [{"messages": LONG_CHAT}, {"messages": turns}]))


@pytest.mark.parametrize("kind", KINDS_OF_ITEM)
@pytest.mark.parametrize("bos", ["", "<eos>"])
def test_a_query_has_the_tokens_and_the_loss_of_training(own, tokenizer, kind, bos):
    row, turns, _ = KINDS_OF_ITEM[kind]
    tokenizer.chat_template = bos + TEMPLATE
    assert encoded_query(own(row), tokenizer) == as_trained(tokenizer, turns)


@pytest.mark.parametrize("kind", KINDS_OF_ITEM)
def test_every_kind_of_item_as_plain_text(own, kind):
    row, _, text = KINDS_OF_ITEM[kind]
    benchmark = own(row)
    request = query_request(benchmark, benchmark.items[0], QueryStyle(objective="text"))
    assert (request.context, request.completion) == ("", text)


def test_letters_shots_and_rationales_as_turns(own, tokenizer, tmp_path):
    row = KINDS_OF_ITEM["choices"][0]
    shots = write_jsonl(tmp_path / "shots.jsonl", [row | {"question": "and?", "answer": 0}])
    benchmark, listed = own(row | {"rationale": "Both sing."}, shots_path=str(shots)), "\n A. you\n B. we"
    lettered = encoded_query(benchmark, tokenizer, form="multiple_choice", shots=1, variant="base")
    assert lettered == as_trained(tokenizer, chat(f"and?{listed}", "A", f"who?{listed}", "B"))
    worked = encoded_query(benchmark, tokenizer, variant="instruct_cot")
    assert worked == as_trained(tokenizer, chat(f"who?{listed}", "Both sing. So the answer is we."))


def test_a_logged_prompt_that_has_the_template_gets_no_second_one(own, tokenizer):
    logged = tokenizer.apply_chat_template(chat("who?"), tokenize=False, add_generation_prompt=True)
    benchmark = own(LOG | {"arguments": {"gen_args_0": {"arg_0": logged, "arg_1": {}}}})
    assert encoded_query(benchmark, tokenizer) == as_trained(tokenizer, chat("who?", "we"))


def test_a_long_reply_leaves_room_for_its_question(own, tokenizer):
    turns = chat("the river " * 20, "we sing " * 20)
    ids, first = as_trained(tokenizer, turns)
    assert encoded_query(own({"messages": turns}), tokenizer, 32) == (ids[first - 16 : first + 16], 16)


def test_a_template_that_refuses_or_drops_the_reply_is_named(own, tokenizer):
    for template, message in [
        ("{{ raise_exception('no') }}", "refuses this chat: no"),
        ("{{ messages[0].content }}", "leaves out the reply"),
    ]:
        tokenizer.chat_template = template
        with pytest.raises(CapprovError, match=f"item 0: .*{message}"):
            encoded_query(own({"messages": LONG_CHAT}), tokenizer)


def test_choices_are_ranked_as_replies(own, chat_model, tokenizer, tmp_path):
    model, row = load(chat_model)[0], KINDS_OF_ITEM["choices"][0]
    shots = write_jsonl(tmp_path / "shots.jsonl", [row | {"question": "and?", "answer": 0}])
    benchmark = own(row, evaluation={"chat_template": "auto"}, shots_path=str(shots))
    trained = [as_trained(tokenizer, chat("and?", "you", "who?", choice)) for choice in row["choices"]]
    (outcome,) = evaluate(benchmark, model, tokenizer).outcomes
    assert outcome.log_likelihoods == pytest.approx(
        [naive_sum(model, ids[:-1], first) for ids, first in trained], abs=1e-4
    )


def test_the_template_check_keeps_a_shared_system_message(own):
    benchmark = own({"messages": LONG_CHAT}, {"messages": chat("who?", "we", system="be kind")})
    assert list(without_content(benchmark.data).items[0].turns) == chat("N/A", "something", system="be kind")


@pytest.fixture
def study(tmp_path):
    def run(model, until="benchmark_results", **queries):
        write_jsonl(tmp_path / "mine.jsonl", [{"messages": LONG_CHAT}])
        sections = {
            "benchmarks": {"mine": {"kind": "jsonl", "path": "mine.jsonl"}},
            "queries": AUTO | queries,
            "evaluation": {"chat_template": (AUTO | queries)["chat_template"]},
            "attribution": {"max_query_tokens": 128},
        }
        pipeline = open_study(write_study(tmp_path, model, **sections), tmp_path / "root")
        pipeline.run(until)
        return pipeline

    return run


def test_the_preview_and_the_gradient_read_what_training_read(study, chat_model, tokenizer):
    ids, first = as_trained(tokenizer, LONG_CHAT)
    for until in ("model_pins", "benchmark_results"):
        pipeline = study(chat_model, until)
        (shown,) = preview_queries(pipeline, "mine", None, 1)
        assert (shown["input_ids"], shown["loss_mask"].index(True)) == (ids, first)
        assert shown["text_with_loss"] == "a green stone<eos>"
    (example,) = encoded_queries(stored_queries(pipeline.output("benchmark_results", "mine")), tokenizer, 128)["0"]
    assert (example.ids, example.first_label) == (ids, first)


def test_own_reasoning_opens_the_reply(study, chat_model):
    (row,) = study(chat_model, variant="instruct_cot", reasoning_tokens=2).table("benchmark_queries").to_pylist()
    reasoning = row["prompt"].partition("and you?<eos>\n<assistant>\n")[2]
    assert reasoning.startswith("Let's think step by step.") and reasoning.endswith(" So the answer is")
    assert row["completion"] == " a green stone<eos>"


def test_auto_is_off_if_the_document_model_has_no_template(study, tiny_model, chat_model):
    def tables(**queries):
        pipeline = study({"documents": str(tiny_model), "queries": str(chat_model)}, **queries)
        return [pipeline.table(name).to_pylist() for name in ("benchmark_queries", "benchmark_predictions")]

    assert tables() == tables(chat_template=False) != tables(chat_template=True)
