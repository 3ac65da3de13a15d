"""Gather the independent blocks of V that are the same, in each data set.

A balanced trial has one such pattern, so its matrices are factored once for all its clusters.
Where one site would link many subjects' effects, the blocks are those without the sites' effects,
which `sites` adds.
Derivation: docs/methods/trials.md, "Residual structures".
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
    sort_by,
    standardise,
)
from simstudy.engines.mixed.gaussian.residuals.layout import (
    NO_SITES,
    Layout,
    dense_work,
    is_too_dense,
    kinds_of,
    lay_out,
    site_grouping,
)
from simstudy.engines.mixed.model.occasions import Occasions
from simstudy.engines.mixed.model.sample import Matrices
from simstudy.engines.mixed.model.structure import Plan
from simstudy.numerics.compiled import helper, kernel
from simstudy.numerics.linalg.vectors import rescale

MOST_BLOCKS = 128  # in one pattern, so that its arrays stay in the processor's cache
PATTERN_WORK = 1e4  # the rows times squared effects that take as long as one more small pattern


class Pattern(NamedTuple):
    """J blocks of n rows and q effects. Rows are in the order of subjects, and then of time."""

    z: Floats  # (n, q); the effects of one unit are neighbours
    slot: Ints  # (q,)
    unit: Ints  # (q, J)
    dispersion: Floats  # (columns, n), centred and orthogonal, each with a range of 1
    lag: Ints  # (n,), the time since the row before, or 0 in a subject's first
    time: Ints  # (n,), in the first block
    c: Floats  # (n, J m), each block's columns of the site's effects, fixed columns and outcome
    site: int  # the unit that all its blocks lie in, or 0 if there are no sites
    site_slots: tuple[int, int]  # their range, which is then empty


@helper
def pattern_of(
    layout: Layout, blocks: Ints, units: Ints, bounds: Ints, z: Floats, h: Floats, c: Floats
) -> Pattern:
    start = layout.starts[blocks[0]]
    n = layout.starts[blocks[0] + 1] - start
    q = layout.effects[blocks[0]]
    site, low, high = 0, 0, 0
    if layout.sites != NO_SITES:
        site = layout.lead[layout.sites, start]
        low, high = bounds[layout.sites], bounds[layout.sites + 1]
    m = high - low + len(c)
    own = Pattern(
        np.zeros((n, q)),
        np.empty(q, np.int64),
        np.empty((q, len(blocks)), np.int64),
        np.empty((len(h), n)),
        layout.lag[start : start + n],
        layout.time[start : start + n],
        np.empty((n, len(blocks) * m)),
        site,
        (low, high),
    )
    for i in range(n):
        for d in range(len(h)):
            own.dispersion[d, i] = h[d, layout.rows[start + i]]
        for k in range(len(units)):
            for s in range(bounds[k], bounds[k + (k != layout.sites)]):
                effect = layout.lead[k, start + i] + s - bounds[k]
                own.z[i, effect] = z[s, layout.rows[start + i]]
                own.slot[effect] = s
                for j in range(len(blocks)):
                    own.unit[effect, j] = units[k, layout.rows[layout.starts[blocks[j]] + i]]
        for j in range(len(blocks)):
            row = layout.rows[layout.starts[blocks[j]] + i]
            for d in range(m):
                own.c[i, j * m + d] = z[low + d, row] if d < high - low else c[d - high + low, row]
    return own


@helper
def by_site(layout: Layout, kinds: Ints, count: int) -> Ints:
    """Return the kinds in an order in which those of one site are neighbours."""
    sites = np.zeros(count, np.int64)
    for b in range(len(kinds) if layout.sites != NO_SITES else 0):
        sites[kinds[b]] = layout.lead[layout.sites, layout.starts[b]]
    return sort_by(sites, len(kinds))[0]


@kernel
def reduce_to_patterns(
    data: Matrices,
    occasions: Occasions,
    plan: Plan,
    pattern_work: float,
    facts: Facts,
    roots: Floats,
    ends: Ints,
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
            width = np.ptp(h[d])
            rescale(h[d], 1 / width)
            rescale(roots[r, d], width)
        mark_nesting(units, counts, facts.inside[r])
        layout = lay_out(units, NO_SITES, plan.bounds, occasions, start, stop)
        kinds, count = kinds_of(layout, z, h[1:], occasions.by_visit)
        work = np.inf if is_too_dense(layout) else dense_work(layout, kinds)
        sites = site_grouping(layout, counts)
        if sites != NO_SITES and work > pattern_work * len(kinds):
            inner = lay_out(units, sites, plan.bounds, occasions, start, stop)
            inner_kinds, inner_count = kinds_of(inner, z, h[1:], occasions.by_visit)
            if len(inner_kinds) > len(kinds) and work > pattern_work * inner_count:
                layout, kinds, count = inner, inner_kinds, inner_count
        if is_too_dense(layout):
            facts.fault[r] = Fault.too_dense.value
            continue
        blocks, firsts = sort_by(kinds, count)
        for kind in by_site(layout, kinds, count):
            for first in range(firsts[kind], firsts[kind + 1], MOST_BLOCKS):
                alike = blocks[first : min(first + MOST_BLOCKS, firsts[kind + 1])]
                patterns.append(pattern_of(layout, alike, units, plan.bounds, z, h[1:], c))
        ends[r + 1] = len(patterns)
    return patterns
