"""Start values for random slopes: level 1 from the pooled rows, level 2 from rough effects."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.fitting.start import factors_of, start_level
from simstudy.engines.sem.model.packing import copies, pack, unpack
from simstudy.engines.sem.objectives.random_slopes.model import GroupSlopes
from simstudy.engines.sem.observed.classes import Clusters
from simstudy.models.lavaan import ram
from simstudy.models.lavaan.syntax.table import Table
from simstudy.numerics.linalg.batched import diagonal, least_squares, quadratic

BETWEEN_SHARE = 0.02  # of the scatter between clusters, for what does not vary within them
LEAST_RESIDUAL = 0.01  # as a share of a variance
SHRINKAGE = 0.3  # of a cluster's own slope: the weight of an average cluster


class Weights(NamedTuple):
    """Weights (R, variables, observed) that estimate a level's variables from the observed ones."""

    scores: Floats
    residuals: Floats  # for what its predictors leave of each


class Rough(NamedTuple):
    """Estimates of one variable of level 2."""

    values: Floats  # (clusters,)
    noise: Floats  # (R,), some of their sampling variance


def fill_start(
    group: GroupSlopes, items: tuple[str, ...], clusters: Clusters, covary: float, theta: Floats
) -> Floats:
    """Fill the NaNs of theta (R, size) of one group; return its integrated slopes' units.

    `covary` scales the covariances: with 0, a start that was not feasible may be so.
    """
    whole = np.hstack([theta, np.full((len(theta), len(group.names.slopes)), np.nan)])
    offsets, first = clusters.offsets, [items.index(n) for n in group.names.within if n in items]
    mean = _averages(clusters.mean, offsets, clusters.size)
    pooled = _pooled(clusters, mean)[:, first][:, :, first]
    sds = np.sqrt(diagonal(pooled))
    weights = _start_level(group, 1, pooled, sds, covary, whole)

    rough = _effects(group, items, clusters, weights, pooled, whole)
    effects, noise = (np.stack(own, axis=1) for own in zip(*rough, strict=True))
    centre = _averages(effects, offsets)
    spread = _scatter(effects, centre, offsets) / np.diff(offsets)[:, None, None]
    units = np.sqrt(diagonal(spread) + noise)
    _start_level(group, 2, _less_noise(spread, noise, units), units, covary, whole)
    _start_means(group, np.c_[mean[:, first], centre], np.c_[sds, units], whole)
    theta[:] = whole[:, : theta.shape[1]]
    return np.sqrt(noise[:, group.model.between.covariates :][:, : group.model.integrated])


def _unset(theta: Floats) -> Bools:
    """Say which parameters have no start yet. A faulty data set has NaN for others too."""
    return np.asarray(np.isnan(theta).all(axis=0))


def _averages(values: Floats, offsets: Ints, weights: Floats | None = None) -> Floats:
    """Return each data set's mean of its clusters' `values`."""
    column = (np.ones(len(values)) if weights is None else weights)[:, None]
    return np.add.reduceat(column * values, offsets[:-1]) / np.add.reduceat(column, offsets[:-1])


def _scatter(values: Floats, centre: Floats, offsets: Ints) -> Floats:
    deviations = np.split(values - centre.repeat(np.diff(offsets), axis=0), offsets[1:-1])
    return np.array([own.T @ own for own in deviations])


def _pooled(clusters: Clusters, mean: Floats) -> Floats:
    """Return the items' covariances within clusters, with a little of those between them."""
    offsets, counts = clusters.offsets, np.diff(clusters.offsets)
    inside = unpack(np.add.reduceat(clusters.scatter, offsets[:-1]), mean.shape[1])
    df = np.add.reduceat(clusters.size, offsets[:-1]) - (1 - BETWEEN_SHARE) * counts
    return (inside + BETWEEN_SHARE * _scatter(clusters.mean, mean, offsets)) / df[:, None, None]


