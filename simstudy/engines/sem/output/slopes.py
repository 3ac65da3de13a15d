"""One fit with random slopes in full. It has no standardised solution, ICC or reliability."""

from dataclasses import replace
from typing import Any

import numpy as np

from simstudy.core import Estimates, InputError, Report, Texts
from simstudy.engines.sem.fitting.slopes.fit import SlopesFit
from simstudy.engines.sem.inference.estimates import Outputs
from simstudy.engines.sem.model.cautions import slope_notes
from simstudy.engines.sem.observed.sample import name_dependent
from simstudy.engines.sem.output.printout import printout
from simstudy.engines.sem.output.single import Single
from simstudy.models.lavaan.parameter_table import parameter_columns
from simstudy.models.lavaan.syntax.slopes import is_implicit, is_whole
from simstudy.numerics.linalg.batched import diagonal


class SlopesSingle(Single[SlopesFit]):
    tables = ()

    def _parameters(self, outputs: Outputs, estimates: Estimates) -> dict[str, Any]:
        table, values = self.structure.table, self.structure.values(self.fit.theta)[0]
        columns = parameter_columns(table, self.structure.free_rows, values, estimates, {})
        slopes = [row.random or "" for row in table.rows]
        return columns | {"rv": slopes + [""] * len(table.definitions)}

    def report(self) -> Report:
        table = self.structure.table
        hidden = [i for i, row in enumerate(table.rows) if is_implicit(row, table)]
        shown = {name: np.delete(column, hidden) for name, column in self.parameters.items()}
        return replace(super().report(), parameters=shown)

    def summary(self) -> str:
        text = printout(self.fit, self.labels, self.statistics, self.parameters, None)
        return "\n\n".join([text, *(f"{note}." for note in slope_notes(self.structure.table))])

    def population(self) -> dict[str, Any]:
        """Return a design's population with the fitted values, and the design of the data."""
        layout = self.structure.layout
        for sample in self.fit.samples:
            scatter = sample.classes.scatter[:1]
            own = [i for i in np.flatnonzero(diagonal(scatter)[0]) if not is_whole(layout.items[i])]
            text = (
                "a population would draw {} apart, although one is made of another. Write "
                "whole(m) in place of a copy of m, and m itself in place of its centred values."
            )
            names = [layout.items[i] for i in own]
            if fault := name_dependent(Texts.none(1), scatter[:, own][:, :, own], names, text)[0]:
                raise InputError(fault)
        return super().population()
