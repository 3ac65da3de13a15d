"""Hand blocks to workers in tasks of about a second, and isolate what kills a worker."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any, Protocol

from simstudy.core import Outcome
from simstudy.runner.block import Block, failure
from simstudy.runner.shards import cost
from simstudy.runner.work import Finished, perform

SECONDS_PER_TASK = 1.0
PIECES = 8  # that a task is cut into when its worker dies
DEATHS = 2  # in a row, of workers that had nothing but one fit, before that counts as an error
DIED = (
    "The worker process died each time that it ran this replication: a crash, a lack of memory, "
    "or code that ran past its timeout and could not be interrupted."
)


class WorkerDied(Exception):
    """The process that had a task is gone."""


class Backend(Protocol):
    @property
    def workers(self) -> int: ...

    def submit(self, blocks: list[Block]) -> Any:
        """Start a task, and return its future."""

    def wait(self, pending: Collection[Any], timeout: float) -> Collection[Any]:
        """Return the futures that are done, as soon as there is one."""

    def result(self, future: Any) -> Finished:
        """Return a finished task's result, or raise WorkerDied."""

    def close(self) -> None:
        """Abandon whatever is still running."""


class Dispatcher:
    """A queue of blocks. `receive` is called with outcomes, and with none while it waits."""

    def __init__(
        self,
        blocks: Iterable[Block],
        prepare: Callable[[Block], Block],
        receive: Callable[[list[Outcome]], None],
    ) -> None:
        self.queue, self.prepare, self.receive = deque(blocks), prepare, receive
        self.suspects: deque[list[Block]] = deque()  # pieces of tasks whose workers died
        self.cost_left = _cost(self.queue)
        self.speed = 0.0  # cost per second and worker, once it is known

    @property
    def seconds_left(self) -> float:
        """For one worker."""
        return self.cost_left / self.speed if self.speed else math.inf

    def work_here(self) -> None:
        """Do one task in this process."""
        task = self._next_task(1)
        self._finish(task, perform(task))

    def work_on(self, backend: Backend) -> None:
        """Do everything that is left."""
        running: dict[Any, list[Block]] = {}
        while self.queue or self.suspects or running:
            # A second task waits behind each worker's first, but never near a suspect one,
            # where it could share the blame.
            careful = self.suspects or any(task[0].deaths for task in running.values())
            workers = backend.workers
            while (self.queue or self.suspects) and len(running) < workers * (1 if careful else 2):
                task = self.suspects.popleft() if self.suspects else self._next_task(workers)
                running[backend.submit(task)] = task
            for future in backend.wait(running.keys(), 0.2):
                task = running.pop(future)
                try:
                    self._finish(task, backend.result(future))
                except WorkerDied:
                    self._isolate(task)
            self.receive([])

    def _next_task(self, workers: int) -> list[Block]:
        share = self.cost_left / (2 * workers) if workers > 1 else math.inf
        budget = min(self.speed * SECONDS_PER_TASK, max(share, 0.1 * self.speed * SECONDS_PER_TASK))
        task: list[Block] = []
        while self.queue and (budget > 0 or not task):
            block = self.queue.popleft()
            count = max(1, math.ceil(budget / cost(block.cell)))
            if count < len(block):
                self.queue.appendleft(block[count:])
                block = block[:count]
            task.append(self.prepare(block))
            budget -= _cost([block])
        self.cost_left -= _cost(task)
        return task

    def _finish(self, task: list[Block], finished: Finished) -> None:
        self.queue.extendleft(replace(block, deaths=0) for block in reversed(finished.left))
        self.cost_left += _cost(finished.left)
        if not task[0].deaths:
            # Setting up dominates the first tasks, so the speed may start low; it soon rises.
            done = _cost(task) - _cost(finished.left)
            self.speed = max(done / max(finished.seconds, 1e-6), 0.5 * self.speed, 1e-9)
        self.receive(finished.outcomes)

    def _isolate(self, task: list[Block]) -> None:
        """Cut a task whose worker died into smaller ones, down to one fit, which is tried again."""
        block = task[0]
        if len(task) > 1:
            pieces = [task[i::PIECES] for i in range(min(PIECES, len(task)))]
        elif len(block) > 1:
            step = math.ceil(len(block) / PIECES)
            pieces = [[block[i : i + step]] for i in range(0, len(block), step)]
        elif len(block.names) > 1 and block.models:  # its comparisons follow from the stored fits
            pieces = [[replace(block, names=(name,))] for name in block.models]
        elif block.deaths < DEATHS:
            self.suspects.append([replace(block, deaths=block.deaths + 1)])
            return
        else:
            self.receive([failure(block, DIED)])
            return
        self.suspects.extend([replace(b, deaths=1) for b in piece] for piece in pieces)


def _cost(blocks: Iterable[Block]) -> float:
    return sum(cost(block.cell) * len(block) for block in blocks)
