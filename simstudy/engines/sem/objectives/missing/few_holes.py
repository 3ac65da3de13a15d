"""The density of data with few missing values: that of imputed statistics, made exact.

No matrix over the moments is factored. Derivation: docs/methods/sem.md, "Few holes".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.directions import Model
from simstudy.engines.sem.model.jacobian import blank_vectors, fill_jacobian
from simstudy.engines.sem.model.moments import Levels
from simstudy.engines.sem.objectives.densities import Incomplete, Scores
from simstudy.engines.sem.objectives.missing.curvature import (
    Curvature,
    Packing,
    packing_of,
    solve,
    times,
)
from simstudy.engines.sem.objectives.missing.expansion import (
    class_gradients,
    expansion_at,
    gradient_of,
)
from simstudy.engines.sem.objectives.missing.fiml import DOOMED
from simstudy.engines.sem.objectives.missing.imputation import Imputed, imputed
from simstudy.engines.sem.objectives.missing.lost_information import take_lost
from simstudy.engines.sem.objectives.missing.unit_gradients import (
    fill_gram,
    unit_gradients,
    units_of,
)
from simstudy.engines.sem.objectives.normal import BEGUN, evaluate
from simstudy.engines.sem.observed.classes import Clusters
from simstudy.engines.sem.observed.holes import has_pole
from simstudy.models.lavaan import ram
from simstudy.numerics.compiled import compact_kernel, helper, helper_in_place
from simstudy.numerics.linalg.batched import inverse, trace_of
from simstudy.numerics.optimise.query import Query
from simstudy.numerics.simd import lanes, padded
from simstudy.numerics.simd.lanes import WIDTH

NO_MATRICES = np.empty((0, 0, 0))
OF_STATISTIC = 1e-11  # the tolerance
OF_SCALING = 3e-8  # and that of its scaling factor


class Wanted(NamedTuple):
    tested: bool  # whether the statistic is wanted, and if `robust` the trace
    robust: bool
    share: float  # of the information of complete data, in the model's


class FewHoles(Incomplete):
    """A fit near a pole of imputed statistics is left to the patterns, unless it is the data's."""

    def add(self, constants: Floats, sets: Ints, fits: Ints, query: Query) -> None:
        levels, at = self.impute(constants, sets, fits, query)
        largest = at.classes.size[at.classes.offsets[1:] - 1, None, None]
        spike = trace_of(inverse(at.within + largest * at.between), at.within)
        near = ~(spike + 0 * at.rest < DOOMED / 4) & ~has_pole(self.sample)[at.sets]
        if near.any():
            super().add(constants, sets, fits[near], query)
            if not len(fits := fits[~near]):
                return
            levels, at = self.impute(constants, sets, fits, query)
        self.add_imputed((levels, at), constants, sets, fits, query, query.exact)
        if len(own := np.flatnonzero(~query.exact[fits])):
            out = Scores.zeros(len(fits), query.hessian.shape[1], True)._replace(meat=NO_MATRICES)
            self._score(levels, at, own, own, Wanted(False, False, 0.0), out)
            query.hessian[fits] += 2 * out.information

    def impute(
        self, constants: Floats, sets: Ints, fits: Ints, query: Query
    ) -> tuple[Levels, Imputed]:
        own, theta = sets[fits], query.point[fits]
        if constants.size:
            theta = np.hstack([theta, constants[own]])
        levels = tuple(ram.implied(level, theta) for level in self.model.levels)
        return levels, imputed(self.sample, own, self.moments(levels, own))

    def add_imputed(
        self,
        state: tuple[Levels, Imputed],
        constants: Floats,
        sets: Ints,
        fits: Ints,
        query: Query,
        corrected: Bools,
    ) -> None:
        """Add the deviance and its gradient, which hold for any number of holes.

        The Hessians count the holes as known, but for the exact ones that are to be `corrected`.
        """
        (levels, at), places = state, np.zeros(len(sets), np.int64)
        places[fits] = np.arange(len(fits))
        given = constants[at.sets], self.offsets[at.sets]
        evaluate(self.model, at.classes, *given, places, fits, query, BEGUN)
        query.value[fits] += at.rest
        if len(own := (query.exact & corrected)[fits].nonzero()[0]):
            take_lost(self.model, levels, at, own, fits, query.hessian)

    def score(self, levels: Levels, sets: Ints, fits: Ints, robust: bool, out: Scores) -> None:
        at = imputed(self.sample, sets[fits], self.moments(levels, sets).take(fits))
        wanted = Wanted(True, robust, 1.0)
        if len(left := self._score(levels, at, np.arange(len(fits)), fits, wanted, out)):
            super().score(levels, sets, left, robust, out)

    def meat(self, levels: Levels, sets: Ints, fits: Ints, out: Scores) -> None:
        at = imputed(self.sample, sets[fits], self.moments(levels, sets).take(fits))
        wanted, only = Wanted(False, True, 1.0), out._replace(information=NO_MATRICES)
        if len(left := self._score(levels, at, np.arange(len(fits)), fits, wanted, only)):
            super().meat(levels, sets, left, out)

    def _score(
        self, levels: Levels, at: Imputed, rows: Ints, fits: Ints, wanted: Wanted, out: Scores
    ) -> Ints:
        """Write the scores of `fits`, which have these `rows` of `at`. Return those that fail."""
        given = packing_of(self.sample.layout), *units_of(self.sample, wanted.robust)
        return fits[~_score(self.model, levels, at, rows, fits, *given, wanted, out)]


