"""Covariates with two values, among variables that are otherwise normal."""

from collections.abc import Collection, Mapping, Sequence
from itertools import combinations, product
from typing import Annotated

import numpy as np
from pydantic import Field

from simstudy.core import Floats, InputError
from simstudy.core.errors import check_known

MOST_BINARY = 10
ROUNDING = 1e-4  # of a chance, or of a variance relative to itself
SWEEPS = 500
TwoValues = Annotated[
    dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]],
    Field(max_length=MOST_BINARY),
]
TWO_VALUES = f"a table of up to {MOST_BINARY} covariates' two values, such as {{ arm = [0, 1] }}"


def two_valued(columns: Mapping[str, Floats]) -> dict[str, list[float]]:
    """Return the values of the first few columns that have just two."""
    found = ((name, np.unique(own[~np.isnan(own)]).tolist()) for name, own in columns.items())
    return dict([(name, values) for name, values in found if len(values) == 2][:MOST_BINARY])


def check_covariates(names: Collection[str], known: Collection[str], outcomes: set[str]) -> None:
    for name in names:
        check_known(name, known, f"binary: there is no covariate '{name}'.")
        if name in outcomes:
            raise InputError(
                f"binary: a path leads to '{name}', so it is no covariate. Remove it from binary."
            )


class Binary:
    """Makes some variables binary. All keep their means, covariances and regressions on those."""

    def __init__(
        self,
        values: Mapping[str, Sequence[float]],
        names: Sequence[str],
        mean: Floats,
        covariance: Floats,
    ) -> None:
        self.places = places = [names.index(name) for name in values]
        low, high = np.sort(list(values.values())).T
        among = covariance[np.ix_(places, places)]
        needed = (mean[places] - low) * (high - mean[places])
        for name, own, wanted in zip(values, among.diagonal(), needed, strict=True):
            if not wanted > 0:
                raise InputError(
                    f"binary: the mean of '{name}' is not between its two values. State one that "
                    f"is, as in '{name} ~ {np.mean(values[name]):g}*1'."
                )
            if abs(own - wanted) > ROUNDING * wanted:
                raise InputError(
                    f"binary: with its mean and its two values, '{name}' has the variance "
                    f"{wanted:.6g}, and not {own:.6g}. State that one."
                )
        is_high = np.array(list(product([False, True], repeat=len(places)))).T
        self.patterns = np.where(is_high, high[:, None], low[:, None])  # (k, 2^k)
        share = (mean[places] - low) / (high - low)
        both = among / np.outer(high - low, high - low) + np.outer(share, share)
        self.chances = _chances(is_high, share, both)
        if not np.abs(is_high * self.chances @ is_high.T - both).max() < 10 * ROUNDING:
            raise InputError(
                f"binary: {', '.join(values)} cannot have these covariances with two values each. "
                "Use smaller ones."
            )
        self.slopes = covariance[:, places] @ np.linalg.pinv(among)
        self.slopes[places] = np.eye(len(places))

    def impose(self, stream: np.random.Generator, scores: Floats) -> None:
        """Change normal scores (variables, units) in place."""
        drawn = self.patterns[:, stream.choice(len(self.chances), scores.shape[1], p=self.chances)]
        scores += self.slopes @ (drawn - scores[self.places])
        scores[self.places] = drawn


def _chances(is_high: np.ndarray, share: Floats, both: Floats) -> Floats:
    """Return the patterns' chances: the most even ones that give each pair its table.

    They are found by iterative proportional fitting. `both` has the chances that two are high.
    """
    chances = np.where(is_high, share[:, None], 1 - share[:, None]).prod(axis=0)
    for _ in range(SWEEPS):
        before = chances
        for a, b in combinations(range(len(share)), 2):
            table = np.array([1 - share[a] - share[b], share[b], share[a], 0.0])
            table += both[a, b] * np.array([1, -1, -1, 1])
            cell = 2 * is_high[a] + is_high[b]
            table[table < ROUNDING / 100] = 0  # as for two dummies of one factor
            chances = chances * (table / np.fmax(np.bincount(cell, chances, 4), 1e-300))[cell]
        if np.abs(chances - before).max() < 1e-12:
            break
    return np.asarray(chances / chances.sum())
