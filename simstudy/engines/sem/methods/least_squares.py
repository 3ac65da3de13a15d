"""WLSMV and ULSMV: least squares on the thresholds and polychoric correlations of ordinal items."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from simstudy.core import (
    Batch,
    Compared,
    Comparison,
    Estimator,
    InputError,
    Population,
    Report,
    Truth,
)
from simstudy.engines.sem.estimator import SemEstimator
from simstudy.engines.sem.fitting.ordinal_fit import OrdinalFit, fit_ordinal
from simstudy.engines.sem.inference.assessment import Assessment
from simstudy.engines.sem.inference.ordinal import diagnostics
from simstudy.engines.sem.inference.ordinal.estimates import OrdinalOutputs
from simstudy.engines.sem.inference.ordinal.goodness import assessed, compared
from simstudy.engines.sem.model.ordinal import OrdinalStructure
from simstudy.engines.sem.model.structure import syntax_of
from simstudy.engines.sem.observed import categories
from simstudy.engines.sem.observed.categories import ByItem, Categories
from simstudy.engines.sem.observed.derive import derived
from simstudy.engines.sem.observed.ordinal_sample import ordinal_samples
from simstudy.engines.sem.observed.polychorics.stages import precision_of
from simstudy.engines.sem.observed.selection import Request, group_labels
from simstudy.engines.sem.population.source import SemPopulation
from simstudy.engines.sem.settings import CLUSTER, MOST_CATEGORIES
from simstudy.engines.sem.specification import compile_model
from simstudy.engines.sem.truth.nesting import check_same_statistics
from simstudy.engines.sem.truth.ordinal_solution import is_nested
from simstudy.engines.sem.truth.ordinal_values import ordinal_truth
from simstudy.engines.sem.truth.true_values import truth_of
from simstudy.models.nesting import check_restricts


@dataclass(frozen=True, eq=False)
class OrdinalLeastSquares(SemEstimator[OrdinalFit]):
    """Its parameters also depend on the items' categories, which it is bound to as to groups."""

    bound_categories: tuple[tuple[str, Categories], ...] = ()  # once a population or data tell
    likelihood_of = None

    @cached_property
    def _items(self) -> list[str]:
        return categories.ordinal_items(syntax_of(self.text), self.settings)

    @cached_property
    def _known(self) -> ByItem:
        return dict(self.bound_categories) or categories.stated(self.settings, self._items)

    @property
    def _unknown(self) -> list[str]:
        return [name for name in self._items if name not in self._known]

    def _compiled(self) -> OrdinalOutputs:
        structure = compile_model(self.text, self.settings, self.groups, self._known)
        return OrdinalOutputs(structure, self.settings)

    @property
    def structure(self) -> OrdinalStructure:
        assert isinstance(self.outputs, OrdinalOutputs)
        return self.outputs.structure

    @property
    def names(self) -> tuple[str, ...] | None:
        return None if self._unknown else super().names

    def _with_categories(self, found: ByItem) -> Self:
        if not found:
            return self
        known = tuple(sorted((self._known | found).items()))
        return self._by_groups.once(known, lambda: replace(self, bound_categories=known))

    def for_population(self, population: Population) -> Self:
        found: ByItem = {}
        if isinstance(population, SemPopulation):
            for name in filter(population.items.__contains__, self._unknown):
                count = len(population.answers.thresholds.get(name, ())) + 1
                if not 1 < count <= MOST_CATEGORIES:
                    kind = (
                        "as continuous" if count == 1 else f"with over {MOST_CATEGORIES} categories"
                    )
                    raise InputError(
                        f"the population draws '{name}' {kind}, and the model takes it as ordinal. "
                        "Give the population categories or thresholds, list the ordinal items in "
                        "ordered, or exclude this model from those cells."
                    )
                found[name] = categories.numbered(count)
        return super().for_population(population)._with_categories(found)

    def for_data(self, batch: Batch) -> Self:
        found: ByItem = {}
        for name in self._unknown:
            made = derived(batch, self.request.derive, self.request.cluster or CLUSTER)
            found[name] = (
                categories.of_numbers(name, made[name])
                if name in made
                else categories.found_in(batch, name)
            )
        groups = tuple(group_labels(batch, self.request.group))
        return self._for_groups(groups)._with_categories(found)

    @cached_property
    def _rows_request(self) -> Request:
        texts = tuple(
            (name, tuple(map(str, own)))
            for name, own in self._known.items()
            if isinstance(own[0], str)
        )
        return self.request._replace(orders=texts)

    def footprint(self, rows: float) -> float:
        statistics = len(self.structure.statistics.names)
        free = self.structure.free
        each = statistics * (
            precision_of(self.structure.variables).itemsize * statistics + 8 * free
        )
        return len(self.groups or [0]) * each + 32 * free**2

    def truth(self, population: Population) -> Truth:
        for name in self._unknown:
            raise InputError(
                f"the categories of '{name}' must be the same in every data set, so that its "
                "thresholds keep their meaning. State them in the model, as categories = 5 for 1 "
                "to 5, or categories = [0, 1]."
            )
        return super().truth(population)

    def _truth_of(self, population: SemPopulation | None) -> Truth:
        return truth_of(self.outputs, population, ordinal_truth)

    def null_beside(self, general: Estimator, population: Population, truth: Truth) -> bool | None:
        return truth.null_true

    def fit_model(self, batch: Batch, truth: Truth) -> OrdinalFit:
        samples = ordinal_samples(batch, self._rows_request, self.structure.variables)
        return fit_ordinal(self.structure, samples, self.settings, truth.values)

    def assess(self, fit: OrdinalFit, in_full: bool = False) -> Assessment:
        wanted = self.settings.diagnostics
        found = assessed(fit, in_full or "rmsea_interval" in wanted)
        if "residuals" in wanted:
            found.indices.update(diagnostics.residuals(fit).indices(residual="correlation", z="z"))
        if "modification_indices" in wanted:
            found.indices.update(diagnostics.modification_indices(fit).indices())
        return found

    def report_of(self, fit: OrdinalFit, batch: Batch) -> Report:
        from simstudy.engines.sem.output.ordinal import OrdinalSingle

        found = self.assess(fit, in_full=True)
        return OrdinalSingle(fit, self.outputs, found, batch, self.request).report()

    def check_nested_in(self, general: Estimator, batches: Iterable[Batch] = ()) -> None:
        if isinstance(general, OrdinalLeastSquares) and self._known != general._known:
            raise InputError(
                "the two models differ in their ordinal items, or in the categories of those. Give "
                "both the same."
            )
        super().check_nested_in(general, batches)

    def _check_structures(self, general: Self) -> None:
        check_same_statistics(self.settings, general.settings, self.structure, general.structure)
        restricted, wide = self.structure, general.structure
        check_restricts(restricted.npar, wide.npar, lambda: is_nested(restricted, wide))

    def compares_by_data(self, restricted: Compared, general: Compared) -> bool:
        return True

    def compare(self, restricted: Compared, general: Compared) -> Comparison | None:
        status = np.maximum(restricted.measures["status"], general.measures["status"])
        fits = self._both_fitted(restricted, general)
        return compared(*fits, status) if fits else None
