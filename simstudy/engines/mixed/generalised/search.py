"""Maximise the likelihood for a batch of data sets, with as many points as its accuracy needs."""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.covariance_coordinates import centred_on, covers_cone
from simstudy.engines.mixed.gaussian.reduction import Facts
from simstudy.engines.mixed.generalised.likelihood.densities import Kind
from simstudy.engines.mixed.generalised.likelihood.deviance import Model
from simstudy.engines.mixed.generalised.likelihood.objective import Point, evaluate
from simstudy.engines.mixed.generalised.preparation import Findings, Responses, prepare
from simstudy.engines.mixed.model.sample import Matrices
from simstudy.engines.mixed.model.structure import Structure
from simstudy.numerics.optimise.newton import minimise
from simstudy.numerics.optimise.query import End, Query
from simstudy.numerics.quadrature import gauss_hermite

ROUND = 15  # steps, after which a fit gets new coordinates around where it is
POINTS = (7, 13, 25, 49, 97, 193)  # each rule is checked against the next
GAP = 1e-3  # the inaccuracy that a rule may have
LAST_GAP = 0.05  # where the most points leave more, the variance is taken to have no bound
TIED = 1e-4  # standard errors from a bound
LEAST_CURVATURE = 1e-6  # relative. Differences cannot tell a smaller one from none


class Task(NamedTuple):
    structure: Structure
    points: int | None  # of the quadrature; None for as many as are needed
    limit: int  # of the iterations
    modes: bool


class Optimum(NamedTuple):
    """Where the fits of the data sets without a fault or an obstacle stopped."""

    sets: Ints  # their places in the batch
    facts: Facts  # of the whole batch
    findings: Findings  # likewise
    point: Point
    value: Floats  # the deviance, without its constant
    end: Ints
    iterations: Ints
    culprit: Ints  # the coordinate that a flat direction or a ridge moves most
    covariance: Floats  # of the coordinates
    points: Ints


