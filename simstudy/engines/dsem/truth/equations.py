"""Solve a recursive system of regressions for given covariances. Either level is such a system."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.models.lavaan.ram import Matrices
from simstudy.models.lavaan.syntax.parameters import Parameter

EXACT = 1e-9  # in SDs: a smaller gap is none, and a smaller value is 0
STEPS = 50


class Solution(NamedTuple):
    paths: Floats  # (m, n), to each modelled variable
    residual: Floats  # (m, m), the residuals' covariances
    exact: bool  # whether it reproduces the covariances


class Regressions:
    """Of n variables, the first are conditioned on and the last m are modelled."""

    def __init__(
        self, given: Sequence[str], modelled: Sequence[str], rows: Iterable[Parameter]
    ) -> None:
        self.names, self.given = (*given, *modelled), len(given)
        valued = (
            row._replace(rhs=row.term, value=np.nan if row.value is None else row.value)
            for row in rows
        )
        whole, k = Matrices.of(valued, self.names), self.given
        self.paths, self.residual = whole.paths[k:], whole.residual[k:, k:]  # NaN where free
        self.free = np.nonzero(np.isnan(self.paths))
        self.own = np.eye(len(self.names))[k:]

    def value(self, solution: Solution, row: Parameter) -> float:
        a, b = self.names.index(row.lhs) - self.given, self.names.index(row.term)
        return float(
            solution.paths[a, b] if row.op == "~" else solution.residual[a, b - self.given]
        )

    def _gaps(self, paths: Floats, r: Floats, fixed: Floats) -> tuple[Floats, Floats]:
        """Return the residuals' covariances that the model does not allow, and their Jacobian."""
        (to, of), a = self.free, self.own - paths
        i, j = np.nonzero(np.tril(~np.isnan(fixed)))
        across = a @ r
        gaps = np.r_[across[:, : self.given].ravel(), (across @ a.T - fixed)[i, j]]
        outcome, given = np.indices((len(a), self.given)).reshape(2, -1, 1)
        slopes = np.r_[
            (outcome == to) * r[given, of],
            (i[:, None] == to) * across[j][:, of] + (j[:, None] == to) * across[i][:, of],
        ]
        return gaps, -slopes

    def _likelier(self, paths: Floats, r: Floats, weights: Floats) -> Floats:
        """Return the step of generalised least squares, with these weights for the residuals."""
        to, of = self.free
        scale = weights.diagonal()[to] ** -0.5
        information = weights[np.ix_(to, to)] * r[np.ix_(of, of)] * np.outer(scale, scale)
        score = (weights @ (self.own - paths) @ r)[to, of]
        return scale * np.linalg.lstsq(information, scale * score, 1e-12)[0]

    def solve(self, covariance: Floats, aside: float = 0.0, nearest: bool = False) -> Solution:
        """Reproduce the covariances if possible; or with `nearest`, else maximise the likelihood.

        The search starts `aside` from least squares, which moves only what is not identified.
        """
        sd = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1.0))
        own, r = sd[self.given :], covariance / np.outer(sd, sd)
        paths = np.nan_to_num(self.paths) * sd / own[:, None]
        fixed = self.residual / np.outer(own, own)
        paths[self.free] = self._likelier(paths, r, np.eye(len(own)))
        paths[self.free] += aside * np.sin(1 + np.arange(len(self.free[0])))
        for _ in range(STEPS):
            gaps, slopes = self._gaps(paths, r, fixed)
            step = np.linalg.lstsq(slopes, gaps, 1e-10)[0]
            if not 1e-13 < np.abs(step).max(initial=0) < 1e6:
                break
            paths[self.free] -= step
        exact = bool(np.abs(gaps).max(initial=0) < EXACT)
        for _ in range(STEPS if nearest and not exact else 0):
            a = self.own - paths
            residual = np.where(np.isnan(fixed), a @ r @ a.T, fixed)
            paths[self.free] += self._likelier(
                paths, r, np.linalg.inv(residual + 1e-8 * np.eye(len(a)))
            )
        a = self.own - paths
        paths, residual = (np.where(np.abs(x) < EXACT, 0.0, x) for x in (paths, a @ r @ a.T))
        return Solution(paths * own[:, None] / sd, residual * np.outer(own, own), exact)
