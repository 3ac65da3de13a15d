"""The true values of a model's parameters, matched to a population's by meaning."""

from functools import lru_cache
from itertools import compress

import numpy as np

from simstudy.core import Floats, Truth
from simstudy.engines.mixed.layout import Key
from simstudy.engines.mixed.moments import Moments
from simstudy.engines.mixed.population import MixedPopulation
from simstudy.engines.mixed.recoding import Recoding, meaning
from simstudy.engines.mixed.settings import ROW
from simstudy.engines.mixed.structure import Column, Structure

moments_of = lru_cache(maxsize=8)(Moments)


def _variables(columns: list[Column]) -> set[str]:
    return {name for column in columns for atom, _ in column for name in atom.expression.names}


def _distorted(own: list[Column], lacking: list[Column], written: list[Column]) -> set[str]:
    """Return the variables for which the model has mere stand-ins, as log(x) is for x."""
    theirs = set(map(meaning, written))
    missed, extra = _variables(lacking), _variables([c for c in own if meaning(c) not in theirs])
    return missed | extra if missed & extra or (() in lacking and extra) else set()


def _fixed(structure: Structure, population: MixedPopulation) -> tuple[Floats, bool]:
    """Return the fixed effects, and whether the model holds all of the population's."""
    written, used = population.structure.fixed, population.fixed != 0
    needs = list(compress(written, used))
    recoding = Recoding(population, structure.fixed, needs)
    values = recoding.coefficients(population.fixed[used])
    if touched := _distorted(structure.fixed, list(compress(needs, ~recoding.found)), written):
        # The terms in those variables, and the intercept, now mean something else.
        values[[not c or bool(_variables([c]) & touched) for c in structure.fixed]] = np.nan
    return values, bool(recoding.found.all())


def _random(
    structure: Structure, keys: list[Key], population: MixedPopulation
) -> tuple[Floats, bool | None]:
    """Return the variances and covariances, and whether the model holds all the population's."""
    theirs, varies = population.structure, population.covariance.diagonal() > 0
    matrix, holds = np.zeros((len(structure.slots),) * 2), set[bool | None]()
    i, j = structure.plan.pairs.T
    free = np.zeros(matrix.shape, bool)
    free[i, j] = free[j, i] = True
    for n, key in enumerate(population.keys):
        mine, given = (
            np.array([keys[k] == key for k in structure.owners]),
            np.equal(theirs.owners, n),
        )
        own, needs = (
            list(compress(structure.slots, mine)),
            list(compress(theirs.slots, given & varies)),
        )
        recoding, block = Recoding(population, own, needs), np.ix_(mine, mine)
        matrix[block] = recoding.covariance(population.covariance[np.ix_(*[given & varies] * 2)])
        lacking = list(compress(needs, ~recoding.found))
        if _distorted(own, lacking, list(compress(theirs.slots, given))):
            matrix[block] = np.nan
            holds.add(None)
        elif not lacking and matrix[block][~free[block]].any():
            # Recoded effects may never meet in one unit, and then need no covariance.
            holds.add(False if set(map(meaning, needs)) <= set(map(meaning, own)) else None)
        else:
            holds.add(not lacking)
    return matrix[i, j], False if False in holds else None if None in holds else True


def _whole(moments: Moments, keys: list[Key]) -> dict[Key, float]:
    """Return a null model's variances. A level without a grouping adds to the next one below."""
    parts = dict.fromkeys([*keys, *moments.population.keys, moments.units.key([ROW])], 0.0)
    for key, part in moments.whole.items():
        parts[min((below for below in parts if key <= below), key=len)] += part
    return parts if min(parts.values()) >= 0 else dict.fromkeys(parts, np.nan)


def truth_of(structure: Structure, population: MixedPopulation, explains: bool) -> Truth:
    units, formula = population.units, structure.formula
    if meaning(((formula.outcome, None),)) != meaning(((population.formula.outcome, None),)):
        return Truth()
    if not set().union(*structure.groupings) <= set(units.names):
        return Truth()
    keys, row = [units.key(grouping) for grouping in structure.groupings], units.key([ROW])
    fixed, holds_fixed = _fixed(structure, population)
    variances, holds_random = _random(structure, keys, population)
    null_true = holds_fixed and holds_random

    moments, residual = moments_of(population), population.residual
    parts = moments.by_level(moments.own) | {row: residual}
    if structure.fixed == [()] and not any(structure.slots) and not null_true:
        parts = _whole(moments, keys)
        fixed, variances = np.array([moments.mean]), np.array([parts[key] for key in keys])
        residual = parts[row]
    total = sum(parts.values())
    shares = [parts.get(key, 0.0) / total for key in (*keys, row)]
    iccs = [sum(part for other, part in parts.items() if other <= key) / total for key in keys]
    explained = [np.nan] * len(shares)
    if null_true and explains:
        central = moments.by_level(np.outer(moments.own[0], moments.own[0])) | {row: residual}
        whole = _whole(moments, keys)
        explained = [1 - central.get(key, 0.0) / (whole[key] or np.nan) for key in (*keys, row)]
    values = [*fixed, *variances, residual, *shares, *iccs, *explained]
    known = zip(structure.names(explained=True), values, strict=True)
    return Truth({name: float(value) for name, value in known if np.isfinite(value)}, null_true)
