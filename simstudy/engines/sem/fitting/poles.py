"""Carry a search across a pole of the parameters, beyond which the likelihood goes on rising.

A slope is a covariance over a variance. As that variance falls to zero the slope runs to infinity,
though the implied moments pass smoothly, and the maximum may lie where the variance is negative.
The loadings of a factor do the same. Near such a pole a path is a / t + b + c t for a small t. No
step in the path can pass t = 0, so a step is taken in t, and the search is restarted from there.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.model.jacobian import moment_slopes, moment_units, packed_moments
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.settings import Search
from simstudy.numerics.linalg.batched import diagonal, least_squares, solved
from simstudy.numerics.optimise.newton import MAX_ITERATIONS
from simstudy.numerics.optimise.query import End, Minimum
from simstudy.numerics.statistics import ROUNDING

# For each restart, the shares of the scoring step that are tried in turn. Where none raises the
# likelihood, the paths that ran off start again from zero.
ATTEMPTS = ((1.0, 0.25), (1.0, 0.25), (1.0, 0.25), ())


class Kinds(NamedTuple):
    """Places in theta."""

    divided: Ints  # the paths from a variable whose variance is free
    linear: Ints  # all parameters but the paths, in which the moments are linear


class Step(NamedTuple):
    theta: Floats
    value: Floats  # the deviance at theta
    change: Floats
    fall: Floats  # (R, 1), NaN where the step meets no pole


@lru_cache(maxsize=256)
def _kinds(structure: Structure) -> Kinds:
    free = [(int(structure.numbers[i]), structure.table.rows[i]) for i in structure.free_rows]
    varying = {(row.group, row.level, row.lhs) for _, row in free if row.is_variance}
    sources = [(k, (row.group, row.level, row.key[3])) for k, row in free if row.key[1] == "~"]
    paths = np.array(sorted({k for k, _ in sources}), np.int64)
    divided = np.array(sorted({k for k, source in sources if source in varying}), np.int64)
    return Kinds(divided, np.setdiff1d(np.arange(structure.free), paths))


def cross_poles(problem: Problem, sets: Ints, found: Minimum, search: Search) -> None:
    """Put into `found` where the fits that ran off end, if they go on beyond a pole."""
    fits = np.arange(len(sets) * bool(len(_kinds(problem.structure).divided)))
    # Some crawl towards a pole up to the limit, but a lower limit is meant to stop them.
    ends = [End.ridge, End.stalled, End.flat]
    ends += [End.limit] * (search.max_iterations >= MAX_ITERATIONS)
    for shares in ATTEMPTS:
        if not len(fits := fits[np.isin(found.end[fits], ends)]):
            break
        with np.errstate(all="ignore"):
            step = _scoring_step(problem, sets[fits], found.theta[fits])
            at_pole = np.isfinite(step.fall[:, 0])
            if not len(fits := fits[at_pole]):
                break
            step = Step(*(array[at_pole] for array in step))
            start = _restart(problem, sets[fits], step, shares, search)
        beyond = problem.maximise(sets[fits], search, start)
        beyond.iterations[:] += found.iterations[fits]
        beyond.start[:] = found.start[fits]
        gain = found.value[fits] - beyond.value
        higher = gain > np.where(beyond.end == End.minimum, -ROUNDING, ROUNDING)
        fits = fits[higher]
        found.put(fits, beyond.take(higher))


def _scoring_step(problem: Problem, sets: Ints, theta: Floats) -> Step:
    """Return the scoring step, and the share of t that it would take away.

    The step is that share times a / t - c t. The path that it moves by the most standard errors
    runs to infinity or to zero, and so gives the share.
    """
    space, at = problem.structure.space(False), problem.derivatives(sets, theta)
    basis = np.eye(theta.shape[1]) if space.basis is None else space.basis
    step = -(basis @ solved(space.narrow(at.hessian), basis.T @ at.gradient[..., None]))[..., 0]
    divided, linear = _kinds(problem.structure)
    pull = np.abs(step) * np.sqrt(diagonal(at.hessian))
    leader = divided[pull[:, divided].argmax(axis=1), None]
    fall = np.abs(np.take_along_axis(step / theta, leader, axis=1))
    # A factor whose variance is fixed cannot change its sign, so its ridges have no other side.
    fall[pull[:, divided].max(axis=1) < 0.1 * np.delete(pull, linear, axis=1).max(axis=1)] = np.nan
    return Step(theta, at.value, step, fall)


def _restart(
    problem: Problem, sets: Ints, step: Step, shares: tuple[float, ...], search: Search
) -> Floats:
    theta, value, change, fall = step
    space, growth = problem.structure.space(search.bounded), change / theta / fall
    start = _completed(problem, sets, theta, change, np.where(np.abs(growth) > 0.25, 0.0, theta))
    for share in reversed(shares):
        paths = theta + share * np.where(growth > 0.5, change / (1 - share * fall), change)
        moved = _completed(problem, sets, theta, share * change, paths)
        moved = moved.clip(space.lower, space.upper)
        better = problem.derivatives(sets, moved).value < value + ROUNDING
        start[better] = moved[better]
    return start


def _completed(problem: Problem, sets: Ints, theta: Floats, step: Floats, paths: Floats) -> Floats:
    """Return points with these `paths` that imply the moments which `step` heads for."""
    structure, linear = problem.structure, _kinds(problem.structure).linear
    whole = problem.whole(sets, theta)
    wanted = packed_moments(structure, whole)
    wanted += (moment_slopes(structure, whole) @ step[..., None])[..., 0]
    moved = np.where(np.isfinite(paths), paths, 0.0)
    moved[:, linear] = 0.0

    whole = problem.whole(sets, moved)
    gap = wanted - packed_moments(structure, whole)
    units = moment_units(structure, problem.units[sets])
    slopes = moment_slopes(structure, whole)[:, :, linear]
    moved[:, linear] = least_squares(slopes, gap[..., None], units)[..., 0]
    return moved
