"""Studies of ordinal items: true values, empty categories, and the level of tests."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtri
from typer.testing import CliRunner

import simstudy
from simstudy.cli import app
from simstudy.engines.sem.observed.polychorics import stages

CUTS = [-0.5, 0.3, 1.2]
ONE_LEVEL = {"preset": "configural", "items": 4, "rows": 300, "thresholds": CUTS}
TWO_LEVELS = {"preset": "configural", "items": 4, "clusters": 200, "cluster_size": 8}
TWO_LEVELS |= {"between_residual": 0.1, "thresholds": CUTS}
FOUR = {"syntax": "fw =~ y1 + y2 + y3 + y4", "ordered": True, "std_lv": True}
CONFIGURAL = {"preset": "configural", "ordered": True}


def run(out, population, models, replications=1, **more):
    design = {"seed": 3, "replications": replications, "populations": {"p": population}}
    return simstudy.run(design | {"models": models} | more, out, workers=1, progress=False)


def true_values(results):
    return results.estimates.groupby(["model", "parameter"], observed=True).true.first()


def test_true_values_are_on_the_models_own_scale(tmp_path):
    models = {"delta": FOUR, "theta": FOUR | {"parameterization": "theta"}}
    true = true_values(run(tmp_path, ONE_LEVEL, models))
    for model, unit in (("delta", 1), ("theta", 0.51**0.5)):
        assert true[model, "fw=~y2"] == pytest.approx(0.7 / unit)
        assert true[model, "y2|t3"] == pytest.approx(1.2 / unit)


@pytest.mark.parametrize("residuals", ["free", "zero"])
def test_true_and_false_models_share_their_true_values_with_continuous_ones(residuals, tmp_path):
    shared = {"standardized": True, "between_residuals": residuals, "diagnostics": ["icc"]}
    models = {"ordinal": CONFIGURAL | shared, "continuous": {"preset": "configural"} | shared}
    results = run(tmp_path, TWO_LEVELS, models)
    true = true_values(results)
    for name in ("std(fw=~y1)", "std(fb=~y1.l2)", "std(y1~~y1)", "icc"):
        assert true["ordinal", name] == pytest.approx(true["continuous", name])
    total = 1 + 0.49 * 0.25 + 0.1
    assert true["ordinal", "y1|t3.l2"] == pytest.approx(1.2 * (total / 0.51) ** 0.5)
    assert true["ordinal", "icc(y1)"] == pytest.approx(1 - 1 / total)
    assert set(results.tests.query("model == 'ordinal'").null_true) == {residuals == "free"}


def test_a_covariate_that_is_cut_leaves_thresholds_without_true_values(tmp_path):
    population = {"syntax": "y ~ 0.5*x", "rows": 200}
    models = {"m": {"syntax": "y ~ x", "ordered": True, "standardized": True}}
    only_y = true_values(run(tmp_path / "a", population | {"thresholds": {"y": CUTS}}, models))
    both = true_values(run(tmp_path / "b", population | {"thresholds": CUTS}, models))
    assert only_y["m", "std(y|t1)"] == pytest.approx(CUTS[0])
    assert np.isnan(both["m", "std(y|t1)"])
    assert both["m", "std(y~x)"] == pytest.approx(0.5 / 1.25**0.5)


def test_an_intercept_that_differs_is_found_by_the_model_that_unties_it(tmp_path):
    syntax = "fw =~ 1*y1 + 1*y2 + 1*y3 + 1*y4; fw ~ c(0, 0.3)*1; y3 ~ c(0, 0.5)*1"
    population = {"syntax": syntax, "groups": 2, "rows": 300, "thresholds": CUTS}
    tied = FOUR | {"group": "group", "group_equal": ["thresholds", "loadings", "intercepts"]}
    results = run(tmp_path, population, {"tied": tied, "partial": tied | {"group_partial": "y3~1"}})
    assert dict(zip(results.tests.model, results.tests.null_true, strict=True)) == {
        "tied": False,
        "partial": True,
    }
    assert true_values(results)["partial", "y3~1.g2"] == pytest.approx(0.5 / 2**0.5)


def test_raw_thresholds_are_shared_by_waves_that_differ_in_mean_and_variance(tmp_path):
    waves = ["y1", "y2", "y3", "y4"]
    growth = "i =~ 1*y1 + 1*y2 + 1*y3 + 1*y4; s =~ 0*y1 + 1*y2 + 2*y3 + 3*y4"
    syntax = f"{growth}; i ~~ 0.8*i; s ~~ 0.1*s; s ~ 0.3*1; " + "; ".join(
        f"{y} ~~ 1*{y}" for y in waves
    )
    tied = f"{growth}; s ~ NA*1; " + "; ".join(f"{y} | a*t1 + b*t2 + c*t3" for y in waves)
    models = {"m": {"syntax": tied, "ordered": True, "parameterization": "theta"}}
    population = {"syntax": syntax, "rows": 4000, "raw_thresholds": CUTS}
    results = run(tmp_path / "raw", population, models)
    assert results.tests.null_true.all()
    found = results.estimates.set_index("parameter")
    np.testing.assert_allclose(found.true[["y4|t1", "y4|t3", "s~1"]], [-0.5, 1.2, 0.3], atol=1e-6)
    assert ((found.est - found.true).abs() < 4 * found.se).all()
    with pytest.raises(ValueError, match="'y1' has both thresholds and raw_thresholds"):
        run(tmp_path / "both", population | {"thresholds": CUTS}, models)


def test_scores_that_are_not_normal_leave_the_null_undecided(tmp_path):
    results = run(tmp_path, ONE_LEVEL | {"skewness": 1, "kurtosis": 2}, {"m": FOUR})
    assert results.tests.null_true.isna().all()


def test_a_sample_that_lacks_a_category_keeps_its_row_and_its_thresholds(tmp_path):
    population = ONE_LEVEL | {"rows": 100, "thresholds": [-2.5, 0, 0.02, 1]}
    results = run(tmp_path, population, {"m": FOUR}, 30)
    assert results.fits.status.isin(["ok", "inadmissible"]).all()
    est = results.estimates.pivot(index="replication", columns="parameter", values="est")
    lacking = set()
    for replication in range(1, 13):
        answers = results.data(replication).y1
        lacking |= {1, 2, 3, 4, 5} - set(answers)
        shares = [(answers <= k).mean() for k in (1, 2, 3, 4)]
        wanted = np.where(np.isfinite(ndtri(shares)), ndtri(shares), np.nan)
        np.testing.assert_allclose(est.loc[replication].filter(like="y1|"), wanted, atol=1e-7)
    assert lacking == {1, 3}


def test_a_fit_does_not_depend_on_its_batch_mates(tmp_path):
    population = TWO_LEVELS | {"clusters": 30, "thresholds": [-2.8, 0, 1], "missing": 0.1}
    models = {"m": CONFIGURAL | {"standardized": True, "diagnostics": ["reliability"]}}
    few, many = (run(tmp_path / str(count), population, models, count) for count in (1, 11))
    for table, columns in (
        ("estimates", ["est", "se"]),
        ("tests", ["statistic"]),
        ("indices", ["value"]),
    ):
        first = getattr(many, table).query("replication == 1")
        np.testing.assert_array_equal(first[columns], getattr(few, table)[columns])


def test_with_200_clusters_intervals_cover_and_tests_hold_their_level(tmp_path):
    count = 1000
    models = {"tied": CONFIGURAL, "free": CONFIGURAL | {"preset": "unconstrained"}}
    population = TWO_LEVELS | {"icc": 0.3, "cluster_size": 10, "thresholds": [-0.3, 0.7]}
    results = run(tmp_path, population, models, count, comparisons={"ties": ["tied", "free"]})
    error = (0.05 * 0.95 / count) ** 0.5
    coverage = results.performance(where={"model": "tied"}).coverage
    assert (coverage - 0.95).abs().max() < 3.5 * error
    assert abs(coverage.mean() - 0.95) < 0.01
    rates = results.tests.dropna(subset="pvalue").assign(rejected=lambda t: t.pvalue < 0.05)
    assert rates.null_true.all()
    rates = rates.groupby(["model", "test"], observed=True).rejected.mean()
    assert len(rates) == 3
    assert (rates - 0.05).abs().max() < 3.5 * error


def test_rates_leave_out_the_difference_that_is_no_test(tmp_path):
    tied = FOUR | {"syntax": "fw =~ a*y1 + a*y2 + y3 + y4"}
    models = {"tied": tied, "free": FOUR}
    rates = run(tmp_path, ONE_LEVEL, models, 3, comparisons={"c": list(models)}).rejection_rates()
    assert set(rates.test) == {"chisq_scaled", "chisq_diff_scaled"}
    assert (rates.n == 3).all()
    printed = CliRunner().invoke(app, ["summary", str(tmp_path)]).output
    assert "test chisq_diff_scaled ==" in printed
    assert "test chisq_diff ==" not in printed


def test_many_items_have_the_errors_and_tests_of_double_precision(tmp_path, monkeypatch):
    items = [f"y{i + 1}" for i in range(20)]
    population = ONE_LEVEL | {"items": 20, "rows": 1100, "loading": 0.9, "missing": 0.05}
    data = run(tmp_path, population, {"m": FOUR}).data(1)
    data["y20"] = data.y19 > 2  # a correlation on its bound
    for estimator in ("WLSMV", "ULSMV"):
        fits = []
        for many in (stages.MANY_STATISTICS, np.inf):
            with monkeypatch.context() as patched:
                patched.setattr(stages, "MANY_STATISTICS", many)
                model = f"f =~ {' + '.join(items)}"
                fits.append(simstudy.fit(model, data, ordered=True, estimator=estimator))
        single, double = (fit.parameters[["est", "se"]] for fit in fits)
        assert not single.equals(double)
        np.testing.assert_allclose(single, double, rtol=1e-6)
        for name in ("chisq_scaled", "baseline_chisq_scaled"):
            assert fits[0].statistics[name] == pytest.approx(fits[1].statistics[name], rel=1e-6)


def test_a_two_level_script_leaves_out_the_option_that_lavaan_fails_with(tmp_path):
    run(tmp_path / "study", TWO_LEVELS, {"m": CONFIGURAL})
    arguments = ["export", tmp_path / "study", "--replication", 1, "--out", tmp_path]
    CliRunner().invoke(app, list(map(str, arguments)))
    script = (tmp_path / "replication_1_m.R").read_text()
    assert 'estimator = "WLSMV"' in script
    assert "ceq.simple" not in script


def draw_answers(rng):
    scores = rng.normal(size=(200, 1)) + rng.normal(size=(200, 4))
    return pd.DataFrame(np.digitize(scores, [-0.5, 0.5]), columns=["y1", "y2", "y3", "y4"])


def test_categories_come_from_the_population_or_are_stated(tmp_path):
    with pytest.raises(ValueError, match="draws 'y1' as continuous"):
        run(tmp_path / "a", {"preset": "configural", "items": 4, "rows": 300}, {"m": FOUR})
    own = {"engine": "function", "function": draw_answers}
    with pytest.raises(ValueError, match="categories"):
        run(tmp_path / "b", own, {"m": FOUR})
    results = run(tmp_path / "c", own, {"m": FOUR | {"categories": [0, 1, 2]}})
    assert list(results.fits.status) == ["ok"]


def test_a_continuous_fit_loads_nothing_of_the_quadrature():
    code = (
        "import sys, simstudy.engines.sem; assert not any('rectangles' in m for m in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
