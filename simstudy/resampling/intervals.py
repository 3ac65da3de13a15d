"""Intervals and p-values, by a bootstrap or by Monte Carlo draws of the estimates.

The limits are order statistics, so that a p-value is below 0.05 when its interval excludes zero
(docs/methods/resampling.md, "Intervals").
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from simstudy.core import CONVERGED, BatchFit, Bools, Derived, Floats, Ints, Original
from simstudy.numerics.statistics import Z_95
from simstudy.resampling.bootstrap import Bootstrap, resampling_streams
from simstudy.resampling.settings import LEAST_FOR_INTERVAL
from simstudy.sampling.ziggurat import standard_normal

VALUES_AT_ONCE = 200_000
CONSTANT = 1e-12  # the range, relative to their size, of draws that differ only by rounding


class Limits(NamedTuple):
    lower: Floats
    upper: Floats
    pvalue: Floats


class Draws:
    """One data set's draws (B, P) around its estimates (P,). NaN is a draw that failed."""

    def __init__(self, values: Floats, est: Floats) -> None:
        self.ordered = np.sort(np.ascontiguousarray(values.T))  # NaN comes last
        self.est = est
        self.count = np.count_nonzero(~np.isnan(self.ordered), axis=1)
        self.enough = self.count >= max(LEAST_FOR_INTERVAL, len(values) / 2)

    def percentile(self) -> Limits:
        return self._limits(np.zeros(len(self.est)))

    def bias_corrected(self) -> Limits:
        est = self.est[:, None]
        below = np.count_nonzero(self.ordered < est, axis=1)
        equal = np.count_nonzero(self.ordered == est, axis=1)
        return self._limits(special.ndtri((below + equal / 2) / np.maximum(self.count, 1)))

    def _ranked(self, rank: Ints) -> Floats:
        """Return each parameter's draw of this rank, from 1, or its most extreme one."""
        return self.ordered[np.arange(len(rank)), np.clip(rank, 1, self.count) - 1]

    def _limits(self, bias: Floats) -> Limits:
        """Move both tails by twice the `bias`, a normal quantile."""
        least, most = self._ranked(0 * self.count), self._ranked(self.count)
        usable = self.enough & np.isfinite(bias + self.est) & (most - least > CONSTANT * abs(most))
        shift = np.where(usable, 2 * bias, 0.0)
        gaps = self.count + 1
        below, above = (
            np.ceil(gaps * special.ndtr(own - Z_95) - 1e-9).astype(np.int64) - 1
            for own in (shift, -shift)
        )
        tails = (
            special.ndtri((np.count_nonzero(beyond, axis=1) + 1) / gaps) - own
            for beyond, own in ((self.ordered <= 0, shift), (self.ordered >= 0, -shift))
        )
        pvalue = np.minimum(2 * special.ndtr(np.minimum(*tails)), 1).round(12)
        found = self._ranked(below), self._ranked(gaps - above), pvalue
        return Limits(*np.where(usable, found, np.nan))


class Intervals(NamedTuple):
    """For R fits of P parameters."""

    limits: dict[str, Floats]  # (3, R, P) of each kind: lower, upper and pvalue
    drawn: Bools  # (R, P), where they stand in for the engine's
    scarce: Bools  # (R, P), where too few draws are defined
    failed: Ints  # (R,), how many resamples failed
    undefined: Ints  # (R,), the most of the others that leave any one parameter undefined

    @classmethod
    def blank(cls, shape: tuple[int, ...], *kinds: str) -> "Intervals":
        limits = {kind: np.full((3, *shape), np.nan) for kind in kinds}
        return cls(limits, *np.zeros((2, *shape), bool), *np.zeros((2, shape[0]), int))


