"""What a worker does with a task: its blocks one by one, and the small ones together."""

import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from simstudy.core import (
    Batch,
    Outcome,
    Truth,
    keep_freed_memory,
    pass_on_interrupt,
    rare_collections,
)
from simstudy.design.build import is_isolated
from simstudy.design.study import Cell
from simstudy.numerics.threads import one_thread
from simstudy.runner.block import Block
from simstudy.runner.workshop import Workshop

TASK_SECONDS = 2.0  # after which a worker hands back what it has not begun
AHEAD_SECONDS = 0.5  # for building the populations of the cells to come

# Thread limits, warning filters and timers belong to the whole process.
_ONE_AT_A_TIME = threading.Lock()


class Finished(NamedTuple):
    outcomes: list[Outcome]
    left: list[Block]
    seconds: float


def run_together(members: list[tuple[Workshop, Block]]) -> list[Outcome]:
    """Fit blocks with one `batch_key` as one batch. If anything fails, they are done one by one."""
    first, block = members[0]
    if len(members) == 1:
        return first.run(block)
    spans = [own.span(shop.models(shop.population.columns or ())[1]) for shop, own in members]
    counts = [len(own) for _, own in members]
    truths = {
        name: Truth.joined([span.truths[name] for span in spans], counts)
        for name in block.cell.models
    }
    try:
        batch = Batch.joined([workshop.draw(own) for workshop, own in members])
        fits = {name: first.fit(block, name, batch, truths[name]) for name in block.models}
        whole = replace(block, replications=range(sum(counts)))
        return [Outcome(spans, fits, first.compare(whole, fits, batch, truths))]
    except Exception as error:
        pass_on_interrupt(error)
        return [outcome for workshop, own in members for outcome in workshop.run(own)]


_workshops: OrderedDict[tuple[Any, ...], Workshop] = OrderedDict()


def workshop_of(cell: Cell) -> Workshop:
    key = cell.key, cell.spec.stamp, *cell.units.items()
    _workshops[key] = _workshops.pop(key) if key in _workshops else Workshop(cell)
    if len(_workshops) > 8:
        _workshops.popitem(last=False)
    return _workshops[key]


def _ahead(blocks: Iterable[Block]) -> dict[Block, Workshop]:
    """Set up the first blocks' cells together. A user's code runs only when its turn has come."""
    started, workshops = time.perf_counter(), {}
    for block in blocks:
        if is_isolated(block.cell) or time.perf_counter() - started > AHEAD_SECONDS:
            break
        workshops[block] = workshop_of(block.cell)
    Workshop.find_truths(workshops.values(), started + TASK_SECONDS)
    return workshops


def perform(blocks: Iterable[Block]) -> Finished:
    """Work through blocks for up to TASK_SECONDS, but at least through one batch."""
    keep_freed_memory()
    with _ONE_AT_A_TIME, one_thread(), rare_collections():
        started, left = time.perf_counter(), deque(blocks)
        ready = _ahead(left)
        outcomes: list[Outcome] = []
        waiting: dict[Hashable, list[tuple[Workshop, Block]]] = {}  # for others to share a batch
        while left and not ((outcomes or waiting) and time.perf_counter() - started > TASK_SECONDS):
            block = left.popleft()
            workshop = ready.pop(block, None) or workshop_of(block.cell)
            if (batches := math.ceil(len(block) / workshop.batch_size)) > 1:
                size = math.ceil(len(block) / batches)
                left.appendleft(block[size:])
                ready[left[0]] = workshop
                block = block[:size]
            if (key := workshop.batch_key(block)) is None:
                outcomes += workshop.run(block)
                continue
            waiting.setdefault(key, []).append((workshop, block))
            if sum(len(own) / shop.batch_size for shop, own in waiting[key]) >= 1:
                outcomes += run_together(waiting.pop(key))
        for members in waiting.values():
            outcomes += run_together(members)
        return Finished(outcomes, list(left), time.perf_counter() - started)
