"""What the search does where a likelihood has no maximum, or has it beyond a pole."""

import numpy as np
import pandas as pd
import pytest
from conftest import draw, population, run

import simstudy
from simstudy.core import Status, Truth
from simstudy.engines import sem

UNEQUAL = {"preset": "configural", "items": 4, "clusters": 40}
UNEQUAL["cluster_size"] = {"mean": 12, "cv": 0.6}


def fitted(batch, **settings):
    return sem.estimator(settings, batch.columns).fit(batch, Truth())


def batch_of(count, **settings):
    source, streams = population(**settings)
    return source.draw(streams(count))


def test_unequal_clusters_always_give_estimates_and_a_test_that_keeps_its_level():
    batch = batch_of(1000, **UNEQUAL)
    auto = fitted(batch, preset="configural")
    assert (auto.status <= Status.inadmissible).all()
    assert np.isfinite(auto.indices["cfi"]).all()
    pvalues = auto.tests["chisq_score"].pvalue
    assert np.isfinite(pvalues).all()
    assert (pvalues < 0.05).mean() == pytest.approx(0.05, abs=3 * np.sqrt(0.05 * 0.95 / 1000))


@pytest.mark.parametrize(
    ("drawn", "options"),
    [({}, {}), ({"missing": 0.1}, {"estimator": "MLR"}), ({"groups": 2}, {"group": "group"})],
)
def test_auto_is_the_free_fit_or_else_the_bounded_one(drawn, options):
    batch = batch_of(24, **UNEQUAL | drawn)
    auto, free, bounded = (
        fitted(batch, preset="configural", variances=kind, **options)
        for kind in ("auto", "free", "bounded")
    )
    failed = free.status == Status.not_converged
    assert 0 < failed.sum() < 24
    assert (auto.status[failed] == Status.boundary).all()
    assert all("so they are bounded" in auto.warnings[r] for r in np.flatnonzero(failed))
    assert np.isnan(auto.tests["chisq"].statistic[failed]).all()
    for where, pure in ((failed, bounded), (~failed, free)):
        np.testing.assert_array_equal(auto.estimates.est[where], pure.estimates.est[where])
        np.testing.assert_array_equal(auto.estimates.se[where], pure.estimates.se[where])
        for name in [name for name in auto.tests if "score" in name]:
            np.testing.assert_allclose(
                auto.tests[name].pvalue[where], pure.tests[name].pvalue[where]
            )


def test_variables_that_covary_are_kept_semidefinite():
    block = "y1 ~~ y2 + y3 + y4; y2 ~~ y3 + y4; y3 ~~ y4"
    syntax = f"level: 1\n{block}\nlevel: 2\n{block}"
    fit = fitted(batch_of(16, **UNEQUAL), syntax=syntax, saturated="psd")
    bounded = fit.status == Status.boundary
    assert bounded.sum() > 3
    assert (fit.status <= Status.inadmissible).all()
    # The semidefinite saturated model is the same one, fitted by its Cholesky factor.
    np.testing.assert_allclose(fit.tests["chisq"].statistic[bounded], 0, atol=2e-4)


def test_a_comparison_bounds_both_models_where_one_needs_it(tmp_path):
    models = {
        f"{preset}_{kind}": {"preset": preset, "variances": kind, "estimator": "MLR"}
        for preset in ("configural", "unconstrained")
        for kind in ("auto", "free", "bounded")
    }
    pairs = {k: [f"configural_{k}", f"unconstrained_{k}"] for k in ("auto", "free", "bounded")}
    design = {"seed": 3, "replications": 40, "populations": {"p": UNEQUAL}, "models": models}
    results = run(design | {"comparisons": pairs}, tmp_path / "whole")
    tests = results.tests.query("test == 'chisq_diff_scaled'")
    table = tests.pivot(index="replication", columns="model", values="statistic")
    assert table["free"].isna().sum() > 3
    np.testing.assert_allclose(table["auto"], table["free"].fillna(table["bounded"]))

    run(design, tmp_path / "later")
    later = run(design | {"comparisons": pairs}, tmp_path / "later")
    pd.testing.assert_frame_equal(later.tests, results.tests)

    number = table.index[table["free"].isna() & table["auto"].notna()][0]
    data = results.data(replication=number)
    fits = [simstudy.fit(name, data, estimator="MLR") for name in ("configural", "unconstrained")]
    assert simstudy.compare(*fits)["chisq_diff_scaled"] == pytest.approx(table["auto"][number])


def test_the_summary_leads_with_the_test_that_every_replication_has(tmp_path):
    design = {"seed": 3, "replications": 30, "models": {"m": {"preset": "configural"}}}
    for name, size in (("chisq_score", UNEQUAL["cluster_size"]), ("chisq", 12)):
        populations = {"p": UNEQUAL | {"cluster_size": size}}
        text = str(run(design | {"populations": populations}, tmp_path / name).summary())
        assert text.split("population p, test ")[1].split()[0] == name
        assert ("no random sample" in text) == (name == "chisq_score")


WEAK = "level: 1\ny ~ 0.3*x\nlevel: 2\ny ~ 0.8*x; x ~~ 0.04*x; y ~~ 0.2*y"
FACTOR = "level: 1\nf =~ 1*a + 1*b + 1*c; y ~ 0.3*f\nlevel: 2\ng =~ 1*a + 1*b + 1*c; y ~ 1*g\n"
FACTOR += "g ~~ 0.04*g; y ~~ 0.2*y; a ~~ 0.2*a; b ~~ 0.2*b; c ~~ 0.2*c"
TIED = "level: 1\nf =~ a + p*b + q*c; y ~ f\nlevel: 2\ng =~ a + p*b + q*c; y {} g"
SIZES = {"clusters": 60, "cluster_size": 4}


