"""What a model's level 2 is in a population: first with its factors taken as observed, then not."""

import math
from collections.abc import Mapping

import numpy as np

from simstudy.core import Floats
from simstudy.engines.dsem.model.structure import Structure
from simstudy.engines.dsem.population.persons import Law
from simstudy.engines.dsem.population.redrawing import Moments
from simstudy.engines.dsem.truth.equations import EXACT, Regressions
from simstudy.models.lavaan.ram import Matrices
from simstudy.models.lavaan.scaling import rescaled
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.truth.rerouting import (
    INDIRECT,
    REROUTED,
    confounded,
    in_equations,
    indirect,
    rerouted,
)
from simstudy.models.lavaan.truth.solutions import Misfit, agreed, equivalents, polished

Values = dict[Parameter, float | str]  # or why there is none
Variables = Mapping[str, Floats]  # of the model's level 2, as combinations of the population's
UNIDENTIFIED = "the population does not identify it"
UNMATCHED = "a variable of it has no counterpart that varies there"


def cancelling_sum(terms: Floats | list[float]) -> float:
    """Add up, with exactly 0 where the terms cancel."""
    total = float(np.sum(terms))
    return total if abs(total) > EXACT * np.abs(terms).sum() else 0.0


def _same(variables: Variables) -> dict[str, int]:
    """Return the place in the population of each variable that is simply one of its own."""
    return {
        name: int(weights[1:].argmax())
        for name, weights in variables.items()
        if np.count_nonzero(weights) == 1 and math.isclose(weights[1:].sum(), 1)
    }


def _renamed(structure: Structure, law: Law, same: Mapping[str, int]) -> list[Parameter]:
    """Return the rows of level 2 that have those variables, under the population's names."""
    theirs = {"": ""} | {name: law.variables[k] for name, k in same.items()}
    rows = [row for row in structure.between if {row.lhs, row.rhs} <= theirs.keys()]
    return [row._replace(lhs=theirs[row.lhs], rhs=theirs[row.rhs]) for row in rows]


def is_confounded(structure: Structure, law: Law, variables: Variables) -> bool:
    return confounded(_renamed(structure, law, _same(variables)), law.between)


def between_values(structure: Structure, law: Law, variables: Variables) -> Values:
    rows = [row for row in structure.between if row.value is None]
    solution = _solution(structure, law, variables, rows)
    return solution or _generating(structure, law, variables, rows)


def _solution(
    structure: Structure, law: Law, variables: Variables, rows: list[Parameter]
) -> Values | None:
    """Solve level 2, unless it leaves out a confounder or cannot reproduce the stated moments."""
    names = structure.columns[1:]
    if not names or not set(names) <= set(variables):
        return None
    weights = np.array([variables[name] for name in names])
    if is_confounded(structure, law, variables):
        return None
    equations = Regressions(structure.covariates, structure.variables, structure.between)

    def solve(moments: Moments, aside: float = 0.0) -> tuple[dict[Parameter, float], bool]:
        covariance = weights[:, 1:] @ moments.covariance @ weights[:, 1:].T
        solution = equations.solve(covariance, aside, nearest=moments is not law.stated)
        terms = (equations.own - solution.paths) * (weights @ np.r_[1, moments.mean])
        return {
            row: cancelling_sum(terms[structure.variables.index(row.lhs)])
            if row.op == "~1"
            else equations.value(solution, row)
            for row in structure.between
        }, solution.exact

    def agree(a: float, b: float) -> bool:
        return math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-12)

    stated, exact = solve(law.stated)
    if not exact or not all(agree(v, r.value) for r, v in stated.items() if r.value is not None):
        return None
    other = solve(law.stated, aside=0.1)[0]
    drawn = stated if law.drawn is law.stated else solve(law.drawn)[0]
    return {row: drawn[row] if agree(stated[row], other[row]) else UNIDENTIFIED for row in rows}


