"""Search again where a weak factor might explain another pattern of covariances better.

The likelihood can have a local maximum for each such pattern. So where a fit leaves a pattern
unexplained that is comparable in size to a factor, that factor is restarted along it.
"""

from collections import Counter, defaultdict
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.objectives.objective import Objective
from simstudy.engines.sem.settings import Search
from simstudy.numerics.optimise.query import End, Minimum

COMPARABLE = 0.25  # of the variance that the factor explained at the start
ITERATIONS = 20
BETTER = 1e-4  # in the deviance


class OpenFactor(NamedTuple):
    """A factor that can point anywhere: it has one fixed value, and no ties or start values."""

    group: int
    level: int
    items: list[int]
    loadings: list[int]  # rows of the table
    variance: int


@lru_cache(maxsize=256)
def open_factors(structure: Structure) -> list[OpenFactor]:
    rows, numbers = structure.table.rows, structure.numbers.tolist()
    found = []
    restricted = structure.space(False).restricted
    uses = Counter(numbers)
    by_lhs = defaultdict(list)
    for i, row in enumerate(rows):
        by_lhs[row.group, row.level, row.lhs].append(i)
    for (g, (label, table)), level in product(
        enumerate(structure.table.groups.items()), structure.layout.numbers
    ):
        for name in table.at(level).latent:
            own = by_lhs[label, level, name]
            loadings = [i for i in own if rows[i].op == "=~" and rows[i].value != 0]
            variance = next(i for i in own if rows[i].is_variance)
            free = [i for i in (*loadings, variance) if numbers[i] >= 0]
            if (
                len(free) == len(loadings) > 2
                and (variance in free or structure.fixed[variance] > 0)
                and all(uses[numbers[i]] == 1 and rows[i].start is None for i in free)
                and not restricted[structure.numbers[free]].any()
                and all(rows[i].rhs in structure.items for i in loadings)
            ):
                items = [structure.items.index(rows[i].rhs) for i in loadings]
                found.append(OpenFactor(g, level, items, loadings, variance))
    return found


def restart_factors(problem: Objective, sets: Ints, found: Minimum, search: Search) -> Bools:
    """Put any higher maximum into `found`. Return where a higher point is no maximum."""
    structure, surpassed = problem.structure, np.zeros(len(sets), bool)
    if not (factors := open_factors(structure)):
        return surpassed
    usual = structure.values(problem.whole(sets, found.start))
    implied = structure.moments(problem.whole(sets, found.theta))
    starts, strongest = found.start.copy(), np.full(len(sets), COMPARABLE)
    strongest[(found.end != End.minimum) & (found.end != End.ridge)] = np.inf
    again = np.zeros(len(sets), bool)
    for factor in factors:
        sample = problem.samples[factor.group]
        units = sample.targets.sds[sets][:, factor.items]
        k = factor.level - 1
        left = sample.moments.covariances[k][sets] - implied[factor.group].covariances[k]
        left = left[:, factor.items][:, :, factor.items] / (units[:, :, None] * units[:, None, :])
        explained = usual[:, factor.variance] * sum((usual[:, factor.loadings] / units).T ** 2)
        # No eigenvalue exceeds the root of the sum of squares, which is far cheaper.
        near = np.flatnonzero(np.sqrt((left**2).sum(axis=(1, 2))) > 0.999 * strongest * explained)
        sizes, patterns = np.linalg.eigh(left[near])
        wins = sizes[:, -1] > (strongest * explained)[near]
        near, size = near[wins], sizes[wins, -1]
        axis = patterns[wins, :, -1] * units[near] * np.sqrt(size)[:, None]
        starts[near] = _along(structure, factor, found.start[near], axis)
        strongest[near], again[near] = size / explained[near], True

    if len(fits := np.flatnonzero(again)):
        brief = search._replace(max_iterations=min(search.max_iterations, ITERATIONS))
        second = problem.maximise(sets[fits], brief, starts[fits])
        higher, verified = second.value < found.value[fits] - BETTER, second.end == End.minimum
        surpassed[fits] = higher & ~verified & (found.end[fits] == End.minimum)
        found.put(fits[higher & verified], second.take(higher & verified))
    return surpassed


def _along(structure: Structure, factor: OpenFactor, theta: Floats, axis: Floats) -> Floats:
    """Return `theta` with the factor's loadings times its SD equal to `axis`."""
    numbers, fixed = structure.numbers[factor.loadings], structure.fixed[factor.loadings]
    if structure.numbers[factor.variance] < 0:
        sd = np.full((len(axis), 1), np.sqrt(structure.fixed[factor.variance]))
    else:
        sd = axis[:, numbers < 0] / fixed[numbers < 0]
        theta[:, structure.numbers[factor.variance]] = sd[:, 0] ** 2
    theta[:, numbers[numbers >= 0]] = axis[:, numbers >= 0] / np.where(sd == 0, np.nan, sd)
    return theta
