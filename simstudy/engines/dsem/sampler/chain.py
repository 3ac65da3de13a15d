"""One Markov chain: its start, its arrays, and its draws as the model's parameters."""

import numpy as np

from simstudy.core import Floats, InputError, Ints
from simstudy.engines.dsem.model.stationary import stationary_covariance
from simstudy.engines.dsem.model.structure import FIXED, Structure
from simstudy.engines.dsem.observed.sample import Sample
from simstudy.engines.dsem.sampler.priors import Units
from simstudy.engines.dsem.sampler.state import Between, Observations, Prior, Scratch, Work
from simstudy.engines.dsem.sampler.sweep import Layout, State, run_sweeps


def _views(values: Floats | Ints, shapes: list[tuple[int, int]]) -> list[np.ndarray]:
    parts = np.split(values, np.cumsum([a * b for a, b in shapes])[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _observations(sample: Sample, means: Floats, lags: int) -> Observations:
    (persons, p), lengths = sample.means.shape, np.diff(sample.bounds)
    steps, series = np.nonzero(np.isnan(sample.values))
    owner = np.searchsorted(sample.bounds, steps, "right") - 1
    values, d = sample.values.copy(), p * (lags + 1)
    values[steps, series] = means[series, owner]
    return Observations(
        values.ravel(),
        sample.bounds,
        np.c_[steps - sample.bounds[owner], series],
        np.searchsorted(steps, sample.bounds),
        (lengths - lags).astype(float),
        np.zeros((d, persons)),
        np.zeros((d, d, persons)),
        np.zeros((d - p, persons)),
    )


class Chain:
    def __init__(
        self,
        structure: Structure,
        sample: Sample,
        units: Units,
        prior: Prior,
        warmup: int,
        rng: np.random.Generator,
    ) -> None:
        self.structure, self.prior, self.rng = structure, prior, rng
        self.sweeps = 0
        process, (persons, p) = structure.process, sample.means.shape
        m, columns = structure.equations.shape
        shapes = [(len(structure.roles), persons), (p, p), (m, columns), (m, m)]
        shapes.append((1, structure.measurement.size))
        values = np.zeros(sum(a * b for a, b in shapes))
        coefficients, correlation, equations, covariance, (self.measured,) = _views(values, shapes)
        np.fill_diagonal(correlation, 1.0)
        pairs = [process.pair(row) for row in structure.covariances if row.value is None]
        kept = self._places(*_views(np.arange(len(values)), shapes))
        places = np.array(pairs, np.int64).reshape(-1, 2)
        self.layout = Layout(
            structure.roles, places, kept, values, warmup, np.ones(len(coefficients))
        )
        self.process = process.dynamics(coefficients, correlation)
        self._start_within(sample, units)
        self.seen = _observations(sample, coefficients[:p], process.lags)
        if (q := structure.trend) >= 0:
            self.process = self.process._replace(trend=q)
            self.process.line[0, q] = self.seen.values[sample.bounds[:-1] * p + q] - coefficients[q]
            self.process.line[1, q] = 1.0
        self.between = self._start_between(sample, units, equations, covariance)
        d, k = len(self.seen.centre), len(coefficients)
        wide = (np.zeros((*shape, persons)) for shape in ((d, d), (p, p), (d,), (k,), (2, k)))
        self.work = Work(np.eye(p), *wide, *np.zeros((len(Work._fields) - 6, persons)))
        size = max(columns + m, d + 1, 5)
        most = max([size, *(structure.is_free[lo:hi].sum() for lo, hi in structure.block)])
        self.room = Scratch(
            np.zeros((7, most, most)),
            np.zeros((6, most)),
            np.zeros((size, persons)),
            np.zeros((most, 2), np.int64),
        )

    def _places(self, *arrays: Ints) -> Ints:
        """Return the places of the free parameters, and then of the first person's coefficients."""
        coefficients, correlation, equations, covariance, (measured,) = arrays
        structure, places = self.structure, []
        for row in structure.free:
            if row.key in structure.measurement.numbers:
                places.append(measured[structure.measurement.numbers[row.key]])
            elif row in structure.coefficients:
                places.append(coefficients[structure.coefficients.index(row), 0])
            elif row.level == 1:
                places.append(correlation[structure.process.pair(row)])
            else:
                places.append((covariance if row.op == "~~" else equations)[structure.cell(row)])
        return np.r_[places, coefficients[:, 0]].astype(np.int64)

    def _start_within(self, sample: Sample, units: Units) -> None:
        """Start around each person's own mean and variance, at a distance that the chain draws."""
        structure, p, out = self.structure, len(self.process.scale), self.process.coefficients
        out[:] = units.centre[:, None]
        own_variance = np.nan_to_num(sample.counts * sample.variances) + sample.within_variance
        own = np.r_[sample.means.T, np.log(own_variance / (sample.counts + 1)).T]
        np.copyto(out[: 2 * p], own, where=(structure.roles[: 2 * p, None] >= 0) & ~np.isnan(own))
        shift = units.spread * self.rng.uniform(-0.5, 0.5, len(out))
        shift[2 * p :] *= p / max(len(out) - 2 * p, p)
        for k in np.flatnonzero(structure.roles == FIXED):
            row, shift[k] = structure.coefficients[k], 0.0
            if not np.isnan(value := row.value or 0.0):
                out[k] = np.log(value) if row.is_variance else value
        for distance in (1.0, -1.0):  # the second takes the shift back
            out += distance * shift[:, None]
            if np.isfinite(stationary_covariance(self.process)).all():
                return
        raise InputError(
            "the fixed slopes make the series explosive. Free them, or use smaller ones."
        )

    def _start_latent(self, sample: Sample, units: Units, data: Floats, equations: Floats) -> None:
        """Start what factors add to the model, with their parts of level 2's z and A."""

    def _start_between(
        self, sample: Sample, units: Units, equations: Floats, covariance: Floats
    ) -> Between:
        structure, (m, columns) = self.structure, equations.shape
        data = np.ones((columns, len(sample.codes)))
        for name, k in structure.effects.items():
            data[structure.columns.index(name)] = self.process.coefficients[k]
        for name, values in zip(structure.observed, sample.observed, strict=True):
            data[structure.columns.index(name)] = values
        missing = np.isnan(data)
        data = np.where(missing, units.column_centre[:, None], data)
        equations[:] = structure.equations
        self._start_latent(sample, units, data, equations)
        equations[:, 0] -= structure.is_free[:, 0] * (equations @ data.mean(axis=1))
        spread = units.column_spread[columns - m :] * self.rng.uniform(0.1, 0.5, m)
        variances = np.mean((equations @ data) ** 2, axis=1) + spread**2
        np.fill_diagonal(covariance, variances)
        return Between(
            data,
            missing[columns - m :],
            equations,
            structure.is_free,
            covariance,
            np.diag(1 / variances),
            structure.block,
            structure.followers,
        )

    @property
    def state(self) -> State:
        arrays = self.process, self.seen, self.work, self.between, self.prior, self.room
        return State(self.layout, *arrays)

    def _run(self, out: Floats) -> None:
        run_sweeps(self.state, self.rng, self.sweeps, out)

    def advance(self, sweeps: int) -> Floats:
        """Run on, and return the draws of the free parameters, one in each column."""
        out = np.empty((len(self.layout.kept), sweeps))
        self._run(out)
        self.sweeps += sweeps
        return _parameters(self.structure, out)


def _parameters(structure: Structure, held: Floats) -> Floats:
    """Turn draws as the sampler holds them into the free parameters, along the first axis."""
    process, p = structure.process, len(structure.process.series)
    out, first = held[: len(structure.free)], held[len(structure.free) :]
    if not process.two_level:
        intercepts = np.einsum("...jk,k...->j...", process.intercept_map(first), first[:p])
    for values, row in zip(out, structure.free, strict=True):
        if row.key in structure.measurement.numbers:
            continue
        if row.level == 2:
            values *= 1 if row.op == "~~" or row in structure.coefficients else -1
        elif row.is_variance:
            np.exp(values, out=values)
        elif row.op == "~1":
            values[:] = intercepts[process.series.index(row.lhs)]
        elif row.op == "~~" and not process.is_correlation(row):
            values *= np.exp(0.5 * sum(first[p + j] for j in process.pair(row)))
    return out
