"""With few holes, imputed statistics and their corrections give what the patterns give."""

import numpy as np
import pytest
from conftest import draw

import simstudy
from simstudy.core import Batch
from simstudy.engines.sem.fitting import baseline, reference
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.model.structure import structure_of
from simstudy.engines.sem.objectives import saturated_scoring
from simstudy.engines.sem.objectives.densities import Incomplete, Scores
from simstudy.engines.sem.objectives.missing import few_holes, fiml, pole, verification
from simstudy.engines.sem.observed import holes
from simstudy.engines.sem.observed.derive import run_means
from simstudy.engines.sem.observed.reduction import samples_of
from simstudy.engines.sem.observed.selection import Request
from simstudy.numerics.optimise.query import End

ONE = "f =~ y1 + y2 + y3 + y4"
BOTH = f"level: 1\n {ONE}\nlevel: 2\n b =~ y1 + y2 + y3 + y4"
SYNTAX = f"level: 1\n {ONE} + x\nlevel: 2\n b =~ y1 + y2 + y3 + y4 + z"
COVARIATES = SYNTAX.replace("+ x", "\n f ~ x").replace("+ z", "\n b ~ z")
UNEQUAL = 1, 2, 5, 7
KINDS = {  # the syntax, the cluster column, the sizes and the number of clusters
    "unequal": (SYNTAX, "cluster", UNEQUAL, 20),
    "equal": (BOTH + " + z", "cluster", (4,), 130),
    "one level": (ONE + " + x", None, (4,), 30),
    "clustered rows": (ONE + " + x", "cluster", UNEQUAL, 20),
}


@pytest.fixture(autouse=True)
def with_any_holes(monkeypatch):
    monkeypatch.setattr(saturated_scoring, "MANY_WITH_HOLES", 1)
    monkeypatch.setattr(saturated_scoring, "MANY_ITEMS", 1)
    monkeypatch.setattr(holes, "most_pairs", lambda _: np.inf)


def only_patterns(monkeypatch):
    monkeypatch.setattr(saturated_scoring, "MANY_ITEMS", 99)
    monkeypatch.setattr(holes, "_lack_within_only", lambda sample: np.zeros(len(sample), bool))


def with_holes(seed, share, clusters=20, whole=("cluster", "z"), sizes=UNEQUAL):
    rng = np.random.default_rng(seed)
    sizes = {"values": sizes}
    data = draw(
        preset="configural", items=4, clusters=clusters, cluster_size=sizes, between_residual=0.3
    )
    data["x"] = 1e3 * rng.normal(size=len(data))
    data["z"] = 1e-3 * rng.normal(size=999)[data["cluster"]]
    return data.mask((rng.random(data.shape) < share) & ~data.columns.isin(whole))


def sample_of(syntax, frames, cluster="cluster"):
    (sample,) = samples_of(Batch.of(frames), Request(structure_of(syntax).layout, cluster)).values()
    return sample


def problem_and_points(syntax, cluster, sizes, clusters):
    frames = [with_holes(k, share, clusters, sizes=sizes) for k, share in enumerate((0.2, 0.01))]
    problem = Problem(structure_of(syntax), [sample_of(syntax, frames, cluster)])
    sets = np.array([1, 1, 0, 0])
    theta = problem.start(sets)
    return problem, sets, theta * np.random.default_rng(0).uniform(0.9, 1.1, theta.shape)


def assert_same_matrices(found, wanted, tolerance=1e-8):
    roots = np.sqrt(np.abs(np.diagonal(wanted, axis1=1, axis2=2)))
    assert np.abs((found - wanted) / roots[:, None] / roots[:, :, None]).max() < tolerance


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("exact", [True, False])
def test_derivatives_are_those_by_patterns_and_need_none(monkeypatch, kind, exact):
    problem, sets, theta = problem_and_points(*KINDS[kind])
    with monkeypatch.context() as without:
        without.setattr(fiml, "state_at", None)
        found = problem.derivatives(sets, theta, exact)
    only_patterns(monkeypatch)
    wanted = problem_and_points(*KINDS[kind])[0].derivatives(sets, theta, exact)
    np.testing.assert_allclose(found.value, wanted.value, rtol=1e-12)
    np.testing.assert_allclose(found.gradient, wanted.gradient, rtol=1e-7)
    assert_same_matrices(found.hessian, wanted.hessian)


