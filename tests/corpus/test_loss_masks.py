"""Loss lies where training had it, and a window stands for its document."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SMOL, corpus_rows, write_jsonl, write_study
from transformers import AutoTokenizer

from capprov import open_study
from capprov.analysis.noise import noisy_map
from capprov.attribution.repeats import passage_digests
from capprov.corpus.contents import TextFields
from capprov.corpus.rendering import Renderer
from capprov.corpus.survey import find_text
from capprov.files.tokenized import Tokenized
from capprov.models.tokens import Example
from capprov.models.windows import WindowReader
from capprov.stages.analysis.matrices import MapEvidence

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
OWN_MASK = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}<a>{{ m.content }}{% endgeneration %}"
    "{% else %}<u>{{ m.content }}{% endif %}<eos>{% endfor %}"
)
CALLS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ ARGUMENTS }}){% endfor %}<eos>{% endfor %}"
)


def chat(*said, **last):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]
    return [*turns[:-1], turns[-1] | last]


@pytest.fixture
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


def documents(record, tokenizer, template=None, **keys):
    tokenizer.chat_template = template or tokenizer.chat_template
    fields = TextFields(**vars(find_text([record])) | keys)
    renderer = Renderer(lambda: tokenizer, fields.as_trained)
    return [renderer.for_model(content.utf8) for content in fields.contents(record)]


def with_loss(record, tokenizer, template=None, **keys):
    [text] = documents(record, tokenizer, template, **keys)
    return tokenizer.decode(text.ids if text.trained is None else text.ids[text.trained])


TWO_REPLIES = chat("river", "stone", "stone", "bread")
BETTER, WORSE = ({"from": "gpt", "value": text} for text in ("bread", "winter"))


@pytest.mark.parametrize(
    ("record", "template", "expected"),
    [
        ({"messages": TWO_REPLIES}, PLAIN, "stone<eos>bread<eos>"),
        ({"messages": TWO_REPLIES}, OWN_MASK, "<a>stone<a>bread"),
        ({"messages": TWO_REPLIES}, None, "stone\n\nbread"),
        ({"messages": chat("river", "")}, PLAIN, "<eos>"),
        ({"messages": chat("a", "stone", weight=0) + chat("a", "bread")}, PLAIN, "bread<eos>"),
        ({"messages": chat("a", "stone", weight=0) + chat("a", "bread")}, OWN_MASK, "<a>bread"),
        ({"messages": [{"speaker": name, "text": "we"} for name in ("system", "Ann", "Bo")]}, PLAIN, "we<eos>we<eos>"),
        ({"prompt": TWO_REPLIES[:3], "completion": TWO_REPLIES[3:]}, PLAIN, "bread<eos>"),
        ({"instruction": "river", "output": "bread"}, PLAIN, "bread<eos>"),
        ({"rejected": chat("a", "b"), "chosen": TWO_REPLIES}, PLAIN, "bread<eos>"),
        ({"conversations": TWO_REPLIES[:3], "chosen": BETTER, "rejected": WORSE}, PLAIN, "bread<eos>"),
        ({"instruction": "a", "rejected_response": "a long winter", "chosen_response": "bread"}, PLAIN, "bread<eos>"),
        ({"prompt": "stone", "chosen": TWO_REPLIES, "rejected": []}, PLAIN, "bread<eos>"),
        ({"chosen": "\n\nHuman: a\n\nAssistant: bread"}, PLAIN, "bread<eos>"),
        ({"question": "a", "response_k": "a long winter", "response_j": "bread"}, PLAIN, "bread<eos>"),
        ({"input": {"messages": chat("a")}, "preferred_output": TWO_REPLIES[3:]}, PLAIN, "bread<eos>"),
        ({"prompt": "a", "completion": "winter", "label": False}, PLAIN, ""),
        ({"text": "a bread", "messages": chat("a", "bread")}, PLAIN, "bread<eos>"),
        ({"messages": chat("a", "é")}, PLAIN, "é<eos>"),
        ({"messages": chat("a", [{"type": "text", "value": "bread"}])}, PLAIN, "bread<eos>"),
    ],
)
def test_a_chat_has_loss_on_its_replies(tokenizer, record, template, expected):
    assert with_loss(record, tokenizer, template) == expected


def test_of_two_rival_answers_neither_is_taken(tokenizer):
    with pytest.raises(ValueError, match="Name the text's field"):
        documents({"prompt": "a", "response_0": "a long cold winter", "response_1": "a b", "better": 1}, tokenizer)


def test_a_chosen_chat_that_repeats_its_prompt_has_it_once(tokenizer):
    record = {"prompt": "river", "chosen": [{"role": "system", "content": "we"}, *chat("river", "stone")]}
    assert documents(record, tokenizer, PLAIN) == ["<system>we<eos><user>river<eos><assistant>stone<eos>"]


def test_a_real_template_has_loss_on_each_reply_and_its_end():
    tokenizer = AutoTokenizer.from_pretrained(f"{SMOL}-Instruct")
    assert with_loss({"messages": TWO_REPLIES}, tokenizer) == "stone<|im_end|>bread<|im_end|>"


def test_one_key_puts_loss_on_the_whole_chat(tokenizer):
    said = with_loss({"messages": chat("river", "stone")}, tokenizer, PLAIN, as_trained=False)
    assert said == "<user>river<eos><assistant>stone<eos>"


@pytest.mark.parametrize(
    ("written", "in_template", "expected"),
    [
        ('{"a":1}', "'' + c.function.arguments", '{"a":1}'),
        ('{"a":1}', "c.function.arguments | tojson", '{"a": 1}'),
        ('{"a":1}', "c.function.arguments.keys() | first", "a"),
        ({"a": 1}, "'' + c.function.arguments", '{"a": 1}'),
    ],
)
def test_arguments_reach_the_template_in_the_form_that_it_takes(tokenizer, written, in_template, expected):
    record = {"messages": chat("river", "", tool_calls=[{"function": {"name": "walk", "arguments": written}}])}
    assert with_loss(record, tokenizer, CALLS.replace("ARGUMENTS", in_template)) == f"walk({expected})<eos>"


def test_what_a_template_drops_is_named_and_joined_turns_keep_it(tokenizer, capsys):
    calls = [{"function": {"name": "walk", "arguments": {"to": "market"}}}]
    record = {"messages": chat("river", "<think>winter</think>stone", reasoning="because", tool_calls=calls)}
    serving = PLAIN.replace("m.content", "m.content.split('</think>') | last")
    assert with_loss(record, tokenizer, serving) == "stone<eos>"
    said = capsys.readouterr().err
    assert all(part in said for part in ("turns of 'assistant'", "'reasoning'", "'tool_calls'"))
    joined = with_loss(record, tokenizer, serving, chat_template=False)
    assert joined == 'because\n\n<think>winter</think>stone\n\nwalk {"to": "market"}'


IDS, OFF = [11, 12, 13, 14], -100


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"input_ids": [*IDS, 0, 0], "labels": [*IDS, OFF, OFF]}, [(IDS, None)]),
        ({"input_ids": [*IDS, 7, 7], "labels": [*IDS, OFF, OFF]}, [(IDS, None)]),
        ({"input_ids": [0, 0, *IDS], "labels": [OFF, OFF, *IDS]}, [(IDS, None)]),
        ({"input_ids": [*IDS, 0, 0, 0]}, [([*IDS, 0], None)]),  # this tokenizer pads with its EOS
        ({"input_ids": IDS, "labels": [OFF, OFF, 13, 14]}, [(IDS, [13, 14])]),
        ({"input_ids": IDS, "labels": [OFF, 13, 14, OFF]}, [(IDS, [13, 14])]),
        ({"input_ids": IDS, "completion_mask": [0, 0, 1, 1]}, [(IDS, [13, 14])]),
        ({"text": "a river", "input_ids": IDS, "labels": [OFF, OFF, 13, 14]}, [(IDS, [13, 14])]),
        ({"input_ids": IDS, "cu_seqlens": [0, 2, 4]}, [([11, 12], None), ([13, 14], None)]),
        ({"input_ids": IDS, "labels": 3}, [(IDS, None)]),
        ({"input_ids": IDS, "seq_lengths": [2, 2]}, [([11, 12], None), ([13, 14], None)]),
        ({"input_ids": [*IDS, 0, 0], "seq_lengths": [2, 2]}, [([11, 12], None), ([13, 14], None)]),
        ({"input_ids": [*IDS, 0], "position_ids": [0, 1, 0, 1, 0]}, [([11, 12], None), ([13, 14], None)]),
        ({"input_ids": [*IDS, 0], "attention_mask": [1, 1, 2, 2, 0]}, [([11, 12], None), ([13, 14], None)]),
    ],
)
def test_a_token_record_is_read_as_a_trainer_reads_it(tokenizer, record, expected):
    found = documents(record, tokenizer)
    assert [
        (one.ids.tolist(), None if one.trained is None else one.ids[one.trained].tolist()) for one in found
    ] == expected


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"labels": [5, 6, 7, 8]}, "other tokens"),
        ({"labels": [11]}, "as long as"),
        ({"seq_lengths": [3, 3]}, "add up to 6"),
    ],
)
def test_columns_that_do_not_fit_the_ids_are_refused(tokenizer, columns, cause):
    with pytest.raises(ValueError, match=cause):
        documents({"input_ids": IDS} | columns, tokenizer)


@pytest.mark.parametrize("keys", [{}, {"reserve": 1, "dedup": "bloom"}])
def test_packed_and_padded_records_score_as_their_texts(tmp_path, tiny_model, tokenizer, keys):
    def scores(name, rows):
        write_jsonl(tmp_path / name / "corpus.jsonl", rows)
        sections = {"corpus": {"paths": "corpus.jsonl"} | keys, "attribution": {"preconditioner": None}}
        path = write_study(tmp_path / name, tiny_model, sample={"docs_per_bin": 9}, **sections)
        (pipeline := open_study(path, tmp_path / "store")).run("document_scores")
        return sorted(pipeline.table("document_scores")["score"].to_pylist())

    rows = corpus_rows(2, 1, 4)
    ids = [tokenizer(row["text"])["input_ids"] for row in rows]
    packed = [
        {"topic": row["topic"], "format": row["format"], "seq_lengths": [len(first), len(second) + 3]}
        | {"input_ids": first + second + [0] * 3, "labels": first + second + [OFF] * 3}
        for row, first, second in zip(rows[::2], ids[::2], ids[1::2], strict=True)
    ]
    assert scores("packed", packed) == pytest.approx(scores("texts", rows), abs=1e-6)


@given(st.lists(st.booleans(), max_size=60), st.integers(2, 20), st.none() | st.integers(0, 9), st.booleans())
def test_a_window_is_a_stretch_of_its_document_with_that_stretchs_loss(tiny_model, trained, size, seed, has_bos):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model, bos_token="<eos>" if has_bos else None)
    ids = list(range(len(trained)))  # each token is its own place, and the first is BOS
    [window] = WindowReader(tokenizer, size, seed).examples(["a"], [Tokenized("", ids, trained)])
    assert len(window.ids) <= size and bool(window.labelled) == any(trained[1:])
    assert window.ids[1:] == ids[window.start + 1 : window.start + len(window.ids)]
    after_bos = {window.start + 1} if window.start and window.ids[0] == 0 else set()
    with_loss = {window.ids[place] for place in window.label_places}
    assert with_loss == {token for token in window.ids[1:] if trained[token]} - after_bos


def test_windows_fall_evenly_by_seed_and_id_and_show_where_they_lie(tokenizer):
    text = " ".join(row["text"] for row in corpus_rows(1, 1))
    ids, names = tokenizer(text)["input_ids"], list(map(str, range(600)))
    reader = WindowReader(tokenizer, 16, 0)
    windows = reader.examples(names, [text] * 600)
    thirds = Counter(3 * one.start // (len(ids) - 15) for one in windows)
    assert sorted(thirds) == [0, 1, 2] and min(thirds.values()) > 160
    assert reader.examples(names[5:6], [text]) == windows[5:6]
    assert WindowReader(tokenizer, 16, 1).examples(names, [text] * 600) != windows
    assert WindowReader(tokenizer, 16).examples(["a"], [text])[0].ids == ids[:16]
    for window in (one for one in windows[:20] if one.start):
        bounds = reader.token_bounds(text, window)
        assert text[bounds[0] : bounds[-1]] == tokenizer.decode(window.ids[1:])


def test_a_chats_window_holds_a_reply_and_what_precedes_it(tokenizer):
    trained = np.isin(np.arange(300), [*range(160, 170), *range(280, 290)])
    windows = WindowReader(tokenizer, 32, 0).examples(list("abcdefgh"), [Tokenized("", range(300), trained)] * 8)
    assert {(one.ids[0], one.ids[-1], one.labelled) for one in windows} == {(138, 169, 10), (258, 289, 10)}


def test_texts_that_are_read_alike_are_one_piece_of_evidence(tmp_path, tiny_model):
    rows = corpus_rows(6, 1, 24)
    opening = " ".join([json.dumps({"Question": "river", "Answer": "stone"})] * 9)
    write_jsonl(tmp_path / "corpus.jsonl", [row | {"text": opening + row["text"]} for row in rows[:24]] + rows[24:])
    sections = {"labels": {"format": None}, "sample": {"docs_per_bin": 24}, "analysis": {"draws": 2000}}
    pipeline = open_study(write_study(tmp_path, tiny_model, **sections), tmp_path / "store")
    pipeline.run("bin_matrices")

    variance = noisy_map(MapEvidence(pipeline).splits.of("alpha"), 2000).sources["documents"].variance
    scores = pipeline.table("document_scores").to_pandas().query("benchmark == 'alpha'").groupby("bin_id").score.var()
    assert scores.iloc[0] < 1e-10
    assert variance[1:] == pytest.approx(scores.iloc[1:] / 24, rel=0.2)
    assert variance[0] == pytest.approx(scores.iloc[1:].mean(), rel=0.2)  # as for a bin of one document


def test_windows_are_repeats_as_far_as_they_share_passages():
    rng = np.random.default_rng(0)
    shares = []
    for text in rng.integers(50_000, size=(200, 300)).tolist():
        first, half, other = (passage_digests(Example(text[at : at + 115])) for at in (0, 50, 150))
        shares.append([(first == half).mean(), (first == other).mean()])
    assert np.mean(shares, 0) == pytest.approx([50 / 150, 0], abs=0.04)  # 100 passages each, and 50 in common
