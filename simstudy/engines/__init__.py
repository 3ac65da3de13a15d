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
# These give no p-value where zero cannot be tested, so an interval does not stand in for one.
WITHHOLD_PVALUES = ("mixed", "dsem")


def get(name: object) -> Engine:
    """Import an engine by its name."""
    if name not in ENGINES:
        raise InputError(f"unknown engine '{name}'. {suggest(str(name), ENGINES)}")
    return cast(Engine, importlib.import_module(f"{__name__}.{name}"))
