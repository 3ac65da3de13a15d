"""A single fit's tests, conditional modes and marginal effects."""

import numpy as np
import pandas as pd

from simstudy.core import InputError
from simstudy.engines.mixed.generalised.fitted import GeneralisedFitted
from simstudy.engines.mixed.inference.fitted import Fitted
from simstudy.engines.mixed.model.margins import effects_of
from simstudy.models.formula.columns import column_name


def check_estimated(fitted: Fitted) -> None:
    if not np.isfinite(fitted.deviance).all():
        raise InputError("this fit has no estimates. See its status and message.")


def conditional_modes(fitted: Fitted) -> pd.DataFrame:
    """Return each unit's most likely effects, and their SDs given the estimates, as lme4 does."""

    check_estimated(fitted)
    if not fitted.structure.groupings:
        raise InputError("the formula has no random term, so there are no conditional modes.")
    structure, sample = fitted.structure, fitted.sample
    parts = []
    for k, grouping in enumerate(structure.groupings):
        own = slice(*structure.plan.bounds[k : k + 2])
        modes, spread = fitted.conditional_modes(k)
        sds = np.sqrt(np.maximum(spread.diagonal(axis1=1, axis2=2), 0))
        first_rows = np.unique(fitted.data.units[k], return_index=True)[1]
        codes = np.array([sample.batch.codes(name)[sample.rows][first_rows] for name in grouping])
        order = np.lexsort(codes[::-1])
        units = [":".join(map(sample.batch.label, grouping, unit)) for unit in codes.T[order]]
        for s, slot in enumerate(structure.slots[own]):
            names = {"grouping": structure.level_names[k], "unit": units, "term": column_name(slot)}
            parts.append(pd.DataFrame(names | {"est": modes[order, s], "sd": sds[order, s]}))
    return pd.concat(parts, ignore_index=True)


def tests(fitted: Fitted) -> pd.DataFrame:
    """Return the Type III F test of each term, and that of each contrast."""

    rows = []
    for name, test in fitted.tests.items():
        assert test.df2 is not None
        row = [name, test.statistic[0], int(test.df[0]), test.df2[0], test.pvalue[0]]
        if (place := fitted.hypotheses.places.get(name)) is not None:
            row += [fitted.singles.est[0, place], fitted.singles.se[0, place]]
        rows.append(row + [np.nan] * (7 - len(row)))
    return pd.DataFrame(rows, columns=["name", "statistic", "df", "df2", "pvalue", "est", "se"])


def marginal_effects(fitted: GeneralisedFitted) -> pd.DataFrame:
    """Return each predictor's effect on the outcome's mean over all rows and units.

    Two levels or values are compared by their difference and their ratios, and `before` and `after`
    are their means. Any other number has the mean derivative.
    """

    check_estimated(fitted)
    effects = effects_of(fitted.structure)
    means = fitted.compared_means
    family = fitted.settings.family
    scales = ("difference", "ratio", "odds_ratio")[
        : {"cumulative": 1, "binomial": 3}.get(family, 2)
    ]
    tables = {scale: fitted.marginal_effects(scale).table for scale in scales}
    rows = []
    for k, effect in enumerate(effects):
        is_slope = bool(means.is_slope[0, k])
        for scale in scales[:1] if is_slope else scales:
            est, se, lower, upper, pvalue, df = (own[0, k] for own in tables[scale])
            if scale != "difference":
                est, lower, upper = np.exp([est, lower, upper])
                se *= est
            ends = [np.nan, np.nan] if is_slope else means.est[:, 0, k]
            term = effect.atom.name + (effect.level or "")
            kind = "derivative" if is_slope else scale
            rows.append([term, kind, est, se, df, lower, upper, pvalue, *ends])
    names = ["term", "scale", "est", "se", "df", "lower", "upper", "pvalue", "before", "after"]
    return pd.DataFrame(rows, columns=names)
