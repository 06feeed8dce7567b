"""Tables of the unlearning stages. Intervals are at 95%, and null means that a value could not be measured."""

import pyarrow as pa

from capprov.schemas import BENCHMARK, DOC_ID, QUERY_ID, TOPIC, column, count, interval, real, table, text

RUN = text("run", "The run's partition key.")
EXPERIMENT = text("experiment", "One of the six experiments.")
TARGET = text(
    "target",
    "A topic's slug, `topic/format`, or `guide:` and then a topic, `top<size>` or `all`. "
    "Null controls are `all`, `all:2` and so on.",
)
CONDITION = text("condition", "How documents were chosen within the target: `random`, `top` or `bottom`.")
SEED = count("seed", "Of the random sets, the adapter and the batches.")
GUIDE = text("guide", "The benchmark whose scores chose the topics or documents, if one did.")
TOPICS = column("topics", pa.list_(pa.string()), "The topics that the forget set is confined to; empty for all.")
GROUP_SIZE = count("group_size", "Topics in the group.")
FORGET_DOCS = count("forget_docs", "Documents in the forget set.")
LABELS = [EXPERIMENT, TARGET, CONDITION, SEED]
STEP = count("step", "Optimiser steps taken.")
STEPS = count("steps", "Optimiser steps in the run.")
STOP_REASON = text(
    "stop_reason",
    "`forget_perplexity`, `guard` or `max_steps`; with no result, `too_few_documents`, `diverged`, `zero_gradient`.",
)
SUBSET = text("subset", "The subject or subtask; null for the whole benchmark.")
ACCURACY = real("accuracy", "The benchmark's own metric.")
LOSS = real("loss", "The mean negative log-likelihood of a gold answer.")
GAMMA = real("gamma", "(unlearned - baseline) / baseline, so negative is damage.")
GAMMA_NET = real("gamma_net", "Gamma minus that of the seed's first null control that lists none of the run's topics.")
BEFORE_AND_AFTER = [real("baseline", "Accuracy before unlearning."), real("unlearned", "Accuracy at the last step.")]
MEASURES = [
    real("forget_perplexity", "On a fixed sample of the forget set."),
    real("retain_perplexity", "On a fixed sample of the retain set."),
    real("learning_rate", "The rate of the latest step."),
    real("guard_accuracy", "On the guard's questions."),
]

PLAN = table(
    RUN,
    *LABELS,
    GUIDE,
    TOPICS,
    FORGET_DOCS,
    count("forget_tokens", "Their tokens, up to `max_tokens` each."),
    count("retain_docs", "Documents in the retain set, from which each epoch draws."),
    text("digest", "Of both sets' ids, topics and texts, and nothing else."),
)
SETS = table(RUN, text("role", "`forget` or `retain`."), DOC_ID, TOPIC)
TEXTS_FILE = "texts.parquet"
TEXTS = table(
    DOC_ID,
    column("text", pa.large_string(), "The document's text."),
    column("input_ids", pa.large_list(pa.uint32()), "Its tokens, if it brings its own."),
    column("labels", pa.large_list(pa.int64()), "Those tokens, with -100 for any that carry no loss."),
)
"""Beside a plan: every document of its sets, once."""

HELD_OUT_ITEMS = table(
    BENCHMARK, QUERY_ID, text("question", "What is asked."), text("answer", "The gold answer."), SUBSET
)
BASELINE = table(BENCHMARK, SUBSET, count("items", "Items evaluated."), ACCURACY, LOSS)
RUNS = table(
    RUN,
    STEPS,
    STOP_REASON,
    real("shuffled_perplexity", "The base model's, on the token-shuffled forget sample: the level to reach."),
    real("forget_perplexity_before", "At step 0."),
    real("forget_perplexity", "At the last check."),
    real("retain_perplexity_before", "At step 0."),
    real("retain_perplexity", "At the last check."),
)
ADAPTER_FOLDER = "adapter"
CHECKS = table(STEP, *MEASURES)
ACCURACIES = table(STEP, *BASELINE)

_MEAN = [
    count("seeds", "Seeds that gave a result."),
    real("gamma", "The mean over them."),
    real("gamma_net", "The mean, net of the null control, over those whose control gave a result too."),
    real("gamma_net_sd", "Its standard deviation between seeds."),
]

