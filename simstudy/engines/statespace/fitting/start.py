"""Start values: a weighted sum of its indicators stands in for each factor, and the rest are
regressions on the lagged moments. Arrays have the axes (R, groups, ...)."""

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.statespace.model.scale import factor_units, in_units
from simstudy.engines.statespace.model.structure import Structure
from simstudy.models.lavaan.scaling import middle
from simstudy.models.timeseries.stationary_moments import Moments
from simstudy.models.timeseries.system import KINDS, PATH
from simstudy.numerics.linalg.principal_axis import SMALLEST, standardised_axis

CAUTIONS = (0.3, 0.6, 1.0, 10.0, 1000.0)  # to try in turn while a start is infeasible
CONGRUENT = 0.9
EM_STEPS = 3
Terms = list[tuple[int, int]]  # variables and their lags


def _any_tied(numbers: Ints) -> bool:
    """Say whether a later group shares one of the first group's parameters (groups, n)."""
    return bool((numbers[1:] == numbers[0])[:, numbers[0] >= 0].any())


def _mean_of_groups(array: Floats) -> Floats:
    """Average over axis 1 in an order that does not depend on the other axes."""
    return np.cumsum(array, axis=1)[:, -1:] / array.shape[1]


def tied_axis(
    covariance: Floats, loadings: Floats, residuals: Floats, tied_residuals: bool
) -> tuple[Floats, Floats]:
    """Take EM steps towards one factor's ML loadings, which all groups share, and residual
    variances. Each group has its own variance of the factor."""
    total = np.diagonal(covariance, axis1=-2, axis2=-1)
    least = SMALLEST * np.sqrt(_mean_of_groups(total))
    for _ in range(EM_STEPS):
        weights = np.ascontiguousarray(loadings / residuals)
        error = 1 / np.vecdot(weights, np.ascontiguousarray(loadings))[..., None]
        weights *= error  # of Bartlett's score, which has that error variance
        across = np.vecdot(covariance, weights[..., None, :])
        spread = np.maximum(np.vecdot(across, weights)[..., None], error / 0.7)
        # The factor's expected product with each item, and its expected square.
        across, square = (1 - error / spread) * across, spread - error
        loadings = _mean_of_groups(across / residuals) / _mean_of_groups(square / residuals)
        loadings = np.where(np.abs(loadings) < least, least, loadings)
        residuals = np.maximum(total - 2 * loadings * across + loadings**2 * square, 0.1 * total)
        residuals = _mean_of_groups(residuals) if tied_residuals else residuals
    return loadings, residuals


