"""Stock Bergson on a loaded model and tokenised data, so that neither loading nor tokenising counts against it."""

import copy
import tempfile
import time
from pathlib import Path

import torch

import capprov.attribution.library  # noqa: F401  (keeps Bergson off the root logger)

# isort: split
from bergson import CollectorComputer, GradientProcessor, IndexConfig, Scorer, collect_gradients, load_gradients
from bergson.config.config import HessianConfig, InversionConfig
from bergson.data import allocate_batches
from bergson.hessians.autocorrelation import AutocorrelationCollector
from bergson.hessians.hessian_approximations import fit_factored_hessians
from bergson.hessians.preconditioner import DensePreconditioner, FactoredPreconditioner
from bergson.process_grads import normalize_and_aggregate_grads
from bergson.score.score import _make_split_hessian
from bergson.score.score_writer import InMemorySequenceScoreWriter
from bergson.score.scorer import _materialized
from bergson.utils.math import compute_lambda
from datasets import Dataset, disable_progress_bars

disable_progress_bars()


class Bergson:
    def __init__(self, model, folder, dim=16, modules=None):
        """A `dim` of 0 leaves gradients whole. By default every linear layer is scored."""
        # Its own modules over the same weights, because its hooks stay attached while capprov takes a turn.
        shared = {id(weight): torch.nn.Parameter(weight.data, requires_grad=False) for weight in model.parameters()}
        self.model, self.folder = copy.deepcopy(model, shared), folder
        self.dim, self.processor = dim, GradientProcessor(projection_dim=dim or None)
        self.modules = modules or list(AutocorrelationCollector.discover_targets(model.base_model))

    def _job(self, examples, batching):
        labels = [[-100] * e.first_label + e.ids[e.first_label :] for e in examples]
        data = Dataset.from_dict({"input_ids": [e.ids for e in examples], "labels": labels})
        config = IndexConfig(
            str(Path(tempfile.mkdtemp(dir=self.folder)) / "run"), projection_dim=self.dim, loss_reduction="mean"
        )
        config.partial_run_path.mkdir()
        self.model.get_input_embeddings().requires_grad_(True)  # as Bergson's own loader sets a model up
        return data, config, self._batches(examples, batching)

    def _batches(self, examples, batching):
        lengths = [len(e.ids) for e in examples]
        return allocate_batches(lengths, max(batching["tokens"], *lengths), max_batch_size=batching.get("examples"))

    def padding(self, examples, batching):
        """Padded tokens over real ones."""
        padded = sum(len(b) * max(len(examples[i].ids) for i in b) for b in self._batches(examples, batching))
        return padded / sum(len(e.ids) for e in examples)

    def _collect(self, examples, batching, scorer=None):
        data, config, batches = self._job(examples, batching)
        own = {"batches": batches, "scorer": scorer, "target_modules": set(self.modules)}
        collect_gradients(self.model, data, self.processor, config, **own)
        self.model.zero_grad()
        return config.partial_run_path

    def build(self, examples, batching):
        """Each module's [examples, 256] gradients, by way of Bergson's index."""
        flat = torch.from_numpy(load_gradients(self._collect(examples, batching))[:].astype("float32"))
        return dict(zip(self.modules, flat.to(self.model.device).split(256, dim=1), strict=True))

    def preconditioner(self, documents, queries, batching):
        sides = []
        for examples in (queries, documents):
            data, config, batches = self._job(examples, batching)
            sides.append(GradientProcessor(projection_dim=16))
            collector = AutocorrelationCollector(
                model=self.model.base_model, processor=sides[-1], data=data, path=str(config.partial_run_path)
            )
            CollectorComputer(
                self.model, data, collector=collector, batches=batches, cfg=config
            ).run_with_collector_hooks()
        self.model.zero_grad()
        query, value = sides
        share = compute_lambda(query.hessians_eigen, value.hessians_eigen, 1000)
        mixed = {name: share * query.hessians[name] + (1 - share) * value.hessians[name] for name in self.modules}
        return DensePreconditioner.from_processor(
            GradientProcessor(hessians=mixed), power=-0.5, device=self.model.device
        )

    def reduce(self, gradients, preconditioner=None):
        gradients = preconditioner.apply(gradients) if preconditioner else gradients
        return normalize_and_aggregate_grads(gradients, self.modules, True, self.model.device, "mean")

    def score(self, documents, vectors, batching, preconditioner, after_batch):
        """[documents, benchmarks], in one pass. `after_batch` gets the rows of each finished batch."""
        device = self.model.device
        writer = InMemorySequenceScoreWriter(len(documents), len(vectors))

        def write(rows, *scores, **options):
            writer(rows, *scores, **options)
            after_batch(rows)

        split = preconditioner and _make_split_hessian(preconditioner.h_inv, self.modules, device, torch.float32)
        stacked = {name: torch.cat([vector[name] for vector in vectors]) for name in self.modules}
        scorer = Scorer(stacked, self.modules, write, device, torch.float32, unit_normalize=True, index_transform=split)
        self._collect(documents, batching, scorer)
        return writer.scores


class _QuerySum:
    """Takes a scorer's place, and adds up the whole gradients."""

    streaming = False

    def __init__(self):
        self.sums = {}

    def __call__(self, rows, gradients):
        for name, own in gradients.items():
            self.sums[name] = self.sums.get(name, 0) + _materialized(own).sum(0, keepdim=True, dtype=torch.float32)


class _TimedScorer(Scorer):
    seconds = 0

    def accumulate(self, name, gradient):
        start = time.perf_counter()
        super().accumulate(name, gradient)
        self.seconds += time.perf_counter() - start


class Ekfac(Bergson):
    """With no projection."""

    def __init__(self, model, folder, modules):
        super().__init__(model, folder, 0, modules)

    def fit(self, documents, batching):
        data, config, batches = self._job(documents, batching)
        self.factors, hessian = config.partial_run_path, HessianConfig("kfac", ev_correction=True)
        own = {"target_modules": set(self.modules), "attention_cfgs": {}, "batches": batches, "path": str(self.factors)}
        fit_factored_hessians(self.model, data, config, hessian, **own, do_eigendecomposition=True)
        self.model.zero_grad()

    def query_sum(self, queries, batching):
        self._collect(queries, batching, total := _QuerySum())
        return total.sums

    def inverted(self, sums, damping):
        """The query sets' gradients times the inverse curvature."""
        inversion = InversionConfig(damping_factor=damping)
        factors = FactoredPreconditioner.from_path(self.factors, inversion_cfg=inversion, ev_correction=True)
        found = factors.apply({name: torch.cat([own[name] for own in sums]) for name in self.modules})
        return {name: values.to(self.model.dtype) for name, values in found.items()}

    def dots(self, documents, variants, batching):
        """[documents, variants x query sets], and the seconds that went into the products with the queries."""
        stacked = {name: torch.cat([own.pop(name) for own in variants]) for name in self.modules}
        writer = InMemorySequenceScoreWriter(len(documents), len(stacked[self.modules[0]]))
        scorer = _TimedScorer(stacked, self.modules, writer, self.model.device, self.model.dtype)
        self._collect(documents, batching, scorer)
        return writer.scores, scorer.seconds
