"""True values and nulls of `sem` models, against what can be worked out by hand."""

import numpy as np
import pytest

from simstudy.core import Streams
from simstudy.engines import sem
from simstudy.engines.sem.truth.recorded_moments import recorded_moments

MEDIATION = "m ~ 0.6*x; y ~ 0.3*m + 0.1*x"
SLOPES = "level: 1\ny ~ 0.3*x\nlevel: 2\ny ~ 0.8*x; x ~ 0.5*w"
ITEMS = "y1 + y2 + y3 + y4"
CONFIGURAL = {"preset": "configural", "clusters": 50, "cluster_size": 10}


def built(population, model, **settings):
    if isinstance(population, str):
        two = "level" in population
        sizes = {"clusters": 50, "cluster_size": 10} if two else {"rows": 100}
        population = {"syntax": population} | sizes
    source = sem.population(population)
    model = {"syntax": model} if "~" in model else {"preset": model}
    return source, sem.estimator(model | settings, source.columns).for_population(source)


def truth(population, model, **settings):
    source, estimator = built(population, model, **settings)
    return estimator.truth(source)


def test_an_equivalent_model_has_its_own_solution():
    found = truth(MEDIATION, "m ~ a*x; y ~ c*x; m ~~ y; gap := c - a", standardized=True)
    assert [found.values[n] for n in ("y~x", "m~~y", "y~~y", "gap")] == [0.28, 0.3, 1.09, -0.32]
    assert found.values["std(m~~y)"] == pytest.approx(0.3 / 1.09**0.5)
    assert found.null_true and not found.reasons


def test_factors_that_a_higher_one_joins_have_their_regression():
    loadings = [f"{f} =~ 0.8*{f}1 + 0.8*{f}2 + 0.8*{f}3" for f in "abc"]
    population = "\n".join([*loadings, "g =~ 1*a + 1*b + 1*c"])
    found = truth(population, "\n".join([*loadings, "c ~ a + b"]).replace("0.8*", "")).values
    assert [found["c~a"], found["c~b"]] == pytest.approx([1 / 3, 1 / 3], rel=1e-11)


def test_zeros_and_equalities_of_a_solution_are_exact():
    population = "m ~ 0.7*x; y ~ 0.3*m; z ~ 0.21*x; x ~ 2000*1"
    model = "m ~ c*y; x ~ d*m + e*y; z ~ a*x + b*m; none := e*c; same := a - 0.21"
    found = truth(population, model, wald={"zero": "b == 0; e == 0", "not": "a == 0"})
    assert [found.values[n] for n in ("x~y", "z~m", "z~1", "none", "same")] == [0] * 5
    assert found.nulls == {"wald_zero": True, "wald_not": False}
    cancelling = truth("m ~ 0.1*x; y ~ 3*m + -0.3*x", "m ~ a*x; y ~ b*m + c*x; total := a*b + c")
    assert cancelling.values["total"] == 0


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
def test_a_solution_does_not_depend_on_units(unit):
    found = truth(f"y ~ {0.5 / unit}*x; x ~~ {unit**2}*x; x ~ {50 * unit}*1", "x ~ y")
    assert found.values["x~y"] == pytest.approx(0.4 * unit, rel=1e-10) and not found.nonregular


def test_a_factor_keeps_the_populations_sign():
    population = "f =~ -0.5*y1 + 0.6*y2 + 0.7*y3; f ~~ 0.4*x"
    found = truth(population, "f =~ y1 + y2 + y3; f ~ x", std_lv=True).values
    assert [found["f=~y1"], found["f~x"]] == pytest.approx([-0.5 * 0.84**0.5, 0.4 / 0.84**0.5])


def test_only_what_the_moments_identify_has_a_true_value():
    model = "f =~ NA*y1 + a*y1 + b*y2 + y3; ratio := b / a; twice := 2*a"
    found = truth("f =~ 0.5*y1 + 0.6*y2 + 0.7*y3 + 0.8*y4", model + "\nf =~ y4", standardized=True)
    assert found.nonregular and not {"f=~y1", "f~~f", "twice"} & found.values.keys()
    assert [found.values[n] for n in ("ratio", "y1~~y1")] == pytest.approx([1.2, 1])
    assert found.values["std(f=~y1)"] == pytest.approx(0.5 / 1.25**0.5)
    assert "identify" in found.reasons["twice"]


