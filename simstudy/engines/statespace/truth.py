"""The generating values of a model's parameters on its own scale, and whether it is true."""

import numpy as np

from simstudy.core import Floats, Truth
from simstudy.engines.statespace.exact import fit_to_moments, telling_lags
from simstudy.engines.statespace.moments import Moments, implied
from simstudy.engines.statespace.population import StatespacePopulation
from simstudy.engines.statespace.scale import factor_units, in_units, majority
from simstudy.engines.statespace.structure import Structure
from simstudy.engines.statespace.system import KINDS, PATH, ends
from simstudy.syntax.parameters import Parameter
from simstudy.syntax.table import Table
from simstudy.syntax.values import aligning_signs


def truth_of(model: Structure, population: StatespacePopulation) -> Truth:
    """Compare a model, which has all the population's covariates, with the population."""
    kinds = population.kinds
    if foreign := tuple(name for name in model.covariates if name not in kinds.observed):
        kinds = _with_noise(kinds, foreign)  # such as the time, which has no effect there
    count = max(len(model.labels), len(kinds.labels))
    given = np.resize(kinds.parameters.fixed, (count, len(kinds.rows) + 2))
    values = _by_name(model, kinds, given, ())
    fit = fit_to_moments(model, _moments(model, kinds, given), model.theta(values[None]))
    if fit.reproduces and fit.regular:  # the solution shows what a name means in this model
        named = dict(
            zip(
                (row.name for row in model.table.rows),
                np.nan_to_num(values[model.cells]),
                strict=True,
            )
        )
        solved = model.values(fit.theta * aligning_signs(model.reflections, fit.theta, named))[0]
        known = {"", *kinds.observed, *kinds.table.latent}
        shared = [{row.lhs, row.rhs} <= known for row in model.rows] + [False] * 2
        moved = shared & ~np.isclose(values, solved, rtol=1e-5, atol=1e-6)
        values = np.where(moved, solved.round(9), values)
    if population.coarsened:
        values = np.where(
            np.isnan(_by_name(model, kinds, given, population.coarsened)), np.nan, values
        )
    found = zip(model.table.rows, values[model.cells].tolist(), strict=True)
    return Truth(
        {r.name: v + 0.0 for r, v in found if np.isfinite(v)}, fit.reproduces, not fit.regular
    )


def _with_noise(kinds: Structure, names: tuple[str, ...]) -> Structure:
    """Return the population with further variables, which are unrelated to all others."""
    rows: list[Parameter] = []
    for label, own in kinds.table.groups.items():
        rows += own.rows
        for name in names:
            rows.append(Parameter(name, "~1", "", 1, value=0.0, group=label))
            rows.append(Parameter(name, "~~", name, 1, value=1.0, group=label))
    return Structure(Table(tuple(rows)))


def _by_name(
    model: Structure, kinds: Structure, given: Floats, coarsened: tuple[str, ...]
) -> Floats:
    """Return each subject's values (groups, values) from the population's of the same names."""
    values = given[None, :, [kinds.place.get(row.key, -1) for row in model.rows] + [-2, -1]]
    # An item that has lost its factor has taken over that factor's variance and paths.
    orphans = set(kinds.table.sides("=~", "rhs")) - set(model.table.sides("=~", "rhs"))
    for i, row in enumerate(model.rows):
        # A path that stands in for the population's covariance or reverse path is not 0.
        a, b = ends(row)
        others = (1, "~", b, a), (1, "~~", min(a, b), max(a, b))
        rerouted = any(key in kinds.place and key not in model.place for key in others)
        foreign = {a, b} & (set(model.table.latent) - set(kinds.table.latent) | orphans)
        if foreign or (
            KINDS[row.op] == PATH and not row.lag and row.key not in kinds.place and rerouted
        ):
            values[..., i] = np.nan
    observed = {name: np.nan if name in coarsened else 1.0 for name in model.observed}
    values = values.reshape(-1, len(model.labels), values.shape[-1])  # one group, for each kind
    values = in_units(model, values, factor_units(model, values, observed, majority))
    values = values.reshape(-1, values.shape[-1])

    # Where the model fixes an intercept at another value, the free ones take up the difference.
    numbers, fixed = model.parameters[:2]
    intercepts = [model.index(name, "~1") for name in (*model.items, *model.table.latent)]
    moved = (numbers[:, intercepts] < 0) & (np.abs(values - fixed)[:, intercepts] > 1e-12)
    lacking = [kinds.index(name, "~1") for name in kinds.table.latent if name not in model.loadings]
    if moved.any() or given[:, lacking].any():
        values[:, intercepts] = np.nan
    if len(model.labels) == 1:  # one parameter for all subjects needs one value from them
        return np.where(
            np.isclose(values, values[0], rtol=1e-9, atol=0).all(axis=0), values[:1], np.nan
        )
    return values


def _moments(model: Structure, kinds: Structure, given: Floats) -> Moments:
    """Return the moments of the model's variables. It conditions on its covariates, so their own
    dynamics, and how subjects differ in them, are left out."""
    values = given.copy()
    for i, row in enumerate(kinds.rows):
        if {row.lhs, row.rhs} <= {"", *model.covariates}:
            values[:, i] = 0.0 if row.lag else values[0, i]
    mean, lagged = implied(kinds.system, values, telling_lags(model, kinds))
    order = [kinds.observed.index(name) for name in model.observed]
    return Moments(mean[:, order], lagged[:, :, order][..., order])