@pytest.mark.parametrize("kind", ["unequal", "one level"])
def test_derivatives_match_central_differences(kind):
    problem, sets, theta = problem_and_points(*KINDS[kind])
    at = problem.derivatives(sets, theta, exact=True)
    units = np.abs(np.diagonal(at.hessian, axis1=1, axis2=2)) ** -0.5
    hessian = np.empty_like(at.hessian)
    for k, step in enumerate(1e-5 * np.eye(theta.shape[1])[:, None] * units):
        above, below = (problem.derivatives(sets, theta + own, True) for own in (step, -step))
        slopes = (above.value - below.value) / 2e-5
        np.testing.assert_allclose(at.gradient[:, k] * units[:, k], slopes, atol=1e-5)
        hessian[:, k] = (above.gradient - below.gradient) / (2 * step[:, k, None])
    assert_same_matrices(at.hessian, hessian, 1e-5)


def test_the_patterns_answer_beyond_a_pole_that_only_imputed_statistics_have(monkeypatch):
    data = with_holes(0, 0, sizes=(2, 6))
    data.loc[data.groupby("cluster").cumcount() > 2, "y1"] = np.nan
    structure = structure_of("level: 1\n y1 ~~ y1; y2 ~~ y2\nlevel: 2\n y1 ~~ y1; y2 ~~ y2")
    theta = np.ones((2, structure.free))
    theta[:, structure.variances[2]] = 0.5, -0.25  # W + 6 B is negative, and W + 3 B is not

    def values():
        request = Request(structure.layout, "cluster")
        problem = Problem(structure, list(samples_of(Batch.of([data]), request).values()))
        return problem.derivatives(np.zeros(2, np.int64), theta).value

    found = values()
    only_patterns(monkeypatch)
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found, values(), rtol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_scores_are_those_by_patterns_and_need_none(monkeypatch, kind):
    problem, sets, theta = problem_and_points(*KINDS[kind])
    (levels,), (model,) = problem.structure.implied(theta), problem.structure.whole_models
    wanted, found = (Scores.zeros(4, theta.shape[1], True) for _ in range(2))
    for way, out in ((Incomplete, wanted), (few_holes.FewHoles, found)):
        way(model, *problem.samples, problem.offsets).score(levels, sets, np.arange(4), True, out)
        monkeypatch.setattr(fiml, "state_at", None)
    np.testing.assert_allclose(found.statistic, wanted.statistic, rtol=1e-8)
    np.testing.assert_allclose(found.saturated_trace, wanted.saturated_trace, rtol=1e-7)
    assert_same_matrices(found.meat, wanted.meat)
    assert_same_matrices(found.information, wanted.information)


def test_just_the_clearly_definite_hessians_are_shown_so():
    sample = sample_of(SYNTAX, [with_holes(0, 0.05, 200), with_holes(1, 0.01, 200)])
    structure = reference.saturated_structure(sample.layout)
    problem = Problem(structure, [sample])
    sets = np.arange(2).repeat(12)
    inflation = np.tile(np.linspace(0.8, 2.4, 12), 2)[:, None, None]
    covariances = tuple(inflation * own[sets] for own in sample.targets.covariances)
    moments = sample.moments.take(sets)._replace(covariances=covariances)
    shown, _ = verification.verified_traces(sample, sets, moments, False, sets[:0])
    theta = reference.as_theta(
        structure, moments._replace(mean=moments.mean - problem.offsets[sets])
    )
    exact, expected = (problem.derivatives(sets, theta, own).hessian for own in (True, False))
    whiten = np.linalg.inv(np.linalg.cholesky(expected))
    least = np.linalg.eigvalsh(whiten @ exact @ whiten.mT)[:, 0]
    assert least.min() < 0 and shown[least > 0.2].all() and shown.any()
    assert least[shown].min() > verification.MARGIN


@pytest.mark.parametrize(
    ("syntax", "cluster", "sizes", "share"),
    [
        (SYNTAX, "cluster", UNEQUAL, 0),
        (SYNTAX, "cluster", UNEQUAL, 0.01),
        (COVARIATES, "cluster", UNEQUAL, 0),
        (COVARIATES, "cluster", UNEQUAL, 0.01),
        (BOTH, "cluster", (4,), 0.01),
        (BOTH + "\n b ~ z", "cluster", (4,), 0.01),
        (ONE, None, (2,), 0.02),
        (ONE, "cluster", UNEQUAL, 0.02),
        (ONE + "\n f ~ x", "cluster", UNEQUAL, 0.02),
    ],
)
def test_fits_are_those_by_whole_matrices(monkeypatch, syntax, cluster, sizes, share):
    data = with_holes(2, share, 200, ("cluster", "x", "z"), sizes)
    with monkeypatch.context() as without:
        without.setattr(fiml, "state_at", None)
        without.setattr(reference, "chunks", lambda fits, _: [1 / 0 for _ in fits])
        quick = simstudy.fit(syntax, data, cluster=cluster, estimator="MLR")
    only_patterns(monkeypatch)
    monkeypatch.setattr(baseline, "_of_one_level", lambda *_: (np.nan, np.nan))
    whole = simstudy.fit(syntax, data, cluster=cluster, estimator="MLR", tolerance=1e-7)
    for name in whole.statistics.keys() - {"iterations"}:
        assert quick.statistics[name] == pytest.approx(whole.statistics[name], rel=1e-5, abs=1e-6)
    np.testing.assert_allclose(quick.parameters["se"], whole.parameters["se"], rtol=1e-6)


