"""Refit models to the resamples of each data set, a few hundred at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from simstudy.core import (
    CONVERGED,
    Batch,
    Compared,
    Estimator,
    Floats,
    InputError,
    Original,
    Purpose,
    Resampler,
    Scheme,
    Truth,
)
from simstudy.numerics.comparison import compare_models
from simstudy.resampling.cases import cases_of

BYTES_AT_ONCE = 40_000_000
Measure = Callable[[Batch], Floats]  # of each resample, NaN where its fit fails


def resampling_streams(batch: Batch, seed: int) -> Sequence[np.random.Generator]:
    """Return each data set's generator. Every `seed` gives it other resamples."""
    streams = batch.streams_for(Purpose.resampling)
    if not seed:
        return streams
    return [np.random.default_rng([seed, *own.integers(2**63, size=2)]) for own in streams]


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """The resamples of a model's data sets. Each set's depend on nothing but its own seed."""

    model: Estimator
    original: Original
    scheme: Scheme
    count: int
    seed: int = 0

    def estimates(self) -> Iterator[tuple[int, Floats]]:
        """Yield each converged data set's number, and its resamples' estimates (count, P)."""
        model, stored = self.model, self.original.fit.estimates

        def measure(resamples: Batch) -> Floats:
            if (found := model.resampling.estimates(resamples, fitted)) is not None:
                return found
            fit = model.fit(resamples, fitted)
            if fit.estimates.names != stored.names:  # it lacks a level of a factor
                return np.full((len(resamples), len(stored.names)), np.nan)
            return np.where(np.isin(fit.status, CONVERGED)[:, None], fit.estimates.est, np.nan)

        for r, stream in self._streams(np.isin(self.original.fit.status, CONVERGED)):
            # With the estimates as true values, each resample's factors take their signs.
            pairs = zip(stored.names, stored.est[r].tolist(), strict=True)
            fitted = Truth({name: value for name, value in pairs if np.isfinite(value)})
            yield r, self._measured(r, stream, measure, (len(stored.names),))

    def chisq(self, wanted: np.ndarray) -> Iterator[tuple[int, Floats]]:
        """Yield the number of each `wanted` data set, and its resamples' statistics."""
        model, truth = self.model, self.original.truth

        def measure(resamples: Batch) -> Floats:
            found = model.resampling.chisq(resamples, truth)
            return model.fit(resamples, truth).tests["chisq"].statistic if found is None else found

        for r, stream in self._streams(wanted):
            yield r, self._measured(r, stream, measure)

    def chisq_diff(self, general: Compared, wanted: np.ndarray) -> Iterator[tuple[int, Floats]]:
        """Likewise for the test against a more general model."""
        models, truths = (self.model, general.model), (self.original.truth, general.truth)

        def measure(resamples: Batch) -> Floats:
            found = self.model.resampling.chisq_diff(general.model.resampling, resamples, truths)
            if found is not None:
                return found
            sides = []
            for model, truth in zip(models, truths, strict=True):
                fit = model.fit(resamples, truth)
                measures = {**fit.measures, "status": fit.status}
                sides.append(Compared(model, measures, resamples, truth))
            return compare_models(*sides).tests["chisq_diff"].statistic

        for r, stream in self._streams(wanted):
            yield r, self._measured(r, stream, measure, general=general.model)

    def _streams(self, wanted: np.ndarray) -> Iterator[tuple[int, np.random.Generator]]:
        streams = resampling_streams(self.original.batch, self.seed)
        return ((r, streams[r]) for r in np.flatnonzero(wanted).tolist())

    def _resampler(self, r: int, general: Estimator | None) -> tuple[Resampler | None, int]:
        """Return a data set's source of resamples, if it has one, and their number of columns."""
        own, other = self.model.resampling, general.resampling if general else None
        columns = tuple(dict.fromkeys(own.columns + (other.columns if other else ())))
        if self.scheme == Scheme.parametric:
            return own.from_fit(self.original, r, other), len(columns)
        batch: Batch | None = self.original.batch
        if self.scheme == Scheme.null_cases:
            batch, r = own.to_null(self.original, r, other), 0
        return cases_of(batch, own.units(batch, r, other), columns) if batch else None, len(columns)

    def _measured(
        self,
        r: int,
        stream: np.random.Generator,
        measure: Measure,
        shape: tuple[int, ...] = (),
        general: Estimator | None = None,
    ) -> Floats:
        resampler, columns = self._resampler(r, general)
        if resampler is None:
            return np.empty((0, *shape))
        weight = resampler.weight
        size = 8 * weight * (columns + 2) + (general or self.model).footprint(weight) + 2000
        step = max(1, int(BYTES_AT_ONCE // size))
        counts = [min(step, self.count - first) for first in range(0, self.count, step)]
        with np.errstate(all="ignore"):
            return np.concatenate(
                [_apart(measure, resampler.draw(stream, k), shape) for k in counts]
            )


def _apart(measure: Measure, resamples: Batch, shape: tuple[int, ...]) -> Floats:
    """Halve the resamples until those that a model refuses stand alone. They count as failed."""
    try:
        return measure(resamples)
    except InputError:
        if len(resamples) == 1:
            return np.full((1, *shape), np.nan)
    halves = np.split(resamples.arrays.offsets, [len(resamples) // 2])
    halves[0] = np.r_[halves[0], halves[1][0]]
    parts = (resamples.take(np.arange(own[0], own[-1]), own - own[0]) for own in halves)
    return np.concatenate([_apart(measure, part, shape) for part in parts])
