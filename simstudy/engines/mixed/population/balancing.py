"""Share out the arms of the balanced treatments: in each parent, and against each other.

A treatment has a cycle of arms, any run of which holds them nearly in their shares. The units
queue by the arms that they already have, and otherwise at random, and take the cycle's arms in
turn from a random start. So each stratum and each parent, being a run, is balanced.
"""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import cache, cached_property, reduce

import numpy as np

from simstudy.core import Floats, InputError, Ints, Streams
from simstudy.engines.mixed.population.design_table import (
    DesignTable,
    Key,
    Level,
    Units,
    owners,
    positions,
)
from simstudy.engines.mixed.population.predictors import Assigned, Source
from simstudy.engines.mixed.settings import ROW, PopulationSettings
from simstudy.numerics.compiled import kernel
from simstudy.sampling.ziggurat import uniform

LONGEST_CYCLE = 10_000
MOST_COMBINATIONS = 2048
MOST_ENUMERATED = 4_000_000  # numbers, for the exact moments
SWEEPS = 3


def cycle_of(shares: Floats) -> Ints:
    """Return arms in an order that spaces each one evenly, as often as gives its share."""
    exact = [Fraction(share).limit_denominator(LONGEST_CYCLE) for share in shares.tolist()]
    length = min(math.lcm(*(share.denominator for share in exact)), LONGEST_CYCLE)
    counts = np.diff(np.rint(length * shares.cumsum()).astype(np.int64), prepend=0)
    arms = owners(counts)
    phases = (arms + 0.5) / len(shares)
    return arms[np.argsort((positions(counts) + phases) / counts[arms], kind="stable")]


def _ranks(groups: Ints, priority: Ints) -> Ints:
    """Return each unit's place in the order of the groups, and within one of the priorities."""
    ranks = np.empty(len(groups), np.int64)
    ranks[np.argsort(groups << 28 | priority, kind="stable")] = np.arange(len(groups))
    return ranks


def _entries(sizes: Ints, counts: Ints, period: int) -> Ints:
    """Return where in the cycle each parent in a queue starts: where the one before it stopped.

    After whole cycles a place is skipped, if the parents would otherwise never start at some.
    """

    def before(values: Ints) -> Ints:
        sums = values.cumsum() - values
        return sums - np.repeat(sums[counts.cumsum() - counts], counts)

    dealt = before(sizes)
    return dealt + before(1 * (((dealt + sizes) % period == 0) & (np.gcd(sizes, period) > 1)))


@kernel
def minimise_imbalance(groups: Ints, order: Ints, shares: Floats, favoured: Ints) -> Ints:
    """Give each row the arm that its groups (G, N) lack most, and revise that a few times."""
    excess, arms = np.zeros((groups.max() + 1, len(shares))), np.full(len(order), -1)
    for _ in range(SWEEPS):
        for row in order:
            best = 0
            least = np.inf
            old = arms[row]
            for turn in range(len(shares)):
                arm, cost = (favoured[row] + turn) % len(shares), 0.0
                for g in range(len(groups)):
                    cost += excess[groups[g, row], arm] - (shares[arm] if old < 0 else arm == old)
                if cost < least - 1e-6 and shares[arm] > 0:
                    best, least = arm, cost
            for g in range(len(groups)):
                for arm in range(len(shares)):
                    lost = shares[arm] if old < 0 else 1.0 * (arm == old)
                    excess[groups[g, row], arm] += (arm == best) - lost
            arms[row] = best
    return arms


