"""Labelling and evaluation at full size, on a GPU that computes nothing."""

import random
import threading

import pytest
import torch
from evaluation_support import benchmark_of
from gpu_support import CARD_BYTES, FakeGpu
from support import question_rows, sentence, write_jsonl
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, BertConfig

from benchmarks.random_models import CLASSIFIER
from capprov import CapprovError
from capprov.corpus.encoders import Encoder
from capprov.evaluation.evaluator import evaluate
from capprov.evaluation.generation import Sampling, generate
from capprov.evaluation.likelihood import Scorer
from capprov.models.tokens import Example

FEW_LAYERS = {"num_hidden_layers": 3}


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


def ids(length, seed=0):
    return random.Random(seed).choices(range(2, 100_000), k=length)


def probabilities(output, mask):
    return output.logits.float().softmax(-1)


def ours(syncs):
    """transformers looks at a padding mask once a pass, before the first layer."""
    return [sync.what for sync in syncs if not sync.where.startswith("transformers/masking_utils.py")]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_labelling_fits_and_copies_back_once(attention):
    with FakeGpu() as gpu:
        model = gpu.model(AutoModelForSequenceClassification, BertConfig(**CLASSIFIER, attn_implementation=attention))
        windows = [{i: [5] * (8192 - i) for i in range(4)}, {i: [5] * 100 * i for i in range(4, 12)}]
        assert Encoder("topics", model, None, 8192).token_vectors(windows, probabilities).shape == (12, 24)
    assert (gpu.passes, gpu.syncs_in_layer_loop, ours(gpu.syncs)) == (2, [], ["copy to the host"])
    assert gpu.peak < CARD_BYTES / 2


def test_labelling_tokenises_while_the_model_runs_and_keeps_no_states(tokenizer):
    texts = [sentence(random.Random(i), 1 + i % 9) for i in range(1100)]
    longest, tokenised, in_time = max(texts, key=len), threading.Event(), []

    class Watched:
        def __call__(self, given, **options):
            if isinstance(given, list) and longest in given:
                tokenised.set()
            return tokenizer(given, **options)

    def first_token(output, mask):
        if len(in_time) == 1:  # the second window of three
            assert tokenised.wait(30)
        in_time.append(gpu.live - weights - output.last_hidden_state.nbytes)
        return output.last_hidden_state.float()[:, 0]

    with FakeGpu() as gpu:
        model = gpu.model(AutoModel, BertConfig(**CLASSIFIER | FEW_LAYERS))
        weights = gpu.live
        assert Encoder("texts", model, Watched(), 32).vectors(texts, first_token).shape == (1100, 768)
    assert len(in_time) == 3 and max(in_time) < 2 * 1100 * 768 * 4


def test_labelling_follows_the_free_memory_and_says_when_one_text_is_too_much():
    window = {i: [5] * 8192 for i in range(2)}
    with FakeGpu(capacity=8e9) as gpu:
        config = BertConfig(**CLASSIFIER | FEW_LAYERS, attn_implementation="eager")
        encoder = Encoder("topics", gpu.model(AutoModelForSequenceClassification, config), None, 8192)
        assert encoder.batch_tokens == 8192
        encoder.token_vectors([window], probabilities)
        assert encoder.batch_tokens == 8192
        gpu.capacity = 1e9
        with pytest.raises(CapprovError, match="topics ran out of GPU memory on one text"):
            encoder.token_vectors([window], probabilities)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_likelihoods_at_7b_fit_and_are_read_back_once(dtype):
    prefix = ids(1000)
    examples = [Example(prefix + ids(3096, 1), 1001), Example(ids(4096, 2))]
    with FakeGpu() as gpu:
        assert len(Scorer(gpu.olmo(dtype), prefix).score(examples)) == 2
    assert (gpu.passes, [sync.what for sync in gpu.syncs]) == (3, ["copy to the host"])
    assert gpu.syncs_between_passes == [] and gpu.peak < CARD_BYTES / 2


def test_requests_beyond_the_sliding_window_are_read_back_once():
    with FakeGpu() as gpu:
        Scorer(gpu.olmo(**FEW_LAYERS)).score([Example(ids(5000, seed), 4990) for seed in range(2)])
    assert (gpu.passes, gpu.syncs_in_layer_loop, ours(gpu.syncs)) == (2, [], ["copy to the host"])


def test_near_ties_share_passes(tmp_path, tokenizer):
    benchmark = benchmark_of("jsonl", write_jsonl(tmp_path / "quiz.jsonl", question_rows(32)), {"shots": 0})
    with FakeGpu() as gpu:  # it gives every token the same likelihood
        model = gpu.olmo(**FEW_LAYERS)
        shapes = []
        model.lm_head.register_forward_hook(lambda _, given, out: shapes.append(out.shape[0] * out.shape[1]))
        evaluate(benchmark, model, tokenizer)
    assert 2 <= len(shapes) <= 4 and set(shapes[1:]) == {1024}
    assert [sync.what for sync in gpu.syncs] == ["copy to the host"] * 2


def test_likelihoods_follow_the_free_memory_and_shrink(capsys):
    examples = [Example(ids(500, seed)) for seed in range(8)]
    with FakeGpu() as gpu:
        model = gpu.olmo(**FEW_LAYERS)
        gpu.capacity = gpu.live + 2e9
        Scorer(model).score(examples)
        assert "Out of GPU memory" not in capsys.readouterr().err
        assert len(Scorer(model).score(examples, 4096)) == 8
        assert "going on with 2,048 tokens a batch" in capsys.readouterr().err


@pytest.mark.parametrize(("dtype", "items"), [(torch.bfloat16, 2), (torch.float32, 1)])
def test_sampling_at_7b_fits_and_reads_back_once_a_step(tokenizer, capsys, dtype, items):
    prompts = {str(i): ids(1000) + ids(3094 - i, i + 1) for i in range(items)}
    with FakeGpu() as gpu:
        texts = generate(gpu.olmo(dtype), tokenizer, prompts, Sampling(2, 0.6, 0.6, repeats=8, stops=()))
    assert [len(own) for own in texts.values()] == [8] * items
    assert (gpu.passes, gpu.syncs_in_layer_loop, ours(gpu.syncs)) == (3, [], ["copy to the host"] * 2)
    assert CARD_BYTES / 2 < gpu.peak < CARD_BYTES and "Out of GPU memory" not in capsys.readouterr().err
