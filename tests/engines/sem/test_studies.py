"""Studies with groups, covariates, messy populations and diagnostics."""

import gc
import weakref

import conftest
import numpy as np
import pandas as pd
import pytest
from conftest import assert_same_tables, draw, run

import simstudy
from engines.sem.test_models import COVARIATES, FACTORS, ONE_LEVEL, POPULATION, values
from simstudy.core import Truth
from simstudy.engines import sem


def study(out, population, replications, comparisons=None, **models):
    design = {
        "seed": 5,
        "replications": replications,
        "populations": {"p": population},
        "models": models,
    }
    return run(design | {"comparisons": comparisons or {}}, out)


def truths(results, model):
    rows = results.estimates.query("model == @model and replication == 1")
    return rows.set_index("parameter")["true"]


def assert_nominal(rates, level=0.05):
    assert (
        len(rates)
        and ((rates["rate"] - level).abs() < 3.5 * (level * (1 - level) / rates["n"]) ** 0.5).all()
    )


def test_inadmissible_fits_are_counted_apart_and_kept(tmp_path):
    population = {"syntax": "y1 ~~ 0.8*y2 + 0.8*y3; y2 ~~ 0.5*y3", "rows": 2000}
    results = study(tmp_path, population, 20, m={"syntax": "f =~ y1 + y2 + y3"})
    assert results.convergence()[["replications", "converged", "admissible"]].values.tolist() == [
        [20, 1, 0]
    ]


@pytest.mark.parametrize("missing", [0, 0.1])
def test_loadings_have_their_true_values_bias_and_coverage(tmp_path, missing):
    population = {
        "syntax": "f =~ 0.7*y1 + 0.7*y2 + 0.7*y3; f ~~ 1*f",
        "rows": 600,
        "missing": missing,
    }
    results = study(tmp_path, population, 100, m={"syntax": "f =~ NA*y1 + y2 + y3; f ~~ 1*f"})
    rows = results.performance(where={"parameter": ["f=~y1", "f=~y2", "f=~y3"]})
    assert rows["true"].tolist() == [0.7] * 3 and (rows["n"] == 100).all()
    assert (rows["bias"].abs() < 3.5 * rows["bias_mcse"]).all()
    assert_nominal(rows.assign(rate=1 - rows["coverage"]))


def test_a_saved_replication_fits_as_it_did_in_the_study(tmp_path):
    models = {
        "levels": {"syntax": COVARIATES, "estimator": "MLR"},
        "robust": {"syntax": ONE_LEVEL, "cluster": "cluster"},
        "groups": {"syntax": FACTORS, "group": "group", "group_equal": ["loadings"]},
    }
    population = {
        "syntax": POPULATION,
        "groups": ["b", "a"],
        "clusters": 40,
        "cluster_size": {"min": 3, "max": 9},
        "missing": {"y1": 0.002},
    }
    results = study(tmp_path / "out", population, 11, **models)
    for replication in (3, 10):
        results.data(replication).to_csv(tmp_path / "data.csv", index=False)
        for name, model in models.items():
            fit = simstudy.fit(
                model["syntax"],
                tmp_path / "data.csv",
                **{k: v for k, v in model.items() if k != "syntax"},
            )
            stored = results.estimates.query("model == @name and replication == @replication")
            assert (
                results.fits.set_index(["model", "replication"])["status"][name, replication]
                == fit.status
            )
            for column in ("est", "se"):
                np.testing.assert_allclose(
                    values(fit, column)[stored["parameter"].astype(str)], stored[column], rtol=1e-9
                )


