"""Stacks of small matrices against numpy and scipy."""

import numpy as np
import pytest
from scipy import stats

from simstudy.numerics.compiled import kernel
from simstudy.numerics.simd.stacked import invert_each, normal_densities


@kernel
def densities_and_inverses(matrices, x, densities, logarithms):
    normal_densities(matrices, x, densities)
    invert_each(matrices, logarithms)


@pytest.mark.parametrize(("n", "count"), [(1, 4), (3, 8), (5, 19)])
def test_a_matrix_that_is_not_definite_spoils_only_its_own_results(n, count):
    rng = np.random.default_rng(1)
    roots, x = rng.normal(size=(count, n, n + 2)), rng.normal(size=(n, count))
    matrices = roots @ roots.mT
    matrices[0] *= -1
    matrices[1, 0, 0] = np.inf
    stack, (densities, logarithms) = matrices.T.copy(), np.empty((2, count))
    densities_and_inverses(stack, x, densities, logarithms)
    assert np.isnan(densities[:2]).all()
    assert not np.isfinite(logarithms[:2]).any()
    wanted = [stats.multivariate_normal.logpdf(x[:, i], cov=matrices[i]) for i in range(2, count)]
    np.testing.assert_allclose(densities[2:] - n * np.log(2 * np.pi) / 2, wanted, rtol=1e-11)
    np.testing.assert_allclose(logarithms[2:], np.linalg.slogdet(matrices[2:])[1], rtol=1e-11)
    np.testing.assert_allclose(stack.T[2:], np.linalg.inv(matrices[2:]), rtol=1e-9)
