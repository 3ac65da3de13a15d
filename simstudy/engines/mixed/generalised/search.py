"""Maximise the likelihood for a batch of data sets, with as many points as its accuracy needs."""

from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.reduction import Facts
from simstudy.engines.mixed.gaussian.search import Rounds
from simstudy.engines.mixed.generalised.likelihood.densities import Kind
from simstudy.engines.mixed.generalised.likelihood.deviance import Model
from simstudy.engines.mixed.generalised.likelihood.objective import Point, evaluate
from simstudy.engines.mixed.generalised.preparation import Findings, Responses, prepare
from simstudy.engines.mixed.model.sample import Matrices
from simstudy.engines.mixed.model.structure import Structure
from simstudy.numerics.optimise.query import End, Query
from simstudy.numerics.quadrature import gauss_hermite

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


class Search(Rounds):
    """The fits of the data sets without a fault or an obstacle."""

    steps = 15
    point: Point

    def __init__(self, task: Task, data: Matrices, responses: Responses) -> None:
        structure = task.structure
        is_ordinal = responses.kind >= Kind.ordered_logit
        data = data._replace(fixed=np.r_[[-1] * is_ordinal, data.fixed[:-1]].astype(np.int64))
        pairs = len(structure.pairs)
        self.split = len(structure.fixed) + responses.own
        self.facts = Facts.blank(data)  # of the whole batch, like the findings
        self.findings = Findings.blank(data, self.split + pairs)
        self.prepared: Any = prepare(data, responses, structure.plan, self.facts, self.findings)
        self.sets = np.flatnonzero((self.facts.fault == 0) & (self.findings.obstacle == 0))
        rows = np.diff(data.offsets)[self.sets].astype(float)
        super().__init__(structure, self.findings.start[self.sets], self.split, rows, task.limit)
        if responses.kind == Kind.negative_binomial:
            self.lower[self.split - 1] = 0
        units = task.modes * data.counts.max(initial=0)
        self.point = Point.blank(len(rows), self.split + pairs, pairs, len(structure.slots), units)
        self.slopes = self.point.slopes
        self.points = np.ones(len(rows), np.int64)  # of the quadrature that each fit ended with
        self.rule = gauss_hermite(task.points or POINTS[0])  # the one in use

    def answer(self, fits: Ints, query: Query, curved: bool = True) -> None:
        model = Model(self.structure.plan.pairs, self.lower, self.rule)
        evaluate(self.prepared, fits, model, query, self.point, curved)

    def run_round(self, fits: Ints, steps: int) -> Ints:
        self.points[fits] = len(self.rule.nodes)
        self.point.updates[fits] = -1  # the last Hessian is of other coordinates, or another rule
        return super().run_round(fits, steps)

    def inaccuracy(self, fits: Ints) -> Floats:
        """Return how far a new rule moves the deviance, or the estimates in their errors."""
        gradient = self.point.gradient[fits]
        self.answer(fits, finer := Query.at(self.theta[fits]), curved=False)
        change = (finer.gradient - gradient)[:, None]
        shift = np.sqrt(np.abs(change @ self.covariance[fits] @ change.mT))[:, 0, 0] / 2
        return np.maximum(np.abs(finer.value - self.value[fits]), shift)

    def refine(self) -> None:
        """Add points until more of them change nothing that matters."""
        fits = np.arange(len(self.theta))
        start = self.theta.copy()
        for finer in POINTS[1:]:
            failed = fits[self.end[fits] != End.minimum]
            self.theta[failed] = start[failed]  # too few points can hide a maximum
            self.descend(fits)
            self.rule = gauss_hermite(finer)
            ended = self.end[fits] == End.minimum
            gaps = np.full(len(fits), np.inf)
            gaps[ended] = self.inaccuracy(fits[ended])
            if not len(fits := fits[~(gaps < (LAST_GAP if finer == POINTS[-1] else GAP))]):
                return
        fits = fits[self.end[fits] == End.minimum]
        self.end[fits] = End.unbounded
        self.covariance[fits] = np.nan

    def settle_dispersion(self) -> None:
        """Put it at zero where the search cannot tell it from that. Counts can tie exactly."""
        theta = self.point.theta
        for k in np.flatnonzero(self.lower[: self.split] == 0):
            own = self.covariance[:, k]
            tied = (theta[:, k] > 0) & (theta[:, k] ** 2 < TIED**2 * own[:, k])
            self.covariance[tied] -= own[tied, None] * own[tied, :, None] / own[tied, k, None, None]
            self.covariance[tied, k] = self.covariance[tied, :, k] = theta[tied, k] = 0

    def mark_flat(self) -> None:
        """End as flat the fits whose least curvature may be only an error of the differences."""
        variances = np.diagonal(self.covariance, axis1=1, axis2=2)
        inflation = variances * np.diagonal(self.point.hessian, axis1=1, axis2=2) / 2
        flat = (inflation * LEAST_CURVATURE > 1).any(axis=1)
        if flat.any():
            self.end[flat] = End.flat
            self.flattest[flat] = inflation[flat].argmax(axis=1)
            self.covariance[flat] = np.nan


def maximise(task: Task, data: Matrices, responses: Responses) -> Search:
    """Fit with the task's quadrature points, or with as many as are needed."""
    search = Search(task, data, responses)
    if task.points:
        search.descend(np.arange(len(search.theta)))
    else:
        search.refine()
    search.mark_flat()
    search.settle_dispersion()
    del search.prepared  # the rows, which the results would keep in memory
    return search