def test_a_factor_that_is_not_there_leaves_open_all_that_it_could_take_up():
    found = truth(CONFIGURAL, "shared_and_configural").values
    assert not {"icc", "fs=~y3.l2", *(f"y{i}~~y{i}.l2" for i in range(1, 6))} & found.keys()
    assert found["fb=~y1.l2"] == 0.7 and found["y1~~y1"] == 0.51


@pytest.mark.parametrize(
    ("within", "between", "reason"), [("b", "b", "the label b"), ("b", "c", "b == c")]
)
def test_a_tie_across_different_values_has_none(within, between, reason):
    model = f"level: 1\ny ~ {within}*x\nlevel: 2\ny ~ {between}*x; x ~ a*w\nab := a*b; aa := 2*a"
    model += "\nb == c" * (within != between) + "\nlater := ab + 1"
    found = truth(SLOPES, model, wald={"none": "ab == 0"})
    assert found.reasons.keys() == {"y~x", "y~x.l2", "ab", "later"} and found.values["aa"] == 1
    assert reason in found.reasons["later"] and found.nulls["wald_none"] is None
    assert truth(SLOPES, model, truth={"y~x": 0.8}).values["ab"] == 0.4


def test_a_stated_value_passes_to_its_label():
    model = "level: 1\ny ~ b*x\nlevel: 2\ny ~ b*x; x ~ a*w\nab := a*b"
    assert truth(SLOPES, model, truth={"y~x.l2": 0.8}).values["ab"] == 0.4
    assert "ab" not in truth(SLOPES, model, truth={"y~x": 0.3, "y~x.l2": 0.8}).values


def test_a_false_model_has_no_zero_where_something_is_taken_up():
    found = truth(MEDIATION + "; z ~ 0.5*y", "m + y ~ x; m ~~ y; z ~ 0.2*y; z ~~ 0*m")
    assert found.null_true is False and found.values["m~x"] == 0.6
    assert "stands in" in found.reasons["m~~y"]
    reverse = truth(MEDIATION + "; z ~ 0.5*y", "m ~ x + y; y ~ x; z ~ 0.2*y")
    assert {"m~x", "m~y", "m~~m"} <= reverse.reasons.keys()


def test_an_omitted_mediator_adds_to_a_path_and_an_omitted_confounder_biases_it():
    assert truth(MEDIATION, "y ~ x").values["y~x"] == 0.28
    false = truth(MEDIATION + "; z ~ 0.5*y", "y ~ x; z ~ 0.2*y")
    assert [false.values["y~x"], false.values["y~~y"]] == [0.28, 1.09]
    assert truth("x ~ 0.5*z; y ~ 0.2*x + 0.5*z", "y ~ x").values["y~x"] == 0.2
    assert truth("x ~ 0.5*z; y ~ 0.5*z", "y ~ x").values["y~x"] == 0.2  # no null is true here


def test_one_slope_for_two_levels_is_true_only_if_they_are_equal():
    equal = SLOPES.replace("0.8", "0.3")
    for model in ("y ~ x", "level: 1\ny ~ x\nlevel: 2\ny ~~ y"):
        assert "blends" in truth(SLOPES, model).reasons["y~x"]
        assert truth(equal, model).values["y~x"] == 0.3 and truth(equal, model).null_true


def test_observed_means_keep_the_generating_values_of_the_rest():
    derive = {"mean": "mean(x)", "rest": "x - mean(x)"}
    found = truth(SLOPES, "level: 1\ny ~ rest\nlevel: 2\ny ~ mean", derive=derive)
    assert found.values["y~~y"] == found.values["y~~y.l2"] == 1 and "y~mean.l2" in found.reasons


def test_a_product_has_no_effect_on_normal_variables():
    found = truth(MEDIATION, "y ~ x + m + x:m").values
    assert [found[n] for n in ("y~x", "y~m", "y~x:m", "y~~y")] == [0.1, 0.3, 0, 1]
    skewed = {"syntax": MEDIATION, "rows": 100, "skewness": 1, "kurtosis": 2}
    assert "y~x:m" not in truth(skewed, "y ~ x + m + x:m").values
    assert "y~x:m" not in truth(MEDIATION, "y ~ x + x:m").values


def test_shares_of_a_false_model_are_the_populations():
    found = truth(CONFIGURAL | {"icc": 0.4}, "configural", icc=0.1, diagnostics=["icc"])
    assert found.values["icc(fw)"] == pytest.approx(0.4) and found.null_true is False


