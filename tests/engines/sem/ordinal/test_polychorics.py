"""The first two stages of an ordinal fit, against dense likelihoods and their differences."""

from itertools import combinations

import numpy as np
import pytest
from scipy import special, stats

from simstudy.engines.sem.model.statistics import Variable, Variables, statistics_of
from simstudy.engines.sem.observed.polychorics.stages import polychorics
from simstudy.numerics.compiled import kernel
from simstudy.numerics.quadrature import gauss_hermite, gauss_legendre
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd import special as vectors
from simstudy.numerics.simd.gram import gram
from simstudy.numerics.simd.transposing import to_rows

BOTH, WITHIN, BETWEEN = (1, 2), (1,), (2,)


def estimate(items, data, sizes=None, covariates=()):
    """Return the statistics by name, and their covariance. `items` maps names to their levels."""
    variables = Variables(
        tuple(
            Variable(
                name,
                levels,
                tuple(np.unique(data[name][np.isfinite(data[name])])) * (name[0] == "u"),
            )
            for name, levels in items.items()
        ),
        tuple(Variable(name, levels) for name, levels in dict(covariates).items()),
        1 if sizes is None else 2,
    )
    rows = len(next(iter(data.values())))
    found = polychorics(
        variables,
        [data[name].astype(float) for name in items],
        np.array([data[name] for name in dict(covariates)]).reshape(-1, rows),
        np.array([0, rows]),
        None if sizes is None else np.r_[0, np.cumsum(sizes)],
    )
    assert not found.faults[0]
    return dict(
        zip(statistics_of(variables).names, found.values[0], strict=True)
    ), found.covariance[0]


def bivariate_cdf(h, k, rho):
    """Owen's formula."""
    h, k = (np.where(x == 0, 1e-12, x) for x in np.broadcast_arrays(h, k))
    root = np.sqrt(1 - rho**2)
    halves = special.owens_t(h, (k / h - rho) / root) + special.owens_t(k, (h / k - rho) / root)
    return (special.ndtr(h) + special.ndtr(k)) / 2 - halves - (h * k < 0) / 2


