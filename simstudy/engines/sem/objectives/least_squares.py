"""Diagonally weighted least squares: F = sum of w (s - sigma(theta))^2 over all groups.

A threshold that is a parameter of its own fits its statistic exactly, whatever the rest is. The
search leaves out both, so its cost does not grow with the number of categories.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.ordinal import OrdinalStructure
from simstudy.engines.sem.objectives.implied_statistics import ImpliedStatistics
from simstudy.engines.sem.objectives.objective import Objective
from simstudy.models.lavaan.constraints import Space
from simstudy.numerics.linalg.sparse_rows import symmetric_product
from simstudy.numerics.optimise.query import Query


class Reduction(NamedTuple):
    """A structure's parameters and statistics, without the thresholds that match each other."""

    searched: Ints  # places in theta
    matched: list[Ints]  # each group's statistics that have a parameter of their own
    active: list[Ints]  # the others
    in_search: list[ImpliedStatistics]  # of the active ones
    in_full: list[ImpliedStatistics]  # of all, by the searched parameters


@lru_cache(maxsize=256)
def reduction_of(structure: OrdinalStructure) -> Reduction:
    numbers = structure.threshold_numbers
    uses = np.bincount(structure.numbers[structure.free_rows], minlength=structure.free)
    alone = np.zeros(structure.free + 1, bool)  # the last is for fixed rows
    alone[numbers] = True
    alone &= np.r_[(uses == 1) & ~structure.space(False).restricted, False]
    alone &= not alone[:-1].all()  # a search needs a parameter
    searched = np.flatnonzero(~alone[:-1])
    every = np.arange(len(structure.statistics.names))
    matched = [np.flatnonzero(own) for own in alone[numbers]]
    active = [np.setdiff1d(every, own) for own in matched]
    return Reduction(
        searched,
        matched,
        active,
        [ImpliedStatistics(structure, g, own, searched) for g, own in enumerate(active)],
        [ImpliedStatistics(structure, g, every, searched) for g in range(len(active))],
    )


class LeastSquares(Objective):
    """Its queries are about the searched parameters.

    `values` and `weights` are each group's, (R, statistics). A NaN has the weight 0.
    """

    structure: OrdinalStructure

    def __init__(
        self,
        structure: OrdinalStructure,
        values: Sequence[Floats],
        weights: Sequence[Floats],
        rows: Floats,
        covariates: Sequence[Moments] = (),
    ) -> None:
        self.structure = structure
        self.rows = rows
        self.usable = np.ones(len(rows), bool)
        self.constants = np.zeros((len(rows), len(structure.held)))
        if covariates:
            places = structure.numbers[structure.covariate_rows] - structure.free
            self.constants[:, places] = structure.read_moments(structure.covariate_rows, covariates)
        self.reduction = reduction_of(structure)
        self.values = values
        self.weights = weights
        self._active = [
            (np.nan_to_num(own.take(active, axis=1)), weight.take(active, axis=1))
            for own, weight, active in zip(values, weights, self.reduction.active, strict=True)
        ]
        # A threshold whose categories no group has is no parameter of that data set's model.
        self.idle: Bools = np.zeros((len(values[0]), structure.free + 1), bool)
        self.idle[:, structure.threshold_numbers] = True
        others = [i for i in structure.free_rows if structure.table.rows[i].op != "|"]
        self.idle[:, structure.numbers[others]] = False
        for own, numbers in zip(values, structure.threshold_numbers, strict=True):
            sets, places = np.nonzero(~np.isnan(own[:, : len(numbers)]))
            self.idle[sets, numbers[places]] = False
        self.idle = self.idle[:, :-1] & ~structure.space(False).restricted

    def space(self, bounded: bool) -> Space:
        """Return that of the searched parameters. No equality or bound has any of the others."""
        space, searched = self.structure.space(bounded), self.reduction.searched
        own = np.isin(space.kept, searched)
        return Space(
            space.lower[searched],
            space.upper[searched],
            np.searchsorted(searched, space.kept[own]),
            space.origin[searched],
            None if space.basis is None else space.basis[np.ix_(searched, own)],
        )

    def whole(self, sets: Ints, free: Floats) -> Floats:
        return self.structure.completed(super().whole(sets, free))

    def _given(self, searched: Floats) -> Floats:
        """Return theta, given the covariates, with the matched thresholds at 0."""
        structure = self.structure
        free = np.zeros((len(searched), structure.free))
        free[:, self.reduction.searched] = searched
        return structure.given_covariates(free)

    def answer(self, sets: Ints, query: Query) -> None:
        fits = query.active
        own = sets[fits]
        theta = self._given(query.point[fits])
        exact = query.exact[fits]
        value = np.zeros(len(fits))
        gradient = np.zeros((len(fits), query.point.shape[1]))
        hessian = np.zeros((*gradient.shape, gradient.shape[1]))
        for implied, (values, weights) in zip(self.reduction.in_search, self._active, strict=True):
            point = implied.at(theta)
            slopes = implied.slopes(point)
            jacobian = np.ascontiguousarray(slopes.jacobian)
            residuals = point.values - values[own]
            pulls = 2 * weights[own] * residuals
            value += (pulls * residuals).sum(axis=1) / 2
            gradient += (jacobian @ pulls[..., None])[..., 0]
            hessian += symmetric_product(jacobian, 2 * weights[own], jacobian)
            if exact.any():
                hessian += implied.curvature(point, slopes, pulls * exact[:, None])
        chosen, idle = np.nonzero(self.idle[own][:, self.reduction.searched])
        hessian[chosen, idle, idle] = 1.0
        query.value[fits] = np.where(np.isfinite(hessian).all(axis=(1, 2)), value, np.nan)
        query.gradient[fits] = gradient
        query.hessian[fits] = hessian

    def solved(self, sets: Ints, searched: Floats) -> Floats:
        """Return all free parameters, with the matched thresholds at the values that fit."""
        theta = self._given(searched)
        for g, (implied, matched) in enumerate(
            zip(self.reduction.in_full, self.reduction.matched, strict=True)
        ):
            point = implied.at(theta)
            gaps = ((self.values[g][sets] - point.values) / point.factors)[:, matched]
            theta[:, self.structure.threshold_numbers[g, matched]] = np.nan_to_num(gaps)
        return theta[:, : self.structure.free]
