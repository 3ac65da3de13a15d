"""A fit as a population: its estimates, with the data's own sizes and predictors."""

from typing import Any

import numpy as np

from simstudy.core import Floats, InputError, Ints
from simstudy.engines.mixed.fitting import Fitted
from simstudy.engines.mixed.layout import positions
from simstudy.engines.mixed.settings import ROW
from simstudy.engines.mixed.summary import check_estimated


def _size(sizes: Ints) -> Any:
    return int(sizes[0]) if (sizes == sizes[0]).all() else {"values": sizes.tolist()}


def _levels(fitted: Fitted) -> tuple[dict[str, Ints], bool]:
    """Return the units of each column that groups rows, outermost first, and whether they cross."""
    sample, formula = fitted.sample, fitted.structure.formula
    groupings = [*formula.groupings, *(atom.within for atom in formula.atoms)]
    levels = {}
    for name in dict.fromkeys(name for grouping in groupings for name in grouping):
        smallest = min((grouping for grouping in groupings if name in grouping), key=len)
        levels[name] = sample.units(smallest, sample.rows, sample.kept)[0]
    for name, units in levels.items():  # of two names that only stand together, one is the outer
        alone = sample.units((name,), sample.rows, sample.kept)[0]
        if any(other != name and np.array_equal(units, levels[other]) for other in levels):
            levels[name] = alone
    names = sorted(levels, key=lambda name: levels[name].max())
    inside = [
        _is_constant(levels[a], levels[b]) for k, a in enumerate(names) for b in names[k + 1 :]
    ]
    if any(inside) and not all(inside):
        raise InputError(
            "a population's units are all nested or all crossed, and these are partly both. Use "
            "a function population."
        )
    return {name: levels[name] for name in names}, not all(inside)


def _is_constant(values: Floats | Ints, units: Ints) -> bool:
    one = np.zeros(units.max() + 1)
    one[units] = values
    return bool((one[units] == values).all())


def as_population(fitted: Fitted) -> dict[str, Any]:
    """Return the table of a population with the fit's estimates, sizes and predictors."""
    check_estimated(fitted)
    structure, sample, formula = fitted.structure, fitted.sample, fitted.structure.formula
    if formula.outcome.column is None:
        raise InputError(f"make '{formula.outcome.name}' a column of the data, and fit that.")
    levels, crossed = _levels(fitted)
    if ROW in levels:
        raise InputError(f"'{ROW}' names a population's lowest level. Rename that grouping.")
    # Shuffled, so that a population with fewer units does not get one end of a sorted file.
    stream, top = np.random.default_rng(0), next(iter(levels))
    for name in levels if crossed else [top]:
        levels[name] = stream.permutation(levels[name].max() + 1)[levels[name]]
    order = np.lexsort(list(levels.values())[::-1])
    levels = {name: units[order] for name, units in levels.items()} | {ROW: np.arange(len(order))}
    firsts = {name: np.unique(units, return_index=True)[1] for name, units in levels.items()}
    table: dict[str, Any] = {"engine": "mixed", "syntax": fitted.settings.syntax}
    if crossed:
        sizes = {name: np.array([len(rows)]) for name, rows in firsts.items()}
        cells = np.unique(list(levels.values())[:-1], axis=1).shape[1]
        table |= {
            "crossed": True,
            "filled": cells / np.prod(list(sizes.values())[:-1], dtype=float),
        }
    else:
        firsts = {name: np.sort(rows) for name, rows in firsts.items()}
        sizes, above = {}, np.array([0])
        for name, rows in firsts.items():
            sizes[name], above = np.diff([*np.searchsorted(rows, above), len(rows)]), rows
    table |= {"units": {name: _size(own) for name, own in sizes.items()}, "predictors": {}}
    for name in dict.fromkeys(name for atom in formula.atoms for name in atom.expression.names):
        atoms = [atom for atom in structure.levels if atom.column == name]
        is_text = bool(atoms) and name in sample.batch.arrays.labels
        values = (sample.batch.codes if is_text else sample.batch.numbers)(name)[sample.rows][order]
        level = next(level for level, units in levels.items() if _is_constant(values, units))
        values, key = values[firsts[level]], "observed"
        if len(sizes[level]) > 1 and _is_constant(values, turns := positions(sizes[level])):
            values, key = values[np.unique(turns, return_index=True)[1]], "values"
        listed = [sample.batch.label(name, v) for v in values] if is_text else values.tolist()
        table["predictors"][name] = {"level": level, key: listed}
        if is_text and (order_of := list(structure.levels[atoms[0]])) != sorted(order_of):
            table["predictors"][name]["levels"] = order_of
    for name in table["predictors"].keys() & {*levels, formula.outcome.column}:
        raise InputError(
            f"'{name}' is a predictor, and a grouping or the outcome. Copy the column."
        )
    names = structure.names(False)[: structure.npar]
    return table | {"values": dict(zip(names, fitted.table.est[0].tolist(), strict=False))}
