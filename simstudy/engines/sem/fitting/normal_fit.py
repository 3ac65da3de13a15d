"""Fit the normal likelihood to the samples of a batch: its maximum, status and covariances."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

import numpy as np

from simstudy.core import FELL_BACK, Bools, Floats, Ints, Texts, spread
from simstudy.engines.sem.fitting.admissible import fall_back, maximise_admissible
from simstudy.engines.sem.fitting.causes import with_causes
from simstudy.engines.sem.fitting.em import maximise_by_em
from simstudy.engines.sem.fitting.fitted import Ending, Fitted, concluded
from simstudy.engines.sem.fitting.poles import cross_poles
from simstudy.engines.sem.fitting.problem import Problem, blocks_of
from simstudy.engines.sem.model.means import centred_items, uncentred
from simstudy.engines.sem.model.moments import Levels, Moments
from simstudy.engines.sem.model.structure import Structure
from simstudy.engines.sem.objectives.densities import Scores
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.settings import ModelSettings
from simstudy.numerics.linalg.batched import diagonal, inverse, quadratic, trace_of
from simstudy.numerics.linalg.blocks import Blocks, Covariances, Parts, among, variances_of
from simstudy.numerics.linalg.sandwiches import relative_trace, sandwich
from simstudy.numerics.optimise.query import Minimum

LOCAL = "This is a local maximum: another start led to a higher likelihood, but to no maximum."
ALL = slice(None)
SHORT = 0.01  # a log-likelihood that EM leaves unclaimed, and a warning tells of


class NormalFit(Fitted):
    """Fits of the normal likelihood. `found` and `centred` are for the centred items."""

    def __init__(self, problem: Problem, settings: ModelSettings, ending: Ending) -> None:
        super().__init__(problem, settings, ending)
        self.problem = problem
        self.samples: Sequence[Sample] = problem.samples
        self.centred = ending.theta
        self.deviance = np.where(self.converged, self.found.value, np.nan)
        columns = self.structure.size * settings.robust
        self._groups = problem.scores_by_group(self.sets, self.implied, settings.robust, columns)
        trace, self.covariance = self._trace_and_covariance()
        self.score, self.trace = map(self.spread, self._from_scores(trace))
        self._uncentring: Floats | None = None  # the stated parameters' slopes by the centred ones
        if centred_items(self.structure).any():
            known = np.flatnonzero(np.isfinite(self.centred).all(axis=1) & self.problem.usable)
            given = self.centred[known], self.problem.offsets[known], self.problem.units[known]
            with np.errstate(all="ignore"):
                self.theta, change = (
                    spread(x, known, len(self)) for x in uncentred(self.structure, *given)
                )
                product = (
                    _sparse_product if blocks_of(self.structure, change.shape[1]) else np.matmul
                )
                self.covariance = product(change, product(change, among(self.covariance)).mT)
            self._uncentring = change

    @cached_property
    def implied(self) -> list[Levels]:
        """What the converged fits imply for the centred items, as samples show them."""
        return self.structure.implied(self.centred[self.sets], observable=True)

    @cached_property
    def scores(self) -> Scores:
        """Those of the converged fits, in all groups."""
        return self.problem.total(self._groups, self.structure.size * self.settings.robust, True)

    @cached_property
    def moments(self) -> list[Moments]:
        """Each group's implied moments."""
        implied, p = self.implied, len(self.structure.items)
        if self.structure.layout.population_size:
            implied = self.structure.implied(self.centred[self.sets])
        found = [Moments.of(levels, p).map(self.spread) for levels in implied]
        return [own._replace(mean=own.mean + self.problem.offsets) for own in found]

    def expected_covariance(self, hessian: Floats) -> Floats:
        """Return the inverse information of the free parameters, and any held ones after them."""
        if (basis := self._basis(hessian.shape[1])) is None:
            blocks = blocks_of(self.structure, hessian.shape[1])
            return 2 * (blocks.inverse if blocks else inverse)(hessian)
        return 2 * basis @ inverse(basis.T @ hessian @ basis) @ basis.T

    def _blocks(self, size: int) -> Blocks | None:
        """Return the blocks of theta[:size], with which no full meat is needed."""
        blocks = blocks_of(self.structure, size)
        return blocks if blocks and self._basis(size) is None else None

    def _meat_in(self, blocks: Blocks, fits: Ints | slice) -> Parts:
        return blocks.summed(self.problem.places, [own.meat[fits] for own in self._groups])

    def _sandwich(self, bread: Floats, fits: Ints | slice = ALL) -> Floats:
        """Put the meat of some converged fits between their `bread`."""
        q = bread.shape[1]
        if blocks := self._blocks(q):
            return among(blocks.sandwich(blocks.parts(bread), self._meat_in(blocks, fits)))
        return sandwich(bread, np.ascontiguousarray(self.scores.meat[fits, :q, :q]))

    def _trace(self, bread: Floats, fits: Ints | slice = ALL) -> Floats:
        q = bread.shape[1]
        if blocks := self._blocks(q):
            return blocks.trace(blocks.parts(bread), self._meat_in(blocks, fits))
        return trace_of(bread, np.ascontiguousarray(self.scores.meat[fits, :q, :q]))

    def _basis(self, size: int) -> Floats | None:
        """Return the directions that the equalities leave to theta[:size], if there are any."""
        basis, more = self.structure.space(False).basis, size - self.structure.free
        if basis is None:
            return None
        whole = np.pad(basis, (0, more))
        whole[len(basis) :, basis.shape[1] :] = np.eye(more)
        return whole

    def _trace_and_covariance(self) -> tuple[Floats, Covariances]:
        """Return the converged fits' traces, and the covariances of all fits' estimates."""
        sets = self.sets
        if not self.settings.robust:
            return np.full(len(sets), np.nan), self.covariance
        bread = self.found.covariance if len(sets) == len(self) else self.found.covariance[sets]
        if blocks := self.problem.blocks:
            pair = blocks.from_arrow(bread), self._meat_in(blocks, ALL)
            return blocks.trace(*pair), blocks.sandwich(*pair).map(self.spread)
        return self._trace(bread), self.spread(self._sandwich(bread))

    def _from_scores(self, trace: Floats) -> tuple[Floats, Floats]:
        """Return the score statistics, and the traces as they are on any bounds."""
        structure, sets = self.structure, self.sets
        robust = self.settings.robust
        q = structure.free
        theta = self.centred[sets]
        score = sum((own.statistic for own in self._groups), np.zeros(len(sets)))
        # On a bound the gradient is not zero. The score test leaves out its part along the model
        # (Neyman's C(alpha)), and the trace counts the parameters on a bound too.
        if len(fits := np.flatnonzero(self.on_bound[sets])):
            at = self.problem.derivatives(sets[fits], theta[fits])
            whole = self.expected_covariance(at.hessian)
            score[fits] -= quadratic(at.gradient, whole) / 4
            if robust:
                free = self.expected_covariance(at.hessian[:, :q, :q]) if structure.held else whole
                trace[fits] = self._trace(free, fits)
        return score, trace

    def covariance_with_held(self) -> Floats | None:
        """Only the sandwich lets the residuals' size or shape depend on the covariates."""
        if not self.settings.robust:
            return None
        q = self.structure.free
        hessian = self.problem.derivatives(self.sets, self.centred[self.sets]).hessian
        of_held = self.scores.meat[:, :q] @ self.expected_covariance(hessian)[:, :, q:]
        across: Floats = among(self.inverse_information()) @ self.spread(of_held)
        return across if self._uncentring is None else self._uncentring @ across

    def free_covariance(self) -> Floats:
        """Return the inverse information, with no parameter held on its bound."""
        at = self.problem.derivatives(self.sets, self.found.theta[self.sets])
        return self.spread(self.expected_covariance(at.hessian))

    def unbounded_covariance(self) -> Floats:
        q = self.structure.free
        out = super().unbounded_covariance()
        sets = np.flatnonzero(self.on_bound)
        hessian = self.problem.derivatives(sets, self.centred[sets]).hessian
        out[sets] = bread = self.expected_covariance(hessian[:, :q, :q])
        if self.settings.robust:
            out[sets] = self._sandwich(bread, np.searchsorted(self.sets, sets))
        return out

    @cached_property
    def score_variance(self) -> Floats:
        """The sum of squares of the clusters' scores across the model, in units of information.

        It estimates the mean of the score statistic, whatever the distribution of the data.
        """
        if blocks := self._blocks(self.structure.size):
            groups = self._groups
            information = blocks.summed(self.problem.places, [own.information for own in groups])
            fitted = blocks.relative_trace(information, self._meat_in(blocks, ALL))
            return self.spread(sum(own.saturated_trace for own in groups) - fitted)
        pair = self.scores.information, self.scores.meat
        if (basis := self._basis(self.structure.size)) is not None:
            pair = basis.T @ pair[0] @ basis, basis.T @ pair[1] @ basis
        return self.spread(self.scores.saturated_trace - relative_trace(*pair))

    def variances(self) -> Floats:
        variances = variances_of(self.covariance)
        q = self.structure.free
        if self.structure.held and self.structure.has_latent_predictors:
            # A latent predictor's moments vary with those of the covariates beside it.
            hessian = self.problem.derivatives(self.sets, self.centred[self.sets]).hessian
            joint, given = map(self.expected_covariance, (hessian, hessian[:, :q, :q]))
            own = _predictor_moments(self.structure)
            variances[:, own] += self.spread(diagonal(joint)[:, own] - diagonal(given)[:, own])
        return variances


