"""Populations, true values and whole studies of the `statespace` engine."""

import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT, run

import simstudy
from engines.statespace.cases import ENGINE, diary, draw, source, var
from simstudy import engines
from simstudy.core import Truth
from simstudy.engines.statespace.objectives import hessian_reuse, objective

ONE = "f =~ 0.8*y1 + 0.6*y2 + 0.5*y3 + 0.7*y4\nf ~ 0.5*lag(f)\n"
MODEL = "f =~ y1 + y2 + y3 + y4\nf ~ lag(f)\n"


def estimator(model, population, **settings):
    return engines.get("statespace").estimator({"syntax": model} | settings, population.columns)


def truth(model, population, **settings):
    return estimator(model, population, **settings).for_population(population).truth(population)


def test_a_seed_gives_the_same_series_in_another_process():
    code = f"from engines.statespace.cases import *; print(draw({ONE!r}, occasions=5).y1.tolist())"
    start = f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r}); "
    here = draw(ONE, occasions=5).y1.tolist()
    assert subprocess.check_output([sys.executable, "-c", start + code], text=True) == f"{here}\n"
    assert draw(ONE, seed=2, occasions=5).y1[0] != here[0]


def test_the_first_occasion_is_stationary():
    data = draw("y ~ 2*1 + 0.8*lag(y)", subjects=20_000, occasions=2)
    first = data.y[data.time == 1]
    assert first.mean() == pytest.approx(10, abs=0.05)
    assert first.var() == pytest.approx(2.78, abs=0.12)


def test_an_ar2_starts_with_its_autocorrelations_and_covariates():
    data = draw("y ~ 0.5*lag(y) + 0.3*lag(y, 2) + 1*x", subjects=40_000, occasions=3)
    wide = data.pivot(index="subject", columns="time", values="y")
    first = 0.5 / (1 - 0.3)
    second = 0.5 * first + 0.3
    variance = 2 / (1 - 0.5 * first - 0.3 * second)
    np.testing.assert_allclose(
        wide.cov().iloc[0] / variance, [1, first, second], atol=4 * (2 / 40_000) ** 0.5
    )


def test_subjects_take_their_kinds_in_turn():
    data = draw(ONE + "y1 ~ c(0, 5)*1\ny2 ~~ c(1, 9)*y2", subjects=4, occasions=4000)
    np.testing.assert_allclose(data.groupby("subject").y1.mean(), [0, 5, 0, 5], atol=0.12)
    np.testing.assert_allclose(data.groupby("subject").y2.var(), [1.48, 9.48] * 2, rtol=0.1)


def test_likert_items_and_holes():
    data = draw(
        ONE + "f ~ 0.3*x",
        subjects=10_000,
        occasions=1,
        thresholds=[-1, 0],
        missing=0.1,
        missed_days=0.2,
    )
    shares = data.y1.value_counts(normalize=True).sort_index()
    assert shares.to_dict() == pytest.approx({1: 0.1587, 2: 0.3413, 3: 0.5}, abs=0.024)
    assert data.x.nunique() == data.x.count()
    assert data[["x", "y1"]].isna().mean().tolist() == pytest.approx([0.2, 0.28], abs=0.018)


@pytest.mark.parametrize(
    ("syntax", "settings", "words"),
    [
        ("y ~ 1.1*lag(y)", {}, "explosive.*root is 1.1"),
        ("y ~ 0.5*lag(y) + 0.5*lag(y, 2)", {}, "root is 1\\."),
        ("y ~ c(0.5, -1.21)*lag(y, 2)", {"subjects": 2}, "subject 2 is explosive.*modulus 1.1"),
        ("y ~ lag(y)", {}, "needs a value for y~lag\\(y\\)"),
        ("y ~~ 2*x", {}, "not positive semidefinite"),
        ("y ~ c(0.1, 0.2)*lag(y)", {}, "describes 2 subjects"),
        ("y ~ 0.1*time", {}, "'time' is the name of a column"),
        (ONE, {"categories": 5, "thresholds": [0]}, "not both"),
    ],
)
def test_impossible_populations_are_refused(syntax, settings, words):
    with pytest.raises(ValueError, match=words):
        source(syntax, occasions=10, **settings)


def test_true_values_are_on_the_models_scale():
    population = source(ONE + "f ~ 1*1 + 0.3*x\ny1 ~ 2*1", occasions=50)
    found = truth(MODEL + "f ~ x + b*lag(f, 2)\nd := b + 1", population)
    wanted = {"f=~y2": 0.75, "f~~f": 0.64, "f~x": 0.24, "f~lag(f,2)": 0, "y1~1": 3.6, "d": 1}
    assert {name: found.values[name] for name in wanted} == pytest.approx(wanted)
    assert (found.null_true, found.nonregular) == (True, False)
    wrong = truth("f =~ y1 + y2 + y3 + y4\nf ~ x", population, std_lv=True)
    assert (wrong.null_true, wrong.values["f=~y2"], "y1~1" in wrong.values) == (False, 0.6, False)
    assert truth(MODEL, population).null_true is False
    assert truth(MODEL + "f ~ x + 1", population).nonregular
    likert = truth(MODEL, source(ONE, occasions=50, categories=5), std_lv=True)
    assert likert.values == {"f~lag(f)": 0.5}


