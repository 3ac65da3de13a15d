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
from simstudy.engines.sem.objectives.fiml import DOOMED
from simstudy.engines.sem.objectives.imputation import imputed
from simstudy.engines.sem.observed.classes import Classes
from simstudy.engines.sem.observed.sample import Sample
from simstudy.numerics.optimise.query import End

MANY_ITEMS = 16  # with fewer, Newton's steps cost less
MAX_STEPS = 1000
TOLERANCE = 1e-11  # of the fall in the deviance that a step promises
MANY_WITH_HOLES = 14
MAX_IMPUTATIONS = 80
PROGRESS = 0.05  # of the promised fall, after which holes are imputed anew
NEAR_POLE = 30.0  # a precision of the clusters' means, at which imputing only crawls
NOISE = 1e-12  # of a deviance, relative


class Point(NamedTuple):
    """W = U U' and B = U diag(d) U', with the mean that is best for them."""

    deviance: float
    axes: Floats  # U
    sizes: Floats  # d
    mean: Floats
    precisions: Floats  # (classes, p), 1 / (1 + n d)
    gradients: Floats  # (classes, p, p), dF / dV in the basis

    @property
    def moments(self) -> Moments:
        within, between = self.axes @ self.axes.T, self.axes * self.sizes @ self.axes.T
        return Moments(self.mean[None], (within[None], between[None]))


class Scored(NamedTuple):
    """Where scoring ended: at a minimum, on the way to an unbounded one, or at its limit."""

    end: Ints
    deviance: Floats
    moments: Moments


def suits(sample: Sample) -> Bools:
    """Say where the data have many items, each at both of two levels."""
    layout, p = sample.layout, len(sample.layout.items)
    plain = layout.levels == 2 and len(layout.both) == p and not layout.population_size
    return np.where(sample.complete, p >= MANY_ITEMS, p >= MANY_WITH_HOLES) & plain


def score_saturated(sample: Sample, sets: Ints, semidefinite: bool) -> Scored:
    """Fit the saturated model to data sets that it `suits`."""
    offsets = sample.classes.offsets
    out = Scored(np.empty(len(sets), np.int64), np.empty(len(sets)), sample.moments.take(sets))
    for f, r in enumerate(sets.tolist()):
        own = Classes(
            offsets, *(array[offsets[r] : offsets[r + 1]] for array in sample.classes[1:])
        )
        within, between = (matrix[r] for matrix in sample.targets.covariances)
        start = _point(own, np.eye(len(within)), within, between)
        assert start is not None
        if sample.complete[r]:
            out.end[f], point = _descend(own, start, semidefinite, TOLERANCE)
        else:
            out.end[f], point = _descend_imputing(sample, r, start, semidefinite)
        out.deviance[f] = point.deviance + sample.base[r]
        out.moments.put(np.array([f]), point.moments)
    return out


def _descend_imputing(sample: Sample, r: int, at: Point, semidefinite: bool) -> tuple[End, Point]:
    """Impute and score in turn. Each step lowers the deviance of the observed values, as in EM."""
    for _ in range(MAX_IMPUTATIONS):
        classes, (rest,) = imputed(sample, np.array([r]), at.moments)
        point = _point(classes, at.axes, np.eye(len(at.sizes)), np.diag(at.sizes))
        if point is None or not np.isfinite(rest):
            return End.stalled, at
        shift = np.linalg.solve(point.axes, point.mean - at.mean)
        promised = 2 * (classes.number * classes.size) @ point.precisions @ shift**2
        promised += _step(classes, point, semidefinite)[2]
        if promised < TOLERANCE:
            return End.minimum, point._replace(deviance=point.deviance + rest)
        end, at = _descend(classes, point, semidefinite, PROGRESS * promised)
        if end != End.minimum or at.precisions.max() > NEAR_POLE:
            break
    return End.limit, at


def _descend(
    classes: Classes, point: Point, semidefinite: bool, tolerance: float
) -> tuple[End, Point]:
    unit = np.eye(len(point.sizes))
    length = 1.0
    for _ in range(MAX_STEPS):
        within, between, promised = _step(classes, point, semidefinite)
        if promised < tolerance:
            return End.minimum, point
        noise = NOISE * abs(point.deviance)
        if promised > 100 * noise:  # else the deviance cannot tell a good length from a bad one
            length = min(1.0, 1.5 * length)
        while True:
            moved = unit + length * within, np.diag(point.sizes) + length * between
            trial = _point(classes, point.axes, *moved)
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
        # W + n B can turn singular at no cost if the largest clusters are too few to span it.
        if classes.number[-1] <= len(unit) and point.precisions[-1].sum() > DOOMED:
            return End.unbounded, point
    return End.limit, point


def _point(classes: Classes, axes: Floats, within: Floats, between: Floats) -> Point | None:
    """Return the point whose W and B are given in the basis `axes`, if it is in the domain."""
    try:
        root = np.linalg.cholesky(within)
    except np.linalg.LinAlgError:
        return None
    whiten = np.linalg.inv(root)
    sizes, rotation = np.linalg.eigh(whiten @ between @ whiten.T)
    n, count = classes.size[:, None], classes.number[:, None]
    if not (1 + n * sizes > 0).all():
        return None
    axes = axes @ root @ rotation
    basis = np.linalg.inv(axes)
    precisions = 1 / (1 + n * sizes)
    centres = classes.centre @ basis.T
    mean = np.average(centres, axis=0, weights=count * n * precisions)
    gaps = np.sqrt(count * n) * (centres - mean)
    scatter = basis @ classes.scatter @ basis.T + gaps[:, :, None] * gaps[:, None]
    log_dets = 2 * np.linalg.slogdet(axes)[1] - np.log(precisions / math.tau).sum(axis=1)
    deviance = classes.number @ log_dets + np.einsum("si,sii", precisions, scatter)
    gradients = count[:, None] * np.eye(len(mean)) - precisions[:, :, None] * scatter
    return Point(deviance, axes, sizes, axes @ mean, precisions, gradients * precisions[:, None])


def _step(classes: Classes, point: Point, semidefinite: bool) -> tuple[Floats, Floats, float]:
    """Return the changes of W and B in the point's basis, and the fall that they promise."""
    n, a = classes.size, point.precisions
    ww, wb, bb = (a.T * (classes.number * n**power) @ a for power in range(3))
    by_within = point.gradients.sum(axis=0)
    by_between = np.tensordot(n, point.gradients, 1)
    slope = by_between - wb / ww * by_within  # of B, with W following it
    curvature = bb - wb**2 / ww
    if semidefinite:  # with curvatures s[i] s[k], the nearest such B has its eigenvalues clipped
        scale = np.outer(np.diag(curvature), np.diag(curvature)) ** 0.25
        values, vectors = np.linalg.eigh(np.diag(point.sizes) * scale - slope / scale)
        between = vectors * np.maximum(values, 0) @ vectors.T / scale - np.diag(point.sizes)
    else:
        between = -slope / curvature
    within = -(by_within + wb * between) / ww
    return within, between, -float(np.vdot(by_within, within) + np.vdot(by_between, between))
