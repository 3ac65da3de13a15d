"""Hamiltonian Monte Carlo on the posterior, with a chain in each lane.

Factors and cluster effects are integrated out, so a step costs what a gradient of the likelihood
does, whatever the number of rows. Derivation: docs/methods/bayes.md, "The sampler".
"""

import math
from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, Ints
from simstudy.engines.sem.model.directions import Model
from simstudy.engines.sem.objectives import chain_rule, normal
from simstudy.engines.sem.observed.classes import Classes
from simstudy.engines.sem.posterior import coordinates
from simstudy.engines.sem.posterior.coordinates import Prior, Roots
from simstudy.models.lavaan.ram import COVARIANCE, PATH, Implied
from simstudy.numerics.compiled import helper, helper_in_place, kernel
from simstudy.numerics.simd import lanes
from simstudy.numerics.simd.lanes import WIDTH, Lanes
from simstudy.numerics.simd.transposing import to_rows


class Target(NamedTuple):
    """A posterior. Chain c has the data set sets[c, g] of `classes` in group g."""

    models: tuple[Model, ...]
    classes: Classes
    sets: Ints
    constants: Floats  # the held rows
    offsets: Floats  # of the items' means
    prior: Prior


class Moves(NamedTuple):
    """The settings and random numbers of some iterations."""

    root: Floats  # the Cholesky factor of the coordinates' presumed covariance
    steps: Ints  # (iterations,)
    length: Floats  # (iterations, chains), of a step
    momentum: Floats  # (iterations, chains, q)
    threshold: Floats  # (iterations, chains), standard exponential


class Draws(NamedTuple):
    x: Floats  # (iterations, chains, q)
    theta: Floats
    acceptance: Floats  # (iterations, chains), the probability that each move had


class Work(NamedTuple):
    theta: Lanes
    roots: Roots
    implied: Implied
    by_ram: chain_rule.RamGradient
    by_moments: Lanes
    mu: Lanes
    numbers: normal.Numbers
    terms: normal.SizeClass
    padding: Floats
    data: Ints


@helper
def _blank_work(target: Target) -> Work:
    p, largest = len(target.offsets), target.models[0]
    for model in target.models:
        if chain_rule.blank_levels(model).mean.size > chain_rule.blank_levels(largest).mean.size:
            largest = model
    implied = chain_rule.blank_levels(largest)
    theta = lanes.zeros(len(target.prior.kind) + len(target.constants))
    for k, value in enumerate(target.constants):
        theta[len(target.prior.kind) + k] = lanes.splat(value)
    return Work(
        theta,
        coordinates.blank_roots(target.prior),
        implied,
        chain_rule.blank_gradient(implied),
        lanes.matrix(p, 2 * p + 1),
        lanes.zeros(p),
        normal.blank_numbers(2),
        normal.blank_class(p),
        np.empty(p),
        np.empty(WIDTH, np.int64),
    )


@helper_in_place
def _add_group(target: Target, model: Model, work: Work, slopes: Lanes) -> None:
    """Add a group's deviance to the work's, and half its gradient to `slopes`."""
    implied, by_ram, data = work.implied, work.by_ram, work.data
    chain_rule.imply_levels(model, work.theta, implied)
    lanes.clear(work.by_moments)
    for i in range(len(work.mu)):
        work.mu[i] = target.offsets[i] + implied.mean[0, i] + implied.mean[1, i]
        work.padding[i] = model.absent[0, i]
    for s in range(target.classes.offsets[data[0] + 1] - target.classes.offsets[data[0]]):
        normal.load_class(target.classes, data, s, work.numbers, work.terms)
        normal.add_class(implied, work.mu, work.padding, work.numbers, work.terms, work.by_moments)
        for i in range(len(work.mu)):
            work.padding[i] *= model.absent[1, i]
    for level in range(2):
        own = chain_rule.level_in(implied, level)
        chain_rule.fill_gradient(model, level, own, work.by_moments, by_ram)
        for d in range(model.below[level, 1], model.below[level + 1, 1]):
            cell = model.directions[d]
            if cell.kind == PATH:
                slope = by_ram.path[cell.a, cell.b]
            elif cell.kind == COVARIANCE:
                slope = by_ram.covariance[cell.a, cell.b]
            else:
                slope = by_ram.mean[cell.a]
            slopes[model.places[cell.column]] += 0.5 * cell.weight * slope