VERDICTS = table(
    BENCHMARK,
    text("verdict", "`confirmed`, `not_confirmed` or `cannot_tell`."),
    text(
        "reason",
        "Why it cannot tell: `no_region`, `not_forgotten`, `no_accuracy`, `no_result`, `few_controls`, `no_ability`, "
        "`weak_run` or `noisy`.",
    ),
    text("experiment", "`single_topic`, or the guided experiment that stands in where no named region was forgotten."),
    text("target", "The topic or `topic/format` that was forgotten; null for a guided experiment."),
    real("baseline", "Accuracy before unlearning."),
    real("lost", "Accuracy points lost by forgetting the target, or the top documents."),
    count("controls", "Sets that it is compared with: other topics and its null controls, or the random arm's."),
    real("controls_lost", "Their mean loss, in points."),
    column("control_losses", pa.list_(pa.float64()), "Each one's."),
    *interval("The lower end of the difference: at 90% for a region, so that it matches the test, else at 95%."),
    real("p_value", "One-sided. For a guided experiment, its `q_value`."),
)

OUTCOMES = {
    "unlearning_outcomes": table(
        *LABELS,
        BENCHMARK,
        *BEFORE_AND_AFTER,
        GAMMA,
        GAMMA_NET,
        STEPS,
        STOP_REASON,
        real("baseline_loss", "The mean negative log-likelihood of a gold answer, before."),
        real("unlearned_loss", "The same at the last step."),
        GUIDE,
        TOPICS,
        FORGET_DOCS,
        RUN,
    ),
    "unlearning_matrix": table(
        TARGET,
        BENCHMARK,
        *_MEAN,
        real("outlier_z", "A whole topic's gamma_net, standardised among those forgotten singly. It needs three."),
    ),
    "unlearning_curves": table(*LABELS, BENCHMARK, STEP, ACCURACY, GAMMA, LOSS, RUN),
    "unlearning_perplexities": table(*LABELS, STEP, *MEASURES, RUN),
    "unlearning_selectivity": table(
        EXPERIMENT,
        TARGET,
        CONDITION,
        GUIDE,
        BENCHMARK,
        *_MEAN,
        real("others_gamma_net", "The mean gamma_net of the other benchmarks and probes."),
        real("selectivity", "That minus this benchmark's: positive where it lost more than the others."),
    ),
    "unlearning_scaling": table(EXPERIMENT, GUIDE, CONDITION, GROUP_SIZE, TOPICS, FORGET_DOCS, BENCHMARK, *_MEAN),
    "unlearning_paired_tests": table(
        EXPERIMENT,
        BENCHMARK,
        text("against", "The arm that `top` is compared with."),
        count("pairs", "Pairs of runs with the same target and seed."),
        count("targets", "Different targets among them."),
        real("median", "Of the extra damage that `top` did, in accuracy points."),
        *interval(),
        real("d_z", "The differences' mean over their standard deviation."),
        real("wilcoxon_p", "One-sided, over the pairs. Too small where a target's seeds have an effect in common."),
        real("wilcoxon_q", "After Benjamini-Hochberg over all rows."),
        real("t_p", "One-sided, over the targets' means. Too small for nested groups."),
        real("t_q", "After Benjamini-Hochberg over all rows."),
        real("mean", "Of the targets' mean extra damage."),
        *interval("The lower end of its interval, over forget sets.", "mean_"),
        real("p_value", "One-sided, over forget sets. It needs two topics, or two seeds of the random arm."),
        real("q_value", "After Benjamini-Hochberg over all rows."),
    ),
    "unlearning_subtasks": table(*LABELS, BENCHMARK, SUBSET, *BEFORE_AND_AFTER, GAMMA, GAMMA_NET),
    "unlearning_pooled": table(
        BENCHMARK,
        TARGET,
        count("subtasks", "Subsets that have a gamma."),
        count("replicates", "Subtasks times seeds."),
        real("gamma_net", "The mean over replicates."),
        *interval(),
        count("harmed", "Replicates below zero."),
        count("helped", "Replicates above zero."),
        real("sign_p", "The two-sided sign test. Like `low` and `high`, it takes replicates as independent."),
        real("jackknife_low", "The lowest mean with one subtask left out."),
        real("jackknife_high", "The highest."),
        real("zscore", "The mean, standardised across the forgotten topics."),
        *interval("The lower end of the interval over seeds and subtasks. It needs two seeds.", "noise_"),
        real("p_value", "The two-sided test that goes with it."),
        real("q_value", "After Benjamini-Hochberg over the forgotten topics."),
    ),
    "unlearning_agreement": table(
        BENCHMARK,
        count("topics", "Topics that have both a marginal z and a single-topic outcome."),
        real("spearman", "The rank correlation of marginal z and damage."),
        real("p_value", "Two-sided, by permutation."),
    ),
}
