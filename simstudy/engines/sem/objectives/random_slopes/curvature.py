"""The Hessian of a deviance that has only an exact gradient.

Differences cost a gradient for each parameter. So a search begins with the outer product of the
clusters' scores, goes on with secant updates (BFGS), and takes differences once it has all but
arrived, or if it is slow. Only differences are passed off as exact, so they judge convergence.
See docs/methods/slopes.md, "The search".
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.numerics.compiled import helper_in_place, kernel
from simstudy.numerics.linalg import vectors
from simstudy.numerics.linalg.batched import diagonal, quadratic
from simstudy.numerics.linalg.dense import cholesky
from simstudy.numerics.optimise.query import Query

ARRIVED = 1e-8  # the fall of the deviance in a step, after which differences are taken
UNMOVED = 1e-6  # the squared distance, in standard errors, within which they still hold
ROUGHLY_UNMOVED = 0.05  # the same, on the way to a point that only starts another search
PATIENCE = 40  # evaluations, after which a search is slow
FORWARD, CENTRAL = 1e-6, 1e-4  # the steps, in standard errors
COLLINEAR = 1e-2  # a pivot, under which forward differences do not give five digits
UNIDENTIFIED = 1e-11  # the scores' sum of squares along an axis, relative to the diagonal
RIDGE = 0.2
READY, PRODUCT, DIFFERENCES = range(3)  # what a fit's Hessian needs

Gradients = Callable[[Ints, Floats], Floats]  # of data sets (F,), at points (F, K, q)
Products = Callable[[Ints, Floats], tuple[Floats, Ints]]  # see `stand_in`, and the clusters


class Memory(NamedTuple):
    """Each data set's last feasible evaluation."""

    evaluations: Ints  # how many there have been
    point: Floats
    gradient: Floats
    hessian: Floats
    differenced: Floats  # the point where differences were last taken, or NaN
    is_exact: Bools  # whether `hessian` holds those


class Curvature:
    def __init__(self, gradients: Gradients, products: Products, count: int, q: int) -> None:
        self.gradients = gradients
        self.products = products
        self.rough = False  # whether a Hessian may be old, and good to few digits
        self.memory = Memory(
            np.zeros(count, np.int64),
            np.zeros((count, q)),
            np.zeros((count, q)),
            np.zeros((count, q, q)),
            np.full((count, q), np.nan),
            np.zeros(count, bool),
        )

    def squared_length(self, sets: Ints, steps: Floats) -> Floats:
        """Measure steps in the standard errors that each parameter has, given the others."""
        curvature = np.abs(np.diagonal(self.memory.hessian, axis1=1, axis2=2)[sets])
        return (curvature * steps**2).sum(axis=1) / 2

    def answer(self, sets: Ints, query: Query) -> None:
        """Add the Hessians to a query that has its values and gradients."""
        needs = _advance(self.memory, sets, query, ROUGHLY_UNMOVED if self.rough else UNMOVED)
        hessian = self.memory.hessian
        if len(fits := query.active[needs == PRODUCT]):
            own = sets[fits]
            query.hessian[fits] = hessian[own] = self.stand_in(own, query.point[fits])
        if len(fits := query.active[needs == DIFFERENCES]):
            own = sets[fits]
            query.hessian[fits] = hessian[own] = self.differences(
                own, query.point[fits], query.gradient[fits]
            )

    def stand_in(self, sets: Ints, point: Floats) -> Floats:
        """Return half the scores' outer product, made definite.

        A ridge tempers its sampling error, unless many clusters show parameters to be collinear.
        A direction in which they have no scores is flat, and no search should move along it.
        """
        products, clusters = self.products(sets, point)
        q, unit = point.shape[1], _units(products)
        scale = unit[:, :, None] * unit[:, None]
        scaled = np.nan_to_num(products * scale)
        pivots = _least_pivots(scaled)
        tempered = (clusters < 3 * q) | (pivots > COLLINEAR)
        scaled[tempered] += RIDGE * np.eye(q)
        if (singular := ~tempered & (pivots < UNIDENTIFIED)).any():
            curvatures, axes = np.linalg.eigh(scaled[singular])
            flat = axes * (curvatures < UNIDENTIFIED)[:, None]
            scaled[singular] += flat @ flat.swapaxes(1, 2)
        return scaled / scale

    def differences(self, sets: Ints, point: Floats, gradient: Floats) -> Floats:
        """Return the exact Hessians, of data sets that have had a stand-in."""
        steps = FORWARD * _units(self.memory.hessian[sets])[:, :, None]
        ahead = self.gradients(sets, point[:, None] + steps * np.eye(point.shape[1]))
        hessian = (ahead - gradient[:, None]) / steps
        hessian = np.nan_to_num(hessian + hessian.swapaxes(1, 2)) / 2
        unit = _units(hessian)
        scaled = hessian * unit[:, :, None] * unit[:, None]
        if not self.rough and (again := _least_pivots(scaled) < COLLINEAR).any():
            better = self._along_axes(sets[again], point[again], scaled[again], unit[again])
            better = np.where(np.isfinite(better), better, hessian[again])
            hessian[again] = self._flattened(sets[again], point[again], better, unit[again])
            self.memory.is_exact[sets[again]] = False  # a small step may change a small curvature
        return hessian

    def _along_axes(self, sets: Ints, point: Floats, scaled: Floats, unit: Floats) -> Floats:
        """Take central differences along a rough Hessian's axes, the longer the flatter these are.

        The least curvature is then about as accurate as the greatest.
        """
        curvatures, axes = np.linalg.eigh(scaled)
        axes = axes.swapaxes(1, 2)
        lengths = CENTRAL / np.sqrt(np.abs(curvatures).clip(min=1e-6))[..., None]
        steps = lengths * axes * unit[:, None]
        ahead, behind = (self.gradients(sets, point[:, None] + own) for own in (steps, -steps))
        along = (ahead - behind) / 2 @ steps.swapaxes(1, 2)
        back = axes / unit[:, None] / lengths
        return back.swapaxes(1, 2) @ (along + along.swapaxes(1, 2)) @ back / 2

    def _flattened(self, sets: Ints, point: Floats, hessian: Floats, unit: Floats) -> Floats:
        """Take away the least curvature where no cluster has a score along its axis.

        The model is not identified there, and the error of differences must not hide that.
        """
        scale = unit[:, :, None] * unit[:, None]
        curvatures, axes = np.linalg.eigh(hessian * scale)
        fits, least = np.arange(len(sets)), np.abs(curvatures).argmin(axis=1)
        axis = axes[fits, :, least]
        flat = quadratic(axis, self.products(sets, point)[0] * scale) < UNIDENTIFIED
        removed = (flat * curvatures[fits, least])[:, None, None] * axis[:, :, None] * axis[:, None]
        return hessian - removed / scale


