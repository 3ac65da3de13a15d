"""A design from a table of data: a pilot's, or one that a user wrote."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from simstudy.core import Batch, Ints, Origin, Settings, check_columns
from simstudy.core.errors import InputError, located
from simstudy.engines.mixed.model.specification import formula_of
from simstudy.engines.mixed.population.design_table import positions
from simstudy.engines.mixed.population.given.rows import Rows, is_constant
from simstudy.engines.mixed.settings import ROW, PopulationSettings
from simstudy.models.formula.design import Design
from simstudy.models.formula.grammar import COLUMN, Node
from simstudy.models.formula.parser import Formula

UNIT = "unit"  # the level of a design without groupings, whose units have one row
OPTIONS = "Such options belong to simstudy.read_data, whose data frame can be the design."


def _levels(design: Design, kept: Ints, groupings: list[tuple[str, ...]]) -> dict[str, Ints]:
    """Return the units of each column that groups rows, outermost first."""

    def units_of(names: tuple[str, ...]) -> Ints:
        return design.units(names, kept, np.array([0, len(kept)]))[0]

    levels = {}
    for name in dict.fromkeys(name for grouping in groupings for name in grouping):
        levels[name] = units_of(min((own for own in groupings if name in own), key=len))
    for name, units in levels.items():  # of two names that only stand together, one is the outer
        if any(other != name and np.array_equal(units, levels[other]) for other in levels):
            levels[name] = units_of((name,))
    if ROW in levels:
        raise InputError(f"'{ROW}' names a population's lowest level. Rename that grouping.")
    return {name: levels[name] for name in sorted(levels, key=lambda name: levels[name].max())}


def _predictor(design: Design, kept: Ints, name: str, rows: Rows) -> dict[str, Any]:
    """Return a column's values, one for each unit of the highest level that it is constant in."""
    column = design.evaluate(Node(COLUMN, value=name))
    values = column.numbers[kept][rows.source]
    level = next(level for level in rows.above if is_constant(values, rows.units[level]))
    values = values[rows.firsts(level)]
    key = "observed"
    sizes = rows.sizes(level)
    if len(sizes) > 1 and sizes.min() == sizes.max() and is_constant(values, positions(sizes)):
        values, key = values[: sizes[0]], "values"
    if column.labels is None:
        return {"level": level, key: values.tolist()}
    table = {"level": level, key: list(map(column.label, values))}
    if (order := list(map(column.label, np.unique(values)))) != sorted(order):
        table["levels"] = order
    return table


def grouping_columns(formula: Formula) -> list[tuple[str, ...]]:
    """Return the groupings without their predictors: cluster:period is a cluster's periods."""
    inputs = {name for atom in formula.atoms for name in atom.inputs}
    groupings = [*formula.unit_columns, *(atom.within for atom in formula.atoms)]
    levels = [tuple(name for name in names if name not in inputs) for names in groupings]
    for names, own in zip(groupings, levels, strict=True):
        if names and not own:
            raise InputError(f"'{names[0]}' is a predictor and a grouping. Copy the column.")
    return levels


def stated_design(
    design: Design, kept: Ints, groupings: list[tuple[str, ...]], predictors: Iterable[str]
) -> dict[str, Any]:
    """Return the settings of a population that has the `kept` rows of one data set."""
    levels = _levels(design, kept, groupings)
    if not levels:
        name = UNIT
        while name in design.batch.columns:
            name += "_"
        levels = {name: np.arange(len(kept))}
    rows = Rows.of(levels)
    return ({"crossed": True, "filled": rows.filled} if rows.crossed else {}) | {
        "units": {name: rows.stated(name) for name in rows.above},
        "predictors": {name: _predictor(design, kept, name, rows) for name in predictors},
        "design": {name: (rows.units[name] + 1).tolist() for name in levels},
    }


def _batch(given: Any, origin: Origin, levels: list[str]) -> Batch:
    """Read a file or a table of columns. Each column is checked when it is read, as for a fit."""
    import pandas as pd

    from simstudy.reading.checks import Role, faults_of
    from simstudy.reading.files import read_file
    from simstudy.reading.options import Options

    try:
        if isinstance(given, str | Path):
            key = _batch, given, *levels
            if key not in origin.loaded:
                path = origin.folder / given
                origin.loaded[key] = read_file(path, Options(), levels.__contains__)
            frame, unread = origin.loaded[key]
        else:
            frame, unread = pd.DataFrame(given), {}
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot read the design: {error}") from None
    if not frame.size:
        raise InputError("the design has no rows. Give it one for each observation.")
    batch = Batch.of([frame.reset_index(drop=True)])
    batch.lines = frame.index.to_numpy() if isinstance(given, str | Path) else None

    told = getattr(given, "attrs", {}).get("simstudy", {})  # by read_data
    labels = {*levels, *told.get("labels", ())}

    def inspect(name: str, as_numbers: bool) -> None:
        column = frame.iloc[:, batch.columns.index(name)]
        faults = [unread[name]] if name in unread else []
        if name not in told.get("as_is", ()):
            faults += faults_of(column, Role.LABELS if name in labels else Role.EITHER)
        for fault in (fault for fault in faults if fault.is_sure):
            raise InputError(
                f"the design's {fault.message(name, batch.place(fault.row))} {OPTIONS}"
            )

    batch.inspect = inspect
    return batch


def is_a_table(settings: Settings) -> bool:
    """Say whether `design` holds data, and not only the units of the rows."""
    design = settings.get("design", {})
    units = settings.get("units", {})
    if not isinstance(design, Mapping):
        return True
    return (
        bool(design)
        and isinstance(units, Mapping)
        and not (ROW in units and design.keys() <= units.keys())
    )


def with_table(settings: Settings, origin: Origin) -> dict[str, Any]:
    """Return the settings with their table written out as units, predictors and design."""
    keys = ("syntax", "family", "dispersion", "correlation")
    shown = {key: settings[key] for key in keys if key in settings}
    formula = formula_of(PopulationSettings.read(shown | {"units": {ROW: 1}}))
    changed = {key: settings.get(key, {}) for key in ("units", "predictors")}
    for key, value in changed.items():
        if not isinstance(value, Mapping):
            raise InputError(f"{key} must be a table of what differs from the design.")
    groupings = grouping_columns(formula)
    known = {name for names in groupings for name in names}
    groupings += [(name,) for name in changed["units"] if name not in (*known, ROW, UNIT)]
    levels = [name for names in groupings for name in names]
    batch = _batch(settings["design"], origin, levels)
    outcomes = [atom.name for atom in formula.outcomes]
    names = [n for n in batch.columns if n not in (*levels, *changed["predictors"], *outcomes)]
    with located("in the design, "):
        check_columns([*levels, *names], batch.columns)
    for name in (*levels, *names):
        if (empty := np.isnan(batch.codes(name))).any():
            raise InputError(
                f"the design's '{name}' is empty in {batch.place(int(empty.argmax()))}. Fill it "
                "in, or remove the column."
            )
    stated = stated_design(Design(batch), np.arange(batch.lengths[0]), groupings, names)
    return {**stated, **settings, "design": stated["design"]} | {
        key: stated[key] | dict(value) for key, value in changed.items()
    }
