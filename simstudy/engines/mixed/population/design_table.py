"""The design table, from which every population draws, and units that are stated by their sizes.

`Units.draw` gives the table its rows and their units, and any predictors that come with them. The
other predictors are then drawn on it, and the outcome last.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from simstudy.core import Floats, InputError, Ints, Streams
from simstudy.engines.mixed.settings import ROW, PopulationSettings
from simstudy.numerics.compiled import kernel
from simstudy.sampling.sizes import MAX_VALUES, UniformSizes, are_drawn, check_sizes, members
from simstudy.sampling.ziggurat import add_normal, uniform

Key = frozenset[str]  # the levels whose units two rows share
MAX_CROSSED = 6


@dataclass(frozen=True, eq=False)
class Level:
    """The units of one level, numbered through all the data sets of a batch."""

    counts: Ints  # (R,)
    sizes: Ints  # how many of them each unit above holds: a parent, a cell or a whole data set
    units: Any  # `of_rows`, unless `ends` give them
    ends: Ints | None = None  # the row after each unit's last, if units are known to be in order

    @cached_property
    def of_rows(self) -> Any:
        """Each row's unit; for the rows themselves, a slice of all."""
        return self.units if self.ends is None else owners(np.diff(self.ends, prepend=0))

    def normal(self, streams: Streams) -> Floats:
        """Draw a standard normal number for each unit."""
        out = np.empty(self.counts.sum())
        add_normal(streams, self.counts, out, centre=0.0)
        return out

    def spread(self, values: Floats, out: Floats) -> None:
        """Give each row the value of its unit."""
        if isinstance(self.units, slice):
            out[:] = values
        else:
            values.take(self.of_rows, out=out, mode="clip")  # any other mode fills a copy first

    def uniform(self, streams: Streams) -> Floats:
        return uniform(streams, self.counts)


@kernel
def positions(sizes: Ints) -> Ints:
    """Count from 0 within each of some consecutive groups."""
    out = np.empty(sizes.sum(), np.int64)
    start = 0
    for size in sizes:
        for k in range(size):
            out[np.uint64(start + k)] = k
        start += size
    return out


@kernel
def _number_units(of_rows: Ints, counts: Ints, rows: Ints, out: Floats) -> None:
    start = 0
    before = -1
    for r in range(len(rows)):
        for t in range(np.uint64(start), np.uint64(start + rows[r])):
            out[t] = of_rows[t] - before
        start += rows[r]
        before += counts[r]


def owners(sizes: Ints) -> Ints:
    """Return the group of each member of some consecutive groups."""
    return np.repeat(np.arange(len(sizes)), sizes)


class DesignTable(dict[str, Level]):
    """The rows of a batch: their units by level, the rows last, and the predictors set so far."""

    def __init__(self, levels: Mapping[str, Level]) -> None:
        super().__init__(levels)
        self.predictors: dict[str, Floats] = {}  # one value for each row

    def number_units(self, name: str, out: Floats, are_alike: bool) -> None:
        """Write each row's unit, counted from 1 in its data set."""
        level, rows = self[name], self[ROW].counts
        if are_alike:
            if level.ends is not None:
                level = replace(level, ends=level.ends[: level.counts[0]])  # the first data set's
            out.reshape(-1, rows[0])[:] = level.of_rows[: rows[0]] + 1.0
        else:
            _number_units(level.of_rows, level.counts, rows, out)

    def combined(self, names: Iterable[str]) -> Level:
        """Return the combinations of some levels' units that occur."""
        first, *rest = (self[name] for name in sorted(names))
        for other in rest:
            pairs = np.multiply(first.of_rows, other.counts.sum()) + other.of_rows
            _, rows, units = np.unique(pairs, return_index=True, return_inverse=True)
            counts = np.bincount(np.searchsorted(self[ROW].counts.cumsum(), rows, "right"))
            first = Level(counts, counts, units)
        return first


def check_rows(rows: float, columns: int) -> None:
    if rows * columns > MAX_VALUES:
        raise InputError(
            f"a data set of {rows:,.0f} rows is over the limit of {MAX_VALUES:,} values. "
            "Use fewer units."
        )


