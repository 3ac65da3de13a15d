"""Draw a binary, count or ordinal outcome from its linear predictor."""

from typing import NamedTuple

import numpy as np

from simstudy.core import Floats, InputError, Ints, Streams
from simstudy.engines.mixed.model.links import LINKS, SHAPE, Link
from simstudy.engines.mixed.model.structure import Structure
from simstudy.engines.mixed.population.design_table import DesignTable
from simstudy.engines.mixed.population.discrete.columns import trials_column
from simstudy.engines.mixed.population.residuals import NORMAL, Residuals
from simstudy.engines.mixed.population.values import Values
from simstudy.engines.mixed.settings import PopulationSettings
from simstudy.models.formula.design import Design
from simstudy.models.formula.parser import RESIDUAL
from simstudy.sampling import ziggurat
from simstudy.sampling.counts import poisson_counts

LARGEST_MEAN = 1e11


class Law(NamedTuple):
    """That of an outcome, given its linear predictor."""

    family: str
    link: Link
    own: Floats  # the thresholds, or the shape

    def _counts(self, eta: Floats, streams: Streams, offsets: Ints) -> Floats:
        if eta.max() > np.log(LARGEST_MEAN):
            raise InputError(
                f"a mean count is over {LARGEST_MEAN:g}. The values are on the scale of its "
                "logarithm, and so is an offset, as in offset(log(days))."
            )
        means = np.exp(eta)
        for shape in self.own[np.isfinite(self.own)]:
            for stream, own in zip(streams, np.split(means, offsets[1:-1]), strict=True):
                own *= stream.standard_gamma(shape, len(own)) / shape
        return poisson_counts(streams, means, offsets)

    def draw(self, eta: Floats, trials: Floats, streams: Streams, offsets: Ints) -> Floats:
        """Return counts, successes, or categories from 0. Empty `trials` stand for one a row."""
        if self.link.name == "log":
            return self._counts(eta, streams, offsets)
        if len(trials):
            parts = (np.split(own, offsets[1:-1]) for own in (trials, self.link.inverse(eta)))
            sets = zip(streams, *parts, strict=True)
            drawn = [stream.binomial(n.astype(np.int64), chances) for stream, n, chances in sets]
            return np.concatenate(drawn).astype(float)
        uniform = ziggurat.uniform(streams, np.diff(offsets))
        if self.family == "binomial":
            return (uniform < self.link.inverse(eta)).astype(float)
        return np.searchsorted(self.own, eta + self.link.apply(uniform)).astype(float)


class DiscreteOutcome(Residuals):
    """Its law given the linear predictor. Its `variance` is that of a latent residual, or NaN."""

    def __init__(self, settings: PopulationSettings, structure: Structure, values: Values) -> None:
        super().__init__(structure.residual, values, NORMAL)
        self.settings = settings
        self.formula = formula = structure.formula
        self.link = LINKS[settings.link]
        self.variance = self.link.latent_variance or np.nan
        self.trials = trials_column(settings, formula)
        self.categories = np.array(structure.levels.get(formula.outcome, ()), float)
        # The thresholds, or the shape.
        self.own = np.array([values.take(name) for name in structure.residual.names])

    def check(self) -> None:
        if self.formula.is_ordinal and not (np.diff(self.own) > 0).all():
            raise InputError("the thresholds must rise from each to the next. Correct them.")
        if self.residual.names == (SHAPE,) and not self.own[0] > 0:
            raise InputError(f"{SHAPE} = {self.own[0]:g} is not valid. Use a value above 0.")
        for key in ("skewness", "kurtosis"):
            given = getattr(self.settings, key)
            if RESIDUAL in given if isinstance(given, dict) else given and not self.formula.random:
                raise InputError(
                    f'family = "{self.formula.family}" sets the shape of the residuals. Give {key} '
                    "to random effects only."
                )

    def trials_in(self, design: Design) -> Floats:
        """Return each row's number of trials."""
        if self.trials is None:
            return np.ones(design.offsets[-1])
        trials = design.batch.numbers(self.trials)
        if not ((trials == np.rint(trials)) & (trials >= 1) & (trials <= LARGEST_MEAN)).all():
            raise InputError(f"the trials '{self.trials}' must be whole numbers, 1 or more.")
        return trials

    def add_to(self, outcome: Floats, table: DesignTable, design: Design, streams: Streams) -> None:
        """Turn the linear predictor into the outcome."""
        formula = self.formula
        for atom in formula.offsets:
            outcome += design.column(((atom, None),))
        trials = self.trials_in(design) if self.trials else np.empty(0)
        drawn = Law(formula.family, self.link, self.own).draw(
            outcome, trials, streams, design.offsets
        )
        outcome[:] = self.categories[drawn.astype(np.int64)] if formula.is_ordinal else drawn
        if formula.failures and formula.failures.column:
            design.batch.codes(formula.failures.column)[:] = self.trials_in(design) - outcome
