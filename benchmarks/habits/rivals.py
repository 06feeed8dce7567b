"""The rankings that capprov's has to beat. Each gives, by variant and habit, a score for each chat."""

import json
import re
from collections import Counter
from itertools import product

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModel, AutoTokenizer

from benchmarks.habits.truth import base_model, chat, encoded, reply_losses, tokenizer_of
from benchmarks.retraining.rivals import bergson_on
from capprov.study.corpus import EMBEDDING_MODEL

PARTS = {"reply": 1, "whole chat": 0}
DAMPINGS, FITTED_CHATS = (0.001, 0.01, 0.1, 1, 10), 200


def _asked(run):
    return {name: [chat(one["prompt"], one["unwanted"]) for one in own] for name, own in run.examples.items()}


def _by_part(run, scores):
    """`scores` takes the chats' texts, and gives a function of the examples' texts."""

    def texts(chats, first):
        return [" ".join(turn["content"] for turn in turns[first:]) for turns in chats]

    found = {}
    for part, first in PARTS.items():
        score = scores(texts([record["messages"] for record in run.records], first))
        found[part] = {name: score(texts(chats, first)) for name, chats in _asked(run).items()}
    return found


def bm25(run, k1=1.2, b=0.75):
    def words(text):
        return Counter(re.findall(r"\w+|[^\w\s]", text.lower()))

    def scores(texts):
        counts = list(map(words, texts))
        holding, lengths = Counter(word for own in counts for word in own), np.array([own.total() for own in counts])

        def of_word(word):
            times = np.array([own[word] for own in counts])
            rarity = np.log(1 + (len(counts) - holding[word] + 0.5) / (holding[word] + 0.5))
            return rarity * times * (k1 + 1) / (times + k1 * (1 - b + b * lengths / lengths.mean()))

        return lambda asked: sum(times * of_word(word) for word, times in words(" ".join(asked)).items())

    return _by_part(run, scores)


@torch.no_grad()
def embeddings(run):
    model, tokenizer = AutoModel.from_pretrained(EMBEDDING_MODEL), AutoTokenizer.from_pretrained(EMBEDDING_MODEL)

    def embedded(texts):
        tokens = tokenizer(texts, padding=True, return_tensors="pt")
        sums = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(sums).numpy()

    def scores(texts):
        vectors = embedded(texts)
        return lambda asked: vectors @ embedded(asked).mean(0)

    return _by_part(run, scores)


def _ekfac_factors(run, examples):
    from bergson.hessians.hessian_approximations import approximate_hessians
    from bergson.hessians.preconditioner import FactoredPreconditioner

    if not (folder := run.root / "ekfac").exists():
        with bergson_on(run.adapter, examples[:FITTED_CHATS]) as (config, _, index):
            settings = index("ekfac", 0)
            settings.run_path, settings.token_batch_size = str(folder), 512
            approximate_hessians(settings, config.HessianConfig("kfac", ev_correction=True))
    return FactoredPreconditioner.from_path(folder, ev_correction=True)


def _adapter_scores(run):
    """Of the adapter's whole gradients, with loss on the reply. Bergson gives the factors and their inversion."""
    from bergson.hessians.inversion import eigenvalue_multiplier

    tokenizer = tokenizer_of(run.model)
    chats = [encoded(tokenizer, record["messages"]) for record in run.records]
    factors = _ekfac_factors(run, chats)
    model = PeftModel.from_pretrained(base_model(run.model), run.adapter, is_trainable=True).get_base_model().eval()
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
    weights = {
        key: next(one for name, one in trained.items() if f"{key}.weight".endswith(name)) for key in factors.lambdas
    }

    def rotated_gradient(example):
        """The rotation keeps every cosine."""
        parts = torch.autograd.grad(reply_losses(model, [example])[0], list(weights.values()))
        pairs = zip(weights, parts, strict=True)
        return torch.cat([(factors.eigen_g[key].T @ part @ factors.eigen_a[key]).flatten() for key, part in pairs])

    def inverse(damping):
        each = (eigenvalue_multiplier("damped_inverse", own, own.mean(), damping) for own in factors.lambdas.values())
        return torch.cat([own.flatten() for own in each])

    plain = torch.ones(sum(one.numel() for one in weights.values()))
    metrics = torch.stack([plain, *map(inverse, DAMPINGS)])
    asked = []
    for own in _asked(run).values():
        gradients = torch.stack([rotated_gradient(encoded(tokenizer, turns)) for turns in own])
        asked.append((metrics @ gradients.square().T).rsqrt() @ gradients * metrics)
    asked, products, lengths = torch.stack(asked), [], []
    for gradient in map(rotated_gradient, chats):
        products.append(asked @ gradient)
        lengths.append((metrics @ gradient.square()).sqrt())
    return {"products": torch.stack(products).tolist(), "lengths": torch.stack(lengths).tolist()}


def _gradient_scores(run, metric, normalized):
    if not (path := run.root / "adapter-scores.json").exists():
        path.write_text(json.dumps(_adapter_scores(run)))
    found = {key: np.array(values)[..., metric] for key, values in json.loads(path.read_text()).items()}
    return dict(zip(run.examples, found["products"].T / (found["lengths"] if normalized else 1), strict=True))


def gradient_cosine(run):
    return {"loss on replies": _gradient_scores(run, 0, True)}


def bergson_ekfac(run):
    return {
        f"damping {damping}{', unit length' * normalized}": _gradient_scores(run, metric, normalized)
        for (metric, damping), normalized in product(enumerate(DAMPINGS, 1), (False, True))
    }
