"""The means and covariances of the persons who are kept, when explosive ones are drawn again.

Only the slopes on a loop decide who is kept. Their moments are integrals over the stationary
region, taken along rays from their mean: bisection finds where a ray crosses the region's edge, and
between crossings the integral is an incomplete gamma function. The other variables follow by their
regression on those slopes, which the selection leaves as it is (Pearson and Aitken's formulas).
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from simstudy.core import Bools, Floats
from simstudy.sampling.binary import Binary

SETS = 8  # of rays, whose disagreement measures the error
ROUND = 4096  # rays in all sets, for a state of two; a larger one has fewer at a time
WORK = 4_000_000  # rays times the cube of the state's size, at which they stop being added
RADII = 12  # at which a ray is tried before bisection
TAIL = 1e-9  # the probability beyond the last of them
ACCURACY = 1e-4  # in SDs. A smaller change counts as none, so that what symmetry keeps at 0 stays 0
ERRORS = 4.5  # and so does one within so many of its standard errors


class Moments(NamedTuple):
    mean: Floats
    covariance: Floats


def _directions(d: int, first: int, count: int) -> Floats:
    """Return the next unit vectors (sets, 2 count, d) of evenly spread sets, in opposite pairs.

    They come from the multiples of square roots of primes (Richtmyer), shifted for each set.
    """
    primes = (n for n in itertools.count(2) if all(n % k for k in range(2, math.isqrt(n) + 1)))
    steps = np.sqrt(list(itertools.islice(primes, d)))
    shifts = np.random.default_rng(0).random((SETS, 1, d))
    uniform = (shifts + np.arange(first, first + count)[:, None] * steps) % 1
    if d == 2:
        half = np.stack([f(np.pi * uniform[..., 0]) for f in (np.cos, np.sin)], axis=-1)
    else:
        half = special.ndtri(uniform)
        half /= np.linalg.norm(half, axis=-1, keepdims=True)
    return np.concatenate([half, -half], axis=1)


def _radial(rays: Floats, is_explosive: Callable[[Floats], Bools]) -> Floats:
    """Return E[r^k; explosive] along each ray (rays, d), for k = 0, 1, 2 and a chi radius r."""
    count, d = rays.shape
    radii = np.linspace(0, np.sqrt(special.chdtri(d, TAIL)), RADII)
    tried = np.array([is_explosive(radius * rays) for radius in radii])
    step, ray = np.nonzero(tried[1:] != tried[:-1])
    low, high, before = radii[step], radii[step + 1], tried[step, ray]
    for _ in range(max(30 // d, 7) if len(ray) else 0):
        middle = (low + high) / 2
        beyond = is_explosive(middle[:, None] * rays[ray]) == before
        low, high = np.where(beyond, middle, low), np.where(beyond, high, middle)
    integrals = []
    for k in range(3):
        tails = special.gammaincc((d + k) / 2, ((low + high) / 2) ** 2 / 2)
        share = tried[0] + np.bincount(ray, np.where(before, -tails, tails), count)
        integrals.append(share * 2 ** (k / 2) * special.poch(d / 2, k / 2))
    return np.array(integrals)


def _error(estimates: Floats) -> Floats:
    return estimates.std(axis=0, ddof=1) / np.sqrt(len(estimates))


def _explosive_moments(root: Floats, is_explosive: Callable[[Floats], Bools], state: int) -> Floats:
    """Return each set's E[(1, s)(1, s)'; explosive] for s = root z, with standard normal z."""
    d = root.shape[1]
    count = 1 if d == 1 else max(4 * ROUND // max(state, 2) ** 2 // (2 * SETS), 8)
    total, done = np.zeros((SETS, len(root) + 1, len(root) + 1)), 0
    while True:
        rays = _directions(d, done, count)
        radial = _radial(rays.reshape(-1, d), lambda z: is_explosive(z @ root.T))
        mass, first, second = radial.reshape(3, SETS, -1, 1)
        rays = rays @ root.T
        total[:, :1, 0] += mass.sum(axis=1)
        total[:, 1:, 0] += (first * rays).sum(axis=1)
        total[:, 1:, 1:] += (second * rays).mT @ rays
        done += count
        if _error(total / (2 * done)).max() < ACCURACY / 3 or 2 * SETS * done * state**3 > WORK:
            return total / (2 * done)


def _beyond_error(changes: Floats) -> Floats:
    """Return the mean over the sets of rays, or 0 where the integration cannot tell it from 0."""
    change = changes.mean(axis=0)
    return np.where(np.abs(change) > np.maximum(ERRORS * _error(changes), ACCURACY), change, 0.0)


def kept_moments(
    stated: Moments, slopes: list[int], is_explosive: Callable[[Floats], Bools], state: int
) -> tuple[float, Moments]:
    """Return the explosive share and the others' moments, which are `stated` if nothing moves.

    `is_explosive` takes persons' values (persons, slopes) of the variables `slopes`, which vary.
    """
    if not slopes:
        return float(is_explosive(np.empty((1, 0)))[0]), stated
    sd = np.sqrt(stated.covariance.diagonal()[slopes])
    correlation = stated.covariance[np.ix_(slopes, slopes)] / np.outer(sd, sd)
    sizes, axes = np.linalg.eigh(correlation)
    root = axes[:, sizes > 1e-10] * np.sqrt(sizes[sizes > 1e-10])
    lost = _explosive_moments(root, lambda s: is_explosive(stated.mean[slopes] + s * sd), state)
    mass, kept = lost[:, 0, 0], 1 - lost[:, :1, 0]
    if not kept.all():
        return float(mass.mean()), stated
    mean = -lost[:, 1:, 0] / kept
    squares = (correlation - lost[:, 1:, 1:]) / kept[..., None]
    shift = _beyond_error(mean)
    spread = _beyond_error(squares - mean[:, None] * mean[..., None] - correlation)
    if not (shift.any() or spread.any()):
        return float(mass.mean()), stated
    weights = stated.covariance[:, slopes] / sd @ np.linalg.pinv(correlation, 1e-10)
    moved = Moments(stated.mean + weights @ shift, stated.covariance + weights @ spread @ weights.T)
    return float(mass.mean()), moved


def mixed_moments(
    stated: Moments,
    binary: Binary,
    slopes: list[int],
    is_explosive: Callable[[Floats], Bools],
    state: int,
) -> tuple[float, Moments]:
    """Do as `kept_moments` where binary covariates move the slopes, which are normal given them."""
    covariance = stated.covariance - binary.slopes @ stated.covariance[binary.places]
    # A slope that they determine keeps a trace of variance, so that it has a direction.
    covariance[slopes, slopes] += 1e-12 * stated.covariance[slopes, slopes]
    weights, parts = [], []
    for chance, pattern in zip(binary.chances, binary.patterns.T, strict=True):
        if chance > 0:
            mean = stated.mean + binary.slopes @ (pattern - stated.mean[binary.places])
            lost, kept = kept_moments(Moments(mean, covariance), slopes, is_explosive, state)
            weights.append(chance * (1 - lost))
            parts.append(kept)
    share = max(1 - sum(weights), 0.0)
    if not ACCURACY / 10 < share < 1:
        return share, stated
    means, covariances = (np.array(own) for own in zip(*parts, strict=True))
    between = np.cov(means.T, aweights=weights, ddof=0)
    within = np.average(covariances, axis=0, weights=weights)
    return share, Moments(np.average(means, axis=0, weights=weights), within + between)
