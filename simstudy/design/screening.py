"""Refuse a model that cannot be fitted to a population in any of its cells.

The engine's own fits decide, so this serves every engine. One fit that gets as far as a search
clears a model, which is nearly always the first. Fits that fail often, or in some cells, or by not
converging, are findings of a study, and are left to it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from simstudy.core import Batch, Status, rare_collections
from simstudy.core.errors import InputError, located, pass_on_interrupt
from simstudy.design import seeds
from simstudy.design.build import estimators_of, is_isolated, population_of, truths_of
from simstudy.design.study import Cell, Study
from simstudy.numerics.threads import one_thread

UNFITTABLE = (Status.not_identified, Status.error)
DATA_SETS = 1000  # that must all fail; if large, as many as hold ROWS, but at least FEWEST
ROWS = 5_000_000
FEWEST = 10
AT_ONCE = 20


class Trial:
    """One cell, built for trying one of its models."""

    def __init__(self, seed: int, cell: Cell, model: str) -> None:
        cell = replace(cell, models={model: cell.models[model]}, comparisons={})
        self.seed, self.cell = seed, cell
        self.population = population_of(cell)
        models = estimators_of(cell, self.population, self.population.columns or ())
        self.model = models[model]
        self.truth = truths_of(cell, models, self.population)[model]

    def draw(self, replications: range) -> Batch:
        return self.population.draw(seeds.streams(self.seed, self.cell, replications))

    def obstacles(self, replications: range) -> Iterator[str | None]:
        """Yield why each replication cannot be fitted, or None if it can."""
        try:
            fit = self.model.fit(self.draw(replications), self.truth)
        except InputError as error:
            if len(replications) == 1:
                yield str(error)
            else:
                for replication in replications:
                    yield from self.obstacles(range(replication, replication + 1))
        except Exception as error:  # no fault of the design's; the run records it
            pass_on_interrupt(error)
            yield None
        else:
            for r, status in enumerate(fit.status):
                yield fit.message[r] if status in UNFITTABLE else None

    def constants(self) -> list[str]:
        """Return the columns that have one value in the first data set."""
        try:
            batch = self.draw(range(1, 2))
        except InputError:
            return []
        return [name for name in batch.columns if np.ptp(batch.codes(name)) == 0]


def _obstacles(seed: int, cells: list[Cell], model: str) -> Iterator[str | None]:
    """Try the first data set of each cell, and then more of them."""
    for cell in cells:
        yield from Trial(seed, cell, model).obstacles(range(1, 2))
    for cell in cells:
        each = int(np.clip(ROWS // max(cell.rows, 1), FEWEST, DATA_SETS)) // len(cells)
        if each > 1:
            trial, step = Trial(seed, cell, model), AT_ONCE if each > 5 * AT_ONCE else 1
            for first in range(2, each + 1, step):
                yield from trial.obstacles(range(first, min(first + step, each + 1)))


def _check_model(study: Study, cells: list[Cell], model: str) -> None:
    causes: Counter[str] = Counter()
    for cause in _obstacles(study.seed, cells, model):
        if cause is None:
            return
        causes[cause] += 1
    constants = ", ".join(f"'{name}'" for name in Trial(study.seed, cells[-1], model).constants())
    cause = causes.most_common(1)[0][0]
    raise InputError(
        f"models.{model} cannot be fitted to populations.{cells[0].population}: all "
        f"{causes.total():,} data sets that were tried fail. {cause[:1].upper()}{cause[1:]}"
        + f" The population gives all rows the same {constants}."
        * bool(constants)
    )


def check_fittable(study: Study, known: Study | None = None) -> None:
    """Try each model on each population, unless `known` has that pair or it runs users' code."""
    pairs: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for cell in sorted(study.cells, key=lambda cell: cell.rows):
        for model in () if is_isolated(cell) else cell.models:
            pairs[cell.population, model].append(cell)
    cleared = {(c.population, m) for c in (known.cells if known else ()) for m in c.models}
    with one_thread(), rare_collections(), located(f"{study.name}: "):
        for (population, model), cells in pairs.items():
            if (population, model) not in cleared:
                _check_model(study, cells, model)
