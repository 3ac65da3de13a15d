"""Draw a population's predictors."""

from functools import cache

import numpy as np

from simstudy.core import Floats, Streams
from simstudy.core.batch import label_text
from simstudy.core.errors import InputError, check_known, located
from simstudy.engines.mixed.population.design_table import DesignTable, Key, Units, positions
from simstudy.engines.mixed.settings import (
    ROW,
    Derived,
    Normal,
    Observed,
    Predictor,
    Repeated,
    Treatment,
)
from simstudy.models.formula.design import Design
from simstudy.models.formula.parser import parse_atom
from simstudy.numerics.quadrature import gauss_hermite
from simstudy.sampling.ziggurat import add_normal

Pairs = tuple[Floats, Floats, Floats]  # the values of two rows, and their probabilities


def _check_level(name: str, level: str, known: list[str]) -> None:
    check_known(level, known, f"the predictor '{name}' cannot vary at '{level}'.")


@cache
def _quadrature(nodes: int) -> Pairs:
    """Return Gauss and Hermite's rule for two independent standard normal numbers."""
    points, weights = gauss_hermite(nodes)
    return np.repeat(points, nodes), np.tile(points, nodes), np.outer(weights, weights).ravel()


class Gaussian:
    """A sum of independent normal parts, one for each of some levels."""

    labels: tuple[str, ...] = ()
    is_text = False

    def __init__(self, name: str, settings: Normal, units: Units) -> None:
        self.mean, self.sd, level, icc = settings.mean, settings.sd, settings.level, settings.icc
        self.correlations = settings.correlations
        above = [n for n in units.names if n in units.key([level]) and n != level]
        if not isinstance(icc, dict):
            if icc and (not above or units.crossed):
                raise InputError(
                    f"no single level lies above the predictor '{name}'. Remove its icc, or give "
                    "a table of shares by level."
                )
            icc = {above[-1]: icc} if icc else {}
        for upper in icc:
            _check_level(name, upper, above)
        if sum(icc.values()) > 1 + 1e-12:
            raise InputError(f"the shares in the icc of '{name}' add to over 1. Use smaller ones.")
        self.shares = dict(sorted(icc.items())) | {level: max(1 - sum(icc.values()), 0)}

    def draw(self, table: DesignTable, streams: Streams, out: Floats) -> None:
        centre: float | None = self.mean  # until `out` holds a part
        for name, share in self.shares.items():
            level, sd = table[name], self.sd * share**0.5
            if name == ROW:
                add_normal(streams, level.counts, out, sd, centre)
            elif centre is None:
                out += (level.normal(streams) * sd)[level.of_rows]
            else:
                level.spread(centre + level.normal(streams) * sd, out)
            centre = None

    def pairs(self, shared: Key, nodes: int) -> Pairs:
        """Return a quadrature rule for two rows that share these levels."""
        rho = min(sum(share for name, share in self.shares.items() if name in shared), 1)
        u, v, chances = _quadrature(nodes)
        other = rho * u + (1 - rho**2) ** 0.5 * v
        return self.mean + self.sd * u, self.mean + self.sd * other, chances


class Listed:
    """Given values, which the units take in turn. Texts are held as codes into `labels`."""

    def __init__(self, name: str, settings: Treatment | Repeated | Observed) -> None:
        self.level, self.restart = settings.level, not isinstance(settings, Observed)
        values = settings.observed if isinstance(settings, Observed) else settings.values
        distinct, codes = np.unique(values, return_inverse=True)
        self.labels = tuple(map(label_text, distinct.tolist()))
        self.is_text = isinstance(values[0], str)
        if settings.levels is not None:
            if not self.is_text or sorted(settings.levels) != list(self.labels):
                raise InputError(f"the levels of '{name}' must list each of its texts once.")
            codes = np.array(list(map(settings.levels.index, self.labels)))[codes]
            self.labels = tuple(settings.levels)
        self.values = np.array(codes if self.is_text else values, float)
        self.is_alphabetical = self.is_text and settings.levels is None

    def draw(self, table: DesignTable, streams: Streams, out: Floats) -> None:
        level = table[self.level]
        turns = positions(level.sizes if self.restart else level.counts)
        level.spread(np.resize(self.values, turns.max() + 1).take(turns), out)


class Assigned(Listed):
    """A treatment. Each unit draws its arm, unless it is balanced: see `balancing`."""

    def __init__(self, name: str, settings: Treatment) -> None:
        super().__init__(name, settings)
        self.balanced, arms = settings.treatment == "balanced", len(self.values)
        self.shares = np.array(settings.shares or [1 / arms] * arms)
        if len(self.labels) < 2 or len(self.shares) != arms or abs(self.shares.sum() - 1) > 1e-9:
            raise InputError(
                f"the treatment '{name}' needs two or more values, and one share for each, which "
                "add to 1."
            )

    def draw(self, table: DesignTable, streams: Streams, out: Floats) -> None:
        level = table[self.level]
        arms = np.searchsorted(self.shares.cumsum()[:-1], level.uniform(streams), "right")
        level.spread(self.values[arms], out)

    def pairs(self, shared: Key, nodes: int) -> Pairs:
        same = self.level in shared
        chances = np.diag(self.shares) if same else np.outer(self.shares, self.shares)
        first, second = np.meshgrid(self.values, self.values)
        return first.ravel(), second.ravel(), chances.ravel()


class Computed:
    """A function of other predictors. A condition gives 0 or 1."""

    labels: tuple[str, ...] = ()  # once they are found
    is_text = False

    def __init__(self, name: str, settings: Derived) -> None:
        self.name = name
        with located(f"in the predictor '{name}', "):
            self.atom = parse_atom(settings.formula)

    def compute(self, design: Design) -> Floats:
        value = design.value(self.atom)
        numbers = np.asarray((value.coded(self.labels) if self.is_text else value).numbers)
        if np.isnan(numbers).any():
            raise InputError(
                f"the formula of '{self.name}' leaves rows without a value. Correct it."
            )
        return numbers


Source = Gaussian | Listed | Computed


def source_of(name: str, settings: Predictor, units: Units) -> Source:
    if isinstance(settings, Derived):
        return Computed(name, settings)
    _check_level(name, settings.level, list(units.sizes))
    if isinstance(settings, Normal):
        return Gaussian(name, settings, units)
    if isinstance(settings, Treatment):
        return Assigned(name, settings)
    alone = units.crossed and settings.level == ROW and units.most_in_cell == 1
    if alone and isinstance(settings, Repeated) and len(set(settings.values)) > 1:
        raise InputError(
            f"the values of '{name}' start again in each cell of the crossing, and a cell has one "
            f'row, so all rows would get {settings.values[0]!r}. Add treatment = "balanced" for a '
            "Latin square, or use more rows."
        )
    return Listed(name, settings)
