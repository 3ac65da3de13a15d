"""Tests of a whole model, and its fit indices."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from simstudy.core import Bools, Floats, Test, Texts
from simstudy.engines.sem.fitting import reference
from simstudy.engines.sem.fitting.baseline import baseline
from simstudy.engines.sem.fitting.fitted import NOT_CONVERGED
from simstudy.engines.sem.fitting.normal_fit import NormalFit
from simstudy.engines.sem.model.cautions import why_untestable
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.packing import pack, triangle
from simstudy.models.lavaan.syntax.parameters import LEVELS
from simstudy.numerics.linalg.batched import diagonal
from simstudy.numerics.statistics import chi_square, scaled, scaling_factor

NO_RATIO = (
    "There is no likelihood ratio: RMSEA, CFI and TLI use chisq_score, and SRMR the semidefinite "
    "saturated model if the unrestricted one has no maximum."
)
NO_BASELINE = "CFI and TLI are undefined: the baseline model has no maximum."


class Tested(NamedTuple):
    tests: dict[str, Test]
    details: dict[str, Floats]  # shown for a single fit only
    statistic: Floats  # that the indices use
    saturated: list[Moments]  # of each group
    lacking: Bools  # where a fit converged but has no likelihood ratio
    testable: Bools


class ChiSquares(NamedTuple):
    """The statistics of a model and of its baseline model, for `units` a group."""

    statistic: Floats
    df: Floats | int
    null: Floats
    null_df: Floats | int
    units: Floats

    @np.errstate(all="ignore")
    def indices(self, suffix: str = "") -> dict[str, Floats]:
        """Return RMSEA, CFI and TLI."""
        statistic, df, null, null_df, units = self
        excess = np.maximum(statistic - df, 0)
        worst = np.maximum(excess, null - null_df)
        ratio = null / null_df
        return {
            f"rmsea{suffix}": np.where(df > 0, np.sqrt(excess / (df * units)), 0 * statistic),
            f"cfi{suffix}": np.where(worst == 0, 1.0, 1 - excess / worst),
            f"tli{suffix}": np.where(df > 0, (ratio - statistic / df) / (ratio - 1), 1 + 0 * null),
        }

    def robust_indices(self, mean: Floats, null_mean: Floats) -> dict[str, Floats]:
        """Return them with each statistic's excess over its mean under a true model."""
        statistic, null = self.statistic - mean + self.df, self.null - null_mean + self.null_df
        return self._replace(statistic=statistic, null=null).indices("_robust")


def total(parts: Any) -> Floats:
    return sum(parts)  # type: ignore[return-value]


def tested(fit: NormalFit) -> Tested:
    settings, df, converged = fit.settings, fit.structure.df, fit.converged
    found = [
        reference.saturated(s, settings.semidefinite, settings.robust, converged)
        for s in fit.samples
    ]
    deviance = total(own.deviance for own, _ in found)
    # A bounded fit is not in the space of an unrestricted saturated model.
    apart = fit.fell_back & (not settings.semidefinite)
    lacking = converged & (np.isnan(deviance) | apart)
    singletons = converged & ~np.logical_and.reduce([s.estimable for s in fit.samples])

    failed = Texts.none(len(fit)).put(singletons, fit.samples[0].singletons)
    for sample in fit.samples:
        failed = failed.put_all(sample.unpaired)
    failed = failed.put(~converged, NOT_CONVERGED)
    if reason := why_untestable(fit.structure.table):
        failed = failed.put(converged, reason)
    testable = failed.codes < 0
    unsaturated = failed.put(
        lacking & testable,
        "The saturated model has no maximum, as when the largest clusters do not outnumber the "
        "items. Use chisq_score.",
    ).put(apart & testable, "The model has no maximum with free variances. Use chisq_score.")
    ratio = chi_square(
        np.where(testable & ~lacking, fit.deviance - deviance, np.nan), df, unsaturated
    )
    score = chi_square(np.where(testable, fit.score, np.nan), df, failed)
    tests, details = {"chisq": ratio, "chisq_score": score}, {"loglik_saturated": -0.5 * deviance}
    if settings.robust:
        by_scores = scaling_factor(fit.score_variance, 0.0, score.df)
        factor = scaling_factor(total(own.trace for own, _ in found), fit.trace, ratio.df)
        details["scaling_factor"] = np.where(factor <= 0, by_scores, factor)
        tests = {
            "chisq": ratio,
            "chisq_scaled": scaled(ratio, details["scaling_factor"]),
            "chisq_score": score,
            "chisq_score_scaled": scaled(score, by_scores),
        }
    statistic = np.where(lacking, tests["chisq_score"].statistic, tests["chisq"].statistic)
    return Tested(tests, details, statistic, [moments for _, moments in found], lacking, testable)


