"""A batch of fits, and its statuses."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from simstudy.core.arrays import Bools, Floats, Ints, Texts


class Status(IntEnum):
    """How a fit ended, from best to worst. The first three are verified local maxima."""

    ok = 0
    boundary = 1
    inadmissible = 2
    not_identified = 3
    not_converged = 4
    error = 5


CONVERGED = (Status.ok, Status.boundary, Status.inadmissible)
# The warning of a fit that ends on bounds which were not asked for.
FELL_BACK = "No maximum was found with free variances, so they are bounded."

# The numbers that describe a fit as a whole. `trace` is tr(A^-1 B) of the sandwich, which a
# scaled comparison needs.
MEASURES = ("iterations", "rows_used", "loglik", "npar", "aic", "bic", "trace")


@dataclass(frozen=True, eq=False)
class Test:
    """One test statistic for R fits; NaN where it is undefined, with the reason in `message`."""

    statistic: Floats
    df: Floats
    pvalue: Floats
    message: Texts
    df2: Floats | None = None  # of an F test; infinite if it is a chi-square over its df


@dataclass(frozen=True, eq=False)
class Estimates:
    """P parameters of R fits, each array (R, P)."""

    names: tuple[str, ...]
    est: Floats
    se: Floats
    lower: Floats
    upper: Floats
    pvalue: Floats
    df: Floats | None = None  # of the t distributions behind them, if they are not normal


def likelihood_measures(
    deviance: Floats, converged: Bools, npar: Floats | float, rows: Floats, iterations: Ints
) -> dict[str, Floats]:
    """Return the measures of likelihood fits. Only a maximum has information criteria."""
    maximum = np.where(converged, deviance, np.nan)
    return {
        "iterations": iterations.astype(float),
        "rows_used": rows,
        "loglik": -0.5 * deviance,
        "npar": np.full(len(deviance), npar, float),
        "aic": maximum + 2 * npar,
        "bic": maximum + np.log(np.maximum(rows, 1)) * npar,
    }


@dataclass(frozen=True, eq=False)
class BatchFit:
    """R fits of one model: replication axis first, never one object per fit."""

    status: Ints  # (R,), a Status
    message: Texts
    warnings: Texts
    measures: Mapping[str, Floats]  # any of MEASURES, each (R,)
    estimates: Estimates
    tests: Mapping[str, Test] = field(default_factory=dict)
    indices: Mapping[str, Floats] = field(default_factory=dict)
    sparse: bool = False  # whether an estimate, test or index that is all NaN was never reported
    # Computes the covariances (R, P, P) of the estimates. It is dropped before fits are stored.
    covariance: Callable[[], Floats] | None = None

    @classmethod
    def failed(cls, count: int, message: str) -> BatchFit:
        """Return `count` fits with the status `error`."""
        nothing = np.empty((count, 0))
        estimates = Estimates((), nothing, nothing, nothing, nothing, nothing)
        status = np.full(count, Status.error)
        return cls(status, Texts.of([message] * count), Texts.none(count), {}, estimates)


@dataclass(frozen=True)
class Truth:
    """What a population says about a model."""

    values: Mapping[str, float] = field(default_factory=dict)  # by parameter name
    null_true: bool | None = None  # whether the model reproduces the population
    nonregular: bool = False  # whether the model is not identified at its population solution
    # The tests that have a hypothesis of their own.
    nulls: Mapping[str, bool | None] = field(default_factory=dict)
    # Why a parameter has no true value, as a clause for `check`: "its label has two values".
    reasons: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def joined(cls, truths: Sequence[Truth], counts: Sequence[int]) -> Truth:
        """Return the values for a batch of several cells, with `counts` data sets from each.

        Where the cells differ, a value is an array with each data set's own, or NaN.
        """
        values: dict[str, Any] = {}
        for name in {name: None for truth in truths for name in truth.values}:
            own = [truth.values.get(name, np.nan) for truth in truths]
            values[name] = own[0] if len(set(own)) == 1 else np.repeat(own, counts)
        return cls(values)


class Likelihood(NamedTuple):
    """What a model's likelihood is a density of. AIC and BIC compare only where these agree."""

    outcomes: frozenset[str]
    removed: Hashable = None  # under REML, what stands for the fixed effects
    # Covariates that move it even without an effect, by telling of each other's unseen values.
    given: frozenset[str] = frozenset()
    is_discrete: bool = False  # whether it is a probability, not a density
    approximation: str = ""  # what stands for it, unless it is exact

    def __str__(self) -> str:
        given = f" given {', '.join(sorted(self.given))}" * bool(self.given)
        how = " under REML" * (self.removed is not None) + " as discrete" * self.is_discrete
        how += f" by {self.approximation}" * bool(self.approximation)
        return ", ".join(sorted(self.outcomes)) + given + how

    def is_as_accurate_as(self, other: Likelihood) -> bool:
        return len({self.approximation, other.approximation} - {""}) < 2

    def agrees_with(self, other: Likelihood) -> bool:
        alike = self.given == other.given or not (self.given and other.given)
        alike &= self.is_discrete == other.is_discrete and self.is_as_accurate_as(other)
        return alike and (self.outcomes, self.removed) == (other.outcomes, other.removed)

    def remedy(self, other: Likelihood) -> str:
        if self.is_discrete != other.is_discrete:
            return "A probability and a density do not compare. Give both a discrete family"
        if not self.is_as_accurate_as(other):
            return "Give both the same approximation, as with quadrature = 1"
        if self.outcomes == other.outcomes and self.removed == other.removed:
            return "Give both the same covariates (a path that is left out stays as 0*x)"
        if self.outcomes == other.outcomes:
            return "REML compares only models with the same fixed effects. Fit them by ML"
        return (
            "Give both the same outcomes (in lavaan syntax a covariate x becomes one with "
            "x ~~ x, and a path that is left out stays as 0*x)"
        )


class Comparison(NamedTuple):
    status: Ints  # the worse of the two models'
    tests: Mapping[str, Test]
    details: Mapping[str, Floats] = {}  # statistics that are no test, which a study does not store


class Span(NamedTuple):
    """Consecutive replications of one cell."""

    cell: int
    replications: range
    stamps: Mapping[str, str]  # of the models and comparisons that were done
    truths: Mapping[str, Truth]


@dataclass(frozen=True, eq=False)
class Outcome:
    """What came of a batch, on its way to the store. Its data sets are those of `spans`."""

    spans: Sequence[Span]
    fits: Mapping[str, BatchFit]
    comparisons: Mapping[str, Comparison]

    @cached_property
    def counts(self) -> list[int]:
        return [len(span.replications) for span in self.spans]

    @property
    def fit_count(self) -> int:
        return sum(self.counts) * len(self.fits)

    @property
    def rows(self) -> int:
        per_fit = (
            1 + len(f.estimates.names) + len(f.tests) + len(f.indices) for f in self.fits.values()
        )
        return sum(self.counts) * (sum(per_fit) + len(self.comparisons))


@dataclass(frozen=True, eq=False)
class Report:
    """One fit in full, as `simstudy.fit` shows it."""

    fit: BatchFit
    statistics: Mapping[str, float]
    parameters: Mapping[str, Any]  # columns of equal length
    fingerprint: Floats  # summaries of the rows used, which tell one data set from another
    # The methods of a fit that return a DataFrame, which `simstudy fit --table` prints too.
    tables: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # The engine's other methods of a fit, such as `population`. A `summary` replaces the plain one.
    methods: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
