"""Run tasks on a dask.distributed cluster."""

import os
import threading
import time
import uuid
from collections.abc import Collection
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any

from simstudy.core import WORKER_FLAG, InputError
from simstudy.runner.block import Block
from simstudy.runner.dispatch import WorkerDied
from simstudy.runner.work import Finished, perform


def _perform(blocks: list[Block], client: int) -> Finished:
    if os.getpid() != client:
        os.environ[WORKER_FLAG] = "1"
    return perform(blocks)


class Dask:
    """Results come back to this process, so the workers need no shared disk."""

    def __init__(self, client: Any = None, address: str | None = None) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError(
                "--scheduler needs Dask. Install simstudy with its extra: pip install '.[dask]'"
            ) from None
        self._distributed, self._own, self._counted = distributed, client is None, (0.0, 1)
        try:
            self._client = client or distributed.Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot reach a Dask scheduler at {address}: {error}. Check the address."
            ) from None
        self._tasks: set[Any] = set()
        self._finished = threading.Event()

    @property
    def workers(self) -> int:
        if time.monotonic() > self._counted[0]:
            self._counted = time.monotonic() + 2, max(1, len(self._client.nthreads()))
        return self._counted[1]

    def submit(self, blocks: list[Block]) -> Any:
        future = self._client.submit(
            partial(_perform, blocks, os.getpid()), pure=False, key=f"simstudy-{uuid.uuid4().hex}"
        )
        self._tasks.add(future)
        future.add_done_callback(lambda _: self._finished.set())
        return future

    def wait(self, pending: Collection[Any], timeout: float) -> Collection[Any]:
        self._finished.wait(timeout)
        self._finished.clear()
        return [future for future in pending if future.done()]

    def result(self, future: Any) -> Finished:
        self._tasks.remove(future)
        try:
            return future.result()
        except self._distributed.KilledWorker:
            raise WorkerDied from None
        except futures.CancelledError:
            raise InputError(
                "the Dask scheduler was lost. Finished work is saved: run again to resume."
            ) from None

    def close(self) -> None:
        with suppress(OSError, RuntimeError):
            self._client.cancel(list(self._tasks))
        if self._own:
            self._client.close()
