"""The derivatives of a day with many items, taken in blocks that meet only in the state.

A block's part of the deviance depends on its own few parameters and on x = (a, P) before it. So it
is differentiated in short rows, by just those. The chain rule then joins the blocks, and a day adds
as many outer products of long rows as x has entries, however many items there are.
Derivation: docs/methods/statespace.md, "Many items".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.models.timeseries.kalman import Process, Tape
from simstudy.models.timeseries.system import System
from simstudy.models.timeseries.tangents import (
    Rows,
    clear,
    observe_covariance,
    observe_mean,
    second_derivative,
    workspace,
)
from simstudy.numerics.compiled import helper_in_place
from simstudy.numerics.simd.rows import add_combination, add_products, put

SMALLEST_BLOCK = 8  # items
FEWEST_BLOCKS = 4  # with fewer, whole rows are faster


class Blocks(NamedTuple):
    """A block's lanes are the entries of x, and then its own free cells. There may be no blocks."""

    system: System  # with those lanes
    steps: Ints  # block b has the steps steps[b]:steps[b + 1]
    lanes: Ints  # (blocks, own cells), the lane of each in the whole system, or -1
    work: Floats  # (blocks, rows, width)
    at: Rows


def item_blocks(system: System) -> Blocks:
    entries = system.size * (system.size + 3) // 2
    items = len(system.starts) - 1 - system.stages
    count = items // max(entries, SMALLEST_BLOCK)
    count = count if count >= FEWEST_BLOCKS else 0
    steps = system.stages + np.arange(count + 1) * items // max(count, 1)
    lane = system.cells["lane"]
    free = np.flatnonzero(lane < system.lanes)
    own = np.split(free, np.searchsorted(free, system.starts[steps]))[1:-1]
    most = max(map(len, own), default=0)
    cells, lanes = system.cells.copy(), np.full((count, most), -1)
    cells["lane"] = entries + most
    for b, places in enumerate(own):
        cells["lane"][places] = entries + np.arange(len(places))
        lanes[b, : len(places)] = lane[places]
    local = system._replace(cells=cells, lanes=entries + most, shaping=entries + most)
    return Blocks(local, steps, lanes, *workspace(local, count))


@helper_in_place
def _differentiate_block(
    blocks: Blocks, b: int, process: Process, tape: Tape, t: int, days: int, exact: bool
) -> None:
    """Differentiate a block by its own lanes. Without `days`, P's part is that of the last day."""
    system, w, at = blocks.system, blocks.work[b], blocks.at
    steps = blocks.steps[b], blocks.steps[b + 1]
    clear(w, at.gradient, at.da - at.gradient)
    for d in range(at.dU - at.da if days else system.size):
        put(w, at.da + d, 1.0, d)
    if days:
        observe_covariance(system, steps, process.value, tape, t, days, w, at, exact)
    observe_mean(system, steps, process.value, tape, t, w, at, exact)


@helper_in_place
def _complete_hessian(w: Floats, at: Rows, lanes: int) -> None:
    """Turn O into the whole symmetric Hessian."""
    for i in range(lanes):
        for j in range(i + 1):
            w[at.outer + i, j] = w[at.outer + j, i] = second_derivative(w, at, i, j)


@helper_in_place
def _add_through_state(later: Floats, later_at: Rows, w: Floats, at: Rows, lanes: int) -> None:
    """Add dx'S dx, where S is the Hessian by x of the block `later` and all that follow it."""
    entries = at.dU - at.da
    clear(w, at.right, entries)
    for d in range(entries):
        add_combination(w, at.right + d, later[later_at.outer + d, :entries], at.da)
    add_products(w, at.outer, at.da, at.right, entries, lanes)


@helper_in_place
def _pass_block(blocks: Blocks, b: int, w: Floats, at: Rows) -> None:
    """Add the gradient, and the Hessian's rows of the block's own cells. Then move dx past it."""
    local, own, lanes = blocks.work[b], blocks.at, blocks.lanes[b]
    entries = at.dU - at.da
    add_combination(w, at.gradient, local[own.gradient, :entries], at.da)
    clear(w, at.left, entries)
    for d in range(entries):
        add_combination(w, at.left + d, local[own.da + d, :entries], at.da)
    for k, lane in enumerate(lanes):
        if lane < 0:
            break
        row = local[own.outer + entries + k]
        w[at.gradient, lane] += local[own.gradient, entries + k]
        add_combination(w, at.cross + lane, row[:entries], at.da)
        for i, other in enumerate(lanes):
            if other >= 0:
                w[at.cross + lane, other] += 0.5 * row[entries + i]
        for d in range(entries):
            w[at.left + d, lane] += local[own.da + d, entries + k]
    for d in range(entries):
        put(w, at.da + d, 1.0, at.left + d)


@helper_in_place
def observe_in_blocks(
    blocks: Blocks,
    lanes: int,
    process: Process,
    tape: Tape,
    t: int,
    days: int,
    w: Floats,
    at: Rows,
    exact: bool,
) -> None:
    """Differentiate day t's observations. `days` are like it; 0 if it is like an earlier one."""
    count = len(blocks.lanes)
    for d in range(at.dU - at.dP):
        if days:
            put(w, at.first_dP + d, 1.0, at.dP + d)
        else:
            put(w, at.dP + d, 1.0, at.first_dP + d)
    for b in range(count - 1, -1, -1):
        _differentiate_block(blocks, b, process, tape, t, days, exact)
        if b + 1 < count:
            later = blocks.work[b + 1]
            _add_through_state(later, blocks.at, blocks.work[b], blocks.at, blocks.system.lanes)
        _complete_hessian(blocks.work[b], blocks.at, blocks.system.lanes)
    _add_through_state(blocks.work[0], blocks.at, w, at, lanes)
    for b in range(count):
        _pass_block(blocks, b, w, at)
