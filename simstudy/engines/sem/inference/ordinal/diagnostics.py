"""Where an ordinal model misfits: its residuals, and its modification indices."""

from functools import lru_cache

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.fitting.ordinal_fit import OrdinalFit
from simstudy.engines.sem.inference.assessment import ByParameter
from simstudy.engines.sem.inference.diagnostics import with_candidates
from simstudy.engines.sem.inference.ordinal.goodness import correlation_residuals, weighted_groups
from simstudy.engines.sem.model.ordinal import OrdinalStructure
from simstudy.engines.sem.model.statistics import Kind
from simstudy.engines.sem.objectives.implied_statistics import by_all_parameters
from simstudy.engines.sem.objectives.sandwich import products_of
from simstudy.models.lavaan.syntax.parameters import group_suffix
from simstudy.numerics.linalg.batched import diagonal, inverse


def residuals(fit: OrdinalFit) -> ByParameter:
    """Return the covariances' residuals: raw, as correlations, and over their errors."""
    statistics = fit.structure.statistics
    chosen = np.flatnonzero(statistics.kind == Kind.covariance)
    cells = statistics.level[chosen] - 1, statistics.first[chosen], statistics.second[chosen]
    groups = weighted_groups(fit)
    products = products_of(groups)
    bread = inverse(products.information)
    covariance = bread @ products.meat @ bread
    names = []
    columns: dict[str, list[Floats]] = {"residual": [], "correlation": [], "z": []}
    for g, (label, own) in enumerate(zip(fit.structure.labels, groups, strict=True)):
        names += [statistics.names[i] + group_suffix(label) for i in chosen]
        raw = fit.own(fit.problem.values[g]) - fit.points[g].values
        alone = diagonal(own.covariance)
        fitted = covariance @ own.jacobian - 2 * bread @ products.with_statistics[g]
        variance = alone + (own.jacobian * fitted).sum(axis=1)
        z = raw / np.sqrt(np.where(variance > 1e-8 * alone, variance, np.nan))
        columns["residual"].append(raw[:, chosen])
        columns["correlation"].append(correlation_residuals(fit, g).swapaxes(0, 1)[:, *cells])
        columns["z"].append(z[:, chosen])
    return ByParameter(names, {kind: fit.spread(np.hstack(own)) for kind, own in columns.items()})


@lru_cache(maxsize=64)
def _extended(structure: OrdinalStructure) -> OrdinalStructure:
    table, held = with_candidates(structure)
    return OrdinalStructure(table, structure.layout, structure.ordinal, held)


def modification_indices(fit: OrdinalFit) -> ByParameter:
    """Return the candidates' falls in `chisq`, score tests of 1 df, and expected changes.

    All are NaN for a parameter that could not be identified if it were freed.
    """
    extended = _extended(fit.structure)
    names = extended.table.names[len(fit.structure.table.rows) :]
    theta = np.pad(fit.given, [(0, 0), (0, len(names))])
    groups = weighted_groups(fit)
    slopes = [
        own.slopes(own.at(theta)).jacobian[:, fit.structure.free :]
        for own in by_all_parameters(extended, len(names))
    ]
    cross = sum(
        (own * group.weights[:, None]) @ group.jacobian.swapaxes(1, 2)
        for own, group in zip(slopes, groups, strict=True)
    )
    along = cross @ inverse(products_of(groups).information)
    whole, left, variance, pull = np.zeros((4, len(theta), len(names)))
    for g, group in enumerate(groups):
        across = slopes[g] - along @ group.jacobian
        weighted = across * group.weights[:, None]
        misfit = np.nan_to_num(fit.own(fit.problem.values[g]) - fit.points[g].values)
        whole += (slopes[g] ** 2 * group.weights[:, None]).sum(axis=2)
        left += (weighted * across).sum(axis=2)
        variance += (weighted @ group.covariance * weighted).sum(axis=2)
        pull += (weighted @ misfit[..., None])[..., 0]
    pull[~(left > 1e-8 * whole)] = np.nan
    with np.errstate(all="ignore"):
        columns = {"mi": pull**2 / left, "mi_scaled": pull**2 / variance, "epc": pull / left}
    return ByParameter(names, {kind: fit.spread(own) for kind, own in columns.items()})
