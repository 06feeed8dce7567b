"""What kind of text fills a map's top bins, against the corpus. This describes bins, and never selects them.

The four proxies are open stand-ins for LIWC's summaries, and are not LIWC.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath
from urllib.parse import urlsplit

import numpy as np
from scipy import stats

from capprov.analysis.maps import Array, Bins, Row, values_at
from capprov.schemas.analysis import FORMAT_CLUSTERS

_WORD = re.compile(r"[^\W\d_]+(?:'[^\W\d_]+)?")
_CLITICS = {"m": "am", "re": "are", "ve": "have", "ll": "will", "d": "would"}
_IRREGULAR = {"can't": "can", "won't": "will", "shan't": "shall", "ain't": "is", "cannot": "can"}

_CLOSED_CLASSES = {
    "i": "i me my mine myself",
    "we": "we us our ours ourselves",
    "you": "you your yours yourself yourselves",
    "third": "he him his himself she her hers herself they them their theirs themselves",
    "impersonal": "it its itself this that these those who whom whose which what someone anyone everyone somebody "
    "anybody everybody something anything everything",
    "article": "a an the",
    "preposition": "about above across after against along among around at before behind below beneath beside between "
    "beyond by despite down during except for from in inside into near of off on onto out outside over through "
    "throughout to toward towards under until up upon via with within without",
    "auxiliary": "am is are was were be been being have has had having do does did will would shall should can could "
    "may might must",
    "conjunction": "and but or nor so yet because although though while whereas if unless since when whether as",
    "adverb": "very really just too quite rather so also even still already almost only here there now then again "
    "ever soon actually basically",
    "negation": "no not never none nobody nothing neither nowhere",
    "tentative": "maybe perhaps possibly probably guess seem seems seemed might unsure somewhat apparently",
    "differentiation": "but except without unless whereas however instead although else rather than",
    "mental_state": "think thinks thought thinking believe believes believed belief know knows knew knowing want wants "
    "wanted feel feels felt feeling feelings hope hopes hoped wish wishes wished wonder wonders wondered understand "
    "understands understood realize realized realise realised remember remembers remembered forget forgot imagine "
    "imagined expect expects expected intend intends intended decide decides decided suppose doubt suspect guess "
    "assume assumed pretend pretended worry worried prefer prefers",
}
EMPATH_COMPOSITES = {
    "dialogue": ("speaking", "listen", "communication", "messaging"),
    "social": ("friends", "family", "children", "party", "meeting", "help", "trust", "politeness", "sympathy"),
    "positive": ("positive_emotion", "joy", "love", "affection", "cheerfulness", "optimism", "contentment"),
    "negative": ("negative_emotion", "sadness", "anger", "fear", "disgust", "shame", "nervousness"),
    "motion": ("movement",),
}


@cache
def _classes() -> dict[str, set[str]]:
    """Each word's classes. A word counts once in a composite, however many of its categories list it."""
    from empath import Empath

    categories = Empath().cats  # read from the package's own file
    words = {name: text.split() for name, text in _CLOSED_CLASSES.items()}
    words |= {name: [word for part in parts for word in categories[part]] for name, parts in EMPATH_COMPOSITES.items()}
    words["affect"] = words["positive"] + words["negative"]
    classes = defaultdict(set)
    for name, members in words.items():
        for word in members:
            classes[word].add(name)
    return dict(classes)


def _parts(word: str) -> list[str]:
    """`don't` counts as `do` and `not`, and `we're` as `we` and `are`."""
    if word.endswith("n't") or word in _IRREGULAR:
        return [_IRREGULAR.get(word, word[:-3]), "not"]
    stem, _, clitic = word.partition("'")
    return [stem, _CLITICS[clitic]] if clitic in _CLITICS else [stem]


def lexical_features(text: str) -> dict[str, float]:
    """The number of words, and every other feature per 1,000 words."""
    words, classes = Counter(_WORD.findall(text.lower().replace("’", "'"))), _classes()
    n: Counter[str] = Counter()
    for word, times in words.items():
        for part in _parts(word):
            for name in classes.get(part, ()):
                n[name] += times
    pronouns = n["i"] + n["we"] + n["you"] + n["third"] + n["impersonal"]
    narrative = pronouns + n["auxiliary"] + n["conjunction"] + n["adverb"] + n["negation"]
    counts = {
        "first_person": n["i"] + n["we"],
        "second_person": n["you"],
        "third_person": n["third"],
        "mental_state": n["mental_state"],
        "dialogue": n["dialogue"],
        "social": n["social"],
        "affect": n["affect"],
        "analytic": n["article"] + n["preposition"] - narrative,
        "clout": n["we"] + n["you"] + n["social"] - n["i"] - n["negation"] - n["tentative"],
        "authentic": n["i"] + n["third"] + n["mental_state"] + n["differentiation"] - n["negative"] - n["motion"],
        "tone": n["positive"] - n["negative"],
    }
    return {"words": words.total()} | {name: 1000 * count / max(words.total(), 1) for name, count in counts.items()}