def goodness(
    fit: NormalFit, test: Tested, in_full: bool
) -> tuple[dict[str, Floats], dict[str, Floats], Texts]:
    """Return the indices, the baseline's statistics, and all the fit's warnings."""
    settings, layout, rows = fit.settings, fit.structure.layout, fit.problem.rows
    baselines = [
        baseline(sample, predictors, settings.variances, settings.robust)
        for sample, predictors in zip(fit.samples, fit.structure.predictors, strict=True)
    ]
    null = test.statistic + total(own.deviance for own in baselines) - fit.deviance
    null_df = sum(own.df for own in baselines)
    df = fit.structure.df
    both = ChiSquares(test.statistic, df, null, null_df, rows / len(fit.samples))
    indices = both.indices()
    if settings.robust:
        mean = np.where(test.lacking, fit.score_variance, test.details["scaling_factor"] * df)
        mean = mean if df else 0 * test.statistic
        null_mean = mean + fit.trace - total(own.trace for own in baselines)
        indices |= both.robust_indices(mean, null_mean)
        if in_full:
            with np.errstate(all="ignore"):
                statistic = test.statistic * df / mean if df else test.statistic
                both = both._replace(statistic=statistic, null=null * null_df / null_mean)
            indices |= both.indices("_scaled")
    with_means = _has_mean_structure(fit)
    counted = np.where(test.testable, rows, np.nan)
    for sample, wanted, implied in zip(fit.samples, test.saturated, fit.moments, strict=True):
        for name, value in _srmr(layout, wanted, implied, with_means).items():
            indices[name] = indices.get(name, 0.0) + value * (sample.rows / counted)

    warnings = fit.warnings.add(test.lacking & test.testable, NO_RATIO)
    warnings = warnings.add(np.isnan(null) & test.testable, NO_BASELINE)
    warnings = with_undefined_srmr(warnings, indices, test.testable)
    details = {"baseline_chisq": null, "baseline_df": np.full(len(fit), float(null_df))}
    return indices, details, warnings


def with_undefined_srmr(warnings: Texts, indices: dict[str, Floats], where: Bools) -> Texts:
    for name, what in (("srmr_between", "between variance"), ("srmr_site", "variance of level 3")):
        text = f"{name} is undefined: a {what} is not positive."
        warnings = warnings.add(where & np.isnan(indices.get(name, 0.0)), text)
    return warnings


def rmsea_interval(
    statistic: Floats, df: Floats | int, units: Floats, name: str
) -> dict[str, Floats]:
    """Return the 90% limits: the noncentralities that put the statistic at 95% and at 5%."""
    limits = {}
    degrees = np.full(len(statistic), df)
    for side, share in (("lower", 0.95), ("upper", 0.05)):
        excess = 0 * statistic
        if (far := (degrees > 0) & (special.chdtr(degrees, statistic) > share)).any():
            excess[far] = special.chndtrinc(statistic[far], degrees[far], share)
        limits[f"{name}_{side}"] = np.sqrt(excess / (np.maximum(df, 1) * units))
    return limits


def _has_mean_structure(fit: NormalFit) -> Bools:
    """Say where lavaan models means: with groups, clusters, missing values or stated intercepts."""
    table = fit.structure.table
    means = [row for row in table.rows if row.op == "~1"]
    stated = any(row.line or (row.value is None) == (row.lhs in table.latent) for row in means)
    return ~fit.samples[0].complete | (stated or len(fit.samples) > 1 or bool(fit.settings.cluster))


def _srmr(
    layout: Layout, wanted: Moments, implied: Moments, with_means: Bools
) -> dict[str, Floats]:
    """Return root mean square residuals: of correlations by level, or in SDs of a single level."""

    def root_mean_square(residuals: Floats) -> Floats:
        return np.sqrt(np.ascontiguousarray(residuals**2).mean(axis=1))

    if layout.levels == 1:
        sd = np.sqrt(diagonal(wanted.within))
        residuals = (wanted.within - implied.within) / (sd[:, :, None] * sd[:, None])
        both = np.c_[pack(residuals), (wanted.mean - implied.mean) / sd]
        plain = root_mean_square(pack(residuals))
        return {"srmr": np.where(with_means, root_mean_square(both), plain)}
    found = {}
    for k, name in enumerate(LEVELS[: layout.levels], 1):
        first, second = (
            _packed_correlations(own.covariances[k - 1], layout.places(k))
            for own in (wanted, implied)
        )
        found[f"srmr_{name}"] = root_mean_square(first - second)
    return found


def _packed_correlations(matrices: Floats, places: list[int]) -> Floats:
    """Return those of some items, NaN where a variance is not positive."""
    p, flat = matrices.shape[1], matrices.reshape(len(matrices), -1)
    rows, columns = (np.array(places, np.int64)[own] for own in triangle(len(places)))
    variances = flat[:, :: p + 1]
    sd = np.sqrt(np.where((variances > 0) & (variances < np.inf), variances, np.nan))
    return flat.take(rows * p + columns, 1) / (sd.take(rows, 1) * sd.take(columns, 1))
