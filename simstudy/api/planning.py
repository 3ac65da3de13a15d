"""Find the smallest value of a grid key that reaches a target power, coverage or width."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from simstudy.api.notebook import meter_for
from simstudy.api.plan import Plan, Question
from simstudy.api.running import Folder, check_workers
from simstudy.core import Floats, InputError, suggest
from simstudy.core.errors import check_among
from simstudy.design.build import estimators_of, population_of, validated
from simstudy.design.grid import label_of
from simstudy.design.reader import Design, read_file
from simstudy.design.resolve import resolve
from simstudy.design.study import Cell, Study
from simstudy.runner.execution import Execution, execute
from simstudy.runner.progress import Meter
from simstudy.settings import plain
from simstudy.store import folder as store
from simstudy.store.snapshot import Snapshot
from simstudy.summary import estimates, rates
from simstudy.summary.frames import cell_frame
from simstudy.summary.measures import counts, mcse_column
from simstudy.summary.search import Goal, search
from simstudy.summary.selection import Selection, Where, check_alpha, matching

MEASURES = ("power", "coverage", "width")
MOST_VALUES = 1_000_000
TRIAL = 5  # replications, from which the names of a model that only fitting can tell are learnt


def _goal(measure: str, target: float | None, parameter: str | None, test: str | None) -> Goal:
    check_among("measure", "measure", [measure], MEASURES)
    if (parameter is None) == (test is None):
        raise InputError("name either a parameter or a test, with --parameter or --test.")
    if test is not None and measure != "power":
        raise InputError(f"a test has no {measure}. Name a parameter.")
    if target is None and measure != "power":
        raise InputError(f"{measure} has no default target. Give one with --target.")
    goal = Goal(0.8 if target is None else target, measure != "width")
    if not 0 < goal.target < (1 if goal.is_share else math.inf):
        wanted = "a proportion between 0 and 1, such as 0.8" if goal.is_share else "a width above 0"
        raise InputError(f"target = {target} is not valid. Use {wanted}.")
    return goal


def _values(vary: str, given: Any, between: Sequence[float] | None, step: float | None) -> Floats:
    """Return the values to search: whole numbers, if the grid's own are."""
    levels = given if isinstance(given, list) else [given]
    if not all(type(level) in (int, float) for level in levels):
        raise InputError(f"grid.{vary} does not hold numbers. Vary a key that does.")
    if between is None and len(levels) == 1:
        raise InputError(f"grid.{vary} has one value. Give the range with --between LOW HIGH.")
    ends = [min(levels), max(levels)] if between is None else list(between)
    if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
        raise InputError(f"between = {between} is not valid. Give the lowest value, then a higher.")
    low, high = ends
    whole = all(type(n) is int for n in levels) and all(n % 1 == 0 for n in (low, high, step or 1))
    if step is None:
        step = 1 if whole else 10.0 ** math.floor(math.log10((high - low) / 20))
    if not (high - low) / MOST_VALUES <= step <= high - low:
        raise InputError(
            f"step = {step:g} does not suit the range {low:g} to {high:g}. Use one that gives "
            f"from 2 to {MOST_VALUES:,} values."
        )
    values = low + step * np.arange(math.floor((high - low) / step + 1e-9) + 1)
    return values.astype(np.int64) if whole else values.round(10 - math.floor(math.log10(step)))


def _one_cell(study: Study, vary: str, where: Mapping[str, Any], model: str | None) -> Cell:
    """Return a cell that stands for the search: all that may differ is the level of `vary`."""
    names = ["population", *(name for name in study.factors if name != vary)]
    check_among("where", "other factor", where, names)
    cells = cell_frame(study)[names]
    for name, level in where.items():
        cells = cells[matching("where", cells[name], level)]
    if open_ := [name for name in names if cells[name].nunique(dropna=False) > 1]:
        raise InputError(
            f"the design has several levels of {', '.join(open_)}. Fix each, as with --where "
            f"{open_[0]}={cells[open_[0]].dropna().iloc[0]}."
        )
    own = [study.by_key[key] for key in cells.index]
    return next((cell for cell in own if model in cell.units), own[0])


