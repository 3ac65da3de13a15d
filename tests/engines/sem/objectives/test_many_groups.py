"""Many groups are fitted by the blocks of their Hessian, with the results of full matrices."""

import numpy as np
import pytest

import simstudy
from simstudy.engines.sem.fitting.problem import blocks_of
from simstudy.engines.sem.inference import by_group
from simstudy.numerics.linalg import blocks
from simstudy.numerics.linalg.batched import trace_of
from simstudy.numerics.optimise.newton import minimise

COVARIATE = "level: 1\n f =~ y1 + y2 + y3 + y4\n f ~ y5\nlevel: 2\n g =~ y1 + y2 + y3 + y4"


def sums_over_groups(rng, shared, count):
    """Return blocks of unequal sizes in no order, and definite matrices of their pattern."""
    order = rng.permutation(250)
    own = np.split(order[shared:], np.sort(rng.choice(np.arange(1, 240), 40, replace=False)))
    places = [np.r_[each, order[:shared][rng.random(shared) < 0.7]] for each in own]
    matrices = np.zeros((count, 250, 250))
    for each in places:
        root = rng.normal(size=(count, len(each), len(each) + 3))
        matrices[:, each[:, None], each] += root @ root.mT
    return blocks.Blocks.of(places, 250), matrices


@pytest.mark.parametrize("shared", [0, 5])
def test_blocks_give_the_inverse_the_sandwich_and_their_traces(shared):
    pattern, matrices = sums_over_groups(np.random.default_rng(1), shared, 4)
    hessian, meat = matrices[:2], matrices[2:]
    bread, parts = np.linalg.inv(hessian), pattern.parts(meat)
    np.testing.assert_allclose(pattern.inverse(hessian), bread, atol=1e-8)
    of_bread = pattern.from_arrow(pattern.as_arrow(pattern.parts(bread)))
    for found, wanted in (
        (pattern.completed(of_bread), bread),
        (pattern.sandwich(of_bread, parts), bread @ meat @ bread),
    ):
        used = [*pattern.shared, 7, 200, 3]
        np.testing.assert_allclose(blocks.among(found), wanted, atol=1e-7)
        np.testing.assert_allclose(blocks.among(found, used), blocks.among(wanted, used), atol=1e-7)
        np.testing.assert_allclose(blocks.variances_of(found), blocks.variances_of(wanted))
    np.testing.assert_allclose(pattern.trace(of_bread, parts), trace_of(bread, meat))
    np.testing.assert_allclose(
        pattern.relative_trace(pattern.parts(hessian), parts), trace_of(bread, meat)
    )


def test_an_arrow_takes_the_steps_of_a_full_matrix_between_bounds():
    rng = np.random.default_rng(2)
    arrow = blocks.Arrow.of(4, 3, 3)
    stored = arrow.copies > 0
    hessian = np.zeros((15, 15))
    for first in range(0, 12, 3):
        each, root = np.r_[first : first + 3, 12:15], rng.normal(size=(6, 9))
        hessian[each[:, None], each] += root @ root.T
    centres = rng.normal(size=(20, 15))

    def fit(layout):
        def square(query):
            query.gradient[:] = (query.point - centres) @ hessian
            query.value[:] = (query.gradient * (query.point - centres)).sum(axis=1) / 2
            own = np.take_along_axis(hessian, arrow.columns, 1) * stored
            query.hessian[:] = own if layout else hessian

        return minimise(square, np.full((20, 15), 0.1), np.zeros(15), np.ones(20), 1, arrow=layout)

    full, by_arrow = fit(None), fit(arrow)
    assert (full.theta[:, :12] == 0).any() and (full.theta[:, 12:] == 0).any()
    np.testing.assert_allclose(by_arrow.theta, full.theta, atol=1e-9)


@pytest.mark.parametrize(
    "model",
    [
        {"preset": "configural", "group_equal": ["loadings"], "diagnostics": ["reliability"]},
        {"preset": "configural", "group_equal": ["loadings", "intercepts"], "variances": "bounded"},
        {"syntax": COVARIATE, "group_equal": ["loadings"], "standardized": True},
    ],
)
def test_fits_by_blocks_are_those_by_full_matrices(monkeypatch, tmp_path, model):
    population = {"preset": "configural", "items": 5, "clusters": 40, "cluster_size": 10}
    design = {
        "seed": 3,
        "replications": 3,
        "populations": {"p": population | {"groups": 9, "between_residual": 0.03}},
        "models": {"m": model | {"estimator": "MLR", "group": "group"}},
    }
    results, calls, sandwich = [], [], blocks.Blocks.sandwich
    monkeypatch.setattr(blocks.Blocks, "sandwich", lambda *own: calls.append(1) or sandwich(*own))
    for least in (1, 9999):
        monkeypatch.setattr(blocks, "MANY_PARAMETERS", least)
        blocks_of.cache_clear()
        results.append(simstudy.run(design, tmp_path / str(least), workers=1, progress=False))
    blocks_of.cache_clear()
    by_blocks, full = results
    assert calls and full.estimates["se"].notna().any()
    assert by_blocks.fits["status"].equals(full.fits["status"])
    for column in ("est", "se", "lower"):
        np.testing.assert_allclose(by_blocks.estimates[column], full.estimates[column], atol=1e-5)
    np.testing.assert_allclose(by_blocks.tests["statistic"], full.tests["statistic"], rtol=1e-5)


def test_errors_by_group_are_those_by_one_parameter_at_a_time(monkeypatch, tmp_path):
    population = {"preset": "configural", "items": 4, "clusters": 30, "cluster_size": 8}
    model = {"preset": "configural", "group": "group", "group_equal": ["loadings"]}
    design = {
        "seed": 1,
        "replications": 2,
        "populations": {"p": population | {"groups": 10}},
        "models": {"m": model | {"standardized": True, "diagnostics": ["icc", "reliability"]}},
    }

    def errors(name):
        results = simstudy.run(design, tmp_path / name, workers=1, progress=False)
        return results.estimates.set_index("parameter")["se"]

    together = errors("together")
    monkeypatch.setattr(by_group, "_blocks", lambda structure: None)
    assert together.filter(like="omega").count() >= 20 and together.filter(like="std(").count()
    np.testing.assert_allclose(together, errors("apart"), rtol=1e-7, atol=1e-12)
