"""The deviance of eight clusters and its gradient, given the slopes of latent variables.

Level 2 gives each cluster's effects their prior (`levels`), the rows tell of them (`rows`), and
they are integrated out in closed form (`effects`).
Derivation: docs/methods/slopes.md, "A cluster".
"""

from typing import NamedTuple

from simstudy.core import Floats
from simstudy.engines.sem.objectives.random_slopes import integration
from simstudy.engines.sem.objectives.random_slopes.effects import Effects, blank_effects, condition
from simstudy.engines.sem.objectives.random_slopes.levels import (
    Regression,
    add_gradient,
    blank_regression,
    regress,
)
from simstudy.engines.sem.objectives.random_slopes.model import SlopesModel
from simstudy.engines.sem.objectives.random_slopes.rows import (
    Rows,
    add_evidence,
    add_expected,
    blank_rows,
    set_pattern,
    set_residual,
    settle,
)
from simstudy.models.lavaan.ram import PATH
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import Lanes


class Work(NamedTuple):
    theta: Lanes  # followed by the value that each slope has at level 1
    gradient: Lanes  # by that, and a spare place
    z: Lanes  # the node
    all_seen: Lanes
    within: Regression
    between: Regression
    rows: Rows
    effects: Effects


class Block(NamedTuple):
    """Eight clusters of one data set: see ClusterSums."""

    products: Lanes
    seen: Lanes
    between: Lanes
    origin: Floats
    between_origin: Floats
    complete: bool


@helper
def blank_work(model: SlopesModel, size: int) -> Work:
    x, p = model.within.covariates, model.within.modelled
    all_seen = lanes.zeros(1 + x + p)
    for i in range(len(all_seen)):
        all_seen[i] = lanes.splat(1.0)
    return Work(
        lanes.zeros(size + len(model.slopes)),
        lanes.zeros(size + len(model.slopes) + 1),
        lanes.zeros(model.integrated),
        all_seen,
        blank_regression(model.within),
        blank_regression(model.between),
        blank_rows(len(model.terms), x, p),
        blank_effects(model.between.modelled - model.integrated),
    )


@helper_in_place
def set_between(model: SlopesModel, origin: Floats, floor: Floats, work: Work) -> None:
    """Find the effects' prior. Their overall means go to level 1, and the rest have mean zero."""
    between, k = work.between, model.integrated
    regress(model.between, work.theta, origin, between)
    integration.split(between.residual, floor)
    for a in range(k, model.between.modelled):
        for b in range(k, a + 1):
            work.effects.covariance[a - k, b - k] = between.residual[a, b]
            work.effects.covariance[b - k, a - k] = between.residual[a, b]
    first = len(work.theta) - len(model.slopes)
    for i, a in enumerate(model.slopes):
        work.theta[first + i] = between.coefficients[a, 0]


@helper_in_place
def set_within(model: SlopesModel, block: Block, work: Work) -> None:
    within, x = work.within, model.within.covariates
    regress(model.within, work.theta, block.origin, within)
    for a in range(model.within.modelled):
        within.coefficients[a, 0] -= block.origin[x + a]
    for term in model.terms:
        if not term.regressor:
            mean = work.between.coefficients[model.integrated + term.effect, 0]
            within.coefficients[term.source - x, 0] += mean
    set_residual(model.terms, within, work.rows)
    if block.complete:
        set_pattern(within, work.all_seen, work.rows)


@helper_in_place
def set_prior(model: SlopesModel, block: Block, work: Work) -> None:
    """Give the effects their means for these clusters at the node, and the outcomes' values."""
    between, effects, k = work.between, work.effects, model.integrated
    covariates, first = model.between.covariates, len(work.theta) - len(model.slopes)
    for a in range(model.between.modelled):
        mean = lanes.splat(0.0)
        for c in range(covariates):
            mean += between.coefficients[a, 1 + c] * block.between[0, c]
        for j in range(min(a + 1, k)):
            mean += between.residual[a, j] * work.z[j]
        if a < k:
            work.theta[first + a] = between.coefficients[a, 0] + mean
        else:
            effects.mean[a - k] = mean
    lanes.clear(effects.precision)
    lanes.clear(effects.score)
    for a in range(model.outcomes):
        expected = between.coefficients[k + a, 0] - block.between_origin[covariates + a]
        effects.score[a] = block.between[0, covariates + a] - expected
        effects.seen[a] = block.between[1, covariates + a]


@helper_in_place
def _add_by_mean(a: int, slope: Lanes, block: Block, work: Work) -> None:
    """Pass on the derivative by the clusters' prior mean of a variable of level 2."""
    between = work.between
    between.by_coefficients[a, 0] += slope
    for c in range(1, between.coefficients.shape[1]):
        between.by_coefficients[a, c] += slope * block.between[0, c - 1]
    for j in range(min(a + 1, len(work.z))):
        between.by_residual[a, j] += slope * work.z[j]


@helper_in_place
def add_clusters(model: SlopesModel, block: Block, work: Work) -> Lanes:
    """Return the block's deviance at the node, but for the part that `differentiate` returns."""
    rows, effects = work.rows, work.effects
    for cell in range(len(block.products)):
        if not block.complete:
            set_pattern(work.within, block.seen[cell, 0], rows)
        add_evidence(model.terms, rows, block.products[cell], effects)
    value = condition(effects, model.outcomes)
    for cell in range(len(block.products)):
        add_expected(model.terms, effects, block.products[cell], rows)
        if not block.complete:
            set_pattern(work.within, block.seen[cell, 0], rows)
            value += settle(rows, work.within)
    for a in range(len(effects.mean)):
        _add_by_mean(model.integrated + a, effects.by_mean[a], block, work)
    return value


@helper_in_place
def _add_by_effects(model: SlopesModel, work: Work) -> None:
    """Add to the gradient what the paths do to the slopes' columns of H."""
    total, x = work.within.implied.total, model.within.covariates
    for i, term in enumerate(model.terms):
        for cell in model.within.ram.cells:
            is_free_path = cell.kind == PATH and cell.parameter >= 0
            if term.regressor and is_free_path and model.within.ram.reaches[cell.b, term.source]:
                slope = lanes.splat(0.0)
                for a in range(model.within.modelled):
                    slope += work.rows.by_effects[a, i] * total[x + a, cell.a]
                work.gradient[cell.parameter] += cell.value * slope * total[cell.b, term.source]
    lanes.clear(work.rows.by_effects)


@helper_in_place
def differentiate(model: SlopesModel, block: Block, work: Work) -> Lanes:
    """Fill the gradient for the clusters added since last time; return their deviance's rest."""
    value = settle(work.rows, work.within) if block.complete else lanes.splat(0.0)
    lanes.clear(work.gradient)
    add_gradient(model.within, work.within, work.gradient)
    _add_by_effects(model, work)
    k, first = model.integrated, len(work.theta) - len(model.slopes)
    for a in range(k):
        _add_by_mean(a, work.gradient[first + a], block, work)
    for a in range(len(work.effects.mean)):
        for b in range(a + 1):
            work.between.by_residual[k + a, k + b] = work.effects.by_covariance[a, b]
    lanes.clear(work.effects.by_covariance)
    integration.unsplit(work.between.residual, k, work.between.by_residual)
    add_gradient(model.between, work.between, work.gradient)
    return value
