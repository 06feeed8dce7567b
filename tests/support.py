"""Small real inputs for tests: a model, a corpus, benchmarks and a study over them."""

import json
import random

import yaml

from capprov.study.attribution import AttributionSettings
from capprov.study.taxonomy import WEB_ORGANIZER

SMOL = "HuggingFaceTB/SmolLM2-135M"
WORDS = (  # noqa: SIM905
    "the a river stone friend walks sings over under green small garden window quickly because and music bread "
    "winter teacher opens finds bright market we you she think feel Question Answer"
).split()


def sentence(rng, words):
    return " ".join(rng.choices(WORDS, k=words)) + "."


def save_tiny_model(folder, seed=0, **config):
    import torch
    from tokenizers import ByteLevelBPETokenizer
    from transformers import Olmo3Config, Olmo3ForCausalLM, PreTrainedTokenizerFast

    bpe = ByteLevelBPETokenizer()
    rng = random.Random(0)
    bpe.train_from_iterator([sentence(rng, 500)], vocab_size=400, special_tokens=["<eos>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<eos>", pad_token="<eos>")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(seed)
    shape = Olmo3Config(vocab_size=len(tokenizer), eos_token_id=0, pad_token_id=0, **(sizes | config))
    Olmo3ForCausalLM(shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def corpus_rows(topics=3, formats=3, per_bin=6, seed=0):
    rng = random.Random(seed)
    return [
        {"id": f"{topic}-{format}-{i}", "text": sentence(rng, rng.randint(8, 40)), "topic": topic, "format": format}
        for topic in WEB_ORGANIZER.topics.slugs[:topics]
        for format in WEB_ORGANIZER.formats.slugs[:formats]
        for i in range(per_bin)
    ]


def question_rows(count=8, seed=0):
    rng = random.Random(seed)
    return [
        {"question": sentence(rng, 8), "choices": rng.sample(WORDS, 3), "answer": rng.randrange(3)}
        for _ in range(count)
    ]


PAPER = {
    "attribution": {"method": "trackstar", "window": "start", "precision": "fp32", "top_k": 100},
    "queries": {"objective": "answer"},
}


def write_study(folder, model, recipe=PAPER, **sections):
    """Writes a small study and its inputs, and returns its path.

    A keyword replaces that top-level section. The keys of `recipe` are added where the sections lack them.
    """
    for name, rows in {"corpus": corpus_rows(), "alpha": question_rows(8, 1), "beta": question_rows(6, 2)}.items():
        if not (folder / f"{name}.jsonl").exists():
            write_jsonl(folder / f"{name}.jsonl", rows)
    study = {
        "name": "tiny",
        "corpus": {"paths": ["corpus.jsonl"]},
        "labels": {"source": "fields", "topic": "topic", "format": "format"},
        "model": model if isinstance(model, dict) else {"documents": str(model)},
        "sample": {"docs_per_bin": 4, "min_tokens": 2},
        "attribution": {"max_tokens": 64, "projections": 2, "preconditioner": {"docs": 20}},
        "benchmarks": {name: {"kind": "jsonl", "path": f"{name}.jsonl"} for name in ("alpha", "beta")},
    }
    study |= sections
    study |= {name: keys | study.get(name, {}) for name, keys in recipe.items()}
    path = folder / "study.yaml"
    path.write_text(yaml.safe_dump(study, sort_keys=False))
    return path


def paper_settings(**keys):
    return AttributionSettings(**PAPER["attribution"] | {"max_tokens": 1024} | keys)
