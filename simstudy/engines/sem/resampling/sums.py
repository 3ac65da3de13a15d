"""Resamples as the sums of their units, which is all that normal ML needs of complete data.

Derivation: docs/methods/resampling.md, "Sums in place of rows".
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints, Units
from simstudy.engines.sem.model.layout import Layout
from simstudy.engines.sem.model.packing import triangle, unpack
from simstudy.engines.sem.observed.classes import Clusters, classes_of, one_level_classes, reduce
from simstudy.engines.sem.observed.sample import Sample
from simstudy.numerics.compiled import kernel
from simstudy.numerics.linalg import vectors

MOST_PRODUCTS = 20_000_000  # of a single level's rows, to keep


class Totals(NamedTuple):
    """One group of a single level, in K resamples."""

    rows: Floats  # (K,)
    mean: Floats  # (K, p)
    scatter: Floats  # (K, p, p)


class Sums(NamedTuple):
    """What resamples offer in place of their rows."""

    groups: list[Totals] | list[Clusters]

    def samples(self, layout: Layout) -> list[Sample]:
        return [
            Sample(layout, one_level_classes(*own) if isinstance(own, Totals) else classes_of(own))
            for own in self.groups
        ]


def sums_of(values: Floats, units: Units, levels: int) -> Callable[[Ints], Sums] | None:
    """Reduce complete `values` (p, rows), which are in the order of the units."""
    p, count = values.shape
    strata = [slice(*ends) for ends in pairwise(np.r_[0, np.cumsum(units.strata)])]
    if levels > 1:
        _, size, mean, scatter = reduce(values, np.arange(p), units.bounds, np.array([0, count]))

        def picked(picks: Ints) -> Clusters:
            own = picks.ravel()
            offsets = picks.shape[1] * np.arange(len(picks) + 1)
            return Clusters(offsets, size[own], mean.take(own, axis=0), scatter.take(own, axis=0))

        return lambda picks: Sums([picked(picks[:, own]) for own in strata])
    if count * p * p > 2 * MOST_PRODUCTS:
        return None
    centre, (first, second) = values.mean(axis=1), triangle(p)
    centred = values - centre[:, None]
    terms = np.vstack([np.ones(count), centred, centred[first] * centred[second]])
    terms = np.add.reduceat(terms, units.bounds[:-1], axis=1)

    def totals(picks: Ints, own: slice) -> Totals:
        sums = _summed(terms, picks, own.start, own.stop)
        rows, shift = sums[:, 0], sums[:, 1 : p + 1] / sums[:, :1]
        scatter = sums[:, p + 1 :] - shift[:, first] * sums[:, 1 + second]
        # What rounding leaves of a variable that is constant in a resample is no variance.
        scatter[np.abs(scatter) < 1e-11 * np.abs(sums[:, p + 1 :])] = 0.0
        return Totals(rows, centre + shift, unpack(scatter, p))

    return lambda picks: Sums([totals(picks, own) for own in strata])


@kernel
def _summed(terms: Floats, picks: Ints, first: int, last: int) -> Floats:
    """Add up the `terms` (m, J) of the units that each resample picks among first:last."""
    sums, copies = np.empty((len(picks), len(terms))), np.empty(terms.shape[1])
    for k in range(len(picks)):
        copies[first:last] = 0.0
        for j in picks[k, first:last]:
            copies[np.uint64(j)] += 1.0
        for i in range(len(terms)):
            sums[k, i] = vectors.dot(copies[first:last], terms[i, first:last])
    return sums
