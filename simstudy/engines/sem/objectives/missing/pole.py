"""Whether the deviance of data with missing values falls without limit along one line.

As B loses t u u', a cluster's H and h change by a term of rank one. So one `fiml` state gives the
deviance on the whole line, each point at its best mean. The line ends where the first cluster's
covariance turns singular. Derivation: docs/methods/sem.md, "The saturated model".
"""

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.objectives.missing import fiml
from simstudy.engines.sem.observed.patterns import Patterns

LEFT = 0.5 ** np.arange(0, 14, 0.25)  # shares of the way to that end
NEARNESS = 0.01  # the share that is left where the residuals are weighed, to choose the line


def falls_to_pole(data: Patterns, moments: Moments, both: range, near: Floats) -> bool:
    """Say whether the deviance falls all the way, as B shrinks in a direction `near` this one."""
    if (state := fiml.state_at(data, moments)) is None:
        return False
    precision, h = state.posterior.precision, state.posterior.h
    items, direction = slice(both.start, both.stop), near.copy()
    for _ in range(3):
        direction[items] = _turned(precision[:, items, items], h[:, items], direction[items])
    return bool((np.diff(_deviances(precision, h, direction)) < 0).all())


def _turned(precision: Floats, h: Floats, direction: Floats) -> Floats:
    """Turn u towards the first cluster's least variance, and away from the weightiest residuals."""
    squares = precision @ direction @ direction
    weights = 1 / (1 + NEARNESS - squares / squares.max())
    whiten = np.linalg.inv(np.linalg.cholesky(precision.sum(axis=0) + h.T * weights @ h))
    return np.linalg.eigh(whiten @ precision[squares.argmax()] @ whiten.T)[1][:, -1] @ whiten


def _deviances(precision: Floats, h: Floats, direction: Floats) -> Floats:
    """Return the deviance, but for a constant, at each share that is `LEFT`."""
    pulled, along = precision @ direction, h @ direction
    squares = pulled @ direction
    t = (1 - LEFT[:, None]) / squares.max()
    gains = t / (1 - t * squares)  # (points, clusters)
    information = precision.sum(axis=0) + pulled.T * gains[:, None] @ pulled
    slopes = h.sum(axis=0) + gains * along @ pulled
    of_mean = (slopes * np.linalg.solve(information, slopes[..., None])[..., 0]).sum(axis=1)
    return np.log1p(-t * squares).sum(axis=1) + gains @ along**2 - of_mean
