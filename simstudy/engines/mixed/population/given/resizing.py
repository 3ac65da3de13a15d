"""Units that are given row by row, as a pilot's are, and resized by whole units."""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, InputError, Ints, Streams
from simstudy.engines.mixed.population.design_table import (
    DesignTable,
    Units,
    check_rows,
    owners,
    positions,
)
from simstudy.engines.mixed.population.given.crossing import crossed_rows
from simstudy.engines.mixed.population.given.rows import Rows, numbered, repeated
from simstudy.engines.mixed.population.given.strata import Carried, representatives, strata_of
from simstudy.engines.mixed.population.predictors import Listed
from simstudy.engines.mixed.settings import (
    ROW,
    Observed,
    PopulationSettings,
    Repeated,
    read_predictor,
)
from simstudy.sampling.sizes import ListedSizes, Sizes, are_drawn, mean_size, members

GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and follow no period of a design
FEWEST_GAPS = 16  # between successive values, to tell a time from a covariate
STEADY = 0.35  # their coefficient of variation; that of a covariate is about 0.8
SLIGHT = 0.05  # the share by which a total of rows may be off without changing the design
RESTATE = "remove 'design', and state the units and each predictor"


class Family(NamedTuple):
    """The units of a level, ready for a systematic sample from each parent."""

    sizes: Ints  # of the parents
    order: Ints  # the units, by parent, and within it by arm and by predictors

    def sample(self, parents: Ints, wanted: Ints, starts: Floats) -> Ints:
        """Return `wanted` units of each of these parents, which all occur equally often."""
        new, size = owners(wanted), self.sizes[parents]
        places = ((positions(wanted) + starts[new]) * size[new] / wanted[new]).astype(np.int64)
        units = self.order[(self.sizes.cumsum() - self.sizes)[parents][new] + places]
        return np.sort(new * len(self.order) + units) % len(self.order)


def _is_schedule(predictor: Carried, values: Floats, parents: Ints) -> bool:
    """Say whether numbers mark occasions: no parent repeats one, and they recur or keep a pace."""
    sizes, distinct = np.bincount(parents), len(np.unique(values))
    if predictor.is_text or sizes.max() < 2 or numbered(parents, values).max() + 1 < len(values):
        return False
    if distinct < 2 * sizes.max():
        return distinct > 2 or predictor.level == ROW  # two kinds of units are arms
    later = np.diff(parents) == 0
    if later.sum() < FEWEST_GAPS or len(sizes) < 4:
        return False
    gaps = np.diff(values[np.lexsort([values, parents])])[later]
    turns = positions(sizes)[:-1][later]
    usual = (np.bincount(turns, gaps) / np.bincount(turns))[turns]
    return bool((np.diff(values)[later] > 0).all() or (gaps / usual).std() < STEADY)


