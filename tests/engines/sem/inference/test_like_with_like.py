"""Choices among models share their bounds, and standardised values their covariates' error."""

import numpy as np
import pandas as pd
import pytest
from conftest import draw, run

import simstudy

UNEQUAL = {"preset": "configural", "items": 4, "clusters": 30}
UNEQUAL["cluster_size"] = {"mean": 12, "cv": 0.7}


def test_aic_compares_bounded_fits_where_a_candidate_fell_back(tmp_path):
    models = {"first": {"between_residuals": ["y1"]}, "last": {"between_residuals": ["y4"]}}
    models |= {f"bounded_{name}": own | {"variances": "bounded"} for name, own in models.items()}
    design = {
        "seed": 4,
        "replications": 100,
        "populations": {"p": UNEQUAL},
        "models": {name: {"preset": "configural"} | own for name, own in models.items()},
    }
    run(design, tmp_path)
    results = simstudy.load(tmp_path)
    fits = results.fits.pivot(index="replication", columns="model")
    fell_back = (fits["status"][["first", "last"]] == "boundary").any(axis=1)
    aic = fits["aic"]
    as_stored, bounded = (
        (1 + np.sign((aic[f"{kind}last"] - aic[f"{kind}first"]).round(6))) / 2  # a tie is a half
        for kind in ("", "bounded_")
    )
    expected = np.where(fell_back, bounded, as_stored)
    assert expected.mean() != as_stored.mean()
    table = results.model_selection("aic", where={"model": ["first", "last"]})
    assert table["chosen"].tolist() == pytest.approx([expected.mean(), 1 - expected.mean()])


def test_a_standardised_slopes_robust_interval_is_that_of_a_modelled_covariate():
    data = draw(rows=200, syntax="y ~ 1.2*x; x ~ 30*1", kurtosis=4)
    given, modelled = (
        simstudy.fit(syntax, data, standardized=True, estimator="MLR")
        .parameters.set_index("parameter")
        .loc["std(y~x)"]
        for syntax in ("y ~ x", "y ~ x; x ~~ x")
    )
    assert given["se"] < 0.9 * modelled["se"]
    for limit in ("lower", "upper"):
        assert given[limit] == pytest.approx(modelled[limit], abs=0.001 * modelled["se"])


def added_to_variance(row):
    return ((row["upper"] - row["est"]) / 1.959964) ** 2 - row["se"] ** 2


def from_variance_of(x, units, r):
    """The delta method for r by log var(x), whose error is summed over independent units."""
    influence = ((x - x.mean()) ** 2 / x.var(ddof=0) - 1).groupby(units).sum() / len(x)
    return (r * (1 - r**2) / 2) ** 2 * (influence**2).sum()


@pytest.mark.parametrize("estimator", ["ML", "MLM"])
@pytest.mark.parametrize("treated", [40, 200])
def test_a_standardised_slopes_interval_has_a_binary_covariates_own_kurtosis(estimator, treated):
    data = pd.DataFrame({"x": 1.0 * (np.arange(400) < treated)})
    data["y"] = 3 * data["x"] + np.random.default_rng(1).normal(size=400)
    fit = simstudy.fit("y ~ x", data, standardized=True, estimator=estimator)
    row = fit.parameters.set_index("parameter").loc["std(y~x)"]
    expected = from_variance_of(data["x"], data.index, row["est"])
    assert added_to_variance(row) == pytest.approx(expected, rel=1e-4, abs=1e-9)


@pytest.mark.parametrize("holes", [0, 0.1])
def test_standardised_slopes_of_two_levels_have_their_covariates_own_kurtosis(holes):
    rng, cluster = np.random.default_rng(2), np.repeat(np.arange(60), [4, 9] * 30)
    data = pd.DataFrame({"cluster": cluster, "w": 1.0 * (cluster < 7)})
    data["x"] = 5 + rng.exponential(size=len(data))
    data["y"] = data["x"] + 3 * data["w"] + rng.normal(size=60)[cluster]
    data["y"] += rng.normal(size=len(data))
    data["z"] = rng.normal(size=len(data))
    data.loc[rng.random(len(data)) < holes, "z"] = np.nan
    syntax = "level: 1\ny ~ x\nz ~~ y\nlevel: 2\ny ~ w"
    rows = simstudy.fit(syntax, data, standardized=True).parameters.set_index("parameter")
    w = data.groupby("cluster")["w"].first()
    for name, values, units in (("std(y~x)", data["x"], cluster), ("std(y~w.l2)", w, w.index)):
        expected = from_variance_of(values, units, rows.loc[name, "est"])
        assert added_to_variance(rows.loc[name]) == pytest.approx(expected, rel=1e-3)
