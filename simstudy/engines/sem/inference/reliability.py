"""Shares of variance: the ICCs of items and factors, and Lai's (2021) reliabilities of sums."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from simstudy.core import Estimates, Floats, InputError
from simstudy.engines.sem.fitting.fitted import Fitted
from simstudy.engines.sem.inference.assessment import Assessment
from simstudy.engines.sem.inference.covariates import SampledCovariates
from simstudy.engines.sem.inference.share_intervals import Errors, on_logit_scale, units_of
from simstudy.engines.sem.model.moments import Levels, Moments
from simstudy.engines.sem.model.structure import Structure
from simstudy.models.lavaan import ram
from simstudy.models.lavaan.syntax.parameters import LEVELS, Parameter, group_suffix
from simstudy.models.lavaan.syntax.table import Table
from simstudy.numerics.linalg.batched import diagonal, totals
from simstudy.numerics.statistics import joined, wald
from simstudy.numerics.variance_intervals import limits_by_odds, limits_of_ratio

ICCS = {2: "icc", 3: "site_icc"}  # the share of each upper level
# The shares that rise with an upper factor's variance, and that factor's level.
LEVEL_OF = {"icc": 2, "omega_between": 2, "site_icc": 3, "omega_site": 3}
OF_A_SUM = ("alpha", "composite")  # ratios to the variance of the items' sum at one level
OF_A_LEVEL = (*OF_A_SUM, "h")
ROUNDING = 1e-12  # of a share, as when a level has no residuals


class Share(NamedTuple):
    kind: str
    group: int
    items: list[int]
    factors: tuple[int | None, ...]  # their places at each level

    @property
    def lowest(self) -> tuple[int, int]:
        """The lowest level that has a factor, and that factor's place."""
        return next((k, f) for k, f in enumerate(self.factors, 1) if f is not None)


def harmonic_mean(sizes: np.ndarray) -> float:
    return float(len(sizes) / (1 / sizes).sum())


def item_iccs(structure: Structure, moments: Sequence[Moments]) -> Floats:
    """Return, by group, each upper level's share of the items that have several levels."""
    shares = [
        own.covariances[k - 1][:, i, i] / own.total[:, i, i]
        for own in moments
        for k, i in structure.layout.shared
    ]
    return np.stack(shares, axis=1)


def _loadings(table: Table, level: int) -> dict[str, dict[str, Parameter]]:
    """Return the loadings of each factor that items alone indicate."""
    block = table.at(level)
    found = {
        f: {r.rhs: r for r in block.rows if (r.lhs, r.op) == (f, "=~") and r.value != 0}
        for f in block.latent
    }
    return {f: own for f, own in found.items() if own and not own.keys() & set(block.latent)}


def _ties(first: dict[str, Parameter], second: dict[str, Parameter]) -> int:
    """Count the loadings that two factors have in common, by label or by value."""
    pairs = ((row, second[item]) for item, row in first.items())
    return sum(a.label == b.label is not None or a.value == b.value is not None for a, b in pairs)


def _maximal(covariance: Floats, with_factor: Floats, variance: Floats) -> Floats:
    """Return the factor's squared correlation with the best weighted sum of its items."""
    known = np.isfinite(covariance).all(axis=(1, 2))
    inverse = np.full_like(covariance, np.nan)
    inverse[known] = np.linalg.pinv(covariance[known], ROUNDING, hermitian=True)
    explained: Floats = np.einsum("ri,rij,rj->r", with_factor, inverse, with_factor)
    return explained / variance


def _of_a_sum(share: Share, levels: Levels) -> tuple[Floats, Floats]:
    """Return what alpha or composite reliability takes as true of a sum's variance, and that."""
    (k, factor), items = share.lowest, share.items
    level = levels[k - 1]
    covariance = level.covariance[:, items][:, :, items]
    whole, count = totals(covariance), np.float64(len(items))
    if share.kind == "alpha":
        return count / (count - 1) * (whole - totals(diagonal(covariance))), whole
    loadings = level.total[:, items, factor]
    return totals(loadings) ** 2 * level.covariance[:, factor, factor], whole


@np.errstate(all="ignore")
def _of_a_level(share: Share, levels: Levels) -> Floats:
    """Return a coefficient of Geldhof, Preacher and Zyphur (2014), from one level's moments."""
    if share.kind in OF_A_SUM:
        found = np.divide(*_of_a_sum(share, levels))
    else:
        (k, f), items = share.lowest, share.items
        own = levels[k - 1].covariance
        found = _maximal(own[:, items][:, :, items], own[:, items, f], own[:, f, f])
    return np.where(abs(found - 1) < ROUNDING, 1.0, found)


