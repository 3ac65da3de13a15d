"""Keep BLAS to one thread: more would change last digits, and compete with the other workers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _controller() -> Any:
    import scipy.linalg.cython_blas  # noqa: F401  numba's BLAS, which must be loaded to be found

    return ThreadpoolController()


def one_thread() -> AbstractContextManager[Any]:
    return _controller().limit(limits=1)


def one_thread_around(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def limited(*arguments: Any, **keywords: Any) -> Any:
        with one_thread():
            return function(*arguments, **keywords)

    return limited
