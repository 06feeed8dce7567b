"""The trainers' own loaders read a mixture of 576 skewed bins.

Their pins conflict with ours and with each other's, so uv gives each an environment of its own.
"""

import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from decisions_support import command
from support import write_jsonl, write_study
from tokenizers import Tokenizer, models, pre_tokenizers

from capprov import open_study

pytestmark = pytest.mark.trainers
ENVIRONMENTS = {
    "olmo-core": ["--with", "ai2-olmo-core==3.0.0"],
    "megatron": ["--with", "megatron-core==0.16.1", "--with", "torch<2.14", "--with", "setuptools"],
    "levanter": ["--python", "3.12", "--prerelease", "allow", "--with", "marin-levanter==0.2.227.*"],
}
LABELS, BINS, WORDS_IN_A_BIN, CORPUS_TOKENS, LENGTH = [f"l{n}" for n in range(24)], 576, 4, 12_000_000, 4096


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Each bin has four words of its own, so every token that is served tells where it came from."""
    folder, rng = tmp_path_factory.mktemp("skewed"), random.Random(0)
    words = [f"w{n}" for n in range(BINS * WORDS_IN_A_BIN)]
    raw = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["<eos>", "<unk>", *words])}, "<unk>"))
    raw.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=raw, eos_token="<eos>").save_pretrained(folder / "model")
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(words) + 2, eos_token_id=0, bos_token_id=None, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")

    def text(bins, length):
        return " ".join(
            rng.choices([words[WORDS_IN_A_BIN * at + n] for at in bins for n in range(WORDS_IN_A_BIN)], k=length)
        )

    sizes, rows = np.random.default_rng(0).lognormal(0, 1.5, BINS), []
    for at, size in enumerate(CORPUS_TOKENS * sizes / sizes.sum()):
        labels = {"topic": LABELS[at // 24], "format": LABELS[at % 24]}
        lengths = [int(20 + rng.lognormvariate(5, 1)) for _ in range(3 + int(size / 265))]
        rows += [{"id": f"{at}-{n}", "text": text([at], length), **labels} for n, length in enumerate(lengths)]
    write_jsonl(folder / "corpus.jsonl", rows)
    write_jsonl(folder / "alpha.jsonl", [{"text": text(range(24, 48), 60)} for _ in range(64)])
    sections = {
        "labels": {"topic": "topic", "format": "format", "taxonomy": {"topics": LABELS, "formats": LABELS}},
        "sample": {"docs_per_bin": 3},
        "attribution": {"max_tokens": 32, "preconditioner": {"docs": 200}},
        "benchmarks": {"alpha": {"kind": "jsonl", "path": "alpha.jsonl"}},
    }
    pipeline = open_study(write_study(folder, folder / "model", recipe={}, **sections), folder / "store")
    pipeline.run("bin_matrices")
    return pipeline


@pytest.mark.parametrize("tokens", [1_000_000, 20_000_000])
@pytest.mark.parametrize("format", ENVIRONMENTS)
def test_the_loader_serves_the_weights(study, tmp_path, format, tokens):
    weights = study.mix("alpha", tokens).weights
    assert len(weights) == BINS and weights["weight"] != weights["natural_weight"]
    files = ["--documents", tmp_path / "data", "--out", tmp_path / "mixture.yaml"]
    advice = " ".join(
        command("mix", study, "--target", "alpha", "--tokens", tokens, "--format", format, *files).stderr.split()
    )
    asked = int(re.search(r"(?:requested_tokens=|--train-samples |train_batch_size )(\d+)", advice)[1])
    sequences = asked // LENGTH if format == "olmo-core" else asked
    script = [
        Path(__file__).with_name("serve.py"),
        format,
        "mixture.yaml",
        study.study.model.documents,
        LENGTH,
        sequences,
    ]
    program = [
        sys.executable,
        "-m",
        "uv",
        "run",
        "--quiet",
        "--isolated",
        "--no-project",
        *ENVIRONMENTS[format],
        "python",
    ]
    subprocess.run(list(map(str, [*program, *script, "served.npy"])), cwd=tmp_path, check=True, timeout=900)

    counts = np.load(tmp_path / "served.npy")
    by_bin = counts[2:].reshape(BINS, WORDS_IN_A_BIN).sum(1)
    error = np.abs(by_bin / by_bin.sum() - weights["weight"].to_numpy()).sum()
    print(f"{format} served {counts.sum():,} of {tokens:,} tokens. The shares' errors sum to {error:.2%}.")
    assert error < 0.02 and counts.sum() == pytest.approx(tokens, rel=0.02)
