"""Rescale factors to a model's own markers, variances or tied loadings."""

from collections.abc import Callable, Mapping

import numpy as np

from simstudy.core import Floats
from simstudy.engines.statespace.structure import Structure
from simstudy.engines.statespace.system import KINDS, PATH, ends

Choice = Callable[[Floats], Floats]  # picks one of the candidates along the last axis


def middle(candidates: Floats) -> Floats:
    return np.sort(candidates, axis=-1)[..., (candidates.shape[-1] - 1) // 2]


def majority(candidates: Floats) -> Floats:
    """Return the value that over half agree on, or NaN."""
    choice = middle(candidates)
    agreeing = np.isclose(candidates, choice[..., None], rtol=1e-9, atol=0).sum(axis=-1)
    return np.where(2 * agreeing > candidates.shape[-1], choice, np.nan)


def factor_units(
    structure: Structure, values: Floats, observed: Mapping[str, float], choose: Choice
) -> dict[str, Floats]:
    """Return each variable's unit in the model (R, groups), in the units of `values`.

    A marker decides first, then loadings tied to a factor that has its unit, then a variance.
    Without any of them the unit is NaN.
    """
    numbers, fixed = structure.parameters[:2]
    units = {name: np.full(values.shape[:2], unit) for name, unit in observed.items()}
    settled: dict[int, Floats] = {}  # loadings in the model's units, by their place in theta
    with np.errstate(all="ignore"):
        for factor, own in structure.loadings.items():
            unit = units[factor] = np.full(values.shape[:2], np.nan)
            variance = structure.index(factor, "~~")
            for g in range(len(numbers)):
                slopes = {i: values[:, g, i] / units[structure.rows[i].rhs][:, g] for i in own}
                by_marker = [fixed[g, i] / slopes[i] for i in own if fixed[g, i]]
                by_ties = [
                    settled[numbers[g, i]] / slopes[i] for i in own if numbers[g, i] in settled
                ]
                if by_marker or by_ties:
                    unit[:, g] = choose(np.stack(by_marker or by_ties, axis=-1))
                elif fixed[g, variance] > 0:
                    unit[:, g] = np.sqrt(values[:, g, variance] / fixed[g, variance])
                unit[~np.isfinite(unit[:, g]) | (unit[:, g] == 0), g] = np.nan
                for i in own:
                    if numbers[g, i] >= 0:
                        settled.setdefault(numbers[g, i], slopes[i] * unit[:, g])
    return units


def in_units(structure: Structure, values: Floats, units: Mapping[str, Floats]) -> Floats:
    """Return the values (R, groups, rows) when each variable is measured in its unit."""
    out = values.copy()
    for i, row in enumerate(structure.rows):
        first, second = ends(row)
        out[..., i] /= units[first]
        if second:
            out[..., i] *= units[second] if KINDS[row.op] == PATH else 1 / units[second]
    return out
