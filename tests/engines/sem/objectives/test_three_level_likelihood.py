"""What only the three-level kernels do. test_likelihood.py checks the rest, at two levels too."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from simstudy.core import Batch
from simstudy.engines.sem.fitting import reference
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.model.structure import structure_of
from simstudy.engines.sem.objectives.three_levels import incomplete
from simstudy.engines.sem.observed.reduction import samples_of
from simstudy.engines.sem.observed.selection import Request
from simstudy.numerics.threads import one_thread

# Variables of every set of levels, a tie across levels, and a latent mean.
EVERY_KIND = """
level: 1
  f =~ y1 + a*y2 + x + p + q
level: 2
  g =~ y1 + a*y2 + p + w + m
level: 3
  h =~ y1 + y2 + q + m + z
  h ~ 1
  y1 ~ 0*1
"""
NESTED = "level: 1\nf =~ y1 + a*y2\nlevel: 2\ng =~ y1 + a*y2 + m\nlevel: 3\nh =~ y1 + a*y2 + m + z"
CASES = {
    "unequal": {},
    "equal": {"equal": True},
    "holes": {"holes": True},
    "closed_form": {"syntax": NESTED, "equal": True},
}
ONE = np.zeros(1, np.int64)


@pytest.fixture(autouse=True)
def _small_matrices_need_one_thread():
    with one_thread():
        yield


class Case:
    def __init__(self, syntax=EVERY_KIND, equal=False, holes=False):
        rng = np.random.default_rng(0)
        site = np.repeat(np.arange(11), 3 if equal else rng.integers(1, 6, 11))
        cluster = np.repeat(np.arange(len(site)), 2 if equal else rng.integers(1, 5, len(site)))
        data = pd.DataFrame({"cluster": cluster, "site": site[cluster]})
        data[["y1", "y2", "x", "p", "q"]] = rng.normal(size=(len(data), 5))
        data[["w", "m"]] = rng.normal(size=(len(site), 2))[cluster]
        data["z"] = rng.normal(size=11)[data["site"]]
        if holes:
            lower = ["y2", "x", "p", "q"]
            data[lower] = data[lower].mask(rng.random((len(data), 4)) < 0.2)
            data.loc[cluster == 3, "m"] = data.loc[data["site"] == 4, ["z", "y2"]] = np.nan
        self.data, self.model = data, structure_of(syntax)
        request = Request(self.model.layout, "cluster", site="site")
        self.sample = samples_of(Batch.of([data]), request)[""]
        self.samples = [self.sample]
        self.problem = Problem(self.model, self.samples)
        self.theta = rng.uniform(0.1, 0.4, (1, self.model.free))
        self.theta[:, self.model.variances] += 0.6
        self.steps = 1e-5 * np.eye(self.model.free)
        self.sites = [self.stacked(rows) for _, rows in data.groupby("site")]

    def stacked(self, rows):
        """Return a site's values, their items, and whether each pair shares a unit, by level."""
        found = []
        for i, name in enumerate(self.model.items):
            unit = [None, "cluster", "site"][self.model.layout.lowest(name) - 1]
            own = (rows.drop_duplicates(unit) if unit else rows).dropna(subset=name)
            found += zip(own[name], [i] * len(own), own.index, own["cluster"], strict=True)
        values, item, row, cluster = map(np.array, zip(*found, strict=True))
        return values, item, (row[:, None] == row, cluster[:, None] == cluster, 1)

    def laws(self, theta):
        mean, covariances = self.model.moments(theta)[0].take(0)
        for values, item, shared in self.sites:
            parts = (
                own[item][:, item] * same for own, same in zip(covariances, shared, strict=True)
            )
            yield values, mean[item], sum(parts)

    def logliks(self, theta):
        return np.array([stats.multivariate_normal.logpdf(*law) for law in self.laws(theta)])

    def answer(self, points, exact=True):
        return self.problem.derivatives(np.zeros(len(points), np.int64), points, exact)

    def scores(self, robust=True):
        implied = self.model.implied(self.theta)
        return self.problem.scores(ONE, implied, robust, self.model.free * robust)


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return Case(**CASES[request.param])


def test_expected_hessian_is_twice_the_stacked_rows_information(case):
    expected = 0
    up, down = (
        zip(*map(case.laws, case.theta + s[:, None]), strict=True)
        for s in (case.steps, -case.steps)
    )
    for (_, _, covariance), more, less in zip(case.laws(case.theta), up, down, strict=True):
        precision = np.linalg.inv(covariance)
        means, matrices = (
            np.array([a[k] - b[k] for a, b in zip(more, less, strict=True)]) / 2e-5 for k in (1, 2)
        )
        turned = precision @ matrices
        expected += np.einsum("iab,kba->ik", turned, turned) + 2 * means @ precision @ means.T
    np.testing.assert_allclose(case.answer(case.theta, False).hessian[0], expected, atol=1e-6)


def test_score_statistic_needs_no_sandwich(case):
    assert case.scores(False).statistic == pytest.approx(case.scores().statistic, rel=1e-8)


def test_equal_sizes_have_their_saturated_fit_in_closed_form():
    case = Case(NESTED, equal=True)
    full = reference.saturated_structure(case.model.layout)
    at = Problem(full, [case.sample]).derivatives(
        ONE, reference.as_theta(full, case.sample.moments)
    )
    assert case.sample.closed_form[0]
    assert at.value == pytest.approx(case.sample.least_deviance, rel=1e-12)
    np.testing.assert_allclose(at.gradient, 0, atol=1e-9)


def test_sites_taken_a_few_at_a_time_give_the_same_hessian(monkeypatch):
    case = Case(holes=True)
    whole = case.answer(case.theta).hessian
    monkeypatch.setattr(incomplete, "MEMORY", 20_000)
    np.testing.assert_allclose(case.answer(case.theta).hessian, whole, atol=1e-10)


def test_an_indefinite_covariance_matrix_is_outside_the_domain(case):
    theta = np.tile(case.theta, (3, 1))
    for k, suffix in enumerate(("", ".l2", ".l3")):
        theta[k, [case.model.names.index(f"{y}~~{y}{suffix}") for y in ("y1", "y2")]] = -9
    assert not np.isfinite(case.answer(theta).value).any()


def test_equal_sizes_give_the_scores_that_any_sizes_do():
    short, general = Case(NESTED, equal=True), Case(NESTED, equal=True)
    general.sample.balanced[:] = False
    for found, wanted in zip(short.scores(), general.scores(), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-8, atol=1e-9)
