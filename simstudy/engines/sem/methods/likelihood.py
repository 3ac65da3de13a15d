"""What the methods that maximise a likelihood share: their comparisons."""

from dataclasses import replace
from typing import Self, TypeVar, cast

import numpy as np

from simstudy.core import Batch, Compared, Comparison, Estimator, Floats, Status, Truth
from simstudy.core.fits import likelihood_measures
from simstudy.engines.sem.estimator import SemEstimator
from simstudy.engines.sem.inference.assessment import Assessment
from simstudy.engines.sem.inference.difference import LikelihoodFit, admissible_loglik, reconciled
from simstudy.numerics.comparison import likelihood_ratio

Fit = TypeVar("Fit", bound=LikelihoodFit)


class ByLikelihood(SemEstimator[Fit]):
    def assess(self, fit: Fit) -> Assessment:
        """Return what the likelihood alone says: the measures, and no test or index."""
        npar, rows = fit.structure.npar, fit.objective.rows
        found = fit.found
        measures = likelihood_measures(found.value, fit.converged, npar, rows, found.iterations)
        details = {"sabic": fit.deviance + npar * np.log((rows + 2) / 24)}
        return Assessment(measures | {"trace": fit.trace}, fit.warnings, {}, {}, details, {})

    def alike(self, other: Estimator) -> Self:
        return cast(Self, other) if isinstance(other, ByLikelihood) else super().alike(other)

    def as_fitted_to(self, batch: Batch, truth: Truth) -> Self:
        """Return the model with bounded variances, if this one data set needs them."""
        may_fall_back = self.settings.variances == "auto" and self.structure.layout.levels > 1
        if not (may_fall_back and self._fitted(batch, truth).fell_back[0]):
            return self
        settings = self.settings.model_copy(update={"variances": "bounded"})
        return replace(self.for_data(batch), settings=settings)

    def fallback_loglik(self, batch: Batch, truth: Truth) -> Floats | None:
        if self.settings.variances != "auto":
            return None
        return admissible_loglik(self._fitted(batch, truth), truth.values)

    def compares_by_data(self, restricted: Compared, general: Compared) -> bool:
        zeroed = self._zeroed_by(self.alike(restricted.model))
        return bool(zeroed) or _is_doubtful(restricted, general)

    def compare(self, restricted: Compared, general: Compared) -> Comparison:
        narrow = self.alike(restricted.model)
        first, second = restricted.measures, general.measures
        raised = np.isnan(first["npar"] + second["npar"]).all()  # and would raise again
        zeroed = None
        if restricted.batch and general.batch and not raised:
            if _is_doubtful(restricted, general):
                fits = (
                    narrow._fitted(restricted.batch, restricted.truth),
                    self._fitted(general.batch, general.truth),
                )
                new = reconciled(fits, (restricted.truth.values, general.truth.values))
                first, second = {**first, **new[0]}, {**second, **new[1]}
            if places := self.for_data(general.batch)._zeroed_by(narrow.for_data(restricted.batch)):
                covariance = self._fitted(general.batch, general.truth).free_covariance()
                zeroed = covariance[:, places][:, :, places]
        robust = narrow.settings.robust and self.settings.robust
        return likelihood_ratio(first, second, robust, zeroed)

    def _zeroed_by(self, restricted: Self) -> list[int]:
        """Return the bounded parameters that `restricted` holds at zero."""
        if not self.settings.search.bounded:
            return []
        zero = {r.name for r in restricted.structure.table.rows if r.is_variance and r.value == 0}
        rows, numbers = self.structure.table.rows, self.structure.numbers
        places = {int(numbers[i]) for i in self.structure.free_rows if rows[i].name in zero}
        return sorted(places & set(self.structure.space(True).kept.tolist()))


def _is_doubtful(restricted: Compared, general: Compared) -> bool:
    """Say whether any fit is on a bound, or the scaling factor of 2001 is not positive."""
    first, second = restricted.measures, general.measures
    bounded = (first["status"] == Status.boundary) | (second["status"] == Status.boundary)
    return bool((bounded | (second["trace"] <= first["trace"])).any())
