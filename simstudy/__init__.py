"""Monte Carlo studies of multilevel models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simstudy.api.checking import check as check
    from simstudy.api.examples import example as example
    from simstudy.api.examples import examples as examples
    from simstudy.api.fitting import Fit as Fit
    from simstudy.api.fitting import compare as compare
    from simstudy.api.fitting import fit as fit
    from simstudy.api.plan import Plan as Plan
    from simstudy.api.planning import power as power
    from simstudy.api.progress import status as status
    from simstudy.api.results import Results as Results
    from simstudy.api.results import load as load
    from simstudy.api.running import merge as merge
    from simstudy.api.running import run as run
    from simstudy.api.running import submit as submit
    from simstudy.core import InputError as InputError
    from simstudy.reading.files import read_data as read_data
    from simstudy.summary.printing.formats import table as table
    from simstudy.summary.tabular import differences as differences
    from simstudy.summary.tabular import performance as performance

__version__ = "0.3.0"

# Each name is imported on first use, so that workers and `--help` start quickly.
_NAMES = {
    "api.checking": ["check"],
    "api.examples": ["example", "examples"],
    "api.fitting": ["Fit", "compare", "fit"],
    "api.plan": ["Plan"],
    "api.planning": ["power"],
    "api.progress": ["status"],
    "api.results": ["Results", "load"],
    "api.running": ["merge", "run", "submit"],
    "core": ["InputError"],
    "reading.files": ["read_data"],
    "summary.printing.formats": ["table"],
    "summary.tabular": ["differences", "performance"],
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'simstudy' has no attribute '{name}'")
    return getattr(importlib.import_module(f"simstudy.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
