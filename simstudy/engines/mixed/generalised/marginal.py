"""Average marginal effects: how a predictor moves the outcome's mean over all rows and units."""

from typing import NamedTuple

import numpy as np
from scipy import special

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.covariance_coordinates import symmetric
from simstudy.engines.mixed.generalised.estimates import Part, errors
from simstudy.engines.mixed.generalised.solution import Solution
from simstudy.engines.mixed.inference.effects import Table
from simstudy.engines.mixed.model.links import Link
from simstudy.engines.mixed.model.margins import (
    Coefficients,
    change_of,
    columns_at,
    effects_of,
    mean_with_slopes,
)
from simstudy.engines.mixed.model.sample import Sample
from simstudy.engines.mixed.model.structure import Structure


class Means(NamedTuple):
    """The two means that each of k effects compares, in R fits."""

    est: Floats  # (2, R, k)
    slopes: Floats  # (2, R, k, P)
    width: Floats  # (R, k), what their difference is divided by
    is_slope: Floats  # (R, k), 1 for a derivative


def compared_means(
    structure: Structure, link: Link, sample: Sample, solution: Solution, sets: Ints
) -> Means:
    """Fit r of the `solution` is that of the data set sets[r]."""
    effects = effects_of(structure)
    count, size = solution.est.shape
    p = len(structure.fixed)
    shape = count, len(effects)
    means = Means(np.full((2, *shape), np.nan), np.zeros((2, *shape, size)), *np.ones((2, *shape)))
    complete = np.arange(sample.offsets[-1])[sample.rows]
    trials = sample.trials()
    is_ordinal = structure.formula.is_ordinal
    split = p + len(structure.pairs)
    for r in np.flatnonzero(np.isfinite(solution.est).all(axis=1)):
        own = slice(*sample.kept[sets[r] : sets[r] + 2])
        rows = complete[own]
        weights = trials[own] if len(trials) else np.ones(len(rows))
        est = solution.est[r]
        covariance = symmetric(structure, est[None, p:split])[0]
        at = Coefficients(link, est[:p], covariance, est[split:] if is_ordinal else np.zeros(1))
        for k, effect in enumerate(effects):
            change = change_of(effect, sample.values(effect.atom)[rows])
            means.width[r, k] = change.width
            means.is_slope[r, k] = change.is_slope
            for side, value in enumerate((change.before, change.after)):
                columns = columns_at(structure, sample, rows, {effect.atom: value})
                mean, slopes = mean_with_slopes(structure, at, columns, weights / weights.sum())
                known = size if is_ordinal else split
                means.est[side, r, k] = mean + is_ordinal  # ranks count from 1
                means.slopes[side, r, k, :known] = slopes[:known]
    return means


def effect_df(structure: Structure, df: Floats) -> Floats:
    """Return the fewest of the columns' `df` among those that hold each effect's predictor."""
    effects = effects_of(structure)
    held = [[effect.atom in dict(column) for column in structure.fixed] for effect in effects]
    holds = np.reshape(held, (len(effects), len(structure.fixed)))
    return np.asarray(np.where(holds, df[:, None], np.inf).min(axis=2, initial=np.inf))


@np.errstate(all="ignore")
def contrast(solution: Solution, means: Means, df: Floats, scale: str = "difference") -> Part:
    """Return the differences of the means, or the logarithms of their ratios or odds ratios."""
    values = means.est
    steepness = np.ones(values.shape)
    if scale != "difference":
        failures = 1 - values if scale == "odds_ratio" else 1
        steepness = 1 / (values * failures)
        values = np.log(values / failures)
    slopes = means.slopes * steepness[..., None]
    slopes = (slopes[1] - slopes[0]) / means.width[..., None]
    est = (values[1] - values[0]) / means.width
    se = np.where(df > 0, errors(solution, slopes)[0], np.nan)
    margin = special.stdtrit(df, 0.975) * se
    pvalue = 2 * special.stdtr(df, -np.abs(est / se))
    return Part(Table(est, se, est - margin, est + margin, pvalue, df), slopes)
