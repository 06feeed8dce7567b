"""The truth of the retraining yardstick: small models trained on mixtures of real pages, and their losses.

A model trains in two phases. The first is the same for every mixture, and reads the later tokens of all pages. The
second reads the starts of the mixture's pages. Trained on a mixture alone, so small a model ends where its first
weights put it.
"""

import hashlib
import json
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import ByteLevelBPETokenizer
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from benchmarks.pages import all_pages
from capprov.evaluation.readers import read_items
from capprov.files.records import read_records
from capprov.files.storage import atomic_file
from capprov.messages import tracked
from capprov.models.batching import batches_by_length
from capprov.models.loading import device
from capprov.models.products import keep_freed_memory
from capprov.models.tokens import encode_documents, encode_query
from capprov.study.benchmarks import BenchmarkSettings

TOKENS, VOCABULARY, BATCH, PEAK_RATE = 128, 2048, 8, 4e-3
TARGET_PAGES, ITEMS, PAGES_IN_A_MIXTURE = 1000, 64, 1200
TARGETS = {
    "choosing": [
        "topic-health", "topic-sports_and_fitness", "format-legal_notices", "format-personal_blog",
        "genre-recipe", "genre-speech", "genre-documentation", "genre-encyclopedia",
        "mmlu-high_school_biology", "mmlu-high_school_macroeconomics", "mmlu-philosophy", "benchmark-gsm8k",
    ],
    "held_out": [
        "topic-games", "topic-religion", "format-product_page", "format-academic_writing",
        "genre-fiction", "genre-news", "genre-math_textbook", "genre-qa_forum", "genre-government",
        "mmlu-us_foreign_policy", "mmlu-professional_psychology", "mmlu-conceptual_physics",
        "benchmark-socialiqa", "benchmark-arc_challenge",
    ],
}  # fmt: skip
"""Held-out pages of one topic or format, other public texts of one genre, and benchmarks."""


@dataclass(frozen=True)
class World:
    data: Path
    root: Path
    anywhere: bool = False
    """Whether the second phase reads a random stretch of each page, and not its start."""

    @cached_property
    def pages(self):
        return all_pages(self.data)

    @cached_property
    def tokenizer(self):
        folder = self.root / "tokenizer"
        if not folder.exists():
            bpe, texts = ByteLevelBPETokenizer(), [page["text"][:1000] for page in self.pages[TARGET_PAGES:]]
            bpe.train_from_iterator(texts, vocab_size=VOCABULARY, special_tokens=["<eos>"], show_progress=False)
            PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<eos>").save_pretrained(folder)
        return AutoTokenizer.from_pretrained(folder)

    @cached_property
    def corpus(self):
        """The training pages, all of one length, so that a share of the documents is a share of the tokens."""
        pages = self.pages[TARGET_PAGES:]
        examples = encode_documents(self.tokenizer, [page["text"] for page in pages], 3 * TOKENS)
        split = [{"ids": one.ids[:TOKENS], "later": one.ids[TOKENS:]} for one in examples]
        for page, tokens in zip(pages, split, strict=True) if self.anywhere else ():
            ids = self.tokenizer(page["text"], verbose=False)["input_ids"]
            start = random.Random(page["text"]).randint(0, max(len(ids) - TOKENS, 0))
            tokens["ids"] = ids[start : start + TOKENS]
        return [page | tokens for page, tokens in zip(pages, split, strict=True) if tokens["later"]]

    def items(self, target):
        """As the lines of a benchmark file. A page is a prompt of its first word, and a completion of the rest."""
        kind, name = target.split("-")
        if kind in ("mmlu", "benchmark"):
            source = {"kind": "mmlu", "subjects": [name]} if kind == "mmlu" else {"kind": name}
            settings = BenchmarkSettings(**source, path=str(self.data / "benchmarks" / source["kind"]), limit=ITEMS)
            return [
                {"question": item.question, "choices": item.choices, "answer": item.gold}
                if item.choices
                else {"prompt": item.question, "completion": f" {item.answer}"}
                for item in read_items(settings).items
            ]
        others = (record for _, record in read_records(str(self.data / "corpus/open_mix/documents.jsonl.gz")))
        texts = [
            page["text"] for page in (others if kind == "genre" else self.pages[:TARGET_PAGES]) if page[kind] == name
        ]
        texts = random.Random(0).sample(texts, min(ITEMS, len(texts)))
        heads = [self.tokenizer.decode(one.ids).strip() for one in encode_documents(self.tokenizer, texts, TOKENS - 8)]
        return [{"prompt": head.split()[0], "completion": head.removeprefix(head.split()[0])} for head in heads]

    def examples(self, target, loss="text"):
        """With loss on an item's whole `text`, or on its `answer` after the usual template."""
        examples = []
        for item in self.items(target):
            if "choices" in item:
                question, answer = item["question"], f" {item['choices'][item['answer']]}"
                prompt = f"Question: {question}\nAnswer:"
            else:
                question = prompt = item["prompt"]
                answer = item["completion"]
            parts = ("", question + answer) if loss == "text" else (prompt, answer)
            examples.append(encode_query(self.tokenizer, *parts, TOKENS))
        return examples

    def mixture(self, number):
        """Positions in `corpus`. An even one has three or four topics, and an odd one as many formats."""
        axis, rng = ("topic", "format")[number % 2], random.Random(number)
        labels = sorted({page[axis] for page in self.corpus})
        rng.shuffle(labels)
        order = sorted(range(len(self.corpus)), key=lambda at: labels.index(self.corpus[at][axis]))
        return order[:PAGES_IN_A_MIXTURE]

    def model_folder(self):
        """The model that is scored, whose second phase read the whole corpus."""
        folder = self.root / "model"
        if not (folder / "tokenizer.json").exists():
            train([page["ids"] for page in self.corpus], 0, self.root / "first-phase-0").save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
        return folder

    def losses(self, mixtures, seeds, workers):
        """Each target's mean loss [mixtures, seeds], by `text` and by `answer`."""
        targets = [target for split in TARGETS.values() for target in split]
        asked = {f"{target}/{loss}": self.examples(target, loss) for target in targets for loss in losses_of(target)}
        self.first_phases(seeds, workers)
        runs = {(m, s): (self.mixture(m), s) for m in range(mixtures) for s in range(seeds)}
        found = self.retrained(runs, asked, workers).values()
        return {name: np.array([one[name] for one in found]).reshape(mixtures, seeds) for name in asked}

    def first_phases(self, seeds, workers):
        later = [page["later"][at : at + TOKENS] for page in self.corpus for at in (0, TOKENS)]
        later = [ids for ids in later if len(ids) == TOKENS]
        paths = [self.root / f"first-phase-{seed}" for seed in range(seeds)]
        _in_parallel(_first_phase, {path: (later, seed) for seed, path in enumerate(paths)}, workers)

    def retrained(self, runs, asked, workers):
        """For each run of (positions in `corpus`, seed), the mean loss on each list of examples. Each is kept."""
        names = {key: hashlib.sha256(repr((run, asked)).encode()).hexdigest()[:16] for key, run in runs.items()}
        paths = {key: self.root / "losses" / f"{name}.json" for key, name in names.items()}
        jobs = {
            paths[key]: ([self.corpus[at]["ids"] for at in pages], seed, self.root / f"first-phase-{seed}", asked)
            for key, (pages, seed) in runs.items()
        }
        _in_parallel(_retrain, jobs, workers)
        return {key: json.loads(path.read_text()) for key, path in paths.items()}


