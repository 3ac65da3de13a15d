"""How far a model's parameters are from giving exact moments."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.model.jacobian import jacobians
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.packing import pack
from simstudy.engines.sem.model.structure import Structure
from simstudy.models.lavaan.scaling import row_units
from simstudy.models.lavaan.truth.solutions import Misfit, equivalents
from simstudy.numerics.linalg.batched import diagonal

ZERO = 1e-9  # a standardised value that is 0 but for rounding


class Gaps(ABC):
    """Measures the misfit of points: the parameters that equalities leave, over their units.

    Its arrays may have a first axis of populations. Each of those then has one point.
    """

    def __init__(self, structure: Structure, near: Floats, units: Floats) -> None:
        """`near` is a theta that gives the held rows, and `units` are those of the table's rows."""
        self.structure = structure
        self.space = structure.space(False)
        self.held = near[..., structure.free :]
        self.units = np.ones((*near.shape[:-1], structure.size))
        numbers = structure.numbers
        self.units[..., numbers[numbers >= 0]] = units[..., numbers >= 0]

    @abstractmethod
    def __call__(self, points: Floats) -> Misfit: ...

    @property
    def steps(self) -> Floats:
        return self.units.take(self.space.kept, axis=-1)

    def point(self, theta: Floats) -> Floats:
        return np.atleast_2d(theta).take(self.space.kept, axis=1) / self.steps

    def theta(self, points: Floats) -> Floats:
        free = self.space.expand(points * self.steps)
        return np.hstack([free, np.full((len(points), self.held.shape[-1]), self.held)])

    def is_allowed(self, theta: Floats, bounded: bool, rounding: float = ZERO) -> Bools:
        space, free = self.structure.space(bounded), self.structure.free
        own, slack = theta[..., :free], rounding * self.units[..., :free]
        return np.asarray(((own >= space.lower - slack) & (own <= space.upper + slack)).all(-1))

    def exact_theta(self, points: Floats, rounding: float = ZERO) -> Floats:
        """Return theta with exact zeros."""
        theta = self.theta(points)
        return np.where(np.abs(theta) < rounding * self.units, 0.0, theta)

    def equivalents(self, point: Floats, at: Misfit, rounding: float = ZERO) -> Floats:
        """Return the thetas that fit as well as one population's solution."""
        return self.exact_theta(equivalents(self, point[0], at.information[0]), rounding)


class MomentGaps(Gaps):
    """The gaps between a model's moments and those of P populations, in standardised units."""

    def __init__(
        self, structure: Structure, moments: Sequence[Moments], near: Floats, singletons: bool
    ) -> None:
        """`near` (P, theta) gives the factors' sizes, and the held rows."""
        self.wanted = [own.packed() for own in moments]
        self.singletons = singletons
        sd = np.sqrt(sum(diagonal(own.total) for own in moments) / len(moments))
        means = np.hstack([np.abs(own.mean / sd) for own in moments])
        far = means.max(axis=1, initial=1.0, keepdims=True)  # of means from zero
        pairs = pack(sd[:, :, None] * sd[:, None])
        self.weights = 1 / np.hstack([*[pairs] * len(structure.layout.named), far * sd])
        sds = dict(zip(structure.items, sd.T, strict=True))
        super().__init__(structure, near, row_units(structure.table, structure.values(near), sds))
        self.units[:, structure.intercepts] *= far

    def take(self, sets: Ints) -> Self:
        """Return the gaps of some populations, which may be repeated."""
        some = copy(self)
        some.held, some.units, some.weights = self.held[sets], self.units[sets], self.weights[sets]
        some.wanted = [own[sets] for own in self.wanted]
        return some

    def of_owners(self, points: Floats, owners: Ints) -> Misfit:
        """Measure each point in the population that owns it."""
        return self.take(owners)(points)

    def _seen(self, packed: Floats) -> Floats:
        """Weigh moments (K, any, packed)."""
        packed, p = np.multiply(packed, self.weights[:, None], order="C"), len(self.structure.items)
        if self.singletons:
            pairs = p * (p + 1) // 2
            packed[..., pairs : 2 * pairs] += packed[..., :pairs]
            packed[..., :pairs] = 0
        return packed

    def __call__(self, points: Floats) -> Misfit:
        structure, count, q = self.structure, len(points), self.structure.free
        squares = np.zeros(count)
        gradient = np.zeros((count, q))
        information = np.zeros((count, q, q))
        implied = structure.implied(self.theta(points))
        for model, levels, wanted in zip(structure.models, implied, self.wanted, strict=True):
            own = Moments.of(levels, len(structure.items))
            gaps = self._seen((own.packed() - wanted)[:, None])
            slopes = self._seen(jacobians(model, levels))
            squares += (gaps[:, 0] ** 2).sum(axis=1)
            gradient[:, model.places] += (slopes @ gaps.mT)[..., 0]
            whole = np.array_equal(model.places, range(q))  # a slice is faster than indices
            cells = np.s_[:] if whole else np.s_[:, model.places[:, None], model.places]
            information[cells] += slopes @ slopes.mT
        if self.space.basis is not None:
            gradient = (gradient[:, None] @ self.space.basis)[:, 0]
            information = self.space.narrow(information)
        steps = self.steps
        information *= steps[:, :, None] * steps[:, None]
        return Misfit(np.sqrt(squares), gradient * steps, information)
