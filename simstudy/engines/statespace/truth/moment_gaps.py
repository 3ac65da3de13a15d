"""The squared gaps between a system's moments and given ones, with their derivatives.

The autocovariances are Z C Z' for the state's C, plus the error variances. In a basis whose first
vectors span Z's columns, only the first rows and columns of Z C Z' have derivatives. So the
Jacobian grows with the items, and not with their square.
Derivation: docs/methods/statespace.md, "True values".
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.models.timeseries.stationary_moments import Moments, Reading, state_moments, steps
from simstudy.models.timeseries.system import System

STEP = 1e-30  # a complex one gives derivatives without rounding error, as a verdict on rank needs


class Squares(NamedTuple):
    """Of the standardised gaps g, whose Jacobian is J (parameters, moments)."""

    total: float  # g'g
    gradient: Floats  # J g
    information: Floats  # J J'


def _edges(mean: Floats, columns: Floats, rows: Floats) -> Floats:
    """Lay out N means, the first columns of the rotated autocovariances, and their first rows."""
    beside = rows[..., rows.shape[-2] :]
    parts = (part.reshape(len(mean), -1) for part in (mean, columns, beside))
    return np.concatenate(list(parts), axis=1)


def squared_gaps(system: System, values: Floats, free: Ints, target: Moments) -> Squares:
    """Compare one subject's moments with `target`. `free` are places among its `values`."""
    moved = np.tile(values.astype(complex), (len(free) + 1, 1))
    moved[np.arange(1, len(moved)), free] += STEP * 1j
    day, reading = steps(system, moved)
    state = state_moments(day, len(target.lagged) - 1)
    here = Reading(*(part[:1].real for part in reading))
    mean, lagged = here.of(Moments(*(part[:1].real for part in state)))

    sd = np.sqrt(target.variance)
    basis = np.linalg.qr(np.nan_to_num(here.matrix[0] / sd[:, None]), "complete").Q
    k = min(system.size, len(sd))
    gaps = basis.T @ ((lagged - target.lagged) / np.outer(sd, sd)) @ basis
    mean_gaps = (mean - target.mean) / sd

    z = (basis.T / sd @ reading.matrix)[:, None]
    columns = (z @ (state.lagged @ z[..., :k, :].mT)).imag / STEP
    rows = (z[..., :k, :] @ state.lagged @ z.mT).imag / STEP
    means = (reading.matrix @ state.mean[..., None])[..., 0] + reading.intercept
    errors = reading.variance.imag / STEP / sd**2
    by_errors = basis.T @ (errors[..., None] * basis[:, :k])
    columns[:, 0] += by_errors
    rows[:, 0] += by_errors.mT
    slopes = _edges(means.imag / STEP / sd, columns, rows)[1:]
    gradient = slopes @ _edges(mean_gaps, gaps[..., :k], gaps[..., :k, :])[0]

    # Only the error variances reach the corner that is left.
    rest, errors = basis[:, k:], errors[1:]
    gradient += errors @ np.vecdot(rest @ gaps[0, 0, k:, k:], rest)
    information = slopes @ slopes.T + errors @ (rest @ rest.T) ** 2 @ errors.T
    return Squares(float((gaps**2).sum() + (mean_gaps**2).sum()), gradient, information)
