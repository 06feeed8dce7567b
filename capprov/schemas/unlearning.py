"""Tables of the unlearning stages. Intervals are at 95%, and null means that a value could not be measured."""

import pyarrow as pa

from capprov.schemas import BENCHMARK, DOC_ID, QUERY_ID, TOPIC, column


def _real(name: str, description: str) -> pa.Field:
    return column(name, pa.float64(), description)


def _count(name: str, description: str) -> pa.Field:
    return column(name, pa.int64(), description)


def _text(name: str, description: str) -> pa.Field:
    return column(name, pa.string(), description)


RUN = _text("run", "The run's partition key.")
EXPERIMENT = _text("experiment", "One of the six experiments.")
TARGET = _text("target", "A topic's slug, `topic/format`, `all`, or `guide:` and then a topic, `top<size>` or `all`.")
CONDITION = _text("condition", "How documents were chosen within the target: `random`, `top` or `bottom`.")
SEED = _count("seed", "Of the random sets, the adapter and the batches.")
GUIDE = _text("guide", "The benchmark whose scores chose the topics or documents, if one did.")
TOPICS = column("topics", pa.list_(pa.string()), "The topics that the forget set is confined to; empty for all.")
FORGET_DOCS = _count("forget_docs", "Documents in the forget set.")
LABELS = [EXPERIMENT, TARGET, CONDITION, SEED]
STEP = _count("step", "Optimiser steps taken.")
STEPS = _count("steps", "Optimiser steps in the run.")
STOP_REASON = _text(
    "stop_reason",
    "`forget_perplexity`, `guard` or `max_steps`; with no result, `too_few_documents`, `diverged`, `zero_gradient`.",
)
SUBSET = _text("subset", "The subject or subtask; null for the whole benchmark.")
ACCURACY = _real("accuracy", "The benchmark's own metric.")
LOSS = _real("loss", "The mean negative log-likelihood of a gold answer.")
GAMMA = _real("gamma", "(unlearned - baseline) / baseline, so negative is damage.")
GAMMA_NET = _real("gamma_net", "Gamma minus that of the null control of the same seed.")
BEFORE_AND_AFTER = [_real("baseline", "Accuracy before unlearning."), _real("unlearned", "Accuracy at the last step.")]
INTERVAL = [_real("low", "The lower end of the interval."), _real("high", "Its upper end.")]
MEASURES = [
    _real("forget_perplexity", "On a fixed sample of the forget set."),
    _real("retain_perplexity", "On a fixed sample of the retain set."),
    _real("learning_rate", "The rate of the latest step."),
    _real("guard_accuracy", "On the guard's questions."),
]

PLAN = pa.schema(
    [
        RUN,
        *LABELS,
        GUIDE,
        TOPICS,
        FORGET_DOCS,
        _count("forget_tokens", "Their tokens, up to `max_tokens` each."),
        _count("retain_docs", "Documents in the retain set, from which each epoch draws."),
        _text("digest", "Of both sets' ids, topics and texts, and nothing else."),
    ]
)
SETS = pa.schema([RUN, _text("role", "`forget` or `retain`."), DOC_ID, TOPIC])
TEXTS_FILE = "texts.parquet"
TEXTS = pa.schema([DOC_ID, column("text", pa.large_string(), "The document's text.")])
"""Beside a plan: every document of its sets, once."""

HELD_OUT_ITEMS = pa.schema(
    [BENCHMARK, QUERY_ID, _text("question", "What is asked."), _text("answer", "The gold answer."), SUBSET]
)
BASELINE = pa.schema([BENCHMARK, SUBSET, _count("items", "Items evaluated."), ACCURACY, LOSS])
RUNS = pa.schema(
    [
        RUN,
        STEPS,
        STOP_REASON,
        _real("shuffled_perplexity", "The base model's, on the token-shuffled forget sample: the level to reach."),
        _real("forget_perplexity_before", "At step 0."),
        _real("forget_perplexity", "At the last check."),
        _real("retain_perplexity_before", "At step 0."),
        _real("retain_perplexity", "At the last check."),
    ]
)
CHECKS_FILE, ACCURACIES_FILE, ADAPTER_FOLDER = "checks.parquet", "accuracies.parquet", "adapter"
CHECKS = pa.schema([STEP, *MEASURES])
ACCURACIES = pa.schema([STEP, *BASELINE])

