"""The deviance of a structure with random slopes as an objective, and the fits at its minimum."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.fitting.fitted import Ending, Fitted
from simstudy.engines.sem.fitting.slopes.origins import Origins
from simstudy.engines.sem.fitting.slopes.start import fill_start
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.objectives.objective import Objective
from simstudy.engines.sem.objectives.random_slopes.curvature import Curvature
from simstudy.engines.sem.objectives.random_slopes.deviance import Deviance, sums_for
from simstudy.engines.sem.objectives.random_slopes.model import GroupSlopes, groups_of
from simstudy.engines.sem.observed.classes import Clusters
from simstudy.engines.sem.observed.cluster_sums import Cells, cells_of
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.settings import ModelSettings
from simstudy.numerics.linalg.batched import inverse, is_definite, trace_of
from simstudy.numerics.optimise.query import Query

SPIKE = 1e12  # a cluster's covariance matrix has a thousandth of the variance that its rows add
FAR = 1e-3  # a step's squared length, in standard errors, after which the nodes are placed anew

Units = TypeVar("Units", Cells, Clusters)


@lru_cache(maxsize=256)
def compiled(structure: Structure) -> list[GroupSlopes]:
    return groups_of(structure.table, structure.layout, structure.numbers, structure.size)


class SlopesObjective(Objective):
    """The deviance. It remembers each data set's last evaluation, so a query names each once.

    Its parameters are those about `origins`.
    """

    def __init__(self, structure: Structure, samples: Sequence[Sample], bounded: bool) -> None:
        self.structure = structure
        self.samples = samples
        self.rows = np.sum([sample.rows for sample in samples], axis=0)
        self.usable = np.all([sample.usable for sample in samples], axis=0)
        self.origins = Origins(structure, samples, bounded)
        moments = [s.moments._replace(mean=s.moments.mean - self.origins.shifts) for s in samples]
        self.constants = structure.read_moments(structure.held, moments)
        self._usual, units = self._from_data(structure.stated_start, 1.0)
        groups = compiled(structure)
        sums = [
            sums_for(group, structure.layout, self._shifted(cells_of(sample)), own.mean)
            for group, sample, own in zip(groups, samples, moments, strict=True)
        ]
        self.deviance = Deviance(groups, sums, units, structure.free)
        self.curvature = Curvature(self._gradients, self._products, *self._usual.shape)
        self._last = np.full(self._usual.shape, np.nan)  # the point last evaluated, if feasible

    def _shifted(self, units: Units) -> Units:
        """Return cells or clusters with their means about the origins."""
        if not len(self.origins.moved):
            return units
        bounds = units.offsets
        if isinstance(units, Cells):
            bounds = np.searchsorted(units.cluster, bounds)
        return units._replace(mean=units.mean - self.origins.shifts.repeat(np.diff(bounds), axis=0))

    def _from_data(self, stated: Floats, covary: float) -> tuple[Floats, list[Floats]]:
        structure, units = self.structure, []
        theta = np.hstack([np.tile(stated, (len(self.rows), 1)), self.constants])
        with np.errstate(all="ignore"):
            for group, sample in zip(compiled(structure), self.samples, strict=True):
                assert sample.clusters
                clusters = self._shifted(sample.clusters)
                units.append(fill_start(group, structure.items, clusters, covary, theta))
        return np.nan_to_num(theta[:, : structure.free]), units

    def start(self, sets: Ints, given: Floats | None = None, covary: float = 1.0) -> Floats:
        if given is None and covary == 1:
            return self._usual[sets]
        stated = self.structure.first_values(given)
        start = self._from_data(stated, covary)[0][sets]
        fits = np.flatnonzero(np.isin(sets, self.origins.moved))
        if given is not None and len(fits):
            centred = self.origins.centred(sets[fits], np.tile(stated, (len(fits), 1)))
            start[fits] = np.where(np.isnan(centred), self._usual[sets[fits]], centred)
        return start

    def answer(self, sets: Ints, query: Query) -> None:
        fits = query.active
        own, point = sets[fits], query.point[fits]
        adapt = ~(self.curvature.squared_length(own, point - self._last[own]) < FAR)
        found = self.deviance.at(own, self.whole(own, point), adapt)
        self._last[own] = np.where(np.isfinite(found.value)[:, None], point, np.nan)
        query.value[fits] = found.value
        query.gradient[fits] = found.gradient
        query.doomed[fits] = found.spike > SPIKE
        self.curvature.answer(sets, query)

    def allow_rough(self, rough: bool) -> None:
        self.curvature.rough = rough

    def _gradients(self, sets: Ints, points: Floats) -> Floats:
        each = sets.repeat(points.shape[1])
        theta = self.whole(each, points.reshape(len(each), -1))
        return self.deviance.at(each, theta, False).gradient.reshape(points.shape)

    def scores_at(self, sets: Ints, theta: Floats) -> list[Floats]:
        """Return the derivatives of the clusters' deviances."""
        self._last[sets] = np.nan  # for the nodes move
        return self.deviance.scores(sets, self.whole(sets, theta), adapt=True)

    def refine(self, sets: Ints, theta: Floats) -> Bools:
        """Use more nodes where the quadrature is not accurate at `theta`, and say where."""
        self._last[sets] = np.nan
        return self.deviance.refine(sets, self.whole(sets, theta))

    def _products(self, sets: Ints, theta: Floats) -> tuple[Floats, Ints]:
        scores, q = self.deviance.scores(sets, self.whole(sets, theta), False), theta.shape[1]
        products = np.array([own.T @ own / 2 for own in scores]).reshape(-1, q, q)
        return products, np.array([len(own) for own in scores])

    def information(self, sets: Ints, theta: Floats) -> Floats:
        """Return the Hessians, or on a bound where one is not definite, the scores' products.

        Only if those are singular too do they get a ridge, which depends on the data's origins.
        """
        gradient, space = self.derivatives(sets, theta).gradient, self.structure.space(False)
        with np.errstate(all="ignore"):
            hessian = self.curvature.differences(sets, theta, gradient)
            lacking = ~is_definite(space.narrow(hessian))
            hessian[lacking] = self._products(sets[lacking], theta[lacking])[0]
            lacking = ~is_definite(space.narrow(hessian))
        hessian[lacking] = self.curvature.stand_in(sets[lacking], theta[lacking])
        return hessian


