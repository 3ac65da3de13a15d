"""Models with random slopes as users meet them: defaults, bounds, comparisons and refusals."""

import numpy as np
import pandas as pd
import pytest

import simstudy
from simstudy.engines import sem

from .designs import FACTOR, FACTOR_MODEL, GROWING, ONE_SLOPE, drawn, estimates, levels, mediation

CONSTANT = levels("y ~ 0.4*x", "y ~~ 0.3*y")
FIXED = levels("y ~ x", "y ~~ y")


def test_a_slope_covaries_with_nothing_unless_stated_and_the_output_says_so():
    fit = simstudy.fit(levels('y ~ rv("s")*x', "y ~ w; s ~ w"), drawn(GROWING))
    assert fit.statistics["npar"] == 7 and "chisq" not in fit.statistics
    for text in (fit.syntax, fit.summary()):
        assert "since they are not stated: y ~~ s" in text
    assert fit.parameters.set_index("parameter").loc["y~x", "rv"] == "s"
    assert "s=~s.l2" not in set(fit.parameters["parameter"])
    assert "not stated" not in simstudy.fit(ONE_SLOPE, drawn(GROWING)).summary()


def test_a_slope_without_a_random_intercept_is_warned_of():
    fit = simstudy.fit(levels('y ~ rv("s")*x', "s ~ w"), drawn(GROWING))
    assert "'y' has a random slope but no random intercept" in fit.warnings


def test_a_slope_with_the_name_of_a_column_is_warned_of():
    fit = simstudy.fit(levels('y ~ rv("w")*x', "y ~ w"), drawn(GROWING))
    assert "'w' is a random slope here, and not the column" in fit.warnings


def test_a_slope_of_what_is_constant_in_clusters_is_warned_of():
    fit = simstudy.fit(ONE_SLOPE.replace("*x", "*w"), drawn(GROWING))
    assert "'w' does not vary within any cluster" in fit.warnings


def test_an_indirect_effect_has_its_error_and_a_warning_without_the_covariance():
    population, model = mediation("whole(m)")
    data = drawn(population)
    fit = simstudy.fit(model, data, estimator="MLR")
    names, est = ["a~1.l2", "b~1.l2", "a~~b.l2"], estimates(fit)
    slopes = np.array([est["b~1.l2"], est["a~1.l2"], 1])
    variance = slopes @ fit.vcov().loc[names, names].to_numpy() @ slopes
    assert estimates(fit, "se")["indirect"] == pytest.approx(variance**0.5) and not fit.warnings
    assert fit.wald("indirect == 0")["chisq"] == pytest.approx(est["indirect"] ** 2 / variance)
    assert "also has their covariance" in simstudy.fit(model.replace(" + cab", ""), data).warnings
    assert not simstudy.fit(model.replace("ma*mb + cab", "ma - mb"), data).warnings


def test_a_factor_that_is_turned_turns_its_slope():
    data = drawn(FACTOR)
    plain = simstudy.fit(FACTOR_MODEL, data, std_lv=True)
    text = FACTOR_MODEL.replace("fw =~ y1 + y2 + y3", "fw =~ -0.7?y1 + -0.7?y2 + -0.7?y3")
    turned = simstudy.fit(text, data, std_lv=True)
    assert estimates(plain)["s~1.l2"] > 0
    assert list(estimates(turned)) == pytest.approx(list(estimates(plain)), abs=1e-4)


def test_groups_without_ties_are_fitted_as_if_alone():
    data = drawn(GROWING, groups=["a", "b"])
    both = simstudy.fit(ONE_SLOPE, data, group="group")
    each = [simstudy.fit(ONE_SLOPE, own) for _, own in data.groupby("group")]
    assert both.statistics["loglik"] == pytest.approx(sum(f.statistics["loglik"] for f in each))
    assert estimates(both, "se")["s~1.l2.gb"] == pytest.approx(
        estimates(each[1], "se")["s~1.l2"], rel=1e-4
    )
    tied = simstudy.fit(ONE_SLOPE + "; s ~ c(b, b)*1", data, group="group")
    assert simstudy.compare(tied, both)["df_diff"] == 1


@pytest.mark.parametrize(
    ("equal", "partial", "tied"),
    [
        ("regressions", [], {"s~1.l2"}),
        ("regressions", ["y ~ x"], set()),
        ("regressions", ["s ~ 1"], set()),
        ("means", [], {"s~1.l2"}),
        ("intercepts", [], {"y~1.l2"}),
        ("lv_variances", [], {"s~~s.l2"}),
    ],
)
def test_equal_regressions_tie_the_mean_of_a_slope(equal, partial, tied):
    data = drawn(GROWING, groups=["a", "b"])
    fit = simstudy.fit(ONE_SLOPE, data, group="group", group_equal=[equal], group_partial=partial)
    est, names = estimates(fit), ["s~1.l2", "s~~s.l2", "y~1.l2", "y~~y.l2"]
    assert {name for name in names if est[f"{name}.ga"] == est[f"{name}.gb"]} == tied