def test_no_fit_depends_on_its_batch_mates(tmp_path):
    diagnostics = [
        "icc",
        "reliability",
        "level_reliability",
        "rmsea_interval",
        "level_fit",
        "residuals",
        "modification_indices",
        "factor_scores",
    ]
    tied = COVARIATES.replace("y2 +", "a*y2 +").replace("y3 +", "b*y3 +")
    models = {
        "all": {
            "syntax": tied,
            "estimator": "MLR",
            "diagnostics": diagnostics,
            "wald": {"same": "a == b"},
            "standardized": True,
        },
        "em": {"syntax": FACTORS, "algorithm": "em", "tolerance": 0.01},
        "zero": {
            "syntax": FACTORS + "\ny1 ~~ 0*y1; y2 ~~ 0*y2",
            "variances": "bounded",
            "estimator": "MLR",
        },
        "linear": {"syntax": tied + "\na + b == 1.5", "start": "population"},
        "robust": {"syntax": ONE_LEVEL, "cluster": "cluster"},
    }
    population = {
        "syntax": POPULATION,
        "clusters": 40,
        "cluster_size": {"min": 3, "max": 7},
        "missing": {"y1": 0.002},
    }
    pairs = {"residuals": ["zero", "em"]}
    whole = study(tmp_path / "whole", population, 11, pairs, **models)
    for count in (1, 3):
        study(tmp_path / "steps", population, count, **models)
    assert_same_tables(whole, study(tmp_path / "steps", population, 11, pairs, **models))
    assert (whole.fits["status"] != "error").all()
    assert {"mi(y1~~y2)", "z(y1~~y2.l2)", "rmsea_between_upper", "determinacy(fb)"} <= set(
        whole.indices["index"]
    )
    nulls = whole.tests.groupby(["model", "test"], observed=True)["null_true"].first()
    assert nulls["all"][["chisq", "chisq_within", "chisq_between", "wald_same"]].tolist() == [
        True,
        True,
        True,
        False,
    ]
    true = truths(whole, "all")
    assert true["icc(fw)"] == pytest.approx(0.59 / (0.59 + 1.4)) and true[
        "icc(y1)"
    ] == pytest.approx(0.79 / 3.19)


def test_groups_have_their_own_true_values_and_nominal_tests(tmp_path):
    syntax = (
        "f =~ 0.5*y1 + 0.6*y2 + 0.7*y3 + 0.8*y4; f ~~ c(1, 4)*f; f ~ c(0, 1)*1; y1 ~~ c(1, 2)*y1"
    )
    model = {"syntax": "f =~ y1 + y2 + y3 + y4", "group": "group", "std_lv": True}
    results = study(
        tmp_path,
        {"syntax": syntax, "groups": ["b", "a"], "rows": [500, 300]},
        400,
        {"scalar": ["strong", "free"]},
        free=model,
        strong=model | {"group_equal": ["loadings", "intercepts"]},
        strict=model | {"group_equal": ["loadings", "intercepts", "residuals"]},
    )
    assert truths(results, "free")[["f=~y1.gb", "f=~y1.ga"]].tolist() == [0.5, 1.0]
    assert truths(results, "strong")[["f=~y1.ga", "f~~f.ga", "f~1.ga"]].tolist() == [0.5, 4, 1]
    rates = results.rejection_rates()
    assert set(rates.query("model == 'strict'")["null_true"]) == {False}
    assert_nominal(rates.query("model != 'strict'"))
    rows = results.performance(where={"model": ["free", "strong"]}).dropna(subset="true")
    assert (rows["bias"].abs() < 4 * rows["bias_mcse"] + 0.02 * rows["true"].abs()).all()


def test_true_values_follow_what_a_parameter_means(tmp_path):
    population = {
        "syntax": "level: 1\nm ~ 0.5*x; y ~ 0.4*m; x ~ 1*1\nlevel: 2\ny ~~ 0.3*y",
        "clusters": 20,
        "cluster_size": 5,
    }
    results = study(tmp_path, population, 1, whole={"syntax": "m ~~ x"}, flat={"syntax": "y ~ m"})
    assert truths(results, "whole")[["m~1", "m~~m"]].tolist() == [0.5, 1.25]
    assert truths(results, "flat")[["y~m", "y~~y"]].tolist() == [0.4, 1.3]


def test_effect_coding_has_true_loadings_and_its_own_origin(tmp_path):
    syntax = "f =~ NA*y1 + a*y1 + b*y2 + c*y3; f ~ 1; y1 ~ i*1; y2 ~ j*1; y3 ~ k*1\n"
    syntax += "a + b + c == 3; i + j + k == 0"
    population = {"syntax": "f =~ 0.4*y1 + 0.5*y2 + 0.6*y3; y1 ~ 3*1", "rows": 99}
    true = truths(study(tmp_path, population, 1, m={"syntax": syntax}), "m")
    assert true[["f=~y1", "f~~f"]].tolist() == pytest.approx([0.8, 0.25])
    assert true[["f~1", "y1~1"]].tolist() == [1, 2.2]


