"""Draw one replication's data again, and export them with R scripts."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from simstudy.core import Batch, Estimator
from simstudy.core.errors import InputError, check_known
from simstudy.design import seeds
from simstudy.design.build import estimators_of, is_isolated, population_of
from simstudy.design.changes import spec_changes
from simstudy.design.grid import label_of
from simstudy.design.resolve import resolve
from simstudy.design.study import Cell, Study
from simstudy.numerics.threads import one_thread
from simstudy.settings import plain
from simstudy.store.files import write_new

if TYPE_CHECKING:
    from simstudy.report.methods import Described


def _same(level: object, wanted: object) -> bool:
    """Compare a level with a value, which the command line gives as text."""
    with suppress(ValueError, TypeError):
        if not isinstance(level, str | bool):
            return float(level) == float(wanted)  # type: ignore[arg-type]
    return str(level) == str(wanted) or (isinstance(level, bool) and str(level).lower() == wanted)


def find_cell(study: Study, choice: Mapping[str, Any]) -> Cell:
    """Return the one cell with these levels."""
    cells, names = study.cells, ["population", *study.factors]
    for name, value in choice.items():
        check_known(name, names, f"'{name}' is not a factor of this study.")
        levels = [cell.levels.get(name) for cell in cells]
        wanted = None if value is None or value != value else label_of(plain(value))
        cells = [cell for cell, level in zip(cells, levels, strict=True) if _same(level, wanted)]
        if not cells:
            choices = ", ".join(dict.fromkeys(map(str, levels)))
            raise InputError(f"no such cell has {name} = {value}. Choose from: {choices}.")
    if len(cells) > 1:
        needed = ", ".join(n for n in names if len({cell.levels.get(n) for cell in cells}) > 1)
        raise InputError(f"{len(cells)} cells match. Also give: {needed}.")
    return cells[0]


def rebuilt(stored: Study, cell: Cell, live: Study | None) -> Cell:
    """Return a stored cell with the settings that its engines need, if its design gives it."""
    faults: list[str] = []
    for source in stored.sources:
        try:
            study = live or resolve(source["design"], folder=Path(source["folder"]))
            again = find_cell(study, cell.levels)
        except InputError as error:
            faults.append(str(error))
            continue
        place = f"populations.{cell.population}"
        if not (change := next(spec_changes(place, cell.spec, again.spec), None)):
            return again
        faults.append(change)
    raise InputError(
        f"the data cannot be drawn again as they were: {faults[0].rstrip('.')}. Use the version of "
        "simstudy and the code that wrote the folder, or the results that simstudy.run returns for "
        "the original design."
    )


class Replay:
    """One stored cell, rebuilt from its design and checked against what was stored."""

    @one_thread()
    def __init__(self, stored: Study, choice: Mapping[str, Any], live: Study | None) -> None:
        found = find_cell(stored, choice)
        self.seed = stored.seed
        self.replications = found.replications
        self.cell = rebuilt(stored, found, live)
        self.population = population_of(self.cell)

    @one_thread()
    def _draw(self, replication: int) -> Batch:
        if not 1 <= replication <= self.replications:
            raise InputError(
                f"there is no replication {replication}. Choose one from 1 to {self.replications}."
            )
        return self.population.draw(seeds.streams(self.seed, self.cell, [replication]))

    def _models(self, batch: Batch) -> dict[str, Estimator]:
        return estimators_of(self.cell, self.population, batch.columns)

    def data(self, replication: int) -> pd.DataFrame:
        return next(self._draw(replication).frames()).copy()

    def syntax(self) -> dict[str, str]:
        models = self._models(self._draw(1))
        return {name: model.describe() for name, model in models.items()}

    def export(self, folder: Path, replication: int, model: str | None) -> list[Path]:
        batch, data_file = self._draw(replication), f"replication_{replication}.csv"
        if model is not None:
            check_known(model, self.cell.models, f"this cell has no model '{model}'.")
        files = {data_file: next(batch.frames()).to_csv(index=False, lineterminator="\n")}
        for name, estimator in self._models(batch).items():
            fitted = estimator.as_fitted_to(batch, estimator.truth(self.population))
            if model in (None, name) and (script := fitted.r_script(data_file)):
                stem = f"replication_{replication}_" + re.sub(r"[^\w-]", "_", name)
                while f"{stem}.R" in files:
                    stem += "_"
                files[f"{stem}.R"] = script
        return write_new(folder, files)


def described(stored: Study, live: Study | None) -> Iterator["Described"]:
    """Yield each population and model as it is in its first cell. No user's code is loaded."""
    from simstudy.report.methods import Described

    if any(map(is_isolated, stored.cells)):
        return
    populations, models = set[str](), set[str]()
    later = []
    for first in stored.cells:
        if first.population in populations and models >= first.models.keys():
            continue
        cell = rebuilt(stored, first, live)
        population = population_of(cell)
        if cell.population not in populations:
            syntax = population.describe()
            yield Described("population", cell.population, cell, cell.spec.engine, syntax)
        for name, model in estimators_of(cell, population, population.columns or ()).items():
            if name not in models:
                own = Described("model", name, cell, cell.models[name].engine, model.describe())
                later.append(own._replace(parameters=model.names or (), scales=model.plain.scales))
        populations.add(cell.population)
        models |= cell.models.keys()
    yield from later
