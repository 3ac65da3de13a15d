"""The generating values that mean the same as a model's parameters, on the model's own scale."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats
from simstudy.engines.statespace.model.scale import factor_units, in_units
from simstudy.engines.statespace.model.structure import Structure
from simstudy.models.lavaan.scaling import majority
from simstudy.models.lavaan.truth.completion import broken_ties
from simstudy.models.lavaan.truth.rerouting import other_routes

FOREIGN = "the model and the population differ in the factor that it belongs to"
UNSCALED = "the model's markers or ties give its factor no scale there"
MOVED = "the model fixes or lacks an intercept that is not 0 there"
SHARED = "the model gives one value to subjects who differ in it"


class Generating(NamedTuple):
    rows: Floats  # the value of each row of the table, or NaN
    reasons: dict[int, str]  # why a row has none
    hint: Floats  # (groups, values), before ties are judged, to start a search from


def _other_meanings(model: Structure, kinds: Structure) -> dict[int, str]:
    """Return the places among the values whose names mean something else in the population."""
    # An item that has lost its factor has taken over that factor's variance and paths.
    orphans = set(kinds.table.sides("=~", "rhs")) - set(model.table.sides("=~", "rhs"))
    foreign = (set(model.table.latent) - set(kinds.table.latent)) | orphans
    routes = other_routes(model.table.rows, kinds.table.rows)
    found = {model.place[key]: why for key, why in routes.items() if key in model.place}
    return found | {i: FOREIGN for i, row in enumerate(model.rows) if foreign & {*row.ends}}


def _rescaled(
    model: Structure, kinds: Structure, given: Floats, blank: list[int], unknown: Sequence[str] = ()
) -> Floats:
    """Return each subject's values of the same names, where the items `unknown` have no unit."""
    values = given[:, [kinds.place.get(row.key, -1) for row in model.rows] + [-2, -1]]
    values[:, blank] = np.nan
    observed = {name: np.nan if name in unknown else 1.0 for name in model.observed}
    values = values.reshape(-1, len(model.labels), values.shape[-1])  # one group, for each kind
    values = in_units(model, values, factor_units(model, values, observed, majority))
    return values.reshape(-1, values.shape[-1])


def without_units(
    model: Structure, kinds: Structure, given: Floats, items: tuple[str, ...]
) -> Bools:
    """Say which rows of the table are known to keep their values when `items` change units."""
    foreign = [i for i, why in _other_meanings(model, kinds).items() if why == FOREIGN]
    free = np.isfinite(_rescaled(model, kinds, given, foreign, items))
    for name in model.table.latent:  # a mean's origin is that of the items
        mean = given[:, kinds.place.get((1, "~1", name, ""), -1)]
        free[:, model.index(name, "~1")] &= not mean.any()
    for i, row in enumerate(model.rows):  # an autoregression has no unit
        free[:, i] |= row.op == "~" and row.lhs == row.rhs and row.lhs in model.table.latent
    return free[model.cells]


def generating_values(model: Structure, kinds: Structure, given: Floats) -> Generating:
    """Match a model with the values `given` (subjects, values) of the population `kinds`."""
    causes = _other_meanings(model, kinds)
    values = _rescaled(model, kinds, given, list(causes))
    causes = dict.fromkeys(np.flatnonzero(np.isnan(values).any(axis=0)).tolist(), UNSCALED) | causes

    # Where the model fixes an intercept at another value, the free ones take up the difference.
    numbers, fixed = model.parameters[:2]
    intercepts = [model.index(name, "~1") for name in (*model.items, *model.table.latent)]
    moved = (numbers[:, intercepts] < 0) & (np.abs(values - fixed)[:, intercepts] > 1e-12)
    lacking = [kinds.index(name, "~1") for name in kinds.table.latent if name not in model.loadings]
    if moved.any() or given[:, lacking].any():
        values[:, intercepts] = np.nan
        causes = dict.fromkeys(intercepts, MOVED) | causes
    if len(model.labels) == 1:
        alike = np.isclose(values, values[0], rtol=1e-9, atol=0).all(axis=0)
        values = np.where(alike, values[:1], np.nan)

    rows, places = values[model.cells], model.cells[1].tolist()
    reasons = {i: causes.get(places[i], SHARED) for i in np.flatnonzero(np.isnan(rows)).tolist()}
    tied = model.theta(values[None])[0, model.numbers]
    apart = (model.numbers >= 0) & ~np.isclose(rows, tied, rtol=1e-9, atol=0)
    broken = np.flatnonzero(np.isin(model.numbers, model.numbers[apart])).tolist()
    reasons = dict.fromkeys(broken, SHARED) | broken_ties(model.table, rows) | reasons
    rows[list(reasons)] = np.nan
    return Generating(rows, reasons, values)
