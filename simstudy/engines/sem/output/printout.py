"""A fit's summary, in the sections that lavaan's users know."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from simstudy.engines.sem.fitting.fitted import Fitted
from simstudy.models.lavaan.parameter_table import WIDTHS, number, printed
from simstudy.models.lavaan.syntax.slopes import is_implicit
from simstudy.text_tables import aligned

BLOCKS = {
    "": {
        "npar": "Number of model parameters",
        "rows_used": "Number of observations",
        "clusters": "Number of clusters",
        "sites": "Number of sites",
        "groups": "Number of groups",
    },
    "Model Test User Model:": {
        "chisq": "Test statistic (chisq)",
        "df": "Degrees of freedom",
        "pvalue": "P-value (Chi-square)",
        "chisq_scaled": "Scaled statistic (chisq_scaled)",
        "scaling_factor": "Scaling correction factor",
        "shift": "Shift parameter",
        "pvalue_scaled": "P-value (Scaled)",
        "chisq_score": "Score statistic (chisq_score)",
        "pvalue_score": "P-value (Score)",
        "chisq_score_scaled": "Scaled score (chisq_score_scaled)",
        "pvalue_score_scaled": "P-value (Scaled score)",
    },
    "Model Test Baseline Model:": {
        "baseline_chisq": "Test statistic",
        "baseline_chisq_scaled": "Scaled statistic",
        "baseline_df": "Degrees of freedom",
    },
    "User Model versus Baseline Model:": {
        "cfi": "Comparative Fit Index (CFI)",
        "tli": "Tucker-Lewis Index (TLI)",
        "cfi_scaled": "Scaled CFI (cfi_scaled)",
        "tli_scaled": "Scaled TLI (tli_scaled)",
        "cfi_robust": "Robust CFI (cfi_robust)",
        "tli_robust": "Robust TLI (tli_robust)",
    },
    "Loglikelihood and Information Criteria:": {
        "loglik": "Loglikelihood user model (H0)",
        "loglik_saturated": "Loglikelihood unrestricted model (H1)",
        "aic": "Akaike (AIC)",
        "bic": "Bayesian (BIC)",
        "sabic": "Sample-size adjusted Bayesian (SABIC)",
    },
    "Root Mean Square Error of Approximation:": {
        "rmsea": "RMSEA",
        "rmsea_lower": "90 Percent confidence interval - lower",
        "rmsea_upper": "90 Percent confidence interval - upper",
        "rmsea_scaled": "Scaled RMSEA (rmsea_scaled)",
        "rmsea_scaled_lower": "90 Percent confidence interval - lower",
        "rmsea_scaled_upper": "90 Percent confidence interval - upper",
        "rmsea_robust": "Robust RMSEA (rmsea_robust)",
    },
    "Standardized Root Mean Square Residual:": {
        "srmr": "SRMR",
        "srmr_within": "SRMR (within covariance matrix)",
        "srmr_between": "SRMR (between covariance matrix)",
        "srmr_site": "SRMR (site covariance matrix)",
    },
}
COUNTS = ("npar", "rows_used", "clusters", "sites", "groups", "df", "baseline_df")


def printout(
    fit: Fitted,
    labels: tuple[str, str],
    statistics: Mapping[str, float],
    parameters: Mapping[str, Any],
    iccs: pd.DataFrame | None,
) -> str:
    algorithm = "EM" if fit.settings.algorithm == "em" else "Newton"
    method = f"{algorithm}, {statistics['iterations']:.0f} iterations"
    estimator, errors = labels
    lines = [_entry("Estimator", estimator), _entry("Optimization method", method)]
    shown = {"iterations", "trace", *(key for block in BLOCKS.values() for key in block)}
    others = {key: key for key in statistics if key not in shown}
    for title, block in (BLOCKS | {"Diagnostics:": others}).items():
        known = [key for key in block if not math.isnan(statistics.get(key, math.nan))]
        lines += ["", title] * bool(title and known)
        lines += [_entry(block[k], f"{statistics[k]:.{0 if k in COUNTS else 3}f}") for k in known]
    lines += ["", "Parameter Estimates:", _entry("Standard errors", errors)]
    table, layout = fit.structure.table, fit.structure.layout
    held = {i for i, row in enumerate(table.rows) if layout.is_covariate_row(row)}
    held |= {i for i, row in enumerate(table.rows) if layout.has_slopes and is_implicit(row, table)}
    lines += printed(table, parameters, held)
    if iccs is not None:
        rows = [[f"   {name}", *map(number, own)] for name, *own in iccs.itertuples(index=False)]
        headings = ["", "Estimate", "Std.Err", "Lower", "Upper"]
        lines += ["", "Intraclass Correlations:", *aligned([headings, *rows], 1, WIDTHS)]
    return "\n".join(lines)


def _entry(name: str, value: str) -> str:
    return f"  {name}{value:>{max(58 - len(name), len(value) + 1)}}"
