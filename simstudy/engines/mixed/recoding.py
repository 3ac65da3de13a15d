"""Write a population's columns in terms of a model's, as x in terms of center(x) and 1."""

from contextlib import suppress

import numpy as np

from simstudy.core import Bools, Floats, InputError
from simstudy.engines.mixed.design import Design
from simstudy.engines.mixed.population import MixedPopulation
from simstudy.engines.mixed.structure import Column

DRAWS = 16  # of the predictors, which tell a constant from what depends on the sample
ROUNDING = 1e-10
Meaning = frozenset[tuple[object, ...]]  # of a column, whatever its order and spelling


def meaning(column: Column) -> Meaning:
    return frozenset(
        (atom.expression.steps, atom.is_statistic and atom.function, frozenset(atom.within), level)
        for atom, level in column
    )


def _regress(design: Design, targets: list[Column], basis: list[Column]) -> Floats:
    """Return the targets' coefficients (basis, targets); NaN unless exact and unique."""
    columns = np.array([design.column(column) for column in (*basis, *targets)]).T
    lengths = np.maximum(np.linalg.norm(columns, axis=0), 1e-300)
    x, y = np.hsplit(columns / lengths, [len(basis)])
    weights, _, rank, _ = np.linalg.lstsq(x, y)
    if rank < len(basis):
        raise InputError("the model's columns are collinear in this draw.")
    weights[:, np.linalg.norm(y - x @ weights, axis=0) > ROUNDING] = np.nan
    weights[np.abs(weights) < ROUNDING] = 0
    return weights * lengths[len(basis) :] / lengths[: len(basis), None]


class Recoding:
    """The columns that a population `needs`, as sums of a model's `own` in some draws."""

    def __init__(self, population: MixedPopulation, own: list[Column], needs: list[Column]) -> None:
        mine, theirs = list(map(meaning, own)), list(map(meaning, needs))
        same = np.array([[a == b for b in theirs] for a in mine]).reshape(len(own), len(needs))
        self.found: Bools = same.sum(axis=0) > 0
        self.weights: Floats = same[None].astype(float)  # (draws, own, needs)
        if self.found.all() or same.any(axis=1).all():
            return
        draws = []
        for seed in range(DRAWS):
            with suppress(InputError):  # the model cannot be fitted to this draw
                batch = population.lay_out([np.random.default_rng(seed)])[1]
                draws.append(np.where(self.found, same, _regress(Design(batch), needs, own)))
                if (np.isnan(draws[-1][0]) | self.found).all():
                    return
        if len(draws) >= DRAWS / 2:
            self.found = np.isfinite(np.sum(draws, axis=(0, 1)))
            self.weights = np.where(self.found, draws, 0)

    def coefficients(self, values: Floats) -> Floats:
        return _constant(self.weights @ values, np.abs(self.weights) @ np.abs(values))

    def covariance(self, matrix: Floats) -> Floats:
        weights, sizes = self.weights, np.abs(self.weights)
        return _constant(weights @ matrix @ weights.mT, sizes @ np.abs(matrix) @ sizes.mT)


def _constant(sums: Floats, gross: Floats) -> Floats:
    """Return what all draws agree on, or NaN. `gross` holds the sums of the terms' sizes."""
    noise = 10 * ROUNDING * gross[0]
    value = np.where(np.abs(sums[0]) < noise, 0, sums[0])
    return np.where(np.ptp(sums, axis=0) <= noise, value, np.nan)