def _narrowed(written: dict[str, Any], cell: Cell, model: str) -> dict[str, Any]:
    """Return the design with the cell's levels, and without other comparisons or exclusions."""
    grid = {
        name: [level for level in given if label_of(level) == cell.factors[name]]
        if name in cell.factors
        else given[:1]
        if isinstance(given, list)
        else given
        for name, given in written["grid"].items()
    }
    pairs = {model: list(cell.comparisons[model])} if model in cell.comparisons else {}
    return written | {"grid": grid, "comparisons": pairs, "exclude": []}


class _Prober:
    """Runs one population and model at the values that the search asks for, into one folder."""

    def __init__(
        self, design: dict[str, Any], home: Path, cell: Cell, question: Question, values: Floats
    ) -> None:
        self.design, self.home, self.cell = design, home, cell
        self.question, self.values = question, values
        self.sizes: dict[int, int] = {}  # replications, by position among the values

    def study(self, sizes: Mapping[int, int]) -> Study:
        vary, model = self.question.vary, self.question.model
        by_level = {self.values[position].item(): size for position, size in sorted(sizes.items())}
        grid = self.design["grid"] | {vary: list(by_level)}
        study = resolve(self.design | {"grid": grid}, 1, self.home)
        kept = self.cell.comparisons.get(model, [model])
        cells = [
            replace(cell, models={name: cell.models[name] for name in kept})
            for cell in study.cells
            if cell.population == self.cell.population
        ]
        if vary not in cells[0].factors:
            raise InputError(f"{vary} does not touch {self.cell}. Vary another key.")
        wanted = {cell.key: by_level[cell.factors[vary]] for cell in cells}
        return replace(study, cells=cells).with_counts(wanted)

    def check(self) -> bool:
        """Refuse a bad range or parameter without running; say whether the name is confirmed."""
        cell = validated(self.study({0: 1, len(self.values) - 1: 1})).cells[-1]
        model, parameter = self.question.model, self.question.parameter
        if parameter is not None and model in cell.comparisons:
            raise InputError(f"{model} is a comparison, which has no parameters. Name a test.")
        if parameter is None or (population := population_of(cell)).columns is None:
            return False
        names = estimators_of(cell, population, population.columns)[model].names
        if names is not None and parameter not in names:
            raise InputError(
                f"models.{model} has no parameter '{parameter}'. Choose from: {', '.join(names)}."
            )
        return names is not None

    def run(
        self, positions: Sequence[int], size: int, folder: Path, how: Execution, meter: Meter
    ) -> pd.DataFrame:
        self.sizes |= {at: max(size, self.sizes.get(at, 0)) for at in positions}
        self.snapshot = execute(store.open_for(folder, self.study(self.sizes)), how, meter)
        return _points(self.snapshot, self.question).set_axis(sorted(self.sizes))


