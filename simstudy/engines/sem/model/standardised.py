"""The standardised solution."""

from functools import lru_cache

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.moments import Levels
from simstudy.models.lavaan import ram
from simstudy.models.lavaan.syntax.ordinal import has_unit
from simstudy.models.lavaan.syntax.table import Table
from simstudy.numerics.linalg.batched import diagonal


@lru_cache(maxsize=256)
def _places(table: Table, observed: tuple[str, ...]) -> tuple[Ints, Floats]:
    """Return the two variances that scale each row, and their signs as powers of the SDs.

    They are places among the rows' values, then the implied variances of all levels.
    """
    total: dict[tuple[str, int, str], int] = {}
    for label, own in table.groups.items():
        for level in table.levels:
            for name in ram.variables(own, observed, level):
                total[label, level, name] = len(table.rows) + len(total)
    own_rows = {(r.group, r.level, r.lhs): i for i, r in enumerate(table.rows) if r.is_variance}
    places, powers = [], []
    for row in table.rows:
        level, op = row.key[:2]
        a, b = row.key[2:] if op == "~~" else row.ends
        source = own_rows if op == "~~" and a != b else total
        places.append([source[row.group, level, name] for name in (a, b or a)])
        powers.append({"~": 1, "~~": -1}.get(op, 0) if has_unit(row) else np.nan)
    return np.array(places).T, np.array(powers)


def _variances(implied: list[Levels], values: Floats) -> Floats:
    return np.hstack([values, *(diagonal(level.covariance) for own in implied for level in own)])


def lacks_variance(
    table: Table, observed: tuple[str, ...], implied: list[Levels], values: Floats
) -> Bools:
    """Mark the rows (R, rows) that a variance of zero would scale."""
    places, _ = _places(table, observed)
    return np.asarray((_variances(implied, values)[:, places] == 0).any(axis=1))


def standardised(
    table: Table,
    observed: tuple[str, ...],
    implied: list[Levels],
    values: Floats,
) -> Floats:
    """Return every row (R, rows) in units of its own level's implied SDs.

    A covariance of residuals becomes their correlation.
    """
    (first, second), powers = _places(table, observed)
    variances = _variances(implied, values)
    with np.errstate(all="ignore"):
        one, other = np.sqrt(variances[:, first]), np.sqrt(variances[:, second])
        out = values / one * np.where(powers > 0, other, np.where(powers < 0, 1 / other, 1.0))
    out = np.where(values == 0, 0.0, np.where(np.isfinite(out), out, np.nan))
    out[:, np.isnan(powers)] = np.nan
    return out