def _residual(moments: Moments, outcome: int, predictors: list[int]) -> Floats:
    """Return the weights of the population's variables in the residual of a regression."""
    weights, sd = np.eye(len(moments.mean))[outcome], np.sqrt(moments.covariance.diagonal())
    by = [k for k in predictors if sd[k] > 0]
    correlation = moments.covariance[np.ix_(by, by)] / np.outer(sd[by], sd[by])
    slopes = np.linalg.lstsq(correlation, moments.covariance[by, outcome] / sd[by], 1e-10)[0]
    weights[by] -= np.where(np.abs(slopes) < EXACT * sd[outcome], 0.0, slopes) / sd[by]
    return weights


def _residuals(structure: Structure, law: Law, same: Mapping[str, int]) -> dict[str, Floats]:
    """Return the residual that each variable has in the population, unless it is rerouted.

    One that only one side predicts has that of the population's whole moments.
    """
    changed, found = rerouted(_renamed(structure, law, same), law.between), {}
    for name in same.keys() & set(structure.variables):
        paths = [r for r in structure.between if (r.lhs, r.op) == (name, "~") and r.value != 0]
        own, ours = same[name], {same[row.rhs] for row in paths if row.rhs in same}
        parents = set(np.flatnonzero(law.paths[own]).tolist()) - {own}
        if bool(paths) != bool(parents) and all(r.rhs in same and r.value is None for r in paths):
            found[name] = _residual(law.drawn, own, sorted(ours))
        elif law.variables[own] not in changed:
            drawn, stated = (
                _residual(m, own, sorted(ours | parents)) for m in (law.drawn, law.stated)
            )
            moved = ~np.isclose(drawn, stated, rtol=EXACT, atol=0)
            found[name] = law.paths[own] + moved * (drawn - stated)
    return found


def _generating(
    structure: Structure, law: Law, variables: Variables, rows: list[Parameter]
) -> Values:
    """Match level 2 with the population's parameters of the same meaning."""
    constant = {name: weights[0] for name, weights in variables.items() if not weights[1:].any()}
    same = _same(variables)
    residuals, found = _residuals(structure, law, same), Values()
    bypassed = indirect(_renamed(structure, law, same), law.between)
    for row in rows:
        if in_equations(row, constant):
            found[row] = constant[row.lhs] if row.op == "~1" else 0.0
        elif not {row.lhs, row.rhs} <= {"", *same}:
            found[row] = UNMATCHED
        elif in_equations(row, same.keys() - residuals.keys()):
            found[row] = REROUTED
        elif row.op == "~" and tuple(law.variables[same[n]] for n in row.ends) in bypassed:
            found[row] = INDIRECT
        elif row.op == "~":
            found[row] = -residuals[row.lhs][same[row.rhs]]
        elif row.op == "~1":
            found[row] = cancelling_sum(residuals[row.lhs] * law.drawn.mean)
        else:
            found[row] = cancelling_sum(
                np.outer(residuals[row.lhs], residuals[row.rhs]) * law.drawn.covariance
            )
    return found


