"""Fit one state-space model to a batch of data sets."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from simstudy.core import (
    CONVERGED,
    Batch,
    BatchFit,
    Compared,
    Comparison,
    Estimator,
    Floats,
    InputError,
    Likelihood,
    Population,
    Report,
    Resampling,
    Status,
    Truth,
    check_columns,
    check_truth_names,
)
from simstudy.engines.statespace.model.specification import Model
from simstudy.engines.statespace.model.structure import Structure
from simstudy.engines.statespace.observed.sample import sample_of
from simstudy.engines.statespace.output.outputs import Solved, difference, solve
from simstudy.engines.statespace.population.source import StatespacePopulation
from simstudy.engines.statespace.resampling import StatespaceResampling
from simstudy.engines.statespace.settings import SUBJECT, ModelSettings
from simstudy.engines.statespace.truth.nesting import check_nested
from simstudy.engines.statespace.truth.true_values import truth_of
from simstudy.models.lavaan.truth.completion import Known, completed
from simstudy.models.nesting import check_same
from simstudy.models.timeseries.series import Series, check_role, series_of, subject_labels


@dataclass(frozen=True, eq=False)
class StatespaceEstimator(Estimator):
    """Exact maximum likelihood for factors that follow a vector autoregression."""

    settings: ModelSettings
    columns: tuple[str, ...]
    model: Model
    subjects: tuple[str, ...] | None = None  # their labels, once a population or data tell

    @property
    def labels(self) -> tuple[str, ...]:
        return self.model.example_labels if self.subjects is None else self.subjects

    @property
    def subject(self) -> str | None:
        return self.settings.subject or (SUBJECT if SUBJECT in self.columns else None)

    @property
    def structure(self) -> Structure:
        return self.model.structure(self.labels)

    @cached_property
    def observed(self) -> tuple[str, ...]:
        return self.model.structure(self.model.example_labels).observed

    @property
    def names(self) -> tuple[str, ...] | None:
        if self.model.by_subject and self.subjects is None:
            return None
        return self.structure.names

    @property
    def scales(self) -> dict[str, float]:
        return self.structure.table.scales

    def for_population(self, population: Population) -> Self:
        if not (self.model.by_subject and isinstance(population, StatespacePopulation)):
            return self
        numbers = range(1, population.settings.subjects + 1)
        return replace(self, subjects=tuple(map(str, numbers)))

    def for_data(self, batch: Batch) -> Self:
        return replace(self, subjects=self._subjects(batch, self._series(batch)))

    def __post_init__(self) -> None:
        columns, example = self.columns, self.model.structure(self.model.example_labels)
        for key, name in (("time", self.settings.time), ("subject", self.subject)):
            if name is not None:
                check_role(key, name, columns)
            modelled = example.items if key == "time" else example.observed
            if name in (*modelled, *example.table.latent):
                raise InputError(f"'{name}' is the {key} column. Take it out of the model.")
        if self.subject is None and self.model.by_subject:
            raise InputError(
                "the model compares subjects. Set subject to the column that identifies them."
            )
        check_columns(self.observed, columns)
        if self.names:
            check_truth_names(self.settings.truth, self.names)

    @property
    def likelihood_of(self) -> Likelihood:
        structure = self.structure
        return Likelihood(frozenset(structure.items), given=frozenset(structure.covariates))

    @property
    def resampling(self) -> Resampling:
        return StatespaceResampling(
            self.structure, self.subject, self.settings.time, self.model.by_subject
        )

    def describe(self) -> str:
        structure, rung = self.structure, self.settings.invariance
        whose = f" for {len(self.labels)} subject(s)" if self.model.by_subject else ""
        tied = f", {rung} invariance" if rung else ""
        return f"{self.settings.syntax.strip()}\n# {structure.npar} free parameters{whose}{tied}"

    def footprint(self, rows: float) -> float:
        structure = self.structure
        moments = len(structure.labels) * (structure.lags + 1) * len(self.observed) ** 2
        curvature = structure.parameters.arrow.columns.size
        return 8 * (3 * curvature + 6 * moments + 2 * rows * len(self.observed))

    def truth(self, population: Population) -> Truth:
        stated = self.settings.truth
        if self.names is None:
            return Truth(stated)
        structure = self.structure
        if not isinstance(population, StatespacePopulation):
            nothing = Known.of(structure.table, {}, {})
            return completed(structure.table, structure.names, nothing, stated)
        idle = tuple(name for name in population.covariates if name not in self.observed)
        whole, kinds = self.model.structure(self.labels, idle), population.kinds
        return truth_of(structure, whole, kinds, population.coarsened, tuple(stated.items()))

    def check_nested_in(self, general: Estimator, batches: Iterable[Batch] = ()) -> None:
        general = self.alike(general)
        check_same(self, general, ["subject"])
        check_same(self.settings, general.settings, ["time", "variances"])
        written = [each.labels for each in (self, general) if each.model.written_for]
        check_nested(self.model, general.model, written[0] if written else ("1", "2"))

    def _series(self, batch: Batch) -> Series:
        return series_of(batch, self.observed, self.subject, self.settings.time)

    def _subjects(self, batch: Batch, series: Series) -> tuple[str, ...]:
        """Return the labels of the subjects, whom all data sets of the batch must share."""
        counts = np.diff(series.offsets)
        first = series.codes[: counts[0]]
        if (counts != counts[0]).any() or (series.codes.reshape(len(counts), -1) != first).any():
            raise InputError("the data sets have different subjects.")
        return tuple(batch.label(self.subject, code) if self.subject else "1" for code in first)

    def compares_by_data(self, restricted: Compared, general: Compared) -> bool:
        """An improper fit needs bounds if the other fell back on them."""
        statuses = np.array([restricted.measures["status"], general.measures["status"]])
        neither_is_free_and_proper = np.isin(statuses, (Status.boundary, Status.inadmissible))
        improper = (statuses == Status.inadmissible).any(axis=0)
        return bool((improper & neither_is_free_and_proper.all(axis=0)).any())

    def compare(self, restricted: Compared, general: Compared) -> Comparison | None:
        if not (restricted.batch and general.batch and self.compares_by_data(restricted, general)):
            return None
        own = self.alike(restricted.model)._solved(restricted.batch, restricted.truth)
        return difference(own, self._solved(general.batch, general.truth))

    def fallback_loglik(self, batch: Batch, truth: Truth) -> Floats | None:
        if self.settings.variances != "auto":
            return None
        bounded = self._solved(batch, truth).measures(np.ones(len(batch), bool))
        return np.where(np.isin(bounded["status"], CONVERGED), bounded["loglik"], np.nan)

    def fit(self, batch: Batch, truth: Truth) -> BatchFit:
        return self._solved(batch, truth).fit

    def _solved(self, batch: Batch, truth: Truth) -> Solved:
        return batch.once(self, lambda: self._search(batch, truth))  # a comparison may need it

    def _search(self, batch: Batch, truth: Truth) -> Solved:
        series = self._series(batch)
        subjects = self._subjects(batch, series) if self.model.by_subject else ()
        structure = self.model.structure(subjects)
        return solve(structure, sample_of(series, structure), self.settings, truth.values)

    def report(self, batch: Batch) -> Report:
        from simstudy.engines.statespace.output.single import report_of  # needs pandas

        series, name = self._series(batch), self.subject
        sample = sample_of(series, self.structure)
        if sample.faults[0]:
            raise InputError(sample.faults[0])
        solved = solve(self.structure, sample, self.settings, {})
        subject = {name: subject_labels(batch, name, series.codes)} if name else {}
        return report_of(solved, series, self.model, self.labels, subject)
