"""The saturated fit with few missing values, where that of complete data has a closed form.

EM alternates that form with imputation. Derivation: docs/methods/sem.md, "The saturated model".
"""

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.objectives.missing.imputation import (
    ENTROPY,
    Imputed,
    Room,
    correct,
    inverses_at,
    not_yet_imputed,
    room_of,
)
from simstudy.engines.sem.objectives.saturated_scoring import TOLERANCE, Scored
from simstudy.engines.sem.observed.classes import Classes
from simstudy.engines.sem.observed.sample import Sample
from simstudy.numerics.compiled import compact_kernel, helper_in_place
from simstudy.numerics.linalg import vectors
from simstudy.numerics.optimise.query import End
from simstudy.numerics.simd import lanes, padded

MAX_STEPS = 80


def saturated_by_em(sample: Sample, sets: Ints) -> Scored:
    """Fit the saturated model to data sets with `free_classes` and few holes."""
    moments = sample.moments.take(sets)
    at = not_yet_imputed(sample, sets, moments)
    room, squares = room_of(sample), np.empty((2, *room_of(sample).halves.shape[1:]))
    deviance = _alternate(at, sample.classes, room, squares) + sample.base[sets]
    end = np.where(np.isnan(deviance), End.limit, End.minimum)
    return Scored(
        end, deviance, moments._replace(mean=at.mean, covariances=(at.within, at.between))
    )


@compact_kernel
def _alternate(at: Imputed, filled: Classes, room: Room, squares: Floats) -> Floats:
    """Move the moments of `at` to the maxima. Return their deviances, or NaN if EM does not end."""
    out = np.full(len(at.sets), np.nan)
    for f in range(len(at.sets)):
        for _ in range(MAX_STEPS):
            _reset(at, f, filled)
            _, inverses, log_dets = inverses_at(at, f)
            rest = correct(at, f, inverses, log_dets, room)
            deviance, promised = _maximise(at, f, inverses, log_dets, squares)
            if not promised + 0 * rest > TOLERANCE:
                out[f] = deviance + rest + at.rest[f]
                break
    return out


@helper_in_place
def _reset(at: Imputed, f: int, filled: Classes) -> None:
    for s in range(2):
        own = filled.offsets[at.sets[f]] + s
        vectors.assign(at.classes.centre[2 * f + s], 1.0, filled.centre[own])
        for i in range(at.mean.shape[1]):
            vectors.assign(at.classes.scatter[2 * f + s, i], 1.0, filled.scatter[own, i])


@helper_in_place
def _maximise(
    at: Imputed, f: int, inverses: Floats, log_dets: Floats, squares: Floats
) -> tuple[float, float]:
    """Take the classes' own moments. Return their deviance before that, and twice its fall."""
    p = at.mean.shape[1]
    classes, n = at.classes, at.classes.size[2 * f + 1]
    change, relative = squares[0], squares[1]
    deviance = promised = 0.0
    for s in range(2):
        count, scatter = classes.number[2 * f + s], classes.scatter[2 * f + s]
        if not count:
            continue
        lanes.clear(squares)
        for i in range(p):
            for k in range(p):
                before = at.within[f, i, k] + s * n * at.between[f, i, k]
                change[i, k] = scatter[i, k] / count - before
        padded.add_matrix_product(relative, 1.0, inverses[s], change)
        deviance += count * (log_dets[s] + ENTROPY * (p if s else at.varying))
        for i in range(p):
            deviance += count * relative[i, i]
            for k in range(p):
                promised += count * relative[i, k] * relative[k, i]
    inside, clusters = classes.number[2 * f], classes.number[2 * f + 1]
    centre = classes.centre[2 * f + 1]
    for i in range(p):
        for k in range(p):
            gaps = (centre[i] - at.mean[f, i]) * (centre[k] - at.mean[f, k])
            promised += 2 * clusters * n * inverses[1, i, k] * gaps
            of_means = classes.scatter[2 * f + 1, i, k] / clusters
            at.within[f, i, k] = classes.scatter[2 * f, i, k] / inside if inside else of_means
            at.between[f, i, k] = (of_means - at.within[f, i, k]) / n
    for i in range(p):
        at.mean[f, i] = centre[i]
    return deviance, promised
