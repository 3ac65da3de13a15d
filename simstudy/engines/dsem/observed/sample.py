"""One data set as the sampler needs it: trimmed series, and a value for each person."""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from simstudy.core import Batch, Bools, Floats, InputError, Ints
from simstudy.engines.dsem.model.structure import Structure
from simstudy.models.timeseries.grid import Grid, grid_of
from simstudy.models.timeseries.series import Series, common_step, series_at, series_of

CONSTANT = 3  # so many equal values make a constant series
EVEN = 0.05  # a series whose steps vary by less than this share is a line, but for rounding
LEAST_SUBJECTS = 3
LEAST_OBSERVED = 0.02
TWINS = 1 - 1e-12
FARTHEST = 1e5  # SDs between zero and a mean at level 2, beyond which cross-products lose digits


class Sample(NamedTuple):
    values: Floats  # (steps, p), NaN where missing. A factor's centred marker stands in for it
    answers: Floats  # (steps, q), to the items
    bounds: Ints  # (N + 1,)
    observed: Floats  # (variables of level 2, N)
    codes: Floats  # (N,), of the subjects
    counts: Floats  # (N, p), of observed values
    means: Floats  # (N, p), NaN without any
    variances: Floats  # (N, p), about those means
    rows: int  # the occasions with a value
    warning: str

    @property
    def within_variance(self) -> Floats:
        squares = np.nansum(self.counts * self.variances, axis=0)
        return squares / np.maximum(self.counts - 1, 0).sum(axis=0)


def placed(
    batch: Batch, structure: Structure, subject: str | None, time: str, interval: float | str | None
) -> tuple[Series, Grid | None]:
    """Place the model's columns, with each factor's marker in its place."""
    process = structure.process
    series = (structure.markers[1, y].rhs if y in process.factors else y for y in process.series)
    names = (*series, *process.items, *structure.observed)
    if interval is None:
        remedy = " Or set interval, to place uneven times on a grid."
        return _with_trend(series_of(batch, names, subject, time, remedy), names, time), None
    grid = grid_of(batch, [y for y in process.measured if y != time], subject, time, interval)
    # A trend's own column may hold clock times, so another holds its place until it is filled.
    held = [next(y for y in names if y != time) if name == time else name for name in names]
    return _with_trend(series_at(batch, held, subject, time, grid.steps), names, time), grid


def _with_trend(found: Series, names: tuple[str, ...], time: str) -> Series:
    """A trend is known on skipped occasions too."""
    if time not in names:
        return found
    values = found.values.copy()
    shift = np.repeat(found.first_time - found.bounds[:-1], np.diff(found.bounds))
    values[:, names.index(time)] = np.arange(len(shift)) + shift
    return found._replace(values=values)


def _check_persons(
    structure: Structure, least: Floats, most: Floats, who: Callable[[int], str]
) -> None:
    """Check the variables of level 2, from each person's extremes (variables, N)."""
    for name, low, high in zip(structure.observed, least, most, strict=True):
        if (low < high).any():
            raise InputError(
                f"'{name}' stands only at level 2, but varies within "
                f"{who(int(np.argmax(low < high)))}. Give each subject one value, or name it at "
                "level 1 too."
            )
        if name in structure.covariates and np.isnan(low).any():
            raise InputError(
                f"the covariate '{name}' is missing for {who(int(np.argmax(np.isnan(low))))}. Fill "
                f"it in, or write '{name} ~~ {name}' at level 2 so that it is modelled and sampled."
            )
        if not np.fmin.reduce(low) < np.fmax.reduce(low):
            raise InputError(f"'{name}' does not vary between subjects. Take it out of the model.")
    if structure.covariates:
        x = least[[structure.observed.index(name) for name in structure.covariates]]
        x = (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)
        for free in structure.is_free[:, 1 : 1 + len(x)]:
            if free.any() and np.linalg.matrix_rank(x[free], rtol=1e-7) < free.sum():
                names = ", ".join(np.array(structure.covariates)[free])
                raise InputError(f"the covariates {names} are collinear. Take one out.")


def _check_origins(structure: Structure, values: Floats, observed: Floats) -> None:
    names = (*structure.process.series, *structure.process.items, *structure.observed)
    for name, column in zip(names, (*values.T, *observed), strict=True):
        if name in structure.columns and abs(np.nanmean(column)) > FARTHEST * np.nanstd(column):
            raise InputError(
                f"the mean of '{name}' is over {FARTHEST:,.0f} SDs from zero. Subtract a constant."
            )


def _check_trends(structure: Structure, values: Floats, bounds: Ints) -> None:
    """Refuse time under another name, whose past would be taken for noise about its mean."""
    if not any(row.lag for row in structure.coefficients):
        return
    predicted = {row.lhs for row in structure.coefficients if row.op == "~"}
    for j, name in enumerate(structure.process.series):
        if j == structure.trend or name in predicted:
            continue
        steps = np.flatnonzero(~np.isnan(values[:, j]))
        within = np.diff(np.searchsorted(bounds, steps, "right")) == 0
        rises = (np.diff(values[steps, j]) / np.diff(steps))[within]
        if len(rises) > CONSTANT and rises.std() < EVEN * abs(rises.mean()):
            raise InputError(
                f"'{name}' changes evenly with time, so it is not stationary. For a trend, write "
                "the time column in its place."
            )