class Dense:
    """Each unit's log-likelihood of one or two items, by brute force. Ordinal ones are u*."""

    def __init__(self, items, data, sizes, covariates, points):
        self.items, self.data, self.covariates = items, data, dict(covariates)
        self.two = sizes is not None
        rows = len(next(iter(data.values())))
        self.unit = np.repeat(np.arange(len(sizes)), sizes) if self.two else np.arange(rows)
        self.z = np.linspace(-6, 6, points) if self.two else np.zeros(1)

    def loglik(self, names, at):
        def value(name):
            return at.get(name, 0.0)

        shown = [n for n in names if 1 in self.items[n]]
        seen = np.isfinite([self.data[n] for n in names]).all(axis=0)
        between = np.array([[value(f"{min(a, b)}~~{max(a, b)}.l2") for a in names] for b in names])
        residual = {}
        for n in names:
            slopes = (
                value(f"{n}~{x}" + ".l2" * (k == BETWEEN)) * self.data[x]
                for x, k in self.covariates.items()
            )
            shift = sum(slopes, np.zeros(len(seen)))
            suffix = ".l2" * (2 in self.items[n])
            if n[0] == "u":
                cuts = np.r_[-40, [v for key, v in at.items() if key.startswith(f"{n}|")], 40]
                code = np.nan_to_num(self.data[n]).astype(int)
                residual[n] = np.stack([cuts[code], cuts[code + 1]]) - shift
            else:
                residual[n] = np.stack([self.data[n] - value(f"{n}~1{suffix}") - shift] * 2)
        out = np.zeros(self.unit[-1] + 1)
        columns = np.vstack([residual[n] for n in names])[:, seen]
        for k, n in enumerate(names):
            if n not in shown:  # a variable of level 2 alone is its own effect: condition on it
                own = np.zeros(len(out))
                own[self.unit[seen]] = columns[2 * k]
                out += np.isin(np.arange(len(out)), self.unit[seen]) * stats.norm.logpdf(
                    own, 0, between[k, k] ** 0.5
                )
                if not shown:
                    return out
                columns = (
                    columns[2 - 2 * k : 4 - 2 * k] - between[0, 1] / between[k, k] * columns[2 * k]
                )
                between = np.array([[between[1 - k, 1 - k] - between[0, 1] ** 2 / between[k, k]]])
        z = np.array(np.meshgrid(*[self.z] * len(shown))).reshape(len(shown), -1)
        effects = np.linalg.cholesky(between + 1e-30 * np.eye(len(shown))) @ z
        kinds, kind = np.unique(columns, axis=1, return_inverse=True)
        e = kinds[:, :, None] - np.repeat(effects, 2, axis=0)[:, None]
        counts = np.zeros((len(out), kinds.shape[1]))
        np.add.at(counts, (self.unit[seen], kind), 1)
        prior = special.log_softmax(-(z**2).sum(axis=0) / 2)
        return out + special.logsumexp(counts @ self.of_rows(shown, e, at) + prior, axis=1)

    def of_rows(self, names, e, at):
        sds = [at.get(f"{n}~~{n}", 1.0) ** 0.5 for n in names]
        rho = at.get("~~".join(names), 0.0) / np.prod(sds) if len(names) == 2 else 0.0
        if len(names) == 2 and names[1][0] == "u":
            corners = (
                s * t * bivariate_cdf(e[i], e[2 + k], rho)
                for i, s in enumerate((-1, 1))
                for k, t in enumerate((-1, 1))
            )
            return np.log(np.maximum(sum(corners), 1e-16))
        given = e[2] / sds[1] if len(names) == 2 else 0.0
        rest = stats.norm.logpdf(e[2], 0, sds[1]) if len(names) == 2 else 0.0
        left = (e[:2] / sds[0] - rho * given) / np.sqrt(1 - rho**2)
        if names[0][0] == "u":
            return rest + np.log(np.maximum(special.ndtr(left[1]) - special.ndtr(left[0]), 1e-16))
        return rest + stats.norm.logpdf(left[0]) - np.log(sds[0] * np.sqrt(1 - rho**2))

    def scores(self, names, at, wanted):
        h = 1e-6
        differences = (
            self.loglik(names, at | {k: at[k] + h}) - self.loglik(names, at | {k: at[k] - h})
            for k in wanted
        )
        return np.array(list(differences)) / (2 * h)


def assert_matches_dense(items, data, sizes=None, covariates=(), points=25):
    at, covariance = estimate(items, data, sizes, covariates)
    dense, place = Dense(items, data, sizes, covariates, points), {k: i for i, k in enumerate(at)}

    def owners(key):
        return {
            part for part in key.removesuffix(".l2").replace("|", "~").split("~") if part in items
        }

    scores, bread = np.zeros((len(at), dense.unit[-1] + 1)), np.zeros((len(at), len(at)))
    for names in (*combinations(items, 1), *combinations(items, 2)):
        used = [key for key in at if owners(key) <= set(names)]
        if own := [i for i, key in enumerate(used) if owners(key) == set(names)]:
            found, places = dense.scores(names, at, used), np.array([place[key] for key in used])
            scores[places[own]] = found[own]
            bread[np.ix_(places[own], places)] = found[own] @ found.T
    influence = np.linalg.solve(bread, scores)
    errors = np.sqrt((influence**2).sum(axis=1))
    assert np.abs(influence.sum(axis=1) / errors).max() < 1e-3  # the distance to the maxima
    assert np.abs((covariance - influence @ influence.T) / np.outer(errors, errors)).max() < 2e-3


def scores_of(rng, sizes, within, between, count=2):
    """Return normal scores with one correlation within clusters, and 0.5 between them."""

    def draw(rows, rho):
        return rng.multivariate_normal(np.zeros(count), rho + (1 - rho) * np.eye(count), rows).T

    return draw(sum(sizes), within) + np.repeat(draw(len(sizes), 0.5), sizes, axis=1) * between**0.5


