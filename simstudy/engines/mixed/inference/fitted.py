"""The fits of a batch, in any family: what studies store, and what single fits show."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from simstudy.core import (
    BatchFit,
    Bools,
    Estimates,
    Floats,
    Ints,
    Status,
    Test,
    Texts,
    likelihood_measures,
    spread,
)
from simstudy.engines.mixed.inference.effects import FixedEffects, Table, f_test
from simstudy.engines.mixed.inference.hypotheses import Hypotheses
from simstudy.engines.mixed.model.families import estimate_names
from simstudy.engines.mixed.model.sample import Matrices, Sample
from simstudy.engines.mixed.settings import ModelSettings


class Fitted(ABC):
    """A family fits the data sets when it is made, and sets the attributes below."""

    sets: Ints  # the data sets that could be searched; the next two have a row for each
    deviance: Floats
    iterations: Ints
    status: Ints  # of all data sets
    message: Texts
    has_few_rows: Bools

    def __init__(
        self, hypotheses: Hypotheses, sample: Sample, settings: ModelSettings, modes: bool = False
    ) -> None:
        """With `modes`, what conditional modes need is kept too."""
        self.hypotheses = hypotheses
        self.structure = hypotheses.structure
        self.sample = sample
        self.settings = settings
        self.npar: Floats | int = self.structure.npar
        self.shared_data = sample.shared_matrices(self.structure)

    @cached_property
    def data(self) -> Matrices:
        return self.shared_data.in_full()

    @cached_property
    @abstractmethod
    def effects(self) -> FixedEffects:
        """The fixed effects of the `sets`."""

    @abstractmethod
    def others(self) -> Table:
        """Return the parameters after the fixed effects, for the `sets`."""

    @abstractmethod
    def covariance(self) -> Floats:
        """Return that of all estimates."""

    @abstractmethod
    def conditional_modes(self, k: int) -> tuple[Floats, Floats]:
        """Return the first fit's effects (units, q) of a grouping, and their covariances."""

    def as_means(self, predictions: dict[str, Floats]) -> dict[str, Floats]:
        """Return the columns of predictions, from those on the scale of the linear predictor."""
        return predictions

    def spread(self, values: Floats) -> Floats:
        """Give the data sets that were not searched a row of NaN."""
        return np.asarray(spread(values, self.sets, len(self.sample.sizes)))

    @cached_property
    def singles(self) -> Table:
        """The coefficients, the contrasts, and the other hypotheses of one row."""
        return Table(*map(self.spread, self.effects.combinations(self.hypotheses.singles)))

    @cached_property
    def table(self) -> Table:
        count = len(self.structure.fixed)
        contrasts = self.singles.take(slice(count, count + len(self.settings.contrasts)))
        others = Table(*map(self.spread, self.others()))
        return Table.joined(self.singles.take(slice(count)), others, contrasts)

    def _test(self, name: str) -> Test:
        rows = self.hypotheses.rows[name]
        if len(rows) == 1:
            own = Table(*(column[:, self.hypotheses.places[name]] for column in self.singles))
            with np.errstate(all="ignore"):
                return f_test((own.est / own.se) ** 2, 1, own.df, own.pvalue)
        test = self.effects.test(rows)
        assert test.df2 is not None
        statistic, df2, pvalue = map(self.spread, (test.statistic, test.df2, test.pvalue))
        return f_test(statistic, len(rows), df2, pvalue)

    @cached_property
    def tests(self) -> dict[str, Test]:
        return {name: self._test(name) for name in self.hypotheses.rows}

    def warnings(self) -> Texts:
        warnings = Texts.none(len(self.sample.sizes))
        dropped = self.sample.dropped
        for count in np.unique(dropped[dropped > 0]):
            warnings = warnings.put(dropped == count, f"{count} incomplete row(s) were dropped.")
        return warnings

    def batch_fit(self) -> BatchFit:
        measures = likelihood_measures(
            self.spread(self.deviance),
            self.status <= Status.boundary,
            self.npar,
            self.sample.sizes.astype(float),
            spread(self.iterations, self.sets, len(self.status)),
        )
        estimates = Estimates(estimate_names(self.structure, self.settings), *self.table)
        return BatchFit(
            self.status,
            self.message,
            self.warnings(),
            measures,
            estimates,
            self.tests,
            covariance=self.covariance,
        )
