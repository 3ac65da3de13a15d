"""Fit an ordinal structure to the statistics of a batch: the minimum, its status and its errors."""

from collections.abc import Mapping, Sequence

import numpy as np

from simstudy.core import Bools, Floats, Status, Texts
from simstudy.engines.sem.fitting.causes import in_group
from simstudy.engines.sem.fitting.fitted import Ending, Fitted, concluded
from simstudy.engines.sem.fitting.ordinal_problem import OrdinalProblem
from simstudy.engines.sem.model.ordinal import OrdinalStructure
from simstudy.engines.sem.model.standardised import standardised
from simstudy.engines.sem.objectives.sandwich import Sandwich, Traces, Weighted, weighted_traces
from simstudy.engines.sem.observed.ordinal_sample import OrdinalSample
from simstudy.engines.sem.settings import ModelSettings
from simstudy.numerics.optimise.endings import FAILURES, name_marked
from simstudy.numerics.optimise.query import End

NO_MINIMUM = FAILURES | {
    End.ridge: "The fit function has no minimum this way: it keeps falling as {name} runs to "
    "infinity. The data hardly identify the model.",
    End.stalled: "No step improves the fit, but this is not a verified minimum. Try other start() "
    "values.",
    End.infeasible: "The start values give an ordinal item no positive variance. Check the fixed "
    "values and start().",
}
HEYWOOD = (
    "A Heywood case: the model would explain all the variance of {}, or more. Under theta the fit "
    "function then has no minimum, since the residual variance is the item's unit."
)
VANISHING_SHARE = 1e-4  # a tenth of the least that a correlation on its bound leaves


class OrdinalFit(Fitted):
    """Least-squares fits. A threshold that a data set has no statistic for is NaN.

    `given`, `points`, `weights` and `covariances` are of the converged fits only.
    """

    structure: OrdinalStructure

    def __init__(
        self,
        problem: OrdinalProblem,
        samples: Sequence[OrdinalSample],
        settings: ModelSettings,
        ending: Ending,
    ) -> None:
        super().__init__(problem, settings, ending)
        self.problem = problem
        self.samples = samples
        self.statistic = np.where(self.converged, self.found.value, np.nan)
        self.npar: Floats = self.structure.npar - problem.idle.sum(axis=1, dtype=float)
        self.df: Floats = sum((~np.isnan(own)).sum(axis=1) for own in problem.values) - self.npar
        self.weights = [self.own(sample.weights(settings.estimator)) for sample in samples]
        self.covariances = [self.own(sample.found.covariance) for sample in samples]
        with np.errstate(all="ignore"):
            self.given = self.structure.given_covariates(self.theta[self.sets])
            self.points = [own.at(self.given) for own in problem.reduction.in_full]
            self._groups = self._searched_groups()
            space = problem.space(settings.search.bounded)
            searched = self.given[:, problem.reduction.searched]
            self._sandwich = Sandwich(self._groups, space, searched, sparse=True)
            self.covariance = self.spread(self._covariance(self._sandwich.bread))
        self.traces = Traces(*map(self.spread, self._sandwich.traces))
        self.theta[:, : self.structure.free][problem.idle] = np.nan

    def own(self, values: Floats) -> Floats:
        """Take what the converged fits have."""
        return values if len(self.sets) == len(values) else values[self.sets]

    def unbounded_covariance(self) -> Floats:
        return self.spread(self._covariance(self._sandwich.free_bread))

    def traces_among(self, chosen: Bools) -> Traces:
        """Return the traces for a model that has no parameter in the `chosen` statistics."""
        places = np.flatnonzero(chosen)
        if all(np.array_equal(own, places) for own in self.problem.reduction.active):
            return self._sandwich.unfitted_traces
        return weighted_traces([weights * chosen for weights in self.weights], self.covariances)

    def overshoot(self) -> Floats:
        """Return how far the searched parameters would move if the statistics had no bounds."""
        pulls = sum(
            group.jacobian @ (group.weights * self.own(sample.found.overshoot))[..., None]
            for group, sample in zip(self._groups, self.samples, strict=True)
        )
        out = np.zeros((len(self), self.structure.free))
        moves = self._sandwich.bread @ pulls
        out[np.ix_(self.sets, self.problem.reduction.searched)] = moves[..., 0]
        return out

    def _searched_groups(self) -> list[Weighted]:
        """Return the slopes by the searched parameters. Matched thresholds have no weight."""
        reduction = self.problem.reduction
        groups = []
        for g, point in enumerate(self.points):
            weights = self.weights[g].copy()
            weights[:, reduction.matched[g]] = 0.0
            jacobian = reduction.in_full[g].slopes(point).jacobian
            groups.append(Weighted(jacobian, weights, self.covariances[g]))
        return groups

    def _covariance(self, bread: Floats) -> Floats:
        """Return the covariance of all free parameters.

        A matched threshold is its statistic, less what the searched parameters imply, over delta.
        """
        reduction = self.problem.reduction
        matched = list(enumerate(reduction.matched))
        slopes = np.dstack([self._groups[g].jacobian[..., own] for g, own in matched])
        across = np.dstack([self._sandwich.with_statistics[g][..., own] for g, own in matched])
        with_statistics = bread @ across
        of_searched = bread @ self._sandwich.meat @ bread
        with_thresholds = with_statistics - of_searched @ slopes
        half = slopes.swapaxes(1, 2) @ (with_statistics + with_thresholds)
        of_thresholds = -(half + half.swapaxes(1, 2)) / 2
        first = 0
        for g, own in matched:
            block = slice(first, first + len(own))
            of_thresholds[:, block, block] += self.covariances[g][:, own[:, None], own]
            first = block.stop
        covariance = np.block(
            [[of_searched, with_thresholds], [with_thresholds.swapaxes(1, 2), of_thresholds]]
        )

        numbers = (self.structure.threshold_numbers[g, own] for g, own in matched)
        order = np.argsort(np.concatenate([reduction.searched, *numbers]))
        deltas = (self.points[g].factors[:, own] for g, own in matched)
        divisors = np.hstack([np.ones(bread.shape[:2]), *deltas])[:, order]
        rows = self.problem.rows[self.sets, None]
        scales = np.sqrt(rows / (rows - len(matched))) / divisors * ~self.problem.idle[self.sets]
        covariance = covariance.take(order, axis=1).take(order, axis=2)
        covariance *= scales[:, :, None] * scales[:, None]
        return covariance


