"""Matrices over parameters of many groups, which meet only in a few shared ones.

Such a Hessian is an arrow (see `arrow`) with its rows in any order. Its inverse is a matrix of
blocks plus U K U', where K is the shared parameters' covariance and U the regression on them. It
is kept in that form, and so is a sandwich, until some of their entries are asked for.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.linalg.arrow import Arrow
from simstudy.numerics.linalg.batched import diagonal, inverse, totals

MANY_PARAMETERS = 200  # with fewer, full matrices cost next to nothing


class Parts(NamedTuple):
    """What such matrices have that is not zero, in the order of `Blocks`."""

    blocks: Floats  # (R, groups, most, most)
    across: Floats  # (R, groups, most, shared)
    corner: Floats  # (R, shared, shared)


class Factored(NamedTuple):
    """R covariance matrices, each of which is a matrix of blocks plus left @ right'."""

    group: Ints  # (size,), each parameter's block, or -1
    slot: Ints  # (size,), its row there
    blocks: Floats  # (R, groups, most, most)
    left: Floats  # (R, size, rank)
    right: Floats

    def map(self, change: Callable[[Floats], Floats]) -> "Factored":
        return Factored(self.group, self.slot, *map(change, (self.blocks, self.left, self.right)))


Covariances = Floats | Factored


def among(covariance: Covariances, used: Ints | list[int] | None = None) -> Floats:
    """Return the full matrices of the parameters `used`, or of all."""
    if not isinstance(covariance, Factored):
        return covariance if used is None else covariance.take(used, axis=1).take(used, axis=2)
    places = np.arange(len(covariance.group)) if used is None else np.array(used, np.int64)
    group, slot = covariance.group[places], covariance.slot[places]
    out = covariance.left.take(places, axis=1) @ covariance.right.take(places, axis=1).mT
    row, column = np.nonzero((group[:, None] == group) & (group >= 0))
    out[:, row, column] += covariance.blocks[:, group[row], slot[row], slot[column]]
    return out


def variances_of(covariance: Covariances) -> Floats:
    if not isinstance(covariance, Factored):
        return diagonal(covariance)
    group, slot, blocks, left, right = covariance
    return (left * right).sum(axis=2) + np.where(group >= 0, blocks[:, group, slot, slot], 0.0)


