"""Run what a folder lacks, and save it as it comes."""

import time
from contextlib import closing, suppress
from dataclasses import dataclass

from simstudy.core import InputError, Outcome
from simstudy.design.build import is_isolated
from simstudy.runner.block import Block
from simstudy.runner.dispatch import Backend, Dispatcher
from simstudy.runner.interrupts import Interrupts
from simstudy.runner.plan import StoredFits, missing_blocks
from simstudy.runner.pool import Pool, default_workers
from simstudy.runner.progress import Meter
from simstudy.store.files import StoreError
from simstudy.store.folder import tidy
from simstudy.store.parts import delete_part, write_outcomes
from simstudy.store.snapshot import Snapshot
from simstudy.store.tenure import Displaced, Tenure

SAVE_SECONDS = 15.0
SAVE_ROWS = 500_000
WORTH_A_POOL = 3.0  # seconds of work
ROUNDS = 5  # of working and of saving: each other run that ends meanwhile can undo one


@dataclass(frozen=True)
class Execution:
    """Where to run. None of it changes a result."""

    workers: int | None = None
    shard: tuple[int, int] | None = None
    cluster: Backend | None = None


class Saver:
    """Gathers outcomes into parts. The first is saved at once."""

    def __init__(self, tenure: Tenure, interrupts: Interrupts, meter: Meter) -> None:
        self.tenure, self.interrupts, self.meter = tenure, interrupts, meter
        self.outcomes: list[Outcome] = []
        self.rows, self.due = 0, 0.0

    def receive(self, outcomes: list[Outcome]) -> None:
        self.interrupts.check()  # one that was swallowed may have spoiled these outcomes
        self.outcomes += outcomes
        self.rows += sum(outcome.rows for outcome in outcomes)
        if self.rows >= SAVE_ROWS or time.monotonic() >= self.due:
            self.save()
        cells = self.tenure.study.by_key
        fits = sum(outcome.fit_count for outcome in outcomes)
        spans = (span for outcome in outcomes for span in outcome.spans)
        resamples = sum(len(s.replications) * cells[s.cell].resamples(s.stamps) for s in spans)
        if fits or resamples:
            self.meter.advance(fits, resamples)

    def save(self) -> None:
        if self.outcomes:
            with self.interrupts.held():
                outcomes, self.outcomes, self.rows = self.outcomes, [], 0
                self._write(outcomes)
                self.due = time.monotonic() + SAVE_SECONDS

    def _write(self, outcomes: list[Outcome]) -> None:
        folder = self.tenure.folder
        for left in reversed(range(ROUNDS)):
            try:
                name = write_outcomes(folder, outcomes)
                break
            except StoreError:  # another run may have tidied the unfinished part away
                if not left:
                    raise
        try:
            self.tenure.check()  # afterwards, so that no overwriting falls between the two
        except Displaced:
            delete_part(folder, name)
            raise


def execute(snapshot: Snapshot, how: Execution, meter: Meter) -> Snapshot:
    """Fill the folder, and return what it then holds.

    A further round does what the last one left: the comparisons of a replication that had to be
    taken apart, or a part that was damaged meanwhile.
    """
    for name in snapshot.damaged:
        meter.say(f"The part {name} is damaged. Its replications count as missing.")
    tenure = Tenure(snapshot.folder, snapshot.study)
    for _ in range(ROUNDS):
        if not (blocks := missing_blocks(snapshot, how.shard)):
            break
        meter.expect(
            sum(len(block) * len(block.models) for block in blocks),
            sum(len(block) * block.cell.resamples(block.names) for block in blocks),
        )
        with Interrupts() as interrupts:
            saver = Saver(tenure, interrupts, meter)
            try:
                _work(Dispatcher(blocks, StoredFits(snapshot).attach, saver.receive), blocks, how)
            finally:
                saver.save()
        snapshot = Snapshot(snapshot.folder, snapshot.study)
        tenure.check()
    else:
        raise StoreError(
            f"results keep vanishing from {snapshot.folder}. Is another study being run into it?"
        )
    return snapshot if how.shard else _tidied(snapshot)


def _work(dispatcher: Dispatcher, blocks: list[Block], how: Execution) -> None:
    if how.cluster:
        dispatcher.work_on(how.cluster)
        return
    workers = how.workers or default_workers()
    if not any(is_isolated(block.cell) for block in blocks):
        dispatcher.work_here()  # compiles the kernels, once for all workers
        # Unless workers were asked for, a moment of work here shows whether they would pay.
        trial = time.monotonic() + (0 if how.workers else 0.3)
        while dispatcher.queue and (
            workers == 1
            or time.monotonic() < trial
            or (not how.workers and dispatcher.seconds_left < WORTH_A_POOL)
        ):
            dispatcher.work_here()
    with closing(Pool(workers)) as pool:
        dispatcher.work_on(pool)


def _tidied(snapshot: Snapshot) -> Snapshot:
    for attempt in range(ROUNDS):
        with suppress(InputError):  # another run is tidying too, or the disk is full
            if not tidy(snapshot, sweep=attempt == 0):
                break
        snapshot = Snapshot(snapshot.folder, snapshot.study)
    return snapshot
