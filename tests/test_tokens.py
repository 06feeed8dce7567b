import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import sentence
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from capprov.models.tokens import encode_documents, encode_query


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture(scope="module")
def wrapping_tokenizer(tiny_model):
    """Adds BOS and EOS to every text."""
    tokenizer = AutoTokenizer.from_pretrained(tiny_model, bos_token="<s>")
    specials = [("<s>", tokenizer.bos_token_id), ("<eos>", tokenizer.eos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A <eos>", special_tokens=specials)
    return tokenizer


@given(
    st.lists(st.sampled_from([" teacher", " ", "\n", "é", "😀", "a" * 300, "." * 40]), max_size=200), st.integers(2, 50)
)
def test_a_document_is_the_start_of_its_whole_tokenisation(tokenizer, pieces, limit):
    text = "".join(pieces)
    assert encode_documents(tokenizer, [text], limit)[0].ids == tokenizer(text)["input_ids"][:limit]


def test_a_huge_document_is_read_only_as_far_as_it_is_used(tokenizer):
    read = []

    def counting(texts, **options):
        read.extend(map(len, texts))
        return tokenizer(texts, **options)

    assert len(encode_documents(counting, [sentence(random.Random(0), 500_000)], 64)[0].ids) == 64
    assert sum(read) < 3000


@pytest.mark.parametrize(("prompt", "completion"), [("the ", "river"), ("the riv", "er"), ("the", " river")])
def test_a_token_that_spans_prompt_and_answer_is_labelled(tokenizer, prompt, completion):
    example = encode_query(tokenizer, prompt, completion, 64)
    assert tokenizer.decode(example.ids[example.first_label :]) == " river"


def test_a_long_query_loses_the_start_of_its_prompt_and_never_its_answer(wrapping_tokenizer):
    prompt, answer = "the stone walks over the bright market", " green small garden"
    decode = wrapping_tokenizer.decode
    assert decode(encode_query(wrapping_tokenizer, prompt, answer, 6).ids) == "<s> bright market" + answer
    shortest = encode_query(wrapping_tokenizer, prompt, answer, 2)
    assert (decode(shortest.ids), decode(shortest.ids[shortest.first_label :])) == ("<s> market" + answer, answer)


def test_a_prompt_that_has_bos_gets_no_second_one(wrapping_tokenizer):
    plain, templated = (encode_query(wrapping_tokenizer, start + "the", " river", 64) for start in ("", "<s>"))
    assert plain == templated
    assert plain.ids.count(wrapping_tokenizer.bos_token_id) == 1