def _units(hessian: Floats) -> Floats:
    curvature = np.abs(diagonal(hessian))
    return np.where(curvature > 1e-100, curvature, 1.0) ** -0.5


@kernel
def _least_pivots(matrices: Floats) -> Floats:
    least = np.empty(len(matrices))
    for f in range(len(matrices)):
        least[f] = cholesky(matrices[f].copy())
    return least


@helper_in_place
def _update(hessian: Floats, step: Floats, change: Floats, expected: Floats) -> None:
    """Make BFGS's update, with Powell's damping, which keeps the matrix definite."""
    for k in range(len(step)):
        expected[k] = vectors.dot(hessian[k], step)
    was, found = vectors.dot(step, expected), vectors.dot(step, change)
    if not was > 1e-20:
        return
    if found < 0.2 * was:
        share = 0.8 * was / (was - found)
        vectors.rescale(change, share)
        vectors.add(change, 1 - share, expected)
        found = 0.2 * was
    vectors.rescale(change, found**-0.5)
    vectors.rescale(expected, was**-0.5)
    for k in range(len(step)):
        for m in range(len(step)):
            hessian[k, m] += change[k] * change[m] - expected[k] * expected[m]


@kernel
def _advance(memory: Memory, sets: Ints, query: Query, unmoved: float) -> Ints:
    """Answer the fits whose Hessian is kept or updated, and say what the others need."""
    q, needs = query.point.shape[1], np.full(len(query.active), READY)
    step, change, expected = np.empty(q), np.empty(q), np.empty(q)
    for i, f in enumerate(query.active):
        if not np.isfinite(query.value[f]):
            continue
        r, fall, moved = sets[f], 0.0, 0.0
        hessian = memory.hessian[r]
        for k in range(q):
            step[k] = query.point[f, k] - memory.point[r, k]
            change[k] = query.gradient[f, k] - memory.gradient[r, k]
            fall -= step[k] * memory.gradient[r, k] / 2
            moved += abs(hessian[k, k]) * (query.point[f, k] - memory.differenced[r, k]) ** 2 / 2
            memory.point[r, k], memory.gradient[r, k] = query.point[f, k], query.gradient[f, k]
        by_secants = memory.evaluations[r] < PATIENCE and np.isnan(moved)
        query.exact[f] &= memory.evaluations[r] > 0 and (abs(fall) < ARRIVED or not by_secants)
        if not query.exact[f]:
            if by_secants and memory.evaluations[r]:
                _update(hessian, step, change, expected)
            else:
                needs[i] = PRODUCT
        elif not (memory.is_exact[r] and moved < unmoved):
            needs[i] = DIFFERENCES
            vectors.assign(memory.differenced[r], 1.0, query.point[f])
        memory.is_exact[r] = query.exact[f]
        memory.evaluations[r] += 1
        for k in range(q):
            vectors.assign(query.hessian[f, k], 1.0, hessian[k])
    return needs
