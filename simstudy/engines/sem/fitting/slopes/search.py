"""The search for a fit with random slopes, and why one may fail."""

from collections.abc import Mapping, Sequence

import numpy as np

from simstudy.core import Bools, Floats, Ints, Status, Texts
from simstudy.engines.sem.fitting.admissible import are_proper, fall_back, maximise_admissible
from simstudy.engines.sem.fitting.causes import with_causes
from simstudy.engines.sem.fitting.fitted import concluded
from simstudy.engines.sem.fitting.slopes.fit import SlopesFit, SlopesObjective
from simstudy.engines.sem.fitting.slopes.origins import sloped_covariates
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.objectives.random_slopes.deviance import FINEST
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.settings import ModelSettings
from simstudy.models.lavaan.syntax.slopes import bare
from simstudy.numerics.linalg.batched import correlations, diagonal
from simstudy.numerics.optimise.endings import FAILURES
from simstudy.numerics.optimise.query import End, Minimum

INFLATED = 1e4  # a variance over that given the other parameters, as on a flat floor
NO_SCORES = 1e-13  # an eigenvalue of the scores' correlations that is 0 but for rounding
MAY_BE_COARSE = End.minimum, End.stalled, End.limit  # the ends at which quadrature is checked
UNBOUNDED = (
    "The likelihood has no maximum: it keeps rising as one cluster's covariance matrix turns "
    'singular. With variances = "auto" such a fit is bounded.'
)
COARSE = "The integral needed the finest rule, so the log-likelihood may be off by over 0.00001."
CONSTANT = (
    "'{}' does not vary within any cluster, so its slope's variance shows only in how the "
    "clusters' spread changes with it. For one effect of it, name it at level 2 only."
)
AT_MEAN = "Intercepts are judged at the mean of '{}'."
CENTRE = (
    "The values of '{0}' are far from 0, so its random slope can hardly be told from the "
    'intercept. Move its origin, as in derive = {{ centred = "{0} - grand_mean({0})" }}.'
)


def fit_slopes(
    structure: Structure,
    samples: Sequence[Sample],
    settings: ModelSettings,
    truth: Mapping[str, float],
    only_bounded: Bools | None = None,
) -> SlopesFit:
    """Fit every usable data set; or those in `only_bounded`, as if they had no free maximum."""
    search = settings.search
    objective = SlopesObjective(structure, samples, search.bounded)
    estimable = np.all([sample.estimable for sample in samples], axis=0)
    sets = np.flatnonzero(estimable if only_bounded is None else only_bounded)
    given = structure.in_order(truth)
    start = objective.start(sets, given) if settings.start == "population" else None
    bounded = only_bounded is not None
    found, fell_back = _search(objective, sets, settings, start, bounded)
    fits = np.flatnonzero(np.isin(found.end, MAY_BE_COARSE))
    while len(fits := fits[objective.refine(sets[fits], found.theta[fits])]):
        interior = (found.end[fits] == End.minimum) & ~fell_back[fits]
        start = np.where(interior[:, None], found.theta[fits], objective.start(sets[fits]))
        again, fell_back[fits] = _search(objective, sets[fits], settings, start, bounded)
        again.iterations[:] += found.iterations[fits]
        found.put(fits, again)
        fits = fits[np.isin(again.end, MAY_BE_COARSE)]
    _find_flat(objective, sets, found, fell_back)
    fell_back &= found.end == End.minimum
    failures = FAILURES | {End.unbounded: UNBOUNDED}
    ending = concluded(objective, sets, found, search, truth, fell_back, failures)
    message = _with_far_origins(objective, ending.status, ending.message)
    warnings = ending.warnings.add(objective.deviance.fineness == FINEST, COARSE)
    warnings = _with_constant_predictors(objective, warnings)
    ending = ending._replace(message=message, warnings=warnings)
    return SlopesFit(objective, settings, with_causes(objective, ending))


def _search(
    objective: SlopesObjective,
    sets: Ints,
    settings: ModelSettings,
    start: Floats | None,
    bounded: bool,
) -> tuple[Minimum, Bools]:
    """Return the fits, and which of them fell back on bounds and end on one."""
    if bounded:
        return maximise_admissible(objective, sets, settings.search)
    found = objective.maximise(sets, settings.search, start)
    # About a far origin, the long valley that leads to a maximum can pass for a ridge.
    far = objective.origins.left_far[sets].any(axis=1)
    if len(fits := np.flatnonzero(far & (found.end == End.ridge))):
        again = objective.maximise(sets[fits], settings.search, found.theta[fits])
        again.iterations[:] += found.iterations[fits]
        arrived = again.end == End.minimum
        found.put(fits[arrived], again.take(arrived))
    if settings.variances != "auto":
        return found, np.zeros(len(sets), bool)
    found.end[_stalled_at_the_edge(objective, sets, found)] = End.unbounded
    return found, fall_back(objective, sets, found, settings.search)


def _stalled_at_the_edge(objective: SlopesObjective, sets: Ints, found: Minimum) -> Bools:
    """Say where a search stalled among inadmissible values, or at a variance of zero."""
    at_zero = (found.theta[:, objective.structure.variances] == 0).any(axis=1)
    return (found.end == End.stalled) & (at_zero | ~are_proper(objective, sets, found.theta))


def _find_flat(objective: SlopesObjective, sets: Ints, found: Minimum, fell_back: Bools) -> None:
    """Mark the fits with a direction in which no cluster has a score, if there are enough clusters.

    The scores are exact, so they show a flat floor that a Hessian by differences may not.
    """
    space = objective.structure.space(False)
    inflated = (diagonal(found.covariance) > INFLATED * found.unit**2).any(axis=1)
    fits = np.flatnonzero(inflated | fell_back | (found.end == End.limit))
    for f, scores in zip(fits, objective.scores_at(sets[fits], found.theta[fits]), strict=True):
        if len(scores) > len(space.kept) + 2 and np.isfinite(scores).all():
            matrix = correlations(space.narrow((scores.T @ scores)[None]))[0]
            sizes, axes = np.linalg.eigh(np.nan_to_num(matrix))
            if sizes[0] < NO_SCORES:
                found.end[f], found.covariance[f] = End.flat, np.nan
                found.culprit[f] = space.kept[np.abs(axes[:, 0]).argmax()]


def _with_far_origins(objective: SlopesObjective, status: Ints, message: Texts) -> Texts:
    failed = status > Status.inadmissible
    for name, i in sloped_covariates(objective.structure).items():
        moved = objective.origins.shifts[:, i] != 0
        message = message.add(failed & objective.origins.left_far[:, i], CENTRE.format(bare(name)))
        message = message.add(moved & ~failed & (status != Status.ok), AT_MEAN.format(bare(name)))
    return message


def _with_constant_predictors(objective: SlopesObjective, warnings: Texts) -> Texts:
    for name, i in sloped_covariates(objective.structure).items():
        scatters = [
            own.classes.scatter[own.classes.offsets[:-1], i, i] for own in objective.samples
        ]
        warnings = warnings.add(np.sum(scatters, axis=0) == 0, CONSTANT.format(bare(name)))
    return warnings
