"""The likelihood of two ordinal items, at one level or two, with the slopes of each entry.

A cluster with the counts n has the likelihood

    integral of exp(sum over cells of n ln P(cell | u)) N(u; 0, B) du.

One item alone is a pair whose second has a single category. Derivation: docs/methods/ordinal.md.
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.observed.polychorics import grid
from simstudy.engines.sem.observed.polychorics.grid import Axes
from simstudy.engines.sem.observed.polychorics.rectangles import (
    LOG,
    Corners,
    Plackett,
    Span,
    fill_cells,
)
from simstudy.engines.sem.observed.polychorics.tables import Table
from simstudy.numerics.compiled import helper, helper_in_place
from simstudy.numerics.quadrature import Rules
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import WIDTH, Lanes, multiply_add, splat, unfilled
from simstudy.numerics.simd.special import exp, largest, maximum, total

PRIOR_REACH = 5.6  # of a grid that clusters share, in SDs of their effects
POSTERIOR_REACH = 6.5  # of a cluster's own, in SDs of its posterior
RIM_MASS = 3e-4  # a posterior with more at the rim of its window gets a wider one
NEGLIGIBLE = 25.0  # a node this far below the top of the log-posterior adds nothing


class Pair(NamedTuple):
    """Two items at some values of their parameters."""

    shape: tuple[int, int]  # their categories
    edges: Floats  # (2, categories + 1), the thresholds between -FAR and FAR
    shifts: Floats  # (2, rows), what the covariates add; without them (2, 0)
    rule: Plackett  # of the within correlation


class Between(NamedTuple):
    first: Floats  # each cluster's variance of the first item
    second: float
    covariance: float
    effects: Floats  # (2, clusters), about where each cluster's own rows put its effects


class Answers(NamedTuple):
    """What an evaluation writes."""

    slopes: Floats  # (5, entries), the posterior means of the slopes of one row's ln P
    between: Floats  # (clusters, 3), the scores of the covariance and the two variances
    effects: Floats  # (clusters,), the posterior mean of the first effect
    reach: Floats  # (1,), of the shared grid, kept for the next evaluation


class Posterior(NamedTuple):
    loglik: float
    mean: tuple[float, float]  # of z
    at_rim: float


@helper
def blank_answers(entries: int, clusters: int) -> Answers:
    reach = np.empty(1)
    reach[0] = PRIOR_REACH
    return Answers(np.zeros((5, entries)), np.zeros((clusters, 3)), np.zeros(clusters), reach)


@helper_in_place
def of_rows(
    pair: Pair, table: Table, slopes: int, work: Corners, cells: Lanes, out: Answers
) -> float:
    """Return the log-likelihood of a single level. Each lane takes an entry."""
    entries = table.entries
    first = Span(1, 0, 1)
    second = Span(1, 0, 1) if pair.shape[1] > 1 else Span(1, 1, 0)
    stride = work.edges.shape[1]
    loglik = 0.0
    for start in range(0, len(entries), WIDTH):
        for lane in range(WIDTH):
            entry = entries[min(start + lane, len(entries) - 1)]
            for item in range(2):
                category = entry.second if item else entry.first
                shift = pair.shifts[item, entry.row] if pair.shifts.shape[1] else 0.0
                for side in range(2):
                    edge = pair.edges[item, category + side] - shift
                    lanes.put(work.edges, item * stride + side, lane, edge)
        fill_cells(first, second, pair.rule, slopes, work, 0, cells)
        for lane in range(min(WIDTH, len(entries) - start)):
            loglik += entries[start + lane].count * lanes.get(cells, LOG, lane)
            for kind in range(slopes):
                out.slopes[kind, start + lane] = lanes.get(cells, kind, lane)
    return loglik


@helper_in_place
def span_at(pair: Pair, item: int, entry: np.record, alone: bool, u: Lanes, work: Corners) -> Span:
    """Set an item's edges at the effects `u`: those of an entry `alone`, or all of them."""
    categories = pair.shape[item]
    first = np.int64(entry.second if item else entry.first) if alone else 0
    count = 1 if alone else categories
    if pair.shifts.shape[1]:
        u = u + pair.shifts[item, entry.row]
    for i in range(count + 1):
        work.edges[item, i] = pair.edges[item, first + i] - u
    return Span(count, 1 if first == 0 else 0, count - (first + count == categories))


@helper_in_place
def fill_nodes(
    pair: Pair,
    own: np.ndarray,
    by_row: bool,
    axes: Axes,
    nodes: Lanes,
    slopes: int,
    work: Corners,
    cells: Lanes,
) -> None:
    """Write the cells (vectors, 6, cells) of a cluster with the entries `own`, at every node."""
    for v in range(len(nodes)):
        z1 = nodes[v, grid.FIRST, 0]
        z2 = nodes[v, grid.SECOND, 0]
        for e in range(len(own) if by_row else 1):
            first = span_at(pair, 0, own[e], by_row, axes.m11 * z1 + axes.m12 * z2, work)
            second = span_at(pair, 1, own[e], by_row, axes.m21 * z1 + axes.m22 * z2, work)
            fill_cells(first, second, pair.rule, slopes, work, e, cells[v])


