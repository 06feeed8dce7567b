"""The listed top documents' scores beside those of plain autograd in fp32, under the study's own whitening."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from capprov.attribution.kronecker import Whitening, module_weight
from capprov.graph import Reader
from capprov.messages import tracked
from capprov.models.loading import load_fresh_model, load_tokenizer
from capprov.models.tokens import encode_documents, encode_query
from capprov.stages.attribution.documents import ScoredTexts
from capprov.stages.attribution.exact import ExactScores
from capprov.stages.attribution.kronecker import WHITENING_FILE
from capprov.stages.models import ModelPins, ModelShapes, pinned_model, scored_modules


def autograd_scores(pipeline, name, doc_ids):
    """For a benchmark that the document model answers, without distractors."""
    pin, modules = pinned_model(Reader(pipeline, ModelPins), "documents"), scored_modules(Reader(pipeline, ModelShapes))
    model, tokenizer, settings = load_fresh_model(pin), load_tokenizer(pin), pipeline.study.attribution
    whiten = Whitening(load_file(pipeline.output("whitened_projections").file(WHITENING_FILE), model.device.type))
    weights = [module.layer(model).weight for module in modules]
    weights[-1] = model.lm_head.weight = torch.nn.Parameter(weights[-1].clone())  # untied from the embedding
    weights = [weight.requires_grad_() for weight in weights]

    def vector(example):
        ids = torch.tensor(example.ids, device=model.device)
        loss = F.cross_entropy(model(ids[None]).logits[0, example.first_label - 1 : -1], ids[example.first_label :])
        whole = enumerate(torch.autograd.grad(loss, weights))
        white = [whiten(f"left.{slot}", whiten(f"right.{slot}", gradient).T) for slot, gradient in whole]
        return torch.cat(
            [(one * module_weight(m) ** 0.5 / one.norm()).flatten() for one, m in zip(white, modules, strict=True)]
        )

    queries = [row for row in pipeline.table("benchmark_queries").to_pylist() if row["benchmark"] == name]
    asked = [encode_query(tokenizer, row["prompt"], row["completion"], settings.query_token_limit) for row in queries]
    mean = sum(vector(example) for example in tracked("Autograd", asked, "queries")) / len(asked)
    texts = {
        row["doc_id"]: row["text"] for row in ScoredTexts(pipeline).read("Texts", lambda r: r["doc_id"] in doc_ids)
    }
    documents = encode_documents(tokenizer, [texts[doc_id] for doc_id in doc_ids], settings.max_tokens)
    return [float((vector(example) * mean).sum()) for example in documents]


def scores_in_fp32(pipeline, name, doc_ids):
    """What `exact_scores` gives these documents at the default precision, whichever the study has."""
    stage = ExactScores(pipeline, name)
    stage.sketch.written_precision = "auto"
    texts = {row["doc_id"]: row["text"] for row in stage.texts.read("Texts", lambda row: row["doc_id"] in doc_ids)}
    reader = stage.reading.reader(pinned_model(stage.pins, "documents"), stage.max_tokens)
    examples = reader.examples(doc_ids, [texts[doc_id] for doc_id in doc_ids])
    return stage._scores(name, dict(zip(doc_ids, examples, strict=True)))[0]


def agreement_with_autograd(pipeline, root):
    """Of the first benchmark's most supporting documents: as listed, in fp32, and as the sketch scored them."""
    name = next(iter(pipeline.study.benchmarks))
    listed = pipeline.table("top_documents").to_pandas().query("benchmark == @name and side == 'top'")

    def kept(kind, score):
        if not (path := root / f"{kind}-{pipeline.output('exact_scores', name).fingerprint}.json").exists():
            path.write_text(json.dumps(score(pipeline, name, list(listed.doc_id))))
        return np.array(json.loads(path.read_text()))

    exact, rescored = kept("autograd", autograd_scores), pipeline.table("exact_scores").to_pandas()
    sketched = rescored.set_index(["benchmark", "doc_id"]).sketched_score[name][listed.doc_id]
    found = {
        "listed": listed.score.to_numpy(),
        "in_fp32": kept("fp32", scores_in_fp32),
        "sketched": sketched.to_numpy(),
    }
    return {"documents": len(listed)} | {
        kind: {
            "r": round(np.corrcoef(own, exact)[0, 1], 4),
            "largest_error": float(f"{abs(own / exact - 1).max():.2g}"),
        }
        for kind, own in found.items()
    }
