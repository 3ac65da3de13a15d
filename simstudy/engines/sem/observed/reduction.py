"""Reduce a batch to the samples of its groups."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from simstudy.core import Batch, Bools, Floats, Ints
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.model.packing import pack, square, unpack
from simstudy.engines.sem.observed.classes import (
    Classes,
    Clusters,
    classes_of,
    exact_classes,
    one_level_classes,
    reduce,
)
from simstudy.engines.sem.observed.holes import filled
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.observed.selection import Request, Rows, group_labels, select
from simstudy.engines.sem.observed.sites import ThreeLevelSample
from simstudy.engines.sem.settings import CLUSTER, GROUP, SITE
from simstudy.numerics.linalg.batched import diagonal

CLUSTERS = 1000  # in a data set that has exact moments


class Drawn(NamedTuple):
    """What a batch of complete, clustered data offers in place of its rows."""

    items: tuple[str, ...]
    labels: tuple[str, ...]  # of the groups
    clusters: Callable[[], list[Clusters]]  # by group
    sites: Callable[[], list[Ints]] | None = None  # by group, their bounds among the clusters

    def joined(self, parts: Sequence["Drawn"]) -> "Drawn":
        """Return the statistics of several batches, which are laid out as this one is."""

        @cache
        def clusters() -> list[Clusters]:
            return list(map(_joined, zip(*(own.clusters() for own in parts), strict=True)))

        def sites() -> list[Ints]:
            return list(map(_chained, zip(*(p.sites() for p in parts if p.sites), strict=True)))

        return self._replace(clusters=clusters, sites=self.sites and sites)


def _joined(parts: Sequence[Clusters]) -> Clusters:
    offsets, *others = zip(*parts, strict=True)
    return Clusters(_chained(offsets), *map(np.concatenate, others))


def _chained(bounds: Sequence[Ints]) -> Ints:
    """Return the bounds of runs, which each begin at 0, laid end to end."""
    return np.cumsum(np.concatenate([[0], *map(np.diff, bounds)]))


def samples_of(batch: Batch, request: Request) -> dict[str, Sample]:
    """Reduce each group of a batch, once for all the models that use the same rows."""
    return batch.once(
        request, lambda: _from_statistics(batch.statistics, request) or _from_rows(batch, request)
    )


def _from_rows(batch: Batch, request: Request) -> dict[str, Sample]:
    groups = zip(group_labels(batch, request.group) or [""], select(batch, request), strict=True)
    return {label: _reduced(rows, request) for label, rows in groups}


def _from_statistics(drawn: object, request: Request) -> dict[str, Sample]:
    """Return the samples from the statistics that a population offers, if those are enough."""
    layout = request.layout
    samples: dict[str, Sample] = {}
    if not isinstance(drawn, Drawn) or request.derive or request.needs_rows or layout.levels == 1:
        return {}
    if (request.cluster, request.group) != (CLUSTER, None if "" in drawn.labels else GROUP):
        return {}
    if not set(layout.items) <= set(drawn.items) or request.site not in (
        None,
        drawn.sites and SITE,
    ):
        return {}
    order, places = [drawn.items.index(name) for name in layout.items], square(len(drawn.items))
    for g, (label, clusters) in enumerate(zip(drawn.labels, drawn.clusters(), strict=True)):
        offsets, size, mean, scatter = clusters
        if scatter[:, np.diag(places)[order[layout.varying :]]].any():
            return {}  # a between variable varies, which the rows will show
        if layout.items != drawn.items:
            pairs = pack(places[np.ix_(order, order)])
            clusters = Clusters(
                offsets, size, mean.take(order, axis=1), scatter.take(pairs, axis=1)
            )
        if request.site and drawn.sites:
            samples[label] = own = ThreeLevelSample.of(layout, clusters, drawn.sites()[g])
            if diagonal(own.inside)[:, own.in_sites :].any():
                return {}
        else:
            samples[label] = Sample(layout, classes_of(clusters), None, clusters)
    return samples


def _reduced(rows: Rows, request: Request) -> Sample:
    layout, (values, columns, offsets, bounds) = request.layout, rows[:4]
    if not rows.complete:
        values, columns = filled(values, columns, bounds, offsets), np.arange(len(columns))
    clusters = reduce(values, columns, bounds, offsets) if request.cluster else None
    if clusters and rows.sites is not None:
        return ThreeLevelSample.of(layout, clusters, np.searchsorted(bounds, rows.sites), rows)
    if clusters and layout.levels == 2:
        return Sample(layout, classes_of(clusters), rows, clusters)
    return Sample(layout, _of_single_rows(values, columns, offsets), rows, clusters)


def _of_single_rows(values: Floats, columns: Ints, offsets: Ints) -> Classes:
    _, number, mean, scatter = reduce(values, columns, offsets, offsets)
    return one_level_classes(number, mean, unpack(scatter, len(columns)))


def complete_classes(layout: Layout, values: Floats, bounds: Ints, offsets: Ints) -> Classes:
    """Return the statistics of complete items (p, rows), at one or two levels."""
    columns = np.arange(len(values))
    if layout.levels == 1:
        return _of_single_rows(values, columns, offsets)
    return classes_of(reduce(values, columns, bounds, offsets))


def exact_samples(layout: Layout, moments: Sequence[Moments], singletons: bool) -> list[Sample]:
    """Return data sets whose groups have exactly these moments."""
    count = np.full(len(moments[0].mean), CLUSTERS)
    size = np.full_like(count, 1 if singletons or layout.levels == 1 else 20)
    if layout.levels == 3:
        return [_exact_sites(layout, own, size, count) for own in moments]
    for own in moments:
        size = _possible_size(own.within, own.between, size)
    return [
        Sample(layout, exact_classes(m.mean, m.within, m.between, size, count)) for m in moments
    ]


def _is_possible(within: Floats, between: Floats, size: Ints) -> Bools:
    return np.linalg.eigvalsh(within + size[:, None, None] * between)[:, 0] > 0


def _possible_size(within: Floats, between: Floats, size: Ints) -> Ints:
    """Halve the sizes until they suit an indefinite B, as finite clusters give."""
    while (large := (size > 1) & ~_is_possible(within, between, size)).any():
        size = np.where(large, size // 2, size)
    return size


def _exact_sites(layout: Layout, moments: Moments, size: Ints, count: Ints) -> Sample:
    mean, (within, between, top) = moments
    v = len({*layout.at(1), *layout.at(2)})
    size = _possible_size(within[:, :v, :v], between[:, :v, :v], size)
    of_means = between + within / size[:, None, None]
    members = np.where(_is_possible(of_means, top, np.full_like(size, 10)), 10, 2)
    classes = exact_classes(mean, within, between + top, size, count)
    upper = exact_classes(mean, of_means, top, members, count // members)
    return ThreeLevelSample(layout, classes, upper)


def fingerprint(samples: Sequence[Sample]) -> Floats:
    """Return summaries of one data set that tell it from others, whatever the covariates."""
    layout = samples[0].layout
    modelled = ~np.isin(layout.items, list(layout.all_covariates))
    spreads = []
    for sample in samples:
        variances = (
            diagonal(own[0])[modelled] for own in (sample.moments.within, sample.moments.total)
        )
        spreads.append(np.concatenate([*sample.counts, *variances]))
    return np.sort(spreads, axis=0).ravel()
