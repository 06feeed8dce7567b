"""The census of a corpus: the words of a bounded sample of each bin, and how often each bin has some of them.

Signs count as words, since they are much of what sets mathematics and code apart.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from capprov.corpus.documents import Documents
from capprov.corpus.rendering import Renderer
from capprov.corpus.writing import TableWriter, pieces_of
from capprov.files.words import SIGN, terms_of, words_of
from capprov.schemas.corpus import CORPUS_MANIFEST
from capprov.study.draws import priorities

CENSUS_TOKENS = 200_000_000
"""In all bins together. A stored word takes at most four bytes."""
_LONGEST_TEXT = 200_000  # in characters
PIECE_DOCUMENTS, _TALLIED_DOCUMENTS = 64, 2048
_SAMPLED_WORDS = 20_000
_ADDED_COUNT, _SOFT_CAP = 5, 10
_WORDS = pa.schema({"bin_id": pa.int32(), "text_hash": pa.uint64(), "words": pa.list_(pa.uint32())})


def census_shares(tokens: NDArray, most: int = CENSUS_TOKENS) -> NDArray:
    """The share of each bin's documents to count. Small bins are whole, and the others get equal parts of the rest.

    Shares are powers of two, so that a few more files seldom change them.
    """
    ordered = np.sort(tokens)
    quotas = (most - (ordered.cumsum() - ordered)) / np.arange(len(ordered), 0, -1)
    quota = quotas[ordered > quotas][:1].min(initial=np.inf)
    return 2 ** np.floor(np.log2(np.minimum(quota / tokens.clip(1), 1)))


def chosen_documents(manifest: Path, seed: int, shares: NDArray) -> pa.Table:
    """Each bin's share of a file of `corpus_manifest`: those first in priority, since a scan keeps their texts."""
    pieces = []
    for piece in (piece.filter(piece["bin_id"].is_valid()) for piece in pieces_of(manifest)):
        places = priorities(piece["doc_id"], str(seed)) / 2**64
        pieces.append(piece.filter(places <= shares[piece["bin_id"].to_numpy() - 1]))
    return pa.Table.from_batches(pieces, CORPUS_MANIFEST)


def write_words(chosen: pa.Table, chunks: Iterable[Documents], renderer: Renderer, out: Path) -> int:
    """Keeps each document's words in order, so that a later benchmark's items can be found. Gives their number."""
    positions = {doc_id: at for at, doc_id in enumerate(chosen["doc_id"].to_pylist())}
    labels, total = chosen.select(["bin_id", "text_hash"]).combine_chunks(), 0
    with TableWriter(out, _WORDS, "lz4") as writer:
        for found in chunks:
            texts = zip(found.ids.to_pylist(), renderer.for_labels(found).texts.to_pylist(), strict=True)
            wanted = [(positions[doc_id], text[:_LONGEST_TEXT]) for doc_id, text in texts if doc_id in positions]
            for start in range(0, len(wanted), PIECE_DOCUMENTS):
                rows, own = map(list, zip(*wanted[start : start + PIECE_DOCUMENTS], strict=True))
                words = words_of(own, with_signs=True)
                lists = pa.ListArray.from_arrays(words.offsets.astype(np.int32), words.hashes)
                writer.write(labels.take(rows).to_pydict() | {"words": lists})
                total += len(words.hashes)
    return total


def tally(
    files: Iterable[Path], terms: NDArray, bins: int, holds_item: Callable[[NDArray], object]
) -> tuple[dict[str, NDArray], int]:
    """Counts the sorted `terms` in the files of `write_words`, leaving out the documents that hold a test item.

    Gives the parts of a sparse [bins, terms] with each bin's `words` and `left_out_words`, and how many were left out.
    """
    counts, left_out = sparse.csr_array((bins, len(terms)), dtype=np.int64), 0
    documents, (totals, left_out_words) = _distinct_documents(files), np.zeros((2, bins), np.int64)
    while piece := list(islice(documents, _TALLIED_DOCUMENTS)):
        places = [np.zeros((2, 0), np.int32)]
        for row, words in piece:
            if holds_item(words[words & SIGN == 0]):
                left_out += 1
                left_out_words[row] += len(words)
                continue
            own = np.sort(terms_of(words))  # sorted keys are found several times as fast
            columns = np.searchsorted(terms, own).clip(max=len(terms) - 1)
            places.append(np.array(np.broadcast_arrays(row, columns[terms[columns] == own]), np.int32))
            totals[row] += len(words)
        cells = np.concatenate(places, axis=1)
        counts += sparse.csr_array((np.ones(cells.shape[1], np.int64), tuple(cells)), counts.shape)
    parts = {"data": counts.data, "indices": counts.indices, "indptr": counts.indptr}
    return parts | {"words": totals, "left_out_words": left_out_words}, left_out


def common_terms(files: Iterable[Path], words: int) -> NDArray:
    """The distinct terms of an even sample of the files' `words` words, sorted. They stand for general text."""
    step, passed, found = words // _SAMPLED_WORDS + 1, 0, [np.zeros(0, np.uint32)]
    for _, own in _distinct_documents(files):
        if (first := -passed % step) < len(own):
            found.append(terms_of(own)[first::step].copy())
        passed += len(own)
    return np.unique(np.concatenate(found))


def _distinct_documents(files: Iterable[Path]) -> Iterator[tuple[int, NDArray]]:
    """Yields the position of each distinct text's bin, and the text's words."""
    seen = set[int]()
    for piece in (piece for path in files for piece in pieces_of(path, rows=PIECE_DOCUMENTS)):
        words, offsets = piece["words"].values.to_numpy(), piece["words"].offsets.to_pylist()
        keys = zip(piece["bin_id"].to_pylist(), piece["text_hash"].to_pylist(), strict=True)
        for at, (bin_id, text_hash) in enumerate(keys):
            if text_hash not in seen:
                seen.add(text_hash)
                yield bin_id - 1, words[offsets[at] : offsets[at + 1]]


def target_terms(texts: Sequence[str]) -> tuple[NDArray, NDArray]:
    """The distinct terms of a benchmark's texts, sorted, and how often each occurs."""
    return np.unique(terms_of(words_of(texts, with_signs=True).hashes), return_counts=True)


def term_weights(occurrences: NDArray, counts: NDArray, words: float) -> NDArray:
    """How much commoner each term is in a target than in a corpus of so many words. No single term decides a rank."""
    ratios = occurrences / max(occurrences.sum(), 1) * words / (counts + _ADDED_COUNT)
    return np.log1p(ratios / _SOFT_CAP)


def word_scores(texts: Sequence[str], targets: Iterable[tuple[NDArray, NDArray]]) -> Iterator[NDArray]:
    """For each target's sorted terms and their weights: each text's mean weight for a word."""
    words = words_of([text[:_LONGEST_TEXT] for text in texts], with_signs=True)
    own = np.concatenate([terms_of(hashes) for hashes in np.split(words.hashes, words.offsets[1:-1])])
    owners = np.arange(len(texts)).repeat(sizes := np.diff(words.offsets))
    for terms, weights in targets:
        places = np.searchsorted(terms, own).clip(max=len(terms) - 1)
        yield np.bincount(owners, np.where(terms[places] == own, weights[places], 0), len(texts)) / sizes.clip(1)