class Units:
    """A population's levels, how they nest, and their sizes."""

    rows: float  # in a typical data set
    linked: float  # roughly, the pairs of units that those of the largest grouping link
    is_fixed: bool  # whether all data sets have the same rows in the same units
    per_cell = 0  # the rows in each cell of a complete and even crossing
    most_in_cell = 0  # the rows in a crossing's fullest cell
    carried: frozenset[str] = frozenset()  # the predictors that come with the units

    def __init__(self, settings: PopulationSettings) -> None:
        self.sizes, self.crossed = dict(settings.units), bool(settings.crossed)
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
        if settings.filled != 1 and not self.crossed:
            raise InputError("'filled' is a setting of crossed units. Remove it.")
        for name, size in self.sizes.items():
            if isinstance(size, UniformSizes):
                check_sizes(f"units.{name}", size, 0)
        # For each level, those that it is nested in, from the top down.
        self.above = {
            name: [] if self.crossed and name != ROW else self.names[:k]
            for k, name in enumerate(self.sizes)
        }
        self._last: dict[str, Level] = {}  # the levels of a batch, if the next has the same
        self.width = len(self.sizes) + len(settings.predictors)
        self._arrange(settings)
        check_rows(self.rows, self.width)

    def _arrange(self, settings: PopulationSettings) -> None:
        if self.crossed:
            self._cross(settings.filled)
        else:
            self._nest()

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
        self.used = min(round(self.cells * filled), self.totals[-1])
        if self.used < (most := max(self.totals[:-1])):
            raise InputError(
                f"filled = {filled:g} leaves {self.used} cells, too few to give each of {most} "
                f"units a row. Use {most}/{self.cells} or more."
            )
        self.linked = (sum(self.totals[:-1]) - max(self.totals[:-1])) ** 2.0
        self.is_fixed = self.used == self.cells and self.rows % self.cells == 0
        self.most_in_cell = math.ceil(self.rows / self.used)
        self.per_cell = self.totals[-1] // self.cells * self.is_fixed

    def _nest(self) -> None:
        self.rows, self.is_fixed = 1.0, not any(map(are_drawn, self.sizes.values()))
        counts = [1.0]
        for size in self.sizes.values():
            parents = 10_000 if are_drawn(size) else round(min(self.rows, 1e6))
            self.rows *= float(members(size, parents, np.random.default_rng(0)).mean())
            counts.append(self.rows)
        self.linked = counts[-3] ** 2 / counts[1] if self.names else 0.0

    def key(self, names: Iterable[str]) -> Key:
        """Return these levels, and those that they are nested in. A predictor is in none."""
        return frozenset(level for name in names for level in (name, *self.above.get(name, ())))

    def shared_sets(self) -> list[Key]:
        """Return each set of levels that two rows can share, subsets first."""
        counts = range(len(self.names) + 1 if self.crossed else 2)
        keys = (self.key(names) for n in counts for names in combinations(self.names, n))
        return [*sorted(dict.fromkeys(keys), key=len), self.key([ROW])]

    def level(self, table: DesignTable, key: Key) -> Level:
        """Return the units whose rows share all of `key`."""
        return table.combined(key.difference(*(self.above.get(name, ()) for name in key)))

    def draw(self, streams: Streams) -> DesignTable:
        if self.is_fixed and self._last and len(self._last[ROW].counts) == len(streams):
            return DesignTable(self._last)
        table = self._draw_crossed(streams) if self.crossed else self._draw_nested(streams)
        self._last = dict(table) if self.is_fixed else {}
        return table

    def _draw_nested(self, streams: Streams) -> DesignTable:
        sizes, counts = {}, np.ones(len(streams), np.int64)
        for name, size in self.sizes.items():
            if self.is_fixed:
                sizes[name] = np.tile(members(size, int(counts[0])), len(streams))
            else:
                drawn = [members(size, int(n), s) for n, s in zip(counts, streams, strict=True)]
                sizes[name] = np.concatenate(drawn).astype(np.int64)
            counts = np.add.reduceat(sizes[name], counts.cumsum() - counts)
        return self.nested(sizes, len(streams))

    def nested(self, by_level: Mapping[str, Ints], sets: int) -> DesignTable:
        """Return the table in which each parent holds that many units."""
        levels, counts = {}, np.ones(sets, np.int64)
        for name, sizes in by_level.items():
            counts = np.add.reduceat(sizes, counts.cumsum() - counts)
            levels[name] = Level(counts, sizes, slice(None))
        rows = levels[ROW].sizes  # of each unit, from the lowest level up
        for name in self.names[::-1]:
            sizes = levels[name].sizes
            levels[name] = replace(levels[name], units=None, ends=rows.cumsum())
            rows = np.add.reduceat(rows, sizes.cumsum() - sizes)
        return DesignTable(levels)

    def _cover(self, streams: Streams, chosen: Ints) -> Ints:
        """Put in place of some chosen cells (R, used) a set of cells that holds every unit."""
        totals = self.totals[:-1]
        most = max(totals)
        chances = uniform(streams, np.full(len(streams), sum(totals))).reshape(len(streams), -1)
        orders = [own.argsort() for own in np.split(chances, np.cumsum(totals)[:-1], axis=1)]
        places = [order[:, np.arange(most) % order.shape[1]] for order in orders]
        cover, largest = np.ravel_multi_index(places, totals), totals.index(most)
        by_unit = np.take_along_axis(cover, places[largest].argsort(), 1)
        twice = np.take_along_axis(by_unit, np.unravel_index(chosen, totals)[largest], 1) == chosen
        others = twice.argsort(kind="stable")[:, : self.used - most]
        return np.hstack([cover, np.take_along_axis(chosen, others, 1)])

    def _draw_crossed(self, streams: Streams) -> DesignTable:
        count, (each, spare) = len(streams), divmod(self.totals[-1], self.used)
        cells = np.tile(np.arange(self.used), (count, 1))
        sizes = np.full(cells.shape, each)
        if not self.is_fixed:
            chosen = np.array([s.choice(self.cells, self.used, replace=False) for s in streams])
            if self.used < self.cells:
                chosen = self._cover(streams, chosen)
            order = chosen.argsort()
            cells, sizes = np.take_along_axis(chosen, order, 1), each + (order < spare)
        table, places = DesignTable({}), np.unravel_index(cells, self.totals[:-1])
        for name, total, place in zip(self.names, self.totals, places, strict=False):
            units = np.repeat((place + total * np.arange(count)[:, None]).ravel(), sizes.ravel())
            table[name] = Level(np.full(count, total), np.full(count, total), units)
        table[ROW] = Level(np.full(count, self.totals[-1]), sizes.ravel(), slice(None))
        return table
