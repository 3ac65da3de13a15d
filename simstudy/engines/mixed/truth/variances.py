"""The true values of a model's variances, covariances, dispersion and autocorrelation."""

import math
from collections.abc import Hashable
from functools import partial

import numpy as np

from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.population.source import MixedPopulation
from simstudy.engines.mixed.truth.covariances import Shape, covariance_columns, is_semidefinite
from simstudy.engines.mixed.truth.solving import (
    Piece,
    Solved,
    piece_of,
    projections,
    recoded,
    solve,
)
from simstudy.models.formula.parser import RESIDUAL

SERIAL = "serial"  # the level of an autocovariance
OTHERWISE = "the population's residuals have another structure"


def _subject(structure: Structure, population: MixedPopulation) -> Hashable:
    correlation = structure.formula.correlation
    return population.units.key(correlation.subject) if correlation else None


def _pieces(structure: Structure, population: MixedPopulation, shape: Shape) -> list[Piece]:
    """Return what each of a model's covariance columns stands for."""
    slots = structure.slots
    residual = structure.residual
    subject = _subject(structure, population)
    keys = list(map(population.units.key, structure.groupings))
    pieces = [
        piece_of(structure.pair_name(i, j), keys[structure.owners[i]], slots[i], slots[j])
        for i, j in structure.pairs
    ]
    if residual.is_unstructured:
        return pieces + [
            piece_of(residual.entry_name(i, j), subject, residual.visits[i], residual.visits[j])
            for i, j in residual.entries
        ]
    variance = RESIDUAL, bool(shape.columns)
    name = "dispersion" if residual.dispersion else f"var({RESIDUAL})"
    pieces.append(Piece(name, RESIDUAL, variance, frozenset()))
    if residual.correlation and shape.rho:
        meaning = variance, subject, residual.correlation.time.tree
        pieces.append(Piece(residual.names[-1], SERIAL, meaning, frozenset()))
    return pieces


def _log_variance(population: MixedPopulation) -> Shape:
    residuals = population.outcome
    residual = residuals.residual
    if residual.is_unstructured:
        return Shape(residual.visits, np.log(residuals.covariance.diagonal()).tolist())
    if residual.dispersion:
        return Shape(residual.dispersion, residuals.dispersion.tolist())
    return Shape([()], [math.log(residuals.variance)])


def _dispersion(structure: Structure, population: MixedPopulation) -> Solved:
    """Write the population's log variance in the model's columns."""
    residual = structure.residual
    if not residual.dispersion:
        return Solved(np.empty(0), [], False)
    given = _log_variance(population)
    values = np.array(given.coefficients)
    names = population.structure.residual.names
    return recoded(structure, population, residual.dispersion, given.columns, values, names)


def linear_variances(
    structure: Structure, population: MixedPopulation, shapes: tuple[Shape, Shape]
) -> Solved:
    theirs = population.structure
    residuals = population.outcome
    values = [population.covariance[pair] for pair in theirs.pairs]
    values += [residuals.covariance[entry] for entry in theirs.residual.entries]
    if not theirs.residual.is_unstructured:
        values += [np.nan_to_num(residuals.variance, nan=1)] * (1 + bool(residuals.rho))
    return solve(
        _pieces(structure, population, shapes[0]),
        _pieces(theirs, population, shapes[1]),
        np.array(values),
        projections(structure, population, partial(covariance_columns, shapes)),
        partial(is_semidefinite, structure),
    )


def _without_mixtures(solved: Solved, own: list[Piece], subjects: set[Hashable]) -> Solved:
    """A free matrix of visits blends the subject's level with the residual's, so neither stands."""
    levels = {RESIDUAL, SERIAL, *subjects}
    if solved.exact or not any(piece.level in levels for piece in solved.lacking):
        return solved
    blended = np.array([piece.level in levels for piece in own])
    reasons = np.where(blended, OTHERWISE, solved.reasons).tolist()
    return solved._replace(values=np.where(blended, np.nan, solved.values), reasons=reasons)


def true_variances(structure: Structure, population: MixedPopulation) -> Solved:
    """Return those of the model's `variance_names`, for the population's own outcome."""
    residual = structure.residual
    theirs = population.structure.residual
    rho = population.outcome.rho
    dispersion = _dispersion(structure, population)
    varying = Shape() if theirs.has_one_variance else _log_variance(population)
    shape = (varying if dispersion.exact else Shape())._replace(rho=rho * residual.is_serial)
    given = varying._replace(rho=rho)
    solved = linear_variances(structure, population, (shape, given))
    pieces = _pieces(structure, population, shape)
    subjects = {_subject(own, population) for own in (structure, population.structure)}
    if residual.is_unstructured or theirs.is_unstructured:
        solved = _without_mixtures(solved, pieces, subjects)
    if residual.is_plain or residual.is_unstructured:
        return solved

    # The variance's column has a coefficient, which the autocovariance's must share.
    count = len(structure.pairs)
    scale = solved.values[count]
    exact = solved.exact and bool(np.isclose(scale, solved.values[-1], rtol=1e-9, atol=0))
    values = solved.values[: count + residual.has_one_variance].tolist()
    reasons = solved.reasons[: len(values)]
    is_foreign = theirs.is_unstructured and not exact
    if residual.dispersion:
        stated = np.nan_to_num(population.outcome.variance, nan=1)
        shift = math.log(scale / stated) if exact and scale > 0 else 0.0
        values += (
            dispersion.values + shift * residual.constant + (np.nan if is_foreign else 0)
        ).tolist()
        reasons += [reason or OTHERWISE for reason in dispersion.reasons]
    if residual.is_serial:
        own, other = (model.formula.correlation for model in (structure, population.structure))
        assert own
        same = other and own.time.tree == other.time.tree and len(subjects) == 1
        is_foreign |= bool(rho) and not (exact or same)
        values.append(np.nan if is_foreign else rho)
        reasons.append(OTHERWISE)
    # Another shape than those that were tried might reproduce a foreign structure.
    return Solved(np.array(values), reasons, None if is_foreign else exact, solved.moved)
