"""The thresholds, slopes and correlations that a model implies, and their derivatives.

Each is x e, where x is linear in the moments and thresholds, and e is the product of its items'
scales delta. With X the slopes of x by theta, and L those of ln e, its own are e X + x e L.
Derivation: docs/methods/ordinal.md, "The fit".
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.jacobian import jacobians
from simstudy.engines.sem.model.moments import Levels, Moments
from simstudy.engines.sem.model.ordinal import VANISHING, Linear, OrdinalStructure
from simstudy.engines.sem.model.packing import copies, square
from simstudy.engines.sem.model.statistics import Kind
from simstudy.engines.sem.objectives.chain_rule import add_chained
from simstudy.models.lavaan import ram
from simstudy.numerics.compiled import kernel
from simstudy.numerics.optimise.query import Query


class Point(NamedTuple):
    """What R values of theta imply."""

    theta: Floats
    levels: Levels
    scales: Floats  # (R, ordinal items), delta
    factors: Floats  # (R, statistics), e
    values: Floats


class Slopes(NamedTuple):
    """Derivatives, each (R, columns, ...), by the parameters and by any held rows that matter."""

    parameters: int  # how many of the columns
    linear: Floats  # X
    of_scales: Floats | None  # of ln delta, unless no scale can move
    of_factors: Floats | None  # L
    of_values: Floats
    tangent: Floats | None  # (R, parameters, columns): how the held rows follow the parameters
    by_remainders: Floats | None  # (R, items, items), of the variances of y*

    @property
    def jacobian(self) -> Floats:
        """D', (R, parameters, statistics)."""
        if self.tangent is None:
            return self.of_values[:, : self.parameters]
        return self.tangent @ self.of_values


@kernel
def _picked(slopes: Floats, rows: Ints, places: Ints, factors: Floats) -> Floats:
    """Return factors x slopes[:, rows][..., places]. A negative row stands for zeros."""
    out = np.empty((len(slopes), len(rows), len(places)))
    for r in range(len(out)):
        for i in range(len(rows)):
            for k in range(np.uint64(len(places))):
                own = slopes[r, np.uint64(rows[i]), np.uint64(places[k])] if rows[i] >= 0 else 0.0
                out[r, i, k] = factors[k] * own
    return out


