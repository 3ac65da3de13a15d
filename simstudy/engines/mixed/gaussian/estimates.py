"""Variances and their shares in the data's own units, with standard errors and intervals.

Given the other parameters, the scale of V is r / n, and its logarithm has the variance 2 / n. So
anything proportional to it has that relative variance, and what they add by the delta method.
Derivation: docs/methods/mixed.md, "Standard errors".
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.engines.mixed.gaussian.objectives import Structured
from simstudy.engines.mixed.gaussian.search import Search
from simstudy.engines.mixed.inference import variances
from simstudy.engines.mixed.inference.effects import Table
from simstudy.engines.mixed.model.sample import Matrices
from simstudy.numerics.linalg.dense import solve_triangular
from simstudy.numerics.optimise.query import End
from simstudy.numerics.statistics import quadratic_forms
from simstudy.numerics.variance_intervals import Variances, share_limits


class Linearised(NamedTuple):
    """Some estimates, and how they move with the parameters and with the logarithm of the scale."""

    est: Floats  # (fits, k)
    slopes: Floats  # (fits, k, A)
    by_scale: Floats  # (fits, k)
    sampling: Floats | None = None  # (fits, k, k), the covariance that sampled predictors add


class Part(NamedTuple):
    """Some estimates. Their errors and intervals cost more, and are found on demand."""

    linearised: Linearised
    tabulate: Callable[[], Table]


class Solution:
    """What follows from the point at which each fit stopped."""

    def __init__(self, data: Matrices, found: Search) -> None:
        self.data = data
        self.found = found
        self.objective = objective = found.objective
        self.structure = structure = objective.structure
        self.df = objective.df
        point = found.point
        root = objective.facts.fixed_root[objective.sets]
        self.counts = data.counts.T[objective.sets]
        self.rows = self.df + objective.reml * len(structure.fixed)
        self.whitener = solve_triangular(root, point.whitener)
        with np.errstate(all="ignore"):
            squares = np.where(np.isnan(found.value), np.nan, self.whitener[:, -1, -1] ** -2)
            self.fixed = -self.whitener[:, :-1, -1] / self.whitener[:, -1:, -1]
        self.fixed[np.isnan(squares)] = np.nan
        self.residual = squares / self.df  # the scale
        self.deviance = found.value + 2 * self.df * np.log(root[:, -1, -1])
        for c in range(len(structure.fixed) if objective.reml else 0):
            self.deviance += 2 * np.log(root[:, c, c])
        self.relative = point.factor @ point.factor.mT  # P
        self.random_root = objective.facts.random_root[objective.sets]
        identity = 0 * self.random_root + np.eye(len(structure.slots))
        self.to_own_units = solve_triangular(self.random_root, identity)
        self.pairs = len(structure.pairs)
        i, j = structure.plan.pairs.T
        self.parameters = np.hstack([self.relative[:, i, j], point.theta[:, self.pairs :]])
        self.covariance = point.jacobian @ found.covariance @ point.jacobian.mT  # of these
        self.covariance[found.end != End.minimum] = np.nan
        self.shrinkage = point.quadratics[:, None, :, -1, -1]  # minus the slopes of ln r

    def _padded(self, weights: Floats, first: int = 0) -> Floats:
        """Return weights (fits, k, A) on all parameters, from those on some neighbouring ones."""
        out = np.zeros((len(self.df), weights.shape[-2], self.parameters.shape[1]))
        out[..., first : first + weights.shape[-1]] = weights
        return out

    def _sums(self, weights: Floats) -> Floats:
        return np.asarray((weights * self.parameters[:, None]).sum(axis=2))

    def _scaled(self, weights: Floats, constant: Floats | float = 0.0) -> Linearised:
        """Return the scale times some linear functions of the parameters."""
        ratio = self._sums(weights) + constant
        slopes = (weights - ratio[..., None] * self.shrinkage) * self.residual[:, None, None]
        est = ratio * self.residual[:, None]
        return Linearised(est, slopes, est)

    def _errors(self, own: Linearised) -> tuple[Floats, Floats]:
        """Return the standard errors, and those that intervals rest on.

        What is held on a bound has no standard error. Its interval takes the one that it would
        have without the bound, so that coverage counts singular fits too.
        """
        slopes = np.ascontiguousarray(own.slopes)
        variance = np.maximum(quadratic_forms(slopes, self.covariance), 0)
        if own.sampling is not None:
            variance += np.diagonal(own.sampling, axis1=1, axis2=2)
        se = np.sqrt(variance + 2 * own.by_scale**2 / self.df[:, None])
        free = se.copy()
        if (held := (se == 0).any(axis=1)).any():
            unbounded = 2 * np.linalg.pinv(self.found.point.expected[held], 0, hermitian=True)
            wider = np.sqrt(np.abs(quadratic_forms(slopes[held], unbounded)))
            free[held] = np.where(se[held] == 0, wider, se[held])
        return np.where(se > 0, se, np.nan), free

    def _wald(self, own: Linearised) -> Table:
        return Table.wald(own.est, *self._errors(own))

    @cached_property
    def _traces(self) -> tuple[Floats, Floats, Floats]:
        """tr(V^-1 V_a), what the fixed effects leave of it under ML, and tr(V^-1 V_a V^-1 V_b)."""
        point = self.found.point
        trace = point.trace
        taken = point.fixed_trace * (not self.objective.reml)
        pairwise = point.expected + trace[:, None] * trace[..., None] / self.df[:, None, None]
        return trace[:, None], (trace - taken)[:, None], pairwise

    def _informed(self, directions: Floats) -> tuple[Floats, Floats]:
        """Count the units behind variances that move P in these directions, and the share kept.

        Those without a direction are residual ones, and all rows inform them.
        """
        trace, left, pairwise = self._traces
        whole = (directions * trace).sum(axis=2)
        df = whole**2 / quadratic_forms(directions, pairwise)
        rows = (self.rows - len(self.structure.fixed)) / self.df
        kept = np.where(whole == 0, rows[:, None], (directions * left).sum(axis=2) / whole)
        return np.where(whole == 0, 0, df), kept

    def _covariances(self) -> Part:
        """Return those of the random effects, and then any of the residuals."""
        residual = self.structure.residual
        i, j = self.structure.plan.pairs.T
        back = self.to_own_units
        root = self.random_root
        entries = [(0, 0)] if residual.has_one_variance else residual.entries
        weights = np.zeros((len(back), len(i) + len(entries), len(i)))
        directions = weights.copy()
        weights[:, : len(i)] = back[:, i][..., i] * back[:, j][..., j]
        weights[:, : len(i)] += back[:, i][..., j] * back[:, j][..., i] * (i != j)
        directions[:, : len(i)] = (root[:, i][..., i] * root[:, j][..., i]).mT
        weights = self._padded(weights)
        if residual.is_unstructured:
            weights[:, len(i) + 1 :, len(i) :] = np.eye(len(entries) - 1)
        own = self._scaled(weights, 1.0 * (np.arange(weights.shape[1]) == len(i)))
        is_variance = np.array([a == b for a, b in (*self.structure.pairs, *entries)], bool)

        def tabulate() -> Table:
            informed = self._informed(self._padded(directions))
            return variances.with_skewed_intervals(self._wald(own), is_variance, *informed)

        return Part(own, tabulate)

    def _dispersion(self) -> Part:
        """Return the coefficients of the residuals' log variance."""
        assert isinstance(self.objective, Structured)
        residual = self.structure.residual
        back = np.linalg.inv(self.objective.roots[self.objective.sets])[..., 1:]
        weights = residual.constant[:, None] * back[:, :1]
        weights[:, residual.slopes] += back[:, 1:]
        weights = self._padded(weights, self.pairs)
        est = self._sums(weights) + residual.constant * np.log(self.residual[:, None])
        slopes = weights - residual.constant[:, None] * self.shrinkage
        own = Linearised(est, slopes, np.broadcast_to(residual.constant, est.shape))
        table = self._wald(own)
        table.pvalue[:, residual.constant > 0] = np.nan  # a variance of 1 is no hypothesis
        return Part(own, lambda: table)

    def _serial(self) -> Part:
        """Return the autocorrelation, with the interval and test of its inverse tanh."""
        assert isinstance(self.objective, Structured)
        last = self.parameters[:, -1:] + 0 * self.residual[:, None]
        sign = np.where(self.objective.has_sign[:, None] | (last >= 0), 1.0, -1.0)
        slopes = self._padded(sign[..., None], self.parameters.shape[1] - 1)
        table = self._wald(Linearised(sign * last, slopes, 0 * last))
        est, lower, upper = np.tanh([table.est, table.lower, table.upper])
        table = table._replace(est=est, se=table.se * (1 - est**2), lower=lower, upper=upper)
        return Part(Linearised(est, slopes * (1 - est**2)[..., None], 0 * last), lambda: table)

    def _shares(self) -> Part:
        """Return each level's share of the variance, averaged over the rows, and then the ICCs."""
        i, j = self.structure.plan.pairs.T
        count = len(self.structure.groupings)
        own = (i == j) & (np.array(self.structure.owners)[i] == np.arange(count + 1)[:, None])
        per_row = np.c_[self.counts, self.rows] / self.rows[:, None]
        weights = self._padded(own * per_row[..., None])
        levels = self._scaled(weights, 1.0 * (np.arange(count + 1) == count))
        inside, sets = self.objective.facts.inside, self.objective.sets
        est, slopes, members = variances.shares_of(
            levels.est / self.residual[:, None], inside[sets]
        )
        back = self.to_own_units
        sampled = variances.covariance_of_levels(
            self.data, self.structure.owners, inside, sets, lambda: back @ self.relative @ back.mT
        )
        sampling = None if sampled is None else slopes[..., :-1] @ sampled @ slopes[..., :-1].mT
        shares = Linearised(est, slopes @ weights, 0 * est, sampling)

        def tabulate() -> Table:
            se, free = self._errors(shares)
            informed = Variances(levels.est, self._errors(levels)[1], *self._informed(weights))
            return Table.untested(est, se, *share_limits(informed, members, free))

        return Part(shares, tabulate)

    @property  # kept, they would refer back to this and hold its data in memory
    @np.errstate(all="ignore")
    def parts(self) -> list[Part]:
        """The variances, the residuals' other parameters, and the shares, if there are any."""
        residual = self.structure.residual
        parts = [self._covariances()]
        parts += [self._dispersion()] if residual.dispersion else []
        parts += [self._serial()] if residual.is_serial else []
        parts += [self._shares()] if self.structure.has_shares else []
        return parts

    def covariance_of_parts(self) -> Floats:
        linearised = [part.linearised for part in self.parts]
        slopes = np.concatenate([own.slopes for own in linearised], axis=1)
        by_scale = np.hstack([own.by_scale for own in linearised]) * np.sqrt(2 / self.df[:, None])
        out = slopes @ self.covariance @ slopes.mT + by_scale[:, None] * by_scale[..., None]
        if (sampling := linearised[-1].sampling) is not None:
            out[:, -sampling.shape[1] :, -sampling.shape[1] :] += sampling
        return np.asarray(out)

    def central_variances(self) -> Floats:
        """Return each level's variance where its predictors are at their means."""
        own = np.array(self.structure.owners) == np.arange(len(self.structure.groupings))[:, None]
        means = self.objective.facts.means[self.objective.sets, None] * own
        ratios = np.c_[quadratic_forms(means, self.relative), np.ones(len(means))]
        return ratios * self.residual[:, None]
