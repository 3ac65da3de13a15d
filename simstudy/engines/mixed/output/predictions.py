"""Predictions and marginal means from a single fit's fixed effects, with their intervals."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core import Batch, Columns, Floats, check_columns
from simstudy.core.batch import label_text
from simstudy.core.errors import InputError, check_known, suggest
from simstudy.engines.mixed.inference.fitted import Fitted
from simstudy.engines.mixed.output.tables import check_estimated
from simstudy.models.formula.columns import Column
from simstudy.models.formula.design import Design
from simstudy.models.formula.parser import Atom

MAX_GRID = 100_000
Names = str | Sequence[str]


def _atoms(fitted: Fitted) -> list[Atom]:
    return list(dict.fromkeys(atom for column in fitted.structure.fixed for atom, _ in column))


def _codes(fitted: Fitted, name: str, values: Sequence[Any]) -> Floats:
    """Return values of a column as the fitted data hold them."""

    labels = fitted.sample.batch.arrays.labels.get(name)
    known = {} if labels is None else {label_text(own): code for code, own in enumerate(labels)}
    codes = np.full(len(values), np.nan)
    for row in np.flatnonzero(pd.notna(list(values))).tolist():
        try:
            codes[row] = float(values[row]) if labels is None else known[label_text(values[row])]
        except (KeyError, TypeError, ValueError):
            hint = suggest(str(values[row]), known, "" if known else "Give it numbers.")
            raise InputError(f"the fitted data have no {name} = {values[row]!r}. {hint}") from None
    return codes


def _appended(fitted: Fitted, new: Mapping[str, Floats], count: int) -> Design:
    """Put new rows after the fitted data, which alone decide centring, scaling and polynomials."""
    batch = fitted.sample.batch
    rows = int(batch.lengths[0])
    values = np.full((len(batch.columns), rows + count), np.nan)
    values[:, :rows] = batch.arrays.values
    for name, codes in new.items():
        values[batch.columns.index(name), rows:] = codes
    design = Design(
        Batch(batch.columns, Columns(values, np.array([0, rows + count]), batch.arrays.labels))
    )
    design.evaluate.counted = np.arange(rows + count) < rows
    design.evaluate.source = batch
    return design


def _model_rows(
    fitted: Fitted, new: Mapping[str, Floats], count: int, held: Sequence[Atom] = ()
) -> Floats:
    """Return the fixed columns (count, p) of new rows, with the `held` atoms at their means."""
    design = _appended(fitted, new, count)
    levels = fitted.structure.levels

    def part(atom: Atom, level: str | None) -> Floats:
        values = design.part((atom, level))
        if atom in held:
            return np.full(count, values[:-count][fitted.sample.rows].mean())
        if atom not in levels:
            return values[-count:]
        return np.where(np.isnan(design.values(atom)), np.nan, values)[-count:]

    for atom in (atom for atom in _atoms(fitted) if atom in levels and atom not in held):
        codes = np.unique(design.values(atom)[-count:])
        for label in map(design.value(atom).label, codes[~np.isnan(codes)]):
            if label not in levels[atom]:
                hint = suggest(label, levels[atom])
                raise InputError(f"the fit has no level '{label}' of {atom.name}. {hint}")

    def column(parts: Column) -> Floats:
        return np.asarray(math.prod((part(*own) for own in parts), start=np.ones(count)))

    return np.reshape([column(own) for own in fitted.structure.fixed], (-1, count)).T


def _estimates(
    fitted: Fitted, rows: Floats, are_means: bool, offset: Floats | float = 0.0
) -> dict[str, Floats]:
    table = {name: own[0] for name, own in fitted.effects.combinations(rows)._asdict().items()}
    table |= {name: table[name] + offset for name in ("est", "lower", "upper")}
    if not are_means:
        return {name: table[name] for name in ("est", "se", "df", "lower", "upper", "pvalue")}
    return fitted.as_means({name: table[name] for name in ("est", "se", "df", "lower", "upper")})


def predict(fitted: Fitted, data: Any = None) -> pd.DataFrame:
    """Return the outcome's mean at each row of `data`, with the random effects at zero.

    `data` is a data frame or a dict of columns, and by default the fitted data.
    """

    check_estimated(fitted)
    batch = fitted.sample.batch
    offsets = fitted.structure.formula.offsets
    names = dict.fromkeys(name for atom in (*_atoms(fitted), *offsets) for name in atom.tree.names)
    if data is None:
        index: Any = range(batch.lengths[0])
        new = {name: batch.arrays.values[batch.columns.index(name)] for name in names}
    else:
        is_one_row = isinstance(data, Mapping) and all(map(np.isscalar, data.values()))
        frame = pd.DataFrame([data] if is_one_row else data)
        check_columns(names, tuple(map(str, frame.columns)))
        index = frame.index
        new = {name: _codes(fitted, name, frame[name].tolist()) for name in names}
    if not len(index):
        raise InputError("the data to predict for have no rows.")
    count = len(index)
    offset = sum(_appended(fitted, new, count).values(atom)[-count:] for atom in offsets)
    return pd.DataFrame(_estimates(fitted, _model_rows(fitted, new, count), True, offset), index)


def _listed(names: Names) -> list[str]:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names)


def _grid(fitted: Fitted, shown: list[str], at: Mapping[str, Any]) -> dict[str, Floats]:
    """Return the values of each predictor: those given, a factor's all, or else its mean."""
    sample = fitted.sample
    atoms = _atoms(fitted)
    inputs = dict.fromkeys(name for atom in atoms for name in atom.inputs)
    for name in (*shown, *at):
        check_known(name, inputs, f"'{name}' is not in the fixed effects.")
        if within := [atom.name for atom in atoms if atom.within and name in atom.inputs]:
            raise InputError(f"'{name}' is taken within units in {within[0]}. Use predict().")
    grid = {}
    for name in dict.fromkeys([*shown, *inputs]):
        values = sample.batch.codes(name)[sample.rows]
        distinct = np.unique(values[~np.isnan(values)])
        is_factor = sample.evaluate.is_text(name)
        is_factor |= any(
            name in atom.inputs and atom.is_factor and atom.tree.op != "cut" for atom in atoms
        )
        if name in at:
            grid[name] = _codes(fitted, name, np.atleast_1d(np.array(at[name], object)).tolist())
        elif is_factor or len(distinct) == 2 or (name in shown and len(distinct) <= 20):
            grid[name] = distinct
        elif name in shown or name in sample.batch.arrays.labels:
            raise InputError(
                f"'{name}' has many values. Choose some, as in at={{'{name}': [0, 1]}}."
            )
        else:
            grid[name] = np.array([np.nanmean(values)])
    if not 0 < math.prod(map(len, grid.values())) <= MAX_GRID:
        raise InputError(f"the predictors must have from 1 to {MAX_GRID:,} combinations. Use at.")
    return grid


