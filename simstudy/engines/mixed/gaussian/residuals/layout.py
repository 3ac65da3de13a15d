"""Cut a data set's rows into the independent blocks of V, and tell which have the same V.

Derivation: docs/methods/trials.md, "Residual structures".
"""

from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.reduction import representative, sort_by
from simstudy.engines.mixed.model.occasions import Occasions
from simstudy.models.formula.numbering import subdivide
from simstudy.numerics.compiled import helper, helper_in_place

MAX_DENSE = 20_000_000  # a block's rows, or its effects if they are more, times its effects
NO_SITES = -1  # in place of their grouping


@helper
def join(parent: Ints, units: Ints) -> None:
    """Put the rows of each unit in one set."""
    first = np.full(len(units), -1)
    for t in range(len(units)):
        if first[units[t]] < 0:
            first[units[t]] = t
        parent[representative(parent, t)] = representative(parent, first[units[t]])


@helper
def blocks_of(
    units: Ints, sites: int, subjects: Ints, clusters: Ints, order: Ints
) -> tuple[Ints, Ints]:
    """Return the rows block by block, each in `order`, and where each block starts."""
    rows = len(order)
    parent = np.arange(rows)
    for k in range(len(units)):
        if k != sites:
            join(parent, units[k].copy())
    join(parent, subjects)
    join(parent, clusters)
    is_grouped = len(units) + len(subjects) + len(clusters) > 0
    roots = np.zeros(rows, np.int64)
    for t in range(rows if is_grouped else 0):
        roots[t] = representative(parent, order[t])
    blocks = np.zeros(rows, np.int64)
    count = subdivide(blocks, roots)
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

    sites: int  # a grouping that is left out of the blocks, each of which lies in one of its units
    rows: Ints
    starts: Ints  # (blocks + 1,)
    lead: Ints  # (K, rows), the first effect of each row's unit within its block; or its site
    effects: Ints  # (blocks,), their numbers
    lag: Ints
    time: Ints


@helper
def lay_out(
    units: Ints, sites: int, bounds: Ints, occasions: Occasions, start: int, stop: int
) -> Layout:
    subjects = occasions.subjects[start:stop]
    clusters = occasions.clusters[start:stop]
    rows, starts = blocks_of(units, sites, subjects, clusters, occasions.order[start:stop])
    lead = np.empty(units.shape, np.int64)
    known = np.full(units.shape, -1)
    effects = np.zeros(len(starts) - 1, np.int64)
    for b in range(len(effects)):
        for t in range(starts[b], starts[b + 1]):
            for k in range(len(units)):
                unit = units[k, rows[t]]
                if k == sites:
                    known[k, unit] = unit
                elif known[k, unit] < 0:
                    known[k, unit] = effects[b]
                    effects[b] += bounds[k + 1] - bounds[k]
                lead[k, t] = known[k, unit]
    lag = np.zeros(len(rows), np.int64)
    time = np.zeros(len(rows), np.int64)
    for t in range(len(subjects)):
        time[t] = occasions.times[start + rows[t]]
        if t and subjects[rows[t]] == subjects[rows[t - 1]]:
            lag[t] = time[t] - time[t - 1]
    return Layout(sites, rows, starts, lead, effects, lag, time)


@helper
def kinds_of(layout: Layout, z: Floats, dispersion: Floats, by_visit: bool) -> tuple[Ints, int]:
    """Number the blocks as they are met, by a digest of all that their V depends on; count them."""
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
    kinds = np.zeros(len(digests), np.int64)
    return kinds, subdivide(kinds, digests)


@helper_in_place
def is_too_dense(layout: Layout) -> bool:
    for b in range(len(layout.effects)):
        rows = layout.starts[b + 1] - layout.starts[b]
        if max(rows, layout.effects[b]) * layout.effects[b] > MAX_DENSE:
            return True
    return False


@helper_in_place
def dense_work(layout: Layout, kinds: Ints) -> float:
    """Return the rows times the squared effects, summed over one block of each kind."""
    work, met = 0.0, 0
    for b in range(len(kinds)):
        if kinds[b] == met:
            work += (layout.starts[b + 1] - layout.starts[b]) * float(layout.effects[b]) ** 2
            met += 1
    return work


@helper_in_place
def site_grouping(layout: Layout, counts: Ints) -> int:
    """Return a grouping whose units are the blocks, if there is one."""
    for k in range(len(counts)):
        if counts[k] == len(layout.effects):
            return k
    return NO_SITES
