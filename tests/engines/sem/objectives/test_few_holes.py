"""With few holes, Hessians as operators give what the whole matrices give."""

import numpy as np
import pytest
from conftest import draw

import simstudy
from simstudy.core import Batch
from simstudy.engines.sem.fitting import imputed_search, reference
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.model.structure import structure_of
from simstudy.engines.sem.objectives import curvature, saturated_scoring
from simstudy.engines.sem.objectives.densities import Incomplete, Scores
from simstudy.engines.sem.objectives.missing import few_holes, fiml
from simstudy.engines.sem.observed.reduction import samples_of
from simstudy.engines.sem.observed.selection import Request
from simstudy.numerics.optimise.query import End, Query

SYNTAX = """
level: 1
  f =~ y1 + y2 + y3 + y4 + x
level: 2
  b =~ y1 + y2 + y3 + y4 + z
"""
COVARIATES = SYNTAX.replace("+ x", "\n f ~ x").replace("+ z", "\n b ~ z")


@pytest.fixture(autouse=True)
def with_any_holes(monkeypatch):
    monkeypatch.setattr(saturated_scoring, "MANY_WITH_HOLES", 1)
    monkeypatch.setattr(saturated_scoring, "MANY_ITEMS", 1)
    monkeypatch.setattr(few_holes, "MAX_RANK", 99)


def with_holes(seed, share, clusters=20, whole=("cluster", "z")):
    rng = np.random.default_rng(seed)
    sizes = {"values": (1, 2, 5, 7)}
    data = draw(
        preset="configural", items=4, clusters=clusters, cluster_size=sizes, between_residual=0.3
    )
    data["x"] = 1e3 * rng.normal(size=len(data))
    data["z"] = 1e-3 * rng.normal(size=999)[data["cluster"]]
    return data.mask((rng.random(data.shape) < share) & ~data.columns.isin(whole))


def problem_and_points():
    model = structure_of(SYNTAX)
    batch = Batch.of([with_holes(0, 0.2), with_holes(1, 0.01)])
    problem = Problem(model, list(samples_of(batch, Request(model.layout, "cluster")).values()))
    sets = np.array([1, 1, 0, 0])
    theta = problem.start(sets) * np.random.default_rng(0).uniform(0.9, 1.1, (4, model.free))
    return problem, sets, theta


def assert_same_matrices(found, wanted):
    roots = np.sqrt(np.abs(np.diagonal(wanted, axis1=1, axis2=2)))
    assert np.abs((found - wanted) / roots[:, None] / roots[:, :, None]).max() < 1e-8


def test_the_holes_term_makes_the_hessian_of_imputed_statistics_exact():
    problem, sets, theta = problem_and_points()
    found = Query.at(theta)
    found.exact[:] = True
    imputed_search.Approach(problem, sets, verifying=True)(found)
    assert_same_matrices(found.hessian, problem.derivatives(sets, theta, exact=True).hessian)


def test_scores_are_those_by_patterns_and_need_none(monkeypatch):
    problem, sets, theta = problem_and_points()
    (levels,), (model,) = problem.structure.implied(theta), problem.structure.whole_models
    wanted, found = (Scores.zeros(4, theta.shape[1], True) for _ in range(2))
    for kind, out in ((Incomplete, wanted), (few_holes.FewHoles, found)):
        kind(model, *problem.samples, problem.offsets).score(levels, sets, np.arange(4), True, out)
        monkeypatch.setattr(fiml, "state_at", None)
    np.testing.assert_allclose(found.statistic, wanted.statistic, rtol=1e-8)
    np.testing.assert_allclose(found.saturated_trace, wanted.saturated_trace, rtol=1e-7)
    assert_same_matrices(found.meat, wanted.meat)
    assert_same_matrices(found.information, wanted.information)


def test_only_definite_hessians_are_proved_so():
    batch = Batch.of([with_holes(0, 0.05, 200), with_holes(1, 0.01, 200)])
    (sample,) = samples_of(batch, Request(structure_of(SYNTAX).layout, "cluster")).values()
    proofs, leasts = [], []
    for r in (0, 1):
        for inflation in (0.7, 1, 1.2, 1.4, 1.6, 1.8, 2, 3):
            covariances = tuple(inflation * own[r] for own in sample.targets.covariances)
            moments = sample.moments.take(r)._replace(covariances=covariances)
            hessian = few_holes.Expansion(sample, r, moments).exact()
            free = np.flatnonzero(curvature.folded(1.0 * hessian.spectrum.free[None]))
            relative = hessian._scoring_steps(hessian.times(np.eye(48)))[np.ix_(free, free)]
            proofs.append(hessian.is_surely_definite())
            leasts.append(np.linalg.eigvals(relative).real.min())
    assert any(proofs) and min(leasts) < 0
    assert min(np.compress(proofs, leasts)) > curvature.MARGIN


@pytest.mark.parametrize("syntax", [SYNTAX, COVARIATES])
@pytest.mark.parametrize("share", [0, 0.01])
def test_fits_are_those_by_whole_matrices(monkeypatch, syntax, share):
    data = with_holes(2, share, 200, ("cluster", "x", "z"))
    with monkeypatch.context() as without:
        without.setattr(fiml, "derivatives", None)
        without.setattr(reference, "as_theta", lambda _, moments: moments.mean)
        without.setattr(reference, "chunks", lambda fits, _: [1 / 0 for _ in fits])
        quick = simstudy.fit(syntax, data, cluster="cluster", estimator="MLR")
    monkeypatch.setattr(saturated_scoring, "MANY_WITH_HOLES", 99)
    monkeypatch.setattr(saturated_scoring, "MANY_ITEMS", 99)
    whole = simstudy.fit(syntax, data, cluster="cluster", estimator="MLR")
    for name in ("chisq", "chisq_scaled", "chisq_score", "chisq_score_scaled", "trace"):
        assert quick.statistics[name] == pytest.approx(whole.statistics[name], rel=1e-5)
    np.testing.assert_allclose(quick.parameters["se"], whole.parameters["se"], rtol=1e-6)


def test_imputing_finds_no_maximum_just_where_newtons_method_finds_none(monkeypatch, tmp_path):
    population = {"preset": "configural", "items": 6, "clusters": 25, "missing": 0.01}
    design = {
        "seed": 2,
        "replications": 12,
        "populations": {"p": population | {"cluster_size": {"min": 2, "max": 12}}},
        "models": {"m": {"preset": "configural"}},
    }
    ends, score = [], reference.score_saturated

    def recorded(*given, **named):
        found = score(*given, **named)
        ends.extend(found.end)
        return found

    def ratios(name):
        results = simstudy.run(design, tmp_path / name, workers=1, progress=False)
        return results.tests.query("test == 'chisq'")["statistic"]

    monkeypatch.setattr(saturated_scoring, "MANY_ITEMS", 99)
    monkeypatch.setattr(reference, "score_saturated", recorded)
    quick = ratios("quick")
    monkeypatch.setattr(saturated_scoring, "MANY_WITH_HOLES", 99)
    assert End.unbounded in ends and quick.notna().any()
    np.testing.assert_allclose(quick, ratios("newton"), rtol=1e-6)