@pytest.mark.parametrize(
    ("drawn", "paths", "covariances", "variance"),
    [
        (
            {"syntax": WEAK} | SIZES,
            "level: 1\ny ~ x\nlevel: 2\ny ~ x",
            "level: 1\ny ~ x\nlevel: 2\ny ~~ x",
            "x~~x.l2",
        ),
        (
            {"syntax": f"{WEAK}; y ~ 0.4*z; z ~~ 0.04*z".replace("0.3*x", "0.3*x + 0.3*z")} | SIZES,
            "level: 1\ny ~ x + z\nlevel: 2\ny ~ x + z",
            "level: 1\ny ~ x + z\nlevel: 2\ny ~~ x + z; x ~~ z",
            "z~~z.l2",
        ),
        ({"syntax": FACTOR} | SIZES, TIED.format("~"), TIED.format("~~"), "g~~g.l2"),
        (
            {"syntax": "f =~ 0.4*a + 0.4*b + 0.4*c", "rows": 70},
            "f =~ a + b + c",
            "a ~~ b + c; b ~~ c",
            "f~~f",
        ),
    ],
)
def test_the_search_crosses_the_pole_where_a_variance_changes_sign(
    drawn, paths, covariances, variance
):
    batch = batch_of(150, **drawn)
    fit, equivalent = fitted(batch, syntax=paths), fitted(batch, syntax=covariances)
    assert (fit.estimates.est[:, fit.estimates.names.index(variance)] < 0).sum() > 15
    converged = fit.status <= Status.inadmissible
    assert converged.sum() >= 148  # a maximum can lie too near the pole to be verified
    np.testing.assert_allclose(
        fit.measures["loglik"][converged], equivalent.measures["loglik"][converged], atol=1e-6
    )


@pytest.fixture(scope="module")
def data():
    return draw(preset="configural", items=4, between_residual=0.1, clusters=40, cluster_size=6)


def centred(data, name):
    return data[name] - data.groupby("cluster")[name].transform("mean")


def test_a_fit_that_did_not_converge_has_no_criteria_tests_or_indices(data):
    diagnostics = ["rmsea_interval", "level_fit", "residuals", "modification_indices"]
    options = {"estimator": "MLR", "wald": {"same": "l1 == l2"}, "max_iterations": 1}
    syntax = "level: 1\nf =~ y1 + l1*y2 + l2*y3 + y4\nlevel: 2\ng =~ y1 + y2 + y3 + y4"
    fit = simstudy.fit(syntax, data, diagnostics=[*diagnostics, "factor_scores"], **options)
    assert fit.status == "not_converged"
    known = {name for name, value in fit.statistics.items() if np.isfinite(value)}
    facts = {"iterations", "rows_used", "clusters", "npar", "loglik", "loglik_saturated"}
    assert {name for name in known - facts if "df" not in name.split("_")} == set()


def test_collinear_items_are_named(data):
    with pytest.raises(ValueError, match="items 'y1', 'y3', 'y4' are linearly dependent"):
        simstudy.fit("configural", data.assign(y4=data["y1"] - 2 * data["y3"]))


@pytest.mark.parametrize("rows", [slice(None), slice(3, -2)])
def test_items_without_between_variance_of_their_own_are_named(data, rows):
    data = data[rows]
    fit = simstudy.fit("unconstrained", data.assign(y2=centred(data, "y2")))
    assert not fit.converged
    assert "same mean of 'y2'" in fit.message
    fit = simstudy.fit("saturated_between", data.assign(y2=centred(data, "y2") + data["y4"]))
    assert not fit.converged
    assert "cluster means of 'y2', 'y4' are linearly dependent" in fit.message


def test_an_item_that_fixed_values_leave_without_variance_is_named(data):
    with pytest.raises(ValueError, match="gives 'y4' no variance"):
        simstudy.fit("f =~ y1 + y2 + y3; y4 ~~ 0*y4", data)
    fit = simstudy.fit("f =~ y1 + y2 + y3 + y4; y1 ~~ 0*y1; y3 ~~ 0*y3", data)
    assert "of 'y1', 'y3' that is not positive definite" in fit.message


def test_items_that_are_never_observed_together_are_named(data):
    odd = data.index % 2 == 1
    apart = data.assign(y1=data["y1"].mask(odd), y3=data["y3"].mask(~odd))
    assert "'y1', 'y3' are never observed" in simstudy.fit("f =~ y1+y2+y3+y4", apart).summary()


@pytest.mark.parametrize("between", ["y1 + y2 + y3 + y4", "y2 + y3 + y4"])
def test_a_between_variable_must_meet_the_items_of_its_level(data, between):
    """Else their covariance would count as a degree of freedom of the score test."""
    odd, z = data["cluster"] % 2 == 1, data.groupby("cluster")["y4"].transform("first")
    apart = data.assign(y1=data["y1"].mask(odd), z=z.mask(~odd))
    fit = simstudy.fit(f"level: 1\nf =~ y1 + y2 + y3 + y4\nlevel: 2\nb =~ {between} + z", apart)
    assert fit.converged
    assert np.isnan(fit.statistics["chisq_score"]) == ("y1" in between)
    assert ("'y1', 'z' are never observed" in fit.summary()) == ("y1" in between)
