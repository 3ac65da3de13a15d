"""The reliabilities of sums of ordinal items.

`omega` is that of the sum of the answers (Green and Yang 2009), which is what people score.
`ordinal_omega` is that of the sum of the standardised y*, which nobody observes.
Derivation: docs/methods/ordinal.md, "Reliability".
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from simstudy.core import Estimates, Floats
from simstudy.engines.sem.fitting.ordinal_fit import OrdinalFit
from simstudy.engines.sem.inference.ordinal.intervals import BetweenIntervals
from simstudy.engines.sem.inference.reliability import Share, Shares
from simstudy.engines.sem.inference.share_intervals import Errors
from simstudy.engines.sem.model.moments import Levels, Moments
from simstudy.engines.sem.model.ordinal import OrdinalStructure
from simstudy.numerics.compiled import kernel
from simstudy.numerics.linalg.batched import diagonal, totals
from simstudy.sampling import hermite

NEGLIGIBLE = 1e-17  # a power of a correlation at which the series ends


class Parts(NamedTuple):
    """What is summed, as functions of the items' y*."""

    terms: Floats  # (R, items, orders), their Hermite coefficients
    variances: Floats  # (R, items)
    sds: Floats  # of the y*

    def of(self, items: list[int]) -> "Parts":
        return Parts(*(np.take(own, items, axis=1) for own in self))

    def standardised(self) -> "Parts":
        """Return the standardised y* of the same items."""
        return Parts(np.ones((*self.sds.shape, 1)), np.ones(self.sds.shape), self.sds)

    def covariance(self, covariances: Floats, same: bool = False) -> Floats:
        """Return that of two sums whose y* have these covariances, by Mehler's series.

        If they are the `same` sum, the variances replace the series, which is slow there.
        """
        correlations = covariances / (self.sds[:, :, None] * self.sds[:, None])
        if self.terms.shape[2] > 1:
            correlations = np.where(np.abs(correlations) < 1 + 1e-9, correlations, np.nan)
        found = _mehler(self.terms, np.ascontiguousarray(correlations))
        if same:
            items = np.arange(found.shape[1])
            found[:, items, items] = self.variances
        return totals(found)


@kernel
def _mehler(terms: Floats, correlations: Floats) -> Floats:
    """Return the sum over k of a_k b_k r^k, for each pair of items."""
    count, items, orders = terms.shape
    out = np.zeros((count, items, items))
    for r in range(count):
        for i in range(items):
            for j in range(i + 1):
                total = 0.0
                power = 1.0
                for k in range(orders):
                    power *= correlations[r, i, j]
                    if abs(power) < NEGLIGIBLE:
                        break
                    total += terms[r, i, k] * terms[r, j, k] * power
                out[r, i, j] = total
                out[r, j, i] = total
    return out


class OrdinalShares(Shares):
    structure: OrdinalStructure

    def __init__(self, structure: OrdinalStructure, wanted: Collection[str]) -> None:
        super().__init__(structure, wanted)
        omegas = {name: own for name, own in self._shares.items() if own.kind != "icc"}
        self._shares |= {f"ordinal_{name}": own for name, own in omegas.items()}
        self.names = (*self._shares, *self._items)
        keys = structure.threshold_keys
        self._thresholds = [structure.linear(label, keys) for label in structure.labels]
        self._owners = structure.threshold_items
        rises = [np.abs(np.diff(item.categories)) for item in structure.variables.items]
        self._rises = np.concatenate(rises)  # of the answer, at each threshold

    def _with_skewed_limits(
        self, found: Estimates, shares: dict[int, Share], errors: Errors
    ) -> Estimates:
        """These allow for the bounds of the first two stages too."""
        assert isinstance(errors.fit, OrdinalFit)
        between, own = BetweenIntervals(errors.fit), list(shares)
        return between.put(found, own, lambda at: errors.function(at)[:, own], between.places)

    def of_model(self, theta: Floats, sizes: Sequence[Floats]) -> Floats:
        """A threshold that is NaN is that of an outer category which nobody chose."""
        implied = self.structure.implied(theta)
        cuts = []
        for levels, thresholds in zip(implied, self._thresholds, strict=True):
            moments = Moments.of(levels, len(self.structure.items))
            with np.errstate(all="ignore"):
                own = thresholds(np.nan_to_num(theta)) - moments.mean[:, self._owners]
                own /= np.sqrt(diagonal(moments.total))[:, self._owners]
            cuts.append(np.where(np.isnan(theta) @ thresholds.slopes > 0, hermite.FAR, own))
        return self.of_cut(implied, cuts, sizes)

    def of_cut(
        self, implied: Sequence[Levels], cuts: Sequence[Floats], sizes: Sequence[Floats]
    ) -> Floats:
        """`cuts` are each group's thresholds (R, thresholds), in SDs of y* about its mean."""
        out = self.of_implied(implied, sizes)
        with np.errstate(all="ignore"):
            answers = [self._answers(*group) for group in zip(implied, cuts, strict=True)]
            for i, (name, share) in enumerate(self._shares.items()):
                if share.kind != "icc":
                    g = share.group
                    parts = answers[g].of(share.items)
                    summed = parts.standardised() if name.startswith("ordinal_") else parts
                    out[:, i] = self._omega(share, implied[g], summed, sizes[g])
        return out

    def _omega(self, share: Share, levels: Levels, parts: Parts, size: Floats) -> Floats:
        items = np.array(share.items)
        within, between = (level.covariance[:, items[:, None], items] for level in levels)
        explained = np.zeros((2, *within.shape))
        for k, f in enumerate(share.factors):
            if f is not None:
                loadings = levels[k].total[:, items, f]
                variance = levels[k].covariance[:, f, f, None, None]
                explained[k] = loadings[:, :, None] * loadings[:, None] * variance
        whole = parts.covariance(within + between, same=True)
        of_clusters = parts.covariance(between)
        if share.kind == "omega_within":
            return (parts.covariance(explained[0] + between) - of_clusters) / (whole - of_clusters)
        if share.kind == "omega_between":
            return parts.covariance(explained[1]) / (of_clusters + (whole - of_clusters) / size)
        return parts.covariance(explained[0] + explained[1]) / whole

    def _answers(self, levels: Levels, cuts: Floats) -> Parts:
        """Return the answers to all of a group's items. A continuous one is its own y*."""
        sds = np.sqrt(diagonal(Moments.of(levels, len(self.structure.items)).total))
        terms = np.zeros((*sds.shape, len(hermite.ORDERS)))
        terms[:, :, 0] = sds
        variances = sds**2
        steps = hermite.of_steps(cuts) * self._rises
        for item in np.unique(self._owners):
            own = np.flatnonzero(self._owners == item)
            terms[:, item] = np.transpose(sum(steps[:, :, k] for k in own))
            above = special.ndtr(-cuts[:, own, None])
            both = np.minimum(above, above.swapaxes(1, 2)) - above * above.swapaxes(1, 2)
            variances[:, item] = totals(both * np.outer(self._rises[own], self._rises[own]))
        return Parts(terms, variances, sds)
