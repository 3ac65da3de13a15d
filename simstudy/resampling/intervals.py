"""A batch's intervals and p-values, by a bootstrap or by Monte Carlo draws of the estimates."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simstudy.core import CONVERGED, BatchFit, Bools, Derived, Floats, Ints, Original
from simstudy.resampling.bootstrap import Bootstrap, resampling_streams
from simstudy.resampling.limits import Draws
from simstudy.sampling.ziggurat import standard_normal

VALUES_AT_ONCE = 200_000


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
    if not (derived and derived.inputs and derived.outputs):
        return found
    assert fit.covariance is not None
    inputs, outputs, function = derived
    roots = _roots(fit.covariance()[:, inputs][:, :, inputs])
    streams = resampling_streams(original.batch, seed)
    for r in np.flatnonzero(np.isin(fit.status, CONVERGED)).tolist():
        points = (
            stored.est[r, inputs] + standard_normal(streams[r], (count, len(inputs))) @ roots[r]
        )
        parts = np.array_split(points, 1 + points.size * len(inputs) // (10 * VALUES_AT_ONCE))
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
