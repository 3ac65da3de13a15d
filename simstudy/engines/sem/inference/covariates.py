"""The sampling error of the covariates' moments, which every estimator holds at the sample's.

Standardised values and shares depend on those moments, so all their intervals take it from here.
Derivation: docs/methods/sem.md, "Sampled covariates".
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.fitting.fitted import Fitted
from simstudy.engines.sem.model.packing import pack, square, triangle
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.observed.classes import Clusters, reduce
from simstudy.numerics.linalg.batched import diagonal, inverse
from simstudy.numerics.statistics import slopes_of
from simstudy.sampling.normal import semidefinite_root


class Predictors(NamedTuple):
    """The covariates of one group and level, and after them the latent predictors beside them."""

    group: int
    level: int
    items: list[int]  # the covariates' places
    cells: Ints  # (predictors, predictors), their covariances' places in theta
    means: Ints  # those of their means, or -1 for one that a higher level has
    steps: slice  # among all sampled moments

    @property
    def sampled(self) -> Ints:
        """The covariates' packed covariances in theta, and their means if a predictor follows."""
        k = len(self.items)
        return np.r_[pack(self.cells[:k, :k]), self.means[: k * (len(self.means) > k)]]


@lru_cache(maxsize=256)
def _predictors(structure: Structure) -> list[Predictors]:
    layout, found, first = structure.layout, [], 0
    place = {}
    for row, k in zip(structure.table.rows, structure.numbers.tolist(), strict=True):
        if row.op in ("~~", "~1"):
            place[row.group, row.level, frozenset([row.lhs, row.rhs])] = k
    for (g, label), level in product(enumerate(structure.labels), layout.numbers):
        if given := layout.covariates[level - 1]:
            names = list(dict.fromkeys(given + structure.predictors[g][level - 1]))
            cells = [[place[label, level, frozenset([a, b])] for b in names] for a in names]
            means = [
                place[label, level, frozenset([name, ""])] if level == layout.highest(name) else -1
                for name in names
            ]
            items = layout.conditioned[level - 1]
            own = Predictors(g, level, items, np.array(cells), np.array(means), slice(0))
            found.append(own._replace(steps=slice(first, first + len(own.sampled))))
            first += len(own.sampled)
    return found


def _has_clusters(sample: Any) -> bool:
    return sample.source is None or len(sample.source.bounds) > len(sample.source.offsets)


def _clusters(sample: Any, items: list[int]) -> Clusters:
    """Return some items' statistics in each cluster, or without clusters in each row."""
    if (rows := sample.source) is None:
        pairs = pack(square(len(sample.layout.items))[np.ix_(items, items)])
        whole: Clusters = sample.clusters
        return whole._replace(mean=whole.mean[:, items], scatter=whole.scatter[:, pairs])
    bounds = rows.bounds if _has_clusters(sample) else np.arange(rows.offsets[-1] + 1)
    return reduce(rows.values, rows.columns[items], bounds, rows.offsets)


def _influence(sample: Any, own: Predictors) -> tuple[Floats, Ints]:
    """Return what each independent unit adds to the sampled moments, and the data sets' bounds."""
    offsets, size, mean, scatter = _clusters(sample, own.items)
    counts = np.diff(offsets)
    weight = size if own.level == 1 else np.ones(len(size))
    if own.level == 3:
        members = np.diff(sample.sites.bounds)
        weight /= members.repeat(members)
    total = np.add.reduceat(weight, offsets[:-1]).repeat(counts)[:, None]
    share = weight[:, None] / total

    def summed(values: Floats) -> Floats:
        return np.add.reduceat(values, offsets[:-1]).repeat(counts, axis=0)

    deviation = mean - summed(share * mean)
    first, second = triangle(len(own.items))
    products = share * deviation[:, first] * deviation[:, second] + scatter / total
    influence = np.hstack([products - share * summed(products), share * deviation])
    influence = influence[:, : len(own.sampled)]
    if sample.layout.levels == 3:
        return np.add.reduceat(influence, sample.sites.bounds[:-1]), sample.sites.offsets
    if sample.layout.levels == 1 and _has_clusters(sample):  # as the sandwich has it
        influence *= np.sqrt(counts / np.maximum(counts - 1, 1)).repeat(counts)[:, None]
    return influence, offsets


