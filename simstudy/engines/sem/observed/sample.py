"""One group of a batch of data sets as the engine sees it: reduced to its statistics."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints, Memo, Texts
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.observed.classes import Classes, Clusters, pooled, reduce
from simstudy.engines.sem.observed.patterns import Patterns, patterns_of
from simstudy.engines.sem.observed.score_terms import Terms, class_terms, cluster_terms
from simstudy.engines.sem.observed.selection import Rows
from simstudy.numerics.linalg.batched import correlations, diagonal, is_definite
from simstudy.numerics.optimise.endings import name_marked


def name_items(message: Texts, marked: Bools, names: Sequence[str], text: str) -> Texts:
    return name_marked(message, marked, [f"'{name}'" for name in names], text)


def name_dependent(message: Texts, matrices: Floats, names: Sequence[str], text: str) -> Texts:
    """Say `text` where a matrix is singular, with the variables of one dependence in its {}."""
    singular, marked = ~is_definite(matrices), np.zeros(matrices.shape[:2], bool)
    if singular.any():
        weights = np.abs(np.linalg.eigh(np.nan_to_num(correlations(matrices[singular])))[1][..., 0])
        marked[singular] = weights > 1e-4
    return name_items(message, marked, names, text)


class Targets(NamedTuple):
    """The base of start values."""

    covariances: tuple[Floats, ...]  # by level: positive definite, and near the sample's
    sds: Floats  # (R, p), of the items


class UnitMeans(NamedTuple):
    unit: str
    places: list[int]  # of the items that the level names
    scatter: Floats  # (R, p, p)
    number: Floats


class Sample(Memo):
    """The statistics of R data sets, and what has been computed from them for any model.

    Where values are missing, `classes` come from filled-in rows, and serve only to start from.
    """

    singletons = "With one row per cluster, the two levels cannot be told apart."

    def __init__(
        self,
        layout: Layout,
        classes: Classes,
        source: Rows | None = None,
        clusters: Clusters | None = None,
    ) -> None:
        super().__init__()
        self.layout = layout
        self.classes = classes
        self.source = source
        self.clusters = clusters  # those that scores are summed over, unless rows are
        first = self.classes.offsets[:-1]
        self.rows = np.add.reduceat(self.classes.number, first)
        self.cluster_count = self.rows - self.classes.number[first]
        self.counts: tuple[Floats, ...] = self.rows, self.cluster_count  # the units of each level
        self.mean_size = self.rows / self.cluster_count
        self.complete = np.ones(len(first), bool)
        self.incomplete_rows = np.empty(0, np.int64)
        if self.source and not self.source.complete:
            holes = np.isnan(self.source.values)[self.source.columns].any(axis=0)
            self.incomplete_rows = np.flatnonzero(holes)
            self.complete = self._incomplete_counts == 0
        self.grand_mean, self.two_levels = self._moment_estimates()
        self.moments = self.two_levels

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def _incomplete_counts(self) -> Ints:
        assert self.source
        return np.diff(np.searchsorted(self.incomplete_rows, self.source.offsets))

    def _moment_estimates(self) -> tuple[Floats, Moments]:
        """Return the rows' mean, and the moments. With equal sizes they are the saturated fit."""
        x, v = self.layout.only_within, self.layout.varying
        size = self.layout.population_size
        rows, clusters = self.rows[:, None, None], self.cluster_count[:, None, None]
        grand_mean, spread = pooled(self.classes, by_rows=True)
        inside = self.classes.scatter[self.classes.offsets[:-1]]
        mean = grand_mean.copy()
        # With one row per cluster only W + B can be known.
        within = np.where(
            rows > clusters, inside / np.maximum(rows - clusters, 1), 0.75 * spread / rows
        )
        within[:, :x, :x] = ((inside + spread) / rows)[:, :x, :x]
        within[:, v:] = within[:, :, v:] = 0
        between = (spread - clusters * within) / rows + (within / size if size else 0)
        if v < len(self.layout.items):
            centre, scatter = pooled(self.classes, by_rows=False)
            mean[:, v:], between[:, v:] = centre[:, v:], (scatter / clusters)[:, v:]
            between[:, :, v:] = between[:, v:].swapaxes(1, 2).copy()
        between[:, :x] = between[:, :, :x] = 0
        return grand_mean, Moments(mean, (within, between))

    @cached_property
    def free_classes(self) -> Bools:
        """Where the saturated model gives each class covariances of its own."""
        equal = (np.diff(self.classes.offsets) == 2) & (self.layout.only_within == 0)
        return equal | (self.layout.levels == 1)

    @cached_property
    def closed_form(self) -> Bools:
        """Where `moments` are the saturated model's maximum."""
        return self.complete & self.free_classes

    @cached_property
    def spanned(self) -> Bools:
        """Where the units' means vary in all directions, as a saturated maximum needs."""
        within, between = self.moments.covariances
        x, size = self.layout.only_within, self.layout.population_size
        seen = between - within / size if size else between
        return is_definite((within + self.mean_size[:, None, None] * seen)[:, x:, x:])

    def unit_means(self) -> list[UnitMeans]:
        """Return how the means of each upper level's units vary."""
        scatter = pooled(self.classes, by_rows=False)[1]
        return [UnitMeans("cluster", self.layout.places(2), scatter, self.cluster_count)]

    @cached_property
    def faults(self) -> Texts:
        """Why a data set cannot be fitted at all."""
        return self._faults()

    def _faults(self) -> Texts:
        layout = self.layout
        x, v = layout.only_within, layout.varying
        within, between = self.two_levels.covariances
        faults = Texts.none(len(self))
        scatter = within
        if 0 < x < v:  # `within` mixes two estimates there, and need not be definite
            scatter = self.classes.scatter[self.classes.offsets[:-1]]
            scatter[:, :x, :x] = self.rows[:, None, None] * within[:, :x, :x]
            scatter = np.where((self.rows > self.cluster_count)[:, None, None], scatter, within)
        if layout.has_slopes:  # a covariate may be the whole of an outcome
            given = np.isin(layout.items, layout.covariates[0])
            scatter = scatter * (given[:, None] == given)
        inside = "Within clusters the" if layout.levels > 1 else "The"
        for where, matrix, names, units in (
            (inside, scatter[:, :v, :v], layout.items[:v], "rows"),
            ("The between-level", between[:, v:, v:], layout.items[v:], "clusters"),
        ):
            text = (
                f"{where} items {{}} are linearly dependent. Remove one that the others determine, "
                f"or use more {units}."
            )
            faults = name_dependent(faults, matrix, names, text)
        variances = np.c_[diagonal(within)[:, :v], diagonal(between)[:, v:]]
        constant = variances <= (1e-14 * self.grand_mean) ** 2
        for i in np.flatnonzero((constant | np.isnan(variances)).any(axis=0))[::-1]:
            name, remedy = layout.items[i], "Remove it from the model"
            faults = faults.put(
                np.isnan(variances[:, i]), f"'{name}' has no values. {remedy}."
            ).put(
                constant[:, i],
                f"'{name}' does not vary within any cluster. {remedy}, or name it at level 2 only."
                if x <= i < v
                else f"'{name}' does not vary: it is constant in every row. {remedy}.",
            )
        if layout.population_size:
            faults = faults.put(
                self.classes.size[self.classes.offsets[1:] - 1] > layout.population_size,
                "A cluster has more rows than population_size. Raise it.",
            )
        few = np.diff(self.clusters.offsets) < 2 if self.clusters else np.zeros(len(self), bool)
        return faults.put(few, "There are fewer than two clusters.")

    @cached_property
    def unpaired(self) -> Texts:
        """Says where two items are never observed in one unit of a level that both have."""
        layout = self.layout
        marked = np.zeros((len(self), len(layout.items)), bool)
        lacking = self._incomplete_counts == self.rows if self.source else False
        for r in np.flatnonzero(lacking & self.usable).tolist():
            assert self.source is not None
            values, columns, offsets = self.source[:3]
            seen = ~np.isnan(values[columns, offsets[r] : offsets[r + 1]])
            # Items come by their lowest level, whose value stands in every row of its unit.
            meet = [np.isin(layout.items, layout.at(layout.lowest(own))) for own in layout.items]
            apart = (1.0 * seen @ seen.T == 0) & np.tril(meet).T
            marked[r, np.argwhere(apart)[:1].ravel()] = True
        text = "The items {} are never observed together, so the saturated model is not identified."
        return name_items(Texts.none(len(self)), marked, layout.items, text)

    @cached_property
    def estimable(self) -> Bools:
        """Where the data are usable, and tell the two levels apart."""
        return self.usable & ((self.rows > self.cluster_count) | (not self.layout.both))

    @cached_property
    def usable(self) -> Bools:
        return self.faults.codes < 0

    @cached_property
    def targets(self) -> Targets:
        """An item that lacks a level has its other level's variance there."""
        usable, unit = self.usable[:, None, None], np.eye(len(self.layout.items))
        within, between = (np.where(usable, matrix, unit) for matrix in self.moments.covariances)
        x, v = self.layout.only_within, self.layout.varying
        within[:, v:, v:], between[:, :x, :x] = between[:, v:, v:], within[:, :x, :x]
        return self._definite_targets(within, between)

    def _definite_targets(self, within: Floats, *upper: Floats) -> Targets:
        """Add enough of W to each upper level's matrix, in place, to make that definite."""
        if self.layout.only_within:
            within[~is_definite(within)] *= np.eye(len(self.layout.items))
        whiten = np.linalg.inv(np.linalg.cholesky(within))
        for matrix in upper:
            least = np.linalg.eigvalsh(whiten @ matrix @ whiten.mT)[:, 0]
            matrix += np.fmax(0.02 / self.mean_size - least, 0)[:, None, None] * within
        return Targets((within, *upper), np.sqrt(diagonal(within + sum(upper))))

    @cached_property
    def base(self) -> Floats:
        """What the deviance has beside the kernels' terms. It is conditional on the covariates."""
        out = np.zeros(len(self))
        for places, matrix, count in zip(
            self.layout.conditioned, self.moments.covariances, self.counts, strict=True
        ):
            if places:
                own = matrix[:, places][:, :, places]
                log_det = np.linalg.slogdet(np.where(self.usable[:, None, None], own, 1.0))[1]
                out -= count * (log_det + len(places) * (1 + math.log(2 * math.pi)))
        if self.layout.varying == len(self.layout.items):
            return out
        return out - self.complete * self.log_sizes

    @cached_property
    def log_sizes(self) -> Floats:
        """Classes hold a between-only variable times the root of the size, which adds this."""
        classes = self.classes
        logs = classes.number * np.log(np.maximum(classes.size, 1))
        between_only = len(self.layout.items) - self.layout.varying
        return between_only * np.add.reduceat(logs, classes.offsets[:-1])

    @cached_property
    def least_deviance(self) -> Floats:
        """The deviance if each class had a mean and covariances of its own."""
        size = self.classes.size
        kinds = (size == 0, self.layout.varying), (size > 0, len(self.layout.items))
        return self._least_deviance(self.classes, kinds)

    def _least_deviance(self, classes: Classes, kinds: Iterable[tuple[Bools, int]]) -> Floats:
        """`kinds` marks classes, and says how many items vary in them."""
        offsets, size, number, _, scatter = classes
        out = np.zeros(len(size))
        for chosen, k in kinds:
            own = chosen & (number > 0) & np.isfinite(scatter).all(axis=(1, 2))
            log_det = np.linalg.slogdet(scatter[own, :k, :k])[1]
            out[own] = number[own] * (log_det + k * np.log(2 * np.pi * np.e / number[own]))
        with np.errstate(invalid="ignore"):  # for a data set that cannot be fitted
            return self.base + np.add.reduceat(out, offsets[:-1])

    @cached_property
    def harmonic_size(self) -> Floats:
        offsets, size, number, _, _ = self.classes
        inverses = number * (size > 0) / np.maximum(size, 1)
        return self.cluster_count / np.add.reduceat(inverses, offsets[:-1])

    @cached_property
    def harmonic_sizes(self) -> Floats:
        """What reliability divides the lower levels' variances by."""
        return self.harmonic_size

    @cached_property
    def class_terms(self) -> Terms:
        return class_terms(self.classes, self.grand_mean)

    @cached_property
    def cluster_terms(self) -> Terms:
        if self.clusters:
            return cluster_terms(self.clusters, self.grand_mean)
        assert self.source is not None
        values, columns, offsets = self.source[:3]
        clusters = reduce(values, columns, np.arange(offsets[-1] + 1), offsets)
        return cluster_terms(clusters, self.grand_mean)

    @cached_property
    def sandwich_factor(self) -> Floats:
        """J / (J - 1) for a single level in J clusters, and otherwise 1."""
        if self.layout.levels > 1 or not self.clusters:
            return np.ones(len(self))
        return 1 + 1 / np.maximum(np.diff(self.clusters.offsets) - 1, 1)

    def patterns(self, r: int, for_scores: bool = False, by_row: bool = False) -> Patterns:
        """Return a data set's rows by cluster and pattern of missing values."""
        key = Patterns, r, for_scores or self.layout.levels > 1, by_row
        return self.once(key, lambda: self._patterns(*key[1:]))

    def _patterns(self, r: int, for_scores: bool, by_row: bool) -> Patterns:
        assert self.source is not None
        values, columns, offsets, bounds = self.source[:4]
        first, last = offsets[r : r + 2]
        if self.clusters and for_scores:
            own = bounds[self.clusters.offsets[r] : self.clusters.offsets[r + 1] + 1] - first
        else:
            own = np.arange(last - first + 1) if for_scores else np.array([0, last - first])
        lent = diagonal(self.moments.between[r])[self.layout.varying :] / 2
        return patterns_of(values[columns, first:last], own, lent, by_row)