@pytest.mark.parametrize(
    ("syntax", "last_true"),
    [
        (ONE, 4),
        (ONE + "f ~~ c(4, 1)*f\nf ~ c(1, 2)*1", 3),
        (ONE + "y1 ~~ c(1, 2)*y1", 2),
        (ONE + "y1 ~ c(0, 0.1)*1", 1),
        (ONE.replace("0.6", "c(0.6, 0.62)"), 0),
    ],
)
def test_the_null_is_true_up_to_the_rung_that_holds(syntax, last_true):
    population = source(syntax, subjects=3, occasions=50)
    rungs = ["configural", "weak", "strong", "strict", "ergodic"]
    found = [truth(MODEL, population, invariance=rung) for rung in rungs]
    assert [each.null_true for each in found] == [i <= last_true for i in range(5)]
    if last_true == 3:
        wanted = {"f=~y1.g2": 1.6, "f~~f.g2": 0.25, "f~1.g2": 0.5, "f~1.g3": 0, "y1~1.g2": 1.6}
        assert {name: found[3].values[name] for name in wanted} == pytest.approx(wanted)


def test_subjects_may_differ_in_their_covariates():
    population = source(ONE + "f ~ 0.5*x\nx ~ c(0, 2)*1\nx ~~ c(1, 3)*x", subjects=2, occasions=50)
    found = truth(MODEL + "f ~ x", population)
    assert (found.null_true, found.values["f~x"]) == (True, pytest.approx(0.4))


def test_shared_parameters_keep_the_values_on_which_subjects_agree():
    found = truth(MODEL, source(ONE + "f ~~ c(1, 4)*f", subjects=2, occasions=50))
    assert (found.null_true, "f~~f" in found.values) == (False, False)
    assert [found.values[name] for name in ("f=~y2", "f~lag(f)")] == pytest.approx([0.75, 0.5])


def test_a_model_that_does_not_suit_the_subjects_is_named():
    design = {
        "seed": 1,
        "replications": 1,
        "populations": {"p": ENGINE | {"syntax": ONE, "subjects": 2, "occasions": 30}},
        "models": {"m": ENGINE | {"syntax": MODEL + "y1 ~ c(NA, NA, NA)*1"}},
    }
    with pytest.raises(ValueError, match=r"models\.m.*has 3 entries"):
        simstudy.check(design)


def test_the_time_is_a_covariate_without_effect():
    found = truth(MODEL + "f ~ time", source(ONE, occasions=50))
    assert (found.null_true, found.values["f~time"], found.values["f~lag(f)"]) == (True, 0, 0.5)


def test_an_item_without_its_factor_has_no_true_lag_of_zero():
    assert truth("y1 ~ lag(y1)", source(ONE, occasions=50)).values == {}


@pytest.mark.parametrize("rung", ["weak", "strong", "strict", "ergodic"])
def test_many_subjects_need_four_hessians_and_keeping_one_changes_nothing(rung, monkeypatch):
    population, evaluate, new = source(diary(), subjects=30, occasions=90), objective.evaluate, []
    batch = population.draw([np.random.default_rng(1)])
    model = estimator(var(1), population, invariance=rung)

    def counted(*arguments):
        new.append(not arguments[5][0])
        evaluate(*arguments)

    monkeypatch.setattr(objective, "evaluate", counted)
    paced = model.fit(batch, Truth()).estimates
    assert sum(new) <= 4
    monkeypatch.setattr(hessian_reuse, "NEAR", 0)
    plain = model.fit(batch, Truth()).estimates
    assert (abs(paced.est - plain.est) < 2e-5 * plain.se).all()
    np.testing.assert_allclose(paced.se, plain.se, rtol=1e-5)


@pytest.mark.parametrize("rung", [None, "configural", "strong"])
def test_a_fit_ignores_its_batch_mates_to_the_last_bit(rung):
    population = source(
        diary(9) + "e ~ 0.3*x", subjects=9, occasions={"min": 20, "max": 40}, missing=0.1
    )
    shared = "" if rung == "configural" else "+ b*lag(x)\nd := 2*b"
    model = estimator(var(2, 9) + "e ~ x " + shared, population, invariance=rung)

    def fits(seeds, spoil=False):
        batch = population.draw([np.random.default_rng(seed) for seed in seeds])
        if spoil:
            batch.arrays.values[3, : batch.lengths[0]] = 1.0
        return model.fit(batch, Truth())

    together = fits(range(4), spoil=True)
    assert together.status.tolist() == [5, 0, 0, 0]
    for r in (1, 2, 3):
        for name in ("est", "se"):
            assert (
                getattr(fits([r]).estimates, name)[0] == getattr(together.estimates, name)[r]
            ).all()


def test_a_study_has_the_nominal_level_and_coverage(tmp_path):
    count, syntax = 400, ONE + "f ~ c(0, 1)*1 + 0.4*x"
    design = {
        "seed": 5,
        "replications": count,
        "populations": {
            "p": ENGINE | {"syntax": syntax, "subjects": 2, "occasions": 400, "missed_days": 0.1}
        },
        "models": {
            rung: ENGINE | {"syntax": MODEL + "f ~ x", "invariance": rung}
            for rung in ("weak", "strong")
        },
        "comparisons": {"intercepts": ["strong", "weak"]},
    }
    results, margin = run(design, tmp_path), 4 * (0.05 * 0.95 / count) ** 0.5
    assert results.convergence().converged.min() == 1
    rates = results.rejection_rates()
    assert rates.null_true.item()
    assert rates.rate.item() == pytest.approx(0.05, abs=margin)
    coverage = results.performance(where={"model": "strong"}).coverage
    assert coverage.tolist() == pytest.approx([0.95] * 30, abs=margin)
