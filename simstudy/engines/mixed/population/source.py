"""A population given by an lme4 formula, its units, its predictors and its values."""

import json
from functools import cached_property
from typing import Any

import numpy as np

from simstudy.core import (
    Batch,
    Columns,
    Floats,
    InputError,
    Settings,
    Streams,
    check_columns,
    suggest,
)
from simstudy.engines.mixed.model.specification import formula_of
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.population import overview
from simstudy.engines.mixed.population.balancing import Balancing
from simstudy.engines.mixed.population.dependent import Correlated, find_labels, in_order
from simstudy.engines.mixed.population.design_table import DesignTable, Key, Level
from simstudy.engines.mixed.population.discrete import targets
from simstudy.engines.mixed.population.discrete.baseline import Baseline, baseline_of
from simstudy.engines.mixed.population.discrete.columns import categories_of, trials_column
from simstudy.engines.mixed.population.discrete.outcomes import DiscreteOutcome
from simstudy.engines.mixed.population.given.resizing import units_of
from simstudy.engines.mixed.population.linear_predictor import Term, write_sum
from simstudy.engines.mixed.population.losses import losses_of
from simstudy.engines.mixed.population.predictors import (
    Computed,
    Gaussian,
    Listed,
    Source,
    source_of,
)
from simstudy.engines.mixed.population.residuals import NORMAL, Residuals, shaped
from simstudy.engines.mixed.population.values import Values, check_covariance
from simstudy.engines.mixed.settings import ROW, Observed, PopulationSettings, read_predictor
from simstudy.models.formula.columns import Column
from simstudy.models.formula.design import Design, Header, declare_repeated, declared_levels
from simstudy.models.formula.parser import RESIDUAL, VARIABLE
from simstudy.sampling.normal import semidefinite_root
from simstudy.sampling.shapes import Cubic, fleishman, normal_correlations

MOST_LEVELS = 300  # of a level that can be a factor


def _categories(labels: list[str]) -> Any:
    if labels == sorted(labels):
        return np.array(labels, object)
    import pandas as pd

    return pd.Categorical(labels, labels)  # which keeps their order


