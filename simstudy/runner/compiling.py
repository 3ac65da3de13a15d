"""The first run on a machine: say what is being compiled, and let idle cores compile ahead.

numba compiles a kernel at its first call, so one process meets them one after another. An engine
lists rehearsals: tiny calls of the dear kernels that a study meets last. Other processes make
those calls meanwhile, and the study waits for their machine code. Should they fail, it compiles
the kernels itself.
"""

import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from simstudy import engines
from simstudy.design.study import Study
from simstudy.numerics.compiled import watching_compilation
from simstudy.numerics.kernel_cache import awaited

# The process is short-lived, and looking for garbage would take a tenth of its time.
SCRIPT = (
    "import gc, sys; gc.disable(); "
    "from simstudy.runner.compiling import rehearse; rehearse(*sys.argv[1:])"
)


def _rehearsals(names: Iterable[str]) -> dict[str, Callable[[], None]]:
    return {k: call for n in names for k, call in engines.get(n).CAPABILITIES.rehearsals.items()}


def rehearse(kernels: str, *names: str) -> None:
    """Compile these kernels of these engines, and print each one's name when it is done."""
    for name in kernels.split():
        _rehearsals(names)[name]()
        print(name, flush=True)


class _Helper:
    """A process that compiles some kernels in turn."""

    def __init__(self, kernels: list[str], names: list[str]) -> None:
        command = [sys.executable, "-P", "-c", SCRIPT, " ".join(kernels), *names]
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen(command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet)
        self.done: set[bytes] = set()

    def wait_for(self, name: str) -> None:
        assert self.process.stdout
        while name.encode() not in self.done and (line := self.process.stdout.readline()):
            self.done.add(line.strip())


@contextmanager
def compiling_ahead(study: Study, cores: int, show: Callable[[int], None]) -> Iterator[None]:
    """Once a kernel is missing from the cache, start the rehearsals. `show` gets a count."""
    names = sorted(study.model_engines)
    kernels, count = list(_rehearsals(names)), 0
    shares = min(cores - 1, len(kernels))
    helpers: list[_Helper] = []

    def started() -> None:
        nonlocal count
        show(count := count + 1)
        for share in range(shares if count == 1 else 0):
            with suppress(OSError):  # as at a limit on processes
                helpers.append(helper := _Helper(own := kernels[share::shares], names))
                awaited.update({name: partial(helper.wait_for, name) for name in own})

    try:
        with watching_compilation(started):
            yield
    finally:
        awaited.clear()
        for helper in helpers:
            helper.process.kill()
            helper.process.communicate()
