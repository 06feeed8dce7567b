"""Bergson's EK-FAC as a predictor for `continued/run.py`.

Its scores are linear in a document's gradient, so a region's mean score is that of the region's mean gradient. That
lets one pass serve every damping and choice of layers. The factors and their inversion are Bergson's own.
"""

from functools import cache

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks.continued.truth import FITTED_WINDOWS, MODEL, REGION_WINDOWS, RUNS_FILE, Experiment, prompt_and_answers
from benchmarks.retraining.rivals import MODULES, bergson_on
from capprov.models.products import product
from capprov.models.tokens import Example

DAMPINGS = (0.001, 0.01, 0.1, 1, 10, 100, 1000)
LAYERS = MODULES | {"outputs": ("o_proj", "down_proj")}


@cache
def _experiment(inputs):
    return Experiment(inputs.data, RUNS_FILE)


def _windows(inputs, regions, count):
    return [Example(ids) for ids in _experiment(inputs).windows(regions, count, "peer").tolist()]


def _queries(inputs, task):
    for prompt, (answer, *_) in map(prompt_and_answers, inputs.items(task)):
        prompt, answer = inputs.tokenizer([prompt, answer])["input_ids"]
        yield Example(prompt + answer, len(prompt))


def fitted_factors(inputs):
    from bergson.hessians.hessian_approximations import approximate_hessians
    from bergson.hessians.preconditioner import FactoredPreconditioner

    if not (folder := inputs.root / "ekfac").exists():
        with bergson_on(MODEL, _windows(inputs, inputs.regions, FITTED_WINDOWS)) as (config, _, index):
            run = index("ekfac", 0)
            run.run_path, run.token_batch_size = str(folder), 1024
            approximate_hessians(run, config.HessianConfig("kfac", ev_correction=True))
    return FactoredPreconditioner.from_path(folder, ev_correction=True)


def mean_gradient(inputs, name):
    """Of a region's windows or of a task's answers, as an open file of the body's linear layers."""
    if not (path := inputs.root / f"gradient-{name}.safetensors").exists():
        examples = _windows(inputs, [name], REGION_WINDOWS) if name in inputs.regions else list(_queries(inputs, name))
        model = _experiment(inputs).plain
        examples.sort(key=lambda one: len(one.ids))
        for batch in (examples[at : at + 6] for at in range(0, len(examples), 6)):
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(one.ids) for one in batch], batch_first=True)
            hidden = model.model(ids, use_cache=False).last_hidden_state
            read = torch.cat([hidden[at, one.first_label - 1 : len(one.ids) - 1] for at, one in enumerate(batch)])
            targets = torch.tensor([token for one in batch for token in one.ids[one.first_label :]])
            losses = torch.nn.functional.cross_entropy(model.lm_head(read), targets, reduction="none")
            (sum(own.mean() for own in losses.split([one.labelled for one in batch])) / len(examples)).backward()
        layers = {key: layer for key, layer in model.model.named_modules() if isinstance(layer, torch.nn.Linear)}
        save_file({key: layer.weight.grad.bfloat16() for key, layer in layers.items()}, path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
        model.zero_grad()
    return safe_open(path, "pt")


@cache
def _scores(inputs, tasks):
    """By damping and module, [tasks, regions]."""
    from bergson.hessians.inversion import eigenvalue_multiplier

    files, factors, found = (
        [mean_gradient(inputs, name) for name in (*tasks, *inputs.regions)],
        fitted_factors(inputs),
        {},
    )
    for module, values in factors.lambdas.items():
        left, right = factors.eigen_g[module].T, factors.eigen_a[module]
        rotated = torch.stack([product(left, product(one.get_tensor(module).float(), right)) for one in files])
        asked, regions = rotated.flatten(1).tensor_split([len(tasks)])
        for damping in DAMPINGS:
            inverse = eigenvalue_multiplier("damped_inverse", values, values.mean(), damping).flatten()
            found.setdefault(damping, {})[module] = (asked * inverse) @ regions.T
    return found


def ekfac(inputs, tasks, damping, layers):
    by_module = _scores(inputs, tuple(tasks))[damping]
    total = sum(scores for module, scores in by_module.items() if module.endswith(LAYERS[layers]))
    return dict(zip(tasks, total.numpy(), strict=True))
