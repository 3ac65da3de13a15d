"""The compiled building blocks against numpy."""

import numpy as np
import pytest

from simstudy.core import Streams
from simstudy.numerics.optimise.newton import minimise
from simstudy.numerics.optimise.query import End
from simstudy.sampling.ziggurat import add_normal, standard_normal, uniform


def test_normal_numbers_are_numpys_to_the_bit():
    ours, theirs = (np.random.Generator(np.random.SFC64(7)) for _ in range(2))
    for shape in ((3, 700_000), (5,), (999,)):
        drawn = standard_normal(ours, shape)
        np.testing.assert_array_equal(drawn, theirs.standard_normal(shape))
        assert ours.integers(2**20, dtype=np.uint32) == theirs.integers(2**20, dtype=np.uint32)
        assert drawn.size < 1000 or np.abs(drawn).max() > 4  # the tail was among them


@pytest.mark.parametrize("has_generators", [False, True])
def test_a_batch_draws_what_each_of_its_streams_would(has_generators):
    ours, theirs = Streams.seeded("abcd"), list(Streams.seeded("abcd"))
    counts = np.array([3, 0, 100_000, 700])
    if has_generators:
        list(ours)

    def each(method):
        return np.concatenate([method(*pair) for pair in zip(theirs, counts, strict=True)])

    out = np.full(counts.sum(), np.nan)
    add_normal(ours, counts, out, 0.3, centre=2.0)
    wanted = 2 + 0.3 * each(np.random.Generator.standard_normal)
    np.testing.assert_array_equal(uniform(ours, counts), each(np.random.Generator.random))
    add_normal(ours, counts, out, 1.7)
    np.testing.assert_array_equal(out, wanted + 1.7 * each(np.random.Generator.standard_normal))
    assert [own.random() for own in ours] == [own.random() for own in theirs]


@pytest.mark.parametrize("q", [3, 70])
def test_a_quadratic_has_its_minimum_and_twice_its_inverse_hessian(q):
    rng = np.random.default_rng(q)
    half, centre = rng.normal(size=(q, 2 * q)), rng.normal(size=q)
    hessian = half @ half.T

    def objective(query):
        query.gradient[0], query.hessian[0] = hessian @ (query.point[0] - centre), hessian
        query.value[0] = query.gradient[0] @ (query.point[0] - centre) / 2

    found = minimise(objective, np.zeros((1, q)), np.full(q, -np.inf), np.array([100.0]))
    assert found.end[0] == End.minimum
    np.testing.assert_allclose(found.theta[0], centre, atol=1e-9)
    np.testing.assert_allclose(found.covariance[0], 2 * np.linalg.inv(hessian), atol=1e-12)
