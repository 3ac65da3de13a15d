"""The decorators for numba kernels, and where their machine code is cached."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba
import platformdirs

Function = TypeVar("Function", bound=Callable[..., Any])

OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
# A kernel's own sums may be reordered, so that they vectorise. A helper's may not: each kernel
# holds its own optimised copy of it, and which copy runs depends on what was loaded first, and on
# whether it came from the cache. Only strict arithmetic gives the same bits from all of them.
REORDERED = {"reassoc", "contract"}


@cache
def cache_folder(package: Path) -> str:
    """Return a folder named for the processor and for every kernel that `package` can call.

    numba's own check misses an edit to a callee in another file.
    """
    digest = hashlib.sha256(llvmlite.binding.get_host_cpu_name().encode())
    for folder in sorted({package, Path(__file__).parent}):
        for source in map(Path.read_bytes, sorted(folder.glob("*.py"))):
            if b"@kernel" in source or b"@helper" in source:
                digest.update(source)
    name = digest.hexdigest()[:16]
    folder = Path(numba.config.CACHE_DIR or platformdirs.user_cache_dir("simstudy"), name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = _temporary_folder() / name
    return str(folder)


@cache
def _temporary_folder() -> Path:
    """Return a folder that no other user can write to, since what it holds will be run."""
    with suppress(OSError, AttributeError):  # Windows has no getuid
        folder = Path(tempfile.gettempdir(), f"simstudy-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o22:
            return folder
    return Path(tempfile.mkdtemp(prefix="simstudy-"))


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, on first use, and cache it on disk."""
    config: Any = numba.config
    previous = config.CACHE_DIR
    config.CACHE_DIR = cache_folder(Path(function.__code__.co_filename).parent)
    try:
        return cast(
            Function, numba.njit(cache=True, nogil=True, fastmath=REORDERED, **OPTIONS)(function)
        )
    finally:
        config.CACHE_DIR = previous


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, numba.extending.register_jitable(fastmath=False, **OPTIONS)(function))


def helper_in_place(function: Function) -> Function:
    """Compile a helper that makes no array. It counts no references, so its calls cost less."""
    jitable = numba.extending.register_jitable(fastmath=False, _nrt=False, **OPTIONS)
    return cast(Function, jitable(function))
