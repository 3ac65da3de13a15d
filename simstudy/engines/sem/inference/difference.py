"""What a test of two models' difference needs where their own fits will not do."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.fitting.normal_fit import NormalFit, fit_structure
from simstudy.engines.sem.fitting.slopes.fit import SlopesFit, SlopesObjective
from simstudy.engines.sem.fitting.slopes.search import fit_slopes
from simstudy.engines.sem.model.jacobian import moment_slopes, moment_units
from simstudy.engines.sem.model.structure import with_covariates_of
from simstudy.numerics.linalg.batched import least_squares
from simstudy.numerics.linalg.sandwiches import relative_trace

Measures = dict[str, Any]
Truths = tuple[Mapping[str, float], Mapping[str, float]]
LikelihoodFit = NormalFit | SlopesFit


def reconciled(
    fits: tuple[LikelihoodFit, LikelihoodFit], truths: Truths
) -> tuple[Measures, Measures]:
    """Return `loglik`, `trace` and `status` of a restricted and a general model, for their test.

    A bounded fit and a free one are not nested, so where either fell back on bounds both have them.
    """
    restricted, general = fits
    measures = _measures(restricted, general)
    bounded = (restricted.fell_back | general.fell_back) & restricted.converged & general.converged
    if bounded.any():
        narrow, wide = (_refit(*pair, bounded) for pair in zip(fits, truths, strict=True))
        for old, new in zip(measures, _measures(narrow, wide), strict=True):
            old |= {name: np.where(bounded, new[name], old[name]) for name in old}
    return measures


def admissible_loglik(fit: LikelihoodFit, truth: Mapping[str, float]) -> Floats:
    """Return the maxima that the converged fits would have had, had they fallen back on bounds."""
    return -0.5 * _refit(fit, truth, fit.converged).deviance


def _refit(fit: LikelihoodFit, truth: Mapping[str, float], marked: Bools) -> LikelihoodFit:
    """Fit the `marked` data sets again, as if they had no free maximum."""
    refit = fit_slopes if isinstance(fit, SlopesFit) else fit_structure
    return refit(fit.structure, fit.samples, fit.settings, truth, only_bounded=marked)


def _measures(restricted: LikelihoodFit, general: LikelihoodFit) -> tuple[Measures, Measures]:
    first, second = (
        {"loglik": -0.5 * fit.deviance, "trace": fit.trace.copy(), "status": fit.status}
        for fit in (restricted, general)
    )
    if len(sets := np.flatnonzero(general.trace <= restricted.trace)):
        if isinstance(general, SlopesFit):
            traces = _traces_with_slopes(restricted, general, sets)
        else:
            assert isinstance(restricted, NormalFit)
            traces = traces_at_general(restricted, general, sets)
        first["trace"][sets], second["trace"][sets] = traces
    return first, second


def traces_at_general(
    restricted: NormalFit, general: NormalFit, sets: Ints
) -> tuple[Floats, Floats]:
    """Return both models' traces from the general fit's scores and information (Satorra 2000).

    The restricted model's directions are expressed by the general one's parameters. They span a
    part of these, so the second trace exceeds the first.
    """
    narrow = with_covariates_of(restricted.structure, general.structure)
    theta = general.centred[sets]
    at = np.c_[restricted.centred[sets, : narrow.free], theta[:, general.structure.free :]]
    slopes = []
    for structure, point in ((general.structure, theta), (narrow, at)):
        basis, own = structure.space(False).basis, moment_slopes(structure, point)
        slopes.append(own if basis is None else own @ basis)
    units = moment_units(general.structure, general.problem.units[sets])
    directions = least_squares(slopes[0], slopes[1], units)
    space, q = general.structure.space(False), general.structure.free
    among = np.searchsorted(general.sets, sets)
    whole = [
        space.narrow(matrix[among, :q, :q])
        for matrix in (general.scores.information, general.scores.meat)
    ]
    return _traces(directions, whole)


def _traces_with_slopes(
    restricted: LikelihoodFit, general: SlopesFit, sets: Ints
) -> tuple[Floats, Floats]:
    """Do as `traces_at_general`. The scores express the one model by the other."""
    bounded = restricted.settings.search.bounded
    narrow, slopes = SlopesObjective(restricted.structure, restricted.samples, bounded), []
    for objective, fit in ((general.objective, general), (narrow, restricted)):
        free = objective.origins.centred(sets, fit.theta[sets, : fit.structure.free])
        theta = objective.whole(sets, free)
        own = objective.deviance.at(sets, theta, True, by_cluster=True).scores[..., :-1]
        basis = fit.structure.space(False).basis
        slopes.append(own if basis is None else own @ basis)
    if slopes[0].shape[1] != slopes[1].shape[1]:  # fits to different rows, which have no test
        return restricted.trace[sets], general.trace[sets]
    directions = least_squares(slopes[0], slopes[1], np.ones(slopes[0].shape[:2]))
    information = general.objective.information(sets, general.found.theta[sets]) / 2
    space = general.structure.space(False)
    return _traces(directions, [space.narrow(own) for own in (information, general.meat[sets])])


def _traces(directions: Floats, whole: list[Floats]) -> tuple[Floats, Floats]:
    """Return the trace of the meat over the information along `directions`, and in all."""
    part = [directions.swapaxes(1, 2) @ matrix @ directions for matrix in whole]
    return relative_trace(*part), relative_trace(*whole)
