"""The items' means, and their covariances at each level."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.packing import pack
from simstudy.models.lavaan.ram import Implied

Levels = tuple[Implied, ...]  # lowest first. A single level has an empty second one.


class Moments(NamedTuple):
    """The moments of one group, in R data sets or fits."""

    mean: Floats  # (R, p)
    covariances: tuple[Floats, ...]  # each (R, p, p)

    @classmethod
    def of(cls, levels: Levels, p: int) -> "Moments":
        first, *others = (level.mean[:, :p] for level in levels)
        return cls(sum(others, first), tuple(level.covariance[:, :p, :p] for level in levels))

    @classmethod
    def joined(cls, parts: Sequence["Moments"]) -> "Moments":
        means, covariances = zip(*parts, strict=True)
        levels = zip(*covariances, strict=True)
        return cls(np.concatenate(means), tuple(map(np.concatenate, levels)))

    @property
    def within(self) -> Floats:
        return self.covariances[0]

    @property
    def between(self) -> Floats:
        return self.covariances[1]

    @property
    def total(self) -> Floats:
        return sum(self.covariances[1:], self.within)

    def map(self, change: Callable[[Floats], Floats]) -> "Moments":
        return Moments(change(self.mean), tuple(map(change, self.covariances)))

    def take(self, sets: Ints | Bools | int) -> "Moments":
        return self.map(lambda moment: moment[sets])

    def put(self, sets: Ints | Bools, others: "Moments") -> None:
        self.mean[sets] = others.mean
        for old, new in zip(self.covariances, others.covariances, strict=True):
            old[sets] = new

    def packed(self) -> Floats:
        return np.hstack([*map(pack, self.covariances), self.mean])
