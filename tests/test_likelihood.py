"""The kernels against the likelihood written out in full, and against differences."""

import numpy as np
import pytest
from conftest import draw
from scipy import stats

from simstudy.core import Batch
from simstudy.engines.sem import reference
from simstudy.engines.sem.data import Sample, sample_of
from simstudy.engines.sem.likelihood import evaluate
from simstudy.engines.sem.sample import exact_classes
from simstudy.engines.sem.scores import score_fits
from simstudy.engines.sem.structure import structure_of
from simstudy.numerics.newton import Query

# A tie across levels, a second-order factor, a loop of paths, and latent means.
MODEL = structure_of("""
level: 1
  f =~ y1 + a*y2
  g =~ y3 + y4
  h =~ f + g
  y1 ~~ y3
  y2 ~ y4
  y4 ~ y2
  h ~ 1
level: 2
  b =~ y1 + a*y2 + y3
  y4 ~ b
  b ~ 1
  y1 ~ 0*1
""")
ITEMS = list(MODEL.items)


@pytest.fixture(scope="module")
def data():
    return draw(preset="configural", items=4, clusters=12, cluster_size={"values": [1, 2, 5, 5, 7]})


def reduced(data):
    return sample_of(Batch.of([data]), MODEL.items, "cluster", False)


@pytest.fixture(scope="module")
def theta():
    values = np.random.default_rng(0).uniform(0.1, 0.4, (1, MODEL.npar))
    values[:, MODEL.variances] += 0.6
    return values


def answer(sample, points, exact=True):
    query = Query.at(points)
    query.exact[:] = exact
    evaluate(*MODEL.levels, sample.classes, np.zeros(len(points), np.int64), query)
    return query


def cluster_logliks(data, theta):
    mean, within, between = (moment[0] for moment in MODEL.moments(theta))
    logliks = []
    for _, rows in data.groupby("cluster"):
        n = len(rows)
        covariance = np.kron(np.eye(n), within) + np.kron(np.ones((n, n)), between)
        logliks.append(
            stats.multivariate_normal.logpdf(
                rows[ITEMS].to_numpy().ravel(), np.tile(mean, n), covariance
            )
        )
    return np.array(logliks)


def test_deviance_is_that_of_the_stacked_rows(data, theta):
    assert answer(reduced(data), theta).value[0] == pytest.approx(
        -2 * cluster_logliks(data, theta).sum(), rel=1e-12
    )


def test_derivatives_match_central_differences(data, theta):
    sample, steps = reduced(data), 1e-5 * np.eye(MODEL.npar)
    at, up, down = (answer(sample, points) for points in (theta, theta + steps, theta - steps))
    np.testing.assert_allclose(at.gradient[0], (up.value - down.value) / 2e-5, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(
        at.hessian[0], (up.gradient - down.gradient) / 2e-5, rtol=1e-6, atol=1e-6
    )


def test_expected_hessian_is_the_exact_one_at_the_models_own_moments(theta):
    moments = (moment[0] for moment in MODEL.moments(theta))
    sample = Sample(MODEL.items, exact_classes(*moments, np.array([2, 3, 3, 9])))
    np.testing.assert_allclose(
        answer(sample, theta, False).hessian, answer(sample, theta).hessian, atol=1e-10
    )


def test_meat_of_the_sandwich_sums_the_clusters_scores(data, theta):
    sample, steps = reduced(data), 1e-5 * np.eye(MODEL.npar)
    scores = (
        np.array(
            [cluster_logliks(data, theta + s) - cluster_logliks(data, theta - s) for s in steps]
        )
        / 2e-5
    )
    fit = np.zeros(1, np.int64), theta, np.eye(MODEL.npar)[None], True
    meat = score_fits(*MODEL.levels, sample.classes, sample.clusters, *fit)[3][0]
    np.testing.assert_allclose(meat, scores @ scores.T, rtol=1e-6, atol=1e-7)


def test_score_statistic_is_the_saturated_models_quadratic_form(data, theta):
    sample, sets = reduced(data), np.zeros(1, np.int64)
    full = reference._structure(4, "full", "full")
    at = full.expected_derivatives(sample, sets, reference._theta(full, *MODEL.moments(theta)))
    expected = at.gradient[0] @ np.linalg.solve(at.hessian[0], at.gradient[0]) / 2
    found = score_fits(
        *MODEL.levels, sample.classes, sample.clusters, sets, theta, np.empty((1, 0, 0)), False
    )[1]
    assert found[0] == pytest.approx(expected, rel=1e-10)


def test_saturated_fits_match_their_closed_forms():
    """With equal sizes, the semidefinite fit pools each direction in which B would be negative."""
    sample = reduced(draw(preset="configural", items=4, clusters=40, cluster_size=5))
    whiten = np.linalg.inv(np.linalg.cholesky(sample.within[0]))
    v = 1 + 5 * np.linalg.eigvalsh(whiten @ sample.between[0] @ whiten.T)
    assert (v < 1).any()
    loss = (200 * np.log((160 + 40 * v) / 200) - 40 * np.log(v))[v < 1].sum()
    free = reference.unrestricted(sample)
    assert reference.semidefinite(sample, np.array([True])).deviance[0] - free.deviance[
        0
    ] == pytest.approx(loss, abs=1e-7)

    full = reference._structure(4, "full", "full")
    found = full.maximise(sample, np.zeros(1, np.int64))
    trace = score_fits(
        *full.levels,
        sample.classes,
        sample.clusters,
        np.zeros(1, np.int64),
        found.theta,
        found.covariance,
        True,
    )[2]
    assert (found.value[0], trace[0]) == pytest.approx((free.deviance[0], free.trace[0]), rel=1e-6)
