"""A discrete outcome that a model cuts in two, as I(y == 0) or I(y >= 3) does."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from simstudy.core import Floats
from simstudy.engines.mixed.model.links import LINKS
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.population.discrete.outcomes import LARGEST_MEAN, DiscreteOutcome
from simstudy.models.formula.design import Header, design_of

COUNTS = np.r_[np.arange(1001.0), LARGEST_MEAN]  # at which a model's outcome is tried
PROBES = np.array([-0.9, -0.4, 0.0, 0.3, 0.8])  # values of eta, about the cut


class Coding(NamedTuple):
    """A model's linear predictor is the population's times `sign`, plus `shift`."""

    sign: float = 1.0
    shift: float = 0.0


class Dichotomy(NamedTuple):
    outcome: DiscreteOutcome  # a binary one, whose link gives the event's chance
    coding: Coding | None  # if the model's own link gives it too


def _chance_above(outcome: DiscreteOutcome, cut: int) -> Callable[[Floats], Floats]:
    """Return the chance, given eta, of a value above the one at the place `cut`."""
    if outcome.formula.is_ordinal:
        return lambda eta: 1 - outcome.link.inverse(outcome.own[cut] - eta)
    if outcome.formula.family == "binomial":
        return outcome.link.inverse
    shape = outcome.own.min(initial=np.inf)
    if np.isfinite(shape):
        return lambda eta: special.betainc(cut + 1, shape, special.expit(eta - np.log(shape)))
    return lambda eta: special.pdtrc(cut, np.exp(np.minimum(eta, 50)))


def dichotomy_of(structure: Structure, link: str, outcome: DiscreteOutcome) -> Dichotomy | None:
    """Return what the model's outcome is, if it is 0 on one side of a cut and 1 on the other."""
    formula, theirs = structure.formula, outcome.formula
    atom, column = formula.outcome, str(theirs.outcome.column)
    if formula.family not in ("binomial", "gaussian") or formula.failures or outcome.trials:
        return None
    if set(atom.inputs) != {column} or atom.column or atom.is_statistic or atom.is_factor:
        return None
    support: Floats = outcome.categories if theirs.is_ordinal else COUNTS
    if theirs.family == "binomial":
        support = COUNTS[:2]
    header = Header([column]).knowing({}, frozenset(), {}, 0.0)
    events = design_of({column: support}, header).values(atom)
    cuts = np.flatnonzero(np.diff(events))
    if len(cuts) != 1 or set(events.tolist()) != {0, 1} or cuts[0] == len(COUNTS) - 2:
        return None
    cut = int(cuts[0])
    above = _chance_above(outcome, cut)
    chance = above if events[-1] else lambda eta: 1 - above(eta)

    binary = copy(outcome)
    binary.formula = replace(theirs, family="binomial")
    binary.categories = binary.own = np.empty(0)
    steepness = np.sqrt(cut + 1.0) if support is COUNTS else 1.0
    binary.link = outcome.link._replace(name="", inverse=chance, steepness=steepness)
    if formula.family == "gaussian":
        return Dichotomy(binary, None)
    binary.variance = LINKS[link].latent_variance
    eta = PROBES + (outcome.own[cut] if theirs.is_ordinal else 0.0)
    sign = 1.0 if events[-1] else -1.0
    with np.errstate(all="ignore"):
        shifts = LINKS[link].apply(chance(eta)) - sign * eta
        is_alike = np.ptp(shifts) < 1e-9
    return Dichotomy(binary, Coding(sign, round(shifts[0], 11)) if is_alike else None)
