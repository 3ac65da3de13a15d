"""The arrays that the sampler works on, in the symbols of docs/methods/dsem.md.

There are N persons, p series and L lags. A person's window is the d = p (L + 1) centred values of
L + 1 occasions, oldest first, and the state is its first n = p L. Persons are the last axis, so
that each step of small linear algebra is one vectorised loop over them.

A person has K coefficients: p means, p log innovation variances, and then the slopes.
"""

from typing import NamedTuple

from simstudy.core import Bools, Floats, Ints

SHAPE, RATE = range(2)  # of a gamma prior
MEAN, PRECISION = range(2)  # of a normal one
# Places in `Scratch.matrices` and `Scratch.vectors`, for what no step keeps.
WINDOW = 0  # a person's `window_precision`
PULL = 0  # the row that `pull_on` fills, or one for each variable


class Observations(NamedTuple):
    """The series with their gaps filled, and the moments that the likelihood needs."""

    values: Floats  # (steps * p,)
    bounds: Ints  # (N + 1,), each person's steps
    gaps: Ints  # (missing values, 2): the person's step, and the series
    gap_bounds: Ints  # (N + 1,)
    windows: Floats  # (N,), how many there are
    centre: Floats  # (d, N), the mean window
    scatter: Floats  # (d, d, N), cross-products about it
    first: Floats  # (n, N), the first state


class Work(NamedTuple):
    """What is known of the persons' likelihoods along the coefficient in hand."""

    inverse_correlation: Floats  # (p, p)
    products: Floats  # (d, d, N), of windows about the latent means
    residuals: Floats  # (p, p, N), cross-products of innovations
    deviation: Floats  # (d, N), scratch
    tilt: Floats  # (K, N), the first state's typical score, which proposals add to the windows'
    tilt_sums: Floats  # (2, K, N), from which warm-up learns it
    score: Floats  # (N,), like all below
    information: Floats
    coupling: Floats  # the part of a log variance's score that is due to correlations
    start: Floats  # the log density of the first state
    step: Floats  # a trial, and what follows from it:
    gain: Floats
    new_score: Floats
    new_start: Floats
    old: Floats
    pull: Floats  # the score of the between model
    spare: Floats


class Between(NamedTuple):
    """m equations: residuals A z have covariance Psi, where z is 1, the covariates and the m."""

    data: Floats  # (C, N), z
    missing: Bools  # (m, N), of the observed variables
    equations: Floats  # (m, C), A
    free: Bools  # (m, C)
    covariance: Floats  # (m, m), Psi, which is block diagonal
    precision: Floats  # (m, m)
    block: Ints  # (m, 2), the range of each variable's block
    followers: Ints  # (m, 2), the block that can absorb a change in the variable, or an empty range


class Scratch(NamedTuple):
    """Room for the between model's algebra."""

    matrices: Floats  # (7, size, size)
    vectors: Floats  # (6, size)
    directions: Floats  # (size, N)
    places: Ints  # (size, 2)


class Proposal(NamedTuple):
    """What the proposal of a move of all persons leaves for its judgement."""

    size: int  # how many numbers move; 0 if there is no proposal
    precision: float  # that the between model adds to each person's own
    density: float  # the logarithm of the proposal's
    tangent: float  # the auxiliary variables of the variance's prior,
    left_tangent: float  # and of the variance that its block leaves


class Prior(NamedTuple):
    """Normal priors for coefficients, gamma priors for variances and LKJ for correlations."""

    shared: Floats  # (K, 2), mean and precision; for a log variance, the variance's shape and rate
    mean: Floats  # (m, C)
    precision: Floats  # (m, C)
    anchor: Floats  # (m, C), the predictors' values at which an intercept has its prior
    variance: Floats  # (m, 2), shape and rate
    lkj: float
    measurement: Floats  # as `shared`, for the items' free coefficients and error variances