def _with_heywood_cases(structure: OrdinalStructure, end: Ending) -> Texts:
    """Name the items that a failed search under theta left all but no residual, and set the status.

    The residual is the unit of y*, so its share can only vanish as the rest runs to infinity.
    """
    fits = np.flatnonzero(np.isin(end.found.end, (End.flat, End.ridge, End.stalled, End.limit)))
    if structure.ordinal.delta or not len(fits):
        return end.message
    rows = structure.table.rows
    own = [i for i, row in enumerate(rows) if row.is_variance and row.level == 1]
    own = [i for i in own if rows[i].lhs in structure.ordinal_names and rows[i].value != 0]
    with np.errstate(all="ignore"):
        given = structure.given_covariates(end.theta[fits])
        implied, values = structure.implied(given), structure.values(given)
        shares = standardised(structure.table, structure.items, implied, values)[:, own]
    vanishing = np.zeros((len(end.status), len(own)), bool)
    vanishing[fits] = np.abs(shares) < VANISHING_SHARE
    end.status[vanishing.any(axis=1)] = Status.not_converged
    names = [f"'{rows[i].lhs}'" + f" (group {rows[i].group})" * bool(rows[i].group) for i in own]
    remedy = ' With parameterization = "delta" it is a negative residual variance.'
    text = HEYWOOD + remedy * (structure.variables.levels == 1)
    return name_marked(end.message, vanishing, names, text)


def fit_ordinal(
    structure: OrdinalStructure,
    samples: Sequence[OrdinalSample],
    settings: ModelSettings,
    truth: Mapping[str, float],
) -> OrdinalFit:
    problem = OrdinalProblem(
        structure,
        [sample.found.values for sample in samples],
        [s.weights(settings.estimator) * (1 - 1 / s.rows[:, None]) for s in samples],
        np.sum([sample.rows for sample in samples], axis=0),
        [sample.covariate_moments for sample in samples],
    )
    problem.usable = np.logical_and.reduce([sample.usable for sample in samples])
    sets = np.flatnonzero(problem.usable)
    given = structure.in_order(truth)
    start = problem.start(sets, given) if settings.start == "population" else None
    found = problem.maximise(sets, settings.search, start)
    end = concluded(problem, sets, found, settings.search, truth, failures=NO_MINIMUM)
    message, warnings = _with_heywood_cases(structure, end), end.warnings
    for label, sample in zip(structure.labels, samples, strict=True):
        warnings = sample.with_warnings(warnings, f" in the group {label}" if label else "")
        message = message.put_all(sample.found.faults, in_group(label))
    end.status[~problem.usable] = Status.error
    return OrdinalFit(problem, samples, settings, end._replace(message=message, warnings=warnings))