_CLUSTER_OF = {format: cluster for cluster, formats in FORMAT_CLUSTERS.items() for format in formats}
_CUES_KEPT = 10


@dataclass(frozen=True)
class Document:
    bin_id: int
    text: str
    url: str | None = None
    source: str | None = None


def url_host(url: str | None) -> str | None:
    try:
        host = urlsplit(url if "//" in url else f"//{url}").hostname if url else None
    except ValueError:
        return None
    return host.removeprefix("www.") if host else None


def source_name(file: str, dolma3: bool = False) -> str:
    """The file's folder. Dolma3 has one for each topic and quality band, as in `common_crawl-games-0019`."""
    folder = PurePosixPath(file).parent.name
    return folder.partition("-")[0] if dolma3 else folder


class LexicalSample:
    """Features of a stratified sample. The baseline weights each bin by its documents in the corpus."""

    def __init__(self, documents: Iterable[Document], bins: Bins, corpus_counts: Array) -> None:
        self.bins, self.features = bins, list(lexical_features(""))
        self.counts = np.zeros(len(bins), int)
        sums, squares = np.zeros((2, len(bins), len(self.features)))
        self._cues: dict[str, Counter[tuple[int, str]]] = {
            cue: Counter() for cue in ("format_cluster", "source", "host")
        }
        for document in documents:
            at, values = document.bin_id - 1, np.array(list(lexical_features(document.text).values()))
            self.counts[at] += 1
            sums[at] += values
            squares[at] += values**2
            found = (_CLUSTER_OF.get(bins.formats[at]), document.source, url_host(document.url))
            for seen, value in zip(self._cues.values(), found, strict=True):
                if value:
                    seen[at, value] += 1
        sizes = np.maximum(self.counts, 1)[:, None]
        self.means = sums / sizes
        self.shares = corpus_counts * (self.counts > 0) / corpus_counts[self.counts > 0].sum()
        self.baseline = self.shares @ self.means
        variance = self.shares @ (squares / sizes) - self.baseline**2
        self.spread = np.sqrt(np.where(variance > 1e-9, variance, np.nan))

    def bin_rows(self) -> list[Row]:
        columns = {"doc_count": self.counts, **dict(zip(self.features, self.means.T, strict=True))}
        return [row for row in self.bins.rows(columns) if row["doc_count"]]

    def profile(self, top: Array) -> list[Row]:
        """Each feature's z over the bins that `top` marks. Its interval takes those bins as a sample."""
        means = self.means[top & (self.counts > 0)]
        z, count = (means - self.baseline) / self.spread, len(means)
        margin = stats.t.ppf(0.975, count - 1) * z.std(0, ddof=1) / np.sqrt(count) if count > 1 else np.nan
        columns = {
            "top_mean": means.mean(0),
            "baseline": self.baseline,
            "zscore": z.mean(0),
            "low": z.mean(0) - margin,
            "high": z.mean(0) + margin,
        }
        return [{"feature": feature, **values_at(columns, at)} for at, feature in enumerate(self.features)]

    def cues(self, top: Array) -> list[Row]:
        """Every format cluster, and the commonest sources and hosts of the top bins."""
        top_weights = top * (self.counts > 0) / (top & (self.counts > 0)).sum()
        rows = []
        for cue, seen in self._cues.items():
            shares: dict[str, Array] = {}
            for (at, value), count in seen.items():
                share = count / self.counts[at] * np.array([top_weights[at], self.shares[at]])
                shares[value] = shares.get(value, 0) + share
            for value in sorted(shares, key=lambda value: (-shares[value][0], value))[:_CUES_KEPT]:
                in_top, in_corpus = shares[value].tolist()
                if in_top or cue == "format_cluster":
                    rows.append({"cue": cue, "value": value, "top_share": in_top, "corpus_share": in_corpus})
        return rows
