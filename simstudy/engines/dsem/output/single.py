"""What a single fit offers beyond its table: persons, standardised effects and a population."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from simstudy.core import BatchFit, Estimates, Floats, Report
from simstudy.core.errors import InputError, located
from simstudy.engines.dsem.model.stationary import stationary_covariance
from simstudy.engines.dsem.model.structure import Structure
from simstudy.engines.dsem.observed.sample import Sample
from simstudy.engines.dsem.population.persons import Law
from simstudy.engines.dsem.sampler.chain import Chain
from simstudy.engines.dsem.settings import ModelSettings
from simstudy.engines.dsem.truth.true_values import true_values
from simstudy.models.lavaan.syntax.parameters import Parameter
from simstudy.models.lavaan.syntax.writer import valued_levels
from simstudy.numerics.mcmc.diagnostics import summarise
from simstudy.numerics.mcmc.fits import Sampled
from simstudy.sampling.binary import two_valued
from simstudy.sampling.sizes import as_setting

PERSON_DRAWS = 2000  # over all chains, unless that makes over MOST_VALUES
MOST_VALUES = 50_000_000
ROUNDS = 50  # of moving a population's stated values, until the drawn ones are the fit's
CLOSE = 1e-3  # in SDs


def _columns(estimates: Estimates) -> dict[str, Floats]:
    return {name: getattr(estimates, name).ravel() for name in ("est", "se", "lower", "upper")}


class Persons(NamedTuple):
    """Draws along the last axis."""

    coefficients: Floats  # (K, N, draws)
    correlations: Floats  # (p, p, draws)
    variables: Floats  # (columns of level 2, N, draws)
    measured: Floats  # (the items' parameters, draws)


def _standardised_items(structure: Structure, measured: Floats, covariance: Floats) -> Floats:
    """Return the mean standardised loadings and error shares, given the series' (p, p, N)."""
    process, numbers = structure.process, structure.measurement.numbers
    items = [process.items.index(row.rhs) for row in process.loadings]
    factors = [process.series.index(row.lhs) for row in process.loadings]
    loadings = np.zeros((len(process.items), len(process.series)))
    loadings[items, factors] = measured[[numbers[row.key] for row in process.loadings]]
    errors = measured[[numbers[row.key] for row in structure.measurement.errors]]
    total = np.einsum("jf,jg,fgi->ij", loadings, loadings, covariance) + errors
    ratios = np.sqrt(covariance.diagonal()[:, factors] / total[:, items])
    return np.c_[loadings[items, factors] * ratios, errors / total].mean(axis=0)


