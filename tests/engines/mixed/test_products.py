"""Each layout of the cross-products against the whole matrix V, and what batches share."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import simstudy
from engines.mixed.dense import Dense, same
from simstudy.core import Batch, Streams, Truth
from simstudy.engines import mixed
from simstudy.engines.mixed.inference.effects import t_quantile

SLOPES = "y ~ x + (x | a) + (x | b)"


def crossing(first, second, share=1.0, each=1, seed=0):
    """Return shuffled rows in a share of the cells of two groupings."""
    rng = np.random.default_rng(seed)
    cells = np.flatnonzero(rng.random(first * second) < share)
    a, b = np.divmod(rng.permutation(np.repeat(cells, each)), second)
    x = rng.normal(size=len(a))
    effects = rng.normal(size=(4, max(first, second)))
    y = effects[0, a] + effects[1, b] + (effects[2, a] + effects[3, b]) * x
    return pd.DataFrame({"a": a, "b": b, "x": x, "y": y + rng.normal(size=len(a))})


def whole(data, at):
    x = np.c_[np.ones(len(data)), data.x]

    def covariance(v):
        first, second = (x @ v[k + np.array([[0, 1], [1, 2]])] @ x.T for k in (0, 3))
        return first * same(data.a) + second * same(data.b) + v[6] * np.eye(len(x))

    return Dense(x, data.y.to_numpy(), covariance, at)


@pytest.mark.parametrize(
    "data",
    [crossing(13, 9), crossing(8, 16), crossing(11, 7, 0.7, 3), crossing(45, 24, 0.14)],
    ids=["padded", "whole vectors", "several rows a cell", "sparse"],
)
def test_a_crossing_has_the_whole_matrixs_maximum_and_tests(data):
    got = simstudy.fit(SLOPES, data, engine="mixed", df_method="kenward_roger")
    assert got.status == "ok"
    table = got.parameters
    dense = whole(data, table["est"][2:9].to_numpy())
    assert got.statistics["loglik"] == pytest.approx(dense.loglik(dense.at), abs=1e-8)
    errors = np.sqrt(np.linalg.inv(dense.observed()).diagonal())
    assert np.abs(dense.slopes(dense.loglik, dense.at) * errors).max() < 1e-3
    assert_allclose(table["se"][2:9], errors, rtol=1e-3)
    covariance, _, df = dense.kenward_roger(np.array([[0.0, 1.0]]), observed=False)
    assert_allclose(table["se"][:2], np.sqrt(covariance.diagonal()), rtol=1e-7)
    assert table["df"][1] == pytest.approx(df, rel=1e-7)
    scores = dense.inverse @ (dense.y - dense.x @ dense.beta)
    modes = got.conditional_modes()
    for name, k in (("a", 0), ("b", 3)):
        sums = pd.DataFrame(dense.x * scores[:, None]).groupby(data[name].astype(str)).sum()
        own = modes[(modes["grouping"] == name) & (modes["term"] == "x")].set_index("unit")
        assert_allclose(own.loc[sums.index, "est"], sums @ dense.at[k + 1 : k + 3], atol=1e-8)


@pytest.mark.parametrize(("shift", "unit"), [(5, 1), (1e6, 1), (0, 1e-60), (0, 1e60)])
def test_an_outcomes_origin_and_unit_cost_no_digits(shift, unit):
    data = crossing(13, 9)
    plain, moved = (
        simstudy.fit(SLOPES, own, engine="mixed").parameters
        for own in (data, data.assign(y=unit * data.y + shift))
    )
    units = np.r_[unit, [unit**2] * 7]
    assert_allclose(moved[["est", "se"]][1:9], plain[["est", "se"]][1:9] * units[:, None], 1e-7)


@pytest.mark.parametrize("syntax", ["y ~ x + (x | a)", SLOPES])
def test_a_fit_ignores_whether_its_batch_mates_have_its_units(syntax):
    own = crossing(13, 9)
    alike = own.assign(y=own.y[::-1].to_numpy())
    relabelled = own.assign(a=np.roll(own.a, 1))
    model = mixed.estimator({"syntax": syntax}, tuple(own))
    for mates in ([alike, own], [alike, relabelled, own], [crossing(45, 24, 0.14), own]):
        together = model.fit(Batch.of(mates), Truth()).estimates
        for r, frame in enumerate(mates):
            alone = model.fit(Batch.of([frame]), Truth()).estimates
            assert_array_equal(together.est[r], alone.est[0])
            assert_array_equal(together.lower[r], alone.lower[0])


@pytest.mark.parametrize(
    ("grouping", "changes"),
    [
        ("g", {}),
        ("arm", {}),
        ("g:arm", {}),
        ("g", {"units": {"g": 9, "row": {"min": 1, "max": 9}}}),
        ("g", {"dropout": 0.4}),
    ],
    ids=["fixed", "allocated", "split by allocation", "drawn sizes", "dropout"],
)
def test_drawn_data_sets_share_only_the_units_that_they_have_in_common(grouping, changes):
    arm = {"level": "row", "treatment": "balanced", "values": [1, 2, 3]}
    table = {"syntax": "y ~ x + (1 | g) + (1 | arm)", "units": {"g": 9, "row": 7}}
    table |= {"predictors": {"x": "row", "arm": arm}, "values": {"x": 0.2}}
    source = mixed.population(table | changes)
    syntax = f"y ~ x + (1 | {grouping})"
    model = mixed.estimator({"syntax": syntax}, source.columns)
    together = model.fit(source.draw(Streams.seeded("abc")), Truth()).estimates
    for r, identity in enumerate("abc"):
        frame = next(source.draw(Streams.seeded(identity)).frames())
        alone = simstudy.fit(syntax, frame, engine="mixed").parameters
        assert_allclose(together.est[r], alone["est"], rtol=1e-10)


def test_a_batch_is_freed_without_collecting_garbage():
    values = {"x": 0.2, "var((Intercept)|g)": 0.3}
    table = {"syntax": "y ~ x + (1 | g)", "units": {"g": 9, "row": 4}, "predictors": {"x": "row"}}
    source = mixed.population(table | {"values": values})
    model = mixed.estimator({"syntax": "y ~ center(x, g) + (1 | g)"}, source.columns)
    model.fit(source.draw(Streams.seeded("ab")), Truth())  # compiling leaves frames behind
    gc.disable()
    try:
        batch = source.draw(Streams.seeded("ab"))
        model.fit(batch, Truth())
        watched = weakref.ref(batch)
        del batch
        assert watched() is None
    finally:
        gc.enable()


def test_the_quantile_of_t_is_scipys():
    df = np.r_[np.geomspace(0.2, 1e9, 500), 4, np.inf, np.nan, 0, -1]
    assert_allclose(t_quantile(df), special.stdtrit(df, 0.975), rtol=1e-11)


@pytest.mark.parametrize(
    "model",
    [
        {"syntax": "y ~ x + (x | g)", "contrasts": {"sum": {"x": 2, "(Intercept)": 1}}},
        {"syntax": "y ~ x + (1 | g)", "dispersion": "~ x", "correlation": "ar1(time | g)"},
    ],
    ids=["contrast", "residuals"],
)
def test_a_resamples_estimates_are_those_of_its_whole_fit(model):
    population = mixed.population(
        {
            "syntax": "y ~ x + (1 | g)",
            "units": {"g": 12, "row": 4},
            "predictors": {"x": "row", "time": {"level": "row", "values": [0, 1, 2, 3]}},
            "values": {"x": 0.3, "var((Intercept)|g)": 0.4},
        }
    )
    batch = population.draw(Streams.numbered(*range(6)))
    batch.arrays.values[-1, :48] = 1.0  # the first has no variance, and fails
    estimator = mixed.estimator(model, population.columns)
    quick = estimator.resampling.estimates(batch, Truth())
    assert np.isnan(quick[0]).all()
    assert np.isfinite(quick[1:]).all()
    assert_array_equal(quick, estimator.fit(batch, Truth()).estimates.est)
