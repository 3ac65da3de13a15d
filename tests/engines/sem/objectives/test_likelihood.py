"""The kernels of two and three levels against the full likelihood, and against differences."""

import copy

import numpy as np
import pytest
from conftest import draw
from scipy import stats

from engines.sem.objectives import test_three_level_likelihood as three_levels
from simstudy.core import Batch
from simstudy.engines.sem.fitting import reference
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.model.structure import structure_of
from simstudy.engines.sem.observed.classes import exact_classes
from simstudy.engines.sem.observed.reduction import samples_of
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.observed.selection import Request
from simstudy.engines.sem.settings import Search
from simstudy.numerics.linalg.batched import trace_of
from simstudy.numerics.threads import one_thread

# A tie across levels, a second-order factor, a loop of paths, latent means, and a variable of
# each level only.
SYNTAX = """
level: 1
  f =~ y1 + a*y2
  g =~ y3 + y4 + x
  h =~ f + g
  y1 ~~ y3
  y2 ~ y4
  y4 ~ y2
  h ~ 1
level: 2
  b =~ y1 + a*y2 + y3 + z
  y4 ~ b
  b ~ 1
  y1 ~ 0*1
"""
ONE = np.zeros(1, np.int64)


class Case:
    def __init__(self, holes=False, size=None, clusters=20, sizes=(1, 2, 5, 5, 7)):
        rng = np.random.default_rng(0)
        data = draw(preset="configural", items=4, clusters=clusters, cluster_size={"values": sizes})
        data["x"], data["z"] = rng.normal(size=len(data)), rng.normal(size=999)[data["cluster"]]
        if holes:
            data = data.mask((rng.random(data.shape) < 0.2) & ~data.columns.isin(["cluster", "z"]))
            data.loc[data["cluster"] == 3, "z"] = data.loc[data["cluster"] == 4, "y2"] = np.nan
        self.data, self.model = data, structure_of(SYNTAX, population_size=size)
        self.samples = [samples_of(Batch.of([data]), Request(self.model.layout, "cluster"))[""]]
        self.problem = Problem(self.model, self.samples)
        self.problem.offsets[:] = 0
        self.theta = rng.uniform(0.1, 0.4, (1, self.model.free))
        self.theta[:, self.model.variances] += 0.6
        self.steps = 1e-5 * np.eye(self.model.free)

    def answer(self, points):
        return self.problem.derivatives(np.zeros(len(points), np.int64), points, exact=True)

    def logliks(self, theta):
        """Return each cluster's log-likelihood: of its stacked rows, and then z."""
        mean, (within, between) = self.model.moments(theta)[0].take(0)
        if size := self.model.layout.population_size:
            between[1:5, 1:5] -= within[1:5, 1:5] / size
        found = []
        for values in self.stacked:
            n = len(values) // 5
            item, row = np.r_[np.tile(range(5), n), 5], np.r_[np.repeat(range(n), 5), -1]
            covariance = (between + 0 * within)[item][:, item]
            covariance += within[item][:, item] * (row[:, None] == row)
            seen = ~np.isnan(values)
            law = stats.multivariate_normal(mean[item][seen], covariance[seen][:, seen])
            found.append(law.logpdf(values[seen]))
        return np.array(found)

    @property
    def stacked(self):
        items = list(self.model.items)
        table = self.data[items].to_numpy()
        groups = self.data.groupby("cluster").indices.values()
        return [np.r_[table[rows, :5].ravel(), table[rows[0], 5]] for rows in groups]

    def as_if_incomplete(self):
        """Return a copy whose data are fitted by their patterns of missing values."""
        other = copy.copy(self)
        other.samples = [
            samples_of(Batch.of([self.data]), Request(self.model.layout, "cluster"))[""]
        ]
        other.samples[0].complete[:] = False
        other.problem = Problem(self.model, other.samples)
        other.problem.offsets[:] = 0
        return other

    def scores(self):
        implied = self.model.implied(self.theta, observable=True)
        return self.problem.scores(ONE, implied, True, self.model.free)


CASES = [
    *((Case, own) for own in ({}, {"holes": True}, {"size": 9}, {"holes": True, "size": 9})),
    *((three_levels.Case, own) for own in three_levels.CASES.values()),
]


@pytest.fixture(scope="module", params=CASES)
def case(request):
    kind, settings = request.param
    with one_thread():
        yield kind(**settings)


def test_deviance_is_that_of_the_stacked_rows(case):
    expected = -2 * case.logliks(case.theta).sum()
    assert case.answer(case.theta).value[0] == pytest.approx(expected, rel=1e-12)


