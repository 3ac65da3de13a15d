"""What a single Bayesian fit offers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from simstudy.core import BatchFit, Estimates, Floats
from simstudy.engines.sem.inference.estimates import Outputs
from simstudy.engines.sem.inference.reliability import Shares, item_iccs
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.output.single import COLUMNS, Single
from simstudy.engines.sem.posterior.fitted import BayesFit
from simstudy.models.lavaan.parameter_table import parameter_columns
from simstudy.numerics.mcmc.diagnostics import summarise


class BayesSingle(Single[BayesFit]):
    tables = *Single.tables, "standardized", "draws"
    methods = "trace_plot", "population"

    def _statistics(self, rows: BatchFit) -> dict[str, float]:
        statistics = super()._statistics(rows)
        statistics["ppp"] = statistics.pop("pvalue_ppp")
        return statistics

    def _parameters(self, outputs: Outputs, estimates: Estimates) -> dict[str, Any]:
        structure, free = self.structure, self.structure.free_rows
        further = {"std_all": np.median(outputs.std(self.fit.draws()), axis=0)}
        values = structure.values(self.fit.theta)[0]
        columns = parameter_columns(structure.table, free, values, estimates, further)
        places = np.r_[free, len(values) : len(columns["est"])]
        for name, column in self.fit.last.diagnostics()._asdict().items():
            columns[name] = np.full(len(columns["est"]), np.nan)
            columns[name][places] = column
        return columns

    def _summarised(self, names: Sequence[str], values: Floats) -> pd.DataFrame:
        """Summarise quantities (draws, names) as the parameters are."""
        by_chain = values.T.reshape(len(names), *self._converged().last.values.shape[1:])
        found = summarise(tuple(names), by_chain)
        return pd.DataFrame({"parameter": names} | {name: getattr(found, name) for name in COLUMNS})

    def _shares(self, kind: str) -> pd.DataFrame:
        structure, shares = self.structure, Shares(self.structure, [kind])
        implied = structure.implied(self.fit.draws())
        values = shares.of_implied(implied, [own.harmonic_sizes for own in self.fit.samples])
        if kind == "icc":
            moments = [Moments.of(levels, len(structure.items)) for levels in implied]
            values = np.c_[values, item_iccs(structure, moments)]
        return self._summarised(shares.names, values)

    def standardized(self) -> pd.DataFrame:
        """Return the posterior of the standardised solution."""
        outputs = self.fit.outputs
        names = [self.parameters["parameter"][k] for k in outputs.std_places]
        return self._summarised(names, outputs.std(self.fit.draws())[:, outputs.std_places])

    def draws(self) -> pd.DataFrame:
        """Return the draws after warm-up, indexed by chain and draw, with a column a parameter."""
        return self.fit.last.draws()

    def trace_plot(self, parameters: str | Sequence[str] | None = None) -> Any:
        """Plot each chain's draws; by default of the 12 parameters that mix worst."""
        return self.fit.last.trace_plot(parameters)
