"""The candidate method in `benchmarks/`, against whole gradients and factors from plain autograd."""

import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from attribution_support import full_gradients, relative_error
from kronecker_factors import factor_blocks
from kronecker_method import with_kronecker
from support import corpus_rows, question_rows, write_jsonl, write_study

from capprov import open_study
from capprov.attribution.library import create_module_projection_matrix
from capprov.models.loading import load_fresh_model, load_tokenizer, pin_model, release_model
from capprov.models.tokens import Example, encode_query
from capprov.planning.costs import plan_study

SETTINGS = {"max_tokens": 32, "projections": 2, "preconditioner": {"docs": 99, "damping": 0.05}}


def study(folder, model, attribution=(), **sections):
    path = write_study(folder, model, attribution=SETTINGS | dict(attribution), **sections)
    return with_kronecker(open_study(path, folder / "store"))


def inverse_roots(model, examples, widest):
    """Each module's damped S^(-1/2) and A^(-1/2), one example at a time and in fp64."""
    layers = {name: layer for name, layer in model.base_model.named_modules() if isinstance(layer, torch.nn.Linear)}
    seen, rows = {}, {(name, side): [] for name in layers for side in (0, 1)}
    hooks = [layer.register_forward_hook(lambda m, a, out: seen.update({m: (a[0], out)})) for layer in layers.values()]
    for example in examples:
        ids = torch.tensor(example.ids)
        embedded = model.get_input_embeddings()(ids[None, :-1]).requires_grad_()
        loss = F.cross_entropy(model(inputs_embeds=embedded).logits[0], ids[1:], reduction="sum")
        gradients = torch.autograd.grad(loss, [seen[layer][1] for layer in layers.values()])
        for (name, layer), gradient in zip(layers.items(), gradients, strict=True):
            rows[name, 0].append(gradient[0])
            rows[name, 1].append(seen[layer][0][0].detach())
    for hook in hooks:
        hook.remove()
    roots = {}
    for key, parts in rows.items():
        values = torch.cat(parts).double()
        moments = torch.block_diag(*(part.T @ part for part in values.split(factor_blocks(values.shape[1], widest), 1)))
        damped = moments + 0.05 * moments.diagonal().mean() * torch.eye(len(moments))
        inverse = torch.linalg.inv(damped)
        roots[key] = torch.from_numpy(scipy.linalg.sqrtm(inverse / (inverse @ moments).trace()).real)
    return roots


@pytest.mark.parametrize("widest", [1024, 20])
def test_scores_are_cosines_of_whitened_sketches(tmp_path, tiny_model, monkeypatch, widest):
    monkeypatch.setattr(factor_blocks, "__defaults__", (widest,))
    release_model()  # its engine is kept by recipe, which the line above does not change
    pipeline = study(tmp_path, tiny_model)
    pipeline.run("bin_matrices")
    model, tokenizer = (load(pin_model(str(tiny_model))) for load in (load_fresh_model, load_tokenizer))
    documents = {row["id"]: Example(tokenizer(row["text"])["input_ids"][:32]) for row in corpus_rows()}
    roots = inverse_roots(model, documents.values(), widest)

    def vectors(example):
        sketches = {None: [], 1: []}
        for name, gradient in full_gradients(model, example).items():
            white = roots[name, 0] @ gradient.double() @ roots[name, 1]
            for seed, own in sketches.items():
                left, right = (
                    create_module_projection_matrix(
                        name, side, 16, size, torch.float32, "cpu", "rademacher", "jl", seed
                    )
                    for side, size in zip(("left", "right"), white.shape, strict=True)
                )
                own.append((left.double() @ white @ right.double().T).flatten())
        return F.normalize(torch.stack([torch.cat(own) for own in sketches.values()]), dim=1)

    queries = pipeline.table("benchmark_queries").to_pandas().query("benchmark == 'alpha'")
    mean = torch.stack(
        [vectors(encode_query(tokenizer, q.prompt, q.completion, 32)) for q in queries.itertuples()]
    ).mean(0)
    scores = pipeline.table("document_scores").to_pandas().query("benchmark == 'alpha'")
    expected = [(vectors(documents[doc_id]) * mean).sum(1).tolist() for doc_id in scores.doc_id]
    assert relative_error([list(own) for own in scores.projection_scores], expected) < 1e-3
    maps, sums = (pipeline.table(name)["mean_score"].to_pandas() for name in ("bin_matrices", "bin_sum_scores"))
    assert maps.tolist() == pytest.approx(sums.tolist(), abs=1e-6, nan_ok=True)


def test_neither_benchmarks_nor_the_split_into_jobs_fit_it_again(tmp_path, tiny_model):
    first = study(tmp_path, tiny_model).run("shard_scores")
    assert not {"value_curvature", "preconditioner"} & {built.output.stage for built in first}
    split = {"preconditioner": SETTINGS["preconditioner"] | {"docs_per_partition": 7}, "batch_tokens": 50}
    rebuilt = {
        built.output.stage for built in study(tmp_path, tiny_model, split).run("shard_scores") if not built.reused
    }
    assert not {"whitened_projections", "query_gradients", "shard_scores"} & rebuilt
    write_jsonl(tmp_path / "beta.jsonl", question_rows(5, 9))
    rebuilt = {str(built.output) for built in study(tmp_path, tiny_model).run("query_vectors") if not built.reused}
    assert "query_gradients[beta]" in rebuilt and not {"whitened_projections", "query_vectors[alpha]"} & rebuilt


def test_another_fit_is_not_served_by_the_engine_of_the_last(tmp_path, tiny_model):
    scores = []
    for damping in (0.05, 5):
        pipeline = study(tmp_path, tiny_model, {"preconditioner": {"docs": 99, "damping": damping}})
        pipeline.run("document_scores")
        scores.append(pipeline.table("document_scores")["score"].to_pylist())
    assert relative_error(*scores) > 0.05


def test_the_plan_gives_what_it_stores_and_holds(tmp_path, tiny_model):
    pipeline = study(tmp_path, tiny_model)
    plan = plan_study(pipeline, tflops=1)
    [cost] = [cost for cost in plan.stages if cost.stage == "whitened_projections"]
    stored = pipeline.run("whitened_projections")[-1].output.receipt["files"]["projections.safetensors"]["bytes"]
    assert cost.disk_bytes == pytest.approx(stored, rel=0.05)
    assert any(note.startswith("whitened_projections holds") for note in plan.notes)
    assert (factor_blocks(11_008).count(1001), sum(factor_blocks(11_008)), factor_blocks(576)) == (8, 11_008, [576])
