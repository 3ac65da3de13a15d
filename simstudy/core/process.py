"""What concerns a whole process."""

from __future__ import annotations

import gc
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

WORKER_FLAG = "SIMSTUDY_WORKER"  # set in a process that may be ended to stop a hang


@cache
def keep_freed_memory() -> None:
    """Stop glibc from handing each batch's arrays back to the system, only to fault them in again.

    It keeps freed blocks up to the size of the largest that it has seen freed, at most 32 MiB.
    """
    import numpy as np

    np.empty(33_000_000, np.uint8)


@contextmanager
def rare_collections() -> Iterator[None]:
    """Look for garbage cycles less often, while many small objects are made and kept."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def try_writing(folder: Path) -> None:
    """Raise OSError unless this process can make a file there. tempfile would retry on Windows."""
    probe = folder / f".{uuid.uuid4().hex}.tmp"
    probe.touch(exist_ok=False)
    probe.unlink()
