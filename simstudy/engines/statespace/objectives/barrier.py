"""Keep S, the covariance matrix of innovations and residuals, semidefinite.

Adding -weight log|S| to the deviance does so whatever is fixed or tied. As the weight falls, the
minimum moves to the constrained one, and ends within the weight of it for each binding constraint.
"""

import numpy as np

from simstudy.core import Bools, Floats
from simstudy.engines.statespace.model.structure import Structure
from simstudy.numerics.optimise.query import Query
from simstudy.sampling.normal import least_varying

WEIGHTS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)


class Shocks:
    """The variances and covariances among a structure's values, apart from the covariates'."""

    def __init__(self, structure: Structure) -> None:
        rows = {
            i: r
            for i, r in enumerate(structure.rows)
            if r.op == "~~" and r.lhs not in structure.covariates
        }
        self.structure, self.places = structure, list(rows)
        self.names = names = [row.lhs for row in rows.values() if row.is_variance]
        self.size, self.variances = len(names), [structure.index(name, "~~") for name in names]
        self.a = np.array([names.index(row.lhs) for row in rows.values()])
        self.b = np.array([names.index(row.rhs) for row in rows.values()])

    def standardised(self, values: Floats) -> tuple[Floats, Floats]:
        """Return S in units of its SDs, and those. A variance that is not positive has unit 1."""
        matrix = np.zeros((*values.shape[:-1], self.size, self.size))
        matrix[..., self.a, self.b] = matrix[..., self.b, self.a] = values[..., self.places]
        sd = np.sqrt(np.where(values[..., self.variances] > 0, values[..., self.variances], 1.0))
        return matrix / (sd[..., :, None] * sd[..., None, :]), sd

    def are_proper(self, values: Floats) -> Bools:
        least = values[..., self.variances].min(axis=-1)
        roots = np.linalg.eigvalsh(self.standardised(values)[0])
        return (least >= 0) & (roots[..., 0] > -1e-9)

    def at_fault(self, values: Floats) -> Bools:
        """Mark the variables (R, names) that are nearest to making any subject's S singular."""
        matrices = self.standardised(np.nan_to_num(values))[0]
        worst = np.linalg.eigvalsh(matrices)[..., 0].argmin(axis=1)
        return least_varying(matrices[np.arange(len(values)), worst])

    def _factored(self, theta: Floats) -> tuple[Floats, Floats]:
        """Return log|S| (R,) over all subjects, NaN unless S is definite, and the inverses."""
        numbers, fixed = self.structure.parameters[:2]
        values = self.structure.values(np.nan_to_num(theta))
        values[..., self.variances] += ((numbers < 0) & (fixed == 0))[:, self.variances]
        matrix, sd = self.standardised(values)
        definite = np.linalg.eigvalsh(matrix)[..., 0] > 1e-14
        matrix[~definite] = np.eye(self.size)
        logs = np.linalg.slogdet(matrix)[1] + 2 * np.log(sd).cumsum(axis=-1)[..., -1]
        inverse = np.linalg.inv(matrix) / (sd[..., :, None] * sd[..., None, :])
        return np.where(definite, logs, np.nan).cumsum(axis=1)[:, -1], inverse

    def log_determinant(self, theta: Floats) -> Floats:
        return self._factored(theta)[0]

    @np.errstate(over="ignore", invalid="ignore")  # the search stalls if a variance vanishes
    def add_barrier(self, query: Query, weight: float) -> None:
        fits, arrow = query.active, self.structure.parameters.arrow
        logs, inverse = self._factored(query.point[fits])
        query.value[fits] -= weight * logs
        for g, numbers in enumerate(self.structure.parameters.numbers[:, self.places]):
            k, a, b = (each[numbers >= 0] for each in (numbers, self.a, self.b))
            w = inverse[:, g]
            times = np.where(a == b, 1.0, 2.0)
            cells = (k[:, None], arrow.diagonal[k])
            pairs = (
                w[:, a[:, None], a] * w[:, b[:, None], b]
                + w[:, a[:, None], b] * w[:, b[:, None], a]
            )
            scale = weight / 2 * np.outer(times, times) * (arrow.copies[cells] > 0)
            np.add.at(query.gradient, (fits[:, None], k), -weight * times * w[:, a, b])
            np.add.at(query.hessian, (fits[:, None, None], *cells), scale * pairs)
