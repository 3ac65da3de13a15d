"""True values where the population's outcome or the model's is binary, a count or ordinal.

A coefficient on a link's scale changes with all else that a model holds. So a model that does not
reproduce the population gets only what it provably aims at.
"""

import math
from itertools import compress

import numpy as np

from simstudy.core import Truth
from simstudy.engines.mixed.model.links import OVERDISPERSION, SHAPE
from simstudy.engines.mixed.model.margins import effects_of, ratio_names
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.population.discrete.outcomes import DiscreteOutcome
from simstudy.engines.mixed.population.losses import Leaving
from simstudy.engines.mixed.population.predictors import Assigned
from simstudy.engines.mixed.population.residuals import NORMAL
from simstudy.engines.mixed.population.source import MixedPopulation
from simstudy.engines.mixed.settings import ROW, ModelSettings
from simstudy.engines.mixed.truth.covariances import Shape
from simstudy.engines.mixed.truth.dichotomies import Coding, dichotomy_of
from simstudy.engines.mixed.truth.marginal import is_proportion, marginal_effect, spanned_means
from simstudy.engines.mixed.truth.nesting import family_holds
from simstudy.engines.mixed.truth.solving import BY_SAMPLE, Solved, recoded, samples_of
from simstudy.engines.mixed.truth.true_values import decomposition, moments_of
from simstudy.engines.mixed.truth.variances import linear_variances
from simstudy.models.formula.columns import Column, meaning

AIMS_ELSEWHERE = "the model is not true, and what it aims at is not known exactly"
NO_MARGIN = "it depends on a sample's rows, or the population has its variable in another form"
NO_SHAPE = "the population's counts are Poisson, whose shape is infinite"


def _reads_the_outcome(structure: Structure, population: MixedPopulation) -> bool:
    """Say whether a model's outcome is the population's own, with its trials."""
    formula = structure.formula
    outcome = population.outcome
    if isinstance(outcome, DiscreteOutcome) and is_proportion(structure, outcome):
        return True
    if formula.outcome.column != population.formula.outcome.column:
        return False
    if formula.family != "binomial" or not isinstance(outcome, DiscreteOutcome):
        return True
    for sample, rows in samples_of(structure, population):
        return bool(
            (outcome.trials_in(sample)[rows] == (sample.trials() if formula.failures else 1)).all()
        )
    return False


def _coefficients(structure: Structure, population: MixedPopulation, coding: Coding) -> Solved:
    """Write the population's linear predictor, less the model's offsets, in the model's columns.

    An ordinal model has a constant here, which its thresholds take up.
    """
    theirs = population.structure
    own = structure.formula.offsets
    common = {atom.tree for atom in own} & {atom.tree for atom in theirs.formula.offsets}
    common = common if coding.sign > 0 else set()
    offsets = [(atom, coding.sign) for atom in theirs.formula.offsets if atom.tree not in common]
    offsets += [(atom, -1.0) for atom in own if atom.tree not in common]
    given: list[Column] = [*theirs.fixed, *(((atom, None),) for atom, _ in offsets), ()]
    model: list[Column] = [*[()] * structure.formula.is_ordinal, *structure.fixed]
    values = np.r_[coding.sign * population.fixed, [sign for _, sign in offsets], coding.shift]
    return recoded(structure, population, model, given, values)


def _solution(
    structure: Structure, population: MixedPopulation, outcome: DiscreteOutcome, coding: Coding
) -> tuple[dict[str, float], bool | None]:
    """Return the model's solution if it reproduces the population, and whether it does."""
    fixed = _coefficients(structure, population, coding)
    random = linear_variances(structure, population, (Shape(), Shape()))
    # No variance may stand in for the residual's, nor the residual's for one.
    residual = np.nan_to_num(population.outcome.variance, nan=1)
    exact = random.exact and (bool(np.isclose(random.values[-1], residual)) or None)
    null_true = False if False in (fixed.exact, exact) else fixed.exact and exact
    if not null_true:
        return {}, null_true
    is_ordinal = structure.formula.is_ordinal
    own = outcome.own - fixed.values[0] if is_ordinal else outcome.own
    values = [*fixed.values[is_ordinal:], *random.values[:-1]]
    values += own.tolist() or [math.nan] * len(structure.residual.names)
    if structure.has_shares:
        keys = list(map(population.units.key, structure.groupings))
        row = population.units.key([ROW])
        moments = moments_of(population)
        parts = moments.by_level(moments.own) | {row: outcome.variance}
        if random.moved:
            levels = random.values * (math.nan if any(structure.slots) else 1)
            parts = dict(zip(keys, levels, strict=False)) | {row: outcome.variance}
        values += [round(share, 11) for share in decomposition(parts, keys, row)]
    solution = dict(zip(structure.names(False), values, strict=True))
    if SHAPE in solution:
        solution[OVERDISPERSION] = float((1 / outcome.own).sum())
    return solution, True


