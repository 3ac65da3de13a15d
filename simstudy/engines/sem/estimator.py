"""Fit one two-level model to a batch of data sets."""

from typing import Any, NamedTuple

import numpy as np

from simstudy.core import (
    Batch,
    BatchFit,
    Estimates,
    Estimator,
    Floats,
    InputError,
    Ints,
    Population,
    Report,
    Status,
    Truth,
    suggest,
)
from simstudy.engines.sem import exact, solution
from simstudy.engines.sem.data import Sample, diagonal, sample_of
from simstudy.engines.sem.export import lavaan_script
from simstudy.engines.sem.goodness import Goodness, Solution, goodness
from simstudy.engines.sem.population import SemPopulation
from simstudy.engines.sem.scores import score_fits
from simstudy.engines.sem.second_start import search_again
from simstudy.engines.sem.settings import ModelSettings
from simstudy.engines.sem.status import classify
from simstudy.engines.sem.structure import structure_of
from simstudy.engines.sem.truth import true_values
from simstudy.numerics.newton import End, Minimum
from simstudy.numerics.statistics import delta_method, wald


class Fitted(NamedTuple):
    batch_fit: BatchFit
    theta: Floats
    goodness: Goodness


def spread(values: np.ndarray, sets: Ints, count: int) -> Any:
    """Place the results of some data sets among all `count`; the others get NaN or 0."""
    if len(sets) == count:
        return values
    out = np.full((count, *values.shape[1:]), np.nan if values.dtype.kind == "f" else 0)
    out[sets] = values
    return out


