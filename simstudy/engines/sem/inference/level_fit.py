"""The fit of one level, with the others saturated (Ryu and West 2009)."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import product

import numpy as np

from simstudy.core import Floats, InputError, Test
from simstudy.engines.sem.fitting.fitted import NOT_CONVERGED
from simstudy.engines.sem.fitting.normal_fit import NormalFit, fit_structure
from simstudy.engines.sem.inference.goodness import ChiSquares, rmsea_interval, tested, total
from simstudy.engines.sem.model.jacobian import moment_slopes
from simstudy.engines.sem.model.structure import Structure
from simstudy.models.lavaan.syntax.parameters import LEVELS, Parameter
from simstudy.models.lavaan.syntax.table import Table
from simstudy.numerics.statistics import chi_square


@lru_cache(maxsize=64)
def structures(model: Structure) -> dict[str, tuple[Structure, Structure]]:
    """Return each level's model and its baseline, both with the other levels saturated."""
    layout = model.layout
    if layout.levels == 1:
        raise InputError("level-specific fit needs a model with two levels or three.")

    def with_other(level: int, rows: Iterable[Parameter], source: Table) -> Structure:
        others = product(model.labels, (k for k in layout.numbers if k != level))
        saturated = (row for label, k in others for row in layout.rows(k, label))
        rows = sorted(
            (*rows, *saturated), key=lambda row: (model.labels.index(row.group), row.level)
        )
        return Structure.conditional(source.with_rows(rows), layout)

    found = {}
    for level, name in enumerate(LEVELS[: layout.levels], 1):
        groups = zip(model.labels, model.predictors, strict=True)
        apart = [row for label, own in groups for row in layout.rows(level, label, own[level - 1])]
        own = _identified(with_other(level, model.table.at(level).rows, model.table))
        found[name] = own, with_other(level, apart, Table(()))
    return found


def _identified(structure: Structure) -> Structure:
    """Fix the variances and means of factors that only ties to the other level identified."""
    table, space = structure.table, structure.space(False)
    p = len(structure.items)
    theta = np.random.default_rng(0).uniform(0.5, 1, (1, structure.size)) / np.sqrt(p)
    slopes = moment_slopes(structure, theta)[0].T
    slopes = slopes if space.basis is None else space.basis.T @ slopes
    rows = [structure.rows_of[k] for k in space.kept]
    scales = [
        i for i, r in enumerate(rows) if r.lhs in table.latent and (r.is_variance or r.op == "~1")
    ]
    kept = np.ones(len(rows), bool)
    rank = np.linalg.matrix_rank(slopes, rtol=1e-10)
    for i in scales:
        if kept.sum() > rank:
            kept[i] = False
            kept[i] = np.linalg.matrix_rank(slopes[kept], rtol=1e-10) < rank
    fixed = set(space.kept[~kept].tolist())
    changed = tuple(
        row._replace(value=float(row.is_variance)) if k in fixed else row
        for row, k in zip(table.rows, structure.numbers.tolist(), strict=True)
    )
    return Structure(table.with_rows(changed), structure.layout, structure.held)


def level_fit(fit: NormalFit, intervals: bool) -> tuple[dict[str, Test], dict[str, Floats]]:
    """Return each level's tests and indices. An RMSEA divides by its level's units."""
    settings = fit.settings.model_copy(
        update={"algorithm": "newton", "start": "data", "max_iterations": None, "tolerance": None}
    )
    tests: dict[str, Test] = {}
    indices: dict[str, Floats] = {}
    for k, (name, (structure, baseline)) in enumerate(structures(fit.structure).items()):
        own = fit_structure(structure, fit.samples, settings, {})
        null = fit_structure(
            baseline, fit.samples, settings.model_copy(update={"estimator": "ML"}), {}
        )
        test, groups = tested(own), len(fit.samples)
        units = total(s.counts[k] for s in fit.samples) / groups
        for key, whole in test.tests.items():
            kept = np.where(fit.converged, whole.statistic, np.nan)
            message = whole.message.put(~fit.converged, NOT_CONVERGED)
            tests[key.replace("chisq", f"chisq_{name}")] = chi_square(kept, whole.df, message)
        statistic = np.where(fit.converged, test.statistic, np.nan)
        gap = statistic + null.deviance - own.deviance
        found = ChiSquares(statistic, structure.df, gap, baseline.df, units).indices()
        indices |= {f"{key}_{name}": found[key] for key in ("rmsea", "cfi")}
        if intervals:
            indices |= rmsea_interval(statistic, structure.df, units, f"rmsea_{name}")
    order = sorted(tests, key=lambda name: (LEVELS.index(name.split("_")[1]), name))
    return {name: tests[name] for name in order}, indices
