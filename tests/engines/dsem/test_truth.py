"""True values of the dsem engine: equivalent models, ambiguous ones, and redrawn persons."""

import numpy as np
import pytest
from scipy import integrate, stats

import simstudy
from simstudy.engines import dsem

AR = 'level: 1\ny ~ rv("ar")*lag(y)\nlevel: 2\n'
VAR = 'level: 1\na ~ rv("aa")*lag(a) + rv("ab")*lag(b); b ~ rv("ba")*lag(a) + rv("bb")*lag(b)\n'
SHORT = {"chains": 2, "warmup": 50, "min_iterations": 100, "ess": 20, "rhat": 1.2}


def source(syntax, subjects=5, occasions=5):
    return dsem.population({"syntax": syntax, "subjects": subjects, "occasions": occasions})


def truth(model, syntax, **settings):
    population = source(syntax)
    return dsem.estimator({"syntax": model} | settings, population.columns).truth(population)


def assert_values(found, expected, rel=1e-9):
    """Zeros must be exact."""
    assert {name: found.values[name] for name in expected} == pytest.approx(expected, rel, abs=0)


def test_redrawn_persons_have_the_moments_of_the_truncated_normal():
    syntax = AR + "ar ~ 0.5*1; ar ~~ 0.16*ar; o ~ 2*ar + 1*1; y ~~ 0.2*ar"
    mean, variance = stats.truncnorm.stats(-1.5 / 0.4, 0.5 / 0.4, 0.5, 0.4)
    slope = 0.2 / 0.16
    expected = {"ar~1.l2": mean, "ar~~ar.l2": variance, "y~~ar.l2": slope * variance}
    expected |= {"y~1.l2": slope * (mean - 0.5), "y~~y.l2": 1 + slope**2 * (variance - 0.16)}
    found = truth(AR + "o ~ ar + y", syntax)
    assert_values(found, expected | {"o~ar.l2": 2, "o~y.l2": 0, "o~1.l2": 1}, 1e-7)
    assert_values(truth(AR + "o ~ y", syntax), expected | {"o~y.l2": 0}, 1e-7)  # a false model
    assert f"mean of ar: stated 0.5, drawn {mean:.4g}" in source(syntax).describe()


def test_two_lags_are_integrated_over_their_triangle():
    within = 'level: 1\ny ~ rv("p")*lag(y) + rv("q")*lag(y, 2)\nlevel: 2\n'
    found = truth(within, within + "p ~ 0.6*1; p ~~ 0.09*p; q ~~ 0.04*q")

    def integral(term):
        def weighted(p, q):
            return term(p, q) * np.exp(-((p - 0.6) ** 2) / 0.18 - q**2 / 0.08)

        return integrate.dblquad(weighted, -1, 1, lambda q: q - 1, lambda q: 1 - q)[0]

    terms = lambda p, q: 1, lambda p, q: p, lambda p, q: q, lambda p, q: p * q
    total, p, q, product = map(integral, terms)
    p, q = p / total, q / total
    in_sds = {"p~1.l2": (p, 0.3), "q~1.l2": (q, 0.2), "p~~q.l2": (product / total - p * q, 0.06)}
    for name, (value, unit) in in_sds.items():
        assert found.values[name] == pytest.approx(value, abs=1e-4 * unit)
    assert q < -0.01  # so a test of the second lag has no true null


def test_four_slopes_have_the_moments_of_the_persons_who_are_drawn():
    syntax = VAR + "level: 2\naa + bb ~ 0.55*1; aa ~~ 0.05*aa; bb ~~ 0.05*bb\n"
    syntax += "ab ~~ 0.04*ab; ba ~~ 0.04*ba"
    found, law = truth(VAR + "level: 2", syntax), source(syntax).law
    slopes = law.persons(400_000, np.random.default_rng(1))[2:]
    roots = np.linalg.eigvals(slopes.T.reshape(-1, 2, 2))
    aa, ab, ba, _ = slopes[:, np.abs(roots).max(axis=1) < 1]
    for name, terms in (
        ("aa~1.l2", aa),
        ("aa~~aa.l2", (aa - aa.mean()) ** 2),
        ("ab~~ba.l2", ab * ba),
    ):
        assert found.values[name] == pytest.approx(terms.mean(), abs=4 * stats.sem(terms))
    assert found.values["ab~~ba.l2"] < 0
    assert_values(found, {"ab~1.l2": 0, "aa~~ab.l2": 0, "a~~aa.l2": 0})  # by symmetry