def test_a_null_that_depends_on_the_answers_units_is_undecided(tmp_path):
    population = {
        "syntax": "f =~ 0.7*y1 + 0.7*y2 + 0.7*y3 + 0.7*y4",
        "rows": 99,
        "categories": {"y1": 3},
    }
    results = study(
        tmp_path,
        population,
        1,
        equal={"syntax": "f =~ 1*y1 + 1*y2 + 1*y3 + 1*y4"},
        free={"syntax": "f =~ y1 + y2 + y3 + y4"},
    )
    nulls = results.tests.query("test == 'chisq'").set_index("model")["null_true"]
    assert pd.isna(nulls["equal"]) and nulls["free"]


@pytest.mark.parametrize("options", [{"estimator": "MLR"}, {"algorithm": "em", "tolerance": 0.1}])
def test_a_batch_is_freed_without_waiting_for_the_garbage_collector(options):
    source, streams = conftest.population(
        preset="configural", clusters=30, cluster_size={"min": 3, "max": 9}
    )
    batch = source.draw(streams(3))
    rows = weakref.ref(batch.statistics.clusters()[0].scatter)
    gc.disable()
    try:
        sem.estimator({"preset": "configural", **options}, batch.columns).fit(batch, Truth())
        del batch
        assert rows() is None
    finally:
        gc.enable()


def test_likert_items_keep_only_true_values_without_units(tmp_path):
    population = {"preset": "configural", "clusters": 30, "cluster_size": 5, "categories": 5}
    results = study(tmp_path, population, 1, m={"preset": "configural", "standardized": True})
    known = truths(results, "m").dropna()
    assert known["icc"] == pytest.approx(0.2) and known["std(fw=~y1)"] == pytest.approx(0.7)
    assert all(name == "icc" or name.startswith("std(") for name in known.index)
    assert "std(y1~1.l2)" not in known


def test_population_size_removes_the_bias_of_finite_clusters(tmp_path):
    population = {
        "preset": "configural",
        "between_residual": 0.1,
        "clusters": 300,
        "cluster_size": 10,
        "sampling_ratio": 0.5,
        "aggregation": "finite",
    }
    results = study(
        tmp_path,
        population,
        200,
        usual={"preset": "configural"},
        finite={"preset": "configural", "population_size": 10},
    )
    rows = results.performance(where={"parameter": "y1~~y1.l2"}).set_index("model")
    for model, bias in (("usual", -0.051), ("finite", 0)):
        assert rows.loc[model, "bias"] == pytest.approx(
            bias, abs=3.5 * rows.loc[model, "bias_mcse"]
        )


def test_at_the_boundary_only_matching_spaces_and_the_mixture_are_nominal(tmp_path):
    free, bounded = {"preset": "configural"}, {"preset": "configural", "variances": "bounded"}
    results = study(
        tmp_path,
        {"preset": "configural", "clusters": 200, "cluster_size": 20},
        1000,
        {"residuals": ["zero", "bounded"]},
        free=free,
        deflated=free | {"saturated": "psd"},
        bounded=bounded,
        zero=bounded | {"between_residuals": "zero"},
    )
    rates = results.rejection_rates().set_index(["model", "test"])
    assert_nominal(rates.loc[[("free", "chisq"), ("residuals", "chisq_diff_bar")]])
    assert (rates.loc[[("deflated", "chisq"), ("residuals", "chisq_diff")], "rate"] < 0.02).all()


@pytest.mark.parametrize("options", [{}, {"group": "group"}])
def test_a_fits_population_has_its_values_and_sizes(tmp_path, options):
    data = draw(
        syntax=POPULATION, groups=["b", "a"], clusters=[70, 60], cluster_size={"min": 5, "max": 12}
    )
    fit = simstudy.fit(COVARIATES, data, variances="bounded", **options)
    results = study(tmp_path, fit.population(), 2, m={"syntax": COVARIATES, **options})
    true = truths(results, "m")
    np.testing.assert_allclose(true, values(fit)[true.index.astype(str)], atol=1e-12)
    pd.testing.assert_series_equal(results.data(2)["cluster"], data["cluster"])
    assert results.tests["null_true"].all()
