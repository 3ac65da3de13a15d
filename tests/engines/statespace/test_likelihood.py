"""The filter against a dense normal likelihood, and its derivatives against differences."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

from engines.statespace.cases import diary, draw, fit, var
from simstudy.core import Batch
from simstudy.engines.statespace.model.specification import Model
from simstudy.engines.statespace.objectives.objective import covariates_deviance, objective
from simstudy.engines.statespace.observed.sample import sample_of
from simstudy.engines.statespace.truth.moment_gaps import squared_gaps
from simstudy.models.timeseries import item_blocks
from simstudy.models.timeseries.series import series_of
from simstudy.models.timeseries.stationary_moments import Moments, implied
from simstudy.numerics.optimise.query import Query

MODELS = {
    "var0": var(0, 3),
    "var1": var(1, 3),
    "var3": var(3, 3),
    "gapped_lags": var(0, 3) + "e ~ lag(e, 3)\na ~ 0.2*lag(a) + lag(e, 2)\ne ~ 1\ne1 ~ 0*1",
    "no_error": "e =~ e1 + e2\ne1 ~~ 0*e1\ne ~ lag(e)\na1 ~ lag(a1) + lag(e, 2)",
    "same_day": var(0, 3) + "e ~ lag(e) + lag(a)\na ~ e + lag(a)\ne2 ~~ a2\ne =~ a3\ne3 ~ lag(a)",
    "second_order": var(0, 3) + "g =~ e + a\ng ~ lag(g)\ne ~ b*lag(e)\na ~ b*lag(a)",
    "covariates": var(1, 3) + "e ~ x + lag(x)\na2 ~ x + z",
}
BURN_IN = 60


def dense(values, data, covariates=()):
    """Return the mean and covariance of all variables on all days, from one large path model."""
    names = sorted({n for row in values for n in (row.lhs, row.rhs) if n} | set(covariates))
    at, n, days = names.index, len(names), BURN_IN + data.time.max() - data.time.min() + 1
    paths, spread, level = np.zeros((4, n, n)), np.zeros((n, n)), np.zeros(n)
    for row, value in values.items():
        if row.op == "~1":
            level[at(row.lhs)] = value
        elif row.op == "~~":
            spread[at(row.lhs), at(row.rhs)] = spread[at(row.rhs), at(row.lhs)] = value
        else:
            paths[row.lag, at(row.key[2]), at(row.lhs if row.op == "=~" else row.rhs)] = value
    own, x = [at(name) for name in covariates], data[list(covariates)]
    scaled = ((x - x.mean()) / np.sqrt(x.count())).fillna(0)
    changes = x.set_index(data.time).reindex(range(days)).diff()
    rho = (1 - (changes**2).mean() / (2 * x.var(ddof=0))).to_numpy(float)
    scaled *= np.sqrt(1 - rho**2)
    level[own], spread[np.ix_(own, own)] = x.mean() * (1 - rho), scaled.T @ scaled
    paths[1, own, own] = rho
    total = linalg.inv(
        np.eye(n * days) - sum(np.kron(np.eye(days, k=-k), paths[k]) for k in range(4))
    )
    total = total[BURN_IN * n :]
    y = data.set_index("time").reindex(range(data.time.min(), data.time.max() + 1))
    y = y.reindex(columns=names)
    return y, total @ np.tile(level, days), total @ np.kron(np.eye(days), spread) @ total.T


def dense_loglik(values, data, covariates):
    y, mean, covariance = dense(values, data, covariates)

    def of(frame):
        seen = frame.notna().to_numpy().ravel()
        normal = seen.any() and stats.multivariate_normal(mean[seen], covariance[seen][:, seen])
        return normal and normal.logpdf(frame.to_numpy().ravel()[seen])

    return of(y) - of(y[list(covariates)].reindex(columns=y.columns))


def deviance_of(model, data, labels=()):
    """Return the structure, an arbitrary point, and the function that answers queries."""
    structure, rng = model.structure(labels), np.random.default_rng(5)
    series = series_of(Batch.of([data]), structure.observed, "subject", "time")
    theta = rng.uniform(0.6, 1.2, structure.size)
    for k, row in structure.first_rows.items():
        theta[k] *= 0.08 if row.op in ("~", "~~") and not row.is_variance else 1

    def answer(points, exact=True, kept=None):
        query = Query.at(np.atleast_2d(points), structure.parameters.arrow)
        query.exact[:] = exact
        objective(structure, sample_of(series, structure).days, 0 * query.active, kept=kept)(query)
        return query

    return structure, theta, answer


def series(holes, subjects=1, occasions=45):
    syntax = diary(3) + "e ~ 0.3*x + 0.2*z\nx ~ 2*1\nx ~~ 0.4*z"
    data = draw(
        syntax, subjects=subjects, occasions=occasions, missing=0.2 * holes, missed_days=0.1 * holes
    )
    return data.drop(index=[7, 8] if holes else [30])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("holes", [False, True])
def test_the_likelihood_equals_a_dense_normal_one(name, holes):
    data = series(holes, occasions=12 if holes else 33)
    structure, theta, answer = deviance_of(Model(MODELS[name], False, None), data)
    values = dict(zip(structure.table.rows, structure.row_values(theta[None])[0], strict=True))
    wanted = dense_loglik(values, data, structure.covariates)
    days = sample_of(
        series_of(Batch.of([data]), structure.observed, "subject", "time"), structure
    ).days
    deviance = answer(theta).value - covariates_deviance(structure, days, theta[None])
    assert -deviance[0] / 2 == pytest.approx(wanted, rel=1e-10)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("rung", [None, "strong"])
def test_the_derivatives_equal_central_differences(name, holes, rung):
    model = Model(MODELS[name], False, rung)
    structure, theta, answer = deviance_of(model, series(holes, 2), ("1", "2"))
    step, arrow = 1e-5 * np.eye(len(theta)), structure.parameters.arrow
    here, up, down = answer(theta), answer(theta + step, False), answer(theta - step, False)
    np.testing.assert_allclose(
        here.gradient[0], (up.value - down.value) / 2e-5, rtol=1e-6, atol=1e-5
    )
    by_smoother = answer(theta, False, np.ones(1, bool))
    np.testing.assert_allclose(by_smoother.gradient, here.gradient, rtol=1e-9, atol=1e-9)
    curvature = (up.gradient - down.gradient) / 2e-5
    curvature[structure.parameters.padding, structure.parameters.padding] = 1
    stored = np.take_along_axis(curvature, arrow.columns, axis=1)
    np.testing.assert_allclose(here.hessian[0], stored * (arrow.copies > 0), rtol=1e-6, atol=1e-5)
    assert np.abs(curvature).sum() == pytest.approx((np.abs(stored) * arrow.copies).sum())


WIDE = {
    "one_factor": "e =~ {e} + {a}\ne ~ lag(e)\ne2 ~~ 0*e2",
    "ties": "e =~ {e} + b*x\na =~ {a} + e3 + b*z\ne ~ lag(e)\na ~ e + lag(a)",
    "covariate": "e =~ {e} + {a}\ne ~ lag(e) + x\na17 ~ x",
}


@pytest.mark.parametrize("name", WIDE)
@pytest.mark.parametrize("missing", [0, 0.2])
@pytest.mark.parametrize("exact", [False, True])
def test_items_in_blocks_give_the_derivatives_of_whole_rows(name, missing, exact, monkeypatch):
    data = draw(diary(18) + "e ~ 0.3*x + 0.2*z", subjects=2, occasions=40, missing=missing)
    items = {f: " + ".join(f"{f}{i + 1}" for i in range(18)) for f in "ea"}
    model = Model(WIDE[name].format(**items), False, "weak")
    structure, theta, answer = deviance_of(model, data.drop(index=30), ("1", "2"))
    assert len(item_blocks.item_blocks(structure.system).lanes) == 4
    in_blocks = answer(theta, exact)
    monkeypatch.setattr(item_blocks, "FEWEST_BLOCKS", 100)
    whole = answer(theta, exact)
    np.testing.assert_allclose(in_blocks.gradient, whole.gradient, rtol=1e-9, atol=1e-8)
    np.testing.assert_allclose(in_blocks.hessian, whole.hessian, rtol=1e-9, atol=1e-8)
    assert np.isfinite(whole.hessian).all()


@pytest.mark.parametrize("name", MODELS)
def test_the_gaps_of_moments_have_the_derivatives_of_a_full_jacobian(name):
    structure, theta, _ = deviance_of(Model(MODELS[name], False, None), series(False))
    values, free = np.nan_to_num(structure.values(theta[None])[0, 0], nan=0.3), structure.free
    for x in structure.covariates:
        values[structure.index(x, "~~")] = 1.0
    other = values + 0.03 * np.isin(np.arange(len(values)), free)
    target = Moments(*(part[0] for part in implied(structure.system, other[None], 3)))
    mean, lagged = implied(structure.system, values + 1e-30j * np.eye(len(values))[free], 3)
    sd = np.sqrt(target.variance)
    lagged = ((lagged - target.lagged) / np.outer(sd, sd)).reshape(len(free), -1)
    whole = np.hstack([(mean - target.mean) / sd, lagged])
    gaps, slopes = whole[0].real, whole.imag * 1e30
    found = squared_gaps(structure.system, values, free, target)
    assert found.total == pytest.approx(gaps @ gaps, rel=1e-10)
    np.testing.assert_allclose(found.gradient, slopes @ gaps, atol=1e-11)
    np.testing.assert_allclose(found.information, slopes @ slopes.T, atol=1e-11)


def test_factor_scores_are_the_dense_conditional_moments():
    data = series(True, occasions=40)
    fitted = fit("e =~ e1 + e2 + e3\ne ~ lag(e) + x\ne ~ 1\ne1 ~ 0*1", data)
    rows = fitted._estimator.model.structure(()).table.rows
    y, mean, covariance = dense(dict(zip(rows, fitted.parameters.est, strict=True)), data, ("x",))
    seen, factor = y.notna().to_numpy().ravel(), np.tile(y.columns == "e", len(y))
    weights = linalg.solve(covariance[seen][:, seen], covariance[seen][:, factor]).T
    scores = fitted.factor_scores()
    assert scores.time.tolist() == list(range(1, 41))
    wanted = mean[factor] + weights @ (y.to_numpy().ravel() - mean)[seen]
    np.testing.assert_allclose(scores.e, wanted, atol=1e-8)
    left = covariance[factor][:, factor] - weights @ covariance[seen][:, factor]
    np.testing.assert_allclose(scores.e_se, np.sqrt(np.diag(left)), atol=1e-8)


def loglik_at(model, data):
    """Return the log-likelihood of fixed values, with the state's mean at 0."""
    frame = pd.DataFrame(data).assign(subject=1)
    return (
        -deviance_of(Model(model + "\nf ~ 0.5*lag(f)\nf ~~ 1*f\nf ~ 1", False, None), frame)[2](
            np.zeros(1)
        ).value[0]
        / 2
    )


@pytest.mark.parametrize(("second", "wanted"), [(1, -8.7118), (np.nan, -7.8491)])
def test_two_items_have_the_likelihood_of_a_hand_calculation(second, wanted):
    model = "f =~ 1*y1 + 1*y2\ny1 ~~ 0.5*y1\ny2 ~~ 0.5*y2\ny1 + y2 ~ 0*1"
    data = {"time": [1, 2, 3], "y1": [1, 2, 0], "y2": [0, second, -1]}
    assert loglik_at(model, data) == pytest.approx(wanted, abs=5e-5)


@pytest.mark.parametrize(
    ("time", "y", "wanted"),
    [
        ([1, 2, 4], [1, 0, 2], -5.1122),
        ([1, 2, 3, 4], [1, 0, np.nan, 2], -5.1122),
        ([1, 2, 3], [1, 0, 2], -5.4007),
    ],
)
def test_an_absent_day_is_a_step(time, y, wanted):
    assert loglik_at("f =~ y\ny ~ 0*1", {"time": time, "y": y}) == pytest.approx(wanted, abs=5e-5)