@compact_kernel
def _score(
    model: Model,
    implied: Levels,
    at: Imputed,
    rows: Ints,
    fits: Ints,
    packing: Packing,
    clusters: Clusters,
    top: Clusters,
    wanted: Wanted,
    out: Scores,
) -> Bools:
    p = at.mean.shape[1]
    q = len(model.places) if out.meat.size + out.information.size else 0
    done, no_rows = np.zeros(len(fits), np.bool_), np.empty((0, 0, 0))
    moments = len(packing.moment)
    whole, vectors = np.empty((q, p * (p + 2))), blank_vectors(model)
    jacobian = whole if moments == p * (p + 2) else np.empty((q, moments))
    of_trace = OF_SCALING * max(moments - len(model.places), 1) / moments
    for i, f in enumerate(fits):
        about = expansion_at(at, rows[i], packing, np.bool_(False))
        curvature = about.curvature
        if not about.regular:
            continue
        if q:
            fill_jacobian(model, implied, f, about.basis, vectors, whole)
        if moments < whole.shape[1]:
            _take_columns(whole, packing.moment, jacobian)
        if out.information.size:
            _fill_information(curvature, wanted.share, jacobian, model.places, out.information[f])
        if wanted.tested:
            gradient = gradient_of(class_gradients(at, rows[i], curvature), curvature.size, packing)
            out.statistic[f] = solve(curvature, no_rows, 1.0, gradient, OF_STATISTIC) / 2
        if wanted.robust:
            gradients = unit_gradients(at, rows[i], about, clusters, top)
            if out.meat.size:
                _fill_meat(jacobian, gradients, model.places, out.meat[f])
            if wanted.tested:
                out.saturated_trace[f] = solve(curvature, no_rows, 1.0, gradients, of_trace) / 2
        done[i] = not np.isnan(out.statistic[f] + out.saturated_trace[f])
    return done


@helper_in_place
def _take_columns(matrix: Floats, columns: Ints, out: Floats) -> None:
    for a in range(len(out)):
        for c in range(len(columns)):
            out[a, c] = matrix[a, np.uint64(columns[c])]


@helper
def _fill_meat(jacobian: Floats, gradients: Floats, places: Ints, out: Floats) -> None:
    own = padded.zeros(len(jacobian), gradients.shape[1])
    padded.add_matrix_product(own, 0.5, jacobian, gradients)
    fill_gram(own, places, out)


@helper
def _fill_information(
    curvature: Curvature, share: float, jacobian: Floats, places: Ints, out: Floats
) -> None:
    changes, product = curvature.room.steps[0], curvature.room.steps[1]
    own, no_rows = padded.zeros(len(places), WIDTH), np.empty((0, 0, 0))
    for first in range(0, len(places), WIDTH):
        count = min(WIDTH, len(places) - first)
        for lane in range(count):
            for c in range(len(changes)):
                lanes.put(changes, c, lane, jacobian[first + lane, c])
        times(curvature, no_rows, share, changes, product)
        padded.add_matrix_product(own[first:], 0.5, jacobian[first:], product)
        for a in range(first, len(places)):
            for lane in range(min(count, a + 1 - first)):
                b = first + lane
                out[places[a], places[b]] = out[places[b], places[a]] = own[a, lane]
        lanes.clear(own)
