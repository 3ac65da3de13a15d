"""Keep BLAS to one thread: more would change last digits, and compete with the other workers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from simstudy.core import pass_on_interrupt


@cache
def _controller() -> Any:
    import scipy.linalg.cython_blas  # noqa: F401  numba's BLAS, which must be loaded to be found

    return ThreadpoolController()


@contextmanager
def one_thread() -> Iterator[None]:
    """Surround numerical work. A Ctrl-C during it comes out as itself, though numba wraps it."""
    try:
        with _controller().limit(limits=1):
            yield
    except SystemError as error:
        pass_on_interrupt(error)
        raise