@helper_in_place
def posterior(
    table: Table,
    j: int,
    axes: Axes,
    nodes: Lanes,
    cells: Lanes,
    slopes: int,
    scratch: Lanes,
    out: Answers,
) -> Posterior:
    """Integrate cluster j over the nodes, and write its answers."""
    start = table.bounds[j]
    own = table.entries[start : table.bounds[j + 1]]
    count = np.uint64(len(own))
    height = scratch[: len(nodes)]
    sums = scratch[len(nodes) :]
    tops = splat(-1e300)
    for v in range(np.uint64(len(nodes))):
        value = nodes[v, grid.LOG_WEIGHT, 0]
        logs = cells[v, LOG]
        for e in range(count):
            value = multiply_add(own[e].count, logs[own[e].cell], value)
        height[v] = value
        tops = maximum(tops, value)
    top = largest(tops)

    for e in range(np.uint64(slopes * len(own))):
        sums[e] = splat(0.0)
    mass = rim = z1 = z2 = z11 = z12 = z22 = splat(0.0)
    for v in range(np.uint64(len(nodes))):
        if largest(height[v]) < top - NEGLIGIBLE:
            continue
        weight = exp(height[v] - top)
        first = weight * nodes[v, grid.FIRST, 0]
        second = weight * nodes[v, grid.SECOND, 0]
        mass += weight
        rim = multiply_add(weight, nodes[v, grid.ON_RIM, 0], rim)
        z1 += first
        z2 += second
        z11 = multiply_add(first, nodes[v, grid.FIRST, 0], z11)
        z12 = multiply_add(first, nodes[v, grid.SECOND, 0], z12)
        z22 = multiply_add(second, nodes[v, grid.SECOND, 0], z22)
        for kind in range(np.uint64(slopes)):
            values = cells[v, kind]
            for e in range(count):
                place = kind * count + e
                sums[place] = multiply_add(weight, values[own[e].cell], sums[place])

    share = 1 / total(mass)
    for kind in range(np.uint64(slopes)):
        for e in range(count):
            out.slopes[kind, np.uint64(start) + e] = share * total(sums[kind * count + e])
    grid.between_scores(
        axes, share * total(z11), share * total(z12), share * total(z22), out.between[j]
    )
    mean = share * total(z1), share * total(z2)
    out.effects[j] = axes.m11 * mean[0] + axes.m12 * mean[1]
    return Posterior(top - math.log(share), mean, share * total(rim))


@helper_in_place
def can_share(pair: Pair, axes: Axes, size: float, clusters: int) -> bool:
    """Say whether one grid for all clusters is possible, and less work than one for each."""
    points = 1.0
    for information in axes.information:
        points *= grid.axis_of(size * information, 0.0, PRIOR_REACH).points
    return pair.shifts.shape[1] == 0 and points * (180 + clusters) < 25_000 * clusters


@helper
def of_clusters(
    pair: Pair,
    between: Between,
    table: Table,
    slopes: int,
    rules: Rules,
    work: Corners,
    out: Answers,
) -> float:
    """Return the log-likelihood of two levels. Each lane takes a node."""
    clusters = len(table.sizes)
    within = pair.rule.correlation
    largest_size = 0.0
    for size in table.sizes:
        largest_size = max(largest_size, size)
    loglik = 0.0
    j = 0
    while j < clusters:
        if table.sizes[j] == 0:
            j += 1
            continue
        axes = grid.axes_of(
            between.first[j], between.second, between.covariance, within, pair.shape[1] > 1
        )
        shared = can_share(pair, axes, largest_size, clusters)
        size = largest_size if shared else table.sizes[j]
        information = size * axes.information[0], size * axes.information[1]
        centre = 0.0, 0.0
        reach = out.reach[0], out.reach[0]
        if not shared:
            effects = between.effects[0, j], between.effects[1, j]
            centre = grid.likely_centre(axes, within, size, effects)
            reach = (
                POSTERIOR_REACH / math.sqrt(1 + 0.6 * information[0]),
                POSTERIOR_REACH / math.sqrt(1 + 0.6 * information[1]),
            )
        last = clusters if shared else j + 1
        while j < last:  # until the window holds the posterior of each cluster that it serves
            first = grid.axis_of(information[0], centre[0], reach[0])
            second = grid.axis_of(information[1], centre[1], reach[1])
            nodes = grid.nodes_of(first, second, rules)
            own = table.entries[table.bounds[j] : table.bounds[j + 1]]
            count = len(own) if table.by_row else pair.shape[0] * pair.shape[1]
            cells = unfilled(len(nodes), LOG + 1, count)
            fill_nodes(pair, own, table.by_row, axes, nodes, slopes, work, cells)
            scratch = unfilled(len(nodes) + slopes * count)
            while j < last:
                if table.sizes[j]:
                    found = posterior(table, j, axes, nodes, cells, slopes, scratch, out)
                    if found.at_rim > RIM_MASS and reach[0] < 100:
                        reach = 1.2 * reach[0], 1.2 * reach[1]
                        if shared:
                            out.reach[0] = reach[0]
                        else:
                            centre = found.mean
                        break
                    loglik += found.loglik
                j += 1
    return loglik
