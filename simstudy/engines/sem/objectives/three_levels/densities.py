"""The densities of three levels."""

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.jacobian import jacobians
from simstudy.engines.sem.model.moments import Levels, Moments
from simstudy.engines.sem.model.packing import copies
from simstudy.engines.sem.objectives.densities import Derivatives, OverMoments, Scores
from simstudy.engines.sem.objectives.normal import BEGUN, evaluate
from simstudy.engines.sem.objectives.objective import chunks
from simstudy.engines.sem.objectives.three_levels import complete, incomplete
from simstudy.engines.sem.objectives.three_levels.equal_scores import (
    Whitened,
    pooled_scores,
    site_scores,
    whitened,
    whitened_slopes,
)
from simstudy.engines.sem.observed.sites import ThreeLevelSample
from simstudy.models.lavaan.ram import Implied
from simstudy.numerics.linalg.batched import totals
from simstudy.numerics.optimise.query import Query


class CompleteSites(OverMoments[ThreeLevelSample]):
    def derivatives(self, moments: Moments, sets: Ints, exact: Bools) -> Derivatives:
        return complete.derivatives(self.sample, moments, sets, exact, np.empty((0, 0)))

    def unit_scores(self, moments: Moments, r: int) -> Floats:
        return complete.site_scores(self.sample, moments, r)


class EqualSites(CompleteSites):
    """With equal sizes the data are three normal samples, however many rows they have."""

    def add(self, constants: Floats, sets: Ints, fits: Ints, query: Query) -> None:
        evaluate(self.model, self.sample.strata, constants, self.offsets, sets, fits, query, BEGUN)

    def score(self, levels: Levels, sets: Ints, fits: Ints, robust: bool, out: Scores) -> None:
        if not self.sample.closed_form[sets[fits]].all():
            return super().score(levels, sets, fits, robust, out)
        counts = self.sample.site_count[sets[fits]]
        for count in np.unique(counts):
            for own in chunks(fits[counts == count], 3 * len(copies(self.offsets.shape[1]))):
                implied = tuple(Implied(*(array[own] for array in level)) for level in levels)
                moments = self.moments(implied, sets[own])
                strata = whitened(self.sample, moments, sets[own])
                out.statistic[own] = totals(pooled_scores(self.sample, strata, sets[own]) ** 2)
                if robust:
                    self._add_products(implied, strata, sets[own], own, out)

    def meat(self, levels: Levels, sets: Ints, fits: Ints, out: Scores) -> None:
        self.score(levels, sets, fits, True, out)

    def _add_products(
        self, implied: Levels, strata: Whitened, sets: Ints, fits: Ints, out: Scores
    ) -> None:
        scores = site_scores(self.sample, strata, sets)
        out.saturated_trace[fits] = totals(scores**2)
        if out.meat.size:
            cells = np.ix_(fits, self.model.places, self.model.places)
            slopes = whitened_slopes(strata, jacobians(self.model, implied))
            own = slopes @ scores.swapaxes(1, 2)
            out.meat[cells] = own @ own.swapaxes(1, 2)
            if out.information.size:
                out.information[cells] = slopes @ slopes.swapaxes(1, 2)


class IncompleteSites(OverMoments[ThreeLevelSample]):
    def derivatives(self, moments: Moments, sets: Ints, exact: Bools) -> Derivatives:
        out = Derivatives.blank(moments)
        for i, r in enumerate(sets.tolist()):
            data = self.sample.site_patterns(r)
            if state := incomplete.state_at(data, moments.take(i)):
                out.value[i], out.doomed[i] = state.deviance, state.doomed
                out.gradient[i], out.hessian[i] = incomplete.derivatives(
                    data, state, bool(exact[i])
                )
        return out

    def unit_scores(self, moments: Moments, r: int) -> Floats:
        data = self.sample.site_patterns(r)
        state = incomplete.state_at(data, moments)
        assert state is not None
        return incomplete.site_scores(data, state)
