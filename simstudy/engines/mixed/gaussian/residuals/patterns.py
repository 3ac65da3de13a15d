"""Cut each data set into the independent blocks of V, and gather those whose V is the same.

A balanced trial has one such pattern, so its matrices are factored once for all its clusters.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.typed import List

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.reduction import (
    Facts,
    Fault,
    gather,
    mark_nesting,
    orthonormalise,
    representative,
    sort_by,
    standardise,
)
from simstudy.engines.mixed.model.occasions import Occasions
from simstudy.engines.mixed.model.sample import Matrices
from simstudy.engines.mixed.model.structure import Plan
from simstudy.models.formula.design import subdivide
from simstudy.numerics.compiled import helper, helper_in_place, kernel
from simstudy.numerics.linalg.vectors import rescale

MOST_BLOCKS = 128  # in one pattern, so that its arrays stay in the processor's cache
MAX_DENSE = 20_000_000  # a block's rows, or its effects if they are more, times its effects


class Pattern(NamedTuple):
    """J blocks of n rows and q effects. Rows are in the order of subjects, and then of time."""

    z: Floats  # (n, q); the effects of one unit are neighbours
    slot: Ints  # (q,)
    unit: Ints  # (q, J)
    dispersion: Floats  # (columns, n), centred and orthogonal, each with a range of 1
    lag: Ints  # (n,), the time since the row before, or 0 in a subject's first
    time: Ints  # (n,), in the first block
    c: Floats  # (n, J m), each block's fixed columns and outcome


@helper
def join(parent: Ints, units: Ints) -> None:
    """Put the rows of each unit in one set."""
    first = np.full(len(units), -1)
    for t in range(len(units)):
        if first[units[t]] < 0:
            first[units[t]] = t
        parent[representative(parent, t)] = representative(parent, first[units[t]])


@helper
def blocks_of(units: Ints, subjects: Ints, clusters: Ints, order: Ints) -> tuple[Ints, Ints]:
    """Return the rows block by block, each in `order`, and where each block starts."""
    rows = len(order)
    parent = np.arange(rows)
    for k in range(len(units)):
        join(parent, units[k].copy())
    join(parent, subjects)
    join(parent, clusters)
    is_grouped = len(units) + len(subjects) + len(clusters) > 0
    number = np.full(rows, -1)
    blocks = np.empty(rows, np.int64)
    count = 0
    for t in range(rows):
        root = representative(parent, order[t]) if is_grouped else 0
        if number[root] < 0:
            number[root] = count
            count += 1
        blocks[t] = number[root]
    places, starts = sort_by(blocks, count)
    for t in range(rows):
        places[t] = order[places[t]]
    return places, starts[: count + 1]


@helper_in_place
def mixed_in(digest: Any, word: int) -> Any:
    """Add a word to a 64-bit digest, by the rounds of SplitMix64."""
    x = digest + np.uint64(word) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class Layout(NamedTuple):
    """One data set's rows, block by block."""

    rows: Ints
    starts: Ints  # (blocks + 1,)
    lead: Ints  # (K, rows), the first effect of each row's unit, counted within its block
    effects: Ints  # (blocks,), their numbers
    lag: Ints
    time: Ints


@helper
def lay_out(units: Ints, bounds: Ints, occasions: Occasions, start: int, stop: int) -> Layout:
    subjects = occasions.subjects[start:stop]
    clusters = occasions.clusters[start:stop]
    rows, starts = blocks_of(units, subjects, clusters, occasions.order[start:stop])
    lead = np.empty(units.shape, np.int64)
    known = np.full(units.shape, -1)
    effects = np.zeros(len(starts) - 1, np.int64)
    for b in range(len(effects)):
        for t in range(starts[b], starts[b + 1]):
            for k in range(len(units)):
                unit = units[k, rows[t]]
                if known[k, unit] < 0:
                    known[k, unit] = effects[b]
                    effects[b] += bounds[k + 1] - bounds[k]
                lead[k, t] = known[k, unit]
    lag = np.zeros(len(rows), np.int64)
    time = np.zeros(len(rows), np.int64)
    for t in range(len(subjects)):
        time[t] = occasions.times[start + rows[t]]
        if t and subjects[rows[t]] == subjects[rows[t - 1]]:
            lag[t] = time[t] - time[t - 1]
    return Layout(rows, starts, lead, effects, lag, time)


