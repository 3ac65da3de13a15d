"""The power of the coefficients and defined parameters that no stored test covers."""

import re

import pandas as pd

from simstudy.summary.estimates import performance
from simstudy.summary.selection import Names, Selection

# What a power study does not ask about, by the engines' names: covariances, loadings, thresholds,
# scales and intercepts, shares of variance, and the standardised copies of the rest.
NO_EFFECT = re.compile(
    r"~~|=~|\||~\*~|~1(\.|$)|^\(Intercept\)$|^(site_)?icc\b"
    r"|^(std|var|sd|cov|cor|share|explained|(ordinal_)?omega|alpha|composite|h)(_\w+)?\("
)


def _effects(selection: Selection, tests: pd.DataFrame) -> list[str]:
    """Read the names in one cell for each population and set of models."""
    cells = (selection.study.by_key[key] for key in selection.cells)
    kinds = {(c.population, *(model.stamp for model in c.models.values())): c.key for c in cells}
    names = selection.named().stored_names("estimates", list(kinds.values()))
    tested = set(tests["test"])
    return [name for name in names if name not in tested and not NO_EFFECT.search(name)]


def effect_powers(
    selection: Selection, tests: pd.DataFrame, alpha: float, by: Names
) -> pd.DataFrame:
    """Return them as rows like those of the `tests`' rejection rates, where they are not zero."""
    if not (names := _effects(selection, tests)):
        return tests[:0]
    rows = performance(selection.named(parameter=names), alpha, by)
    rows = rows[rows["null_true"].eq(False).fillna(False).astype(bool)]
    rows = rows[rows.groupby(["model", "parameter"])["power"].transform("count") > 0]
    rows = rows.assign(test=rows["parameter"], rate=rows["power"], n=rows["power_n"])
    # What a model does not identify has no true value, and so is not among these.
    return rows.assign(mcse=rows["power_mcse"], nonregular=False).filter(tests.columns)