class Search:
    def __init__(self, task: Task, data: Matrices, responses: Responses) -> None:
        self.structure = structure = task.structure
        self.limit = task.limit
        is_ordinal = responses.kind >= Kind.ordered_logit
        data = data._replace(fixed=np.r_[[-1] * is_ordinal, data.fixed[:-1]].astype(np.int64))
        pairs = structure.plan.pairs
        slots = len(structure.slots)
        self.split = len(structure.fixed) + responses.own
        size = self.split + len(pairs)
        self.lower = np.full(size, -np.inf)
        self.lower[self.split :][pairs[:, 0] == pairs[:, 1]] = 0
        if responses.kind == Kind.negative_binomial:
            self.lower[self.split - 1] = 0

        facts = Facts.blank(data)
        count = len(facts.fault)
        between = np.zeros((count, len(data.fixed), slots), bool)
        constant, mean = np.zeros((2, count))
        start = np.zeros((count, size))
        information, units = np.ones((2, count, slots))
        obstacle = np.zeros(count, np.int64)
        findings = Findings(obstacle, start, constant, mean, information, units, between)
        self.prepared: Any = prepare(data, responses, structure.plan, facts, findings)

        sets = np.flatnonzero((facts.fault == 0) & (findings.obstacle == 0))
        count = len(sets)
        self.rows = np.diff(data.offsets)[sets].astype(float)
        self.theta = start[sets]
        self.found = Optimum(
            sets,
            facts,
            findings,
            Point.blank(count, size, len(pairs), slots, task.modes * data.counts.max(initial=0)),
            value=np.full(count, np.nan),
            end=np.full(count, End.limit.value),
            iterations=np.zeros(count, np.int64),
            culprit=np.zeros(count, np.int64),
            covariance=np.full((count, size, size), np.nan),
            points=np.ones(count, np.int64),
        )

    def answer(self, fits: Ints, points: int, query: Query, curved: bool = True) -> Query:
        model = Model(self.structure.plan.pairs, self.lower, gauss_hermite(points))
        evaluate(self.prepared, fits, model, query, self.found.point, curved)
        return query

    def descend(self, fits: Ints, points: int) -> None:
        """Minimise the deviance from where these fits are."""
        found = self.found
        point = found.point
        found.points[fits] = points
        found.value[fits] = np.nan
        for done in range(0, self.limit, ROUND):
            if not len(fits):
                break
            if done:
                matrix = point.factor[fits] @ point.factor[fits].mT
                point.basis[fits], self.theta[fits, self.split :] = centred_on(
                    self.structure, matrix, point.slopes[fits]
                )
            point.updates[fits] = -1
            objective: Any = partial(self.answer, fits, points)
            steps = min(ROUND, self.limit - done)
            reached = minimise(objective, self.theta[fits], self.lower, self.rows[fits], steps)
            if (moved := (point.theta[fits] != reached.theta).any(axis=1)).any():
                self.answer(fits[moved], points, Query.at(reached.theta[moved]), curved=False)
            own = reached.theta[:, self.split :]
            whole = covers_cone(self.structure, own, point.basis[fits], point.slopes[fits])
            end = np.where((reached.end == End.minimum) & ~whole, End.limit, reached.end)
            stuck = (end != End.limit) & (reached.value > found.value[fits] - 1e-9)
            self.theta[fits] = reached.theta
            found.value[fits] = reached.value
            found.end[fits] = end
            found.culprit[fits] = reached.culprit
            found.covariance[fits] = reached.covariance
            found.iterations[fits] += reached.iterations
            fits = fits[(end != End.minimum) & (end != End.infeasible) & ~stuck]

    def inaccuracy(self, fits: Ints, points: int) -> Floats:
        """Return how far that many points move the deviance, or the estimates in their errors."""
        found = self.found
        gradient = found.point.gradient[fits]
        finer = self.answer(fits, points, Query.at(self.theta[fits]), curved=False)
        change = (finer.gradient - gradient)[:, None]
        shift = np.sqrt(np.abs(change @ found.covariance[fits] @ change.mT))[:, 0, 0] / 2
        return np.maximum(np.abs(finer.value - found.value[fits]), shift)

    def refine(self) -> None:
        """Add points until more of them change nothing that matters."""
        fits = np.arange(len(self.theta))
        start = self.theta.copy()
        for points, finer in pairwise(POINTS):
            failed = fits[self.found.end[fits] != End.minimum]
            self.theta[failed] = start[failed]  # too few points can hide a maximum
            self.descend(fits, points)
            ended = self.found.end[fits] == End.minimum
            gaps = np.full(len(fits), np.inf)
            gaps[ended] = self.inaccuracy(fits[ended], finer)
            if not len(fits := fits[~(gaps < (LAST_GAP if finer == POINTS[-1] else GAP))]):
                return
        fits = fits[self.found.end[fits] == End.minimum]
        self.found.end[fits] = End.unbounded
        self.found.covariance[fits] = np.nan

    def settle_dispersion(self) -> None:
        """Put it at zero where the search cannot tell it from that. Counts can tie exactly."""
        found = self.found
        theta = found.point.theta
        for k in np.flatnonzero(self.lower[: self.split] == 0):
            own = found.covariance[:, k]
            tied = (theta[:, k] > 0) & (theta[:, k] ** 2 < TIED**2 * own[:, k])
            found.covariance[tied] -= (
                own[tied, None] * own[tied, :, None] / own[tied, k, None, None]
            )
            found.covariance[tied, k] = found.covariance[tied, :, k] = theta[tied, k] = 0

    def mark_flat(self) -> None:
        """End as flat the fits whose least curvature may be only an error of the differences."""
        found = self.found
        variances = np.diagonal(found.covariance, axis1=1, axis2=2)
        inflation = variances * np.diagonal(found.point.hessian, axis1=1, axis2=2) / 2
        flat = (inflation * LEAST_CURVATURE > 1).any(axis=1)
        if flat.any():
            found.end[flat] = End.flat
            found.culprit[flat] = inflation[flat].argmax(axis=1)
            found.covariance[flat] = np.nan


def maximise(task: Task, data: Matrices, responses: Responses) -> Optimum:
    """Fit with the task's quadrature points, or with as many as are needed."""
    search = Search(task, data, responses)
    if task.points:
        search.descend(np.arange(len(search.theta)), task.points)
    else:
        search.refine()
    search.mark_flat()
    search.settle_dispersion()
    return search.found
