"""Maximum likelihood for normal data, with plain or sandwich errors."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property

import numpy as np

from simstudy.core import Batch, Population, Report, Resampling, Test, Truth
from simstudy.engines.sem.fitting.normal_fit import NormalFit, fit_structure
from simstudy.engines.sem.inference import diagnostics, factor_scores, level_fit
from simstudy.engines.sem.inference.assessment import Assessment
from simstudy.engines.sem.inference.goodness import goodness, rmsea_interval, tested
from simstudy.engines.sem.methods.likelihood import ByLikelihood
from simstudy.engines.sem.observed.reduction import samples_of
from simstudy.engines.sem.population.source import SemPopulation
from simstudy.engines.sem.resampling.any_method import SemResampling
from simstudy.engines.sem.resampling.normal import NormalResampling
from simstudy.engines.sem.truth.true_values import truths_of


class MaximumLikelihood(ByLikelihood[NormalFit]):
    kind_of_fit = NormalFit

    def __post_init__(self) -> None:
        super().__post_init__()
        if "level_fit" in self.settings.diagnostics:
            level_fit.structures(self.structure)

    def fit_model(self, batch: Batch, truth: Truth) -> NormalFit:
        samples = list(samples_of(batch, self.request).values())
        kind = self.kind_of_fit
        return fit_structure(self.structure, samples, self.settings, truth.values, kind=kind)

    def truths(self, populations: Sequence[Population]) -> Iterable[Truth]:
        own = [population for population in populations if isinstance(population, SemPopulation)]
        if len(own) < len(populations) or not self._knows_groups:
            return ()
        return map(self._checked, truths_of(self.outputs, own))

    def batch_key(self, population: Population, truth: Truth) -> Hashable | None:
        """The cells of a batch need one start, but their factors' signs may differ."""
        if not isinstance(population, SemPopulation) or not self._knows_groups:
            return None
        start = self.structure.names if self.settings.start == "population" else ()
        return population.layout, *map(truth.values.get, start)

    def assess(self, fit: NormalFit, in_full: bool = False) -> Assessment:
        plain = super().assess(fit)
        df = fit.structure.df
        rows = fit.problem.rows
        wanted = self.settings.diagnostics
        test = tested(fit)
        indices, baseline, warnings = goodness(fit, test, in_full)
        level_tests: dict[str, Test] = {}
        if in_full or "rmsea_interval" in wanted:
            indices |= rmsea_interval(test.statistic, df, rows / len(fit.samples), "rmsea")
        if "level_fit" in wanted:
            level_tests, level_indices = level_fit.level_fit(fit, "rmsea_interval" in wanted)
            indices |= level_indices
        if "residuals" in wanted:
            residuals = diagnostics.residuals(fit, test.saturated)
            indices |= residuals.indices(residual="correlation", z="z")
        if "modification_indices" in wanted:
            indices |= diagnostics.modification_indices(fit).indices()
        if "factor_scores" in wanted:
            indices |= factor_scores.determinacies(fit)
        details = {**plain.details, **test.details, **baseline, "df": np.full(len(fit), df)}
        with_shares = in_full or self.outputs.shares.names
        sizes = [sample.harmonic_sizes for sample in fit.samples if with_shares]
        return Assessment(
            plain.measures,
            warnings,
            test.tests,
            indices,
            details,
            level_tests,
            test.saturated,
            sizes,
        )

    def report_of(self, fit: NormalFit, batch: Batch) -> Report:
        from simstudy.engines.sem.output.single import NormalSingle

        assessed = self.assess(fit, in_full=True)
        return NormalSingle(fit, self.outputs, assessed, batch, self.request).report()

    @cached_property
    def resampling(self) -> Resampling:
        kind = SemResampling if self.request.site else NormalResampling
        return kind(self.outputs, self.request, self._fitted, self.assess)
