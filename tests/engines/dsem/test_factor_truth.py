"""Populations with factors and uneven times, and the true values that they give."""

import numpy as np
import pytest

import simstudy
from engines.dsem.test_fit import draw
from engines.dsem.test_truth import assert_values
from simstudy.engines import dsem

PROCESS = 'f ~ rv("ar")*lag(f); f ~~ rv("logv")*f\n'
POPULATION = (
    f"level: 1\nf =~ 2*y1 + 1*y2 + -1.5*y3; y1 ~~ 0.5*y1; {PROCESS}level: 2\n"
    "b =~ 0.5*y1 + 0.25*y2 + 1*y3; b ~ 3*1; y1 ~~ 0.1*y1; y2 ~~ 0.2*y2; y3 ~~ 0.3*y3; y2 ~ 1*1\n"
    "ar ~ 0.3*1; ar ~~ 0.01*ar; logv ~~ 0.25*logv; o ~ 0.4*b + 0.5*logv\n"
)
WITHIN = 'level: 1\nw =~ y1 + a*y2 + c*y3; w ~ rv("ar")*lag(w); w ~~ rv("v")*w\nlevel: 2\n'


def truth(model, syntax, population=(), **settings):
    source = dsem.population({"syntax": syntax, "subjects": 5, "occasions": 5, **dict(population)})
    return dsem.estimator({"syntax": model, **settings}, source.columns).truth(source)


def test_items_have_the_moments_that_the_syntax_states():
    syntax = POPULATION.replace(PROCESS, "f ~ 0.6*lag(f); f ~~ 0.64*f\n").split("ar ~")[0]
    data = draw(syntax, 40_000, 2, spacing=3, scores={"s": ["y1", "y2"]})
    y = data[["y1", "y2", "y3"]].to_numpy().reshape(-1, 6)
    within, between = np.array([2, 1, -1.5]), np.array([0.5, 0.25, 1])
    stable = np.outer(between, between) + np.diag([0.1, 0.2, 0.3])
    expected = np.kron([[1, 0.6**3], [0.6**3, 1]], np.outer(within, within))
    expected += np.kron(np.ones((2, 2)), stable) + np.diag([0.5, 1, 1] * 2)
    sd = np.sqrt(expected.diagonal())
    assert np.abs((np.cov(y.T) - expected) / np.outer(sd, sd)).max() < 4 * np.sqrt(2 / len(y))
    np.testing.assert_allclose(y.mean(axis=0), [1.5, 1.75, 3] * 2, atol=4 * sd.max() / 200)
    np.testing.assert_allclose(data.s, (data.y1 + data.y2) / 2)


def test_spacing_counts_the_steps_between_a_persons_prompts():
    listed = draw("y ~ 0.5*lag(y)", 2, 5, spacing={"values": [1, 1, 6]})
    assert listed.time.tolist() == [1, 2, 3, 9, 10] * 2
    assert listed.prompt.tolist() == [1, 2, 3, 4, 5] * 2
    drawn = draw("y ~ 0.5*lag(y)", 20, 20, spacing={"min": 2, "max": 4})
    assert set(drawn.groupby("subject").time.diff().dropna()) == {2, 3, 4}


@pytest.mark.parametrize("name", ["m", "w"])
def test_factors_take_their_markers_units_whatever_their_names(name):
    found = truth(WITHIN + f"{name} =~ y1 + y2 + y3; o ~ {name} + v", POPULATION)
    expected = {"w=~y2": 0.5, "w=~y3": -0.75, "y1~~y1": 0.5, "y2~~y2": 1, "v~1.l2": np.log(4)}
    expected |= {f"{name}=~y3.l2": 2, f"{name}~~{name}.l2": 0.25, f"o~{name}.l2": 0.8}
    expected |= {"y2~1.l2": 1.75, "y3~~y3.l2": 0.3, "o~1.l2": 1.2 - 0.5 * np.log(4)}
    assert_values(found, expected | {"ar~1.l2": 0.3})
    assert not found.reasons


def test_items_without_a_factor_at_level_2_have_its_covariances():
    assert_values(truth(WITHIN, POPULATION), {"y1~~y3.l2": 0.5, "y3~~y3.l2": 1.3, "y3~1.l2": 3})


def test_a_tie_holds_only_where_the_loadings_agree():
    found = truth(WITHIN + "m =~ y1 + a*y2 + c*y3", POPULATION)
    assert_values(found, {"w=~y2": 0.5, "m=~y2.l2": 0.5})
    assert set(found.reasons) == {"w=~y3", "m=~y3.l2"}


