"""Check each data set of a batch, lay it out in bundles, and find where its search starts.

Derivation: docs/methods/generalised.md, "The search".
"""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numba.typed import List

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.mixed.gaussian.reduction import (
    MAX_LINKED,
    Facts,
    Fault,
    arrange,
    gather,
    lack_of_data,
    largest_grouping,
    mark_nesting,
    orthonormalise,
    standardise_slots,
)
from simstudy.engines.mixed.generalised.likelihood.bundles import (
    Layout,
    first_alike,
    in_lanes,
    lay_out,
    link_others,
    row_at,
)
from simstudy.engines.mixed.generalised.likelihood.densities import Kind, Outcomes
from simstudy.engines.mixed.generalised.likelihood.own_parameters import tally
from simstudy.engines.mixed.generalised.likelihood.workspace import Data
from simstudy.engines.mixed.generalised.screening import are_units_uniform, is_between, log_constant
from simstudy.engines.mixed.generalised.separation import is_separated
from simstudy.engines.mixed.generalised.start import (
    PRECISIONS,
    regress,
    start_variance,
    uninformed_pair,
)
from simstudy.engines.mixed.model.sample import Matrices
from simstudy.engines.mixed.model.structure import Plan
from simstudy.numerics.compiled import helper, helper_in_place, kernel
from simstudy.numerics.linalg.vectors import assign, rescale, total
from simstudy.numerics.simd.lanes import WIDTH, get, matrix, put


class Obstacle(IntEnum):
    """Why a data set without a Fault has no maximum."""

    none = 0
    separation = 1
    uniform_units = 2  # the culprit is a grouping
    uninformed = 3  # a variance or covariance


class Responses(NamedTuple):
    """The outcomes of a batch's complete rows. An empty array stands for its default."""

    kind: int
    events: Floats  # successes, counts, or categories from 0
    trials: Floats  # 1
    offset: Floats  # 0
    own: int  # the number of thresholds, or 1 for a dispersion


class Findings(NamedTuple):
    """What R data sets show before the search, beside their Facts."""

    obstacle: Ints
    start: Floats  # (R, coordinates), or the direction of a separation
    constant: Floats  # of the log-likelihood
    mean: Floats  # of the counts
    information: Floats  # (R, Q), a unit's about its effect, were the slot's mean square 1
    units: Floats  # (R, Q), those whose rows have each slot
    between: Bools  # (R, columns, Q), whether a column is a slot's times a constant of each unit

    @classmethod
    def blank(cls, data: Matrices, size: int) -> "Findings":
        count = len(data.offsets) - 1
        constant, mean = np.zeros((2, count))
        information, units = np.ones((2, count, len(data.random)))
        between = np.zeros((count, len(data.fixed), len(data.random)), bool)
        obstacle = np.zeros(count, np.int64)
        return cls(obstacle, np.zeros((count, size)), constant, mean, information, units, between)


@helper
def _standardise(columns: Floats, p: int, counts: Ints, plan: Plan, facts: Facts, r: int) -> Any:
    """Make the fixed columns, and each block of slots, orthogonal with mean squares of 1."""
    rows = columns.shape[1]
    fault, culprit = lack_of_data(rows, max(p - 1, 0), counts)
    if fault:
        return fault, culprit
    culprit = orthonormalise(columns, 0, p, facts.fixed_root[r])
    if culprit >= 0:
        return Fault.fixed.value, culprit
    for c in range(p):
        rescale(columns[c], math.sqrt(rows))
        rescale(facts.fixed_root[r, c], 1 / math.sqrt(rows))
    return standardise_slots(columns[p:], rows, np.full(len(counts), rows), plan, facts, r)


@helper
def _merged(responses: Responses, start: int, layout: Layout) -> Outcomes:
    """Sum the outcomes of the rows that share a place."""
    room = matrix(4, layout.starts[-1])
    events = room[0]
    trials = room[1]
    kept = responses.kind < Kind.ordered_logit.value  # a category is no sum
    for row in range(len(layout.place)):
        place = layout.place[row]
        own = responses.trials[start + row] if len(responses.trials) else 1.0
        put(events, 0, place, kept * get(events, 0, place) + responses.events[start + row])
        put(trials, 0, place, get(trials, 0, place) + own)
    return Outcomes(responses.kind, events, trials, room[2], room[3])


@helper_in_place
def _level(kind: int, events: float, trials: float, offset: Floats) -> float:
    """Return a constant that roughly fits eta less the offset."""
    if PRECISIONS[kind]:
        logit = math.log((events + 0.5) / (trials - events + 0.5))
        return logit * (0.55 if kind == Kind.probit.value else 1.0) - total(offset) / trials
    exposure = 0.0 if len(offset) else trials
    for value in offset:
        exposure += math.exp(min(value, 500.0))
    return math.log((events + 0.5) / exposure)


@helper
def _start_variances(
    data: Data, density: Any, layout: Layout, units: Ints, counts: Ints, plan: Plan, out: Any
) -> tuple[float, int]:
    """Write their coordinates, and scale each slot so that a unit's information is about 1.

    `out` is the coordinates, and the slots' root, information and units. Return the sum of the
    variances, and a pair that the design cannot tell from the others, or -1.
    """
    theta, root, informations, informed = out
    whole = 0.0
    placed = np.empty(len(layout.source), np.int64)
    a = 0
    for k in range(len(counts)):
        for place in range(len(placed)):
            placed[place] = units[k, np.uint64(row_at(layout, place))]
        begin = a
        while a < len(plan.pairs) and plan.pairs[a, 1] < plan.bounds[k + 1]:
            slot = plan.pairs[a, 0]
            if slot == plan.pairs[a, 1]:
                variance, information, count = start_variance(
                    data, density, slot, placed, counts[k]
                )
                informations[slot] = information
                informed[slot] = count
                whole += variance
                theta[a] = math.log1p(variance * information)
                rescale(root[slot], math.sqrt(information))
                for t in range(data.random.shape[1]):
                    data.random[slot, t] *= 1 / math.sqrt(information)
            a += 1
        if a > begin + 1:
            culprit = uninformed_pair(data, density, plan.pairs[begin:a], placed, counts[k])
            if culprit >= 0:
                return whole, begin + culprit
    return whole, -1


