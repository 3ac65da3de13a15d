"""One fit in full, with the methods that `simstudy.fit` offers on it."""

from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from simstudy.core import Batch, BatchFit, Estimates, Floats, InputError, Report
from simstudy.engines.sem.fitting.fitted import Fitted
from simstudy.engines.sem.fitting.normal_fit import NormalFit
from simstudy.engines.sem.inference import diagnostics, factor_scores, level_fit
from simstudy.engines.sem.inference.assessment import Assessment, ByParameter
from simstudy.engines.sem.inference.covariates import SampledCovariates
from simstudy.engines.sem.inference.estimates import Outputs
from simstudy.engines.sem.inference.hypotheses import Hypothesis
from simstudy.engines.sem.observed.reduction import fingerprint
from simstudy.engines.sem.observed.selection import Request, Rows
from simstudy.engines.sem.output.pilot import population_of
from simstudy.engines.sem.output.printout import printout
from simstudy.models.lavaan.parameter_table import parameter_columns
from simstudy.models.lavaan.syntax.parameters import LEVELS

COLUMNS = ("est", "se", "lower", "upper")
Fit = TypeVar("Fit", bound=Fitted)


def frame_of(found: ByParameter, by: str | None = None) -> pd.DataFrame:
    """Return a diagnostic's table; or its defined rows, from the largest of the column `by`."""
    table = pd.DataFrame({"parameter": found.names} | {k: v[0] for k, v in found.columns.items()})
    if by is None:
        return table
    return table.dropna().sort_values(by, ascending=False, kind="stable", ignore_index=True)


class Single(Generic[Fit]):
    """What a single fit offers by any method. A subclass adds to `tables` and `methods`."""

    tables: tuple[str, ...] = "icc", "reliability"
    methods: tuple[str, ...] = "summary", "wald", "population"

    def __init__(
        self, fit: Fit, outputs: Outputs, test: Assessment, batch: Batch, request: Request
    ) -> None:
        self.fit = fit
        self.structure = fit.structure
        self.test = test
        self.batch = batch
        self.request = request
        self.sources: list[Rows] = [sample.source for sample in fit.samples]
        self._kind_of_shares = outputs.kind_of_shares
        self.rows = outputs.batch_fit(fit, test)
        self.statistics = self._statistics(self.rows)
        self.parameters = self._parameters(outputs, self.rows.estimates)

    def report(self) -> Report:
        tables = {name: getattr(self, name) for name in self.tables}
        methods = {name: getattr(self, name) for name in self.methods}
        summaries = self._fingerprint()
        return Report(self.rows, self.statistics, self.parameters, summaries, tables, methods)

    def _fingerprint(self) -> Floats:
        return fingerprint(self.fit.samples)

    @property
    def labels(self) -> tuple[str, str]:
        """How the summary names the estimator, and its standard errors."""
        estimator = self.fit.settings.estimator
        errors = "Observed information" if estimator == "ML" else "Sandwich"
        return estimator + " (FIML)" * (not all(s.complete[0] for s in self.fit.samples)), errors

    def _statistics(self, rows: BatchFit) -> dict[str, float]:
        statistics = {name: own[0] for name, own in {**rows.measures, **self.test.details}.items()}
        if self.request.cluster:
            statistics["clusters"] = sum(len(rows.bounds) - 1 for rows in self.sources)
        if sites := [len(rows.sites) - 1 for rows in self.sources if rows.sites is not None]:
            statistics["sites"] = sum(sites)
        statistics |= {"groups": len(self.structure.labels)} if self.request.group else {}
        for name, test in rows.tests.items():
            stem = name.replace("chisq", "", 1) if name.startswith("chisq") else f"_{name}"
            statistics |= {name: test.statistic[0], f"pvalue{stem}": test.pvalue[0]}
            statistics |= {} if name in self.test.tests else {f"df{stem}": test.df[0]}
        return statistics | {name: values[0] for name, values in rows.indices.items()}

    def _parameters(self, outputs: Outputs, estimates: Estimates) -> dict[str, Any]:
        """Return every row of the table, fixed ones too, and then what is derived from them."""
        structure, theta = self.structure, self.fit.theta
        std = {"std_all": outputs.std(theta)[0]}
        if outputs.std_definitions:
            errors = outputs.std_with_errors(self.fit, list(range(len(std["std_all"]))))[1][0]
            std["std_se"] = np.where(self.fit.converged[0], errors, np.nan)
        values = structure.values(theta)[0]
        return parameter_columns(structure.table, structure.free_rows, values, estimates, std)

    def _converged(self) -> Fit:
        if not self.fit.converged[0]:
            raise InputError(f"this needs a fit that converged. {self.fit.message[0]}")
        return self.fit

    def summary(self) -> str:
        iccs = self.icc() if self.structure.layout.shared and self.fit.converged[0] else None
        return printout(self.fit, self.labels, self.statistics, self.parameters, iccs)

    def _shares(self, kind: str) -> pd.DataFrame:
        fit, shares = self._converged(), self._kind_of_shares(self.structure, [kind])
        found = shares.estimates(fit, self.test, SampledCovariates.of(fit))
        return pd.DataFrame(
            {"parameter": found.names} | {name: getattr(found, name)[0] for name in COLUMNS}
        )

    def icc(self) -> pd.DataFrame:
        """Return the ICC of each factor whose loadings are tied across levels, and of each item."""
        return self._shares("icc")

    def reliability(self) -> pd.DataFrame:
        """Return omega within, between and overall for the sum of each factor's items."""
        return self._shares("reliability")

    def wald(self, hypothesis: str) -> dict[str, Any]:
        """Test equalities among labels and definitions, such as 'a == b; c == 0'."""
        test = Hypothesis(self.structure, hypothesis, "wald").test(self.fit)
        return {
            "chisq": float(test.statistic[0]),
            "df": int(test.df[0]),
            "pvalue": float(test.pvalue[0]),
            "message": test.message[0],
        }

    def population(self) -> dict[str, Any]:
        """Return a design's population with the estimates, and the design of the data."""
        return population_of(self._converged(), self.sources, self.request)