OUTCOMES = pa.schema(
    [
        *LABELS,
        BENCHMARK,
        *BEFORE_AND_AFTER,
        GAMMA,
        GAMMA_NET,
        STEPS,
        STOP_REASON,
        _real("baseline_loss", "The mean negative log-likelihood of a gold answer, before."),
        _real("unlearned_loss", "The same at the last step."),
        GUIDE,
        TOPICS,
        FORGET_DOCS,
        RUN,
    ]
)
_MEAN = [
    _count("seeds", "Seeds that gave a result."),
    _real("gamma", "The mean over them."),
    _real("gamma_net", "The mean, net of the null control, over those whose control gave a result too."),
    _real("gamma_net_sd", "Its standard deviation between seeds."),
]
MATRIX = pa.schema([TARGET, BENCHMARK, *_MEAN])
SELECTIVITY = pa.schema(
    [
        EXPERIMENT,
        TARGET,
        CONDITION,
        GUIDE,
        BENCHMARK,
        *_MEAN,
        _real("others_gamma_net", "The mean gamma_net of the other benchmarks and probes."),
        _real("selectivity", "That minus this benchmark's: positive where it lost more than the others."),
    ]
)
SCALING = pa.schema(
    [EXPERIMENT, GUIDE, CONDITION, _count("group_size", "Topics in the group."), TOPICS, FORGET_DOCS, BENCHMARK, *_MEAN]
)
CURVES = pa.schema([*LABELS, BENCHMARK, STEP, ACCURACY, GAMMA, LOSS, RUN])
PERPLEXITIES = pa.schema([*LABELS, STEP, *MEASURES, RUN])
PAIRED_TESTS = pa.schema(
    [
        EXPERIMENT,
        BENCHMARK,
        _text("against", "The arm that `top` is compared with."),
        _count("pairs", "Pairs of runs with the same target and seed."),
        _count("targets", "Different targets among them."),
        _real("median", "Of the extra damage that `top` did, in accuracy points."),
        *INTERVAL,
        _real("d_z", "The differences' mean over their standard deviation."),
        _real("wilcoxon_p", "One-sided, over the pairs."),
        _real("wilcoxon_q", "After Benjamini-Hochberg over all rows."),
        _real("t_p", "One-sided, over the targets' means."),
        _real("t_q", "After Benjamini-Hochberg over all rows."),
    ]
)
SUBTASKS = pa.schema([*LABELS, BENCHMARK, SUBSET, *BEFORE_AND_AFTER, GAMMA, GAMMA_NET])
POOLED = pa.schema(
    [
        BENCHMARK,
        TARGET,
        _count("subtasks", "Subsets that have a gamma."),
        _count("replicates", "Subtasks times seeds."),
        _real("gamma_net", "The mean over replicates."),
        *INTERVAL,
        _count("harmed", "Replicates below zero."),
        _count("helped", "Replicates above zero."),
        _real("sign_p", "The two-sided sign test."),
        _real("jackknife_low", "The lowest mean with one subtask left out."),
        _real("jackknife_high", "The highest."),
        _real("zscore", "The mean, standardised across the forgotten topics."),
    ]
)
AGREEMENT = pa.schema(
    [
        BENCHMARK,
        _count("topics", "Topics that have both a marginal z and a single-topic outcome."),
        _real("spearman", "The rank correlation of marginal z and damage."),
        _real("p_value", "Two-sided, by permutation."),
    ]
)