class Blocks(NamedTuple):
    own: Ints  # (groups, most), the places of each group's own parameters, and then -1
    shared: Ints
    size: int

    @classmethod
    def of(cls, places: Sequence[Ints], size: int, least: int | None = None) -> "Blocks | None":
        """Return the blocks of groups that each have some `places`, if they are of any use.

        That takes a `least` number of parameters: by default, as many as make matrices costly.
        """
        if size < (MANY_PARAMETERS if least is None else least) or len(places) < 2:
            return None
        users = np.bincount(np.concatenate(list(places)), minlength=size)
        apart = [each[users[each] == 1] for each in places]
        own = np.full((len(apart), max(map(len, apart))), -1)
        for row, each in zip(own, apart, strict=True):
            row[: len(each)] = each
        shared = np.flatnonzero(users != 1)
        return cls(own, shared, size) if 3 * (own.shape[1] + len(shared)) < size else None

    @property
    def order(self) -> Ints:
        """The place of each row of the arrow. A row of -1 only fills up its block."""
        return np.concatenate([self.own.ravel(), self.shared])

    @property
    def arrow(self) -> Arrow:
        return Arrow.of(len(self.own), self.own.shape[1], len(self.shared))

    def parts(self, matrices: Floats, fits: Ints | None = None) -> Parts:
        f = (np.arange(len(matrices)) if fits is None else fits)[:, None, None, None]
        own, shared = self.own[:, :, None], self.shared
        real = own >= 0
        parts = (
            np.where(real & real.mT, matrices[f, own, own.mT], 0.0),
            np.where(real, matrices[f, own, shared], 0.0),
            matrices[f[..., 0], shared[:, None], shared],
        )
        return Parts(*map(np.ascontiguousarray, parts))  # for the same sums in any batch

    def summed(self, places: Sequence[Ints], matrices: Sequence[Floats]) -> Parts:
        """Return the sum of each group's matrices over its `places`, as far as these go."""
        groups, most = self.own.shape
        width = most + len(self.shared)
        column = np.empty(self.size, np.int64)
        column[self.own[self.own >= 0]] = np.nonzero(self.own >= 0)[1]
        column[self.shared] = np.arange(most, width)
        out = np.zeros((len(matrices[0]), groups, width, width))
        for g, (own, matrix) in enumerate(zip(places, matrices, strict=True)):
            kept = np.flatnonzero(own < self.size)
            to = column[own[kept]]
            out[:, g, to[:, None], to] = matrix[:, kept[:, None], kept]
        blocks, across = out[..., :most, :most].copy(), out[..., :most, most:].copy()
        return Parts(blocks, across, out[..., most:, most:].copy().sum(axis=1))

    def as_arrow(self, parts: Parts) -> Floats:
        """Return matrices in the arrow's layout, with a diagonal of 1 in the filling."""
        (groups, most), count = self.own.shape, len(parts.corner)
        blocks = parts.blocks + (self.own < 0)[:, None] * np.eye(most)
        rows = np.concatenate([blocks, parts.across], axis=3)
        border = np.pad(parts.corner, [(0, 0), (0, 0), (most, 0)])
        return np.hstack([rows.reshape(count, groups * most, rows.shape[3]), border])

    def from_arrow(self, stored: Floats) -> Parts:
        most, rows = self.own.shape[1], self.own.size
        own = stored[:, :rows].reshape(len(stored), *self.own.shape, stored.shape[2])
        parts = own[..., :most], own[..., most:], stored[:, rows:, most:]
        return Parts(*map(np.ascontiguousarray, parts))

    def completed(self, bread: Parts) -> Factored:
        """Return the inverses of such matrices, from their parts."""
        return self._inverse_from(*self._conditioned(bread))

    def inverse(self, hessians: Floats) -> Floats:
        """Invert semidefinite matrices, as `batched.inverse` does."""
        return among(self._inverse_from(*self._eliminated(self.parts(hessians))))

    def relative_trace(self, information: Parts, meat: Parts) -> Floats:
        """Return each tr(I^-1 B), for two such matrices."""
        given, slopes, corner = self._eliminated(information)
        inside, _, middle = self._projected(meat, slopes)
        return totals(given * inside) + totals(corner * middle)

    def trace(self, first: Parts, meat: Parts) -> Floats:
        """Return the trace of each product of a symmetric matrix with such a one."""
        pairs = zip(first, meat, strict=True)
        blocks, across, corner = (totals(left * right) for left, right in pairs)
        return blocks + 2 * across + corner

    def sandwich(self, bread: Parts, meat: Parts) -> Factored:
        """Return bread @ meat @ bread, where the bread is the inverse of such a matrix."""
        given, slopes, corner = self._conditioned(bread)
        inside, pulled, middle = self._projected(meat, slopes)
        regression = self._rows(slopes, 1.0)
        half = (self._rows(given @ pulled, 0.0) + regression @ corner @ middle / 2) @ corner
        sides = np.dstack([half, regression]), np.dstack([regression, half])
        return self._factored(given @ inside @ given, *sides)

    def _conditioned(self, bread: Parts) -> tuple[Floats, Floats, Floats]:
        """Return what `_eliminated` does, from the parts of the inverses."""
        blocks, across, corner = bread
        slopes = across @ inverse(np.nan_to_num(corner))[:, None]
        return blocks - slopes @ across.mT, slopes, corner

    def _eliminated(self, hessians: Parts) -> tuple[Floats, Floats, Floats]:
        """Return the blocks' inverses, the blocks' rows of U, and K."""
        blocks, across, corner = hessians
        given = inverse(blocks)
        slopes = -given @ across
        return given, slopes, inverse(corner + (across.mT @ slopes).sum(axis=1))

    def _projected(self, meat: Parts, slopes: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the blocks of B, the blocks' rows of B U, and U'B U."""
        inside, outside, centre = meat
        pulled = inside @ slopes + outside
        return inside, pulled, centre + (slopes.mT @ pulled + outside.mT @ slopes).sum(axis=1)

    def _rows(self, by_block: Floats, shared: float) -> Floats:
        """Return (R, size, shared) from the blocks' rows. The others are `shared` times I."""
        out = np.empty((len(by_block), self.size, len(self.shared)))
        out[:, self.own[self.own >= 0]] = by_block[:, self.own >= 0]
        out[:, self.shared] = shared * np.eye(len(self.shared))
        return out

    def _inverse_from(self, given: Floats, slopes: Floats, corner: Floats) -> Factored:
        regression = self._rows(slopes, 1.0)
        return self._factored(given, regression @ corner, regression)

    def _factored(self, blocks: Floats, left: Floats, right: Floats) -> Factored:
        group, slot = places = np.full((2, self.size), -1)
        places[:, self.own[self.own >= 0]] = np.nonzero(self.own >= 0)
        return Factored(group, slot, blocks, left, right)