class Proxies:
    """The moments of the observed variables and of the factors' stand-ins."""

    def __init__(self, structure: Structure, moments: Moments, follow: int | None = None) -> None:
        self.follow, self.least_congruence = follow, np.ones(len(moments.mean))
        self.errors: dict[int, Floats] = {}  # where tied loadings would give noisy residuals
        self.structure, p = structure, len(structure.observed)
        names = (*structure.observed, *structure.loadings)
        self.place = {name: i for i, name in enumerate(names)}
        more = len(names) - p
        self.mean = np.pad(np.nan_to_num(moments.mean), [(0, 0), (0, 0), (0, more)])
        self.lagged = np.pad(moments.lagged, [*[(0, 0)] * 3, (0, more), (0, more)])
        variance, usual = moments.variance, _mean_of_groups(moments.variance)
        self.lagged[:, :, 0, range(p), range(p)] = np.where(
            variance > 0, variance, np.where(usual > 0, usual, 1.0)
        )
        for factor, own in structure.loadings.items():
            self._add(factor, own)

    def _add(self, factor: str, own: list[int]) -> None:
        structure, lagged, f = self.structure, self.lagged, self.place[factor]
        if not own:
            lagged[:, :, 0, f, f] = 1.0
            return
        numbers, fixed = structure.parameters[:2]
        indicators = [structure.rows[i].rhs for i in own]
        at = [self.place[name] for name in indicators]
        block = np.ascontiguousarray(lagged[:, :, 0, at][..., at])
        tied = _any_tied(numbers[:, own])
        loadings, residuals = standardised_axis(_mean_of_groups(block) if tied else block)
        if tied and self.follow is None:
            errors = numbers[:, [structure.index(name, "~~") for name in indicators]]
            loadings, residuals = tied_axis(block, loadings, residuals, _any_tied(errors))
            self.errors |= {i: residuals[..., k] for k, i in enumerate(at)}
        elif tied:
            loadings, residuals = self._own_axis(at, block, loadings, residuals)
        loadings = np.ascontiguousarray(loadings)
        weights = np.ascontiguousarray(loadings / residuals)
        weights = weights / np.vecdot(weights, loadings)[..., None]
        for axis in (lagged, lagged.mT):
            for k, i in enumerate(at):
                axis[..., f, :] += weights[:, :, None, k, None] * axis[..., i, :]
        error = np.vecdot(weights**2, np.ascontiguousarray(residuals))
        now = lagged[:, :, 0]
        now[..., f, f] = np.maximum(now[..., f, f] - error, 0.3 * now[..., f, f])
        now[..., f, at] = now[..., at, f] = loadings * now[..., f, f, None]
        for k, (name, i) in enumerate(zip(indicators, at, strict=True)):
            # The factor's mean makes up what a fixed or tied intercept does not.
            c = structure.index(name, "~1")
            mean = self.mean[..., i]
            origin = np.where(numbers[:, c] == numbers[0, c], mean[:, :1], mean)
            origin = np.where(numbers[:, c] < 0, fixed[:, c], origin)
            self.mean[..., f] += weights[..., k] * (mean - origin)

    def _own_axis(
        self, at: list[int], block: Floats, loadings: Floats, residuals: Floats
    ) -> tuple[Floats, Floats]:
        """Return the axis of the subject with rank `follow` in likeness to the pooled one."""
        own, own_residuals = standardised_axis(block)
        self.errors |= {i: own_residuals[..., k] for k, i in enumerate(at)}
        sd = np.sqrt(loadings**2 + residuals)
        a, b = np.ascontiguousarray(own / sd), np.ascontiguousarray(loadings / sd)
        congruence = np.abs(np.vecdot(a, b)) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))
        self.least_congruence = np.minimum(self.least_congruence, congruence.min(axis=1))
        pick = np.arange(len(own)), congruence.argsort(axis=1)[:, self.follow]
        return own[pick][:, None], own_residuals[pick][:, None]

    def covariances(self, first: Terms, second: Terms) -> Floats:
        out = np.empty((*self.mean.shape[:2], len(first), len(second)))
        for i, (a, early) in enumerate(first):
            for j, (b, late) in enumerate(second):
                pair = (a, b) if late >= early else (b, a)
                out[..., i, j] = self.lagged[:, :, abs(late - early), *pair]
        return out


def subjects_disagree(structure: Structure, moments: Moments) -> Bools:
    """Say where tied loadings may have several maxima, each of which suits other subjects."""
    numbers = structure.parameters.numbers
    if not any(_any_tied(numbers[:, own]) for own in structure.loadings.values()):
        return np.zeros(len(moments.mean), bool)
    return Proxies(structure, moments, 0).least_congruence < CONGRUENT


