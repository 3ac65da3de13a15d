"""Kenward and Roger's (1997) covariance and F tests, without second derivatives of V.

Derivation: docs/methods/trials.md, "Kenward-Roger".
"""

from typing import Any

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.derivatives import add_quadratics, first_pairs, half
from simstudy.engines.mixed.gaussian.likelihood import Point
from simstudy.engines.mixed.gaussian.links import Links
from simstudy.engines.mixed.gaussian.small_samples.satterthwaite import Satterthwaite
from simstudy.engines.mixed.gaussian.solve import Work, solve, whiten, workspace
from simstudy.engines.mixed.inference.effects import Reference
from simstudy.numerics.compiled import helper, helper_in_place, kernel
from simstudy.numerics.simd.lanes import clear
from simstudy.numerics.simd.padded import add_product, dot
from simstudy.numerics.statistics import quadratic_forms


class KenwardRoger(Satterthwaite):
    """For one row, the df are Satterthwaite's formula with Kenward and Roger's `spread`."""

    def joint(self, rows: Floats) -> Reference:
        _, changes, spread, df = self.sensitivity
        q = len(rows)
        directions = self.independent(rows)[:, None]
        shares = directions @ changes @ directions.mT  # K
        traces = np.trace(shares, axis1=2, axis2=3)[:, None]
        entries = np.ascontiguousarray(shares.reshape(*shares.shape[:2], q * q).mT)
        a1 = quadratic_forms(traces, spread)[:, 0] + 2 * q**2 / df
        a2 = quadratic_forms(entries, spread).sum(axis=1) + 2 * q / df
        g = ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
        h = (a1 + 6 * a2) / (2 * q * (3 * q + 2 - 2 * g))
        ratio = (1 - a2 / q) ** 2 * (1 + g * h) / ((1 - (q - g) * h) ** 2 * (1 - (q + 2 - g) * h))
        df2 = 4 + (q + 2) / (ratio - 1)
        scale = (1 - a2 / q) * df2 / (df2 - 2)
        # A balanced design's law is exact. It stands in where the matched moments give none.
        matched = (df2 > 0) & (df2 < np.inf) & (scale > 0) & (np.abs(a1 / a2 - q) > 1e-6)
        return Reference(np.where(matched, df2, 2 * q / a2), np.where(matched, scale, 1.0))


@helper_in_place
def add_within_units(work: Work, pairs: Ints, weights: Floats, out: Floats) -> None:
    """Add weights[a, b] (E_a s)' zz (E_b s) over the units of Z, whose scores s are `zc`."""
    zz, zc, first = work.products.zz, work.products.zc, work.shape.first
    moved = work.along[0]
    start, stop = first_pairs(work.shape, pairs)
    for a in range(start, stop):
        for b in range(start, stop):
            weight = weights[a, b] * half(pairs, a) * half(pairs, b)
            for side in range(4):
                i = pairs[a, side % 2] - first
                j = pairs[a, 1 - side % 2] - first
                k = pairs[b, side // 2] - first
                n = pairs[b, 1 - side // 2] - first
                for c in range(len(out)):
                    clear(moved)
                    add_product(moved, weight, zc[i, c], zz[j, k])
                    for d in range(len(out)):
                        out[c, d] += dot(moved, zc[n, d])


@helper
def add_through_others(
    links: Links | None, work: Work, pairs: Ints, weights: Floats, out: Floats
) -> None:
    """Add the terms that pass through U."""
    if links is None:
        return
    add_quadratics(links, work, pairs, np.empty((len(pairs), len(out), len(out))))
    reach, left = work.linked.reach, work.linked.left
    start, stop = first_pairs(work.shape, pairs)
    for a in range(len(pairs)):
        for b in range(len(pairs)):
            one, other = (a, b) if start <= a < stop else (b, a)
            for c in range(len(out)):
                for d in range(len(out)):
                    out[c, d] += weights[a, b] * dot(reach[one, c], left[other, d])


@kernel
def weigh_products(
    reduced: Any, fits: Ints, pairs: Ints, point: Point, weights: Floats, out: Floats
) -> None:
    """Add the sum of weights[a, b] C'V^-1 V_a V^-1 V_b V^-1 C to `out`, but for its asymmetry."""
    for r in fits:
        _, shape, links, products = reduced[r]
        work = workspace(links, shape, len(pairs), point.basis.shape[1])
        solve(links, products, point.theta[r], point.basis[r], pairs, point.factor[r], work)
        whiten(work.products, point.whitener[r])
        add_within_units(work, pairs, weights[r], out[r])
        add_through_others(links, work, pairs, weights[r], out[r])