def test_a_saturated_factor_has_the_solution_that_reproduces_the_items():
    population = "level: 1\nf =~ 1*y1 + 1*y2 + 1*y3; f ~ 0.3*lag(f)\nlevel: 2\n{}"
    model = "level: 1\nf =~ y1 + y2 + y3; f ~ lag(f)\nlevel: 2\nb =~ y1 + y2 + y3"
    for between in (
        "y1 ~~ 0.4*y2 + 0.2*y3; y2 ~~ 0.3*y3; y3 ~ 2*1",
        "b =~ 1*y1 + 1*y2 + 1*y3; b ~~ 0.2*b; y1 ~~ 0.8*y1 + 0.2*y2; y2 ~~ 0.1*y3; y3 ~ 2*1",
    ):
        expected = {"b=~y2.l2": 1.5, "b=~y3.l2": 0.75, "b~~b.l2": 0.8 / 3, "y3~1.l2": 2}
        assert_values(truth(model, population.format(between)), expected | {"y1~~y1.l2": 2.2 / 3})


def of_level_two(model, between):
    population = "level: 1\nf =~ 1*y1 + 1*y2 + 1*y3 + 1*y4; f ~ 0.3*lag(f)\nlevel: 2\n"
    within = "level: 1\nf =~ y1 + y2 + y3 + y4; f ~ lag(f)\nlevel: 2\n"
    return truth(within + model, population + between)


@pytest.mark.parametrize(
    ("between", "name"),
    [
        ("y1 ~~ -0.2*y2 + 0.2*y3; y2 ~~ 0.3*y3; y4 ~~ 1*y4", "b~~b.l2"),
        ("y1 ~~ 0.7*y2 + 0.7*y3; y2 ~~ 0.3*y3; y4 ~~ 1*y4", "y1~~y1.l2"),
    ],
)
def test_a_solution_with_a_negative_variance_gives_no_true_values(between, name):
    found = of_level_two("b =~ y1 + y2 + y3 + y4", between)
    assert {name, "b=~y2.l2"} <= set(found.reasons) - set(found.values)


def test_a_factor_that_nothing_loads_on_can_take_up_its_markers_covariances():
    between = "y1 ~~ 1*y1; y2 ~~ 1*y2; y3 ~ 2*1; y4 ~~ 1*y4"
    found = of_level_two("b =~ y1 + y2 + y3 + y4; y1 ~~ y2", between)
    assert {"b~~b.l2", "y1~~y1.l2", "y1~~y2.l2", "y2~~y2.l2"} <= set(found.reasons)
    assert_values(found, {"y3~1.l2": 2})


def test_a_series_without_error_is_a_factor_of_one_item():
    population = 'level: 1\ny ~ rv("a")*lag(y)\nlevel: 2\na ~ 0.4*1; a ~~ 0.01*a; o ~ 2*y'
    found = truth('level: 1\nf =~ y; f ~ rv("ar")*lag(f)\nlevel: 2\no ~ y', population)
    assert_values(found, {"y~~y": 0, "f~~f": 1, "ar~1.l2": 0.4, "o~y.l2": 2})


def test_a_score_and_a_merged_factor_have_no_true_dynamics():
    model = 'level: 1\ns ~ rv("ar")*lag(s)\nlevel: 2\no ~ s + ar'
    found = truth(model, POPULATION, {"scores": {"s": ["y1", "y2"]}})
    assert not found.values
    two = "f =~ 1*y1 + 1*y2; g =~ 1*y3 + 1*y4; f ~ 0.5*lag(f); f ~~ 0.5*g; y4 ~ 2*1"
    found = truth("f =~ y1 + y2 + y3 + y4; f ~ lag(f)", two)
    assert found.values == {"y1~1": 0, "y2~1": 0, "y3~1": 0, "y4~1": 2}


def test_true_values_follow_the_interval():
    syntax, model = "f =~ 1*y; f ~ 0.8*lag(f)", "f =~ y; f ~ lag(f)"
    expected = {"f~lag(f)": 0.8**3, "f~~f": 1 + 0.8**2 + 0.8**4, "y~~y": 1}
    assert_values(truth(model, syntax, {"spacing": 3}, interval=3), expected)
    assert_values(truth(model, syntax, {"spacing": 3}, time="prompt"), expected)
    uneven = {"spacing": {"min": 1, "max": 3}}
    assert_values(truth(model, syntax, uneven), {"f~lag(f)": 0.8})
    for settings in ({"time": "prompt"}, {"interval": 0.5}):
        assert set(truth(model, syntax, uneven, **settings).reasons) == {"f~lag(f)", "f~~f"}


def test_the_power_of_a_random_slope_is_no_normal_effect():
    found = truth(WITHIN + "m =~ y1 + y2 + y3; o ~ m + v", POPULATION, {"spacing": 2}, interval=2)
    assert {"ar~1.l2", "v~~v.l2", "o~v.l2", "o~1.l2"} <= set(found.reasons)
    assert_values(found, {"w=~y2": 0.5, "m=~y3.l2": 2})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scores": {"s": ["y4"]}}, "averages 'y4'"),
        ({"scores": {"o": ["y1"]}}, "name of another column"),
        ({"spacing": {"min": 3, "max": 2}}, "in spacing, min is above max"),
        ({"spacing": 10**8}, "over the limit"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(simstudy.InputError, match=message):
        draw(POPULATION, **settings)