def _check_items(items: tuple[str, ...], answers: Floats) -> None:
    for a, b in combinations(range(len(items)), 2):
        pair = answers[:, [a, b]][~np.isnan(answers[:, a] + answers[:, b])]
        varies = len(pair) > 10 and np.ptp(pair, axis=0).all()
        if varies and abs(np.asarray(np.corrcoef(pair.T))[0, 1]) > TWINS:
            raise InputError(f"'{items[a]}' and '{items[b]}' correlate perfectly. Remove one.")


def _check_steps(structure: Structure, used: Bools, bounds: Ints) -> None:
    step = common_step(used, bounds, np.array([0, len(bounds) - 1]))[0]
    if step > 1 and any(row.lag % step for row in structure.coefficients if row.value != 0):
        raise InputError(
            f"all observed occasions are multiples of {step} steps apart, so they do not show the "
            f"model's lags. Make the interval {step} times as long."
        )


def person_moments(values: Floats, bounds: Ints) -> tuple[Floats, Floats, Floats]:
    """Return each person's counts, means and variances (N, columns); NaN without any value."""
    counts = np.add.reduceat(~np.isnan(values), bounds[:-1]).astype(float)
    divisor = np.where(counts > 0, counts, np.nan)
    means = np.add.reduceat(np.nan_to_num(values), bounds[:-1]) / divisor
    squares = np.nan_to_num(values - np.repeat(means, np.diff(bounds), axis=0)) ** 2
    return counts, means, np.add.reduceat(squares, bounds[:-1]) / divisor


def _trimmed(values: Floats, has: Bools, bounds: Ints, lags: int) -> tuple[Floats, Ints]:
    """Drop the empty occasions at each end, which say nothing, and pad to a whole first state."""
    steps, lengths = np.arange(len(values)), np.diff(bounds)
    first = np.minimum.reduceat(np.where(has, steps, len(steps)), bounds[:-1])
    last = np.maximum.reduceat(np.where(has, steps, -1), bounds[:-1])
    new_bounds = np.r_[0, np.cumsum(np.maximum(last - first + 1, lags))]
    out = np.full((new_bounds[-1], values.shape[1]), np.nan)
    kept = (np.repeat(first, lengths) <= steps) & (steps <= np.repeat(last, lengths))
    out[(steps + np.repeat(new_bounds[:-1] - first, lengths))[kept]] = values[kept]
    return out, new_bounds


def sample_of(
    series: Series, r: int, structure: Structure, label: Callable[[float], str]
) -> Sample:
    """Return data set r. `label` names a subject by its code."""
    first, last = series.offsets[r : r + 2]
    bounds, codes = series.bounds[first : last + 1], series.codes[first:last]
    values, bounds = series.values[bounds[0] : bounds[-1]], bounds - bounds[0]
    process = structure.process
    names = (*process.series, *process.items)
    p, width = len(process.series), len(names)
    if structure.variables and len(codes) < LEAST_SUBJECTS:
        raise InputError(
            f"random effects need {LEAST_SUBJECTS} subjects or more, and the data have "
            f"{len(codes)}. In a design, raise the population's `subjects`. Or remove the "
            "'level:' lines and rv() to fit one set of parameters."
        )
    least, most = (extreme.reduceat(values, bounds[:-1]).T for extreme in (np.fmin, np.fmax))
    _check_persons(structure, least[width:], most[width:], lambda i: label(codes[i]))

    values, notes = values[:, :width].copy(), []
    for j, name in enumerate(names):
        if name in process.factors:
            continue
        if not (least[j] < most[j]).any():
            raise InputError(f"'{name}' varies within no subject. Take it out of level 1.")
        if j >= p or not structure.coefficients[p + j].random:
            continue
        # A constant series has an unbounded likelihood, which would drag every variance along.
        count = np.add.reduceat(~np.isnan(values[:, j]), bounds[:-1])
        constant = np.flatnonzero((least[j] == most[j]) & (count >= CONSTANT))
        for i in constant:
            own = values[bounds[i] : bounds[i + 1], j]
            own[np.flatnonzero(~np.isnan(own))[1:]] = np.nan
        if len(constant):
            whom = ", ".join(label(code) for code in codes[constant[:5]])
            more = f" and {len(constant) - 5} more" if len(constant) > 5 else ""
            notes.append(
                f"'{name}' is constant for {whom}{more}, so it has no log variance there: only its "
                "first value was used."
            )
    for name in process.factors:
        marker = values[:, [names.index(name)]] / (structure.markers[1, name].value or 1.0)
        centres = np.repeat(person_moments(marker, bounds)[1], np.diff(bounds), axis=0)
        values[:, [names.index(name)]] = marker - centres
    _check_items(process.items, values[:, p:])
    _check_origins(structure, values, least[width:])
    _check_trends(structure, values, bounds)
    used = np.sum(~np.isnan(values) & (np.arange(width) != structure.trend), axis=1) > 0
    _check_steps(structure, used, bounds)
    values, bounds = _trimmed(values, used, bounds, structure.process.lags)
    if (rows := int(used.sum())) < LEAST_OBSERVED * len(values):
        raise InputError(
            f"only {rows:,} of the {len(values):,} occasions in the series have a value, and "
            f"at least {LEAST_OBSERVED:.0%} must. Set interval to about the usual gap between "
            "prompts."
        )
    values, answers = values[:, :p].copy(), values[:, p:].copy()
    moments = person_moments(values, bounds)
    return Sample(values, answers, bounds, least[width:], codes, *moments, rows, " ".join(notes))
