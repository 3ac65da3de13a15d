"""What concerns a whole process."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

WORKER_FLAG = "SIMSTUDY_WORKER"  # set in a process that may be ended to stop a hang


@contextmanager
def rare_collections() -> Iterator[None]:
    """Look for garbage cycles less often, while many small objects are made and kept."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
