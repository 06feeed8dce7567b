"""What kind of text fills a map's top bins, against the corpus. This describes bins, and never selects them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import urlsplit

import numpy as np
from scipy import stats

from capprov.analysis.lexicon import lexical_features
from capprov.analysis.maps import Array, Bins, Row, values_at
from capprov.schemas.analysis import FORMAT_CLUSTERS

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
