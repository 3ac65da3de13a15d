"""The deviance of a model with random slopes, its gradient, and the clusters' scores.

Derivation: docs/methods/slopes.md, "A cluster" and "Integrals".
"""

from typing import NamedTuple

from simstudy.core import Bools, Floats, Ints
from simstudy.engines.sem.objectives.random_slopes import clusters, integration
from simstudy.engines.sem.objectives.random_slopes.clusters import Block, Work
from simstudy.engines.sem.objectives.random_slopes.integration import Averages, Nodes
from simstudy.engines.sem.objectives.random_slopes.model import SlopesModel
from simstudy.engines.sem.observed.cluster_sums import ClusterSums, in_lanes
from simstudy.numerics.compiled import helper_in_place, kernel
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import WIDTH, Lanes

ROUNDS = 30  # of moving the nodes, at most


class Points(NamedTuple):
    theta: Floats  # (F, size), with the held rows
    sets: Ints  # (F,), the data set of each
    adapt: Bools  # (F,), whether to place the data set's nodes anew


class Answers(NamedTuple):
    """What `evaluate` adds to."""

    value: Floats  # (F,)
    gradient: Floats  # (F, q)
    spike: Floats  # (F,), see Effects
    scores: Floats  # (F, clusters or 0, q + 1), each cluster's gradient and then its deviance


@helper_in_place
def _block(data: ClusterSums, r: int, b: int) -> Block:
    """Only helpers in place may call this, for it counts no references to the arrays."""
    cells = slice(data.cells[b], data.cells[b + 1])
    return Block(
        data.products[cells],
        data.seen[cells],
        data.between[b],
        data.origin[r],
        data.between_origin[r],
        data.complete[r],
    )


@helper_in_place
def _integrate(
    model: SlopesModel, block: Block, nodes: Nodes, placing: Lanes, work: Work, sums: Averages
) -> Lanes:
    """Return the block's deviances, and leave their gradients in `work`."""
    integration.begin(sums)
    for node in range(len(nodes.points)):
        value = integration.place(nodes, placing, node, work.z)
        clusters.set_prior(model, block, work)
        clusters.set_within(model, block, work)
        value += clusters.add_clusters(model, block, work)
        value += clusters.differentiate(model, block, work)
        integration.add_node(value, work.gradient, work.z, sums)
    for i in range(len(work.gradient)):
        work.gradient[i] = sums.gradient[i] / sums.total[0]
    return sums.least[0] - 2.0 * lanes.log(sums.total[0])


@helper_in_place
def _deliver(value: Lanes, work: Work, f: int, block: int, out: Answers) -> None:
    q = out.gradient.shape[1]
    work.gradient[q] = value  # the place of a held row or a slope, whose derivative is not needed
    for lane in range(WIDTH):
        out.value[f] += lanes.get(work.gradient, q, lane)
        out.spike[f] += lanes.get(work.effects.spike, 0, lane)
        for i in range(q):
            out.gradient[f, i] += lanes.get(work.gradient, i, lane)
        for i in range(q + 1 if out.scores.shape[1] else 0):
            out.scores[f, block * WIDTH + lane, i] = lanes.get(work.gradient, i, lane)
    lanes.clear(work.effects.spike)


@helper_in_place
def _by_quadrature(
    model: SlopesModel,
    data: ClusterSums,
    nodes: Nodes,
    points: Points,
    f: int,
    work: Work,
    sums: Averages,
    out: Answers,
) -> None:
    r = points.sets[f]
    for b in range(data.blocks[r], data.blocks[r + 1]):
        block, placing = _block(data, r, b), nodes.placing[b]
        moving, rounds = points.adapt[f], 0
        if moving:
            integration.place_on_prior(placing)
        while True:
            value = _integrate(model, block, nodes, placing, work, sums)
            if not moving:
                break
            rounds += 1
            moving = integration.move_nodes(sums, placing) and rounds < ROUNDS
        _deliver(value, work, f, b - data.blocks[r], out)


@helper_in_place
def _in_closed_form(
    model: SlopesModel, data: ClusterSums, r: int, f: int, work: Work, out: Answers
) -> None:
    """Unless each block's own scores are wanted, the chain rule is applied once."""
    first, last = data.blocks[r], data.blocks[r + 1]
    clusters.set_within(model, _block(data, r, first), work)
    value = lanes.splat(0.0)
    for b in range(first, last):
        block = _block(data, r, b)
        clusters.set_prior(model, block, work)
        value += clusters.add_clusters(model, block, work)
        if b + 1 == last or out.scores.shape[1]:
            _deliver(value + clusters.differentiate(model, block, work), work, f, b - first, out)
            value = lanes.splat(0.0)


@kernel
def evaluate(
    model: SlopesModel, given: ClusterSums, rule: Nodes, points: Points, out: Answers
) -> None:
    """Add one group's deviance, gradient and scores at each point."""
    work = clusters.blank_work(model, points.theta.shape[1])
    sums = integration.blank_averages(model.integrated, len(work.gradient))
    nodes = Nodes(rule.points, rule.penalty, rule.floor, lanes.cells_of(rule.placing))
    data = in_lanes(given)
    for f, r in enumerate(points.sets):
        for i in range(points.theta.shape[1]):
            work.theta[i] = lanes.splat(points.theta[f, i])
        clusters.set_between(model, data.between_origin[r], nodes.floor[r], work)
        if model.integrated:
            _by_quadrature(model, data, nodes, points, f, work, sums, out)
        else:
            _in_closed_form(model, data, r, f, work, out)
