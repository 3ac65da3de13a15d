"""Whether a model has a population's distribution, where two covariance matrices cannot tell.

With random slopes that is so if both give the same density to any cluster. So the model is fitted
to the population's densities of a few small clusters, of which there are more than parameters.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.fitting.fitted import factor_signs
from simstudy.engines.sem.fitting.slopes.fit import compiled
from simstudy.engines.sem.fitting.slopes.start import fill_start
from simstudy.engines.sem.model.layout import MAX_ITEMS, Layout, layout_of
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.objectives.random_slopes.deviance import Deviance, sums_for
from simstudy.engines.sem.objectives.random_slopes.model import GroupSlopes, groups_of
from simstudy.engines.sem.observed.classes import reduce
from simstudy.engines.sem.observed.cluster_sums import cells_by_pattern
from simstudy.engines.sem.observed.selection import Rows
from simstudy.engines.sem.population.moments import GroupModel
from simstudy.engines.sem.truth.gaps import Gaps
from simstudy.engines.sem.truth.population_fit import Solution
from simstudy.models.lavaan.scaling import row_units
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.slopes import (
    MAX_INTEGRATED,
    affected,
    bare,
    drawn_variables,
    integrated_slopes,
    is_whole,
    paths_of,
    whole,
)
from simstudy.models.lavaan.syntax.table import Table
from simstudy.models.lavaan.truth.solutions import Misfit, polished
from simstudy.numerics.simd.lanes import WIDTH
from simstudy.sampling.normal import semidefinite_root

SAME = 1e-6  # the root mean square of the gaps between the deviances, if the densities are the same
FINENESS = 2  # of the quadrature
ROUNDING = 1e-7  # in standardised values


class Probes:
    """One group's clusters, of normal values with the population's moments."""

    def __init__(self, group: GroupModel, items: Sequence[str], count: int, largest: int) -> None:
        self.items, self.group = list(items), group
        rng = np.random.default_rng(0)
        sizes = largest - np.arange(-(-count // WIDTH) * WIDTH) % largest
        self.bounds = np.r_[0, np.cumsum(sizes)]
        within, between = (semidefinite_root(m.copy()) for m in (group.within, group.between))
        self.values = (between @ rng.normal(size=(len(items), len(sizes)))).repeat(sizes, axis=1)
        self.values += group.mean[:, None] + within @ rng.normal(size=self.values.shape)
        sds = np.sqrt(np.diag(group.within + group.between))
        self.sds = dict(zip(items, sds, strict=True))

    def places(self, layout: Layout) -> list[int]:
        return [self.items.index(bare(name)) for name in layout.items]

    def rows(self, layout: Layout, seen: Collection[str]) -> Rows:
        values = self.values[self.places(layout)]
        values[[bare(name) not in seen for name in layout.items]] = np.nan
        return Rows(values, np.arange(len(values)), self.bounds[[0, -1]], self.bounds, None, False)

    def moments(self, layout: Layout) -> Moments:
        """Return those at which a model holds its covariates."""
        _, mean, (within, between) = self.group
        places = self.places(layout)
        levels = (within + between, between)
        return Moments(mean[None, places], tuple(m[np.ix_(places, places)][None] for m in levels))


def _units(
    table: Table, values: Floats, sds: Mapping[str, float]
) -> tuple[Floats, dict[str, float]]:
    """Return each row's unit, and each slope's."""
    sds = {name: sds[bare(name)] for name in table.observed}
    units = zip(table.rows, row_units(table, values, sds).tolist(), strict=True)
    slopes = {row.random: unit for row, unit in units if row.random}
    return row_units(table, values, sds | slopes), slopes


def _deviance(
    groups: Sequence[GroupSlopes],
    layout: Layout,
    probes: Sequence[Probes],
    seen: Collection[str],
    units: Mapping[str, float],
    free: int,
) -> Deviance:
    sums = [
        sums_for(group, layout, cells_by_pattern(own.rows(layout, seen)), own.moments(layout).mean)
        for group, own in zip(groups, probes, strict=True)
    ]
    sizes = [np.array([[units[name] for name in group.names.integrated]]) for group in groups]
    deviance = Deviance(groups, sums, sizes, free)
    deviance.fineness[:] = FINENESS
    return deviance


def _marginal(table: Table, seen: Collection[str]) -> Table | None:
    """Return a population as a model of the variables `seen`; None if it has no likelihood."""
    paths, rows = paths_of(table), {row.key: row for row in table.rows if not is_whole(row.lhs)}
    for path in paths:
        if not (path.row.random or is_whole(path.row.rhs)):
            continue
        row = rows.pop(path.row.key)
        if not affected(paths, [path.outcome]) & {*seen}:
            row = Parameter(row.lhs, "~", path.predictor, 1, value=0.0, group=row.group)
        elif path.is_whole and path.predictor in seen:
            row = row._replace(rhs=whole(path.predictor))
            variance = Parameter(row.rhs, "~~", row.rhs, 1, value=1.0, group=row.group)
            rows[variance.key] = variance
        elif path.is_whole and path.predictor in table.at(2).observed:
            return None
        else:
            row = row._replace(rhs=path.predictor)
        rows[row.key] = row
    return Table(tuple(rows.values()))


def _true_deviances(probes: Probes, seen: Collection[str]) -> Floats | None:
    """Return -2 times the population's log density of each cluster's variables `seen`."""
    table = _marginal(probes.group.table, seen)
    if table is None or len(table.observed) > MAX_ITEMS:
        return None
    layout = layout_of(table, None)
    layout = layout._replace(covariates=(tuple(filter(is_whole, layout.items)), ()))
    groups = groups_of(table, layout, np.full(len(table.rows), -1), 0)
    if groups[0].model.integrated > MAX_INTEGRATED:
        return None
    units = _units(table, np.array([row.value for row in table.rows]), probes.sds)[1]
    deviance = _deviance(groups, layout, [probes], seen, units, 0)
    return deviance.at(np.zeros(1, np.int64), np.empty((1, 0)), True, True).scores[0, :, 0]


def _targets(probes: Sequence[Probes], modelled: set[str], given: set[str]) -> Floats | None:
    found = []
    for own in probes:
        joint, part = _true_deviances(own, modelled | given), _true_deviances(own, given)
        if joint is None or part is None:
            return None
        found.append(joint - part)
    return np.concatenate(found) if np.isfinite(np.concatenate(found)).all() else None


def solve_by_densities(
    structure: Structure,
    groups: Sequence[GroupModel],
    hint: Mapping[str, float],
    also_given: Collection[str] = (),
    bounded: bool = False,
    singletons: bool = False,
) -> Solution | None:
    """Find where a model has the groups' density given its covariates, and those `also_given`.

    The result is None if that cannot be told.
    """
    layout, items = structure.layout, drawn_variables(groups[0].table)
    modelled = set(layout.items) - layout.all_covariates
    given = {name for name in (*layout.all_covariates, *also_given) if not is_whole(name)}
    if not modelled | given <= {*items}:
        return None
    count = 2 * structure.free + 16
    probes = [
        Probes(own, drawn_variables(own.table), count, 1 if singletons else 4) for own in groups
    ]
    with np.errstate(all="ignore"):
        if (targets := _targets(probes, modelled, given)) is None:
            return None
        for start in _starts(structure, probes, hint):
            gaps = DensityGaps(structure, probes, targets, start)
            point = gaps.start
            if not (at := gaps(point)).length[0] < SAME / 100:
                point, at = polished(gaps, point)
            if at.length[0] < SAME and gaps.is_allowed(gaps.theta(point)[0], bounded, ROUNDING):
                break
        else:
            return Solution.none(structure, False)
        points = gaps.equivalents(point, at, rounding=0)
    free = structure.free
    points[:, :free] *= factor_signs(structure, points[:1, :free], hint)
    return Solution.at(_rounded(points, structure.in_order(hint), gaps.units), gaps.units)


def _rounded(points: Floats, hint: Floats, units: Floats) -> Floats:
    """Drop the digits that the search cannot vouch for."""
    grid = 10.0 ** np.floor(np.log10(ROUNDING * units / 10))
    rounded = np.where(np.abs(points) < ROUNDING * units, 0.0, np.round(points / grid) * grid)
    hint = np.pad(hint, (0, len(units) - len(hint)), constant_values=np.nan)
    return np.where(np.abs(points - hint) < ROUNDING * units, hint, rounded)


def _starts(
    structure: Structure, probes: Sequence[Probes], hint: Mapping[str, float]
) -> list[Floats]:
    """Return whole thetas: the hint completed from the clusters, then starts from them alone."""
    layout, starts = structure.layout, []
    held = structure.read_moments(structure.held, [own.moments(layout) for own in probes])[0]
    hinted = structure.in_order(hint)
    for free, covary in ((hinted, 0.0), (np.nan * hinted, 1.0), (np.nan * hinted, 0.0)):
        theta = np.r_[free, held][None]
        for group, own in zip(compiled(structure), probes, strict=True):
            values, columns, offsets, bounds = own.rows(layout, own.items)[:4]
            fill_start(group, layout.items, reduce(values, columns, bounds, offsets), covary, theta)
        starts.append(np.nan_to_num(theta[0]))
    return starts


class DensityGaps(Gaps):
    """The gaps of the clusters' deviances.

    An integrated slope that starts without variance keeps none, for that is the edge of its domain.
    """

    def __init__(
        self, structure: Structure, probes: Sequence[Probes], targets: Floats, start: Floats
    ) -> None:
        table, layout, free = structure.table, structure.layout, structure.free
        units, slopes = _units(table, structure.values(start[None])[0], probes[0].sds)
        super().__init__(structure, start, units)
        self.targets = targets
        groups = compiled(structure)
        self.deviance = _deviance(groups, layout, probes, probes[0].items, slopes, free)
        self.start = self.space.nearest(start[None, :free]) / self.steps
        rows = [structure.rows_of[k] for k in self.space.kept]
        integrated = integrated_slopes(table)
        zero = {
            (row.group, row.lhs)
            for row, value in zip(rows, self.start[0], strict=True)
            if row.is_variance and row.lhs in integrated and value == 0
        }
        self.pinned = np.array(
            [r.op == "~~" and bool(zero & {(r.group, r.lhs), (r.group, r.rhs)}) for r in rows]
        )

    def theta(self, points: Floats) -> Floats:
        return super().theta(np.where(self.pinned, self.start, points))

    def __call__(self, points: Floats) -> Misfit:
        found = self.deviance.at(np.zeros(len(points), np.int64), self.theta(points), True, True)
        root = np.sqrt(len(self.targets))
        gaps, slopes = (found.scores[:, :, -1] - self.targets) / root, found.scores[:, :, :-1]
        slopes = slopes if self.space.basis is None else slopes @ self.space.basis
        slopes = np.nan_to_num(slopes * np.where(self.pinned, 0.0, self.steps / root)).mT
        gradient = (slopes @ np.nan_to_num(gaps)[..., None])[..., 0]
        information = slopes @ slopes.swapaxes(1, 2) + np.diag(1.0 * self.pinned)
        return Misfit(np.linalg.norm(gaps, axis=1), gradient, information)
