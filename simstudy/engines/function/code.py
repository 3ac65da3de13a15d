"""Load a user's function, and freeze it with everything of the user's that it refers to."""

import contextlib
import csv
import dis
import functools
import hashlib
import inspect
import io
import random
import runpy
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import joblib
import numpy as np

from simstudy.core import Code, InputError, Origin, describe, suggest

INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
EXPECTED = 'function must be "file.py:name", or in Python the function itself.'
GENERATORS = np.random.Generator, np.random.RandomState, random.Random

_imported: set[str] = set()  # the modules that were found beside users' files


def code_of(given: Any, origin: Origin) -> tuple[Code, inspect.Signature]:
    """Return the function that a `function` setting names, frozen, and its signature."""
    key = given if isinstance(given, str) else id(given)
    if key not in origin.loaded:
        function = _from_file(given, origin) if isinstance(given, str) else given
        if not callable(function):
            raise InputError(EXPECTED)
        origin.loaded[key] = _frozen(function), inspect.signature(function)
    return origin.loaded[key]


@functools.lru_cache(maxsize=64)
def thaw(code: Code) -> Callable[..., Any]:
    return cloudpickle.loads(code.payload)


def _from_file(reference: str, origin: Origin) -> Any:
    file, _, name = reference.rpartition(":")
    path = origin.folder / file
    if not file:
        raise InputError(EXPECTED)
    if not path.is_file():
        raise InputError(f"there is no file {path}. Give its path from the design's folder.")
    if path not in origin.loaded:
        if not any(isinstance(key, Path) for key in origin.loaded):
            while _imported:  # an earlier design's modules may be stale, or another's namesakes
                sys.modules.pop(_imported.pop(), None)
        try:
            origin.loaded[path] = _run_file(path)
        except (Exception, SystemExit) as error:
            raise InputError(f"{path} could not be loaded. {describe(error)}") from None
    found = origin.loaded[path]
    if name not in found:
        functions = [key for key, value in found.items() if isinstance(value, FunctionType)]
        raise InputError(f"{path} has no function '{name}'. {suggest(name, functions)}")
    return found[name]


def _run_file(path: Path) -> dict[str, Any]:
    """Run a file as Python would, with the modules beside it first on the path."""
    before, folder = set(sys.modules), str(path.parent)
    sys.path.insert(0, folder)
    try:
        return runpy.run_path(str(path), run_name="simstudy_user_code")
    finally:
        sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)  # for imports inside its functions
        for name in set(sys.modules) - before:
            file = getattr(sys.modules[name], "__file__", None) or ""
            if file.startswith(folder) and _is_users_file(name, file):
                _imported.add(name)


def _is_users_file(module: str, file: str) -> bool:
    # A cluster's environment modules put their site-packages on PYTHONPATH.
    installed = file.startswith(INSTALLED) or "site-packages" in Path(file).parts
    if not file or installed or module.partition(".")[0] == "simstudy":
        return False
    path = Path(file)
    depth = module.count(".") + (path.stem == "__init__")
    folder = path.parents[min(depth, len(path.parents) - 1)]
    return path.relative_to(folder).as_posix() not in _installed_in(folder)