class SemEstimator:
    """Maximum likelihood for a two-level model in lavaan syntax."""

    def __init__(self, text: str, settings: ModelSettings) -> None:
        self.text, self.settings = text, settings
        self.robust = settings.estimator == "MLR"
        self.structure = structure = structure_of(text, settings.std_lv)
        if structure.df < 0:
            raise InputError(
                f"the model has {structure.npar} free parameters for "
                f"{structure.npar + structure.df} "
                f"moments, so its df is negative ({structure.df}). Fix or tie parameters, or add "
                "items."
            )
        if settings.cluster in structure.items:
            raise InputError(
                f"'{settings.cluster}' is the cluster column. Take it out of the model."
            )
        table = structure.table
        self.free_rows = np.flatnonzero(structure.numbers >= 0)
        # A value that is fixed, but not at zero, has a standardised value that is estimated.
        self.std_rows = [i for i, row in enumerate(table.rows) if row.value != 0]
        self.names = (
            *(table.rows[i].name for i in self.free_rows),
            *(definition.name for definition in table.definitions),
            *(f"std({table.rows[i].name})" for i in self.std_rows if settings.standardized),
        )
        for name in settings.truth:
            if name not in self.names:
                raise InputError(
                    f"truth names '{name}', which the model does not estimate. "
                    + suggest(name, self.names)
                )

    def describe(self) -> str:
        return (
            f"{self.text.strip()}\n# {self.structure.npar} free parameters, df {self.structure.df}"
        )

    def r_script(self, data_file: str) -> str:
        return lavaan_script(self.text, self.settings, data_file)

    def footprint(self, rows: float) -> float:
        p = len(self.structure.items)
        return 8 * (5 * self.structure.npar**2 + rows * p * p / 16)

    def truth(self, population: Population) -> Truth:
        values: dict[str, float] = {}
        null_true, nonregular, table = None, False, self.structure.table
        if isinstance(population, SemPopulation):
            values = true_values(self.structure, population.text, self.settings.standardized)
            null_true, nonregular = exact.null_and_regularity(
                self.structure, population, values, self.settings.variances == "bounded"
            )
        values = values | self.settings.truth
        rows = np.array([[values.get(row.name, np.nan) for row in table.rows]])
        for definition, value in zip(
            table.definitions, solution.defined(table, rows)[0], strict=True
        ):
            values.setdefault(definition.name, float(value))
        known = {name: values[name] for name in self.names if np.isfinite(values.get(name, np.nan))}
        return Truth(known, null_true, nonregular)

    def check_nested_in(self, general: Estimator) -> None:
        if not isinstance(general, SemEstimator):
            raise InputError("the two models have different engines. Compare models of one engine.")
        mine, theirs = self.structure, general.structure
        if mine.items != theirs.items:
            only = ", ".join(sorted(set(mine.items) ^ set(theirs.items)))
            raise InputError(f"only one of the models has {only}. Give both the same variables.")
        for key in ("variances", "cluster"):
            if getattr(self.settings, key) != getattr(general.settings, key):
                raise InputError(f"the two models differ in '{key}'. Give both the same.")
        if mine.npar >= theirs.npar:
            raise InputError(
                f"the restricted model has {mine.npar} free parameters and the general one "
                f"{theirs.npar}. Name the model with fewer first."
            )
        if not exact.is_nested(mine, theirs):
            raise InputError(
                "the restricted model is not nested in the general one, so their likelihood "
                "ratio is no test. Compare them by AIC or BIC."
            )

    def fit(self, batch: Batch, truth: Truth) -> BatchFit:
        return self._fit(self._sample(batch), truth).batch_fit

    def report(self, batch: Batch) -> Report:
        sample = self._sample(batch)
        if not sample.usable[0]:
            raise InputError(sample.faults[0])
        fit, theta, good = self._fit(sample, Truth())
        statistics = {name: values[0] for name, values in {**fit.measures, **good.details}.items()}
        statistics |= {"clusters": sample.cluster_count[0], "df": self.structure.df}
        for name, test in fit.tests.items():
            statistics |= {name: test.statistic[0], name.replace("chisq", "pvalue"): test.pvalue[0]}
        statistics |= {name: values[0] for name, values in fit.indices.items()}
        variances = diagonal(np.r_[sample.within, sample.within + sample.between]).ravel()
        fingerprint = np.r_[sample.rows, sample.cluster_count, variances]
        return Report(fit, statistics, self._parameter_columns(fit, theta), fingerprint)

    def _sample(self, batch: Batch) -> Sample:
        listwise = self.settings.missing == "listwise"
        return sample_of(batch, self.structure.items, self.settings.cluster, listwise)

    def _fit(self, sample: Sample, truth: Truth) -> Fitted:
        structure, settings, count = self.structure, self.settings, len(sample)
        bounded, sets = settings.variances == "bounded", np.flatnonzero(sample.usable)
        found = structure.maximise(sample, sets, bounded, settings.max_iterations)
        surpassed = search_again(structure, sample, sets, found, bounded, settings.max_iterations)
        found = Minimum(*(spread(array, sets, count) for array in found))
        found.end[~sample.usable] = End.infeasible
        signs = solution.aligning_signs(structure, found.theta, truth.values)
        if len(turned := np.flatnonzero((signs < 0).any(axis=1))):
            found.theta[turned] *= signs[turned]
            found.covariance[turned] *= signs[turned, :, None] * signs[turned, None, :]
        status, message = classify(structure, found, bounded, settings.max_iterations)
        for code, fault in enumerate(sample.faults.labels):
            message = message.put(sample.faults.codes == code, fault)
        status[~sample.usable] = Status.error

        result, covariance = self._scores(sample, found)
        good = goodness(result, structure.df, sample, settings)
        warnings = good.warnings.add(
            spread(surpassed, sets, count) > 0,
            "This is a local maximum: another start led to a higher likelihood, but to no maximum.",
        )
        if sample.dropped is not None:
            for n in np.unique(sample.dropped[sample.dropped > 0]):
                warnings = warnings.add(sample.dropped == n, f"{n} incomplete row(s) were dropped.")
        measures = {
            "iterations": found.iterations.astype(float),
            "rows_used": sample.rows,
            "loglik": -0.5 * found.value,
            "npar": np.full(count, float(structure.npar)),
            "aic": result.deviance + 2 * structure.npar,
            "bic": result.deviance + np.log(sample.rows) * structure.npar,
            "trace": result.trace,
        }
        estimates = self._estimates(found, covariance)
        fit = BatchFit(status, message, warnings, measures, estimates, good.tests, good.indices)
        return Fitted(fit, found.theta, good)

    def _scores(self, sample: Sample, found: Minimum) -> tuple[Solution, Floats]:
        """Return what the tests need, and the covariance of the estimates."""
        structure, count = self.structure, len(sample)
        sets = np.flatnonzero(found.end == End.minimum)
        theta, bread = found.theta[sets], found.covariance[sets]
        assert sample.clusters is not None
        data = *structure.levels, sample.classes, sample.clusters
        _, score, trace, robust = score_fits(*data, sets, theta, bread, self.robust)
        if (held := (diagonal(bread) == 0).any(axis=1)).any():
            # On a bound the gradient is not zero. The score test leaves out its part along the
            # model (Neyman's C(alpha)), and the trace counts the held parameters too.
            at = structure.expected_derivatives(sample, sets[held], theta[held])
            curvature = diagonal(at.hessian)
            scale = 1 / np.sqrt(np.where(curvature > 0, curvature, np.inf))
            outer = scale[:, :, None] * scale[:, None, :]
            whole = 2 * np.linalg.pinv(at.hessian * outer, 1e-12, hermitian=True) * outer
            score[held] -= (at.gradient[:, None] @ whole @ at.gradient[..., None])[:, 0, 0] / 4
            trace[held] = score_fits(*data, sets[held], theta[held], whole, self.robust)[2]
        parts = found.value[sets], score, trace, *structure.moments(theta)[1:]
        result = Solution(*(spread(part, sets, count) for part in parts))
        return result, spread(robust if self.robust else bread, sets, count)

    def _estimates(self, found: Minimum, covariance: Floats) -> Estimates:
        structure, table = self.structure, self.structure.table
        numbers = structure.numbers[self.free_rows]
        variances = diagonal(covariance)[:, numbers]
        parts = [(found.theta[:, numbers], np.sqrt(np.where(variances > 0, variances, np.nan)))]
        around = found.theta, covariance, found.unit
        if table.definitions:
            labels = {name for line in table.definitions for name in line.expression.names}
            used = [k for k, row in structure.rows_of.items() if row.label in labels]
            parts.append(delta_method(self._defined, *around, used))
        if self.settings.standardized:
            every = list(range(structure.npar))
            parts.append(delta_method(lambda at: self._std(at)[:, self.std_rows], *around, every))
        est, se = (np.hstack(columns) for columns in zip(*parts, strict=True))
        se[found.end != End.minimum] = np.nan
        return wald(self.names, est, se)

    def _defined(self, theta: Floats) -> Floats:
        return solution.defined(self.structure.table, self.structure.values(theta))

    def _std(self, theta: Floats) -> Floats:
        model = self.structure
        return solution.standardised(
            model.table, model.items, model.levels, theta, model.values(theta)
        )

    def _parameter_columns(self, fit: BatchFit, theta: Floats) -> dict[str, Any]:
        """Return every row of the table, fixed ones too, and then what is derived from them."""
        rows, derived = self.structure.table.rows, self.names[len(self.free_rows) :]
        places = np.r_[self.free_rows, len(rows) + np.arange(len(derived))]
        columns: dict[str, Any] = {"parameter": [*(row.name for row in rows), *derived]}
        for name in ("est", "se", "lower", "upper", "pvalue"):
            columns[name] = np.full(len(rows) + len(derived), 0.0 if name == "se" else np.nan)
            columns[name][places] = getattr(fit.estimates, name)[0]
        columns["est"][: len(rows)] = self.structure.values(theta)[0]
        columns["std_all"] = np.r_[self._std(theta)[0], np.full(len(derived), np.nan)]
        columns["free"] = np.r_[self.structure.numbers >= 0, np.zeros(len(derived), bool)]
        columns["label"] = [row.label or "" for row in rows] + [""] * len(derived)
        return columns
