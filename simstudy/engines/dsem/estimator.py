"""Fit one dynamic SEM to a batch of data sets."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from simstudy.core import (
    Batch,
    BatchFit,
    Estimator,
    Floats,
    InputError,
    Population,
    Purpose,
    Report,
    Truth,
    check_truth_names,
)
from simstudy.engines.dsem.latent.chain import LatentChain
from simstudy.engines.dsem.model.structure import Structure, structure_of
from simstudy.engines.dsem.observed.sample import Sample, placed, sample_of
from simstudy.engines.dsem.population.source import DsemPopulation
from simstudy.engines.dsem.sampler.chain import Chain
from simstudy.engines.dsem.sampler.priors import check_priors, prior_of, units_of
from simstudy.engines.dsem.settings import ModelSettings
from simstudy.engines.dsem.truth.true_values import true_values
from simstudy.models.lavaan.bayesian import of_one_sign
from simstudy.models.lavaan.syntax.values import defined
from simstudy.models.lavaan.truth.completion import Known, completed
from simstudy.models.timeseries.series import subject_labels
from simstudy.numerics.mcmc.chains import NO_LIKELIHOOD_RATIO, chain_streams, sample_posterior
from simstudy.numerics.mcmc.fits import Sampled, batch_fit


@dataclass(frozen=True, eq=False)
class DsemEstimator(Estimator):
    """The posterior of a dynamic SEM."""

    settings: ModelSettings
    subject: str | None

    @cached_property
    def structure(self) -> Structure:
        return structure_of(self.settings.syntax, self.settings.time)

    @cached_property
    def names(self) -> tuple[str, ...]:
        free = tuple(row.name for row in self.structure.free)
        return free + tuple(line.name for line in self.structure.table.definitions)

    @property
    def scales(self) -> dict[str, float]:
        return self.structure.table.scales

    @cached_property
    def never_zero(self) -> list[int]:
        names = of_one_sign(self.structure.table)
        return [k for k, name in enumerate(self.names) if name in names]

    def __post_init__(self) -> None:
        check_priors(self.structure, self.settings)
        check_truth_names(self.settings.truth, self.names)

    def describe(self) -> str:
        return f"{self.settings.syntax.strip()}\n# {self.structure.npar} free parameters"

    def footprint(self, rows: float) -> float:
        return 16 * rows * (len(self.structure.process.measured) + len(self.structure.observed) + 4)

    def check_nested_in(self, general: Estimator, batches: Iterable[Batch] = ()) -> None:
        raise InputError(NO_LIKELIHOOD_RATIO)

    def with_definitions(self, free: Floats) -> Floats:
        """Append what `:=` defines to the free parameters, along the first axis."""
        table = self.structure.table
        if not table.definitions:
            return free
        values = np.tile([row.value or 0.0 for row in table.rows], (free[0].size, 1))
        values[:, [row.value is None for row in table.rows]] = free.reshape(len(free), -1).T
        return np.concatenate([free, defined(table, values).T.reshape(-1, *free.shape[1:])])

    def truth(self, population: Population) -> Truth:
        found = Truth()
        stated = self.settings.truth
        table = self.structure.table
        if isinstance(population, DsemPopulation):
            steps = population.steps_of(self.settings.time, self.settings.interval)
            found = true_values(self.structure, population.law, steps)
        return completed(table, self.names, Known.of(table, found.values, found.reasons), stated)

    def _whom(self, batch: Batch, code: float) -> str:
        name = self.subject
        return f"{name} {batch.label(name, code)}" if name else "the subject"

    def start(self, batch: Batch, r: int, rng: np.random.Generator) -> tuple[Sample, list[Chain]]:
        """Return data set r, and its chains before their warm-up."""
        structure, settings = self.structure, self.settings
        arguments = structure, self.subject, settings.time, settings.interval
        series, grid = batch.once((placed, *arguments), partial(placed, batch, *arguments))
        rows = slice(*batch.arrays.offsets[r : r + 2])
        moved = grid.note(rows, settings.interval) if grid and settings.interval else ""
        sample = sample_of(series, r, structure, partial(self._whom, batch))
        sample = sample._replace(warning=f"{moved} {sample.warning}".strip())
        units = units_of(structure, sample)
        shared = structure, sample, units, prior_of(structure, units, settings), settings.warmup
        kind = LatentChain if structure.markers else Chain
        return sample, [kind(*shared, stream) for stream in chain_streams(settings, rng)]

    def _sampled(self, sample: Sample, chains: list[Chain]) -> Sampled:
        posterior = sample_posterior(chains, self.names, self.settings)
        values, npar = self.with_definitions(posterior.draws), self.structure.npar
        return Sampled(self.names, values, posterior, sample.rows, npar, sample.warning)

    def fit(self, batch: Batch, truth: Truth) -> BatchFit:
        streams = batch.streams_for(Purpose.fitting)

        def attempt(r: int) -> Sampled | InputError:
            try:
                return self._sampled(*self.start(batch, r, streams[r]))
            except InputError as error:
                return error

        return batch_fit(self.names, self.never_zero, len(batch), map(attempt, range(len(batch))))

    def report(self, batch: Batch) -> Report:
        from simstudy.engines.dsem.output.single import Details  # needs pandas

        sample, chains = self.start(batch, 0, batch.streams_for(Purpose.fitting)[0])
        sampled = self._sampled(sample, chains)
        subjects = subject_labels(batch, self.subject, sample.codes)
        details = Details(self.structure, self.settings, sampled, sample, chains, subjects)
        return details.report(batch_fit(self.names, self.never_zero, 1, [sampled]))