def _less_noise(spread: Floats, noise: Floats, units: Floats) -> Floats:
    """Take the sampling variances out of the effects' covariances, and keep these definite."""
    identity = np.eye(spread.shape[1])
    scale = units[:, :, None] * units[:, None]
    matrix = np.nan_to_num((spread - noise[:, None] * identity) / scale, posinf=0, neginf=0)
    floor = 0.1 * np.nan_to_num(noise / units**2).max(axis=1, keepdims=True)
    variances, axes = np.linalg.eigh(matrix)
    return (axes * np.fmax(variances, floor)[:, None]) @ axes.swapaxes(1, 2) * scale


def _start_level(
    group: GroupSlopes, number: int, target: Floats, units: Floats, covary: float, theta: Floats
) -> Weights:
    """Start the factors as in any model, and then all that is no indicator by least squares."""
    level = (group.model.within, group.model.between)[number - 1].ram
    names = (group.names.within, group.names.between)[number - 1]
    observed, cells = target.shape[1], level.cells
    rows = group.table.at(number).rows
    block = Table(tuple(r for r in rows if r.lhs not in group.names.slopes or r.op != "=~"))
    unset = cells[(cells["parameter"] >= 0) & _unset(theta)[cells["parameter"]]]
    factors = factors_of(block, names[:observed], number, level)
    target, units = np.ascontiguousarray(target), np.ascontiguousarray(units)
    start_level(level, factors, target, units, np.zeros(len(cells)), theta)
    scores, moments = _with_factors(ram.implied(level, np.nan_to_num(theta)), target, units)

    indicators = [names.index(name) for name in block.sides("=~", "rhs")]
    unset = unset[~np.isin(unset["a"], indicators)]
    leaves = _regress(unset[unset["kind"] == ram.PATH], moments, theta)
    rest = leaves @ moments @ leaves.swapaxes(1, 2)
    variances = np.fmax(diagonal(rest), LEAST_RESIDUAL * diagonal(moments))
    for kind, a, b, parameter, _ in unset.tolist():
        if kind == ram.COVARIANCE and b not in indicators:
            limit = np.sqrt(variances[:, a] * variances[:, b]) * (
                1 if max(a, b) < observed else 0.8
            )
            covariance = covary * rest[:, a, b].clip(-limit, limit)
            theta[:, parameter] = variances[:, a] if a == b else covariance
    return Weights(scores, leaves @ scores)


def _with_factors(implied: ram.Implied, target: Floats, units: Floats) -> tuple[Floats, Floats]:
    """Return the weights that estimate every variable, and the covariances of all variables."""
    observed = target.shape[1]
    loadings = (implied.total[:, :observed, observed:] / units[..., None]).swapaxes(1, 2)
    weights = loadings / units[:, None] / ((loadings**2).sum(axis=2, keepdims=True) + 1e-300)
    scores = np.concatenate([np.tile(np.eye(observed), (len(target), 1, 1)), weights], axis=1)
    moments = scores @ target @ scores.swapaxes(1, 2)
    latent = np.arange(observed, scores.shape[1])
    moments[:, latent] *= 0.9  # for the factors' variances are below those of their scores
    moments[:, :, latent] *= 0.9
    moments[:, latent, latent] = implied.covariance[:, latent, latent]
    return scores, moments


def _regress(paths: np.ndarray, moments: Floats, theta: Floats) -> Floats:
    """Start the `paths`, and return I - A for them."""
    leaves = np.tile(np.eye(moments.shape[1]), (len(moments), 1, 1))
    for outcome in np.unique(paths["a"]).tolist():
        own = paths[paths["a"] == outcome]
        among = moments[:, own["b"]][:, :, own["b"]]
        among += (1e-6 * diagonal(among) + 1e-300)[:, None] * np.eye(len(own))
        slopes = np.linalg.solve(among, moments[:, own["b"], outcome, None])[..., 0]
        theta[:, own["parameter"]] = slopes
        leaves[:, outcome, own["b"]] = -slopes
    return leaves


