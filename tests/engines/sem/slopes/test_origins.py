"""A predictor far from 0 gives the fit of the centred one, restated for its own origin."""

import numpy as np
import pytest

import simstudy

from .designs import FACTOR, GROWING, ONE_SLOPE, drawn, estimates, levels, mediation

YEAR = 2000
LABELLED = levels('y ~ rv("s")*x', "y ~ a*1 + g*w; s ~ b*1 + h*w; y ~~ v*y + c*s; s ~~ t*s")


def at(origin):
    """Define the intercept's mean, path and variance where x is `origin`."""
    return (
        f"{LABELLED}\nmean := a + {origin}*b; path := g + {origin}*h\n"
        f"variance := v + 2*{origin}*c + {origin}^2*t"
    )


def assert_same(first, second, names, rel=1e-4):
    assert first.status == second.status
    assert first.statistics["loglik"] == pytest.approx(second.statistics["loglik"], abs=1e-6)
    for column in ("est", "se"):
        found, expected = (estimates(fit, column) for fit in (first, second))
        assert list(found[list(names)]) == pytest.approx(list(expected[list(names.values())]), rel)


@pytest.mark.parametrize("estimator", ["ML", "MLR"])
def test_estimates_and_errors_are_for_the_stated_origin(estimator):
    data = drawn(GROWING)
    data.loc[::7, "y"] = np.nan
    near = simstudy.fit(at(f"(-{YEAR})"), data, estimator=estimator)
    far = simstudy.fit(at(YEAR), data.eval(f"x = x + {YEAR}"), estimator=estimator)
    names = {name: name for name in ("s~1.l2", "s~w.l2", "s~~s.l2", "y~~y")}
    moved = {"y~1.l2": "mean", "y~w.l2": "path", "y~~y.l2": "variance"}
    assert far.status == "ok"
    assert_same(far, near, names | moved)
    assert_same(near, far, moved, rel=1e-3)  # the error of this variance cancels many digits


TIED = 'fw =~ y1 + a*y2 + b*y3; fw ~ rv("s")*x', "fb =~ y1 + a*y2 + b*y3; fb ~~ s; z ~ s + w"


@pytest.mark.parametrize("means", ["", "; fb ~ 1; y1 ~ 0*1"])
def test_a_far_predictor_of_a_factor_with_tied_loadings(means):
    """At x = 0, an item's mean is less by the loading times the slope times the shift."""
    first = "n2" if means else f"n2 - {YEAR}*a*m"
    model = levels(TIED[0], f"{TIED[1]}{means}; s ~ m*1; y2 ~ n2*1\nmoved := {first}")
    near = simstudy.fit(model, drawn(FACTOR))
    far = simstudy.fit(model, drawn(FACTOR).eval(f"x = x + {YEAR}"))
    assert far.status == "ok"
    names = {name: name for name in ("fw=~y2", "s~1.l2", "s~~s.l2", "z~s.l2", "y2~~y2.l2")}
    assert_same(far, near, names | {"y2~1.l2": "moved"}, rel=1e-3)


def test_a_factor_with_other_loadings_at_level_2_keeps_its_origin():
    model = levels(TIED[0], "fb =~ y1 + y2 + y3; fb ~~ s")
    fit = simstudy.fit(model, drawn(FACTOR).eval(f"x = x + {YEAR}"), max_iterations=3)
    assert "'x' are far from 0" in fit.message


def test_two_far_predictors_and_a_fixed_path_in_tied_groups():
    data = drawn(mediation("whole(m)")[0], groups=["a", "b"])
    model = levels('m ~ rv("a")*x; y ~ rv("b")*whole(m) + x', "m ~~ y + a + b; y ~~ a + b; a ~~ b")
    settings = {"group": "group", "group_equal": ["regressions", "intercepts"]}
    near = simstudy.fit(model, data, **settings)
    far = simstudy.fit(model, data.eval(f"x = x + {YEAR}").eval("m = m - 700"), **settings)
    assert_same(far, near, {name: name for name in ("a~1.l2.ga", "a~~b.l2.gb", "y~x.ga")})
    est = estimates(near)
    expected = est["y~1.l2.ga"] - YEAR * est["y~x.ga"] + 700 * est["b~1.l2.ga"]
    assert estimates(far)["y~1.l2.ga"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "between",
    ["y ~~ y", "y ~~ s; s ~ w", "y ~~ s; y ~ 0*1", "y ~~ s; y ~ a*1; a > 0", "y ~~ s; w ~ y"],
)
def test_a_model_that_depends_on_the_origin_keeps_its_own(between, monkeypatch):
    model, data = levels('y ~ rv("s")*x', between), drawn(GROWING).eval("x = x + 3")
    plain = simstudy.fit(model, data)
    monkeypatch.setattr("simstudy.engines.sem.fitting.slopes.origins.FAR", 1)
    assert plain.converged
    assert list(estimates(simstudy.fit(model, data))) == list(estimates(plain))


def test_the_valley_about_a_far_origin_is_not_taken_for_a_ridge():
    data = drawn(GROWING).eval("x = x + 12")
    assert simstudy.fit(ONE_SLOPE + "; y ~ 0*1", data).status == "ok"


def test_bounded_variances_keep_their_origin_and_a_failure_says_to_move_it():
    fit = simstudy.fit(ONE_SLOPE, drawn(GROWING).eval(f"x = x + {YEAR}"), variances="bounded")
    assert not fit.converged and "'x' are far from 0" in fit.message


def test_a_search_may_start_from_the_population(tmp_path):
    syntax = levels(
        f'y ~ rv("s")*x; x ~ {YEAR}*1',
        f"s ~ 0.4*1; s ~~ 0.2*s + {-0.2 * YEAR}*y; y ~~ {0.2 * YEAR**2 + 1}*y",
    )
    design = {
        "seed": 1,
        "replications": 3,
        "populations": {"p": {"syntax": syntax, "clusters": 60, "cluster_size": 8}},
        "models": {name: {"syntax": ONE_SLOPE, "start": name} for name in ("data", "population")},
    }
    fits = simstudy.run(design, tmp_path, workers=1, progress=False).fits
    first, second = (list(own["loglik"]) for _, own in fits.groupby("model"))
    assert {*fits["status"]} == {"ok"} and first == pytest.approx(second, abs=1e-6)


def test_a_study_has_the_same_statuses_and_tests_at_any_origin(tmp_path):
    population = {"syntax": levels("y ~ 0.4*x", "y ~~ 0.3*y"), "clusters": 15, "cluster_size": 5}
    models = {"fixed": levels("y ~ x", "y ~~ y"), "random": ONE_SLOPE}
    found = []
    for origin in (0, YEAR):
        design = {
            "seed": 1,
            "replications": 20,
            "populations": {"p": population},
            "models": {
                name: {"syntax": text.replace("x", "t"), "estimator": "MLR"}
                | {"derive": {"t": f"x + {origin}"}}
                for name, text in models.items()
            },
            "comparisons": {"varies": list(models)},
        }
        found.append(simstudy.run(design, tmp_path / str(origin), workers=1, progress=False))
    near, far = (own.fits.query("model == 'random'") for own in found)
    assert {*near["status"]} == {"ok", "inadmissible", "boundary"}
    assert list(far["status"]) == list(near["status"])
    assert list(far["loglik"]) == pytest.approx(list(near["loglik"]), abs=1e-4)
    near, far = (own.tests.query("test == 'chisq_diff_scaled'")["statistic"] for own in found)
    assert list(far) == pytest.approx(list(near), rel=1e-2, abs=1e-3, nan_ok=True)