class GivenUnits(Units):
    """The units in `design`, each level brought to its size in `units`."""

    def __init__(self, settings: PopulationSettings, given: Rows) -> None:
        self.given, self.predictors = given, dict[str, Carried]()
        self.restated: dict[str, str] = {}  # by level, a predictor that the units take in turn
        for name, table in sorted(settings.predictors.items()):
            read = read_predictor(name, table)
            if isinstance(read, Observed | Repeated) and read.level in given.units:
                self._read(name, Listed(name, read))
        self.carried = frozenset(self.predictors)
        super().__init__(settings)

    def _read(self, name: str, listed: Listed) -> None:
        """Tie a predictor to the given units, if it lists a value for each."""
        sizes = self.given.sizes(listed.level)
        values = np.tile(listed.values, len(sizes) if listed.restart else 1)
        if len(values) == sizes.sum() and (not listed.restart or sizes.min() == sizes.max()):
            units = self.given.units[listed.level]
            self.predictors[name] = Carried.of(listed.level, values, units, listed.is_text)
        else:
            self.restated[listed.level] = name

    def _arrange(self, settings: PopulationSettings) -> None:
        self.above, rows = self.given.above, self.given
        self.drawn: dict[str, tuple[Family, bool]] = {}  # from the first level with drawn sizes
        for name, size in self.sizes.items():
            stated = {"values": size.values} if isinstance(size, ListedSizes) else size
            changed = stated != self.given.stated(name)
            if self.crossed and not isinstance(size, int):
                raise InputError(f"with crossed units, units.{name} is a total: a whole number.")
            if self.drawn or are_drawn(size):
                largest = int(members(size, 1000, np.random.default_rng(0)).max())
                self.drawn[name] = self._family(rows, name, largest if changed else None), changed
            elif changed:
                rows = self._resized(rows, name, size)
        self.is_fixed = not self.drawn
        self.rows = float(len(rows.source))
        self.one = rows.levels()
        self.values = {name: p.values[rows.source] for name, p in self.predictors.items()}
        for name, (family, changed) in self.drawn.items():
            self.rows *= mean_size(self.sizes[name]) / family.sizes.mean() if changed else 1
        counts = [rows.count(name) for name in self.names]
        if self.crossed:
            cells = self.one[ROW].sizes
            self.most_in_cell = int(cells.max())
            self.per_cell = int(cells[0]) * (rows.filled == 1 and cells.min() == cells.max())
            self.linked = (sum(counts) - max(counts)) ** 2.0
        else:
            self.linked = [1, *counts][-2] ** 2 / counts[0]

    def _resized(self, rows: Rows, level: str, size: Sizes) -> Rows:
        count, sizes = rows.count(level), rows.sizes(level)
        total = mean_size(size) * (1 if self.crossed else len(sizes))
        check_rows(len(rows.source) * total / count, self.width)
        if not self.above[level]:
            return rows.take(level, self._whole_copies(rows, level, int(total)))
        wanted = (
            self._shared(rows, level, int(total)) if self.crossed else members(size, len(sizes))
        )
        if (wanted == sizes).all():
            return rows
        slight = self.crossed and abs(total - count) <= SLIGHT * count
        family = self._family(rows, level, None if slight else int(wanted.max()))
        parents = np.arange(len(sizes))
        return rows.take(level, family.sample(parents, wanted, (0.5 + GOLDEN * parents) % 1))

    def _whole_copies(self, rows: Rows, level: str, wanted: int) -> Ints:
        """Return all units as often as they fit, and then some that stand for all."""
        times, spare = divmod(wanted, rows.count(level))
        copies = np.tile(np.arange(rows.count(level)), times)
        if not spare:
            return copies
        strata = strata_of(rows, level, self.predictors)
        for counts in map(np.bincount, strata):
            if wanted < len(counts) and counts.min() == counts.max():
                raise InputError(
                    f"units.{level} = {wanted} is too few for the {len(counts)} arms or sequences "
                    f"of the design. Use {len(counts)} or more, or {RESTATE}."
                )
        return np.r_[copies, representatives(rows, level, self.predictors, strata, spare)]

    def _shared(self, rows: Rows, level: str, total: int) -> Ints:
        """Share a total out among the parents, in proportion to their sizes and within strata."""
        sizes = rows.sizes(level)
        firsts = sizes.cumsum() - sizes
        strata = [classes[firsts] for classes in strata_of(rows, level, self.predictors)]
        order = np.lexsort([np.random.default_rng(0).permutation(len(sizes)), *strata[::-1]])
        wanted = np.empty_like(sizes)
        wanted[order] = np.diff(sizes[order].cumsum() * total // sizes.sum(), prepend=0)
        if not wanted.all() and (level != ROW or rows.filled == 1):
            raise InputError(
                f"units.{level} = {total} is a total, and would leave some of the {len(sizes)} "
                f"{'cells' if level == ROW else 'units above it'} empty. Leave it at "
                f"{self.given.count(level)}, and it follows the other levels; or {RESTATE}."
            )
        return wanted

    def _family(self, rows: Rows, level: str, wanted: int | None) -> Family:
        """Order each parent's units, and refuse a `wanted` number that would change the design."""
        parents, firsts = rows.parents(level), rows.firsts(level)
        own = {
            name: predictor.values[rows.source][firsts]
            for name, predictor in self.predictors.items()
            if predictor.level == level
        }
        factors = {  # those of which every parent has every value
            name: values
            for name, values in own.items()
            if numbered(parents, values).max() + 1 == (parents[-1] + 1) * len(np.unique(values))
        }
        if wanted is not None:
            self._check_resizable(level, wanted, parents, own, factors)
        keys = [*factors.values(), *strata_of(rows, level, self.predictors)]
        keys += [np.bincount(rows.units[level]), *own.values()]
        shuffled = np.random.default_rng(0).permutation(len(parents))
        return Family(np.bincount(parents), np.lexsort([shuffled, *keys[::-1], parents]))

    def _check_resizable(
        self,
        level: str,
        wanted: int,
        parents: Ints,
        own: dict[str, Floats],
        factors: dict[str, Floats],
    ) -> None:
        for name, values in own.items():
            predictor = self.predictors[name]
            if _is_schedule(predictor, values, parents):
                cause = "has another value each time, so there is no telling which values to use"
            elif name in factors and wanted < len(np.unique(values)):
                cause = (
                    f"has {len(np.unique(values))} values in each unit above, and would lose some"
                )
            elif level in self.restated and predictor.is_discrete:
                cause = f"would not line up with the new values of '{self.restated[level]}'"
            else:
                continue
            if self.crossed:
                raise InputError(
                    f"units.{level} cannot be changed: the design's '{name}' {cause}. Leave it at "
                    f"{self.given.count(level)}, and it follows the other levels; or {RESTATE}."
                )
            raise InputError(
                f"units.{level} cannot be changed: the design's '{name}' {cause}. State it anew, "
                f'as in predictors.{name} = {{ level = "{level}", values = [...] }} with all '
                f"{wanted} values of one unit above, or as a treatment or a normal predictor."
            )

    def draw(self, streams: Streams) -> DesignTable:
        if self.drawn:
            return self._draw_sizes(streams)
        table = repeated(self.one, len(streams))
        table.predictors = {name: np.tile(own, len(streams)) for name, own in self.values.items()}
        return table

    def _draw_sizes(self, streams: Streams) -> DesignTable:
        """Draw nested sizes, and fill each parent with units of the one that it is a copy of."""
        sizes, counts = {}, np.ones(len(streams), np.int64)
        originals = np.zeros(len(streams), np.int64)
        for name, level in self.one.items():
            family, changed = self.drawn.get(name) or (None, False)
            wanted, starts = level.sizes[originals], np.full(len(originals), 0.5)
            if changed:
                pairs = list(zip(counts.tolist(), streams, strict=True))
                drawn = [members(self.sizes[name], count, stream) for count, stream in pairs]
                wanted = np.concatenate(drawn).astype(np.int64)
                starts = np.concatenate([stream.random(count) for count, stream in pairs])
            family = family or Family(level.sizes, np.arange(level.counts[0]))
            sizes[name], originals = wanted, family.sample(originals, wanted, starts)
            counts = np.add.reduceat(wanted, counts.cumsum() - counts)
        table = self.nested(sizes, len(streams))
        table.predictors = {name: own[originals] for name, own in self.values.items()}
        return table


def units_of(settings: PopulationSettings) -> Units:
    """Return a population's units: those of its `design`, or those that its sizes state."""
    if isinstance(settings.crossed, list) and not settings.design:
        rows = crossed_rows(settings, settings.crossed)
        totals = [(name, rows.stated(name)) for name in rows.above]
        if not rows.crossed:
            raise InputError("a level in crossed has one unit, or those before it have. Use more.")
        return GivenUnits(settings.model_copy(update={"units": totals, "crossed": True}), rows)
    if not settings.design:
        return Units(settings)
    names = [name for name, _ in settings.units if name != ROW]
    lengths = {len(units) for units in settings.design.values()}
    if set(names) != set(settings.design) or len(lengths) > 1 or 0 in lengths:
        raise InputError(
            f"'design' must list each row's unit for {', '.join(names)}, the levels in units. For "
            f"other levels, {RESTATE}."
        )
    given = Rows.of({name: np.array(settings.design[name]) for name in names})
    if any((given.units[name] + 1).tolist() != settings.design[name] for name in names):
        raise InputError(
            "'design' must number each level's units from 1, parent by parent, and its rows must "
            f"be sorted by the levels in the order of units. Undo the change, or {RESTATE}."
        )
    if given.crossed != settings.crossed:
        raise InputError(
            f"the units in 'design' are {'crossed' if given.crossed else 'nested'}. Undo the "
            f"change to 'crossed', or {RESTATE}."
        )
    units = GivenUnits(settings, given)
    if given.crossed and not math.isclose(settings.filled, given.filled, rel_tol=1e-3):
        if units.carried or any(map(given.above.get, names)):
            raise InputError(
                f"'design' fills {given.filled:.4g} of the cells. Set filled to that, or {RESTATE}."
            )
        return Units(settings)
    return units
