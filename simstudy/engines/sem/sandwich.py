"""The score test of a whole model, and the products of its clusters' scores, over all groups."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem import fiml
from simstudy.engines.sem.data import diagonal
from simstudy.engines.sem.layout import Layout
from simstudy.engines.sem.packing import triangle
from simstudy.engines.sem.problem import Problem
from simstudy.engines.sem.scores import score_fits
from simstudy.engines.sem.structure import Levels, Moments
from simstudy.engines.sem.terms import no_terms


class Scores(NamedTuple):
    statistic: Floats  # against the saturated model
    meat: Floats  # (fits, q, q), B of the sandwich
    saturated_trace: Floats  # see `score_fits`


def inverse(hessians: Floats) -> Floats:
    """Invert semidefinite matrices. What has no curvature gets a large but finite variance."""
    curvature = diagonal(hessians)
    scale = 1 / np.sqrt(np.where(curvature > 0, curvature, np.inf))
    outer = scale[..., :, None] * scale[..., None, :]
    return np.linalg.inv(hessians * outer + 1e-12 * np.eye(hessians.shape[-1])) * outer


def quadratic(vectors: Floats, matrices: Floats) -> Floats:
    return (vectors[..., None, :] @ matrices @ vectors[..., None])[..., 0, 0]


def trace_of(first: Floats, second: Floats) -> Floats:
    """Return the trace of each product of symmetric matrices."""
    return (first * second).reshape(len(first), first.shape[1] ** 2).sum(axis=1)


def free_moments(layout: Layout) -> np.ndarray:
    """Mark the packed moments that the saturated model estimates."""
    rows, columns = triangle(len(layout.items))
    return np.r_[rows < layout.varying, columns >= layout.only_within, [True] * len(layout.items)]


def scores_of(
    problem: Problem, sets: Ints, theta: Floats, implied: list[Levels], robust: bool, q: int
) -> Scores:
    """Return the scores at whole `theta`, which `implied` is observable from.

    The meat has `q` columns: those of the free parameters, or none.
    """
    layout, count = problem.structure.layout, len(sets)
    p, kinds, free = len(layout.items), (layout.only_within, layout.varying), free_moments(layout)
    statistic, trace, meat = np.zeros(count), np.zeros(count), np.zeros((count, q, q))
    for model, sample, levels in zip(
        problem.structure.models, problem.samples, implied, strict=True
    ):
        own = np.zeros_like(meat) if len(problem.samples) > 1 else meat
        if len(fits := np.flatnonzero(sample.complete[sets])):
            gaps = (sample.grand_mean - problem.offsets)[sets] - Moments.of(levels, p).mean
            terms = sample.class_terms, sample.cluster_terms if robust else no_terms(p)
            found = score_fits(model, levels, gaps, kinds, *terms, sets, fits, own)
            statistic[fits] += found[0]
            if robust and not q:
                trace[fits] += found[1] * sample.sandwich_factor[sets[fits]]
        if len(fits := np.flatnonzero(~sample.complete[sets])):
            for i, data, state, _ in problem.incomplete(model, sample, sets[fits], theta[fits]):
                assert state is not None
                gradient, hessian = fiml.derivatives(data, state, False)
                slopes, whole = (
                    fiml.packed_gradient(gradient)[free],
                    inverse(hessian[free][:, free]),
                )
                statistic[fits[i]] += quadratic(slopes, whole) / 2
        if robust and len(fits):
            chosen = sets[fits], theta[fits]
            for i, data, state, jacobian in problem.incomplete(model, sample, *chosen, True):
                assert state is not None
                scores = fiml.cluster_scores(data, state) @ jacobian.T
                own[fits[i]][np.ix_(model.places, model.places)] += scores.T @ scores
        if layout.levels == 1:
            own *= sample.sandwich_factor[sets, None, None]
        if own is not meat:
            meat += own
    return Scores(statistic, meat, trace)
