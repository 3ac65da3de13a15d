"""Fit the data sets of a batch together where they have the same categories of the outcome."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints, Status, Texts
from simstudy.engines.mixed.generalised.preparation import Responses
from simstudy.engines.mixed.generalised.search import Search, Task, maximise
from simstudy.engines.mixed.generalised.solution import Solution, solve
from simstudy.engines.mixed.generalised.status import classify
from simstudy.engines.mixed.model.sample import Matrices


class Result(NamedTuple):
    solution: Solution
    status: Ints
    message: Texts
    faults: Ints
    found: Search  # of the last data sets that were fitted together


def fit_together(task: Task, data: Matrices, responses: Responses) -> Result:
    found = maximise(task, data, responses)
    status, message = classify(found, data, responses)
    solution = solve(found, responses, status)
    return Result(solution, status, message, found.facts.fault, found)


def categories_present(data: Matrices, responses: Responses) -> Bools:
    """Say which categories (R, C) each data set has."""
    sizes = np.diff(data.offsets)
    present = np.zeros((len(sizes), responses.own + 1), bool)
    present[np.repeat(np.arange(len(sizes)), sizes), responses.events.astype(np.int64)] = True
    return present


def _subset(data: Matrices, responses: Responses, sets: Bools) -> tuple[Matrices, Responses]:
    sizes = np.diff(data.offsets)
    rows = np.repeat(sets, sizes)
    own = data._replace(
        values=data.values.compress(rows, axis=1),
        units=data.units.compress(rows, axis=1),
        counts=data.counts.compress(sets, axis=1),
        offsets=np.r_[0, sizes[sets].cumsum()],
    )
    offset = responses.offset[rows] if len(responses.offset) else responses.offset
    return own, responses._replace(events=responses.events[rows], offset=offset)


def _with_all_thresholds(solution: Solution, present: Bools, first: int) -> Solution:
    """Give the parameters their places. A threshold is known if it has both of its categories."""
    known = np.r_[np.ones(first, bool), present[:-1] & present[1:]]
    places = np.r_[:first, first + present[:-1].cumsum() - 1].clip(0, solution.est.shape[1] - 1)

    def placed(values: Floats, axis: int, absent: float = np.nan) -> Floats:
        shape = [-1 if k == axis else 1 for k in range(values.ndim)]
        return np.where(known.reshape(shape), values.take(places, axis), absent)

    return solution._replace(
        est=placed(solution.est, 1),
        covariance=placed(placed(solution.covariance, 1, 0), 2, 0),
        bound_se=placed(solution.bound_se, 1),
        levels=placed(solution.levels, 2, 0),
    )


def fit_by_categories(task: Task, data: Matrices, responses: Responses, present: Bools) -> Result:
    """Fit an ordinal outcome, of which a data set may lack some categories."""
    first = len(task.structure.fixed) + len(task.structure.pairs)
    patterns, kinds = np.unique(present, axis=0, return_inverse=True)
    results = []
    for kind, pattern in enumerate(patterns):
        own, outcomes = _subset(data, responses, kinds == kind)
        ranks = (pattern.cumsum() - 1.0)[outcomes.events.astype(np.int64)]
        thresholds = max(int(pattern.sum()) - 1, 1)
        result = fit_together(task, own, outcomes._replace(events=ranks, own=thresholds))
        results.append(
            result._replace(solution=_with_all_thresholds(result.solution, pattern, first))
        )
    order = kinds.argsort(kind="stable").argsort()
    parts = zip(*(result.solution for result in results), strict=True)
    texts = [result.message[r] for result in results for r in range(len(result.status))]
    status = np.concatenate([result.status for result in results])[order]
    alone = (present.sum(axis=1) == 1) & (status == Status.not_identified)
    text = f"The outcome '{task.structure.formula.outcome.name}' has one category. Use more rows."
    return Result(
        Solution(*(np.concatenate(own)[order] for own in parts)),
        status,
        Texts.of([texts[r] for r in order]).put(alone, text),
        np.concatenate([result.faults for result in results])[order],
        results[-1].found,
    )
