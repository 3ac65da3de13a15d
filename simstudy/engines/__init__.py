"""The registry of engines. An engine is a folder here whose module satisfies `core.Engine`."""

import importlib
from collections.abc import Callable
from typing import cast

from simstudy.core import Engine, InputError, Settings, suggest

DEFAULT = "sem"
ENGINES = (
    "sem",
    "mixed",
    "statespace",
    "dsem",
    "function",
)
# Their capability of this name. It stands here so that a summary need not import their kernels.
WITHHOLDS_PVALUES: dict[str, Callable[[Settings], bool]] = {
    "sem": lambda model: model.get("estimator") == "Bayes",
    "mixed": lambda _: True,
    "dsem": lambda _: True,
}


def get(name: object) -> Engine:
    """Import an engine by its name."""
    if name not in ENGINES:
        raise InputError(f"unknown engine '{name}'. {suggest(str(name), ENGINES)}")
    return cast(Engine, importlib.import_module(f"{__name__}.{name}"))
