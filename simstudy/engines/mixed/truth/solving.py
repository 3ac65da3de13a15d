"""Write what a population's parameters multiply in terms of what a model's do."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, InputError, Ints, Streams
from simstudy.engines.mixed.model.sample import Sample
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.population.source import MixedPopulation
from simstudy.engines.mixed.truth.recoding import Projection, Side, complete_rows
from simstudy.models.formula.columns import Column, column_name, meaning

DRAWS, DRAWS_IF_LARGE, LARGE = 12, 3, 20_000  # data sets, which tell what depends on the sample
BY_SAMPLE = "the coding differs from sample to sample"
UNIDENTIFIED = "the design cannot tell it from other parameters"
AMBIGUOUS = "the model lacks {}, and no generating value has the same meaning"


class Piece(NamedTuple):
    """What one parameter multiplies, in the mean or in the covariance."""

    name: str
    level: Hashable  # None for the mean
    meaning: Hashable
    variables: frozenset[str]


class Solved(NamedTuple):
    values: Floats  # NaN where there is none
    reasons: list[str]
    exact: bool | None  # whether they reproduce the population
    moved: bool = False  # whether a level's variance is carried by another
    lacking: tuple[Piece, ...] = ()  # what the model does not span of the population


def piece_of(name: str, level: Hashable, *columns: Column) -> Piece:
    variables = (name for c in columns for atom, _ in c for name in atom.inputs)
    return Piece(name, level, (level, frozenset(map(meaning, columns))), frozenset(variables))


def samples_of(
    structure: Structure, population: MixedPopulation, complete: bool = True
) -> Iterator[tuple[Sample, Ints]]:
    """Yield some data sets as a model reads them, with the rows that it can use."""
    for seed in range(DRAWS if population.rows < LARGE else DRAWS_IF_LARGE):
        with suppress(InputError):
            sample = Sample(population.draw(Streams.numbered(seed), complete), structure.formula)
            if len(rows := complete_rows(sample)):
                yield sample, rows


def projections(
    structure: Structure, population: MixedPopulation, columns: Callable[..., list[Floats]]
) -> Iterator[Projection]:
    """Project the population's columns on the model's, in one data set after another."""
    for sample, rows in samples_of(structure, population):
        sides = Side(structure, sample, rows), Side(population.structure, sample, rows)
        with suppress(InputError):  # the model cannot be fitted to this data set
            yield Projection(*columns(*sides))


def _stand_ins(own: list[Piece], extra: list[Piece], lacking: list[Piece]) -> Bools:
    """Mark what changes its meaning where an extra term stands in for one, as log(x) for x."""
    touched: dict[Hashable, frozenset[str]] = {}
    for a, b in ((a, b) for a in extra for b in lacking if a.level == b.level):
        if a.variables & b.variables or not b.variables:
            touched[a.level] = touched.get(a.level, frozenset()) | a.variables | b.variables
    marks = (
        p.level in touched and bool(not p.variables or p.variables & touched[p.level]) for p in own
    )
    return np.fromiter(marks, bool)


def solve(
    own: list[Piece],
    given: list[Piece],
    values: Floats,
    projections: Iterator[Projection],
    is_possible: Callable[[Floats], bool] = lambda solution: True,
) -> Solved:
    """Return the model's solution if it is exact, and else the values of what the model spans."""
    twins = np.reshape([a.meaning == b.meaning for a in own for b in given], (len(own), len(given)))
    twins = twins.astype(bool) & (twins.cumsum(axis=0) == 1)
    copied = twins.any(axis=0)
    used = values != 0
    reasons = np.full(len(own), "", object)
    if copied[used].all():
        return Solved(twins @ values, reasons.tolist(), True)
    draws: list[Projection] = []
    for draw in projections:
        draws.append(draw)
        if draw.identified.all() and not (
            draw.spans(values) or (draw.spanned > copied)[used].any()
        ):
            break  # nothing is recoded
    rank = max((draw.rank for draw in draws), default=0)
    draws = [draw for draw in draws if draw.rank == rank]  # a cell may be empty by chance
    exact = all(draw.spans(values) for draw in draws) if draws else None
    spanned = np.all([draw.spanned for draw in draws], axis=0) | copied if draws else copied
    taken = values * (spanned | bool(exact))
    weights = np.array([np.where(copied, twins, draw.weights) for draw in draws] or [twins], float)
    noise = np.max([d.noise * ~copied for d in draws] or [0 * twins], axis=0) @ np.abs(taken)
    solutions = weights @ taken
    solutions[np.abs(solutions) <= noise] = 0
    reasons[np.ptp(solutions, axis=0) > 2 * noise] = BY_SAMPLE
    if draws and not draws[0].identified.all():
        reasons[~draws[0].identified] = UNIDENTIFIED
    elif exact and not all(map(is_possible, solutions)):
        exact = False
        reasons[noise > 0] = "the population's covariances would take an impossible value here"
    lacking = list(compress(given, used & ~spanned))
    if not exact and lacking:
        unclear = _stand_ins(own, list(compress(own, ~twins.any(axis=1))), lacking)
        unclear |= draws[0].overlap() if draws else False
        # A term is not null where the effect of its variable lies in one that the model lacks.
        effects = {name for piece in lacking if piece.level is None for name in piece.variables}
        unclear |= (solutions[0] == 0) & np.array([bool(p.variables & effects) for p in own], bool)
        reasons[unclear] = AMBIGUOUS.format(", ".join(piece.name for piece in lacking))
    rounded = np.where(noise > 0, [float(f"{v:.12g}") for v in solutions[0]], solutions[0])
    moved = any(own[a].level != given[b].level for a, b in np.argwhere(weights[0] * taken))
    return Solved(
        np.where(reasons == "", rounded, np.nan), reasons.tolist(), exact, moved, tuple(lacking)
    )


def recoded(
    structure: Structure,
    population: MixedPopulation,
    own: Sequence[Column],
    given: Sequence[Column],
    values: Floats,
    names: Sequence[str] = (),
) -> Solved:
    """Write `values` times a population's columns in a model's `own`. Reasons use their `names`."""

    def columns(mine: Side, other: Side) -> list[Floats]:
        return [mine.columns(own), other.columns(given)]

    named = zip(names or map(column_name, given), given, strict=False)
    wanted = [piece_of("", None, column) for column in own]
    offered = [piece_of(name, None, column) for name, column in named]
    return solve(wanted, offered, values, projections(structure, population, columns))
