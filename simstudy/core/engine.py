"""What an engine provides, and what it is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from simstudy.core.estimator import Estimator
from simstudy.core.population import Population

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Code:
    """A user's function among the settings. Seeds go by its name, and resuming by its digest."""

    name: str
    digest: str
    payload: bytes = field(repr=False)  # the pickled function


@dataclass(frozen=True)
class Origin:
    """Where the files that a design names are, and what has been loaded while reading it."""

    folder: Path
    loaded: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SharePlot:
    """An engine's own figure: the mean estimates of parameters named `prefix(part)`, stacked."""

    prefix: str
    label: str  # of the axis
    title: str


@dataclass(frozen=True)
class Capabilities:
    """What the layers above must know of an engine without building a model."""

    has_paths: bool = False  # it describes models in lavaan's syntax, which a diagram can show
    isolated: bool = False  # it runs code that may crash or hang its process
    # Whether a model with these settings gives no p-value where zero cannot be tested, so that an
    # interval does not stand in for one.
    withholds_pvalues: Callable[[Settings], bool] = lambda _: False
    # A model's settings, with what only a population can tell, before the model is built.
    adapted: Callable[[Settings, Population], Settings] = lambda model, _: model
    passes_settings: bool = False  # on to a user's code, so that those of resampling are its own
    plots: Mapping[str, SharePlot] = field(default_factory=dict)  # its own figures, by name
    # Tiny calls of its dearest kernels, by name, which idle cores make on a machine's first run.
    rehearsals: Mapping[str, Callable[[], None]] = field(default_factory=dict)


class Engine(Protocol):
    """One family of models. An engine is a module with these names."""

    REVISION: int  # raised whenever its draws or answers change
    CAPABILITIES: Capabilities
    POPULATION_DEFAULTS: Settings  # for messages
    MODEL_DEFAULTS: Settings

    def population_keys(self, table: Settings, offered: set[str], origin: Origin) -> set[str]:
        """Return the settings of this population, which may depend on the grid's keys."""

    def population_settings(self, table: Settings, origin: Origin) -> dict[str, Any]:
        """Validate a population's table; return it without defaults."""

    def model_settings(self, table: Settings, origin: Origin) -> dict[str, Any]:
        """Validate a model's table, and return it with defaults left out."""

    def model_table(self, model: Any) -> dict[str, Any]:
        """Return the settings that the first argument of `simstudy.fit` stands for."""

    def population(self, settings: Settings) -> Population: ...

    def estimator(self, settings: Settings, columns: tuple[str, ...]) -> Estimator: ...
