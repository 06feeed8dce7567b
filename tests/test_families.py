"""Every family of causal language model in transformers gives what plain autograd gives, or is refused."""

import re
from pathlib import Path
from random import Random

import pytest
import torch
import torch.nn.functional as F
from attribution_support import engine_gradients, naive_gradients, naive_scores, random_examples, relative_error
from families_support import FAMILIES, tiny_family
from support import paper_settings
from transformers import AutoTokenizer

from capprov import CapprovError
from capprov.attribution.hooked import whole_factors
from capprov.attribution.modules import HEAD, modules_to_score
from capprov.attribution.preflight import batching_fault, inspect_model
from capprov.evaluation.generation import Sampling, generate
from capprov.evaluation.likelihood import Scorer
from capprov.models.loading import load_fresh_model
from capprov.models.pins import pin_model
from capprov.models.tokens import Example
from capprov.study.attribution import choices_of
from capprov.study.unlearning import TrainerSettings
from capprov.unlearning.adapter import AdaptedModel

SETTINGS = paper_settings(max_tokens=64, projections=1, preconditioner=None)
QUICK = ["qwen2_moe", "gemma3", "mamba"]
FAMILIES_SECTION = (Path(__file__).parent.parent / "docs/models.md").read_text().partition("## Families")[2]
REFUSED = re.findall(r"`([\w-]+)`", FAMILIES_SECTION.partition("### Refused")[2])


def examples():
    documents = random_examples([40, 35, 33, 9, 8, 2])
    return [*documents, Example(documents[1].ids, 30), Example(documents[3].ids[::-1], 6)]


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


def after_preflight(kind, folder, tokenizer):
    """The model as a study loads it, or the cause for which it is refused."""
    tiny_family(kind, folder)
    tokenizer.save_pretrained(folder)
    pin = pin_model(str(folder))
    try:
        inspect_model(pin, SETTINGS)
        model = load_fresh_model(pin)
    except CapprovError as error:
        return str(error)
    return batching_fault(model, tokenizer, SETTINGS) or model


def logits(model, ids):
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].float()


def check_scores(model):
    expected = naive_gradients(
        model, examples(), names=[one.name for one in modules_to_score(model, choices_of("trackstar"))]
    )[:, 0]
    for batch_tokens in (1, 4096):
        ours = engine_gradients(model, examples(), batch_tokens=batch_tokens)[:, 0]
        assert relative_error(naive_scores(ours[:6], ours[6:]), naive_scores(expected[:6], expected[6:])) < 5e-3
        assert max(map(relative_error, ours, expected)) < 5e-3


def check_kronecker_factors(model):
    scored, batch = modules_to_score(model, choices_of("kronecker")), examples()[2:4]
    modules = [one for one in scored if one.name != HEAD]
    weights = [module.layer(model).weight.requires_grad_() for module in modules]
    loss = F.cross_entropy(logits(model, batch[1].ids)[:-1], torch.tensor(batch[1].ids[1:]))
    expected = torch.autograd.grad(loss, weights, materialize_grads=True)
    model.requires_grad_(False)
    found = [left[1].T @ right[1] for left, right in whole_factors(model, scored)(batch)[:-1]]
    turned = [
        one.T if type(m.layer(model)).__name__ == "Conv1D" else one for m, one in zip(modules, found, strict=True)
    ]
    assert relative_error(*(torch.cat([one.flatten() for one in side]) for side in (turned, expected))) < 5e-3


@torch.no_grad()
def check_evaluation(model, tokenizer):
    expected = [
        logits(model, one.ids)[:-1].log_softmax(-1)[range(len(one.ids) - 1), one.ids[1:]][one.first_label - 1 :].sum()
        for one in examples()
    ]
    assert relative_error([one.total for one in Scorer(model).score(examples())], torch.stack(expected)) < 1e-3
    prompts = {str(at): one.ids for at, one in enumerate(examples()[3:5])}
    written = generate(model, tokenizer, prompts, Sampling(3, stops=()))
    for key, ids in prompts.items():
        new = []
        while len(new) < 3 and (token := int(logits(model, ids + new)[-1].argmax())):
            new.append(token)
        assert written[key] == [tokenizer.decode(new)]
    assert len(generate(model, tokenizer, {"0": prompts["0"]}, Sampling(2, temperature=1, repeats=2))["0"]) == 2


def check_unlearning(model):
    adapted, documents = AdaptedModel(model, TrainerSettings(lora_dropout=0), 0), [one.ids for one in examples()[2:5]]
    adapted.weights = adapted.weights + 0.05 * torch.randn_like(adapted.weights)
    losses = [F.cross_entropy(logits(model, ids)[:-1], torch.tensor(ids[1:]), reduction="none") for ids in documents]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    expected = torch.autograd.grad(torch.cat(losses).mean(), trained, materialize_grads=True)
    ours = adapted.gradient(examples()[2:5], Random(0))
    assert relative_error(ours, torch.cat([one.flatten() for one in expected])) < 5e-3
    assert Scorer(adapted.model).score([Example(documents[0])])[0].total == pytest.approx(-losses[0].sum().item(), 1e-3)


@pytest.mark.parametrize(
    "kind", [one if one in QUICK else pytest.param(one, marks=pytest.mark.slow) for one in FAMILIES]
)
def test_a_family_is_right_or_refused_as_the_docs_say(kind, tmp_path, tokenizer):
    model = after_preflight(kind, tmp_path, tokenizer)
    assert (kind in REFUSED) == isinstance(model, str), model
    if not isinstance(model, str):
        check_scores(model)
        check_kronecker_factors(model)
        check_evaluation(model, tokenizer)
        check_unlearning(model)


def test_the_docs_count_the_families():
    assert set(REFUSED) < set(FAMILIES)
    assert f"Of these {len(FAMILIES)}, {len(FAMILIES) - len(REFUSED)} are right" in FAMILIES_SECTION
