"""The errors and intervals of shares of variance. Derivation: docs/methods/sem.md, "Shares"."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from scipy import special

from simstudy.core import Bools, Estimates, Floats
from simstudy.engines.sem.fitting.fitted import Fitted
from simstudy.engines.sem.inference.by_group import Linearised
from simstudy.engines.sem.inference.covariates import SampledCovariates
from simstudy.numerics.statistics import Z_95


class Errors:
    """The delta method for a `function` of theta whose columns belong to these `groups`."""

    def __init__(
        self,
        fit: Fitted,
        function: Callable[[Floats], Floats],
        groups: Sequence[int],
        covariates: SampledCovariates | None,
    ) -> None:
        self.fit = fit
        self.function = function
        self.covariates = covariates
        linearised = Linearised(fit.structure, function, groups, fit.theta, fit.found.unit)
        self._by = linearised.errors
        self.est, self.se = linearised.values, self._by(fit.covariance)

    def unbounded(self, held: Bools) -> Floats:
        """Give what is `held` on a bound the error that it would have without it."""
        if not held.any():
            return self.se
        return np.where(held, self._by(self.fit.unbounded_covariance()), self.se)

    def widened(self, errors: Floats) -> Floats:
        return self.covariates.widened(self.function, errors) if self.covariates else errors

    @cached_property
    def normal(self) -> Floats | None:
        """Under MLR, the errors that normal data would give."""
        if self.fit.settings.estimator != "MLR":
            return None
        return self.widened(self._by(self.fit.inverse_information()))


def units_of(fit: Fitted, group: int, level: int) -> tuple[Floats, Floats]:
    """Return the units that inform a level's variances, and the share that its means leave."""
    counts = fit.samples[group].counts
    units = np.maximum(counts[level - 1] - sum(counts[level:]), 1)
    fixed = 1 + len(fit.structure.layout.conditioned[level - 1])
    return units, np.maximum(units - fixed, 1) / units


def on_logit_scale(found: Estimates, but: list[int]) -> Estimates:
    """Make symmetric intervals normal on the logit scale, unless they reach 0 or 1.

    A true share may be either, which a logit interval never holds.
    """
    inside = (found.lower > 0) & (found.upper < 1)
    inside[:, but] = False
    share = found.est[inside]
    reach = Z_95 * found.se[inside] / (share * (1 - share))
    found.lower[inside] = special.expit(special.logit(share) - reach)
    found.upper[inside] = special.expit(special.logit(share) + reach)
    return found
