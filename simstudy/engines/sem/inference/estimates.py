"""The rows that a model's fits give the tables, by any method."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from simstudy.core import BatchFit, Estimates, Floats
from simstudy.engines.sem.fitting.fitted import Fitted
from simstudy.engines.sem.inference.assessment import Assessment
from simstudy.engines.sem.inference.by_group import Linearised
from simstudy.engines.sem.inference.covariates import SampledCovariates
from simstudy.engines.sem.inference.hypotheses import Hypothesis
from simstudy.engines.sem.inference.reliability import Shares
from simstudy.engines.sem.model.standardised import standardised
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.settings import ModelSettings
from simstudy.models.lavaan.syntax.values import defined
from simstudy.numerics.linalg.batched import diagonal
from simstudy.numerics.linalg.blocks import Covariances, among
from simstudy.numerics.statistics import Z_95, delta_method, joined, slopes_of, wald

MANY_GROUPS = 10  # from which standardised values are differentiated in all groups at once


class Outputs:
    """What is stored of one structure under one model's settings."""

    kind_of_shares: type[Shares] = Shares

    def __init__(self, structure: Structure, settings: ModelSettings) -> None:
        self.structure, self.settings, table = structure, settings, structure.table
        self.std_rows = structure.standardised_rows
        self.shares = self.kind_of_shares(structure, settings.diagnostics)
        self.hypotheses = {
            f"wald_{name}": Hypothesis(structure, text, f"wald.{name}")
            for name, text in settings.wald.items()
        }
        # A preset's `icc` has no units, and its formula holds for no standardised variances.
        self.std_definitions = () if settings.preset else table.definitions
        self.std_places = [
            *self.std_rows,
            *range(len(table.rows), len(table.rows) + len(self.std_definitions)),
        ]
        std_names = [table.rows[i].name for i in self.std_rows]
        std_names += [definition.name for definition in self.std_definitions]
        self._own_names = (
            *(table.rows[i].name for i in structure.free_rows),
            *(definition.name for definition in table.definitions),
            *(f"std({name})" for name in std_names if settings.standardized),
        )
        self.names = self._own_names + self.shares.names
        self.depend_on_covariates = settings.standardized or bool(self.shares.names)

    def batch_fit(self, fit: Fitted, assessed: Assessment) -> BatchFit:
        estimates = self._estimates(fit)
        covariates = SampledCovariates.of(fit) if self.depend_on_covariates else None
        if covariates and self.settings.standardized:
            estimates = self._with_sampled_covariates(estimates, covariates)
        if self.shares.names:
            estimates = joined(estimates, self.shares.estimates(fit, assessed, covariates))
        wald_tests = {name: hypothesis.test(fit) for name, hypothesis in self.hypotheses.items()}
        return BatchFit(
            fit.status,
            fit.message,
            assessed.warnings,
            assessed.measures,
            estimates,
            assessed.tests | wald_tests | assessed.level_tests,
            assessed.indices,
            covariance=partial(self._covariance, fit, assessed),
        )

    def stored(self, theta: Floats, sizes: Sequence[Floats]) -> Floats:
        """Return the stored estimates but the items' ICCs, at the groups' harmonic mean sizes."""
        structure = self.structure
        parts = [theta[:, structure.numbers[structure.free_rows]]]
        parts.append(defined(structure.table, structure.values(theta)))
        if self.settings.standardized:
            parts.append(self.std(theta)[:, self.std_places])
        if self.shares.names:
            parts.append(self.shares.of_model(theta, sizes))
        return np.hstack(parts)

    def _covariance(self, fit: Fitted, assessed: Assessment) -> Floats:
        """Return the covariances of all stored estimates. The items' ICCs have none."""
        structure = self.structure
        numbers = structure.numbers[structure.free_rows]
        stored = partial(self.stored, sizes=assessed.sizes)
        slopes = slopes_of(stored, fit.theta, fit.found.unit, list(range(structure.free)))
        covariance = slopes @ among(fit.covariance) @ slopes.swapaxes(1, 2)
        own = np.arange(len(numbers))
        covariance[:, own, own] = fit.variances()[:, numbers]
        more = len(self.names) - slopes.shape[1]
        return np.pad(covariance, [(0, 0), (0, more), (0, more)], constant_values=np.nan)

    def _estimates(self, fit: Fitted) -> Estimates:
        """What is held on a bound has no error, and the interval that it would have without it."""
        est, se = self._with_errors(fit, fit.covariance, fit.errors)
        se[~fit.converged] = np.nan
        held = fit.on_bound[:, None] & ~(se > 0)
        if not held.any():
            return wald(self._own_names, est, se)
        covariance = fit.unbounded_covariance()
        unbounded = self._with_errors(fit, covariance, np.sqrt(np.abs(diagonal(covariance))))[1]
        return replace(wald(self._own_names, est, np.where(held, unbounded, se)), se=se)

    def _with_sampled_covariates(
        self, estimates: Estimates, covariates: SampledCovariates
    ) -> Estimates:
        """Widen the standardised values' intervals. Their `se` and p-values stay lavaan's."""
        own = np.s_[:, -len(self.std_places) :]
        errors = (estimates.upper - estimates.est)[own] / Z_95
        reach = Z_95 * covariates.widened(lambda at: self.std(at)[:, self.std_places], errors)
        estimates.lower[own] = estimates.est[own] - reach
        estimates.upper[own] = estimates.est[own] + reach
        return estimates

    def _with_errors(
        self, fit: Fitted, covariance: Covariances, errors: Floats
    ) -> tuple[Floats, Floats]:
        structure, table = self.structure, self.structure.table
        numbers = structure.numbers[structure.free_rows]
        parts = [(fit.theta[:, numbers], errors[:, numbers])]
        around = fit.theta, covariance, fit.found.unit
        if table.definitions:
            labels = {name for line in table.definitions for name in line.expression.names}
            used = [k for k, row in structure.rows_of.items() if row.label in labels]
            parts.append(
                delta_method(
                    lambda at: defined(table, structure.values(at)), *around, used, by_row=True
                )
            )
        if self.settings.standardized:
            parts.append(self.std_with_errors(fit, self.std_places, covariance))
        est, se = (np.hstack(columns) for columns in zip(*parts, strict=True))
        return est, se

    def std(self, theta: Floats) -> Floats:
        """Return the standardised rows, and then each `:=` of those."""
        model = self.structure
        rows = standardised(model.table, model.items, model.implied(theta), model.values(theta))
        return np.c_[rows, defined(model.table, rows)] if self.std_definitions else rows

    def std_with_errors(
        self, fit: Fitted, places: list[int], covariance: Covariances | None = None
    ) -> tuple[Floats, Floats]:
        covariance = fit.covariance if covariance is None else covariance
        structure, rows = self.structure, self.structure.table.rows

        def chosen(theta: Floats) -> Floats:
            return self.std(theta)[:, places]

        if len(structure.labels) < MANY_GROUPS or max(places, default=0) >= len(rows):
            every = list(range(structure.free))
            return delta_method(chosen, fit.theta, covariance, fit.found.unit, every, by_row=True)
        number = {label: g for g, label in enumerate(structure.labels)}
        groups = [number[rows[i].group] for i in places]  # which a definition does not have
        linearised = Linearised(structure, chosen, groups, fit.theta, fit.found.unit)
        return linearised.values, linearised.errors(covariance)