class MixedPopulation:
    """An outcome around X b + Z u, with independent effects for the units of each grouping."""

    def __init__(self, settings: PopulationSettings) -> None:
        self.settings = settings
        self.formula = formula_of(settings)
        self.units = units_of(settings)
        self.rows = self.units.rows
        self.facts: Settings = {}
        self.sources = self._sources()
        self.balancing = Balancing(self.units, self.sources)
        self.correlated = Correlated(self.sources)
        self.computed = in_order(self.sources)
        self.columns = self._header()
        self.losses = losses_of(settings, self.units, self.sources)
        self.columns.loses_outcomes = bool(self.losses)
        self.columns.complete = frozenset({*self.units.names, *self.sources} - {*self.computed})
        levels = declared_levels(self.formula, self.columns)
        if levels is None:
            raise InputError(
                "factor() and unstructured() need a treatment or a predictor with listed values."
            )
        self.structure = Structure(self.formula, levels)
        self.keys = list(map(self.units.key, self.structure.groupings))
        if len(set(self.keys)) < len(self.keys):
            raise InputError(
                "two of the formula's groupings have the same units. Name each level once, and in "
                f"a/b put the outer one first, as in {'/'.join(self.units.names)}."
            )
        self.shapes = [self._shape(level) for level in self.structure.level_names]
        self._read_values()
        self.roots = [self._root(k) for k in range(len(self.keys))]

    def _numbered_levels(self) -> dict[str, int]:
        """Return the sizes of the levels whose units are the same throughout a data set."""
        sizes = self.units.sizes
        tops = (name for name in self.units.names if not self.units.above[name])
        return {name: size for name in tops if isinstance(size := sizes[name], int)}

    def _sources(self) -> dict[str, Source]:
        """Return the predictors. A level that is read as one counts its units from 1."""
        sources = {}
        for name, given in sorted(self.settings.predictors.items()):
            if name in self.units.sizes or name == self.formula.outcome.column:
                raise InputError(f"'{name}' names two of a level, a predictor and the outcome.")
            sources[name] = source_of(name, read_predictor(name, given), self.units)
        computed = (own.atom for own in sources.values() if isinstance(own, Computed))
        read = {name for atom in (*self.formula.atoms, *computed) for name in atom.inputs}
        counts = self._numbered_levels()
        trials = trials_column(self.settings, self.formula)
        if trials and trials not in sources:
            constant = Observed(level=ROW, observed=[float(self.settings.trials)])
            sources[trials] = Listed(trials, constant)
        for name in sorted(read - sources.keys()):
            if name not in counts:
                level = name if name in self.units.names else ROW
                example = (
                    f'{name} = "{ROW}"'
                    if level == ROW
                    else f'time = {{ level = "{name}", values = [0, 1, 2] }}'
                )
                raise InputError(
                    f"'{name}' is not in predictors. State it with the level at which it varies, "
                    f"as in predictors = {{ {example} }}."
                )
            numbers = np.arange(1.0, counts[name] + 1).tolist()
            sources[name] = Listed(name, Observed(level=name, observed=numbers))
        return sources

    def _header(self) -> Header:
        formula = self.formula
        units = self.units.names
        if formula.outcome.column is None:
            raise InputError(f"the outcome '{formula.outcome.name}' must be a plain name.")
        if formula.outcome.column in units:
            raise InputError(f"'{formula.outcome.name}' names a level and the outcome.")
        failures = filter(None, (atom.column for atom in formula.outcomes[1:]))
        header = Header(
            (*dict.fromkeys((*units, *self.sources)), *failures, formula.outcome.column)
        )
        check_columns(header, header)
        counts = self._numbered_levels().items()
        levels = {n: tuple(map(str, range(1, k + 1))) for n, k in counts if k <= MOST_LEVELS}
        if formula.is_ordinal:
            levels[formula.outcome.column] = categories_of(self.settings)

        def learn() -> None:
            header.knowing(
                levels | {name: own.labels for name, own in self.sources.items() if own.labels},
                frozenset(name for name, own in self.sources.items() if own.is_text),
                {name: self.units.key([name]) for name in units},
                self.units.linked,
            )

        learn()
        for name, source in self.computed.items():
            check_columns(source.atom.within, header[:-1])
            find_labels(name, source, header)
            learn()
        known = [*units, *header.levels]
        for names in (*formula.unit_columns, *(atom.within for atom in formula.atoms)):
            for name in (name for name in names if name not in known):
                raise InputError(f"the grouping '{name}' is not in units. {suggest(name, known)}")
        return header

    def _stated_values(self) -> Values:
        pilot = max(map(len, self.settings.design.values()), default=self.rows)
        return Values(self.settings.values, self.rows / pilot)

    @cached_property
    def baseline(self) -> Baseline:
        structure = self.structure
        values = self._stated_values()
        slopes = values.coefficients(structure.fixed_names, structure.fixed)
        covariance = values.covariance(structure.slots, structure.pairs, structure.pair_name)
        return baseline_of(structure, self.sources, slopes, covariance, self.lay_out, self.rows)

    def _read_values(self) -> None:
        structure = self.structure
        self.values = values = self._stated_values()
        self.implied = {}
        if targets.stated_targets(self.settings):
            self.implied = targets.implied_values(
                self.settings, structure, self.keys, self.baseline
            )
        values.left |= {name: value for name, (value, _) in self.implied.items()}
        self.fixed = values.coefficients(structure.fixed_names, structure.fixed)
        self.covariance = values.covariance(structure.slots, structure.pairs, structure.pair_name)
        self.outcome = (
            Residuals(structure.residual, values, self.shapes[-1])
            if self.formula.family == "gaussian"
            else DiscreteOutcome(self.settings, structure, values)
        )
        for name in values.left:
            raise InputError(f"values names '{name}', which the formula lacks. {self._meant(name)}")
        if values.lacking:
            raise InputError(f"values lacks {', '.join(values.lacking)}. Give each effect a value.")
        self.outcome.check()
        check_covariance(self.covariance, structure.pairs, structure.pair_name, "random effects")

    def _meant(self, name: str) -> str:
        """Suggest a parameter: first one with the same terms and units, in any order."""

        def parts(text: str) -> tuple[list[str], Key]:
            terms, _, grouping = text.partition("|")
            levels = set(VARIABLE.findall(grouping)) & set(self.units.names)
            return sorted(VARIABLE.findall(terms)), self.units.key(levels)

        if name.startswith(("sd(", "cor(")):
            return "Give variances and covariances, as var(...) and cov(...)."
        if name.startswith(("odds_ratio(", "rate_ratio(", "hazard_ratio(")):
            return f"Give the ratio's natural logarithm as '{name.partition('(')[2][:-1]}'."
        if name == f"var({RESIDUAL})" and self.formula.family != "gaussian":
            return f'family = "{self.formula.family}" sets the variance of the residuals.'
        if name == f"var({RESIDUAL})" and not self.structure.residual.has_one_variance:
            return f"The residuals have {', '.join(self.structure.residual.names[:12])}."
        known = (*self.structure.fixed_names, *self.structure.variance_names)
        alike = [other for other in known if parts(other) == parts(name)]
        return f"Did you mean '{alike[0]}'?" if alike else suggest(name, known)

    def _shape(self, level: str) -> Cubic:
        moments, known = [], self.structure.level_names
        for name in ("skewness", "kurtosis"):
            given = getattr(self.settings, name)
            for key in given.keys() - known if isinstance(given, dict) else ():
                raise InputError(f"{name} names '{key}', which is no level. {suggest(key, known)}")
            moments.append(given.get(level, 0.0) if isinstance(given, dict) else given)
        return fleishman(*moments)

    def _root(self, k: int) -> Floats:
        """Return a root of the correlations of the normal scores that give a grouping's effects."""
        own = slice(*self.structure.plan.bounds[k : k + 2])
        sds = np.sqrt(self.covariance.diagonal()[own])
        wanted = np.clip(self.covariance[own, own] / np.maximum(np.outer(sds, sds), 1e-300), -1, 1)
        np.fill_diagonal(wanted, 1)
        if self.shapes[k] == NORMAL:
            return semidefinite_root(wanted)
        wanted = normal_correlations(wanted, np.tile(self.shapes[k], (len(sds), 1)))
        root = semidefinite_root(np.nan_to_num(wanted))
        if not np.abs(root @ root.T - wanted).max() < 1e-6:
            raise InputError(
                f"the effects of '{self.structure.level_names[k]}' cannot have this shape and "
                "these covariances. Use less skewness and kurtosis, or smaller covariances."
            )
        return root

    @property
    def distribution(self) -> Any:
        return json.dumps(self.settings.stated(), sort_keys=True)

    def describe(self) -> str:
        stated = self.settings.stated()
        keys = ("family", "link", "trials", "dispersion", "correlation")
        lines = [f"{key}: {stated[key]}" for key in keys if key in stated]
        for name, value in self.values.taken.items():
            note = " (assumed)" * (name in self.values.assumed)
            if self.settings.design and name.startswith("var(") and value == 0:
                note = " (exactly 0: if this is the pilot's estimate, power may be overstated)"
            note = f" (from {self.implied[name][1]})" if name in self.implied else note
            lines.append(f"{name} = {value:g}{note}")
        if self.formula.family != "gaussian":
            taken = self.settings.model_copy(update={"values": self.values.taken})
            lines += targets.overview(taken, self.structure, self.keys, self.baseline)
        table, batch = self.lay_out(Streams.numbered(0))
        lines += overview.drawn_predictors(self.settings)
        lines += overview.allocation(self.units, self.sources, table, batch)
        lines += overview.outcomes(self.settings, self.draw(Streams.numbered(0)))
        return "\n# ".join([self.settings.syntax, *lines])

    @cached_property
    def labels(self) -> dict[str, Any]:
        """What the codes of each text stand for."""
        return {name: _categories(list(self.sources[name].labels)) for name in self.columns.texts}

    def lay_out(self, streams: Streams, is_zeroed: bool = True) -> tuple[DesignTable, Batch]:
        """Draw the design table; return it as data too, with the outcome at zero or unfilled."""
        table = self.units.draw(streams)
        self.balancing.draw(table, streams)
        self.correlated.draw(table, streams)
        offsets = np.r_[0, table[ROW].counts.cumsum()]
        values = np.empty((len(self.columns), offsets[-1]))
        for name, out in zip(self.columns, values, strict=True):
            if name in table.predictors:
                out[:] = table.predictors[name]
            elif isinstance(source := self.sources.get(name), Gaussian | Listed):
                source.draw(table, streams, out)
                table.predictors[name] = out
            elif source is None and name in table and name != ROW:
                table.number_units(name, out, self.units.is_fixed)
            elif is_zeroed or name != self.columns[-1]:
                out.fill(0)
        data = Columns(values, offsets, self.labels)
        batch = Batch(self.columns, data, tuple(self.units.names), streams=streams)
        for name in self.units.names if self.units.is_fixed else ():
            declare_repeated(batch, name)
        for name, computed in self.computed.items():
            table.predictors[name] = out = values[self.columns.index(name)]
            out[:] = computed.compute(Design(batch))
        return table, batch

    def _level(self, table: DesignTable, key: Key) -> Level:
        """Return a grouping's units. A predictor in it divides them by its values."""
        for name in key - table.keys():
            numbers = self.columns.numbers_of(name)
            counts = np.full(len(table[ROW].counts), len(numbers))
            before = np.repeat(counts.cumsum() - counts, table[ROW].counts)
            table[name] = Level(
                counts, counts, before + np.searchsorted(numbers, table.predictors[name])
            )
        return self.units.level(table, key)

    def write_linear_predictor(
        self, out: Floats, table: DesignTable, design: Design, streams: Streams
    ) -> None:
        """Sum the fixed effects, and random ones that are drawn here."""
        structure = self.structure

        def values(column: Column) -> Floats:
            return np.require(design.column(column), float, ("C", "W")) if column else np.empty(0)

        fixed = zip(structure.fixed, self.fixed, strict=True)
        terms = [Term(values(column), np.full(1, value, float)) for column, value in fixed]
        for k, key in enumerate(self.keys):
            level = self._level(table, key)
            slots = range(*structure.plan.bounds[k : k + 2])
            units = ends = np.empty(0, np.int64)
            if level.ends is not None:
                ends = level.ends
            else:
                units = np.arange(len(out)) if isinstance(level.units, slice) else level.units
            drawn = [level.normal(streams) for _ in slots]
            for s, weights in zip(slots, self.roots[k], strict=True):
                scores: Any = sum(w * own for w, own in zip(weights, drawn, strict=True) if w)
                effects = shaped(scores, self.shapes[k]) * self.covariance[s, s] ** 0.5
                terms.append(Term(values(structure.slots[s]), effects, units, ends))
        write_sum(out, terms)

    def draw(self, streams: Streams, complete: bool = False) -> Batch:
        """Draw data sets; if `complete`, as they are before any outcome goes missing."""
        table, batch = self.lay_out(streams, is_zeroed=False)
        design = Design(batch)
        outcome = batch.arrays.values[-1]
        self.write_linear_predictor(outcome, table, design, streams)
        self.outcome.add_to(outcome, table, design, streams)
        for loss in () if complete else self.losses:  # dropout comes first, and sees all outcomes
            outcome[loss.lost(table, streams, outcome)] = np.nan
        return batch
