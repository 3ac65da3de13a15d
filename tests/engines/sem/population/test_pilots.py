"""A `sem` fit's population has the design of its data, and nesting goes by what models span."""

import numpy as np
import pandas as pd
import pytest
from conftest import draw

import simstudy
from simstudy.core import Truth
from simstudy.engines.sem.inference.difference import traces_at_general

FULL = "level: 1\ny ~ x + time + arm\nlevel: 2\ny ~ w"


@pytest.fixture(scope="module")
def data():
    rng, cluster = np.random.default_rng(4), np.repeat(np.arange(80), 6)
    w, effect, shift = rng.normal(size=(3, 80))[:, cluster]
    x, noise, z = rng.normal(size=(3, len(cluster)))
    columns = {"cluster": cluster, "w": w, "x": 5 + 0.4 * x + 2 * shift + w, "z": z}
    frame = pd.DataFrame(columns | {"arm": cluster % 2, "time": np.tile(np.arange(6), 80)})
    return frame.assign(y=0.3 * frame.x + 0.5 * frame.arm + effect + noise)


def test_a_study_of_a_pilots_size_has_the_pilots_errors(data, tmp_path):
    fit = simstudy.fit(FULL, data)
    design = {"populations": {"p": fit.population()}, "models": {"m": {"syntax": FULL}}}
    results = simstudy.run(design | {"seed": 1, "replications": 60}, tmp_path, workers=1)
    found = results.estimates.groupby("parameter", observed=True)[["true", "se"]].mean()
    pilot = fit.parameters.set_index("parameter").loc[found.index]
    np.testing.assert_allclose(found["true"], pilot["est"], rtol=1e-9)
    # With covariates that are independent over rows, those of x and arm are under half as large.
    np.testing.assert_allclose(found["se"], pilot["se"], rtol=0.08)
    assert (results.data(1).groupby("cluster")["arm"].std() < 1e-12).all()


def test_a_pilots_population_has_its_shares_of_missing_values(data):
    holed = data.assign(y=data.y.mask(data.time == 0), z=data.z.mask(data.cluster < 8))
    population = simstudy.fit("y ~~ z + x", holed).population()
    assert population["missing"] == pytest.approx({"y": 1 / 6, "z": 0.1})
    assert "missing" not in simstudy.fit("y ~~ z + x", data).population()


@pytest.mark.parametrize("estimator", ["ML", "MLR"])
@pytest.mark.parametrize(
    ("short", "spelled_out", "general"),
    [
        ("y ~ x", "y ~ x + 0*z + 0*time", "y ~ x + z + time"),
        ("y ~ x + z", "y ~ x + z + 0*x:z", "y ~ x + z + x:z"),
        (
            "level: 1\ny ~ x\nlevel: 2\ny ~~ y",
            "level: 1\ny ~ x + 0*time + 0*arm\nlevel: 2\ny ~ 0*w",
            FULL,
        ),
    ],
)
def test_a_covariate_that_is_left_out_is_one_without_effects(
    data, short, spelled_out, general, estimator
):
    first, second, full = (
        simstudy.fit(m, data, estimator=estimator) for m in (short, spelled_out, general)
    )
    found, wanted = simstudy.compare(first, full), simstudy.compare(second, full)
    assert found.pop("message") == wanted.pop("message") == ""
    assert found == pytest.approx(wanted, rel=1e-5)


def test_nesting_holds_across_spellings_and_fails_across_spans(data):
    saturated = simstudy.fit("y ~~ z + time; z ~~ time", data)
    chain = simstudy.fit("z ~ y; time ~ z; y ~~ y", data)
    assert simstudy.compare(chain, saturated)["df_diff"] == 1
    squared = simstudy.fit("y ~ x + x2", data, derive={"x2": "x^2"})
    assert simstudy.compare(simstudy.fit("y ~ x", data), squared)["df_diff"] == 1
    for other, cause in (
        (simstudy.fit("y ~ z", data), "only the restricted model has z"),
        (simstudy.fit("y ~ x2", data, derive={"x2": "x^3"}), "derive"),
        (simstudy.fit("z ~ x", data), "only one model explains y, z"),
        (simstudy.fit("y ~ x", data.assign(y=2 * data.y)), "different data"),
    ):
        with pytest.raises(ValueError, match=cause):
            simstudy.compare(other, squared)


def test_fits_with_holes_are_compared_whatever_their_covariates(data):
    holed = data.assign(y=data.y.mask(data.time == 0))
    short, full = (simstudy.fit(m, holed) for m in ("y + z ~ x", "y + z ~ x + w"))
    assert simstudy.compare(short, full)["df_diff"] == 2


