"""The methods that whiten, and their exact scores, against whole gradients and factors from plain autograd."""

import numpy as np
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from attribution_support import full_gradients, relative_error, targets
from support import corpus_rows, question_rows, save_tiny_model, write_jsonl, write_study
from transformers import AutoConfig, AutoModelForCausalLM, Olmo3Config

from capprov import CapprovError, open_study
from capprov.attribution import kronecker
from capprov.attribution.exact import require_room
from capprov.attribution.hooked import whole_factors
from capprov.attribution.library import create_module_projection_matrix
from capprov.attribution.modules import Module, modules_to_score
from capprov.models.loading import load_fresh_model, load_tokenizer, release_model
from capprov.models.pins import pin_model
from capprov.models.tokens import Example, encode_query
from capprov.planning.costs import plan_study
from capprov.study.attribution import choices_of

SETTINGS = {"method": "kronecker", "max_tokens": 32, "projections": 2, "top_k": 3, "preconditioner": {"docs": 99}}
SCORED = {"olmo3": ("v_proj", "o_proj", "down_proj"), "gpt2": ("c_attn", "c_proj")}


def study(folder, model, attribution=(), **sections):
    path = write_study(folder, model, attribution=SETTINGS | dict(attribution), analysis={"draws": 100}, **sections)
    return open_study(path, folder / "store")


def with_head(model, example):
    """A head that is tied to the embedding has only its own use of the weights."""
    hidden = model.base_model(torch.tensor([example.ids]))[0][0, :-1]
    head = model.lm_head.weight.clone().requires_grad_()
    [gradient] = torch.autograd.grad(F.cross_entropy(hidden @ head.T, targets(example)), head)
    return full_gradients(model, example) | {"(head)": gradient}


