"""The chains of one data set: their start, their tuning, and their draws with aligned signs."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from simstudy.core import Floats
from simstudy.engines.sem.fitting.fitted import factor_reflections
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.model.moments import Moments
from simstudy.engines.sem.observed.classes import Classes
from simstudy.engines.sem.posterior.coordinates import LOG, SQUARE, Prior, Sides, coordinates_of
from simstudy.engines.sem.posterior.hamiltonian import Draws, Moves, Target, advance
from simstudy.engines.sem.posterior.imputation import Completed
from simstudy.engines.sem.posterior.predictive import Sums, predictive_p
from simstudy.models.lavaan.syntax.values import aligning_signs

ACCEPTANCE = 0.8
TRAVEL = 1.7  # the mean length of a trajectory, in posterior SDs
MOST_STEPS = 64
WINDOWS = np.array([0, 2, 4, 8, 14, 24, 40, 60, 88, 94, 100]) / 100  # shares of the warm-up
REALIGNMENTS = 100
DECISIVE = math.log(20)  # the log odds at which the loadings' priors choose a factor's sign
CHECKED = 256  # draws behind the predictive p-value


def _joined(parts: Sequence[Classes]) -> Classes:
    counts = np.concatenate([np.diff(part.offsets) for part in parts])
    arrays = map(np.concatenate, zip(*(part[1:] for part in parts), strict=True))
    return Classes(np.r_[0, counts.cumsum()], *arrays)


def _one_set(classes: Classes, r: int) -> Classes:
    first, last = classes.offsets[r : r + 2]
    return Classes(np.array([0, last - first]), *(array[first:last] for array in classes[1:]))


class Chains:
    """They share a step length and a covariance, which are tuned in the warm-up and then fixed."""

    def __init__(
        self,
        problem: Problem,
        r: int,
        prior: Prior,
        count: int,
        truth: Mapping[str, float],
        rng: np.random.Generator,
    ) -> None:
        self.structure, self.rng, self.truth = problem.structure, rng, truth
        self.groups = [_one_set(sample.classes, r) for sample in problem.samples]
        self.incomplete = {
            g: Completed(sample, r, count)
            for g, sample in enumerate(problem.samples)
            if not sample.complete[r]
        }
        self.imputed: list[tuple[Floats, list[Classes]]] = []  # theta, with the sums drawn by it
        copies = np.array([count if g in self.incomplete else 1 for g in range(len(self.groups))])
        sets = copies.cumsum() - copies + np.arange(count)[:, None] % copies
        given = problem.constants[r].copy(), problem.offsets[r].copy(), prior
        self.target = Target(tuple(self.structure.models), _joined(self.groups), sets, *given)
        self.reflections = factor_reflections(self.structure)
        self.led_by_priors = [
            own for own in self.reflections if prior.mean[list(own.loadings.values())].any()
        ]
        self.prior_has_sides = any(prior.mean[own.parameters].any() for own in self.reflections)
        self.warm, self.length = False, 0.3

    def _favoured_signs(self, theta: Floats, information: Floats) -> Floats:
        """Return the signs that turn factors to the side that their loadings' priors call for.

        No chain would get there by itself. Where the loadings have true values, those decide.
        """
        prior, signs = self.target.prior, np.ones(len(theta))
        log_odds = 2 * theta * prior.mean * prior.precision / (1 + prior.precision / information)
        for parameters, loadings in self.led_by_priors:
            places = list(set(loadings.values()))
            has_truth = any(self.truth.get(name) for name in loadings)
            if not has_truth and signs[places] @ log_odds[places] < -DECISIVE:
                signs[parameters] *= -1
        return signs

    def start_at(self, theta: Floats, information: Floats) -> None:
        """Spread the chains around a point, by the expected information there."""
        prior, variances = self.target.prior, self.structure.variances
        own = np.maximum(np.diag(information), 1e-300)
        signs = self._favoured_signs(theta, own)
        theta, information = theta * signs, information * np.outer(signs, signs)
        weight = prior.precision + (prior.kind == LOG) * prior.rate**2 / np.fmax(prior.shape, 0.5)
        centre = np.where(prior.kind == LOG, prior.shape / np.fmax(prior.rate, 1e-300), prior.mean)
        theta[variances] = np.fmax(theta[variances], own[variances] ** -0.5)
        theta += (centre - theta) * weight / (weight + own)
        margin = np.fmin(own**-0.5, (prior.upper - prior.lower) / 2)
        theta = np.clip(theta, prior.lower + margin, prior.upper - margin)
        x = coordinates_of(prior, theta)
        slope = np.select([prior.kind == SQUARE, prior.kind == LOG], [2 * x, theta], 1.0)
        curvature = prior.precision + np.where(prior.kind == SQUARE, 2 * prior.rate, prior.shape)
        places, fixed = prior.blocks
        sds = np.sqrt(np.diag(np.where(places >= 0, theta[places], fixed)))
        for i, j in np.argwhere(np.tril(places >= 0, -1)):
            length = 1 + (x[places[i, :i]][places[i, :i] >= 0] ** 2).sum()
            slope[places[i, j]] = sds[i] * sds[j] / length**1.5
            curvature[places[i, j]] += prior.power[i] / length
        precision = information * np.outer(slope, slope) + np.diag(curvature)
        scale = np.diag(precision) ** -0.5
        steady = precision * np.outer(scale, scale) + 1e-4 * np.eye(len(x))
        self.root = scale[:, None] * np.linalg.cholesky(np.linalg.inv(steady))
        self.x = x + scale * self.rng.uniform(-0.5, 0.5, (len(self.target.sets), len(x)))
        self.theta = np.tile(theta, (len(self.x), 1))
        self._refer_to(theta)

    def _refer_to(self, theta: Floats) -> None:
        """Take a typical draw's loadings as the side on which priors hold and draws are shown."""
        prior = self.target.prior
        others = [own for own in self.reflections if own not in self.led_by_priors]
        typical = theta * aligning_signs(others, theta[None], self.truth)[0]
        typical /= prior.unit**2  # so that no item counts more for its units
        self.side = {n: typical[k] for own in self.reflections for n, k in own.loadings.items()}
        if not self.prior_has_sides:
            return
        shape = len(self.reflections), len(theta)
        sides = Sides(np.zeros(shape), np.zeros(shape, bool))
        for f, (parameters, loadings) in enumerate(self.reflections):
            places = list(loadings.values())
            np.add.at(sides.weights[f], places, typical[places])
            sides.turned[f, parameters] = True
        self.target = self.target._replace(prior=prior._replace(sides=sides))

    def advance(self, sweeps: int) -> Floats:
        """Run on, and return the draws (parameters, chains, sweeps). The first call is warm-up."""
        if not self.warm:
            for size in np.diff(np.unique((WINDOWS * sweeps).round().astype(int))):
                self._tune(self._iterate(size), adapts=size > sweeps * 0.07)
            self.warm, self.imputed = True, []
            return np.empty((*self.x.shape[::-1], 0))
        theta = self._iterate(sweeps).theta
        flat = theta.reshape(-1, theta.shape[2])
        return (flat * aligning_signs(self.reflections, flat, self.side)).reshape(theta.shape).T

    def on_their_own_side(self, draws: Floats) -> Floats:
        """Turn all draws (parameters, chains, sweeps) towards their own mean, until it settles.

        The warm-up's few draws leave a weak factor's side uncertain, however long the chains run.
        Where a prior holds on that side, the side is part of the model, and stays.
        """
        if self.prior_has_sides:
            return draws
        flat = draws.reshape(len(draws), -1).T
        for _ in range(REALIGNMENTS):
            self._refer_to(flat.mean(axis=0))
            signs = aligning_signs(self.reflections, flat, self.side)
            if (signs > 0).all():
                break
            flat = flat * signs
        return flat.T.reshape(draws.shape)

    def _iterate(self, count: int) -> Draws:
        rng, shape = self.rng, (count, *self.x.shape)
        steps = np.ceil(TRAVEL * rng.uniform(0.6, 1.4, count) / self.length - 0.3)
        # Now and then a chain takes short steps, with which it can enter or leave a narrow part.
        length = self.length * np.where(rng.random(shape[:2]) < 0.1, 0.25, rng.uniform(0.8, 1.2))
        moves = Moves(
            np.ascontiguousarray(self.root),
            np.clip(steps, 1, MOST_STEPS).astype(np.int64),
            length,
            rng.standard_normal(shape),
            rng.standard_exponential(shape[:2]),
        )
        draws = Draws(np.empty(shape), np.empty(shape), np.empty(shape[:2]))
        at_once = 1 if self.incomplete else count
        for t in range(0, count, at_once):
            if self.incomplete:
                self._impute()
            own = slice(t, t + at_once)
            some = Moves(
                moves.root, moves.steps[own], length[own], moves.momentum[own], moves.threshold[own]
            )
            advance(self.target, self.x, some, Draws(*(array[own] for array in draws)))
            self.x, self.theta = draws.x[own][-1].copy(), draws.theta[own][-1]
        return draws

    def moments(self, theta: Floats) -> list[Moments]:
        """Return what draws imply for each group's samples."""
        whole = np.c_[theta, np.tile(self.target.constants, (len(theta), 1))]
        implied = self.structure.implied(whole, observable=True)
        found = (Moments.of(levels, len(self.structure.items)) for levels in implied)
        return [own._replace(mean=own.mean + self.target.offsets) for own in found]

    def _impute(self) -> None:
        moments = self.moments(self.theta)
        for g, group in self.incomplete.items():
            self.groups[g] = group.redraw(moments[g], self.rng)
        self.target = self.target._replace(classes=_joined(self.groups))
        if self.warm and self.rng.random() * (len(self.imputed) + 1) * len(self.x) < CHECKED / 8:
            self.imputed.append((self.theta, list(self.groups)))

    def _tune(self, draws: Draws, adapts: bool) -> None:
        """Set the step length by the acceptance, and if it `adapts` the covariance and side."""
        accepted = float(np.mean(draws.acceptance[len(draws.x) // 3 :]))
        self.length *= float(np.clip(((1 - ACCEPTANCE) / (1.001 - accepted)) ** 0.5, 0.4, 1.5))
        self.length = float(np.clip(self.length * (accepted > 0.1 or 0.4), 1e-4, 1.2))
        if not adapts:
            return
        theta = draws.theta.reshape(-1, self.x.shape[1])
        signs = aligning_signs(self.reflections, theta, self.side)
        self._refer_to((theta * signs).mean(axis=0))
        # In the warm-up a chain may be put on the usual side, where the covariance suits it.
        x, kind = draws.x.reshape(theta.shape), self.target.prior.kind
        x = np.where(kind == SQUARE, np.abs(x), x * signs)
        self.x, self.theta = x[-len(self.x) :].copy(), (theta * signs)[-len(self.x) :]
        whitened = np.linalg.solve(self.root, x.T)
        weight = len(x) / (len(x) + 3 * x.shape[1])
        spread = np.atleast_2d(np.cov(whitened))
        usual = np.exp(np.log(np.fmax(np.diag(spread), 1e-4)).mean())
        self.root = self.root @ np.linalg.cholesky(
            weight * spread + (1 - weight) * np.diag(np.fmax(np.diag(spread), 0.01 * usual))
        )
        self.length /= min(math.sqrt(usual), 2.0) if usual > 1 else 1.0

    def predictive_check(self, draws: Floats) -> tuple[float, float]:
        """Return the excess discrepancy and its p-value, for draws (parameters, chains, sweeps)."""
        theta = draws.reshape(len(draws), -1).T
        theta, kept = theta[:: -(-len(theta) // CHECKED)], [self.groups]
        if self.imputed:
            theta = np.concatenate([own for own, _ in self.imputed])
            kept = [groups for _, groups in self.imputed]
        sums = []
        for g, own in enumerate(zip(*kept, strict=True)):
            first, size, number, centre, scatter = _joined(own if g in self.incomplete else own[:1])
            by_draw = (a.reshape(-1, first[1], *a.shape[1:]) for a in (centre, scatter))
            sums.append(Sums(size[: first[1]], number[: first[1]], *by_draw))
        return predictive_p(self.structure.layout, sums, self.moments(theta))
