"""Priors, by default in units that the data's own centres and spreads give."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, InputError
from simstudy.engines.dsem.model.structure import Structure
from simstudy.engines.dsem.observed.sample import Sample
from simstudy.engines.dsem.sampler.state import Prior
from simstudy.models.lavaan.bayesian import check_prior_name
from simstudy.numerics.mcmc.settings import FLAT, ChainSettings

COEFFICIENT_SD = 10.0  # of a normal prior, in units
SD_SCALE = 2.5  # in units; a variance's prior falls off like a normal density of the SD
PER_ERROR = 2.0  # units by which an outcome may move, if its random effects move a standard error
LKJ = 2.0


class Units(NamedTuple):
    """A typical value and spread of each coefficient, and of each column of the between model."""

    centre: Floats
    spread: Floats
    column_centre: Floats
    column_spread: Floats
    error: Floats  # roughly the standard error of a coefficient, from one person's own data
    known: dict[str, tuple[float, float]]  # the centre and spread of each variable of level 2


def _unexplained(structure: Structure, sample: Sample) -> Floats:
    """Return the share of each series' within variance that a pooled regression leaves."""
    process, lengths = structure.process, np.diff(sample.bounds)
    p, lags = len(process.series), process.lags
    centred = (sample.values - np.repeat(sample.means, lengths, axis=0)).ravel()
    steps = np.arange(len(sample.values))
    starts = p * (steps[steps - np.repeat(sample.bounds[:-1], lengths) >= lags] - lags)
    slopes, shares = process.slopes[2 * p :], np.ones(p)
    for j in np.unique(slopes[:, 0]):
        rows = centred[starts[:, None] + np.r_[slopes[slopes[:, 0] == j, 1], p * lags + j]]
        rows = rows[~np.isnan(rows).any(axis=1)]
        if len(rows) > rows.shape[1] and (sizes := np.linalg.norm(rows, axis=0)).all():
            x, y = rows[:, :-1] / sizes[:-1], rows[:, -1] / sizes[-1]
            shares[j] = max(np.sum((y - x @ np.linalg.lstsq(x, y)[0]) ** 2), 1e-12)
    return shares


def units_of(structure: Structure, sample: Sample) -> Units:
    p, process, within = len(structure.process.series), structure.process, sample.within_variance
    slopes = process.slopes[2 * p :]
    centre = np.r_[np.nanmean(sample.values, axis=0), np.log(within), np.zeros(len(slopes))]
    ratios = np.sqrt(within[slopes[:, 0]] / within[slopes[:, 1] % p])
    spread = np.r_[np.nanstd(sample.values, axis=0), np.ones(p), ratios]
    known = {"": (1.0, 1.0)} | {
        name: (centre[k], spread[k]) for name, k in structure.effects.items()
    }
    columns = (*sample.observed, *sample.answers.T)
    for name, values in zip((*structure.observed, *process.items), columns, strict=True):
        known[name] = np.nanmean(values), np.nanstd(values)
    for name in structure.factors:
        marker = structure.markers[2, name]
        known[name] = 0.0, known[marker.rhs][1] / abs(marker.value or 1.0)
    counts = sample.counts.mean(axis=0)
    noise = np.sqrt(_unexplained(structure, sample) / counts)
    error = np.r_[noise * np.sqrt(within), np.sqrt(2 / counts), noise[slopes[:, 0]] * ratios]
    column_centre, column_spread = np.array([known[name] for name in structure.columns]).T
    return Units(centre, spread, column_centre, column_spread, error, known)


def check_priors(structure: Structure, settings: ChainSettings) -> None:
    rows = {row.name: row for row in structure.free}
    for name, stated in settings.priors.items():
        check_prior_name(name, structure.free)
        row = rows[name]
        if row.op == "~~" and not row.is_variance:
            raise InputError(f"the covariance '{name}' has no prior of its own. Set lkj instead.")
        if row.op == "~1" and row.level == 1 and row.lhs in structure.process.series:
            raise InputError(f"the intercept '{name}' has no prior of its own. Remove it.")
        if row.is_variance and stated.mean <= 0:
            raise InputError(f"the prior of the variance '{name}' needs a mean above 0. Raise it.")


