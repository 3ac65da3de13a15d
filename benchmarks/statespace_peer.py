"""The factor model with VAR(1) dynamics in statsmodels, with innovation variances of 1."""

import warnings

import numpy as np
import pandas as pd
from statsmodels.tsa.statespace import mlemodel, tools


class FactorVar(mlemodel.MLEModel):
    """Parameters: loadings, lags by row, innovation correlations, error variances, intercepts."""

    def __init__(self, data: pd.DataFrame, factors: dict[str, list[str]]) -> None:
        items, k = [item for own in factors.values() for item in own], len(factors)
        super().__init__(data[items].to_numpy(float), k_states=k, initialization="stationary")
        self["selection"] = np.eye(k)
        self.owner = [f for f, own in enumerate(factors.values()) for _ in own]
        self.below, names = np.tril_indices(k, -1), list(factors)
        self.cuts = np.cumsum([len(items), k * k, len(self.below[0]), len(items)])
        self._param_names = [
            *(f"{f}=~{item}" for f, own in factors.items() for item in own),
            *(f"{f}~lag({g})" for f in names for g in names),
            *(f"{names[b]}~~{names[a]}" for a, b in zip(*self.below, strict=True)),
            *(f"{item}~~{item}" for item in items),
            *(f"{item}~1" for item in items),
        ]

    @property
    def start_params(self) -> np.ndarray:
        half, lags = np.nanvar(self.endog, axis=0) / 2, 0.2 * np.eye(self.k_states).ravel()
        return np.r_[np.sqrt(half), lags, 0 * self.below[0], half, np.nanmean(self.endog, axis=0)]

    def innovations(self, correlations: np.ndarray) -> np.ndarray:
        matrix = np.eye(self.k_states, dtype=correlations.dtype)
        matrix[self.below] = matrix[self.below[::-1]] = correlations
        return matrix

    def transform_params(self, free: np.ndarray) -> np.ndarray:
        loadings, lags, below, errors, intercepts = np.split(free, self.cuts)
        root = np.tril(self.innovations(below))
        root /= np.sqrt((root**2).sum(axis=1, keepdims=True))
        square, covariance = lags.reshape(root.shape), root @ root.T
        lags = tools.constrain_stationary_multivariate(square, covariance)[0]
        return np.r_[loadings, lags.ravel(), covariance[self.below], errors**2, intercepts]

    def untransform_params(self, params: np.ndarray) -> np.ndarray:
        loadings, lags, below, errors, intercepts = np.split(params, self.cuts)
        covariance = self.innovations(below)
        root = np.linalg.cholesky(covariance)
        lags = tools.unconstrain_stationary_multivariate(lags.reshape(root.shape), covariance)[0]
        below = (root / np.diag(root)[:, None])[self.below]
        return np.r_[loadings, lags.ravel(), below, np.sqrt(errors), intercepts]

    def update(self, params: np.ndarray, **options: object) -> None:
        loadings, lags, below, errors, intercepts = np.split(
            super().update(params, **options), self.cuts
        )
        self["design"] = np.eye(self.k_states)[self.owner] * loadings[:, None]
        self["transition"] = lags.reshape(self.k_states, -1)
        self["state_cov"] = self.innovations(below)
        self["obs_cov"] = np.diag(errors)
        self["obs_intercept"] = intercepts

    def maximum(self, start: np.ndarray | None = None, errors: str = "opg") -> mlemodel.MLEResults:
        """Fit by L-BFGS. `errors` is "opg", its quick default, or "approx", the observed ones."""
        with warnings.catch_warnings(action="ignore"):
            return self.fit(start, maxiter=2000, maxfun=10**6, disp=False, cov_type=errors)


def syntax(factors: dict[str, list[str]]) -> str:
    """Return the same model for simstudy, to be fitted with std_lv."""
    lines = [f"{f} =~ {' + '.join(own)}" for f, own in factors.items()]
    return "\n".join(
        [*lines, f"{' + '.join(factors)} ~ {' + '.join(f'lag({f})' for f in factors)}"]
    )
