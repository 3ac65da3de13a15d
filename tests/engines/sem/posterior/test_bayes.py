"""Bayesian estimation, against closed forms, integration, ML and invariances."""

import numpy as np
import pandas as pd
import pytest
from conftest import assert_same_tables, draw, run
from scipy import stats

import simstudy

TEAMS = {"preset": "configural", "between_residual": 0.05, "cluster_size": 10}


def bayes(model, data, **settings):
    return simstudy.fit(model, data, estimator="Bayes", **settings)


def table(fit):
    return fit.parameters.set_index("parameter").query("se > 0")


def study(population, replications, **model):
    return {
        "seed": 2,
        "replications": replications,
        "populations": {"p": population},
        "models": {"m": {"estimator": "Bayes"} | model},
    }


def test_an_icc_of_six_clusters_has_the_posterior_that_integration_gives():
    rng = np.random.default_rng(1)
    y = rng.normal(size=(6, 4)) + 0.6 * rng.normal(size=(6, 1))
    data = pd.DataFrame({"y": y.ravel(), "cluster": np.repeat(np.arange(6), 4)})
    model = "level: 1\n y ~~ w*y\nlevel: 2\n y ~~ b*y\nicc := b / (b + w)"
    draws = bayes(model, data, min_iterations=4000).draws()["icc"]

    inside = y.var(axis=1, ddof=1).mean()
    unit = np.sqrt(inside + y.mean(axis=1).var() - inside / 4)
    w, b = np.meshgrid(*[np.linspace(0.002, 6, 1500)] * 2)  # the two SDs
    v = w**2 + 4 * b**2
    log = -18 * np.log(w) - 18 * inside / (2 * w**2)  # the mean's wide prior is integrated out
    log += -2.5 * np.log(v) - 24 * y.mean(axis=1).var() / (2 * v)
    weight = np.exp(log - log.max() - (w**2 + b**2) / (2 * (2.5 * unit) ** 2))
    for limit in (0.05, 0.3, 0.6):
        share = weight[b**2 / (b**2 + w**2) < limit].sum() / weight.sum()
        assert (draws < limit).mean() == pytest.approx(share, abs=4 * 0.5 / np.sqrt(8000))


def test_under_flat_priors_a_covariance_matrix_is_inverse_wishart():
    data = draw(rows=16, syntax="a ~~ 0.7*b + 0.5*c; b ~~ 0.6*c")
    draws = bayes("a ~~ b + c; b ~~ c", data, prior="flat", min_iterations=3000).draws()
    scatter = 15 * data[["a", "b", "c"]].cov().to_numpy()
    exact = stats.invwishart(16 - 1 - 4, scatter).rvs(100_000, np.random.default_rng(0))
    for name, cell in {"a~~a": (0, 0), "a~~c": (0, 2), "b~~c": (1, 2)}.items():
        for share in (0.1, 0.5, 0.9):
            below = (draws[name] < np.quantile(exact[:, *cell], share)).mean()
            assert below == pytest.approx(share, abs=4 * 0.5 / np.sqrt(6000))


def test_a_prior_on_a_covariance_replaces_the_default_one():
    data = draw(rows=6, syntax="a ~~ 0.5*b")
    variance = {"mean": 1, "sd": 0.7}
    priors = {"a~~b": {"mean": 0.4, "sd": 0.5}, "a~~a": variance, "b~~b": variance}
    draws = bayes("a ~~ b; a ~ 0*1; b ~ 0*1", data, priors=priors, min_iterations=2000).draws()

    rng, rows = np.random.default_rng(0), data[["a", "b"]].to_numpy()
    (aa, ab), (_, bb) = rows.T @ rows
    u, v = rng.gamma(1 / 0.49, 0.49, (2, 500_000))
    c = rng.normal(0.4, 0.5, len(u))
    u, v, c = (own[c**2 < u * v] for own in (u, v, c))
    determinant = u * v - c**2
    weight = determinant**-3 * np.exp(-(v * aa + u * bb - 2 * c * ab) / (2 * determinant))
    for name, own in {"a~~a": u, "b~~b": v, "a~~b": c}.items():
        error = draws[name].std() / np.sqrt(4000)
        assert draws[name].mean() == pytest.approx(np.average(own, weights=weight), abs=4 * error)


