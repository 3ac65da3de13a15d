"""MLM and MLMV: maximum likelihood, with errors and tests from the rows' fourth moments."""

from typing import Self

import numpy as np

from simstudy.core import Compared, Comparison, Texts
from simstudy.engines.sem.fitting.normal_fit import NormalFit
from simstudy.engines.sem.inference import fourth_moments
from simstudy.engines.sem.inference.assessment import Assessment
from simstudy.engines.sem.inference.goodness import ChiSquares
from simstudy.engines.sem.methods.maximum_likelihood import MaximumLikelihood
from simstudy.engines.sem.objectives.sandwich import Traces, scaled_test
from simstudy.engines.sem.truth.nesting import check_same_statistics
from simstudy.numerics.comparison import likelihood_ratio


class SatorraBentler(MaximumLikelihood):
    kind_of_fit = fourth_moments.CorrectedFit

    @property
    def _shifted(self) -> bool:
        return self.settings.estimator == "MLMV"

    def assess(self, fit: NormalFit, in_full: bool = False) -> Assessment:
        assert isinstance(fit, fourth_moments.CorrectedFit)
        found = super().assess(fit, in_full)
        ratio = found.tests["chisq"]
        null, null_df = found.details["baseline_chisq"], found.details["baseline_df"]
        of_null = fourth_moments.baseline_traces(fit)
        scaled = scaled_test(ratio.statistic, ratio.df, fit.traces, self._shifted, ratio.message)
        null_scaled = scaled_test(null, null_df, of_null, self._shifted, Texts.none(len(fit))).test
        units = fit.problem.rows / len(fit.samples)
        both = ChiSquares(ratio.statistic, ratio.df, null, null_df, units)
        of_scaled = both._replace(statistic=scaled.test.statistic, null=null_scaled.statistic)
        found.indices.update(of_scaled.indices("_scaled"))
        found.indices.update(both.robust_indices(fit.traces.first, of_null.first))
        found.details.update(
            scaling_factor=scaled.factor,
            shift=scaled.shift,
            baseline_chisq_scaled=null_scaled.statistic,
        )
        return found._replace(tests={"chisq": ratio, "chisq_scaled": scaled.test} | found.tests)

    def _check_structures(self, general: Self) -> None:
        check_same_statistics(self.settings, general.settings, self.structure, general.structure)
        super()._check_structures(general)

    def compares_by_data(self, restricted: Compared, general: Compared) -> bool:
        return True

    def compare(self, restricted: Compared, general: Compared) -> Comparison:
        """MLM's scaling is that of 2001 where it is positive, and else Satorra's of 2000."""
        plain = likelihood_ratio(restricted.measures, general.measures)
        if not (fits := self._both_fitted(restricted, general)):
            return plain
        narrow, wide = fits
        assert isinstance(narrow, fourth_moments.CorrectedFit)
        assert isinstance(wide, fourth_moments.CorrectedFit)
        traces = fourth_moments.traces_between(narrow, wide)
        if not self._shifted:
            gap = narrow.traces.first - wide.traces.first
            traces = Traces(np.where(gap > 0, gap, traces.first), traces.second)
        ratio = plain.tests["chisq_diff"]
        scaled = scaled_test(ratio.statistic, ratio.df, traces, self._shifted, ratio.message)
        return plain._replace(tests={**plain.tests, "chisq_diff_scaled": scaled.test})
