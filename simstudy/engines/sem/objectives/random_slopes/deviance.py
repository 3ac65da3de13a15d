"""A model with random slopes together with the data of its groups."""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.objectives.random_slopes.integration import Nodes
from simstudy.engines.sem.objectives.random_slopes.likelihood import Answers, Points, evaluate
from simstudy.engines.sem.objectives.random_slopes.model import GroupSlopes, observed_at
from simstudy.engines.sem.observed.cluster_sums import Cells, ClusterSums, cluster_sums
from simstudy.numerics.quadrature import gauss_hermite
from simstudy.numerics.simd import lanes

# The rules' points for each slope, by the number of slopes that are integrated.
POINTS = {
    0: (1, 1, 1, 1, 1),
    1: (7, 13, 27, 61, 121),
    2: (7, 11, 17, 27, 41),
    3: (5, 7, 9, 13, 17),
    4: (4, 5, 7, 9, 11),
}
FINEST = 4
ACCURATE = 2e-5  # the error that quadrature may leave in the deviance
FLOOR = 1e-10  # what is added to an integrated slope's variance, in its squared unit


def sums_for(group: GroupSlopes, layout: Layout, cells: Cells, means: Floats) -> ClusterSums:
    """Return the sums about the items' `means` (R, p). What a slope multiplies keeps its origin."""
    first, second = (
        np.array([layout.items.index(name) for name in own], np.int64)
        for own in observed_at(layout)
    )
    regressors = group.model.terms["regressor"].astype(np.int64)
    origin = means.copy()
    origin[:, first[regressors[regressors > 0] - 1]] = 0.0
    return cluster_sums(cells, first, second, origin)


@cache
def _rule(points: int, k: int) -> tuple[Floats, Floats]:
    """Return the nodes of a product rule, and their penalties."""
    rule = gauss_hermite(points)
    grid = np.indices((points,) * k).reshape(k, points**k).T
    nodes = np.ascontiguousarray(rule.nodes[grid])
    return nodes, -(2 * np.log(rule.weights[grid]) + nodes**2).sum(axis=1)


class Deviance:
    """-2 log L given the covariates. `units` (R, k) are those of each group's integrated slopes."""

    def __init__(
        self,
        groups: Sequence[GroupSlopes],
        sums: Sequence[ClusterSums],
        units: Sequence[Floats],
        free: int,
    ) -> None:
        self.models = [group.model for group in groups]
        self.sums = sums
        self.free = free
        self.floors = [np.ascontiguousarray(FLOOR * own**2) for own in units]
        self.placings = [
            lanes.aligned(own.blocks[-1], model.integrated, model.integrated + 1)
            for own, model in zip(sums, self.models, strict=True)
        ]
        self.integrates = any(model.integrated for model in self.models)
        # Each data set's place in POINTS. The slope of a factor has the less normal posterior.
        paths = ((row, group.table.latent) for group in groups for row in group.table.rows)
        of_factor = any(row.random and row.rhs in latent for row, latent in paths)
        self.fineness = np.full(len(units[0]), int(of_factor))

    def at(
        self, sets: Ints, theta: Floats, adapt: Bools | bool, by_cluster: bool = False
    ) -> Answers:
        """Evaluate at whole thetas. Nodes stay where they were last put, unless told to `adapt`.

        The scores are those of each group's clusters in turn, with rounding errors in spare places.
        """
        points = Points(np.ascontiguousarray(theta), sets, np.full(len(sets), adapt))
        fineness = self.fineness[sets]
        if not fineness.any():
            return self._by_rule(points, 0, by_cluster)
        rules = np.unique(fineness).tolist()
        parts = [
            self._by_rule(Points(*(own[fineness == rule] for own in points)), rule, by_cluster)
            for rule in rules
        ]
        back = np.argsort(np.argsort(fineness, kind="stable"))
        return Answers(*(np.concatenate(own)[back] for own in zip(*parts, strict=True)))

    def _by_rule(self, points: Points, fineness: int, by_cluster: bool) -> Answers:
        count, q = len(points.sets), self.free
        out = Answers(np.zeros(count), np.zeros((count, q)), np.zeros(count), np.empty(0))
        scores = []
        for g, (model, sums) in enumerate(zip(self.models, self.sums, strict=True)):
            rule = _rule(POINTS[model.integrated][fineness], model.integrated)
            nodes = Nodes(*rule, self.floors[g], self.placings[g])
            places = np.diff(sums.blocks).max() * lanes.WIDTH if by_cluster else 0
            scores.append(np.zeros((count, places, q + 1)))
            evaluate(model, sums, nodes, points, out._replace(scores=scores[-1]))
        return out._replace(scores=np.concatenate(scores, axis=1))

    def scores(self, sets: Ints, theta: Floats, adapt: bool) -> list[Floats]:
        """Return each data set's scores (clusters, q), whatever the sizes of the others."""
        found = self.at(sets, theta, adapt, by_cluster=True).scores[:, :, :-1]
        return [own[real] for own, real in zip(found, self._real[sets], strict=True)]

    @cached_property
    def _real(self) -> Bools:
        """Mark the places among each data set's scores that are a cluster's."""
        marks = []
        for sums in self.sums:
            filled = (sums.products[sums.cells[:-1], 0, 0] > 0).sum(axis=1)
            clusters = np.add.reduceat(filled, sums.blocks[:-1])
            marks.append(np.arange(np.diff(sums.blocks).max() * lanes.WIDTH) < clusters[:, None])
        return np.hstack(marks)

    def refine(self, sets: Ints, theta: Floats) -> Bools:
        """Give each data set the first rule that agrees with the next; say which got a new one."""
        before = self.fineness[sets]
        fits = np.flatnonzero(self.integrates & (before < FINEST))
        value = self.at(sets[fits], theta[fits], True).value
        while len(fits):
            self.fineness[sets[fits]] += 1
            finer = self.at(sets[fits], theta[fits], False).value
            differs = np.abs(finer - value) > ACCURATE
            self.fineness[sets[fits[~differs]]] -= 1
            going = differs & (self.fineness[sets[fits]] < FINEST)
            fits, value = fits[going], finer[going]
        return self.fineness[sets] > before
