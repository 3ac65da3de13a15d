"""The decorators for numba kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from simstudy.numerics.kernel_cache import KernelCache
from simstudy.numerics.linking import CompactCompiler, HelperCompiler, KernelCompiler

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "pipeline_class": HelperCompiler,
}
# A kernel's own sums may be reordered, so that they vectorise. A helper's may not, so that it gives
# the same bits in every kernel.
REORDERED = {"reassoc", "contract"}


def kernel(function: Function, compiler: type = KernelCompiler) -> Function:
    """Compile a function that Python calls, on first use, and cache it on disk."""
    options = {"nogil": True, "fastmath": REORDERED, "pipeline_class": compiler}
    compiled: Any = _decorate(function, numba.njit, **options)
    compiled._cache = KernelCache(function)
    return cast(Function, compiled)


def compact_kernel(function: Function) -> Function:
    """Compile a kernel whose loops are short or in lanes, without unrolling or vectorising them.

    It then compiles in two thirds of the time, and runs no slower.
    """
    return kernel(function, CompactCompiler)


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return _decorate(function, numba.extending.register_jitable, fastmath=False)


def helper_in_place(function: Function) -> Function:
    """Compile a helper that makes no array. It counts no references, so its calls cost less."""
    return _decorate(function, numba.extending.register_jitable, fastmath=False, _nrt=False)


def helper_inlined(function: Function) -> Function:
    """Compile a `helper_in_place` into each caller, where passing its arguments would cost most."""
    options = {"fastmath": False, "_nrt": False, "forceinline": True}
    return _decorate(function, numba.extending.register_jitable, **options)


def helper_making_arrays(function: Function) -> Function:
    """Compile a helper that may make arrays even if its caller works in place. It returns none."""
    return _decorate(function, numba.extending.register_jitable, fastmath=False, _nrt=True)


def section(function: Function) -> Function:
    """Copy a function's text into each caller, whose options it then has.

    A helper is optimised again with all that it calls. This spares the steps at the top of a large
    kernel that compile time.
    """
    return _decorate(function, numba.njit, inline="always", pipeline_class=KernelCompiler)


def _decorate(function: Function, decorator: Any, **options: Any) -> Function:
    vars(function)["compiled_with"] = OPTIONS | options  # part of its digest in the cache
    return cast(Function, decorator(**OPTIONS | options)(function))


def watching_compilation(started: Callable[[], None]) -> AbstractContextManager[Any]:
    """Call `started` whenever a kernel is not in the cache, and starts to compile."""

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, happening: Any) -> None:
            if isinstance(happening.data["dispatcher"]._cache, KernelCache):
                started()

        def on_end(self, happening: Any) -> None:
            pass

    watching: AbstractContextManager[Any] = event.install_listener("numba:compile", Listener())
    return watching
