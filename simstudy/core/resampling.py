"""What a model offers the bootstrap. `simstudy.resampling` does the rest, for any engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from simstudy.core.arrays import Floats, Ints
from simstudy.core.batch import Batch
from simstudy.core.fits import BatchFit, Truth


class Scheme(Enum):
    monte_carlo = auto()  # draws of the estimates
    cases = auto()  # whole units of the data
    null_cases = auto()  # the same, once the data are transformed to satisfy the model
    parametric = auto()  # data drawn from the fitted model


class Original(NamedTuple):
    """The data sets that are resampled, and one model's fits to them."""

    batch: Batch
    truth: Truth
    fit: BatchFit


class Resampler(NamedTuple):
    """The source of one data set's resamples."""

    draw: Callable[[np.random.Generator, int], Batch]
    weight: float  # the rows that would take as much memory as one of them


class Units(NamedTuple):
    """The independent units of one data set, which are resampled whole and within strata."""

    rows: Ints  # of the batch, unit after unit and stratum after stratum
    bounds: Ints  # (J + 1,), of the units among those
    strata: Ints  # how many units each has
    renumbered: tuple[str, ...]  # the columns that must tell the copies of a unit apart
    # Gives `Batch.statistics` for the units (K, J) that K resamples pick, in place of their rows.
    sums: Callable[[Ints], object] | None = None

    @classmethod
    def of(cls, rows: Ints, units: np.ndarray, strata: np.ndarray, names: Sequence[str]) -> Units:
        """Gather `rows` by the codes of their units. Strata keep their order of appearance."""
        first, inverse = np.unique(strata, return_index=True, return_inverse=True)[1:]
        strata = first[inverse]
        order = np.lexsort((units, strata))
        changes = (np.diff(units[order]) != 0) | (np.diff(strata[order]) != 0)
        starts = np.flatnonzero(np.r_[True, changes])
        counts = np.unique(strata[order[starts]], return_counts=True)[1]
        return cls(rows[order], np.r_[starts, len(rows)], counts, tuple(names))


class Derived(NamedTuple):
    """The stored estimates at the places `outputs`, as a function of normal inputs."""

    inputs: Floats  # (R, inputs), their estimates
    covariance: Floats  # (R, inputs, inputs)
    outputs: list[int]
    function: Callable[[int, Floats], Floats]  # of a data set's number, and inputs (K, inputs)


class Resampling:
    """One model's part. A subclass overrides `refusal`, and the method of each scheme it allows.

    The methods take a data set's number `r`. In a comparison, `general` is the other model's part:
    the resamples must serve both. They raise InputError for data that cannot be resampled.
    """

    def refusal(self, scheme: Scheme) -> str | None:
        """Return why a scheme cannot serve the model, and the remedy."""
        return "this model's engine has no resampling. Remove it."

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the model reads, which are all that resamples have."""
        raise NotImplementedError

    def derived(self, original: Original) -> Derived | None:
        """Return the estimates that are functions of others, for Monte Carlo intervals."""
        return None

    def units(self, batch: Batch, r: int, general: Resampling | None) -> Units:
        raise NotImplementedError

    def from_fit(self, original: Original, r: int, general: Resampling | None) -> Resampler | None:
        """Return draws from the fit, if any, with the data's covariates, sizes and holes."""
        raise NotImplementedError

    def to_null(self, original: Original, r: int, general: Resampling | None) -> Batch | None:
        """Return one data set, changed so that the fitted model holds in it; None if too small."""
        raise NotImplementedError

    # Shortcuts past whole fits, with NaN for the resamples that fail. None leaves it to `fit`.

    def estimates(self, resamples: Batch, truth: Truth) -> Floats | None:
        return None

    def chisq(self, resamples: Batch, truth: Truth) -> Floats | None:
        return None

    def chisq_diff(
        self, general: Resampling, resamples: Batch, truths: tuple[Truth, Truth]
    ) -> Floats | None:
        return None
