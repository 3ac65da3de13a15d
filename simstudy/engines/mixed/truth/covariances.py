"""The covariance of two rows, as columns over pairs of rows that some parameters multiply.

It is linear in the variances and covariances, once the residuals' shape is given.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.truth.recoding import Side
from simstudy.models.formula.columns import Column
from simstudy.models.formula.numbering import subdivide_all

FEWEST_PAIRS, MOST_PAIRS = 2000, 50_000  # of rows, for each grouping


class Shape(NamedTuple):
    """What the residuals' covariance is not linear in."""

    columns: Sequence[Column] = ()  # of the log variance
    coefficients: Sequence[float] = ()
    rho: float = 0.0


def _pairs_of_rows(count: int, groupings: Sequence[Ints]) -> Ints:
    """Return (2, pairs): each row with itself, and with its neighbours in shuffled units."""
    stream, rows = np.random.default_rng(0), np.arange(count)
    kinds = [np.array([rows, rows])]
    for units in groupings:
        shuffles = max(FEWEST_PAIRS // len(rows), 2)
        turns = np.repeat(np.arange(shuffles), len(rows))
        order = np.argsort(turns * len(rows) + np.tile(units, shuffles) + stream.random(len(turns)))
        pairs = np.array([order[:-1], order[1:]]) % len(rows)
        kinds.append(pairs[:, units[pairs[0]] == units[pairs[1]]])
    few = [k if k.shape[1] <= MOST_PAIRS else stream.choice(k, MOST_PAIRS, axis=1) for k in kinds]
    return np.hstack(few)


def _kinds(columns: Iterable[np.ndarray], count: int) -> Ints:
    """Number the distinct rows of some columns."""
    kinds = np.zeros(count, np.int64)
    for column in columns:
        subdivide_all(kinds, np.array(column, float), np.array([0, count]))
    return kinds


def _products(columns: list[Floats], pairs: list[tuple[int, int]], rows: Ints) -> list[Floats]:
    first, second = rows
    return [
        columns[i][first] * columns[j][second] + (i != j) * columns[j][first] * columns[i][second]
        for i, j in pairs
    ]


class _Traits:
    """All that a model's covariances depend on, by row."""

    def __init__(self, side: Side, shape: Shape) -> None:
        self.structure = structure = side.structure
        self.rho = shape.rho
        residual = structure.residual
        self.units = {names: side.units(names) for names in structure.formula.unit_columns}
        self.slots = list(side.columns(structure.slots).T)
        self.visits = list(side.columns(residual.visits if residual.is_unstructured else ()).T)
        self.log_variance = side.columns(shape.columns) @ np.array(shape.coefficients)
        self.times = np.zeros(len(side.rows))
        if residual.correlation and shape.rho and not residual.is_unstructured:
            self.times = side.design.values(residual.correlation.time)[side.rows]

    @property
    def values(self) -> list[Floats]:
        return [*self.slots, *self.visits, self.log_variance, self.times]

    def together(self, rows: Ints) -> list[Bools]:
        return [own[rows[0]] == own[rows[1]] for own in self.units.values()]

    def columns(self, rows: Ints) -> Floats:
        structure = self.structure
        together = self.together(rows)
        products = zip(structure.pairs, _products(self.slots, structure.pairs, rows), strict=True)
        columns = [together[structure.owners[i]] * own for (i, _), own in products]
        return np.array([*columns, *self._residual_columns(rows)], float).T

    def _residual_columns(self, rows: Ints) -> list[Floats]:
        """Return one for each entry of the visits; or for the variance, and any autocovariance."""
        residual = self.structure.residual
        first, second = rows
        if residual.correlation:
            subjects = self.units[residual.correlation.subject]
            together = subjects[first] == subjects[second]
        if residual.is_unstructured:
            return [together * own for own in _products(self.visits, residual.entries, rows)]
        products = np.exp((self.log_variance[first] + self.log_variance[second]) / 2)
        if not (residual.correlation and self.rho):
            return [(first == second) * products]
        correlations = self.rho ** np.rint(np.abs(self.times[first] - self.times[second]))
        serial = together * (first != second) * products * correlations
        return [(first == second) * products, serial]


def covariance_columns(shapes: Sequence[Shape], *sides: Side) -> list[Floats]:
    """Return each model's (pairs of rows, parameters), those of the residuals last.

    Pairs that are alike in all models stand once, times the root of their number. That leaves all
    least squares as they are, and a trial with few visits has few such kinds.
    """
    models = [_Traits(side, shape) for side, shape in zip(sides, shapes, strict=True)]
    count = len(sides[0].rows)
    rows = _pairs_of_rows(count, [own for model in models for own in model.units.values()])
    alike = _kinds((column for model in models for column in model.values), count)
    together = (own for model in models for own in model.together(rows))
    kinds = _kinds([*alike[rows], rows[0] == rows[1], *together], rows.shape[1])
    numbers = np.bincount(kinds)
    examples = np.empty(len(numbers), np.int64)
    examples[kinds] = np.arange(len(kinds))
    return [model.columns(rows[:, examples]) * np.sqrt(numbers)[:, None] for model in models]


def is_semidefinite(structure: Structure, values: Floats) -> bool:
    """Say whether these coefficients of a model's covariance columns are possible."""
    slots = len(structure.slots)
    entries = structure.residual.entries or [(0, 0)]
    i, j = np.r_[structure.plan.pairs, slots + np.array(entries)].T
    matrix = np.zeros((i[-1] + 1, i[-1] + 1))
    matrix[i, j] = matrix[j, i] = values[: len(i)]
    sds = np.sqrt(np.abs(matrix.diagonal()))
    sds[sds == 0] = 1e-30
    return bool(np.linalg.eigvalsh(matrix / np.outer(sds, sds))[0] > -1e-7)
