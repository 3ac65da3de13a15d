"""The parameters after the fixed effects, with their errors, intervals and slopes."""

from typing import NamedTuple

import numpy as np
from scipy import special

from simstudy.core import Floats
from simstudy.engines.mixed.generalised.solution import Solution
from simstudy.engines.mixed.inference import variances
from simstudy.engines.mixed.inference.effects import Table
from simstudy.engines.mixed.model.structure import Structure
from simstudy.numerics.statistics import quadratic_forms
from simstudy.numerics.variance_intervals import Variances, share_limits

KNOWN = 1e-4  # the error that stands for none, in the interval of a share


class Part(NamedTuple):
    table: Table
    slopes: Floats  # (R, k, P), by the parameters of the Solution


def errors(solution: Solution, slopes: Floats) -> tuple[Floats, Floats]:
    """Return the standard errors, NaN on a bound, and those that intervals rest on."""
    slopes = np.ascontiguousarray(slopes)
    se = np.sqrt(np.maximum(quadratic_forms(slopes, solution.covariance), 0))
    free = np.sqrt(np.nansum((slopes * solution.bound_se[:, None]) ** 2, axis=2))
    return np.where(se > 0, se, np.nan), np.where(se == 0, free, se)


def _wald(solution: Solution, places: slice) -> Part:
    est = solution.est[:, places]
    slopes = np.tile(np.eye(solution.est.shape[1])[places], (len(est), 1, 1))
    return Part(Table.wald(est, *errors(solution, slopes)), slopes)


def covariances(structure: Structure, solution: Solution) -> Part:
    """Give variances the linear model's skewed intervals, and covariances Wald's and a test."""
    i, j = structure.plan.pairs.T
    table, slopes = _wald(solution, slice(len(structure.fixed), len(structure.fixed) + len(i)))
    informed = solution.units[:, i], solution.kept[:, i]
    return Part(variances.with_skewed_intervals(table, i == j, *informed), slopes)


def thresholds(structure: Structure, solution: Solution) -> Part:
    """Give them the t intervals that an intercept has."""
    table, slopes = _wald(solution, slice(len(structure.fixed) + len(structure.pairs), None))
    is_constant = np.array([not slot for slot in structure.slots], bool)
    df = (solution.units * solution.kept)[:, is_constant].min(axis=1, initial=np.inf)
    margin = special.stdtrit(df, 0.975)[:, None] * table.se
    return Part(Table.untested(table.est, table.se, table.est - margin, table.est + margin), slopes)


@np.errstate(all="ignore")
def shape_and_overdispersion(solution: Solution) -> list[Part]:
    """Invert the dispersion and its interval. At zero the shape is infinite."""
    table, slopes = _wald(solution, slice(-1, None))
    table = Table.untested(table.est, table.se, np.maximum(table.lower, 0), table.upper)
    est = 1 / table.est
    inverted = Table.untested(est, table.se * est**2, 1 / table.upper, 1 / table.lower)
    steepness = np.where(np.isinf(est), 0, -(est**2))
    return [Part(inverted, slopes * steepness[..., None]), Part(table, slopes)]


def shares(structure: Structure, solution: Solution, latent: float, sampled: Floats | None) -> Part:
    """Return each level's share of the latent variance, and then the ICCs.

    `latent` is the residual's variance, and `sampled` is the `covariance_of_levels`.
    """
    weights = np.pad(solution.levels, ((0, 0), (0, 1), (0, 0)))
    known = np.where(weights.any(axis=1), solution.est, 0)
    parts = (weights @ known[..., None])[..., 0]
    parts[:, -1] = latent
    est, by_levels, members = variances.shares_of(parts, solution.inside)
    slopes = by_levels @ weights
    added = 0 if sampled is None else quadratic_forms(by_levels[..., :-1].copy(), sampled)
    se, free = (np.sqrt(own**2 + added) for own in errors(solution, slopes))

    firsts = structure.plan.bounds[:-1]
    of_levels = errors(solution, weights)[1]
    of_levels[:, -1] = KNOWN
    units = np.pad(solution.units[:, firsts], ((0, 0), (0, 1)))
    kept = np.pad(solution.kept[:, firsts], ((0, 0), (0, 1)), constant_values=1)
    limits = share_limits(Variances(parts, of_levels, units, kept), members, free)
    return Part(Table.untested(est, se, *limits), slopes)


@np.errstate(over="ignore", invalid="ignore")
def ratios(solution: Solution, fixed: Table, places: list[int]) -> Part:
    """Return the exponentials of some coefficients. Their tests are the coefficients' own."""
    table = fixed.take(places)
    est, lower, upper = np.exp([table.est, table.lower, table.upper])
    slopes = est[..., None] * np.eye(solution.est.shape[1])[places]
    return Part(Table.untested(est, est * table.se, lower, upper), slopes)
