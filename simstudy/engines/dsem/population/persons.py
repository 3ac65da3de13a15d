"""The distribution of persons that a population's syntax states, and the one that is drawn."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import compress

import numpy as np

from simstudy.core import Bools, Floats, InputError
from simstudy.engines.dsem.model.process import as_path, causal_order, names_in, read_process
from simstudy.engines.dsem.model.stationary import Dynamics, stationary_covariance
from simstudy.engines.dsem.population.redrawing import (
    ACCURACY,
    Moments,
    kept_moments,
    mixed_moments,
)
from simstudy.models.lavaan.ram import Matrices
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.table import population_table, unique
from simstudy.sampling.binary import Binary, check_covariates
from simstudy.sampling.normal import least_varying, semidefinite_root

MOST_EXPLOSIVE = 0.25


class Law:
    """Normal person-level variables, some of which are the coefficients of a person's process."""

    def __init__(self, text: str, binary: tuple[tuple[str, float, float], ...] = ()) -> None:
        self.process = process = read_process(text)
        self.table = table = population_table(process.syntax)
        self.values = {row.key: row.value for row in table.rows if row.value is not None}
        self.between = between = [as_path(row) for row in table.rows if row.level == 2]
        named = unique((*names_in(between), *process.items * process.two_level))
        # Beside the columns, these hold the items' means and level 2's factors.
        self.observed = tuple(name for name in named if name not in process.effects)
        self.columns = tuple(
            name for name in self.observed if name not in (*process.items, *table.at(2).latent)
        )
        self.variables = (*process.effects, *self.observed)
        causal_order(self.variables, [row for row in between if row.op == "~"], "Remove one.")
        stated = {
            row.lhs for row in process.syntax.parameters if row.level == 2 and row.is_variance
        }
        for name in process.effects:
            if name not in stated and name not in process.series:
                raise InputError(
                    f"the random effect '{name}' needs a variance. Write it at level 2, as in "
                    f"'{name} ~~ 0.01*{name}'."
                )
        unstated = (Parameter(name, "~~", name, 2, value=1.0) for name in self.variables)
        direct, psi, intercepts = Matrices.of((*unstated, *between), self.variables)
        paths = np.eye(len(psi)) - direct
        root = semidefinite_root(psi)
        units = np.sqrt(np.outer(psi.diagonal(), psi.diagonal()))
        if (np.abs(root @ root.T - psi) > 1e-6 * units).any():
            names = ", ".join(compress(self.variables, least_varying(psi)))
            raise InputError(
                f"the variances and covariances at level 2 are impossible: the matrix of {names} "
                "is not positive semidefinite. Use smaller covariances."
            )
        self.mean, self.root = np.linalg.solve(paths, intercepts), np.linalg.solve(paths, root)
        self.stated = Moments(np.asarray(self.mean, float), self.root @ self.root.T)
        self.varies = self.stated.covariance.diagonal() > 0
        self.paths = paths  # which turn the variables into their residuals
        self.two_values = binary  # each binary covariate's name and values
        self.binary = None
        if values := {name: own for name, *own in binary}:
            outcomes = {row.lhs for row in between if row.op == "~" and row.value}
            check_covariates(values, self.columns, outcomes)
            self.binary = Binary(values, self.variables, *self.stated)
        self._read_within()

    def _read_within(self) -> None:
        process, p = self.process, len(self.process.series)
        self.shared = np.array([self.values.get(row.key, 0.0) for row in process.coefficients])
        variances = np.where(self.shared[p : 2 * p] > 0, self.shared[p : 2 * p], 1.0)
        self.shared[p : 2 * p], self.correlation = np.log(variances), np.eye(p)
        for row in process.covariances:
            j, k = process.pair(row)
            unit = 1.0 if process.is_correlation(row) else np.sqrt(variances[j] * variances[k])
            self.correlation[j, k] = self.correlation[k, j] = self.values[row.key] / unit
        if not semidefinite_root(self.correlation).diagonal().all():
            names = ", ".join(compress(process.series, least_varying(self.correlation)))
            raise InputError(
                f"the innovations' covariances are impossible. Use smaller ones for {names}. With "
                "a random variance, 'a ~~ b' is a correlation."
            )
        self.explosive, self.drawn = self._redrawn()
        if self.explosive > MOST_EXPLOSIVE:
            names = ", ".join(row.name for row in compress(process.coefficients, self._looped))
            raise InputError(
                f"{self.explosive:.0%} of the persons would have explosive dynamics, and at most "
                f"{MOST_EXPLOSIVE:.0%} may. Use smaller slopes {names}, or smaller variances."
            )
        if not process.two_level:
            intercepts = process.intercept_map(self.shared)
            for j in map(process.series.index, process.factors):  # whose means are 0
                intercepts[j] = np.eye(p)[j]
            self.shared[:p] = np.linalg.solve(intercepts, self.shared[:p])

    def answers(self, series: Floats, variables: Floats, rng: np.random.Generator) -> Floats:
        """Draw the items (rows, q), from the series (rows, p) and the variables (m, rows)."""
        process = self.process
        out = rng.standard_normal((len(series), len(process.items)))
        for y, column in zip(process.items, out.T, strict=True):
            column *= np.sqrt(self.values[1, "~~", y, y])
            if process.two_level:
                column += variables[self.variables.index(y)]
            else:
                column += self.values[1, "~1", y, ""]
        for row in process.loadings:
            factor = series[:, process.series.index(row.lhs)]
            out[:, process.items.index(row.rhs)] += self.values[row.key] * factor
        return out

    def persons(self, count: int, rng: np.random.Generator) -> Floats:
        """Draw the variables (m, count), explosive persons included."""
        variables = self.mean[:, None] + self.root @ rng.standard_normal((len(self.mean), count))
        if self.binary:
            self.binary.impose(rng, variables)
        return variables

    def dynamics(self, variables: Floats) -> tuple[Dynamics, Bools]:
        """Return these persons' processes, solved, and who among them is explosive."""
        coefficients = np.repeat(self.shared[:, None], variables.shape[1], axis=1)
        coefficients[list(self.process.effects.values())] = variables[: len(self.process.effects)]
        process = self.process.dynamics(coefficients, self.correlation)
        return process, ~np.isfinite(np.abs(stationary_covariance(process)).max(axis=(0, 1)))

    @cached_property
    def _looped(self) -> Bools:
        """Mark the coefficients that are slopes on a loop. No other makes a person explosive."""
        process, p = self.process, len(self.process.series)
        to, of = process.slopes[:, 0], process.slopes[:, 1] % p
        reaches = np.eye(p, dtype=bool)
        reaches[to, of] = True
        return np.linalg.matrix_power(reaches, p)[of, to] & (np.arange(len(to)) >= 2 * p)

    def _redrawn(self) -> tuple[float, Moments]:
        """Return the share of explosive persons, and the moments of the others."""
        process, looped = self.process, self._looped
        slopes = [i for i, k in enumerate(process.effects.values()) if looped[k] and self.varies[i]]

        def is_explosive(values: Floats) -> Bools:
            variables = np.repeat(self.mean[:, None], len(values), axis=1)
            variables[slopes] = values.T
            return self.dynamics(variables)[1]

        state = len(process.series) * process.lags
        if self.binary and self.binary.slopes[slopes].any():
            return mixed_moments(self.stated, self.binary, slopes, is_explosive, state)
        return kept_moments(self.stated, slopes, is_explosive, state)

    def moved(self) -> Iterator[tuple[str, float, float]]:
        """Yield the name, stated value and drawn value of each moment that redrawing changes."""
        stated, drawn = self.stated, self.drawn
        least = ACCURACY * np.sqrt(stated.covariance.diagonal())
        for i, name in enumerate(self.variables):
            if abs(drawn.mean[i] - stated.mean[i]) > least[i]:
                yield f"mean of {name}", stated.mean[i], drawn.mean[i]
            for j in range(i, len(least)):
                before, after = stated.covariance[i, j], drawn.covariance[i, j]
                if abs(after - before) > least[i] * least[j] / ACCURACY:
                    pair = f"covariance of {name} and {self.variables[j]}"
                    yield f"variance of {name}" if i == j else pair, before, after

    def constant(self, value: float) -> Floats:
        """Return a number as weights on 1 and on the variables."""
        return np.r_[value, np.zeros(len(self.variables))]

    @cached_property
    def combinations(self) -> Floats:
        """Each coefficient's weights on 1 and on the variables that vary."""
        weights = np.array([self.constant(value) for value in self.shared])
        for i, k in enumerate(self.process.effects.values()):
            weights[k] = (
                np.eye(weights.shape[1])[1 + i] if self.varies[i] else self.constant(self.mean[i])
            )
        return weights

    @cached_property
    def within(self) -> list[Parameter]:
        """The paths of level 1 that are not 0 for everyone, and its covariances."""
        pairs = zip(self.process.coefficients, self.combinations, strict=True)
        paths = [row for row, weights in pairs if row.op == "~" and weights.any()]
        return paths + list(self.process.covariances)


law_of = lru_cache(maxsize=1024)(Law)
