"""Fit one model of a binary, count or ordinal outcome to all the data sets of a batch."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from simstudy.core import BatchFit, Floats, Texts
from simstudy.engines.mixed.gaussian.covariance_coordinates import symmetric
from simstudy.engines.mixed.gaussian.reduction import Fault
from simstudy.engines.mixed.generalised import estimates, marginal
from simstudy.engines.mixed.generalised.between_within import BetweenWithin
from simstudy.engines.mixed.generalised.categories import (
    categories_present,
    fit_by_categories,
    fit_together,
)
from simstudy.engines.mixed.generalised.likelihood.densities import Kind
from simstudy.engines.mixed.generalised.preparation import Responses
from simstudy.engines.mixed.generalised.search import Task
from simstudy.engines.mixed.generalised.solution import Solution
from simstudy.engines.mixed.inference.effects import FixedEffects, Table
from simstudy.engines.mixed.inference.fitted import Fitted
from simstudy.engines.mixed.inference.hypotheses import Hypotheses
from simstudy.engines.mixed.inference.variances import covariance_of_levels
from simstudy.engines.mixed.model.families import points_of
from simstudy.engines.mixed.model.links import LINKS
from simstudy.engines.mixed.model.margins import ratio_names
from simstudy.engines.mixed.model.sample import Sample
from simstudy.engines.mixed.settings import ModelSettings

KINDS = {
    ("binomial", "logit"): Kind.logit,
    ("binomial", "probit"): Kind.probit,
    ("binomial", "cloglog"): Kind.cloglog,
    ("poisson", "log"): Kind.poisson,
    ("negative_binomial", "log"): Kind.negative_binomial,
    ("cumulative", "logit"): Kind.ordered_logit,
    ("cumulative", "probit"): Kind.ordered_probit,
}
ABSENT = "The outcome lacks a category, so the thresholds beside it have no estimates."


class GeneralisedFitted(Fitted):
    def __init__(
        self, hypotheses: Hypotheses, sample: Sample, settings: ModelSettings, modes: bool = False
    ) -> None:
        super().__init__(hypotheses, sample, settings, modes)
        self.link = LINKS[settings.link]
        structure = self.structure
        task = Task(structure, points_of(structure, settings), settings.max_iterations, modes)
        responses = self._responses()
        self.absent = np.zeros(len(sample.sizes), np.int64)  # categories
        if structure.formula.is_ordinal:
            present = categories_present(self.data, responses)
            self.absent = (~present).sum(axis=1)
        self.npar = structure.npar - self.absent.astype(float)
        if self.absent.any():
            result = fit_by_categories(task, self.data, responses, present)
        else:
            result = fit_together(task, self.data, responses)
        self.found = result.found
        self.status = result.status
        self.message = result.message
        self.has_few_rows = result.faults == Fault.few_rows
        self.sets = np.flatnonzero(result.faults == Fault.none)
        self.whole = result.solution
        self.solution = Solution._make(own[self.sets] for own in result.solution)
        self.deviance = self.solution.deviance
        self.iterations = self.solution.iterations

    def _responses(self) -> Responses:
        sample, formula = self.sample, self.structure.formula
        events = self.data.values[self.data.fixed[-1]]
        if formula.is_ordinal:
            events = sample.ranks(self.structure.levels[formula.outcome])
        kind = KINDS[self.settings.family, self.settings.link].value
        own = len(self.structure.residual.names)
        return Responses(kind, events, sample.trials(), sample.offset(), own)

    @property
    def column_df(self) -> Floats:
        """Each fixed effect's degrees of freedom, in the `sets`."""
        df = self.solution.df
        return np.where(np.isnan(df), df, np.inf) if self.settings.df_method == "z" else df

    @cached_property
    def effects(self) -> FixedEffects:
        p = len(self.structure.fixed)
        covariance = np.ascontiguousarray(self.solution.covariance[:, :p, :p])
        return BetweenWithin(self.solution.est[:, :p], covariance, self.column_df)

    def marginal_effects(self, scale: str = "difference") -> estimates.Part:
        df = marginal.effect_df(self.structure, self.column_df)
        return marginal.contrast(self.solution, self.compared_means, df, scale)

    @cached_property
    def compared_means(self) -> marginal.Means:
        return marginal.compared_means(
            self.structure, self.link, self.sample, self.solution, self.sets
        )

    @cached_property
    def _parts(self) -> list[estimates.Part]:
        structure, solution = self.structure, self.solution
        parts = [estimates.covariances(structure, solution)]
        if structure.formula.is_ordinal:
            parts.append(estimates.thresholds(structure, solution))
        elif structure.residual.names:
            parts += estimates.shape_and_overdispersion(solution)
        if structure.has_shares:
            effects = partial(symmetric, structure, parts[0].table.est)
            inside = self.whole.inside == 1
            sampled = covariance_of_levels(self.data, structure.owners, inside, self.sets, effects)
            parts.append(estimates.shares(structure, solution, self.link.latent_variance, sampled))
        fixed = Table(*(column[self.sets] for column in self.singles))
        places = list(ratio_names(structure, self.settings.link).values())
        parts.append(estimates.ratios(solution, fixed, places))
        return parts + ([self.marginal_effects()] if self.settings.marginal else [])

    def others(self) -> Table:
        return Table.joined(*(part.table for part in self._parts))

    def covariance(self) -> Floats:
        """Return that of all estimates. The fixed effects do covary with the others."""
        count, size = self.solution.est.shape
        p = len(self.structure.fixed)
        rows = self.hypotheses.singles[: p + len(self.settings.contrasts)]
        singles = np.tile(np.pad(rows, ((0, 0), (0, size - p))), (count, 1, 1))
        others = (part.slopes for part in self._parts)
        slopes = np.concatenate([singles[:, :p], *others, singles[:, p:]], axis=1)
        se = self.table.se
        whole = self.spread(slopes @ self.solution.covariance @ slopes.mT)
        np.einsum("rkk->rk", whole)[:] = se**2  # those of shares count sampled predictors too
        return np.where(np.isnan(se[:, None] + se[..., None]), np.nan, whole)

    def conditional_modes(self, k: int) -> tuple[Floats, Floats]:
        own = slice(*self.structure.plan.bounds[k : k + 2])
        count = self.data.counts[k, 0]
        point = self.found.point
        factor = np.linalg.solve(self.found.facts.random_root[0], point.factor[0])[own, own]
        modes = point.modes[0, :count, own] @ factor.T
        return modes, factor @ point.spreads[0, :count, own, own] @ factor.T

    def as_means(self, predictions: dict[str, Floats]) -> dict[str, Floats]:
        structure = self.structure
        if structure.formula.is_ordinal:
            thresholds = self.solution.est[0, -len(structure.residual.names) :]
            below = self.link.inverse(thresholds[:, None] - predictions["est"])
            chances = np.diff(below, axis=0, prepend=0, append=1)
            names = (f"p({label})" for label in structure.levels[structure.formula.outcome])
            return predictions | dict(zip(names, chances, strict=True))
        means = {name: self.link.inverse(predictions[name]) for name in ("est", "lower", "upper")}
        return predictions | means | {"se": self.link.slope(predictions["est"]) * predictions["se"]}

    def warnings(self) -> Texts:
        return super().warnings().add(self.absent > 0, ABSENT)

    def batch_fit(self) -> BatchFit:
        fit = super().batch_fit()
        if points_of(self.structure, self.settings):
            return fit
        points = np.where(self.whole.points > 0, self.whole.points, np.nan)
        return replace(fit, indices={"quadrature": points})
