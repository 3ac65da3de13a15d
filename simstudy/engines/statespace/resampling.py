"""What `statespace` offers: Monte Carlo intervals, and the case bootstrap of whole subjects."""

from dataclasses import dataclass

import numpy as np

from simstudy.core import Batch, Derived, Floats, Original, Resampling, Scheme, Units
from simstudy.engines.statespace.model.structure import Structure
from simstudy.models.lavaan.syntax.values import defined
from simstudy.models.lavaan.truth.completion import labels_behind

REMEDY = 'Use intervals = "monte_carlo".'


@dataclass(frozen=True, eq=False)
class StatespaceResampling(Resampling):
    structure: Structure
    subject: str | None
    time: str
    by_subject: bool

    def refusal(self, scheme: Scheme) -> str | None:
        if scheme in (Scheme.null_cases, Scheme.parametric):
            return (
                "statespace resamples only whole subjects, for intervals. For a test's null "
                "distribution, run a study of fit.population()."
            )
        if scheme == Scheme.cases and self.by_subject:
            return f"subjects with parameters of their own cannot be resampled. {REMEDY}"
        if scheme == Scheme.cases and not self.subject:
            return f"the occasions of one series are not independent. {REMEDY}"
        return None

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([str(self.subject), self.time, *self.structure.observed]))

    def units(self, batch: Batch, r: int, general: Resampling | None) -> Units:
        rows, subject = np.arange(*batch.arrays.offsets[r : r + 2]), str(self.subject)
        rows = rows[~np.isnan(batch.codes(subject)[rows])]
        return Units.of(rows, batch.codes(subject)[rows], 0 * rows, [subject])

    def derived(self, original: Original) -> Derived:
        table, names = self.structure.table, original.fit.estimates.names
        place = {name: k for k, name in enumerate(names)}
        used = labels_behind(table, (line.name for line in table.definitions))
        rows = [i for i, row in enumerate(table.rows) if row.value is None and row.label in used]
        fixed = np.array([row.value or 0.0 for row in table.rows])

        def function(r: int, inputs: Floats) -> Floats:
            values = np.tile(fixed, (len(inputs), 1))
            values[:, rows] = inputs
            return defined(table, values)

        outputs = [place[line.name] for line in table.definitions]
        fit, inputs = original.fit, [place[table.names[i]] for i in rows]
        assert fit.covariance is not None
        covariance = fit.covariance()[:, inputs][:, :, inputs]
        return Derived(fit.estimates.est[:, inputs], covariance, outputs, function)
