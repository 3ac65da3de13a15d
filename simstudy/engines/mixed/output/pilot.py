"""A fit as a population: its estimates, with the data's own design."""

import math
import warnings
from typing import Any

import numpy as np

from simstudy.core import Batch, Columns, InputError
from simstudy.engines.mixed.inference.fitted import Fitted
from simstudy.engines.mixed.model.links import SHAPE
from simstudy.engines.mixed.output.tables import check_estimated
from simstudy.engines.mixed.population.discrete.columns import THRESHOLD, TRIALS, total_of
from simstudy.engines.mixed.population.given.tables import grouping_columns, stated_design
from simstudy.models.formula.design import Design
from simstudy.models.formula.grammar import COLUMN, Node


def _warn_of_zeros(values: dict[str, float], fitted: Fitted) -> None:
    variances = [name for name in fitted.structure.variance_names if name.startswith("var(")]
    if zeros := [name for name in variances if values[name] == 0]:
        warnings.warn(
            f"The pilot's estimate of {', '.join(zeros)} is exactly 0. Small samples often give "
            "that where the true variance is well above 0, and a study planned on it has less "
            "power than it seems to. Put a plausible variance in the population's values.",
            stacklevel=4,
        )


def as_population(fitted: Fitted) -> dict[str, Any]:
    """Return the table of a population with the fit's estimates, units and predictors."""
    check_estimated(fitted)
    structure = fitted.structure
    formula = structure.formula
    sample = fitted.sample
    is_listed = formula.is_ordinal and formula.outcome.tree.args[0].op == COLUMN
    if formula.outcome.column is None and not (is_listed and formula.outcome.tree.op == "factor"):
        raise InputError(f"make '{formula.outcome.name}' a column of the data, and fit that.")
    predictors = dict.fromkeys(name for atom in formula.atoms for name in atom.inputs)
    if formula.outcome.column in predictors:
        raise InputError(
            f"'{formula.outcome.name}' is a predictor and the outcome. Copy the column."
        )
    values = dict(
        zip(structure.names(False)[: structure.npar], fitted.table.est[0].tolist(), strict=False)
    )
    kept = np.arange(sample.offsets[-1])[sample.rows]
    data, trials = _with_trials(fitted)
    design = stated_design(
        data, kept, grouping_columns(formula), predictors | dict.fromkeys(trials)
    )
    _warn_of_zeros(values, fitted)
    stated = fitted.settings.stated()
    model: dict[str, Any] = {
        key: stated[key] for key in ("syntax", "dispersion", "correlation") if key in stated
    }
    table = {"engine": "mixed", **model, **design, "values": values}
    return table if formula.family == "gaussian" else _with_family(fitted, table)


def _with_trials(fitted: Fitted) -> tuple[Design, list[str]]:
    """Return the data with a column of the trials, and its name if the outcome has several."""
    sample = fitted.sample
    formula = sample.formula
    total = total_of(formula)
    if total or not formula.failures:
        return sample, [total] if total else []
    batch = sample.batch
    if not formula.failures.column or TRIALS in formula.variables:
        raise InputError("write the outcome as cbind(y, n - y), with a column n, and fit that.")
    kept = [k for k, name in enumerate(batch.columns) if name != TRIALS]
    values = np.vstack([batch.arrays.values[kept], sum(map(sample.values, formula.outcomes))])
    labels = {name: own for name, own in batch.arrays.labels.items() if name != TRIALS}
    names = (*(batch.columns[k] for k in kept), TRIALS)
    return Design(Batch(names, Columns(values, batch.arrays.offsets, labels))), [TRIALS]


def _with_family(fitted: Fitted, table: dict[str, Any]) -> dict[str, Any]:
    """Add a fit's family to its population's table. Labels of categories become their ranks."""
    formula = fitted.structure.formula
    values = dict(table["values"])
    table = table | {"family": formula.family, "link": fitted.settings.link, "values": values}
    if formula.failures and not total_of(formula):
        table["trials"] = TRIALS
    if values.get(SHAPE) == math.inf:
        warnings.warn(
            f"The pilot's {SHAPE} is infinite, so its population is Poisson. If the counts may be "
            "overdispersed, a study planned on it has less power than it seems to.",
            stacklevel=5,
        )
        del values[SHAPE]
        table["family"] = "poisson"
    names = fitted.structure.residual.names
    if formula.is_ordinal and not (formula.outcome.column and all(map(THRESHOLD.fullmatch, names))):
        estimates = [values.pop(name) for name in names]
        values |= {f"threshold({c}|{c + 1})": value for c, value in enumerate(estimates, 1)}
        column = Node(COLUMN, value=formula.outcome.inputs[0])
        table["syntax"] = f"{column} ~{table['syntax'].rsplit('~', 1)[1]}"
    return table