def _effects(
    group: GroupSlopes,
    items: tuple[str, ...],
    clusters: Clusters,
    weights: Weights,
    pooled: Floats,
    theta: Floats,
) -> list[Rough]:
    """Return each cluster's variables of level 2, but for the factors."""
    model, names, offsets = group.model, group.names, clusters.offsets
    first = [items.index(name) for name in names.within if name in items]
    counts, x = np.diff(offsets), model.within.covariates
    total = ram.implied(model.within.ram, np.nan_to_num(theta)).total[:, : len(first)]
    covariates, intercepts = clusters.mean[:, first[:x]], clusters.mean[:, first]
    for c in range(x):
        intercepts -= covariates[:, c, None] * total[:, :, c].repeat(counts, axis=0)
    per_row = _averages(1 / clusters.size[:, None], offsets)
    noise = per_row * quadratic(weights.residuals, pooled[:, None])
    picks = np.eye(len(items))[first]
    found = {n: Rough(clusters.mean[:, i], np.zeros(len(theta))) for i, n in enumerate(items)}
    for row in group.table.rows:
        if row.random:
            outcome, predictor = names.within.index(row.lhs), names.within.index(row.rhs)
            score = weights.scores[:, predictor]
            departure = _own_slopes(clusters, weights.residuals[:, outcome] @ picks, score @ picks)
            if predictor < x:
                effect = total[:, :, outcome].repeat(counts, axis=0)
                intercepts -= (departure * covariates[:, predictor])[:, None] * effect
            mean = theta[:, names.slopes.index(row.random) - len(names.slopes)].repeat(counts)
            found[row.random] = Rough(
                mean + departure, 0.3 * noise[:, outcome] / quadratic(score, pooled)
            )
    for i in range(x, len(first)):
        found[names.within[i]] = Rough(intercepts[:, i], 0.5 * noise[:, i])
    return [found[n] for n in names.between[: model.between.covariates + model.between.modelled]]


def _own_slopes(clusters: Clusters, outcome: Floats, predictor: Floats) -> Floats:
    """Return each cluster's slope of one weighted sum of the items on another, shrunk towards 0."""
    counts, sums = np.diff(clusters.offsets), []
    for weights in (outcome, predictor):
        outer = weights[:, :, None] * predictor[:, None]
        packed = pack(outer + outer.swapaxes(1, 2)) * copies(outer.shape[1]) / 2
        sums.append((clusters.scatter * packed.repeat(counts, axis=0)).sum(axis=1))
    typical = _averages(sums[1][:, None], clusters.offsets)[:, 0] + 1e-300
    return sums[0] / (sums[1] + SHRINKAGE * typical.repeat(counts))


def _start_means(group: GroupSlopes, means: Floats, units: Floats, theta: Floats) -> None:
    """Choose the intercepts that come nearest to the `means` of level 1's and level 2's variables.

    An item's mean stands among those of level 1, and is the sum of its parts.
    """
    within, between = group.model.within, group.model.between
    first = group.names.within[: within.covariates + within.modelled]
    second = group.names.between[: between.covariates + between.modelled]
    places = [first.index(n) if n in first else len(first) + i for i, n in enumerate(second)]
    unset, known = _unset(theta), np.nan_to_num(theta)
    gap, slopes = means.copy(), np.zeros((*means.shape, theta.shape[1]))
    for level, own in ((within, list(range(len(first)))), (between, places)):
        total, _, mean = ram.implied(level.ram, known)
        gap[:, own] -= mean[:, : len(own)]
        for kind, a, _, parameter, _ in level.ram.cells.tolist():
            if kind == ram.MEAN and parameter >= 0 and unset[parameter]:
                slopes[:, own, parameter] += total[:, : len(own), a]
    if len(free := np.flatnonzero(slopes.any(axis=(0, 1)))):
        theta[:, free] = least_squares(slopes[..., free], gap[..., None], units)[..., 0]
