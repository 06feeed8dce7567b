"""The compact index, against the vectors that it stands for."""

import pytest
import torch

from capprov.attribution.index import compacted, document_bytes, index_vectors, is_kept
from capprov.attribution.passes import read_parts, write_part


def read_back(folder, stored, like):
    write_part(folder, torch.arange(len(stored)), stored)
    rows, vectors = (torch.cat(side) for side in zip(*index_vectors(read_parts(folder), like), strict=True))
    assert rows.tolist() == list(range(len(stored)))
    return vectors


@pytest.mark.parametrize("shape", [(1, 16_001), (4, 91 * 32**2), (3, 170_003), (4, 2**19)])
def test_products_are_right_on_average_in_at_most_64_kb(tmp_path, shape):
    torch.manual_seed(0)
    query = torch.randn(shape)
    cosines = torch.linspace(-0.3, 0.3, 7)[:, None, None]
    sizes = torch.linspace(0.1, 3, shape[1])  # as between layers that differ in length
    vectors = (cosines * query + torch.randn(7, *shape)) * sizes
    vectors[3] = 0
    stored = compacted(vectors)
    assert stored[0].nbytes == document_bytes(query.numel()) <= 64_000
    found, expected = ((one * query).mean((1, 2)) for one in (read_back(tmp_path, stored, query), vectors))
    assert found.tolist() == pytest.approx(expected.tolist(), abs=8 / min(query.numel(), 240_000) ** 0.5)
    assert found[3] == 0


@pytest.mark.parametrize("shape", [(2, 8000), (4, 50_000)])
def test_whole_vectors_are_read_as_they_are(tmp_path, shape):
    """Small ones are still stored so, and earlier releases stored all so."""
    vectors = torch.randn(3, *shape)
    assert (compacted(vectors) is vectors) == (shape == (2, 8000))
    assert torch.equal(read_back(tmp_path, vectors, vectors[0]), vectors)


def test_it_is_kept_by_default_only_while_it_is_small():
    assert [is_kept(None, count, 400_000) for count in (50_000, 100_000)] == [True, False]
    assert is_kept(True, 1e9, 400_000) and not is_kept(False, 1, 400_000)
