"""Errors and tests of a fit to statistics whose covariance V is not the inverse of its weights W.

With D the slopes of the implied statistics, the estimates move with the statistics by
H = (D'WD)^-1 D'W. The fit statistic is a sum of chi-squares, weighted by the eigenvalues of UV,
where U = W - WDH. W is diagonal here, and V is never inverted.
Derivation: docs/methods/ordinal.md, "Errors and tests".
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Test, Texts
from simstudy.models.lavaan.constraints import Space
from simstudy.numerics.compiled import kernel
from simstudy.numerics.linalg.batched import inverse, trace_of
from simstudy.numerics.linalg.sparse_rows import sparse_product, symmetric_product
from simstudy.numerics.statistics import ROUNDING, chi_square


class Weighted(NamedTuple):
    """One group of R fits."""

    jacobian: Floats  # D', (R, parameters, statistics)
    weights: Floats  # (R, statistics)
    covariance: Floats  # V

    def take(self, fits: Bools) -> "Weighted":
        return Weighted(self.jacobian[fits], self.weights[fits], self.covariance[fits])


class Traces(NamedTuple):
    """Those of UV and of its square: the mean of the statistic, and half its variance."""

    first: Floats
    second: Floats


class Products(NamedTuple):
    information: Floats  # D'WD
    meat: Floats  # D'WVWD
    squared: Floats  # D'WVWVWD
    with_statistics: list[Floats]  # each group's D'WV


class Scaled(NamedTuple):
    test: Test
    factor: Floats
    shift: Floats


def within_equalities(groups: Sequence[Weighted], space: Space) -> list[Weighted]:
    """Return the groups with slopes by the parameters that a space's equalities leave."""
    if space.basis is None:
        return list(groups)
    return [own._replace(jacobian=space.basis.T @ own.jacobian) for own in groups]


def products_of(groups: Sequence[Weighted], sparse: bool = False) -> Products:
    """`sparse` says that each statistic depends on few of the parameters."""
    information = meat = squared = np.zeros(1)
    with_statistics = []
    for jacobian, weights, covariance in groups:
        if sparse:
            slopes = np.ascontiguousarray(jacobian)
            across = sparse_product(slopes, weights, covariance)
            information = information + symmetric_product(slopes, weights, slopes)
            meat = meat + symmetric_product(slopes, weights, across)
        else:
            weighted = jacobian * weights[:, None]
            across = weighted @ covariance
            information = information + weighted @ jacobian.swapaxes(1, 2)
            meat = meat + across @ weighted.swapaxes(1, 2)
        squared = squared + (across * weights[:, None]) @ across.swapaxes(1, 2)
        with_statistics.append(across)
    return Products(information, meat, squared, with_statistics)


@kernel
def _weighted_traces(weights: Floats, covariance: Floats) -> tuple[Floats, Floats]:
    first = np.zeros(len(weights))
    second = np.zeros(len(weights))
    for r in range(len(weights)):
        for i in range(weights.shape[1]):
            if weights[r, i] != 0:
                row = 0.0
                for k in range(weights.shape[1]):
                    row += (weights[r, k] * covariance[r, i, k]) * covariance[r, i, k]
                first[r] += weights[r, i] * covariance[r, i, i]
                second[r] += weights[r, i] * row
    return first, second


def weighted_traces(weights: Sequence[Floats], covariances: Sequence[Floats]) -> Traces:
    """Return the traces for U = W, which is that of a model with no parameter in the weighted."""
    each = map(_weighted_traces, map(np.ascontiguousarray, weights), covariances)
    return Traces(*(sum(own[1:], own[0]) for own in zip(*each, strict=True)))


def _traces(product: Floats) -> Traces:
    return Traces(np.einsum("rii->r", product), trace_of(product, product.swapaxes(1, 2)))


class Sandwich:
    """What the errors and the test need, from the groups of fits that ended at `theta`.

    `free_bread` inverts the information within the space's equalities. In `bread`, which is for
    the errors, a parameter on its bound counts as fixed.
    """

    def __init__(
        self, groups: Sequence[Weighted], space: Space, theta: Floats, sparse: bool
    ) -> None:
        information, self.meat, squared, self.with_statistics = products_of(groups, sparse)
        narrow = space.narrow(information)
        self.bread = self.free_bread = space.widen(inverse(narrow))
        if not (loose := ~space.on_bound(theta)[:, space.kept]).all():
            both = loose[:, :, None] & loose[:, None]
            self.bread = space.widen(inverse(narrow * both) * both)
        whole = weighted_traces([own.weights for own in groups], [own.covariance for own in groups])
        fitted = _traces(self.free_bread @ self.meat)
        crossed = trace_of(self.free_bread, squared)
        self.unfitted_traces = whole
        self.traces = Traces(whole.first - fitted.first, whole.second - 2 * crossed + fitted.second)


def difference_traces(
    groups: Sequence[Weighted], restricted: Sequence[Floats], general: Sequence[Floats]
) -> Traces:
    """Return the traces of Satorra's (2000) test, from the general model's `groups`.

    It is restricted to the directions of its Jacobians `general` that come nearest to those of
    `restricted`. Both are of each group, by parameters that no equality binds.
    """
    pairs = list(zip(general, restricted, strict=True))
    squares = np.sum([own @ own.mT for own in general], axis=0)
    directions = inverse(squares) @ np.sum([own @ other.mT for own, other in pairs], axis=0)
    information, meat, _, _ = products_of(groups)
    kept = inverse(directions.mT @ information @ directions)
    return _traces((inverse(information) - directions @ kept @ directions.mT) @ meat)


def scaled_test(
    statistic: Floats, df: Floats, traces: Traces, shifted: bool, message: Texts
) -> Scaled:
    """Give a statistic the mean of chi-square, and if `shifted` its variance too.

    The first is Satorra and Bentler's (1994), and the second Asparouhov and Muthen's (2010).
    """
    degrees = np.where(df > 0, df, np.nan)
    with np.errstate(all="ignore"):
        factor = np.sqrt(traces.second / degrees) if shifted else traces.first / degrees
        factor = np.where((factor > 0) & (factor < np.inf), factor, np.nan)
    shift = degrees - traces.first / factor if shifted else 0 * factor
    unexplained = np.isnan(factor) & (df > 0) & (message.codes < 0)
    message = message.put(unexplained, "The scaling factor is not positive.")
    # The shift is never negative, since the eigenvalues' squares sum to at least trace^2 / df.
    # It would hide a negative statistic, which has no p-value.
    value = np.where(df > 0, statistic / factor + shift * (statistic > -ROUNDING), statistic)
    return Scaled(chi_square(value, df, message), factor, shift)