def test_paths_and_covariances_stand_in_for_each_other_within():
    syntax = "y ~ 0.5*x + 0.3*lag(y) + 1*1; x ~ 0.4*lag(x) + 3*1; x ~~ 4*x"
    lags = "y + x ~ lag(y) + lag(x)\n"
    expected = {"y~~x": 2, "y~~y": 2, "y~lag(x)": 0.2, "x~lag(y)": 0, "y~1": 2.5, "x~1": 3}
    assert_values(truth(lags + "y ~~ x", syntax), expected)
    expected = {"x~y": 1, "x~~x": 2, "x~lag(y)": -0.3, "x~lag(x)": 0.2, "x~1": 0.5, "d": 0}
    assert_values(truth(lags + "x ~ b*y; d := b - 1", syntax), expected)


def test_a_covariance_of_random_variances_is_a_correlation():
    within = 'level: 1\nx ~~ rv("v")*x; y ~~ rv("w")*y\n'
    between = "level: 2\nv ~~ 0.2*v; w ~~ 0.3*w"
    assert_values(truth(within + "level: 2", within + "x ~~ 0.4*y\n" + between), {"x~~y": 0.4})
    found = truth(within + "y ~ x\nlevel: 2", within + "x ~~ 0.4*y\n" + between)
    assert "swaps one with a covariance" in found.reasons["y~x"]
    assert "w~~w.l2" not in found.values and found.values["v~~v.l2"] == 0.2


def test_paths_and_covariances_stand_in_for_each_other_between():
    syntax = AR + "ar ~~ 0.01*ar; m ~ 0.5*y; o ~ 0.4*m"
    found = truth(AR + "m + o ~ y; m ~~ o", syntax)
    assert_values(found, {"m~~o.l2": 0.4, "o~y.l2": 0.2, "o~~o.l2": 1.16})
    found = truth(AR + "o ~ y; m ~ y + o", syntax)
    assert_values(found, {"m~o.l2": 0.4 / 1.16, "o~y.l2": 0.2})
    assert_values(truth(AR + "o ~ y + ar", syntax), {"o~y.l2": 0.2, "o~ar.l2": 0})


def test_a_false_model_has_no_value_for_what_it_reroutes():
    syntax = AR + "ar ~~ 0.01*ar; m ~ 0.5*y; o ~ 0.4*m + 0.3*y"
    model = AR + "o ~ y; m ~ b*o; twice := 2*b"
    found = truth(model, syntax)
    assert not {"m~o.l2", "o~y.l2", "m~~m.l2", "twice"} & set(found.values)
    assert (
        found.reasons["twice"] == found.reasons["m~o.l2"] and "reverses" in found.reasons["twice"]
    )
    assert truth(model, syntax, truth={"m~o.l2": 0.3}).values["twice"] == 0.6


def test_an_omitted_confounder_shows_as_bias_and_an_omitted_mediator_is_no_null():
    syntax = AR + "ar ~~ 0.01*ar; y ~ 0.5*z; o ~ 0.2*y + 0.5*z"
    assert truth(AR + "o ~ y", syntax).values["o~y.l2"] == 0.2
    found = truth("y ~ x", "y ~ 0.5*m; m ~ 0.5*x + 0.5*lag(m)")
    assert "through a variable" in found.reasons["y~x"]


def test_a_log_variance_of_zero_is_exact():
    within = 'level: 1\ny ~ rv("ar")*lag(y) + lag(x); y ~~ rv("v")*y; x ~~ x\nlevel: 2\n'
    syntax = within.replace("lag(x)", "0.3*lag(x)").replace("~~ x", "~~ 1*x")
    found = truth(within, syntax + "ar ~ 0.3*1; ar ~~ 0.02*ar; v ~~ 0.25*v")
    assert_values(found, {"v~1.l2": 0, "ar~~v.l2": 0, "x~~x": 1, "y~lag(x)": 0.3}, rel=0)


def test_a_trend_is_null():
    assert_values(truth("y ~ lag(y) + time", "y ~ 0.5*lag(y) + 1*1"), {"y~time": 0, "y~1": 1})


def test_a_pilots_population_draws_persons_like_the_pilots():
    pilot = source(AR + "ar ~ 0.65*1; ar ~~ 0.06*ar", 60, {"values": [40, 70, 100]})
    data = next(pilot.draw([np.random.default_rng(2)]).frames())
    fitted = simstudy.fit(AR, data, engine="dsem", **SHORT)
    population = fitted.population()
    assert population["occasions"] == {"values": [40, 70, 100] * 20}
    assert source(population["syntax"]).facts["explosive_share"] > 0.02
    found = truth(AR, population["syntax"]).values
    assert found == pytest.approx(fitted.draws().mean().to_dict(), abs=1e-3, rel=2e-3)