class NormalSingle(Single[NormalFit]):
    tables = (
        *Single.tables,
        "level_reliability",
        "level_fit",
        "residuals",
        "modification_indices",
        "factor_scores",
    )

    def level_reliability(self) -> pd.DataFrame:
        """Return alpha, composite reliability and H of each factor, at its own level."""
        return self._shares("level_reliability")

    def level_fit(self) -> pd.DataFrame:
        """Return the test, RMSEA and CFI of each level, with the others saturated."""
        tests, indices = level_fit.level_fit(self.fit, intervals=True)
        records = []
        for level in LEVELS[: self.structure.layout.levels]:
            own = tests[f"chisq_{level}"]
            record: dict[str, Any] = {"level": level}
            record |= {"chisq": own.statistic[0], "df": int(own.df[0]), "pvalue": own.pvalue[0]}
            for kind in ("scaled", "score", "score_scaled"):
                if test := tests.get(f"chisq_{level}_{kind}"):
                    record |= {f"chisq_{kind}": test.statistic[0], f"pvalue_{kind}": test.pvalue[0]}
            record |= {k.replace(f"_{level}", ""): v[0] for k, v in indices.items() if level in k}
            records.append(record | {"message": own.message[0]})
        return pd.DataFrame(records)

    def residuals(self) -> pd.DataFrame:
        """Return saturated less implied covariances: raw, as correlations, and over their SE."""
        return frame_of(diagnostics.residuals(self._converged(), self.test.saturated))

    def modification_indices(self) -> pd.DataFrame:
        """Return the fall in chi-square (mi) and the change (epc) expected from freeing each."""
        return frame_of(diagnostics.modification_indices(self._converged()), by="mi")

    def factor_scores(self) -> pd.DataFrame:
        """Return regression scores for each row of the data; empty for a row that was dropped."""
        fit = self._converged()
        columns: dict[str, Any] = {}
        for g, source in enumerate(self.sources):
            rows = source.take(np.arange(self.batch.lengths[0]))
            bounds = {1: np.arange(len(rows) + 1), 2: source.bounds, 3: source.sites}
            for name, (level, scores, _) in factor_scores.scores(fit, 0, g).items():
                column = columns.setdefault(name, np.full(self.batch.lengths[0], np.nan))
                column[rows] = np.repeat(scores, np.diff(np.asarray(bounds[level])))
        if not columns:
            raise InputError("the model has no factors to score. Define one with =~.")
        return pd.DataFrame(columns, index=next(self.batch.frames()).index)
