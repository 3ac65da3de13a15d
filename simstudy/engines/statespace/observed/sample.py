"""A batch of data sets as the engine sees them: placed in time, checked and summarised."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints, Texts
from simstudy.engines.statespace.model.structure import Structure
from simstudy.engines.statespace.observed.covariates import subject_values
from simstudy.engines.statespace.observed.lagged import lagged_sums
from simstudy.engines.statespace.observed.trends import LEAD_IN, with_trends
from simstudy.models.timeseries.series import Series, common_step
from simstudy.models.timeseries.stationary_moments import Moments


class Days(NamedTuple):
    """The series of R data sets, as in `Series`."""

    values: Floats
    bounds: Ints
    offsets: Ints
    known: Floats  # (subjects, moments), the first values, which describe the covariates


class Sample(NamedTuple):
    days: Days
    moments: Moments  # (R, groups, ...), from the pairs that are observed
    rows: Floats  # (R,), the days with at least one observed item
    faults: Texts  # why a data set cannot be fitted at all


def by_subject(sample: Sample) -> Sample:
    """Return each group as a data set of its own, with an even share of the rows."""
    groups = sample.moments.mean.shape[1]
    return Sample(
        sample.days._replace(offsets=np.arange(len(sample.days.bounds))),
        Moments(*(part.reshape(-1, 1, *part.shape[2:]) for part in sample.moments)),
        np.repeat(sample.rows / groups, groups),
        Texts(np.repeat(sample.faults.codes, groups), sample.faults.labels),
    )


def sample_of(series: Series, structure: Structure) -> Sample:
    values, bounds, offsets = series[:3]
    count, k = len(offsets) - 1, len(structure.covariates)
    pools = np.arange(len(bounds)) if len(structure.labels) > 1 else offsets
    mean, sums, pairs = lagged_sums(values, bounds, pools, structure.lags)
    shape = count, len(structure.labels)
    lagged = (sums / np.maximum(pairs, 1)).reshape(*shape, *sums.shape[1:])
    moments = Moments(mean.reshape(*shape, -1), lagged)
    used = np.logical_or.reduce(~np.isnan(values[:, k:]), axis=1)
    rows = np.add.reduceat(used, bounds[offsets[:-1]], dtype=float)
    faults = faults_of(structure, moments, common_step(used, bounds, offsets))
    for part in moments:
        part[faults.codes >= 0] = 0.0
    values, bounds = with_trends(values, bounds, offsets, k, LEAD_IN * bool(structure.lingering))
    days = Days(values, bounds, offsets, subject_values(values[:, :k], bounds, offsets))
    return Sample(days, moments, rows, faults)


def faults_of(structure: Structure, moments: Moments, steps: Ints) -> Texts:
    faults, k = Texts.none(len(steps)), len(structure.covariates)
    lags = np.gcd.reduce([row.lag for row in structure.table.rows if row.value != 0])
    for step in np.unique(steps[(steps > 1) & (lags % np.maximum(steps, 1) > 0)]):
        faults = faults.put(
            steps == step,
            f"All observed occasions are multiples of {step} apart, so they do not show the "
            f"model's lags. Divide the time by {step}.",
        )
    with np.errstate(all="ignore"):
        sd = np.sqrt(moments.variance[..., k:])
        likeness = np.abs(moments.lagged[:, :, 0, k:, k:]) / (sd[..., :, None] * sd[..., None, :])
    twins = np.triu((np.abs(likeness - 1) < 1e-13).all(axis=1), 1)
    for a, b in np.argwhere(twins.any(axis=0)):
        first, second = structure.items[a], structure.items[b]
        faults = faults.put(
            twins[:, a, b], f"'{first}' and '{second}' correlate perfectly. Remove one."
        )
    for i, name in enumerate(structure.observed):
        variance = moments.variance[..., i]
        if i >= k:
            faults = _constant(faults, structure, name, variance == 0)
        huge = ~(variance.max(axis=1) < 1e100)
        empty = np.logical_and.reduce(np.isnan(moments.mean[..., i]), axis=1)
        faults = faults.put(huge, f"'{name}' varies by over 1e50. Rescale it.")
        faults = faults.put(empty, f"'{name}' is empty throughout. Remove it from the model.")
    return faults


def _constant(faults: Texts, structure: Structure, item: str, constant: Bools) -> Texts:
    """Refuse an item that is constant (R, groups) in all subjects who share its free variance."""
    numbers = structure.parameters.numbers[:, structure.index(item, "~~")]
    for g in np.flatnonzero(constant.any(axis=0) & (numbers >= 0))[::-1]:
        sharing = numbers == numbers[g]
        whose = "" if sharing.all() else f", or is empty, for subject {structure.labels[g]}"
        faults = faults.put(
            np.logical_and.reduce(constant[:, sharing], axis=1),
            f"'{item}' does not vary{whose}, so its variance has no estimate. Remove the item"
            f"{' or the subject' if whose else ''}.",
        )
    return faults