def marginal_means(
    fitted: Fitted,
    of: Names = (),
    by: Names = (),
    at: Mapping[str, Any] | None = None,
    differences: bool = False,
) -> pd.DataFrame:
    """Return the means of each combination of the predictors `of` and `by`, as emmeans does.

    Other factors are averaged with equal weights, and other numbers stand at their means, unless
    `at` gives values. `differences` compares each two combinations of `of`, within those of `by`.
    """

    check_estimated(fitted)
    of, by = _listed(of), _listed(by)
    if len({*of, *by}) < len(of) + len(by):
        raise InputError("a predictor is named twice. Name each once, in of or in by.")
    grid = _grid(fitted, [*by, *of], at or {})
    cells = [own.ravel() for own in np.meshgrid(*grid.values(), indexing="ij")]
    held = [atom for atom in _atoms(fitted) if atom.within]
    rows = _model_rows(
        fitted, dict(zip(grid, cells, strict=True)), len(cells[0]) if cells else 1, held
    )
    batch = fitted.sample.batch

    def values(name: str) -> list[Any]:
        is_text = name in batch.arrays.labels
        return [batch.label(name, code) if is_text else code for code in grid[name].tolist()]

    outer, inner = (list(product(*map(values, names))) for names in (by, of))
    rows = rows.reshape(
        len(outer), len(inner), len(rows) // (len(outer) * len(inner)), rows.shape[1]
    ).mean(axis=2)
    titles = of
    if differences:
        if not 2 <= len(inner) <= 300:
            raise InputError("differences need from 2 to 300 combinations of the predictors in of.")
        first, second = np.array(list(combinations(range(len(inner)), 2))).T
        names = [" ".join(map(label_text, own)) for own in inner]
        rows = rows[:, second] - rows[:, first]
        inner = [(f"{names[b]} - {names[a]}",) for a, b in zip(first, second, strict=True)]
        titles = ["difference"]
    keys = pd.DataFrame([(*a, *b) for a in outer for b in inner], columns=[*by, *titles])
    estimates = _estimates(fitted, rows.reshape(len(keys), rows.shape[-1]), not differences)
    return pd.concat([keys, pd.DataFrame(estimates)], axis=1)
