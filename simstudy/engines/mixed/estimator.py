"""A mixed model, as studies and `simstudy.fit` use it."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import filterfalse
from typing import Self

import numpy as np

from simstudy.core import (
    Batch,
    BatchFit,
    Estimator,
    InputError,
    Likelihood,
    Population,
    Report,
    Resampling,
    Truth,
    check_columns,
    check_truth_names,
)
from simstudy.engines.mixed.gaussian.fitted import GaussianFitted
from simstudy.engines.mixed.inference.fitted import Fitted
from simstudy.engines.mixed.inference.hypotheses import Hypotheses
from simstudy.engines.mixed.model.families import approximation, estimate_names
from simstudy.engines.mixed.model.sample import Sample
from simstudy.engines.mixed.model.specification import formula_of
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.output import export
from simstudy.engines.mixed.population.source import MixedPopulation
from simstudy.engines.mixed.resampling import MixedResampling
from simstudy.engines.mixed.settings import ModelSettings
from simstudy.engines.mixed.truth import nesting
from simstudy.engines.mixed.truth.nesting import term_meaning
from simstudy.engines.mixed.truth.true_values import truth_of
from simstudy.models.formula.design import Header, declared_levels
from simstudy.models.formula.grammar import COMPARISONS
from simstudy.models.formula.parser import Atom, Formula

ANY_LEVEL = "\0"


def may_be_factor(atom: Atom) -> bool:
    """Say whether a function may give levels, whose names only the data can tell."""
    tests = (*COMPARISONS, "!", "&", "|", "%in%", "is.na", "ifelse")
    return atom.is_factor or atom.tree.op in tests


def family_of(settings: ModelSettings) -> type[Fitted]:
    """Other families are imported on demand, which spares a normal outcome's first run."""
    if settings.family == "gaussian":
        return GaussianFitted
    from simstudy.engines.mixed.generalised.fitted import GeneralisedFitted

    return GeneralisedFitted


