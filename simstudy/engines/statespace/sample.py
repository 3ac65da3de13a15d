"""A batch of data sets as the engine sees them: placed in time, checked and summarised."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Batch, Floats, InputError, Ints, Texts
from simstudy.engines.statespace.likelihood import Days
from simstudy.engines.statespace.moments import Moments, covariate_values
from simstudy.engines.statespace.structure import Structure
from simstudy.numerics.compiled import kernel
from simstudy.series import Series, series_of


@kernel
def lagged_sums(
    values: Floats, bounds: Ints, pools: Ints, lags: int
) -> tuple[Floats, Floats, Floats]:
    """Return the means, and the sums and numbers of lagged products of deviations from them.

    Pool i holds the subjects pools[i]:pools[i + 1].
    """
    count, p = len(pools) - 1, values.shape[1]
    mean, sums = np.empty((count, p)), np.zeros((count, lags + 1, p, p))
    pairs = np.zeros(sums.shape)
    for i in range(count):
        own = values[bounds[pools[i]] : bounds[pools[i + 1]]]
        # Empty days follow each subject, so that no lag spans two.
        length = len(own) + lags * (pools[i + 1] - pools[i])
        deviations, seen = np.zeros((length, p)), np.zeros((length, p))
        for a in range(p):
            origin, total, n = np.nan, 0.0, 0
            for t in range(len(own)):
                if not np.isnan(own[t, a]):
                    origin = own[t, a] if n == 0 else origin  # leaves a constant exactly 0
                    total, n = total + (own[t, a] - origin), n + 1
            mean[i, a] = origin + total / n
        row = 0
        for s in range(pools[i], pools[i + 1]):
            for t in range(bounds[s], bounds[s + 1]):
                for a in range(p):
                    if not np.isnan(values[t, a]):
                        deviations[row, a], seen[row, a] = values[t, a] - mean[i, a], 1.0
                row += 1
            row += lags
        for lag in range(lags + 1):
            np.dot(deviations[lag:].T, deviations[: length - lag], sums[i, lag])
            np.dot(seen[lag:].T, seen[: length - lag], pairs[i, lag])
    return mean, sums, pairs


def placed(batch: Batch, observed: tuple[str, ...], subject: str | None, time: str) -> Series:
    """Place a batch in time, once for all the models that use the same columns."""
    key = Series, observed, subject, time
    if key not in batch.shared:
        series = series_of(batch, observed, subject, time)
        for name, column in zip(observed, series.values.T, strict=True):
            if np.isinf(column).any():
                place = batch.place(int(np.argmax(np.isinf(batch.numbers(name)))))
                raise InputError(f"'{name}' is infinite in {place}. Correct it, or leave it empty.")
        if time in observed:  # as a covariate it is known on absent days too
            series.values[:, observed.index(time)] = times_of(series)
        batch.shared[key] = series
    return batch.shared[key]


def times_of(series: Series) -> Floats:
    shifts = np.repeat(series.first_time - series.bounds[:-1], np.diff(series.bounds))
    return np.arange(len(series.values)) + shifts


class Sample(NamedTuple):
    days: Days
    moments: Moments  # (R, groups, ...), from the pairs that are observed
    rows: Floats  # (R,), the days with at least one observed item
    faults: Texts  # why a data set cannot be fitted at all


def sample_of(series: Series, structure: Structure) -> Sample:
    values, bounds, offsets = series[:3]
    count, k = len(offsets) - 1, len(structure.covariates)
    each = np.arange(len(bounds))
    known, faults = np.empty((len(bounds) - 1, 0)), Texts.none(count)
    if k:  # a subject who never shows a covariate gets the moments of the others
        known, pooled = (
            covariate_moments(values[:, :k], bounds, pools) for pools in (each, offsets)
        )
        unseen = np.isnan(known).any(axis=1, keepdims=True)
        known = np.where(unseen, np.repeat(pooled, np.diff(offsets), axis=0), known)
    mean, sums, pairs = lagged_sums(
        values, bounds, each if len(structure.labels) > 1 else offsets, structure.lags
    )
    shape = count, len(structure.labels)
    lagged = (sums / np.maximum(pairs, 1)).reshape(*shape, *sums.shape[1:])
    moments = Moments(mean.reshape(*shape, -1), lagged)
    for i, name in enumerate(structure.observed):
        if i >= k:
            faults = _constant(faults, structure, name, moments.variance[..., i] == 0)
        empty = np.logical_and.reduce(np.isnan(moments.mean[..., i]), axis=1)
        faults = faults.put(empty, f"'{name}' is empty throughout. Remove it from the model.")
    used = ~np.isnan(values[:, k:]).all(axis=1)
    rows = np.add.reduceat(used, bounds[offsets[:-1]], dtype=float)
    return Sample(Days(values, bounds, offsets, np.ascontiguousarray(known)), moments, rows, faults)


def covariate_moments(values: Floats, bounds: Ints, pools: Ints) -> Floats:
    """Return each pool's moments, with divisors that keep the covariances semidefinite."""
    mean, sums, pairs = lagged_sums(values.copy(), bounds, pools, 0)
    root = np.sqrt(np.maximum(np.diagonal(pairs[:, 0], axis1=1, axis2=2), 1))
    return covariate_values(mean, sums[:, 0] / (root[:, :, None] * root[:, None]), values.shape[1])


def _constant(faults: Texts, structure: Structure, item: str, constant: np.ndarray) -> Texts:
    """Refuse an item that is constant (R, groups) in all subjects who share its free variance."""
    numbers = structure.parameters.numbers[:, structure.index(item, "~~")]
    for g in np.flatnonzero(constant.any(axis=0) & (numbers >= 0))[::-1]:
        sharing = numbers == numbers[g]
        whose = f" for subject {structure.labels[g]}" if not sharing.all() else ""
        faults = faults.put(
            np.logical_and.reduce(constant[:, sharing], axis=1),
            f"'{item}' does not vary{whose}, so the likelihood has no maximum. Remove the item"
            f"{' or the subject' if whose else ''}.",
        )
    return faults
