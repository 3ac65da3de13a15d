"""The factors, inverses and products inside kernels, in each layout, against numpy."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from simstudy.numerics.compiled import kernel
from simstudy.numerics.linalg import dense, lapack
from simstudy.numerics.simd import lanes, padded
from simstudy.numerics.simd.gauss_jordan import invert_block
from simstudy.numerics.simd.lanes import WIDTH


def definite(n):
    root = np.random.default_rng(n).normal(size=(n, 2 * n + 2))
    return root @ root.T


def in_whole_cells(matrix):
    return np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % WIDTH)])


@kernel
def invert_every_way(flat, large, wide, root, from_root, side):
    n = len(large)
    is_definite = lapack.factor_large(root)
    dense.invert_cholesky(root, from_root)
    dense.solve_cholesky(root, side)
    logarithms = (
        invert_block(flat, 0, n, n, 0.0),
        lapack.invert_large(large),
        invert_block(wide.ravel(), 0, n, wide.shape[1], 0.0, True),
    )
    return is_definite, logarithms


def inverted(a):
    n = len(a)
    flat, large, wide, root = a.flatten(), np.triu(a), in_whole_cells(a), np.tril(a)
    from_root, side = np.empty((n, n)), np.ones(n)
    verdicts = invert_every_way(flat, large, wide, root, from_root, side)
    return *verdicts, (flat.reshape(n, n), large, wide[:, :n], from_root), side


@pytest.mark.parametrize("n", [1, 5, WIDTH, lapack.LEAST + 3])
def test_every_layout_gives_the_inverse_and_the_determinant(n):
    a = definite(n)
    is_definite, logarithms, inverses, side = inverted(a)
    assert is_definite
    np.testing.assert_allclose(logarithms, np.linalg.slogdet(a)[1], rtol=1e-12)
    np.testing.assert_array_equal(inverses[0], inverses[2])  # padded or not
    np.testing.assert_allclose(side, np.linalg.solve(a, np.ones(n)), rtol=1e-10)
    for inverse in inverses:
        np.testing.assert_allclose(inverse @ a, np.eye(n), atol=1e-12)


@pytest.mark.parametrize("n", [3, lapack.LEAST + 3])
@pytest.mark.parametrize("entry", [-1.0, np.nan])
def test_every_layout_notices_a_matrix_that_is_not_definite(n, entry):
    a = definite(n)
    a[1, 1] = entry
    is_definite, logarithms, _, _ = inverted(a)
    assert not is_definite
    assert np.isnan(logarithms).all()


@kernel
def sums(x, y, n):
    a, b = x[:n], y[:n]
    return padded.dot(a, b), padded.long_dot(a, b), padded.dot_from(x, 1, y, 2, n), padded.sum_of(a)


@pytest.mark.parametrize("n", [0, 3, WIDTH, 45, 64])
def test_sums_of_any_length_read_nothing_beyond_it(n):
    x, y = np.random.default_rng(n).normal(size=(2, n + 3 * WIDTH))
    x[n + 1 :] = y[n + 2 :] = np.nan
    expected = x[:n] @ y[:n], x[:n] @ y[:n], x[1 : n + 1] @ y[2 : n + 2], x[:n].sum()
    np.testing.assert_allclose(sums(x, y, n), expected, rtol=1e-12)


@kernel
def product(a, b):
    out = lanes.unfilled_numbers(len(a) * b.shape[1]).reshape(len(a), b.shape[1])
    lanes.clear(out)
    padded.add_matrix_product(out, -2.0, a, b)
    return out


@pytest.mark.parametrize("shape", [(1, 1, 1), (11, 5, 13)])
def test_a_product_fills_a_cleared_matrix_that_starts_a_cache_line(shape):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=shape[:2]), in_whole_cells(rng.normal(size=shape[1:]))
    out = product(a, b)
    np.testing.assert_allclose(out, -2 * a @ b, atol=1e-13)
    assert out.ctypes.data % (8 * WIDTH) == 0


def test_a_processor_with_few_registers_gets_the_same_product():
    script = f"""
from {__name__} import definite, in_whole_cells, padded, product
print(padded.ROWS, product(definite(11), in_whole_cells(definite(11))).tobytes().hex())
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        env=os.environ | {"NUMBA_CPU_NAME": "generic"},
        cwd=Path(__file__).parents[1],
        text=True,
    )
    rows, numbers = printed.split()
    assert rows == "4"
    found = np.frombuffer(bytes.fromhex(numbers)).reshape(11, -1)
    np.testing.assert_allclose(found[:, :11], -2 * definite(11) @ definite(11), atol=1e-10)
