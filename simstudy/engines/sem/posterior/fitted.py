"""Sample the posterior of each data set of a batch, and summarise it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from simstudy.core import BatchFit, Floats, InputError, Status, Streams, Test, Texts
from simstudy.engines.sem.fitting.fitted import Fitted, concluded
from simstudy.engines.sem.fitting.problem import Problem
from simstudy.engines.sem.inference.assessment import Assessment
from simstudy.engines.sem.inference.covariates import SampledCovariates
from simstudy.engines.sem.inference.estimates import Outputs
from simstudy.engines.sem.model.means import centred_items, uncentred
from simstudy.engines.sem.observed.sample import Sample
from simstudy.engines.sem.posterior.chains import Chains
from simstudy.engines.sem.posterior.priors import Priors
from simstudy.engines.sem.settings import Search
from simstudy.models.lavaan.bayesian import of_one_sign
from simstudy.numerics.linalg.batched import diagonal
from simstudy.numerics.mcmc.chains import chain_streams, sample_posterior
from simstudy.numerics.mcmc.diagnostics import Diagnostics
from simstudy.numerics.mcmc.fits import Sampled, batch_fit
from simstudy.numerics.optimise.query import End

ROUNDING = 1e-12
UNIDENTIFIED = (
    "The model is not identified: only the default priors decide {}. Fix or tie a parameter, or "
    "state its prior in priors."
)
ROUGH = Search(bounded=True, max_iterations=30, tolerance=0.1)  # for the point to start from


class PosteriorOutputs(Outputs):
    """The rows of a Bayesian fit summarise its draws."""

    def batch_fit(self, fit: Fitted, assessed: Assessment) -> BatchFit:
        assert isinstance(fit, BayesFit)
        return replace(fit.rows, warnings=assessed.warnings, tests=assessed.tests)

    @cached_property
    def never_zero(self) -> list[int]:
        """The places of what cannot change its sign, so that no test can find it zero."""
        structure = self.structure
        space, free = structure.space(False), structure.free_rows
        lower, upper = np.outer([-np.inf, np.inf], np.ones(len(structure.table.rows)))
        lower[free] = space.lower[structure.numbers[free]]
        upper[free] = space.upper[structure.numbers[free]]
        names = of_one_sign(structure.table, lower, upper)
        names |= {f"std({name})" for name in names}
        return [k for k, name in enumerate(self.names) if name in names]


class BayesFit(Fitted):
    """R posteriors, with their medians in `theta`. `last` and `draws()` are the last one's draws.

    The chains hold the covariates' moments. In `draws()` those vary, independently of the chains.
    """

    def __init__(
        self,
        outputs: PosteriorOutputs,
        priors: Priors,
        samples: Sequence[Sample],
        streams: Streams,
        truth: Mapping[str, float],
    ) -> None:
        self.outputs, self.priors, self.samples = outputs, priors, samples
        self.problem = problem = Problem(outputs.structure, samples)
        sets = np.flatnonzero(problem.usable)
        found = problem.maximise(sets, ROUGH)
        start = np.where((found.end == End.minimum)[:, None], found.theta, found.start)
        ending = concluded(problem, sets, found._replace(theta=start), ROUGH, truth)
        super().__init__(problem, outputs.settings, ending)
        self.predictive = np.full((2, len(self)), np.nan)
        self._covariates = SampledCovariates.of(self)
        posteriors = self._posteriors(streams, truth)
        self.rows = batch_fit(outputs.names, outputs.never_zero, len(self), posteriors)
        estimates = self.rows.estimates  # what cannot vary has no interval
        constant = estimates.lower == estimates.upper
        estimates.se[constant] = 0
        estimates.lower[constant] = np.nan
        estimates.upper[constant] = np.nan
        if priors.unidentified:
            sampled = self.rows.status != Status.error
            text = UNIDENTIFIED.format(", ".join(priors.unidentified))
            self.rows.status[sampled] = Status.not_identified
            self.rows = replace(self.rows, message=self.rows.message.put(sampled, text))
        self.status, self.message = self.rows.status, self.rows.message
        self.warnings = self.rows.warnings
        self.converged = self.status == Status.ok

    def _posteriors(
        self, streams: Streams, truth: Mapping[str, float]
    ) -> Iterator[Sampled | InputError]:
        for r, stream in enumerate(streams):
            if fault := next(filter(None, (sample.faults[r] for sample in self.samples)), ""):
                yield InputError(fault)
            else:
                yield self._sample(r, stream, truth)

    def _sample(self, r: int, stream: np.random.Generator, truth: Mapping[str, float]) -> Sampled:
        structure, problem, settings = self.structure, self.problem, self.priors.settings
        means = np.mean([sample.moments.mean[r] for sample in self.samples], axis=0)
        variances = np.mean([diagonal(sample.moments.total)[r] for sample in self.samples], axis=0)
        centred = means - problem.offsets[r]
        prior = self.priors.for_data(centred, np.sqrt(variances), problem.constants[r])
        rng = chain_streams(settings, stream)[0]
        chains = Chains(problem, r, prior, settings.chains, truth, rng)
        start = self.theta[[r], : structure.free]
        chains.start_at(start[0], problem.derivatives(np.array([r]), start).hessian[0] / 2)
        posterior = sample_posterior([chains], structure.names, settings)
        if not posterior.fault:
            posterior = posterior._replace(draws=chains.on_their_own_side(posterior.draws))
            self.predictive[:, r] = chains.predictive_check(posterior.draws)

        given = self._as_stated(r, posterior.draws.reshape(structure.free, -1).T)
        self.theta[r] = np.median(given, axis=0)
        covariates = self._covariates
        self.draws = cache(lambda: covariates.drawn(r, given, rng) if covariates else given)
        matter = self.outputs.depend_on_covariates or structure.has_latent_predictors
        draws = self.draws() if matter else given
        names, numbers = self.outputs.names, structure.numbers[structure.free_rows]
        with np.errstate(all="ignore"):  # a definition may be undefined in some draws
            values = self.outputs.stored(draws, ()).T.reshape(-1, *posterior.draws.shape[1:])
        constant = np.ptp(values, axis=(1, 2)) < ROUNDING * np.abs(values[:, 0, 0])
        values[constant] = values[constant, :1, :1]
        diagnostics = Diagnostics(*(own[numbers] for own in posterior.diagnostics))
        by_row = posterior._replace(draws=values[: len(numbers)], diagnostics=diagnostics)
        self.last = Sampled(names, values, by_row, int(problem.rows[r]), structure.npar)
        return self.last

    def _as_stated(self, r: int, free: Floats) -> Floats:
        """Return whole draws, with the intercepts of the items as they were given."""
        problem, sets = self.problem, np.full(len(free), r)
        theta = problem.whole(sets, free)
        if not centred_items(self.structure).any():
            return theta
        pieces = np.array_split(np.arange(len(free)), 1 + len(free) * free.shape[1] ** 2 // 10**7)
        given = ((theta[i], problem.offsets[sets[i]], problem.units[sets[i]]) for i in pieces)
        return np.concatenate([uncentred(self.structure, *piece)[0] for piece in given])

    def assessment(self) -> Assessment:
        excess, pvalue = self.predictive
        ppp = Test(excess, np.full(len(self), np.nan), pvalue, Texts.none(len(self)))
        rows = self.rows
        return Assessment(
            dict(rows.measures), self.warnings, {"ppp": ppp}, dict(rows.indices), {}, {}
        )
