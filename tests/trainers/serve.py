"""Runs a trainer's own loader on a mixture, and saves how often it serves each token.

    python serve.py FORMAT MIXTURE MODEL SEQUENCE_LENGTH SEQUENCES OUT

It runs in the trainer's environment, which has no capprov.
"""

import json
import os
import sys
from types import SimpleNamespace

import numpy as np

SEQUENCES_IN_A_BATCH = 4


def olmo_core(mixture, model, length, count):
    from olmo_core.data import NumpyDataLoaderConfig, NumpyFSLDatasetConfig, TokenizerConfig
    from olmo_core.data.source_mixture import SourceMixtureDatasetConfig, SourceMixtureList

    batch = SEQUENCES_IN_A_BATCH * length
    sources = SourceMixtureDatasetConfig(
        SourceMixtureList.from_yaml(mixture), count * length, batch, render_tables=False
    )
    tokenizer = TokenizerConfig(vocab_size=vocabulary_size(model), eos_token_id=0, pad_token_id=1)
    dataset = NumpyFSLDatasetConfig.from_src_mix(sources, tokenizer=tokenizer, sequence_length=length, work_dir="cache")
    loader = NumpyDataLoaderConfig(global_batch_size=batch, seed=0, work_dir="cache").build(dataset.build())
    loader.reshuffle(1)
    return [row.numpy() for rows in loader for row in rows["input_ids"]]


def megatron(mixture, model, length, count):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list

    with open(mixture) as file:
        blend = get_blend_from_list(file.read().split())
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=length,
        blend_per_split=[blend, None, None],  # as --train-data-path sets it
        tokenizer=SimpleNamespace(eod=0, vocab_size=vocabulary_size(model), unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    train, _, _ = BlendedMegatronDatasetBuilder(GPTDataset, [count, None, None], lambda: True, config).build()
    return [train[at]["tokens"].numpy() for at in range(count)]


def levanter(mixture, model, length, count):
    import draccus
    import haliax
    import jax
    import yaml
    from levanter.data.text.datasets import LmDataConfig
    from levanter.schedule import BatchSchedule

    with open(mixture) as file:
        keys = yaml.safe_load(file) | {"tokenizer": model, "cache_dir": os.path.abspath("cache")}
    config, position = draccus.decode(LmDataConfig, keys), haliax.Axis("position", length)
    dataset = config.train_set(position, BatchSchedule(SEQUENCES_IN_A_BATCH), key=jax.random.PRNGKey(0))
    return [np.asarray(one.tokens.array) for one in dataset.as_sync_dataset().get_batch(range(count))]


def vocabulary_size(model):
    with open(f"{model}/config.json") as file:
        return json.load(file)["vocab_size"]


if __name__ == "__main__":
    format, mixture, model, length, count, out = sys.argv[1:]
    loader = {"olmo-core": olmo_core, "megatron": megatron, "levanter": levanter}[format]
    served = np.concatenate(loader(mixture, model, int(length), int(count)))
    np.save(out, np.bincount(served, minlength=vocabulary_size(model)))
