"""What a single fit offers: its parameter table, factor scores, and itself as a population."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core import CONVERGED, Floats, InputError, Report, Status
from simstudy.engines.statespace.model.scale import in_units
from simstudy.engines.statespace.model.specification import Model
from simstudy.engines.statespace.model.structure import Structure
from simstudy.engines.statespace.objectives.objective import objective
from simstudy.engines.statespace.observed.covariates import pooled_values, subject_values
from simstudy.engines.statespace.observed.sample import sample_of
from simstudy.engines.statespace.observed.trends import lines_of
from simstudy.engines.statespace.output.ladder import ladder
from simstudy.engines.statespace.output.outputs import Solved
from simstudy.engines.statespace.settings import SUBJECT, TIME
from simstudy.models.lavaan.parameter_table import parameter_columns
from simstudy.models.lavaan.syntax.writer import group_blocks, valued_levels
from simstudy.models.timeseries.series import Series
from simstudy.models.timeseries.stationary_moments import state_moments, steps
from simstudy.numerics.optimise.query import Query
from simstudy.sampling.sizes import as_setting


def _values(structure: Structure, series: Series, theta: Floats) -> Floats:
    """Return the values (groups, values), with the covariates' moments in each group."""
    x = series.values[:, : len(structure.covariates)]
    if not x.size:
        return structure.values(theta)[0]
    source = pooled_values if len(structure.labels) == 1 else subject_values
    return structure.values(theta, source(x, series.bounds, series.offsets))[0]


def _trends(structure: Structure, series: Series) -> list[str]:
    x = series.values[:, : len(structure.covariates)]
    is_trend = lines_of(x, series.bounds, series.offsets).is_trend[0]
    return list(compress(structure.covariates, is_trend))


def _unseen_covariates(structure: Structure, series: Series) -> str:
    """Say which covariates have unseen values that count, within the series."""
    empty, trends = np.isnan(series.values), _trends(structure, series)
    answered, counts = ~empty[:, len(structure.covariates) :].all(axis=1), []
    for name, unseen in zip(structure.covariates, empty.T, strict=False):
        count = (unseen if name in structure.lingering else unseen & answered).sum()
        if count and name not in trends:
            counts.append(f"'{name}' is unseen on {count} of {len(unseen)} occasions")
    if not counts:
        return ""
    return (
        f"{', and '.join(counts)}, where a normal AR(1) stands in. If the values are known, as "
        "for weekends, give them: a row may hold covariates alone."
    )


def _standardised(structure: Structure, values: Floats) -> Floats:
    """Return the values in units of the stationary SDs. A covariance becomes a correlation."""
    with np.errstate(all="ignore"):
        day, reading = steps(structure.system, values)
        state = state_moments(day, 0)
        sd = {
            name: np.sqrt(state.variance[:, i])
            for (name, lag), i in structure.state.items()
            if not lag
        }
        total = reading.of(state).variance
        sd |= {name: np.sqrt(total[:, i]) for i, name in enumerate(structure.observed)}
        out = in_units(structure, values, sd)
        for i, row in enumerate(structure.rows):
            if row.op == "~~" and not row.is_variance:
                a, b = (np.sqrt(values[:, structure.index(name, "~~")]) for name in row.ends)
                out[:, i] = values[:, i] / (a * b)
    return np.where(np.isfinite(out), out, np.nan)


def _parameters(solved: Solved, series: Series) -> dict[str, Any]:
    """Return every row of the table, fixed ones too, and then the definitions."""
    structure, _, _, fit, theta = solved
    values = _values(structure, series, theta)
    free = np.flatnonzero(structure.numbers >= 0)
    std = {"std_all": _standardised(structure, values)[structure.cells]}
    return parameter_columns(structure.table, free, values[structure.cells], fit.estimates, std)


def factor_scores(solved: Solved, series: Series, subject: Mapping[str, Any]) -> pd.DataFrame:
    """Return each factor's mean and SD on each day, absent ones too, given the whole series.

    `subject` holds the subjects' labels under the name of their column, if there is one.
    """

    structure, _, settings, fit, theta = solved
    if fit.status[0] not in CONVERGED:
        raise InputError("the fit did not converge, so it has no factor scores. See its message.")
    if not structure.table.latent:
        raise InputError("the model has no factor. Define one with =~.")
    days, lengths = sample_of(series, structure).days, np.diff(series.bounds)
    scores = np.empty((len(days.values), 2, structure.system.size))
    query = Query.at(theta, structure.parameters.arrow)
    query.exact[:] = True
    objective(structure, days, query.active, scores)(query)
    rows = np.arange(len(series.values))
    scores = scores[rows + np.repeat(days.bounds[1:] - series.bounds[1:], lengths)]  # less lead-ins
    columns: dict[str, Any] = {name: np.repeat(ids, lengths) for name, ids in subject.items()}
    columns[settings.time] = rows + np.repeat(
        series.first_time.astype(np.int64) - series.bounds[:-1], lengths
    )
    for name in structure.table.latent:
        mean, variance = scores[:, :, structure.state[name, 0]].T
        rounding = 1e-9 * mean.var()
        columns[name] = mean
        columns[f"{name}_se"] = np.sqrt(np.where(variance < -rounding, np.nan, variance.clip(0)))
    return pd.DataFrame(columns)


def population_of(solved: Solved, series: Series) -> dict[str, Any]:
    """Return a design's population table with the estimates, and the data's lengths and holes."""
    structure, _, _, fit, theta = solved
    if fit.status[0] not in (Status.ok, Status.boundary):
        raise InputError(
            f"a fit with the status {Status(fit.status[0]).name} describes no population. "
            f"{fit.message[0]}"
        )
    for name in _trends(structure, series):
        raise InputError(
            f"'{name}' is a trend, and populations are stationary. Fit the model without it."
        )
    for name in {SUBJECT, TIME} & set(structure.observed):
        raise InputError(f"a population has its own column '{name}'. Rename that variable.")
    texts = [
        valued_levels((r._replace(value=v) for r, v in zip(structure.rows, own, strict=False)), 1)
        for own in _values(structure, series, theta).tolist()
    ]
    lengths = np.diff(series.bounds).tolist()
    empty = np.isnan(series.values[:, len(structure.covariates) :])
    absent = empty.all(axis=1)
    holes = {"missed_days": absent.mean(), "missing": empty[~absent].mean()}
    return {
        "engine": "statespace",
        "syntax": group_blocks([str(g + 1) for g in range(len(texts))], texts),
        "subjects": len(lengths),
        "occasions": as_setting(lengths),
    } | {name: float(f"{share:.4g}") for name, share in holes.items() if share}


def report_of(
    solved: Solved,
    series: Series,
    model: Model,
    labels: tuple[str, ...],
    subject: Mapping[str, Any],
) -> Report:
    structure, sample, settings, fit, _ = solved
    if unseen := _unseen_covariates(structure, series):
        warning = f"{fit.warnings[0]} {unseen}".strip()
        fit = replace(fit, warnings=fit.warnings.put(np.ones(1, bool), warning))
    statistics = {name: values[0] for name, values in fit.measures.items()}
    statistics["subjects"] = len(labels)
    items = series.values[:, len(structure.covariates) :]
    fingerprint = np.r_[sample.rows, len(labels), np.nanvar(items, axis=0)]
    tables = {
        "ladder": partial(ladder, model, series, labels, settings),
        "factor_scores": partial(factor_scores, solved, series, subject),
    }
    methods = {"population": partial(population_of, solved, series)}
    return Report(fit, statistics, _parameters(solved, series), fingerprint, tables, methods)
