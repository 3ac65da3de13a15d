"""Fit one linear mixed model to all the data sets of a batch."""

from functools import cached_property

import numpy as np

from simstudy.core import Floats, Texts, spread
from simstudy.engines.mixed.gaussian.estimates import Solution
from simstudy.engines.mixed.gaussian.objectives import Objective, Structured
from simstudy.engines.mixed.gaussian.reduction import Fault
from simstudy.engines.mixed.gaussian.search import maximise
from simstudy.engines.mixed.gaussian.small_samples.methods import METHODS
from simstudy.engines.mixed.gaussian.status import classify
from simstudy.engines.mixed.inference.effects import FixedEffects, Table
from simstudy.engines.mixed.inference.fitted import Fitted
from simstudy.engines.mixed.inference.hypotheses import Hypotheses
from simstudy.engines.mixed.model.sample import Sample
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.settings import ModelSettings
from simstudy.models.formula.parser import Formula, RandomTerm
from simstudy.numerics.optimise.query import End

UNSIGNED = "All lags are even, so the autocorrelation has no known sign. It is shown as positive."


class GaussianFitted(Fitted):
    def __init__(
        self, hypotheses: Hypotheses, sample: Sample, settings: ModelSettings, modes: bool = False
    ) -> None:
        super().__init__(hypotheses, sample, settings, modes)
        structure = self.structure
        data = self.shared_data
        if structure.residual.is_plain and structure.groupings:
            objective = Objective(structure, data, settings.reml)
        else:
            objective = Structured(structure, data, settings.reml, sample.occasions(structure))
        self.found = maximise(objective, data.counts, settings.max_iterations, modes)
        self.solution = Solution(data, self.found)
        self.sets = objective.sets
        self.deviance = self.solution.deviance
        self.iterations = self.found.iterations
        self.status, self.message = classify(self.found)
        self.has_few_rows = objective.facts.fault == Fault.few_rows

    @cached_property
    def effects(self) -> FixedEffects:
        return METHODS[self.settings.df_method](self.solution, self.sample)

    @np.errstate(all="ignore")
    def others(self) -> Table:
        tables = [part.tabulate() for part in self.solution.parts]
        return Table.joined(*tables, *([self._explained()] if self.settings.explained else []))

    def covariance(self) -> Floats:
        """Return that of all estimates. The fixed effects count as independent of the others."""
        count = len(self.structure.fixed)
        se = self.table.se
        contrasts = len(self.settings.contrasts)
        rows = np.zeros((se.shape[1], count))
        rows[:count] = np.eye(count)
        rows[len(rows) - contrasts :] = self.hypotheses.singles[count : count + contrasts]
        out = rows @ self.spread(self.effects.covariance) @ rows.T
        others = self.spread(self.solution.covariance_of_parts())
        own = slice(count, count + others.shape[1])
        out[:, own, own] = others
        return np.where(np.isnan(se[:, None] + se[..., None]), np.nan, out)

    def conditional_modes(self, k: int) -> tuple[Floats, Floats]:
        solution = self.solution
        point = self.found.point
        residual = solution.residual[0]
        own = slice(*self.structure.plan.bounds[k : k + 2])
        count = self.data.counts[k, 0]
        prior, back = solution.relative[0, own, own], solution.to_own_units[0, own, own]
        modes = point.scores[0, :count, own] @ prior @ back.T * np.sqrt(residual * solution.df)
        spread = back @ (prior - prior @ point.precisions[0, :count, own, own] @ prior) @ back.T
        return modes, residual * spread

    def warnings(self) -> Texts:
        objective = self.found.objective
        unsigned = np.zeros(len(self.status), bool)
        if isinstance(objective, Structured) and self.structure.residual.is_serial:
            unsigned[self.sets] = ~objective.has_sign & (self.found.end == End.minimum)
        return super().warnings().add(unsigned, UNSIGNED)

    def _explained(self) -> Table:
        """Compare each level's variance with that in a model of intercepts, on the same rows."""
        formula = self.structure.formula
        intercepts = tuple(RandomTerm(((),), grouping, True) for grouping in formula.groupings)
        structure = Structure(Formula(formula.outcome, ((),), intercepts), {})
        data = self.shared_data._replace(
            fixed=np.r_[-1, self.shared_data.fixed[-1]], random=np.full(len(intercepts), -1)
        )
        objective = Objective(structure, data, self.settings.reml)
        found = maximise(objective, data.counts, self.settings.max_iterations)
        null = Solution(data, found).central_variances()
        null[(null == 0) | (found.end != End.minimum)[:, None]] = np.nan
        null = spread(null, objective.sets, len(self.status))[self.sets]
        est = 1 - self.solution.central_variances() / null
        return Table(est, *[np.full(est.shape, np.nan)] * 5)
