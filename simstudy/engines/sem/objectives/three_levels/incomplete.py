"""The deviance of one data set of three levels with missing values, and its derivatives.

The step from rows to a cluster in `fiml` repeats from clusters to a site. On the way back, each
cluster takes the site's posterior mean out of its residuals, and its covariance C into account.
Derivation: docs/methods/sem.md, "Three levels with missing values".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.packing import copies, pack, packed_products, square, unpack
from simstudy.engines.sem.objectives.missing import fiml
from simstudy.engines.sem.objectives.missing.cluster_hessian import traces, within_change
from simstudy.engines.sem.observed.patterns import Cells
from simstudy.engines.sem.observed.sites import SitePatterns
from simstudy.numerics.compiled import kernel

MEMORY = 1_000_000  # entries of the clusters' operators to hold at once


class Level(NamedTuple):
    """M, N and H of one level's units, their residuals u, and the C of the effects above them."""

    m: Floats
    n: Floats
    precision: Floats
    residual: Floats
    above: Floats

    def take(self, own: slice) -> "Level":
        return Level(*(array[own] for array in self))

    @property
    def gradient(self) -> Floats:
        """Each unit's dF by its level's covariances."""
        return self.precision - self.precision @ self.above @ self.precision - _outer(self.residual)


class State(NamedTuple):
    deviance: float
    doomed: bool
    precisions: Floats  # P of each pattern
    residual: Floats  # the mean r of each cell
    clusters: Level
    sites: Level


def _times(matrices: Floats, vectors: Floats) -> Floats:
    return (matrices @ vectors[..., None])[..., 0]


def _outer(vectors: Floats) -> Floats:
    return vectors[:, :, None] * vectors[:, None]


@np.errstate(all="ignore")
def state_at(data: SitePatterns, moments: Moments) -> State | None:
    """Return the state at one fit's moments, or None outside the likelihood's domain."""
    mean, (within, between, top) = moments
    lent = np.diag(data.lent)
    lower = fiml.state_at(data.clusters, Moments(mean, (within, between + lent)))
    if lower is None or not np.isfinite(top).all():
        return None
    cells, post = data.clusters.cells, lower.posterior
    summed = np.add.reduceat(post.precision, data.bounds[:-1])
    pull = np.add.reduceat(post.h, data.bounds[:-1])
    growth = np.eye(len(mean)) + (top - lent) @ summed
    roots = np.linalg.eigvals(growth).real
    if not roots.min() > 0:
        return None
    n = np.asarray(np.linalg.inv(growth), float)
    m = n @ (top - lent)
    effect = _times(m, pull)
    sites = Level(m, n, summed @ n, _times(n.mT, pull), np.zeros_like(m))
    deviance = lower.deviance + np.log(roots).sum() - np.vdot(pull, effect)

    effect, above = (np.repeat(x, np.diff(data.bounds), axis=0) for x in (effect, m))
    clusters = Level(post.m, post.n, post.precision, post.h - _times(post.precision, effect), above)
    shift = np.repeat(_times(post.n, effect), np.diff(cells.bounds), axis=0)
    residual = post.r - _times(lower.precisions[cells.pattern], shift)
    doomed = lower.doomed or roots.min() * fiml.DOOMED < 1
    return State(deviance, doomed, lower.precisions, residual, clusters, sites)


def _cell_terms(data: SitePatterns, state: State) -> tuple[Floats, Floats, Floats]:
    """Return each cell's sums of P, of P V P for the effects' covariance V, and of r r'."""
    cells, clusters = data.clusters.cells, state.clusters
    precision = state.precisions[cells.pattern]
    count = cells.rows[:, None, None]
    spread = clusters.m + clusters.n @ clusters.above @ clusters.n.mT
    shared = precision @ np.repeat(spread, np.diff(cells.bounds), axis=0) @ precision
    squares = precision @ unpack(data.clusters.scatter, len(data.lent)) @ precision
    return count * precision, count * shared, squares + count * _outer(state.residual)


def site_scores(data: SitePatterns, state: State) -> Floats:
    """Return each site's d log L over the packed moments."""
    whole, shared, squares = _cell_terms(data, state)
    first = data.bounds[:-1]
    within = np.add.reduceat(whole - shared - squares, data.clusters.cells.bounds[first])
    levels = within, np.add.reduceat(state.clusters.gradient, first), state.sites.gradient
    weights = -0.5 * copies(len(data.lent))
    return np.hstack([*(weights * pack(own) for own in levels), state.sites.residual])