def test_bounds_and_equalities_hold():
    data = drawn(GROWING)
    capped = simstudy.fit(ONE_SLOPE + "; s ~ b*1; b < 0.1", data)
    fixed = simstudy.fit(ONE_SLOPE + "; s ~ 0.1*1", data)
    assert capped.status == "boundary"
    assert capped.statistics["loglik"] == pytest.approx(fixed.statistics["loglik"], abs=1e-7)
    est = estimates(simstudy.fit(ONE_SLOPE + "; s ~ b*1; y ~ a*1; a == 2*b", data))
    assert est["y~1.l2"] == pytest.approx(2 * est["s~1.l2"])


def study(population, models, folder, replications=30, sizes=(40, 6), **tables):
    population = {"syntax": population, "clusters": sizes[0], "cluster_size": sizes[1]}
    design = {"seed": 1, "replications": replications, "populations": {"p": population}}
    return simstudy.run(design | {"models": models} | tables, folder, workers=1, progress=False)


def test_where_free_variances_have_no_maximum_the_default_is_the_fit_of_mixed(tmp_path):
    models = {name: {"syntax": ONE_SLOPE, "variances": name} for name in ("auto", "free")}
    models["mixed"] = {"engine": "mixed", "syntax": "y ~ x + (x | cluster)", "reml": False}
    fits = study(CONSTANT, models, tmp_path, 20, (15, 5)).fits.set_index(["model", "replication"])
    auto, free, mixed = (fits.loc[name] for name in models)
    lost = free["status"] == "not_converged"
    assert lost.sum() > 2 and (auto["status"][lost] == "boundary").all()
    assert list(auto["loglik"][lost]) == pytest.approx(list(mixed["loglik"][lost]), abs=1e-4)


def test_an_integrated_slope_has_no_negative_variance_and_a_chi_bar_square_test(tmp_path):
    models = {
        "fixed": {"syntax": levels("y ~ x", "y ~ x")},
        "random": {"syntax": levels('y ~ rv("s")*x', "y ~ x")},
    }
    population = CONSTANT + "; y ~ 0.2*x"
    results = study(population, models, tmp_path, 10, comparisons={"slope": list(models)})
    fits = results.fits.query("model == 'random'")
    assert set(fits["status"]) == {"ok", "boundary"}
    plain, bar = (
        results.tests.query(f"test == '{name}'") for name in ("chisq_diff", "chisq_diff_bar")
    )
    inside = (fits["status"] == "ok").to_numpy()
    assert list(plain["statistic"][~inside]) == pytest.approx([0] * (~inside).sum(), abs=1e-5)
    assert list(bar["pvalue"][inside]) == pytest.approx(list(plain["pvalue"][inside] / 2))
    assert bar["null_true"].all()


def test_a_fixed_slope_is_tested_against_a_random_one(tmp_path):
    models = {"none": levels("y ~~ y", "y ~~ y"), "fixed": FIXED, "random": ONE_SLOPE}
    models = {name: {"syntax": text, "estimator": "MLR"} for name, text in models.items()}
    comparisons = {"varies": ["fixed", "random"], "any": ["none", "random"]}
    population = levels('y ~ rv("s")*x', "y ~~ 0.3*y; s ~~ {v}*s")
    results = study(population, models, tmp_path, grid={"v": [0, 0.3]}, comparisons=comparisons)
    tests = results.tests.query("test == 'chisq_diff_scaled'").merge(results.cells[["cell", "v"]])
    assert len(tests) == 120 and tests["statistic"].notna().all()
    assert (tests["null_true"] == (tests["v"] == 0)).all()
    rejected = (tests["pvalue"] < 0.05).groupby(tests["v"]).mean()
    assert rejected[0] < 0.3 and rejected[0.3] > 0.8


def test_nesting_is_judged_by_the_densities():
    data = drawn(mediation("m")[0])

    def compared(*texts):
        return simstudy.compare(*(simstudy.fit(text, data) for text in texts))

    whole, latent = (levels(f'y ~ rv("s")*{m}', "y ~ m") for m in ("whole(m)", "m"))
    assert compared(levels("y ~ m", "y ~ m"), whole + "; y ~~ s")["df_diff"] == 2
    assert compared(latent, latent.replace('"s"', '"t"') + "; t ~ m")["df_diff"] == 1
    with pytest.raises(simstudy.InputError, match="not nested"):
        compared(latent, whole + "; y ~~ s")