def start_values(
    structure: Structure, moments: Moments, caution: float = 0.0, follow: int | None = None
) -> Floats:
    """Return theta (R, q). `caution` shrinks lags and covariances, from 1 on to nothing, and past 1
    it inflates the variances."""
    proxies = Proxies(structure, moments, follow)
    rows = structure.rows
    trust = max(1 - caution, 0.0)
    numbers, fixed = structure.parameters[:2]
    place, values = proxies.place, np.zeros((*moments.mean.shape[:2], len(rows)))
    paths: dict[str, list[int]] = {name: [] for name in place}
    for i, row in enumerate(rows):
        if KINDS[row.op] == PATH:
            paths[row.ends[0]].append(i)

    residuals: dict[str, tuple[Terms, Floats]] = {}
    effects = np.zeros((*values.shape[:2], len(place), len(place)))
    for name, own in paths.items():
        terms = [(place[name], 0), *((place[rows[i].ends[1]], rows[i].lag) for i in own)]
        gram = proxies.covariances(terms, terms)
        present = (numbers[:, own] >= 0) | (fixed[:, own] != 0)
        slopes = _regression(gram, present)
        values[..., own] = slopes = slopes * [trust if rows[i].lag else 1.0 for i in own]
        for k, (source, _) in enumerate(terms[1:]):
            effects[..., place[name], source] += slopes[..., k]
        weights = np.concatenate([np.ones((*values.shape[:2], 1)), -slopes], axis=-1)
        residuals[name] = terms, weights
        left = proxies.errors.get(place[name], _form(weights, gram, weights))
        values[..., structure.index(name, "~~")] = np.maximum(left, 0.1 * gram[..., 0, 0])

    indicators = {row.rhs for row in rows if row.op == "=~"}
    for i, row in enumerate(rows):
        if row.op == "~~" and not row.is_variance and not indicators & {row.lhs, row.rhs}:
            (first, a), (second, b) = residuals[row.lhs], residuals[row.rhs]
            left, right = (values[..., structure.index(name, "~~")] for name in row.ends)
            most = 0.8 * np.sqrt(left * right)
            values[..., i] = trust * _form(a, proxies.covariances(first, second), b).clip(
                -most, most
            )
    _set_intercepts(proxies, effects, values)

    units = factor_units(structure, values, dict.fromkeys(structure.observed, 1.0), middle)
    theta = structure.theta(
        in_units(structure, values, {name: np.nan_to_num(u, nan=1.0) for name, u in units.items()})
    )
    theta[:, structure.variances] *= max(caution, 1.0)
    for k, row in zip(structure.numbers.tolist(), structure.table.rows, strict=True):
        if k >= 0 and row.start is not None:
            theta[:, k] = row.start
    return theta


def _regression(gram: Floats, present: Bools) -> Floats:
    """Regress the first variable on the others that are `present`; several with a ridge."""
    eye, target = np.eye(present.shape[1]), gram[..., 1:, :1] * present[..., None]
    if len(eye) < 2:
        return target[..., 0] / gram[..., 1:, -1]
    both = np.maximum(present[:, :, None] & present[:, None], eye)
    square = gram[..., 1:, 1:] * (1 + 0.03 * eye) * both
    return np.asarray(np.linalg.solve(square, target)[..., 0], float)


def _form(left: Floats, matrix: Floats, right: Floats) -> Floats:
    terms = left[..., :, None] * matrix * right[..., None, :]
    return np.cumsum(terms.reshape(*terms.shape[:2], -1), axis=-1)[..., -1]


def _set_intercepts(proxies: Proxies, effects: Floats, values: Floats) -> None:
    """Write the intercepts that give the means. A factor's fixed intercept sets its mean."""
    structure, p = proxies.structure, len(proxies.structure.observed)
    places = [structure.index(name, "~1") for name in proxies.place]
    follows, mean = structure.parameters.numbers[:, places[p:]] < 0, proxies.mean[..., None].copy()
    pull = effects[..., p:, :] * follows[..., None]
    # A little shrinkage keeps a process with a unit root solvable.
    square = np.eye(len(places) - p) - 0.999 * pull[..., p:]
    given = np.where(follows[..., None], pull[..., :p] @ mean[..., :p, :], mean[..., p:, :])
    mean[..., p:, :] = np.linalg.solve(square, given)
    values[..., places] = (mean - effects @ mean)[..., 0]
