"""Intervals for what varies between clusters.

Symmetric ones fail there for two reasons. The bounds of the first two stages pull the estimates in,
while the errors are those of estimates without bounds. And a variance's error rises with its
estimate. Derivation: docs/methods/ordinal.md, "Intervals between clusters".
"""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from simstudy.core import Estimates, Floats
from simstudy.engines.sem.fitting.ordinal_fit import OrdinalFit
from simstudy.numerics.statistics import Z_95, slopes_of
from simstudy.numerics.variance_intervals import Variances

SIDES = np.array([-1.0, 1.0])[:, None, None]  # of the lower and the upper limit
# However far the centre moves, a limit keeps this share of the usual distance from the estimate.
LEAST_REACH = 0.25


class BetweenIntervals:
    """The centres of a two-level fit's intervals, and the limits of its between variances."""

    def __init__(self, fit: OrdinalFit) -> None:
        structure = fit.structure
        self.fit = fit
        between = np.arange(structure.size) < structure.free
        in_group = np.zeros((len(structure.labels), structure.size))
        for i in structure.free_rows:
            row = structure.table.rows[i]
            between[structure.numbers[i]] &= row.level == 2 and row.op not in ("|", "~1")
            in_group[structure.labels.index(row.group), structure.numbers[i]] = 1.0
        self.centre = fit.theta.copy()
        self.centre[:, between] += fit.overshoot()[:, between[: structure.free]]
        self.places = [k for k in structure.variances if between[k]]
        self.covariances = [
            k
            for k, row in structure.rows_of.items()
            if between[k] and row.op == "~~" and not row.is_variance
        ]

        groups = in_group[:, self.places]
        clusters = np.transpose([sample.cluster_count for sample in fit.samples]) @ groups
        fixed = 1 + sum(own.levels == (2,) for own in structure.variables.covariates)
        kept = np.maximum(clusters - fixed * groups.sum(axis=0), 1) / np.maximum(clusters, 1)
        self.errors = fit.errors[:, self.places]
        if fit.on_bound.any():
            unbounded = np.sqrt(np.abs(fit.unbounded_covariance()[:, self.places, self.places]))
            self.errors = np.where(self.errors > 0, self.errors, unbounded)
        self.limits = Variances(self.centre[:, self.places], self.errors, clusters, kept).limits()

    @np.errstate(all="ignore")
    def put(
        self,
        found: Estimates,
        columns: list[int] | slice,
        function: Callable[[Floats], Floats],
        used: Collection[int],
    ) -> Estimates:
        """Replace the symmetric limits of some estimates, a `function` of theta[:, used]."""
        est = found.est[:, columns]
        reach = found.upper[:, columns] - est
        centre = function(self.centre)
        centre = np.where(np.isfinite(centre), centre, est)
        skew, shares = np.zeros((2, *est.shape)), np.zeros(est.shape)
        for i, k in enumerate(self.places):
            if k in used:
                excess, linear = self._excess(function, centre, i)
                share = np.nan_to_num((linear / reach) ** 2, posinf=0.0)
                skew += share * excess
                shares += share
        skew /= np.maximum(shares, 1)
        if self.covariances:  # which rise with their variances, and undo their skew in a ratio
            theta = self.centre.copy()
            theta[:, self.covariances] += self.fit.found.unit[:, self.covariances]
            skew *= np.isclose(function(theta), centre, rtol=1e-12, atol=0)
        return self._with_limits(found, columns, centre, reach, skew)

    def put_parameters(self, found: Estimates) -> Estimates:
        """Replace the symmetric limits of the free rows, which come first."""
        structure = self.fit.structure
        numbers = structure.numbers[structure.free_rows]
        columns = slice(len(numbers))
        reach = found.upper[:, columns] - found.est[:, columns]
        steps = np.array(self.limits) - self.centre[:, self.places]
        skew = np.zeros((2, *self.centre.shape))
        skew[..., self.places] = steps - SIDES * Z_95 * self.errors
        return self._with_limits(found, columns, self.centre[:, numbers], reach, skew[..., numbers])

    def _excess(
        self, function: Callable[[Floats], Floats], centre: Floats, i: int
    ) -> tuple[Floats, Floats]:
        """Move one variance to its limits. Return how far past the linear reach that leads, and it.

        There is no excess where the function turns back or ends before a limit.
        """
        k = self.places[i]
        slopes = slopes_of(function, self.centre, self.fit.found.unit, [k])[..., 0]
        linear = Z_95 * self.errors[:, i, None] * slopes
        moves = []
        for limit in self.limits:
            theta = self.centre.copy()
            theta[:, k] = limit[:, i]
            moves.append(function(theta) - centre)
        steady = (moves[0] * linear < 0) & (moves[1] * linear > 0)
        return np.where(steady, np.sort(moves, axis=0) - SIDES * np.abs(linear), 0.0), linear

    @staticmethod
    def _with_limits(
        found: Estimates, columns: list[int] | slice, centre: Floats, reach: Floats, skew: Floats
    ) -> Estimates:
        est = found.est[:, columns]
        lower, upper = found.lower.copy(), found.upper.copy()
        lower[:, columns] = np.minimum(centre - reach + skew[0], est - LEAST_REACH * reach)
        upper[:, columns] = np.maximum(centre + reach + skew[1], est + LEAST_REACH * reach)
        return replace(found, lower=lower, upper=upper)
