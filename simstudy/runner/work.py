"""What a worker does: draw a block's data sets, fit each model, and compare the fits."""

import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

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
    keep_freed_memory,
    pass_on_interrupt,
    rare_collections,
)
from simstudy.design import seeds
from simstudy.design.build import estimators_of, is_isolated, population_of, truths_of
from simstudy.design.study import Cell
from simstudy.numerics.comparison import likelihood_ratio
from simstudy.numerics.threads import one_thread
from simstudy.resampling.models import compare_models, compares_by_data

BATCH_BYTES = 64_000_000
BATCH_SECONDS = 0.5
TASK_SECONDS = 2.0  # after which a worker hands back what it has not begun
COMPARED = ("loglik", "npar", "trace", "rows_used")  # the measures that a comparison needs

# Thread limits, warning filters and timers belong to the whole process.
_ONE_AT_A_TIME = threading.Lock()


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


class Finished(NamedTuple):
    outcomes: list[Outcome]
    left: list[Block]
    seconds: float


class Workshop:
    """A cell's population and models, built once, and how many data sets to take at a time."""

    def __init__(self, cell: Cell) -> None:
        self.cell, self.population = cell, population_of(cell)
        self._built: dict[tuple[str, ...], tuple[dict[str, Estimator], dict[str, Truth]]] = {}
        self.batch_size = (
            1
            if is_isolated(cell) or cell.resamples()
            else self._fitting_in_memory(self.population.rows, self.population.columns or ())
        )

    def models(self, columns: tuple[str, ...]) -> tuple[dict[str, Estimator], dict[str, Truth]]:
        if columns not in self._built:
            estimators = estimators_of(self.cell, self.population, columns)
            truths = truths_of(self.cell, estimators, self.population)
            for name, (restricted, general) in self.cell.comparisons.items():
                own = truths[restricted]
                null = estimators[restricted].null_beside(estimators[general], self.population, own)
                truths[name] = _compared_truth(replace(own, null_true=null), truths[general])
            self._built[columns] = estimators, truths
        return self._built[columns]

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

    def fit(self, block: Block, name: str, batch: Batch) -> BatchFit:
        estimators, truths = self.models(batch.columns)
        fit = _for_storing(estimators[name].fit(batch, truths[name]), batch)
        if not any(name in pair for pair in block.comparisons.values()):
            batch.forget(estimators[name].plain)  # what it kept for a comparison
        return fit

    def compare(
        self, block: Block, fits: Mapping[str, BatchFit], batch: Batch | None
    ) -> dict[str, Comparison]:
        estimators, truths = self.models(batch.columns if batch else self.population.columns or ())
        known = _measures(block, fits)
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
                fits[name] = self.fit(block, name, batch)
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
        comparisons = self.compare(block, fits, batch)
        if batch and 2 * len(block) > self.batch_size:
            in_time = int(len(block) * BATCH_SECONDS / (time.perf_counter() - started))
            in_memory = self._fitting_in_memory(batch.weight, batch.columns)
            self.batch_size = max(1, min(8 * len(block), in_time, in_memory))
        return [Outcome(self.cell.key, block.replications, block.stamps, fits, comparisons, truths)]

    def _in_halves(self, block: Block) -> list[Outcome]:
        return self.run(block[: len(block) // 2]) + self.run(block[len(block) // 2 :])


def run_together(members: list[tuple[Workshop, Block]]) -> list[Outcome]:
    """Fit blocks with one `batch_key` as one batch. If anything fails, they are done one by one."""
    (first, block), ends = members[0], np.cumsum([len(own) for _, own in members]).tolist()
    columns = first.population.columns or ()
    if len(members) == 1:
        return first.run(block)
    try:
        batch = Batch.joined([workshop.draw(own) for workshop, own in members])
        fits = {name: first.fit(block, name, batch) for name in block.models}
        comparisons = first.compare(replace(block, replications=range(ends[-1])), fits, batch)
    except Exception as error:
        pass_on_interrupt(error)
        return [outcome for workshop, own in members for outcome in workshop.run(own)]
    outcomes = []
    for (workshop, own), end in zip(members, ends, strict=True):
        part = slice(end - len(own), end)
        fitted = {name: fit.part(part) for name, fit in fits.items()}
        compared = {name: found.part(part) for name, found in comparisons.items()}
        truths = workshop.models(columns)[1]
        outcomes.append(
            Outcome(own.cell.key, own.replications, own.stamps, fitted, compared, truths)
        )
    return outcomes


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


def _measures(block: Block, fits: Mapping[str, BatchFit]) -> dict[str, Mapping[str, Any]]:
    """Return what comparisons need of each model's fits, new or stored."""
    blank = dict.fromkeys(COMPARED, np.full(len(block), np.nan))
    new = {name: {**blank, **fit.measures, "status": fit.status} for name, fit in fits.items()}
    return {**new, **block.stored}


def failure(block: Block, message: str) -> Outcome:
    """Record every model of a block as an error."""
    fits = {name: BatchFit.failed(len(block), message) for name in block.models}
    known = _measures(block, fits)
    comparisons = {
        name: likelihood_ratio(known[a], known[b]) for name, (a, b) in block.comparisons.items()
    }
    return Outcome(block.cell.key, block.replications, block.stamps, fits, comparisons, {})


_workshops: OrderedDict[tuple[Any, ...], Workshop] = OrderedDict()


def workshop_of(cell: Cell) -> Workshop:
    key = cell.key, cell.spec.stamp, *cell.units.items()
    _workshops[key] = _workshops.pop(key) if key in _workshops else Workshop(cell)
    if len(_workshops) > 8:
        _workshops.popitem(last=False)
    return _workshops[key]


def perform(blocks: Iterable[Block]) -> Finished:
    """Work through blocks for up to TASK_SECONDS, but at least through one batch."""
    keep_freed_memory()
    with _ONE_AT_A_TIME, one_thread(), rare_collections():
        started, left = time.perf_counter(), deque(blocks)
        outcomes: list[Outcome] = []
        waiting: dict[Hashable, list[tuple[Workshop, Block]]] = {}  # for others to share a batch
        while left and not ((outcomes or waiting) and time.perf_counter() - started > TASK_SECONDS):
            block = left.popleft()
            workshop = workshop_of(block.cell)
            if (batches := math.ceil(len(block) / workshop.batch_size)) > 1:
                size = math.ceil(len(block) / batches)
                left.appendleft(block[size:])
                block = block[:size]
            if (key := workshop.batch_key(block)) is None:
                outcomes += workshop.run(block)
                continue
            waiting.setdefault(key, []).append((workshop, block))
            if sum(len(own) / shop.batch_size for shop, own in waiting[key]) >= 1:
                outcomes += run_together(waiting.pop(key))
        for members in waiting.values():
            outcomes += run_together(members)
        return Finished(outcomes, list(left), time.perf_counter() - started)