def with_holes(rng, column, share=0.1):
    return np.where(rng.random(len(column)) < share, np.nan, column)


@pytest.mark.parametrize("covariates", [{}, {"x": WITHIN}])
def test_one_level_with_mixed_items_and_holes(covariates):
    rng = np.random.default_rng(1)
    x = rng.normal(3, 2, 200)
    y = scores_of(rng, [200], 0.5, 0, 4) + 0.2 * (x - 3)
    data = {"u1": np.digitize(y[0], [0.3]), "u2": np.digitize(y[1], [-1, 0, 1.2])}
    data |= {"y3": 50 + 10 * y[2], "y4": y[3]}
    items = dict.fromkeys(data, WITHIN)
    assert_matches_dense(
        items, {k: with_holes(rng, v) for k, v in data.items()} | {"x": x}, None, covariates
    )


@pytest.mark.parametrize("rho", [-0.97, 0.05, 0.85, 0.99])
def test_one_level_at_any_correlation(rho):
    y = scores_of(np.random.default_rng(2), [1000], rho, 0)
    data = {"u1": np.digitize(y[0], [-1, -0.1, 0.9]), "u2": np.digitize(y[1], [-0.8, 0.05, 1])}
    assert_matches_dense(dict.fromkeys(data, WITHIN), data)


@pytest.mark.parametrize(
    ("sizes", "between", "points"),
    [
        ([2, 3, 9] * 20, 3.0, 61),
        ([10] * 40, 0.1, 31),
        ([100] * 20, 1.0, 141),
        ([8] * 25 + [1000], 0.3, 181),
    ],
    ids=["high ICC", "low ICC", "large clusters", "one huge cluster"],
)
def test_two_levels_at_any_cluster_size(sizes, between, points):
    rng = np.random.default_rng(3)
    y = scores_of(rng, sizes, 0.5, between)
    data = {"u1": with_holes(rng, np.digitize(y[0], [0.8])), "u2": np.digitize(y[1], [-0.7, 0.6])}
    assert_matches_dense(dict.fromkeys(data, BOTH), data, sizes, points=points)


def test_two_levels_with_covariates_and_an_outlying_cluster():
    rng, sizes = np.random.default_rng(4), [2, 4] * 15
    x, w = rng.integers(0, 2, sum(sizes)), np.repeat(rng.integers(0, 2, len(sizes)), sizes)
    y = scores_of(rng, sizes, 0.4, 0.6) + 0.4 * x - 0.5 * w
    y[:, -4:] += [[4], [-4]]
    data = {"u1": np.digitize(y[0], [0]), "u2": np.digitize(y[1], [-0.5, 0.6]), "x": x, "w": w}
    assert_matches_dense({"u1": BOTH, "u2": BOTH}, data, sizes, {"x": WITHIN, "w": BETWEEN})


def test_two_levels_with_continuous_items_and_items_of_one_level():
    rng, sizes = np.random.default_rng(5), [2, 3, 4] * 12
    y = scores_of(rng, sizes, 0.4, 0.6, 4)
    y3 = np.repeat(
        np.add.reduceat(y[3], np.cumsum(sizes) - sizes) / sizes + rng.normal(size=36), sizes
    )
    y3[:2] = np.nan
    data = {"u1": np.digitize(y[0], [-0.5, 0.5]), "u2": np.digitize(y[1], [0])}
    data |= {"y1": with_holes(rng, 3 * y[2]), "y2": y[3] + 2, "y3": y3}
    items = {"u1": BOTH, "u2": WITHIN, "y1": BOTH, "y2": BOTH, "y3": BETWEEN}
    assert_matches_dense(items, data, sizes, points=29)


