"""Mixed populations, their true values, and studies of them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, assert_same_tables, run
from numpy.testing import assert_allclose, assert_array_equal

import simstudy
from simstudy import engines
from simstudy.core import Batch, Origin, Streams, Truth
from simstudy.numerics.threads import one_thread

MIXED = engines.get("mixed")
DATA = pd.read_csv(ROOT / "tests" / "data" / "mixed.csv")
TEAMS = {
    "syntax": "y ~ x * w + (1 + x | org/team)",
    "units": {"org": 8, "team": 4, "row": {"min": 3, "max": 9}},
    "predictors": {
        "x": {"level": "row", "icc": 0.2},
        "w": {"level": "team", "treatment": "balanced"},
    },
    "values": {"x": 0.4, "w": 0.5, "x:w": 0.2, "var(x|org)": 0.02, "var(x|team:org)": 0.1},
}
CROSSED = {
    "syntax": "y ~ f + (1 | a) + (1 | b) + (1 | a:b)",
    "crossed": True,
    "filled": 0.5,
    "units": {"a": 12, "b": 8, "row": 150},
    "predictors": {"f": {"level": "row", "treatment": "randomised", "values": ["p", "q", "r"]}},
    "values": {"fq": 0.3, "fr": 0.0},
}


def population(table, **changes):
    return MIXED.population(MIXED.population_settings(table | changes, Origin(Path())))


def streams(*seeds):
    return Streams.numbered(*seeds)


def draw(table, **changes):
    return next(population(table, **changes).draw(streams(1)).frames())


def truth(source, syntax, **settings):
    with one_thread():
        return MIXED.estimator({"syntax": syntax, **settings}, source.columns).truth(source)


def design(table, replications=20, **models):
    return {
        "seed": 5,
        "replications": replications,
        "populations": {"p": {"engine": "mixed", **table}},
        "models": {name: {"engine": "mixed", **model} for name, model in models.items()},
    }


def test_random_slopes_give_the_stated_covariances():
    data = draw(
        {
            "syntax": "y ~ 1 + (1 + x | g)",
            "units": {"g": 20_000, "row": 3},
            "predictors": {"x": {"level": "row", "values": [-1, 0, 1]}},
            "values": {"var((Intercept)|g)": 4, "var(x|g)": 0.25, "var(Residual)": 9},
        }
    )
    covariance = data.pivot(index="g", columns="x", values="y").cov().to_numpy()
    assert_allclose([*covariance.diagonal(), covariance[0, 2]], [13.25, 13, 13.25, 3.75], atol=0.5)


def test_layouts_and_treatments():
    data = draw(TEAMS)
    assert (data.groupby("team")[["org", "w"]].nunique() == 1).all(axis=None)
    assert (data.drop_duplicates("team").groupby("org")["w"].sum() == 2).all()
    assert set(data.groupby("team").size()) <= set(range(3, 10))
    deep = {"a": 3, "b": {"values": [1, 2]}, "c": 2, "d": 3, "row": 2}
    data = draw({"syntax": "y ~ (1 | a/b/c/d)", "units": deep})
    assert [*data.iloc[:, :4].nunique(), len(data)] == [3, 4, 8, 24, 48]
    cells = draw(CROSSED).groupby(["a", "b"]).size()
    assert (len(cells), set(cells), cells.sum()) == (48, {3, 4}, 150)
    cells = draw(CROSSED, filled=1, units={"a": 4, "b": 3, "row": 24}).groupby(["a", "b"]).size()
    assert list(cells) == [2] * 12


def test_effects_take_their_shape():
    table = {"syntax": "y ~ (1 | g)", "units": {"g": 200_000, "row": 1}}
    table |= {"values": {"var(Residual)": 1e-9}, "skewness": {"g": 1}, "kurtosis": {"g": 2}}
    y = draw(table)["y"]
    assert (y.var(), y.skew()) == (pytest.approx(1, abs=0.02), pytest.approx(1, abs=0.05))


@pytest.mark.parametrize("table", [TEAMS, CROSSED])
def test_a_replication_ignores_its_batch_mates(table):
    source = population(table)
    model = MIXED.estimator({"syntax": table["syntax"], "explained": True}, source.columns)
    together = model.fit(source.draw(streams(*range(30))), Truth())
    assert together.status.max() <= 1
    for r in range(30):
        alone = model.fit(source.draw(streams(r)), Truth())
        assert alone.measures["loglik"][0] == together.measures["loglik"][r]
        for name in ("est", "se", "lower", "pvalue"):
            assert_array_equal(
                getattr(alone.estimates, name)[0], getattr(together.estimates, name)[r]
            )


def test_a_bad_data_set_spoils_only_itself():
    frames = [DATA.assign(site=1), DATA, DATA.assign(x=2.0), DATA.assign(y=np.nan)]
    model = MIXED.estimator({"syntax": "y ~ x + (1 | site)"}, tuple(DATA))
    assert list(model.fit(Batch.of(frames), Truth()).status) == [5, 0, 3, 5]
    assert list(model.fit(Batch.of(frames[:1]), Truth()).status) == [5]


@pytest.mark.parametrize("syntax", ["y ~ 1 + (1 | org/team)", "y ~ w * x + time + (x | org/team)"])
def test_estimates_centre_on_the_true_values(syntax):
    source = population(
        TEAMS,
        syntax="y ~ x * w + time + (1 + x | org/team)",
        units={"org": 150, "team": 3, "row": 5},
        predictors={
            "x": {"level": "row", "mean": 1, "sd": 1.5, "icc": {"team": 0.2, "org": 0.1}},
            "w": {"level": "team", "treatment": "balanced"},
            "time": {"level": "row", "values": [0, 1, 2, 3, 4]},
        },
        values=TEAMS["values"] | {"time": 0.5, "cov(x,(Intercept)|team:org)": 0.1},
    )
    model = MIXED.estimator({"syntax": syntax, "explained": "x" in syntax}, source.columns)
    estimates = model.fit(source.draw(streams(*range(200))), Truth()).estimates
    true = np.array([model.truth(source).values[name] for name in estimates.names])
    errors = (estimates.est.mean(0) - true) / (estimates.est.std(0) / 200**0.5)
    assert np.abs(errors).max() < 4


def test_true_values_go_by_meaning():
    source = population(TEAMS)
    same = truth(source, "y ~ w * x + I(x^2) + (x || team) + (x | org)")
    assert same.null_true is True
    assert [same.values[n] for n in ("w:x", "I(x^2)", "var(x|team)")] == [0.2, 0, 0.1]
    assert same.values["icc(team)"] == pytest.approx(2.12 / 3.12)
    assert truth(source, "y ~ x * w + (x | team)").null_true is False
    centred = truth(source, "y ~ scale(x) * w + (scale(x) | org/team)")
    assert centred.null_true is True
    assert not {"(Intercept)", "w", "scale(x)", "var((Intercept)|org)"} & centred.values.keys()
    assert truth(population(CROSSED), CROSSED["syntax"]).values["fq"] == 0.3


def test_true_values_follow_a_recoding():
    cells = {"fp": 1, "fq": 2, "fr": 4, "var(fq|a)": 3, "cov(fp,fq|a)": 0.5}
    source = population(CROSSED, syntax="y ~ 0 + f + (0 + f | a)", values=cells)
    contrasts = truth(source, "y ~ f + (f | a)")
    wanted = {"(Intercept)": 1, "fq": 1, "fr": 3, "var(fq|a)": 3, "cov((Intercept),fq|a)": -0.5}
    assert {name: contrasts.values[name] for name in wanted} == pytest.approx(wanted)
    assert contrasts.null_true is True

    source = population(TEAMS, syntax="y ~ x + w + (1 | team)", values={"x": 0.4, "w": 0.5})
    split = truth(source, "y ~ center(x, team) + mean(x, team) + w + (1 | team)")
    assert list(split.values.values())[:4] == [0, pytest.approx(0.4), pytest.approx(0.4), 0.5]
    assert split.null_true is True
    centred = truth(source, "y ~ center(x) + w + (1 | team)").values
    assert centred["center(x)"] == pytest.approx(0.4) and "(Intercept)" not in centred
    within = truth(source, "y ~ center(x, team) + w + (1 | team)")
    assert within.null_true is False and "center(x,team)" not in within.values


@pytest.mark.parametrize("mean", [0, 1e8])
def test_a_null_models_grouping_holds_the_levels_above_it(mean):
    source = population(
        TEAMS,
        syntax="y ~ w + (1 | team)",
        predictors={"w": "org"},
        values={"(Intercept)": mean, "w": 0.5, "var((Intercept)|team)": 0.1},
    )
    values = truth(source, "y ~ 1 + (1 | team)").values
    assert_allclose([values["var((Intercept)|team)"], values["var(Residual)"]], [0.35, 1])


def test_a_treatment_is_balanced_over_cells_of_one_row():
    source = population(
        CROSSED,
        syntax="y ~ w + (1 | a) + (1 | b)",
        filled=1,
        units={"a": 10, "b": 6, "row": 60},
        predictors={"w": {"level": "row", "treatment": "balanced"}},
        values={"w": 2},
    )
    assert {frame["w"].sum() for frame in source.draw(streams(*range(9))).frames()} == {30}
    values = truth(source, "y ~ 1 + (1 | a) + (1 | b)").values
    assert values["var(Residual)"] == pytest.approx(1 + 60 / (9 * 5))  # a Latin square's df


def test_a_study_from_design_to_report(tmp_path):
    study = design(
        TEAMS,
        slopes={"syntax": TEAMS["syntax"]},
        intercepts={"syntax": "y ~ x * w + (1 | team)"},
        null={"syntax": "y ~ (1 | org/team)"},
    ) | {"comparisons": {"both": ["intercepts", "slopes"]}}
    results = run(study, tmp_path / "a")
    assert results.rejection_rates(where={"model": "both"})["null_true"].tolist() == [False]
    run(study, tmp_path / "b", replications=7)
    assert_same_tables(results, run(study, tmp_path / "b"))
    alone = simstudy.fit(TEAMS["syntax"], results.data(3), engine="mixed").parameters
    stored = results.estimates.query("replication == 3 and model == 'slopes'")
    assert_array_equal(alone[["est", "se"]], stored[["est", "se"]])

    bars = results.plot.variance(where={"model": "null"}).axes[0].patches
    shares = results.estimates.query("model == 'null' and parameter.str.startswith('share')")
    means = shares.groupby("parameter", sort=False)["est"].mean()
    assert_allclose([bar.get_width() for bar in bars], means)
    with pytest.raises(ValueError, match="do not compare"):
        results.model_selection()
    assert len(results.model_selection("aic", where={"model": ["slopes", "intercepts"]})) == 2
    script = results.export(tmp_path / "r", 3, model="intercepts")[1].read_text()
    assert "lmer(`y` ~ 1 + `x` + `w` + `x`:`w` + (1 | `team`), data, REML = TRUE)" in script
    with pytest.raises(ValueError, match="different fixed effects"):
        run(study | {"comparisons": {"bad": ["null", "slopes"]}}, tmp_path / "c")


def test_the_report_has_the_variance_plot(tmp_path):
    table = {"syntax": "y ~ (1 | g)", "units": {"g": 10, "row": 4}}
    results = run(design(table, m={"syntax": table["syntax"]}), tmp_path)
    assert "share of the variance" in results.report().read_text()


@pytest.mark.parametrize("engine", ["sem", "mixed"])
def test_each_engine_fits_the_others_data(engine, tmp_path):
    study = design({}, 5, mixed={"syntax": "y1 ~ (1 | cluster)", "reml": False})
    study["models"]["sem"] = {"syntax": "level: 1\ny1 ~~ y1\nlevel: 2\ny1 ~~ y1"}
    study["populations"]["p"] = (
        {"preset": "configural", "clusters": 40, "cluster_size": 10, "between_residual": 0.3}
        if engine == "sem"
        else {"engine": "mixed", "syntax": "y1 ~ (1 | cluster)", "units": {"cluster": 40, "row": 4}}
    )
    logliks = run(study, tmp_path).fits.pivot(index="replication", columns="model", values="loglik")
    assert_allclose(logliks["mixed"], logliks["sem"], atol=1e-7, equal_nan=False)


def holed(rng):
    return DATA.assign(
        x=DATA["x"].mask(DATA.index == 0), f=DATA["f"].replace("mid", rng.choice(["a", "z"]))
    )


def test_a_function_population_with_holes_and_changing_levels(tmp_path):
    small, large = ({"syntax": f"y ~ {t} + (1 | site)", "reml": False} for t in ("f", "f + x"))
    study = design({}, 12, small=small, large=large) | {"comparisons": {"c": ["small", "large"]}}
    results = run(
        study | {"populations": {"p": {"engine": "function", "function": holed}}}, tmp_path
    )
    assert set(results.fits["status"]) == {"ok"}
    assert {"flow", "fz"} < set(results.estimates["parameter"])
    assert results.tests.query("test == 'chisq_diff'")["statistic"].isna().all()
    assert "different rows" in results.tests["message"].iloc[-1]


@pytest.mark.parametrize(
    "syntax",
    [
        "y ~ time + f + center(x, subject) + (time | site/subject)",
        "y ~ factor(time) + x + (1 | subject) + (1 | site)",
        "y ~ f + (1 | subject) + (1 | rater)",
    ],
)
def test_a_fit_becomes_a_population(syntax, tmp_path):
    fitted = simstudy.fit(syntax, DATA, engine="mixed")
    results = run(design(fitted.population(), 2, m={"syntax": syntax}), tmp_path)
    count, data = fitted.statistics["npar"], results.data(1)
    assert_allclose(results.estimates["true"][:count], fitted.parameters["est"][:count])
    kept = [name for name in ("time", "f", "x") if name in data]
    assert data[kept].value_counts().to_dict() == DATA[kept].value_counts().to_dict()
    if "site" in data:
        sizes = [sorted(frame.groupby(["site", "subject"]).size()) for frame in (data, DATA)]
        assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"units": {"org": 8, "team": 4}}, "end with 'row'"),
        ({"units": {"org": 1, "team": 4, "row": 2}}, "units.org must be"),
        ({"units": {"org": 10**6, "team": 10**6, "row": 9}}, "over the limit"),
        ({"units": {"firm": 8, "team": 4, "row": 2}}, "grouping 'org' is not in units"),
        ({"predictors": {"x": "row"}}, "'w' is not in predictors"),
        ({"predictors": {"x": "row", "w": "taem"}}, "Did you mean 'team'"),
        ({"predictors": {"x": "row", "w": {"level": "org", "icc": 0.1}}}, "Remove its icc"),
        ({"predictors": {"x": "row", "w": {"level": "org", "sdd": 1}}}, "unknown key 'sdd'"),
        ({"values": {"x": 1, "w": 1}}, "values lacks x:w"),
        ({"values": TEAMS["values"] | {"var(x|team)": 1}}, "Did you mean 'var(x|team:org)'"),
        ({"values": TEAMS["values"] | {"cov((Intercept),x|org)": 1}}, "are impossible"),
        ({"values": TEAMS["values"] | {"var(x|org)": -1}}, "are impossible"),
        ({"values": {"var((Intercept)|org:team)": 1}}, "mean 'var((Intercept)|team:org)'"),
        ({"values": {"w:x": 1}}, "Did you mean 'x:w'"),
        ({"values": {"sd(x|org)": 1}}, "Give variances"),
        ({"syntax": "y ~ (1 | team/org)"}, "outer one first, as in org/team"),
        ({"syntax": "y ~ 0.3*x + (1 | org)"}, "Move it to a population's values"),
        ({"crossed": True, "units": {"org": 8, "team": 4, "row": 5}}, "total number of rows"),
        ({"filled": 0.5}, "a setting of crossed units"),
        ({"skewness": {"teams": 1}}, "which is no level"),
    ],
)
def test_an_impossible_population_is_refused(changes, said):
    with pytest.raises(ValueError, match=re.escape(said)):
        population(TEAMS, **changes)


@pytest.mark.parametrize(
    ("section", "said"), [("populations", 'engine is "sem" unless'), ("models", 'engine = "mixed"')]
)
def test_a_forgotten_engine_is_named(section, said, tmp_path):
    study = design(TEAMS, p={"syntax": TEAMS["syntax"]})
    del study[section]["p"]["engine"]
    with pytest.raises(ValueError, match=said):
        run(study, tmp_path)


def test_the_order_of_units_is_part_of_a_population(tmp_path):
    table, model = {"syntax": "y ~ (1 | a) + (1 | b)"}, {"syntax": "y ~ (1 | a)"}
    run(design(table | {"units": {"a": 4, "b": 3, "row": 2}}, 2, m=model), tmp_path)
    with pytest.raises(ValueError, match="units"):
        run(design(table | {"units": {"b": 3, "a": 4, "row": 2}}, 2, m=model), tmp_path)


def test_a_chosen_reference_level_survives_in_a_population(tmp_path):
    data = DATA.assign(f=pd.Categorical(DATA["f"], ["top", "low", "mid"]))
    fitted = simstudy.fit(syntax := "y ~ f + (1 | site)", data, engine="mixed")
    results = run(design(fitted.population(), 1, m={"syntax": syntax}), tmp_path)
    again = simstudy.fit(syntax, results.data(1), engine="mixed").parameters
    assert list(again["parameter"][1:3]) == list(results.estimates["parameter"][1:3])
    assert list(again["parameter"][1:3]) == ["flow", "fmid"]
    assert_allclose(results.estimates["true"][:3], fitted.parameters["est"][:3])
    assert_allclose(results.estimates["est"], again["est"])


def test_given_true_values_are_checked_against_any_data():
    settings = {"syntax": "y ~ f + (1 | site)", "truth": {"ftop": 8}}
    assert MIXED.estimator(settings, tuple(DATA)).truth(None).values == {"ftop": 8}
    with pytest.raises(ValueError, match="Did you mean 'icc.site.'"):
        MIXED.estimator(settings | {"truth": {"icc(sight)": 0.1}}, tuple(DATA))


def test_a_variance_has_no_power(tmp_path):
    design = {
        "seed": 1,
        "replications": 3,
        "populations": {"p": TEAMS | {"engine": "mixed"}},
        "models": {"m": {"engine": "mixed", "syntax": "y ~ x + (1 | org)"}},
    }
    power = run(design, tmp_path).performance().set_index("parameter").power
    assert list(power.dropna().index) == ["(Intercept)", "x"] and len(power) > 2


def test_a_shares_error_counts_the_predictors_of_crossed_units(tmp_path):
    syntax = "y ~ x + (x | subject) + (1 | item)"
    table = {"engine": "mixed", "syntax": syntax, "crossed": True, "predictors": {"x": "item"}}
    table |= {"units": {"subject": 60, "item": 30, "row": 900}}
    table["values"] = {"x": 0, "var((Intercept)|item)": 0.2, "var((Intercept)|subject)": 0.3}
    study = {"seed": 1, "replications": 600, "populations": {"p": table}}
    study["models"] = {"m": {"engine": "mixed", "syntax": syntax}}
    shares = ["icc(subject)", "share(Residual)"]
    found = run(study, tmp_path).performance(where={"parameter": shares})
    assert found["relative_se_error"].tolist() == pytest.approx([0, 0], abs=0.12)


def test_cells_that_differ_in_a_factors_levels_each_fit_their_own(tmp_path):
    def trial(arms):
        return {
            "engine": "mixed",
            "syntax": "y ~ arm + (1 | clinic)",
            "units": {"clinic": 12, "row": 5},
            "predictors": {"arm": {"level": "clinic", "treatment": "balanced", "values": [*arms]}},
            "values": {f"arm{arm}": 0.2 for arm in arms[1:]},
        }

    design = {
        "seed": 1,
        "replications": 2,
        "populations": {arms: trial(arms) for arms in ("ab", "abc")},
        "models": {"m": {"engine": "mixed", "syntax": "y ~ arm + (1 | clinic)"}},
    }
    estimates = simstudy.run(design, tmp_path / "study", workers=1, progress=False).estimates
    assert set(estimates.query("parameter == 'armb'").population) == {"ab", "abc"}
    assert estimates.query("parameter == 'armc'").population.tolist() == ["abc", "abc"]