@helper
def digests_of(layout: Layout, z: Floats, dispersion: Floats, by_visit: bool) -> Ints:
    """Return for each block a number that stands for all that its V depends on."""
    z_bits = z.view(np.int64)
    dispersion_bits = dispersion.view(np.int64)
    digests = np.empty(len(layout.effects), np.int64)
    for b in range(len(digests)):
        digest = np.uint64(0)
        for t in range(layout.starts[b], layout.starts[b + 1]):
            own = mixed_in(np.uint64(layout.time[t] * by_visit << 32), layout.lag[t])
            for k in range(len(layout.lead)):
                own = mixed_in(own, layout.lead[k, t])
            for s in range(len(z)):
                own = mixed_in(own, z_bits[s, layout.rows[t]])
            for d in range(len(dispersion)):
                own = mixed_in(own, dispersion_bits[d, layout.rows[t]])
            digest = mixed_in(digest, own)
        digests[b] = digest
    return digests


@helper
def pattern_of(
    layout: Layout, blocks: Ints, units: Ints, bounds: Ints, z: Floats, h: Floats, c: Floats
) -> Pattern:
    start = layout.starts[blocks[0]]
    n = layout.starts[blocks[0] + 1] - start
    q = layout.effects[blocks[0]]
    own = Pattern(
        np.zeros((n, q)),
        np.empty(q, np.int64),
        np.empty((q, len(blocks)), np.int64),
        np.empty((len(h), n)),
        layout.lag[start : start + n],
        layout.time[start : start + n],
        np.empty((n, len(blocks) * len(c))),
    )
    for i in range(n):
        for d in range(len(h)):
            own.dispersion[d, i] = h[d, layout.rows[start + i]]
        for k in range(len(units)):
            for s in range(bounds[k], bounds[k + 1]):
                effect = layout.lead[k, start + i] + s - bounds[k]
                own.z[i, effect] = z[s, layout.rows[start + i]]
                own.slot[effect] = s
                for j in range(len(blocks)):
                    own.unit[effect, j] = units[k, layout.rows[layout.starts[blocks[j]] + i]]
        for j in range(len(blocks)):
            row = layout.rows[layout.starts[blocks[j]] + i]
            for d in range(len(c)):
                own.c[i, j * len(c) + d] = c[d, row]
    return own


@helper_in_place
def is_too_dense(layout: Layout) -> bool:
    for b in range(len(layout.effects)):
        rows = layout.starts[b + 1] - layout.starts[b]
        if max(rows, layout.effects[b]) * layout.effects[b] > MAX_DENSE:
            return True
    return False


@helper_in_place
def extent(values: Floats) -> float:
    low = high = values[0]
    for value in values:
        low = min(low, value)
        high = max(high, value)
    return float(high - low)


@kernel
def reduce_to_patterns(
    data: Matrices, occasions: Occasions, plan: Plan, facts: Facts, roots: Floats, ends: Ints
) -> Any:
    """Return a list of patterns, of which data set r has ends[r]:ends[r + 1], and fill in `facts`.

    The constant and the columns of the dispersion are the orthogonal ones times `roots[r]`.
    """
    patterns = List()
    for r in range(len(facts.fault)):
        ends[r + 1] = ends[r]
        start = data.offsets[r]
        stop = data.offsets[r + 1]
        c = gather(data.values, data.fixed, start, stop - start)
        z = gather(data.values, data.random, start, stop - start)
        h = gather(occasions.dispersion, np.arange(len(occasions.dispersion)), start, stop - start)
        units = data.units[:, start:stop]
        counts = data.counts[:, r]
        facts.fault[r], facts.culprit[r] = standardise(c, z, counts, plan, facts, r)
        if facts.fault[r]:
            continue
        dependent = orthonormalise(h, 0, len(h), roots[r])
        if dependent >= 0:
            facts.fault[r] = Fault.dispersion.value
            facts.culprit[r] = dependent
            continue
        rescale(roots[r, 0], h[0, 0])
        for d in range(1, len(h)):
            width = extent(h[d])
            rescale(h[d], 1 / width)
            rescale(roots[r, d], width)
        mark_nesting(units, counts, facts.inside[r])
        layout = lay_out(units, plan.bounds, occasions, start, stop)
        if is_too_dense(layout):
            facts.fault[r] = Fault.too_dense.value
            continue
        digests = digests_of(layout, z, h[1:], occasions.by_visit)
        kinds = np.zeros(len(digests), np.int64)
        count = subdivide(kinds, digests)
        blocks, firsts = sort_by(kinds, count)
        for kind in range(count):
            for first in range(firsts[kind], firsts[kind + 1], MOST_BLOCKS):
                alike = blocks[first : min(first + MOST_BLOCKS, firsts[kind + 1])]
                patterns.append(pattern_of(layout, alike, units, plan.bounds, z, h[1:], c))
        ends[r + 1] = len(patterns)
    return patterns
