"""Run tasks in a pool of joblib's worker processes."""

import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Collection
from concurrent import futures
from concurrent.futures import Future
from typing import Any

import joblib
from joblib.externals.loky.process_executor import ProcessPoolExecutor, TerminatedWorkerError

from simstudy.core import WORKER_FLAG, InputError
from simstudy.runner.block import Block
from simstudy.runner.dispatch import WorkerDied
from simstudy.runner.work import Finished, perform

# How many CPUs a job was given, by Slurm, Grid Engine, PBS and LSF. The first that is set counts.
ALLOCATIONS = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_ON_NODE",
    "NSLOTS",
    "NCPUS",
    "PBS_NUM_PPN",
    "LSB_DJOB_NUMPROC",
)
THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)
MAX_WORKERS = 1024


def default_workers() -> int:
    """Return the CPUs that this process may use, within the scheduler's allocation."""
    allocated = (re.match("[1-9][0-9]*", os.environ.get(name, "")) for name in ALLOCATIONS)
    available = int(joblib.cpu_count())
    return min(available, next((int(found[0]) for found in allocated if found), available))


def _start_worker(parent: int) -> None:
    """Leave interrupts to the parent, which saves first; and do not outlive it."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def watch() -> None:
        if sys.platform == "win32":  # where an orphan keeps its parent's number
            multiprocessing.parent_process().join()
        else:
            while os.getppid() == parent:
                time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Pool:
    """Each worker has an executor of its own, so that its death takes only its own tasks."""

    def __init__(self, workers: int) -> None:
        self.workers, self._false_starts = workers, 0
        self._executors: dict[int, Any] = {}
        self._started: dict[Any, Future[int]] = {}
        self._tasks: dict[Future[Finished], Any] = {}

    def _executor(self, slot: int) -> Any:
        if slot not in self._executors:
            executor = self._executors[slot] = ProcessPoolExecutor(
                1,
                initializer=_start_worker,
                initargs=(os.getpid(),),
                env=dict.fromkeys((*THREAD_LIMITS, WORKER_FLAG), "1"),
            )
            self._started[executor] = executor.submit(os.getpid)
        return self._executors[slot]

    def submit(self, blocks: list[Block]) -> Future[Finished]:
        busy = list(self._tasks.values())
        slot = min(range(self.workers), key=lambda i: busy.count(self._executors.get(i)))
        try:
            future: Future[Finished] = self._executor(slot).submit(perform, blocks)
        except futures.BrokenExecutor:  # it died while it had nothing to do
            self._retire(self._executors[slot])
            return self.submit(blocks)
        self._tasks[future] = self._executors[slot]
        return future

    def wait(self, pending: Collection[Any], timeout: float) -> Collection[Any]:
        return futures.wait(pending, timeout, futures.FIRST_COMPLETED).done

    def result(self, future: Future[Finished]) -> Finished:
        executor = self._tasks.pop(future)
        try:
            return future.result()
        except futures.BrokenExecutor as error:
            self._retire(executor)
            if not isinstance(error, TerminatedWorkerError):
                raise InputError(
                    f"a worker could not read its task: {error.__cause__ or error}"
                ) from None
            raise WorkerDied from None

    def _retire(self, executor: Any) -> None:
        self._executors = {slot: e for slot, e in self._executors.items() if e is not executor}
        if (started := self._started.pop(executor, None)) is not None:
            self._false_starts = self._false_starts + 1 if started.exception() else 0
            executor.shutdown(wait=False)
        if self._false_starts > 2 * self.workers:
            raise InputError(
                "worker processes die as they start. Check the memory limit, or use --workers 1."
            )

    def close(self) -> None:
        for executor in self._executors.values():
            executor.shutdown(wait=True, kill_workers=True)
