"""The fixed effects of some fits, by each `df_method`."""

from collections.abc import Callable

import numpy as np

from simstudy.core import Floats, InputError
from simstudy.engines.mixed.gaussian.estimates import Solution
from simstudy.engines.mixed.gaussian.objectives import Structured
from simstudy.engines.mixed.gaussian.small_samples.cr2 import ClusterRobust, Clusters, adjust
from simstudy.engines.mixed.gaussian.small_samples.kenward_roger import KenwardRoger
from simstudy.engines.mixed.gaussian.small_samples.satterthwaite import Satterthwaite, Sensitivity
from simstudy.engines.mixed.inference.effects import FixedEffects
from simstudy.engines.mixed.model.sample import Sample
from simstudy.numerics.optimise.query import End

LARGEST_CLUSTER = 2000  # rows, for CR2 with a structure of residuals


def _sensitivity(solution: Solution, shrinkage: Floats, spread: Floats) -> Sensitivity:
    """`shrinkage` (fits, A) is how the logarithm of the scale falls with each parameter."""
    half = solution.whitener[:, :-1, :-1] * np.sqrt(solution.residual)[:, None, None]
    quadratics = solution.found.point.quadratics[..., :-1, :-1]
    changes = quadratics - shrinkage[..., None, None] * np.eye(half.shape[1])
    df = np.where(solution.found.end == End.minimum, solution.df, np.nan)
    return Sensitivity(half, changes, spread, df)


def satterthwaite(solution: Solution, sample: Sample) -> FixedEffects:
    own = _sensitivity(solution, solution.shrinkage[:, 0], solution.covariance)
    return Satterthwaite(solution.fixed, own.half @ own.half.mT, own)


def kenward_roger(solution: Solution, sample: Sample) -> FixedEffects:
    """Weigh by the expected information; with a correlation, by the observed one if it exists."""
    found = solution.found
    point = found.point
    converged = found.end == End.minimum
    observed = ~found.on_bound.any(axis=1) & bool(solution.structure.residual.correlation)
    expected = converged & ~observed
    spread = solution.covariance.copy()
    spread[expected] = 2 * np.linalg.inv(point.expected[expected])
    shrinkage = point.trace / solution.df[:, None]
    shrinkage[observed] = solution.shrinkage[observed, 0]
    own = _sensitivity(solution, shrinkage, spread)

    count, parameters, p, _ = own.changes.shape
    products = solution.objective.weighted_products(np.flatnonzero(converged), point, spread)
    quadratics = point.quadratics[..., :-1, :-1].reshape(count, parameters * p, p)
    weighted = (spread @ quadratics.reshape(count, parameters, p * p)).reshape(quadratics.shape)
    bias = products[:, :-1, :-1] - quadratics.mT @ weighted
    covariance = own.half @ (np.eye(p) + bias + bias.mT) @ own.half.mT
    return KenwardRoger(solution.fixed, covariance, own)


def cr2(solution: Solution, sample: Sample) -> FixedEffects:
    structure = solution.structure
    found = solution.found
    sets = solution.objective.sets
    units, counts = sample.clusters()
    if not structure.residual.is_plain:
        starts = np.repeat(sample.kept[:-1], sample.sizes)
        if np.bincount(units + starts).max(initial=0) > LARGEST_CLUSTER:
            raise InputError(
                f"with dispersion or correlation, cr2 takes clusters of up to {LARGEST_CLUSTER:,} "
                "rows. Use another df_method."
            )
    occasions = sample.occasions(structure)._replace(clusters=units)
    cut = Structured(structure, solution.data, solution.objective.reml, occasions)
    spans = np.c_[cut.ends[:-1], cut.ends[1:]][sets]
    clusters = Clusters.blank(counts[sets], len(structure.fixed))
    fits = np.flatnonzero(found.end == End.minimum)
    point = found.point._replace(whitener=cut.facts.fixed_root[sets] @ solution.whitener)
    adjust(cut.reduced, spans, fits, point, len(structure.pairs), cut.entries, clusters)
    half = _sensitivity(solution, solution.shrinkage[:, 0], solution.covariance).half
    return ClusterRobust(solution.fixed, half, solution.df, clusters)


METHODS: dict[str, Callable[[Solution, Sample], FixedEffects]] = {
    "satterthwaite": satterthwaite,
    "kenward_roger": kenward_roger,
    "cr2": cr2,
}
