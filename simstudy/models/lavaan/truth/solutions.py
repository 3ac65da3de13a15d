"""The parameters at which a model has given moments exactly, and what those leave undecided.

Parameters and moments are in units in which 1 is large, as `scaling.row_units` gives them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.numerics.linalg.batched import all_have_roots, diagonal

SOLVED = 1e-14  # the length of the gaps that rounding leaves
FLAT = 1e-11  # the squared change of the moments, per unit step, along a direction that they miss
NUDGE = 1e-4  # moves what is not identified by as much, and the rest by its square
SAME = 1e-6
TRIALS = 3
REACHED = 1e-10  # the length of the gaps at another solution
WORK = 10**8  # which limits the branches that are tried: all, up to 100 parameters


class Misfit(NamedTuple):
    """For K points, with the gaps g of the implied moments and their Jacobian J (q, moments)."""

    length: Floats  # (K,), of g
    gradient: Floats  # (K, q), J g
    information: Floats  # (K, q, q), J J'


Measure = Callable[..., Misfit]  # of points


def polished(measure: Measure, points: Floats, *owners: Ints) -> tuple[Floats, Misfit]:
    """Close the gaps near each of `points` (K, q), by Levenberg and Marquardt's steps.

    A measure of several populations also takes the `owners` of the points.
    """
    points, at, caution = points.copy(), measure(points, *owners), np.ones(len(points))
    for _ in range(80):
        if not len(active := np.flatnonzero((at.length > SOLVED) & (caution < 1e4))):
            break
        length, gradient, information = (part[active] for part in at)
        damping = (caution[active] * (length**2 + 1e-14))[:, None, None] * np.eye(points.shape[1])
        trial = points[active] - np.linalg.solve(information + damping, gradient[..., None])[..., 0]
        there = measure(trial, *(own[active] for own in owners))
        better = there.length < 0.999 * length
        caution[active] = np.maximum(caution[active] * np.where(better, 0.1, 30), 1)
        for old, new in zip((points, *at), (trial, *there), strict=True):
            old[active[better]] = new[better]
    return points, at


def _flat(information: Floats) -> Floats:
    """Return the projections (P, q, q) on the directions in which the moments do not change."""
    curvatures, directions = np.linalg.eigh(information)
    flat = directions * (curvatures <= np.maximum(FLAT, curvatures[:, :1]))[:, None]
    return flat @ flat.mT


def equivalents(measure: Measure, solution: Floats, information: Floats) -> Floats:
    """Return the solution (q,) and, if it is not identified, points that fit as well: (K, q)."""
    return equivalents_each(lambda points, _: measure(points), solution[None], information[None])[0]


def equivalents_each(
    measure: Measure, solutions: Floats, information: Floats
) -> tuple[Floats, Ints]:
    """Do as `equivalents` for P populations. Return the points with their owners, in that order.

    Some lie a nudge along the flat directions, and some are found from far along them. The
    solutions may also have branches, which meet where the open parameters are 0: a factor without
    loadings can take up a part of any one residual. So each is also tried alone, from there.
    """
    every, q = np.arange(len(solutions)), solutions.shape[1]
    found = [(solutions, every)]

    def reach(starts: Floats, owners: Ints) -> tuple[Floats, Misfit]:
        points, at = polished(measure, starts, owners)
        found.append((points[at.length < REACHED], owners[at.length < REACHED]))
        return points, at

    if len(sets := every[[not all_have_roots(own) for own in information - FLAT * np.eye(q)]]):
        flat, own = _flat(information[sets]), solutions[sets, None]
        steps = _normal(TRIALS, q) @ flat
        found.append((np.concatenate(own + NUDGE * steps), np.repeat(sets, TRIALS)))
        centres = np.where(diagonal(flat)[:, None] > SAME, 0.0, own)
        starts = np.concatenate(np.hstack([centres, own + 0.1 * steps]))
        points, at = reach(starts, np.repeat(sets, 1 + TRIALS))
        centred = (1 + TRIALS) * np.flatnonzero(at.length[:: 1 + TRIALS] < REACHED)
        flat = _flat(at.information[centred])
        is_open = diagonal(flat) > SAME
        which, alone = np.nonzero(is_open & (is_open.cumsum(axis=1) <= max(WORK // q**3, 1)))
        if len(which):
            centred = centred[which]
            reach(points[centred] + 0.1 * flat[which, alone], sets[centred // (1 + TRIALS)])
    points, owners = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(owners, kind="stable")
    return points[order], owners[order]


def agreed(values: Floats, units: Floats | float = 1.0) -> Floats:
    """Return the first row of `values` (K, n), with NaN where the others differ from it."""
    gaps = np.abs(values - values[0]).max(axis=0)
    return np.where(gaps <= SAME * np.maximum(np.abs(values[0]), units), values[0], np.nan)


@cache
def _normal(*shape: int) -> Floats:
    """Return arbitrary numbers, the same each time."""
    return np.random.default_rng(0).normal(size=shape)


def evaluated(function: Callable[[Floats], Floats], points: Floats) -> Floats:
    """Return what a function (K, n) is at all equivalent `points` (K, q), or else NaN.

    A value that the last digits of the parameters could cancel, as of a - b, is exactly 0. The
    points (K, P, q) may be those of several populations.
    """
    blur = points[:1] * 1e-10 * _normal(points.shape[-1])
    points = np.concatenate([points[:1] + blur, points[:1] - blur, points])
    with np.errstate(all="ignore"):
        found = function(points.reshape(-1, points.shape[-1]))
        found = found.reshape(*points.shape[:-1], found.shape[1])
        noise, values = np.abs(found[:2] - found[2]).min(axis=0), agreed(found[2:])
    return np.where(np.abs(values) <= noise, 0.0, values)


@lru_cache(maxsize=4096)  # most values recur in the cells of a grid
def tidy(value: float) -> float:
    """Return a computed value without its rounding error, so that 0.4 is 0.4."""
    return float(f"{value:.13g}") + 0.0


def arbitrary_points(
    rows: Mapping[int, Parameter], size: int, variables: int, retries: Iterable[tuple[float, float]]
) -> Iterator[Floats]:
    """Yield values (1, size) of the parameters of these `rows`, at which to judge nesting.

    Paths and covariances are small enough for so many `variables`. After three points, each of the
    `retries` multiplies those and the variances, for fixed values that the usual sizes do not suit.
    """
    rng = np.random.default_rng(1)
    for of_links, of_variances in (*[(1.0, 1.0)] * 3, *retries):
        typical = np.ones(size)
        for k, row in rows.items():
            if row.op in ("~", "~~"):
                typical[k] = of_variances if row.is_variance else of_links * 0.5 / variables
        yield typical * rng.uniform(0.5, 1.5, (1, size))