class Oracle:
    """The definitions, one example at a time and in fp64."""

    def __init__(self, folder, widest=1024, documents=None, method="kronecker"):
        self.model, self.tokenizer = (load(pin_model(str(folder))) for load in (load_fresh_model, load_tokenizer))
        starts = {row["id"]: Example(self.tokenizer(row["text"])["input_ids"][:32]) for row in corpus_rows()}
        self.documents = documents or starts
        if method == "behaviour":  # a softer softmax, through the head's weights
            self.model.lm_head.weight = torch.nn.Parameter(self.model.lm_head.weight / 10, requires_grad=False)
        (values, *outputs), self.is_step = SCORED[self.model.config.model_type], method == "step"
        scored, damping = (
            (tuple(outputs), 3) if self.is_step else ((values, *outputs), 0.1 if method == "behaviour" else 0.01)
        )
        layers = {name: layer for name, layer in self.model.base_model.named_modules() if name.endswith(scored)}
        layers |= {} if self.is_step else {"(head)": self.model.lm_head}
        self.weights = {name: 0.25 if name.endswith(values) else 1 for name in layers}
        seen, rows = {}, {(name, side): [] for name in layers for side in (0, 1)}
        hooks = [one.register_forward_hook(lambda m, a, out: seen.update({m: (a[0], out)})) for one in layers.values()]
        for example in self.documents.values():
            ids = torch.tensor(example.ids)
            embedded = self.model.get_input_embeddings()(ids[None, :-1]).requires_grad_()
            loss = F.cross_entropy(self.model(inputs_embeds=embedded).logits[0], targets(example), reduction="sum")
            gradients = torch.autograd.grad(loss, [seen[layer][1] for layer in layers.values()])
            for (name, layer), gradient in zip(layers.items(), gradients, strict=True):
                rows[name, 0].append(gradient[0])
                rows[name, 1].append(seen[layer][0][0].detach()[gradient[0].any(1)])
        for hook in hooks:
            hook.remove()
        self.roots = {}
        for (name, side), parts in rows.items():
            values = torch.cat(parts).double()
            count, unit = -(-values.shape[1] // widest), torch.eye(values.shape[1], dtype=torch.float64)
            count = len(unit) if (name, side) == ("(head)", 0) else count
            blocks = values.split([(len(unit) + block) // count for block in range(count)], 1)
            moments = torch.block_diag(*(part.T @ part for part in blocks))
            root = scipy.linalg.sqrtm(torch.linalg.inv(moments / moments.diagonal().mean() + damping * unit)).real
            self.roots[name, side] = unit if (self.weights[name], side) == (0.25, 0) else torch.from_numpy(root)

    def vector(self, examples, sketch=lambda name, white: white, model=None, is_query=False):
        """Of the first example less the mean of the others."""
        gold, *wrong = (with_head(model or self.model, example) for example in examples)
        parts = []
        for name, weight in self.weights.items():
            gradient = gold[name] - sum(one[name] for one in wrong) / max(len(wrong), 1)
            white = sketch(name, self.roots[name, 0] @ gradient.double() @ self.roots[name, 1])
            parts.append(white.flatten() / (1 if is_query and self.is_step else white.norm()) * weight**0.5)
        return torch.cat(parts)

    def scores(self, doc_ids, margin=False, asked=None, **how):
        queries = []
        for row in question_rows(8, 1):
            choices = list(row["choices"])
            ends = [choices.pop(row["answer"]), *(choices if margin else ())]
            prompt = f"Question: {row['question']}\nAnswer:"
            examples = [encode_query(self.tokenizer, prompt, f" {end}", 32) for end in ends]
            queries.append(self.vector(examples, model=asked, is_query=True, **how))
        return [float(self.vector([self.documents[one]], **how) @ torch.stack(queries).mean(0)) for one in doc_ids]


def sketch_under(seed):
    def sketch(name, white):
        left, right = (
            create_module_projection_matrix(name, side, 64, size, torch.float32, "cpu", "rademacher", "jl", seed)
            for side, size in zip(("left", "right"), white.shape, strict=True)
        )
        return left.double() @ white @ right.double().T

    return sketch


def of_alpha(pipeline, table):
    return pipeline.table(table).to_pandas().query("benchmark == 'alpha'")


@pytest.mark.parametrize("method", ["step", "kronecker", "behaviour"])
@pytest.mark.parametrize(("family", "widest"), [("olmo3", 1024), ("olmo3", 20), ("gpt2", 1024)])
def test_scores_are_products_of_whitened_gradients(tmp_path, monkeypatch, family, widest, method):
    monkeypatch.setattr(kronecker, "_WIDEST_BLOCK", widest)
    release_model()  # its engine is kept by recipe, which the line above does not change
    folder = save_tiny_model(tmp_path / "model")
    if family == "gpt2":
        config = AutoConfig.for_model(family, vocab_size=400, n_embd=32, n_layer=2, n_head=4, n_positions=64)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    pipeline, oracle = study(tmp_path, folder, {"method": method}), Oracle(folder, widest, method=method)
    pipeline.run("bin_matrices"), pipeline.run("exact_scores")
    assert pipeline.table("model_modules")["module"].to_pylist() == list(oracle.weights)
    scores, exact = of_alpha(pipeline, "document_scores"), of_alpha(pipeline, "exact_scores")
    expected = [oracle.scores(scores.doc_id, sketch=sketch_under(seed)) for seed in (None, 1)]
    assert relative_error(np.stack(scores.projection_scores).T, expected) < 1e-3
    assert relative_error(exact.score.tolist(), oracle.scores(exact.doc_id)) < 1e-3
    maps, sums = (pipeline.table(name)["mean_score"].to_pandas() for name in ("bin_matrices", "bin_sum_scores"))
    assert maps.tolist() == pytest.approx(sums.tolist(), abs=1e-6, nan_ok=True)


def test_whitening_scores_exact_scores_and_explanations_have_loss_on_the_replies_alone(tmp_path):
    folder = save_tiny_model(tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}")
    tokenizer, rows, documents = load_tokenizer(pin_model(str(folder))), [], {}
    for row in corpus_rows():
        words, ids, unlabelled, turns = row.pop("text").split(), [], set(), []
        for at, role in enumerate(["user", "assistant"] * 2):
            turns.append({"role": role, "content": " " + " ".join(words[2 * at : 2 * at + 2])})
            header, said = (tokenizer(text)["input_ids"] for text in (f"{role}:", f"{turns[-1]['content']}<eos>"))
            unlabelled |= set(range(len(ids), len(ids) + len(header) + len(said) * (role == "user")))
            ids += header + said
        rows.append(row | {"messages": turns})
        documents[row["id"]] = Example(ids, unlabelled=frozenset(unlabelled))
    write_jsonl(tmp_path / "corpus.jsonl", rows)
    pipeline = study(tmp_path, folder, {"max_tokens": 99, "max_query_tokens": 32}, queries={"chat_template": False})
    pipeline.run("exact_scores")
    oracle = Oracle(folder, documents=documents)
    scores, exact = of_alpha(pipeline, "document_scores"), of_alpha(pipeline, "exact_scores")
    expected = [oracle.scores(scores.doc_id, sketch=sketch_under(seed)) for seed in (None, 1)]
    assert relative_error(np.stack(scores.projection_scores).T, expected) < 2e-3
    assert relative_error(exact.score.tolist(), oracle.scores(exact.doc_id)) < 2e-3
    pipeline.run("benchmark_gate")
    assert pipeline.explain(scores.doc_id.iloc[0], "alpha").score == pytest.approx(scores.score.iloc[0], abs=1e-5)


@pytest.mark.parametrize("method", ["step", "kronecker"])
def test_exact_scores_follow_a_margin_and_a_second_model(tmp_path, tiny_model, method):
    asked = save_tiny_model(tmp_path / "asked", seed=1)
    models = {"documents": str(tiny_model), "queries": str(asked)}
    pipeline = study(tmp_path, models, {"method": method}, queries={"objective": "margin"})
    pipeline.run("exact_scores")
    exact = of_alpha(pipeline, "exact_scores")
    oracle = Oracle(tiny_model, method=method)
    expected = oracle.scores(exact.doc_id, margin=True, asked=load_fresh_model(pin_model(str(asked))))
    assert relative_error(exact.score.tolist(), expected) < 1e-3


def test_the_two_methods_share_no_fit_and_an_item_is_scored_as_a_document(tmp_path, tiny_model):
    fit = {"preconditioner": {"docs": 99, "damping": 3}}
    study(tmp_path, tiny_model, fit).run("whitened_projections")
    pipeline, oracle = study(tmp_path, tiny_model, fit | {"method": "step"}), Oracle(tiny_model, method="step")
    assert "whitened_projections" in {one.output.stage for one in pipeline.run("rival_maps") if not one.reused}
    prompts = of_alpha(pipeline, "benchmark_queries").itertuples()
    items = [[encode_query(oracle.tokenizer, one.prompt, one.completion, 32)] for one in prompts]
    scores = 0
    for sketch in map(sketch_under, (None, 1)):
        read, asked = (torch.stack([oracle.vector(one, sketch, is_query=role) for one in items]) for role in (0, 1))
        scores += read @ asked.T / 2
    between = scores[~torch.eye(len(items), dtype=torch.bool)].mean().item()
    assert of_alpha(pipeline, "item_scores").item_score.item() == pytest.approx(between, rel=1e-3)


def test_every_list_of_documents_goes_by_the_exact_scores(tmp_path, tiny_model):
    pipeline = study(tmp_path, tiny_model, {"projection_dim": 2})
    pipeline.run()
    sketched, exact = (
        of_alpha(pipeline, name).set_index("doc_id").score for name in ("document_scores", "exact_scores")
    )
    assert set(exact.index) == {*sketched.nlargest(9).index, *sketched.nsmallest(9).index}
    listed = of_alpha(pipeline, "top_documents")
    assert listed.doc_id.tolist() == [*exact.nlargest(3).index, *exact.nsmallest(3).index]
    assert listed.doc_id.tolist()[:3] != list(sketched.nlargest(3).index)
    assert listed.score.tolist() == exact[listed.doc_id].tolist()
    cells = of_alpha(pipeline, "bin_documents")
    assert cells.score.tolist() == exact.combine_first(sketched)[cells.doc_id].tolist()
    page = pipeline.output("report").file("report.html").read_text()
    assert f"<td>{listed.doc_id.iloc[0]}</td>" in page and " exactly" in page

    private = study(tmp_path, tiny_model, {"projection_dim": 2}, report={"include_documents": False})
    assert [built.output.stage for built in private.run() if not built.reused] == ["report"]
    assert listed.doc_id.iloc[0] not in private.output("report").file("report.html").read_text()


def test_neither_benchmarks_nor_the_split_into_jobs_fit_it_again(tmp_path, tiny_model):
    def rebuilt(until, **settings):
        return {str(built.output) for built in study(tmp_path, tiny_model, settings).run(until) if not built.reused}

    assert not [name for name in rebuilt("exact_scores") if name.startswith(("value_curvature", "preconditioner["))]
    changed = rebuilt("exact_scores", preconditioner={"docs": 99, "docs_per_partition": 7}, batch_tokens=50)
    assert not [name for name in changed if name.startswith(("whitened", "query_gradients", "shard_scores", "exact"))]
    assert rebuilt("exact_scores", top_k=2) == {"document_scores", "exact_scores[alpha]", "exact_scores[beta]"}
    write_jsonl(tmp_path / "beta.jsonl", question_rows(5, 9))
    changed = rebuilt("query_vectors")
    assert "query_gradients[beta]" in changed and not {"whitened_projections", "query_vectors[alpha]"} & changed


def test_the_fast_loop_gives_whole_gradients_also_of_a_layer_that_is_used_twice(tiny_model, capsys):
    model = load_fresh_model(pin_model(str(tiny_model)))
    model.model.layers[1].mlp = model.model.layers[0].mlp
    modules, batch = (
        modules_to_score(model, choices_of("step")),
        [Example(list(range(5, 25))), Example(list(range(40, 47)), 3)],
    )
    found = whole_factors(model, modules)(batch)
    assert "does not reproduce" not in capsys.readouterr().err
    for row, example in enumerate(batch):
        expected = full_gradients(model, example)
        for module, (left, right) in zip(modules, found, strict=True):
            assert relative_error(left[row].T @ right[row], expected[module.name]) < 1e-4


def test_a_changed_benchmark_leaves_the_others_exact_scores_alone(tmp_path, tiny_model):
    first = study(tmp_path, tiny_model)
    first.run("exact_scores")
    before = of_alpha(first, "exact_scores").set_index("doc_id").score.to_dict()
    write_jsonl(tmp_path / "beta.jsonl", question_rows(5, 9))
    second = study(tmp_path, tiny_model)
    second.run("exact_scores")
    assert [output.facts["tokens"] > 0 for output in second.outputs("exact_scores")] == [False, True]
    assert of_alpha(second, "exact_scores").set_index("doc_id").score.to_dict() == before


@pytest.mark.parametrize("batches", [2, 11])  # among the queries, and among the documents
def test_exact_scores_go_on_from_a_checkpoint(tmp_path, tiny_model, batches):
    settings = {"method": "step", "checkpoint_seconds": 0, "batch_tokens": 1}
    pipeline, passes = study(tmp_path, tiny_model, settings), []
    pipeline.run("document_scores")

    def count(module, inputs, output):
        """A pass makes its rotations once. The fast loop has had its trial, which is not repeated."""
        if "Rotary" in type(module).__name__:
            passes.append(1)
            if len(passes) == batches + 1:
                raise KeyboardInterrupt

    with torch.nn.modules.module.register_module_forward_hook(count):
        with pytest.raises(KeyboardInterrupt):
            pipeline.build("exact_scores", "alpha")
        exact = pipeline.build("exact_scores", "alpha").output.table("exact_scores").to_pandas()
    assert len(passes) == 8 + 18 + 1  # only the interrupted batch is done twice
    assert relative_error(exact.score.tolist(), Oracle(tiny_model, method="step").scores(exact.doc_id)) < 1e-3


def test_another_fit_is_not_served_by_the_engine_of_the_last(tmp_path, tiny_model):
    scores = []
    for damping in (0.05, 5):
        pipeline = study(tmp_path, tiny_model, {"preconditioner": {"docs": 99, "damping": damping}})
        pipeline.run("document_scores")
        scores.append(pipeline.table("document_scores")["score"].to_pylist())
    assert relative_error(*scores) > 0.05


@pytest.mark.parametrize("setting", [{"preconditioner": None}, {"normalization": "global"}, {"engine": "bergson"}])
def test_settings_of_the_other_method_are_refused(tmp_path, tiny_model, setting):
    with pytest.raises(CapprovError, match=f"attribution.{next(iter(setting))}.*needs `method: trackstar`"):
        study(tmp_path, tiny_model, setting)


def test_a_sketch_of_no_size_is_refused_once(tmp_path, tiny_model):
    with pytest.raises(CapprovError, match="projection_dim: write a whole number above 0, or `auto`") as refusal:
        study(tmp_path, tiny_model, {"projection_dim": "wide"})
    assert str(refusal.value).count("projection_dim") == 1


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "opt", "phi", "phi3", "falcon", "gptj", "bloom", "gemma2"])
def test_each_family_keeps_its_values_and_the_two_layers_that_write_to_the_stream(family):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, num_hidden_layers=1))
    *modules, head = modules_to_score(model, choices_of("kronecker"))
    assert head.outputs == model.config.vocab_size
    assert sorted(module.makes_values for module in modules) == [False, False, True]
    assert {module.outputs for module in modules if not module.makes_values} == {model.config.hidden_size}
    assert modules_to_score(model, choices_of("step")) == [module for module in modules if not module.makes_values]


