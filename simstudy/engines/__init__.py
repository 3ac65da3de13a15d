"""The registry of engines. An engine is a folder here whose module satisfies `core.Engine`."""

import importlib
from typing import cast

from simstudy.core import Engine, InputError, suggest

DEFAULT = "sem"
ENGINES = (
    "sem",
    "mixed",
    "statespace",
    "dsem",
    "function",
)


def get(name: object) -> Engine:
    """Import an engine by its name."""
    if name not in ENGINES:
        raise InputError(f"unknown engine '{name}'. {suggest(str(name), ENGINES)}")
    return cast(Engine, importlib.import_module(f"{__name__}.{name}"))
