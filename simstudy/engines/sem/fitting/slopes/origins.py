"""The origins that the search gives to predictors with random slopes.

Far from a predictor's values, intercept and slope correlate all but perfectly. Since
b + s x = (b + c s) + s (x - c), a model that lets the intercept b have whatever the slope s has is
the same model about any origin c, and its parameters there are a map of the stated ones.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.observed.sample import Sample
from simstudy.models.lavaan.syntax.parameters import Key, Parameter
from simstudy.models.lavaan.syntax.slopes import paths_of
from simstudy.models.lavaan.syntax.table import Table

FAR = 10  # standard deviations between a predictor's mean and 0, beyond which it is centred
Sum = dict[tuple[int, int], float]  # weights, by the places of a source and of a loading or -1


class Gain(NamedTuple):
    """What the row `key` gains as an origin rises by 1: `times` the source, times any loading."""

    key: Key
    source: Parameter
    times: int = 1
    loading: Parameter | None = None


class Product(NamedTuple):
    """An item's intercept gains a slope's mean times a loading. No origin moves those two."""

    intercept: int
    slope: int
    loading: int
    times: float


class Rates(NamedTuple):
    linear: Floats  # (free, free)
    products: list[Product]


class Origins:
    """Each data set's origins. A `bounded` model keeps its own, for its bounds hold there."""

    def __init__(self, structure: Structure, samples: Sequence[Sample], bounded: bool) -> None:
        mean = np.mean([sample.moments.mean for sample in samples], axis=0)
        self.shifts = np.zeros(mean.shape)  # (R, items)
        self.left_far = np.zeros(mean.shape, bool)
        self._rates: dict[int, Rates] = {}
        for name, i in sloped_covariates(structure).items():
            variance = np.mean([sample.moments.within[:, i, i] for sample in samples], axis=0)
            far = mean[:, i] ** 2 > FAR**2 * variance
            if bounded or not far.any() or (rates := _rates(structure, name)) is None:
                self.left_far[:, i] = far
            else:
                self.shifts[far, i] = mean[far, i]
                self._rates[i] = rates
        self.moved = np.flatnonzero(self.shifts.any(axis=1))
        self._free = structure.free

    def _maps(self, sets: Ints, sign: float) -> Floats:
        """Return the exponential of the rates times the shifts, whose cube is zero."""
        first = np.zeros((len(sets), self._free, self._free))
        for i, rates in self._rates.items():
            first += sign * self.shifts[sets, i, None, None] * rates.linear
        return np.eye(self._free) + first + first @ first / 2

    def _products(self, sets: Ints, sign: float) -> Iterator[tuple[Product, Floats]]:
        """Yield each product, and how many times each data set's intercept gains it."""
        for i, rates in self._rates.items():
            yield from ((own, sign * own.times * self.shifts[sets, i]) for own in rates.products)

    def _mapped(self, sets: Ints, theta: Floats, sign: float) -> Floats:
        """A NaN spoils only what needs it."""
        maps = self._maps(sets, sign)
        out: Floats = np.where(maps != 0, maps * theta[:, None], 0.0).sum(axis=2)
        for own, times in self._products(sets, sign):
            out[:, own.intercept] += times * theta[:, own.slope] * theta[:, own.loading]
        return out

    def _slopes(self, theta: Floats) -> Floats:
        """Return the derivatives of the moved data sets' stated parameters by the centred."""
        slopes, at = self._maps(self.moved, -1.0), theta[self.moved]
        for own, times in self._products(self.moved, -1.0):
            slopes[:, own.intercept, own.slope] += times * at[:, own.loading]
            slopes[:, own.intercept, own.loading] += times * at[:, own.slope]
        return slopes

    def centred(self, sets: Ints, theta: Floats) -> Floats:
        """Return stated free parameters about these origins."""
        out, fits = theta.copy(), np.flatnonzero(self.shifts[sets].any(axis=1))
        out[fits] = self._mapped(sets[fits], theta[fits], 1.0)
        return out

    def stated(self, theta: Floats) -> Floats:
        """Return all data sets' free parameters about the origins of the data."""
        out = theta.copy()
        out[self.moved] = self._mapped(self.moved, theta[self.moved], -1.0)
        return out

    def stated_units(self, theta: Floats, units: Floats) -> Floats:
        out, maps = units.copy(), np.abs(self._slopes(theta))
        out[self.moved] = (maps @ units[self.moved, :, None])[..., 0]
        return out

    def stated_covariance(self, theta: Floats, covariance: Floats) -> Floats:
        out, maps = covariance.copy(), self._slopes(theta)
        out[self.moved] = maps @ covariance[self.moved] @ maps.swapaxes(1, 2)
        return out