@functools.lru_cache(maxsize=64)
def _installed_in(folder: Path) -> frozenset[str]:
    """Return the files that an installer has put in a folder, as `pip install --target` does."""
    records = (record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return frozenset(row[0] for text in records for row in csv.reader(text.splitlines()) if row)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Send a cached function by value too. It would otherwise be looked up by its name."""
        if isinstance(value, functools._lru_cache_wrapper):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _frozen(function: Callable[..., Any]) -> Code:
    """Pickle by value what is the user's, so that workers run the very code that was digested."""
    walk = _Walk()
    digest = hashlib.sha256("\n".join(walk.parts(function)).encode()).hexdigest()[:16]
    modules = [
        m for m in walk.modules if m.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(payload := io.BytesIO()).dump(function)
    except Exception as error:
        raise InputError(
            f"the function cannot be sent to a worker ({describe(error)}). Open files and "
            "connections inside it, not beside it."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return Code(getattr(function, "__name__", type(function).__name__), digest, payload.getvalue())


class _Walk:
    """Spells out a function's instructions and what they refer to, down to installed packages."""

    def __init__(self) -> None:
        self.seen: dict[int, Any] = {}
        self.modules: set[ModuleType] = set()
        self.imports: set[str] = set()

    def _is_users(self, name: str | None) -> bool:
        module = sys.modules.get(name or "")
        if module is None or name == "__main__":
            return True
        file = getattr(module, "__file__", None) or ""
        if not _is_users_file(module.__name__, file):
            return False
        if not module.__package__ and Path(file).suffix == ".py":
            self.modules.add(module)
        return True

    def _imported_by(self, code: CodeType) -> Iterator[CodeType]:
        """Yield the code of the user's modules that `code` imports, without running them."""
        imports = (op.argval for op in dis.get_instructions(code) if op.opname == "IMPORT_NAME")
        for name in sorted({name.partition(".")[0] for name in imports if name} - self.imports):
            self.imports.add(name)
            spec = PathFinder.find_spec(name)
            if spec and spec.origin and _is_users_file(name, spec.origin):
                path = Path(spec.origin)
                for file in (
                    sorted(path.parent.rglob("*.py")) if path.stem == "__init__" else [path]
                ):
                    with contextlib.suppress(SyntaxError, ValueError):  # the call will report it
                        yield compile(file.read_bytes(), file.name, "exec")

    def parts(self, value: Any) -> Iterator[str]:
        if value is None or isinstance(value, str | bytes | int | float):
            yield repr(value)
        elif isinstance(value, set | frozenset):
            yield from sorted("".join(self.parts(item)) for item in value)
        elif id(value) not in self.seen:
            self.seen[id(value)] = value
            yield type(value).__name__
            for inner in self._inside(value):
                yield from self.parts(inner)

    def _inside(self, value: Any) -> list[Any]:
        if isinstance(getattr(value, "__self__", value) if callable(value) else value, GENERATORS):
            raise InputError(
                "the function uses a random generator from outside it, which each worker would "
                "replay from the same state. Take random numbers from its parameter `rng`."
            )
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, dict):
            return [part for pair in value.items() for part in pair]
        if isinstance(value, CodeType):
            named = *value.co_names, *value.co_varnames, *value.co_consts
            return [value.co_code, value.co_exceptiontable, *named, *self._imported_by(value)]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, classmethod | staticmethod):
            return [value.__func__]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, ModuleType):
            return [value.__name__, *(_public(value) if self._is_users(value.__name__) else ())]
        if isinstance(value, FunctionType) and self._is_users(value.__module__):
            used = sorted(_global_names(value.__code__) & value.__globals__.keys())
            cells = inspect.getclosurevars(value).nonlocals
            held = [value.__code__, value.__defaults__, value.__kwdefaults__, cells]
            return [*held, *(value.__globals__[name] for name in used)]
        if isinstance(value, type):
            own = [*value.__bases__, *_public(value)] if self._is_users(value.__module__) else []
            return [value.__qualname__, *own]
        if callable(value) and hasattr(value, "__wrapped__"):  # cached, or compiled by numba
            return [value.__wrapped__]
        if isinstance(value, FunctionType):
            return [value.__module__, value.__qualname__]
        if self._is_users(type(value).__module__):
            return [type(value), getattr(value, "__dict__", None)]
        try:
            return [joblib.hash(value)]
        except Exception:  # it holds no data that could be compared, as with a lock
            return []


def _public(namespace: Any) -> list[Any]:
    members = vars(namespace).items()
    return [(k, v) for k, v in members if not k.startswith("__") or isinstance(v, FunctionType)]


def _global_names(code: CodeType) -> set[str]:
    names = {
        op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    return names.union(*(_global_names(c) for c in code.co_consts if isinstance(c, CodeType)))
