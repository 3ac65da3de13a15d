"""The vector type of kernels, and the sums of rows that are built on it, against numpy."""

import numpy as np
import pytest

from simstudy.numerics.compiled import kernel
from simstudy.numerics.simd import lanes, rows
from simstudy.numerics.simd.gauss_jordan import invert_lanes
from simstudy.numerics.simd.lanes import WIDTH, read, write
from simstudy.numerics.simd.transposing import to_rows


@kernel
def arithmetic(given, out):
    x, y = read(given, 0), read(given, 1)
    write(out, 0, (x + y) * (2 - x) / y)
    write(out, 1, lanes.sqrt(x))
    write(out, 2, lanes.log(lanes.magnitude(x)))
    write(out, 3, lanes.multiply_add(3.0, x, y))


@kernel
def inverses(flat, n, out, logs):
    chosen = np.empty(WIDTH, np.int64)
    a = lanes.matrix(n, n)
    for first in range(0, len(flat), WIDTH):
        count = lanes.take(first, len(flat), chosen)
        lanes.load(flat, chosen, a)
        write(logs[first:], 0, invert_lanes(a, n))
        to_rows(a, chosen, n * n, out, False)
    return count


@kernel
def row_sums(w, size):
    rows.put(w, 0, 2.0, 2, -3.0, 3)
    rows.add(w, 0, 0.5, 4)
    rows.put(w, 1, 4.0, 2)
    rows.add(w, 1, 1.0, 1, 2.0, 5)
    rows.add_products(w, 8, 2, 5, 3, size)


def test_each_lane_has_its_own_arithmetic_at_any_address():
    given = np.random.default_rng(0).normal(size=2 * WIDTH + 1)[1:]
    (x, y), out = given.reshape(2, WIDTH), np.empty((4, WIDTH))
    arithmetic(given, out)
    with np.errstate(invalid="ignore"):
        expected = [(x + y) * (2 - x) / y, np.sqrt(x), np.log(abs(x)), 3 * x + y]
    np.testing.assert_allclose(out, expected, rtol=1e-14)
    assert 0 < np.isnan(out[1]).sum() < WIDTH


def test_an_indefinite_matrix_spoils_only_its_own_inverse():
    roots = np.random.default_rng(1).normal(size=(11, 4, 9))
    matrices = roots @ roots.mT
    matrices[3, 2, 2] = -1.0
    out, logs, good = np.empty((11, 16)), np.empty(2 * WIDTH), np.arange(11) != 3
    assert inverses(matrices.reshape(11, 16), 4, out, logs) == 11 - WIDTH
    np.testing.assert_allclose(out.reshape(11, 4, 4)[good], np.linalg.inv(matrices[good]))
    np.testing.assert_allclose(logs[:11][good], np.linalg.slogdet(matrices[good])[1])
    assert np.isnan(logs[3])


@pytest.mark.parametrize("size", [1, 8, 13, 21])
def test_rows_are_combined_and_multiplied(size):
    w = lanes.aligned(8 + size + WIDTH, -(-size // WIDTH)).reshape(8 + size + WIDTH, -1)
    w[:] = old = np.random.default_rng(size).normal(size=w.shape)
    row_sums(w, size)
    np.testing.assert_allclose(w[0], 2 * old[2] - 3 * old[3] + 0.5 * old[4])
    np.testing.assert_allclose(w[1], 8 * old[2] + 2 * old[5])
    expected = old[8 : 8 + size, :size] + (old[2:5].T @ old[5:8])[:size, :size]
    np.testing.assert_allclose(np.tril(w[8 : 8 + size, :size]), np.tril(expected))
