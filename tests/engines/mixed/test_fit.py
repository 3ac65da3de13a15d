"""Single fits of mixed models, against lme4, closed forms and a dense likelihood."""

import re

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from numpy.testing import assert_allclose

import simstudy
from simstudy.core import Batch, Truth
from simstudy.engines.mixed.estimator import MixedEstimator
from simstudy.engines.mixed.gaussian.objectives import Objective
from simstudy.engines.mixed.gaussian.search import Search
from simstudy.engines.mixed.model.sample import Sample
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.settings import ModelSettings
from simstudy.models.formula.parser import parse
from simstudy.numerics.optimise.query import Query

DATA = pd.read_csv(ROOT / "tests" / "data" / "mixed.csv")
LME4 = pd.read_csv(ROOT / "tests" / "data" / "lme4.csv")
GROWTH = "y ~ time + (time | subject)"


def fit(model, data=DATA, **settings):
    return simstudy.fit(model, data, engine="mixed", **settings)


def column(fitted, name="est"):
    return fitted.parameters.set_index("parameter")[name]


def in_lme4(model, reml):
    return LME4[(LME4["model"] == model) & (LME4["reml"] == reml)].set_index("parameter")


@pytest.mark.parametrize(("model", "reml"), LME4[["model", "reml"]].drop_duplicates().to_numpy())
def test_agrees_with_lmertest(model, reml):
    wanted, got = in_lme4(model, reml), fit(model, reml=reml)
    assert got.statistics["loglik"] == pytest.approx(wanted["loglik"].iloc[0], abs=1e-6)
    modes = got.conditional_modes().query("unit == '3'").rename(columns={"sd": "se"})
    modes["parameter"] = "mode(" + modes["term"] + "|" + modes["grouping"] + ")"
    table = pd.concat([got.parameters, modes]).set_index("parameter")
    fixed = wanted.index[wanted["df"].notna()]
    assert list(table.index[: len(fixed)]) == list(fixed)
    for name in ("est", "se", "df"):
        known = wanted[name].dropna()
        assert_allclose(table.loc[known.index, name], known, rtol=2e-4, atol=1e-4)


def test_order_and_labels_change_nothing():
    model = "y ~ time + (1 | subject) + (0 + time | subject)"
    wanted = in_lme4(model, True)
    variances = wanted["est"].filter(like="var(")
    for seed, syntax in enumerate([model, "y ~ (0 + time | subject) + time + (1 | subject)"] * 2):
        names = np.random.default_rng(seed).permutation(100)
        data = DATA.sample(frac=1, random_state=seed)
        got = fit(syntax, data.assign(subject=[f"s{names[s]}" for s in data["subject"]]))
        assert got.status == "ok"
        assert got.statistics["reml_criterion"] == pytest.approx(-2 * wanted["loglik"].iloc[0])
        assert_allclose(column(got)[variances.index], variances, rtol=1e-4)


