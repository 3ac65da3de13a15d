"""The deviance of each data set: the sum over its subjects, with derivatives by the parameters.

Derivation: docs/methods/statespace.md, "Many subjects".
"""

import math

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.statespace.model.structure import Parameters
from simstudy.engines.statespace.observed.sample import Days
from simstudy.models.timeseries.item_blocks import Blocks, observe_in_blocks
from simstudy.models.timeseries.kalman import Process, Tape, is_collapsing, run_filter, settle
from simstudy.models.timeseries.smoother import add_gradient, run_smoother
from simstudy.models.timeseries.system import System
from simstudy.models.timeseries.tangents import (
    Rows,
    clear,
    observe_covariance,
    observe_mean,
    second_derivative,
    stage_covariance,
    stage_mean,
    stationary,
)
from simstudy.numerics.compiled import helper, helper_in_place, kernel
from simstudy.numerics.linalg.arrow import Arrow
from simstudy.numerics.optimise.query import Query


@helper_in_place
def differentiate(
    system: System,
    process: Process,
    powers: int,
    days: int,
    tape: Tape,
    w: Floats,
    at: Rows,
    blocks: Blocks,
    exact: bool,
) -> None:
    """Write the gradient and the Hessian's parts. The exact Hessian needs the smoother's tape."""
    steps = system.stages, len(system.starts) - 1
    clear(w, at.gradient, at.da - at.gradient)
    stationary(system, process, powers, tape, w, at)
    for t in range(days):
        alike = 0
        while t + alike < days and tape.like[t + alike] == t:
            alike += 1
        for j in range(system.stages if alike else 0):
            stage_covariance(system, process, tape, t, j, w, at, exact)
        for j in range(system.stages):
            stage_mean(system, process.value, tape, t, j, w, at, exact)
        if len(blocks.lanes):
            observe_in_blocks(blocks, system.lanes, process, tape, t, alike, w, at, exact)
            continue
        if alike:
            observe_covariance(system, steps, process.value, tape, t, alike, w, at, exact)
        observe_mean(system, steps, process.value, tape, t, w, at, exact)


@helper
def gather(
    by_lane: Ints, arrow: Arrow, w: Floats, at: Rows, gradient: Floats, hessian: Floats
) -> None:
    """Add one subject's derivatives to those of the data set."""
    for i, k in enumerate(by_lane):
        if k >= 0:
            gradient[k] += w[at.gradient, i]
            for j, other in enumerate(by_lane):
                if other >= 0 and arrow.copies[k, arrow.diagonal[other]] > 0:
                    hessian[k, arrow.diagonal[other]] += second_derivative(w, at, i, j)


@kernel
def evaluate(
    system: System,
    parameters: Parameters,
    days: Days,
    sets: Ints,
    query: Query,
    kept: Bools,
    process: Process,
    tape: Tape,
    w: Floats,
    at: Rows,
    blocks: Blocks,
    scores: Floats,
) -> None:
    """Answer the query, whose fit f is of data set sets[f]. Exact fits fill `scores`, if any."""
    a, p = np.empty(system.size), np.empty((system.size, system.size))
    arrow = parameters.arrow
    for f in query.active:
        deviance = 0.0
        first = days.offsets[sets[f]]
        exact = query.exact[f]
        query.doomed[f] = False
        query.gradient[f].fill(0.0)
        if not kept[f]:
            query.hessian[f].fill(0.0)
        for k in parameters.padding:
            query.hessian[f, k, arrow.diagonal[k]] = 1.0
        for s in range(first, days.offsets[sets[f] + 1]):
            group = s - first if len(parameters.numbers) > 1 else 0
            for c in range(len(system.cells)):
                i = system.cells[c].source
                k = parameters.numbers[group, i]
                given = days.known[s, i] if i < days.known.shape[1] else parameters.fixed[group, i]
                process.value[c] = query.point[f, k] if k >= 0 else given
            begin, end = days.bounds[s], days.bounds[s + 1]
            powers = settle(system, process, a, p)
            deviance += (
                run_filter(system, process, days.values[begin:end], a, p, tape)
                if powers >= 0
                else np.nan
            )
            if not math.isfinite(deviance):
                deviance = np.nan
                break
            query.doomed[f] |= is_collapsing(system, process.value, end - begin, tape)
            if exact or kept[f]:
                run_smoother(system, process, powers, end - begin, tape, scores[begin:end])
            if kept[f]:
                places = parameters.numbers[group]
                add_gradient(system, process, end - begin, tape, places, query.gradient[f])
                continue
            differentiate(system, process, powers, end - begin, tape, w, at, blocks, exact)
            gather(parameters.by_lane[group], arrow, w, at, query.gradient[f], query.hessian[f])
        query.value[f] = deviance