def test_varying_loadings_add_to_the_true_residuals():
    population = CONFIGURAL | {"loading_sd": 0.3, "between_residual": 0.1}
    assert truth(population, "configural").values["y1~~y1"] == pytest.approx(0.51 + 0.09)
    false = truth(population, "configural", between_residuals="zero")
    assert false.values["y1~~y1"] == pytest.approx(0.6) and false.null_true is False


def test_finite_clusters_make_zero_between_residuals_false_unless_the_model_knows():
    population = CONFIGURAL | {"aggregation": "finite", "sampling_ratio": 0.5}
    zero = {"between_residuals": "zero"}
    assert truth(population, "configural", **zero).null_true is False
    assert truth(population, "configural", **zero, population_size=10).null_true
    assert truth(CONFIGURAL, "configural", **zero, population_size=10).null_true is False
    free = truth(population, "configural")
    assert free.null_true and free.values["y1~~y1.l2"] == 0


@pytest.mark.parametrize("answers", [{"categories": 3}, {"clip": {"max": 0.2}}])
def test_a_null_that_answers_break_is_not_called_true(answers):
    def null(loadings):
        return truth(
            {"syntax": f"f =~ {loadings}", "rows": 99} | answers, f"f =~ {ITEMS}"
        ).null_true

    assert null("1*y1 + 1*y2 + 1*y3 + 1*y4") is True
    assert null("2*y1 + 2*y2 + 0.5*y3 + 0.5*y4") is None


def test_the_moments_of_answers_are_those_of_the_data():
    syntax = "level: 1\nb ~ 0.8*a; c ~ -0.6*b\nlevel: 2\nb ~ 0.5*a; c ~ 0.4*b; b ~ 1*1"
    population = {"syntax": syntax, "clusters": 100_000, "cluster_size": 4, "sampling_ratio": 0.5}
    population |= {"aggregation": "finite", "categories": {"a": 4}, "clip": {"b": {"min": 0.5}}}
    source, model = built(population, "level: 1\na ~~ b + c\nlevel: 2\na ~~ b + c")
    (mean, (within, between)), *_ = recorded_moments(model.structure, source, 4)
    data = next(source.draw(Streams.numbered(3)).frames())[["a", "b", "c"]].to_numpy()
    centred = data - mean
    for other, wanted in ((centred[::2], within + between), (centred[1::2], between)):
        products = centred[::2, :, None] * other[:, None]
        error = products.std(axis=0) / len(products) ** 0.5
        assert (np.abs(products.mean(axis=0) - wanted) < 4 * error).all()
    assert (np.abs(centred.mean(axis=0)) < 4 * centred.std(axis=0) / 100_000**0.5).all()


def test_a_null_is_undecided_where_the_fit_ignores_why_values_are_missing():
    population = {"syntax": "f =~ 1*y1 + 1*y2 + 1*y3 + 1*y4; f ~ 1*x", "rows": 99}
    population["missing"] = {"y1": {"share": 0.3, "depends_on": "x"}}
    assert truth(population, f"f =~ {ITEMS}").null_true is None
    assert truth(population, f"f =~ {ITEMS}; f ~ x", missing="listwise").null_true
    assert truth(population, f"f =~ {ITEMS} + x").null_true
    assert truth(population, f"f =~ {ITEMS} + x", missing="listwise").null_true is None


def test_a_population_says_which_variances_it_assumed():
    source, _ = built("level: 1\ny ~ 1*x; y ~~ 2*y\nlevel: 2\ny ~ 3*1", "y ~ x")
    assert source.describe().endswith("assumed to be 1: x~~x, y~~y.l2")


def test_a_solution_is_found_beyond_a_pole():
    found = truth("y1 ~~ 0.4*y2 + 0.4*y3; y2 ~~ -0.2*y3", "f =~ y1 + y2 + y3")
    assert found.null_true and [found.values["f=~y2"], found.values["f~~f"]] == [-0.5, -0.8]


def test_a_stated_zero_is_not_true_of_a_parameter_that_carries_a_real_effect():
    population = "m ~ 0.6*x; y ~ 0.3*m + 0*x; m ~~ 0*y; z ~ 0.5*y"
    assert "y~x" in truth(population, "m + y ~ x; m ~~ 0*y").reasons
    assert "m~~y" in truth(population, "m ~ x; y ~ 0.1*z; m ~~ y").reasons
    assert truth("x ~ 0.5*z; y ~ 0*x + 0.5*z", "y ~ x").values["y~x"] == 0
