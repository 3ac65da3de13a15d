"""MLM and MLMV: the errors and tests of an ML fit, from the rows' own fourth moments.

In the basis that whitens the fitted covariances, the normal-theory weights are diagonal: N for a
mean or covariance, and N / 2 for a variance. Derivation: docs/methods/ordinal.md, "MLM and MLMV".
"""

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.fitting.fitted import Ending
from simstudy.engines.sem.fitting.normal_fit import NormalFit
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.model.jacobian import jacobians
from simstudy.engines.sem.model.packing import copies, pack, triangle, unpack
from simstudy.engines.sem.objectives.sandwich import (
    Sandwich,
    Traces,
    Weighted,
    difference_traces,
    weighted_traces,
    within_equalities,
)
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.settings import ModelSettings


def _whitening(covariances: Floats) -> Floats:
    return np.linalg.inv(np.linalg.cholesky(covariances))


def _moment_covariances(sample: Sample, sets: Ints, whiten: Floats) -> Floats:
    """Return V of the whitened covariances and means. What the covariates fix does not vary."""
    assert sample.source is not None
    values, columns, offsets = sample.source[:3]
    first, second = triangle(len(columns))
    covariates = sample.layout.conditioned[0]
    size = len(first) + len(columns)
    out = np.empty((len(sets), size, size))
    for i, r in enumerate(sets.tolist()):
        rows = values[columns, offsets[r] : offsets[r + 1]]
        rows = rows - rows.mean(axis=1, keepdims=True)
        white = whiten[i] @ rows
        moments = np.vstack([white[first] * white[second], white])
        if covariates:
            fixed = np.linalg.lstsq(rows[covariates].T, white.T)[0].T @ rows[covariates]
            moments -= np.vstack([fixed[first] * fixed[second], fixed])
        moments -= moments.mean(axis=1, keepdims=True)
        out[i] = moments @ moments.T / rows.shape[1] ** 2
    return out


def _weights(sample: Sample, sets: Ints) -> Floats:
    p = len(sample.layout.items)
    return sample.rows[sets, None] * np.r_[copies(p) / 2, np.ones(p)]


def _jacobian(fit: NormalFit, sets: Ints, group: int, whiten: Floats) -> Floats:
    """Return D' of one group's whitened moments."""
    structure = fit.structure
    p = len(structure.items)
    pairs = p * (p + 1) // 2
    model = structure.models[group]
    slopes = jacobians(model, structure.implied(fit.theta[sets])[group])
    turned = whiten.swapaxes(1, 2)
    out = np.zeros((len(sets), structure.free, pairs + p))
    of_covariances = whiten[:, None] @ unpack(slopes[..., :pairs], p) @ turned[:, None]
    out[:, model.places, :pairs] = pack(of_covariances)
    out[:, model.places, pairs:] = slopes[..., -p:] @ turned
    return out


def _groups(fit: NormalFit, sets: Ints) -> list[Weighted]:
    groups = []
    for g, (sample, moments) in enumerate(zip(fit.samples, fit.moments, strict=True)):
        whiten = _whitening(moments.within[sets])
        covariance = _moment_covariances(sample, sets, whiten)
        groups.append(Weighted(_jacobian(fit, sets, g, whiten), _weights(sample, sets), covariance))
    return groups


class CorrectedFit(NormalFit):
    """A normal fit whose covariance is the sandwich of the rows' fourth moments."""

    def __init__(self, problem: Problem, settings: ModelSettings, ending: Ending) -> None:
        super().__init__(problem, settings, ending)
        space = self.structure.space(settings.search.bounded)
        free = self.theta[self.sets, : self.structure.free]
        self._parts = parts = Sandwich(_groups(self, self.sets), space, free, sparse=False)
        self.traces = Traces(*map(self.spread, parts.traces))
        self.covariance = self.spread(parts.bread @ parts.meat @ parts.bread)

    def unbounded_covariance(self) -> Floats:
        return self.spread(self._parts.free_bread @ self._parts.meat @ self._parts.free_bread)


def baseline_traces(fit: NormalFit) -> Traces:
    """The baseline model fits all but the covariances that an outcome has."""
    weights, covariances = [], []
    for sample in fit.samples:
        p = len(sample.layout.items)
        given = np.isin(np.arange(p), sample.layout.conditioned[0])
        free = np.eye(p, dtype=bool) | (given[:, None] & given)
        whiten = _whitening(sample.moments.within[fit.sets] * free)
        weights.append(_weights(sample, fit.sets) * np.r_[pack(~free), np.zeros(p)])
        covariances.append(_moment_covariances(sample, fit.sets, whiten))
    return Traces(*map(fit.spread, weighted_traces(weights, covariances)))


def traces_between(restricted: NormalFit, general: NormalFit) -> Traces:
    """As in lavaan, the directions are projected in the moments' own units."""
    sets = np.flatnonzero(restricted.converged & general.converged)
    unit = np.tile(np.eye(len(general.structure.items)), (len(sets), 1, 1))

    def slopes(fit: NormalFit) -> list[Floats]:
        labels, basis = fit.structure.labels, fit.structure.space(False).basis
        each = [_jacobian(fit, sets, labels.index(g), unit) for g in general.structure.labels]
        return each if basis is None else [basis.T @ own for own in each]

    groups = within_equalities(_groups(general, sets), general.structure.space(False))
    out = np.full((2, len(general)), np.nan)
    out[:, sets] = difference_traces(groups, slopes(restricted), slopes(general))
    return Traces(*out)
