"""Intervals and tests for linear combinations of the fixed effects, in any family."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from simstudy.core import Floats, Test, Texts
from simstudy.numerics.statistics import Z_95, quadratic_forms

SINGULAR = 1e-10  # an eigenvalue of the correlations of what is tested
SMOOTH = 4.0  # df, above which t's quantile is a polynomial in 1 / df, to twelve digits
UNTESTABLE = "The fit has no standard errors, or too few units to test so many coefficients."


class Table(NamedTuple):
    """Some parameters of the fits, each array (fits, parameters)."""

    est: Floats
    se: Floats
    lower: Floats
    upper: Floats
    pvalue: Floats
    df: Floats

    @classmethod
    def untested(cls, est: Floats, se: Floats, lower: Floats, upper: Floats) -> "Table":
        blank = np.full(est.shape, np.nan)
        return cls(est, se, lower, upper, blank, blank)

    @classmethod
    def wald(cls, est: Floats, se: Floats, free: Floats) -> "Table":
        """Return z tests, and intervals from the errors that there would be without bounds."""
        table = cls.untested(est, se, est - Z_95 * free, est + Z_95 * free)
        return table._replace(pvalue=2 * special.ndtr(-np.abs(est / se)))

    @classmethod
    def joined(cls, *tables: "Table") -> "Table":
        return cls(*map(np.hstack, zip(*tables, strict=True)))

    def take(self, parameters: slice | list[int]) -> "Table":
        return Table(*(column[:, parameters] for column in self))


class Reference(NamedTuple):
    """Wald's statistic over its q rows, times `scale`, has the law F(q, df2)."""

    df2: Floats
    scale: Floats | float = 1.0


def eigen(matrices: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues and vectors of symmetric matrices; NaN where one is not finite."""
    finite = np.asarray(np.isfinite(matrices).all(axis=(1, 2)))
    values, vectors = np.linalg.eigh(np.where(finite[:, None, None], matrices, 0))
    values[~finite] = np.nan
    return values, vectors


@cache
def _quantile_polynomial() -> Floats:
    series = np.polynomial.Chebyshev.interpolate(
        lambda inverse: special.stdtrit(1 / inverse, 0.975), 10, (0, 1 / SMOOTH)
    )
    return np.asarray(series.convert(kind=np.polynomial.Polynomial).coef[::-1])


def t_quantile(df: Floats) -> Floats:
    """Return the 97.5% point of t, in a tenth of the time that inverting its distribution takes."""
    quantile = np.polyval(_quantile_polynomial(), 1 / np.maximum(df, SMOOTH))
    if (few := df < SMOOTH).any():
        quantile[few] = special.stdtrit(df[few], 0.975)
    return np.asarray(quantile)


def f_test(statistic: Floats, rows: int, df2: Floats, pvalue: Floats) -> Test:
    message = Texts.none(len(pvalue)).put(np.isnan(pvalue), UNTESTABLE)
    return Test(statistic, np.full(len(pvalue), float(rows)), pvalue, message, df2)


class FixedEffects:
    """The estimates (R, p) and their covariance (R, p, p), with large-sample tests.

    A method for small samples overrides `joint`, and `df` if it has a faster way for single rows.
    """

    def __init__(self, est: Floats, covariance: Floats) -> None:
        self.est = est
        self.covariance = covariance

    def joint(self, rows: Floats) -> Reference:
        """Return the law of the test that the combinations `rows` (q, p) are all zero."""
        return Reference(np.full(len(self.est), np.inf))

    def df(self, rows: Floats) -> Floats:
        """Return the degrees of freedom (R, k) of each combination (k, p) on its own."""
        each = [self.joint(row[None]).df2 for row in rows]
        return np.reshape(each, (len(rows), len(self.est))).T

    @np.errstate(all="ignore")
    def combinations(self, rows: Floats) -> Table:
        """Return some combinations (k, p), with t intervals and tests."""
        est = (self.est[:, None] @ rows.T)[:, 0]
        df = self.df(rows)
        variance = quadratic_forms(np.tile(rows, (len(est), 1, 1)), self.covariance)
        se = np.where(df > 0, np.sqrt(variance), np.nan)
        margin = t_quantile(df) * se
        pvalue = 2 * special.stdtr(df, -np.abs(est / se))
        return Table(est, se, est - margin, est + margin, pvalue, df)

    @np.errstate(all="ignore")
    def test(self, rows: Floats) -> Test:
        """Test that the combinations `rows` (q, p) are all zero."""
        covariance = rows @ self.covariance @ rows.T
        se = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
        values, vectors = eigen(covariance / se[:, None] / se[..., None])
        scores = ((self.est[:, None] @ rows.T / se[:, None]) @ vectors)[:, 0]
        df2, scale = self.joint(rows)
        statistic = scale * (scores**2 / values).mean(axis=1)
        statistic[~((values[:, 0] > SINGULAR) & (df2 > 0))] = np.nan
        pvalue = special.fdtrc(len(rows), df2, statistic)
        large = np.isinf(df2)
        pvalue[large] = special.chdtrc(len(rows), len(rows) * statistic[large])
        return f_test(statistic, len(rows), df2, pvalue)
