"""A population's equations among a model's variables, matched with the model row by row."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats
from simstudy.models.lavaan.ram import Matrices
from simstudy.models.lavaan.syntax.parameters import Key, Parameter
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.truth.together import alike

FOREIGN = "the population has no such variable"
STAND_IN = "a path or covariance of the model stands in for something else in the population"
BLENDED = "the model blends two levels that the population keeps apart"
Values = dict[Key, Floats]  # each (P,)
Reasons = dict[Key, str]


class Equations(NamedTuple):
    """One level of one group, in each of P populations: v = intercept + paths v + residual."""

    place: dict[str, int]
    paths: Floats
    residual: Floats  # the residuals' covariances
    intercept: Floats
    covariance: Floats  # of v
    mean: Floats
    confounding: Floats  # [a, b]: the covariance of a's omitted causes with b, unless a affects b
    stated: set[Key]  # the keys of the rows that the syntax has

    @property
    def variances(self) -> Floats:
        return self.covariance.diagonal(axis1=1, axis2=2)

    def is_zero(self, covariances: Floats) -> Bools:
        """Say which covariances (P, n, n) of parts of the variables are rounding errors."""
        return covariances**2 <= 1e-20 * self.variances[:, :, None] * self.variances[:, None]


def equations(
    group: Table, level: int, used: Collection[str], values: Floats | None = None
) -> Equations:
    """Return a level with only the variables that are `used`, and the factors that they indicate.

    A path through those becomes a direct one, and what else they cause joins the residuals.
    `values` (P, rows) are those of several populations with the group's rows.
    """
    block = group.at(level)
    names = group.observed + block.latent
    place, size = {name: i for i, name in enumerate(names)}, len(names)
    values = values_of([group]) if values is None else values
    own = values[:, [row.level == level for row in group.rows]]
    matrices = Matrices.of(block.rows, names, own)
    paths, residual, intercept = matrices.paths, matrices.residual, matrices.intercept[..., None]
    total = matrices.total
    covariance = total @ residual @ total.mT
    mean = (total @ intercept)[..., 0]
    stated = {row.key for row in block.rows if row.line}

    seen = set(used) & set(names)
    while more := {r.lhs for r in block.rows if r.op == "=~" and r.rhs in seen} - seen:
        seen |= more
    confounding = np.zeros_like(paths)
    if omitted := [i for name, i in place.items() if name not in seen]:
        inner = np.eye(len(omitted)) - paths[:, omitted].take(omitted, axis=2)
        through = paths.take(omitted, axis=2) @ np.linalg.pinv(inner)
        shared = through @ residual.take(omitted, axis=1) @ total.mT
        confounding = np.where(np.abs(total.mT) > 1e-12, 0, shared)
        joined = np.eye(size) + np.zeros_like(paths)
        joined[..., omitted] += through
        paths = joined @ paths
        residual = joined @ residual @ joined.mT
        intercept = joined @ intercept
    place = {name: i for name, i in place.items() if name in seen}
    return Equations(
        place, paths, residual, intercept[..., 0], covariance, mean, confounding, stated
    )


def values_of(tables: Sequence[Table]) -> Floats:
    return np.array([[row.value for row in table.rows] for table in tables], float)


def _paths(block: Table, level: Equations) -> list[tuple[Parameter, int, int]]:
    """Return the model's paths between variables of the population, with their ends' places."""
    return [
        (row, level.place[key[2]], level.place[key[3]])
        for row in block.rows
        if (key := row.key)[1] == "~" and row.value != 0 and level.place.keys() >= {*key[2:]}
    ]


def same_meaning(block: Table, level: Equations, reasons: Reasons) -> Values:
    """Return the population's value of each row of one level, and note why some have none.

    What the population leaves out is 0 only if it has nothing to take up: if what the model's
    paths leave of the one variable is uncorrelated with the other, or with what they leave of it.
    """
    paths = _paths(block, level)
    leaves = np.eye(level.paths.shape[1]) + np.zeros_like(level.paths)
    stated = np.zeros(leaves.shape[1:])
    for row, a, b in paths:
        leaves[:, a, b] = -level.paths[:, a, b]
        stated[a, b] = row.key in level.stated
    with_variables = leaves @ level.covariance
    with_rest = with_variables @ leaves.mT
    # A stated 0 stays one under confounding, whose bias then shows.
    taken_up = with_variables - stated * level.confounding
    direct = alike((level.paths != 0) | level.is_zero(taken_up))
    rerouted = {row.key[2] for row, a, b in paths if not direct[a, b]}
    uncorrelated = level.is_zero(with_rest)
    of_residuals = alike((level.residual != 0) | uncorrelated)
    with_rest[uncorrelated] = 0.0
    predicted = {row.key[2] for row in block.rows if row.key[1] == "~" and row.value != 0}
    values: Values = {}
    for row in block.rows:
        key = _, op, first, second = row.key
        ends = {first, second or first}
        if not level.place.keys() >= ends:
            reasons[key] = FOREIGN
            continue
        a, b = level.place[first], level.place[second or first]
        if first in rerouted or (op == "~~" and second in rerouted):
            reasons[key] = STAND_IN
        elif op == "~":
            values[key] = level.paths[:, a, b]
        elif op == "~1":
            values[key] = (level.intercept if first in predicted else level.mean)[:, a]
        elif not ends & predicted:  # a variable without predictors is its own residual
            values[key] = with_rest[:, a, b]
        elif a == b or of_residuals[a, b]:
            values[key] = level.residual[:, a, b]
        else:
            reasons[key] = STAND_IN
    return values


def is_confounded(block: Table, level: Equations) -> bool:
    """Say whether the model omits a confounder from an equation that the population states."""
    paths = _paths(block, level)
    stated = {a for row, a, _ in paths if row.key in level.stated}
    unconfounded = alike(level.is_zero(level.confounding))
    return any(a in stated and not unconfounded[a, b] for _, a, b in paths)


def blend(model: Table, low: int, high: int, levels: Sequence[Equations], reasons: Reasons) -> bool:
    """Note what a model blends into the level `low`, by leaving out a variable's part at `high`.

    Return whether a model without that level makes one slope of two that differ.
    """
    within, between = levels[low - 1], levels[high - 1]
    varies = alike(between.variances > 0)
    clustered = {name for name, i in between.place.items() if varies[i]}
    above = {name for k in range(low + 1, high + 1) for name in model.at(k).observed}
    flattened = clustered & set(model.at(low).observed) - above
    if not flattened:
        return False
    reasons |= {row.key: BLENDED for row in model.at(low).rows if row.op == "~~"}
    conflated = False
    for row, a, b in _paths(model.at(low), within):
        _, _, outcome, predictor = row.key
        slope = within.paths[:, a, b]
        if predictor in flattened and outcome in model.observed:
            other = between.paths[:, between.place[outcome], between.place[predictor]]
            if not alike(np.isclose(slope, other, rtol=1e-9, atol=0)):
                reasons[row.key] = BLENDED
                conflated |= bool(alike(within.variances[:, b] > 0))
        elif predictor in flattened or (predictor in model.latent and alike(slope == 0)):
            reasons[row.key] = BLENDED  # a factor has no counterpart by which to tell
    return conflated and not model.at(high).rows
