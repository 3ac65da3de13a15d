"""Build a cell's population and models. What an engine cannot do is refused here."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

from simstudy import engines
from simstudy.core import Batch, Estimator, Population, Streams, Truth, rare_collections
from simstudy.core.errors import InputError, describe, located, pass_on_interrupt
from simstudy.design import seeds
from simstudy.design.resolve import in_cell
from simstudy.design.study import Cell, Spec, Study
from simstudy.resampling.models import estimator_of


def _at(place: str, cell: Cell) -> AbstractContextManager[None]:
    levels = cell.factors if place.startswith("populations") else cell.levels
    return located(f"{place}{in_cell(levels)}: ")


def is_isolated(cell: Cell) -> bool:
    """Say whether the cell runs code that may crash or hang its process."""
    return any(
        engines.get(spec.engine).CAPABILITIES.isolated
        for spec in (cell.spec, *cell.models.values())
    )


def population_of(cell: Cell) -> Population:
    with _at(f"populations.{cell.population}", cell):
        return engines.get(cell.spec.engine).population(cell.spec.live)


def columns_of(seed: int, cell: Cell, population: Population) -> tuple[str, ...]:
    """Return a population's columns, drawing its first data set if only that can tell."""
    if population.columns is not None:
        return population.columns
    try:
        return population.draw(seeds.streams(seed, cell, range(1, 2))).columns
    except Exception as error:
        pass_on_interrupt(error)
        raise InputError(
            f"drawing the first data set of {cell} failed. {describe(error)}"
        ) from None


def check_by_drawing(study: Study) -> None:
    """Check built-in models against the columns of users' populations, once for each population."""
    for cell in {cell.population: cell for cell in reversed(study.cells)}.values():
        if not all(engines.get(spec.engine).CAPABILITIES.isolated for spec in cell.models.values()):
            population = population_of(cell)
            estimators_of(cell, population, columns_of(study.seed, cell, population))


_estimators: dict[tuple[Any, ...], Estimator] = {}  # which the cells of a grid mostly share


def _estimator(spec: Spec, population: Population, columns: tuple[str, ...]) -> Estimator:
    engine = engines.get(spec.engine)
    settings = engine.CAPABILITIES.adapted(spec.live, population)
    # A user's code may keep state, and columns that are no plain names hold a population's levels.
    if engine.CAPABILITIES.isolated or type(columns) is not tuple:
        return estimator_of(engine, settings, columns)
    key = spec.stamp, repr(settings), columns
    if key not in _estimators:
        if len(_estimators) >= 64:
            _estimators.clear()
        _estimators[key] = estimator_of(engine, settings, columns)
    return _estimators[key]


def estimators_of(
    cell: Cell, population: Population, columns: tuple[str, ...]
) -> dict[str, Estimator]:
    """Return the cell's models for its population's data, and check its comparisons."""
    estimators = {}
    for name, spec in cell.models.items():
        with _at(f"models.{name}", cell):
            estimators[name] = _estimator(spec, population, columns).for_population(population)
    for name, (restricted, general) in cell.comparisons.items():
        with _at(f"comparisons.{name}", cell):
            estimators[restricted].check_nested_in(estimators[general], _some_data_sets(population))
    return estimators


def _some_data_sets(population: Population) -> Iterator[Batch]:
    """Draw data sets that belong to no replication. A draw that fails is the run's to report."""
    for seed in range(15):
        with suppress(Exception):
            yield population.draw(Streams.numbered(seed))


def truths_of(
    cell: Cell, estimators: dict[str, Estimator], population: Population
) -> dict[str, Truth]:
    truths = {}
    for name, model in estimators.items():
        with _at(f"models.{name}", cell):
            truths[name] = model.truth(population)
    return truths


@rare_collections()
def validated(study: Study, known: Study | None = None) -> Study:
    """Build every cell that is not already in `known`, and record what its population says."""
    cells, checked = [], set()
    for cell in study.cells:
        old = known.by_key.get(cell.key) if known else None
        if old and (old.models, old.comparisons) == (cell.models, cell.comparisons):
            cells.append(replace(cell, facts=old.facts, rows=old.rows))
            continue
        with located(f"{study.name}: "):
            population = population_of(cell)
            models = population.columns, *cell.units.values()
            if population.columns is not None and models not in checked:
                estimators_of(cell, population, population.columns)
                checked.add(models)
        said = {name: getattr(population, name) for name in ("facts", "rows", "distribution")}
        cells.append(replace(cell, **said))
    return replace(study, cells=cells)
