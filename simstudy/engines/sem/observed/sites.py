"""The statistics of data of three levels: rows in clusters in sites."""

from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from simstudy.core import Bools, Floats, Ints, Texts
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.observed.classes import Classes, Clusters, classes_of, pooled, reduce
from simstudy.engines.sem.observed.patterns import Patterns, patterns_of
from simstudy.engines.sem.observed.sample import (
    Sample,
    Targets,
    UnitMeans,
    name_dependent,
    name_items,
)
from simstudy.engines.sem.observed.selection import Rows
from simstudy.numerics.linalg.batched import diagonal, is_definite


class Sites(NamedTuple):
    """The clusters of R data sets, sorted by site."""

    offsets: Ints  # (R + 1,), data set r has the sites offsets[r]:offsets[r + 1]
    bounds: Ints  # site k has the clusters bounds[k]:bounds[k + 1]
    clusters: Clusters
    counts: Floats  # (R, 3): the rows, clusters and sites
    most: int  # clusters in a site


class SitePatterns(NamedTuple):
    """One data set with missing values. A site's own variables are seen in its first cluster."""

    clusters: Patterns
    bounds: Ints  # of the sites, in clusters
    lent: Floats  # (p,), the part of `clusters.lent` that is from level 3


class ThreeLevelSample(Sample):
    """`classes` are those of rows in clusters, and `upper` those of cluster means in sites."""

    singletons = (
        "With one row per cluster, or one cluster per site, the levels cannot be told apart. "
        "In cluster, name the lower level's column first."
    )

    def __init__(
        self,
        layout: Layout,
        classes: Classes,
        upper: Classes,
        source: Rows | None = None,
        clusters: Clusters | None = None,
        bounds: Ints | None = None,
    ) -> None:
        super().__init__(layout, classes, source, clusters)
        self.upper = upper
        self.site_count = self.cluster_count - upper.number[upper.offsets[:-1]]
        self.counts = self.rows, self.cluster_count, self.site_count
        self.in_sites = len({*layout.at(1), *layout.at(2)})  # the items that vary within sites
        self.dimensions = layout.varying, self.in_sites, len(layout.items)
        one_size = (np.diff(classes.offsets) == 2) & (np.diff(upper.offsets) == 2)
        self.balanced = self.complete & one_size
        self.sites = None
        if clusters and bounds is not None:
            offsets = np.searchsorted(bounds, clusters.offsets)
            counts = np.stack(self.counts, axis=1)
            self.sites = Sites(offsets, bounds, clusters, counts, int(np.diff(bounds).max()))
        self.inside = upper.scatter[upper.offsets[:-1]]  # of cluster means about their sites'
        self.spread = pooled(upper, by_rows=True)[1]
        self.moments = self._three_levels()

    @classmethod
    def of(
        cls, layout: Layout, clusters: Clusters, bounds: Ints, source: Rows | None = None
    ) -> "ThreeLevelSample":
        """Reduce clusters, of which site k has bounds[k]:bounds[k + 1]."""
        upper = classes_of(_of_means(clusters, bounds))
        return cls(layout, classes_of(clusters), upper, source, clusters, bounds)

    def _named(self, level: int) -> Bools:
        """Mark the cells of the items that a level names."""
        named = np.array([name in self.layout.at(level) for name in self.layout.items])
        return named[:, None] & named

    def _three_levels(self) -> Moments:
        """Return the analysis of variance of the cluster means, less what rows add to it."""
        clusters, sites = (count[:, None, None] for count in self.counts[1:])
        v = self.in_sites
        mean, (within, _) = self.two_levels
        lower = np.where(
            clusters > sites,
            self.inside / np.maximum(clusters - sites, 1),
            0.75 * self.spread / clusters,
        )
        flat = ~self._named(3).diagonal()
        lower = np.where(flat[:, None] & flat, (self.inside + self.spread) / clusters, lower)
        lower[:, v:] = lower[:, :, v:] = 0
        top = (self.spread - sites * lower) / clusters
        if v < len(flat):
            centre, scatter = pooled(self.upper, by_rows=False)
            mean = np.hstack([mean[:, :v], centre[:, v:]])
            top[:, v:] = (scatter / sites)[:, v:]
            top[:, :, v:] = top[:, v:].swapaxes(1, 2).copy()
        between = lower - within / self.harmonic_size[:, None, None]
        return Moments(
            mean, (within, np.where(self._named(2), between, 0), np.where(self._named(3), top, 0))
        )

    @cached_property
    def strata(self) -> Classes:
        """Where sizes are equal: rows about cluster means, those about site means, and those."""
        first, upper = self.classes.offsets[:-1], self.upper.offsets[:-1]
        n = self.classes.size[first + 1]

        def stacked(rows: Floats, means: Floats, scale: Floats | float = 1.0) -> Floats:
            parts = rows[first], scale * means[upper], scale * means[upper + 1]
            return np.stack(parts, axis=1).reshape(-1, *rows.shape[1:])

        return Classes(
            3 * np.arange(len(self) + 1),
            stacked(self.classes.size, np.maximum(self.upper.size, 1), n),
            stacked(self.classes.number, self.upper.number),
            stacked(self.classes.centre, self.upper.centre),
            stacked(self.classes.scatter, self.upper.scatter, n[:, None, None]),
        )

    @cached_property
    def site_strata(self) -> tuple[Floats, Floats, Floats]:
        """Where sizes are equal: each site's packed scatter in the lower strata, and its mean."""
        assert self.sites is not None
        _, bounds, clusters = self.sites[:3]
        _, _, mean, scatter = _of_means(clusters, bounds)
        within = np.add.reduceat(clusters.scatter, bounds[:-1])
        return within, clusters.size[bounds[:-1], None] * scatter, mean

    @cached_property
    def closed_form(self) -> Bools:
        first, second, third = map(set, self.layout.named)
        return self.balanced & (first <= second <= third)

    @cached_property
    def least_deviance(self) -> Floats:
        stratum = np.arange(3 * len(self)) % 3
        kinds = ((stratum == s, k) for s, k in enumerate(self.dimensions))
        return self._least_deviance(self.strata, kinds)

    @cached_property
    def log_sizes(self) -> Floats:
        of_clusters = (self.in_sites - self.layout.varying) * self.cluster_count
        of_sites = (len(self.layout.items) - self.in_sites) * self.site_count
        logs = of_clusters * np.log(self.mean_size) + of_sites * np.log(self.rows / self.site_count)
        return self.balanced * logs

    @cached_property
    def _cluster_scatter(self) -> Floats:
        """The scatter of cluster means about whatever the model has above them."""
        flat = ~self._named(3).diagonal()
        apart = (flat[:, None] & flat) | (self.cluster_count == self.site_count)[:, None, None]
        return self.inside + apart * self.spread

    def unit_means(self) -> list[UnitMeans]:
        free = np.maximum(self.cluster_count - self.site_count + 1, 2)
        sites = pooled(self.upper, by_rows=False)[1]
        return [
            UnitMeans("cluster", self.layout.places(2), self._cluster_scatter, free),
            UnitMeans("site", self.layout.places(3), sites, self.site_count),
        ]

    @cached_property
    def spanned(self) -> Bools:
        levels = (own.scatter[:, own.places][:, :, own.places] for own in self.unit_means())
        return np.logical_and.reduce([is_definite(scatter) for scatter in levels])

    def _faults(self) -> Texts:
        items, faults = self.layout.items, Texts.none(len(self))
        v, w = self.layout.varying, self.in_sites
        text = (
            "{} items {{}} are linearly dependent. Remove one that the others determine, or "
            "use more {}."
        )
        of_clusters = self._cluster_scatter[:, v:w, v:w]
        of_sites = self.moments.covariances[2][:, w:, w:]
        faults = name_dependent(
            faults, of_clusters, items[v:w], text.format("Within sites the", "clusters")
        )
        faults = name_dependent(faults, of_sites, items[w:], text.format("The level-3", "sites"))
        least = (1e-14 * self.grand_mean[:, v:w]) ** 2 * self.cluster_count[:, None]
        text = (
            "{} does not vary within any site. Remove it from the model, or name it at level 3 "
            "only."
        )
        faults = name_items(faults, diagonal(of_clusters) <= least, items[v:w], text)
        faults = faults.put_all(super()._faults())
        return faults.put(self.site_count < 2, "There are fewer than two sites.")

    @cached_property
    def estimable(self) -> Bools:
        apart = self.usable.copy()
        for low, high in combinations(range(3), 2):
            if set(self.layout.named[low]) & set(self.layout.named[high]):
                apart &= self.counts[low] > self.counts[high]
        return apart

    @cached_property
    def _own_variances(self) -> Floats:
        """Each item's variance at its lowest level."""
        variances = np.stack([diagonal(matrix) for matrix in self.moments.covariances], axis=2)
        lowest = [self.layout.lowest(name) - 1 for name in self.layout.items]
        return variances[:, range(len(lowest)), lowest]

    @cached_property
    def targets(self) -> Targets:
        """An item that lacks a level has the variance of its lowest there."""
        usable, unit = self.usable[:, None, None], np.eye(len(self.layout.items))
        filler = self._own_variances[:, :, None] * unit
        matrices = (
            np.where(usable, np.where(self._named(k), matrix, filler), unit)
            for k, matrix in enumerate(self.moments.covariances, 1)
        )
        return self._definite_targets(*matrices)

    @cached_property
    def harmonic_sizes(self) -> Floats:
        assert self.sites is not None
        offsets, bounds, clusters = self.sites[:3]
        return site_sizes(clusters.size, bounds, offsets)

    def site_patterns(self, r: int, by_row: bool = False) -> SitePatterns:
        assert self.sites is not None
        bounds = self.sites.bounds[self.sites.offsets[r] : self.sites.offsets[r + 1] + 1]
        patterns = self.patterns(r, by_row=by_row)
        of_sites = np.arange(len(patterns.lent)) >= self.in_sites
        return SitePatterns(patterns, bounds - bounds[0], patterns.lent * of_sites)

    def _patterns(self, r: int, for_scores: bool, by_row: bool) -> Patterns:
        assert self.source is not None and self.source.sites is not None and self.clusters
        values, columns, offsets, bounds = self.source[:4]
        first, last = offsets[r : r + 2]
        own = bounds[self.clusters.offsets[r] : self.clusters.offsets[r + 1] + 1]
        values = values[columns, first:last]
        values[self.in_sites :, own[:-1][~np.isin(own[:-1], self.source.sites)] - first] = np.nan
        lent = self._own_variances[r, self.layout.varying :] / 2
        return patterns_of(values, own - first, lent, by_row)


def _of_means(clusters: Clusters, bounds: Ints) -> Clusters:
    """Reduce the clusters' means to their sites', as rows are to their clusters'."""
    means = np.ascontiguousarray(clusters.mean.T)
    return reduce(means, np.arange(len(means)), bounds, clusters.offsets)


def site_sizes(sizes: Floats, bounds: Ints, offsets: Ints) -> Floats:
    """Return what divides a level's variance in a unit's mean, on average, in each data set.

    The rows (3, R) are for rows in a cluster, clusters in a site, and rows in a site, whose mean is
    that of its cluster means.
    """
    members = np.diff(bounds)
    inverses = np.add.reduceat(1 / sizes, bounds[:-1])
    sums = np.add.reduceat([inverses, 1 / members, inverses / members**2], offsets[:-1], axis=1)
    return np.array([np.diff(bounds[offsets]), np.diff(offsets), np.diff(offsets)]) / sums