@dataclass(frozen=True, eq=False)
class MixedEstimator(Estimator):
    """ML or REML for an lme4 formula."""

    settings: ModelSettings
    columns: tuple[str, ...]
    sample: Sample | None = None  # the data of a single fit

    def __post_init__(self) -> None:
        check_columns(self.formula.variables, self.columns)
        _ = self.structure, self.approximation  # which check the formula and the quadrature
        if self.settings.truth and not self.sample:
            self._check_truth()
        if self.declared and self.settings.contrasts:
            _ = self.hypotheses  # which checks them

    @cached_property
    def formula(self) -> Formula:
        return formula_of(self.settings)

    @property
    def header(self) -> Header | None:
        return self.columns if isinstance(self.columns, Header) else None

    @cached_property
    def _levels(self) -> Mapping[Atom, tuple[str, ...]] | None:
        return self.sample.levels if self.sample else declared_levels(self.formula, self.columns)

    @property
    def declared(self) -> bool:
        """Whether it is known which variables are factors. Until then all count as numbers."""
        return self._levels is not None

    @cached_property
    def structure(self) -> Structure:
        return Structure(self.formula, self._levels or {})

    @cached_property
    def hypotheses(self) -> Hypotheses:
        return Hypotheses(self.structure, self.settings.contrasts)

    @property
    def approximation(self) -> str:
        return approximation(self.structure, self.settings)

    @cached_property
    def names(self) -> tuple[str, ...] | None:
        known = self.declared or not any(map(may_be_factor, self.formula.possible_factors))
        return estimate_names(self.structure, self.settings) if known else None

    def for_data(self, batch: Batch) -> Self:
        sample = Sample(batch, self.formula)
        if not sample.sizes[0]:
            raise InputError(
                f"no row holds all the variables of the formula.{sample.most_missing()} Check "
                "the data."
            )
        return replace(self, sample=sample)

    def _check_truth(self) -> None:
        names = patterns = estimate_names(self.structure, self.settings)
        if not self.declared:  # any variable may be a factor, whose levels follow its name
            serial = self.structure.residual.is_serial and self.formula.correlation
            atoms = (a for a in self.formula.atoms if not (serial and a == serial.time))
            levels = {atom: ("", ANY_LEVEL) for atom in atoms if not atom.powers}
            patterns = estimate_names(Structure(self.formula, levels), self.settings)
        known = re.compile("|".join(map(re.escape, patterns)).replace(ANY_LEVEL, ".*"))
        check_truth_names(filterfalse(known.fullmatch, self.settings.truth), names)

    @property
    def likelihood_of(self) -> Likelihood:
        # Other codings of the same fixed effects shift REML's likelihood by a constant.
        fixed = frozenset(map(term_meaning, self.formula.fixed)) if self.settings.reml else None
        outcomes = frozenset([self.formula.outcome.column or self.formula.outcome.name])
        is_discrete = self.settings.family != "gaussian"
        return Likelihood(
            outcomes, fixed, is_discrete=is_discrete, approximation=self.approximation
        )

    @cached_property
    def resampling(self) -> Resampling:
        structure = self.structure if self.declared else None
        return MixedResampling(self.formula, self.settings, structure)

    @property
    def has_test_of_fit(self) -> bool:
        return False

    def describe(self) -> str:
        method = "REML" if self.settings.reml else "ML"
        method += f" by {self.approximation}" * bool(self.approximation and self.declared)
        count = f", {self.structure.npar} parameters" * self.declared
        stated = self.settings.stated()
        shown = ("family", "link", "dispersion", "correlation", "df_method", "cluster")
        keys = (key for key in shown if key in stated)
        lines = [self.settings.syntax, *(f"{key}: {stated[key]}" for key in keys), method + count]
        return "\n# ".join(lines)

    def r_script(self, data_file: str) -> str | None:
        return export.script(self.structure, self.settings, data_file, self.header)

    @cached_property
    def _reads_columns_in_place(self) -> bool:
        """Whether the model's matrices are the batch's own columns, which then need no copy."""
        is_plain = self.structure.residual.is_plain and self.settings.family == "gaussian"
        columns = (*self.structure.fixed, *self.structure.slots)
        has_products = any(len(column) > 1 for column in columns)
        has_functions = any(atom.column is None for atom in self.formula.atoms)
        is_complete = self.header is not None and not self.header.loses_outcomes
        return is_plain and is_complete and not (has_products or has_functions or self._levels)

    def footprint(self, rows: float) -> float:
        structure = self.structure
        columns = len(structure.fixed) + len(structure.slots) + 4
        pairs = structure.npar - len(structure.fixed)
        widest = np.diff(structure.plan.bounds).max(initial=0)
        linked = self.header.linked * widest**2 if self.header else 0.0
        if self.formula.clusters or not structure.residual.is_plain:  # blocks are dense
            linked += rows * (2 * columns + math.sqrt(linked) + len(structure.residual.slopes))
        if self.formula.clusters:
            linked += rows * columns**2
        if self.settings.family != "gaussian":  # its rows stay, and so does a Hessian
            linked += rows * columns + 8 * structure.npar**2
        groupings = len(structure.groupings)
        copied = columns
        if self._reads_columns_in_place:  # only units are numbered, and linked if they are several
            copied = groupings + len(structure.slots) * (groupings > 1)
        return 8 * (2 * rows * copied + linked + pairs * (12 * pairs + 3 * columns**2))

    def truth(self, population: Population) -> Truth:
        names = self.names or ()
        if not isinstance(population, MixedPopulation):
            truth = Truth(reasons=dict.fromkeys(names, "another engine's population gives none"))
        elif self.declared and {self.settings.family, population.settings.family} != {"gaussian"}:
            from simstudy.engines.mixed.truth.families import family_truth

            truth = family_truth(self.structure, self.settings, population)
        elif self.declared:
            truth = truth_of(self.structure, population, self.settings.explained)
        else:
            truth = Truth()
        values = {name: value for name, value in truth.values.items() if name in names}
        values |= self.settings.truth
        if not self.declared:
            return Truth(values, reasons=truth.reasons)
        contrasts, nulls = self.hypotheses.truth(values)
        reasons = dict.fromkeys(self.settings.contrasts, "one of its coefficients has none")
        return Truth(values | contrasts, truth.null_true, False, nulls, reasons | {**truth.reasons})

    def check_nested_in(self, general: Estimator, batches: Iterable[Batch] = ()) -> None:
        general = self.alike(general)
        if self.formula.outcome.tree != general.formula.outcome.tree:
            raise InputError(
                f"the two models have different outcomes, '{self.formula.outcome.name}' and "
                f"'{general.formula.outcome.name}'. Give both the same."
            )
        nesting.check_families(
            self.formula, general.formula, self.settings.link, general.settings.link
        )
        if not (mine := self.likelihood_of).is_as_accurate_as(theirs := general.likelihood_of):
            raise InputError(
                f"one model is fitted by {mine.approximation}, and the other by "
                f"{theirs.approximation}. {mine.remedy(theirs)}."
            )
        if (reml := self.settings.reml) != general.settings.reml:
            raise InputError("the two models differ in 'reml'. Give both the same.")
        if self.sample and general.sample:
            nesting.check_fits(self.sample, general.sample, reml)
        else:
            nesting.check_formulas(self.formula, general.formula, reml, batches)
        if self.declared and general.declared and self.structure.npar >= general.structure.npar:
            raise InputError("the general model adds no parameter. Give it more terms.")

    def fit(self, batch: Batch, truth: Truth) -> BatchFit:
        sample = Sample(batch, self.formula)
        model = self if self.declared else replace(self, sample=sample)
        return family_of(self.settings)(model.hypotheses, sample, self.settings).batch_fit()

    def report(self, batch: Batch) -> Report:
        from simstudy.engines.mixed.output.single import report_of  # needs pandas

        sample = self.sample or Sample(batch, self.formula)
        return report_of(
            family_of(self.settings)(self.hypotheses, sample, self.settings, modes=True)
        )
