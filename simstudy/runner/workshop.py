"""Draw a block's data sets, fit each model, and compare the fits."""

import math
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial

from simstudy.core import (
    Batch,
    BatchFit,
    Compared,
    Comparison,
    Estimator,
    InputError,
    Outcome,
    Truth,
    Unrepeatable,
    describe,
    pass_on_interrupt,
)
from simstudy.design import seeds
from simstudy.design.build import estimators_of, is_isolated, population_of, truths_of
from simstudy.design.study import Cell
from simstudy.resampling.models import compare_models, compares_by_data
from simstudy.runner.block import Block, failure

BATCH_BYTES = 64_000_000
BATCH_SECONDS = 0.5


class Workshop:
    """A cell's population and models, built once, and how many data sets to take at a time."""

    def __init__(self, cell: Cell) -> None:
        self.cell, self.population = cell, population_of(cell)
        self._built: dict[tuple[str, ...], tuple[dict[str, Estimator], dict[str, Truth]]] = {}
        self._estimators = cache(partial(estimators_of, cell, self.population))
        self._found: dict[str, Truth] = {}  # ahead, with those of other cells

    @cached_property
    def batch_size(self) -> int:
        if is_isolated(self.cell) or self.cell.resamples():
            return 1
        return self._fitting_in_memory(self.population.rows, self.population.columns or ())

    def models(self, columns: tuple[str, ...]) -> tuple[dict[str, Estimator], dict[str, Truth]]:
        if columns not in self._built:
            estimators = self._estimators(columns)
            left = {name: own for name, own in estimators.items() if name not in self._found}
            truths = self._found | truths_of(self.cell, left, self.population)
            for name, (restricted, general) in self.cell.comparisons.items():
                own = truths[restricted]
                null = estimators[restricted].null_beside(estimators[general], self.population, own)
                truths[name] = _compared_truth(replace(own, null_true=null), truths[general])
            self._built[columns] = estimators, truths
        return self._built[columns]

    @staticmethod
    def find_truths(workshops: Iterable["Workshop"], deadline: float = math.inf) -> None:
        """Give each model all its populations at once, until `time.perf_counter` is at `deadline`.

        A fault is left for its own cell to name.
        """
        users: dict[tuple[str, Estimator], list[Workshop]] = defaultdict(list)
        for workshop in workshops:
            if workshop.population.columns and not workshop._built:
                for named in workshop._estimators(workshop.population.columns).items():
                    users[named].append(workshop)
        for (name, model), own in users.items():
            with suppress(InputError):
                truths = model.truths([workshop.population for workshop in own])
                for workshop, truth in zip(own, truths, strict=False):
                    workshop._found[name] = truth
                    if time.perf_counter() > deadline:
                        return

    def _fitting_in_memory(self, rows: float, columns: tuple[str, ...]) -> int:
        needs = max(model.footprint(rows) for model in self.models(columns)[0].values())
        return max(1, int(BATCH_BYTES // (8 * rows * (len(columns) + 1) + needs + 5000)))

    def draw(self, block: Block) -> Batch:
        return self.population.draw(seeds.streams(block.seed, self.cell, block.replications))

    def batch_key(self, block: Block) -> Hashable | None:
        """Return what is equal for small blocks of several cells that can share a batch."""
        columns = self.population.columns
        if columns is None or block.stored or 2 * len(block) > self.batch_size:
            return None
        models, truths = self.models(columns)
        keys = [own.batch_key(self.population, truths[name]) for name, own in models.items()]
        if None in keys:
            return None
        return block.names, *models.items(), *block.comparisons.items(), *keys

    def fit(self, block: Block, name: str, batch: Batch, truth: Truth) -> BatchFit:
        model = self._estimators(batch.columns)[name]
        fit = _for_storing(model.fit(batch, truth), batch)
        if not any(name in pair for pair in block.comparisons.values()):
            model.plain.forget(batch)
        return fit

    def compare(
        self,
        block: Block,
        fits: Mapping[str, BatchFit],
        batch: Batch | None,
        truths: Mapping[str, Truth],
    ) -> dict[str, Comparison]:
        estimators = self._estimators(batch.columns if batch else self.population.columns or ())
        known = block.measures(fits)
        return {
            name: compare_models(
                *(Compared(estimators[m], known[m], batch, truths[m]) for m in pair)
            )
            for name, pair in block.comparisons.items()
        }

    def run(self, block: Block) -> list[Outcome]:
        """Work through a block. What fails is halved until the failure is one replication's."""
        started, columns = time.perf_counter(), self.population.columns
        batch = None
        if block.models or columns is None or _needs_data(block, self.models(columns)[0]):
            try:
                batch = self.draw(block)
            except Unrepeatable:
                raise
            except Exception as error:
                pass_on_interrupt(error)
                if len(block) > 1:
                    return self._in_halves(block)
                return [failure(block, f"Drawing the data failed. {describe(error)}")]
        truths = self.models(batch.columns if batch else columns or ())[1]
        fits = {}
        for name in block.models:
            assert batch is not None
            try:
                fits[name] = self.fit(block, name, batch, truths[name])
            except Unrepeatable:
                raise
            except Exception as error:
                pass_on_interrupt(error)
                if len(block) > 1:
                    return self._in_halves(block)
                if isinstance(error, MemoryError):  # says nothing about the replication
                    raise InputError(
                        f"{self.cell} does not fit in memory. Use fewer workers."
                    ) from None
                fits[name] = BatchFit.failed(1, describe(error))
        comparisons = self.compare(block, fits, batch, truths)
        if batch and 2 * len(block) > self.batch_size:
            in_time = int(len(block) * BATCH_SECONDS / (time.perf_counter() - started))
            in_memory = self._fitting_in_memory(batch.weight, batch.columns)
            self.batch_size = max(1, min(8 * len(block), in_time, in_memory))
        return [Outcome([block.span(truths)], fits, comparisons)]

    def _in_halves(self, block: Block) -> list[Outcome]:
        return self.run(block[: len(block) // 2]) + self.run(block[len(block) // 2 :])


def _needs_data(block: Block, models: Mapping[str, Estimator]) -> bool:
    """Say whether any comparison of stored fits needs more than their measures."""
    return any(
        compares_by_data(Compared(models[a], block.stored[a]), Compared(models[b], block.stored[b]))
        for a, b in block.comparisons.values()
    )


def _compared_truth(restricted: Truth, general: Truth) -> Truth:
    """The null is true if the restricted model is, and false if only the general one is."""
    false = restricted.null_true is False and general.null_true
    null_true = True if restricted.null_true else False if false else None
    return Truth({}, null_true, restricted.nonregular or general.nonregular)


def _for_storing(fit: BatchFit, batch: Batch) -> BatchFit:
    """Add the warnings of drawing, and let go of the working arrays."""
    warnings = fit.warnings
    if batch.warnings:
        for code, text in enumerate(batch.warnings.labels):
            warnings = warnings.add(batch.warnings.codes == code, text)
    return replace(fit, warnings=warnings, covariance=None)
