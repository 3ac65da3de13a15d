"""The scaled score test, and scaling factors where that of Satorra and Bentler (2001) fails."""

import numpy as np
import pytest
from conftest import draw

import simstudy
from engines.sem.test_search import batch_of, fitted
from simstudy.core import Truth
from simstudy.engines import sem
from simstudy.engines.sem.inference.difference import traces_at_general

SKEWED = {"skewness": 2, "kurtosis": 7}
MLR = {"estimator": "MLR"}


def test_the_scaled_score_test_keeps_its_level_on_skewed_data():
    batch = batch_of(2000, preset="configural", clusters=100, cluster_size=10, **SKEWED)
    tests = fitted(batch, preset="configural", **MLR).tests
    assert (tests["chisq_score"].pvalue < 0.05).mean() > 0.2
    assert 0.03 < (tests["chisq_score_scaled"].pvalue < 0.05).mean() < 0.07


def residuals(data, name, predictors):
    x = data.assign(one=1.0)[["one", *predictors]].to_numpy()
    return data[name].to_numpy() - x @ np.linalg.lstsq(x, data[name])[0]


@pytest.mark.parametrize("model", ["y ~ x + 0*z", "y ~ x + b*z; b == 0"])
def test_for_a_slope_it_is_the_heteroscedasticity_robust_score_test(model):
    data = draw(syntax="y ~ 0.5*x; x ~~ 0.4*z", rows=150, **SKEWED)
    scores = residuals(data, "y", ["x"]) * residuals(data, "z", ["x"])
    found = simstudy.fit(model, data, **MLR).statistics["chisq_score_scaled"]
    assert found == pytest.approx(scores.sum() ** 2 / (scores**2).sum(), rel=1e-5)


def test_groups_and_missing_values_scale_the_score_test_alike():
    sizes = {"clusters": 60, "cluster_size": {"values": [5, 7]}}
    data = draw(preset="configural", items=4, between_residual=0.1, **sizes, **SKEWED)

    def mean_of_score(rows, **options):
        found = simstudy.fit("configural", rows, **MLR, **options).statistics
        return found["df"] * found["chisq_score"] / found["chisq_score_scaled"]

    holed = data.assign(y1=data["y1"].mask(data.index == 0))
    assert mean_of_score(holed) == pytest.approx(mean_of_score(data), rel=0.01)
    half = data["cluster"] > 30
    apart = mean_of_score(holed[half]) + mean_of_score(holed[~half])
    assert mean_of_score(holed.assign(group=half), group="group") == pytest.approx(apart, rel=1e-4)


def test_satorras_factor_for_a_slope_is_its_robust_over_its_plain_variance():
    batch = batch_of(1, syntax="y ~ 0.5*x + 0.3*z; x ~~ 0.4*z", rows=150, **SKEWED)
    fits = [
        sem.estimator({"syntax": syntax} | MLR, batch.columns)._fitted(batch, Truth())
        for syntax in ("y ~ x + 0*z", "y ~ x + z")
    ]
    data = next(batch.frames())
    e, z = residuals(data, "y", ["x", "z"]), residuals(data, "z", ["x"])
    part, whole = traces_at_general(*fits, np.array([0]))
    # The restricted model's directions are taken at its own estimates, which differ a little.
    assert (whole - part)[0] == pytest.approx(np.mean((e * z) ** 2) / (e.var() * z.var()), rel=0.05)


def test_a_difference_has_a_scaled_test_where_the_factor_of_2001_is_negative():
    data = draw(preset="configural", items=5, between_residual=0.1, clusters=150, cluster_size=15)
    zero, free = (
        simstudy.fit("configural", data, between_residuals=kind, **MLR) for kind in ("zero", "free")
    )
    assert free.statistics["trace"] < zero.statistics["trace"]
    found = simstudy.compare(zero, free)
    assert found["chisq_diff_scaled"] == pytest.approx(found["chisq_diff"], rel=0.25)  # normal data
    assert found["message"] == ""


def test_the_scaled_likelihood_ratio_exists_wherever_the_plain_one_does():
    batch = batch_of(200, preset="configural", between_residual=0.3, clusters=30, cluster_size=20)
    fit = fitted(batch, preset="configural", between_residuals="zero", **MLR)
    saturated = fitted(batch, syntax=saturated_syntax(5), **MLR).measures["trace"]
    assert (saturated < fit.measures["trace"]).any()
    assert (fit.tests["chisq_scaled"].statistic > 0).all()


def saturated_syntax(items):
    block = "\n".join(f"y{a} ~~ y{b}" for a in range(1, items + 1) for b in range(1, a))
    return f"level: 1\n{block}\nlevel: 2\n{block}"