class Dealer:
    """Deals treatments to one table. `shuffle` gives a level's units their random priorities."""

    def __init__(self, units: Units, table: DesignTable, shuffle: Callable[[Level], Ints]) -> None:
        self.units, self.table = units, table
        self.priority = cache(lambda name: shuffle(table[name]))
        self.strata = {name: np.zeros(own.counts.sum(), np.int64) for name, own in table.items()}
        self.dealt: set[str] = set()  # the levels that have a treatment

    def deal(self, factor: Assigned, cycle: Ints, starts: Ints) -> Ints:
        """Return the arm of each unit. `starts` has a place in the cycle for each data set."""
        name, level = factor.level, self.table[factor.level]
        if self.units.crossed and name == ROW and not self.units.per_cell:
            arms = self._uneven(factor.shares)
        else:
            turns = self._turns(name) + np.repeat(starts, level.counts)
            if self.units.crossed and name == ROW:
                turns += self._latin_square(len(cycle))
            elif not self._suffices(name, len(cycle)):
                turns += np.repeat(self._parents_entries(name, len(cycle)), level.sizes)
            arms = cycle[turns % len(cycle)]
        self.strata[name] = self.strata[name] * len(factor.shares) + arms
        self.dealt.add(name)
        return arms

    def _suffices(self, name: str, period: int) -> bool:
        """Say whether balance in each parent is all the balance that there can be."""
        size = self.units.sizes[name]
        whole = isinstance(size, int) and size % period == 0 and not self.units.crossed
        return not self.units.above[name] or (whole and name not in self.dealt)

    def _turns(self, name: str) -> Ints:
        """Return each unit's place in its parent's queue."""
        sizes, strata = self.table[name].sizes, self.strata[name]
        ranks = _ranks(owners(sizes) * (strata.max() + 1) + strata, self.priority(name))
        return ranks - np.repeat(sizes.cumsum() - sizes, sizes)

    def _lineage(self, name: str) -> list[Ints]:
        """Return the arms and then the priorities of each unit and those above, from the top."""
        arms, priorities = list[Ints](), list[Ints]()
        units = np.arange(len(self.strata[name]))
        for level in [name, *self._chain(name)]:
            arms.insert(0, self.strata[level][units])
            priorities.insert(0, self.priority(level)[units])
            units = owners(self.table[level].sizes)[units]
        return [*arms, *priorities]

    def _chain(self, name: str) -> list[str]:
        above = self.units.above[name]
        return [above[-1], *self._chain(above[-1])] if above else []

    def _queued(self, name: str, sizes: Ints, patterns: Ints, period: int) -> Ints:
        """Return the entries of a level's units, which hold these numbers of units to be dealt."""
        counts, keys = self.table[name].counts, self._lineage(name)
        keys.insert(len(keys) // 2, patterns)
        order, entries = np.lexsort([*keys[::-1], owners(counts)]), np.empty_like(sizes)
        entries[order] = _entries(sizes[order], counts, period)
        return entries

    def _parents_entries(self, name: str, period: int) -> Ints:
        sizes = self.table[name].sizes
        patterns = np.add.reduceat((self.strata[name] + 1) ** 3, sizes.cumsum() - sizes)
        return self._queued(self.units.above[name][-1], sizes, patterns, period)

    def _latin_square(self, period: int) -> Ints:
        """Return each row's entry: the sum of those of its units, which become strata of theirs."""
        names, total = self.units.names, np.zeros(len(self.strata[ROW]), np.int64)
        for name in (n for n in names if not any(n in self.units.above[m] for m in names)):
            strata = self.strata[name]
            sizes = np.full(len(strata), self.units.per_cell)
            entries = self._queued(name, sizes, strata, period) % period
            self.strata[name] = np.unique(strata * period + entries, return_inverse=True)[1]
            total += entries[self.table[name].of_rows]
        return total

    def _uneven(self, shares: Floats) -> Ints:
        """Balance the rows of a crossing with empty or unequal cells, which has no Latin square."""
        table, strata = self.table, self.strata[ROW]
        sets = owners(table[ROW].counts)
        groups = [sets, *(table[name].of_rows for name in self.units.names)]
        if self.units.most_in_cell > 1:
            groups.append(owners(table[ROW].sizes))
        for name in self.units.names:
            strata = strata * (self.strata[name].max() + 1) + self.strata[name][table[name].of_rows]
        if strata.any():
            groups += [group * (strata.max() + 1) + strata for group in groups]
        ends = np.cumsum([0, *(group.max() + 1 for group in groups[:-1])])
        order = np.argsort(sets << 28 | self.priority(ROW), kind="stable")
        return minimise_imbalance(
            np.array(groups) + ends[:, None], order, shares, self.priority(ROW)
        )


class Balancing:
    """A population's balanced treatments, from the top level down."""

    def __init__(self, units: Units, sources: Mapping[str, Source]) -> None:
        self.units = units
        self.factors = {
            name: source
            for level in units.sizes
            for name, source in sources.items()
            if isinstance(source, Assigned) and source.balanced and source.level == level
        }
        if math.prod(len(f.shares) for f in self.factors.values()) > MOST_COMBINATIONS:
            raise InputError(
                f"the balanced treatments have over {MOST_COMBINATIONS:,} combinations of arms. "
                'Make some "randomised".'
            )
        self.cycles = [cycle_of(factor.shares) for factor in self.factors.values()]
        self.levels = units.key(factor.level for factor in self.factors.values())

    def draw(self, table: DesignTable, streams: Streams) -> None:
        """Add the treatments to a table."""
        if not self.factors:
            return
        chances = uniform(streams, np.full(len(streams), len(self.cycles))).reshape(
            len(streams), -1
        )
        starts = (chances * list(map(len, self.cycles))).astype(np.int64)
        dealer = Dealer(
            self.units, table, lambda own: (own.uniform(streams) * 2**28).astype(np.int64)
        )
        for (name, factor), cycle, start in zip(
            self.factors.items(), self.cycles, starts.T, strict=True
        ):
            arms = dealer.deal(factor, cycle, start)
            table.predictors[name] = factor.values[arms][table[factor.level].of_rows]

    @cached_property
    def combinations(self) -> dict[str, Floats]:
        """Each treatment's value in each combination of arms."""
        grids = np.meshgrid(*(f.values for f in self.factors.values()), indexing="ij")
        return {name: grid.ravel() for name, grid in zip(self.factors, grids, strict=True)}

    @cached_property
    def shares(self) -> Floats:
        """The chance that a row has each combination."""
        return reduce(np.kron, (factor.shares for factor in self.factors.values()))

    def pairs(self, shared: Key) -> Floats:
        """Return the chances of two rows' combinations, if they share just these levels; or NaN."""
        if self.levels <= shared:
            return np.diag(self.shares)
        return self._enumerated.get(shared, np.full((len(self.shares),) * 2, np.nan))

    def _is_whole(self, factor: Assigned) -> bool:
        """Say whether each parent holds all combinations at its level in their exact shares."""
        pairs = zip(self.factors.values(), self.cycles, strict=True)
        period = math.prod(len(cycle) for other, cycle in pairs if other.level == factor.level)
        return isinstance(size := self.units.sizes[factor.level], int) and size % period == 0

    def _skeleton(self) -> Units | None:
        """Return the least units with the same allocation, if those of a level are all alike."""
        units, crossed = self.units, self.units.crossed
        sizes = {n: size if n in self.levels else 1 + crossed for n, size in units.sizes.items()}
        if not crossed and all(map(self._is_whole, self.factors.values())):
            sizes = {name: size if isinstance(size, int) else 2 for name, size in sizes.items()}
        counts = [size for size in sizes.values() if isinstance(size, int)]
        if len(counts) < len(sizes) or (crossed and any(map(units.above.get, units.names))):
            return None
        if crossed:
            each = units.per_cell if ROW in self.levels else 1
            sizes[ROW] = math.prod(counts[:-1]) * each
        rows = sizes[ROW] if crossed else math.prod(counts)
        assert isinstance(rows, int)
        if not 0 < rows * math.prod(map(len, self.cycles)) <= MOST_ENUMERATED:
            return None
        return Units(PopulationSettings.read({"syntax": "", "units": sizes, "crossed": crossed}))

    @cached_property
    def _enumerated(self) -> dict[Key, Floats]:
        """Count pairs of rows under all starts. The random order only renames units."""
        from scipy import sparse

        if (units := self._skeleton()) is None:
            return {}
        starts = np.indices(tuple(map(len, self.cycles))).reshape(len(self.cycles), -1)
        table = units.draw(Streams([np.random.default_rng(0)] * starts.shape[1]))
        dealer = Dealer(units, table, lambda level: positions(level.counts))
        sets = owners(table[ROW].counts)
        combination, exactly = np.zeros_like(sets), dict[Key, Floats]()
        for factor, cycle, start in zip(self.factors.values(), self.cycles, starts, strict=True):
            arms = dealer.deal(factor, cycle, start)[table[factor.level].of_rows]
            combination = combination * len(factor.shares) + arms
        for key in units.shared_sets()[::-1]:
            groups = np.arange(len(sets))[units.level(table, key).of_rows] if key else sets
            shape = groups.max() + 1, len(self.shares)
            counts = sparse.csr_array((np.ones(len(sets)), (groups, combination)), shape)
            closer = sum(exactly[other] for other in exactly if other > key)
            exactly[key] = (counts.T @ counts).toarray() - closer
        apart = np.outer(self.shares, self.shares)
        return {key: own / own.sum() if own.any() else apart for key, own in exactly.items()}
