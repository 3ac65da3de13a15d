"""The test of a whole ordinal model, its fit indices, and the test between two models."""

import numpy as np

from simstudy.core import Comparison, Floats, Ints, Texts
from simstudy.engines.sem.fitting.fitted import NOT_CONVERGED
from simstudy.engines.sem.fitting.ordinal_fit import OrdinalFit
from simstudy.engines.sem.inference.assessment import Assessment
from simstudy.engines.sem.inference.goodness import ChiSquares, rmsea_interval, with_undefined_srmr
from simstudy.engines.sem.model.packing import pack
from simstudy.engines.sem.model.statistics import covariance_matrices
from simstudy.engines.sem.objectives.implied_statistics import by_all_parameters
from simstudy.engines.sem.objectives.sandwich import (
    Traces,
    Weighted,
    difference_traces,
    scaled_test,
    within_equalities,
)
from simstudy.numerics.linalg.batched import correlations, diagonal
from simstudy.numerics.statistics import ROUNDING

NO_VARIANCE = 1e-5  # a share between clusters that stands for the bound of zero


def assessed(fit: OrdinalFit, with_interval: bool) -> Assessment:
    """The baseline model fixes the items' covariances at 0, and fits all else exactly."""
    problem = fit.problem
    failed = Texts.none(len(fit)).put(~fit.converged, NOT_CONVERGED)
    scaled = scaled_test(fit.statistic, fit.df, fit.traces, True, failed)

    tested = fit.structure.statistics.associations
    null = np.zeros(len(fit))
    null_df = np.zeros(len(fit))
    for values, weights in zip(problem.values, problem.weights, strict=True):
        null += (np.nan_to_num(values) ** 2 * tested * weights).sum(axis=1)
        null_df += ((weights > 0) & tested).sum(axis=1)
    traces = fit.traces_among(tested)
    null_scaled = scaled_test(null, null_df, Traces(*map(fit.spread, traces)), True, failed).test

    units = problem.rows / len(fit.samples) - 1
    both = ChiSquares(fit.statistic, fit.df, null, null_df, units)
    of_scaled = both._replace(statistic=scaled.test.statistic, null=null_scaled.statistic)
    indices = {"chisq": fit.statistic}  # no test, since it is not chi-square
    indices |= both.indices() | of_scaled.indices("_scaled") | _srmr(fit)
    if with_interval:
        indices |= rmsea_interval(scaled.test.statistic, fit.df, units, "rmsea_scaled")
    return Assessment(
        {
            "iterations": fit.found.iterations.astype(float),
            "rows_used": problem.rows,
            "npar": fit.npar,
        },
        with_undefined_srmr(fit.warnings, indices, fit.converged),
        {"chisq_scaled": scaled.test},
        indices,
        {
            "df": fit.df,
            "scaling_factor": scaled.factor,
            "shift": scaled.shift,
            "baseline_chisq": null,
            "baseline_chisq_scaled": null_scaled.statistic,
            "baseline_df": null_df,
        },
        {},
        [sample.moments for sample in fit.samples],
        [sample.harmonic_size for sample in fit.samples],
    )


def correlation_residuals(fit: OrdinalFit, group: int) -> Floats:
    """Return each level's residuals: of correlations, or at one level in the sample's SDs."""
    variables = fit.structure.variables
    sample = covariance_matrices(variables, fit.own(fit.problem.values[group]))
    implied = covariance_matrices(variables, fit.points[group].values)
    variances = diagonal(sample)
    if variables.levels == 1:
        sd = np.sqrt(variances[0])
        return (sample - implied) / (sd[:, :, None] * sd[:, None])
    sample[1] *= (variances[1] > NO_VARIANCE * variances[0])[:, None]
    return np.array([correlations(sample[k]) - correlations(implied[k]) for k in (0, 1)])


def _srmr(fit: OrdinalFit) -> dict[str, Floats]:
    variables = fit.structure.variables
    names = ("srmr",) if variables.levels == 1 else ("srmr_within", "srmr_between")
    out = {name: np.zeros(len(fit)) for name in names}
    for g, sample in enumerate(fit.samples):
        observed = ~np.isnan(covariance_matrices(variables, fit.own(sample.found.values)))
        squares = np.where(observed, correlation_residuals(fit, g) ** 2, 0.0)
        for k, name in enumerate(names):
            own = np.array([k + 1 in item.levels for item in variables.items])
            total, count = (
                np.ascontiguousarray(pack(cells[k][:, own][:, :, own])).sum(axis=1)
                for cells in (squares, observed)
            )
            mean = total / np.where(count > 0, count, np.nan)
            out[name] += fit.spread(np.sqrt(mean)) * sample.rows / fit.problem.rows
    return out


def weighted_groups(fit: OrdinalFit) -> list[Weighted]:
    """Return the converged fits' groups, with slopes by all parameters that equalities leave."""
    implied = by_all_parameters(fit.structure)
    groups = [
        Weighted(implied[g].slopes(point).jacobian, fit.weights[g], fit.covariances[g])
        for g, point in enumerate(fit.points)
    ]
    return within_equalities(groups, fit.structure.space(False))


def compared(restricted: OrdinalFit, general: OrdinalFit, status: Ints) -> Comparison:
    """The plain difference is not chi-square, so only the scaled one is a test."""
    both = restricted.converged & general.converged
    message = Texts.none(len(both)).put(~both, "One of the two models did not converge.")
    df = restricted.df - general.df
    difference = restricted.statistic - general.statistic
    difference[np.abs(difference) < ROUNDING] = 0.0
    narrow = dict(zip(restricted.structure.labels, weighted_groups(restricted), strict=True))
    wide = [own.take(both[general.sets]) for own in weighted_groups(general)]
    traces = np.full((2, len(both)), np.nan)
    traces[:, both] = difference_traces(
        wide,
        [narrow[label].jacobian[both[restricted.sets]] for label in general.structure.labels],
        [own.jacobian * (own.weights[:, None] > 0) for own in wide],
    )
    scaled = scaled_test(difference, df, Traces(*traces), True, message)
    return Comparison(status, {"chisq_diff_scaled": scaled.test}, {"chisq_diff": difference})
