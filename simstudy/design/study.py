"""A resolved design: plain records that say everything its results depend on."""

import hashlib
import json
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from simstudy import engines
from simstudy.core import Code, Settings
from simstudy.resampling.settings import refits

Label = bool | int | float | str  # one level of a factor, as tables show it


def canonical(value: Any) -> Any:
    """Return plain JSON values with one spelling for each number. A function goes by its name."""
    if isinstance(value, Mapping):
        return {key: canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and "\n" in value:
        return "\n".join(filter(None, value.splitlines()))
    return value.name if isinstance(value, Code) else value


def spelled(level: object) -> str:
    """Return a level or a name as tables and figures show it, on one line."""
    if isinstance(level, bool | np.bool_):
        return str(level).lower()
    text = str(level).removesuffix(".0") if isinstance(level, float) else str(level)
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Spec:
    """One population or model, with its defaults left out."""

    engine: str
    revision: int
    settings: Settings  # canonical
    code: str = ""  # the digest of a user's function
    live: Settings = field(default_factory=dict, compare=False)  # for the engine; never stored
    # The engine's capability for a model. It is stored, so that a summary need load no kernels.
    withholds_pvalues: bool = field(default=False, compare=False)

    @cached_property
    def stamp(self) -> str:
        """Changes with anything that changes the results."""
        return digest(self.engine, self.revision, self.settings, self.code)[:16]

    @cached_property
    def refits(self) -> tuple[int, int]:
        """A model's resamples of each data set: for itself, and for each test against another."""
        if self.settings.keys().isdisjoint(("intervals", "bootstrap_test")):
            return 0, 0
        return refits(engines.get(self.engine), self.settings)


@dataclass(frozen=True)
class Cell:
    """One population under one combination of factor levels, and what is fitted to it."""

    key: int  # in the `cell` column; below 2^53, so that R and JSON hold it exactly
    population: str
    factors: Mapping[str, Label]  # without those that do not touch this cell
    spec: Spec
    models: Mapping[str, Spec]
    comparisons: Mapping[str, tuple[str, str]]  # the restricted model, then the general one
    replications: int
    facts: Settings = field(default_factory=dict)  # from the population, once it is built
    rows: float = 0.0
    distribution: Any = None  # never stored

    @property
    def levels(self) -> dict[str, Label]:
        return {"population": self.population, **self.factors}

    @cached_property
    def units(self) -> dict[str, str]:
        """The stamp of each model and comparison: what a stored replication must match."""
        stamps = {name: spec.stamp for name, spec in self.models.items()}
        return stamps | {n: stamps[a][:8] + stamps[b][:8] for n, (a, b) in self.comparisons.items()}

    def resamples(self, names: Container[str] | None = None) -> int:
        """Return how many a replication takes, for all or some models and comparisons."""
        counts = {name: spec.refits[0] for name, spec in self.models.items()}
        for name, (restricted, general) in self.comparisons.items():
            counts[name] = self.models[restricted].refits[1] or self.models[general].refits[1]
        return sum(n for name, n in counts.items() if names is None or name in names)

    def __str__(self) -> str:
        levels = ", ".join(f"{name} = {level}" for name, level in self.factors.items())
        return f"population {self.population}" + (f" with {levels}" if levels else "")


@dataclass(frozen=True)
class Study:
    name: str  # the design file, for messages
    seed: int
    factors: Mapping[str, list[Label]]  # each factor's levels, in the design's order
    cells: list[Cell]
    # The designs that these cells came from, newest last: each as written, with its folder.
    sources: list[dict[str, Any]]
    shards: int | None = None  # the N of the latest --shard I/N

    def with_counts(self, counts: Mapping[int, int]) -> "Study":
        """Raise the replications of some cells, given by key. None is lowered."""
        cells = [
            replace(cell, replications=max(cell.replications, counts.get(cell.key, 0)))
            for cell in self.cells
        ]
        return replace(self, cells=cells)

    @property
    def model_engines(self) -> set[str]:
        return {spec.engine for cell in self.cells for spec in cell.models.values()}

    @property
    def labels(self) -> dict[str, str]:
        """What tables and figures show for a name, or for "factor=level"."""
        return {k: v for own in self.sources for k, v in own["design"].get("labels", {}).items()}

    @cached_property
    def by_key(self) -> dict[int, Cell]:
        return {cell.key: cell for cell in self.cells}

    @cached_property
    def names(self) -> list[str]:
        """The models, and then the comparisons."""
        models = dict.fromkeys(name for cell in self.cells for name in cell.models)
        return [*models, *dict.fromkeys(name for cell in self.cells for name in cell.comparisons)]
