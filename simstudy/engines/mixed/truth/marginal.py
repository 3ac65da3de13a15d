"""What a discrete outcome's means over the random effects give as true values.

They give marginal effects, and the coefficients of a linear model, or of a regression without
random terms, whose columns span them. A conditional coefficient is no true value for either.
"""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.engines.mixed.model.links import LINKS
from simstudy.engines.mixed.model.margins import STEP, Coefficients, Effect, change_of, columns_at
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.population.discrete.baseline import lone_normals
from simstudy.engines.mixed.population.discrete.outcomes import DiscreteOutcome
from simstudy.engines.mixed.population.losses import Holes
from simstudy.engines.mixed.population.source import MixedPopulation
from simstudy.engines.mixed.truth.recoding import Projection, Side, mean_columns
from simstudy.engines.mixed.truth.solving import samples_of
from simstudy.models.formula.grammar import COLUMN, Node
from simstudy.models.formula.parser import Atom


class Averaged(NamedTuple):
    """A population in which some normal predictors count as random effects do."""

    at: Coefficients
    means: dict[Atom, float]  # at which those predictors stand


def _averaged(population: MixedPopulation, outcome: DiscreteOutcome, kept: set[str]) -> Averaged:
    """Average over the independent normal predictors that have only a slope, but for the `kept`."""
    structure = population.structure
    slopes = dict(zip(structure.fixed, population.fixed, strict=True))
    means = {}
    variance = 0.0
    for atom, source in lone_normals(structure, population.sources).items():
        if atom.tree.value not in kept:
            means[atom] = source.mean
            variance += (slopes[((atom, None),)] * source.sd) ** 2
    thresholds = outcome.own if outcome.formula.is_ordinal else np.zeros(1)
    at = Coefficients(outcome.link, population.fixed, population.covariance, thresholds, variance)
    return Averaged(at, means)


def _agreed(values: list[Floats], size: int, digits: int = 10) -> Floats:
    """Return what is the same in all data sets, and else NaN."""
    if not values:
        return np.full(size, np.nan)
    scale = np.abs(values).max()
    same = np.ptp(values, axis=0) <= 10.0**-digits * scale
    rounded = [float(f"{value:.{digits + 1}g}") for value in values[0]]
    return np.where(same, np.where(np.abs(values[0]) <= 1e-12 * scale, 0, rounded), np.nan)


def is_proportion(structure: Structure, outcome: DiscreteOutcome) -> bool:
    """Say whether a model is a linear one of the population's successes over their trials."""
    share = Node("/", (outcome.formula.outcome.tree, Node(COLUMN, value=outcome.trials)))
    return structure.formula.family == "gaussian" and structure.formula.outcome.tree == share


def spanned_means(
    structure: Structure, link: str, population: MixedPopulation, outcome: DiscreteOutcome
) -> Floats:
    """Return the coefficients that give the outcome's means exactly under a link, or NaN."""
    at, means = _averaged(population, outcome, set(structure.formula.variables))
    steps = np.diff(outcome.categories) if outcome.formula.is_ordinal else np.ones(1)
    solutions = []
    for sample, rows in samples_of(structure, population):
        columns = columns_at(population.structure, sample, rows, means)
        mean = steps @ at.means(columns) + outcome.categories[:1].sum()
        if link in LINKS:
            with np.errstate(all="ignore"):
                target = LINKS[link].apply(mean) - columns_at(structure, sample, rows, {}).offset
        elif is_proportion(structure, outcome):
            target = mean
        else:
            target = mean * outcome.trials_in(sample)[rows]
        basis = mean_columns(Side(structure, sample, rows))[0]
        projection = Projection(basis, np.nan_to_num(target)[:, None])
        if not (np.isfinite(target).all() and projection.spanned.all()):
            return np.full(len(structure.fixed), np.nan)
        if projection.identified.all():
            solutions.append(projection.weights[:, 0])
    return _agreed(solutions, len(structure.fixed))


def marginal_effect(
    effect: Effect, structure: Structure, population: MixedPopulation, outcome: DiscreteOutcome
) -> float:
    """Return the population's own average effect, or NaN if it depends on the sample."""
    inputs = set(effect.atom.inputs)
    atoms = [atom for atom in population.formula.atoms if inputs & set(atom.inputs)]
    computed = {name for own in population.computed.values() for name in own.atom.inputs}
    if not atoms:
        return np.nan if inputs & (computed | population.computed.keys()) else 0.0
    if [atom.tree for atom in atoms] != [effect.atom.tree]:
        return np.nan
    atom = atoms[0]
    at, means = _averaged(population, outcome, set())
    effects = []
    # Where all rows are as likely to be lost, those that are left stand for all.
    is_even = all(isinstance(loss, Holes) and not loss.by for loss in population.losses)
    for sample, rows in samples_of(structure, population, complete=is_even):
        values = sample.values(effect.atom)[rows]
        change = change_of(effect, values)
        ends = change.before, change.after
        if atom in means:  # its whole law moves
            step = STEP * float(values.std())
            change = change._replace(width=2 * step)
            ends = means[atom] - step, means[atom] + step
        trials = outcome.trials_in(sample)[rows]
        before, after = (
            at.means(columns_at(population.structure, sample, rows, {**means, atom: end})) @ trials
            for end in ends
        )
        effects.append(np.array([(after - before).sum() / (change.width * trials.sum())]))
    return float(_agreed(effects, 1, digits=6)[0])
