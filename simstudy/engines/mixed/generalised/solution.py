"""The estimates in the data's own units, and their covariance by the delta method."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints, Status, spread
from simstudy.engines.mixed.generalised.between_within import between_within
from simstudy.engines.mixed.generalised.likelihood.densities import Kind
from simstudy.engines.mixed.generalised.preparation import Responses
from simstudy.engines.mixed.generalised.search import Search


class Solution(NamedTuple):
    """R fits. Their parameters are the fixed effects, the pairs, and the family's own.

    In place of the shape stands its inverse, the dispersion, which is finite.
    """

    est: Floats  # (R, P)
    covariance: Floats  # (R, P, P)
    bound_se: Floats  # (R, P), roughly, the error that one on its bound would have without it
    levels: Floats  # (R, K, P), the weights that give each grouping's variance over the rows
    df: Floats  # (R, p), between and within units
    units: Floats  # (R, Q), those that have each slot
    kept: Floats  # (R, Q), the share of them that the fixed effects leave
    inside: Floats  # (R, K, K), 1 where each unit of grouping k lies in one of grouping n
    deviance: Floats
    iterations: Ints
    points: Ints


def _linear_part(found: Search, p: int, thresholds: int) -> Floats:
    """Return the map from the coordinates to the fixed effects and thresholds."""
    back = np.linalg.inv(found.facts.fixed_root[found.sets])
    if not thresholds:
        return np.asarray(back)
    linear = np.zeros((len(back), p + thresholds, p + thresholds))
    linear[:, :p, :p] = back[:, 1:, 1:]
    linear[:, p:, :p] = -back[:, :1, 1:]  # the columns were centred
    linear[:, p:, p:] = np.eye(thresholds)
    return linear


def solve(found: Search, responses: Responses, status: Ints) -> Solution:
    structure = found.structure
    sets, point, findings = found.sets, found.point, found.findings
    p = len(structure.fixed)
    i, j = structure.plan.pairs.T
    size = found.theta.shape[1]
    pairs = slice(p, p + len(i))
    est, bound_se = np.zeros((2, len(sets), size))
    jacobian = np.zeros((len(sets), size, size))

    thresholds = responses.own * (responses.kind >= Kind.ordered_logit)
    linear = _linear_part(found, p, thresholds)
    places = np.r_[:p, pairs.stop : pairs.stop + thresholds]
    est[:, places] = (linear @ point.theta[:, : p + thresholds, None])[..., 0]
    jacobian[:, places, : p + thresholds] = linear
    if responses.kind == Kind.negative_binomial:
        mean = findings.mean[sets]
        est[:, -1] = np.expm1(point.theta[:, p]) / mean
        jacobian[:, -1, p] = est[:, -1] + 1 / mean
        with np.errstate(all="ignore"):
            bound_se[:, -1] = np.sqrt(2 / np.abs(point.hessian[:, p, p])) / mean

    root = found.facts.random_root[sets]
    back = np.linalg.inv(root)
    weights = back[:, i][..., i] * back[:, j][..., j]
    weights += back[:, i][..., j] * back[:, j][..., i] * (i != j)
    factor = back @ point.factor
    est[:, pairs] = (factor @ factor.mT)[:, i, j]
    jacobian[:, pairs, found.split :] = weights @ point.jacobian
    # A unit's information is about 1 on the search's scale, so its effect has that much noise.
    noise = back @ back.mT
    units = findings.units[sets]
    bound_se[:, pairs] = np.sqrt(
        (noise[:, i, i] * noise[:, j, j] + noise[:, i, j] ** 2) / units[:, i]
    )

    products = (root.mT / findings.information[sets, None]) @ root  # of the slots, over the rows
    owned = np.array(structure.owners, int)[i] == np.arange(len(structure.groupings))[:, None]
    levels = np.zeros((len(sets), len(owned), size))
    levels[..., pairs] = owned * (products[:, i, j] * (1 + (i != j)))[:, None]

    covariance = jacobian @ found.covariance @ jacobian.mT
    covariance[status[sets] > Status.boundary] = np.nan
    deviance = found.value - 2 * findings.constant[sets]
    est[np.isnan(deviance)] = np.nan
    inside = found.facts.inside[sets]
    between = findings.between[sets]
    df = between_within(structure, between, units, inside)[:, between.shape[1] - p :]
    kept = np.maximum(units - between.sum(axis=1), 1) / units
    parts = est, covariance, bound_se, levels, df, units, kept, inside.astype(float), deviance
    return Solution(
        *(spread(own, sets, len(status)) for own in (*parts, found.iterations, found.points))
    )
