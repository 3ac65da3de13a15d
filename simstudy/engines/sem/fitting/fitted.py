"""The fits of one structure to a batch by any estimator, and how each of them ended."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import FELL_BACK, Bools, Floats, Ints, Status, Texts, spread
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.objectives.objective import Objective
from simstudy.engines.sem.settings import ModelSettings, Search
from simstudy.models.lavaan import ram
from simstudy.models.lavaan.syntax.parameters import LEVELS
from simstudy.models.lavaan.syntax.values import Reflection, aligning_signs, reflections
from simstudy.numerics.linalg.blocks import Covariances, variances_of
from simstudy.numerics.optimise.endings import FAILURES, endings
from simstudy.numerics.optimise.query import End, Minimum

NOT_CONVERGED = "The model did not converge."
UNBOUNDED = (
    "The likelihood has no maximum: it rises without limit as W + n B turns singular for the "
    'largest clusters. With variances = "auto" such a fit is bounded.'
)
NO_MAXIMUM = FAILURES | {End.unbounded: UNBOUNDED}
SINGULAR = "The covariance matrix of the factors and residuals is on its bound: it is singular."


class Ending(NamedTuple):
    """How the search ended, for every data set."""

    found: Minimum
    theta: Floats  # whole, with the held rows
    status: Ints
    message: Texts
    warnings: Texts
    fell_back: Bools  # on bounds, for want of a free maximum, and ended on one


class Fitted:
    """R fits. What needs a maximum is NaN where a fit did not converge.

    The covariance of the free parameters is the optimiser's, unless a method replaces it.
    """

    samples: Sequence[Any]  # of each group

    def __init__(self, objective: Objective, settings: ModelSettings, ending: Ending) -> None:
        self.objective = objective
        self.structure = objective.structure
        self.settings = settings
        self.found, self.theta, self.status, self.message, self.warnings, self.fell_back = ending
        self.covariance = self.inverse_information()
        self.converged: Bools = self.found.end == End.minimum
        self.sets = np.flatnonzero(self.converged)

    def __len__(self) -> int:
        return len(self.status)

    def inverse_information(self) -> Covariances:
        """Return the optimiser's covariances, which `found` has as an arrow for many groups."""
        if blocks := self.objective.blocks:
            return blocks.completed(blocks.from_arrow(self.found.covariance))
        return self.found.covariance

    def spread(self, values: np.ndarray) -> Any:
        """Place what the converged fits have among all."""
        return spread(values, self.sets, len(self))

    @cached_property
    def errors(self) -> Floats:
        variances = self.variances()
        return np.sqrt(np.where(variances > 0, variances, np.nan))

    def variances(self) -> Floats:
        return variances_of(self.covariance)

    @cached_property
    def on_bound(self) -> Bools:
        """Where a maximum lies on a bound. Its status may be `inadmissible` all the same."""
        space = self.structure.space(self.settings.search.bounded)
        return self.converged & (space.on_bound(self.found.theta).any(axis=1) | self.fell_back)

    def covariance_with_held(self) -> Floats | None:
        """Return the free parameters' covariances with the held moments, if they have any."""
        return None

    def unbounded_covariance(self) -> Floats:
        """Return the covariance that the fits on a bound would have without it, and else NaN."""
        return np.full((len(self), self.structure.free, self.structure.free), np.nan)


@lru_cache(maxsize=256)
def factor_reflections(structure: Structure) -> list[Reflection]:
    restricted = structure.space(False).restricted
    found = reflections(structure.table, structure.numbers)
    return [own for own in found if not restricted[own.parameters].any()]


def factor_signs(structure: Structure, theta: Floats, truth: Mapping[str, float]) -> Floats:
    """Return the signs (R, free) that turn each factor to agree with the truth."""
    return aligning_signs(factor_reflections(structure), theta, truth)


def concluded(
    objective: Objective,
    sets: Ints,
    found: Minimum,
    search: Search,
    truth: Mapping[str, float],
    fell_back: Bools | bool = False,
    failures: Mapping[End, str] = NO_MAXIMUM,
) -> Ending:
    """Place the fits to `sets` among all data sets, turn their factors, and give them statuses."""
    count = len(objective.rows)
    bounded = np.zeros(count, bool)
    bounded[sets] = fell_back
    found = Minimum(*(spread(array, sets, count) for array in found))
    found.end[found.end == End.running] = End.infeasible  # those that were not fitted
    signs = factor_signs(objective.structure, found.theta, truth)
    if len(turned := np.flatnonzero((signs < 0).any(axis=1))):
        found.theta[turned] *= signs[turned]
        by_row, by_column = signs[turned], signs[turned, None]
        if blocks := objective.blocks:
            by_row = by_row[:, blocks.order]
            by_column = by_row[:, blocks.arrow.columns]
        found.covariance[turned] *= by_row[:, :, None] * by_column
    theta = objective.whole(np.arange(count), found.theta)
    status, message = classify(objective.structure, found, theta, search, bounded, failures)
    return Ending(found, theta, status, message, Texts.none(count).add(bounded, FELL_BACK), bounded)


@lru_cache(maxsize=256)
def _rows(structure: Structure) -> tuple[list[str], np.ndarray]:
    """Return each row's name, and whether it is a variance."""
    rows = structure.table.rows
    return [row.name for row in rows], np.array([row.is_variance for row in rows])


def classify(
    structure: Structure,
    found: Minimum,
    theta: Floats,
    search: Search,
    fell_back: Bools,
    failures: Mapping[End, str],
) -> tuple[Ints, Texts]:
    """`theta` is whole, with the held rows."""
    statuses = endings(found, structure.names, search.max_iterations, failures)
    converged, (names, is_variance) = (found.end == End.minimum)[:, None], _rows(structure)
    values, space = structure.values(theta), structure.space(search.bounded)

    held = np.zeros(values.shape, bool)
    on_bound = space.on_bound(found.theta)
    if fell_back.any():
        on_bound[fell_back] = structure.space(True).on_bound(found.theta[fell_back])
        statuses.mark(fell_back, Status.boundary, SINGULAR)
    held[:, structure.free_rows] = (on_bound & converged)[:, structure.numbers[structure.free_rows]]
    at_zero = (~held | (is_variance & (values == 0))).all(axis=1, keepdims=True)
    statuses.zero_variances(held & at_zero, names)
    statuses.blame(held & ~at_zero, Status.boundary, names, "On a bound: {}.")

    for label, levels in zip(structure.labels, structure.levels, strict=True):
        for level, (cells, size, _, _) in zip(LEVELS, levels, strict=False):
            if ((cells["kind"] == ram.COVARIANCE) & (cells["a"] != cells["b"])).any():
                improper = converged[:, 0] & ~ram.are_proper(cells, size, theta)
                where = f"At the {level} level, the" if structure.layout.levels > 1 else "The"
                statuses.mark(
                    improper,
                    Status.inadmissible,
                    f"{where} covariance matrix of the factors and residuals is not positive "
                    f"semidefinite{f' in the group {label}' if label else ''}.",
                )
    statuses.negative_variances(converged & is_variance & (values < 0), names)
    return statuses.status, statuses.message