def _in_parallel(work, jobs, workers):
    """`jobs` maps the file that each writes to its other arguments."""
    with ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        started = [pool.submit(work, *arguments, path) for path, arguments in jobs.items() if not path.exists()]
        for job in tracked("Training", started, "models"):
            job.result()


def losses_of(target):
    return ("text", "answer") if target.startswith(("mmlu", "benchmark")) else ("text",)


def train(sequences, seed, start=None):
    """One epoch, from the model in the file `start` or else from new weights. The seed also orders the pages."""
    keep_freed_memory()
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=256, tie_word_embeddings=True, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device())
    if start:
        model.load_state_dict(torch.load(start, map_location=device()))
    batches = torch.tensor(sequences)[torch.randperm(len(sequences))].to(device()).split(BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE / (4 if start else 1), betas=(0.9, 0.98), fused=True)
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / len(batches)))
    for ids in batches:
        with torch.autocast(ids.device.type, torch.bfloat16, ids.is_cuda or torch.cpu._is_avx512_bf16_supported()):
            logits = model(ids[:, :-1], use_cache=False).logits
        F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
    return model.eval()


@torch.no_grad()
def _mean_loss(model, examples):
    total = 0.0
    for rows in batches_by_length({at: len(one.ids) for at, one in enumerate(examples)}, 1024, padded=True):
        ids = pad_sequence([torch.tensor(examples[at].ids) for at in rows], batch_first=True).to(model.device)
        logits = model(ids[:, :-1], use_cache=False).logits
        losses = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none").view(len(rows), -1)
        for own, one in zip(losses, (examples[at] for at in rows), strict=True):
            total += own[one.first_label - 1 : len(one.ids) - 1].mean().item()
    return total / len(examples)


def _first_phase(sequences, seed, path):
    with atomic_file(path) as temporary:
        torch.save(train(sequences, seed).state_dict(), temporary)


def _retrain(sequences, seed, start, asked, path):
    model = train(sequences, seed, start)
    with atomic_file(path) as temporary:
        temporary.write_text(json.dumps({name: _mean_loss(model, examples) for name, examples in asked.items()}))
