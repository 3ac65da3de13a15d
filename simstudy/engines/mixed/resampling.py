"""What `mixed` offers the bootstrap: whole top-level units within arms, and draws from a fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from simstudy.core import (
    CONVERGED,
    Batch,
    Floats,
    InputError,
    Ints,
    Original,
    Resampler,
    Resampling,
    Scheme,
    Streams,
    Truth,
    Units,
)
from simstudy.engines.mixed.gaussian.fitted import GaussianFitted
from simstudy.engines.mixed.inference.hypotheses import Hypotheses
from simstudy.engines.mixed.model.links import LINKS
from simstudy.engines.mixed.model.sample import Sample
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.population.discrete.columns import total_of
from simstudy.engines.mixed.population.discrete.outcomes import Law
from simstudy.engines.mixed.population.given.rows import is_constant, numbered
from simstudy.engines.mixed.settings import ModelSettings
from simstudy.models.formula.parser import RESIDUAL, Formula
from simstudy.sampling.normal import semidefinite_root
from simstudy.sampling.ziggurat import add_normal, standard_normal

LEAST_IN_ARM = 4  # units. Finer strata would hide much of the variation between them.
# The settings that leave a model's residuals normal, independent and of one variance.
PLAIN = {"syntax", "reml", "df_method", "contrasts", "explained", "max_iterations", "truth"}
DISCRETE = {"family", "link", "quadrature", "marginal"}
PARAMETRIC = 'Use resampling = "parametric".'


@dataclass(frozen=True, eq=False)
class MixedResampling(Resampling):
    formula: Formula
    settings: ModelSettings
    structure: Structure | None  # if it is known before the data are

    def refusal(self, scheme: Scheme) -> str | None:
        if scheme == Scheme.null_cases:
            return f"a mixed model's cases cannot be transformed to the null. {PARAMETRIC}"
        if scheme != Scheme.parametric:
            return None
        outcome, remedy = self.formula.outcome, 'Use intervals from resampling = "cases".'
        for key in sorted(self.settings.stated().keys() - PLAIN - DISCRETE):
            return f"data cannot be drawn from a fit with '{key}'. {remedy}"
        if outcome.column is None:
            return f"the outcome '{outcome.name}' is no column. Make it one of the data."
        failures = self.formula.failures
        if failures and not (failures.column or total_of(self.formula)):
            return "the outcome must be cbind(y, n - y) or cbind(successes, failures). Write it so."
        drawn = {atom.column for atom in self.formula.outcomes}
        if any(drawn & set(atom.tree.names) for atom in self.formula.atoms):
            return f"a predictor is made of the outcome, so the fit cannot be drawn from. {remedy}"
        return None

    @property
    def columns(self) -> tuple[str, ...]:
        return self.formula.variables

    def estimates(self, resamples: Batch, truth: Truth) -> Floats | None:
        """Spare a linear model's resamples their errors, intervals and tests."""
        structure, settings = self.structure, self.settings
        if structure is None or settings.family != "gaussian" or settings.explained:
            return None
        hypotheses = Hypotheses(structure, settings.contrasts)
        fitted = GaussianFitted(hypotheses, Sample(resamples, self.formula), settings)
        singles = (fitted.solution.fixed[:, None] @ hypotheses.singles.T)[:, 0]
        ends = np.cumsum([len(structure.fixed), len(settings.contrasts)])
        fixed, contrasts, _ = np.hsplit(singles, ends)
        others = (part.linearised.est for part in fitted.solution.parts)
        est = fitted.spread(np.hstack([fixed, *others, contrasts]))
        return np.where(np.isin(fitted.status, CONVERGED)[:, None], est, np.nan)

    def _sample(self, batch: Batch) -> Sample:
        return batch.once((MixedResampling, self.formula), lambda: Sample(batch, self.formula))

    def units(self, batch: Batch, r: int, general: Resampling | None) -> Units:
        groupings, rows = self.formula.unit_columns, np.arange(*batch.arrays.offsets[r : r + 2])
        names = dict.fromkeys(name for grouping in groupings for name in grouping)
        for name in names:
            rows = rows[~np.isnan(batch.codes(name)[rows])]
        by_grouping = {own: numbered(*(batch.codes(n)[rows] for n in own)) for own in groupings}
        top = min(groupings, key=lambda own: by_grouping[own].max(), default=())
        units = by_grouping.get(top, rows)
        predictors = {name for atom in self.formula.atoms for name in atom.inputs}
        for grouping, own in by_grouping.items():
            if not is_constant(units, own):
                raise InputError(
                    f"'{':'.join(grouping)}' is crossed with '{':'.join(top)}', so the data have "
                    f"no independent units for the case bootstrap. {PARAMETRIC}"
                )
            if predictors.issuperset(grouping):
                raise InputError(
                    f"'{':'.join(grouping)}' is a predictor too, so the case bootstrap cannot "
                    f"tell the copies of a unit apart. {PARAMETRIC}"
                )
        renumbered = [name for name in names if name not in predictors]
        return Units.of(rows, units, self._arms(batch, rows, units), renumbered)

    def _arms(self, batch: Batch, rows: Ints, units: Ints) -> Ints:
        """Return the strata: the factors and two-valued predictors that whole units have."""
        sample, arms = self._sample(batch), np.zeros(len(rows), np.int64)
        first = np.unique(units, return_index=True)[1]
        for atom in dict.fromkeys(atom for term in self.formula.fixed for atom in term):
            values = sample.values(atom)[rows]
            few = sample.is_factor(atom) or len(np.unique(values[first])) == 2
            if few and is_constant(numbered(values), units):
                finer = numbered(arms, values)
                arms = finer if np.bincount(finer[first]).min() >= LEAST_IN_ARM else arms
        return arms

    def _discrete(
        self, sample: Sample, structure: Structure, values: Mapping[str, float], own: slice
    ) -> Callable[[Floats, np.random.Generator], list[Floats]]:
        """Return what draws a data set's outcome columns, in its codes, from resamples' eta."""
        formula = self.formula
        parameters = np.array([values[name] for name in structure.residual.names])
        law = Law(formula.family, LINKS[self.settings.link], parameters)
        trials = sample.trials()[own]
        offset = sample.offset()[own] if formula.offsets else 0.0
        codes = np.empty(0)  # of each category, where the column holds labels or other numbers
        if formula.is_ordinal or (formula.family == "binomial" and not formula.failures):
            firsts = np.unique(sample.values(formula.outcome)[sample.rows][own], return_index=True)
            codes = sample.batch.codes(str(formula.outcome.column))[sample.rows][own][firsts[1]]

        def draw(eta: Floats, stream: np.random.Generator) -> list[Floats]:
            whole = np.array([0, eta.size])
            y = law.draw(
                (eta + offset).ravel(), np.tile(trials, len(eta)), Streams([stream]), whole
            )
            y = (codes[y.astype(np.int64)] if len(codes) else y).reshape(eta.shape)
            return [y, trials - y] if formula.failures and formula.failures.column else [y]

        return draw

    def from_fit(self, original: Original, r: int, general: Resampling | None) -> Resampler | None:
        batch, stored = original.batch, original.fit.estimates
        sample, values = self._sample(batch), dict(zip(stored.names, stored.est[r], strict=True))
        structure = self.structure or Structure(self.formula, sample.levels)
        data = batch.once((Sample.matrices, self.formula), lambda: sample.matrices(structure))
        own = slice(*data.offsets[r : r + 2])
        design = np.vstack([data.values[:, own], np.ones(own.stop - own.start)])
        expected = (
            np.array([values[name] for name in structure.fixed_names]) @ design[data.fixed[:-1]]
        )
        covariance = np.zeros((len(structure.slots),) * 2)
        for i, j in structure.pairs:
            covariance[i, j] = covariance[j, i] = values[structure.pair_name(i, j)]
        root = semidefinite_root(covariance)
        rows = np.arange(*batch.arrays.offsets[r : r + 2])
        used = slice(None) if isinstance(sample.rows, slice) else sample.rows[own] - rows[0]
        unused = np.delete(np.arange(len(rows)), used)
        columns = tuple(dict.fromkeys(self.columns + (general.columns if general else ())))
        is_normal = self.formula.family == "gaussian"
        if np.isnan([values[name] for name in structure.residual.names]).any():
            return None  # the data lack a category
        if not is_normal:
            discrete = self._discrete(sample, structure, values, own)

        def draw(stream: np.random.Generator, count: int) -> Batch:
            y = np.tile(expected, (count, 1))
            if is_normal:
                sd = np.sqrt(values[f"var({RESIDUAL})"])
                add_normal(Streams([stream]), np.array([y.size]), y.reshape(-1), sd)
            for k in range(len(structure.groupings)):
                slots = slice(*structure.plan.bounds[k : k + 2])
                shape = slots.stop - slots.start, count * int(data.counts[k, r])
                effects = root[slots, slots] @ standard_normal(stream, shape)
                for effect, place in zip(effects, data.random[slots], strict=True):
                    term = effect.reshape(count, -1).take(data.units[k, own], axis=1)
                    y += term if place < 0 else np.multiply(term, design[place], out=term)
            drawn = [y] if is_normal else discrete(y, stream)
            outcomes = np.empty((len(drawn), count, len(rows)))
            outcomes[..., unused] = np.nan
            for outcome, own_draws in zip(outcomes, drawn, strict=True):
                outcome[:, used] = own_draws
            names = (str(atom.column) for atom in self.formula.outcomes)
            replaced = dict(zip(names, outcomes.reshape(len(drawn), -1), strict=False))
            offsets = len(rows) * np.arange(count + 1)
            return batch.take(np.tile(rows, count), offsets, replaced=replaced, columns=columns)

        return Resampler(draw, len(rows))
