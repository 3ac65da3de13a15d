"""Tests of a whole model, and its fit indices."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Test, Texts
from simstudy.engines.sem import reference
from simstudy.engines.sem.data import Sample, correlations
from simstudy.engines.sem.settings import ModelSettings
from simstudy.numerics.statistics import chi_square, scaled, scaling_factor


class Solution(NamedTuple):
    """What the tests need from R fits; NaN where a fit did not converge."""

    deviance: Floats
    score: Floats
    trace: Floats
    within: Floats
    between: Floats


class Goodness(NamedTuple):
    tests: dict[str, Test]
    indices: dict[str, Floats]
    details: dict[str, Floats]  # shown for a single fit only
    warnings: Texts


def goodness(fit: Solution, df: int, sample: Sample, settings: ModelSettings) -> Goodness:
    converged = ~np.isnan(fit.deviance)
    if settings.semidefinite:
        saturated = reference.semidefinite(sample, converged)
    else:
        saturated = reference.unrestricted(sample)
    lacking = converged & np.isnan(saturated.deviance)
    singletons = converged & (sample.rows == sample.cluster_count)

    failed = Texts.none(len(sample)).put(~converged, "The model did not converge.")
    failed = failed.put(
        singletons, "With one row per cluster, the two levels cannot be told apart."
    )
    unsaturated = failed.put(
        lacking & ~singletons,
        "The saturated model has no maximum, as when the largest clusters do not outnumber the "
        "items. "
        "Use chisq_score.",
    )
    tests = {"chisq": chi_square(fit.deviance - saturated.deviance, df, unsaturated)}
    details = {"loglik_saturated": -0.5 * saturated.deviance}
    if settings.estimator == "MLR":
        details["scaling_factor"] = scaling_factor(saturated.trace, fit.trace, tests["chisq"].df)
        tests["chisq_scaled"] = scaled(tests["chisq"], details["scaling_factor"])
    tests["chisq_score"] = chi_square(np.where(singletons, np.nan, fit.score), df, failed)

    statistic = np.where(lacking, tests["chisq_score"].statistic, tests["chisq"].statistic)
    null = statistic + reference.baseline(sample, settings.variances == "bounded") - fit.deviance
    p = len(sample.items)
    indices = fit_indices(statistic, df, null, p * (p - 1), sample.rows)
    details |= {"baseline_chisq": null, "baseline_df": np.full(len(sample), p * (p - 1.0))}
    substitute = reference.semidefinite(sample, lacking) if lacking.any() else saturated
    for level in ("within", "between"):
        wanted = np.where(
            lacking[:, None, None], getattr(substitute, level), getattr(saturated, level)
        )
        indices[f"srmr_{level}"] = srmr(wanted, getattr(fit, level))

    warnings = Texts.none(len(sample))
    for where, text in (
        (
            lacking,
            "The saturated model has no maximum: RMSEA, CFI and TLI use chisq_score, and SRMR the "
            "semidefinite solution.",
        ),
        (np.isnan(null), "CFI and TLI are undefined: the baseline model has no maximum."),
        (
            np.isnan(indices["srmr_between"]),
            "srmr_between is undefined: a between variance is not positive.",
        ),
    ):
        warnings = warnings.add(where & converged & ~singletons, text)
    return Goodness(tests, indices, details, warnings)


def fit_indices(
    statistic: Floats, df: int, null: Floats, null_df: int, rows: Floats
) -> dict[str, Floats]:
    """Return RMSEA, CFI and TLI from the statistics of the model and of the baseline."""
    excess = np.maximum(statistic - df, 0)
    worst = np.maximum(excess, null - null_df)
    with np.errstate(all="ignore"):
        ratio = null / null_df
        return {
            "rmsea": np.sqrt(excess / (df * rows)) if df else 0 * statistic,
            "cfi": np.where(worst == 0, 1.0, 1 - excess / worst),
            "tli": (ratio - statistic / df) / (ratio - 1) if df else 1 + 0 * null,
        }


def srmr(saturated: Floats, implied: Floats) -> Floats:
    """Return the root mean square difference of correlations, over p (p + 1) / 2 cells."""
    p = implied.shape[1]
    squares = np.ascontiguousarray((correlations(saturated) - correlations(implied)) ** 2)
    return np.sqrt(squares.reshape(len(squares), p * p).sum(axis=1) / (p * (p + 1)))
