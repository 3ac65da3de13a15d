"""Draw the residuals of a continuous outcome.

Their laws: docs/methods/trials.md, "Residual structures".
"""

import math

import numpy as np

from simstudy.core import Floats, InputError, Ints, Streams
from simstudy.engines.mixed.model.occasions import Occasions, occasions_of
from simstudy.engines.mixed.model.residual import Residual
from simstudy.engines.mixed.population.design_table import DesignTable, Level
from simstudy.engines.mixed.population.values import Values, check_covariance
from simstudy.engines.mixed.settings import ROW
from simstudy.models.formula.design import Design
from simstudy.numerics.compiled import kernel
from simstudy.sampling.normal import semidefinite_root
from simstudy.sampling.shapes import Cubic, bend
from simstudy.sampling.ziggurat import add_normal

NORMAL = (1.0, 0.0, 0.0)
WIDEST = 200  # log variance


def shaped(scores: Floats, cubic: Cubic) -> Floats:
    return scores if cubic == NORMAL else bend(scores, cubic)


@kernel
def make_serial(scores: Floats, occasions: Occasions, offsets: Ints, rho: float) -> None:
    """Turn independent scores into each subject's stationary AR(1) process, of variance 1."""
    for r in range(len(offsets) - 1):
        for t in range(offsets[r] + 1, offsets[r + 1]):
            row = offsets[r] + occasions.order[t]
            before = offsets[r] + occasions.order[t - 1]
            if occasions.subjects[row] == occasions.subjects[before]:
                phi = rho ** (occasions.times[row] - occasions.times[before])
                scores[row] = phi * scores[before] + math.sqrt(1 - phi * phi) * scores[row]


class Residuals:
    """Their law. What the structure lacks is NaN, empty or 0."""

    def __init__(self, residual: Residual, values: Values, shape: Cubic) -> None:
        self.residual = residual
        self.shape = shape
        names = residual.names
        self.variance = values.take(names[0], 1.0) if residual.has_one_variance else math.nan
        self.dispersion = values.coefficients(
            names[: len(residual.dispersion)], residual.dispersion
        )
        self.covariance = values.covariance(residual.visits, residual.entries, residual.entry_name)
        self.rho = values.take(names[-1]) if residual.is_serial else 0.0

    def check(self) -> None:
        residual = self.residual
        if self.variance <= 0:
            raise InputError(
                f"{residual.names[0]} = {self.variance:g} is not valid. Use a value above 0."
            )
        if not abs(self.rho) < 1:
            raise InputError(
                f"{residual.names[-1]} = {self.rho:g} is not valid. Use a value between -1 and 1."
            )
        if residual.correlation and self.shape != NORMAL:
            raise InputError(
                "correlated residuals are normal. Give skewness and kurtosis to other levels only, "
                "as in skewness = { team = 1 }."
            )
        if residual.is_unstructured:
            check_covariance(self.covariance, residual.entries, residual.entry_name, "residuals")
            if not (semidefinite_root(self.covariance.copy()).diagonal() > 0).all():
                raise InputError(
                    "the covariance matrix of the visits is singular. Use variances above 0, and "
                    "smaller covariances."
                )

    def _by_visit(self, occasions: Occasions, offsets: Ints, streams: Streams) -> Floats:
        counts = np.maximum.reduceat(occasions.subjects, offsets[:-1]) + 1
        subjects = occasions.subjects + np.repeat(counts.cumsum() - counts, np.diff(offsets))
        scores = [Level(counts, counts, subjects).normal(streams) for _ in self.covariance]
        root = semidefinite_root(self.covariance.copy())
        visits = [sum(w * own for w, own in zip(row, scores, strict=True)) for row in root]
        return np.asarray(np.array(visits)[occasions.times, subjects])

    def _sds(self, design: Design) -> Floats | float:
        if not self.residual.dispersion:
            return float(self.variance**0.5)
        pairs = zip(self.residual.dispersion, self.dispersion, strict=True)
        logarithms = sum(design.column(column) * value for column, value in pairs)
        if np.abs(logarithms).max() > WIDEST:
            raise InputError("a residual variance overflows. The log_var values are logarithms.")
        return np.asarray(np.exp(logarithms / 2))

    def add_to(self, outcome: Floats, table: DesignTable, design: Design, streams: Streams) -> None:
        """Turn the linear predictor into the outcome."""
        residual = self.residual
        if residual.correlation:
            occasions = occasions_of(design, residual, slice(None), design.offsets)
        if residual.is_unstructured:
            outcome += self._by_visit(occasions, design.offsets, streams)
            return
        if residual.has_one_variance and not residual.is_serial and self.shape == NORMAL:
            add_normal(streams, table[ROW].counts, outcome, self.variance**0.5)
            return
        scores = shaped(table[ROW].normal(streams), self.shape)
        if residual.is_serial:
            make_serial(scores, occasions, design.offsets, self.rho)
        scores *= self._sds(design)
        outcome += scores
