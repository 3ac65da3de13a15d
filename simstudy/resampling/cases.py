"""Resample whole units with replacement, within their strata."""

from functools import partial

import numpy as np

from simstudy.core import Batch, Columns, Deferred, Floats, InputError, Ints, Resampler, Units

# Five units fall on one side of the true value in 1 of 16 data sets, and then so does every
# resample: no interval from them can cover 95%.
LEAST_UNITS = 6


def cases_of(batch: Batch, units: Units, columns: tuple[str, ...]) -> Resampler:
    """Return resamples with these `columns`. Their rows are made only if a model reads them."""
    if units.strata.sum() < LEAST_UNITS or units.strata.min() < 2:
        raise InputError(
            f"the case bootstrap needs at least {LEAST_UNITS} independent units, such as clusters, "
            'and two in each group. Use intervals = "monte_carlo", or where the model has it '
            'resampling = "parametric".'
        )
    sizes, ends = np.diff(units.bounds), np.cumsum(units.strata)
    equal = sizes.min() == sizes.max()

    def draw(stream: np.random.Generator, count: int) -> Batch:
        strata = zip(units.strata, ends, strict=True)
        parts = [stream.integers(end - n, end, (count, n)) for n, end in strata]
        picks = parts[0] if len(parts) == 1 else np.hstack(parts)
        lengths = np.full(count, len(units.rows)) if equal else sizes[picks].sum(axis=1)
        rows = Deferred(lengths, partial(_rows, batch, units, columns, picks), len(sizes))
        return Batch(columns, rows, statistics=units.sums(picks) if units.sums else None)

    return Resampler(draw, len(sizes) * (len(columns) + 4) / 4 if units.sums else len(units.rows))


def _rows(batch: Batch, units: Units, columns: tuple[str, ...], picks: Ints) -> Columns:
    sizes = np.diff(units.bounds)[picks.ravel()]
    bounds = np.r_[0, np.cumsum(sizes)]
    places = np.repeat(units.bounds[picks.ravel()] - bounds[:-1], sizes)
    places += np.arange(bounds[-1])
    ranks = {name: _ranks(batch.codes(name)[units.rows], units.bounds) for name in units.renumbered}
    pool = batch.take(units.rows, units.bounds[[0, -1]], replaced=ranks, columns=columns)
    rows = pool.take(places, bounds[:: picks.shape[1]].copy()).arrays
    copies = np.tile(np.arange(picks.shape[1], dtype=float) * len(units.rows), len(picks))
    for name, values in zip(columns, rows.values, strict=True):
        if name in ranks:
            values += np.repeat(copies, sizes)
    return rows


def _ranks(codes: Floats, bounds: Ints) -> Floats:
    """Count from each unit's least, so that a balanced design's resamples all have one layout."""
    ranks = np.where(np.isnan(codes), np.nan, np.unique(codes, return_inverse=True)[1])
    return np.asarray(ranks - np.repeat(np.fmin.reduceat(ranks, bounds[:-1]), np.diff(bounds)))
