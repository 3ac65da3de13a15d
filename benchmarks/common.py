"""What the benchmarks share."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SIMSTUDY = (sys.executable, "-m", "simstudy")
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
HEADLINE = Path(__file__).with_name("headline.toml")


def machine() -> str:
    import llvmlite.binding

    cpu = llvmlite.binding.get_host_cpu_name()
    return f"{cpu}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}"


@contextmanager
def stopwatch() -> Iterator[list[float]]:
    """Yield a list that holds the seconds once the block has ended."""
    started, seconds = time.perf_counter(), []
    yield seconds
    seconds.append(time.perf_counter() - started)


def measure(*command: object, check: bool = True) -> tuple[float, float, str]:
    """Run a command; return its seconds, its peak memory in MB, and its output."""
    with stopwatch() as seconds:
        process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status and check:
        raise RuntimeError(f"{command} failed:\n{output}")
    return seconds[0], usage.ru_maxrss * (1e-6 if sys.platform == "darwin" else 1024e-6), output
