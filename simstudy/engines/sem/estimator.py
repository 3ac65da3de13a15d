"""One model as a study or a single fit uses it."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, Self, TypeVar

import numpy as np

from simstudy.core import (
    Batch,
    BatchFit,
    Compared,
    Estimator,
    Likelihood,
    Memo,
    Population,
    Report,
    Resampling,
    Truth,
    check_columns,
    check_truth_names,
)
from simstudy.core.errors import InputError, check_known
from simstudy.engines.sem.fitting.fitted import Fitted
from simstudy.engines.sem.inference.assessment import Assessment
from simstudy.engines.sem.inference.estimates import Outputs
from simstudy.engines.sem.model import presets
from simstudy.engines.sem.model.cautions import cautions
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.observed.derive import derived_columns, formula_of, products_of, wholes_of
from simstudy.engines.sem.observed.reduction import samples_of
from simstudy.engines.sem.observed.selection import Request, doubtful_order
from simstudy.engines.sem.output.export import lavaan_script
from simstudy.engines.sem.output.openmx import openmx_script
from simstudy.engines.sem.population.source import SemPopulation
from simstudy.engines.sem.resampling.any_method import SemResampling
from simstudy.engines.sem.settings import CLUSTER, ModelSettings
from simstudy.engines.sem.specification import compile_model, presumed_groups
from simstudy.engines.sem.truth.nesting import check_nested
from simstudy.engines.sem.truth.true_values import null_beside, truth_of
from simstudy.models.lavaan.syntax.products import plain_name
from simstudy.models.nesting import check_same

Fit = TypeVar("Fit", bound=Fitted)


@dataclass(frozen=True, eq=False)
class SemEstimator(Estimator, Generic[Fit]):
    """A model in lavaan syntax. Its parameters depend on the groups that it is bound to.

    Each method of estimation is a subclass, in `methods`.
    """

    settings: ModelSettings
    columns: tuple[str, ...]
    bound_groups: tuple[str, ...] | None = None  # once a population or data tell
    _by_groups: Memo = field(default_factory=Memo, init=False)

    def __post_init__(self) -> None:
        if self.settings.preset:
            self._cluster_column()
        request = self.request
        wanted = *self.structure.items, *filter(None, [self.settings.group])
        check_columns(
            wanted, derived_columns(request.derive, self.columns, request.cluster or CLUSTER)
        )
        if self.names:
            check_truth_names(self.settings.truth, self.names)

    @abstractmethod
    def fit_model(self, batch: Batch, truth: Truth) -> Fit:
        """Fit every data set. The estimator is bound to the batch."""

    @abstractmethod
    def assess(self, fit: Fit) -> Assessment:
        """Return the measures, tests and indices of the fits."""

    @abstractmethod
    def report_of(self, fit: Fit, batch: Batch) -> Report:
        """Return a single fit in full."""

    @cached_property
    def groups(self) -> tuple[str, ...]:
        if self.bound_groups is None:
            return tuple(presumed_groups(self.settings.syntax, self.settings))
        return self.bound_groups

    @cached_property
    def text(self) -> str:
        return self.settings.syntax or presets.model_syntax(
            self.settings, self.columns, self.groups
        )

    def _compiled(self) -> Outputs:
        return Outputs(compile_model(self.text, self.settings, self.groups), self.settings)

    @cached_property
    def outputs(self) -> Outputs:
        outputs = self._compiled()
        structure = outputs.structure
        if structure.df < 0 and not structure.layout.has_slopes:
            raise InputError(
                f"the model has {structure.npar} free parameters for "
                f"{structure.npar + structure.df} moments, so its df is negative "
                f"({structure.df}). Fix or tie parameters, or add items."
            )
        return outputs

    @property
    def structure(self) -> Structure:
        return self.outputs.structure

    @cached_property
    def request(self) -> Request:
        settings, layout = self.settings, self.structure.layout
        cluster = self._cluster_column() if layout.levels > 1 or settings.cluster else None
        site = settings.site_column
        for role, name in (("cluster", cluster), ("site", site), ("group", settings.group)):
            if name in layout.items:
                raise InputError(f"'{name}' is the {role} column. Take it out of the model.")
        derive = tuple(settings.derive.items())
        derive += products_of(
            layout.items, derived_columns(derive, self.columns, cluster or CLUSTER)
        )
        derive += wholes_of(layout.items)
        listwise = settings.missing == "listwise"
        needs_rows = "factor_scores" in settings.diagnostics
        return Request(layout, cluster, settings.group, listwise, derive, needs_rows, site=site)

    def _cluster_column(self) -> str:
        site = self.settings.site_column
        wanted = (
            "two columns of the clusters and their sites"
            if site
            else "column that identifies the clusters"
        )
        for name in filter(None, (self.settings.cluster_column, site)):
            fault = f"the data have no column '{name}'. Set cluster to the {wanted}."
            check_known(name, self.columns, fault)
        return self.settings.cluster_column

    @property
    def _knows_groups(self) -> bool:
        return not self.settings.group or self.bound_groups is not None

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.outputs.names if self._knows_groups else None

    @property
    def scales(self) -> dict[str, float]:
        return self.structure.table.scales

    def _for_groups(self, groups: tuple[str, ...]) -> Self:
        if groups == self.bound_groups or not self.settings.group:
            return self
        return self._by_groups.once(groups, lambda: replace(self, bound_groups=groups))

    def for_population(self, population: Population) -> Self:
        if not isinstance(population, SemPopulation):
            return self
        drawn = population.settings.labels
        return self._for_groups(tuple(drawn)) if drawn and self.settings.group == "group" else self

    def for_data(self, batch: Batch) -> Self:
        return self._for_groups(tuple(filter(None, samples_of(batch, self.request))))

    @property
    def likelihood_of(self) -> Likelihood | None:
        layout, derive = self.structure.layout, self.settings.derive
        outcomes = (name for name in layout.items if name not in layout.all_covariates)
        return Likelihood(
            frozenset(
                derive.get(name, plain_name(name))
                + ("", " (once a cluster)", " (once a site)")[layout.lowest(name) - 1]
                for name in outcomes
            )
        )

    @cached_property
    def resampling(self) -> Resampling:
        return SemResampling(self.outputs, self.request, self._fitted, self.assess)

    def describe(self) -> str:
        warnings = cautions(self.structure.table, self.settings.growth, self.columns)
        return "\n# ".join(
            [self.text.strip(), *self.notes(), *(f"Warning: {own}" for own in warnings)]
        )

    def notes(self) -> list[str]:
        """Return what `describe` says below the syntax, but for warnings."""
        return [f"{self.structure.npar} free parameters, df {self.structure.df}"]

    def r_script(self, data_file: str) -> str | None:
        script = openmx_script if self.request.site else lavaan_script
        return script(self.structure, self.settings, self.request, data_file)

    def footprint(self, rows: float) -> float:
        p = len(self.structure.items)
        return 8 * (5 * self.structure.free**2 + rows * p * p / (16 if self.request.cluster else 2))

    def truth(self, population: Population) -> Truth:
        known = population if isinstance(population, SemPopulation) else None
        truth = self._truth_of(known) if self._knows_groups else Truth(self.settings.truth)
        return self._checked(truth)

    def _checked(self, truth: Truth) -> Truth:
        if self.settings.start == "population" and not truth.values:
            raise InputError(
                'start = "population" needs true values, and this model has none here. Remove it, '
                "or give them in truth."
            )
        return truth

    def _truth_of(self, population: SemPopulation | None) -> Truth:
        return truth_of(self.outputs, population)

    @property
    def family(self) -> type:
        """Only methods of one family are compared with each other."""
        return type(self)

    def check_nested_in(self, general: Estimator, batches: Iterable[Batch] = ()) -> None:
        if isinstance(general, SemEstimator) and general.family is not self.family:
            raise InputError("the two models differ in 'estimator'. Give both the same.")
        general = self.alike(general)
        check_same(self.settings, general.settings, ("cluster", "group", "population_size"))
        if self.settings.search.bounded != general.settings.search.bounded:
            raise InputError("the two models differ in 'variances'. Give both the same.")
        for name in self.settings.derive.keys() & general.settings.derive.keys():
            mine, theirs = (formula_of(one.settings.derive[name]) for one in (self, general))
            if mine.expression.steps != theirs.expression.steps:
                raise InputError(f"the two models differ in derive.{name}. Give both the same.")
        restricted = self
        if self.groups != general.groups:  # presumed ones, or those of data in another order
            groups = max(self, general, key=SemEstimator._certainty_of_groups).groups
            restricted, general = self._for_groups(groups), general._for_groups(groups)
        restricted._check_structures(general)

    def _check_structures(self, general: Self) -> None:
        check_nested(self.structure, general.structure)

    def _certainty_of_groups(self) -> tuple[bool, bool, int]:
        return self._knows_groups, bool(self.settings.syntax), len(self.groups)

    def null_beside(self, general: Estimator, population: Population, truth: Truth) -> bool | None:
        if not (isinstance(population, SemPopulation) and self._knows_groups):
            return None
        return null_beside(self.outputs, self.alike(general).structure, population)

    def _fitted(self, batch: Batch, truth: Truth) -> Fit:
        bound = self.for_data(batch)
        return batch.once(bound, lambda: bound._search(batch, truth))  # a comparison may need it

    def forget(self, batch: Batch) -> None:
        batch.forget(self.for_data(batch))

    def _both_fitted(self, restricted: Compared, general: Compared) -> tuple[Fit, Fit] | None:
        """Return the fits that are compared, unless the data are gone or a model raised."""
        raised = np.isnan(restricted.measures["npar"] + general.measures["npar"]).all()
        if raised or not (restricted.batch and general.batch):
            return None
        narrow = self.alike(restricted.model)._fitted(restricted.batch, restricted.truth)
        return narrow, self._fitted(general.batch, general.truth)

    def _search(self, batch: Batch, truth: Truth) -> Fit:
        fit = self.fit_model(batch, truth)
        for caution in cautions(self.structure.table, self.settings.growth, self.columns):
            fit.warnings = fit.warnings.add(np.ones(len(fit), bool), caution)
        dropped = batch.lengths - fit.objective.rows.astype(np.int64)
        for n in np.unique(dropped[dropped > 0]):
            why = "" if self.request.listwise else " They lack a covariate, or every variable."
            fit.warnings = fit.warnings.add(
                dropped == n, f"{n} incomplete row(s) were dropped.{why}"
            )
        return fit

    def fit(self, batch: Batch, truth: Truth) -> BatchFit:
        fit = self._fitted(batch, truth)
        bound = self.for_data(batch)
        return bound.outputs.batch_fit(fit, bound.assess(fit))

    def report(self, batch: Batch) -> Report:
        if self.settings.start == "population":
            raise InputError('start = "population" is for studies. Use start() in the syntax.')
        fit = self._fitted(batch, Truth())
        if not fit.objective.usable[0]:
            raise InputError(fit.message[0])
        if doubt := doubtful_order(batch, self.request):
            fit.warnings = fit.warnings.add(np.ones(len(fit), bool), doubt)
        return self.report_of(fit, batch)
