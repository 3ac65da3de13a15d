"""The moments of a population as a model meets them: of the scores, and of what is recorded."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.population.settings import Holes
from simstudy.engines.sem.population.source import SemPopulation
from simstudy.engines.sem.settings import SITE, ModelSettings
from simstudy.models.lavaan.syntax.slopes import whole


def ignores_clusters(settings: ModelSettings, population: SemPopulation) -> bool:
    """Say whether a model's level 2 is the population's level 3."""
    return population.levels == 3 and settings.cluster == SITE


def score_moments(
    structure: Structure,
    population: SemPopulation,
    members: int | None = None,
    of_sites: bool = False,
) -> list[Moments] | None:
    """Return each group's moments of the model's items, if its layout can hold them.

    With `members`, they are those that samples of finite clusters of that size show. A model of
    fewer levels sees the sum of the upper ones; or if it is `of_sites`, of the lower.
    """
    if structure.labels != tuple(population.groups) or set(structure.items) - set(population.items):
        return None

    def compute() -> list[Moments] | None:
        groups = []
        for _, mean, (within, between, *top) in population.groups.values():
            between = between - within / members if members else between
            lower = [within + between] if of_sites else [within, between]
            groups.append((mean, *lower, *top))
        return _in_layout(structure.layout, population, groups)

    return population.memo.once((score_moments, structure.layout, members, of_sites), compute)


def recorded_moments(
    structure: Structure, population: SemPopulation, members: int | None
) -> list[Moments] | None:
    """Return the moments that the model must have to fit the data, with their answers.

    `members` is the size of finite clusters. The model's own correction is taken into them.
    """

    def compute() -> list[Moments] | None:
        groups, corrected = [], structure.layout.population_size
        for _, mean, (within, between, *top) in population.groups.values():
            between = between - within / members if members else between
            mean, within, between, *top = population.answers.moments(mean, within, between, *top)
            between = between + within / corrected if corrected else between
            groups.append((mean, within, between, *top))
        return _in_layout(structure.layout, population, groups)

    return population.memo.once((recorded_moments, structure.layout, members), compute)


def _in_layout(
    layout: Layout, population: SemPopulation, groups: Sequence[tuple[Floats, ...]]
) -> list[Moments] | None:
    order = [population.items.index(item) for item in layout.items]
    cells = np.ix_(order, order)
    found = [
        _laid_out(layout, mean[order], [own[cells] for own in levels]) for mean, *levels in groups
    ]
    return None if None in found else list(filter(None, found))


def is_selected(layout: Layout, population: SemPopulation, listwise: bool) -> bool:
    """Say whether values go missing by something that the fit does not condition on."""
    covariates = layout.all_covariates
    for name, rule in population.answers.missing.items():
        if name in layout.items and isinstance(rule, Holes) and rule.slope:
            drops_rows = listwise or covariates & {name, whole(name)}
            known = covariates if drops_rows else layout.items
            if rule.depends_on not in known:
                return True
    return False


def _laid_out(layout: Layout, mean: Floats, levels: list[Floats]) -> Moments | None:
    top, blank = layout.levels - 1, np.zeros_like(levels[0])
    levels = [*levels[:top], sum(levels[top:], blank), blank][: len(layout.named)]
    outside = [
        [i for i, name in enumerate(layout.items) if name not in own] for own in layout.named
    ]
    lowest = [layout.lowest(name) - 1 for name in layout.items]

    def has_any(levels: list[Floats], places: list[list[int]]) -> bool:
        return any(rows and own[rows].any() for own, rows in zip(levels, places, strict=True))

    if has_any(levels, [[i for i in rows if lowest[i] > k] for k, rows in enumerate(outside)]):
        return None
    if has_any(levels, outside):
        levels = _given_covariates(layout, levels)
    if not levels or has_any(levels, outside):
        return None
    if not all(levels[k][i, i] > 0 for i, k in enumerate(lowest)):
        return None
    return Moments(mean[None], tuple(own[None] for own in levels))


def _given_covariates(layout: Layout, levels: list[Floats]) -> list[Floats]:
    """Move all of each covariate's variance to its own level, if its slopes are alike at all."""
    total = sum(levels[1:], levels[0])
    noise = 1e-10 * np.sqrt(np.outer(np.diag(total), np.diag(total)))
    given = list(chain(*layout.conditioned))
    slopes = np.zeros_like(total)
    slopes[:, given] = total[:, given] @ np.linalg.inv(total[np.ix_(given, given)])
    rest = np.eye(len(total)) - slopes
    found = []
    for own, places in zip(levels, layout.conditioned, strict=True):
        if (np.abs(rest @ own) > noise)[:, given].any():
            return []
        explained = slopes[:, places] @ total[np.ix_(places, places)] @ slopes[:, places].T
        moved = rest @ own @ rest.T + explained
        found.append(np.where(np.abs(moved) > noise, moved, 0.0))
    return found
