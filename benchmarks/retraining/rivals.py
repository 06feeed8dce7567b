"""Scores [pages, targets] that the map has to beat. Each sees the same tokens of a page as the model did."""

import contextlib
import json
import re
import shutil
import sys
import tempfile
from collections import Counter
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy import sparse

from capprov.models.tokens import Example


def _word_counts(world, query_sets):
    """Sparse [pages, words], and for each list of examples [items, words]."""
    words = {}

    def counted(sequences):
        texts = world.tokenizer.batch_decode(sequences)
        return [
            Counter(words.setdefault(word, len(words)) for word in re.findall(r"\w+", text.lower())) for text in texts
        ]

    def matrix(counts):
        cells = np.array([(row, word, times) for row, own in enumerate(counts) for word, times in own.items()]).T
        return sparse.csr_array((cells[2].astype(float), (cells[0], cells[1])), shape=(len(counts), len(words)))

    pages = counted([page["ids"] for page in world.corpus])
    queries = [counted([one.ids for one in examples]) for examples in query_sets]
    return matrix(pages), [matrix(own) for own in queries]


def word_overlap(world, targets):
    """The cosine between sets of words, averaged over a target's items."""

    def unit(counts):
        return counts.sign().multiply(1 / np.sqrt(counts.sign().sum(1).clip(1))[:, None]).tocsr()

    pages, queries = _word_counts(world, map(world.examples, targets))
    return np.column_stack([unit(pages) @ unit(own).mean(0) for own in queries])


def bm25(world, targets, k1=1.2, b=0.75):
    pages, queries = _word_counts(world, map(world.examples, targets))
    lengths, holding, cells = pages.sum(1), pages.sign().sum(0), pages.tocoo()
    rarity = np.log(1 + (len(lengths) - holding + 0.5) / (holding + 0.5))
    saturated = cells.data * (k1 + 1) / (cells.data + k1 * (1 - b + b * lengths[cells.row] / lengths.mean()))
    weights = sparse.csr_array((saturated * rarity[cells.col], (cells.row, cells.col)), shape=pages.shape)
    return np.column_stack([weights @ own.mean(0) for own in queries])


def token_overlap(world, targets):
    return token_overlap_with(world, map(world.examples, targets))


def token_overlap_with(world, query_sets, smoothing=5):
    """The influence of a page under a unigram model of the tokens: shared tokens count more the rarer they are."""
    size = len(world.tokenizer)
    pages = np.array([np.bincount(page["ids"], minlength=size) for page in world.corpus], np.float32)
    asked = [np.mean([np.bincount(one.ids, minlength=size) / len(one.ids) for one in own], 0) for own in query_sets]
    return pages @ (np.array(asked) / (pages.sum(0) + smoothing)).T


def random(world, targets):
    return np.random.default_rng(0).normal(size=(len(world.corpus), len(targets)))


@contextlib.contextmanager
def bergson_on(model, documents):
    """Gives its `config` module, and functions that save examples and configure a run over the documents."""
    import capprov.attribution.library  # noqa: F401  (keeps Bergson off the root logger)

    # isort: split
    from bergson.config import config
    from datasets import Dataset

    with tempfile.TemporaryDirectory() as temporary, contextlib.redirect_stdout(sys.stderr):

        def saved(name, examples):
            labels = [[-100] * one.first_label + one.ids[one.first_label :] for one in examples]
            Dataset.from_dict({"input_ids": [one.ids for one in examples], "labels": labels}).save_to_disk(
                f"{temporary}/{name}"
            )
            return f"{temporary}/{name}"

        corpus = config.DataConfig(dataset=saved("corpus", documents))

        def index(name, dim):
            settings = {"projection_dim": dim, "loss_reduction": "mean", "token_batch_size": 256}
            return config.IndexConfig(f"{temporary}/{name}", model=str(model), data=corpus, **settings)

        yield config, saved, index


@cache
def _ekfac(world, targets, damping):
    """Stock EK-FAC with no projection, on the loss of each target's whole text, for each choice of modules."""
    with bergson_on(world.model_folder(), [Example(page["ids"]) for page in world.corpus]) as (config, saved, index):
        from bergson.build import build_query
        from bergson.data import create_index, load_gradients, load_scores
        from bergson.hessians.pipeline import hessian_pipeline

        means = []
        for target in targets:
            query = config.QuerySetConfig(dataset=saved(target, world.examples(target)), aggregation="mean")
            folder = Path(build_query(index(f"{target}-query", 0), query, config.PreprocessConfig()))
            means.append(np.array(load_gradients(folder)[0]))
        # One index of everything, so that the corpus is read once. A zero query is what `filter_modules` comes to.
        sizes = json.loads((folder / "info.json").read_text())["grad_sizes"]
        kept = [np.repeat([name.endswith(ends) for name in sizes], list(sizes.values())) for ends in MODULES.values()]
        joined = create_index(folder, len(kept) * len(means), sizes, means[0].dtype)
        joined[:] = [mean * mask for mask in kept for mean in means]
        joined.flush()
        run, fitted = index("ekfac", 0), world.root / "ekfac-factors"
        if fitted.exists():
            shutil.copytree(fitted, Path(run.run_path, "hessian"))
        inversion = config.InversionConfig(damping_factor=damping)
        steps = config.HessianPipelineConfig(config.QuerySetConfig(path=str(folder)), inversion, resume=True)
        hessian = config.HessianConfig("kfac", ev_correction=True)
        hessian_pipeline(run, hessian, config.ScoreConfig(), config.PreprocessConfig(), steps)
        if not fitted.exists():
            Path(shutil.copytree(Path(run.run_path, "hessian"), f"{fitted}.part", dirs_exist_ok=True)).rename(fitted)
        scores = np.array(load_scores(Path(run.run_path, "scores"))[:], float)
        return dict(zip(MODULES, np.split(scores, len(MODULES), axis=1), strict=True))


def bergson_ekfac(world, targets, damping=0.1, modules="all"):
    """The defaults are Bergson's."""
    return _ekfac(world, tuple(targets), damping)[modules]


MODULES = {"all": ("",), "ours": ("v_proj", "o_proj", "down_proj"), "down": ("down_proj",)}
BASELINES = {function.__name__: function for function in (random, word_overlap, bm25, token_overlap, bergson_ekfac)}
BASELINES |= {
    f"bergson_ekfac_{damping}_{modules}": partial(bergson_ekfac, damping=damping, modules=modules)
    for damping in (0.01, 0.001)
    for modules in MODULES
}
