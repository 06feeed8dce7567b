"""Two oracles for scores that share no code with capprov's engine: plain autograd, and Bergson's own pipeline."""

import random

import torch
import torch.nn.functional as F

from capprov.models.tokens import Example


def random_examples(lengths, seed=0, vocabulary=200):
    rng = random.Random(seed)
    return [Example([rng.randrange(1, vocabulary) for _ in range(length)]) for length in lengths]


def engine_gradients(model, examples, **settings):
    from capprov.attribution.engine import Engine
    from capprov.study.attribution import AttributionSettings

    engine = Engine(model, AttributionSettings(**({"projections": 1} | settings)))
    out = torch.zeros(len(examples), *engine.shape)
    for rows, gradients in engine.gradients(examples, [f"example {i}" for i in range(len(examples))]):
        out[rows] = gradients.cpu()
    return out


def full_gradients(model, example):
    """Each linear layer's whole [outputs, inputs] gradient of the mean loss."""
    layers = {n: m for n, m in model.base_model.named_modules() if type(m).__name__ in ("Linear", "Conv1D")}
    weights = [layer.weight.requires_grad_() for layer in layers.values()]
    ids = torch.tensor(example.ids, device=model.device)
    loss = F.cross_entropy(model(ids[None]).logits[0, example.first_label - 1 : -1], ids[example.first_label :])
    gradients = torch.autograd.grad(loss, weights)
    model.requires_grad_(False)
    return {
        n: (g if type(layers[n]).__name__ == "Linear" else g.T).cpu() for n, g in zip(layers, gradients, strict=True)
    }


def naive_gradients(model, examples, seeds=(None,)):
    from capprov.attribution.library import create_module_projection_matrix

    def project(name, gradient, seed):
        left, right = (
            create_module_projection_matrix(name, side, 16, size, gradient.dtype, "cpu", "rademacher", "jl", seed)
            for side, size in zip(("left", "right"), gradient.shape, strict=True)
        )
        return (left @ gradient @ right.T).flatten()

    rows = []
    for example in examples:
        whole = full_gradients(model, example)
        rows.append(torch.stack([torch.stack([project(n, g, seed) for n, g in whole.items()]) for seed in seeds]))
    return torch.stack(rows)


def naive_scores(documents, queries, value=None, all_queries=None, components=1000, per_module=False):
    """Scores from one projection's [examples, modules, size] gradients, straight from the definitions, in fp64."""
    documents, queries = documents.double(), queries.double()
    inverse = torch.eye(256, dtype=torch.float64).expand(documents.shape[1], -1, -1)
    if value is not None:
        moments = [torch.einsum("nmi,nmj->mij", g.double(), g.double()) / len(g) for g in (value, all_queries)]
        at_value, at_query = (torch.linalg.eigvalsh(h).flatten().sort().values[-components] for h in moments)
        share = at_value / (at_value + at_query)
        mixed = share * moments[1] + (1 - share) * moments[0]
        inverse = torch.linalg.inv(mixed + 0.1 * torch.einsum("mii->m", mixed)[:, None, None] / 256 * inverse)
    if per_module:
        documents, queries = (g / g.norm(dim=2, keepdim=True) for g in (documents, queries))
    else:
        lengths = (torch.einsum("nmi,mij,nmj->n", g, inverse, g).sqrt() for g in (documents, queries))
        documents, queries = (
            g / length[:, None, None] for g, length in zip((documents, queries), lengths, strict=True)
        )
    return torch.einsum("nmi,mij,mj->n", documents, inverse, queries.mean(0))


def bergson_scores(folder, model, documents, queries, components=None):
    """Bergson's build and score, or with `components` its whole TrackStar pipeline on the documents' curvature."""
    import capprov.attribution.library  # noqa: F401  (keeps Bergson off the root logger)

    # isort: split
    from bergson.build import build_query
    from bergson.cli.trackstar import trackstar
    from bergson.config import config
    from bergson.data import load_scores
    from bergson.score.score import score_dataset
    from datasets import Dataset

    def saved(name, examples):
        labels = [[-100] * e.first_label + e.ids[e.first_label :] for e in examples]
        Dataset.from_dict({"input_ids": [e.ids for e in examples], "labels": labels}).save_to_disk(folder / name)
        return str(folder / name)

    def index(name):
        return config.IndexConfig(
            run_path=str(folder / name),
            model=str(model),
            data=config.DataConfig(dataset=corpus),
            projection_dim=16,
            loss_reduction="mean",
            token_batch_size=256,
        )

    corpus = saved("documents", documents)
    query = config.QuerySetConfig(dataset=saved("queries", queries), aggregation="mean")
    unit = config.PreprocessConfig(unit_normalize=True)
    if components:
        settings = config.TrackstarConfig(
            query=query, preprocess_cfg=unit, target_downweight_components=components, stats_sample_size=None
        )
        trackstar(index("run"), settings)
    else:
        score_dataset(
            index("run/scores"), config.ScoreConfig(query_path=build_query(index("query"), query, unit)), unit
        )
    return torch.from_numpy(load_scores(folder / "run" / "scores")[:].copy())[:, 0]


def relative_error(ours, theirs):
    ours, theirs = torch.as_tensor(ours).double(), torch.as_tensor(theirs).double()
    return float((ours - theirs).abs().max() / theirs.abs().max())
