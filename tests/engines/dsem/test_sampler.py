"""The dsem sampler's parts against closed forms and ArviZ, and the whole by calibration."""

import runpy
import warnings

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from scipy import linalg, signal, stats

import simstudy
from simstudy.engines.dsem.model.process import read_process
from simstudy.engines.dsem.model.stationary import stationary_covariance
from simstudy.numerics.mcmc.diagnostics import diagnose, summarise

CALIBRATION = runpy.run_path(str(ROOT / "benchmarks" / "dsem_calibration.py"))


@pytest.mark.parametrize(
    "syntax",
    [
        "a ~ lag(a)",
        "a ~ lag(a) + lag(a, 2)",
        "a ~ lag(a) + lag(b); b ~ a + lag(b)",
        "a ~ lag(a) + lag(c); b ~ a + lag(b); c ~ lag(b) + lag(c)",
        "a ~ lag(a, 2) + lag(b); b ~ lag(a) + lag(b)",
        "a ~ lag(a, 3) + lag(c); b ~ a + lag(b); c ~ b + lag(a, 2)",
    ],
)
def test_stationary_covariance_solves_the_lyapunov_equation(syntax):
    process, rng = read_process(syntax), np.random.default_rng(1)
    p, n = len(process.series), len(process.series) * process.lags
    values = rng.normal(0, 0.7, (len(process.coefficients), 83))
    correlation = 0.6 * np.eye(p) + 0.4
    found, stable = stationary_covariance(process.dynamics(values, correlation)), 0
    for person, ours in zip(values.T, found.T, strict=True):
        paths = np.zeros((p, n + p))
        paths[tuple(process.slopes[2 * p :].T)] = person[2 * p :]
        solved = np.linalg.inv(np.eye(p) - paths[:, n:])
        transition, noise = np.eye(n, k=p), np.zeros((n, n))
        transition[-p:] = solved @ paths[:, :n]
        solved = solved * np.exp(person[p : 2 * p] / 2)
        noise[-p:, -p:] = solved @ correlation @ solved.T
        if np.abs(np.linalg.eigvals(transition)).max() < 1:
            stable += 1
            expected = linalg.solve_discrete_lyapunov(transition, noise)
            np.testing.assert_allclose(ours, expected, rtol=1e-7, atol=1e-8)
        else:
            assert not np.isfinite(ours).all()
    assert 15 < stable < 81


def test_a_trend_puts_the_series_on_the_lines_that_they_tend_to():
    process = read_process("a ~ lag(a, 2) + lag(b) + time; b ~ a + lag(b) + time")
    assert process.series == ("time", "a", "b")
    values = np.r_[np.zeros(6), 0.3, -0.2, 0.5, 0.4, 0.6, -0.1][:, None]
    dynamics = process.dynamics(values, np.eye(3))._replace(trend=0)
    dynamics.line[:, 0, 0] = 7.0, 1.0
    stationary_covariance(dynamics)
    a, b = [0.0, 0.0], [0.0]
    for time in range(-200, 9):
        a.append(0.3 * a[-2] - 0.2 * b[-1] + 0.5 * time)
        b.append(0.4 * a[-1] + 0.6 * b[-1] - 0.1 * time)
    expected = [[7, a[-2], b[-2]], [1, a[-1] - a[-2], b[-1] - b[-2]]]
    np.testing.assert_allclose(dynamics.line[..., 0], expected)


@pytest.mark.parametrize("length", [40, 501])
def test_diagnostics_equal_arviz(length):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import arviz
    noise = np.random.default_rng(2).normal(size=(4, length))
    draws = np.array(
        [
            *(signal.lfilter([1], [1, -phi], noise) for phi in (0, 0.9, -0.6)),
            np.round(noise, 1),  # ties, as rejected steps make them
            noise + np.c_[[0, 0, 0, 2]],
            noise * np.c_[[1, 1, 1, 4]],
            np.exp(5 * noise),
        ]
    )
    found = diagnose(draws)
    np.testing.assert_allclose(found.rhat, [arviz.rhat(x) for x in draws], rtol=1e-9)
    for ours, method in ((found.ess_bulk, "bulk"), (found.ess_tail, "tail")):
        np.testing.assert_allclose(ours, [arviz.ess(x, method=method) for x in draws], rtol=1e-9)


