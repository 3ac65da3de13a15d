"""Residual structures and small-sample methods, against dense matrices and closed forms."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import simstudy
from engines.mixed.dense import Dense, same, trial
from engines.mixed.test_fit import column
from engines.mixed.test_study import MIXED
from simstudy.engines.mixed.gaussian import objectives
from simstudy.engines.mixed.gaussian.residuals.patterns import reduce_to_patterns
from simstudy.numerics.threads import one_thread

DATA = trial()
X = np.c_[np.ones(len(DATA)), DATA.arm == "b", DATA.arm == "c", DATA.x]
ARMS = np.eye(4)[1:3]
TIME = DATA.time.to_numpy()
LAGS = np.abs(np.subtract.outer(TIME, TIME))
CLINIC, PERSON, RATER = (same(DATA[name]) for name in ("clinic", "person", "rater"))
ROW = np.eye(len(DATA))


@pytest.fixture(autouse=True)
def small_matrices():
    with one_thread():
        yield


def spread(logarithms):
    return np.exp(np.add.outer(logarithms, logarithms) / 2)


def visits(entries):
    matrix = np.zeros((4, 4))
    matrix[np.triu_indices(4)] = matrix.T[np.triu_indices(4)] = entries
    visit = np.searchsorted([0, 1, 2, 5], TIME)
    return PERSON * matrix[visit][:, visit]


# The random terms, the settings, and V from the parameters in their order.
MODELS = {
    "plain": (
        "(1 | clinic) + (1 | clinic:person)",
        {},
        lambda p: p[0] * CLINIC + p[1] * PERSON + p[2] * ROW,
    ),
    "dispersion": (
        "(1 | clinic) + (1 | clinic:person)",
        {"dispersion": "~ time"},
        lambda p: p[0] * CLINIC + p[1] * PERSON + ROW * spread(p[2] + p[3] * TIME),
    ),
    "both": (
        "(1 | clinic)",
        {"dispersion": "~ 0 + x + arm", "correlation": "ar1(time | clinic:person)"},
        lambda p: (
            p[0] * CLINIC + PERSON * p[5] ** LAGS * spread(p[1] * X[:, 3] + p[2:5][DATA.clinic % 3])
        ),
    ),
    "unstructured": (
        "(1 | clinic)",
        {"correlation": "unstructured(time | clinic:person)"},
        lambda p: p[0] * CLINIC + visits(p[1:]),
    ),
    "no_random_term": (
        "1",
        {"correlation": "ar1(time | person)"},
        lambda p: p[0] * PERSON * p[1] ** LAGS,
    ),
    "crossed": (
        "(1 | clinic) + (1 | rater)",
        {"correlation": "ar1(time | person)"},
        lambda p: p[0] * CLINIC + p[1] * RATER + p[2] * PERSON * p[3] ** LAGS,
    ),
    "plain_crossed": (
        "(1 | person) + (1 | rater)",
        {},
        lambda p: p[0] * PERSON + p[1] * RATER + p[2] * ROW,
    ),
}


def fit(model, data=DATA, **settings):
    return simstudy.fit(model, data, engine="mixed", **settings)


def both(name, **more):
    random, settings, covariance = MODELS[name]
    got = fit(f"y ~ arm + x + {random}", **settings, **more)
    assert got.status == "ok", got.message
    at = column(got).to_numpy()[4 : got.statistics["npar"]]
    return got, Dense(X, DATA.y.to_numpy(), covariance, at, more.get("reml", True))


@pytest.mark.parametrize(("name", "reml"), [*((name, True) for name in MODELS), ("both", False)])
def test_a_fit_is_the_dense_likelihoods_maximum_with_its_curvature(name, reml):
    got, dense = both(name, reml=reml)
    assert got.statistics["loglik"] == pytest.approx(dense.loglik(dense.at), abs=1e-8)
    assert_allclose(dense.slopes(dense.loglik, dense.at), 0, atol=2e-3)
    assert_allclose(column(got)[:4], dense.beta, atol=1e-9)
    wanted = np.linalg.inv(dense.observed())
    own = slice(4, got.statistics["npar"])
    vcov = got.vcov().to_numpy()
    assert_allclose(vcov[own, own], wanted, atol=1e-3 * wanted.max())
    assert_allclose(vcov[:4, :4], dense.phi, atol=1e-9)
    assert_allclose(vcov.diagonal() ** 0.5, column(got, "se"))

    def variance(at):
        return np.linalg.inv(X.T @ np.linalg.solve(dense.covariance(at), X))[1, 1]

    slopes = dense.slopes(variance, dense.at)
    df = 2 * dense.phi[1, 1] ** 2 / (slopes @ wanted @ slopes)
    assert column(got, "df")["armb"] == pytest.approx(df, rel=1e-3)


@pytest.mark.parametrize("name", ["plain", "plain_crossed", "dispersion", "both", "unstructured"])
def test_kenward_roger_is_the_textbooks(name):
    got, dense = both(name, df_method="kenward_roger")
    covariance, *test = dense.kenward_roger(ARMS, observed="correlation" in MODELS[name][1])
    assert_allclose(got.vcov().iloc[:4, :4], covariance, atol=1e-5)
    assert_allclose(got.tests().loc[0, ["statistic", "df2"]].tolist(), test, rtol=1e-3)
    assert not np.allclose(covariance, dense.phi, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["plain", "both", "unstructured", "no_random_term"])
def test_cr2_is_the_textbooks(name):
    got, dense = both(name, df_method="cr2", cluster="clinic")
    covariance, *test = dense.cr2(ARMS, DATA.clinic)
    assert_allclose(got.vcov().iloc[:4, :4], covariance, atol=1e-8)
    assert_allclose(got.tests().loc[0, ["statistic", "df2"]].tolist(), test, rtol=1e-6)
    assert column(got, "df")["x"] == pytest.approx(dense.cr2(np.eye(4)[3:], DATA.clinic)[2])


@pytest.mark.parametrize(
    ("random", "settings"),
    [
        ("(1 | clinic:person) + (x | clinic)", {"correlation": "ar1(time | person)"}),
        ("(1 | clinic) + (x | clinic:person)", {"dispersion": "~ time", "reml": False}),
        ("(x | clinic)", {"correlation": "unstructured(time | person)"}),
        ("(1 | clinic) + (0 + x | person)", {"correlation": "unstructured(time | person)"}),
    ],
)
def test_a_sites_effects_apart_give_the_fit_of_whole_blocks(random, settings, monkeypatch):
    rng = np.random.default_rng(3)
    slopes = rng.normal(size=9)[DATA.clinic] + rng.normal(size=len(DATA))[DATA.person]
    data = DATA.assign(y=DATA.y + slopes * DATA.x)
    settings = settings if "reml" in settings else settings | {"df_method": "kenward_roger"}
    found, has_sites = [], set()

    def reduce(*arguments):
        patterns = reduce_to_patterns(*arguments)
        has_sites.add(patterns[0].site_slots[1] > 0)
        return patterns

    monkeypatch.setattr(objectives, "reduce_to_patterns", reduce)
    for work in (0.0, 1e30):
        monkeypatch.setattr(objectives, "PATTERN_WORK", work)
        got = fit(f"y ~ arm + x + {random}", data, **settings)
        assert got.status in ("ok", "boundary")
        tables = got.parameters[["est", "se", "df"]], got.conditional_modes()[["est", "sd"]]
        found.append(np.concatenate([*map(np.ravel, tables), [got.statistics["loglik"]]]))
    assert has_sites == {True, False}
    assert_allclose(*found, rtol=1e-7, atol=1e-9)


def test_cr2_allows_a_fixed_effect_for_each_cluster():
    got = fit("y ~ x + factor(clinic)", df_method="cr2", cluster="clinic")
    x = np.c_[DATA.x, pd.get_dummies(DATA.clinic)].astype(float)
    dense = Dense(x, DATA.y.to_numpy(), lambda p: p[0] * ROW, np.ones(1))
    covariance, _, df = dense.cr2(np.eye(10)[:1], DATA.clinic)
    assert_allclose([column(got, key)["x"] for key in ("se", "df")], [covariance[0, 0] ** 0.5, df])
    assert np.isnan(got.tests().loc[1, "pvalue"])


def test_a_variance_for_each_arm_gives_welchs_test():
    data = DATA[DATA.arm != "c"]
    welch = stats.ttest_ind(data.y[data.arm == "b"], data.y[data.arm == "a"], equal_var=False)
    got = fit("y ~ arm", data, dispersion="~ arm").tests().loc[0, ["statistic", "df2", "pvalue"]]
    assert_allclose(got.tolist(), [welch.statistic**2, welch.df, welch.pvalue], rtol=1e-4)


def test_conditional_modes_under_a_structure():
    got, dense = both("dispersion")
    z = np.equal.outer(DATA.clinic.to_numpy(), np.arange(9)) * dense.at[0]
    modes = got.conditional_modes().query("grouping == 'clinic'")
    assert_allclose(modes.est, z.T @ dense.inverse @ (dense.y - X @ dense.beta), atol=1e-9)
    assert_allclose(modes.sd**2, dense.at[0] - (z.T @ dense.inverse @ z).diagonal(), atol=1e-9)


def test_units_and_the_sign_of_a_correlation():
    def rho(data):
        return fit("y ~ 1", data, correlation="ar1(time | person)")

    centred = DATA.assign(y=DATA.y - DATA.y.mean())
    plain, doubled = rho(centred), rho(centred.assign(time=2 * TIME, y=1e6 * centred.y))
    assert column(doubled).iloc[2] == pytest.approx(column(plain).iloc[2] ** 0.5, abs=1e-5)
    assert "no known sign" in doubled.warnings
    assert not plain.warnings
    sparse = centred[TIME != 1].eval("y = y * (-1) ** time")  # the lags are 2, 3 and 5
    assert column(rho(sparse)).iloc[2] < -0.5


def test_a_residual_variance_that_heads_for_zero_is_on_the_boundary():
    data = DATA[TIME < 2].groupby("person").filter(lambda rows: len(rows) == 2)
    first = data.y.where(data.time == 0).groupby(data.person).transform("max")
    data = data.assign(y=first + data.time * (first + data.x))  # the covariance exceeds a variance
    got = fit("y ~ time + (1 | person)", data, dispersion="~ time")
    assert (got.status, got.message) == (
        "boundary",
        "The fit is singular: a residual variance is zero.",
    )
    assert column(got)["var((Intercept)|person)"] == pytest.approx(
        first[data.time == 0].var(), 1e-3
    )


@pytest.mark.parametrize(
    ("model", "data", "said"),
    [
        ("y ~ (1 | person)", DATA, "subject's random intercept"),
        ("y ~ 1", DATA[np.where(DATA.person % 2, 0, 5) != TIME], "cov(time0,time5|person)"),
    ],
)
def test_what_the_visits_cannot_tell_is_named(model, data, said):
    got = fit(model, data, correlation="unstructured(time | person)")
    assert got.status == "not_identified"
    assert said in got.message


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"correlation": "ar1(time | clinic)"}, "one clinic has the same time in row"),
        ({"correlation": "ar1(x | person)"}, "needs whole numbers"),
        ({"correlation": "ar1(arm | person)"}, "as.numeric(arm)"),
        ({"correlation": "ar1(1 | person)"}, "It must be"),
        ({"correlation": "toep(time | person)"}, "It must be"),
        ({"correlation": "unstructured(x | person)"}, "over the limit of 20"),
        ({"correlation": "us(time | person)", "dispersion": "~ x"}, "Remove dispersion"),
        ({"dispersion": "~ 0 + x"}, "without an intercept"),
        ({"dispersion": "~ (1 | clinic)"}, "fixed terms"),
        ({"dispersion": "~ tim"}, "Did you mean 'time'"),
        ({"dispersion": "~ y"}, "depend on the outcome"),
        ({"dispersion": "~ x + I(2 * x)"}, "log_var(Residual):I(2*x) is constant, or collinear"),
        ({"dispersion": "~ x", "explained": True}, "explained needs"),
        ({"df_method": "kenward_roger", "reml": False}, "needs REML"),
        ({"df_method": "cr2", "cluster": "rater"}, "one clinic lies in several"),
        ({"cluster": "clinic"}, "a setting of"),
        ({"contrasts": {"c": {"armd": 1}}}, "Choose from: (Intercept), armb"),
        ({"contrasts": {"arm": {"armb": 1}}}, "a term's name"),
        ({"contrasts": {"c": {"armb": 0}}}, "no weight"),
    ],
)
def test_bad_settings_are_named(settings, said):
    with pytest.raises(ValueError, match=re.escape(said)):
        fit("y ~ arm + (1 | clinic)", **settings)


AR1, FREE = ({"correlation": f"{kind}(time | person)"} for kind in ("ar1", "unstructured"))


@pytest.mark.parametrize(
    ("small", "large", "df"),
    [
        ({}, {"dispersion": "~ time"}, 1),
        ({"dispersion": "~ time"}, {"dispersion": "~ factor(time)"} | AR1, 3),
        ({"dispersion": "~ time"} | AR1, FREE, 7),
        ({"syntax": "y ~ x + (1 | person)"}, FREE, 8),
        ({"dispersion": "~ x"}, {"dispersion": "~ factor(time)"}, None),
        ({"dispersion": "~ x"}, FREE, None),
        (AR1, {"dispersion": "~ factor(time)"}, None),
        ({"syntax": "y ~ x + (1 | person)"}, {"dispersion": "~ time"} | AR1, None),
    ],
)
def test_structures_are_compared_only_if_nested(small, large, df):
    small, large = dict(small), dict(large)
    fits = [fit(own.pop("syntax", "y ~ x"), **own) for own in (small, large)]
    if df is None:
        with pytest.raises(ValueError, match="general one lacks"):
            simstudy.compare(*fits)
    else:
        assert simstudy.compare(*fits)["df_diff"] == df


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R with nlme")
def test_exported_scripts_give_nlmes_maxima(tmp_path):
    DATA.to_csv(tmp_path / "data.csv", index=False)
    names, ours = ["dispersion", "both", "unstructured", "no_random_term"], []
    for n, name in enumerate(names):
        random, settings, _ = MODELS[name]
        table = {"syntax": f"y ~ arm + scale(x) + {random}", **settings}
        ours.append(fit(table["syntax"], **settings).statistics["loglik"])
        script = MIXED.estimator(table, tuple(DATA)).for_data(simstudy.core.Batch.of([DATA]))
        (tmp_path / f"{n}.R").write_text(script.r_script("data.csv").replace("print(sum", "(sum"))
    loop = "for (n in 0:3) {source(paste0(n, '.R')); cat(logLik(fit), '')}"
    done = subprocess.run(["Rscript", "-e", loop], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-500:]
    assert_allclose(list(map(float, done.stdout.split())), ours, atol=1e-3)
