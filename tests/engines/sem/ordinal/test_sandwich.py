"""The products that the errors and tests of a least-squares fit are made of."""

import numpy as np
import pytest

from simstudy.engines.sem.objectives.sandwich import Weighted, products_of


@pytest.mark.parametrize("share", [0.0, 0.1, 1.0])
def test_skipping_zero_slopes_gives_the_dense_products(share):
    rng = np.random.default_rng(1)
    influence = rng.normal(size=(3, 37, 50))
    covariance = influence @ influence.swapaxes(1, 2)
    slopes = rng.normal(size=(3, 37, 6)) * (rng.random((3, 37, 6)) < share)
    weights = rng.random((3, 37)) * (np.arange(37) > 4)
    found = products_of([Weighted(slopes.swapaxes(1, 2), weights, covariance)], sparse=True)
    across = np.einsum("rsp,rs,rst->rpt", slopes, weights, covariance)
    np.testing.assert_allclose(found.with_statistics[0], across, atol=1e-10)
    np.testing.assert_allclose(found.meat, across @ (weights[..., None] * slopes), atol=1e-10)
    information = np.einsum("rsp,rs,rsq->rpq", slopes, weights, slopes)
    np.testing.assert_allclose(found.information, information, atol=1e-10)