def test_an_empty_cell_of_a_two_by_two_table_gets_half_a_row():
    def table(*counts):
        cells = np.repeat(np.arange(4), counts)
        return estimate({"u1": WITHIN, "u2": WITHIN}, {"u1": cells // 2, "u2": cells % 2})[0]

    assert table(40, 0, 25, 35)["u1~~u2"] == pytest.approx(table(79, 1, 51, 69)["u1~~u2"], abs=1e-6)
    steps = np.repeat([0, 1], [40, 35]), np.repeat([0, 1, 2], [20, 20, 35])
    found = estimate({"u1": WITHIN, "u2": WITHIN}, {"u1": steps[0], "u2": steps[1]})[0]
    assert found["u1~~u2"] == 0.999  # a larger table is left alone


def test_thresholds_keep_their_meaning_when_a_category_is_empty():
    variables = Variables((Variable("u", WITHIN, (1.0, 2.0, 3.0, 4.0, 5.0)),), (), 1)
    column = np.repeat([2.0, 4.0, 5.0, 1.0, 2.0, 7.0], [20, 50, 30, 5, 5, 1])
    found = polychorics(variables, [column], np.empty((0, 111)), np.array([0, 100, 111]), None)
    np.testing.assert_allclose(found.values[0], [np.nan, *special.ndtri([0.2, 0.2, 0.7])])
    assert found.covariance[0, 1, 2] == pytest.approx(
        0.16 / 100 / stats.norm.pdf(special.ndtri(0.2)) ** 2
    )
    assert not found.covariance[0, 0].any()
    assert "'u' holds 7" in found.faults[1]


@kernel
def _of_lanes(x, out):
    rows, given, found = np.arange(8), lanes.zeros(1), lanes.zeros(3)
    lanes.load(x, rows, given)
    found[0] = vectors.exp(given[0])
    found[1] = vectors.log(given[0] * given[0])
    found[2] = vectors.step(given[0]) - vectors.signed_tail(given[0])
    to_rows(found, rows, 3, out, False)
    return vectors.total(given[0]), vectors.largest(given[0])


def test_vector_functions_have_thirteen_digits():
    for x in np.random.default_rng(6).normal(size=(200, 8, 1)) * np.geomspace(0.01, 4, 8)[:, None]:
        out = np.empty((8, 3))
        assert _of_lanes(x, out) == pytest.approx((x.sum(), x.max()))
        np.testing.assert_allclose(
            out, np.c_[np.exp(x), np.log(x * x), special.ndtr(x)], rtol=1e-13
        )


@pytest.mark.parametrize("shape", [(1, 1), (7, 13), (103, 1030)])
@pytest.mark.parametrize(("kind", "error"), [(np.float64, 1e-14), (np.float32, 3e-7)])
def test_gram_matches_a_matrix_product(shape, kind, error):
    rng = np.random.default_rng(7)
    matrix, rows = rng.normal(size=shape), np.r_[rng.permutation(shape[0]), -1]
    out, chosen = np.empty((len(rows), len(rows)), kind), matrix[rows] * (rows >= 0)[:, None]
    gram(matrix, rows, out)
    np.testing.assert_allclose(out, chosen @ chosen.T, rtol=0, atol=error * out.max())


def test_a_row_that_is_too_long_for_single_precision_keeps_its_direction():
    matrix = np.random.default_rng(8).normal(size=(3, 40))
    out = np.empty((3, 3), np.float32)
    gram(matrix * [[1], [1e80], [1]], np.arange(3), out)
    lengths, wanted = np.sqrt(np.diag(out)), matrix / np.linalg.norm(matrix, axis=1)[:, None]
    np.testing.assert_allclose(out / np.outer(lengths, lengths), wanted @ wanted.T, atol=1e-6)


def test_rules_integrate_polynomials():
    nodes, weights = gauss_hermite(4)
    assert [weights @ nodes**k for k in (0, 2, 4, 6)] == pytest.approx([1, 1, 3, 15])
    nodes, weights = gauss_legendre(3)
    assert weights @ nodes**5 == pytest.approx(1 / 6)