class FactorEquations:
    """The paths and covariances of level 2, as matrices over its covariates and variables.

    Called with points (K, q), which are in `units`, it measures their misfit.
    """

    def __init__(
        self, structure: Structure, law: Law, variables: Variables, held: Mapping[str, float]
    ) -> None:
        """`held` are the values of the labels that level 1 settles."""
        self.structure, self.names = structure, structure.columns[1:]
        manifest = np.flatnonzero([name not in structure.factors for name in self.names])
        self.pairs = manifest[np.array(np.tril_indices(len(manifest)))]
        weights = np.array([self._stand_in(name, variables) for name in self.names])
        self.mean = weights @ np.r_[1, law.drawn.mean]
        self.covariance = weights[:, 1:] @ law.drawn.covariance @ weights[:, 1:].T
        self.sd = np.sqrt(np.where(self.covariance.diagonal() > 0, self.covariance.diagonal(), 1))
        rows = (
            row._replace(value=held.get(row.label or "", row.value)) for row in structure.between
        )
        self.rows = [row for row in rows if row.op != "~1"]
        self.free = {row.label or row.key: row for row in self.rows if row.value is None}
        sds = dict(zip(self.names, self.sd, strict=True))
        self.units = 1 / np.array([rescaled(r, 1.0, sds.__getitem__) for r in self.free.values()])

    def _stand_in(self, name: str, variables: Variables) -> Floats:
        """Return a variable, or for a factor its marker in the factor's units."""
        if marker := self.structure.markers.get((2, name)):
            return self._stand_in(marker.rhs, variables) / (marker.value or 1.0)
        return variables[name]

    def cell(self, row: Parameter) -> tuple[int, int]:
        return self.names.index(row.lhs), self.names.index(row.rhs)

    def matrices(self, theta: Floats) -> Matrices:
        values, k = dict(zip(self.free, theta, strict=True)), len(self.structure.covariates)
        rows = (
            row._replace(value=values.get(row.label or row.key, row.value)) for row in self.rows
        )
        found = Matrices.of(rows, self.names)
        found.residual[:k, :k] = self.covariance[:k, :k]
        return found

    def _gaps(self, point: Floats) -> tuple[Floats, Floats]:
        """Return the standardised gaps of the covariances, and their Jacobian (q, gaps)."""
        matrices, (i, j) = self.matrices(point * self.units), self.pairs
        total = matrices.total
        implied = total @ matrices.residual @ total.T
        slopes = {key: np.zeros(len(i)) for key in self.free}
        for row in (row for row in self.rows if row.value is None):
            a, b = self.cell(row)
            other = implied[:, b] if row.op == "~" else total[:, b] / (1 + (a == b))
            slopes[row.label or row.key] += total[i, a] * other[j] + total[j, a] * other[i]
        size = self.sd[i] * self.sd[j]
        jacobian = np.reshape([*slopes.values()], (-1, len(i))) * self.units[:, None]
        return (implied - self.covariance)[i, j] / size, jacobian / size

    def __call__(self, points: Floats) -> Misfit:
        gaps, slopes = map(np.array, zip(*map(self._gaps, points), strict=True))
        return Misfit(
            np.linalg.norm(gaps, axis=1), np.vecdot(slopes, gaps[:, None]), slopes @ slopes.mT
        )

    def guess(self, row: Parameter) -> float:
        """Return a start value, with each factor as half of its marker."""
        a, b = self.cell(row)
        return float(self.covariance[a, b] / (2 if row.op == "~~" else self.sd[b] ** 2))

    def intercepts(self, theta: Floats) -> Floats:
        """Return those that give the means, where the factors' own are 0."""
        paths, mean = np.eye(len(self.names)) - self.matrices(theta).paths, self.mean.copy()
        factors = [self.names.index(name) for name in self.structure.factors]
        mean[factors] = 0.0
        mean[factors] = np.linalg.solve(paths[np.ix_(factors, factors)], -paths[factors] @ mean)
        return np.array([cancelling_sum(terms) for terms in paths * mean])


def factor_solution(equations: FactorEquations, generating: Values) -> Values:
    """Return what changes if the model reproduces level 2: other or unidentified values."""
    pairs = ((generating.get(row), row) for row in equations.free.values())
    start = np.array([v if isinstance(v, float) else equations.guess(row) for v, row in pairs])
    (point,), at = polished(equations, start[None] / equations.units)
    if not at.length[0] < EXACT:
        return {}
    point = np.where(np.abs(point) < 10 * EXACT, 0.0, point)
    thetas = equivalents(equations, point, at.information[0]) * equations.units
    paths, residual, _ = equations.matrices(agreed(thetas, equations.units))
    if (residual.diagonal() < 0).any():  # which the sampler's variances never are
        return {}
    intercepts = np.array([equations.intercepts(theta) for theta in thetas])
    known, out = agreed(intercepts, equations.sd), Values()
    for row in equations.structure.between:
        k = equations.names.index(row.lhs)
        if row.value is None:
            matrix = paths if row.op == "~" else residual
            value = known[k] if row.op == "~1" else matrix[equations.cell(row)]
            out[row] = UNIDENTIFIED if math.isnan(value) else value
        elif row.op == "~1" and not np.isclose(intercepts[0, k], row.value):
            return {}
    return out