def derivatives(data: SitePatterns, state: State, exact: bool) -> tuple[Floats, Floats]:
    """Return each level's G and dF / d mu side by side, and the Hessian over the packed moments."""
    cells, p = data.clusters.cells, len(data.lent)
    pairs = len(copies(p))
    whole, shared, squares = _cell_terms(data, state)
    by_level = whole - shared - squares, state.clusters.gradient, state.sites.gradient
    gradient = np.column_stack(
        [*(own.sum(axis=0) for own in by_level), -2 * state.sites.residual.sum(axis=0)]
    )
    hessian = np.zeros((3 * pairs + p, 3 * pairs + p))
    weights = 2 * squares + 2 * shared - whole if exact else whole - 2 * shared
    hessian[:pairs, :pairs] = traces(state.precisions[cells.pattern], weights)

    step = max(1, MEMORY // (pairs**2 * int(np.diff(data.bounds).max())))
    for k in range(0, len(data.bounds) - 1, step):
        edges = data.bounds[k : k + step + 1]
        bounds = cells.bounds[edges[0] : edges[-1] + 1]
        own = slice(bounds[0], bounds[-1])
        change = _within_changes(cells, edges[0], edges[-1], state.precisions, square(p))
        pull = np.add.reduceat(
            whole[own] @ _acting_on(state.residual[own]), bounds[:-1] - bounds[0]
        )
        clusters = state.clusters.take(slice(edges[0], edges[-1]))
        _add_units(clusters, change, pull, exact, hessian)
        change, pull = (
            np.add.reduceat(x, edges[:-1] - edges[0]) for x in _passed_on(clusters, change, pull)
        )
        sites = state.sites.take(slice(k, k + step))
        _add_units(sites, change, pull, exact, hessian)
        hessian[-p:, :-p] += 2 * exact * _pull_passed_on(sites, pull).sum(axis=0)
    hessian[:-p, -p:] = hessian[-p:, :-p].T
    hessian[-p:, -p:] = 2 * state.sites.precision.sum(axis=0)
    return gradient, hessian


def _acting_on(vectors: Floats) -> Floats:
    """Return the matrices (units, p, pairs) that take a packed Y to Y times each vector."""
    p = vectors.shape[1]
    out = np.zeros((len(vectors), p, len(copies(p))))
    out[:, np.arange(p)[:, None], square(p)] = vectors[:, None]
    return out


def _add_units(units: Level, change: Floats, pull: Floats, exact: bool, hessian: Floats) -> None:
    """Add one level's terms. `change` and `pull` take the moments below it to D and to t."""
    m, n, h, residual, above = units
    below = slice(change.shape[2])
    own = slice(below.stop, below.stop + change.shape[1])
    signed = (-1.0 if exact else 1.0) * copies(m.shape[1])[:, None]

    def summed(left: Floats, right: Floats) -> Floats:
        return left.reshape(-1, left.shape[2]).T @ right.reshape(-1, right.shape[2])

    weighted = signed * change
    hessian[below, below] += summed(weighted, packed_products(m + 2 * n @ above @ n.mT, m) @ change)
    cross = summed(weighted, packed_products(n, n - 2 * n @ above @ h))
    hessian[own, own] += signed * packed_products(h - 2 * h @ above @ h, h).sum(axis=0)
    if exact:
        z = _acting_on(residual)
        hessian[below, below] -= 2 * summed(pull, m @ pull)
        cross += 2 * summed(pull, n @ z)
        hessian[own, own] += 2 * summed(z, h @ z)
    hessian[below, own] += cross
    hessian[own, below] += cross.T


def _pull_passed_on(units: Level, pull: Floats) -> Floats:
    return np.concatenate([units.n.mT @ pull, units.precision @ _acting_on(units.residual)], axis=2)


def _passed_on(units: Level, change: Floats, pull: Floats) -> tuple[Floats, Floats]:
    """Return what units add to the `change` and the `pull` of the level above."""
    turned = np.ascontiguousarray(units.n.mT)
    parts = (
        packed_products(turned, turned) @ change,
        packed_products(units.precision, units.precision),
    )
    return np.concatenate(parts, axis=2), _pull_passed_on(units, pull)


@kernel
def _within_changes(cells: Cells, first: int, last: int, precisions: Floats, place: Ints) -> Floats:
    pairs = len(place) * (len(place) + 1) // 2
    out = np.empty((last - first, pairs, pairs))
    for j in range(first, last):
        own = within_change(cells, j, precisions, place)
        for i in range(pairs):
            for k in range(pairs):
                out[j - first, i, k] = own[i, k]
    return out
