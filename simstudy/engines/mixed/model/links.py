"""The links of outcomes that are not normal, and their means over random effects."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import special

from simstudy.core import Floats, InputError
from simstudy.models.formula.columns import Levels
from simstudy.models.formula.parser import Formula

SHAPE = "shape(Residual)"
OVERDISPERSION = "overdispersion(Residual)"  # 1 over the shape, which is finite
MAX_CATEGORIES = 120
AT_ONCE = 100_000  # values of an inverse link
REACH = 7.0  # of the grid over a standard normal effect


class Link(NamedTuple):
    name: str
    apply: Callable[[Floats], Floats]
    inverse: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]  # of the inverse
    latent_variance: float  # of the residual of a latent outcome, or 0 if there is none
    ratio: str  # what the exponential of a coefficient is called, if anything
    steepness: float = 1.0  # how many times faster than those of LINKS its inverse may rise

    def mean(self, eta: Floats, variance: Floats | float) -> Floats:
        """Return the mean of the inverse link, where a normal effect is added to eta."""
        if self.name == "log":
            return np.exp(eta + variance / 2)
        if self.name == "probit":
            return np.asarray(special.ndtr(eta / np.sqrt(1 + variance)))
        sd = np.sqrt(np.maximum(variance, 0))
        nodes, weights = normal_grid(self.steepness * float(np.max(sd)))
        size = max(AT_ONCE // eta.size, 1)
        parts = (slice(start, start + size) for start in range(0, len(nodes), size))
        terms = (
            self.inverse(eta[..., None] + np.multiply.outer(sd, nodes[own])) @ weights[own]
            for own in parts
        )
        return np.asarray(sum(terms))


def normal_grid(sd: float) -> tuple[Floats, Floats]:
    """Return a rule for a standard normal z, on which an inverse link of sd z has ten digits."""
    count = math.ceil(REACH * max(1.4, 2.5 * min(sd, 100))) if sd > 0 else 0
    nodes = np.arange(-count, count + 1) * REACH / max(count, 1)
    weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()


def _logistic_density(eta: Floats) -> Floats:
    return np.asarray(special.expit(eta) * special.expit(-eta))


def _normal_density(eta: Floats) -> Floats:
    return np.asarray(np.exp(-(eta**2) / 2) / math.sqrt(2 * math.pi))


def _gumbel_density(eta: Floats) -> Floats:
    return np.asarray(np.exp(eta - np.exp(np.minimum(eta, 50))))


def _cloglog(chance: Floats) -> Floats:
    return np.log(-np.log1p(-chance))


def _inverse_cloglog(eta: Floats) -> Floats:
    return -np.expm1(-np.exp(np.minimum(eta, 50)))


LINKS = {
    link.name: link
    for link in (
        Link(
            "logit", special.logit, special.expit, _logistic_density, math.pi**2 / 3, "odds_ratio"
        ),
        Link("probit", special.ndtri, special.ndtr, _normal_density, 1.0, ""),
        Link(
            "cloglog", _cloglog, _inverse_cloglog, _gumbel_density, math.pi**2 / 6, "hazard_ratio"
        ),
        Link("log", np.log, np.exp, np.exp, 0.0, "rate_ratio"),
    )
}


def family_parameters(formula: Formula, levels: Levels) -> tuple[str, ...]:
    """Name the thresholds of an ordinal outcome, or the shape of a negative binomial one."""
    categories = levels.get(formula.outcome, ())
    if len(categories) > MAX_CATEGORIES:
        raise InputError(
            f"the outcome '{formula.outcome.name}' has {len(categories):,} categories, over the "
            f"limit of {MAX_CATEGORIES}. Merge some with cut(), or use another family."
        )
    thresholds = tuple(f"threshold({a}|{b})" for a, b in pairwise(categories))
    return (SHAPE,) if formula.family == "negative_binomial" else thresholds
