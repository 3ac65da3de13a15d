"""The saturated model's Hessian as an operator, for many items with few holes or none.

In a basis where W = I and B is diagonal, the Hessian of complete data is a sum over the items i of
z' C z, where z is row i of the changes (X, Y, m) of W, B and mu. Holes change it by a term of low
rank. So a product with it takes p^3 steps, where its factorisation takes p^6.
Derivation: docs/methods/sem.md, "Few holes".
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.packing import copies, square, triangle
from simstudy.numerics.linalg.batched import all_have_roots

MAX_STEPS = 60  # of conjugate gradients
TOGETHER = 36  # systems that are solved at once
SHARES = (0.5, 0.8, 0.25)  # of the complete information, that the rows' C are tried to exceed
MARGIN = 0.1  # the share that must be left of it after the holes' term


@cache
def _places(p: int) -> Ints:
    """Return the packed moment of each cell of (X, Y, m), side by side."""
    pairs = len(copies(p))
    return np.c_[square(p), pairs + square(p), 2 * pairs + np.arange(p)]


@cache
def _mirrors(p: int) -> tuple[Ints, Ints, Floats]:
    """Return the two cells of each packed moment, and 1/2 where they are one."""
    cells = np.arange(p * (2 * p + 1)).reshape(p, -1)
    first, second = (
        np.r_[cells[a, b], cells[a, p + b], cells[:, -1]]
        for a, b in (triangle(p), triangle(p)[::-1])
    )
    return first, second, np.where(first == second, 0.5, 1.0)


def folded(slopes: Floats) -> Floats:
    """Return slopes (k, p, 2p + 1) by the cells of (X, Y, m) as slopes by the packed moments."""
    count, p, width = slopes.shape
    first, second, share = _mirrors(p)
    flat = slopes.reshape(count, p * width)
    out = flat.take(first, axis=1)
    out += flat.take(second, axis=1)
    out *= share
    return out


class Spectrum(NamedTuple):
    """The classes of one data set, in the basis."""

    size: Floats  # n
    number: Floats  # c
    precisions: Floats  # (classes, p), the diagonal of A
    both: range  # the items that have both levels

    @property
    def expected(self) -> Floats:
        """Each class's c A, which is U in expectation."""
        return (self.number[:, None] * self.precisions)[:, None] * np.eye(self.precisions.shape[1])

    @property
    def free(self) -> Bools:
        """Mark the cells of (X, Y, m) that the saturated model has."""
        items = np.arange(self.precisions.shape[1])
        within, between = items < self.both.stop, items >= self.both.start
        return np.c_[np.outer(within, within), np.outer(between, between), items >= 0]

    def rows(self, weights: Floats, residuals: Floats) -> Floats:
        """Return each item's C, from each class's U and its root of n times the sum of r."""
        n, a = self.size, self.precisions.T
        p = len(a)
        x, y = slice(p), slice(p, 2 * p)
        flat = weights.reshape(len(n), -1)
        out = np.empty((p, 2 * p + 1, 2 * p + 1))
        out[:, x, x] = (a @ flat).reshape(p, p, p)
        out[:, x, y] = out[:, y, x] = (a * n @ flat).reshape(p, p, p)
        out[:, y, y] = (a * n**2 @ flat).reshape(p, p, p)
        out[:, -1, x] = out[:, x, -1] = 2 * a @ residuals
        out[:, -1, y] = out[:, y, -1] = 2 * a * n @ residuals
        out[:, -1, -1] = 2 * a @ (self.number * n)
        return out

    def inverse_blocks(self) -> tuple[Floats, Floats]:
        """Invert the expected Hessian of complete data: its diagonal, and what joins W and B."""
        n, a = self.size, self.precisions
        p = a.shape[1]
        cells, free = triangle(p), self.free
        ww, wb, bb = ((a.T * (self.number * n**k) @ a)[cells] * copies(p) for k in range(3))
        within, between = free[:, :p][cells], free[:, p:][cells]
        ww = np.where(within, ww, 1.0)
        bb = np.where(between, bb, 1.0)
        wb *= within & between
        determinant = ww * bb - wb**2
        means = 0.5 / ((self.number * n) @ a)
        return np.r_[
            within * bb / determinant, between * ww / determinant, means
        ], -wb / determinant


class Curvature:
    """A Hessian: the sum of z' C z over the `rows`, and of the `terms`' squares with `signs`."""

    def __init__(self, spectrum: Spectrum, rows: Floats, terms: Floats, signs: Floats) -> None:
        self.spectrum = spectrum
        self.rows = rows
        self.terms = terms
        self.signs = signs
        self._diagonal, self._across = spectrum.inverse_blocks()

    def times(self, changes: Floats) -> Floats:
        """Return the product with each row of packed `changes`."""
        cells = changes.take(_places(len(self.rows)), axis=1)
        slopes = np.empty_like(cells)
        np.matmul(cells.swapaxes(0, 1), self.rows, out=slopes.swapaxes(0, 1))
        out = folded(slopes)
        out += (changes @ self.terms.T * self.signs) @ self.terms
        return out

    def _scoring_steps(self, slopes: Floats) -> Floats:
        """Divide by the expected Hessian of complete data."""
        pairs = len(self._across)
        within, between = np.s_[:, :pairs], np.s_[:, pairs : 2 * pairs]
        out = slopes * self._diagonal
        out[within] += self._across * slopes[between]
        out[between] += self._across * slopes[within]
        return out

    def solved(self, slopes: Floats, tolerance: float) -> Floats:
        """Return H^-1 g for each row g by conjugate gradients, or NaN if they do not end.

        The `tolerance` is of the sum of all g' H^-1 g, relative.
        """
        out, left = np.zeros(slopes.shape), slopes.copy()
        direction = step = self._scoring_steps(left)
        length = np.vdot(left, step)
        enough = tolerance * length
        for _ in range(MAX_STEPS):
            if length <= enough:
                return out + step
            product = self.times(direction)
            if not (curvature := np.vdot(direction, product)) > 0:
                break
            out += length / curvature * direction
            left -= length / curvature * product
            step = self._scoring_steps(left)
            before, length = length, np.vdot(left, step)
            direction = step + length / before * direction
        return out * np.nan

    def inverse_form(self, slopes: Floats, tolerance: float) -> float:
        """Return the sum of g' H^-1 g over the rows g."""
        parts = np.split(slopes, range(TOGETHER, len(slopes), TOGETHER))
        return float(sum(np.vdot(part, self.solved(part, tolerance)) for part in parts))

    def is_surely_definite(self) -> bool:
        """Try to prove that H exceeds MARGIN times the expected Hessian of complete data.

        It does if the rows exceed a share of that, and the terms take less than the difference.
        """
        spectrum = self.spectrum
        complete = spectrum.rows(spectrum.expected, 0 * spectrum.precisions)
        taken = self._scoring_steps(self.terms) @ self.terms.T
        item, cell = np.nonzero(~spectrum.free)
        for share in SHARES:
            rest = self.rows - share * complete
            rest[item, cell] = rest[item, :, cell] = 0.0
            rest[item, cell, cell] = 1.0
            left = (share - MARGIN) * np.eye(len(taken)) - taken
            if all_have_roots(rest) and all_have_roots(left):
                return True
        return False