class Shares:
    """The shares that `wanted` asks for: any of "icc", "reliability" and "level_reliability".

    A within factor is paired with each upper level's factor of the same items that it shares most
    loadings with. They have ICCs only if they share at least two, and so a metric.
    """

    def __init__(self, structure: Structure, wanted: Collection[str]) -> None:
        self.structure, layout = structure, structure.layout
        self._shares: dict[str, Share] = {}
        if "icc" in wanted and not layout.shared:
            raise InputError("ICCs need variables that are named at both levels. Name some.")
        for g, (label, table) in enumerate(structure.table.groups.items() if wanted else ()):
            self._add_group(g, table, group_suffix(label), wanted)
        has_none = all("icc" in s.kind for s in self._shares.values())
        if has_none and any("reliability" in kind for kind in wanted):
            raise InputError("reliability needs a factor that items indicate. Define one with =~.")
        self._items = tuple(
            f"{ICCS[k]}({layout.items[i]})" + group_suffix(label)
            for label in (structure.labels if "icc" in wanted else ())
            for k, i in layout.shared
        )
        self.names = (*self._shares, *self._items)

    def _add_group(self, g: int, table: Table, suffix: str, wanted: Collection[str]) -> None:
        items, layout = self.structure.items, self.structure.layout
        loadings = {k: _loadings(table, k) for k in layout.numbers}
        places = {k: ram.variables(table, items, k) for k in layout.numbers}

        def add(kind: str, f: str, own: Collection[str], factors: dict[int, str]) -> None:
            if ("icc" if "icc" in kind else "reliability") in wanted:
                name = f"{kind if layout.levels > 1 else 'omega'}({f}){suffix}"
                at = tuple(places[k][factors[k]] if k in factors else None for k in places)
                self._shares[name] = Share(kind, g, [items.index(item) for item in own], at)

        for f, own in loadings[1].items():
            add("omega_within", f, own, {1: f})
            partners, tied = {1: f}, True
            for k in layout.numbers[1:]:
                ties = {
                    other: _ties(own, rows)
                    for other, rows in loadings[k].items()
                    if rows.keys() == own.keys()
                }
                if ties:
                    partners[k] = max(ties, key=ties.__getitem__)
                    tied &= ties[partners[k]] >= min(2, len(own))
            if len(partners) > 1:
                add("omega_overall", f, own, partners)
                for k in list(partners)[1:] if tied else ():
                    add(ICCS[k], f, own, partners)
        for k in layout.numbers[1:]:
            for f, own in loadings[k].items():
                add(f"omega_{LEVELS[k - 1]}", f, own, {k: f})
        for k, kind in product(layout.numbers, OF_A_LEVEL) if "level_reliability" in wanted else ():
            for f, own in loadings[k].items():
                name = f"{kind}{f'_{LEVELS[k - 1]}' * (layout.levels > 1)}({f}){suffix}"
                at = tuple(places[k][f] if level == k else None for level in places)
                self._shares[name] = Share(kind, g, [items.index(item) for item in own], at)

    def of_model(self, theta: Floats, sizes: Sequence[Floats]) -> Floats:
        """Return the factors' shares, for each group's harmonic mean sizes."""
        return self.of_implied(self.structure.implied(theta), sizes)

    @np.errstate(all="ignore")
    def of_implied(self, implied: Sequence[Levels], sizes: Sequence[Floats]) -> Floats:
        count = len(implied[0][0].mean)

        @cache
        def of_sum(g: int, *items: int) -> Floats:
            """Return the variance of the items' sum at each of three levels."""
            variances = np.zeros((3, count))
            for k, level in enumerate(implied[g]):
                variances[k] = sum(level.covariance[:, a, b] for a in items for b in items)
            return variances

        out = np.empty((count, len(self._shares)))
        for i, share in enumerate(self._shares.values()):
            kind, g, items, factors = share
            if kind in OF_A_LEVEL:
                out[:, i] = _of_a_level(share, implied[g])
                continue
            variance = np.zeros((3, count))
            for k, (level, f) in enumerate(zip(implied[g], factors, strict=True)):
                variance[k] = 0.0 if f is None else level.covariance[:, f, f]
            if kind in ICCS.values():
                out[:, i] = variance[LEVEL_OF[kind] - 1] / variance.sum(axis=0)
                continue
            observed, true = of_sum(g, *items), np.zeros((3, count))
            for k, (level, f) in enumerate(zip(implied[g], factors, strict=True)):
                if f is not None:
                    true[k] = sum(level.total[:, a, f] for a in items) ** 2 * variance[k]
            # Rows in a cluster, and with three levels clusters in a site, and rows in a site.
            n, *of_sites = np.atleast_2d(sizes[g])
            error = sum(observed[1 - k] / size for k, size in enumerate(of_sites))
            out[:, i] = {
                "omega_within": true[0] / observed[0],
                "omega_between": true[1] / (observed[1] + observed[0] / n),
                "omega_site": true[2] / (observed[2] + error),
                "omega_overall": true.sum(axis=0) / observed.sum(axis=0),
            }[kind]
        return out

    def estimates(
        self, fit: Fitted, assessed: Assessment, covariates: SampledCovariates | None
    ) -> Estimates:
        """Return the shares. Those of items are the saturated model's, and have no errors.

        What is held on a bound has no error, and the interval that it would have without it.
        """
        names, shares = tuple(self._shares), list(self._shares.values())

        def function(theta: Floats) -> Floats:
            times = len(theta) // len(fit)
            return self.of_model(theta, [np.tile(own, times) for own in assessed.sizes])

        errors = Errors(fit, function, [own.group for own in shares], covariates)
        given = errors.unbounded(fit.on_bound[:, None] & ~(errors.se > 0))
        upper = {i: own for i, own in enumerate(shares) if own.kind in LEVEL_OF}
        sums = {
            i: own for i, own in enumerate(shares) if own.kind in OF_A_SUM and own.lowest[0] > 1
        }
        found = on_logit_scale(wald(names, errors.est, errors.widened(given)), [*upper, *sums])
        if upper:
            found = self._with_skewed_limits(found, upper, errors)
        if sums:
            found = self._with_limits_of_ratios(found, sums, errors)
        found = replace(found, se=errors.se, pvalue=wald(names, errors.est, given).pvalue)
        if not self._items:
            return found
        iccs = item_iccs(self.structure, assessed.saturated)
        return joined(found, wald(self._items, iccs, np.nan * iccs))

    def _with_skewed_limits(
        self, found: Estimates, shares: dict[int, Share], errors: Errors
    ) -> Estimates:
        """Replace the symmetric limits of the upper factors' `shares`, by their columns."""
        for i, share in shares.items():
            units, kept = units_of(errors.fit, share.group, LEVEL_OF[share.kind])
            est, se = found.est[:, i], found.se[:, i]
            own = (est < 1) & (se > 0)
            normal = None if errors.normal is None else errors.normal[own, i]
            limits = limits_by_odds(est[own], se[own], units[own], kept[own], normal)
            found.lower[own, i], found.upper[own, i] = limits
        return found

    def _with_limits_of_ratios(
        self, found: Estimates, shares: dict[int, Share], errors: Errors
    ) -> Estimates:
        """Likewise for an upper level's alpha and composite, whose denominator is uncertain too.

        Bounds on some residual variances bias these, and errors that count the bounds hide that.
        """

        def parts(theta: Floats) -> Floats:
            implied = self.structure.implied(theta)
            with np.errstate(all="ignore"):
                pairs = [_of_a_sum(own, implied[own.group]) for own in shares.values()]
            return np.column_stack(
                [x for true, whole in pairs for x in (true, whole, whole - true)]
            )

        groups = [share.group for share in shares.values() for _ in range(3)]
        of_parts = Errors(errors.fit, parts, groups, errors.covariates)
        se = of_parts.widened(of_parts.unbounded(errors.fit.on_bound[:, None]))
        for j, (i, share) in enumerate(shares.items()):
            own, three = found.se[:, i] > 0, slice(3 * j, 3 * j + 3)
            units, kept = units_of(errors.fit, share.group, share.lowest[0])
            normal = None if of_parts.normal is None else of_parts.normal[:, three].T
            contrasts = max(len(share.items) - 1, 1)
            lower, upper = limits_of_ratio(
                of_parts.est[:, three].T, se[:, three].T, normal, units, contrasts, kept
            )
            # Past 0 and 1, where they may be infinite, they go no further than the symmetric ones.
            found.lower[own, i] = np.fmax(lower, np.minimum(found.lower[:, i], 0))[own]
            found.upper[own, i] = np.fmin(upper, np.maximum(found.upper[:, i], 1))[own]
        return found
