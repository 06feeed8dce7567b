"""Which cheap scorer should `capprov select` use where only a sample has gradients?

    python -m benchmarks mixture.selection [--root DIR] [--split choosing] [--seeds N] [--json]

Each scorer keeps as many single pages as a mixture of `run.py` has, and the same small models train on them. The
figures are the gain on the target and the cost in general loss, against the natural mixture.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from benchmarks.mixture.rivals import Groups
from benchmarks.mixture.run import Trials, run_from_command_line
from benchmarks.retraining.truth import PAGES_IN_A_MIXTURE
from capprov.exports.selection import with_word_scores
from capprov.files.words import words_of

SAMPLE = 2304
"""As many as a study draws by default."""


def fitted_to_sample(texts, scores):
    """A ridge regression of a sample's scores on the words that each text has, weighted by their rarity."""
    words = words_of(texts, with_signs=True)
    places = np.arange(len(texts)).repeat(np.diff(words.offsets)), np.unique(words.hashes, return_inverse=True)[1]
    has = sparse.csr_array((np.ones(len(words.hashes)), places)).sign()
    features = has.multiply(np.log(len(texts) / (has.sum(0) + 1)))
    features = sparse.csr_array(features.multiply(1 / sparse.linalg.norm(features, axis=1)[:, None]))
    sample = np.random.default_rng(0).permutation(len(texts))[:SAMPLE]
    return features @ lsqr(features[sample], scores[sample] - scores[sample].mean(), damp=1)[0]


def measure(options):
    trials = Trials(options)
    pages, pipeline = trials.world.corpus, with_word_scores(trials.pipeline)
    pipeline.run("word_scores")
    texts, singles = trials.world.tokenizer.batch_decode([page["ids"] for page in pages]), Groups(np.arange(len(pages)))

    def scores(table, target):
        own = pipeline.table(table).to_pandas().query("benchmark == @target").set_index("doc_id").score
        return own.reindex([page["id"] for page in pages], fill_value=0).to_numpy()

    def top(own):
        return singles, np.isin(np.arange(len(pages)), np.argsort(-own)[:PAGES_IN_A_MIXTURE]).astype(float)

    scorers = {
        "words": lambda target: scores("word_scores", target),
        "fitted to a sample's gradients": lambda target: fitted_to_sample(texts, scores("document_scores", target)),
        "gradients of all pages": lambda target: scores("document_scores", target),
    }
    found = trials.outcomes({(one, name): top(own(one)) for one in trials.targets for name, own in scorers.items()})

    def figures(targets):
        means = {name: np.mean([found[one, name] for one in targets], 0).round(3).tolist() for name in scorers}
        return {name: {"cost": cost, "gain": gain} for name, (cost, gain) in means.items()}

    return {"mean": figures(trials.targets)} | {target: figures([target]) for target in trials.targets}


if __name__ == "__main__":
    run_from_command_line(measure, __doc__)
