"""The side on which a factor is reported with and without stated priors."""

import numpy as np
import pandas as pd
import pytest

import simstudy
from simstudy.engines.sem.fitting.fitted import factor_signs
from simstudy.engines.sem.settings import ModelSettings
from simstudy.engines.sem.specification import compile_model

FREE_SIGN = "f =~ NA*y1 + y2 + y3 + y4; f ~~ 1*f"


def loadings(first, priors):
    rng = np.random.default_rng(0)
    items = rng.normal(size=(200, 1)) * [first, 0.7, 0.7, 0.7] + 0.6 * rng.normal(size=(200, 4))
    data = pd.DataFrame(items, columns=["y1", "y2", "y3", "y4"])
    fit = simstudy.fit(FREE_SIGN, data, estimator="Bayes", priors=priors)
    return fit.parameters["est"][:4].to_numpy()


@pytest.mark.parametrize("sd", [0.1, 0.3])
def test_priors_on_loadings_choose_the_side_though_the_first_item_is_reversed(sd):
    priors = {name: {"mean": 0.7, "sd": sd} for name in ("f=~y2", "f=~y3")}
    assert loadings(-0.7, priors) == pytest.approx([-0.7, 0.7, 0.7, 0.7], abs=0.1)


def test_a_prior_that_hardly_favours_a_side_leaves_the_first_loading_positive():
    priors = {"f=~y2": {"mean": -0.1, "sd": 1}}
    assert loadings(0.7, priors) == pytest.approx([0.7] * 4, abs=0.1)


def test_a_prior_on_a_weak_factors_path_holds_on_the_side_that_is_reported():
    """With known residual variances, the posterior of the loading and path is a grid's."""
    rng = np.random.default_rng(3)
    x, noise = rng.normal(size=(2, 40))
    data = pd.DataFrame({"x": x - x.mean(), "y": 0.15 * x + 1.1 * noise})
    model = "f =~ NA*y; f ~ x; f ~~ 1*f; y ~~ 1*y; y ~ 0*1"
    priors = {"f=~y": {"mean": 0, "sd": 1}, "f~x": {"mean": 0.3, "sd": 0.3}}
    fit = simstudy.fit(model, data, estimator="Bayes", priors=priors, min_iterations=2000)
    draws = fit.draws()

    loading, path = np.meshgrid(np.linspace(0.002, 3, 400), np.linspace(-2, 2, 400))
    squares = (
        (data["y"].to_numpy() - (loading * path)[..., None] * data["x"].to_numpy()) ** 2
    ).sum(-1)
    log = -20 * np.log(1 + loading**2) - squares / (2 * (1 + loading**2))
    log -= loading**2 / 2 + (path - 0.3) ** 2 / (2 * 0.3**2)
    weight = np.exp(log - log.max())
    for name, grid in (("f=~y", loading), ("f~x", path)):
        error = draws[name].std() / np.sqrt(2000)
        assert draws[name].mean() == pytest.approx(np.average(grid, weights=weight), abs=4 * error)
    assert draws["f=~y"].min() >= 0


def test_a_factor_of_factors_is_turned_after_them():
    syntax = "g =~ f + h + k; f =~ a + b + c; h =~ d + e + i; k =~ j + l + m"
    structure = compile_model(syntax, ModelSettings(syntax=syntax, std_lv=True), ("",))
    theta = np.ones((1, structure.free))
    theta[0, [structure.names.index(name) for name in ("g=~f", "f=~a", "f=~b", "f=~c")]] = -1
    assert (theta * factor_signs(structure, theta, {}) == 1).all()
