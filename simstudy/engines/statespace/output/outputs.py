"""The results of a batch of fits, and the test of two models against each other."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import (
    CONVERGED,
    FELL_BACK,
    BatchFit,
    Bools,
    Comparison,
    Estimates,
    Floats,
    Status,
    likelihood_measures,
)
from simstudy.engines.statespace.fitting.search import maximise
from simstudy.engines.statespace.fitting.status import classify
from simstudy.engines.statespace.model.structure import Structure
from simstudy.engines.statespace.observed.sample import Sample
from simstudy.engines.statespace.settings import ModelSettings
from simstudy.models.lavaan.syntax.values import defined
from simstudy.numerics.comparison import likelihood_ratio
from simstudy.numerics.linalg.arrow import full_inverse
from simstudy.numerics.optimise.query import End, Minimum
from simstudy.numerics.statistics import errors_of, slopes_of, wald


class Solved(NamedTuple):
    """A model's fits, with what it takes to fit it again."""

    structure: Structure
    sample: Sample
    settings: ModelSettings
    fit: BatchFit
    theta: Floats

    @property
    def fell_back(self) -> Bools:
        """Where a bound binds that was not asked for, if only for one subject."""
        return np.array([self.fit.warnings[r] == FELL_BACK for r in range(len(self.fit.status))])

    def measures(self, bounded: Bools) -> dict[str, Any]:
        """Return the measures and statuses, and where `bounded` those of a proper maximum."""
        own = {**self.fit.measures, "status": self.fit.status}
        improper = bounded & (self.fit.status == Status.inadmissible)
        if not improper.any():
            return own
        sample = self.sample._replace(faults=self.sample.faults.put(~improper, "Not refitted."))
        settings = self.settings.model_copy(update={"variances": "bounded"})
        again = solve(self.structure, sample, settings, {}).fit
        return own | {
            "loglik": np.where(improper, again.measures["loglik"], own["loglik"]),
            "status": np.where(improper, again.status, own["status"]),
        }


def solve(
    structure: Structure, sample: Sample, settings: ModelSettings, truth: Mapping[str, float]
) -> Solved:
    """Fit every data set."""
    maxima = maximise(structure, sample, settings, truth)
    found = maxima.found
    status, message, warnings = classify(structure, maxima, sample, settings)
    measures = likelihood_measures(
        found.value, np.isin(status, CONVERGED), structure.npar, sample.rows, found.iterations
    )
    estimates = _estimates(structure, found)
    covariance = partial(_covariance, structure, found, estimates.se)
    fit = BatchFit(status, message, warnings, measures, estimates, covariance=covariance)
    return Solved(structure, sample, settings, fit, found.theta)


def _defined(structure: Structure, theta: Floats) -> Floats:
    return defined(structure.table, structure.row_values(theta))


def _slopes(structure: Structure, found: Minimum) -> tuple[list[int], Floats]:
    """Return the places in theta that the definitions use, and their slopes by those."""
    labels = {name for line in structure.table.definitions for name in line.expression.names}
    pairs = zip(structure.numbers.tolist(), structure.table.rows, strict=True)
    used = sorted({k for k, row in pairs if k >= 0 and row.label in labels})
    return used, slopes_of(partial(_defined, structure), found.theta, found.unit, used)


def _estimates(structure: Structure, found: Minimum) -> Estimates:
    diagonal = structure.parameters.arrow.diagonal
    numbers = structure.numbers[structure.numbers >= 0]
    est, se = found.theta[:, numbers], np.sqrt(found.covariance[:, numbers, diagonal[numbers]])
    se[(est == 0) & np.isin(numbers, structure.variances)] = np.nan  # bound
    if structure.table.definitions:
        with np.errstate(all="ignore"):
            used, slopes = _slopes(structure, found)
            block = np.ascontiguousarray(found.covariance[:, used][..., diagonal[used]])
            est = np.hstack([est, _defined(structure, found.theta)])
            se = np.hstack([se, errors_of(slopes, block)])
    se[found.end != End.minimum] = np.nan
    return wald(structure.names, est, se)


def _covariance(structure: Structure, found: Minimum, se: Floats) -> Floats:
    """Return the covariances of the estimates, with NaN for those that have no standard error."""
    numbers = structure.numbers[structure.numbers >= 0]
    inner = full_inverse(structure.parameters.arrow, found.covariance)
    out = inner[:, numbers][..., numbers]
    if structure.table.definitions:
        used, slopes = _slopes(structure, found)
        across = slopes @ inner[:, used]
        side = across[..., numbers]
        out = np.block([[out, side.mT], [side, across[..., used] @ slopes.mT]])
    return out + 0 * se[:, None] * se[..., None]


def difference(restricted: Solved, general: Solved) -> Comparison:
    """A bounded fit and a free one are not nested, so where either fell back both have bounds."""
    converged = np.isin([restricted.fit.status, general.fit.status], CONVERGED).all(axis=0)
    bounded = converged & (restricted.fell_back | general.fell_back)
    return likelihood_ratio(restricted.measures(bounded), general.measures(bounded))
