"""Fit a model to exact moments: is its null hypothesis true, and is it nested in another?"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Ints
from simstudy.engines.sem.classes import exact_classes
from simstudy.engines.sem.data import Sample
from simstudy.engines.sem.population import SemPopulation
from simstudy.engines.sem.problem import Problem
from simstudy.engines.sem.reference import least_deviance
from simstudy.engines.sem.settings import Search
from simstudy.engines.sem.structure import Moments, Structure
from simstudy.numerics.query import End, Minimum

CLUSTERS = 1000  # in the data set that has the exact moments
EXACT = 1e-6  # the likelihood ratio on that data set below which the moments are reproduced
STARTS = 12
_verdicts: dict[object, tuple[bool | None, bool]] = {}  # which the cells of a grid often share


class ExactFit(NamedTuple):
    reproduces: bool
    end: End


def fit_to_moments(
    structure: Structure,
    moments: Sequence[Moments],
    sizes: Ints,
    hint: Mapping[str, float],
    bounded: bool = False,
) -> ExactFit:
    """Fit each group's moments. If the usual start misses them, try `hint` and scattered starts."""
    sizes = np.resize(sizes if structure.layout.levels == 2 else 1, CLUSTERS)
    samples = [
        Sample(structure.layout, exact_classes(m[0], w[0], b[0], sizes)) for m, w, b in moments
    ]
    problem = Problem(structure, samples, structure.read_moments(structure.held, moments))
    least = sum(least_deviance(sample)[0] for sample in samples)
    slack, search = EXACT + 1e-13 * abs(least), Search(bounded)

    sets = np.zeros(STARTS, np.int64)
    found = problem.maximise(sets[:1], search)
    if not found.value[0] - least < slack:
        usual = problem.start(sets)
        starts = usual * np.random.default_rng(0).lognormal(0, 0.5, usual.shape)
        starts[:, structure.intercepts] = usual[:, structure.intercepts]
        starts[0] = problem.start(
            sets[:1], np.array([hint.get(n, np.nan) for n in structure.names])
        )
        others = problem.maximise(sets, search, starts)
        best = np.argmin(np.nan_to_num(others.value, nan=np.inf))
        if not others.value[best] > found.value[0] - slack:
            found = Minimum._make(array[best : best + 1] for array in others)
    return ExactFit(bool(found.value[0] - least < slack), End(found.end[0]))


def generating_moments(structure: Structure, population: SemPopulation) -> list[Moments] | None:
    """Return each group's moments of the model's items, if its layout can hold them.

    A single-level model sees the sum of the two levels.
    """
    layout = structure.layout
    if structure.labels != tuple(population.groups) or set(layout.items) - set(population.items):
        return None
    order, found = [population.items.index(item) for item in layout.items], []
    for _, mean, *matrices in population.groups.values():
        within, between = (matrix[np.ix_(order, order)] for matrix in matrices)
        if layout.levels == 1:
            within, between = within + between, 0 * between
        varies = np.arange(len(order)) < layout.varying
        if between[: layout.only_within].any() or ((np.diag(within) > 0) != varies).any():
            return None
        found.append(Moments(mean[None, order], within[None], between[None]))
    return found


def null_and_regularity(
    structure: Structure, population: SemPopulation, values: Mapping[str, float], bounded: bool
) -> tuple[bool | None, bool]:
    """Return whether the model reproduces the population, and whether it is unidentified there.

    The first is undecided if it changes when Likert items get the units of their answers.
    """
    sizes = np.resize(population.typical_sizes, CLUSTERS)
    key = structure, population.text, population.answer_scales, sizes.tobytes(), bounded
    if key not in _verdicts:
        if len(_verdicts) >= 256:
            _verdicts.clear()
        _verdicts[key] = _verdict(structure, population, sizes, values, bounded)
    return _verdicts[key]


def _verdict(
    structure: Structure,
    population: SemPopulation,
    sizes: Ints,
    hint: Mapping[str, float],
    bounded: bool,
) -> tuple[bool | None, bool]:
    if not (moments := generating_moments(structure, population)):
        return None, False
    reproduces, end = fit_to_moments(structure, moments, sizes, hint)
    if reproduces and bounded:
        reproduces = fit_to_moments(structure, moments, sizes, hint, True)[0]
    if population.coarsened & set(structure.items):
        answers = _as_answers(structure, population, moments)
        if fit_to_moments(structure, answers, sizes, {}, bounded)[0] != reproduces:
            return None, end != End.minimum
    return reproduces, end != End.minimum


def _as_answers(
    structure: Structure, population: SemPopulation, moments: list[Moments]
) -> list[Moments]:
    scales = {name: own for name, *own in population.answer_scales}
    origin, unit = np.array([scales.get(name, (0.0, 1.0)) for name in structure.items]).T
    square = np.outer(unit, unit)
    return [Moments(origin + unit * mean, w * square, b * square) for mean, w, b in moments]


@lru_cache(maxsize=256)
def is_nested(restricted: Structure, general: Structure) -> bool:
    """Say whether `general` reproduces the moments of `restricted` at arbitrary values."""
    rng, layout, space = np.random.default_rng(1), restricted.layout, restricted.space(False)
    typical, is_variance = np.ones(restricted.size), np.zeros(restricted.size, bool)
    for k, row in zip(restricted.numbers, restricted.table.rows, strict=True):
        if k >= 0:
            is_variance[k] |= row.is_variance
            typical[k] = (
                0.5 / len(layout.items) if row.op in ("~", "~~") and not row.is_variance else 1
            )
    for inflation in (1, 1, 1, 10, 1000):  # larger variances suit larger fixed values
        theta = typical * rng.uniform(0.5, 1.5, (1, restricted.size))
        theta[:, is_variance] *= inflation
        kept = space.nearest(theta[:, : restricted.free])
        theta[:, : restricted.free] = space.expand(
            kept.clip(space.lower[space.kept], space.upper[space.kept])
        )
        moments, v = restricted.moments(theta), layout.varying
        matrices = [m for _, (w,), (b,) in moments for m in (w[:v, :v], w + 5 * b)]
        if all(np.linalg.eigvalsh(matrix)[0] > 0 for matrix in matrices):
            names = (row.name for row in restricted.table.rows)
            hint = dict(zip(names, restricted.values(theta)[0], strict=True))
            if fit_to_moments(general, moments, np.array([5]), hint).reproduces:
                return True
    return False
