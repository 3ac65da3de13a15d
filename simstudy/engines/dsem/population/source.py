"""Persons who each follow their own stationary process."""

import numpy as np

from simstudy.core import Batch, Columns, Floats, Ints, Settings, Streams, Texts
from simstudy.core.errors import InputError, check_known
from simstudy.engines.dsem.model.stationary import Dynamics
from simstudy.engines.dsem.population.persons import law_of
from simstudy.engines.dsem.settings import PROMPT, SUBJECT, TIME, PopulationSettings
from simstudy.numerics.compiled import kernel
from simstudy.sampling.sizes import (
    MAX_SIZE,
    MAX_VALUES,
    ListedSizes,
    are_drawn,
    check_sizes,
    mean_size,
    members,
)


@kernel
def run_series(weights: Floats, first: Floats, values: Floats, bounds: Ints) -> None:
    """Turn innovations (steps, p) into centred series that begin with the states `first`.

    Derivation: docs/methods/dsem.md, "A person's likelihood".
    """
    p, d, persons = weights.shape
    for i in range(persons):
        y = values[bounds[i] : bounds[i + 1]].reshape(-1)
        for at in range(len(y)):
            if at < d - p:
                y[at] = first[i, at]
                continue
            j = at % p
            for c in range(d - p + j):
                y[at] -= weights[j, c, i] * y[at - j - (d - p) + c]


class DsemPopulation:
    def __init__(self, settings: PopulationSettings) -> None:
        self.settings = settings
        self.law = law_of(
            settings.syntax, tuple((n, a, b) for n, (a, b) in settings.binary.items())
        )
        self.counters = (SUBJECT, TIME) if settings.spacing == 1 else (SUBJECT, TIME, PROMPT)
        named = (*self.law.process.measured, *settings.scores, *self.law.columns)
        self.columns = (*self.counters, *named)
        self.distribution = settings.model_dump_json()
        # The share of persons who are drawn again.
        self.facts: Settings = {"explosive_share": round(self.law.explosive, 4)}
        self._check_scores()
        for name in set(self.counters).intersection(named):
            raise InputError(
                f"'{name}' names a column of its own, and a population has no trend or effect of "
                "it. Remove or rename that variable."
            )
        check_sizes("occasions", settings.occasions, settings.subjects, "subjects")
        check_sizes("spacing", settings.spacing, MAX_SIZE)
        typical = members(
            settings.occasions, min(settings.subjects, 10_000), np.random.default_rng(0)
        )
        self.rows = float(typical.mean() * settings.subjects)
        steps = self.rows * mean_size(settings.spacing)
        if steps * (len(self.columns) + len(self.law.process.factors)) > MAX_VALUES:
            raise InputError(
                f"a data set of {steps:,.0f} rows, counting the steps between prompts, is"
                f" over the limit of {MAX_VALUES:,} values. "
                "Use fewer subjects or occasions."
            )

    def _check_scores(self) -> None:
        measured = self.law.process.measured
        for name, parts in self.settings.scores.items():
            if name in (*measured, *self.law.columns):
                raise InputError(f"the score '{name}' has the name of another column. Rename it.")
            for part in parts:
                fault = f"the score '{name}' averages '{part}', which is no column of level 1."
                check_known(part, measured, fault)

    def steps_of(self, time: str, interval: float | str | None) -> float | None:
        """Return how many of its steps make one of a model's, or None if that varies."""
        spacing = self.settings.spacing if time == PROMPT else 1
        if isinstance(spacing, ListedSizes) and len(set(spacing.values)) == 1:
            spacing = spacing.values[0]
        if isinstance(interval, str) or not isinstance(spacing, int):
            return None
        return spacing * (interval or 1)

    def describe(self) -> str:
        """Return the syntax, and the stated against the drawn moments where they differ."""
        law, lines = self.law, [self.settings.syntax.strip()]
        if law.drawn is not law.stated:
            lines.append(
                f"# {law.explosive:.2%} of the persons are explosive and drawn again. True values "
                "are those of the drawn:"
            )
            for name, stated, drawn in law.moved():
                lines.append(f"#   {name}: stated {stated:.4g}, drawn {drawn:.4g}")
        return "\n".join(lines)

    def _times(self, prompt: Ints, firsts: Ints, rng: np.random.Generator) -> Ints:
        """Return each row's step, from 0. `firsts` are the first rows of each row's person."""
        spacing = self.settings.spacing
        if are_drawn(spacing):
            gaps = members(spacing, len(prompt), rng)
        else:
            gaps = members(spacing, prompt.max() + 1)[prompt - 1]
        elapsed = np.cumsum(gaps.astype(np.int64))
        return elapsed - elapsed[firsts]

    def _series(self, process: Dynamics, lengths: Ints, rng: np.random.Generator) -> Floats:
        """Return every step (steps, p) of these persons' series, end to end."""
        correlation, person = self.law.correlation, np.repeat(np.arange(len(lengths)), lengths)
        roots, p = np.linalg.cholesky(process.stationary.T), len(correlation)
        first = (roots @ rng.standard_normal((*roots.shape[:2], 1)))[..., 0]
        values = rng.standard_normal((len(person), p)) @ np.linalg.cholesky(correlation).T
        values /= process.scale.T[person]
        run_series(process.weights, np.ascontiguousarray(first), values, np.r_[0, lengths.cumsum()])
        return values + process.coefficients[:p].T[person]

    def _one(self, rng: np.random.Generator) -> tuple[Floats, int]:
        """Return one data set's columns, and how many persons were drawn again."""
        law = self.law
        count = self.settings.subjects
        redrawn = 0
        variables = law.persons(count, rng)
        process, explosive = law.dynamics(variables)
        while again := int(explosive.sum()):
            variables[:, explosive], redrawn = law.persons(again, rng), redrawn + again
            process, explosive = law.dynamics(variables)

        lengths = members(self.settings.occasions, count, rng).astype(np.int64)
        bounds, person = np.r_[0, np.cumsum(lengths)], np.repeat(np.arange(count), lengths)
        prompt = np.arange(len(person)) - bounds[person]
        time = self._times(prompt, bounds[person], rng)
        spans = time[bounds[1:] - 1] + 1
        series = self._series(process, spans, rng)[(spans.cumsum() - spans)[person] + time]
        variables = variables[:, person]
        values = np.c_[series, law.answers(series, variables, rng)]
        if self.settings.missing:
            values[rng.random(len(values)) < self.settings.missing] = np.nan
        columns = dict(zip(law.variables, variables, strict=True))
        columns |= dict(zip((*law.process.series, *law.process.items), values.T, strict=True))
        for name, parts in self.settings.scores.items():
            columns[name] = np.mean([columns[part] for part in parts], axis=0)
        columns |= dict(zip(self.counters, (person + 1, time + 1, prompt + 1), strict=False))
        return np.array([columns[name] for name in self.columns], float), redrawn

    def draw(self, streams: Streams) -> Batch:
        sets, redrawn = zip(*map(self._one, streams), strict=True)
        offsets = np.cumsum([0, *(values.shape[1] for values in sets)])
        notes = [f"{n} explosive person(s) were drawn again." if n else None for n in redrawn]
        data = Columns(np.hstack(sets), offsets, {})
        return Batch(self.columns, data, self.counters, Texts.of(notes), streams)
