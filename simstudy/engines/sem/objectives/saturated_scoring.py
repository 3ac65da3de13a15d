"""Fisher scoring for the saturated model of many items, with unequal sizes or missing values.

In a basis where W = I and B is diagonal, the information joins only W[i, k] and B[i, k]. A step
then takes p^3 operations for each cluster size, where one of Newton's takes p^6.
Derivation: docs/methods/sem.md, "The saturated model".
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.objectives.missing.fiml import DOOMED
from simstudy.engines.sem.objectives.missing.imputation import imputed
from simstudy.engines.sem.objectives.missing.pole import falls_to_pole
from simstudy.engines.sem.observed.classes import Classes
from simstudy.engines.sem.observed.holes import has_pole, imputable
from simstudy.engines.sem.observed.sample import Sample
from simstudy.numerics.optimise.query import End

MANY_ITEMS = 16  # with fewer, Newton's steps cost less
MAX_STEPS = 1000
TOLERANCE = 1e-11  # of the fall in the deviance that a step promises
MANY_WITH_HOLES = 14
NEAR_POLE = 30.0  # a precision of the clusters' means, at which imputing only crawls
NOISE = 1e-12  # of a deviance, relative


class Point(NamedTuple):
    """W = U diag(w) U' and B = U diag(d) U', with the mean that is best for them.

    An item of the within level only has d = 0, and one of the between level only w = 0 and d = 1.
    """

    deviance: float
    axes: Floats  # U
    both: range  # the items that have both levels
    sizes: Floats  # d
    mean: Floats
    precisions: Floats  # (classes, p), 1 / (w + n d), or 0 for no variance
    gradients: Floats  # (classes, p, p), dF / dV in the basis
    drift: float = 0.0  # the squared distance from the mean with which holes were imputed

    @property
    def within(self) -> Floats:
        """The diagonal w."""
        return np.where(np.arange(len(self.sizes)) < self.both.stop, 1.0, 0.0)

    @property
    def moments(self) -> Moments:
        return _moments(self.axes, self.both, self.sizes, self.mean)


class Scored(NamedTuple):
    """Where scoring ended: at a minimum, on the way to an unbounded one, or at its limit."""

    end: Ints
    deviance: Floats
    moments: Moments


def suits(sample: Sample) -> Bools:
    """Say where the data have two levels and many items, and any holes can be imputed."""
    layout, p = sample.layout, len(sample.layout.items)
    if layout.levels != 2 or layout.population_size or not layout.both:
        return np.zeros(len(sample), bool)
    return (sample.complete & (p >= MANY_ITEMS)) | (imputable(sample) & (p >= MANY_WITH_HOLES))


def score_saturated(sample: Sample, sets: Ints, semidefinite: bool) -> Scored:
    """Fit the saturated model to data sets that it `suits`."""
    out = Scored(np.empty(len(sets), np.int64), np.empty(len(sets)), sample.moments.take(sets))
    for f, r in enumerate(sets.tolist()):
        data = _Data(sample, r)
        within, between = (matrix[r] for matrix in sample.targets.covariances)
        start = data.point(np.eye(len(within)), sample.moments.mean[r], within, between)
        assert start is not None
        out.end[f], point = _descend(data, start, semidefinite)
        out.deviance[f] = point.deviance + sample.base[r]
        out.moments.put(np.array([f]), point.moments)
    return out


class _Data:
    """One data set. Its holes are imputed at each point, with the mean of the point before."""

    def __init__(self, sample: Sample, r: int) -> None:
        self.sample = sample
        self.sets = np.array([r])
        self.complete = bool(sample.complete[r])
        offsets, *arrays = sample.classes
        self.classes = Classes(offsets, *(own[offsets[r] : offsets[r + 1]] for own in arrays))
        self.has_pole = bool(has_pole(sample)[r])

    def point(self, axes: Floats, mean: Floats, within: Floats, between: Floats) -> Point | None:
        """Return the point whose W and B are given in the basis `axes`, if it is in the domain."""
        both = self.sample.layout.both
        try:
            turn, sizes = diagonalised(both, within, between)
        except np.linalg.LinAlgError:
            return None
        axes = axes @ turn
        if self.complete:
            return _point(self.classes, axes, both, sizes, 0.0)
        at = imputed(self.sample, self.sets, _moments(axes, both, sizes, mean))
        if np.isnan(at.rest[0]) or not (point := _point(at.classes, axes, both, sizes, at.rest[0])):
            return None
        shift = np.linalg.solve(axes, point.mean - mean)
        weights = (at.classes.number * at.classes.size) @ point.precisions
        return point._replace(drift=2 * float(weights @ shift**2))

    def falls_from(self, point: Point) -> bool:
        """Say whether the deviance is unbounded straight ahead, where imputing cannot follow."""
        data, direction = self.sample.patterns(self.sets[0]), point.axes[:, point.sizes.argmin()]
        return falls_to_pole(data, point.moments.take(0), point.both, direction)


def _descend(data: _Data, point: Point, semidefinite: bool) -> tuple[End, Point]:
    unit = np.diag(point.within)
    length = 1.0
    for _ in range(MAX_STEPS):
        within, between, promised = _step(data.classes, point, semidefinite)
        if promised + point.drift < TOLERANCE:
            return End.minimum, point
        noise = NOISE * abs(point.deviance)
        if promised > 100 * noise:  # else the deviance cannot tell a good length from a bad one
            length = min(1.0, 1.5 * length)
        while True:
            moved = unit + length * within, np.diag(point.sizes) + length * between
            trial = data.point(point.axes, point.mean, *moved)
            if (
                trial is not None
                and trial.deviance < point.deviance - 0.25 * length * promised + noise
                and trial.precisions.max() < 2 * point.precisions.max()  # leap over no maximum
            ):
                break
            length /= 2
            if length < 1e-8:
                return End.stalled, point
        point = trial
        if data.has_pole and point.precisions[-1].sum() > DOOMED:
            return End.unbounded, point
        if not (data.complete or data.has_pole) and point.precisions.max() > NEAR_POLE:
            return End.unbounded if data.falls_from(point) else End.limit, point
    return End.limit, point


def diagonalised(both: range, within: Floats, between: Floats) -> tuple[Floats, Floats]:
    """Return U and d. Of W and B only the cells count that the items' levels have."""
    x, v = both.start, both.stop
    root = np.zeros_like(within)
    root[:v, :v] = np.linalg.cholesky(within[:v, :v])
    if v < len(root):
        root[v:, v:] = np.linalg.cholesky(between[v:, v:])
    whiten = np.linalg.inv(root[x:, x:])
    white = whiten @ between[x:, x:] @ whiten.T
    across = white[: v - x, v - x :]  # the regression on the between-only items
    sizes = np.where(np.arange(len(root)) < v, 0.0, 1.0)
    sizes[x:v], rotation = np.linalg.eigh(white[: v - x, : v - x] - across @ across.T)
    root[x:v, v:] = root[x:v, x:v] @ across
    root[x:v, x:v] = root[x:v, x:v] @ rotation
    return root, sizes


