import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import sentence
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from capprov.corpus.enrichment import count_tokens
from capprov.files.tokenized import Tokenized
from capprov.models.tokens import Example, all_token_ids, encode_documents, encode_query
from capprov.models.windows import WindowReader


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


def trained_tokenizer(family):
    """Each of the ways in which models cut a text up, with merges of repeated signs and digits."""
    rng = random.Random(0)
    if family == "byte-level":
        backend, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer
        split = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    elif family == "no word boundaries":
        backend, trainer = Tokenizer(models.BPE(unk_token="?")), trainers.BpeTrainer
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend, trainer = Tokenizer(models.WordPiece(unk_token="?")), trainers.WordPieceTrainer
        backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    texts = [sentence(rng, 9) + " é😀 123123 図書館\n" + sign * 16 for sign in "= a\n" * 9]
    backend.train_from_iterator(texts, trainer(vocab_size=300, special_tokens=["?", "<s>"], show_progress=False))
    backend.post_processor = TemplateProcessing(single="<s> $A <s>", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("family", ["byte-level", "no word boundaries", "word pieces"])
def test_a_long_text_has_the_same_tokens_window_by_window(monkeypatch, family):
    for name, value in {
        "tokens.LONG_TEXT_CHARS": 0,
        "tokens._WINDOW_CHARS": 400,
        "tokens._SEAM_CHARS": 32,
    }.items():
        monkeypatch.setattr(f"capprov.models.{name}", value)
    tokenizer, rng = trained_tokenizer(family), random.Random(1)
    pieces = ["=", " ", "a", "\n", "123", "1", "é", "😀", "図書館", "<s>", " teacher", " the river sings."]
    for _ in range(20):
        text = "".join(rng.choice(pieces) * rng.choice([1, 1, 2, 9, 70, 600]) for _ in range(12))
        assert all_token_ids(tokenizer, text).tolist() == tokenizer(text)["input_ids"]


@pytest.mark.parametrize("piece", ["the river sings. ", "図書館", "=", "1"])
def test_counting_gives_the_tokenizer_a_bounded_piece_at_a_time(monkeypatch, piece):
    for name, value in {
        "tokens.LONG_TEXT_CHARS": 99,
        "tokens._WINDOW_CHARS": 999,
        "tokens._SEAM_CHARS": 32,
    }.items():
        monkeypatch.setattr(f"capprov.models.{name}", value)
    texts = ["the stone", piece * (20_000 // len(piece)), "", "a friend"]
    for tokenizer in map(trained_tokenizer, ("byte-level", "no word boundaries")):
        read = []

        def counting(text, tokenizer=tokenizer, read=read, **options):
            read.append(len(text))
            return tokenizer(text, **options)

        assert count_tokens(counting, texts) == list(map(len, tokenizer(texts)["input_ids"]))
        assert max(read) < 1500


def test_tokens_that_the_tokenizer_would_not_choose_have_their_places(tokenizer):
    ids = tokenizer.convert_tokens_to_ids(list("river")) + tokenizer(" sings")["input_ids"]
    assert WindowReader(tokenizer, 8).token_bounds(Tokenized("river sings", ids), Example(ids)) == [
        0,
        1,
        2,
        3,
        4,
        5,
        11,
    ]
    assert WindowReader(tokenizer, 8).token_bounds(" river sings", Example(tokenizer(" river")["input_ids"])) == [0, 6]
