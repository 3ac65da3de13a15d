"""Full matrices over parameters of many groups, which meet only in a few shared ones.

Such a Hessian is an arrow (see `arrow`) with its rows in any order. Its inverse is a matrix of
blocks plus U K U', where K is the shared parameters' covariance and U the regression on them. So
nothing here takes more than a few passes over a matrix.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.numerics.linalg.arrow import Arrow
from simstudy.numerics.linalg.batched import inverse

MANY_PARAMETERS = 200  # with fewer, full matrices cost next to nothing


class Parts(NamedTuple):
    """What such matrices have that is not zero, in the order of `Blocks`."""

    blocks: Floats  # (R, groups, most, most)
    across: Floats  # (R, groups, most, shared)
    corner: Floats  # (R, shared, shared)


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

    def parts(self, matrices: Floats) -> Parts:
        own, shared = self.own[:, :, None], self.shared
        real = own >= 0
        parts = (
            np.where(real & real.mT, matrices[:, own, own.mT], 0.0),
            np.where(real, matrices[:, own, shared], 0.0),
            matrices[:, shared[:, None], shared],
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

    def as_arrow(self, hessians: Floats, fits: Ints) -> Floats:
        """Return some matrices in the arrow's layout, with the curvature 1 in the filling."""
        rows, arrow = self.order, self.arrow
        columns = rows[arrow.columns]
        real = (rows[:, None] >= 0) & (columns >= 0) & (arrow.copies > 0)
        filling = arrow.diagonal[:, None] == np.arange(columns.shape[1])
        return np.where(real, hessians[fits[:, None, None], rows[:, None], columns], filling)

    def from_arrow(self, stored: Floats, out: Floats) -> Floats:
        """Write whole inverses to `out`, from their entries in the arrow's layout."""
        most, rows = self.own.shape[1], self.own.size
        blocks = stored[:, :rows].reshape(len(stored), *self.own.shape, stored.shape[2])
        across, corner = blocks[..., most:], stored[:, rows:, most:]
        slopes = across @ inverse(np.nan_to_num(corner))[:, None]
        self._inverse_from(blocks[..., :most] - slopes @ across.mT, slopes, corner, out)
        out[np.isnan(stored).any(axis=(1, 2))] = np.nan
        return out

    def inverse(self, hessians: Floats) -> Floats:
        """Invert semidefinite matrices, as `batched.inverse` does."""
        return self._inverse_from(*self._eliminated(self.parts(hessians)), np.empty(hessians.shape))

    def relative_trace(self, information: Parts, meat: Parts) -> Floats:
        """Return each tr(I^-1 B), for two such matrices."""
        given, slopes, corner = self._eliminated(information)
        inside, _, middle = self._projected(meat, slopes)
        return _totals(given * inside) + _totals(corner * middle)

    def trace(self, first: Floats, meat: Parts) -> Floats:
        """Return the trace of each product of any symmetric matrix with such a one."""
        pairs = zip(self.parts(first), meat, strict=True)
        blocks, across, corner = (_totals(left * right) for left, right in pairs)
        return blocks + 2 * across + corner

    def sandwich(self, bread: Floats, meat: Parts) -> Floats:
        """Return bread @ meat @ bread, where the bread is the inverse of such a matrix."""
        blocks, across, corner = self.parts(bread)
        slopes = across @ inverse(corner)[:, None]
        given = blocks - slopes @ across.mT
        inside, pulled, middle = self._projected(meat, slopes)
        regression = self._rows(slopes, 1.0)
        half = (self._rows(given @ pulled, 0.0) + regression @ corner @ middle / 2) @ corner
        out = np.concatenate([half, regression], 2) @ np.concatenate([regression, half], 2).mT
        return self._with_blocks(out, given @ inside @ given)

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

    def _inverse_from(self, given: Floats, slopes: Floats, corner: Floats, out: Floats) -> Floats:
        regression = self._rows(slopes, 1.0)
        return self._with_blocks(np.matmul(regression @ corner, regression.mT, out), given)

    def _with_blocks(self, out: Floats, blocks: Floats) -> Floats:
        group, row, column = np.nonzero((self.own[:, :, None] >= 0) & (self.own[:, None] >= 0))
        out[:, self.own[group, row], self.own[group, column]] += blocks[:, group, row, column]
        return out


def _totals(arrays: Floats) -> Floats:
    return arrays.reshape(len(arrays), math.prod(arrays.shape[1:])).sum(axis=1)