def bootstrapped(bootstrap: Bootstrap) -> Intervals:
    """Return both kinds of interval, so that models which differ only in that share the work."""
    est = bootstrap.original.fit.estimates.est
    found = Intervals.blank(est.shape, "percentile", "bias_corrected")
    for r, values in bootstrap.estimates():
        draws = Draws(values if len(values) else np.nan * est[r : r + 1], est[r])
        found.limits["percentile"][:, r] = draws.percentile()
        found.limits["bias_corrected"][:, r] = draws.bias_corrected()
        found.drawn[r] = True
        found.scarce[r] = ~draws.enough & np.isfinite(est[r])
        fitted = np.count_nonzero(~np.isnan(values).all(axis=1))
        found.failed[r] = len(values) - fitted
        found.undefined[r] = fitted - draws.count[np.isfinite(est[r])].min(initial=fitted)
    return found


def monte_carlo(original: Original, derived: Derived | None, count: int, seed: int) -> Intervals:
    """Draw the inputs from their normal distribution, and take percentiles of the outputs.

    An output without a standard error, as on a bound, keeps the engine's interval.
    """
    fit, stored = original.fit, original.fit.estimates
    found = Intervals.blank(stored.est.shape, "monte_carlo")
    if not (derived and derived.inputs.size and derived.outputs):
        return found
    inputs, covariance, outputs, function = derived
    roots, size = _roots(covariance), inputs.shape[1]
    streams = resampling_streams(original.batch, seed)
    for r in np.flatnonzero(np.isin(fit.status, CONVERGED)).tolist():
        points = inputs[r] + standard_normal(streams[r], (count, size)) @ roots[r]
        parts = np.array_split(points, 1 + points.size * size // (10 * VALUES_AT_ONCE))
        with np.errstate(all="ignore"):
            values = np.vstack([function(r, part) for part in parts if len(part)])
        draws = Draws(np.where(np.isfinite(values), values, np.nan), stored.est[r, outputs])
        found.limits["monte_carlo"][:, r, outputs] = draws.percentile()
        found.drawn[r, outputs] = stored.se[r, outputs] > 0
        found.scarce[r, outputs] = ~draws.enough & found.drawn[r, outputs]
        found.undefined[r] = count - draws.count[found.drawn[r, outputs]].min(initial=count)
    return found


def _roots(covariances: Floats) -> Floats:
    """Return A with A'A equal to each matrix, which ties and bounds may make singular."""
    covariances = np.where(np.isfinite(covariances), covariances, 0.0)
    sd = np.sqrt(np.maximum(np.diagonal(covariances, axis1=1, axis2=2), 0))
    unit = np.where(sd > 0, sd, 1.0)
    sizes, axes = np.linalg.eigh(covariances / (unit[:, :, None] * unit[:, None]))
    scaled = axes * np.sqrt(np.where(sizes > 1e-9, sizes, 0.0))[:, None]
    return np.asarray(scaled @ axes.swapaxes(1, 2) * sd[:, None])


def with_intervals(
    fit: BatchFit, found: Intervals, kind: str, count: int, withholds_pvalues: bool
) -> BatchFit:
    """Put the intervals of one kind in the fits, and warn of what failed."""
    old = fit.estimates
    lower, upper, pvalue = np.where(
        found.drawn, found.limits[kind], [old.lower, old.upper, old.pvalue]
    )
    if withholds_pvalues:
        pvalue[np.isnan(old.pvalue)] = np.nan
    df = None if old.df is None else np.where(found.drawn, np.nan, old.df)
    warnings = fit.warnings
    for numbers, text in (
        (found.failed, "resamples failed"),
        (found.undefined, "draws leave a parameter undefined"),
    ):
        for n in np.unique(numbers[numbers > 0]):
            warnings = warnings.add(numbers == n, f"{n} of {count} {text}.")
    warnings = warnings.add(
        found.scarce.sum(axis=1) > 0, "An interval that rests on too few is empty."
    )
    estimates = replace(old, lower=lower, upper=upper, pvalue=pvalue, df=df)
    return replace(fit, estimates=estimates, warnings=warnings)
