"""Bayesian estimation, for continuous items at one or two levels."""

from collections.abc import Iterable
from functools import cached_property

from simstudy.core import Batch, Estimator, InputError, Purpose, Report, Resampling, Truth
from simstudy.engines.sem.estimator import SemEstimator
from simstudy.engines.sem.inference.assessment import Assessment
from simstudy.engines.sem.observed.reduction import samples_of
from simstudy.engines.sem.posterior.fitted import BayesFit, PosteriorOutputs
from simstudy.engines.sem.posterior.priors import Priors
from simstudy.engines.sem.specification import compile_model
from simstudy.numerics.mcmc.chains import NO_LIKELIHOOD_RATIO

OF_OTHER_METHODS = (
    "variances",
    "saturated",
    "algorithm",
    "tolerance",
    "start",
    "diagnostics",
    "wald",
)


class Bayes(SemEstimator[BayesFit]):
    likelihood_of = None

    def __post_init__(self) -> None:
        for key in self.settings.stated().keys() & OF_OTHER_METHODS:
            raise InputError(f"'{key}' does not apply to estimator = \"Bayes\". Remove it.")
        super().__post_init__()
        if self.structure.layout.levels > 2:
            raise InputError('estimator = "Bayes" takes up to two levels. Use "ML" or "MLR".')
        if self.structure.space(False).basis is not None:
            raise InputError(
                'estimator = "Bayes" takes no constraints with ==. Tie parameters by one label.'
            )
        self.settings.chain_settings.check_lengths(len(self.outputs.names))
        if self.names:
            self.priors.check_stated()

    @cached_property
    def outputs(self) -> PosteriorOutputs:
        """Priors can identify a model that has more parameters than moments."""
        if not self.settings.priors:
            return PosteriorOutputs(super().outputs.structure, self.settings)
        return PosteriorOutputs(compile_model(self.text, self.settings, self.groups), self.settings)

    @cached_property
    def priors(self) -> Priors:
        return Priors(self.structure, self.settings.chain_settings)

    @cached_property
    def resampling(self) -> Resampling:
        return Resampling()

    def fit_model(self, batch: Batch, truth: Truth) -> BayesFit:
        samples = list(samples_of(batch, self.request).values())
        streams = batch.streams_for(Purpose.fitting)
        return BayesFit(self.outputs, self.priors, samples, streams, truth.values)

    def assess(self, fit: BayesFit) -> Assessment:
        return fit.assessment()

    def report_of(self, fit: BayesFit, batch: Batch) -> Report:
        from simstudy.engines.sem.output.posterior import BayesSingle

        return BayesSingle(fit, self.outputs, fit.assessment(), batch, self.request).report()

    def r_script(self, data_file: str) -> None:
        return None

    def check_nested_in(self, general: Estimator, batches: Iterable[Batch] = ()) -> None:
        raise InputError(NO_LIKELIHOOD_RATIO)
