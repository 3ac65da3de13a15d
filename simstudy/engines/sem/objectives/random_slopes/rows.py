"""The rows of level 1, as a regression on their covariates and on the cluster's effects.

Term i multiplies one effect by one entry of v = (1, covariates, outcomes), and reaches the outcomes
through the column h_i. A row's residual is Gamma (terms, v), with Gamma = (-H, -coefficients, I),
and has the precision P. Given the posterior sum of products X of (terms, v) over n rows, the
derivatives of the deviance are

    by Gamma: 2 P Gamma X,      by the residual covariances: n P - P Gamma X Gamma' P.

See "A cluster" in docs/methods/slopes.md.
"""

from typing import NamedTuple

import numpy as np

from simstudy.engines.sem.objectives.normal import LOG_2PI
from simstudy.engines.sem.objectives.random_slopes.effects import ONE, Effects
from simstudy.engines.sem.objectives.random_slopes.levels import Regression
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.gauss_jordan import invert_lanes
from simstudy.numerics.simd.lanes import Lanes

# A random intercept has the regressor 0, and its own outcome as the source. A slope's source is
# the variable that its path leads to, whose total effects are h.
TERM = np.dtype([("effect", "u4"), ("regressor", "u4"), ("source", "u4")], align=True)


class Rows(NamedTuple):
    gamma: Lanes  # (outcomes, terms + v)
    precision: Lanes  # P, with zeros for the outcomes that a pattern lacks
    constant: Lanes  # (1,), what each row adds to the deviance
    weighted: Lanes  # P Gamma
    form: Lanes  # Gamma' P Gamma, its upper triangle
    expected: Lanes  # X, its upper triangle; clusters add to it
    by_gamma: Lanes  # one row of half the derivatives
    by_effects: Lanes  # (outcomes, terms), the derivatives by H


@helper
def blank_rows(terms: int, covariates: int, outcomes: int) -> Rows:
    width = terms + 1 + covariates + outcomes
    return Rows(
        lanes.matrix(outcomes, width),
        lanes.matrix(outcomes, outcomes),
        lanes.zeros(1),
        lanes.matrix(outcomes, width),
        lanes.matrix(width, width),
        lanes.matrix(width, width),
        lanes.zeros(width),
        lanes.matrix(outcomes, terms),
    )


@helper_in_place
def set_residual(terms: np.ndarray, within: Regression, rows: Rows) -> None:
    """Fill Gamma."""
    outcomes, given = within.coefficients.shape
    for a in range(outcomes):
        for i, term in enumerate(terms):
            if term.regressor:
                rows.gamma[a, i] = 0.0 - within.implied.total[given - 1 + a, term.source]
            else:
                rows.gamma[a, i] = lanes.splat(-1.0 * (given - 1 + a == term.source))
        for c in range(given):
            rows.gamma[a, len(terms) + c] = 0.0 - within.coefficients[a, c]
        rows.gamma[a, len(terms) + given + a] = lanes.splat(1.0)


@helper_in_place
def set_pattern(within: Regression, seen: Lanes, rows: Rows) -> None:
    """Find P and its products for the entries of v that are `seen`."""
    outcomes, given = within.coefficients.shape
    precision, width = rows.precision, rows.gamma.shape[1]
    count = lanes.splat(0.0)
    for a in range(outcomes):
        count += seen[given + a]
        for b in range(a + 1):
            precision[a, b] = seen[given + a] * seen[given + b] * within.residual[a, b]
        precision[a, a] += 1.0 - seen[given + a]
    rows.constant[0] = invert_lanes(precision, outcomes) + LOG_2PI * count
    for a in range(outcomes):
        precision[a, a] *= seen[given + a]
        for i in range(width):
            entry = lanes.splat(0.0)
            for b in range(outcomes):
                entry += precision[a, b] * rows.gamma[b, i]
            rows.weighted[a, i] = entry
    for i in range(width):
        for k in range(i, width):
            entry = lanes.splat(0.0)
            for a in range(outcomes):
                entry += rows.gamma[a, i] * rows.weighted[a, k]
            rows.form[i, k] = entry


@helper_in_place
def add_evidence(terms: np.ndarray, rows: Rows, products: Lanes, effects: Effects) -> None:
    """Add a cell's precision F and score g for the effects. Terms are in the effects' order."""
    count, width = np.uint64(len(terms)), np.uint64(len(products))
    for i in range(count):
        a, c = terms[i].effect, terms[i].regressor
        score = effects.score[a]
        for k in range(width):
            score -= rows.form[i, count + k] * products[c, k]
        effects.score[a] = score
        for k in range(i + ONE):
            entry = rows.form[k, i] * products[c, terms[k].regressor]
            if k < i and terms[k].effect == a:
                entry += entry
            effects.precision[a, terms[k].effect] += entry


@helper_in_place
def add_expected(terms: np.ndarray, effects: Effects, products: Lanes, rows: Rows) -> None:
    """Add a cell to X."""
    count, width = np.uint64(len(terms)), np.uint64(len(products))
    for i in range(count):
        a, c = terms[i].effect, terms[i].regressor
        for k in range(i + ONE):
            square = effects.square[a, terms[k].effect]
            rows.expected[k, i] += square * products[c, terms[k].regressor]
        mean = effects.mean[a]
        for k in range(width):
            rows.expected[i, count + k] += mean * products[c, k]
    for i in range(width):
        for k in range(i + ONE):
            rows.expected[count + k, count + i] += products[i, k]


@helper_in_place
def settle(rows: Rows, within: Regression) -> Lanes:
    """Turn X into derivatives, and clear it. Return its rows' deviance if every effect is zero."""
    outcomes, given = within.coefficients.shape
    expected, count = rows.expected, rows.by_effects.shape[1]
    width, size = len(expected), expected[count, count]
    value = size * rows.constant[0]
    for i in range(width):
        for k in range(i):
            expected[i, k] = expected[k, i]
        for k in range(count, i + 1):
            value += (1.0 if k == i else 2.0) * rows.form[k, i] * expected[k, i]
    for a in range(outcomes):
        for i in range(width):
            entry = lanes.splat(0.0)
            for k in range(width):
                entry += rows.weighted[a, k] * expected[i, k]
            rows.by_gamma[i] = entry
        for i in range(count):
            rows.by_effects[a, i] -= 2.0 * rows.by_gamma[i]
        for c in range(given):
            within.by_coefficients[a, c] -= 2.0 * rows.by_gamma[count + c]
        for b in range(a + 1):
            entry = size * rows.precision[a, b]
            for i in range(width):
                entry -= rows.by_gamma[i] * rows.weighted[b, i]
            within.by_residual[a, b] += entry
    lanes.clear(expected)
    return value
