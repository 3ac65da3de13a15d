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


def model_traces(whole: Traces, products: Products, bread: Floats) -> Traces:
    """`whole` has the `weighted_traces`, and `bread` inverts the information within equalities."""
    fitted = _traces(bread @ products.meat)
    crossed = trace_of(bread, products.squared)
    return Traces(whole.first - fitted.first, whole.second - 2 * crossed + fitted.second)


def breads(space: Space, information: Floats, theta: Floats) -> tuple[Floats, Floats]:
    """Invert the information within the equalities: for the test, and for the errors.

    In the errors, a parameter that `theta` has on its bound counts as fixed.
    """
    narrow = space.narrow(information)
    whole = space.widen(inverse(narrow))
    loose = ~space.on_bound(theta)[:, space.kept]
    if loose.all():
        return whole, whole
    both = loose[:, :, None] & loose[:, None]
    return whole, space.widen(inverse(narrow * both) * both)


def projected(restricted: Sequence[Floats], general: Sequence[Floats]) -> Floats:
    """Return the general model's directions that come nearest to the restricted one's.

    Both are given by their groups' Jacobians, by parameters that no equality binds.
    """
    pairs = list(zip(general, restricted, strict=True))
    squares = np.sum([own @ own.swapaxes(1, 2) for own, _ in pairs], axis=0)
    return inverse(squares) @ np.sum([own @ other.swapaxes(1, 2) for own, other in pairs], axis=0)


def difference_traces(general: Sequence[Weighted], directions: Floats) -> Traces:
    """Return the traces of Satorra's (2000) test, for a restriction to `projected` directions."""
    information, meat, _, _ = products_of(general)
    kept = inverse(directions.swapaxes(1, 2) @ information @ directions)
    return _traces((inverse(information) - directions @ kept @ directions.swapaxes(1, 2)) @ meat)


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
