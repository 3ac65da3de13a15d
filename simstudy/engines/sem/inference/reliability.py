"""Shares of variance: the ICCs of items and factors, and Lai's (2021) reliabilities of sums."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import special

from simstudy.core import Estimates, Floats, InputError
from simstudy.engines.sem.fitting.fitted import Fitted
from simstudy.engines.sem.inference.assessment import Assessment
from simstudy.engines.sem.inference.by_group import with_errors_by_group
from simstudy.engines.sem.model.moments import Levels, Moments
from simstudy.engines.sem.model.structure import Structure
from simstudy.models.lavaan import ram
from simstudy.models.lavaan.syntax.parameters import LEVELS, Parameter, group_suffix
from simstudy.models.lavaan.syntax.table import Table
from simstudy.numerics.linalg.batched import diagonal
from simstudy.numerics.linalg.blocks import Covariances
from simstudy.numerics.statistics import Z_95, joined, wald
from simstudy.numerics.variance_intervals import limits_by_odds

ICCS = {2: "icc", 3: "site_icc"}  # the share of each upper level
# The shares that rise with an upper factor's variance, and that factor's level.
LEVEL_OF = {"icc": 2, "omega_between": 2, "site_icc": 3, "omega_site": 3}
OF_A_LEVEL = ("alpha", "composite", "h")
ROUNDING = 1e-12  # of a share, as when a level has no residuals


class Share(NamedTuple):
    kind: str
    group: int
    items: list[int]
    factors: tuple[int | None, ...]  # their places at each level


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


def _of_a_level(kind: str, level: ram.Implied, items: list[int], factor: int) -> Floats:
    """Return a coefficient of Geldhof, Preacher and Zyphur (2014), from one level's moments."""
    covariance = level.covariance[:, items][:, :, items]
    variances, whole = diagonal(covariance), covariance.sum(axis=(1, 2))
    loadings, variance = level.total[:, items, factor], level.covariance[:, factor, factor]
    count = np.float64(len(items))
    with np.errstate(all="ignore"):
        found: Floats = {
            "alpha": count / (count - 1) * (1 - variances.sum(axis=1) / whole),
            "composite": loadings.sum(axis=1) ** 2 * variance / whole,
            "h": _maximal(covariance, level.covariance[:, items, factor], variance),
        }[kind]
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

    def of_implied(self, implied: Sequence[Levels], sizes: Sequence[Floats]) -> Floats:
        count = len(implied[0][0].mean)
        out = np.empty((count, len(self._shares)))
        for i, (kind, g, items, factors) in enumerate(self._shares.values()):
            if kind in OF_A_LEVEL:
                k, place = next((k, f) for k, f in enumerate(factors) if f is not None)
                out[:, i] = _of_a_level(kind, implied[g][k], items, place)
                continue
            variance, true, observed = np.zeros((3, 3, count))
            for k, ((total, covariance, _), f) in enumerate(zip(implied[g], factors, strict=True)):
                observed[k] = sum(covariance[:, a, b] for a in items for b in items)
                if f is not None:
                    variance[k] = covariance[:, f, f]
                    true[k] = sum(total[:, a, f] for a in items) ** 2 * variance[k]
            # Rows in a cluster, and with three levels clusters in a site, and rows in a site.
            n, *of_sites = np.atleast_2d(sizes[g])
            with np.errstate(all="ignore"):
                error = sum(observed[1 - k] / size for k, size in enumerate(of_sites))
                out[:, i] = {
                    "icc": variance[1] / variance.sum(axis=0),
                    "site_icc": variance[2] / variance.sum(axis=0),
                    "omega_within": true[0] / observed[0],
                    "omega_between": true[1] / (observed[1] + observed[0] / n),
                    "omega_site": true[2] / (observed[2] + error),
                    "omega_overall": true.sum(axis=0) / observed.sum(axis=0),
                }[kind]
        return out

    def estimates(self, fit: Fitted, assessed: Assessment) -> Estimates:
        """Return the shares. Those of items are the saturated model's, and have no errors.

        What is held on a bound has no error, and the interval that it would have without it.
        """
        est, se = self._with_errors(fit, assessed, fit.covariance)
        errors = se
        if (held := fit.on_bound[:, None] & ~(se > 0)).any():
            unbounded = self._with_errors(fit, assessed, fit.unbounded_covariance())[1]
            errors = np.where(held, unbounded, se)
        found = wald(tuple(self._shares), est, errors)
        upper = {i: own for i, own in enumerate(self._shares.values()) if own.kind in LEVEL_OF}
        found = _on_logit_scale(found, but=list(upper))
        if upper:
            found = self._with_skewed_limits(found, upper, fit, assessed)
        found = replace(found, se=se)
        if not self._items:
            return found
        iccs = item_iccs(self.structure, assessed.saturated)
        return joined(found, wald(self._items, iccs, np.nan * iccs))

    def _with_errors(
        self, fit: Fitted, assessed: Assessment, covariance: Covariances
    ) -> tuple[Floats, Floats]:
        groups = [share.group for share in self._shares.values()]
        shares = partial(self.of_model, sizes=assessed.sizes)
        around = fit.theta, covariance, fit.found.unit
        return with_errors_by_group(self.structure, shares, groups, *around)

    def _with_skewed_limits(
        self, found: Estimates, shares: dict[int, Share], fit: Fitted, assessed: Assessment
    ) -> Estimates:
        """Replace the symmetric limits of the upper factors' `shares`, by their columns.

        With few clusters a variance's sandwich error is too small just where its estimate is, so
        the limits take the likelihood's own error if that is larger.
        """
        errors = found.se
        if fit.settings.estimator == "MLR":
            errors = np.fmax(errors, self._with_errors(fit, assessed, fit.inverse_information())[1])
        for i, share in shares.items():
            level, counts = LEVEL_OF[share.kind], fit.samples[share.group].counts
            units = np.maximum(counts[level - 1] - sum(counts[level:]), 1)
            fixed = 1 + len(self.structure.layout.conditioned[level - 1])
            kept = np.maximum(units - fixed, 1) / units
            est, se = found.est[:, i], errors[:, i]
            own = (est < 1) & (se > 0)
            limits = limits_by_odds(est[own], se[own], units[own], kept[own])
            found.lower[own, i], found.upper[own, i] = limits
        return found


def _on_logit_scale(found: Estimates, but: list[int]) -> Estimates:
    """Make symmetric intervals normal on the logit scale, unless they reach 0 or 1.

    A true share may be either, which a logit interval never holds.
    """
    inside = (found.lower > 0) & (found.upper < 1)
    inside[:, but] = False
    share = found.est[inside]
    reach = Z_95 * found.se[inside] / (share * (1 - share))
    found.lower[inside] = special.expit(special.logit(share) - reach)
    found.upper[inside] = special.expit(special.logit(share) + reach)
    return found
