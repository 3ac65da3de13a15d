"""The two ways to evaluate the deviance: from cross-products, or with a structure of residuals.

The parameters are the entries of P, and then the coordinates of the residuals' structure.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.mixed.gaussian import likelihood
from simstudy.engines.mixed.gaussian.likelihood import Point
from simstudy.engines.mixed.gaussian.products import reduce_all
from simstudy.engines.mixed.gaussian.reduction import Facts, Fault
from simstudy.engines.mixed.gaussian.residuals import likelihood as structured
from simstudy.engines.mixed.gaussian.residuals.patterns import PATTERN_WORK, reduce_to_patterns
from simstudy.engines.mixed.gaussian.small_samples.kenward_roger import weigh_products
from simstudy.engines.mixed.model.occasions import Occasions
from simstudy.engines.mixed.model.sample import Matrices
from simstudy.engines.mixed.model.structure import Structure
from simstudy.numerics.optimise.query import Query

# The bounds at which a variance counts as zero beside another, or a correlation as perfect.
WIDEST_LOG_RATIO, FURTHEST_ATANH = 14.0, 12.0
LONGEST_STEP = 2.0  # of such a coordinate, to the start
FIRST_CORRELATION = 0.3  # of neighbouring rows, at the origin


class Objective:
    """Independent residuals of one variance. Fit r is that of the data set sets[r]."""

    def __init__(self, structure: Structure, data: Matrices, reml: bool) -> None:
        self.structure = structure
        self.reml = reml
        self.facts = Facts.blank(data)
        self.reduced = self.reduce(data)
        self.sets = np.flatnonzero(self.facts.fault == Fault.none)
        self.df = np.diff(data.offsets)[self.sets] - reml * (len(data.fixed) - 1.0)
        self.origin = np.zeros((len(self.sets), 0))  # of the residuals' coordinates
        self.bound = np.zeros(0)  # on their size

    def reduce(self, data: Matrices) -> Any:
        return reduce_all(data, self.structure.plan, self.facts, len(data.counts) > 1 or None)

    def answer(self, fits: Ints, query: Query, point: Point) -> None:
        likelihood.evaluate(self.reduced, fits, self.structure.plan.pairs, self.reml, query, point)

    def weighted_products(self, fits: Ints, point: Point, weights: Floats) -> Floats:
        """Return the sums of weights[a, b] C'V^-1 V_a V^-1 V_b V^-1 C, but for their asymmetry."""
        out = np.zeros(point.whitener.shape)
        weigh_products(self.reduced, fits, self.structure.plan.pairs, point, weights, out)
        return out

    def start(self, fits: Ints, step: Floats, residual: Floats) -> Floats:
        """Return the residuals' coordinates after a scoring step, which scales V by `residual`."""
        return step

    def other_origins(self) -> Iterator[tuple[Bools, Floats]]:
        """Yield the fits that may have another maximum, and coordinates from which to seek it."""
        yield from ()


class Structured(Objective):
    """Any residuals, with or without random terms."""

    def __init__(self, structure: Structure, data: Matrices, reml: bool, rows: Occasions) -> None:
        self.occasions = rows
        self.ends = np.zeros(len(data.offsets), np.int64)
        self.roots = np.zeros((len(data.offsets) - 1, len(rows.dispersion), len(rows.dispersion)))
        super().__init__(structure, data, reml)
        residual = structure.residual
        self.spans = np.c_[self.ends[:-1], self.ends[1:]][self.sets]
        self.entries = np.array(residual.entries[1:], np.int64).reshape(-1, 2)
        self.origin = np.zeros((len(self.sets), len(residual.coordinates)))
        self.bound = np.full(len(residual.coordinates), WIDEST_LOG_RATIO)
        if residual.is_unstructured:
            self.origin[:] = np.equal(*self.entries.T)
            self.bound[:] = np.inf
        if residual.is_serial:
            self._count_lags(data.offsets)
            self.origin[:, -1] = np.arctanh(FIRST_CORRELATION ** (1 / self.typical_lag))
            self.bound[-1] = FURTHEST_ATANH

    def reduce(self, data: Matrices) -> Any:
        plan = self.structure.plan
        return reduce_to_patterns(
            data.in_full(), self.occasions, plan, PATTERN_WORK, self.facts, self.roots, self.ends
        )

    def _count_lags(self, offsets: Ints) -> None:
        count = len(offsets) - 1
        owners = np.repeat(np.arange(count), np.diff(offsets))
        order = self.occasions.order + offsets[owners]
        follows = (np.diff(self.occasions.subjects[order]) == 0) & (np.diff(owners) == 0)
        lags = np.diff(self.occasions.times[order])[follows]
        owners = owners[1:][follows]
        pairs = np.maximum(np.bincount(owners, minlength=count), 1)

        def mean(values: Any) -> Floats:
            return np.asarray(np.bincount(owners, values, count) / pairs)[self.sets]

        self.typical_lag = np.exp(mean(np.log(lags)))
        self.has_sign = mean(lags % 2) > 0
        self.neighbours = mean(lags == 1)

    def _evaluate(self, fits: Ints, query: Query, point: Point, weights: Floats) -> Floats:
        weighted = np.zeros((len(weights), *point.whitener.shape[1:]))
        pairs = self.structure.plan.pairs
        problem = structured.Problem(
            pairs, self.entries, self.spans, self.df, self.reml, weights, weighted
        )
        structured.evaluate(self.reduced, fits, problem, query, point)
        return weighted

    def answer(self, fits: Ints, query: Query, point: Point) -> None:
        self._evaluate(fits, query, point, np.empty((len(self.sets), 0, 0)))

    def weighted_products(self, fits: Ints, point: Point, weights: Floats) -> Floats:
        return self._evaluate(fits, Query.at(point.theta[fits]), point, weights)

    def start(self, fits: Ints, step: Floats, residual: Floats) -> Floats:
        if not self.structure.residual.is_unstructured:
            longest = np.full(step.shape[1], LONGEST_STEP)
            longest[len(self.structure.residual.slopes) :] /= 3
            return np.asarray(self.origin[fits] + step.clip(-longest, longest))
        i, j = self.entries.T
        matrix = np.ones((len(fits), i[-1] + 1, i[-1] + 1))
        matrix[:, i, j] = matrix[:, j, i] = self.origin[fits] + step / residual
        variances = np.diagonal(matrix, axis1=1, axis2=2)
        sds = np.sqrt(np.where(variances > 0, variances, 1))
        apart = matrix / sds[:, None] / sds[..., None] * (1 - np.eye(len(sds.T)))
        shrinkage = 0.999 / np.maximum(-np.linalg.eigvalsh(apart)[:, :1], 0.999)
        shrinkage[shrinkage < 1] *= 0.9  # to well inside the definite matrices
        return np.where(i == j, 1, shrinkage * apart[:, i, j]) * sds[:, i] * sds[:, j]

    def other_origins(self) -> Iterator[tuple[Bools, Floats]]:
        """Even lags do not tell the sign of a correlation, so each sign has its maximum."""
        if self.structure.residual.is_serial:
            yield self.has_sign & (self.neighbours < 0.6), -self.origin