def sloped_covariates(structure: Structure) -> dict[str, int]:
    """Return the covariates that have a random slope, with their places among the items."""
    names = {row.rhs for row in structure.table.rows if row.random}
    return {n: structure.items.index(n) for n in sorted(names & structure.layout.all_covariates)}


@lru_cache(maxsize=64)
def _rates(structure: Structure, covariate: str) -> Rates | None:
    """Return what each parameter gains of the others as the covariate's origin rises by 1.

    The result is None where that would be another model, or would move a bound or a start value.
    """
    rows, numbers, q = structure.table.rows, structure.numbers, structure.free
    places = {(row.group, row.key): i for i, row in enumerate(rows)}
    by_row: list[Sum] = [defaultdict(float) for _ in rows]
    for label, group in structure.table.groups.items():
        number = {row.key: int(numbers[places[label, row.key]]) for row in group.rows}
        if (intercepts := _intercepts(group, covariate, number)) is None:
            return None
        for key, source, times, loading in _gains(group, covariate, intercepts):
            place, k = places.get((label, key)), number[source.key]
            if place is None or rows[place].op == "=~" or not 0 <= k < q:
                return None
            if loading is None:
                by_row[place][k, -1] += times
            else:  # a fixed loading has the number -1
                by_row[place][k, number[loading.key]] += times * (loading.value or 1)
    held = structure.space(False).restricted | np.isfinite(structure.stated_start)
    gained: dict[int, Sum] = {}
    for k, own in zip(numbers.tolist(), by_row, strict=True):
        if (own and (not 0 <= k < q or held[k])) or gained.setdefault(k, own) != own:
            return None  # a fixed row gains, or tied rows gain differently
    rates = Rates(np.zeros((q, q)), [])
    for k, own in gained.items():
        for (first, second), weight in own.items():
            if second < 0:
                rates.linear[k, first] = weight
            else:
                rates.products.append(Product(k, first, second, weight))
    return rates


def _intercepts(group: Table, covariate: str, number: Mapping[Key, int]) -> dict[str, str] | None:
    """Name what stands at level 2 for the intercept of each of the covariate's outcomes.

    For a factor that is one with the same loadings. None if there is none, or if any part of an
    outcome predicts.
    """
    paths = [row for row in group.rows if row.key[1] == "~" and (row.random or row.value != 0)]

    def effects(level: int, name: str) -> set[tuple[str, str, int, float | None]]:
        own = (row for row in paths if (row.level, row.key[3]) == (level, name))
        return {(row.op, row.key[2], number[row.key], row.value) for row in own}

    found = {}
    for outcome in {path.outcome for path in paths_of(group) if path.row.rhs == covariate}:
        reached, found[outcome] = {outcome}, outcome
        if outcome in group.latent:
            loadings = effects(1, outcome)
            twins = [name for name in group.at(2).latent if effects(2, name) == loadings]
            if len(twins) != 1 or any(op != "=~" for op, *_ in loadings):
                return None
            reached, found[outcome] = {item for _, item, *_ in loadings}, twins[0]
        if reached & {*group.latent, *(row.key[3] for row in paths)}:
            return None
    return found


def _gains(group: Table, covariate: str, intercepts: Mapping[str, str]) -> Iterator[Gain]:
    between = group.at(2)
    for outcome, _, _, path in paths_of(group):
        if path.rhs != covariate:
            continue
        intercept = intercepts[outcome]
        if not path.random:
            yield from _gains_of_mean(group, intercept, path)
            continue
        for row in between.rows:
            _, op, first, second = row.key
            if row.value == 0:
                continue
            if op == "~~" and path.random in (first, second):
                other = second if first == path.random else first
                key = Parameter(intercept, op, other, 2).key
                yield Gain(key, row, 2 if other == intercept else 1)
            elif first == path.random and op == "~1":
                yield from _gains_of_mean(group, intercept, row)
            elif first == path.random:
                yield Gain((2, op, intercept, second), row)


def _gains_of_mean(group: Table, name: str, slope: Parameter) -> Iterator[Gain]:
    """A factor whose own mean is fixed passes the gain on to its items."""
    between = group.at(2)
    key: Key = (2 if name in (*between.observed, *between.latent) else 1, "~1", name, "")
    if name not in between.latent or any(r.key == key and r.value is None for r in between.rows):
        yield Gain(key, slope)
        return
    for row in between.rows:
        if (row.lhs, row.op) == (name, "=~") and row.value != 0:
            yield Gain((2, "~1", row.rhs, ""), slope, loading=row)