def _drift(structure: Structure, units: Units) -> float:
    """Return by how many times its unit a factor's predictors can carry its mean from 0.

    The priors of the intercepts below a factor widen by that, since they are taken at 0.
    """
    paths = [row for row in structure.between if row.op == "~" and row.lhs in structure.factors]
    return 1 + sum(abs(units.known[row.rhs][0]) / units.known[row.rhs][1] for row in paths)


def _measurement_prior(structure: Structure, units: Units, width: float, scale: float) -> Floats:
    known, series, measurement = units.known, structure.process.series, structure.measurement
    out = []
    for row in measurement.free:
        outcome, source = row.ends
        if row.op == "~1":
            mean, unit = known[outcome][0], _drift(structure, units)
            paths = [path.rhs for path in measurement.rows if (path.lhs, path.op) == (outcome, "~")]
            unit += sum(abs(known[name][0]) / known[name][1] for name in paths)
        else:
            spread = units.spread[series.index(source)] if row.level == 1 else known[source][1]
            mean, unit = 0.0, 1 / spread
        out.append((mean, (width * unit * known[outcome][1]) ** -2))
    out += [(1.0, 0.5 / (scale * known[row.lhs][1]) ** 2) for row in measurement.errors]
    return np.array(out).reshape(-1, 2)


def prior_of(structure: Structure, units: Units, settings: ChainSettings) -> Prior:
    flat = settings.prior == "flat"
    p, m = len(structure.process.series), len(structure.variables)
    width, scale = (x * (FLAT if flat else 1.0) for x in (COEFFICIENT_SD, SD_SCALE))
    shared = np.c_[units.centre, (width * units.spread) ** -2]
    shared[p : 2 * p, 0] = 1.0
    shared[p : 2 * p, 1] = 0.5 / (scale * units.spread[:p]) ** 2
    first = len(structure.columns) - m
    centre, spread = units.column_centre[first:], units.column_spread[first:]
    # Under "flat", the shape makes the prior uniform over a block's matrices.
    shape = (np.diff(structure.block)[:, 0] + 1) / 2 if flat else np.ones(m)
    variance = np.c_[shape, 0.5 / (scale * spread) ** 2]

    precision = structure.is_free * (units.column_spread / (width * spread[:, None])) ** 2
    if not flat:
        # Wide priors on paths from badly measured effects would let these soak up the outcome's
        # residual variance, and would pull the effects' own variances toward 0.
        effects = [structure.columns.index(name) for name in structure.effects]
        free, errors = structure.is_free[:, effects], units.error[list(structure.effects.values())]
        shares = free * free.sum(axis=1, keepdims=True)
        precision[:, effects] = shares * (errors / (PER_ERROR * spread[:, None])) ** 2
    paths = [row for row in structure.between if row.op == "~" and row.rhs in structure.factors]
    below = [structure.cell(row)[0] for row in paths]
    precision[below, 0] /= _drift(structure, units) ** 2
    measurement = _measurement_prior(structure, units, width, scale)
    mean, anchor = np.zeros(precision.shape), np.tile(units.column_centre, (m, 1))
    mean[:, 0] = centre
    np.fill_diagonal(anchor[:, first:], 0.0)
    for row in structure.free:
        if not (stated := settings.priors.get(row.name)):
            continue
        law = stated.gamma if row.is_variance else stated.normal
        if (number := structure.measurement.numbers.get(row.key)) is not None:
            measurement[number] = law
        elif row in structure.coefficients:
            shared[structure.coefficients.index(row)] = law
        elif row.is_variance:
            variance[structure.cell(row)[0]] = law
        else:
            r, c = structure.cell(row)
            mean[r, c], precision[r, c] = law
            anchor[r, 1:] *= c > 0  # a stated prior is that of the intercept itself
    lkj = settings.lkj or (1.0 if flat else LKJ)
    return Prior(shared, mean, precision, anchor, variance, lkj, measurement)