class SampledCovariates:
    """The error of R fits' covariates. A `step` is a change in each of the moments at `places`."""

    def __init__(self, fit: Fitted) -> None:
        self.theta = fit.theta
        self.predictors = _predictors(fit.structure)
        self.places = np.concatenate([own.sampled for own in self.predictors])
        self.covariance = np.zeros((len(fit), len(self.places), len(self.places)))
        for g, sample in enumerate(fit.samples):
            levels = [own for own in self.predictors if own.group == g]
            parts, bounds = zip(*(_influence(sample, own) for own in levels), strict=True)
            influence = np.hstack(parts)
            block = slice(levels[0].steps.start, levels[-1].steps.stop)
            for r, (first, last) in enumerate(pairwise(bounds[0].tolist())):
                self.covariance[r, block, block] = influence[first:last].T @ influence[first:last]
        across = fit.covariance_with_held()
        self.across = None if across is None else across[..., self.places - fit.structure.free]

    @classmethod
    def of(cls, fit: Fitted) -> "SampledCovariates | None":
        return cls(fit) if any(fit.structure.layout.covariates) else None

    def moved(self, theta: Floats, steps: Floats) -> Floats:
        """Return theta after `steps`, with the same law of everything given the covariates.

        A step D takes the covariances S to (S + D / 2) S^-1 (S + D / 2), so that no draw of it
        makes a variance negative.
        """
        theta = theta.copy()
        for own in self.predictors:
            k, pairs = len(own.items), square(len(own.items))
            step, covariances = steps[:, own.steps], theta[:, own.cells]
            known = np.isfinite(covariances).all(axis=(1, 2), keepdims=True)
            precision = inverse(np.where(known, covariances[:, :k, :k], np.eye(k)))
            slopes = covariances[:, :, :k] @ precision
            change = step[:, pairs] + step[:, pairs] @ precision @ step[:, pairs] / 4
            theta[:, own.cells] += slopes @ change @ slopes.mT
            if len(own.means) > k:
                here = own.means >= 0
                theta[:, own.means[here]] += (slopes[:, here] @ step[:, -k:, None])[..., 0]
        return theta

    def drawn(self, r: int, theta: Floats, rng: np.random.Generator) -> Floats:
        """Give each of one data set's posterior draws its own moments of the covariates."""
        noise = rng.standard_normal((len(theta), len(self.places)))
        return self.moved(theta, noise @ semidefinite_root(self.covariance[r]).T)

    def after(self, covariance: Floats, places: Ints) -> Floats:
        """Extend the `covariance` of the free parameters at `places` by the steps."""
        across = np.zeros((len(covariance), len(places), len(self.places)))
        if self.across is not None:
            across = self.across[:, places]
        return np.block([[covariance, across], [across.mT, self.covariance]])

    def widened(self, function: Callable[[Floats], Floats], errors: Floats) -> Floats:
        """Add to the `errors` of a function of theta, which take the moments as known."""
        theta, sds = self.theta, np.sqrt(diagonal(self.covariance))
        unit = np.where(sds > 0, sds, 1.0)
        still, every = np.zeros(unit.shape), list(range(len(self.places)))
        slopes = slopes_of(lambda steps: function(self.moved(theta, steps)), still, unit, every)
        further = slopes @ self.covariance
        if self.across is not None:  # the slopes along its columns are the covariances with steps
            held = theta.shape[1] - self.across.shape[1]
            across = np.pad(self.across, [(0, 0), (0, held), (0, 0)])
            further += 2 * slopes_of(
                lambda by: function(theta + (across @ by[..., None])[..., 0]),
                still,
                1 / unit,
                every,
            )
        squared = errors**2 + np.nan_to_num((further * slopes).sum(axis=2))
        return np.sqrt(np.where((errors > 0) & (squared > 0), squared, errors**2))