class SlopesFit(Fitted):
    """`theta` and the covariances are as stated; the search's point and scores are as centred."""

    objective: SlopesObjective
    covariance: Floats

    def __init__(self, objective: SlopesObjective, settings: ModelSettings, ending: Ending) -> None:
        super().__init__(objective, settings, ending)
        self.samples: Sequence[Sample] = objective.samples
        self.deviance = np.where(self.converged, self.found.value, np.nan)
        self.trace = np.full(len(self), np.nan)
        if settings.robust:
            bread = self.found.covariance
            self.covariance = bread @ self.meat @ bread
            self.trace = trace_of(bread, self.meat)
            # The trace counts the parameters on a bound too.
            self.trace[self.on_bound] = trace_of(self._released, self.meat[self.on_bound])
        if len(objective.origins.moved):
            self._restate(objective.origins)

    def _restate(self, origins: Origins) -> None:
        structure = self.structure
        held = structure.read_moments(structure.held, [own.moments for own in self.samples])
        self.theta = np.hstack([origins.stated(self.found.theta), held])
        self.covariance = origins.stated_covariance(self.found.theta, self.covariance)
        unit = origins.stated_units(self.found.theta, self.found.unit)
        self.found = self.found._replace(unit=unit)

    @cached_property
    def meat(self) -> Floats:
        meat = np.full(self.found.covariance.shape, np.nan)
        by_cluster = self.objective.scores_at(self.sets, self.found.theta[self.sets])
        for r, scores in zip(self.sets, by_cluster, strict=True):
            meat[r] = scores.T @ scores / 4
        return meat

    @cached_property
    def _released(self) -> Floats:
        """The inverse information of the fits on a bound, as if they had none."""
        sets, space = np.flatnonzero(self.on_bound), self.structure.space(False)
        if not len(sets):
            return self.found.covariance[sets]
        hessian = self.objective.information(sets, self.found.theta[sets])
        return 2 * space.widen(inverse(space.narrow(hessian)))

    def variances(self) -> Floats:
        """A latent predictor's moments also vary with those of the covariates beside it."""
        variances, structure = super().variances(), self.structure
        if not (structure.held and structure.has_latent_predictors):
            return variances
        implied = structure.implied(np.nan_to_num(self.theta))
        for k, row in structure.rows_of.items():
            g, level = structure.labels.index(row.group), row.level - 1
            given = structure.layout.conditioned[level]
            if given and structure.layout.is_moment_of(structure.predictors[g][level], row):
                ends = [structure.items.index(name or row.lhs) for name in (row.lhs, row.rhs)]
                with_given = implied[g][level].covariance[:, :, given]
                own = with_given[:, ends]
                shared = own @ inverse(with_given[:, given]) @ own.swapaxes(1, 2)
                first, both, second = shared[:, 0, 0], shared[:, 0, 1], shared[:, 1, 1]
                spread = first if row.op == "~1" else first * second + both**2
                variances[:, k] += spread / self.samples[g].counts[level]
        return variances

    def _free_bread(self) -> Floats:
        out = self.found.covariance.copy()
        out[self.on_bound] = self._released
        return out

    def free_covariance(self) -> Floats:
        """Return the inverse information, with no parameter held on its bound."""
        return self.objective.origins.stated_covariance(self.found.theta, self._free_bread())

    def unbounded_covariance(self) -> Floats:
        bread = self._free_bread()
        centred = bread @ self.meat @ bread if self.settings.robust else bread
        return self.objective.origins.stated_covariance(self.found.theta, centred)