@dataclass(eq=False)
class Details:
    structure: Structure
    settings: ModelSettings
    sampled: Sampled
    sample: Sample
    chains: list[Chain]
    subjects: np.ndarray

    def report(self, fit: BatchFit) -> Report:
        sampled, sample = self.sampled, self.sample
        statistics = {name: values[0] for name, values in {**fit.measures, **fit.indices}.items()}
        statistics["clusters"] = len(sample.codes)
        parameters = {"parameter": sampled.names, **_columns(fit.estimates)}
        parameters |= {"pvalue": fit.estimates.pvalue[0], **sampled.diagnostics()._asdict()}
        fingerprint = np.r_[sample.rows, sample.within_variance]
        tables = {f.__name__: f for f in (sampled.draws, self.person_effects, self.standardized)}
        methods = {f.__name__: f for f in (sampled.trace_plot, self.population)}
        return Report(fit, statistics, parameters, fingerprint, tables, methods)

    @cached_property
    def _persons(self) -> Persons:
        """Draws from running the chains on."""
        size = self.chains[0].process.coefficients.size + self.chains[0].between.data.size
        each = max(min(PERSON_DRAWS, MOST_VALUES // size) // len(self.chains), 50)
        draws = []
        for chain in self.chains:
            process = chain.process
            for _ in range(each):
                chain.advance(max(self.sampled.values.shape[2] // each, 1))
                held = process.coefficients, process.correlation, chain.between.data, chain.measured
                draws.append([array.copy() for array in held])
        return Persons(*(np.stack(arrays, axis=-1) for arrays in zip(*draws, strict=True)))

    def person_effects(self) -> pd.DataFrame:
        """Return each subject's effects and factors: posterior median, SD and 95% interval."""
        effects = (*self.structure.latent, *self.structure.effects)
        if not effects:
            raise InputError("the model has no random effects. See `parameters`.")
        draws = self._persons.variables[list(map(self.structure.columns.index, effects))]
        draws = draws.swapaxes(0, 1)
        keys = {
            self.settings.subject: np.repeat(self.subjects, len(effects)),
            "effect": list(effects) * len(self.subjects),
        }
        return pd.DataFrame(keys | _columns(summarise((), draws.reshape(-1, draws.shape[2]))))

    def standardized(self) -> pd.DataFrame:
        """Return level 1 in each person's own stationary SDs, averaged over persons.

        A variance becomes the share that is unexplained, and a covariance a correlation.
        """
        process, p = self.structure.process, len(self.structure.process.series)
        covariances = [row for row in self.structure.covariances if row.value is None]
        rows = (*process.coefficients[2 * p :], *process.coefficients[p : 2 * p], *covariances)
        rows += (*process.loadings, *self.structure.measurement.errors)
        (to, of), persons = process.slopes[2 * p :].T, self._persons
        correlations = np.ascontiguousarray(persons.correlations.T)
        draws, trend = np.empty((len(rows), len(correlations))), self.structure.trend
        for t, correlation in enumerate(correlations):
            values = np.ascontiguousarray(persons.coefficients[..., t])
            dynamics = process.dynamics(values, correlation)._replace(trend=trend)
            dynamics.line[1, trend] = trend >= 0
            covariance = stationary_covariance(dynamics)[:p, :p].copy()
            if trend >= 0:
                covariance[trend, trend] = 0.0
                rise = dynamics.line[1]
                covariance += rise[:, None] * rise * np.exp(values[p + trend])
            variance = covariance.diagonal().T
            slopes = values[2 * p :] * np.sqrt(variance[of % p] / variance[to])
            means = np.r_[slopes, np.exp(values[p : 2 * p]) / variance].mean(axis=1)
            pairs = [correlation[process.pair(row)] for row in covariances]
            items = _standardised_items(self.structure, persons.measured[:, t], covariance)
            draws[:, t] = np.r_[means, pairs, items]
        names = tuple(row.name for row in rows)
        table = pd.DataFrame({"parameter": names, **_columns(summarise(names, draws))})
        return table[[row.lhs != self.settings.time for row in rows]].reset_index(drop=True)

    def population(self) -> dict[str, Any]:
        """Return a design's population table, with the posterior means as its values.

        Unlike medians, means always make a possible covariance matrix. They describe persons who
        are stationary, so it is the drawn persons who get them.
        """
        structure, chain = self.structure, self.chains[0]
        if structure.trend >= 0:
            raise InputError("a population has no trend. Fit detrended series, without time.")
        means = dict(zip(self.sampled.names, self.sampled.values.mean(axis=(1, 2)), strict=True))
        rows = []
        x = chain.between.data[1 : 1 + len(structure.covariates)]
        for a, name in enumerate(structure.covariates):
            rows.append(Parameter(name, "~1", "", 2, value=x[a].mean()))
            for b, other in enumerate(structure.covariates[: a + 1]):
                covariance = np.cov(x[a], x[b], ddof=0)[0, 1]
                rows.append(Parameter(other, "~~", name, 2, value=covariance))
        lengths = np.diff(self.sample.bounds).tolist()
        series = self.sample.values[
            :, ~np.isin(structure.process.series, structure.process.factors)
        ]
        binary = two_valued(dict(zip(structure.covariates, x, strict=True)))
        return {
            "engine": "dsem",
            "syntax": _drawing(structure, means, rows, binary),
            "subjects": len(self.subjects),
            "occasions": as_setting(lengths),
            "missing": round(float(np.isnan(np.c_[series, self.sample.answers]).mean()), 3),
        } | ({"binary": binary} if binary else {})


def _drawing(
    structure: Structure,
    wanted: dict[str, float],
    more: Sequence[Parameter],
    binary: dict[str, list[float]],
) -> str:
    """Return the syntax whose persons have these values once the explosive are drawn again."""
    values, before = dict(wanted), np.inf
    text = statement(structure, values, more)
    for _ in range(ROUNDS):
        with located("no population of normal effects has the fit's values: "):
            law = Law(text, tuple((name, low, high) for name, (low, high) in binary.items()))
        if law.drawn is law.stated:
            break
        drawn = true_values(structure, law).values
        sd = {"": 1.0} | dict(
            zip(law.variables, np.sqrt(law.stated.covariance.diagonal()), strict=True)
        )
        worst = 0.0
        for row in structure.between:
            if row.name in drawn:
                gap = wanted[row.name] - drawn[row.name]
                values[row.name] += gap
                worst = max(
                    worst, abs(gap) / sd[row.lhs] * sd[row.rhs] ** (1 if row.op == "~" else -1)
                )
        if not CLOSE < worst < before:  # the gaps stop shrinking at the integration's error
            break
        before = worst
        text = statement(structure, values, more)
    return text


def statement(
    structure: Structure, values: dict[str, float], more: Sequence[Parameter] = ()
) -> str:
    """Return the model as a population's syntax, with these values for its free parameters."""
    process = structure.process
    rows = [row for row in structure.coefficients if row.random and row.op != "~1"]
    rows += [row._replace(value=values.get(row.name, row.value)) for row in structure.table.rows]
    shared = [y for y in process.measured if y not in structure.columns]
    rows += [Parameter(y, "~~", y, 2, value=0.0) for y in shared]
    levels = 1 + process.two_level
    return valued_levels((row for row in (*rows, *more) if row.level <= levels), levels, ".8g")
