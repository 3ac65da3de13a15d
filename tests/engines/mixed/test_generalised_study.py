"""Populations of binary, count and ordinal outcomes, their true values, and studies of them."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from conftest import assert_same_tables, draw, run
from scipy import special, stats

from engines.mixed import test_generalised_fit as fits
from simstudy.core import Streams
from simstudy.sampling.counts import poisson_counts

ARM = {"level": "cluster", "treatment": "balanced"}
SYNTAX = "y ~ arm + (1 | cluster)"
VARIANCE = "var((Intercept)|cluster)"


def trial(clusters=12, size=10, family="binomial", **changes):
    table = {"engine": "mixed", "syntax": SYNTAX, "family": family, "predictors": {"arm": ARM}}
    return table | {"units": {"cluster": clusters, "row": size}, "values": {"arm": 0.0}} | changes


def design(population, replications=2, **models):
    return {
        "seed": 5,
        "replications": replications,
        "populations": {"p": population},
        "models": {
            name: {"engine": "mixed", "syntax": SYNTAX} | own for name, own in models.items()
        },
    }


def true_values(results, model):
    own = results.estimates.query("model == @model and replication == 1")
    return own.set_index("parameter").true.dropna().to_dict()


def test_poisson_counts_have_their_law_at_small_and_large_means():
    for mean in (0.05, 3.0, 11.9, 40.0):
        counts = poisson_counts(Streams.numbered(1), np.full(100_000, mean), np.array([0, 100_000]))
        values = np.arange(counts.max() + 1)
        gaps = np.bincount(counts.astype(int)).cumsum() / 1e5 - stats.poisson.cdf(values, mean)
        assert np.abs(gaps).max() < 1.95 / 1e5**0.5  # Kolmogorov's 0.1% point


@pytest.mark.parametrize(
    ("settings", "mean"),
    [
        ({"prevalence": 0.2}, 0.2),
        ({"prevalence": 0.7, "link": "cloglog"}, 0.7),
        ({"prevalence": 0.1, "link": "probit"}, 0.1),
        ({"family": "poisson", "rate": 1.5}, 1.5),
        ({"family": "negative_binomial", "rate": 3, "values": {"arm": 0, "shape(Residual)": 4}}, 3),
    ],
)
def test_data_have_the_stated_mean_and_observed_icc(settings, mean):
    pairs = draw(**trial(100_000, 2, observed_icc=0.15, **settings)).y.to_numpy().reshape(-1, 2)
    assert pairs.mean() == pytest.approx(mean, abs=4 * pairs.mean(axis=1).std() / 1e5**0.5)
    products = ((pairs - pairs.mean()) / pairs.std()).prod(axis=1)
    assert products.mean() == pytest.approx(0.15, abs=4 * products.std() / 1e5**0.5)


def test_ordinal_data_have_the_stated_shares():
    shares = [0.1, 0.6, 0.3]
    data = draw(**trial(50_000, 2, "cumulative", prevalence=shares, icc=0.4))
    np.testing.assert_allclose(np.bincount(data.y.astype(int))[1:] / 1e5, shares, atol=0.008)


def test_latent_iccs_of_nested_levels_come_back_as_true_values(tmp_path):
    syntax = "y ~ arm + (1 | cluster/class)"
    units = {"cluster": 6, "class": 3, "row": 5}
    population = trial(
        syntax=syntax, units=units, icc={"cluster": 0.1, "class": 0.25}, prevalence=0.3
    )
    results = run(design(population, m={"syntax": syntax, "family": "binomial"}), tmp_path)
    true = true_values(results, "m")
    assert [true["icc(cluster)"], true["icc(class:cluster)"]] == pytest.approx([0.1, 0.25])
    assert true[VARIANCE] == pytest.approx(0.1 / 0.75 * np.pi**2 / 3)


def test_each_model_gets_the_true_value_that_it_aims_at_or_none(tmp_path):
    values = {"(Intercept)": -0.5, "arm": 0.6, "x": 0.8, VARIANCE: 0.7}
    syntax = "y ~ arm + x + (1 | cluster)"
    population = trial(syntax=syntax, link="probit", values=values)
    population["predictors"] = {"arm": ARM, "x": {"level": "row", "mean": 1, "sd": 0.5}}
    probit = {"family": "binomial", "link": "probit"}
    study = design(
        population,
        true=probit | {"syntax": syntax, "marginal": True},
        linear={},
        flat={"syntax": "y ~ arm", "family": "binomial"},
        flat_probit=probit | {"syntax": "y ~ arm + x"},
        no_covariate=probit,
        logit={"syntax": syntax, "family": "binomial"},
        linear_slope={"syntax": syntax},
    )
    results = run(study, tmp_path)
    sd = (1 + 0.7 + 0.4**2) ** 0.5
    control, treated = special.ndtr(np.array([0.3, 0.9]) / sd)
    effect = special.logit(treated) - special.logit(control)
    slope = 0.8 / sd * stats.norm.pdf(np.array([0.3, 0.9]) / sd).mean()
    shares = {"share(cluster)": 0.7 / 1.7, "share(Residual)": 1 / 1.7, "icc(cluster)": 0.7 / 1.7}
    wanted = {
        "true": values | shares | {"marginal(arm)": treated - control, "marginal(x)": slope},
        "linear": {"(Intercept)": control, "arm": treated - control},
        "flat": {
            "(Intercept)": special.logit(control),
            "arm": effect,
            "odds_ratio(arm)": np.exp(effect),
        },
        "flat_probit": {name: values[name] / 1.7**0.5 for name in ("(Intercept)", "arm", "x")},
    }
    for model in study["models"]:
        assert true_values(results, model) == pytest.approx(wanted.get(model, {}), rel=1e-6), model


def test_a_linear_model_of_proportions_aims_at_the_risk_difference(tmp_path):
    population = trial(link="probit", trials=8, values={"arm": 0.6})
    results = run(design(population, m={"syntax": "I(y / trials) ~ arm"}), tmp_path)
    wanted = {"(Intercept)": 0.5, "arm": special.ndtr(0.6 / 2**0.5) - 0.5}
    assert true_values(results, "m") == pytest.approx(wanted)


def test_a_treatment_without_an_effect_is_null_in_any_model(tmp_path):
    population = trial(syntax="y ~ arm + x + (1 | cluster)", family="negative_binomial")
    population["predictors"] = {"arm": ARM, "x": "row"}
    population["values"] = {"arm": 0, "x": 0.5, "shape(Residual)": 2}
    study = design(
        population,
        poisson={"family": "poisson"},
        any_event={"family": "binomial", "syntax": "I(y > 0) ~ arm * x"},
    )
    results = run(study, tmp_path)
    assert true_values(results, "poisson") == {"arm": 0, "rate_ratio(arm)": 1}
    assert results.tests.query("test == 'arm'").null_true.all()
    assert results.tests.query("test == 'x'").null_true.isna().all()


def test_an_offset_is_a_slope_of_one_and_a_dropped_one_leaves_no_true_value(tmp_path):
    syntax = "y ~ arm + offset(log(days)) + (1 | cluster)"
    population = trial(syntax=syntax, family="poisson", rate=0.2, values={"arm": 0.3})
    population["predictors"]["days"] = {"level": "row", "values": [5, 10, 30]}
    free = {"family": "negative_binomial", "syntax": "y ~ arm + log(days) + (1 | cluster)"}
    results = run(design(population, 20, free=free, without={"family": "poisson"}), tmp_path)
    true = true_values(results, "free")
    assert [true["log(days)"], true["(Intercept)"]] == pytest.approx([1, np.log(0.2) - 0.5])
    assert "shape(Residual)" not in true and not true_values(results, "without")
    assert true["overdispersion(Residual)"] == 0
    assert np.isinf(results.estimates.est).any()
    assert results.performance(where={"parameter": "arm", "model": "free"}).bias.notna().all()


def test_a_sample_that_lacks_a_category_keeps_its_other_estimates(tmp_path):
    population = trial(8, 5, "cumulative", prevalence=[0.3, 0.03, 0.4, 0.25, 0.02], icc=0.2)
    study = design(population, 12, m={"family": "cumulative"})
    results = run(study, tmp_path / "whole")
    assert len(set(results.fits.npar)) > 2
    for replication in range(1, 13):
        alone = fits.table(fits.fit(SYNTAX, results.data(replication), "cumulative"))
        stored = results.estimates.query("replication == @replication").set_index("parameter")
        shared = stored.index.intersection(alone.index)
        np.testing.assert_allclose(stored.est[shared], alone.est[shared], atol=1e-9)
        np.testing.assert_allclose(stored.se[shared], alone.se[shared], atol=1e-9)
        assert stored.est.drop(shared).isna().all()


def test_a_replication_does_not_depend_on_its_batch_and_separated_ones_are_counted(tmp_path):
    population = trial(6, {"min": 3, "max": 15}, prevalence=0.06, icc=0.2, missing=0.1)
    models = {
        "m": {"family": "binomial"},
        "null": {"family": "binomial", "syntax": "y ~ (1 | cluster)"},
    }
    study = design(population, 40, **models) | {"comparisons": {"arm": ["null", "m"]}}
    results = run(study, tmp_path / "whole")
    run(study | {"replications": 7}, tmp_path / "parts")
    assert_same_tables(results, run(study, tmp_path / "parts"))
    empty = [(results.data(r).groupby("arm").y.sum() == 0).any() for r in range(1, 41)]
    own = results.fits.query("model == 'm'").sort_values("replication")
    assert own.message.str.contains("no events").fillna(False).tolist() == empty
    row = results.performance(where={"parameter": "arm", "model": "m"})
    assert row.n_failed.item() >= sum(empty) > 3


@pytest.mark.parametrize(
    ("family", "syntax"),
    [
        ("binomial", "cbind(y, n - y) ~ x + (1 | g)"),
        ("binomial", "cbind(y, failures) ~ x + (1 | g)"),
        ("negative_binomial", "y ~ x + offset(log(n)) + (1 | g)"),
        ("cumulative", "y ~ x + (1 | g)"),
    ],
)
def test_a_pilot_gives_a_population_with_its_estimates_and_trials(family, syntax, tmp_path):
    pilot = fits.draw(family).assign(failures=lambda d: d.n - d.y)
    fitted = fits.fit(syntax, pilot, family)
    results = run(design(fitted.population(), m={"syntax": syntax, "family": family}), tmp_path)
    assert true_values(results, "m") == pytest.approx(fits.table(fitted).est.to_dict())
    if "failures" in syntax:
        assert sorted(results.data(1).eval("y + failures")) == sorted(pilot.n)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prevalence": 0.2, "values": {"arm": 0, "(Intercept)": 1}}, "Keep one"),
        ({"icc": 0.1, "observed_icc": 0.1}, "Keep one"),
        ({"family": "poisson", "icc": 0.1}, "for counts the observed_icc"),
        ({"values": {"odds_ratio(arm)": 1.5}}, "natural logarithm as 'arm'"),
        ({"rate": 2}, "rate is a setting of"),
        ({"family": "cumulative"}, "each category's share"),
        ({"family": "cumulative", "prevalence": [0.5, 0.6]}, "add to 1"),
        ({"family": "negative_binomial"}, "lacks shape"),
        ({"values": {"arm": 0, "var(Residual)": 1}}, "sets the variance of the residuals"),
        ({"prevalence": 0.2, "skewness": 1, "kurtosis": 3}, "needs normal random effects"),
        ({"syntax": "cbind(y, n - y) ~ arm + (1 | cluster)"}, "'n' are not in predictors"),
        ({"correlation": "ar1(arm | cluster)"}, "correlation is a setting of"),
    ],
)
def test_a_population_that_cannot_be_drawn_as_stated_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        draw(**trial(**changes))


def test_information_criteria_are_not_compared_across_approximations(tmp_path):
    models = {"a": {"family": "binomial"}, "b": {"family": "binomial", "quadrature": 1}}
    with pytest.raises(ValueError, match="same approximation"):
        run(design(trial(), **models), tmp_path).model_selection()


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
@pytest.mark.parametrize("settings", [{"quadrature": 1, "link": "cloglog"}, {}])
def test_the_exported_script_gives_the_same_estimates_in_r(settings, tmp_path):
    if subprocess.run(["Rscript", "-e", "library(glmmTMB)"], capture_output=True).returncode:
        pytest.skip("needs R with lme4 and glmmTMB")
    population = trial(trials=5, values={"arm": 0.5})
    model = {
        "syntax": "cbind(y, trials - y) ~ arm + (1 | cluster)",
        "family": "binomial",
    } | settings
    results = run(design(population, m=model), tmp_path / "results")
    results.export(tmp_path / "r", 1)
    (script,) = (tmp_path / "r").glob("*.R")
    code = f"source('{script.name}'); write.csv(unlist(fixef(fit)), 'est.csv')"
    subprocess.run(["Rscript", "-e", code], cwd=script.parent, check=True, capture_output=True)
    theirs = pd.read_csv(script.parent / "est.csv").x
    np.testing.assert_allclose(results.estimates.est[:2], theirs, atol=1e-3)


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
def test_exported_scripts_give_the_contrasts(tmp_path):
    if subprocess.run(["Rscript", "-e", "library(glmmTMB)"], capture_output=True).returncode:
        pytest.skip("needs R with lme4 and glmmTMB")
    values = {"(Intercept)": 1, "arm": 0.5, VARIANCE: 0.3, "shape(Residual)": 2}
    models = {
        "counts": {"family": "poisson"},
        "overdispersed": {"family": "negative_binomial", "quadrature": 1},
        "linear": {"dispersion": "~ arm"},
        "rows": {"syntax": "y ~ arm", "dispersion": "~ arm"},
    }
    contrast = {"contrasts": {"treated": {"(Intercept)": 1, "arm": 1}}}
    models = {name: own | contrast for name, own in models.items()}
    population = trial(30, family="negative_binomial", values=values)
    results = run(design(population, 1, **models), tmp_path / "results")
    results.export(tmp_path / "r", 1)
    each = "source('replication_1_{0}.R'); write.csv(contrasts, '{0}.csv')"
    code = "; ".join(map(each.format, models))
    subprocess.run(["Rscript", "-e", code], cwd=tmp_path / "r", check=True, capture_output=True)
    ours = results.estimates.query("parameter == 'treated'").set_index("model")[["est", "se"]]
    for name in models:
        theirs = pd.read_csv(tmp_path / "r" / f"{name}.csv", index_col=0).loc["treated"]
        np.testing.assert_allclose(ours.loc[name], theirs, rtol=5e-3)


def cut(event, random=" + (1 | cluster)", **settings):
    return {"syntax": f"I({event}) ~ arm{random}", "family": "binomial"} | settings


def test_counts_that_are_cut_in_two_have_true_values(tmp_path):
    values = {"(Intercept)": -0.3, "arm": 0.5, VARIANCE: 0.4}
    models = {
        "any": cut("y > 0", link="cloglog"),
        "none": cut("y == 0", marginal=True),
        "risk": cut("y > 2", family="gaussian"),
        "odds": cut("y == 0", ""),
        "exactly": cut("y == 1"),
    }
    results = run(design(trial(family="poisson", values=values), 1, **models), tmp_path)

    def risk(arm, above):
        return stats.norm.expect(
            lambda z: stats.poisson.sf(above, np.exp(-0.3 + 0.5 * arm + 0.4**0.5 * z)), lb=-9, ub=9
        )

    found = {name: true_values(results, name) for name in models}
    assert {name: found["any"][name] for name in values} == pytest.approx(values)
    assert found["any"]["icc(cluster)"] == pytest.approx(0.4 / (0.4 + np.pi**2 / 6))
    assert found["none"] == pytest.approx({"marginal(arm)": risk(0, 0) - risk(1, 0)})
    assert found["risk"]["arm"] == pytest.approx(risk(1, 2) - risk(0, 2))
    assert found["odds"]["arm"] == pytest.approx(
        special.logit(risk(0, 0)) - special.logit(risk(1, 0))
    )
    assert found["exactly"] == {}


@pytest.mark.parametrize(
    ("family", "own", "event", "expected"),
    [
        ("binomial", {"(Intercept)": 0.4}, "y == 0", (-0.4, -0.5)),
        ("cumulative", {"threshold(1|2)": -1, "threshold(2|3)": 0.7}, "y >= 3", (-0.7, 0.5)),
        ("cumulative", {"threshold(1|2)": -1, "threshold(2|3)": 0.7}, "y == 1", (-1, -0.5)),
        ("negative_binomial", {"(Intercept)": 0.4, "shape(Residual)": 1}, "y > 0", (0.4, 0.5)),
    ],
)
def test_a_cut_that_keeps_the_link_keeps_the_model_true(family, own, event, expected, tmp_path):
    population = trial(600, family=family, values=own | {"arm": 0.5, VARIANCE: 0.3})
    found = run(design(population, 1, m=cut(event)), tmp_path).estimates.set_index("parameter")
    found = found.loc[["(Intercept)", "arm", VARIANCE]]
    assert found["true"].tolist() == pytest.approx([*expected, 0.3])
    assert ((found["est"] - found["true"]).abs() < 4 * found["se"]).all()