def _points(snapshot: Snapshot, question: Question) -> pd.DataFrame:
    """Return the measure in each cell, in the design's order."""
    kind = "test" if question.parameter is None else "parameter"
    selection = Selection(snapshot, where={"model": question.model, kind: question.name})
    if question.parameter is None:
        table, measure = rates.rejection_rates(selection, question.alpha), "rate"
    else:
        table, measure = estimates.performance(selection, question.alpha), question.measure
    fitted = snapshot.study.cells[0].comparisons.get(question.model, [question.model])
    converged = rates.convergence(Selection(snapshot, where={"model": fitted}))
    failed = converged[["n_not_identified", "n_not_converged", "n_error"]].sum(axis=1)
    columns = {
        "n": counts(table, measure),
        "value": table[measure],
        "mcse": table[mcse_column(measure)],
    }
    found = pd.DataFrame(columns).join(table["null_true"]).set_axis(table[question.vary])
    points = converged.assign(n_failed=failed).groupby(question.vary)[["replications", "n_failed"]]
    points = points.max().join(found).fillna({"n": 0}).astype({"n": np.int64}).reset_index()
    usable = points[points["n_failed"] < points["replications"]]
    if question.measure == "power" and len(usable) > 1 and usable["null_true"].fillna(False).all():
        raise InputError(
            f"the null hypothesis of {question.name} is true in this population, so its rejection "
            "rate is a Type I error rate and not power. Choose a population with an effect."
        )
    if measure == "power" and table["n"].any() and not points["n"].any():
        raise InputError(
            f'{question.name} has no p-value, and so no power. Plan for the measure "width".'
        )
    if question.measure == "coverage" and table["n"].any() and table["true"].isna().all():
        raise InputError(f"{question.name} has no true value. Give it one in the model's `truth`.")
    return points


def power(
    design: Design,
    vary: str,
    *,
    parameter: str | None = None,
    test: str | None = None,
    model: str | None = None,
    measure: str = "power",
    target: float | None = None,
    between: Sequence[float] | None = None,
    step: float | None = None,
    where: Where = None,
    alpha: float = 0.05,
    replications: int | None = None,
    workers: int | None = None,
    out: Folder | None = None,
    progress: bool = True,
) -> Plan:
    """Find the smallest value of the grid key `vary` at which a measure reaches `target`.

    `measure` is the "power" of a parameter or test (target 0.8 by default), or the "coverage" or
    mean interval "width" of a parameter. Values run over `between` in steps of `step`, and those
    near the answer get `replications`. `where` fixes the other factors and the population. `out`
    is a new folder in which to keep the fits.
    """
    goal, whole = _goal(measure, target, parameter, test), resolve(design, replications)
    check_alpha(alpha)
    check_workers(workers)
    if measure != "power" and alpha != estimates.INTERVAL_ALPHA:
        raise InputError(f"alpha does not change the {measure} of stored intervals. Remove it.")
    written = plain(design) if isinstance(design, Mapping) else read_file(Path(design))
    if vary not in (grid := written.get("grid", {})):
        remedy = suggest(vary, grid, f"Move the setting to [grid], as in {vary} = [20, 40].")
        raise InputError(f"vary: there is no grid key '{vary}'. {remedy}")
    values = _values(vary, written["grid"][vary], between, step)
    cell = _one_cell(whole, vary, where or {}, model)
    if model is None and len(cell.units) > 1:
        raise InputError(f"name the model with --model. Choose from: {', '.join(cell.units)}.")
    model = model or next(iter(cell.units))
    check_among("model", "model", [model], cell.units)
    question = Question(vary, model, parameter, test, measure, goal.target, alpha)
    home = Path(whole.sources[0]["folder"])
    prober = _Prober(_narrowed(written, cell, model), home, cell, question, values)
    confirmed = prober.check()
    if out is not None and store.stored_study(Path(out)) is not None:
        raise InputError(f"{out} already holds results. Choose a new folder.")

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="simstudy-")))
        folder = scratch / "search" if out is None else Path(out).absolute()
        how = Execution(workers)
        meter, rounds = stack.enter_context(meter_for(progress)), list[pd.DataFrame]()
        if not confirmed:
            trial = store.open_for(scratch / "trial", prober.study({len(values) - 1: TRIAL}))
            _points(execute(trial, how, Meter(False)), question)

        def probe(positions: Sequence[int], size: int) -> pd.DataFrame:
            rounds.append(prober.run(positions, size, folder, how, meter))
            return rounds[-1]

        crossing = search(probe, values, goal, cell.replications)
        problems = rates.messages(Selection(prober.snapshot), by=[])
    found = [None if at is None else values[at].item() for at in crossing]
    return Plan(question, rounds[-1], found, problems)
