"""Two oracles for scores that share no code with capprov's engine: plain autograd, and Bergson's own pipeline."""

import random

import torch
import torch.nn.functional as F
import transformers
from support import paper_settings

from capprov.models.tokens import Example

SIZES = {"vocab_size": 200, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
WINDOWED = {"sliding_window": 16, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
CAPPED = {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.3}
YARN = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 256}
ARCHITECTURES = {
    "llama": ("fast", GROUPED | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("fast", GROUPED | {"sliding_window": 16}),
    "qwen2": ("fast", GROUPED | WINDOWED),
    "qwen3": ("fast", GROUPED | WINDOWED | {"head_dim": 16}),
    "olmo2": ("fast", GROUPED),
    "olmo3": (
        "fast",
        {
            "intermediate_size": 48,
            "sliding_window": 16,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": YARN,
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "gpt_neox": ("packed", {"intermediate_size": 48}),
    "gpt2": ("packed", {"scale_attn_by_inverse_layer_idx": True}),
    "opt": ("padded", {"ffn_dim": 48}),
    "olmo": ("packed", GROUPED | {"clip_qkv": 0.5}),
    "phi3": ("packed", GROUPED | {"sliding_window": 16}),
    "smollm3": ("packed", GROUPED | WINDOWED | {"no_rope_layers": [0, 1]}),
    "gemma": ("packed", GROUPED | {"head_dim": 8}),
    "gemma2": ("packed", GROUPED | WINDOWED | CAPPED | {"head_dim": 8, "attn_implementation": "eager"}),
    "olmoe": ("packed", GROUPED | EXPERTS),
    "mixtral": ("packed", GROUPED | {"num_local_experts": 4, "sliding_window": 16}),
    "qwen3_moe": ("packed", GROUPED | EXPERTS | {"moe_intermediate_size": 24, "norm_topk_prob": True}),
    "gemma3_text": ("packed", GROUPED | WINDOWED | {"head_dim": 8}),
}
"""Each family's loop, and settings that bring out what is particular to it."""


def make_model(kind="olmo3", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(SIZES | ARCHITECTURES.get(kind, (None, {}))[1] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():  # fresh norms are 1 and biases 0, which would hide a mistake in using them
        weight += 0.1 * torch.randn_like(weight)
    return model


def mixed_examples():
    examples = random_examples([150, 70, 70, 9, 2, 66])
    two_replies = Example(examples[2].ids, 10, unlabelled=frozenset(range(25, 50)))
    return [*examples, Example(examples[1].ids, 60), Example(examples[3].ids, 8), two_replies]


def targets(example):
    """What each token but the last is to predict, with -100 where that carries no loss."""
    ids = torch.tensor(example.ids)
    ids[[*range(example.first_label), *example.unlabelled]] = -100
    return ids[1:]


def random_examples(lengths, seed=0, vocabulary=200):
    rng = random.Random(seed)
    return [Example([rng.randrange(1, vocabulary) for _ in range(length)]) for length in lengths]


def engine_gradients(model, examples, **settings):
    from capprov.attribution.engine import Engine

    engine = Engine(model, paper_settings(**({"projections": 1} | settings)))
    out = torch.zeros(len(examples), *engine.shape)
    for rows, gradients in engine.gradients(examples, [f"example {i}" for i in range(len(examples))]):
        out[rows] = gradients.cpu()
    return out


def full_gradients(model, example, names=None):
    """The whole [outputs, inputs] gradient of the mean loss for these modules, or for each linear layer and expert."""
    found = {}  # name: the parameter, and how to take the module's gradient from that one's
    for name, layer in model.base_model.named_modules():
        if isinstance(layer, torch.nn.Linear | transformers.pytorch_utils.Conv1D):
            found[name] = (layer.weight, ..., not isinstance(layer, torch.nn.Linear))
        elif hasattr(layer, "is_transposed"):
            fused = {key: one for key, one in layer.named_parameters(recurse=False) if key.endswith("_proj")}
            for expert in range(len(layer.down_proj)):
                found |= {f"{name}.expert_{expert}.{key}": (w, expert, layer.is_transposed) for key, w in fused.items()}
    found = {name: found[name] for name in names or found}
    weights = [weight.requires_grad_() for weight, _, _ in found.values()]
    ids = torch.tensor(example.ids, device=model.device)
    loss = F.cross_entropy(model(input_ids=ids[None], use_cache=False).logits[0, :-1], targets(example).to(ids.device))
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    model.requires_grad_(False)
    return {
        name: (gradient[part].T if turned else gradient[part]).cpu()
        for (name, (_, part, turned)), gradient in zip(found.items(), gradients, strict=True)
    }


def naive_gradients(model, examples, seeds=(None,), names=None):
    from capprov.attribution.library import create_module_projection_matrix

    def project(name, gradient, seed):
        left, right = (
            create_module_projection_matrix(name, side, 16, size, gradient.dtype, "cpu", "rademacher", "jl", seed)
            for side, size in zip(("left", "right"), gradient.shape, strict=True)
        )
        return (left @ gradient @ right.T).flatten()

    rows = []
    for example in examples:
        whole = full_gradients(model, example, names)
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
