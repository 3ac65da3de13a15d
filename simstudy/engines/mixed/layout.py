"""The units of a population, nested or crossed, and which of them each row belongs to."""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from simstudy.core import Floats, InputError, Ints
from simstudy.engines.mixed.settings import ROW, PopulationSettings
from simstudy.sampling.sizes import MAX_VALUES, UniformSizes, are_drawn, check_sizes, members
from simstudy.sampling.ziggurat import standard_normal

Streams = Sequence[np.random.Generator]
Key = frozenset[str]  # the levels whose units two rows share
MAX_CROSSED = 6


class Level(NamedTuple):
    """The units of one level, numbered through all the data sets of a batch."""

    counts: Ints  # (R,)
    sizes: Ints  # how many of them each unit above holds: a parent, a cell or a whole data set
    of_rows: Any  # each row's unit; for the rows themselves, a slice of all

    def normal(self, streams: Streams) -> Floats:
        """Draw a standard normal number for each unit."""
        pairs = zip(streams, self.counts.tolist(), strict=True)
        return np.concatenate([standard_normal(stream, (count,)) for stream, count in pairs])

    def uniform(self, streams: Streams) -> Floats:
        return np.concatenate([s.random(n) for s, n in zip(streams, self.counts, strict=True)])


def positions(sizes: Ints) -> Ints:
    """Count from 0 within each of some consecutive groups."""
    return np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)


class Layout(dict[str, Level]):
    """The levels of a batch, the rows last."""

    def combined(self, names: Iterable[str]) -> Level:
        """Return the combinations of some levels' units that occur."""
        first, *rest = (self[name] for name in sorted(names))
        for other in rest:
            pairs = np.multiply(first.of_rows, other.counts.sum()) + other.of_rows
            _, rows, units = np.unique(pairs, return_index=True, return_inverse=True)
            counts = np.bincount(np.searchsorted(self[ROW].counts.cumsum(), rows, "right"))
            first = Level(counts, counts, units)
        return first


class Units:
    """The sizes of a population's levels."""

    linked: float  # roughly, the pairs of units that those of the largest grouping link

    def __init__(self, settings: PopulationSettings) -> None:
        self.sizes, self.crossed = dict(settings.units), settings.crossed
        *self.names, last = (name for name, _ in settings.units)
        if last != ROW or len(self.sizes) < len(settings.units):
            raise InputError(
                f"units must name each level once, from the top down, and end with '{ROW}', which "
                f"stands for the observations, as in {{ org = 10, team = 5, {ROW} = 8 }}."
            )
        self.totals = [size for size in self.sizes.values() if isinstance(size, int)]
        for name in self.names if self.crossed else self.names[:1]:
            if not isinstance(size := self.sizes[name], int) or size < 2:
                raise InputError(f"units.{name} must be a whole number, 2 or more.")
        if self.crossed:
            self._cross(settings.filled)
        elif settings.filled != 1:
            raise InputError("'filled' is a setting of crossed units. Remove it.")
        else:
            self._nest()
        if self.rows * (len(self.sizes) + len(settings.predictors)) > MAX_VALUES:
            raise InputError(
                f"a data set of {self.rows:,.0f} rows is over the limit of {MAX_VALUES:,} values. "
                "Use fewer units."
            )

    def _cross(self, filled: float) -> None:
        if not 2 <= len(self.names) <= MAX_CROSSED or len(self.totals) < len(self.sizes):
            raise InputError(
                f"crossed units need from 2 to {MAX_CROSSED} groupings, and then the total number "
                f"of rows, as in {{ team = 20, dept = 10, {ROW} = 200 }}."
            )
        self.cells, self.rows = math.prod(self.totals[:-1]), float(self.totals[-1])
        if self.rows <= max(self.totals[:-1]):
            raise InputError(
                f"with crossed units, {ROW} = {self.rows:.0f} is the total number of rows. Use "
                "more rows than any grouping has units."
            )
        if self.cells > 1e18:
            raise InputError("the units cross in over 1e18 cells. Use fewer.")
        self.used = min(max(round(self.cells * filled), 2), self.totals[-1])
        self.linked = (sum(self.totals[:-1]) - max(self.totals[:-1])) ** 2.0
        self.is_fixed = self.used == self.cells and self.rows % self.cells == 0

    def _nest(self) -> None:
        self.rows, self.is_fixed = 1.0, not any(map(are_drawn, self.sizes.values()))
        counts = [1.0]
        for name, size in self.sizes.items():
            if isinstance(size, UniformSizes):
                check_sizes(f"units.{name}", size, 0)
            parents = 10_000 if are_drawn(size) else round(min(self.rows, 1e6))
            self.rows *= float(members(size, parents, np.random.default_rng(0)).mean())
            counts.append(self.rows)
        self.linked = counts[-3] ** 2 / counts[1]

    def key(self, names: Iterable[str]) -> Key:
        """Return these levels, and those that they are nested in."""
        order, given = list(self.sizes), frozenset(names)
        if self.crossed and ROW not in given:
            return given
        return frozenset(order[: max(map(order.index, given), default=-1) + 1])

    def shared_sets(self) -> list[Key]:
        """Return each set of levels that two rows can share, subsets first."""
        if not self.crossed:
            return [frozenset(list(self.sizes)[:n]) for n in range(len(self.sizes) + 1)]
        sizes = range(len(self.names) + 1)
        return [
            *(frozenset(s) for n in sizes for s in combinations(self.names, n)),
            self.key([ROW]),
        ]

    def level(self, layout: Layout, key: Key) -> Level:
        """Return the units whose rows share all of `key`."""
        if self.crossed and ROW not in key:
            return layout.combined(key)
        return layout[list(self.sizes)[len(key) - 1]]

    def draw(self, streams: Streams) -> Layout:
        return self._draw_crossed(streams) if self.crossed else self._draw_nested(streams)

    def _draw_nested(self, streams: Streams) -> Layout:
        levels, counts = {}, np.ones(len(streams), np.int64)
        for name, size in self.sizes.items():
            if self.is_fixed:
                sizes = np.tile(members(size, int(counts[0])), len(streams))
            else:
                drawn = [members(size, int(n), s) for n, s in zip(counts, streams, strict=True)]
                sizes = np.concatenate(drawn).astype(np.int64)
            counts = np.add.reduceat(sizes, counts.cumsum() - counts)
            levels[name] = Level(counts, sizes, slice(None))
        rows = levels[ROW].sizes  # of each unit, from the lowest level up
        for name in self.names[::-1]:
            sizes = levels[name].sizes
            levels[name] = levels[name]._replace(of_rows=np.repeat(np.arange(len(rows)), rows))
            rows = np.add.reduceat(rows, sizes.cumsum() - sizes)
        return Layout(levels)

    def _draw_crossed(self, streams: Streams) -> Layout:
        count, (each, spare) = len(streams), divmod(self.totals[-1], self.used)
        cells = np.tile(np.arange(self.used), (count, 1))
        sizes = np.full(cells.shape, each)
        for r, stream in enumerate(() if self.is_fixed else streams):
            chosen = stream.choice(self.cells, self.used, replace=False)
            order = chosen.argsort()
            cells[r], sizes[r] = chosen[order], each + (order < spare)
        layout, places = Layout(), np.unravel_index(cells, self.totals[:-1])
        for name, total, place in zip(self.names, self.totals, places, strict=False):
            units = np.repeat((place + total * np.arange(count)[:, None]).ravel(), sizes.ravel())
            layout[name] = Level(np.full(count, total), np.full(count, total), units)
        layout[ROW] = Level(np.full(count, self.totals[-1]), sizes.ravel(), slice(None))
        return layout