def test_a_parameter_that_never_moves_has_no_diagnostics():
    assert np.isnan(diagnose(np.full((1, 4, 100), 0.1))).all()


@pytest.mark.parametrize("count", [1000, 1013])
def test_pvalue_is_below_alpha_exactly_when_the_interval_excludes_zero(count):
    draws = np.arange(count) - np.arange(0.5, 60)[:, None]
    found = summarise((), np.r_[draws, -draws])
    excludes = (found.lower > 0) | (found.upper < 0)
    np.testing.assert_array_equal(found.pvalue < 0.05, excludes)
    assert excludes.sum() == 2 * ((count - 1) // 40)


@pytest.mark.parametrize("slope", [0, 0.1])
def test_posterior_with_gaps_equals_integration_over_a_grid(slope):
    """The likelihood is the normal density of the observed values, with covariances phi^gap."""
    time = np.array([1, 2, 3, 6, 7, 9, 10, 11, 15, 16, 17, 18])
    y = np.array([2.5, 1.9, 1.1, -0.4, 0.3, 1.2, 0.8, 1.9, -1.0, -1.4, -0.2, 0.4])
    trend = f"+ {slope}*time\nlevel: 2\n time ~ 0*1" if slope else "\nlevel: 2"
    syntax = f"level: 1\n y ~ lag(y) {trend}\n y ~~ 0*y\n y ~ 0*1"
    priors = {"y~lag(y)": {"mean": 0.2, "sd": 0.5}, "y~~y": {"mean": 1, "sd": 0.5}}
    data = pd.DataFrame({"subject": 1, "time": time, "y": y})
    fit = simstudy.fit(syntax, data, engine="dsem", priors=priors, ess=10_000)

    phi, variance = np.linspace(-0.9975, 0.9975, 400)[:, None], np.linspace(0.02, 5, 500)
    shape = phi[..., None] ** np.abs(time - time[:, None]) / (1 - phi[..., None] ** 2)
    y = y - slope * (time / (1 - phi) - phi / (1 - phi) ** 2)
    squares = (np.linalg.solve(shape, y[..., None])[..., 0] * y).sum(axis=1)
    log_size = np.linalg.slogdet(shape)[1]
    density = np.exp(-0.5 * (squares[:, None] / variance + log_size[:, None])) / variance**6
    density *= stats.norm.pdf(phi, 0.2, 0.5) * stats.gamma.pdf(variance, 4, scale=0.25)
    density /= density.sum()
    for name, grid in (("y~lag(y)", phi), ("y~~y", variance)):
        mean = (density * grid).sum()
        sd = np.sqrt((density * (grid - mean) ** 2).sum())
        assert fit.draws()[name].mean() == pytest.approx(mean, abs=4 * sd / 100)
        assert fit.draws()[name].std() == pytest.approx(sd, rel=0.04)


@pytest.mark.parametrize(("case", "count"), [("central", 80), ("gaps", 100), ("two_lags", 30)])
def test_ranks_are_uniform(case, count):
    found = CALIBRATION["ranks"](CALIBRATION["CASES"][case], count, thin=5, seed=0)
    assert min(map(CALIBRATION["uniformity"], found.values())) * len(found) > 0.01


def test_the_test_of_ranks_can_fail():
    ranks = np.random.default_rng(0).integers(40, size=100)
    assert CALIBRATION["uniformity"](ranks) > 0.05
    assert CALIBRATION["uniformity"](ranks // 2 + 10) < 1e-4
