"""The work that each GPU stage gives its model, with no store or study around it.

A stage takes a model, and gives a function from examples to a row of results for each.
"""

from functools import partial
from random import Random
from types import SimpleNamespace

import torch
from torch.nn.utils.rnn import pad_sequence

from capprov.attribution.engine import Engine
from capprov.attribution.exact import DocumentDots, QuerySum
from capprov.attribution.hooked import SketchLoop
from capprov.attribution.kronecker import MomentLoop, Whitening, whitened_sides
from capprov.attribution.modules import modules_to_score
from capprov.attribution.projections import Projections
from capprov.attribution.scoring import Metric, ShardScorer, add_second_moments
from capprov.corpus.encoders import Encoder
from capprov.evaluation.generation import Sampling, generate
from capprov.evaluation.likelihood import Scorer
from capprov.models.memory import upload
from capprov.models.tokens import Example
from capprov.unlearning.adapter import AdaptedModel

SKETCHES = {"trackstar": (1, 16), "kronecker": (4, 32), "step": (4, 40)}
"""Projections and their side: the paper's, which Bergson gets too, and the defaults for a 7B model."""
NEW_TOKENS = 32


def _engine(model, projections=None, loop=None):
    precision = "bf16" if model.dtype == torch.bfloat16 else "fp32"
    settings = SimpleNamespace(precision=precision, batch_tokens=None, checkpoint_seconds=300)
    return Engine(model, settings, projections, loop)


def _modules(model, method):
    """The study's own table of methods needs pydantic."""
    choices = SimpleNamespace(whitens=method != "trackstar", scores_values_and_head=method != "step", temperature=1)
    return modules_to_score(model, choices)


def _projections(model, method):
    """Random signs, as Bergson's are."""
    modules, (count, side), generator = _modules(model, method), SKETCHES[method], torch.Generator().manual_seed(0)

    def signs(width):
        drawn = torch.randint(2, (width, count * side), generator=generator) * 2 - 1
        return (drawn / side**0.5).to(model.device, model.dtype)

    return Projections(modules, count, side, [signs(m.outputs) for m in modules], [signs(m.inputs) for m in modules])


def _run(engine, examples, update=lambda rows, values: None):
    found = {}
    for rows, values in engine.gradients(examples, ["a text"] * len(examples)):
        update(upload(rows, engine.device), values)
        found.update(zip(rows, values.flatten(1), strict=True))
    return pad_sequence([found[row] for row in range(len(examples))], batch_first=True)


def scoring(model, method="trackstar", forward=None):
    """Against four benchmarks. Query gradients are the same pass. Without `forward`, the engine chooses."""
    projections = _projections(model, method)
    engine = _engine(model, projections, forward and SketchLoop(model, projections, forward))
    modules, size = len(projections.modules), projections.dim**2
    ones = partial(torch.ones, device=model.device)
    benchmarks = ones(4, projections.count, modules * size)
    if method == "trackstar":
        metric = Metric("global", torch.diag_embed(ones(1, modules, size)))
    else:
        metric = Metric("per_module", scales=ones(modules, 1))

    def score(examples):
        scorer = ShardScorer(metric, benchmarks, [(1, rank) for rank in range(len(examples))])
        return _run(engine, examples, scorer.update)

    score.loop = engine.loop.forward
    return score


general_scoring = partial(scoring, forward="packed")
plain_scoring = partial(scoring, forward="padded")
"""By the model's own attention, norms and head."""


def curvature(model):
    engine = _engine(model, _projections(model, "trackstar"))
    total = torch.zeros(*engine.shape, engine.shape[-1], device=model.device)
    return partial(_run, engine, update=lambda rows, gradients: add_second_moments(total, gradients))


def whitening_moments(model, method):
    """It has one result, whose rows are the first block of each factor."""
    loop = MomentLoop(model, _modules(model, method))
    engine = _engine(model, loop=loop)

    def add_up(examples):
        _run(engine, examples)
        return torch.stack([blocks[0].flatten()[:4096] for blocks in loop.sides.values() if blocks[0].ndim == 2])

    return add_up


def exact_scores(model, method):
    """The first example's first tokens are the query. A row has an example's score by token."""
    modules, ones = _modules(model, method), partial(torch.ones, device=model.device)
    roots = {
        f"{side}.{at}": ones(shape[0]).diag_embed() if len(shape) == 2 else ones(shape)
        for side, shapes in whitened_sides(modules)
        for at, shape in enumerate(shapes)
    }
    total = [torch.zeros(module.outputs, module.inputs, device=model.device) for module in modules]
    parts = model, modules, Whitening(roots), total

    def score(examples):
        _run(_engine(model, loop=QuerySum(*parts)), [Example(examples[0].ids[:48], 24)])
        return _run(_engine(model, loop=DocumentDots(*parts)), examples)

    return score


def likelihoods(model):
    """One row. A random model finds each token about as likely as any other, so that part is taken out."""

    def score(examples):
        found = zip(Scorer(model).score(examples), examples, strict=True)
        means = torch.tensor([[likelihood.total / example.labelled for likelihood, example in found]])
        return means - means.mean()

    return score


def sampling(model):
    """It gives the logits of the first new token, since any rounding changes what is drawn after it."""
    tokenizer, settings = SimpleNamespace(eos_token_id=None, decode=lambda ids: ""), Sampling(NEW_TOKENS, 1.0, stops=())
    model.generation_config.eos_token_id = None

    def sample(examples):
        first, prompts = [], {str(at): example.ids for at, example in enumerate(examples)}

        def keep(head, inputs, logits):
            if not first and len(logits) > 1:
                first.append(logits[:, -1].clone())

        with model.get_output_embeddings().register_forward_hook(keep):
            generate(model, tokenizer, prompts, settings)
        return first[0]

    return sample


def unlearning(model, recompute=None):
    """One row: the adapter's gradient. It leaves the adapter in the model."""
    lora = {"lora_rank": 8, "lora_alpha": 16, "lora_dropout": 0.05, "lora_modules": ()}
    adapted = AdaptedModel(model, SimpleNamespace(**lora, gradient_checkpointing=recompute, batch_tokens=4096), 0)
    adapted.weights = upload(
        torch.randn(adapted.weights.shape, generator=torch.Generator().manual_seed(0)) / 200, model.device
    )
    return lambda examples: adapted.gradient(examples, Random(0))[None]


def labelling(classifier):
    encoder = Encoder("the classifier", classifier, None, classifier.config.max_position_embeddings)

    def label(examples):
        window = {at: [token % classifier.config.vocab_size for token in one.ids] for at, one in enumerate(examples)}
        return torch.from_numpy(encoder.token_vectors([window], lambda output, mask: output.logits))

    return label