def _moments(axes: Floats, both: range, sizes: Floats, mean: Floats) -> Moments:
    varying = axes[:, : both.stop]
    return Moments(mean[None], ((varying @ varying.T)[None], (axes * sizes @ axes.T)[None]))


def _point(classes: Classes, axes: Floats, both: range, sizes: Floats, rest: float) -> Point | None:
    n, count, v = classes.size[:, None], classes.number[:, None], both.stop
    variances = (np.arange(len(sizes)) < v) + n * sizes
    variances[0, v:] = 1 / math.tau  # the deviations within clusters lack these items
    if not (variances > 0).all():
        return None
    basis = np.linalg.inv(axes)
    precisions = 1 / variances
    precisions[0, v:] = 0.0
    centres = classes.centre @ basis.T
    weights = count * n * precisions
    mean = (weights * centres).sum(axis=0) / weights.sum(axis=0)
    gaps = np.sqrt(count * n) * (centres - mean)
    scatter = basis @ classes.scatter @ basis.T + gaps[:, :, None] * gaps[:, None]
    log_dets = 2 * np.linalg.slogdet(axes[:v, :v])[1] + np.log(math.tau * variances).sum(axis=1)
    if v < len(sizes):
        log_dets[1:] += 2 * np.linalg.slogdet(axes[v:, v:])[1]
    deviance = rest + classes.number @ log_dets + np.einsum("si,sii", precisions, scatter)
    gradients = count[:, None] * np.eye(len(mean)) * (precisions > 0)[:, None]
    gradients = (gradients - precisions[:, :, None] * scatter) * precisions[:, None]
    return Point(deviance, axes, both, sizes, axes @ mean, precisions, gradients)


def _step(classes: Classes, point: Point, semidefinite: bool) -> tuple[Floats, Floats, float]:
    """Return the changes of W and B in the point's basis, and the fall that they promise."""
    n, a, x = classes.size, point.precisions, point.both.start
    ww, wb, bb = (a.T * (classes.number * n**power) @ a for power in range(3))
    has_within = np.outer(point.within, point.within)
    wb *= has_within
    by_within = point.gradients.sum(axis=0) * has_within
    by_between = (n @ point.gradients.reshape(len(n), -1)).reshape(ww.shape)
    slope = (by_between - wb / ww * by_within)[x:, x:]  # of B, with W following it
    curvature = (bb - wb**2 / ww)[x:, x:]
    between = np.zeros_like(ww)
    if semidefinite:  # with curvatures s[i] s[k], the nearest such B has its eigenvalues clipped
        scale = np.outer(np.diag(curvature), np.diag(curvature)) ** 0.25
        present = np.diag(point.sizes[x:])
        values, vectors = np.linalg.eigh(present * scale - slope / scale)
        between[x:, x:] = vectors * np.maximum(values, 0) @ vectors.T / scale - present
    else:
        between[x:, x:] = -slope / curvature
    within = -(by_within + wb * between) / ww
    return within, between, -float(np.vdot(by_within, within) + np.vdot(by_between, between))
