"""Scores for three levels of equal sizes, where the saturated model frees each stratum's V.

They are taken by the strata's matrices and the means, in coordinates whose expected information is
the identity. Derivation: docs/methods/sem.md, "Three levels".
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.packing import copies, pack, packed_products, triangle
from simstudy.engines.sem.observed.sites import ThreeLevelSample


class Stratum(NamedTuple):
    size: Floats  # (fits,), the weight of its highest level in V
    number: Floats  # (fits,), of its vectors
    variance: Floats  # (fits, pairs), the packed V of the items that vary in it
    rotation: Floats  # (fits, pairs, pairs), which takes a packed change of V to the coordinates


class Whitened(NamedTuple):
    strata: list[Stratum]
    mean: Floats  # (fits, p), mu
    of_means: Floats  # (fits, p, p), which takes a change of mu to the coordinates


def whitened(sample: ThreeLevelSample, moments: Moments, sets: Ints) -> Whitened:
    strata, variance = [], np.zeros_like(moments.within)
    for s, k in enumerate(sample.dimensions):
        size = np.maximum(sample.strata.size[3 * sets + s], 1)
        number = sample.strata.number[3 * sets + s]
        variance = variance + size[:, None, None] * moments.covariances[s]
        whiten = np.linalg.inv(np.linalg.cholesky(variance[:, :k, :k]))
        scale = np.sqrt(number[:, None, None] * copies(k)[:, None] / 2)
        rotation = scale * packed_products(whiten, whiten)
        strata.append(Stratum(size, number, pack(variance[:, :k, :k]), rotation))
    return Whitened(strata, moments.mean, np.sqrt(number * size)[:, None, None] * whiten)


def _scores(at: Whitened, scatters: Sequence[Floats], gaps: Floats, units: int) -> Floats:
    """Return the scores of `units` equal parts of each data set, (fits, units, coordinates)."""
    parts = []
    for own, scatter in zip(at.strata, scatters, strict=True):
        pairs = own.variance.shape[1]
        excess = scatter[..., :pairs] / np.maximum(own.number, 1)[:, None, None]
        parts.append((excess - own.variance[:, None] / units) @ own.rotation.swapaxes(1, 2))
    return np.concatenate([*parts, gaps / units @ at.of_means.swapaxes(1, 2)], axis=2)


def pooled_scores(sample: ThreeLevelSample, at: Whitened, sets: Ints) -> Floats:
    """Return each data set's whole score, (fits, 1, coordinates)."""
    scatters = [pack(sample.strata.scatter[3 * sets + s])[:, None] for s in range(3)]
    gaps = (sample.strata.centre[3 * sets + 2] - at.mean)[:, None]
    top = at.strata[2]
    scatters[2] += (top.number * top.size)[:, None, None] * _squares(gaps)
    return _scores(at, scatters, gaps, 1)


def site_scores(sample: ThreeLevelSample, at: Whitened, sets: Ints) -> Floats:
    """Return each site's score, for data sets that have the same number of them."""
    assert sample.sites is not None
    count = int(sample.site_count[sets[0]])
    sites = sample.sites.offsets[sets, None] + np.arange(count)
    within, between, means = (own[sites] for own in sample.site_strata)
    gaps = means - at.mean[:, None]
    top = at.strata[2].size[:, None, None] * _squares(gaps)
    return _scores(at, (within, between, top), gaps, count)


def whitened_slopes(at: Whitened, jacobian: Floats) -> Floats:
    """Return the derivatives of the coordinates, from those of the packed moments."""
    pairs = at.strata[2].variance.shape[1]
    parts, change = [], np.zeros_like(jacobian[..., :pairs])
    for s, own in enumerate(at.strata):
        change += own.size[:, None, None] * jacobian[..., s * pairs : (s + 1) * pairs]
        parts.append(change[..., : own.variance.shape[1]] @ own.rotation.swapaxes(1, 2))
    return np.concatenate([*parts, jacobian[..., 3 * pairs :] @ at.of_means.swapaxes(1, 2)], axis=2)


def _squares(vectors: Floats) -> Floats:
    rows, columns = triangle(vectors.shape[-1])
    return vectors[..., rows] * vectors[..., columns]
