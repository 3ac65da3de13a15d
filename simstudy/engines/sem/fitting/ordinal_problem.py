"""An ordinal model together with the statistics of its groups, and the search for its minimum."""

from functools import lru_cache

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.fitting.start import start_covariances
from simstudy.engines.sem.model.ordinal import OrdinalStructure
from simstudy.engines.sem.model.statistics import Kind, covariance_matrices
from simstudy.engines.sem.objectives.least_squares import LeastSquares
from simstudy.engines.sem.observed.sample import Targets
from simstudy.engines.sem.settings import Search
from simstudy.models.lavaan.syntax.ordinal import SCALE
from simstudy.numerics.linalg.batched import diagonal
from simstudy.numerics.optimise.query import End, Minimum

THRESHOLD_UNIT = 0.01  # about the error of a threshold, for the steps of numerical derivatives
RESTARTS = 2


@lru_cache(maxsize=256)
def _located(structure: OrdinalStructure) -> list[tuple[int, int, int]]:
    """Return the thresholds and means that are statistics too: place, group and statistic."""
    statistics = structure.statistics
    place = {statistics.names[i]: int(i) for i in np.flatnonzero(statistics.kind <= Kind.mean)}
    return [
        (k, structure.labels.index(row.group), place[name])
        for k, row in structure.rows_of.items()
        if (name := row._replace(group="").name) in place
    ]


def _targets(structure: OrdinalStructure, values: Floats) -> tuple[Targets, Floats]:
    """Return one group's covariances on the model's scale, and the within SDs of its y*.

    Under theta that SD depends on the communality, for which the item's best correlation stands.
    """
    p = len(structure.items)
    items = structure.item_places
    ordinal = structure.ordinal_places
    matrices = np.tile(np.eye(p), (2, len(values), 1, 1))
    matrices[:, :, items[:, None], items] = covariance_matrices(structure.variables, values)
    variances = diagonal(matrices[0] + matrices[1])
    sds = np.ones((len(values), p))
    if not structure.ordinal.delta:
        indicators = structure.table.at(1).sides("=~", "rhs")
        explained = [structure.items[i] in indicators for i in ordinal]
        correlations = np.abs(matrices[0]) / np.sqrt(variances[:, None]) * (1 - np.eye(p))
        communalities = np.clip(correlations[:, ordinal].max(axis=2), 0.05, 0.85) * explained
        sds[:, ordinal] = 1 / np.sqrt(1 - communalities)
    for matrix in matrices:
        matrix[:, range(p), range(p)] = np.maximum(diagonal(matrix), 0.01 * variances)
    matrices *= sds[:, :, None] * sds[:, None]
    return Targets(tuple(matrices), sds * np.sqrt(variances)), sds


class OrdinalProblem(LeastSquares):
    """Starts and minima are of all free parameters, though only some are searched."""

    def start(self, sets: Ints, given: Floats | None = None, covary: float = 1.0) -> Floats:
        structure = self.structure
        theta = np.full((len(sets), structure.size), np.nan)
        free = theta[:, : structure.free]
        free[:] = structure.first_values(given)
        values = [np.nan_to_num(own[sets]) for own in self.values]
        targets, sds = zip(*(_targets(structure, own) for own in values), strict=True)
        start_covariances(structure, targets, np.arange(len(sets)), covary, theta)
        rest = np.zeros(free.shape)
        rest[:, [k for k, row in structure.rows_of.items() if row.op == SCALE]] = 1.0
        items = structure.item_places[structure.statistics.first]
        for k, g, i in _located(structure):
            rest[:, k] = values[g][:, i] * sds[g][:, items[i]]
        return np.where(np.isnan(free), rest, free)

    def maximise(self, sets: Ints, search: Search, start: Floats | None = None) -> Minimum:
        """The minima have no covariances yet."""
        found = self._minimise(sets, search, self.start(sets) if start is None else start)
        for _ in range(RESTARTS if start is None else 0):
            if not len(fits := np.flatnonzero(np.isin(found.end, (End.ridge, End.flat)))):
                break
            again = self._minimise(sets[fits], search, self._mirrored(found, fits))
            again.iterations[:] += found.iterations[fits]
            again.start[:] = found.start[fits]
            better = again.value < found.value[fits] - 1e-6
            found.put(fits[better], again.take(better))
        return found

    def _mirrored(self, found: Minimum, fits: Ints) -> Floats:
        """Return starts on the other side of the pole that the fits ran to.

        Loadings run to infinity as their factor's variance falls to zero, though the statistics
        pass smoothly. Beyond, all that runs off or vanishes like 1 / t or t has the other sign.
        """
        theta = found.theta[fits]
        start = found.start[fits]
        paths = [k for k, row in self.structure.rows_of.items() if row.key[1] == "~"]
        with np.errstate(all="ignore"):
            growth = np.nan_to_num(np.log(np.abs(theta / start)), posinf=0.0, neginf=0.0)
            largest = np.abs(growth[:, paths]).max(axis=1, initial=np.log(3), keepdims=True)
            powers = np.round(growth / largest)
        return theta * (-0.3) ** powers

    def _minimise(self, sets: Ints, search: Search, start: Floats) -> Minimum:
        searched = self.reduction.searched
        found = self.newton(sets, search, np.ascontiguousarray(start[:, searched]))
        with np.errstate(all="ignore"):
            theta = self.solved(sets, found.theta)
        unit = np.full(theta.shape, THRESHOLD_UNIT)
        unit[:, searched] = found.unit
        return found._replace(
            start=start,
            theta=theta,
            culprit=searched[found.culprit],
            unit=unit,
            covariance=np.zeros((*theta.shape, theta.shape[1])),
        )
