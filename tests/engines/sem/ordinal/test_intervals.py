"""Intervals for what varies between clusters, with ordinal items."""

import numpy as np
import pytest
from scipy import stats

import simstudy

from .test_fit import DATA, TEAMS, by_name
from .test_study import CONFIGURAL, run

POPULATION = {"preset": "configural", "items": 4, "clusters": 200, "cluster_size": 10}


def misses(results, model, pattern):
    """Return the shares of intervals that lie below the true value, and above it."""
    rows = results.estimates.query("model == @model")
    rows = rows[rows.parameter.str.fullmatch(pattern)]
    assert rows.lower.lt(rows.est).all()
    assert rows.upper.gt(rows.est).all()
    return np.array([(rows.upper < rows.true).mean(), (rows.lower > rows.true).mean()])


def test_without_between_residuals_intervals_miss_as_often_on_either_side(tmp_path):
    """Symmetric ones lie below the factor's variance in 7%, and always hold the residuals' 0."""
    count = 1500
    models = {"tied": CONFIGURAL, "free": CONFIGURAL | {"preset": "unconstrained"}}
    results = run(tmp_path, POPULATION | {"thresholds": [0], "between_residual": 0}, models, count)
    error = (0.025 * 0.975 / count) ** 0.5
    for name in ("fb~~fb.l2", "icc"):
        np.testing.assert_allclose(misses(results, "tied", name), 0.025, atol=3.5 * error)
    assert 0.02 < misses(results, "free", r"y\d~~y\d.l2").sum() < 0.07


def test_intervals_hold_an_icc_of_zero(tmp_path):
    count = 500
    population = POPULATION | {"thresholds": [0], "icc": 0, "between_residual": 0.1}
    models = {"m": CONFIGURAL | {"diagnostics": ["icc", "reliability"]}}
    results = run(tmp_path, population, models, count)
    for name in ("fb~~fb.l2", "icc", r"icc\(fw\)", r"omega_between\(fb\)"):
        missed = misses(results, "m", name).sum()
        assert missed == pytest.approx(0.05, abs=3.5 * (0.05 * 0.95 / count) ** 0.5)


def test_away_from_the_bounds_a_variance_has_the_limits_of_a_mean_square():
    fit = simstudy.fit(
        "level: 1\nu2 ~~ u3\nlevel: 2\nu2 ~~ 0*u3", DATA, ordered=True, cluster="team"
    )
    assert "bound" not in (fit.warnings or "")
    table, clusters = by_name(fit.parameters), DATA.team.nunique()
    row = table.loc["u3~~u3.l2"]
    mean_square = row.se * (clusters / 2) ** 0.5
    assert mean_square > row.est
    wanted = mean_square * clusters / stats.chi2.ppf([0.975, 0.025], clusters - 1)
    np.testing.assert_allclose(
        [row.lower, row.upper], wanted - (mean_square - row.est), atol=0.005 * row.se
    )
    for _, row in table.loc[["u2~~u3", "u3|t1.l2"]].iterrows():
        assert row.upper - row.est == pytest.approx(row.est - row.lower)


def test_a_function_of_one_variance_has_that_function_of_its_limits():
    syntax = simstudy.fit("configural", DATA, **TEAMS).syntax
    fit = simstudy.fit(f"{syntax}\nrest := 1 - icc", DATA, ordered=True, cluster="team")
    limits = by_name(fit.parameters)[["lower", "upper"]]
    variance = limits.loc["fb~~fb.l2"].to_numpy()
    wanted = variance / (1 + variance)
    np.testing.assert_allclose(limits.loc["icc"], wanted, atol=2e-3)
    np.testing.assert_allclose(
        by_name(fit.icc()).loc["icc(fw)", ["lower", "upper"]], wanted, atol=2e-3
    )
    np.testing.assert_allclose(limits.loc["rest"], 1 - wanted[::-1], atol=2e-3)