def test_derivatives_match_central_differences(case):
    at, up, down = (case.answer(case.theta + shift) for shift in (0, case.steps, -case.steps))
    np.testing.assert_allclose(at.gradient[0], (up.value - down.value) / 2e-5, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(
        at.hessian[0], (up.gradient - down.gradient) / 2e-5, rtol=1e-6, atol=1e-6
    )


def test_expected_hessian_is_the_exact_one_at_the_models_own_moments():
    case = Case()
    mean, covariances = case.model.moments(case.theta)[0].take([0, 0, 0])
    each = exact_classes(mean, *covariances, np.array([2, 3, 9]), np.array([1, 2, 1]))
    # One data set of all three sizes, whose first class holds all that varies within clusters.
    size, number, centre, scatter = (array[[0, 1, 3, 5]] for array in each[1:])
    number[0], scatter[0] = each.number[::2].sum(), each.scatter[::2].sum(axis=0)
    sample = Sample(case.model.layout, type(each)(np.array([0, 4]), size, number, centre, scatter))
    problem = Problem(case.model, [sample])
    problem.offsets[:] = 0
    expected, exact = (problem.derivatives(ONE, case.theta, flag).hessian for flag in (False, True))
    np.testing.assert_allclose(expected, exact, atol=1e-10)


def test_both_likelihoods_agree_on_complete_data():
    case = Case()
    complete = case.problem.derivatives(ONE, case.theta), case.scores()
    case = case.as_if_incomplete()
    by_pattern = case.problem.derivatives(ONE, case.theta), case.scores()
    np.testing.assert_allclose(by_pattern[0].hessian, complete[0].hessian, atol=1e-10)
    np.testing.assert_allclose(by_pattern[1].meat, complete[1].meat, atol=1e-9)
    assert by_pattern[1].statistic == pytest.approx(complete[1].statistic, rel=1e-9)


def test_meat_of_the_sandwich_sums_the_highest_units_scores(case):
    scores = np.array(
        [case.logliks(case.theta + s) - case.logliks(case.theta - s) for s in case.steps]
    )
    expected = scores @ scores.T / 2e-5**2
    np.testing.assert_allclose(case.scores().meat[0], expected, rtol=1e-6, atol=1e-6)


def test_many_clusters_of_one_size_give_the_same_meat_when_condensed():
    case = Case(clusters=600, sizes=(1, 3))
    condensed = case.scores().meat
    assert case.samples[0].cluster_terms.offsets[-1] < 120
    case = case.as_if_incomplete()
    np.testing.assert_allclose(condensed, case.scores().meat, rtol=1e-9, atol=1e-8)


def test_score_statistic_is_the_saturated_models_quadratic_form(case):
    full = reference.saturated_structure(case.model.layout)
    theta = reference.as_theta(full, case.model.moments(case.theta)[0])
    at = Problem(full, case.samples).derivatives(ONE, theta)
    expected = at.gradient[0] @ np.linalg.solve(at.hessian[0], at.gradient[0]) / 2
    assert case.scores().statistic[0] == pytest.approx(expected, rel=1e-8)


def test_saturated_fits_match_their_closed_forms():
    """With equal sizes, the semidefinite fit pools each direction in which B would be negative."""
    data = draw(preset="configural", items=4, clusters=40, cluster_size=5)
    layout = structure_of(
        "level: 1\nf =~ y1 + y2 + y3 + y4\nlevel: 2\ng =~ y1 + y2 + y3 + y4"
    ).layout
    sample = samples_of(Batch.of([data]), Request(layout, "cluster"))[""]
    whiten = np.linalg.inv(np.linalg.cholesky(sample.moments.within[0]))
    v = 1 + 5 * np.linalg.eigvalsh(whiten @ sample.moments.between[0] @ whiten.T)
    assert (v < 1).any()
    loss = (200 * np.log((160 + 40 * v) / 200) - 40 * np.log(v))[v < 1].sum()
    free = reference.unrestricted(sample, robust=True)
    psd = reference.semidefinite(sample, True, np.array([True]))
    assert psd.deviance[0] - free.deviance[0] == pytest.approx(loss, abs=1e-7)

    searched = samples_of(Batch.of([data]), Request(layout, "cluster"))[""]
    searched.closed_form[:] = False
    both = reference.semidefinite(searched, True, np.array([True])), psd
    numbers = (np.r_[own.deviance, own.trace, own.moments.packed()[0]] for own in both)
    np.testing.assert_allclose(*numbers, rtol=1e-5, atol=1e-6)

    full = reference.saturated_structure(layout)
    problem = Problem(full, [sample])
    found = problem.maximise(ONE, Search())
    meat = problem.scores(ONE, full.implied(found.theta), True, full.free).meat
    numerical = found.value[0], trace_of(found.covariance, meat)[0]
    assert numerical == pytest.approx((free.deviance[0], free.trace[0]), rel=1e-6)
