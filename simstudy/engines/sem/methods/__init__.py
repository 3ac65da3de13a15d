"""The methods of estimation, and the one place that chooses among them."""

from typing import Any

from simstudy.engines.sem.estimator import SemEstimator
from simstudy.engines.sem.methods.maximum_likelihood import MaximumLikelihood
from simstudy.engines.sem.methods.random_slopes import RandomSlopes
from simstudy.engines.sem.methods.satorra_bentler import SatorraBentler
from simstudy.engines.sem.model.structure import syntax_of
from simstudy.engines.sem.settings import FOURTH_MOMENTS, ModelSettings
from simstudy.models.lavaan.syntax.slopes import has_slopes


def method_of(settings: ModelSettings) -> type[SemEstimator[Any]]:
    if settings.syntax and has_slopes(syntax_of(settings.syntax).parameters):
        return RandomSlopes
    if settings.ordered:  # other models need none of its many modules
        from simstudy.engines.sem.methods.least_squares import OrdinalLeastSquares

        return OrdinalLeastSquares
    if settings.estimator == "Bayes":
        from simstudy.engines.sem.methods.bayes import Bayes

        return Bayes
    return SatorraBentler if settings.estimator in FOURTH_MOMENTS else MaximumLikelihood
