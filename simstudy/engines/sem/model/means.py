"""The mean structure: intercepts by least squares, and fitting with centred predictors.

A predictor whose mean is far from zero makes its slopes and the intercepts nearly collinear. Where
free intercepts can make up for a shift, the model is fitted to the centred predictor, and its
intercepts are worked out afterwards.
"""

from functools import lru_cache

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.structure import Structure
from simstudy.models.lavaan.ram import COVARIANCE, PATH
from simstudy.numerics.linalg.batched import least_squares


def means_and_slopes(
    structure: Structure, theta: Floats, places: Ints | None = None
) -> tuple[Floats, Floats]:
    """Return all groups' means (R, G p), and their derivatives by theta, or by its `places`."""
    wanted = range(structure.size) if places is None else places.tolist()
    columns = {parameter: column for column, parameter in enumerate(wanted)}
    p, implied = len(structure.items), structure.implied(theta)
    slopes = np.zeros((len(theta), len(implied), p, len(columns)))
    for g, (rams, levels) in enumerate(zip(structure.levels, implied, strict=True)):
        for ram, (total, _, mean) in zip(rams, levels, strict=True):
            for kind, a, b, parameter, _ in ram.cells.tolist():
                if parameter in columns and kind != COVARIANCE:
                    slopes[:, g, :, columns[parameter]] += total[:, :p, a] * (
                        mean[:, b, None] if kind == PATH else 1
                    )
    means = np.hstack([Moments.of(levels, p).mean for levels in implied])
    return means, slopes.reshape(*means.shape, len(columns))


@lru_cache(maxsize=256)
def own_intercepts(structure: Structure) -> list[int] | None:
    """Return each item's intercept, by group, if they are all the free ones and move only it."""
    p = len(structure.items)
    theta = np.random.default_rng(0).uniform(0.5, 1, (1, structure.size)) / p
    slopes = means_and_slopes(structure, theta)[1][0][:, structure.intercepts]
    if not structure.intercepts or slopes.shape[0] != slopes.shape[1]:
        return None
    order = slopes.argmax(axis=1)
    is_own = np.array_equal(slopes[:, order], np.eye(len(order)))
    return [structure.intercepts[k] for k in order] if is_own else None


def open_intercepts(structure: Structure) -> list[int]:
    restricted = structure.space(False).restricted
    return [k for k in structure.intercepts if not restricted[k]]


@lru_cache(maxsize=256)
def held_means(structure: Structure) -> Floats:
    """Return the matrix (p, held) that says which held rows are the means of which items."""
    rows = [structure.table.rows[i] for i in structure.held]
    marked = [[row.op == "~1" and row.lhs == item for row in rows] for item in structure.items]
    return np.array(marked, float).reshape(len(structure.items), len(rows))


@lru_cache(maxsize=256)
def centred_items(structure: Structure) -> Bools:
    """Return which items are predictors whose origin does not matter to the fit."""
    p = len(structure.items)
    sources = {row.key[3] for row in structure.table.rows if row.key[1] == "~"}
    predicts = np.array([item in sources for item in structure.items])
    if not predicts.any():
        return predicts
    theta = np.random.default_rng(0).uniform(0.5, 1, (1, structure.size)) / p
    slopes = means_and_slopes(structure, theta)[1][0]
    shifts = np.tile(np.eye(p), (len(structure.labels), 1))
    shifts -= slopes[:, structure.free :] @ held_means(structure).T
    effects = slopes[:, open_intercepts(structure)]
    left = shifts - effects @ np.linalg.lstsq(effects, shifts)[0]
    return predicts & (np.abs(left).max(axis=0) < 1e-10)


def uncentred(
    structure: Structure, theta: Floats, offsets: Floats, units: Floats
) -> tuple[Floats, Floats]:
    """Return theta for the items plus `offsets`, and its free part's derivatives by the old one."""
    q, places = structure.free, open_intercepts(structure)
    moved = theta.copy()
    moved[:, q:] += offsets @ held_means(structure)
    means, before = means_and_slopes(structure, theta)
    reached, after = means_and_slopes(structure, moved)
    gap = means + np.tile(offsets, len(structure.labels)) - reached
    moved[:, places] += least_squares(after[:, :, places], gap[..., None], units)[..., 0]
    after, change = means_and_slopes(structure, moved)[1], np.tile(np.eye(q), (len(theta), 1, 1))
    change[:, places] += least_squares(after[:, :, places], (before - after)[:, :, :q], units)
    return moved, change
