"""The unit of work: some replications of one cell."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from simstudy.core import BatchFit, Outcome, Span, Truth
from simstudy.design.study import Cell
from simstudy.numerics.comparison import likelihood_ratio

COMPARED = ("loglik", "npar", "trace", "rows_used")  # the measures that a comparison needs


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive replications of one cell, and the models and comparisons that they lack."""

    seed: int
    cell: Cell
    replications: range
    names: tuple[str, ...]
    stored: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # fits to compare with
    deaths: int = 0  # above 0 while it is suspected of killing its worker

    def __len__(self) -> int:
        return len(self.replications)

    def __getitem__(self, part: slice) -> "Block":
        stored = {m: {k: v[part] for k, v in fit.items()} for m, fit in self.stored.items()}
        return replace(self, replications=self.replications[part], stored=stored)

    @property
    def models(self) -> list[str]:
        return [name for name in self.names if name in self.cell.models]

    @property
    def comparisons(self) -> dict[str, tuple[str, str]]:
        return {name: pair for name, pair in self.cell.comparisons.items() if name in self.names}

    @property
    def stamps(self) -> dict[str, str]:
        return {name: stamp for name, stamp in self.cell.units.items() if name in self.names}

    def span(self, truths: Mapping[str, Truth]) -> Span:
        return Span(self.cell.key, self.replications, self.stamps, truths)

    def measures(self, fits: Mapping[str, BatchFit]) -> dict[str, Mapping[str, Any]]:
        """Return what comparisons need of each model's fits, new or stored."""
        blank = dict.fromkeys(COMPARED, np.full(len(self), np.nan))
        new = {name: {**blank, **fit.measures, "status": fit.status} for name, fit in fits.items()}
        return {**new, **self.stored}


def failure(block: Block, message: str) -> Outcome:
    """Record every model of a block as an error."""
    fits = {name: BatchFit.failed(len(block), message) for name in block.models}
    known = block.measures(fits)
    comparisons = {
        name: likelihood_ratio(known[a], known[b]) for name, (a, b) in block.comparisons.items()
    }
    return Outcome([block.span({})], fits, comparisons)
