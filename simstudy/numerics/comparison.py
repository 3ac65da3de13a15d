"""Test one model's fits against another's, of the same data sets."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from simstudy.core import Compared, Comparison, Floats, Status, Texts
from simstudy.numerics.mixtures import chi_bar_square
from simstudy.numerics.statistics import chi_square, scaled, scaling_factor

Measures = Mapping[str, Any]  # those of a BatchFit, and its `status`


def likelihood_ratio(
    restricted: Measures, general: Measures, robust: bool = False, zeroed: Floats | None = None
) -> Comparison:
    """Test one model against a more general one, from the measures of their fits.

    `zeroed` is the covariance of the bounded estimates that the restricted model holds at zero.
    """
    status = np.maximum(restricted["status"], general["status"])
    converged = status <= Status.inadmissible
    df = general["npar"] - restricted["npar"]
    statistic = np.where(converged, 2 * (general["loglik"] - restricted["loglik"]), np.nan)
    message = Texts.none(len(df)).put(~converged, "One of the two models did not converge.")
    unknown = converged & ~((df > 0) & np.isfinite(statistic))
    message = message.put(unknown, "Both models must report loglik and npar, the first fewer.")
    apart = np.abs(general.get("rows_used", np.nan) - restricted.get("rows_used", np.nan)) > 0
    message = message.put(converged & apart, "The two models were fitted to different rows.")
    statistic[unknown | apart] = np.nan
    tests = {"chisq_diff": chi_square(statistic, df, message)}
    if robust:
        factor = scaling_factor(general["trace"], restricted["trace"], df)
        tests["chisq_diff_scaled"] = scaled(tests["chisq_diff"], factor)
    if zeroed is not None:
        tests["chisq_diff_bar"] = chi_bar_square(tests["chisq_diff"], zeroed)
    return Comparison(status, tests)


def compare_models(restricted: Compared, general: Compared) -> Comparison:
    own = general.model.compare(restricted, general)
    return own or likelihood_ratio(restricted.measures, general.measures)