def test_the_plan_gives_what_it_stores_and_holds(tmp_path, tiny_model):
    pipeline = study(tmp_path, tiny_model)
    costs = {cost.stage: cost for cost in plan_study(pipeline, tflops=1).stages}
    pipeline.run("exact_scores")
    stored = sum(file["bytes"] for file in pipeline.output("whitened_projections").receipt["files"].values())
    assert costs["whitened_projections"].disk_bytes == pytest.approx(stored, rel=0.05)
    assert costs["exact_scores"].documents == len(pipeline.table("exact_scores"))

    large = save_tiny_model(tmp_path / "7b")
    Olmo3Config(vocab_size=100_278).save_pretrained(large)
    notes = " ".join(plan_study(study(tmp_path, large, {"projections": 4}), tflops=1).notes)
    assert "whitened_projections holds 4.1 GB" in notes and "exact_scores holds 16 GB" in notes


def test_a_7b_model_is_refused_on_40_gb_in_fp32_but_not_in_bf16_or_on_80():
    widths = {"self_attn.o_proj": 4096, "mlp.down_proj": 11008}
    layers = [Module(f"layers.{at}.{name}", 4096, inputs) for at in range(32) for name, inputs in widths.items()]
    with pytest.raises(CapprovError, match=r"need 4\d GB, and this GPU has 40 GB.* attribution.precision: bf16"):
        require_room(7_300_000_000, layers, False, 40 * 10**9)
    require_room(7_300_000_000, layers, True, 40 * 10**9)
    require_room(7_300_000_000, layers, False, 80 * 10**9)