def _idle_treatments(population: MixedPopulation) -> set[str]:
    """Return those that are assigned at random, and that nothing else depends on."""
    structure = population.structure
    formula = population.formula
    columns = [*compress(structure.fixed, population.fixed != 0)]
    columns += compress(structure.slots, population.covariance.diagonal() > 0)
    atoms = [atom for column in (*columns, *structure.residual.dispersion) for atom, _ in column]
    atoms += [*formula.offsets, *(source.atom for source in population.computed.values())]
    used = {name for atom in atoms for name in atom.tree.names}.union(*formula.unit_columns)
    used |= {loss.by for loss in population.losses if loss.by} | {str(population.settings.trials)}
    return {name for name, own in population.sources.items() if isinstance(own, Assigned)} - used


def _zeros(structure: Structure, population: MixedPopulation) -> dict[str, float]:
    """Return the coefficients of idle treatments, which are zero in any model of the outcome."""
    idle = _idle_treatments(population)
    formula = structure.formula
    if any(name in idle for atom in (*formula.outcomes, *formula.offsets) for name in atom.inputs):
        return {}
    rests = [tuple(part for part in c if not set(part[0].inputs) <= idle) for c in structure.fixed]
    held = {*map(meaning, structure.fixed), *[meaning(())] * formula.is_ordinal}
    # Each column must be such a treatment's function times another column that lacks them.
    is_mixed = any(idle & set(atom.inputs) for rest in rests for atom, _ in rest)
    if is_mixed or not set(map(meaning, rests)) <= held:
        return {}
    moved = (rest != column for rest, column in zip(rests, structure.fixed, strict=True))
    return dict.fromkeys(compress(structure.fixed_names, moved), 0.0)


def _is_selective(population: MixedPopulation) -> bool:
    return any(isinstance(own, Leaving) and own.slopes.any() for own in population.losses)


def _of_discrete(
    structure: Structure,
    settings: ModelSettings,
    population: MixedPopulation,
    outcome: DiscreteOutcome,
    coding: Coding | None,
) -> tuple[dict[str, float], bool | None]:
    """Return what a model of `outcome` aims at, and whether it is true.

    It has a `coding` if its family and link hold the outcome's.
    """
    formula = structure.formula
    values: dict[str, float] = {}
    null_true: bool | None = False
    if coding is not None:
        values, null_true = _solution(structure, population, outcome, coding)
    if any(shape != NORMAL for shape in population.shapes[:-1]):
        return values, null_true
    # The outcomes' means are on one scale, unless ranks or trials make them differ.
    is_comparable = formula.is_ordinal == outcome.formula.is_ordinal and (
        (formula.family == "binomial") == (outcome.formula.family == "binomial")
        or (settings.link == "log" and outcome.trials is None)
    )
    is_regression = is_comparable and not (formula.random or formula.is_ordinal)
    if not (null_true or _is_selective(population)) and (
        is_regression or formula.family == "gaussian"
    ):
        found = spanned_means(structure, settings.link, population, outcome)
        values = dict(zip(structure.fixed_names, found.tolist(), strict=True))
    for effect in effects_of(structure) if settings.marginal and is_comparable else ():
        values[effect.name] = marginal_effect(effect, structure, population, outcome)
    return values, null_true


def family_truth(
    structure: Structure, settings: ModelSettings, population: MixedPopulation
) -> Truth:
    formula = structure.formula
    outcome = population.outcome
    ratios = ratio_names(structure, settings.link) if formula.family != "gaussian" else {}
    effects = [effect.name for effect in effects_of(structure)]
    names = [*structure.names(True), OVERDISPERSION, *ratios, *effects]
    read = {name for atom in formula.atoms for name in atom.tree.names}.union(*formula.unit_columns)
    if read & {atom.column for atom in population.formula.outcomes}:
        return Truth(reasons=dict.fromkeys(names, "a predictor is computed from the outcome"))
    values: dict[str, float] = {}
    null_true: bool | None = None
    if _reads_the_outcome(structure, population):
        null_true = False
        if isinstance(outcome, DiscreteOutcome):
            is_held = family_holds(formula, population.formula)
            coding = Coding() if is_held and settings.link == population.settings.link else None
            values, null_true = _of_discrete(structure, settings, population, outcome, coding)
    elif isinstance(outcome, DiscreteOutcome):
        dichotomy = dichotomy_of(structure, settings.link, outcome)
        if dichotomy and not _is_selective(population):  # dropout may depend on what a cut hides
            values, null_true = _of_discrete(structure, settings, population, *dichotomy)
    known = {name: float(value) for name, value in values.items() if math.isfinite(value)}
    if population.formula.outcome.column in formula.outcome.inputs:
        known = _zeros(structure, population) | known
    for name, c in ratios.items():
        if (coefficient := (known | settings.truth).get(structure.fixed_names[c], math.inf)) < 700:
            known[name] = math.exp(coefficient)
    reasons = dict.fromkeys(names, BY_SAMPLE if null_true else AIMS_ELSEWHERE)
    reasons |= {SHAPE: NO_SHAPE, **dict.fromkeys(effects, NO_MARGIN)} if null_true else {}
    return Truth(known, null_true, reasons={n: why for n, why in reasons.items() if n not in known})
