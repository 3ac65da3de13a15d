"""What a model provides to studies and to `simstudy.fit`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from simstudy.core.arrays import Floats
from simstudy.core.batch import Batch
from simstudy.core.errors import InputError, check_known
from simstudy.core.fits import BatchFit, Comparison, Likelihood, Report, Truth
from simstudy.core.population import Population
from simstudy.core.resampling import Resampling


class Compared(NamedTuple):
    """One of two compared models, with its fits."""

    model: Estimator
    measures: Mapping[str, Any]  # those of a BatchFit, and its `status`
    batch: Batch | None = None  # may be left out unless `compares_by_data`
    truth: Truth = Truth()


class Estimator(ABC):
    """One model, ready to be fitted to data sets with known columns. It never changes.

    A subclass is a frozen dataclass. It overrides the defaults here to declare what more it can do.
    """

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...] | None:
        """The parameters that a study stores, or None if only data can tell."""

    @property
    def likelihood_of(self) -> Likelihood | None:
        """What its likelihood is a density of, or None if it has none or cannot tell."""
        return None

    @property
    def scales(self) -> Mapping[str, float]:
        """The fixed values that give its factors a scale, for a path diagram."""
        return {}

    @property
    def resampling(self) -> Resampling:
        """What it offers Monte Carlo intervals and the bootstrap."""
        return Resampling()

    @property
    def plain(self) -> Estimator:
        """The engine's own model, without any resampling around it."""
        return self

    @property
    def has_test_of_fit(self) -> bool:
        """Whether a test has the null hypothesis that the model reproduces the population."""
        return True

    def for_population(self, population: Population) -> Self:
        """Return the model of a population's groups, subjects or levels. Studies use that one."""
        return self

    def for_data(self, batch: Batch) -> Self:
        """Return the model of a batch's groups, subjects or levels. Single fits use that one."""
        return self

    @abstractmethod
    def describe(self) -> str:
        """Return the model in its engine's syntax, with its degrees of freedom."""

    def r_script(self, data_file: str) -> str | None:
        """Return R code that fits the model to a CSV file, if R has a counterpart."""
        return None

    def as_fitted_to(self, batch: Batch, truth: Truth) -> Self:
        """Return the model that one data set ends with, where a default adapts to the data."""
        return self

    def fallback_loglik(self, batch: Batch, truth: Truth) -> Floats | None:
        """Return the maxima within the bounds that it may fall back on; None if it never does."""
        return None

    @abstractmethod
    def footprint(self, rows: float) -> float:
        """Return roughly the bytes of working memory that one data set needs."""

    @abstractmethod
    def truth(self, population: Population) -> Truth:
        """Return what a population, of any engine, says about the model."""

    def truths(self, populations: Sequence[Population]) -> Iterable[Truth]:
        """Yield the `truth` in each population, or nothing if one at a time is as quick."""
        return ()

    @abstractmethod
    def fit(self, batch: Batch, truth: Truth) -> BatchFit:
        """Fit every data set. A failed fit is a status, not an exception."""

    def batch_key(self, population: Population, truth: Truth) -> Hashable | None:
        """Return what small cells must agree in for this model to fit them as one joined batch.

        That is how their batches are laid out, and any true values that `fit` and `compare` cannot
        take from `Truth.joined`. With None each cell has its own batches.
        """
        return None

    def forget(self, batch: Batch) -> None:  # noqa: B027
        """Let go of what `fit` kept in a batch for a comparison."""

    @abstractmethod
    def report(self, batch: Batch) -> Report:
        """Fit a batch of one in full. Data that cannot be fitted raise InputError."""

    def check_nested_in(self, general: Estimator, batches: Iterable[Batch] = ()) -> None:
        """Raise InputError unless it can be tested against `general`.

        In a study, `batches` offers single data sets, for nesting that depends on the data.
        """
        raise InputError("this model is nested in no other. Remove the comparison.")

    def null_beside(self, general: Estimator, population: Population, truth: Truth) -> bool | None:
        """Say whether the model is true as a restriction of `general`, with its covariates too."""
        return truth.null_true

    def compares_by_data(self, restricted: Compared, general: Compared) -> bool:
        """Say whether `compare` needs the data sets, beyond the measures that are stored."""
        return False

    def compare(self, restricted: Compared, general: Compared) -> Comparison | None:
        """Return tests against this model, the general one; None for the plain likelihood ratio."""
        return None

    def alike(self, other: Estimator) -> Self:
        """Return a model that this one is compared with, which must be of its kind."""
        other = other.plain
        if not isinstance(other, type(self)):
            raise InputError("the two models have different engines. Compare models of one engine.")
        return other


def check_truth_names(stated: Iterable[str], names: Collection[str]) -> None:
    for name in stated:
        check_known(name, names, f"truth names '{name}', which the model does not estimate.")