@pytest.mark.parametrize(
    ("general", "null_true"), [("y ~ x + z", False), ("y ~ x + w", True), ("y ~ x + x:x", True)]
)
def test_the_null_of_a_comparison_is_about_the_covariate_left_out(general, null_true, tmp_path):
    design = {
        "seed": 1,
        "replications": 1,
        "populations": {"p": {"syntax": "y ~ 0.3*x + 0.3*z; w ~ 0.5*x", "rows": 50}},
        "models": {"short": {"syntax": "y ~ x"}, "long": {"syntax": general}},
        "comparisons": {"more": ["short", "long"]},
    }
    tests = simstudy.run(design, tmp_path, workers=1).tests
    assert set(tests.query("model == 'more'")["null_true"]) == {null_true}


def test_a_left_out_covariate_has_the_always_positive_scaling_too(data):
    def traces(model):
        fits = [simstudy.fit(m, data, estimator="MLR") for m in (model, "y ~ x + z")]
        fitted = [fit._estimator._fitted(fit._batch, Truth()) for fit in fits]
        return np.ravel(traces_at_general(*fitted, np.arange(1)))

    np.testing.assert_allclose(traces("y ~ x"), traces("y ~ x + 0*z"), rtol=1e-6)


def redrawn(fit, **changes):
    return draw(**fit.population() | changes)


def test_a_pilots_dummies_keep_their_values_their_shares_and_their_effects(data):
    arms = data.assign(a=1.0 * (data.time < 2), b=1.0 * (data.time == 2), sex=1 + (data.x > 5))
    arms["y"] += arms.a
    syntax = "y ~ a + b + sex + x"
    fit = simstudy.fit(syntax, arms)
    drawn = redrawn(fit, rows=40_000)
    assert [set(drawn[name]) for name in ("a", "b", "sex")] == [{0, 1}, {0, 1}, {1, 2}]
    assert not (drawn.a * drawn.b).any()
    names = ["y", "a", "b", "sex", "x"]
    np.testing.assert_allclose(drawn[names].corr(), arms[names].corr(), atol=4 / 200)
    again = simstudy.fit(syntax, drawn).parameters.query("se > 0")
    assert ((again["est"] - fit.parameters["est"][again.index]).abs() < 4 * again["se"]).all()


@pytest.mark.parametrize(
    ("syntax", "settings"),
    [
        (FULL, {}),
        ("level: 1\ny ~~ z\nlevel: 2\ny ~ arm + w", {"group": "half"}),
        ("level: 1\ny ~ rv('s')*z\nlevel: 2\ny ~ arm; s ~ arm", {}),
        ("level: 1\ny ~~ y\nlevel: 2\ny ~~ y\nlevel: 3\ny ~ arm", {"cluster": ["cluster", "site"]}),
    ],
)
def test_a_pilots_arms_of_clusters_stay_arms(data, syntax, settings):
    uneven = data[data.time <= 2 + data.cluster % 5].assign(
        half=lambda own: own.cluster // 40, site=lambda own: own.cluster % 20
    )
    uneven["y"] = (uneven.y + np.sin(uneven.site) + uneven.z * np.cos(uneven.cluster)).mask(
        uneven.z > 1.5
    )
    drawn = redrawn(simstudy.fit(syntax, uneven, **settings))
    assert set(drawn["arm"]) == {0, 1}
    assert (drawn.groupby("cluster")["arm"].nunique() == 1).all()


@pytest.mark.parametrize(
    ("syntax", "more", "said"),
    [
        ("y ~ 0.3*a", {}, "not between its two values"),
        ("y ~ 0.3*a; a ~ 0.2*1", {}, "the variance 0.16, and not 1"),
        ("a ~ 0.3*y", {}, "no covariate"),
        ("y ~ 0.3*a; a ~ 0.5*1; a ~~ 0.25*a", {"categories": 5}, "set binary = {}"),
        (
            "a ~ 0.5*1; a ~~ 0.25*a + 0.1*b; b ~ 0.1*1; b ~~ 0.09*b",
            {"binary": {"a": [0, 1], "b": [0, 1]}},
            "cannot have these covariances",
        ),
    ],
)
def test_binary_covariates_that_cannot_be_drawn_are_refused(syntax, more, said):
    with pytest.raises(ValueError, match=said):
        draw(**{"syntax": syntax, "rows": 10, "binary": {"a": [0, 1]}} | more)
