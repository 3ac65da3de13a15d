"""Terms stand for clusters: their statistics have the same sums of products."""

import numpy as np
import pytest

from simstudy.engines.sem.model.packing import pack
from simstudy.engines.sem.observed.classes import reduce
from simstudy.engines.sem.observed.score_terms import WEIGHT, cluster_terms


@pytest.mark.parametrize(
    ("p", "by_size", "terms"),
    [
        (3, {1: 9}, 9),
        (3, {1: 50}, 10),
        (3, {1: 50, 2: 7, 4: 40}, 10 + 7 + 16),
        (20, {1: 600}, 600),
        (20, {1: 700, 2: 500}, 231 + 500),
    ],
)
def test_terms_have_the_products_of_their_clusters(p, by_size, terms):
    rng = np.random.default_rng(1)
    sizes = rng.permutation(np.repeat(list(by_size), list(by_size.values())))
    bounds = np.r_[0, np.cumsum(sizes)]
    values = rng.normal(size=(p, bounds[-1]))
    clusters = reduce(values, np.arange(p), bounds, bounds[[0, -1]])
    found = cluster_terms(clusters, np.zeros((1, p)))
    columns = found.values.reshape(found.height, -1)
    assert np.count_nonzero(columns[0]) == terms

    d = clusters.mean
    each = np.c_[np.ones(len(d)), d, pack(d[:, :, None] * d[:, None]), clusters.scatter]
    for size in by_size:
        own, wanted = columns[WEIGHT:, columns[0] == size], each[sizes == size]
        np.testing.assert_allclose(own @ own.T, wanted.T @ wanted, atol=1e-7)
