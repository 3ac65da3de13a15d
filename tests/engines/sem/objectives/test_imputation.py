"""Imputed statistics give the likelihood of the observed values, and lead to the same fits."""

import numpy as np
import pytest
from conftest import draw

import simstudy
from simstudy.core import Batch
from simstudy.engines.sem.fitting import imputed_search
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.model.structure import structure_of
from simstudy.engines.sem.objectives import saturated_scoring
from simstudy.engines.sem.objectives.missing import fiml
from simstudy.engines.sem.observed import holes
from simstudy.engines.sem.observed.reduction import samples_of
from simstudy.engines.sem.observed.selection import Request
from simstudy.numerics.optimise.query import Query

SYNTAX = """
level: 1
  f =~ y1 + y2 + y3 + y4 + x
level: 2
  b =~ y1 + y2 + y3 + y4 + z
"""


@pytest.fixture(autouse=True)
def with_no_holes_few(monkeypatch):
    monkeypatch.setattr(holes, "most_pairs", lambda _: 0)


def with_holes(seed, share):
    rng = np.random.default_rng(seed)
    data = draw(preset="configural", items=4, clusters=20, cluster_size={"values": (1, 2, 5, 7)})
    data["x"], data["z"] = rng.normal(size=len(data)), rng.normal(size=99)[data["cluster"]]
    data = data.mask((rng.random(data.shape) < share) & ~data.columns.isin(["cluster", "z"]))
    data.loc[data["cluster"] == 4, "y2"] = np.nan
    return data


@pytest.mark.parametrize("size", [None, 9])
def test_imputed_statistics_give_the_deviance_and_its_gradient(size):
    model = structure_of(SYNTAX, population_size=size)
    batch = Batch.of([with_holes(0, 0.3), with_holes(1, 0.01)])
    problem = Problem(model, list(samples_of(batch, Request(model.layout, "cluster")).values()))
    sets = np.array([1, 1, 0, 0])
    theta = np.random.default_rng(0).uniform(0.1, 0.4, (4, model.free))
    theta[:, model.variances] += 0.6
    wanted, found = problem.derivatives(sets, theta), Query.at(theta)
    imputed_search.Approach(problem, sets)(found)
    np.testing.assert_allclose(found.value, wanted.value, rtol=1e-12)
    np.testing.assert_allclose(found.gradient, wanted.gradient, atol=1e-9)


@pytest.mark.parametrize("variances", ["auto", "bounded"])
@pytest.mark.parametrize("by_scoring", [False, True])
def test_fits_are_newtons_with_fewer_exact_hessians(monkeypatch, tmp_path, variances, by_scoring):
    population = {"preset": "configural", "items": 4, "clusters": 60, "between_residual": 0.03}
    design = {
        "seed": 3,
        "replications": 8,
        "populations": {"p": population | {"cluster_size": {"min": 5, "max": 8}, "missing": 0.1}},
        "models": {"m": {"preset": "configural", "estimator": "MLR", "variances": variances}},
    }
    calls, derivatives = [], fiml.derivatives
    monkeypatch.setattr(fiml, "derivatives", lambda *given: calls.append(1) or derivatives(*given))
    monkeypatch.setattr(saturated_scoring, "MANY_WITH_HOLES", 1 if by_scoring else 99)
    quick = simstudy.run(design, tmp_path / "quick", workers=1, progress=False)
    few = len(calls)
    monkeypatch.setattr(saturated_scoring, "MANY_WITH_HOLES", 99)
    monkeypatch.setattr(imputed_search, "MAX_PARAMETERS", 0)
    newton = simstudy.run(design, tmp_path / "newton", workers=1, progress=False)
    assert 2 * few < len(calls) - few
    assert quick.fits["status"].equals(newton.fits["status"])
    for column in ("est", "se"):
        np.testing.assert_allclose(quick.estimates[column], newton.estimates[column], atol=2e-6)
    np.testing.assert_allclose(quick.tests["statistic"], newton.tests["statistic"], rtol=1e-4)
    np.testing.assert_allclose(quick.indices["value"], newton.indices["value"], atol=1e-5)