def test_many_groups_without_variance_and_a_duplicate():
    rng = np.random.default_rng(2)
    data = pd.DataFrame({"g": np.arange(50_000) // 5, "x": rng.normal(size=50_000)})
    data["y"] = data["x"] + rng.normal(size=50_000)
    got = fit("y ~ x + (1 | g)", data)
    assert got.converged and column(got)["var((Intercept)|g)"] < 0.015
    with pytest.raises(ValueError, match="'copy' is zero, or collinear"):
        fit("y ~ x + copy + (1 | g)", data.assign(copy=data["x"]))


def test_a_singular_fit_has_converged():
    data = pd.DataFrame({"g": np.arange(12) // 3, "w": np.arange(12) // 6})
    got = fit("y ~ w + (1 | g)", data.assign(y=10 + 2 * data["w"] + np.tile([-1, 0, 1], 4)))
    assert (got.status, got.converged) == ("boundary", True)
    assert "var((Intercept)|g) is zero" in got.message
    assert_allclose(column(got)[:4], [10, 2, 0, 0.8], atol=1e-9)
    assert_allclose(column(got, "se")[:2], [0.365, 0.516], atol=5e-4)
    zero = got.parameters.iloc[2]  # the mean squares have 2 and 8 df, and each expects 0.8
    assert np.isnan(zero["se"])
    mean_square = 0.8 * (2 / 2 + 2 / 8) ** 0.5 / 3  # with that variance, and 2 df
    limits = 0, mean_square * (1 / -np.log(0.975) - 1)
    assert (zero["lower"], zero["upper"]) == pytest.approx(limits)


def test_uncorrelated_levels_of_a_factor():
    names = column(fit("y ~ f + (f || site)")).index
    wanted = ["var((Intercept)|site)", "var(fmid|site)", "var(ftop|site)", "var(Residual)"]
    assert [name for name in names if name.startswith(("var", "cov"))] == wanted


@pytest.mark.parametrize(("scale", "shift"), [(1000, 0), (1e-6, 0), (1, 2020)])
def test_units_and_origins_change_nothing(scale, shift):
    wanted = in_lme4(GROWTH, False)
    data = DATA.assign(time=DATA["time"] * scale + shift, y=DATA["y"] + 1e3 * shift)
    got = fit(GROWTH, data, reml=False)
    assert got.status == "ok"
    assert got.statistics["loglik"] == pytest.approx(wanted["loglik"].iloc[0], abs=1e-6)
    assert column(got)["time"] == pytest.approx(wanted["est"]["time"] / scale, rel=1e-5)


def test_a_random_intercept_model_is_the_sem_engines():
    ours = fit("y ~ 1 + (1 | subject)", reml=False)
    sem = simstudy.fit("level: 1\ny ~~ y\nlevel: 2\ny ~~ y", DATA, cluster="subject")
    assert ours.statistics["loglik"] == pytest.approx(sem.statistics["loglik"], abs=1e-7)
    assert_allclose(column(ours)[:3], column(sem)[["y~1.l2", "y~~y.l2", "y~~y"]], rtol=1e-5)
    assert_allclose(column(ours, "se")[1:3], column(sem, "se")[["y~~y.l2", "y~~y"]], rtol=1e-4)


def test_a_balanced_design_gives_the_analysis_of_variance():
    rng = np.random.default_rng(4)
    y = rng.normal(size=(8, 1, 1)) * 2 + rng.normal(size=(8, 4, 1)) + rng.normal(size=(8, 4, 5))
    org, team, _ = np.indices(y.shape).reshape(3, -1)
    data = pd.DataFrame({"org": org, "team": team, "y": y.ravel()})
    got = fit("y ~ 1 + (1 | org/team)", data)
    top, within = 20 * y.mean((1, 2)).var(ddof=1), y.var(2, ddof=1).mean()
    middle = 5 * y.mean(2).var(1, ddof=1).mean()
    parts = np.array([(top - middle) / 20, (middle - within) / 5, within])
    shares = parts / parts.sum()
    assert_allclose(column(got), [y.mean(), *parts, *shares, *shares.cumsum()[:2]], rtol=1e-6)
    assert column(got, "df").iloc[0] == pytest.approx(7)
    squares = np.array([top, middle, within])
    weights = np.array([[1 / 20, -1 / 20, 0], [0, 1 / 5, -1 / 5], [0, 0, 1]])
    covariance = weights @ np.diag(2 * squares**2 / [7, 24, 128]) @ weights.T
    slopes = (np.eye(3) - shares[:, None]) / parts.sum()
    variances = np.r_[covariance.diagonal(), (slopes @ covariance @ slopes.T).diagonal()]
    assert_allclose(column(got, "se")[1:7], variances**0.5, rtol=1e-5)


def test_explained_variance_is_against_the_null_model():
    got = column(fit("y ~ time + x + (1 | site/subject)", explained=True))
    null = column(fit("y ~ 1 + (1 | site/subject)"))
    for level in ("site", "subject:site", "Residual"):
        name = "var(Residual)" if level == "Residual" else f"var((Intercept)|{level})"
        assert got[f"explained({level})"] == pytest.approx(1 - got[name] / null[name])


def dense_criterion(data, fixed, parts, residual):
    """The REML criterion from the whole covariance matrix; a part is a grouping, Z and a matrix."""
    v = residual * np.eye(len(data))
    for grouping, z, matrix in parts:
        v += np.equal.outer(*[data[grouping].to_numpy()] * 2) * (z @ matrix @ z.T)
    x, y = fixed, data["y"].to_numpy()
    solved = np.linalg.solve(v, np.c_[x, y])
    information = x.T @ solved[:, :-1]
    rest = y @ solved[:, -1] - y @ solved[:, :-1] @ np.linalg.solve(
        information, x.T @ solved[:, -1]
    )
    logs = np.linalg.slogdet(v)[1] + np.linalg.slogdet(information)[1]
    return logs + rest + (len(y) - x.shape[1]) * np.log(2 * np.pi)


@pytest.mark.parametrize("seed", range(25))
def test_a_singular_fit_is_a_maximum_over_semidefinite_matrices(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(60, 3)), columns=["y", "a", "b"]).assign(
        g=np.arange(60) % 9
    )
    got, z = fit("y ~ a + b + (a + b | g)", data), np.c_[np.ones(60), data[["a", "b"]]]
    assert got.converged
    matrix = np.zeros((3, 3))
    matrix[np.triu_indices(3)] = matrix.T[np.triu_indices(3)] = column(got)[3:9]

    def criterion(change):
        return dense_criterion(data, z, [("g", z, matrix + change)], column(got)["var(Residual)"])

    assert criterion(0) == pytest.approx(got.statistics["reml_criterion"], abs=1e-8)
    steps = 1e-5 * np.einsum("ia,jb->ijab", np.eye(3), np.eye(3))
    slopes = (
        np.array([[criterion(s + s.T) - criterion(-s - s.T) for s in row] for row in steps]) / 4e-5
    )
    assert np.linalg.eigvalsh(slopes)[0] > -1e-3
    assert np.abs(slopes @ matrix).max() < 1e-3
    assert (got.status == "boundary") == (np.linalg.eigvalsh(matrix)[0] < 1e-12)


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize(
    "model",
    [
        "y ~ x + (x + time | subject)",
        "y ~ x + f + (x | site) + (time || subject)",
        "y ~ x + (x | rater) + (1 | site:f) + (time + x | site) + (time | subject)",
        "y ~ x + (time | subject) + (1 | rater:f:time)",
    ],
)
def test_derivatives_match_differences(model, reml):
    sample = Sample(Batch.of([DATA]), parse(model))
    structure, rng = Structure(sample.formula, sample.levels), np.random.default_rng(1)
    data, count = sample.matrices(structure), len(structure.pairs)
    search = Search(Objective(structure, data, reml), data.counts, 1, False)
    for block in structure.blocks:
        size = block.stop - block.start
        search.point.basis[0, block, block] = np.linalg.qr(rng.normal(size=(size, size)))[0]
    steps = 1e-5 * np.r_[np.zeros((1, count)), np.eye(count), -np.eye(count)]
    query = Query.at(rng.uniform(0.3, 1.5, count) + steps)
    query.exact[:] = True
    search.answer(np.zeros(len(steps), np.int64), query)
    for values, slopes in ((query.value, query.gradient), (query.gradient, query.hessian)):
        assert_allclose(slopes[0], (values[1 : count + 1] - values[-count:]) / 2e-5, atol=1e-5)


def test_an_icc_holds_the_outer_share_in_any_order_of_crossed_rows():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(np.indices((40, 24)).reshape(2, -1).T, columns=["item", "subject"])
    data["site"] = data.subject // 4
    data["y"] = rng.normal(size=len(data)) + sum(rng.normal(size=40)[data[n]] for n in data)
    for rows in (data, data.sample(frac=1, random_state=1)):
        table = fit("y ~ (1 | item) + (1 | subject) + (1 | site)", rows).parameters
        est = table.set_index("parameter").est
        assert est["share(site)"] > 0.05
        assert_allclose(est["icc(subject)"], est["share(subject)"] + est["share(site)"])


def test_many_crossed_units_with_and_without_variance():
    rng = np.random.default_rng(3)
    data = pd.DataFrame(rng.integers(0, [70, 60, 30], (500, 3)), columns=["a", "b", "c"])
    noise = pd.Series(rng.normal(size=500))
    data["y"] = rng.normal(size=70)[data["a"]] + rng.normal(size=60)[data["b"]] + noise
    data["y"] -= data.groupby("c")["y"].transform("mean")
    got, ones = fit("y ~ (1 | a) + (1 | b) + (1 | c)", data), np.ones((500, 1))
    assert got.message == "The fit is singular: var((Intercept)|c) is zero."

    def criterion(v):
        parts = [(name, ones, np.array([[v[k]]])) for k, name in enumerate("abc")]
        return dense_criterion(data, ones, parts, v[3])

    at = column(got)[1:5].to_numpy()
    slopes = [(criterion(at + step) - criterion(at - step)) / 2e-5 for step in 1e-5 * np.eye(4)]
    assert criterion(at) == pytest.approx(got.statistics["reml_criterion"], abs=1e-8)
    assert slopes.pop(2) > 0 and np.abs(slopes).max() < 1e-3


def test_centring_and_incomplete_rows():
    data = DATA.assign(x=DATA["x"].mask(DATA.index % 9 == 0), y=DATA["y"].mask(DATA.index == 1))
    means = data.groupby("subject")["x"].transform("mean")
    got = fit("y ~ center(x, subject) + mean(x, subject) + (1 | subject)", data)
    wanted = fit("y ~ a + b + (1 | subject)", data.assign(a=data["x"] - means, b=means).dropna())
    assert_allclose(column(got), column(wanted), rtol=1e-7)
    assert got.warnings == "23 incomplete row(s) were dropped."
    assert column(got).index[1] == "center(x,subject)"


def test_comparisons():
    small, large = fit("y ~ time + (1 | subject)"), fit("y ~ time + (time | site/subject)")
    result = simstudy.compare(large, small)
    gain = small.statistics["reml_criterion"] - large.statistics["reml_criterion"]
    assert (result["chisq_diff"], result["df_diff"]) == (pytest.approx(gain), 5)
    holed = DATA.assign(x=DATA["x"].mask(DATA.index == 3))
    for other, cause in [
        (fit("y ~ time + x + (1 | subject)"), "different fixed effects"),
        (fit(GROWTH, reml=False), "differ in 'reml'"),
        (fit("y ~ time + (time | site)"), "terms that the general one lacks"),
        (fit("y ~ time + (x | subject)", holed), "different data"),
        (fit(GROWTH, DATA.assign(time=DATA["time"] * 7)), "on different scales"),
    ]:
        with pytest.raises(ValueError, match=cause):
            simstudy.compare(small, other)


@pytest.mark.parametrize(
    ("small", "large", "nested"),
    [
        ("x", "center(x, site) + mean(x, site)", True),
        ("time + I(time^2)", "factor(time)", True),
        ("time * f", "scale(time) * f + x", True),
        ("x", "center(x, site) + mean(x, subject)", False),
        ("0 + x", "0 + center(x) + time", False),
        ("x:time", "center(x):time + f", False),
        ("factor(time)", "time * f * x", False),
        ("1 + (0 + f | rater)", "x * time + (0 + f || rater) + (1 | subject)", False),
    ],
)
def test_recoded_terms_are_compared_only_if_nested(small, large, nested):
    a, b = (fit(f"y ~ {terms} + (1 | site)", reml=False) for terms in (small, large))
    if nested:
        gain = a.statistics["deviance"] - b.statistics["deviance"]
        assert simstudy.compare(a, b)["chisq_diff"] == pytest.approx(gain)
    else:
        with pytest.raises(ValueError, match="terms that the general one lacks"):
            simstudy.compare(a, b)


def test_few_unequal_groups_give_the_highest_maximum():
    rng, sizes = np.random.default_rng(6), np.array([40, 25, 2, 1, 1])
    g = np.repeat(np.arange(5), sizes)
    y = rng.normal(size=(400, 5))[:, g] + rng.normal(size=(400, 69))
    model = MixedEstimator(ModelSettings(syntax="y ~ (1 | g)", reml=False), ("g", "y"))
    got = model.fit(Batch.of([pd.DataFrame({"g": g, "y": own}) for own in y]), Truth())
    means = np.add.reduceat(y, sizes.cumsum() - sizes, axis=1) / sizes
    ratios = np.r_[0, np.geomspace(1e-3, 100, 200)][:, None, None]
    weights = sizes / (1 + sizes * ratios)
    centre = (weights * means).sum(2, keepdims=True) / weights.sum(2, keepdims=True)
    squares = ((y - means[:, g]) ** 2).sum(1) + (weights * (means - centre) ** 2).sum(2)
    grid = np.log1p(sizes * ratios).sum(2) + 69 * (1 + np.log(2 * np.pi * squares / 69))
    assert (-2 * got.measures["loglik"] < grid.min(0) + 1e-6).all()


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ("y ~ tmie + (1 | site)", "no column 'tmie'. Did you mean 'time'"),
        ("y ~ x + (1 | one)", "grouping 'one' has only one level"),
        ("y ~ x + one + (1 | site)", "term 'one' is zero, or collinear"),
        ("y ~ x + (x + I(2*x) | site)", "random effect 'I(2*x)' of 'site'"),
        ("y ~ x + (1 | site) + (x | site)", "var((Intercept)|site) twice"),
        ("y ~ f:factor(time) + (1 | site)", "as f * g or 0 + f:g"),
        ("y ~ x + 1 | site", "brackets of its own"),
        ("y ~ x * (1 | site)", "brackets of its own"),
        ("y ~ (1 | site):(1 | rater)", "brackets of its own"),
        ("y ~ x + (1 | site", "do not match"),
        ("y ~ I(open('f')) + (1 | site)", "function 'open' is not supported"),
        ("y ~ log(time) + (1 | site)", "'log(time)' is undefined, infinite or over 1e100 in row 1"),
        ("f ~ x + (1 | site)", "which is not a number"),
        ("one ~ x + (1 | site)", "outcome 'one' is constant"),
        ("y ~ a*b*c*d*e*f*g*h*i*j + (1 | site)", "too many terms"),
    ],
)
def test_bad_input_is_named(model, said):
    with pytest.raises(ValueError, match=re.escape(said)):
        fit(model, DATA.assign(one=1))


def test_fits_that_fail_say_why():
    rows = fit("y ~ x + (1 | site) + (1 | subject:time)")
    assert rows.status == "not_identified" and "var((Intercept)|subject:time)" in rows.message
    assert "not_identified" in rows.summary()
    assert "put the outer grouping first" in fit("y ~ x + (1 | subject/site)").message
    exact = fit("y ~ 1 + (1 | subject)", DATA.assign(y=np.sin(DATA["subject"])))
    assert exact.status == "not_converged" and "no residual variance" in exact.message
    capped = fit(GROWTH, max_iterations=1)
    assert capped.status == "not_converged" and "limit of 1 " in capped.message
    assert column(capped).notna().all() and column(capped, "se").isna().all()


def test_the_summary_reads_like_lme4s():
    text, wanted = fit(GROWTH).summary(), in_lme4(GROWTH, True)
    assert "Number of obs: 191, groups: subject, 36" in text
    est, se, df = wanted.loc["time", ["est", "se", "df"]]
    assert re.search(rf"\n time +{est:#.5g} +{se:#.5g} +{df:.1f} ", text)