def test_a_model_that_is_not_identified_says_so():
    fit = simstudy.fit(FACTOR_MODEL.replace("fw =~ y1", "fw =~ NA*y1"), drawn(FACTOR))
    assert fit.status == "not_identified"
    singletons = simstudy.fit(ONE_SLOPE, drawn(GROWING, cluster_size=1))
    assert singletons.status == "not_identified" and "one row per cluster" in singletons.message


def test_rows_that_lack_a_whole_predictor_are_dropped_and_counted():
    population, model = mediation("whole(m)")
    data = drawn(population)
    data.loc[:4, "m"] = np.nan
    assert "5 incomplete row(s)" in simstudy.fit(model, data).warnings
    assert simstudy.fit(mediation("m")[1], data).statistics["rows_used"] == len(data)


@pytest.mark.parametrize("mediator", ["m", "whole(m)"])
def test_a_pilots_population_has_its_estimates_as_true_values(mediator):
    population, model = mediation(mediator)
    data = drawn(population.replace("*x", "*whole(x)") + "; x ~~ 0.5*x; x ~ 2*1")
    fit = simstudy.fit(model, data)
    table = fit.population()
    source = sem.population({key: table[key] for key in table.keys() - {"engine"}})
    truth = sem.estimator({"syntax": model}, source.columns).truth(source)
    assert truth.null_true and source.groups[""].between.diagonal().all()
    assert pd.Series(truth.values).sub(estimates(fit)).dropna().abs().max() < 1e-7


def test_a_pilot_with_a_copied_mediator_is_refused():
    population, model = mediation("whole(m)")
    fit = simstudy.fit(model.replace("whole(m)", "copy"), drawn(population), derive={"copy": "m"})
    with pytest.raises(simstudy.InputError, match=r"Write whole\(m\)"):
        fit.population()


@pytest.mark.parametrize(
    ("syntax", "settings", "words"),
    [
        ('y ~ rv("s")*x', {}, "two levels"),
        (levels("y ~ x", 'y ~ rv("s")*w'), {}, "regression of level 1"),
        (levels('f =~ y + rv("s")*x', "y ~~ y"), {}, "regression of level 1"),
        (levels('y ~ rv("s")*x + b*x', "y ~~ s"), {}, "to its mean at level 2"),
        (levels('y ~ rv("x")*x', "y ~~ y"), {}, "names a slope and a variable"),
        (levels('y ~ rv("s")*x', "s =~ y + w"), {}, "no indicators"),
        (levels('y ~ rv("s")*whole(x); x ~ y', "y ~~ x"), {}, "form a loop"),
        (levels("f =~ x; y ~ whole(f)", "y ~~ y"), {}, "not a factor"),
        (levels("y ~ whole(x) + x", "y ~ x"), {}, "both x and whole"),
        (levels("y ~ whole(q)", "y ~ q"), {}, "no column 'q'"),
        (ONE_SLOPE, {"standardized": True}, "'standardized' cannot be set"),
        (ONE_SLOPE, {"diagnostics": ["icc"]}, "'diagnostics' cannot be set"),
        (ONE_SLOPE, {"algorithm": "em"}, "'algorithm' cannot be set"),
        (ONE_SLOPE, {"saturated": "psd"}, "'saturated' cannot be set"),
    ],
)
def test_what_random_slopes_do_not_allow_is_refused_by_name(syntax, settings, words):
    with pytest.raises(simstudy.InputError, match=words):
        simstudy.fit(syntax, drawn(GROWING), **settings)


def test_a_bounded_fit_with_fewer_clusters_than_parameters_is_identified(tmp_path):
    """Their scores cannot span the parameters, which says nothing about the likelihood."""
    within = 'fw =~ {0}y1 + {0}y2 + {0}y3 + {0}y4; fw ~ rv("s")*x'
    between = "fb =~ {0}y1 + {0}y2 + {0}y3 + {0}y4"
    values = "; fb ~~ 0.5*fb; s ~ 0.4*1; s ~~ 0.001*s"
    sizes = {"clusters": 17, "cluster_size": {"min": 2, "max": 14}}
    design = {
        "seed": 1,
        "replications": 6,
        "populations": {"p": {"syntax": levels(within, between + values).format("0.7*")} | sizes},
        "models": {"m": {"syntax": levels(within, between + "; y1 ~~ 0.1*y1").format("")}},
    }
    fits = simstudy.run(design, tmp_path, workers=1, progress=False).fits
    assert (fits["npar"] == 21).all()
    assert (fits["status"] == "boundary").any() and not (fits["status"] == "not_identified").any()
