"""Fit a model to exact moments: is its null hypothesis true, and is it nested in another?"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.data import Sample
from simstudy.engines.sem.population import SemPopulation
from simstudy.engines.sem.sample import exact_classes
from simstudy.engines.sem.structure import Structure
from simstudy.numerics.newton import End, Minimum

CLUSTERS = 1000  # in the data set that has the exact moments
EXACT = 1e-6  # the likelihood ratio on that data set below which the moments are reproduced
STARTS = 12


class ExactFit(NamedTuple):
    reproduces: bool
    end: End


def fit_to_moments(
    structure: Structure,
    moments: tuple[Floats, Floats, Floats],
    sizes: Ints,
    hint: Mapping[str, float],
    bounded: bool = False,
) -> ExactFit:
    """Fit the means, W and B. If the usual start misses them, try `hint` and scattered starts."""
    mean, within, between = moments
    classes = exact_classes(mean, within, between, np.resize(sizes, CLUSTERS))
    sample = Sample(structure.items, classes)
    log_dets = np.linalg.slogdet(within + classes.size[:, None, None] * between)[1]
    least = classes.number @ (log_dets + len(mean) * (1 + math.log(2 * math.pi)))
    slack = EXACT + 1e-13 * abs(least)

    sets = np.zeros(STARTS, np.int64)
    found = structure.maximise(sample, sets[:1], bounded)
    if not found.value[0] - least < slack:
        usual = structure.start(sample, sets)
        starts = usual * np.random.default_rng(0).lognormal(0, 0.5, usual.shape)
        for k, row in structure.rows_of.items():
            if row.op == "~1":
                starts[:, k] = usual[:, k]
            starts[0, k] = hint.get(row.name, usual[0, k])
        others = structure.maximise(sample, sets, bounded, start=starts)
        best = np.argmin(np.nan_to_num(others.value, nan=np.inf))
        if not others.value[best] > found.value[0] - slack:
            found = Minimum._make(array[best : best + 1] for array in others)
    return ExactFit(bool(found.value[0] - least < slack), End(found.end[0]))


def null_and_regularity(
    structure: Structure, population: SemPopulation, values: Mapping[str, float], bounded: bool
) -> tuple[bool | None, bool]:
    """Return whether the model reproduces the population, and whether it is unidentified there."""
    order = [population.items.index(item) for item in structure.items]
    _, mean, within, between = population.moments
    moments = mean[order], within[np.ix_(order, order)], between[np.ix_(order, order)]
    if not np.diag(moments[1]).all():
        return None, False
    reproduces, end = fit_to_moments(structure, moments, population.typical_sizes, values)
    if reproduces and bounded:
        reproduces = fit_to_moments(structure, moments, population.typical_sizes, values, True)[0]
    return reproduces, end != End.minimum


@lru_cache(maxsize=256)
def is_nested(restricted: Structure, general: Structure) -> bool:
    """Say whether `general` reproduces the moments of `restricted` at arbitrary values."""
    rng, p = np.random.default_rng(1), len(restricted.items)
    typical = np.ones(restricted.npar)
    for k, row in restricted.rows_of.items():
        if row.op in ("~", "~~") and not row.is_variance:
            typical[k] = 0.5 / p
    for inflation in (1, 1, 1, 10, 1000):  # larger variances suit larger fixed values
        theta = typical * rng.uniform(0.5, 1.5, (1, restricted.npar))
        theta[:, restricted.variances] *= inflation
        mean, within, between = (moment[0] for moment in restricted.moments(theta))
        if np.linalg.eigvalsh(np.stack([within, within + 5 * between])).min() > 0:
            names = (row.name for row in restricted.table.rows)
            hint = dict(zip(names, restricted.values(theta)[0], strict=True))
            if fit_to_moments(general, (mean, within, between), np.array([5]), hint).reproduces:
                return True
    return False