@helper
def _first_units(units: Ints, counts: Ints, bounds: Ints, firsts: Ints) -> tuple[int, Ints, int]:
    """Return the grouping with the most effects, its units and their number.

    Without groupings, the distinct rows are dealt to the lanes.
    """
    first = largest_grouping(counts, bounds)
    own = np.empty(len(firsts), np.int64)
    distinct = 0
    for row in range(len(own)):
        own[row] = units[first, row] if len(counts) else distinct % WIDTH
        distinct += firsts[row] == row
    return first, own, counts[first] if len(counts) else WIDTH


@kernel
def prepare(
    data: Matrices, responses: Responses, plan: Plan, facts: Facts, findings: Findings
) -> Any:
    """Return a list of the Data that can be fitted, and fill in `facts` and `findings`.

    `data.fixed` lacks the outcome. For an ordinal one it starts with a constant, which centres the
    other columns and is then dropped.
    """
    prepared = List()
    p = len(data.fixed)
    slots = len(data.random)
    kind = responses.kind
    is_ordinal = int(kind >= Kind.ordered_logit.value)
    has_offset = int(len(responses.offset) > 0)
    others = np.full(has_offset + is_ordinal, -1)
    places = np.hstack((data.fixed, data.random, others))  # all that merged rows must share
    factorials = np.empty(256)
    for n in range(len(factorials)):
        factorials[n] = math.lgamma(n + 1.0)

    for r in range(len(facts.fault)):
        start = data.offsets[r]
        stop = data.offsets[r + 1]
        columns = gather(data.values, places, start, stop - start)
        units = data.units[:, start:stop]
        counts = data.counts[:, r]
        events = responses.events[start:stop]
        trials = responses.trials[start:stop]
        offset = responses.offset[start:stop]
        if has_offset:
            assign(columns[p + slots], 1.0, offset)
        if is_ordinal:
            assign(columns[-1], 1.0, events)
        for k in range(len(counts)):
            for s in range(plan.bounds[k], plan.bounds[k + 1]):
                for c in range(p):
                    findings.between[r, c, s] = places[c] == places[p + s] or is_between(
                        columns[c], columns[p + s], units[k], counts[k]
                    )
        facts.fault[r], facts.culprit[r] = _standardise(columns, p, counts, plan, facts, r)
        if facts.fault[r]:
            continue
        mark_nesting(units, counts, facts.inside[r])
        firsts = first_alike(columns, units)
        first, own, count = _first_units(units, counts, plan.bounds, firsts)
        if len(counts) > 1:
            arranged = arrange(units, counts, plan.bounds, first)
        else:
            arranged = arrange(own[None, :0], np.ones(1, np.int64), plan.bounds, first)
        if arranged[0].size > MAX_LINKED**2:
            facts.fault[r] = Fault.too_large.value
            continue

        layout = lay_out(firsts, own, count)
        packed = in_lanes(columns[is_ordinal : p + slots + has_offset], layout)
        room = matrix(2, layout.starts[-1])
        successes = total(events)
        findings.mean[r] = successes / len(events)
        one = Data(
            _merged(responses, start, layout),
            packed[-1] if has_offset else room[0],
            packed[: p - is_ordinal],
            packed[p - is_ordinal : p - is_ordinal + slots],
            layout.starts,
            layout.members,
            plan.bounds[first],
            link_others(layout, units, plan.bounds, first, arranged),
            tally(events[: len(events) * (kind == Kind.negative_binomial.value)]),
            findings.mean[r],
            room[1],
        )
        theta = findings.start[r]
        split = len(theta) - len(plan.pairs)
        if is_separated(one.fixed, one.outcomes, theta[: split if is_ordinal else p]):
            findings.obstacle[r] = Obstacle.separation.value
            continue
        for k in range(len(counts) if PRECISIONS[kind] else 0):
            if are_units_uniform(events, trials, units[k], counts[k]):
                findings.obstacle[r] = Obstacle.uniform_units.value
                facts.culprit[r] = k
        if findings.obstacle[r]:
            continue

        means = np.zeros(p)
        for c in range(0 if is_ordinal else p):
            means[c] = total(columns[c]) / len(events)
        attempts = total(trials) if len(trials) else float(len(events))
        level = 0.0 if is_ordinal else _level(kind, successes, attempts, offset)
        density = regress(one, level, means, theta[:split])
        out = theta[split:], facts.random_root[r], findings.information[r], findings.units[r]
        variance, culprit = _start_variances(one, density, layout, units, counts, plan, out)
        if culprit >= 0:
            findings.obstacle[r] = Obstacle.uninformed.value
            facts.culprit[r] = culprit
            continue
        # Effects within units are larger than those that the regression found across them.
        rescale(theta[:split], math.sqrt(1 + PRECISIONS[kind] * variance))
        for c in range(0 if PRECISIONS[kind] else p):
            theta[c] -= means[c] * variance / 2
        if not is_ordinal:
            findings.constant[r] = log_constant(events, trials, PRECISIONS[kind] > 0, factorials)
        prepared.append(one)
    return prepared
