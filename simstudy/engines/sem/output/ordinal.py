"""One fit of an ordinal model in full."""

from typing import Any, NoReturn

import numpy as np
import pandas as pd

from simstudy.core import Estimates, Floats, InputError
from simstudy.engines.sem.fitting.ordinal_fit import OrdinalFit
from simstudy.engines.sem.inference.estimates import Outputs
from simstudy.engines.sem.inference.ordinal import diagnostics
from simstudy.engines.sem.observed.ordinal_sample import fingerprint
from simstudy.engines.sem.output.single import Single, frame_of
from simstudy.engines.sem.population.moments import moments_by_group
from simstudy.engines.sem.settings import not_for_ordinal
from simstudy.numerics.statistics import delta_method, wald


class OrdinalSingle(Single[OrdinalFit]):
    tables = *Single.tables, "residuals", "modification_indices"
    methods = *Single.methods, "level_fit", "factor_scores"

    @property
    def labels(self) -> tuple[str, str]:
        scale = "delta" if self.fit.structure.ordinal.delta else "theta"
        return f"{self.fit.settings.estimator} ({scale})", "Robust"

    def _fingerprint(self) -> Floats:
        return fingerprint(self.fit.samples)

    def _parameters(self, outputs: Outputs, estimates: Estimates) -> dict[str, Any]:
        """Under delta, the residual variances follow from the estimates, and so do their errors."""
        columns = super()._parameters(outputs, estimates)
        fit, structure = self.fit, self.fit.structure
        rows = np.flatnonzero(np.isin(structure.numbers, np.concatenate(structure.remainders)))
        if len(rows):
            around = fit.theta, fit.covariance, fit.found.unit, list(range(structure.free))
            est, se = delta_method(lambda at: structure.values(at)[:, rows], *around)
            found = wald((), est, np.where(fit.converged[0], se, np.nan))
            for name in ("se", "lower", "upper", "pvalue"):
                columns[name][rows] = getattr(found, name)[0]
        return columns

    def residuals(self) -> pd.DataFrame:
        """Return sample less implied covariances: raw, as correlations, and over their SE."""
        return frame_of(diagnostics.residuals(self._converged()))

    def modification_indices(self) -> pd.DataFrame:
        """Return the fall in chisq (mi), its score test (mi_scaled) and the change (epc)."""
        return frame_of(diagnostics.modification_indices(self._converged()), by="mi_scaled")

    def level_fit(self) -> NoReturn:
        raise not_for_ordinal("level_fit")

    def factor_scores(self) -> NoReturn:
        raise not_for_ordinal("factor_scores")

    def population(self) -> dict[str, Any]:
        """Return a design's population with the fitted values and thresholds."""
        table = super().population()
        structure = self.fit.structure
        theta = self.fit.theta
        each = []
        for label in structure.labels:
            linear = structure.linear(label, structure.threshold_keys)
            own = linear(np.nan_to_num(theta))
            each.append(np.where(np.isnan(theta) @ linear.slopes > 0, np.nan, own)[0])
        if not np.allclose(each, each[0], equal_nan=True):
            raise InputError(
                "a population has the same thresholds in every group. Fit with group_equal = "
                '["thresholds"].'
            )
        labels = tuple(table.get("groups", ()))
        first = next(iter(moments_by_group(table["syntax"], labels).values()))
        table["thresholds"] = {}
        for name, place in zip(structure.ordinal_names, structure.ordinal_places, strict=True):
            i = first.table.observed.index(name)
            cuts = each[0][structure.threshold_items == place]
            sd = np.sqrt(first.within[i, i] + first.between[i, i])
            cuts = np.unique(cuts[~np.isnan(cuts)])
            table["thresholds"][name] = ((cuts - first.mean[i]) / sd).tolist()
        return table
