"""Where a normal model misfits: its residuals, and its modification indices."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, product

import numpy as np

from simstudy.engines.sem.fitting.normal_fit import NormalFit
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.fitting.reference import as_theta, saturated_structure
from simstudy.engines.sem.inference.assessment import ByParameter
from simstudy.engines.sem.model.jacobian import jacobians
from simstudy.engines.sem.model.layout import predictors
from simstudy.engines.sem.model.means import held_means
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.packing import square
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.objectives.objective import chunks
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.table import Table
from simstudy.numerics.linalg.batched import correlations, diagonal, inverse


def residuals(fit: NormalFit, saturated: Sequence[Moments]) -> ByParameter:
    """Return the moments' residuals: raw, as correlations, and over their SE.

    Under the model, a residual's variance is that of the saturated estimate less that of the
    implied one, both by the expected information.
    """
    structure, full = fit.structure, saturated_structure(fit.structure.layout)
    rows = [(k, row) for k, row in full.rows_of.items() if row.op == "~~"]
    own = [k for k, _ in rows]
    p = len(structure.items)
    names, parts = [], []
    place = {name: i for i, name in enumerate(structure.items)}
    packed = [
        (r.level - 1) * p * (p + 1) // 2 + square(p)[place[r.lhs], place[r.rhs]] for _, r in rows
    ]
    theta = fit.centred[fit.sets]
    covariance = fit.expected_covariance(fit.problem.derivatives(fit.sets, theta).hessian)
    for g, (label, levels) in enumerate(
        zip(structure.labels, structure.implied(theta), strict=True)
    ):
        names += [row._replace(group=label).name for _, row in rows]
        pair = [as_theta(full, m)[:, own] for m in (saturated[g], fit.moments[g])]
        scaled = [
            as_theta(full, Moments(m.mean, tuple(map(correlations, m.covariances))))[:, own]
            for m in (saturated[g], fit.moments[g])
        ]
        whole, problem = np.full(pair[0].shape, np.nan), Problem(full, [fit.samples[g]])
        for sets in chunks(fit.sets, full.free):
            hessian = problem.derivatives(sets, as_theta(full, fit.moments[g].take(sets))).hessian
            whole[sets] = 2 * diagonal(inverse(hessian))[:, own]
        model = structure.uncorrected.whole_models[g]
        slopes = np.ascontiguousarray(jacobians(model, levels)[:, :, packed])
        among = covariance[:, model.places][:, :, model.places]
        explained = ((among @ slopes) * slopes).sum(axis=1)
        left = whole - fit.spread(explained)
        raw = pair[0] - pair[1]
        z = raw / np.sqrt(np.where(left > 1e-7 * whole, left, np.nan))
        parts.append((raw, scaled[0] - scaled[1], z))
    columns = map(np.hstack, zip(*parts, strict=True))
    return ByParameter(names, dict(zip(("residual", "correlation", "z"), columns, strict=True)))


def _candidates(structure: Structure) -> list[Parameter]:
    """Return the fixed and the tied rows, and the absent loadings, covariances and regressions."""
    rows, numbers = structure.table.rows, structure.numbers
    tied = np.bincount(numbers[numbers >= 0], minlength=structure.size) > 1
    found = [
        Parameter(*r[:4], group=r.group)
        for r, k in zip(rows, numbers, strict=True)
        if k < 0 or tied[k]
    ]
    for (label, table), level in product(structure.table.groups.items(), structure.layout.numbers):
        block, covariates = table.at(level), predictors(table, level)
        items, factors = [name for name in block.observed if name not in covariates], block.latent
        outcomes = block.sides("~", "lhs")
        indicators = [n for n in items if n in block.sides("=~", "rhs")]
        regressed = dict.fromkeys(outcomes + block.sides("~", "rhs"))
        absent = [
            *((f, "=~", item) for f, item in product(factors, indicators)),
            *((a, "~~", b) for names in (items, factors) for a, b in combinations(names, 2)),
            *((a, "~", b) for a, b in product(outcomes, regressed) if a != b),
            *((y, "~", x) for y, x in product(indicators, covariates) if y not in outcomes),
        ]
        keys = {row.key for row in block.rows}
        added = (Parameter(*parts, level, group=label) for parts in absent)
        found += [row for row in added if row.key not in keys]
    return found


def with_candidates(structure: Structure) -> tuple[Table, list[int]]:
    """Return the table with a further row that adds to each candidate, and all its held rows."""
    rows = structure.table.rows
    table = Table((*rows, *_candidates(structure)), structure.table.definitions)
    return table, [*structure.held, *range(len(rows), len(table.rows))]


@lru_cache(maxsize=64)
def _extended(structure: Structure) -> Structure:
    table, held = with_candidates(structure)
    return Structure(table, structure.layout, held)


def modification_indices(fit: NormalFit) -> ByParameter:
    """Return the candidates' score tests, with the expected information, and expected changes.

    Both are NaN for a parameter that could not be identified if it were freed.
    """
    extended, q, size = _extended(fit.structure), fit.structure.free, fit.structure.size
    names = extended.table.names[len(fit.structure.table.rows) :]
    problem = Problem(extended, fit.samples, np.zeros((len(fit), len(extended.held))))
    # A new path would change which means can make up for centring, unless all items' are free.
    means = len(fit.structure.intercepts) + int(held_means(fit.structure).sum())
    free_means = means >= len(fit.samples) * len(extended.items)
    theta = fit.centred if free_means else fit.theta
    problem.offsets = fit.problem.offsets * free_means
    mi, epc = np.full((2, len(fit), len(names)), np.nan)
    for sets in np.array_split(fit.sets, 1 + len(fit.sets) * extended.size**2 // 4_000_000):
        at = problem.derivatives(sets, np.pad(theta[sets], [(0, 0), (0, len(names))]))
        cross = np.ascontiguousarray(at.hessian[:, size:, :q])
        along = cross @ fit.expected_covariance(np.ascontiguousarray(at.hessian[:, :q, :q])) / 2
        own = diagonal(at.hessian)[:, size:]
        slope = at.gradient[:, size:] - (along @ at.gradient[:, :q, None])[..., 0]
        left = own - (along * cross).sum(axis=2)
        left[~(left > 1e-8 * own)] = np.nan
        mi[sets], epc[sets] = slope**2 / (2 * left), -slope / left
    return ByParameter(names, {"mi": mi, "epc": epc})
