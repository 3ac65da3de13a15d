"""Coefficient H, where residuals correlate or vanish."""

import numpy as np
import pytest
from conftest import draw

import simstudy


def test_h_is_the_reliability_of_the_best_weighted_sum_when_residuals_correlate():
    items = draw(preset="configural", rows=300, items=4, add={"within": "y1 ~~ 0.2*y3"})
    fit = simstudy.fit("f =~ NA*y1 + y2 + y3 + y4; f ~~ 1*f; y1 ~~ y3 + y2", items)
    est = fit.parameters.set_index("parameter")["est"]
    loadings = est[[f"f=~{name}" for name in items]].to_numpy()
    best = loadings @ np.linalg.solve(items.cov(ddof=0), loadings)  # the model is saturated
    found = fit.level_reliability().set_index("parameter")
    assert found.loc["h(f)", "est"] == pytest.approx(best, rel=1e-5)


def test_a_level_without_residuals_is_wholly_reliable():
    data = draw(preset="configural", clusters=50, cluster_size=5, icc=0.4)
    fit = simstudy.fit("configural", data, cluster="cluster", between_residuals="zero")
    found = fit.level_reliability().set_index("parameter")
    assert found.loc[["h_between(fb)", "composite_between(fb)"], "est"].tolist() == [1, 1]
