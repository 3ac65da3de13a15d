"""The Hessian with missing values is the same by pairs of cells as by each cluster's matrix D."""

import numpy as np
import pytest

from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.objectives.missing import cell_pairs, cluster_hessian, fiml
from simstudy.engines.sem.observed.patterns import patterns_of


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("between_only", [0, 2])
def test_both_ways_give_one_hessian(monkeypatch, exact, between_only):
    p, rng = 8, np.random.default_rng(1)
    bounds = np.cumsum([0, 1, 2, 60, *rng.integers(3, 12, 20)])  # the 60 have too many cells
    values = rng.normal(size=(p, bounds[-1]))
    values[:6][rng.random((6, bounds[-1])) < 0.25] = np.nan
    data = patterns_of(values, bounds, np.full(between_only, 0.05), False)
    within, between = (np.cov(rng.normal(size=(p, 40))) for _ in range(2))
    within[p - between_only :] = within[:, p - between_only :] = 0
    state = fiml.state_at(data, Moments(rng.normal(size=p), (within, between)))
    assert np.diff(data.cells.bounds).max() > 1.5 * p
    monkeypatch.setattr(cell_pairs, "ROOM", 1)
    paired = fiml.derivatives(data, state, exact)[1]
    monkeypatch.setattr(cluster_hessian, "MANY_ITEMS", p + 1)
    whole = fiml.derivatives(data, state, exact)[1]
    np.testing.assert_allclose(paired, whole, atol=1e-11 * np.abs(whole).max(), rtol=0)