def test_shares_and_the_standardised_solution_summarise_the_draws():
    data = draw(**TEAMS, clusters=600)
    fit = bayes("configural", data, standardized=True)
    ml = simstudy.fit("configural", data)
    for name in ("icc", "reliability"):
        ours, theirs = getattr(fit, name)(), getattr(ml, name)()
        assert list(ours["parameter"]) == list(theirs["parameter"])
        of_factors = theirs["se"] > 0  # ML takes the items' ICCs from the saturated model
        assert ((ours["est"] - theirs["est"]).abs() < 0.25 * ours["se"])[of_factors].all()
    draws = fit.draws()
    between = draws["fw=~y1"] ** 2 * draws["fb~~fb.l2"] + draws["y1~~y1.l2"]
    share = between / (between + draws["fw=~y1"] ** 2 + draws["y1~~y1"])
    assert fit.icc()["est"][1] == pytest.approx(share.median())
    columns = ["est", "se", "lower", "upper"]
    np.testing.assert_allclose(fit.icc()[columns].iloc[0], table(fit).loc["icc", columns].tolist())
    found = fit.standardized().set_index("parameter").loc["fw=~y2"]
    np.testing.assert_allclose(found, table(fit).loc["std(fw=~y2)", columns].tolist())


FACTORS = "f =~ .8*a + .7*b + .6*c; g =~ .8*d + .7*e + .6*h; g ~ .4*f + .3*x; f ~ .2*x; x ~ 40*1"
CONTEXT = "level: 1\n y ~ {}x\nlevel: 2\n y ~ {}w; z ~ {}y"
CASES = {
    "configural": (TEAMS | {"clusters": 1500}, "configural", {"standardized": True}),
    "saturated_within": (TEAMS | {"clusters": 1500}, "shared", {}),
    "finite_clusters": (TEAMS | {"clusters": 1500}, "configural", {"population_size": 40}),
    "covariates_and_a_chain_of_covariances": (
        {"rows": 4000, "syntax": FACTORS},
        "f =~ a + b + c; g =~ d + e + h; g ~ p*f + x; f ~ q*x; a ~~ d; d ~~ b; pq := p*q; p > 0",
        {},
    ),
    "missing_at_both_levels": (
        {"clusters": 400, "cluster_size": {"values": [2, 4]}, "missing": {"y": 0.2, "z": 0.2}}
        | {"syntax": CONTEXT.format("0.4*", "0.3*", "0.5*")},
        CONTEXT.format("", "", ""),
        {},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_with_much_data_the_posterior_is_that_of_ml(case):
    population, model, settings = CASES[case]
    data = draw(**population)
    fit = bayes(model, data, **settings)
    ours, theirs = table(fit), table(simstudy.fit(model, data, **settings))
    assert fit.status == "ok"
    assert list(ours.index) == list(theirs.index)
    assert ((ours["est"] - theirs["est"]).abs() / theirs["se"]).max() < 0.25
    np.testing.assert_allclose(ours["se"], theirs["se"], rtol=0.12)
    np.testing.assert_allclose(np.diag(fit.vcov().loc[ours.index, ours.index]), ours["se"] ** 2)
    assert (
        ours["pvalue"][[name for name in ours.index if name[:6] in ("y1~~y1", "y~~y")]].isna().all()
    )


def test_units_change_no_conclusion_and_signs_never_mix():
    data = draw(**TEAMS, clusters=12)
    fit = bayes("unconstrained", data, ess=6000)
    other = bayes("unconstrained", data.assign(y1=data["y1"] * 1000 + 5000), ess=6000)
    before, after = table(fit), table(other)
    assert after["est"]["fb=~y1.l2"] == pytest.approx(
        1000 * before["est"]["fb=~y1.l2"], abs=0.2 * after["se"]["fb=~y1.l2"]
    )
    np.testing.assert_allclose(
        after["std_all"].filter(like="=~"), before["std_all"].filter(like="=~"), atol=0.06
    )
    loadings = fit.draws().filter(like="fb=~")
    assert (loadings @ loadings.mean() > 0).mean() > 0.95  # about half, if they mixed
    assert loadings.mean().sum() > 0


def test_every_draw_of_a_weak_factor_lies_on_the_side_of_their_mean():
    data = draw(**TEAMS, clusters=12)
    data[[f"y{i}" for i in range(1, 6)]] /= data.filter(like="y").std()
    loadings = bayes("unconstrained", data).draws().filter(like="fb=~")
    mean = loadings.mean()
    assert (loadings @ mean / np.linalg.norm(mean)).min() > -0.01  # the units are nearly 1


def test_what_cannot_change_its_sign_has_no_pvalue():
    model = """y ~ a*x + b*z; y ~~ v*y; w ~~ u*w; a > 0; b > -1
        twice := 2*a; square := b^2; share := v / (v + u); ratio := exp(b)
        product := a*b; gap := v - u; excess := share - 0.01"""
    data = draw(rows=60, syntax="y ~ 0*x + 0*z; w ~~ 1*w")
    pvalue = table(bayes(model, data, standardized=True))["pvalue"]
    assert pvalue[["y~x", "std(y~x)", "y~~y", "twice", "square", "share", "ratio"]].isna().all()
    assert pvalue[["y~z", "std(y~z)", "y~1", "product", "gap", "excess"]].notna().all()


def test_what_cannot_change_its_sign_has_no_power(tmp_path):
    design = study({"rows": 40, "syntax": "y ~ 0*x + 0*z"}, 3, syntax="y ~ a*x + z; a > 0")
    power = run(design, tmp_path).performance().set_index("parameter")["power"]
    assert power[["y~x", "y~~y"]].isna().all()
    assert power[["y~z", "y~1"]].notna().all()


def test_stated_priors_identify_a_model_but_the_defaults_do_not():
    data = draw(rows=200, syntax="f =~ 1*a + 1*b + 1*c + 1*d")
    model = "f =~ NA*a + b + c + d"
    loose = bayes(model, data, max_iterations=100)
    assert loose.status == "not_identified"
    assert "decide f=~a, f=~b, f=~c, f=~d, f~~f." in loose.message
    assert bayes(model, data, priors={"f~~f": {"mean": 1, "sd": 0.05}}).status == "ok"


def test_small_variance_priors_identify_every_cross_loading():
    data = draw(rows=1000, syntax="f =~ .8*a + .7*b + .6*c; g =~ .8*d + .7*e + .6*h + .3*c")
    small = {
        f"{f}=~{y}": {"mean": 0, "sd": 0.1} for f, ys in (("f", "deh"), ("g", "abc")) for y in ys
    }
    model = "f =~ a + b + c + d + e + h; g =~ d + e + h + a + b + c"
    found = table(bayes(model, data, std_lv=True, priors=small))
    assert found["est"][list(small)].abs().idxmax() == "g=~c"
    assert found["se"][list(small)].max() < 0.11


def test_the_predictive_check_rejects_a_false_model_and_seldom_a_true_one(tmp_path):
    population = TEAMS | {"clusters": 40, "cluster_size": {"values": [6, 14]}}
    design = study(population, 15, preset="configural")
    design["models"]["false"] = design["models"]["m"] | {"between_residuals": "zero"}
    results = run(design, tmp_path / "a")
    ppp = results.tests.groupby(["model", "null_true"])["pvalue"]
    assert 0.35 < ppp.mean()["m", True] < 0.65
    assert ppp.min()["m", True] > 0.05 > ppp.max()["false", False]
    run(design, tmp_path / "b", replications=4)
    assert_same_tables(results, run(design, tmp_path / "b"))


def test_a_fit_gives_a_population_and_short_chains_are_not_converged():
    data = draw(**TEAMS, clusters=20)
    population = bayes("configural", data).population()
    assert len(draw(**population)) == 200
    short = bayes("configural", data, max_iterations=20)
    assert (short.status, np.isnan(short.statistics["ppp"])) == ("not_converged", True)
    with pytest.raises(ValueError, match="no likelihood ratio"):
        simstudy.compare(short, bayes("unconstrained", data, max_iterations=20))


@pytest.mark.parametrize(
    ("model", "settings", "said"),
    [
        ("configural", {"variances": "bounded"}, "'variances' does not apply"),
        ("configural", {"diagnostics": ["icc"]}, "'diagnostics' does not apply"),
        ("configural", {"estimator": "ML", "chains": 2}, "'chains' is a setting of estimator"),
        ("configural", {"priors": {"fw=~y9": {"mean": 0, "sd": 1}}}, "'fw=~y9', which is not"),
        ("configural", {"priors": {"y1~~y1": {"mean": 0, "sd": 1}}}, "needs a mean above 0"),
        ("y1 ~ a*y2", {"priors": {"a": {"mean": 0, "sd": 1}}}, "Write 'y1~y2' for 'a'"),
        ("y1 ~~ y2", {"priors": {"y2~~y1": {"mean": 0, "sd": 1}}}, "Write 'y1~~y2' for"),
        ("configural", {"lkj": 2}, "Remove lkj"),
        ("y1 ~~ y2", {"lkj": 2, "priors": {"y1~~y2": {"mean": 0, "sd": 1}}}, "Remove lkj"),
        ("y1 ~ a*y2 + b*y3; a == 2*b", {}, "no constraints"),
        ("configural", {"ordered": True}, "ordinal items .* not by .Bayes"),
        ("configural", {"intervals": "percentile"}, "intervals"),
        ("y1 ~ y2", {"cluster": "cluster"}, "cluster-robust MLR"),
        ("level: 1\ny1 ~ rv('s')*y2\nlevel: 2\ny1 ~~ s", {"cluster": "cluster"}, "support rv"),
    ],
)
def test_what_does_not_apply_is_refused(model, settings, said):
    with pytest.raises(ValueError, match=said):
        simstudy.fit(model, draw(**TEAMS, clusters=20), **{"estimator": "Bayes"} | settings)
