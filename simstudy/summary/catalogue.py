"""Find the summary that holds a measure, for what works on any one of them."""

import pandas as pd

from simstudy.core.errors import InputError, check_among
from simstudy.summary import estimates, rates
from simstudy.summary.selection import Names, Selection, included


def measure_table(
    selection: Selection, measure: str, alpha: float = 0.05, by: Names = None
) -> pd.DataFrame:
    check_among("measure", "measure", [measure], [*rates.SHARES, "rate", *estimates.measure_list()])
    if measure == "rate":
        return rates.rejection_rates(selection, alpha, by, "liberal")
    if measure not in rates.SHARES:
        return estimates.performance(selection, alpha, by, measure)
    if selection.statuses != included(None) or selection.compared:
        raise InputError(f"'{measure}' counts every fit. Remove include and common.")
    return rates.convergence(selection, by)
