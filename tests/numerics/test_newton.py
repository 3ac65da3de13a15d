"""The optimiser on functions whose ends are known."""

import numpy as np
import pytest
from scipy.optimize import lsq_linear

from simstudy.numerics.optimise.newton import minimise
from simstudy.numerics.optimise.query import End


def solve(function, starts, lower=(-np.inf, -np.inf), **options):
    """`function(x, y)` returns its value, gradient and Hessian."""

    def objective(query):
        for f in query.active:
            query.value[f], query.gradient[f], hessian = function(*query.point[f])
            values, vectors = np.linalg.eigh(hessian)
            query.hessian[f] = hessian if query.exact[f] else (vectors * abs(values)) @ vectors.T

    starts = np.array(starts, float)
    return minimise(objective, starts, np.array(lower, float), np.ones(len(starts)), **options)


def rosenbrock(x, y):
    gap = y - x * x
    hessian = [[2 - 400 * gap + 800 * x * x, -400 * x], [-400 * x, 200]]
    return (1 - x) ** 2 + 100 * gap**2, [2 * (x - 1) - 400 * x * gap, 200 * gap], np.array(hessian)


def test_curved_valley_and_covariance():
    found = solve(rosenbrock, [[-1.2, 1], [3, -3]])
    assert (found.end == End.minimum).all()
    np.testing.assert_allclose(found.theta, 1, atol=1e-4)
    np.testing.assert_allclose(
        found.covariance[0], 2 * np.linalg.inv(rosenbrock(1, 1)[2]), rtol=1e-3
    )


def test_batch_mates_change_nothing():
    together = solve(rosenbrock, [[3, -3], [-1.2, 1]])
    assert (together.theta[1] == solve(rosenbrock, [[-1.2, 1]]).theta[0]).all()


def test_bound_holds_and_releases():
    found = solve(rosenbrock, [[3, 3]], lower=(1.5, -np.inf))
    assert (found.end[0], found.theta[0, 0], found.covariance[0, 0, 0]) == (End.minimum, 1.5, 0)
    assert found.theta[0, 1] == pytest.approx(2.25)
    np.testing.assert_allclose(solve(rosenbrock, [[0, 0]], lower=(0, 0)).theta, 1, atol=1e-4)


def test_saddle_is_left():
    def saddle(x, y):
        return x * x - y * y + y**4, [2 * x, 4 * y**3 - 2 * y], np.diag([2, 12 * y * y - 2])

    found = solve(saddle, [[1, 0]])
    assert found.end[0] == End.minimum
    assert abs(found.theta[0, 1]) == pytest.approx(0.5**0.5, abs=1e-5)


def test_flat_floor_is_no_minimum():
    def product(x, y):
        gap = x * y - 1
        return (
            gap**2,
            [2 * gap * y, 2 * gap * x],
            2 * np.array([[y * y, x * y + gap], [x * y + gap, x * x]]),
        )

    found = solve(product, [[2, 3], [0.3, 1], [1, 1]])
    assert (found.end == End.flat).all()
    assert np.isnan(found.covariance).all()


def test_small_steps_towards_infinity_are_no_minimum():
    def slope(x, y):
        return x * x + np.exp(-y), [2 * x, -np.exp(-y)], np.diag([2, np.exp(-y)])

    assert solve(slope, [[1, 0]]).end[0] != End.minimum


def test_limit_and_infeasible_start():
    found = solve(rosenbrock, [[-1.2, 1]], max_iterations=2)
    assert (found.end[0], found.iterations[0]) == (End.limit, 2)
    assert solve(lambda x, y: (np.nan, [0, 0], np.eye(2)), [[0, 0]]).end[0] == End.infeasible


def minimise_quadratics(hessians, centres, lower=-np.inf, upper=np.inf):
    def objective(query):
        fits = query.active
        gaps = query.point[fits] - centres[fits]
        query.gradient[fits] = (hessians[fits] @ gaps[..., None])[..., 0]
        query.value[fits] = np.vecdot(query.gradient[fits], gaps) / 2
        query.hessian[fits] = hessians[fits]

    count, q = centres.shape
    return minimise(objective, 0 * centres, np.full(q, lower), np.full(count, 100.0), upper=upper)


@pytest.mark.parametrize("q", [3, 8, 9, 47, 48])
def test_a_hessian_that_is_singular_but_for_rounding_is_no_minimum(q):
    rng = np.random.default_rng(q)
    roots = rng.normal(size=(1000 // q, q - 1, q))
    found = minimise_quadratics(roots.mT @ roots, rng.normal(size=(len(roots), q)))
    assert not (found.end == End.minimum).any()
    assert (found.end == End.flat).mean() > 0.8


@pytest.mark.parametrize("q", [1, 7, 8, 9, 47, 48])
def test_bounded_quadratics_beside_a_broken_one(q):
    rng = np.random.default_rng(q)
    roots, centres = rng.normal(size=(11, 2 * q + 2, q)), rng.normal(size=(11, q))
    hessians = roots.mT @ roots
    hessians[0] = np.nan
    found = minimise_quadratics(hessians, centres, -0.5, 0.8)
    assert found.end.tolist() == [End.infeasible] + [End.minimum] * 10
    for f in range(1, 11):
        exact = lsq_linear(roots[f], roots[f] @ centres[f], (-0.5, 0.8), "bvls")
        np.testing.assert_allclose(found.theta[f], exact.x, atol=1e-5)
        inside, expected = np.ix_(*[exact.active_mask == 0] * 2), np.zeros((q, q))
        expected[inside] = 2 * np.linalg.inv(hessians[f][inside])
        np.testing.assert_allclose(found.covariance[f], expected, atol=1e-10)
