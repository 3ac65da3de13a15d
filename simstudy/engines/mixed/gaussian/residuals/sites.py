"""The effects of a site, which are added to V after those of the blocks within it.

With V_1 for the blocks alone, V^-1 = V_1^-1 - Y Y', where Y = V_1^-1 Z G has a column for each of
the site's q effects. So the blocks' sums, taken over the columns of Y, V^-1 Z and U, are all that
the site needs. Without sites, a data set is one site with no effects.
Derivation: docs/methods/trials.md, "Sites".
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.mixed.gaussian.likelihood import Point
from simstudy.engines.mixed.gaussian.residuals.effects import Reach, add_effects
from simstudy.engines.mixed.gaussian.residuals.sums import Sums
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.dense import inverse_transpose
from simstudy.numerics.linalg.lapack import factor_large
from simstudy.numerics.linalg.vectors import add, assign


class Site(NamedTuple):
    first: int  # of its patterns in the list
    last: int
    products: Floats  # (q, q + m), Z'V_1^-1 [Z C]
    root: Floats  # (q, q), G


@helper
def shrunk(scaled: Floats, core: Floats) -> tuple[Floats, float]:
    """Return `scaled` L'^-1 and ln|L L'|, where L L' = I + `core`."""
    for u in range(len(core)):
        core[u, u] += 1
    logarithm = 0.0 if factor_large(core) else math.nan
    for u in range(len(core)):
        logarithm += 2 * math.log(core[u, u])
    return np.dot(scaled, inverse_transpose(core)), logarithm


@helper
def absorb_site(products: Floats, factor: Floats, cc: Floats) -> tuple[Floats, float]:
    """Add a site's C'V^-1 C to `cc`, from [Z C]'V_1^-1 [Z C]. Return G, and what ln|V| gains."""
    q = len(factor)
    core = np.dot(factor.T, np.dot(products[:q, :q].copy(), factor))
    root, logarithm = shrunk(factor, core)
    taken = np.dot(root.T, products[:q])
    for c in range(len(cc)):
        for d in range(len(cc)):
            cc[c, d] += products[q + c, q + d]
            for u in range(q):
                cc[c, d] -= taken[u, q + c] * taken[u, q + d]
    return root, logarithm


@helper
def site_columns(site: Site, whitener: Floats) -> Floats:
    """Return what turns V_1^-1 [Z C] into the columns of Y, V^-1 Z and the whitened U."""
    q, width = site.products.shape
    out = np.zeros((width, q + width))
    for c in range(len(whitener)):
        assign(out[q + c, 2 * q :], 1.0, whitener[c])
    for u in range(q):
        out[u, q + u] = 1.0
    taken = np.dot(site.root, np.dot(site.root.T, np.dot(site.products, out)))
    for u in range(q):
        add(out[u], -1.0, taken[u])
        assign(out[u, :q], 1.0, site.root[u])
    return out


@helper
def sums_within(site: Site, sums: Sums) -> Sums:
    """Return sums for the blocks of a site. They share those that have no columns."""
    q = len(site.root)
    m = 2 * q + sums.quadratics.shape[1]
    quadratics = np.zeros((len(sums.trace), m, m))
    return Sums(
        sums.first, q, sums.trace, quadratics, sums.pairwise, sums.weights, np.zeros((m, m))
    )


@helper_in_place
def _add_corners(within: Sums, sums: Sums) -> None:
    lead = 2 * within.site_effects
    for c in range(sums.quadratics.shape[1]):
        for a in range(len(sums.trace)):
            add(sums.quadratics[a, c], 1.0, within.quadratics[a, lead + c, lead:])
        if len(sums.weights):
            add(sums.weighted[c], 1.0, within.weighted[lead + c, lead:])


@helper
def add_site(seen: Floats, slots: tuple[int, int], pairs: Ints, within: Sums, sums: Sums) -> None:
    """Add the sums `within` a site, and its effects' own. `seen` is Z' times its columns."""
    q = len(seen)
    _add_corners(within, sums)
    if q:
        rows = within.quadratics[:, : 2 * q]
        reach = Reach(rows[:, :, : 2 * q].copy(), rows[:, :, 2 * q :].copy())
        precision, scores = seen[:, q : 2 * q].copy(), seen[:, 2 * q :].copy()
        add_effects(np.arange(slots[0], slots[1]), pairs, precision, scores, reach, sums)


@helper_in_place
def keep_site(seen: Floats, unit: int, first: int, point: Point, r: int) -> None:
    """Keep what conditional modes need. The site's slots begin at `first`."""
    q = len(seen)
    for u in range(q):
        point.scores[r, unit, first + u] = seen[u, -1]
        for v in range(q):
            point.precisions[r, unit, first + u, first + v] = seen[u, q + v]
