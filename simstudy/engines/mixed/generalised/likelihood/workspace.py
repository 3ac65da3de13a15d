"""One data set as the kernels hold it, and the room in which its likelihood is computed.

The damping of steps: docs/methods/generalised.md, "The modes".
"""

import math
from typing import NamedTuple

from simstudy.core import Ints
from simstudy.engines.mixed.generalised.likelihood.bundles import Others
from simstudy.engines.mixed.generalised.likelihood.curvature import (
    Curvature,
    Effects,
    blank_curvature,
    blank_effects,
)
from simstudy.engines.mixed.generalised.likelihood.densities import Density, Outcomes, blank_density
from simstudy.engines.mixed.generalised.likelihood.own_parameters import Tally
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.linalg.vectors import add
from simstudy.numerics.simd.lanes import Lanes, unfilled
from simstudy.numerics.simd.special import largest

MOST_STEPS = 200  # to the modes


class Data(NamedTuple):
    """One data set in bundles, with orthogonal columns."""

    outcomes: Outcomes
    offset: Lanes
    fixed: Lanes  # (p, rows)
    random: Lanes  # (Q, rows)
    bundles: Ints  # where each one's rows start
    members: Ints  # the unit in each lane of each bundle, or -1
    first: int  # the first grouping's first slot
    others: Others
    counts: Tally
    mean: float  # of the counts, which sets the scale of the dispersion
    shift: Lanes  # what the random effects added to eta at the last point, as the next start


class Rows(NamedTuple):
    """What each row has at one point."""

    known: Lanes  # the offset and the fixed effects' part of eta
    eta: Lanes
    spare: Lanes
    by_eta: Lanes  # the likelihood's derivative by its eta
    by_own: Lanes  # and by its own parameter
    density: Density


class Sums(NamedTuple):
    """What each unit has, where it has one effect. Means are over its nodes."""

    mass: Lanes  # the sum of its nodes' terms, relative to that at the mode
    shift: Lanes  # the mean of h'
    stretch: Lanes  # 1 plus the mean of h' times the node's distance from the mode
    spread: Lanes  # the mean of z's times that distance
    node: Density  # of the rows, at one node


class Work(NamedTuple):
    rows: Rows
    sums: Sums
    curvature: Curvature
    modes: Effects
    response: Effects  # v of the derivation
    inverses: Lanes  # (bundles, q, q), the first grouping's blocks of H^-1
    leverages: Lanes  # (Q, rows), H^-1 times each row of A


@helper
def blank_work(data: Data) -> Work:
    length = len(data.offset)
    slots = len(data.random)
    h = blank_curvature(data.bundles, data.first, slots, data.others)
    count, q, _ = h.inverses.shape
    room = unfilled(5, length)
    units = unfilled(4, count)
    return Work(
        Rows(room[0], room[1], room[2], room[3], room[4], blank_density(length)),
        Sums(units[0], units[1], units[2], units[3], blank_density(length)),
        h,
        blank_effects(h, data.others),
        blank_effects(h, data.others),
        unfilled(count, q, q),
        unfilled(slots, length),
    )


@helper_in_place
def damping(length: float) -> float:
    """Return the share of a Newton step that surely gains, from its largest change of eta."""
    return 1.0 if length <= 1 else (1 + math.log(length)) / length


@helper_in_place
def take_back_excess(eta: Lanes, step: Lanes, longest: Lanes) -> float:
    """Damp a step that eta has just taken in full; return its largest change."""
    length = float(largest(longest))
    if length > 1:
        add(eta, damping(length) - 1, step)
    return length
