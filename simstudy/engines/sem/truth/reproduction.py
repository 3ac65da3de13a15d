"""Does a model reproduce a population: its scores, and the data as they are recorded?"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.population.source import SemPopulation
from simstudy.engines.sem.settings import ModelSettings
from simstudy.engines.sem.truth.densities import solve_by_densities
from simstudy.engines.sem.truth.population_fit import Solution, solutions_of
from simstudy.engines.sem.truth.recorded_moments import (
    ignores_clusters,
    is_selected,
    recorded_moments,
    score_moments,
)
from simstudy.models.lavaan.truth.together import alike


class Solved(NamedTuple):
    """A model's solution for a population's scores, and whether it is true of the recorded data."""

    solution: Solution | None = None
    null_true: bool | None = None


def solved(
    structure: Structure,
    populations: Sequence[SemPopulation],
    hints: Sequence[Mapping[str, float]],
    settings: ModelSettings,
) -> list[Solved]:
    """Solve the model in populations of one `form`.

    Whether it is true is undecided where answers or selection may have changed that, or where
    finite clusters of several sizes disagree.
    """
    if structure.layout.has_slopes:
        pairs = zip(populations, hints, strict=True)
        return [solved_with_slopes(structure, own, hint, settings) for own, hint in pairs]
    first = populations[0]
    of_sites = ignores_clusters(settings, first)
    scores = [score_moments(structure, own, of_sites=of_sites) for own in populations]
    if not alike([bool(own) for own in scores]):
        return [Solved()] * len(populations)
    of_sites &= structure.layout.levels > 1
    solve = partial(
        solutions_of,
        structure.uncorrected,
        bounded=settings.search.bounded,
        singletons=first.singletons and not of_sites,
    )
    solutions = solve(list(filter(None, scores)), hints)
    if of_sites:  # how much of the clusters' variance passes to the sites depends on the sizes
        return list(map(Solved, solutions))

    changed = first.answers.changed & set(structure.items)
    as_scores = (
        set() if changed else {structure.layout.population_size}
    )  # sizes that change nothing
    outcomes: list[set[bool | None]] = [set() for _ in populations]
    recorded, owners = [], []
    for i, population in enumerate(populations):
        if changed or as_scores & population.members:
            outcomes[i].add(solutions[i].reproduces)
        for members in population.members - as_scores:
            if moments := recorded_moments(structure, population, members):
                recorded.append(moments)
                owners.append(i)
            else:
                outcomes[i].add(None)
    of_data = solve(recorded, [hints[i] for i in owners]) if owners else []
    for i, solution in zip(owners, of_data, strict=True):
        outcomes[i].add(solution.reproduces)
    selected = is_selected(structure.layout, first, settings.missing == "listwise")
    doubtful = selected or (changed and not first.normal)
    return [
        Solved(solution, None if len(own) > 1 or (doubtful and True in own) else own.pop())
        for solution, own in zip(solutions, outcomes, strict=True)
    ]


def solved_with_slopes(
    structure: Structure,
    population: SemPopulation,
    hint: Mapping[str, float],
    settings: ModelSettings,
    also_given: Collection[str] = (),
) -> Solved:
    """Do as `solved`, by the densities of normal scores. Anything else leaves it undecided."""
    if population.levels == 3:
        return Solved()
    groups, bounded = list(population.groups.values()), settings.search.bounded
    solution = solve_by_densities(
        structure, groups, hint, also_given, bounded, population.singletons
    )
    shaped = not (population.normal or population.has_slopes) or population.members != {None}
    if not solution or shaped or population.answers.changed & {*structure.items, *also_given}:
        return Solved(solution)
    selected = is_selected(structure.layout, population, settings.missing == "listwise")
    return Solved(solution, None if solution.reproduces and selected else solution.reproduces)
