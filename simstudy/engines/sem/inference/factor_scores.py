"""Regression scores: each factor's expectation given all that is observed in its cluster."""

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.fitting.normal_fit import NormalFit
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.objectives.missing import fiml
from simstudy.engines.sem.objectives.three_levels import incomplete
from simstudy.engines.sem.observed.sites import ThreeLevelSample
from simstudy.models.lavaan import ram
from simstudy.models.lavaan.syntax.parameters import group_suffix
from simstudy.models.lavaan.syntax.table import Table


def _residuals(fit: NormalFit, r: int, g: int) -> list[Floats]:
    """Return each level's units' precision-weighted residuals, which scores are linear in."""
    structure, sample = fit.structure, fit.samples[g]
    implied = structure.implied(fit.theta[r : r + 1], observable=True)[g]
    moments = Moments.of(implied, len(structure.items)).take(0)
    data = sample.patterns(r, by_row=True)
    of_rows = np.ones(len(data.cells.rows), bool)
    of_rows[data.cells.bounds[1:] - 1] = not data.lent.any()
    if isinstance(sample, ThreeLevelSample):
        whole = incomplete.state_at(sample.site_patterns(r, by_row=True), moments)
        assert whole is not None
        return [whole.residual[of_rows], whole.clusters.residual, whole.sites.residual]
    state = fiml.state_at(data, moments)
    assert state is not None
    by_row, by_cluster = state.posterior.r[of_rows], state.posterior.h
    if size := structure.layout.population_size:  # members of a finite cluster covary by -W / N
        both, members = structure.layout.both, np.diff(data.cells.bounds) - data.lent.any()
        by_row[:, both] -= np.repeat(by_cluster[:, both], members, axis=0) / size
    return [by_row, by_cluster]


def _names(table: Table) -> dict[tuple[int, str], str]:
    """Name each level's factors. A name that a lower level has too ends in its own, as .l2."""
    found: dict[tuple[int, str], str] = {}
    for level in table.levels:
        for name in table.at(level).latent:
            found[level, name] = name + f".l{level}" * (name in found.values())
    return found


def scores(fit: NormalFit, r: int, g: int) -> dict[str, tuple[int, Floats, float]]:
    """Return, for the factors of one data set's group, their level, scores and squared determinacy.

    A factor has a score for each unit of its level.
    """
    structure, p = fit.structure, len(fit.structure.items)
    table = structure.table.groups[structure.labels[g]]
    levels = structure.implied(fit.theta[r : r + 1])[g]
    residuals = _residuals(fit, r, g)
    found = {}
    for (level, factor), name in _names(table).items():
        _, (covariance,), (mean,) = levels[level - 1]
        f = ram.variables(table, structure.items, level)[factor]
        centred = residuals[level - 1] @ covariance[:p, f]
        with np.errstate(all="ignore"):
            share = np.mean(centred**2) / covariance[f, f]
        found[name] = level, mean[f] + centred, float(share)
    return found


def determinacies(fit: NormalFit) -> dict[str, Floats]:
    """Return the correlation of each factor with its scores: the ratio of their SDs."""
    found: dict[str, Floats] = {}
    for g, (label, table) in enumerate(fit.structure.table.groups.items()):
        names, suffix = list(_names(table).values()), group_suffix(label)
        shares = np.full((len(names), len(fit)), np.nan)
        for r in fit.sets.tolist():
            shares[:, r] = [share for _, _, share in scores(fit, r, g).values()]
        roots = np.sqrt(np.where(shares >= 0, shares, np.nan))
        found |= {
            f"determinacy({name}){suffix}": own for name, own in zip(names, roots, strict=True)
        }
    return found
