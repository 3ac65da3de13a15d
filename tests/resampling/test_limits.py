"""Intervals and p-values from draws."""

import numpy as np
import pytest
from scipy import integrate, stats

import simstudy
from resampling.cases import MEDIATION, sample
from simstudy.core import Texts
from simstudy.numerics.statistics import chi_square
from simstudy.resampling.intervals import Draws
from simstudy.resampling.pvalues import referred


def test_percentile_limits_are_the_25th_draws_from_each_end():
    values = np.random.default_rng(1).permutation(np.arange(1.0, 1001))[:, None] - 10
    lower, upper, pvalue = Draws(values, np.array([490.0])).percentile()
    assert (lower[0], upper[0]) == (15, 966)
    assert pvalue[0] == pytest.approx(2 * 11 / 1001)


def test_bias_correction_recovers_the_interval_of_a_shifted_normal():
    grid = stats.norm.ppf(np.arange(1, 20001) / 20001)
    # On the log scale the draws lie 0.3 above the estimate, so the truth lies 0.3 below it.
    lower, upper, _ = Draws(np.exp(grid + 0.3)[:, None], np.ones(1)).bias_corrected()
    np.testing.assert_allclose(np.log([lower[0], upper[0]]), [-2.26, 1.66], atol=0.005)


@pytest.mark.parametrize("count", [200, 999, 1000])
@pytest.mark.parametrize("kind", ["percentile", "bias_corrected"])
def test_a_p_value_is_below_5_percent_when_the_interval_excludes_zero(kind, count):
    rng = np.random.default_rng(2)
    est = rng.uniform(1, 3, 2000) * rng.choice([-1, 1], 2000)
    lower, upper, pvalue = getattr(Draws(est + rng.normal(size=(count, 2000)), est), kind)()
    assert 0.3 < (pvalue < 0.05).mean() < 0.7
    np.testing.assert_array_equal(pvalue < 0.05, (lower > 0) | (upper < 0))


def test_an_interval_of_too_few_or_of_constant_draws_is_empty():
    values = np.random.default_rng(3).normal(size=(200, 4))
    values[100:, 0] = values[99:, 1] = values[:, 2] = np.nan
    values[:, 3] = 1.0
    for limits in Draws(values, np.zeros(4)).percentile():
        assert np.isnan(limits).tolist() == [False, True, True, True]


def test_a_bootstrap_p_value_counts_ties_and_the_data_but_not_failures():
    plain = chi_square(np.array([2.0, 0.0, 2.0]), 1, Texts.none(3))
    statistics = np.r_[np.zeros(25), 2.0, 3.0, 4.0, np.nan, np.nan]
    test = referred(plain, [(0, statistics), (1, statistics), (2, statistics[10:])])
    np.testing.assert_allclose(test.pvalue, [4 / 29, 1, np.nan])
    assert test.message[0] == "2 of 30 resamples failed."
    assert "Too few" in test.message[2]


def test_monte_carlo_limits_are_quantiles_of_the_product_of_normals():
    data, count = sample(clusters=10), 100_000
    wald = simstudy.fit(MEDIATION, data).parameters.set_index("parameter")
    fit = simstudy.fit(MEDIATION, data, intervals="monte_carlo", resamples=count)
    table = fit.parameters.set_index("parameter")
    a, b = (stats.norm(*wald.loc[name, ["est", "se"]]) for name in ("m~x", "y~m"))
    grid = np.linspace(*a.ppf([1e-9, 1 - 1e-9]), 20_000)
    for side, share in (("lower", 0.025), ("upper", 0.975)):
        below = b.cdf(table.loc["ind", side] / grid)
        chance = integrate.trapezoid(a.pdf(grid) * np.where(grid > 0, below, 1 - below), grid)
        assert chance == pytest.approx(share, abs=4 * np.sqrt(0.025 * 0.975 / count))
    assert table.drop("ind").equals(wald.drop("ind"))
    assert table.loc["ind", "se"] == wald.loc["ind", "se"]


def test_monte_carlo_intervals_serve_ties_and_standardised_values():
    syntax = "f =~ y1 + l*y2 + l*y3 + y4; twice := 2*l"
    data, settings = sample(clusters=400), {"standardized": True, "diagnostics": ["reliability"]}
    wald = simstudy.fit(syntax, data, **settings).parameters
    drawn = simstudy.fit(syntax, data, intervals="monte_carlo", resamples=4000, **settings)
    derived = wald["parameter"].str.match(r"twice|std\(f=~|omega")
    gaps = (drawn.parameters[["lower", "upper"]] - wald[["lower", "upper"]]).div(wald["se"], axis=0)
    assert derived.sum() == 6
    assert 0 < gaps[derived].abs().min(axis=None) < gaps[derived].abs().max(axis=None) < 0.25
