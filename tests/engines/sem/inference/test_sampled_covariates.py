"""Every kind of interval counts the sampling error of the covariates' moments."""

import numpy as np
import pandas as pd
import pytest

import simstudy
from engines.sem.inference.test_like_with_like import added_to_variance, from_variance_of
from simstudy.core import Batch, Truth
from simstudy.engines import sem

DRAWN = {"intervals": "monte_carlo", "resamples": 20_000}


def rows(syntax, data, **settings):
    fit = simstudy.fit(syntax, data, standardized=True, **settings)
    return fit.parameters.set_index("parameter")


def width(row):
    return row["upper"] - row["lower"]


def rare_treatment(count=2000):
    data = pd.DataFrame({"x": 1.0 * (np.arange(count) < count // 10)})
    return data.assign(y=3 * data["x"] + np.random.default_rng(1).normal(size=count))


@pytest.mark.parametrize("settings", [DRAWN, {"estimator": "Bayes", "ess": 4000}])
def test_drawn_limits_of_a_standardised_slope_have_the_covariates_error(settings):
    data = rare_treatment()
    row = rows("y ~ x", data).loc["std(y~x)"]
    error = np.sqrt(row["se"] ** 2 + from_variance_of(data["x"], data.index, row["est"]))
    assert error > 1.4 * row["se"]
    found = rows("y ~ x", data, **settings).loc["std(y~x)"]
    assert width(found) == pytest.approx(2 * 1.96 * error, rel=0.06)


def test_a_bayesian_fit_has_one_standardised_solution_stored_or_not():
    data = rare_treatment(200)
    stored = rows("y ~ x", data, estimator="Bayes").loc["std(y~x)"]
    asked = simstudy.fit("y ~ x", data, estimator="Bayes").standardized().set_index("parameter")
    assert width(asked.loc["y~x"]) == pytest.approx(width(stored))


def test_no_draw_gives_a_covariate_a_negative_variance():
    """Its variance's error is nearly as large as the variance."""
    data = rare_treatment(10)
    assert np.isfinite(width(rows("y ~ x", data, estimator="Bayes").loc["std(y~x)"]))


def test_robust_draws_let_the_residuals_spread_depend_on_the_covariate():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"x": rng.normal(size=3000)})
    data["y"] = data["x"] + data["x"] ** 2 * rng.normal(size=3000) / 2
    given, modelled = (
        rows(syntax, data, estimator="MLR", **DRAWN).loc["std(y~x)"]
        for syntax in ("y ~ x", "y ~ x; x ~~ x")
    )
    apart = given["se"] ** 2 + from_variance_of(data["x"], data.index, given["est"])
    assert width(given) < 0.9 * 2 * 1.96 * np.sqrt(apart)  # the two variances rise together
    assert width(given) == pytest.approx(width(modelled), rel=0.04)


def test_an_ordinal_items_standardised_slope_has_the_covariates_error():
    data = rare_treatment(600)
    data["y"] = np.digitize(data["y"], [0, 1, 2.5]) + 1
    row = rows("y ~ x", data, ordered=["y"]).loc["std(y~x)"]
    expected = from_variance_of(data["x"], data.index, row["est"])
    assert added_to_variance(row) == pytest.approx(expected, rel=0.01)


def test_clusters_of_one_row_have_the_same_limits_beside_larger_ones():
    data = rare_treatment(40).assign(cluster=np.arange(40))
    row = rows("y ~ x", data, cluster="cluster")
    batch = Batch.of([data, data.assign(cluster=np.arange(40) // 4)])
    settings = {"syntax": "y ~ x", "cluster": "cluster", "estimator": "MLR", "standardized": True}
    together = sem.estimator(settings, batch.columns).fit(batch, Truth()).estimates
    assert together.upper[0, together.names.index("std(y~x)")] == row.loc["std(y~x)", "upper"]


def test_the_covariates_of_three_levels_are_sampled_by_site():
    rng = np.random.default_rng(3)
    site_of = np.repeat(np.arange(40), [2, 5] * 20)
    cluster = np.repeat(np.arange(140), [3, 6] * 70)
    site = site_of[cluster]
    x, w, v = (pd.Series(rng.exponential(size=n)) for n in (len(site), 140, 40))
    data = pd.DataFrame({"cluster": cluster, "site": site, "x": x})
    data = data.assign(w=w.to_numpy()[cluster], v=v.to_numpy()[site])
    data["y"] = data["x"] + data["w"] + data["v"] + rng.normal(size=len(site))
    data["y"] += rng.normal(size=140)[cluster] + rng.normal(size=40)[site]
    syntax = "level: 1\ny ~ x\nlevel: 2\ny ~ w\nlevel: 3\ny ~ v"
    found = rows(syntax, data, cluster=["cluster", "site"])
    for name, values, units in (("x", x, site), ("w.l2", w, site_of), ("v.l3", v, v.index)):
        row = found.loc[f"std(y~{name})"]
        expected = from_variance_of(values, units, row["est"])
        assert added_to_variance(row) == pytest.approx(expected, rel=1e-3)


def latent_predictor():
    rng, cluster = np.random.default_rng(4), np.repeat(np.arange(300), 5)
    data = pd.DataFrame({"cluster": cluster, "w": 2 * rng.normal(size=300)[cluster]})
    data["m"] = data["w"] + rng.normal(size=300)[cluster] + rng.normal(size=1500)
    data["y"] = data["m"] + rng.normal(size=300)[cluster] + rng.normal(size=1500)
    return data.assign(v=data["w"] / 2 + rng.normal(size=300)[cluster])


def test_a_latent_predictor_varies_with_the_covariate_beside_it():
    syntax, data = "level: 1\ny ~ m\nlevel: 2\ny ~ m + w", latent_predictor()
    given = rows(syntax, data, estimator="MLR")
    modelled = rows(f"{syntax}\nw ~~ w + m; m ~~ m", data, estimator="MLR")
    for name in ("std(y~m.l2)", "std(y~~y.l2)", "std(m~1.l2)"):
        assert width(given.loc[name]) == pytest.approx(width(modelled.loc[name]), rel=0.01)


@pytest.mark.parametrize("covariates", ["w", "w + v"])
def test_with_many_clusters_a_latent_predictors_posterior_is_the_likelihood(covariates):
    syntax, data = f"level: 1\ny ~ m\nlevel: 2\ny ~ m + {covariates}", latent_predictor()
    ml, bayes = (rows(syntax, data, estimator=name) for name in ("ML", "Bayes"))
    for name in ("y~m.l2", "y~w.l2", "m~~m.l2", "m~~w.l2"):
        error = ml.loc[name, "se"]
        assert bayes.loc[name, "est"] == pytest.approx(ml.loc[name, "est"], abs=0.3 * error)
        assert bayes.loc[name, "se"] == pytest.approx(error, rel=0.15)


def test_a_reliability_has_the_error_of_what_predicts_its_factor():
    data, rng = rare_treatment(500), np.random.default_rng(5)
    data = data.assign(**{f"y{i}": data["y"] + rng.normal(size=500) for i in (1, 2, 3)})
    syntax = "f =~ y1 + y2 + y3; f ~ x"
    given, modelled = (
        simstudy.fit(text, data, estimator="MLR").reliability().iloc[0]
        for text in (syntax, f"{syntax}; x ~~ x")
    )
    assert given["se"] < 0.95 * modelled["se"]
    assert width(given) == pytest.approx(width(modelled), rel=0.01)