def _sparse_product(left: Floats, right: Floats) -> Floats:
    from scipy.sparse import csr_array

    out = np.full(right.shape, np.nan)
    for f in np.flatnonzero(~np.isnan(left[:, 0, 0])).tolist():
        out[f] = csr_array(left[f]) @ right[f]
    return out


@lru_cache(maxsize=256)
def _predictor_moments(structure: Structure) -> list[int]:
    names = dict(zip(structure.labels, structure.predictors, strict=True))
    return [
        k
        for k, row in structure.rows_of.items()
        if structure.layout.is_moment_of(names[row.group][row.level - 1], row)
    ]


def _search(
    problem: Problem, sets: Ints, settings: ModelSettings, start: Floats | None
) -> tuple[Minimum, Texts]:
    """Return the fits by the settings' algorithm, and their warnings."""
    search, warnings = settings.search, Texts.none(len(sets))
    if settings.algorithm == "em":
        start = problem.start(sets) if start is None else start
        found, short = maximise_by_em(problem, sets, search, start)
        text = f"EM stopped over {SHORT} short of the maximum log-likelihood."
        return found, warnings.put(short > SHORT, text)
    found = problem.maximise(sets, search, start)
    cross_poles(problem, sets, found, search)
    if start is None:
        warnings = warnings.put(problem.search_again(sets, found, search), LOCAL)
    return found, warnings


def fit_structure(
    structure: Structure,
    samples: Sequence[Sample],
    settings: ModelSettings,
    truth: Mapping[str, float],
    only_bounded: Bools | None = None,
    kind: type[NormalFit] = NormalFit,
) -> NormalFit:
    """Fit every usable data set; or those in `only_bounded`, as if they had no free maximum."""
    problem = Problem(structure, samples)
    sets = np.flatnonzero(problem.usable if only_bounded is None else only_bounded)
    fell_back = np.zeros(len(sets), bool)
    warned = Texts.none(len(sets))
    if only_bounded is None:
        from_truth = settings.start == "population"
        start = problem.start(sets, structure.in_order(truth)) if from_truth else None
        found, warned = _search(problem, sets, settings, start)
        if settings.variances == "auto":
            fell_back = fall_back(problem, sets, found, settings.search)
    else:
        found, fell_back = maximise_admissible(problem, sets, settings.search)
    end = concluded(problem, sets, found, settings.search, truth, fell_back)
    warnings = warned.spread(sets, len(end.status)).add(end.fell_back, FELL_BACK)
    return kind(problem, settings, with_causes(problem, end)._replace(warnings=warnings))
