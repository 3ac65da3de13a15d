"""The parameters after the fixed effects, with their errors, intervals and slopes."""

from typing import NamedTuple

import numpy as np
from scipy import special

from simstudy.core import Floats
from simstudy.engines.mixed.generalised.solution import Solution
from simstudy.engines.mixed.inference.effects import Table
from simstudy.engines.mixed.model.structure import Structure
from simstudy.numerics.statistics import Z_95, quadratic_forms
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


def _untested(est: Floats, se: Floats, lower: Floats, upper: Floats) -> Table:
    blank = np.full(est.shape, np.nan)
    return Table(est, se, lower, upper, blank, blank)


def _wald(solution: Solution, places: slice) -> Part:
    est = solution.est[:, places]
    slopes = np.tile(np.eye(solution.est.shape[1])[places], (len(est), 1, 1))
    se, free = errors(solution, slopes)
    return Part(_untested(est, se, est - Z_95 * free, est + Z_95 * free), slopes)


def covariances(structure: Structure, solution: Solution) -> Part:
    """Give variances the linear model's skewed intervals, and covariances Wald's and a test."""
    i, j = structure.plan.pairs.T
    table, slopes = _wald(solution, slice(len(structure.fixed), len(structure.fixed) + len(i)))
    free = (table.upper - table.est) / Z_95
    lower, upper = Variances(table.est, free, solution.units[:, i], solution.kept[:, i]).limits()
    table = table._replace(
        lower=np.where(i == j, np.maximum(lower, 0), table.lower),
        upper=np.where(i == j, upper, table.upper),
        pvalue=np.where(i == j, np.nan, 2 * special.ndtr(-np.abs(table.est / table.se))),
    )
    return Part(table, slopes)


def thresholds(structure: Structure, solution: Solution) -> Part:
    """Give them the t intervals that an intercept has."""
    table, slopes = _wald(solution, slice(len(structure.fixed) + len(structure.pairs), None))
    is_constant = np.array([not slot for slot in structure.slots], bool)
    df = (solution.units * solution.kept)[:, is_constant].min(axis=1, initial=np.inf)
    margin = special.stdtrit(df, 0.975)[:, None] * table.se
    return Part(table._replace(lower=table.est - margin, upper=table.est + margin), slopes)


@np.errstate(all="ignore")
def shape_and_overdispersion(solution: Solution) -> list[Part]:
    """Invert the dispersion and its interval. At zero the shape is infinite."""
    table, slopes = _wald(solution, slice(-1, None))
    table = table._replace(lower=np.maximum(table.lower, 0))
    est = 1 / table.est
    inverted = _untested(est, table.se * est**2, 1 / table.upper, 1 / table.lower)
    steepness = np.where(np.isinf(est), 0, -(est**2))
    return [Part(inverted, slopes * steepness[..., None]), Part(table, slopes)]


def shares(structure: Structure, solution: Solution, residual: float, sampling: Floats) -> Part:
    """Return each level's share of the latent variance, and then the ICCs.

    `sampling` (R, K, K) is what sampled predictors add to the covariance of the levels.
    """
    count = len(structure.groupings)
    weights = np.pad(solution.levels, ((0, 0), (0, 1), (0, 0)))
    known = np.where(weights.any(axis=1), solution.est, 0)
    parts = weights @ known[..., None]
    parts[:, -1] = residual
    members = np.zeros((len(weights), 2 * count + 1, count + 1))
    members[:, : count + 1] = np.eye(count + 1)
    members[:, count + 1 :, :count] = solution.inside
    total = parts.sum(axis=1, keepdims=True)
    est = members @ parts / total
    by_levels = (members - est) / total
    slopes = by_levels @ weights
    added = quadratic_forms(np.ascontiguousarray(by_levels[..., :count]), sampling)
    se, free = (np.sqrt(own**2 + added) for own in errors(solution, slopes))

    firsts = structure.plan.bounds[:-1]
    of_levels = errors(solution, weights)[1]
    of_levels[:, -1] = KNOWN
    units = np.pad(solution.units[:, firsts], ((0, 0), (0, 1)))
    kept = np.pad(solution.kept[:, firsts], ((0, 0), (0, 1)), constant_values=1)
    limits = share_limits(Variances(parts[..., 0], of_levels, units, kept), members, free)
    return Part(_untested(est[..., 0], se, *limits), slopes)


@np.errstate(over="ignore", invalid="ignore")
def ratios(solution: Solution, fixed: Table, places: list[int]) -> Part:
    """Return the exponentials of some coefficients. Their tests are the coefficients' own."""
    table = fixed.take(places)
    est, lower, upper = np.exp([table.est, table.lower, table.upper])
    slopes = est[..., None] * np.eye(solution.est.shape[1])[places]
    return Part(_untested(est, est * table.se, lower, upper), slopes)
