"""Outcomes that go missing: one at a time, or for good when a unit drops out."""

from collections.abc import Mapping

import numpy as np

from simstudy.core import Bools, Floats, Ints, Streams
from simstudy.core.errors import InputError, check_known, suggest
from simstudy.engines.mixed.population.design_table import DesignTable, Units, owners, positions
from simstudy.engines.mixed.population.given.rows import is_constant, numbered
from simstudy.engines.mixed.population.predictors import Listed, Source
from simstudy.engines.mixed.settings import ROW, Dropout, Missing, PopulationSettings, read_loss
from simstudy.sampling.holes import at_random


class _Loss:
    """The units that can be lost, and the arms that differ in how often they are."""

    def __init__(
        self, settings: Missing | Dropout, level: str, units: Units, sources: Mapping[str, Source]
    ) -> None:
        self.name = name = type(settings).__name__.lower()  # the setting's
        self.level = level
        self.by = settings.by
        check_known(level, units.sizes, f"{name}.level = '{level}' is no level.")
        listed = [key for key, source in sources.items() if source.labels]
        if self.by is not None and self.by not in listed:
            raise InputError(
                f"{name}.by = '{self.by}' is no treatment, or predictor with listed values. "
                f"{suggest(self.by, listed)}"
            )
        self.labels = sources[self.by].labels if self.by else ("",)
        is_text = self.by is None or sources[self.by].is_text
        self.codes = np.arange(len(self.labels)) if is_text else np.array(self.labels, float)
        self.shares = self.for_each_arm("share", settings.share)

    def for_each_arm(self, key: str, given: float | dict[str, float]) -> Floats:
        if not isinstance(given, dict):
            return np.full(len(self.labels), given)
        if self.by is None:
            raise InputError(
                f'{self.name}.{key} is a table. Name its arms\' predictor: by = "arm".'
            )
        if set(given) != set(self.labels):
            raise InputError(
                f"{self.name}.{key} must have an entry for each value of '{self.by}': "
                f"{', '.join(self.labels)}."
            )
        return np.array([given[label] for label in self.labels])

    def arms(self, table: DesignTable) -> Ints:
        """Return each unit's arm."""
        level = table[self.level]
        arms = np.zeros(level.counts.sum(), np.int64)
        if self.by is not None:
            of_rows = np.searchsorted(self.codes, table.predictors[self.by])
            if self.level != ROW and not is_constant(of_rows, level.of_rows):
                raise InputError(
                    f"{self.name}.by = '{self.by}' varies within a {self.level}. Name a predictor "
                    "of that level or above."
                )
            arms[level.of_rows] = of_rows
        return arms


class Holes(_Loss):
    def lost(self, table: DesignTable, streams: Streams, outcome: Floats) -> Bools:
        level = table[self.level]
        return np.asarray((level.uniform(streams) < self.shares[self.arms(table)])[level.of_rows])


class Leaving(_Loss):
    """All are seen on their first occasion, and have the same chance to leave after each."""

    def __init__(self, settings: Dropout, units: Units, sources: Mapping[str, Source]) -> None:
        level = settings.level or _lowest(units)
        super().__init__(settings, level, units, sources)
        self.slopes = self.for_each_arm("slope", settings.slope)
        self.time = settings.time
        if level == ROW:
            raise InputError(f"a {ROW} cannot drop out. Name a level above it, or use 'missing'.")
        if self.time is None and (units.crossed or level != units.names[-1]):
            raise InputError(
                f"dropout needs the order of a {level}'s rows. Name the predictor that gives it, "
                'as in time = "period".'
            )
        if self.time is not None and self.time not in (known := [*sources, *units.names]):
            raise InputError(f"dropout.time names '{self.time}'. {suggest(self.time, known)}")
        self.places = _places_in_time(self.time or "", sources)

    def _visits(self, table: DesignTable) -> tuple[Ints, Ints]:
        """Return each row's visit, numbered by unit and time, and each unit's count of them."""
        units = table[self.level].of_rows
        if self.time is None:
            return np.arange(len(units)), np.bincount(units)
        times = table[self.time].of_rows if self.time in table else table.predictors[self.time]
        if self.places is not None:
            times = self.places[times.astype(np.int64)]
        visits = numbered(units, times)
        owner = np.empty(visits.max() + 1, np.int64)
        owner[visits] = units
        return visits, np.bincount(owner)

    def _stays(self, stream: np.random.Generator, arms: Ints, counts: Ints, means: Floats) -> Ints:
        """Return how many visits each unit of a data set has, if its last outcome decides."""
        stays = counts.copy()
        firsts = counts.cumsum() - counts
        hazards = 1 - (1 - self.shares) ** (1 / max(counts.max() - 1, 1))
        for seen in range(1, counts.max()):
            for arm, (hazard, slope) in enumerate(zip(hazards, self.slopes, strict=True)):
                if len(at_risk := np.flatnonzero((stays > seen) & (arms == arm))):
                    previous = means[firsts[at_risk] + seen - 1]
                    stays[at_risk[at_random(stream, hazard, previous, slope)]] = seen
        return stays

    def lost(self, table: DesignTable, streams: Streams, outcome: Floats) -> Bools:
        level = table[self.level]
        arms = self.arms(table)
        visits, counts = self._visits(table)
        if counts.max() < 2:
            raise InputError(
                f"each {self.level} has one occasion, so none can drop out. Use 'missing', as in "
                f'missing = {{ share = 0.1, level = "{self.level}" }}.'
            )
        ends = level.counts.cumsum()
        if not self.slopes.any():
            longest = np.repeat(np.maximum.reduceat(counts, ends - level.counts), level.counts)
            with np.errstate(all="ignore"):
                waits = np.log(level.uniform(streams)) / np.log1p(-self.shares[arms])
            stays = 1 + np.floor(np.abs(waits) * np.maximum(longest - 1, 1))
        else:
            means = np.bincount(visits, outcome) / np.bincount(visits)
            sets = zip(
                streams,
                np.split(arms, ends[:-1]),
                np.split(counts, ends[:-1]),
                np.split(means, counts.cumsum()[ends[:-1] - 1]),
                strict=True,
            )
            stays = np.concatenate([self._stays(*own) for own in sets])
        return np.asarray((positions(counts) >= stays[owners(counts)])[visits])


def _places_in_time(name: str, sources: Mapping[str, Source]) -> Ints | None:
    """Return where each text is first listed, if its codes follow the alphabet and not time."""
    source = sources.get(name)
    if not (isinstance(source, Listed) and source.is_alphabetical):
        return None
    if not source.restart:
        raise InputError(
            f"dropout.time = '{name}' holds texts, whose order in time is not known. Name a "
            "predictor with numbers, or give this one its levels."
        )
    return np.unique(source.values, return_index=True)[1]


def _lowest(units: Units) -> str:
    if units.crossed or not units.names:
        raise InputError('dropout needs the units that drop out, as in level = "subject".')
    return units.names[-1]


def losses_of(
    settings: PopulationSettings, units: Units, sources: Mapping[str, Source]
) -> list[Holes | Leaving]:
    losses: list[Holes | Leaving] = []
    if settings.dropout:
        losses.append(Leaving(read_loss(Dropout, settings.dropout), units, sources))
    if settings.missing:
        missing = read_loss(Missing, settings.missing)
        losses.append(Holes(missing, missing.level, units, sources))
    return losses
