"""Ordinal fits at the edge: residual variances near zero, and items that copy each other."""

import numpy as np
import pandas as pd
import pytest

import simstudy

from .test_fit import DATA, FOUR, ITEMS, by_name

SCORES = np.random.default_rng(1).multivariate_normal(
    [0, 0, 0], [[1, 0.8, 0.8], [0.8, 1, 0.45], [0.8, 0.45, 1]], 500
)
HEYWOOD = pd.DataFrame(np.digitize(SCORES, [-0.5, 0.5]), columns=["a", "b", "c"])


def test_a_residual_variance_under_delta_has_the_error_of_its_loading():
    table = by_name(simstudy.fit(FOUR, DATA, ordered=True, std_lv=True).parameters)
    for item in ITEMS:
        loading, residual = table.loc[f"f=~{item}"], table.loc[f"{item}~~{item}"]
        assert residual.se == pytest.approx(2 * loading.est * loading.se, rel=1e-6)
        assert residual.upper == pytest.approx(residual.est + 1.959964 * residual.se)
        assert not residual.free


@pytest.mark.parametrize("model", ["f =~ a + b + c", "f =~ b + a + c"])
@pytest.mark.parametrize("options", [{}, {"std_lv": True}, {"variances": "bounded"}])
def test_a_heywood_case_under_theta_names_its_item(model, options):
    fit = simstudy.fit(model, HEYWOOD, ordered=True, parameterization="theta", **options)
    assert fit.status == "not_converged"
    assert "Heywood case: the model would explain all the variance of 'a', or more" in fit.message
    assert simstudy.fit(model, HEYWOOD, ordered=True).message == "Negative variance: a~~a."


def test_a_model_that_is_not_identified_under_theta_is_no_heywood_case():
    fit = simstudy.fit(FOUR.replace("u1", "NA*u1"), DATA, ordered=True, parameterization="theta")
    assert fit.status == "not_identified"


@pytest.mark.parametrize(
    ("item", "sign", "model", "options"),
    [
        ("u1", 1, f"{FOUR} + copy", {}),
        ("u3", -1, f"{FOUR} + copy", {}),
        ("holes", -1, f"{FOUR} + holes + copy", {}),
        ("u1", 1, f"{FOUR} + copy; f ~ x", {}),
        ("u1", -1, "configural", {"cluster": "team", "factors": {"f": [*ITEMS, "copy"]}}),
    ],
)
def test_an_item_and_its_copy_are_named(item, sign, model, options):
    words = f"'copy' and '{item}' have the same answers{', but reversed,' * (sign < 0)} in every"
    with pytest.raises(ValueError, match=words):
        simstudy.fit(model, DATA.assign(copy=sign * DATA[item]), ordered=True, **options)


def test_an_item_that_differs_from_another_in_one_row_is_fitted():
    near = DATA.u3.where(DATA.index > 0, 3)
    assert simstudy.fit("u3 ~~ near", DATA.assign(near=near), ordered=True).status == "ok"