@pytest.mark.parametrize("sizes", [(4,), UNEQUAL])
def test_a_saturated_fit_ignores_its_batch_mates(sizes):
    frames = [with_holes(k, share, 60, sizes=sizes) for k, share in enumerate((0.1, 0, 0.01))]
    together = reference.unrestricted(sample_of(BOTH, frames), robust=True)
    for r, frame in enumerate(frames):
        alone = reference.unrestricted(sample_of(BOTH, [frame]), robust=True)
        assert (alone.deviance[0], alone.trace[0]) == (together.deviance[r], together.trace[r])


def test_nearly_collinear_items_have_the_same_scaled_score_test_by_patterns(monkeypatch):
    data = with_holes(0, 0, 100)
    data["y2"] = data["y1"] + 0.01 * np.random.default_rng(1).normal(size=len(data))
    data.loc[::20, "y3"] = np.nan
    syntax = "y2 ~ y1 + y3; y4 ~ y1; y1 ~~ y3; y2 ~~ 0*y4"
    quick = simstudy.fit(syntax, data, estimator="MLR").statistics
    only_patterns(monkeypatch)
    whole = simstudy.fit(syntax, data, estimator="MLR").statistics
    assert whole["chisq_score_scaled"] == pytest.approx(quick["chisq_score_scaled"], rel=5e-6)


def test_holes_heaped_in_one_of_many_clusters_are_not_few(monkeypatch):
    """A cluster's cost goes with the cube of its holes, and complete ones cost patterns little."""
    monkeypatch.undo()
    data = with_holes(0, 0, 900, sizes=(30,))
    scattered, heaped = data.copy(), data.copy()
    scattered.loc[::30, ["y1", "y2", "y3"]] = np.nan
    heaped.loc[:29, ["y1", "y2", "y3"]] = np.nan
    assert holes.has_few_holes(sample_of(BOTH, [scattered, heaped])).tolist() == [True, False]


def test_holes_are_filled_with_the_mean_of_their_cluster_or_else_of_their_data_set():
    rng = np.random.default_rng(0)
    values = np.where(rng.random((3, 60)) < 0.5, np.nan, rng.normal(size=(3, 60)))
    values[2, :30] = np.nan
    wanted, runs = values[[2, 0]], (np.arange(0, 61, 3), np.array([0, 30, 60]))
    for bounds in runs:
        wanted = np.where(np.isnan(wanted), run_means(wanted, bounds), wanted)
    np.testing.assert_allclose(holes.filled(values, np.array([2, 0]), *runs), wanted, rtol=1e-12)


def test_one_state_gives_the_deviance_on_the_way_to_a_pole():
    sample = sample_of(BOTH, [with_holes(0, 0.2)])
    data, (within, between) = sample.patterns(0), (own[0] for own in sample.targets.covariances)
    moments = sample.moments.take(0)._replace(covariances=(within, between))
    start, direction = fiml.state_at(data, moments), np.array([1.0, -1, 0.5, 0])
    precision, h = start.posterior.precision, start.posterior.h
    found = start.deviance + pole._deviances(precision, h, direction)
    for point in (0, 5, 30):
        t = (1 - pole.LEFT[point]) / (precision @ direction @ direction).max()
        moved = moments._replace(covariances=(within, between - t * np.outer(direction, direction)))
        own = fiml.state_at(data, moved).posterior
        best = moved.mean + np.linalg.solve(own.precision.sum(axis=0), own.h.sum(axis=0))
        wanted = fiml.state_at(data, moved._replace(mean=best)).deviance
        assert found[point] == pytest.approx(wanted, rel=1e-10)


@pytest.mark.parametrize("missing", [0.01, 0.08])
def test_imputing_finds_no_maximum_just_where_newtons_method_finds_none(
    monkeypatch, tmp_path, missing
):
    population = {"preset": "configural", "items": 6, "clusters": 25, "missing": missing}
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
