"""Choices among models share their bounds, and standardised values their covariates' error."""

import numpy as np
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


@pytest.mark.parametrize("estimator", ["ML", "MLR"])
def test_a_standardised_slopes_interval_is_that_of_a_modelled_covariate(estimator):
    data = draw(rows=200, syntax="y ~ 1.2*x; x ~ 30*1", kurtosis=4)
    given, modelled = (
        simstudy.fit(syntax, data, standardized=True, estimator=estimator)
        .parameters.set_index("parameter")
        .loc["std(y~x)"]
        for syntax in ("y ~ x", "y ~ x; x ~~ x")
    )
    assert given["se"] < 0.9 * modelled["se"]
    for limit in ("lower", "upper"):
        assert given[limit] == pytest.approx(modelled[limit], abs=0.001 * modelled["se"])
    if estimator == "ML":  # that of a correlation
        reach = 1.959964 * (1 - given["est"] ** 2) / np.sqrt(200)
        assert given["upper"] - given["est"] == pytest.approx(reach, rel=1e-4)