class ImpliedStatistics:
    """The `chosen` statistics of one group, as a function of the `parameters` of theta."""

    def __init__(
        self, structure: OrdinalStructure, group: int, chosen: Ints, parameters: Ints
    ) -> None:
        self.structure = structure
        self.count = len(parameters)
        held = np.arange(structure.free, structure.size)
        whole = structure.remainders_matter or (parameters >= structure.free).any()
        columns = np.r_[parameters, np.setdiff1d(held, parameters)] if whole else parameters
        column_of = np.zeros(structure.size, np.int64)
        column_of[columns] = np.arange(len(columns))
        model = (structure.whole_models if whole else structure.models)[group]
        self.model = model._replace(places=column_of[model.places])
        self.row_of = np.full(len(columns), -1)  # each column's row in the moments' Jacobian
        self.row_of[self.model.places] = np.arange(len(model.places))
        self.remainders = column_of[structure.remainders[group]]
        self.scales = structure.scales[group]
        self.scale_slopes = self.scales.slopes[columns]
        self.scales_move = not structure.ordinal.delta or bool(self.scale_slopes.any())

        kind, level = structure.statistics.kind[chosen], structure.statistics.level[chosen]
        first = structure.item_places[structure.statistics.first[chosen]]
        other = structure.second_places[chosen]
        p = len(structure.items)
        pairs = p * (p + 1) // 2
        self.sources = np.where(  # places among the packed moments
            kind <= Kind.mean,
            2 * pairs + first,
            (level - 1) * pairs + square(p)[first, other],
        )
        self.signs = np.array([-1.0, 1.0, 1 / VANISHING, 1.0])[kind]
        self.variances = square(p)[structure.ordinal_places, structure.ordinal_places]
        ordinal = structure.ordinal_places[:, None]
        self.powers = 1.0 * (first == ordinal)  # (ordinal items, statistics), of delta in e
        self.powers += (kind == Kind.covariance) & (other == ordinal)
        self.cut = int((kind == Kind.threshold).sum())  # the first statistics
        keys = [structure.threshold_keys[i] for i in chosen[: self.cut]]
        self.thresholds: Linear = structure.linear(structure.labels[group], keys)
        self.threshold_slopes = self.thresholds.slopes[columns]

    def at(self, theta: Floats) -> Point:
        """`theta` is whole, and given the covariates."""
        p = len(self.structure.items)
        levels = tuple(ram.implied(level, theta) for level in self.model.levels)
        moments = Moments.of(levels, p).packed()
        linear = moments.take(self.sources, axis=1) * self.signs
        linear[:, : self.cut] += self.thresholds(theta)
        if self.structure.ordinal.delta:
            scales = self.scales(theta)
        else:
            scales = moments.take(self.variances, axis=1) ** -0.5
        factors = np.exp(np.log(scales)[:, None] @ self.powers)[:, 0]
        return Point(theta, levels, scales, factors, linear * factors)

    def _by_columns(self, of_moments: Floats, places: Ints, factors: Floats | float) -> Floats:
        return _picked(of_moments, self.row_of, places, np.full(len(places), factors))

    def slopes(self, point: Point) -> Slopes:
        of_moments = jacobians(self.model, point.levels)
        linear = self._by_columns(of_moments, self.sources, self.signs)
        linear[:, :, : self.cut] += self.threshold_slopes
        unscaled = not self.scales_move and (point.scales == 1).all()
        of_values = linear if unscaled else linear * point.factors[:, None]
        scales = point.scales[:, None]
        of_scales = of_factors = tangent = by_remainders = None
        if self.scales_move:
            if self.structure.ordinal.delta:
                of_scales = self.scale_slopes / scales
            else:
                of_scales = self._by_columns(of_moments, self.variances, -0.5) * scales**2
            of_factors = of_scales @ self.powers
            of_values += of_factors * point.values[:, None]
        if self.structure.remainders_matter:  # Var(y*) - 1 / delta^2 stays 0
            gaps = self._by_columns(of_moments, self.variances, 1.0)
            gaps += 2 * self.scale_slopes / scales**3
            by_remainders = np.linalg.pinv(
                np.nan_to_num(gaps[:, self.remainders], posinf=0, neginf=0)
            )
            tangent = np.tile(np.eye(self.count, len(self.row_of)), (len(gaps), 1, 1))
            tangent[:, :, self.remainders] = -gaps[:, : self.count] @ by_remainders
        return Slopes(self.count, linear, of_scales, of_factors, of_values, tangent, by_remainders)

    def curvature(self, point: Point, slopes: Slopes, pulls: Floats) -> Floats:
        """Return the sum over the statistics of `pulls` times their second derivatives."""
        count, columns = slopes.linear.shape[:2]
        p = len(self.structure.items)
        query = Query.at(np.zeros((count, columns)))
        query.exact[:] = True
        query.gradient[:] = 0.0
        hessian = query.hessian
        hessian[:] = 0.0
        by_linear = pulls * point.factors
        by_moments = np.zeros((count, p * (p + 2)))
        by_moments[:, self.sources[self.cut :]] = (by_linear * self.signs)[:, self.cut :]
        np.subtract.at(by_moments.T, self.sources[: self.cut], by_linear.T[: self.cut])
        if slopes.of_scales is not None and slopes.of_factors is not None:
            by_log_factor = (pulls * point.values)[:, None]
            half = slopes.linear * by_linear[:, None] + slopes.of_factors * (by_log_factor / 2)
            half = half @ slopes.of_factors.swapaxes(1, 2)
            by_log_scale = by_log_factor @ self.powers.T
            bend = -1.0 if self.structure.ordinal.delta else 2.0
            hessian += half + half.swapaxes(1, 2)
            hessian += (bend * by_log_scale * slopes.of_scales) @ slopes.of_scales.swapaxes(1, 2)
            if not self.structure.ordinal.delta:
                by_moments[:, self.variances] -= 0.5 * by_log_scale[:, 0] * point.scales**2
        if slopes.by_remainders is not None:  # Lagrange's multipliers
            gradient = slopes.of_values[:, self.remainders] @ pulls[..., None]
            multipliers = -(slopes.by_remainders @ gradient)[..., 0]
            by_moments[:, self.variances] += multipliers
            bends = (6 * multipliers / point.scales**4)[:, None]
            hessian -= (bends * self.scale_slopes) @ self.scale_slopes.T
        pairs = p * (p + 1) // 2
        by_moments[:, : 2 * pairs] /= np.tile(copies(p), 2)
        cells = np.c_[square(p), pairs + square(p), 2 * pairs + np.arange(p)].ravel()
        add_chained(self.model, point.theta, by_moments.take(cells, axis=1), query.active, query)
        if slopes.tangent is None:
            return hessian[:, : self.count, : self.count]
        return slopes.tangent @ hessian @ slopes.tangent.swapaxes(1, 2)


@lru_cache(maxsize=64)
def by_all_parameters(structure: OrdinalStructure, further: int = 0) -> list[ImpliedStatistics]:
    """Return each group's statistics by the free parameters, and the last `further` held rows."""
    every = np.arange(len(structure.statistics.names))
    parameters = np.r_[: structure.free, structure.size - further : structure.size]
    groups = range(len(structure.labels))
    return [ImpliedStatistics(structure, g, every, parameters) for g in groups]
