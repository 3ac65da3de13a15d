"""The true values of a model's parameters, from what its columns span of a population's."""

from functools import lru_cache
from itertools import compress

import numpy as np

from simstudy.core import Floats, InputError, Truth
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.population.design_table import Key
from simstudy.engines.mixed.population.moments import Moments
from simstudy.engines.mixed.population.source import MixedPopulation
from simstudy.engines.mixed.settings import ROW
from simstudy.engines.mixed.truth.recoding import Side, mean_columns
from simstudy.engines.mixed.truth.solving import (
    BY_SAMPLE,
    Piece,
    Solved,
    piece_of,
    projections,
    recoded,
    solve,
)
from simstudy.engines.mixed.truth.variances import true_variances

moments_of = lru_cache(maxsize=8)(Moments)


def _outcome(structure: Structure, population: MixedPopulation) -> tuple[float, Floats] | None:
    """Write the population's outcome as the model's times a unit, plus its own fixed columns.

    Return the unit and their coefficients, NaN if they depend on the sample; or None if it fails.
    """
    outcome, theirs = structure.formula.outcome, population.formula.outcome
    if outcome.tree == theirs.tree:
        return 1.0, np.zeros(len(population.fixed))

    def columns(own: Side, side: Side) -> list[Floats]:
        design = side.design
        if np.isnan(design.values(outcome)).any():
            raise InputError("the outcome leaves rows out.")
        basis = np.c_[design.values(outcome)[side.rows], mean_columns(side)[0]]
        return [basis, design.values(theirs)[side.rows, None]]

    own = [Piece(outcome.name, None, 0, frozenset())]
    own += [piece_of("", None, column) for column in population.structure.fixed]
    given = [Piece(theirs.name, None, 1, frozenset())]
    solved = solve(own, given, np.ones(1), projections(structure, population, columns))
    slopes = solved.values[1:][[bool(column) for column in population.structure.fixed]]
    is_known = solved.exact and np.isfinite(slopes).all()
    return (solved.values[0], solved.values[1:]) if is_known else None


def _fixed(structure: Structure, population: MixedPopulation, shift: Floats) -> Solved:

    def solved_with(unknown: float) -> Solved:
        values = population.fixed - np.nan_to_num(shift, nan=unknown)
        values[np.abs(values) < 1e-10 * np.abs(population.fixed)] = 0
        return recoded(structure, population, structure.fixed, population.structure.fixed, values)

    solved = solved_with(np.pi)
    if np.isnan(shift).any():  # keep what does not depend on the sample's intercept
        same = np.isclose(solved.values, solved_with(np.e).values)
        return solved._replace(values=np.where(same, solved.values, np.nan))
    return solved


def _whole(moments: Moments, keys: list[Key]) -> dict[Key, float]:
    """Return a null model's variances. A level without a grouping adds to the next one below."""
    parts = dict.fromkeys([*keys, *moments.population.keys, moments.units.key([ROW])], 0.0)
    for key, part in moments.whole.items():
        parts[min((below for below in parts if key <= below), key=len)] += part
    return parts if all(part >= 0 for part in parts.values()) else dict.fromkeys(parts, np.nan)


def decomposition(parts: dict[Key, float], keys: list[Key], row: Key) -> list[float]:
    """Return the shares, and then the ICCs."""
    total = sum(parts.values())
    shares = [parts.get(key, 0.0) / total for key in (*keys, row)]
    return shares + [sum(v for other, v in parts.items() if other <= key) / total for key in keys]


def _in_own_units(structure: Structure, variances: Floats, unit: float) -> Floats:
    """Return them for an outcome that is the population's over `unit`."""
    residual = structure.residual
    count = len(variances) - len(residual.dispersion) - residual.is_serial
    scaled = variances.copy()
    scaled[:count] = np.where(variances == 0, 0, variances / unit**2)[:count]
    scaled[count : count + len(residual.dispersion)] -= np.where(
        residual.constant, np.log(unit**2), 0
    )
    return scaled


def truth_of(structure: Structure, population: MixedPopulation, explains: bool) -> Truth:
    names = structure.names(explains)
    read = {name for atom in structure.formula.atoms for name in atom.tree.names}
    if population.formula.outcome.column in read.union(*structure.formula.unit_columns):
        return Truth(reasons=dict.fromkeys(names, "a predictor is computed from the outcome"))
    if (outcome := _outcome(structure, population)) is None:
        reason = f"{structure.formula.outcome.name} is no linear recoding of the outcome"
        return Truth(reasons=dict.fromkeys(names, reason))
    unit, shift = outcome
    fixed, random = _fixed(structure, population, shift), true_variances(structure, population)
    null_true = False if False in (fixed.exact, random.exact) else fixed.exact and random.exact

    moments, keys = moments_of(population), list(map(population.units.key, structure.groupings))
    row, constant = population.units.key([ROW]), [not c for c in population.structure.fixed]
    levels = set(population.units.names)
    by_units = all(key <= levels or key in population.keys for key in keys) and not random.moved
    is_shifted = shift[np.logical_not(constant)].any()
    is_plain = by_units and all(key <= levels for key in keys) and not is_shifted
    parts = moments.by_level(moments.own) | {row: population.outcome.variance}
    if not by_units:
        known = random.exact and not any(structure.slots)
        parts = dict(zip([*keys, row], random.values, strict=False)) if known else {row: np.nan}
    inexact = "its exact value is not known for these predictors and sizes"
    is_null_model = (
        structure.fixed == [()] and not any(structure.slots) and structure.residual.is_plain
    )
    if is_null_model and not null_true:
        parts = _whole(moments, keys) if is_plain else dict.fromkeys([*keys, row], np.nan)
        mean = moments.mean - shift.sum() if is_plain else np.nan
        fixed = Solved(np.array([mean]), [inexact], False)
        random = Solved(
            np.array([parts[k] for k in (*keys, row)]), [inexact] * len(random.values), False
        )
    explained = [np.nan] * (len(keys) + 1) * explains
    if null_true and explains and is_plain:
        central = moments.by_level(np.outer(moments.own[0], moments.own[0]))
        central, whole = central | {row: population.outcome.variance}, _whole(moments, keys)
        explained = [1 - central.get(key, 0.0) / (whole[key] or np.nan) for key in (*keys, row)]

    shares = decomposition(parts, keys, row) * structure.has_shares
    coefficients = np.where(fixed.values == 0, 0, fixed.values / unit)
    values = np.r_[coefficients, _in_own_units(structure, random.values, unit), shares, explained]
    reasons = [reason or BY_SAMPLE for reason in (*fixed.reasons, *random.reasons)]
    reasons += [inexact] * len(shares)
    reasons += [inexact if null_true else "the model is not true"] * len(explained)
    known = np.isfinite(values)
    return Truth(
        dict(compress(zip(names, values.tolist(), strict=True), known)),
        null_true,
        reasons=dict(compress(zip(names, reasons, strict=True), ~known)),
    )
