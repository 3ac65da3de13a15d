"""A model together with the samples of its groups: the normal likelihood."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.fitting.imputed_search import Approachable
from simstudy.engines.sem.fitting.restart import restart_factors
from simstudy.engines.sem.fitting.start import start_covariances
from simstudy.engines.sem.model.means import (
    centred_items,
    held_means,
    means_and_slopes,
    own_intercepts,
)
from simstudy.engines.sem.model.moments import Levels
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.objectives.choice import densities
from simstudy.engines.sem.objectives.densities import Scores
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.settings import Search
from simstudy.numerics.linalg.batched import least_squares
from simstudy.numerics.linalg.blocks import Blocks, Parts
from simstudy.numerics.optimise.query import Minimum, Query


@lru_cache(maxsize=256)
def blocks_of(structure: Structure, size: int) -> Blocks | None:
    """Return the groups' blocks among the free parameters, or among all of theta."""
    if size not in (structure.free, structure.size):
        return None
    models = structure.models if size == structure.free else structure.whole_models
    return Blocks.of([model.places for model in models], size)


class Problem(Approachable):
    """Its theta is that of the centred items (see `means`)."""

    def __init__(
        self, structure: Structure, samples: Sequence[Sample], held: Floats | None = None
    ) -> None:
        """`held` (R, rows) has the held rows' values; by default, the samples' moments."""
        self.structure, self.samples = structure, samples
        self.rows = np.sum([sample.rows for sample in samples], axis=0)
        self.usable = np.logical_and.reduce([sample.usable for sample in samples])
        self.base: Floats = sum(sample.base for sample in samples)  # type: ignore[assignment]
        if held is None:
            held = structure.read_moments(structure.held, [sample.moments for sample in samples])
        self.offsets = np.where(centred_items(structure), samples[0].moments.mean, 0.0)
        self.constants = np.ascontiguousarray(held - self.offsets @ held_means(structure))
        if structure.space(False).basis is None:
            self.blocks = blocks_of(structure, structure.free)

    @cached_property
    def units(self) -> Floats:
        """The items' SDs in all groups, (R, G p)."""
        return np.hstack([sample.targets.sds for sample in self.samples])

    def answer(self, sets: Ints, query: Query) -> None:
        """Answer a query about the free parameters, or about all of theta."""
        models, constants = self.structure.models, self.constants
        if query.point.shape[1] > self.structure.free:
            models, constants = self.structure.whole_models, np.empty((len(constants), 0))
        for g, (model, sample) in enumerate(zip(models, self.samples, strict=True)):
            for density, fits in densities(model, sample, self.offsets, sets, query.active):
                if g == 0:
                    density.begin(self.base, constants, sets, fits, query)
                else:
                    density.add(constants, sets, fits, query)

    def answer_in(self, blocks: Blocks, sets: Ints, query: Query) -> Parts:
        """Each group answers about its own parameters alone."""
        fits, hessians = query.active, []
        query.value[fits] = self.base[sets[fits]]
        query.doomed[fits] = False
        query.gradient[fits] = 0
        for model, sample in zip(self.structure.models, self.samples, strict=True):
            count, q = len(sets), len(model.places)
            own = query._replace(gradient=np.zeros((count, q)), hessian=np.zeros((count, q, q)))
            alone = model._replace(places=np.arange(q))
            for density, some in densities(alone, sample, self.offsets, sets, fits):
                density.add(self.constants, sets, some, own)
            query.gradient[:, model.places] += own.gradient
            hessians.append(own.hessian[fits])
        return blocks.summed([model.places for model in self.structure.models], hessians)

    def scores(
        self, sets: Ints, implied: list[Levels], robust: bool, q: int, only_meat: bool = False
    ) -> Scores:
        """Return the scores of all groups together."""
        return self.total(
            self.scores_by_group(sets, implied, robust, q, only_meat), q, not only_meat
        )

    def scores_by_group(
        self, sets: Ints, implied: list[Levels], robust: bool, q: int, only_meat: bool = False
    ) -> list[Scores]:
        """Return each group's scores, at what the fits imply for samples.

        The meat is over `q` parameters: all of theta, or none. So is the information, unless
        `only_meat` is wanted. One of several groups has only its own `places` among them.
        """
        count, groups = len(sets), []
        models = self.structure.whole_models if q else self.structure.models
        for levels, model, sample in zip(implied, models, self.samples, strict=True):
            size = len(model.places) if q and len(models) > 1 else q
            if len(models) > 1:
                model = model._replace(places=np.arange(len(model.places)))
            own = Scores.zeros(count, size, not only_meat)
            for density, fits in densities(model, sample, self.offsets, sets, np.arange(count)):
                if only_meat:
                    density.meat(levels, sets, fits, own)
                else:
                    density.score(levels, sets, fits, robust, own)
            if self.structure.layout.levels == 1:
                own.meat[:] *= sample.sandwich_factor[sets, None, None]
                own.saturated_trace[:] *= sample.sandwich_factor[sets]
            groups.append(own)
        return groups

    @property
    def places(self) -> list[Ints]:
        """Each group's places in all of theta."""
        return [model.places for model in self.structure.whole_models]

    def total(self, groups: list[Scores], q: int, informed: bool) -> Scores:
        if len(groups) == 1:
            return groups[0]
        total = Scores.zeros(len(groups[0].statistic), q, informed)
        for own, places in zip(groups, self.places, strict=True):
            total.add(own, places)
        return total

    def start(self, sets: Ints, given: Floats | None = None, covary: float = 1.0) -> Floats:
        structure, offsets = self.structure, self.offsets[sets]
        stated = np.full((len(sets), structure.free), structure.first_values(given))
        theta = self.whole(sets, stated)
        if centred_items(structure).any():
            theta[:, structure.intercepts] = np.nan
        start_covariances(structure, [s.targets for s in self.samples], sets, covary, theta)
        if len(places := np.flatnonzero(np.isnan(theta[:, : structure.free]).all(axis=0))):
            theta[:, places] = 0.0
            wanted = np.hstack([s.moments.mean[sets] - offsets for s in self.samples])
            if (own := own_intercepts(structure)) and sorted(own) == places.tolist():
                theta[:, own] = wanted - np.hstack([m.mean for m in structure.moments(theta)])
            else:
                means, slopes = means_and_slopes(structure, theta, places)
                gap = (wanted - means)[..., None]
                theta[:, places] = least_squares(slopes, gap, self.units[sets])[..., 0]
        return np.ascontiguousarray(theta[:, : structure.free])

    def search_again(self, sets: Ints, found: Minimum, search: Search) -> Bools:
        return restart_factors(self, sets, found, search)