@helper_in_place
def _energy(target: Target, chains: Ints, x: Lanes, work: Work, slopes: Lanes) -> Lanes:
    """Return minus the log posterior, and write its gradient by x."""
    coordinates.to_parameters(target.prior, x, work.theta, work.roots)
    lanes.clear(slopes)
    lanes.clear(work.numbers.value)
    for g in range(len(target.models)):
        for lane in range(WIDTH):
            work.data[lane] = target.sets[chains[lane], g]
        _add_group(target, target.models[g], work, slopes)
    prior = coordinates.add_prior(target.prior, x, work.theta, work.roots, slopes)
    return 0.5 * work.numbers.value[0] + prior


@helper_in_place
def _kick(root: Floats, slopes: Lanes, length: Lanes, momentum: Lanes) -> None:
    for k in range(len(slopes)):
        force = lanes.splat(0.0)
        for i in range(k, len(slopes)):
            force += root[i, k] * slopes[i]
        momentum[k] -= length * force


@helper_in_place
def _drift(root: Floats, momentum: Lanes, length: Lanes, x: Lanes) -> None:
    for i in range(len(x)):
        velocity = lanes.splat(0.0)
        for k in range(i + 1):
            velocity += root[i, k] * momentum[k]
        x[i] += length * velocity


@helper_in_place
def _kinetic(momentum: Lanes) -> Lanes:
    total = lanes.splat(0.0)
    for k in range(len(momentum)):
        total += momentum[k] * momentum[k]
    return 0.5 * total


@helper_in_place
def _copy_lane(source: Lanes, lane: int, target: Lanes) -> None:
    for k in range(target.size):
        lanes.put(target, k, lane, lanes.get(source, k, lane))


@kernel
def advance(target: Target, start: Floats, moves: Moves, out: Draws) -> None:
    """Move each chain on from its row of `start`. A chain that starts outside the support takes
    the first move that ends inside."""
    q, work = start.shape[1], _blank_work(target)
    # The rows of a state are x, the energy's gradient, theta, and in its first cell the energy.
    now, then = lanes.matrix(4, q), lanes.matrix(4, q)
    momentum, length, change = lanes.zeros(q), lanes.zeros(1), lanes.zeros(1)
    chains = np.empty(WIDTH, np.int64)
    for first in range(0, len(start), WIDTH):
        lanes.take(first, len(start), chains)
        lanes.load(start, chains, now[0])
        for t in range(-1, len(moves.steps)):  # the first pass only evaluates the start
            steps = moves.steps[t] if t >= 0 else 1
            lanes.load(moves.momentum[t], chains, momentum)
            for lane in range(WIDTH):
                lanes.put(length, 0, lane, moves.length[t, chains[lane]] * (t >= 0))
            for k in range(q):
                then[0, k], then[1, k] = now[0, k], now[1, k] if t >= 0 else lanes.splat(0.0)
            before = now[3, 0] + _kinetic(momentum)
            _kick(moves.root, then[1], 0.5 * length[0], momentum)
            for step in range(steps):
                _drift(moves.root, momentum, length[0], then[0])
                then[3, 0] = _energy(target, chains, then[0], work, then[1])
                _kick(moves.root, then[1], length[0] * (1 if step < steps - 1 else 0.5), momentum)
            then[3, 0] += coordinates.outside_support(target.prior, work.theta, work.roots)
            for k in range(q):
                then[2, k] = work.theta[k]
            change[0] = then[3, 0] + _kinetic(momentum) - before
            for lane in range(WIDTH):
                rise = lanes.get(change, 0, lane)
                if not np.isfinite(lanes.get(then[3], 0, lane)):
                    rise = np.inf
                elif not np.isfinite(lanes.get(now[3], 0, lane)):
                    rise = 0.0
                if t < 0 or rise < moves.threshold[t, chains[lane]]:
                    _copy_lane(then, lane, now)
                out.acceptance[t, chains[lane]] = math.exp(-max(rise, 0.0)) if rise < 50 else 0.0
            to_rows(now[0], chains, q, out.x[t], np.bool_(False))
            to_rows(now[2], chains, q, out.theta[t], np.bool_(False))
