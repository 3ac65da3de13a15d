"""The true values of a model's parameters, matched to a population's by meaning."""

from functools import lru_cache

import numpy as np

from simstudy.core import Truth
from simstudy.engines.mixed.layout import Key
from simstudy.engines.mixed.moments import Moments
from simstudy.engines.mixed.population import MixedPopulation
from simstudy.engines.mixed.settings import ROW
from simstudy.engines.mixed.structure import Column, Structure

Meaning = frozenset[tuple[object, ...]]  # of a column, whatever its order and spelling

moments_of = lru_cache(maxsize=8)(Moments)


def meaning(column: Column) -> Meaning:
    return frozenset(
        (atom.expression.steps, atom.is_statistic and atom.function, frozenset(atom.within), level)
        for atom, level in column
    )


def _variables(columns: list[Column]) -> set[str]:
    return {name for column in columns for atom, _ in column for name in atom.expression.names}


def _recoded(mine: list[Column], needed: list[Column], written: list[Column]) -> bool:
    """Say whether the model stands other columns in for the population's, as by centring them."""
    own, theirs = set(map(meaning, mine)), set(map(meaning, written))
    lacking = [column for column in needed if meaning(column) not in own]
    extra = [column for column in mine if meaning(column) not in theirs]
    return bool(_variables(lacking) & _variables(extra)) or (() in lacking and bool(extra))


def _fixed(structure: Structure, population: MixedPopulation) -> tuple[list[float], bool | None]:
    """Return the fixed effects, and whether the model holds all of the population's."""
    written = population.structure.fixed
    values = dict(zip(map(meaning, written), population.fixed.tolist(), strict=True))
    needed = [column for column in written if values[meaning(column)]]
    found = [values.get(meaning(column), 0.0) for column in structure.fixed]
    own = set(map(meaning, structure.fixed))
    lacking = [column for column in needed if meaning(column) not in own]
    if not _recoded(structure.fixed, needed, written):
        return found, not lacking
    # The terms in the recoded variables, and those below them, now mean something else.
    touched = _variables(lacking) | _variables(
        [c for c in structure.fixed if meaning(c) not in values]
    )
    kept = [bool(column) and not _variables([column]) & touched for column in structure.fixed]
    return np.where(kept, found, np.nan).tolist(), None


def _random(
    structure: Structure, keys: list[Key], population: MixedPopulation
) -> tuple[list[float], bool | None]:
    """Return the variances and covariances, and whether the model holds all the population's."""

    def entries(source: Structure, owners: list[Key]) -> list[tuple[Key, frozenset[Meaning]]]:
        slots = list(map(meaning, source.slots))
        return [
            (owners[source.owners[i]], frozenset((slots[i], slots[j]))) for i, j in source.pairs
        ]

    def slots_of(source: Structure, owners: list[Key], key: Key) -> list[Column]:
        return [
            slot for slot, k in zip(source.slots, source.owners, strict=True) if owners[k] == key
        ]

    theirs, mine = population.structure, entries(structure, keys)
    given = (float(population.covariance[pair]) for pair in theirs.pairs)
    values = dict(zip(entries(theirs, population.keys), given, strict=True))
    recoded = set()
    for key in keys:
        written = slots_of(theirs, population.keys, key)
        needed = [slot for slot in written if values[key, frozenset([meaning(slot)])]]
        if _recoded(slots_of(structure, keys, key), needed, written):
            recoded.add(key)
    found = [np.nan if entry[0] in recoded else values.get(entry, 0.0) for entry in mine]
    return found, None if recoded else all(entry in mine for entry in values if values[entry])


def _whole(moments: Moments, keys: list[Key]) -> dict[Key, float]:
    """Return a null model's variances. What belongs to no grouping's level is residual."""
    row, named = moments.units.key([ROW]), {*keys, *moments.population.keys}
    parts = {key: part for key, part in moments.whole.items() if key in named}
    parts[row] = sum(part for key, part in moments.whole.items() if key not in named)
    return parts if min(parts.values()) >= 0 else dict.fromkeys(parts, np.nan)


def truth_of(structure: Structure, population: MixedPopulation) -> Truth:
    units, formula = population.units, structure.formula
    if meaning(((formula.outcome, None),)) != meaning(((population.formula.outcome, None),)):
        return Truth()
    fixed, holds_fixed = _fixed(structure, population)
    if not set().union(*structure.groupings) <= set(units.names):
        return Truth()
    keys, row = [units.key(grouping) for grouping in structure.groupings], units.key([ROW])
    variances, holds_random = _random(structure, keys, population)
    holds = [holds_fixed, holds_random]
    null_true = False if False in holds else None if None in holds else True

    moments, residual = moments_of(population), population.residual
    parts = moments.by_level(moments.own) | {row: residual}
    if structure.fixed == [()] and not any(structure.slots) and not null_true:
        parts = _whole(moments, keys)
        fixed, variances, residual = [moments.mean], [parts[key] for key in keys], parts[row]
    total = sum(parts.values())
    shares = [parts.get(key, 0.0) / total for key in (*keys, row)]
    iccs = [sum(part for other, part in parts.items() if other <= key) / total for key in keys]
    explained = [np.nan] * len(shares)
    if null_true:
        central = moments.by_level(np.outer(moments.own[0], moments.own[0])) | {row: residual}
        whole = _whole(moments, keys)
        explained = [1 - central.get(key, 0.0) / (whole[key] or np.nan) for key in (*keys, row)]
    values = [*fixed, *variances, residual, *shares, *iccs, *explained]
    known = zip(structure.names(explained=True), values, strict=True)
    return Truth({name: float(value) for name, value in known if np.isfinite(value)}, null_true)
