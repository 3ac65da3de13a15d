"""True values and intervals where a variance between clusters is truly zero."""

import numpy as np
import pytest
from conftest import draw
from scipy import stats

import simstudy
from engines.sem.test_studies import study
from engines.sem.truth.test_truth import truth

TEAMS = {"preset": "configural", "items": 4, "clusters": 200, "cluster_size": 8}
MISFIT = {"add": {"within": "y1 ~~ 0.2*y2"}}  # which leaves the models the generating values


@pytest.mark.parametrize("misfit", [{}, MISFIT])
@pytest.mark.parametrize("ordered", [False, True])
def test_what_has_no_variance_has_no_true_standardised_value(ordered, misfit):
    population = TEAMS | misfit | {"icc": 0, "between_residual": [0, 0.1, 0.1, 0.1]}
    population |= {"thresholds": [0, 1]} if ordered else {}
    settings = {"standardized": True} | ({"ordered": True} if ordered else {})
    found = truth(population, "configural", **settings)
    assert found.null_true == (not misfit)
    for name in ("std(fb=~y1.l2)", "std(fb=~y2.l2)", "std(fb~~fb.l2)", "std(y1~~y1.l2)"):
        assert name not in found.values
        assert "variance is zero" in found.reasons[name]
    assert found.values["fb~~fb.l2"] == 0
    assert found.values["std(y2~~y2.l2)"] == pytest.approx(1)

    found = truth(population | {"icc": 0.2}, "configural", **settings)
    assert found.values["std(fb=~y1.l2)"] == pytest.approx(1)
    assert found.values["std(y1~~y1.l2)"] == 0


def coverage(results, model, name):
    rows = results.estimates.query("model == @model and parameter == @name")
    return rows.true.between(rows.lower, rows.upper).mean()


def test_intervals_hold_shares_of_zero(tmp_path):
    count = 600
    free = {"preset": "configural", "diagnostics": ["icc", "reliability"]}
    models = {"free": free, "bounded": free | {"variances": "bounded"}}
    results = study(tmp_path, TEAMS | {"icc": 0, "between_residual": 0.1}, count, **models)
    error = 3.5 * (0.05 * 0.95 / count) ** 0.5
    for name in ("icc(fw)", "omega_between(fb)"):
        assert coverage(results, "free", name) == pytest.approx(0.95, abs=error)
        assert coverage(results, "bounded", name) == pytest.approx(0.975, abs=error)


def test_intervals_hold_a_reliability_of_one(tmp_path):
    count = 600
    model = {"preset": "configural", "diagnostics": ["level_reliability"]}
    results = study(tmp_path, TEAMS | {"icc": 0.4}, count, m=model)
    error = 3.5 * (0.05 * 0.95 / count) ** 0.5
    assert coverage(results, "m", "composite_between(fb)") == pytest.approx(0.95, abs=error)


def test_with_few_clusters_the_robust_interval_of_an_icc_covers(tmp_path):
    """By the sandwich's error alone it covers 90%."""
    count = 2000
    model = {"preset": "configural", "diagnostics": ["icc"], "estimator": "MLR"}
    results = study(tmp_path, TEAMS | {"clusters": 20, "between_residual": 0.1}, count, m=model)
    error = 3.5 * (0.05 * 0.95 / count) ** 0.5
    assert coverage(results, "m", "icc(fw)") == pytest.approx(0.95, abs=error)


def test_the_icc_of_a_lone_item_has_nearly_the_exact_limits_of_the_analysis_of_variance():
    clusters, size = 30, 20
    syntax = "level: 1\n fw =~ 1*y1; y1 ~~ 0*y1\nlevel: 2\n fb =~ 1*y1; y1 ~~ 0*y1"
    data = draw(**TEAMS | {"clusters": clusters, "cluster_size": size})
    found = simstudy.fit(syntax, data, cluster="cluster").icc().set_index("parameter")
    by_cluster = data.groupby("cluster").y1
    ratio = size * by_cluster.mean().var() / by_cluster.var().mean()
    ratios = ratio / stats.f.ppf([0.975, 0.025], clusters - 1, clusters * (size - 1))
    exact = (ratios - 1) / (ratios - 1 + size)
    np.testing.assert_allclose(found.loc["icc(fw)", ["lower", "upper"]], exact, atol=0.005)


def test_with_skewed_data_the_robust_interval_of_an_icc_reaches_further_up(tmp_path):
    """With the skew that normal data give a variance, it covers 91%."""
    count = 2000
    population = TEAMS | {"clusters": 80, "icc": 0.4, "skewness": 2, "kurtosis": 7}
    model = {"preset": "configural", "diagnostics": ["icc"], "estimator": "MLR"}
    results = study(tmp_path, population | {"between_residual": 0.1}, count, m=model)
    assert coverage(results, "m", "icc(fw)") > 0.95 - 5 * (0.05 * 0.95 / count) ** 0.5


def test_intervals_hold_a_between_reliability_of_zero(tmp_path):
    count = 1500
    model = {"preset": "configural", "diagnostics": ["level_reliability"]}
    results = study(tmp_path, TEAMS | {"icc": 0, "between_residual": 0.1}, count, m=model)
    error = 3.5 * (0.05 * 0.95 / count) ** 0.5
    for name in ("alpha_between(fb)", "composite_between(fb)"):
        assert coverage(results, "m", name) == pytest.approx(0.95, abs=error)


def test_intervals_of_bounded_fits_hold_a_between_reliability_near_one(tmp_path):
    """By errors that count the bounds they cover 88%."""
    count = 400
    model = {"preset": "configural", "diagnostics": ["level_reliability"], "variances": "bounded"}
    results = study(tmp_path, TEAMS | {"icc": 0.3, "loading": [0.5, 0.6, 0.7, 0.9]}, count, m=model)
    error = 3.5 * (0.05 * 0.95 / count) ** 0.5
    for name in ("alpha_between(fb)", "composite_between(fb)"):
        assert coverage(results, "m", name) == pytest.approx(0.95, abs=error)


def test_alpha_of_precise_cluster_means_has_nearly_feldts_exact_limits():
    clusters, items = 40, 4
    data = draw(**TEAMS | {"clusters": clusters, "cluster_size": 500, "between_residual": 0.3})
    syntax = "level: 1\n fw =~ y1 + y2 + y3 + y4\nlevel: 2\n fb =~ 1*y1 + 1*y2 + 1*y3 + 1*y4\n"
    syntax += "\n".join(f"y{i} ~~ e*y{i}" for i in range(1, items + 1))
    found = simstudy.fit(syntax, data, cluster="cluster").level_reliability()
    row = found.set_index("parameter").loc["alpha_between(fb)"]
    ratios = stats.f.ppf([0.975, 0.025], clusters - 1, (clusters - 1) * (items - 1))
    np.testing.assert_allclose(row[["lower", "upper"]], 1 - (1 - row["est"]) * ratios, atol=0.01)
