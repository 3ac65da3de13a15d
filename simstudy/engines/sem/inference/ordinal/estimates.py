"""The rows that an ordinal model's fits give the tables."""

from dataclasses import replace

from simstudy.core import BatchFit, Estimates
from simstudy.engines.sem.fitting.fitted import Fitted
from simstudy.engines.sem.fitting.ordinal_fit import OrdinalFit
from simstudy.engines.sem.inference.assessment import Assessment
from simstudy.engines.sem.inference.estimates import Outputs
from simstudy.engines.sem.inference.ordinal.intervals import BetweenIntervals
from simstudy.engines.sem.inference.ordinal.omega import OrdinalShares
from simstudy.engines.sem.inference.reliability import Shares
from simstudy.engines.sem.model.ordinal import OrdinalStructure
from simstudy.models.lavaan.syntax.values import defined


class OrdinalOutputs(Outputs):
    structure: OrdinalStructure
    shares: OrdinalShares
    kind_of_shares: type[Shares] = OrdinalShares

    def batch_fit(self, fit: Fitted, assessed: Assessment) -> BatchFit:
        assert isinstance(fit, OrdinalFit)
        rows = super().batch_fit(fit, assessed)
        if self.structure.variables.levels == 1:
            return rows
        return replace(rows, estimates=self._with_between_intervals(fit, rows.estimates))

    def _with_between_intervals(self, fit: OrdinalFit, found: Estimates) -> Estimates:
        structure, table = self.structure, self.structure.table
        between = BetweenIntervals(fit)
        found = between.put_parameters(found)
        first = len(structure.free_rows)
        last = first + len(table.definitions)
        if table.definitions:
            labelled = structure.numbers[[bool(row.label) for row in table.rows]]
            found = between.put(
                found, slice(first, last), lambda at: defined(table, structure.values(at)), labelled
            )
        if self.settings.standardized:
            own = slice(last, last + len(self.std_places))
            found = between.put(
                found, own, lambda at: self.std(at)[:, self.std_places], between.places
            )
        return found
