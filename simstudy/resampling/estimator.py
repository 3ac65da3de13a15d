"""A model whose intervals or tests come from resampling. All else is its engine's."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from simstudy.core import (
    Batch,
    BatchFit,
    Compared,
    Comparison,
    Estimator,
    InputError,
    Likelihood,
    Original,
    Population,
    Report,
    Scheme,
    Truth,
)
from simstudy.resampling.bootstrap import Bootstrap
from simstudy.resampling.intervals import bootstrapped, monte_carlo, with_intervals
from simstudy.resampling.pvalues import referred
from simstudy.resampling.settings import ResamplingSettings
from simstudy.resampling.single import with_resampling


@dataclass(frozen=True, eq=False)
class Resampled(Estimator):
    model: Estimator
    settings: ResamplingSettings
    identity: Hashable  # equal for models that differ only in these settings, and share their work
    withholds_pvalues: bool

    def __post_init__(self) -> None:
        settings, wanted = self.settings, {}
        if settings.intervals != "wald":
            wanted[f'intervals = "{settings.intervals}"'] = settings.interval_scheme
        if settings.bootstrap_test:
            wanted["bootstrap_test"] = self.test_scheme
        for setting, scheme in wanted.items():
            if reason := self.model.resampling.refusal(scheme):
                raise InputError(f"{setting} is not possible here: {reason}")

    @property
    def test_scheme(self) -> Scheme:
        """By default cases, if the model's data can be transformed to the null."""
        by_cases = not self.model.resampling.refusal(Scheme.null_cases)
        chosen = self.settings.resampling or ("cases" if by_cases else "parametric")
        return Scheme.null_cases if chosen == "cases" else Scheme.parametric

    @property
    def plain(self) -> Estimator:
        return self.model

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.model.names

    @property
    def likelihood_of(self) -> Likelihood | None:
        return self.model.likelihood_of

    def for_population(self, population: Population) -> Self:
        return replace(self, model=self.model.for_population(population))

    def for_data(self, batch: Batch) -> Self:
        return replace(self, model=self.model.for_data(batch))

    def as_fitted_to(self, batch: Batch, truth: Truth) -> Self:
        return replace(self, model=self.model.as_fitted_to(batch, truth))

    def describe(self) -> str:
        notes = self.settings.described(self.test_scheme).values()
        return "\n# ".join([self.model.describe(), *notes])

    def r_script(self, data_file: str) -> str | None:
        script = self.model.r_script(data_file)
        return script and f"# This fits the model once, without the design's resampling.\n{script}"

    def footprint(self, rows: float) -> float:
        return self.model.footprint(rows)

    def truth(self, population: Population) -> Truth:
        return self.model.truth(population)

    def check_nested_in(self, general: Estimator, batches: Iterable[Batch] = ()) -> None:
        self.model.check_nested_in(general.plain, batches)

    def null_beside(self, general: Estimator, population: Population, truth: Truth) -> bool | None:
        return self.model.null_beside(general.plain, population, truth)

    def fit(self, batch: Batch, truth: Truth) -> BatchFit:
        return self._resampled(self._original(batch, truth))

    def report(self, batch: Batch) -> Report:
        report = self.model.report(batch)
        fit = self._resampled(Original(batch, Truth(), report.fit))
        return with_resampling(report, fit, self.settings.described(self.test_scheme))

    def with_bootstrap(self, plain: Comparison, truth: Truth, general: Compared) -> Comparison:
        """Add `chisq_diff_boot` to this model's comparison with a more general one."""
        test = plain.tests.get("chisq_diff")
        if test is None:
            return plain
        resampled: Iterable[tuple[int, np.ndarray]] = ()
        if general.batch and (wanted := ~np.isnan(test.pvalue)).any():
            original = self._original(general.batch, truth)
            resampled = self._bootstrap(original, self.test_scheme).chisq_diff(general, wanted)
        return plain._replace(tests={**plain.tests, "chisq_diff_boot": referred(test, resampled)})

    def _original(self, batch: Batch, truth: Truth) -> Original:
        fit = batch.once((Resampled, self.identity), lambda: self.model.fit(batch, truth))
        return Original(batch, truth, fit)

    def _bootstrap(self, original: Original, scheme: Scheme) -> Bootstrap:
        return Bootstrap(self.model, original, scheme, self.settings.resamples, self.settings.seed)

    def _resampled(self, original: Original) -> BatchFit:
        settings, (batch, _, fit) = self.settings, original
        kind, count, scheme = settings.intervals, settings.resamples, settings.interval_scheme
        seed = settings.seed
        if kind != "wald":
            found = batch.once(
                (bootstrapped, self.identity, scheme, count, seed),
                lambda: (
                    monte_carlo(original, self.model.resampling.derived(original), count, seed)
                    if scheme == Scheme.monte_carlo
                    else bootstrapped(self._bootstrap(original, scheme))
                ),
            )
            fit = with_intervals(fit, found, kind, count, self.withholds_pvalues)
        if settings.bootstrap_test and (plain := fit.tests.get("chisq")):
            wanted = ~np.isnan(plain.pvalue)
            test = batch.once(
                (referred, self.identity, self.test_scheme, count, seed),
                lambda: referred(plain, self._bootstrap(original, self.test_scheme).chisq(wanted)),
            )
            warnings = fit.warnings
            for code, text in enumerate(test.message.labels):
                warnings = warnings.add(
                    wanted & (test.message.codes == code), f"chisq_boot: {text}"
                )
            fit = replace(fit, tests={**fit.tests, "chisq_boot": test}, warnings=warnings)
        return fit
