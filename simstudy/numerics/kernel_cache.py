"""Keep each kernel's machine code on disk, under a digest of all that was compiled into it.

numba's own cache looks at the kernel's file alone. It would run stale code after an edit to a
helper or a constant in another file, or to the order of a named tuple's fields.
"""

import hashlib
import inspect
import os
import pickle
import stat
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import EnumMeta
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
import platformdirs
from numba.core import compiler, serialize
from numba.core.runtime import _nrt_python

from simstudy.core import try_writing
from simstudy.numerics import linking
from simstudy.numerics.simd import instructions

PLAIN = {str, bytes, int, float, bool, type(None)}
_source = cache(inspect.getsource)
# By a kernel's name, what waits until another process has compiled it.
awaited: dict[str, Callable[[], object]] = {}


class KernelCache:
    """What a numba dispatcher asks of its cache. Each signature has a file of its own."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @property
    def cache_path(self) -> str:
        return str(cache_folder())

    def load_overload(self, signature: Any, context: Any) -> Any:
        file = self._file(signature, context.codegen())
        if wait := awaited.get(self.function.__name__):
            wait()
        try:
            saved = file.read_bytes()
        except OSError:
            return None
        return _rebuilt(context, *pickle.loads(saved))

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            raise TypeError(f"{self.function.__name__} holds an address. Pass it as an argument.")
        file = self._file(signature, result.codegen)
        partial = file.with_name(uuid.uuid4().hex)
        *compiled, environments = result._reduce()
        # An environment without constants is never read, and loading it would import its module.
        needed = tuple(environment for environment in environments if environment.consts)
        try:
            partial.write_bytes(serialize.dumps((*compiled, needed)))
            partial.replace(file)
        except OSError:  # a full disk costs the next process its compile time, and no more
            partial.unlink(missing_ok=True)

    def _file(self, signature: Any, codegen: Any) -> Path:
        tools = sys.version_info[:2], numba.__version__, np.__version__, codegen.magic_tuple()
        checks = vars(numba.config)["BOUNDSCHECK"]
        texts: list[str] = []
        _describe(
            [(tools, checks, _source(linking), self.function, tuple(signature))], set(), texts
        )
        digest = hashlib.sha256("\0".join(texts).encode()).hexdigest()
        return cache_folder() / f"{self.function.__name__}-{digest[:24]}.nbc"


@cache
def _name_runtime() -> None:
    """Let machine code find the functions in C that manage its memory."""
    for name, address in _nrt_python.c_helpers.items():
        llvm.add_symbol(name if name.startswith("_") else f"NRT_{name}", address)


def _rebuilt(context: Any, code: Any, description: Any, *rest: Any) -> Any:
    """Load a kernel without what numba needs only to compile, which takes ten times as long.

    That is its registries, its runtime's library (a kernel has a copy), and the kernel's bitcode,
    which is read only if a kernel that calls this one is compiled.
    """
    _name_runtime()
    name, kind, (machine_code, bitcode) = code
    outline = f'define void @"{description.llvm_cpython_wrapper_name}"() {{ ret void }}'
    code = name, kind, (machine_code, llvm.parse_assembly(outline).as_bitcode())
    result = compiler.CompileResult._rebuild(context, code, description, *rest)
    result.library._get_module_for_linking = lambda: llvm.parse_bitcode(bitcode)
    return result


def _describe(values: Iterable[Any], seen: set[Any], texts: list[str]) -> None:
    """Add texts that change whenever the machine code made from `values` would."""
    for given in values:
        if type(given) in PLAIN:
            texts.append(repr(given))
            continue
        value = getattr(given, "py_func", given)  # a kernel that another one calls
        if isinstance(value, (tuple, list, dict)):
            texts.append(f"{type(value).__name__} {len(value)} {getattr(value, '_fields', '')}")
            _describe(value.items() if isinstance(value, dict) else value, seen, texts)
        elif isinstance(value, FunctionType) and hasattr(value, "compiled_with"):
            texts.append(f"{value.__module__}.{value.__qualname__}")
            if value not in seen:
                seen.add(value)
                _describe([_ingredients(value)], seen, texts)
        elif isinstance(value, CodeType):
            _describe([(value.co_code, value.co_names, value.co_consts)], seen, texts)
        elif isinstance(value, set | frozenset):
            texts.append(repr(sorted(map(repr, value))))
        elif isinstance(value, np.ndarray):
            texts.append(f"{value.dtype} {value.shape} {value.tobytes().hex()}")
        elif isinstance(value, type):
            fields = list(value) if isinstance(value, EnumMeta) else getattr(value, "_fields", None)
            texts.append(f"{value.__module__}.{value.__qualname__} {fields}")
        elif isinstance(value, numba.types.Type):
            inner = [getattr(value, name, None) for name in ("instance_class", "types", "dtype")]
            _describe([[getattr(value, "symbol", str(value)), *inner]], seen, texts)
        elif isinstance(value, ModuleType) or callable(value):
            texts.append(value.__name__)
            if hasattr(value, "_defn"):  # an intrinsic, whose module also has types and operators
                modules = sys.modules[value._defn.__module__], instructions
                unseen = [module for module in modules if module not in seen]
                seen.update(unseen)
                texts += map(_source, unseen)
        else:
            texts.append(repr(value))


def _ingredients(function: Any) -> list[Any]:
    """Return a function's instructions and options, and whatever its names stand for."""
    code = function.__code__
    names = sorted(_names(code))
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    used += [cell.cell_contents for cell in function.__closure__ or ()]
    modules = [vars(value) for value in used if isinstance(value, ModuleType)]
    used += [module[name] for module in modules for name in names if name in module]
    constants = code.co_consts[1:] if function.__doc__ else code.co_consts
    own = code.co_code, code.co_names, constants, function.__defaults__, function.compiled_with
    return [own, used]


def _names(code: CodeType) -> set[str]:
    inner = (_names(value) for value in code.co_consts if isinstance(value, CodeType))
    return set(code.co_names).union(*inner)


@cache
def cache_folder() -> Path:
    """Return numba's cache folder if one is set, else the user's, else a temporary one."""
    folder = Path(vars(numba.config)["CACHE_DIR"] or platformdirs.user_cache_dir("simstudy"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try_writing(folder)
    except OSError:
        return _temporary_folder()
    return folder


def _temporary_folder() -> Path:
    """Return a folder that no other user can write to, since what it holds will be run."""
    with suppress(OSError, AttributeError):  # Windows has no getuid
        folder = Path(tempfile.gettempdir(), f"simstudy-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o22:
            return folder
    return Path(tempfile.mkdtemp(prefix="simstudy-"))
