"""Nodes for the integral over a cluster's two effects u.

u = M z, where z is standard normal and M turns it so that the information of the cluster's rows is
diagonal. Along an axis the integrand is then no sharper than a normal density whose precision is
known. A blunt axis gets a Gauss-Hermite rule. A sharp one gets an even grid, whose error falls
like exp(-2 pi^2 / (precision step^2)) wherever the peak lies, so that all clusters can share it.
Derivation: docs/methods/ordinal.md, "The integral".
"""

import math
from typing import NamedTuple

from simstudy.core import Floats
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.quadrature import Rules
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import WIDTH, Lanes, unfilled

STEP = 1.3  # of an even grid, in the least SDs that a posterior can have
SHARP = 2.0  # the precision from which an even grid needs fewer nodes
HERMITE_ERROR = 1e-6
FIRST, SECOND, LOG_WEIGHT, ON_RIM = range(4)  # what a node has


class Axes(NamedTuple):
    """M, and the most information that a row has along each of its columns."""

    m11: float
    m12: float
    m21: float
    m22: float
    information: tuple[float, float]


class Axis(NamedTuple):
    """The window of z that is covered along one axis, and the rule for it."""

    centre: float
    reach: float
    step: float  # 0 for a Gauss-Hermite rule, which covers everything
    points: int


@helper_in_place
def axes_of(first: float, second: float, covariance: float, within: float, pair: bool) -> Axes:
    """`first` and `second` are the between variances, and `within` the within correlation."""
    l11 = math.sqrt(first)
    if not pair:
        return Axes(l11, 0.0, 0.0, 1.0, (first, 0.0))
    l21 = covariance / l11
    l22 = math.sqrt(second - l21**2)
    inverse = 1 / (1 - within**2)
    a11 = (first - 2 * within * covariance + l21**2) * inverse
    a12 = l22 * (l21 - within * l11) * inverse
    a22 = l22**2 * inverse
    angle = 0.5 * math.atan2(2 * a12, a11 - a22)
    cos = math.cos(angle)
    sin = math.sin(angle)
    larger = a11 * cos**2 + 2 * a12 * cos * sin + a22 * sin**2
    smaller = (a11 * a22 - a12**2) / larger
    return Axes(
        l11 * cos, -l11 * sin, l21 * cos + l22 * sin, l22 * cos - l21 * sin, (larger, smaller)
    )


@helper_in_place
def axis_of(information: float, centre: float, reach: float) -> Axis:
    """`information` is that of all a cluster's rows."""
    if information == 0:
        return Axis(0.0, math.inf, 0.0, 1)
    if 1 + information < SHARP:
        rate = math.log(information / (2 + information))
        return Axis(0.0, math.inf, 0.0, max(int(2 + math.log(HERMITE_ERROR) / rate), 3))
    step = STEP / math.sqrt(1 + information)
    return Axis(centre, reach, step, 2 * int(reach / step) + 1)


@helper_in_place
def node_of(axis: Axis, i: int, rules: Rules) -> tuple[float, float]:
    """Return a node, and the logarithm of its weight but for the factor `step`."""
    if axis.step == 0:
        return rules.hermite_nodes[axis.points, i], rules.hermite_log_weights[axis.points, i]
    z = axis.centre + (i - axis.points // 2) * axis.step
    return z, -0.5 * (z * z + math.log(2 * math.pi))


@helper
def nodes_of(first: Axis, second: Axis, rules: Rules) -> Lanes:
    """Return the nodes (vectors, 4, 1) within the ellipse that the windows span."""
    nodes = unfilled(first.points * second.points // WIDTH + 1, 4, 1)
    area = math.log((first.step or 1.0) * (second.step or 1.0))
    rim = (1 - max(0.12, first.step / first.reach, second.step / second.reach)) ** 2
    used = 0
    for i in range(first.points):
        z1, weight1 = node_of(first, i, rules)
        for k in range(second.points):
            z2, weight2 = node_of(second, k, rules)
            radius = ((z1 - first.centre) / first.reach) ** 2
            radius += ((z2 - second.centre) / second.reach) ** 2
            if radius <= 1:
                put_node(nodes, used, z1, z2, weight1 + weight2 + area, 1.0 * (radius > rim))
                used += 1
    while used % WIDTH:
        put_node(nodes, used, 0.0, 0.0, -1e300, 0.0)
        used += 1
    return nodes[: used // WIDTH]


@helper_in_place
def put_node(nodes: Lanes, n: int, z1: float, z2: float, log_weight: float, rim: float) -> None:
    cell = 4 * (n // WIDTH)
    lane = n & (WIDTH - 1)
    lanes.put(nodes, cell + FIRST, lane, z1)
    lanes.put(nodes, cell + SECOND, lane, z2)
    lanes.put(nodes, cell + LOG_WEIGHT, lane, log_weight)
    lanes.put(nodes, cell + ON_RIM, lane, rim)


@helper_in_place
def likely_centre(
    axes: Axes, within: float, size: float, effects: tuple[float, float]
) -> tuple[float, float]:
    """Return the posterior mean of z if the cluster's rows were normal, with the mean `effects`."""
    inverse = size / (1 - within**2)
    pull1 = (effects[0] - within * effects[1]) * inverse
    pull2 = (effects[1] - within * effects[0]) * inverse
    return (
        (axes.m11 * pull1 + axes.m21 * pull2) / (1 + size * axes.information[0]),
        (axes.m12 * pull1 + axes.m22 * pull2) / (1 + size * axes.information[1]),
    )


@helper_in_place
def between_scores(axes: Axes, z11: float, z12: float, z22: float, out: Floats) -> None:
    """Write the scores of the covariance and the two variances, from the posterior's E[z z'].

    They are the entries of M'^-1 (E[z z'] - I) M^-1 / 2, and need no slope of a cell.
    """
    inverse = 1 / (axes.m11 * axes.m22 - axes.m12 * axes.m21)
    a1 = axes.m22 * inverse
    a2 = -axes.m21 * inverse
    c1 = -axes.m12 * inverse
    c2 = axes.m11 * inverse
    out[0] = a1 * c1 * (z11 - 1) + (a1 * c2 + a2 * c1) * z12 + a2 * c2 * (z22 - 1)
    out[1] = 0.5 * (a1 * a1 * (z11 - 1) + 2 * a1 * a2 * z12 + a2 * a2 * (z22 - 1))
    out[2] = 0.5 * (c1 * c1 * (z11 - 1) + 2 * c1 * c2 * z12 + c2 * c2 * (z22 - 1))
